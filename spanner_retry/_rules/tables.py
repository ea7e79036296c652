"""How a feature describes a table that it keeps in users' databases. See docs/tables.md."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from google.api_core.exceptions import InvalidArgument, NotFound

from ..errors import TransactionUsageError

COMMIT_TIMESTAMP = "spanner.commit_timestamp()"
PREFIX = "spanner_retry_"  # Of the name of every table of ours.

_MISSING = re.compile(rf"(?:Table not found: |relation \")({PREFIX}\w+)", re.IGNORECASE)


class Column(NamedTuple):
    name: str
    type: Literal["text", "integer", "timestamp", "commit timestamp"]
    length: int | None = None  # The most characters of a text, if it is limited.
    is_nullable: bool = False


class Index(NamedTuple):
    name: str
    key: tuple[str, ...]
    stored: tuple[str, ...]


class Expiry(NamedTuple):
    """A row deletion policy."""

    column: str
    days: int


@dataclass(frozen=True)
class Table:
    """Its first column is its key, and each row names its format in `format_version`.

    Old and new releases run side by side, so a row is written in the oldest format that can hold
    it. That is `plain_format`, unless the row uses something that a later format brought.
    """

    name: str
    columns: tuple[Column, ...]
    plain_format: int
    readable_formats: frozenset[int]
    expiry: Expiry | None = None
    indexes: tuple[Index, ...] = ()

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def can_read(self, format_version: int | str) -> bool:
        return int(format_version) in self.readable_formats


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
    if (match := _MISSING.search(str(error.message))) is None:
        return None
    missing = TransactionUsageError(
        f"The database has no table {match[1]}, so this call committed nothing. Create our tables "
        f"with: spanner-retry schema --apply --database {database}"
    )
    missing.__cause__ = error
    return missing
