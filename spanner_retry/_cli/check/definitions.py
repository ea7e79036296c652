"""Comparing how our tables and indexes are defined in a database with how they should be.

A table that was made by hand, or by a migration tool, can have every name and still not work.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._rules.tables import PREFIX
from ..._storage.tables import Column, Index, Syntax, Table

_YES = True, "YES"  # The dialects differ.
_TYPES = {
    "text": ("STRING", "character varying", "text"),
    "integer": ("INT64", "bigint"),
    "timestamp": ("TIMESTAMP", "timestamp with time zone", "spanner.commit_timestamp"),
}
_TYPES["commit timestamp"] = _TYPES["timestamp"]


class Definitions:
    """What the information schema says. Whatever is missing is `ddl`'s to report."""

    def __init__(self, query: Callable[[str], Iterable[Any]], syntax: Syntax) -> None:
        def ask(columns: str, view: str) -> list[Any]:
            ours = f"table_schema = '{syntax.default_schema}' AND table_name LIKE '{PREFIX}%'"
            return list(query(f"SELECT {columns} FROM information_schema.{view} WHERE {ours}"))

        is_postgresql = bool(syntax.default_schema)
        self._columns = ask(
            "table_name, column_name, spanner_type, is_nullable, column_default IS NULL", "columns"
        )
        where = "filter" if is_postgresql else "''"
        self._indexes = ask(
            f"table_name, index_name, is_unique, is_null_filtered, {where}", "indexes"
        )
        self._keys = ask(
            "table_name, index_name, ordinal_position, column_name, column_ordering",
            "index_columns",
        )
        for_all = '"all"' if is_postgresql else "`all`"
        streams = query(
            f"SELECT change_stream_name, {for_all} FROM information_schema.change_streams"
        )
        self.streams_for_all = sorted([name for name, is_for_all in streams if is_for_all in _YES])

    def faults_of_table(self, table: Table) -> Iterator[str]:
        ours = {column.name: column for column in table.columns}
        for table_name, name, kind, is_nullable, lacks_a_default in sorted(self._columns):
            if table_name != table.name:
                continue
            column = ours.get(name)
            if column is not None and not _is_wide_enough(kind, column):
                yield f"its column {name} has the type {kind}"
            may_be_left_out = lacks_a_default if column is None else column.is_nullable
            if may_be_left_out and is_nullable not in _YES:
                yield f"its column {name} is NOT NULL"
        yield from self._faults_of_key(table, "PRIMARY_KEY", (table.columns[0].name,))

    def faults_of_index(self, table: Table, index: Index) -> Iterator[str]:
        for table_name, name, is_unique, is_null_filtered, condition in self._indexes:
            if (table_name, name) == (table.name, index.name):
                if is_null_filtered in _YES or condition:
                    yield "it is filtered, which hides rows"
                if is_unique in _YES:
                    yield "it is unique"
        yield from self._faults_of_key(table, index.name, index.key)

    def _faults_of_key(self, table: Table, index: str, wanted: tuple[str, ...]) -> Iterator[str]:
        found = [row[2:] for row in self._keys if row[:2] == [table.name, index] and row[2]]
        found.sort(key=lambda row: int(row[0]))
        key = tuple([name for _, name, _ in found])
        if key != wanted:
            yield f"its key is ({', '.join(key)}), and not ({', '.join(wanted)})"
        for _, name, ordering in found:
            if not ordering.startswith("ASC"):
                yield f"it sorts {name} in descending order"


def _is_wide_enough(kind: str, column: Column) -> bool:
    length = re.search(r"\((\d+)\)", kind)
    if length and (column.length is None or int(length[1]) < column.length):
        return False
    return kind.partition("(")[0] in _TYPES[column.type]
