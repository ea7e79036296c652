"""The tables of markers and of keys. This is a stored format: see docs/reference/tables.md."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._state.inserts import COMMIT_TIMESTAMP
from .._storage.tables import Column, Expiry, Table

MARKER, FENCE = "marker", "fence"  # The kinds of row in COMMITS.
MARKER_DAYS = 7


class KeyFormat(enum.IntEnum):
    """A key is written in the oldest one that can hold it."""

    PLAIN = 1
    PYDANTIC = 2  # Its result is `$typed`. This is only read.
    EXTENDED = 3  # Its fingerprint has the function's module and class, or its result a later tag.


COMMITS = Table(
    "spanner_retry_commits",
    (
        Column("id", "text", 32),
        Column("format_version", "integer"),
        Column("kind", "text", 16),
        Column("written_at", "commit timestamp"),
    ),
    plain_format=1,
    readable_formats=frozenset({1}),
    expiry=Expiry("written_at", MARKER_DAYS),
)

KEYS = Table(
    "spanner_retry_keys",
    (
        Column("key_hash", "text", 64),
        Column("format_version", "integer"),
        Column("fingerprint", "text", 64),
        Column("result", "text"),
        Column("expires_at", "timestamp"),
        Column("written_at", "commit timestamp"),
    ),
    plain_format=1,
    readable_formats=frozenset(KeyFormat),
    expiry=Expiry("expires_at", 0),
)


class KeyRow(NamedTuple):
    key_hash: str
    format_version: int
    fingerprint: str
    result: str
    expires_at: Any
    written_at: Any = COMMIT_TIMESTAMP


def commit_row(marker: str, kind: str) -> Sequence[object]:
    return marker, COMMITS.plain_format, kind, COMMIT_TIMESTAMP
