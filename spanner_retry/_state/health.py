"""The rules of NORMAL, DEGRADED and HALTED. No I/O and no locking; the clock is passed in."""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

from .schedule import Verdict

_GOOD_PROBES_TO_RECOVER = 5


class Health(enum.Enum):
    NORMAL = "normal"
    DEGRADED = "degraded"
    HALTED = "halted"


@dataclass(frozen=True)
class HealthEvent:
    """What `on_change` gets. `failures` counts the failed calls of this incident."""

    state: Health
    since: datetime
    failures: int
    last_error: BaseException | None
    last_success: datetime | None


class Admission(enum.Enum):
    RUN = enum.auto()
    REFUSE = enum.auto()
    PING = enum.auto()  # This caller, alone, sends the read-only probe and reports back.


class Pinger(Protocol):
    @property
    def has_left(self) -> bool:
        """Whether its ping will never report back."""


class HealthStates:
    def __init__(
        self, window: int, degraded_ratio: float, halt_after: float, clock: Callable[[], float]
    ) -> None:
        self.state = Health.NORMAL
        self.since = datetime.now(UTC)
        self.epoch = 0  # Changes with the state. Reports from an earlier one are stale.
        self.events: list[HealthEvent] = []  # For the owner to take.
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
        self._pinger: Pinger | None = None
        self._last_probe = self._halt_at = clock()

    def tick(self) -> None:
        if self._overdue() and self._outage_is_certain:
            self._enter(Health.HALTED)

    def admit(self, caller: Pinger, *, essential: bool) -> Admission:
        self.tick()
        if self.state is Health.NORMAL:
            return Admission.RUN
        if essential and self.state is Health.DEGRADED:
            return Admission.RUN
        # Each good probe doubles the rate, so traffic comes back by degrees.
        due = self._last_probe + self._probe_interval / 2**self._good_probes
        if (self._pinger is not None and not self._pinger.has_left) or self._clock() < due:
            return Admission.REFUSE
        self._last_probe = self._clock()
        # Timeouts alone may be one hot row, so they halt only once a ping has failed too.
        self._pinger = caller if self.state is Health.HALTED or self._overdue() else None
        return Admission.RUN if self._pinger is None else Admission.PING

    def record(self, epoch: int, verdict: Verdict, error: BaseException | None) -> None:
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
        self._pinger = None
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
        self._pinger = None

    def resume(self) -> None:
        self._enter(Health.NORMAL)

    def _overdue(self) -> bool:
        recovering = self._good_probes > 0
        return self.state is Health.DEGRADED and not recovering and self._clock() >= self._halt_at

    def _enter(self, state: Health) -> None:
        if state is self.state:
            return
        self.state, self.since = state, datetime.now(UTC)
        self.epoch += 1
        self._recent.clear()
        self._good_probes = 0
        self._last_probe = self._clock()
        self._halt_at = self._last_probe + self._halt_after
        self.events.append(
            HealthEvent(state, self.since, self._failures, self._last_error, self._last_success)
        )
