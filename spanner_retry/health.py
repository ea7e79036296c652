"""A health state shared between calls, so that retries do not feed an outage."""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ._guard import Unwatched
from ._runtime import callables, checks
from ._runtime.drivers import ThreadJob, run_to_end
from ._runtime.fork import reset_now_and_after_fork
from ._runtime.interruptions import ignoring
from ._state.health import Health, HealthEvent, HealthStates
from ._telemetry import logs

__all__ = ["Health", "HealthEvent", "HealthMonitor"]

T = TypeVar("T")

_HEAD_START = 0.05  # So that a quick `on_change` is done by the time that its call returns.


class HealthMonitor:
    """Refuses calls while the database is unavailable, and lets them back by degrees.

    Args:
        window: How many of the latest calls are looked at.
        degraded_ratio: The share of `window` that must fail for DEGRADED.
        halt_after: Time in DEGRADED before HALTED.
        on_change: Called once per transition, in order, with a `HealthEvent`. A plain function
            runs on a thread of its own.
        reconcile: Called with no arguments when a HALTED database answers again. Traffic
            stays shut if it raises or returns `False`.
    """

    def __init__(
        self,
        window: int = 20,
        degraded_ratio: float = 0.4,
        halt_after: checks.Duration = 300.0,
        on_change: Callable[[HealthEvent], object] | None = None,
        reconcile: Callable[[], object] | None = None,
    ) -> None:
        if not 0 < checks.number("degraded_ratio", degraded_ratio) <= 1:
            raise ValueError(f"degraded_ratio must be above 0 and at most 1, not {degraded_ratio}")
        for field, fn, count in ("on_change", on_change, 1), ("reconcile", reconcile, 0):
            if fn is not None and (not callable(fn) or callables.accepts(fn, count) is False):
                raise TypeError(f"{field} must be a function of {count} argument(s), not {fn!r}")
        self._states = HealthStates(
            checks.count("window", window, minimum=1),
            degraded_ratio,
            checks.seconds("halt_after", halt_after),
            time.monotonic,
        )
        self._on_change = on_change
        self._reconcile = reconcile
        reset_now_and_after_fork(self, HealthMonitor._forget_other_threads)

    @property
    def state(self) -> Health:
        self._update(HealthStates.tick)
        return self._states.state

    def resume(self) -> None:
        """Go to NORMAL now, without a probe and without `reconcile`."""
        self._update(HealthStates.resume)

    def _forget_other_threads(self) -> None:
        self._lock = threading.Lock()
        self._announcer = _Announcer(self._on_change)
        self._states.forget_ping()

    def _update(self, change: Callable[[HealthStates], T]) -> T:
        announcer = self._announcer
        with self._lock:
            result = change(self._states)
            events = self._states.events.copy()
            if events:
                announcer.is_due = True
                announcer.events += events
                self._states.events.clear()
        for event in events:
            logs.health_changed(event.state.name, event.failures, event.last_error)
        if announcer.is_due:
            announcer.start()
        return result


class _Announcer:
    """Calls `on_change` in order, on a thread: a slow pager must hold up no call."""

    def __init__(self, on_change: Callable[[HealthEvent], object] | None) -> None:
        self.events: deque[HealthEvent] = deque(maxlen=0 if on_change is None else None)
        self.is_due = False  # Whether there are events for which no thread has been started.
        self._on_change = on_change
        self._one_at_a_time = threading.RLock()

    def start(self) -> None:
        loop = None
        with ignoring(RuntimeError):
            loop = asyncio.get_running_loop()
        job = ThreadJob(lambda: self._announce(loop))
        self.is_due = False
        try:
            if self.events:
                run_to_end(job.wait(_HEAD_START))
        except BaseException:
            job.start()
            raise

    async def _announce(self, loop: asyncio.AbstractEventLoop | None) -> None:
        with self._one_at_a_time, Unwatched():
            while self._on_change is not None and self.events:
                with logs.logging_failure("on_change"):
                    result = self._on_change(self.events.popleft())
                    if inspect.isawaitable(result) and loop is not None:
                        asyncio.run_coroutine_threadsafe(_finish(result), loop)
                    elif inspect.isawaitable(result):
                        asyncio.run(_finish(result))


async def _finish(result: Awaitable[object]) -> None:
    with logs.logging_failure("on_change"):
        await result
