"""A cap on retries, shared between calls."""

import threading
from collections import deque

from ._core.runtime import checks
from ._core.runtime.checks import Duration
from ._core.runtime.fork import reset_now_and_after_fork

_SLOTS = 20


class RetryBudget:
    """A cap on the retries and resends of all the calls that share this budget.

    In any `window`, they stay at or under `ratio` x calls + `reserve`. A call that is denied a
    retry raises `RetriesExhausted`, with the reason `"budget"`.

    Args:
        ratio: The retries that each call adds to the allowance.
        reserve: The retries that are allowed however few calls there are.
        window: How long a call or a retry counts, in seconds or as a `timedelta`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is negative, or `window` is zero.

    Example:
        policy = RetryPolicy(budget=RetryBudget(ratio=0.2))
    """

    def __init__(self, ratio: float = 0.1, reserve: int = 10, window: Duration = 60.0) -> None:
        self._ratio = checks.number("ratio", ratio)
        self._reserve = checks.count("reserve", reserve, minimum=0)
        self._window = checks.seconds("window", window)
        reset_now_and_after_fork(self, RetryBudget._reset_lock)
        # Counting in slots keeps memory flat, and rounds against the retry:
        # a call is forgotten up to a slot early, a retry up to a slot late.
        self._calls = _Tally(self._window / _SLOTS, keep=_SLOTS)
        self._retries = _Tally(self._window / _SLOTS, keep=_SLOTS + 1)

    def __repr__(self) -> str:
        return f"RetryBudget(ratio={self._ratio}, reserve={self._reserve}, window={self._window})"

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _count_call(self, now: float) -> None:
        with self._lock:
            self._calls.add(now)

    def _try_retry(self, now: float) -> bool:
        """Take one retry from the allowance, and return whether there was one."""
        with self._lock:
            allowance = self._ratio * self._calls.total(now) + self._reserve
            granted = self._retries.total(now) + 1 <= allowance
            if granted:
                self._retries.add(now)
            return granted


class _Tally:
    """The number of events in the last `keep` slots of `width` seconds."""

    def __init__(self, width: float, keep: int) -> None:
        self._width = width
        self._keep = keep
        self._slots: deque[list[int]] = deque(maxlen=keep)

    def add(self, now: float) -> None:
        slot = int(now / self._width)
        if not self._slots or self._slots[-1][0] < slot:
            self._slots.append([slot, 0])
        self._slots[-1][1] += 1

    def total(self, now: float) -> int:
        expired = int(now / self._width) - self._keep
        return sum(events for slot, events in self._slots if slot > expired)
