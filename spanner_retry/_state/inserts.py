"""The little that a call knows of our tables: rows to add to its Commit, and a missing table."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.api_core.exceptions import InvalidArgument, NotFound

from ..errors import TransactionUsageError

COMMIT_TIMESTAMP = "spanner.commit_timestamp()"
PREFIX = "spanner_retry_"  # Of the name of every table of ours.

_MISSING = re.compile(rf"(?:Table not found: |relation \")({PREFIX}\w+)", re.IGNORECASE)


class Insert(NamedTuple):
    """Rows for a Commit. If one of their keys is taken, the Commit fails."""

    table: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_worth_a_commit: bool = True  # Even if the callback did nothing else.


def missing_table(error: BaseException, database: str) -> TransactionUsageError | None:
    """What to raise in place of `error`, if it says that one of our tables does not exist."""
    if not isinstance(error, NotFound | InvalidArgument):
        return None
    match = _MISSING.search(str(error.message))
    if match is None:
        return None
    missing = TransactionUsageError(
        f"The database has no table {match[1]}, so this call committed nothing. Create our tables "
        f"with: spanner-retry schema --apply --database {database}"
    )
    missing.__cause__ = error
    return missing
