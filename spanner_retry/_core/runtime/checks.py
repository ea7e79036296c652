"""Validation of settings. Every message names the field."""

import sys
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
Duration = float | timedelta


def number(field: str, value: object, *, minimum: float = 0.0) -> float:
    """Check that a setting is a finite number of at least `minimum`, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{field} must be a number, not {value!r}")
    if not minimum <= value <= sys.float_info.max:
        raise ValueError(f"{field} must be finite and at least {minimum:g}, not {value!r}")
    return float(value)


def seconds(field: str, value: object, *, allow_zero: bool = False) -> float:
    """Check that a setting is a duration, and return it in seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif not isinstance(value, int | float):
        raise TypeError(f"{field} must be a number of seconds or a timedelta, not {value!r}")
    result = number(field, value)
    if result == 0 and not allow_zero:
        raise ValueError(f"{field} must be more than 0 seconds")
    return result


def seconds_or(field: str, value: object, default: T) -> float | T:
    """Check a duration that may be zero, and return it in seconds, or `default` for `None`."""
    return default if value is None else seconds(field, value, allow_zero=True)


def seconds_left(field: str, value: object) -> float:
    """Check a duration that may have run out, and return it in seconds, or 0 if negative."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    has_run_out = isinstance(value, int | float) and value < 0
    return seconds(field, 0 if has_run_out else value, allow_zero=True)


def count(field: str, value: object, *, minimum: int) -> int:
    """Check that a setting is an integer of at least `minimum`, and return it."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{field} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{field} must be at least {minimum}, not {value!r}")
    return value


def choice(field: str, value: T, *choices: str) -> T:
    """Check that a setting is one of the choices, and return it."""
    if value not in choices:
        raise ValueError(f"{field} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def instance(field: str, value: T, kind: type) -> T:
    """Check that a setting is an instance of a class, and return it."""
    if isinstance(value, type) or not isinstance(value, kind):
        raise TypeError(f"{field} must be an instance of {kind.__name__}, not {value!r}")
    return value
