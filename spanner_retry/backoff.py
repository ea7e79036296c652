"""How long to wait before the next attempt. Every kind is stateless and can be shared."""

import math
from dataclasses import dataclass
from random import Random
from typing import Protocol, runtime_checkable

from ._core.runtime import checks
from ._core.runtime.checks import Duration

__all__ = ["Backoff", "DecorrelatedJitter", "EqualJitter", "FullJitter", "ScaledJitter"]


@runtime_checkable
class Backoff(Protocol):
    """The protocol for the wait between attempts. Any object with a `delay` method fits.

    Example:
        class Fixed:
            def delay(self, *, attempt, attempt_duration, previous_delay, rng):
                return 0.1

        policy = RetryPolicy(backoff=Fixed())
    """

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Return the seconds to wait before the next attempt.

        Any delay that the server asks for is added. If the sum does not fit before the deadline,
        this method is asked again, up to ten times in all.

        Args:
            attempt: The number of the attempt that failed, counted from 1.
            attempt_duration: The seconds that the failed attempt took.
            previous_delay: What this method gave for the previous retry, or 0 for the first.
            rng: The source of randomness to use.
        """
        ...


@dataclass(frozen=True, init=False)
class ScaledJitter:
    """Full jitter in a window that follows the length of the failed attempt.

    A rival holds its locks for about as long as we do, so that length is the natural unit:
    one setting suits a 4 ms and a 200 ms transaction. The window starts at 4 lengths and
    doubles up to 32. `min_window` keeps an attempt that fails at once from spinning, and
    `max_delay` keeps one long lock wait from using up the deadline.

    Args:
        min_window: The smallest window for the first retry, in seconds or as a `timedelta`.
        max_delay: The longest delay.

    Raises:
        TypeError: An argument is no duration.
        ValueError: A duration is not positive, or `min_window` exceeds `max_delay`.

    Example:
        policy = RetryPolicy(backoff=ScaledJitter(max_delay=1))
    """

    min_window: float
    max_delay: float

    def __init__(self, *, min_window: Duration = 0.02, max_delay: Duration = 5.0) -> None:
        _set_range(self, "min_window", min_window, max_delay)

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Draw a delay from zero up to the window. See `Backoff.delay`."""
        first = max(4 * attempt_duration, self.min_window)
        return rng.uniform(0, _window(first, 2, attempt, min(8 * first, self.max_delay)))


@dataclass(frozen=True, init=False)
class _Exponential:
    """The settings that the three classic kinds of backoff share."""

    initial: float
    multiplier: float
    max_delay: float

    def __init__(
        self, initial: Duration = 0.05, multiplier: float = 2, max_delay: Duration = 5.0
    ) -> None:
        _set_range(self, "initial", initial, max_delay)
        object.__setattr__(self, "multiplier", checks.number("multiplier", multiplier, minimum=1))


class FullJitter(_Exponential):
    """A delay anywhere in a window that grows exponentially.

    Args:
        initial: The first retry's window, in seconds or as a `timedelta`.
        multiplier: The factor by which each retry's window grows.
        max_delay: The largest window.

    Raises:
        TypeError: An argument is no number or duration.
        ValueError: `initial` is not positive or exceeds `max_delay`, or `multiplier` is below 1.

    Example:
        policy = RetryPolicy(backoff=FullJitter(initial=0.01, max_delay=2))
    """

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Draw a delay from zero up to the window. See `Backoff.delay`."""
        return rng.uniform(0, _window(self.initial, self.multiplier, attempt, self.max_delay))


class EqualJitter(_Exponential):
    """A delay in the upper half of a window that grows exponentially.

    Args:
        initial: The first retry's window, in seconds or as a `timedelta`.
        multiplier: The factor by which each retry's window grows.
        max_delay: The largest window.

    Raises:
        TypeError: An argument is no number or duration.
        ValueError: `initial` is not positive or exceeds `max_delay`, or `multiplier` is below 1.

    Example:
        policy = RetryPolicy(backoff=EqualJitter(initial=0.01, max_delay=2))
    """

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Draw a delay from the upper half of the window. See `Backoff.delay`."""
        window = _window(self.initial, self.multiplier, attempt, self.max_delay)
        return rng.uniform(window / 2, window)


class DecorrelatedJitter(_Exponential):
    """A delay between `initial` and `multiplier` times the previous delay.

    Args:
        initial: The shortest delay, in seconds or as a `timedelta`.
        multiplier: The most by which a delay may exceed the previous one, as a factor.
        max_delay: The longest delay.

    Raises:
        TypeError: An argument is no number or duration.
        ValueError: `initial` is not positive or exceeds `max_delay`, or `multiplier` is below 1.

    Example:
        policy = RetryPolicy(backoff=DecorrelatedJitter(initial=0.005))
    """

    def __init__(
        self, initial: Duration = 0.05, multiplier: float = 3, max_delay: Duration = 5.0
    ) -> None:
        super().__init__(initial, multiplier, max_delay)

    def delay(
        self, *, attempt: int, attempt_duration: float, previous_delay: float, rng: Random
    ) -> float:
        """Draw a delay that depends on the previous one. See `Backoff.delay`."""
        highest = self.multiplier * max(previous_delay, self.initial)
        return min(rng.uniform(self.initial, highest), self.max_delay)


def _window(first: float, multiplier: float, attempt: int, cap: float) -> float:
    """Return the window after an attempt, which grows from `first` up to `cap`."""
    try:
        return min(first * math.pow(multiplier, attempt - 1), cap)
    except OverflowError:
        return cap


def _set_range(backoff: object, field: str, lowest: object, max_delay: object) -> None:
    """Check a backoff's lower bound and its `max_delay`, and store both in seconds."""
    low, high = checks.seconds(field, lowest), checks.seconds("max_delay", max_delay)
    if low > high:
        raise ValueError(f"{field} ({low:g} s) must not exceed max_delay ({high:g} s)")
    object.__setattr__(backoff, field, low)
    object.__setattr__(backoff, "max_delay", high)
