"""Reading the index forwards in time, page by page."""

import dataclasses
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import TypeVar

from google.api_core.exceptions import DeadlineExceeded

from ..._core.runtime.drivers import Driver, Job
from ..._core.runtime.interruptions import ignoring
from ..._core.telemetry import metrics
from .. import _rows as rows
from .._store import FAILURES, TICK, Scan, Store, oldest
from .._telemetry import DEAD_MESSAGES, OLDEST_DUE, RELAY_HEALTH, OutboxTelemetry, instruments

T = TypeVar("T")

_NARROWEST = timedelta(seconds=1)
_WIDEST = timedelta(days=365_000)


class ScanWindow:
    """The most time that one read may cover.

    After a long pause, a span can hold more deleted rows than one request can pass over.
    """

    def __init__(self) -> None:
        self.span = _WIDEST

    async def resize_after(self, read: Awaitable[T], span: timedelta) -> T:
        """Await a read of `span`. A timeout halves the window, and a full read doubles it."""
        try:
            result = await read
        except DeadlineExceeded:
            self.span = max(span / 2, _NARROWEST)
            raise
        if span >= self.span:
            self.span = min(self.span * 2, _WIDEST)
        return result


@dataclasses.dataclass
class Poller:
    """A cursor in the index. Spanner keeps deleted rows for days, so it reads no span twice."""

    store: Store
    page_size: int
    cursor: datetime = rows.EPOCH  # Every row up to this time has been read.
    latest: datetime | None = None  # If set, nothing after it is read.
    advance: timedelta = timedelta(0)  # A drain also reads the rows that are due this much later.

    def __post_init__(self) -> None:
        self.now = rows.EPOCH  # The server's time when the poller last asked for it.
        self.is_caught_up = False
        self._scan: Scan | None = None
        self._window = ScanWindow()

    @property
    def starts_a_scan(self) -> bool:
        """Whether the next page will look up to the present."""
        return self._scan is None or self._scan.until > self.cursor + self._window.span

    async def page(self) -> list[rows.Entry]:
        """Read the next rows. Once the poller has caught up, start on the rows written since."""
        if self.starts_a_scan or self._scan is None:
            floor, self.now = await self.store.floor_and_time()
            self.cursor, self.is_caught_up = max(self.cursor, floor), False
            self._scan = Scan(self.cursor, min(self._end, self.cursor + self._window.span))
        scan = self._scan
        reading = scan.page(self.store, self.page_size)
        entries = await self._window.resize_after(reading, scan.until - self.cursor)
        if scan.is_done:
            self.cursor, self._scan = max(self.cursor, scan.seen_until), None
            self.is_caught_up = scan.until == self._end
        return list(filter(self._may_be_taken_early, entries)) if self.advance else entries

    @property
    def _present(self) -> datetime:
        return min(self.now, self.latest or self.now)

    @property
    def _end(self) -> datetime:
        return self._present + self.advance

    def _may_be_taken_early(self, entry: rows.Entry) -> bool:
        """Tell whether a drain may run a message early. A leased or newly failed one waits."""
        is_leased = entry.holder is not None and not entry.is_in_line and entry.due > self._present
        return not is_leased and entry.written_at <= self._present


# What a relay measures beside its deliveries: its gauges, and the floor.
#
# The *floor* is a time up to which the index holds no message, so that nobody need read before it.


_LONGEST_COUNT = 30.0


class Measurer:
    """Measures a relay's gauges, and finds the floor.

    Each measurement runs in the background, by itself, so a slow one holds up nothing else.
    """

    def __init__(self, database: object, driver: Driver, telemetry: OutboxTelemetry) -> None:
        self.floor = self.saved_floor = rows.EPOCH
        self.is_healthy: Callable[[], bool] | None = None
        self._store = Store(database, driver)
        self._counting_store = Store(database, driver)
        self._counting_store.request_timeout = _LONGEST_COUNT
        self._telemetry = telemetry
        self._values: dict[str, float] = {}
        self._jobs: dict[str, Job] = {}
        self._window = ScanWindow()
        self._is_closed = False
        metrics.add_gauge_source(self, Measurer._read_gauge)

    def _read_gauge(self, name: str) -> metrics.Readings:
        is_healthy, value = self.is_healthy, self._values.get(name)
        if name == RELAY_HEALTH and is_healthy is not None:
            return [(self._telemetry.database, int(is_healthy()))]
        return [] if self._is_closed or value is None else [(self._telemetry.database, value)]

    def start(self, oldest_polled: datetime | None) -> None:
        """Start the measurements in the background.

        `oldest_polled` is when the oldest row in the relay's backlog became due.
        """
        self._start(OLDEST_DUE, lambda: self._raise_the_floor(oldest_polled))
        if instruments() is not None:
            self._start(DEAD_MESSAGES, self._counting_store.count_dead)

    async def wait(self) -> None:
        for job in self._jobs.values():
            await job.join(None)

    def close(self) -> None:
        self._is_closed, self.is_healthy = True, None
        for job in self._jobs.values():
            job.cancel()

    def _start(self, name: str, measure: Callable[[], Awaitable[float]]) -> None:
        """Start one measurement, unless the last of its kind is still running."""

        async def run() -> None:
            with ignoring(*FAILURES, then=failed):
                self._values[name] = await measure()

        def failed(error: Exception) -> None:
            self._values.pop(name, None)  # An alert can tell a missing figure, not a stale one.
            if not self._is_closed:
                self._telemetry.unreachable(error)

        if name not in self._jobs or not self._jobs[name].is_running:
            self._jobs[name] = self._store.driver.background_job(run)
            self._jobs[name].start()

    async def _raise_the_floor(self, oldest_polled: datetime | None) -> float:
        """Raise the floor to the oldest message, and return how long that message has been due."""
        store, window = self._store, self._window
        self.saved_floor, now = await store.floor_and_time()
        floor = self.floor = max(self.floor, self.saved_floor)
        until = min(now, floor + window.span)
        # A message that no relay knows keeps the floor where it is, under more and more deletions.
        found, empty_until = await oldest(store, floor, floor + TICK)
        if found is None:
            reading = oldest(store, floor, until)
            found, empty_until = await window.resize_after(reading, until - floor)
        self.floor = max(floor, empty_until)
        due = min(now, oldest_polled or now, now if found is None else found.due)
        return (now - due).total_seconds()
