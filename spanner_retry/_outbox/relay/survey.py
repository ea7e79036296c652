"""What a relay measures beside its deliveries: its gauges, and the floor.

The *floor* is a time up to which the index holds no message, so that nobody need read before it.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime

from ..._runtime.drivers import Driver
from ..._runtime.interruptions import raise_if_interruption
from ..._runtime.jobs import Job
from ..._telemetry import metrics
from .. import rows
from ..scan import TICK, oldest
from ..store import FAILURES, Store
from ..telemetry import OutboxTelemetry
from .poller import ScanWindow

_LONGEST_COUNT = 30.0
_AGE, _DEAD, _HEALTHY = "oldest_due.age", "dead", "relay.healthy"


class Surveyor:
    """Each measurement runs in the background, by itself, so a slow one holds up nothing else."""

    def __init__(self, database: object, driver: Driver, telemetry: OutboxTelemetry) -> None:
        self.database = telemetry.database
        self.floor = self.saved_floor = rows.EPOCH
        self.is_healthy: Callable[[], bool] | None = None
        self._store = Store(database, driver)
        self._patient_store = Store(database, driver)
        self._patient_store.patience = _LONGEST_COUNT
        self._telemetry = telemetry
        self._values: dict[str, float] = {}
        self._jobs: dict[str, Job] = {}
        self._window = ScanWindow()
        self._is_closed = False
        metrics.relays[self] = None

    def gauge(self, name: str) -> float | None:
        if name == _HEALTHY and (is_healthy := self.is_healthy) is not None:
            return int(is_healthy())
        return None if self._is_closed else self._values.get(name)

    def start(self, oldest_polled: datetime | None) -> None:
        """`oldest_polled` is when the oldest row in the relay's backlog became due."""
        self._start(_AGE, lambda: self._raise_the_floor(oldest_polled))
        if metrics.instruments() is not None:
            self._start(_DEAD, self._patient_store.count_dead)

    async def wait(self, timeout: float | None) -> None:
        for job in self._jobs.values():
            await job.join(timeout)

    def close(self) -> None:
        self._is_closed, self.is_healthy = True, None
        for job in self._jobs.values():
            job.cancel()

    def _start(self, name: str, measure: Callable[[], Awaitable[float]]) -> None:
        async def run() -> None:
            try:
                self._values[name] = await measure()
            except FAILURES as error:
                raise_if_interruption(error)
                self._values.pop(name, None)  # An alert can tell a missing figure, not a stale one.
                if not self._is_closed:
                    self._telemetry.unreachable(error)

        if name not in self._jobs or not self._jobs[name].is_running:
            self._jobs[name] = self._store.driver.background_job(run)
            self._jobs[name].start()

    async def _raise_the_floor(self, oldest_polled: datetime | None) -> float:
        """Returns for how many seconds the oldest message has been due."""
        store, window = self._store, self._window
        self.saved_floor, now = await store.floor_and_time()
        floor = self.floor = max(self.floor, self.saved_floor)
        until = min(now, floor + window.span)
        # A message that no relay knows keeps the floor where it is, under more and more deletions.
        found, empty_until = await oldest(store, floor, floor + TICK)
        if found is None:
            found, empty_until = await window.resize_after(
                oldest(store, floor, until), until - floor
            )
        self.floor = max(floor, empty_until)
        due = min(now, oldest_polled or now, now if found is None else found.due)
        return (now - due).total_seconds()
