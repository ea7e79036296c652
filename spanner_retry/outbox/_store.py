"""The outbox's requests to one database. Each ends in time, or raises one of `FAILURES`."""

import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar, cast

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from .._core import options
from .._core.call import Call
from .._core.client import own_rows
from .._core.client.sessions import on_its_own_session
from .._core.deadlines import sender_for
from .._core.overrides import OVERRIDES
from .._core.runtime.drivers import Driver
from .._core.telemetry.report import SilentTelemetry
from .._stored.encoding import MOST_BYTES
from .._stored.tables import Table
from ..errors import SpannerRetryError
from ..policy import RetryPolicy
from . import _rows as rows
from ._rows import BY_TIME, FLOORS, INDEXED, OUTBOX, Entry, Lane

T = TypeVar("T")

FAILURES = GoogleAPIError, GoogleAuthError, SpannerRetryError
LONGEST_REQUEST = 5.0
_MOST_IN_A_REPLY = 3 << 20  # The most bytes of arguments, since a reply may be limited to 4 MiB.
PAGE = 200  # The most rows that one read asks for.
_TAG = "spanner_retry.outbox"
_FLOOR = "outbox"


class Store:
    """Sends the outbox's requests, and runs its transactions."""

    def __init__(self, database: Any, driver: Driver) -> None:
        self.request_timeout = LONGEST_REQUEST  # Seconds that a request and its resends may take.
        self.database = database
        self.driver = driver
        self._dialect = ""

    async def read(self, table: Table, columns: Sequence[str], keys: Sequence[str]) -> list[Any]:
        """Read rows by their keys, a page at a time."""
        pages = [await self._read(table, columns, page) for page in pages_of(keys)]
        return [row for found, _ in pages for row in found]

    async def entries_and_time(self, ids: Iterable[str]) -> tuple[list[Entry], datetime]:
        """Read the messages among `ids` that still exist, and the server's time."""
        wanted = list(ids)
        if not wanted:
            return [], (await self.floor_and_time())[1]
        found, now = await self._read(OUTBOX, INDEXED, wanted)
        return list(map(Entry.of, found)), now

    async def read_ranges(
        self, table: Table, columns: Sequence[str], ranges: Sequence[own_rows.KeyRange], limit: int
    ) -> tuple[list[Any], datetime]:
        """Read ranges of a table's one index, and return the rows with the server's time."""
        [index] = table.indexes
        return await self._read(table, columns, [], index=index.name, ranges=ranges, limit=limit)

    async def floor_and_time(self) -> tuple[datetime, datetime]:
        """Read the floor, up to which the polled lanes hold no message, and the server's time."""
        found, now = await self._read(FLOORS, FLOORS.column_names, [_FLOOR])
        floors = [rows.moment(at) for _, format_, at in found if FLOORS.can_read(format_)]
        return max([rows.EPOCH, *floors]), now

    async def save_floor(self, floor: datetime) -> None:
        """Store a floor. A floor stays true for good, so relays may overwrite each other's."""
        row = _FLOOR, FLOORS.latest_format, rows.on_the_wire(floor)
        mutation = own_rows.writing("insert_or_update", FLOORS.name, FLOORS.column_names, row)
        await self._send(own_rows.Outside.write, mutation)

    async def count_dead(self) -> int:
        """Count the dead messages. Without the hint, Spanner might scan every message."""
        self._dialect = self._dialect or await self._send(own_rows.Outside.dialect)
        force = f"FORCE_INDEX={BY_TIME.name}"
        hint = f"/*@ {force} */" if self._dialect == "postgresql" else f"@{{{force}}}"
        sql = f"SELECT COUNT(*) FROM {OUTBOX.name} {hint} WHERE lane = {Lane.DEAD.value}"
        [[count]] = await self._send(own_rows.Outside.query, sql)
        return int(count)

    async def delete(self, ids: Sequence[str]) -> None:
        await self._send(own_rows.Outside.write, own_rows.deleting(OUTBOX.name, ids))

    async def transact(self, work: Callable[["Edit"], Coroutine[Any, Any, T]]) -> T:
        """Run `work` as a transaction of our own, which reports nothing."""

        def callback(txn: Any) -> Any:
            return self.driver.run_or_return_awaitable(work(Edit(txn, self.driver)))

        bound = options.Callback(callback, (), {})
        call = Call(self.driver, self.database, bound, self._options(), (), SilentTelemetry)
        await call.run()
        if call.outcome.error is not None:
            raise call.outcome.error
        return cast(T, call.outcome.result)

    async def _read(self, table: Table, *args: Any, **where: Any) -> tuple[list[Any], datetime]:
        found, now = await self._send(own_rows.Outside.read, table.name, *args, **where)
        return found, rows.moment(now)

    async def _send(self, request: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        sender = sender_for(self.database, self.driver, self._options())
        return await on_its_own_session(lambda outside: request(outside, *args, **kwargs), sender)

    def _options(self) -> options.Options:
        """Build the options of the outbox's own requests and transactions."""
        # The isolation level is named, since a database may default to a weaker one.
        given = {"transaction_tag": _TAG, "isolation_level": "SERIALIZABLE"}
        seconds = self.request_timeout
        policy = RetryPolicy(deadline=seconds, grace=seconds / 4, side_effects="off")
        return options.parse({**given, "exclude_txn_from_change_streams": True, "policy": policy})


@dataclasses.dataclass
class Edit:
    """A read-write transaction on the outbox."""

    txn: Any
    driver: Driver
    _deleted: set[str] = dataclasses.field(default_factory=set)
    _read_ahead: dict[str, Entry | None] = dataclasses.field(default_factory=dict)

    async def read(self, ids: Iterable[str], columns: Sequence[str] = INDEXED) -> dict[str, Entry]:
        """Read messages, and return by id each one that still exists."""
        wanted = [id_ for id_ in ids if id_ not in self._deleted]
        unread = [id_ for id_ in wanted if id_ not in self._read_ahead]
        found = await self.read_rows(OUTBOX, columns, unread)
        entries = [*map(Entry.of, found), *map(self._read_ahead.get, wanted)]
        return {entry.id: entry for entry in entries if entry is not None}

    async def read_ahead(self, ids: Sequence[str]) -> None:
        """Read two or three messages whole, so that no later read of them needs a request."""
        found = await self.read(ids, rows.ALL_COLUMNS)
        self._read_ahead |= {id_: found.get(id_) for id_ in ids}

    async def read_rows(
        self, table: Table, columns: Sequence[str], keys: Iterable[str], **where: Any
    ) -> list[list[Any]]:
        """Read rows of any table of the outbox, with locks."""
        return await own_rows.read_in(self.driver, self.txn, table.name, columns, keys, **where)

    def update(self, changes: Sequence[rows.Row]) -> None:
        """Buffer updates of messages, which must all have the same columns."""
        if changes:
            self.txn.update(OUTBOX.name, list(changes[0]), [[*row.values()] for row in changes])

    def delete(self, ids: Sequence[str]) -> None:
        self._deleted.update(ids)
        own_rows.delete_in(self.txn, OUTBOX.name, ids)


def pages_of(ids: Sequence[str]) -> list[Sequence[str]]:
    """Split ids into groups that one read or one transaction can take."""
    return [ids[start : start + PAGE] for start in range(0, len(ids), PAGE)]


def parts_by_size(entries: Iterable[Entry]) -> Iterator[Sequence[Entry]]:
    """Split messages into groups whose arguments fit into one reply."""
    part: list[Entry] = []
    total = 0
    for entry in entries:
        size = min(4 * entry.arguments_size, MOST_BYTES)  # A character takes up to four bytes.
        if total + size > _MOST_IN_A_REPLY or len(part) == PAGE:
            yield part
            part, total = [], 0
        part.append(entry)
        total += size
    if part:
        yield part


# Reading a span of time in the index, in every shard, with no locks.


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
        """Read the next rows. Once there is a backlog, each page is from one random shard."""
        wanted = list(self._unread)
        if self._is_backlog:  # Relays that work through it in the same order would keep colliding.
            _, shard = OVERRIDES.rng.choice(wanted)
            wanted = [each for each in wanted if each[1] == shard]
        if not wanted:
            return []
        ranges = [self._unread[each] for each in wanted]
        found, read_at = await store.read_ranges(OUTBOX, INDEXED, ranges, size)
        entries = list(map(Entry.of, found))
        self.seen_until = min(self.seen_until, read_at)
        if len(entries) == size:
            last = entries[-1]
            position = last.lane, last.shard
            wanted = wanted[: wanted.index(position)]
            self._unread[position] = _key_of(last), self._unread[position][1]
            self._is_backlog = True
        for each in wanted:
            del self._unread[each]
        return entries


async def oldest(store: Store, after: datetime, until: datetime) -> tuple[Entry | None, datetime]:
    """Find a span's row with the earliest `polled_at`, and how far the span is surely empty.

    Each read finds the first row that is older than the last one found, so about five will do.
    """
    found, seen_until = None, until
    while after < until:
        ranges = _ranges(after, until, _POLLED)
        passed = (-1, -1) if found is None else (found.lane, found.shard)
        ahead = [each for position, each in ranges.items() if position > passed]
        if not ahead:
            break
        older, read_at = await store.read_ranges(OUTBOX, INDEXED, ahead, 1)
        seen_until = min(seen_until, read_at)
        if not older:
            break
        found = Entry.of(older[0])
        until = found.polled_at - TICK
    return found, min(until, seen_until)


def _ranges(
    after: datetime, until: datetime, lanes: tuple[Lane, ...]
) -> dict[tuple[int, int], own_rows.KeyRange]:
    """Build the key ranges of a span of time, by lane and shard, in the order of the index."""
    ends = {lane: (_key_tail(lane, after), _key_tail(lane, until)) for lane in lanes}
    return {
        (lane, shard): ([f"{lane:d}", str(shard), *start], [f"{lane:d}", str(shard), *end])
        for lane, (start, end) in ends.items()
        for shard in range(rows.SHARDS)
    }


def _key_tail(lane: Lane, polled_at: datetime) -> own_rows.Key:
    if lane is Lane.BY_DUE_TIME:
        return [rows.on_the_wire(polled_at)]
    written_at = polled_at - rows.DELAY if lane is Lane.DELAYED else polled_at
    return [None, rows.on_the_wire(written_at)]


def _key_of(entry: Entry) -> own_rows.Key:
    due_at = None if entry.due_at is None else rows.on_the_wire(entry.due_at)
    return [str(entry.lane), str(entry.shard), due_at, rows.on_the_wire(entry.written_at), entry.id]
