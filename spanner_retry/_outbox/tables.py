"""The tables of durable hooks. This is a stored format: see docs/tables.md."""

import enum

from .._storage.tables import Column, Expiry, Index, Table


class Format(enum.IntEnum):
    """Of a message. It is written in the oldest one that can hold it."""

    PLAIN = 1
    ORDERED = 2  # It has an order key.
    PYDANTIC = 3  # An argument is `$typed`. This and the next are only read.
    PYDANTIC_ORDERED = 4
    EXTENDED = 5  # It has baggage, or a tag that the first format lacks.
    EXTENDED_ORDERED = 6


ORDERED_FORMATS = Format.ORDERED, Format.PYDANTIC_ORDERED, Format.EXTENDED_ORDERED

BY_TIME = Index(
    "spanner_retry_outbox_by_time",
    key=("lane", "shard", "due_at", "written_at", "id"),
    stored=("format_version", "name", "arguments_size", "wait_ms", "deliveries", "holder"),
)

OUTBOX = Table(
    "spanner_retry_outbox",
    (
        Column("id", "text", 32),
        Column("format_version", "integer"),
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
    ),
    plain_format=1,
    readable_formats=frozenset(Format),
    indexes=(BY_TIME,),
)

FLOORS = Table(
    "spanner_retry_floors",
    (
        Column("id", "text", 32),
        Column("format_version", "integer"),
        Column("empty_until", "timestamp"),
    ),
    plain_format=1,
    readable_formats=frozenset({1}),
    expiry=Expiry("empty_until", 30),
)

IN_ORDER = Index(
    "spanner_retry_places_in_order",
    key=("key_hash", "queued_at", "ordinal"),
    stored=("format_version", "next_id"),
)

PLACES = Table(
    "spanner_retry_places",
    (
        Column("id", "text", 32),
        Column("format_version", "integer"),
        Column("key_hash", "text", 64),
        Column("queued_at", "commit timestamp"),
        Column("ordinal", "text", 40),
        Column("next_id", "text", 32, is_nullable=True),
    ),
    plain_format=1,
    readable_formats=frozenset({1}),
    indexes=(IN_ORDER,),
)

BLOCKING = Index("spanner_retry_lines_blocking", key=("blocks", "key_hash"), stored=("head_id",))

LINES = Table(
    "spanner_retry_lines",
    (
        Column("key_hash", "text", 64),
        Column("format_version", "integer"),
        Column("head_id", "text", 32, is_nullable=True),
        Column("tail_id", "text", 32, is_nullable=True),
        Column("blocks", "integer"),
        Column("last_queued_at", "timestamp"),
        Column("last_ordinal", "text", 40),
        Column("emptied_at", "commit timestamp", is_nullable=True),
    ),
    plain_format=1,
    readable_formats=frozenset({1}),
    expiry=Expiry("emptied_at", 7),
    indexes=(BLOCKING,),
)
