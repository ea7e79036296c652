"""The tables of durable hooks, and where a message stands in them. See docs/reference/tables.md.

A message is due at `written_at + wait_ms`. Each change of state sets `written_at` to its commit
timestamp, so a host's clock has no say, and however late a Commit lands, its row enters the index
ahead of every relay's cursor.
"""

import enum
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from .._core.client.own_rows import COMMIT_TIMESTAMP
from .._stored.old_formats import OLD_ORDERED_FORMATS
from .._stored.tables import Column, Expiry, Index, our_table

# The formats of a new message, without an order key and with one. Earlier ones are only read.
PLAIN_FORMAT, ORDERED_FORMAT = 5, 6

BY_TIME = Index(
    "spanner_retry_outbox_by_time",
    key=("lane", "shard", "due_at", "written_at", "id"),
    stored=("format_version", "name", "arguments_size", "wait_ms", "deliveries", "holder"),
)

OUTBOX = our_table(
    "spanner_retry_outbox",
    Column("id", "text", 32),
    Column("name", "text", 128),
    Column("arguments", "text"),
    Column("arguments_size", "integer"),
    Column("traceparent", "text", is_nullable=True),
    Column("created_at", "commit timestamp"),
    Column("shard", "integer"),
    Column("lane", "integer"),
    Column("written_at", "commit timestamp"),
    Column("wait_ms", "integer"),
    Column("due_at", "timestamp", is_nullable=True),
    Column("deliveries", "integer"),
    Column("holder", "text", 64, is_nullable=True),
    Column("last_error", "text", is_nullable=True),
    latest_format=ORDERED_FORMAT,
    indexes=(BY_TIME,),
)

FLOORS = our_table(
    "spanner_retry_floors",
    Column("id", "text", 32),
    Column("empty_until", "timestamp"),
    expiry=Expiry("empty_until", 30),
)

IN_ORDER = Index(
    "spanner_retry_places_in_order",
    key=("key_hash", "queued_at", "ordinal"),
    stored=("format_version", "next_id"),
)

PLACES = our_table(
    "spanner_retry_places",
    Column("id", "text", 32),
    Column("key_hash", "text", 64),
    Column("queued_at", "commit timestamp"),
    Column("ordinal", "text", 40),
    Column("next_id", "text", 32, is_nullable=True),
    indexes=(IN_ORDER,),
)

BLOCKING = Index("spanner_retry_lines_blocking", key=("blocks", "key_hash"), stored=("head_id",))

LINES = our_table(
    "spanner_retry_lines",
    Column("key_hash", "text", 64),
    Column("head_id", "text", 32, is_nullable=True),
    Column("tail_id", "text", 32, is_nullable=True),
    Column("blocks", "integer"),
    Column("last_queued_at", "timestamp"),
    Column("last_ordinal", "text", 40),
    Column("emptied_at", "commit timestamp", is_nullable=True),
    expiry=Expiry("emptied_at", 7),
    indexes=(BLOCKING,),
)


# Where a message stands, and the writes that move it.


Row = dict[str, Any]  # What to write, by column.

SHARDS = 16
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LONGEST_WAIT = 365 * 86_400.0
CALL, RELAY = "call-", "relay-"  # How the name of a holder starts.
IN_LINE = "line"  # The holder of an ordered message that has not had its turn.


class Lane(enum.IntEnum):
    """The part of the index that a row is in."""

    PROMPT = 0  # Polled as soon as it is written.
    DELAYED = 1  # Polled `DELAY` later, by when most leased rows have been deleted.
    BY_DUE_TIME = 2  # It was polled before it was due, and is now ordered by `due_at`.
    DEAD = 3  # Never polled.
    BLOCKED = 4  # Never polled. It is behind another message with its order key.


DELAY = timedelta(seconds=5)


