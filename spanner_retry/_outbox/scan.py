"""Reading a span of time in the index, in every shard, with no locks."""

from datetime import datetime, timedelta

from .._client.own_rows import Key, KeyRange
from .._core.seam import SEAM
from . import rows
from .rows import Entry, Lane
from .store import Store

PAGE = 200
TICK = timedelta(microseconds=1)
_POLLED = Lane.PROMPT, Lane.DELAYED, Lane.BY_DUE_TIME


class Scan:
    """The rows whose `polled_at` is past `after`, up to and including `until`, page by page.

    The pages are read at different times. Meanwhile a row can only move past `until`, or to the
    BY_DUE_TIME lane of its shard. That is read after the shard's other lanes, so no row is missed.
    """

    def __init__(self, after: datetime, until: datetime, lanes: tuple[Lane, ...] = _POLLED) -> None:
        self.until = until
        # A read can have an earlier timestamp than the one before it, and a row can still commit
        # in between. So the scan vouches only for the time that all of its reads have seen.
        self.seen_until = until
        self._unread = _ranges(after, until, lanes) if after < until else {}
        self._is_backlog = False

    @property
    def is_done(self) -> bool:
        return not self._unread

    async def page(self, store: Store, size: int = PAGE) -> list[Entry]:
        wanted = list(self._unread)
        if self._is_backlog:  # Relays that work through it in the same order would keep colliding.
            _, shard = SEAM.rng.choice(wanted)
            wanted = [each for each in wanted if each[1] == shard]
        if not wanted:
            return []
        entries, read_at = await store.read_index([self._unread[each] for each in wanted], size)
        self.seen_until = min(self.seen_until, read_at)
        if len(entries) == size:
            last = entries[-1]
            wanted = wanted[: wanted.index(place := (last.lane, last.shard))]
            self._unread[place] = _key_of(last), self._unread[place][1]
            self._is_backlog = True
        for each in wanted:
            del self._unread[each]
        return entries


async def oldest(store: Store, after: datetime, until: datetime) -> tuple[Entry | None, datetime]:
    """The row of that span with the earliest `polled_at`, and how far the span is sure to be empty.

    Each read finds the first row that is older than the last one found, so about five will do.
    """
    found, seen_until = None, until
    while after < until:
        ranges = _ranges(after, until, _POLLED)
        passed = (-1, -1) if found is None else (found.lane, found.shard)
        if not (ahead := [each for place, each in ranges.items() if place > passed]):
            break
        older, read_at = await store.read_index(ahead, 1)
        seen_until = min(seen_until, read_at)
        if not older:
            break
        found, until = older[0], older[0].polled_at - TICK
    return found, min(until, seen_until)


def _ranges(
    after: datetime, until: datetime, lanes: tuple[Lane, ...]
) -> dict[tuple[int, int], KeyRange]:
    """By lane and shard, in the order of the index."""
    ends = {lane: (_key_tail(lane, after), _key_tail(lane, until)) for lane in lanes}
    return {
        (lane, shard): ([f"{lane:d}", str(shard), *start], [f"{lane:d}", str(shard), *end])
        for lane, (start, end) in ends.items()
        for shard in range(rows.SHARDS)
    }


def _key_tail(lane: Lane, polled_at: datetime) -> Key:
    if lane is Lane.BY_DUE_TIME:
        return [rows.on_the_wire(polled_at)]
    return [None, rows.on_the_wire(polled_at - rows.DELAY * (lane is Lane.DELAYED))]


def _key_of(entry: Entry) -> Key:
    due_at = None if entry.due_at is None else rows.on_the_wire(entry.due_at)
    return [str(entry.lane), str(entry.shard), due_at, rows.on_the_wire(entry.written_at), entry.id]
