"""The tables of messages and of floors. This is a stored format: see docs/tables.md."""

from .._rules.tables import Column, Expiry, Index, Table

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
    readable_formats=frozenset({1}),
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
