"""How long to wait before the next attempt. Every kind is stateless and can be shared."""

import math
from dataclasses import dataclass
from random import Random
from typing import Protocol, runtime_checkable

from ._core.runtime import checks

__all__ = ["Backoff", "DecorrelatedJitter", "EqualJitter", "FullJitter", "ScaledJitter"]


@runtime_checkable
class Backoff(Protocol):
    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Seconds to wait after `attempt` (from 1) failed. `previous_delay` starts at 0."""
        ...


@dataclass(frozen=True, init=False)
class ScaledJitter:
    """Full jitter in a window that follows the length of the failed attempt.

    A rival holds its locks for about as long as we do, so that length is the natural unit:
    one setting suits a 4 ms and a 200 ms transaction. The window starts at 4 lengths and
    doubles up to 32. `min_window` keeps an attempt that fails at once from spinning, and
    `max_delay` keeps one long lock wait from using up the deadline.
    """

    min_window: float
    max_delay: float

    def __init__(
        self, *, min_window: checks.Duration = 0.02, max_delay: checks.Duration = 5.0
    ) -> None:
        _set_range(self, "min_window", min_window, max_delay)

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        first = max(4 * attempt_duration, self.min_window)
        return rng.uniform(0, _window(first, 2, attempt, min(8 * first, self.max_delay)))


@dataclass(frozen=True, init=False)
class _Exponential:
    initial: float
    multiplier: float
    max_delay: float

    def __init__(
        self,
        initial: checks.Duration = 0.05,
        multiplier: float = 2,
        max_delay: checks.Duration = 5.0,
    ) -> None:
        _set_range(self, "initial", initial, max_delay)
        object.__setattr__(self, "multiplier", checks.number("multiplier", multiplier, minimum=1))


class FullJitter(_Exponential):
    """Anywhere in a window that starts at `initial` and grows by `multiplier`."""

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        return rng.uniform(0, _window(self.initial, self.multiplier, attempt, self.max_delay))


class EqualJitter(_Exponential):
    """In the upper half of a window that starts at `initial` and grows by `multiplier`."""

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        window = _window(self.initial, self.multiplier, attempt, self.max_delay)
        return rng.uniform(window / 2, window)


class DecorrelatedJitter(_Exponential):
    """Between `initial` and `multiplier` times the previous delay."""

    def __init__(
        self,
        initial: checks.Duration = 0.05,
        multiplier: float = 3,
        max_delay: checks.Duration = 5.0,
    ) -> None:
        super().__init__(initial, multiplier, max_delay)

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        highest = self.multiplier * max(previous_delay, self.initial)
        return min(rng.uniform(self.initial, highest), self.max_delay)


def _window(first: float, multiplier: float, attempt: int, cap: float) -> float:
    try:
        return min(first * math.pow(multiplier, attempt - 1), cap)
    except OverflowError:
        return cap


def _set_range(backoff: object, field: str, lowest: object, max_delay: object) -> None:
    low, high = checks.seconds(field, lowest), checks.seconds("max_delay", max_delay)
    if low > high:
        raise ValueError(f"{field} ({low:g} s) must not exceed max_delay ({high:g} s)")
    object.__setattr__(backoff, field, low)
    object.__setattr__(backoff, "max_delay", high)