class Entry(NamedTuple):
    """A message's row. The first five fields are its key in the index."""

    lane: int
    shard: int
    due_at: datetime | None
    written_at: datetime
    id: str
    format_version: int
    name: str
    arguments_size: int
    wait_ms: int
    deliveries: int
    holder: str | None
    # The index lacks these columns, so they have their defaults unless a read asked for them.
    last_error: str | None = None
    arguments: str = ""
    traceparent: str | None = None

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Entry":
        """Build an entry from a row, as the wire or the client gives it."""
        lane, shard, due_at, written_at, id_, version, name, size, wait, count, *texts = row
        key = int(lane), int(shard), due_at and moment(due_at), moment(written_at), id_
        return cls(*key, int(version), name, int(size), int(wait), int(count), *texts)

    @property
    def is_ordered(self) -> bool:
        return self.format_version in (ORDERED_FORMAT, *OLD_ORDERED_FORMATS)

    @property
    def is_in_line(self) -> bool:
        return self.is_ordered and self.holder == IN_LINE

    @property
    def wait(self) -> float:
        return _bounded(self.wait_ms / 1000)

    @property
    def due(self) -> datetime:
        return self.written_at + timedelta(seconds=self.wait)

    @property
    def polled_at(self) -> datetime:
        """The time at which a relay's cursor reaches the row."""
        if self.due_at is not None:
            return self.due_at
        return self.written_at + DELAY if self.lane == Lane.DELAYED else self.written_at


# The columns that a read can ask for.
ALL_COLUMNS = Entry._fields
INDEXED = ALL_COLUMNS[: ALL_COLUMNS.index("last_error")]
WITH_ERROR = *INDEXED, "last_error"


def new(id_: str, name: str, arguments: str, traceparent: str | None, delay: float = 0) -> Row:
    """Build the row of a new message, which nobody holds."""
    return {
        "id": id_,
        "format_version": PLAIN_FORMAT,
        "name": name,
        "arguments": arguments,
        "arguments_size": len(arguments),
        "traceparent": traceparent,
        "created_at": COMMIT_TIMESTAMP,
        "shard": int(id_, 16) % SHARDS,
        **_state(delay, deliveries=0, holder=None),
    }


def leased(row: Row, holder: str, lease: float) -> Row:
    """Mark a new row as leased, with its first delivery under way."""
    return row | _state(lease, deliveries=1, holder=holder)


def in_line(row: Row) -> Row:
    """Give a new row the format and the holder of a message that has an order key."""
    return row | {"format_version": ORDERED_FORMAT, "holder": IN_LINE}


def blocked(id_: str) -> Row:
    """Build the update that moves a message to the lane for blocked messages."""
    return {"id": id_, "lane": Lane.BLOCKED.value}


def changed(
    id_: str, wait: float | None, deliveries: int, holder: str | None, last_error: str | None
) -> Row:
    """Build the update of a message's state. With no `wait`, the message is dead."""
    return {"id": id_, "due_at": None, "last_error": last_error, **_state(wait, deliveries, holder)}


def due_now(id_: str) -> Row:
    """Build the update of an ordered message whose turn has come."""
    return changed(id_, wait=0, deliveries=0, holder=None, last_error=None)


def reindexed(entry: Entry) -> Row:
    """Build the update that moves a row to its due time in the index, and keeps its state.

    No cursor passes a row that is not due until this has committed, so it needs no new timestamp.
    """
    return {"id": entry.id, "due_at": entry.due, "lane": Lane.BY_DUE_TIME.value}


def moment(value: str | datetime) -> datetime:
    """Convert a timestamp from the wire or from the client to a plain `datetime`."""
    return datetime.fromisoformat(value if isinstance(value, str) else value.isoformat())


def on_the_wire(value: datetime) -> str:
    """Format a time as Spanner's requests carry timestamps."""
    return value.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _state(wait: float | None, deliveries: int, holder: str | None) -> Row:
    """Build the columns of a message's state. The length of `wait` chooses the lane."""
    lane = Lane.DELAYED if wait and wait >= DELAY.total_seconds() else Lane.PROMPT
    return {
        "lane": (Lane.DEAD if wait is None else lane).value,
        "written_at": COMMIT_TIMESTAMP,
        "wait_ms": round(_bounded(wait or 0) * 1000),
        "deliveries": deliveries,
        "holder": holder,
    }


def _bounded(wait: float) -> float:
    return min(max(0.0, wait), LONGEST_WAIT)
