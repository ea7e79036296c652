"""Reading the index forwards in time, page by page."""

from collections.abc import Awaitable
from datetime import datetime, timedelta
from typing import TypeVar

from google.api_core.exceptions import DeadlineExceeded

from .. import rows
from ..rows import Entry
from ..scan import Scan
from ..store import Store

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
        try:
            result = await read
        except DeadlineExceeded:
            self.span = max(span / 2, _NARROWEST)
            raise
        if span >= self.span:
            self.span = min(self.span * 2, _WIDEST)
        return result


class Poller:
    """Spanner keeps deleted rows for days, so it reads no span of the index twice."""

    def __init__(
        self,
        store: Store,
        page_size: int,
        cursor: datetime = rows.EPOCH,
        latest: datetime | None = None,
        advance: timedelta = timedelta(0),
    ) -> None:
        self.cursor = cursor  # Every row up to this time has been read.
        self.latest = latest  # If set, nothing after it is read.
        self.now = rows.EPOCH  # The server's, when it last asked.
        self.is_caught_up = False
        self._advance = advance  # For a drain, which also reads what will be due that much later.
        self._store = store
        self._page_size = page_size
        self._scan: Scan | None = None
        self._window = ScanWindow()

    def again(self, page_size: int, cursor: datetime) -> "Poller":
        """Another with the same end, that starts from `cursor`."""
        return Poller(self._store, page_size, cursor, self.latest, self._advance)

    @property
    def starts_a_scan(self) -> bool:
        """Whether its next page will look up to the present."""
        return self._scan is None or self._scan.until > self.cursor + self._window.span

    async def page(self) -> list[Entry]:
        """The next rows. Once it `is_caught_up`, this starts on those that have come since."""
        if self.starts_a_scan or self._scan is None:
            floor, self.now = await self._store.floor_and_time()
            self.cursor, self.is_caught_up = max(self.cursor, floor), False
            self._scan = Scan(self.cursor, min(self._end, self.cursor + self._window.span))
        scan = self._scan
        reading = scan.page(self._store, self._page_size)
        entries = await self._window.resize_after(reading, scan.until - self.cursor)
        if scan.is_done:
            self.cursor, self._scan = max(self.cursor, scan.seen_until), None
            self.is_caught_up = scan.until == self._end
        return list(filter(self._may_be_taken_early, entries)) if self._advance else entries

    @property
    def _present(self) -> datetime:
        return min(self.now, self.latest or self.now)

    @property
    def _end(self) -> datetime:
        return self._present + self._advance

    def _may_be_taken_early(self, entry: Entry) -> bool:
        """Not one that someone is running, nor one that has failed in this drain."""
        is_leased = entry.holder is not None and not entry.is_in_line and entry.due > self._present
        return not is_leased and entry.written_at <= self._present
