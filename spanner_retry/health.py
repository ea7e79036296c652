"""A health state shared between calls, so that retries do not feed an outage.

A `HealthMonitor` is what a user holds. It keeps a lock around `HealthStates`, which has the rules,
and tells `on_change` of each transition. `_api/admission.py` asks the monitor before each call.
"""

from __future__ import annotations

import asyncio
import enum
import inspect
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from ._core.guard import Unwatched
from ._core.runtime import callables, checks
from ._core.runtime.drivers import ThreadJob, run_to_end
from ._core.runtime.fork import reset_now_and_after_fork
from ._core.runtime.interruptions import ignoring
from ._core.state.schedule import Verdict
from ._core.telemetry import logs, metrics

__all__ = ["Health", "HealthEvent", "HealthMonitor"]

T = TypeVar("T")

_CHANGED = "health is now %(state)s after %(failures)d failed call(s), the last with %(error_type)s"
_HEAD_START = 0.05  # Seconds that a call waits for `on_change`, so that a quick one finishes first.


class Health(enum.Enum):
    """The state of a `HealthMonitor`.

    Attributes:
        NORMAL: Every call runs.
        DEGRADED: Essential calls run, and a few others as probes. The rest are refused.
        HALTED: Every call is refused, until a ping is answered and `reconcile` agrees.
    """

    NORMAL = "normal"
    DEGRADED = "degraded"
    HALTED = "halted"


@dataclass(frozen=True)
class HealthEvent:
    """A monitor's change of state, as `on_change` receives it.

    Attributes:
        state: The new state.
        since: When the state changed.
        failures: How many calls have failed in this incident.
        last_error: The error of the latest failed call.
        last_success: When a call last got an answer from the database.
    """

    state: Health
    since: datetime
    failures: int
    last_error: BaseException | None
    last_success: datetime | None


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

    Raises:
        TypeError: An argument has the wrong type, or a function has the wrong parameters.
        ValueError: A number is out of range.

    Example:
        monitor = HealthMonitor(on_change=lambda event: print(event.state))
        policy = RetryPolicy(health=monitor)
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
        checks.count("window", window, minimum=1)
        seconds = checks.seconds("halt_after", halt_after)
        self._states = HealthStates(window, degraded_ratio, seconds, time.monotonic)
        self._on_change = on_change
        self._reconcile = reconcile
        self._databases: set[str] = set()  # The names of the databases that its calls have used.
        reset_now_and_after_fork(self, HealthMonitor._forget_other_threads)

    @property
    def state(self) -> Health:
        """The current state: NORMAL, DEGRADED or HALTED."""
        self._update(HealthStates.tick)
        return self._states.state

    def resume(self) -> None:
        """Go to NORMAL now, without a probe and without `reconcile`.

        Example:
            if monitor.state is Health.HALTED and books_were_checked():
                monitor.resume()
        """
        self._update(HealthStates.resume)

    def _report_for(self, database: str) -> None:
        """Include a database in the gauge of this monitor's state."""
        if database not in self._databases:
            metrics.add_gauge_source(self, HealthMonitor._read_gauge)
            self._databases.add(database)

    def _read_gauge(self, name: str) -> metrics.Readings:
        if name != metrics.HEALTH:
            return []
        level = metrics.HEALTH_LEVELS[self.state.name]
        return [(database, level) for database in list(self._databases)]

    def _forget_other_threads(self) -> None:
        """Drop the lock and the work that another thread may have had at a fork."""
        self._lock = threading.Lock()
        self._announcer = _Announcer(self._on_change)
        self._states.forget_ping()

    def _update(self, change: Callable[[HealthStates], T]) -> T:
        """Apply a change under the lock, and then report any transition that it caused."""
        announcer = self._announcer
        with self._lock:
            result = change(self._states)
            events = self._states.events.copy()
            if events:
                announcer.is_due = True
                announcer.events += events
                self._states.events.clear()
        for event in events:
            level = logging.ERROR if event.state is Health.HALTED else logging.WARNING
            state, error = event.state.name, event.last_error
            logs.log(level, _CHANGED, error, state=state, failures=event.failures)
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
        """Start announcing the events, and give a quick `on_change` a moment to finish."""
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


# The rules. They do no I/O and take no lock, and the clock is passed in.


_GOOD_PROBES_TO_RECOVER = 5


class Admission(enum.Enum):
    """What a monitor decides about one call."""

    RUN = enum.auto()
    REFUSE = enum.auto()
    PING = enum.auto()  # This caller, alone, sends the read-only probe and reports back.


