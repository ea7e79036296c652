"""A relay's place in time: how far it has read, and below which time there is nothing to read."""

from collections.abc import Awaitable
from datetime import timedelta
from typing import TypeVar

from google.api_core.exceptions import DeadlineExceeded

from .. import rows
from ..rows import Entry
from ..scan import TICK, Scan, oldest
from ..store import Store

T = TypeVar("T")

_SHORTEST_REACH = timedelta(seconds=1)
_LONGEST_REACH = timedelta(days=365_000)


class ScanWindow:
    """The most time that one read may cover.

    After a long pause, a span can hold more deleted rows than one request can pass over.
    """

    def __init__(self) -> None:
        self.span = _LONGEST_REACH

    async def resize_after(self, read: Awaitable[T], span: timedelta) -> T:
        try:
            result = await read
        except DeadlineExceeded:
            self.span = max(span / 2, _SHORTEST_REACH)
            raise
        if span >= self.span:
            self.span = min(self.span * 2, _LONGEST_REACH)
        return result


class Poller:
    """Spanner keeps deleted rows for days, so no span of the index is polled twice."""

    def __init__(self, store: Store) -> None:
        self.now = rows.EPOCH  # The server's, when we last asked.
        self.is_caught_up = False
        self._store = store
        self._cursor = self._floor = self._saved_floor = rows.EPOCH
        self._scan: Scan | None = None
        self._scan_began = rows.EPOCH
        self._cursor_reach, self._floor_reach = ScanWindow(), ScanWindow()

    async def page(self) -> list[Entry]:
        """The next rows. Once it `is_caught_up`, this starts on those that have come since."""
        reach = self._cursor_reach
        if self._scan is None or self._scan.until > self._cursor + reach.span:
            await self._ask_the_time()
            self._cursor = max(self._cursor, self._floor)
            self._scan = Scan(self._cursor, min(self.now, self._cursor + reach.span))
            self._scan_began, self.is_caught_up = self.now, False
        scan = self._scan
        entries = await reach.resize_after(scan.page(self._store), scan.until - self._cursor)
        if scan.is_done:
            self._cursor, self._scan = max(self._cursor, scan.until), None
            self.is_caught_up = scan.until == self._scan_began
        return entries

    def rewind(self) -> None:
        self._cursor, self._scan, self.is_caught_up = rows.EPOCH, None, False

    async def raise_the_floor(self) -> float:
        """Returns for how many seconds the oldest message has been due."""
        await self._ask_the_time()
        floor, reach = self._floor, self._floor_reach
        until = min(self.now, floor + reach.span)
        # A message that no relay knows keeps the floor where it is, under more and more deletions.
        found = await oldest(self._store, floor, floor + TICK)
        found = found or await reach.resize_after(oldest(self._store, floor, until), until - floor)
        self._floor = max(floor, until if found is None else found.polled_at - TICK)
        return 0.0 if found is None else max(0.0, (self.now - found.due).total_seconds())

    async def save_the_floor(self) -> None:
        """For the next relay that starts, and for the operators' commands."""
        if self._floor > self._saved_floor:
            await self._store.save_floor(self._floor)

    async def _ask_the_time(self) -> None:
        self._saved_floor, self.now = await self._store.floor_and_time()
        self._floor = max(self._floor, self._saved_floor)
