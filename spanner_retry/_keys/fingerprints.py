"""A digest of what a call asks for, which is the same in any process and in any later release.

Fingerprints are stored, so the canonical form below is a format: see docs/tables.md.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from .._rules.encoding import DEEPEST, Unfit, place
from .._runtime.callables import name_of
from .._runtime.interruptions import ignoring

_FIX = "Pass idempotency_fingerprint=, with a plain value that stands for the request"
_TRANSACTION = object()


def of_value(value: object) -> str:
    return _digest(["value", _canonical(value, "idempotency_fingerprint", 0)])


def of_call(
    fn: Callable[..., Any], before: tuple[Any, ...], after: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    """Of `fn(*before, txn, *after, **kwargs)`."""
    while isinstance(fn, functools.partial):
        before, kwargs = (*fn.args, *before), fn.keywords | kwargs
        fn = fn.func
    passed = _by_name(fn, (*before, _TRANSACTION, *after), kwargs)
    has_self = bool(before) and next(iter(passed), None) in ("self", "cls")
    if has_self:
        del passed[next(iter(passed))]
    if not passed and (has_self or _has_hidden_inputs(fn)):
        raise Unfit(
            f"{name_of(fn)} is a closure or a method and was given no arguments, so nothing tells "
            "one request from another",
            "Pass its inputs as arguments, or pass idempotency_fingerprint=",
        )
    arguments = {name: _canonical(value, f"`{name}`", 0) for name, value in passed.items()}
    return _digest(["call", getattr(fn, "__name__", type(fn).__name__), arguments])


def _by_name(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, object]:
    """What was passed. A positional argument that has no name is known by its position."""
    names: list[str] = []
    with ignoring(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"*{index}" for index in range(len(args))]
    # A keyword can repeat the name of a positional-only parameter.
    named = {n: value for n, value in zip(names, args, strict=False) if value is not _TRANSACTION}
    return named | {f"**{name}" if name in named else name: v for name, v in kwargs.items()}


def _has_hidden_inputs(fn: Callable[..., Any]) -> bool:
    if inspect.ismethod(fn) or not inspect.isfunction(fn := inspect.unwrap(fn)):
        return True
    is_made_at_run_time = "<" in fn.__qualname__  # A lambda, or among another function's locals.
    captures_by_default = is_made_at_run_time and (fn.__defaults__ or fn.__kwdefaults__)
    return bool(fn.__closure__ or captures_by_default)


def _canonical(value: Any, where: str, depth: int) -> object:
    """`None`, a `bool` or a `str` as it is, and anything else as `[kind, ...]`."""
    if depth > DEEPEST:
        raise Unfit(f"{where[:60]}... contains itself, or is over {DEEPEST} deep", _FIX)

    def inner(part: object, key: object = None) -> object:
        return _canonical(part, place(where, key), depth + 1)

    kind = type(value)
    if isinstance(value, enum.Enum):  # By name, since `auto()` renumbers. A set of flags has none.
        return [
            "enum",
            kind.__name__,
            inner(value.value) if isinstance(value, enum.Flag) else value.name,
        ]
    if value is None or isinstance(value, bool | str):
        return value
    # Other subclasses of the containers can hold more than they show.
    if kind in (list, tuple):
        return [kind.__name__, [inner(item, index) for index, item in enumerate(value)]]
    if kind in (set, frozenset):
        return ["set", sorted([inner(item) for item in value], key=_text)]
    if kind in (dict, OrderedDict, defaultdict):
        return ["dict", sorted([[inner(k), inner(v, k)] for k, v in value.items()], key=_text)]
    if (fields := _fields(value)) is not None:
        return ["object", kind.__name__, {name: inner(item, name) for name, item in fields.items()}]
    if (scalar := _scalar(value)) is None:
        raise Unfit(f"{where} is a {name_of(kind)}, which cannot be fingerprinted", _FIX)
    return scalar


def _fields(value: Any) -> dict[str, object] | None:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if not hasattr(kind, "model_fields"):
        return None
    # As with parameters, a field that was left to its default was not passed.
    fields = {name: getattr(value, name) for name in kind.model_fields}
    for name in fields.keys() - value.model_fields_set:
        field = kind.model_fields[name]
        is_empty = field.default_factory in (list, dict, set) and not fields[name]
        if is_empty or fields[name] == field.default:  # Else, it was generated or changed in place.
            del fields[name]
    return fields | (value.model_extra or {})


def _scalar(value: object) -> list[object] | None:
    match value:
        case int():
            return ["int", f"{value:x}"]
        case float():
            return ["float", (value + 0.0).hex()]
        case bytes():
            return ["bytes", value.hex()]
        case Decimal():
            return ["decimal", _without_trailing_zeros(value)]
        case UUID():
            return ["uuid", value.hex]
        case datetime():
            nanoseconds = getattr(value, "nanosecond", 0) % 1000
            zone = None if value.utcoffset() is None else UTC
            microseconds = (value - datetime(1970, 1, 1, tzinfo=zone)) // timedelta(microseconds=1)
            return ["moment" if zone else "datetime", microseconds * 1000 + nanoseconds]
        case date() | time():
            return ["date" if isinstance(value, date) else "time", value.isoformat()]
        case timedelta():
            return ["timedelta", value // timedelta(microseconds=1)]
    # What the fields of a model are often parsed into.
    if type(value).__module__.startswith(("pydantic.networks", "ipaddress", "pathlib")):
        return ["text", str(value)]
    return None


def _without_trailing_zeros(value: Decimal) -> str:
    """Not `normalize`, which rounds to the precision of the thread's context."""
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return str(value)
    kept = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}" if kept else "0"


def _text(canonical: object) -> str:
    return json.dumps(canonical, sort_keys=True, separators=(",", ":"))


def _digest(canonical: object) -> str:
    return hashlib.sha256(_text(canonical).encode()).hexdigest()