class HealthStates:
    """Moves between NORMAL, DEGRADED and HALTED, and says which calls may run."""

    def __init__(
        self, window: int, degraded_ratio: float, halt_after: float, clock: Callable[[], float]
    ) -> None:
        self.state = Health.NORMAL
        self.since = datetime.now(UTC)
        self.epoch = 0  # Grows with each change of state, so that stale reports can be told.
        self.events: list[HealthEvent] = []  # The transitions that the monitor has yet to announce.
        self._window = window
        self._degraded_ratio = degraded_ratio
        self._halt_after = halt_after
        self._probe_interval = min(1.0, halt_after / 10)
        self._clock = clock
        self._recent: deque[bool] = deque(maxlen=window)
        self._failures = 0
        self._last_error: BaseException | None = None
        self._last_success: datetime | None = None
        self._outage_is_certain = False
        self._good_probes = 0
        self._ping_is_lost: Callable[[], bool] | None = None  # Set while a ping is out.
        self._last_probe = self._halt_at = clock()

    def tick(self) -> None:
        """Go to HALTED if a certain outage has lasted for `halt_after`."""
        if self._overdue() and self._outage_is_certain:
            self._enter(Health.HALTED)

    def admit(self, ping_is_lost: Callable[[], bool], *, essential: bool) -> Admission:
        """Decide whether a call runs, is refused, or first pings the database.

        If the call is to ping, `ping_is_lost` later tells whether the call died without reporting.
        """
        self.tick()
        if self.state is Health.NORMAL or (essential and self.state is Health.DEGRADED):
            return Admission.RUN
        # Each good probe doubles the rate, so traffic comes back by degrees.
        due = self._last_probe + self._probe_interval / 2**self._good_probes
        is_pinging = self._ping_is_lost is not None and not self._ping_is_lost()
        if is_pinging or self._clock() < due:
            return Admission.REFUSE
        self._last_probe = self._clock()
        # One hot row can cause timeouts, so those lead to HALTED only if a ping fails too.
        must_ping = self.state is Health.HALTED or self._overdue()
        self._ping_is_lost = ping_is_lost if must_ping else None
        return Admission.PING if must_ping else Admission.RUN

    def record(self, epoch: int, verdict: Verdict, error: BaseException | None) -> None:
        """Count how a call went, unless the call began in an earlier state."""
        failed = verdict is not Verdict.ANSWERED
        if failed:
            self._last_error = error
        else:
            self._last_success = datetime.now(UTC)
        if epoch != self.epoch:
            return
        if failed:
            self._outage_is_certain = verdict is Verdict.UNAVAILABLE
        if self.state is Health.NORMAL:
            self._recent.append(failed)
            if failed and sum(self._recent) / self._window >= self._degraded_ratio:
                self._failures = sum(self._recent)
                self._enter(Health.DEGRADED)
        elif failed:
            self._failures += 1
            self._good_probes = 0
            self.tick()
        else:
            self._good_probes += 1
            if self._good_probes >= _GOOD_PROBES_TO_RECOVER:
                self._enter(Health.NORMAL)

    def end_ping(self, epoch: int, passed: bool) -> None:
        """Record a probe's result. `passed` covers the ping and, when HALTED, `reconcile`."""
        self._ping_is_lost = None
        self._last_probe = self._clock()
        if epoch != self.epoch:
            return
        if passed:
            self._enter(Health.DEGRADED)
            self._halt_at = self._clock() + self._halt_after
            self._good_probes = 1
        else:
            self._enter(Health.HALTED)

    def forget_ping(self) -> None:
        self._ping_is_lost = None

    def resume(self) -> None:
        self._enter(Health.NORMAL)

    def _overdue(self) -> bool:
        """Return whether DEGRADED has lasted for `halt_after`, with no sign of recovery."""
        recovering = self._good_probes > 0
        return self.state is Health.DEGRADED and not recovering and self._clock() >= self._halt_at

    def _enter(self, state: Health) -> None:
        """Move to `state`, start counting anew, and leave an event for the monitor."""
        if state is self.state:
            return
        self.state, self.since = state, datetime.now(UTC)
        self.epoch += 1
        self._recent.clear()
        self._good_probes = 0
        self._last_probe = self._clock()
        self._halt_at = self._last_probe + self._halt_after
        event = HealthEvent(state, self.since, self._failures, self._last_error, self._last_success)
        self.events.append(event)
