"""The rows that we keep in users' databases. This is a stored format: see docs/tables.md."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.api_core.exceptions import InvalidArgument, NotFound

from ..errors import TransactionUsageError

FORMAT_VERSION = 1
COMMIT_TIMESTAMP = "spanner.commit_timestamp()"

COMMITS = "spanner_retry_commits"
COMMIT_COLUMNS = ("id", "format_version", "kind", "written_at")
MARKER, FENCE = "marker", "fence"
MARKER_DAYS = 7

KEYS = "spanner_retry_keys"
KEY_COLUMNS = ("key_hash", "format_version", "fingerprint", "result", "expires_at", "written_at")

OUTBOX = "spanner_retry_outbox"
OUTBOX_INDEX = "spanner_retry_outbox_by_time"

FLOORS = "spanner_retry_floors"
FLOOR_COLUMNS = ("id", "format_version", "empty_until")

_MISSING = re.compile(r"(?:Table not found: |relation \")(spanner_retry_\w+)", re.IGNORECASE)


class KeyRow(NamedTuple):
    key_hash: str
    format_version: int
    fingerprint: str
    result: str
    expires_at: Any
    written_at: Any = COMMIT_TIMESTAMP


class OutboxRow(NamedTuple):
    """A new message."""

    id: str
    name: str
    arguments: str
    arguments_size: int
    traceparent: str | None
    shard: int
    lane: int
    wait_ms: int
    deliveries: int
    holder: str | None
    format_version: int = FORMAT_VERSION
    created_at: str = COMMIT_TIMESTAMP
    written_at: str = COMMIT_TIMESTAMP


def commit_row(marker: str, kind: str) -> Sequence[object]:
    return marker, FORMAT_VERSION, kind, COMMIT_TIMESTAMP


def missing_table(error: BaseException, database: str) -> TransactionUsageError | None:
    """What to raise in place of `error`, if it says that one of our tables does not exist."""
    if not isinstance(error, NotFound | InvalidArgument):
        return None
    if (match := _MISSING.search(str(error.message))) is None:
        return None
    missing = TransactionUsageError(
        f"The database has no table {match[1]}, so this call committed nothing. Create our tables "
        f"with: spanner-retry schema --apply --database {database}"
    )
    missing.__cause__ = error
    return missing
