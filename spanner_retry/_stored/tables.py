"""How a feature describes a table of ours, and its DDL. See docs/reference/tables.md.

Each feature has its own `Table`s, and `schema.py` lists them all. From those descriptions come the
statements in each dialect, both to create the tables and to add whatever a database lacks.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .._core.client.own_rows import PREFIX

Dialect = Literal["googlesql", "postgresql"]

Query = Callable[[str], Iterable[Any]]  # Runs SQL, and returns its rows.
_TIMEOUT = 30


class Column(NamedTuple):
    name: str
    type: Literal["text", "integer", "timestamp", "commit timestamp"]
    length: int | None = None  # The maximum length of a text column, if it has one.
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
    """A table of ours. Its first column is its key, and `format_version` has each row's format.

    Formats are numbered from 1, and each release reads all of them up to `latest_format`.
    """

    name: str
    columns: tuple[Column, ...]
    latest_format: int = 1
    expiry: Expiry | None = None
    indexes: tuple[Index, ...] = ()

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def can_read(self, format_version: int | str) -> bool:
        return 1 <= int(format_version) <= self.latest_format


def our_table(name: str, key: Column, *others: Column, **details: Any) -> Table:
    """Describe a table whose columns are its key, `format_version` and the others."""
    return Table(name, (key, Column("format_version", "integer"), *others), **details)


class Syntax(NamedTuple):
    """How one dialect spells the parts of our DDL."""

    types: dict[str, str]
    commit_timestamp: str
    limited_text: str
    commit_timestamp_option: str
    key_in_column: bool  # Whether PRIMARY KEY follows the column, or else the table.
    expiry: str
    stored: str
    add_stored: str
    default_schema: str
    commit_timestamps: tuple[str, str]  # The view and the condition that find such columns.


DIALECTS = {
    "googlesql": Syntax(
        types={"text": "STRING(MAX)", "integer": "INT64", "timestamp": "TIMESTAMP"},
        commit_timestamp="TIMESTAMP",
        limited_text="STRING({})",
        commit_timestamp_option=" OPTIONS (allow_commit_timestamp = true)",
        key_in_column=False,
        expiry="ROW DELETION POLICY (OLDER_THAN({}, INTERVAL {} DAY))",
        stored="STORING",
        add_stored="ADD STORED COLUMN",
        default_schema="",
        commit_timestamps=("column_options", "option_name = 'allow_commit_timestamp'"),
    ),
    "postgresql": Syntax(
        types={"text": "text", "integer": "bigint", "timestamp": "timestamptz"},
        commit_timestamp="spanner.commit_timestamp",
        limited_text="varchar({})",
        commit_timestamp_option="",
        key_in_column=True,
        expiry="TTL INTERVAL '{1} days' ON {0}",
        stored="INCLUDE",
        add_stored="ADD INCLUDE COLUMN",
        default_schema="public",
        commit_timestamps=("columns", "spanner_type = 'spanner.commit_timestamp'"),
    ),
}


class Addition(NamedTuple):
    """One thing that a database lacks, in words and as the DDL that adds it."""

    what: str
    statement: str


class Found(NamedTuple):
    """What a database has of our tables. Each column is a pair of its owner's name and its own."""

    expiries: dict[str, str | None]  # For each table, the text of its row deletion policy.
    columns: set[tuple[str, str]]
    commit_timestamps: set[tuple[str, str]]
    index_columns: set[tuple[str, str]]


def statements_to_create(tables: Iterable[Table], syntax: Syntax) -> list[str]:
    """List the DDL that creates the tables in an empty database."""
    return [each.statement for each in _additions(tables, Found({}, set(), set(), set()), syntax)]


def additions_for(database: Any, tables: Iterable[Table], syntax: Syntax) -> list[Addition]:
    """List what a database lacks of the given tables.

    Nothing is dropped, and a row deletion policy that differs from ours is left as it is.
    """
    with database.snapshot(multi_use=True) as snapshot:
        found = look(lambda sql: snapshot.execute_sql(sql, timeout=_TIMEOUT), syntax)
    return _additions(tables, found, syntax)


def look(query: Query, syntax: Syntax) -> Found:
    """Read from the information schema which of our tables, columns and indexes exist."""

    find = functools.partial(ask, query, syntax)
    return Found(
        dict(find("row_deletion_policy_expression", "tables")),
        find("column_name", "columns"),
        find("column_name", *syntax.commit_timestamps),
        {row[1:] for row in find("index_name, column_name", "index_columns")},
    )


def ask(query: Query, syntax: Syntax, columns: str, view: str, where: str = "TRUE") -> set[Any]:
    """Read a view of the information schema for our tables. Each row starts with the table."""
    ours = f"table_schema = '{syntax.default_schema}' AND table_name LIKE '{PREFIX}%'"
    sql = f"SELECT table_name, {columns} FROM information_schema.{view} WHERE {where} AND {ours}"
    return set(map(tuple, query(sql)))


def _additions(tables: Iterable[Table], found: Found, syntax: Syntax) -> list[Addition]:
    additions: list[Addition] = []
    for table in tables:
        additions += additions_to_table(table, found, syntax)
        if table.expiry and table.name in found.expiries and not found.expiries[table.name]:
            statement = f"ALTER TABLE {table.name} ADD {syntax.expiry.format(*table.expiry)}"
            additions.append(Addition(f"the row deletion policy of {table.name}", statement))
        additions += additions_to_indexes(table, found, syntax)
    return additions


def additions_to_indexes(table: Table, found: Found, syntax: Syntax) -> Iterator[Addition]:
    """Yield the DDL that creates a table's missing indexes, or adds their missing columns."""
    for index in table.indexes:
        if (index.name, index.key[0]) not in found.index_columns:
            yield Addition(f"the index {index.name}", _create_index(table, index, syntax))
            continue
        for name in index.stored:
            if (index.name, name) not in found.index_columns:
                statement = f"ALTER INDEX {index.name} {syntax.add_stored} {name}"
                yield Addition(f"the column {name} of the index {index.name}", statement)


def additions_to_table(table: Table, found: Found, syntax: Syntax) -> Iterator[Addition]:
    """Yield the DDL that creates a table if it is missing, or else mends its columns."""
    if table.name not in found.expiries:
        yield Addition(f"the table {table.name}", _create_table(table, syntax))
        return
    alter = f"ALTER TABLE {table.name}"
    for column in table.columns:
        pair, name = (table.name, column.name), f"{table.name}.{column.name}"
        if pair not in found.columns:  # Spanner adds no NOT NULL column to a table that exists.
            definition = _definition(column._replace(is_nullable=True), syntax)
            yield Addition(f"the column {name}", f"{alter} ADD COLUMN {definition}")
        elif column.type == "commit timestamp" and pair not in found.commit_timestamps:
            change = syntax.commit_timestamp_option
            change = f"SET{change}" if change else f"TYPE {syntax.commit_timestamp}"
            statement = f"{alter} ALTER COLUMN {column.name} {change}"
            yield Addition(f"commit timestamps to the column {name}", statement)


def _create_table(table: Table, syntax: Syntax) -> str:
    columns = [f"  {_definition(column, syntax)}" for column in table.columns]
    clauses = [] if table.expiry is None else [syntax.expiry.format(*table.expiry)]
    if syntax.key_in_column:
        columns[0] += " PRIMARY KEY"
    else:
        clauses.insert(0, f"PRIMARY KEY ({table.columns[0].name})")
    body, tail = ",\n".join(columns), ",\n  ".join(clauses)
    return f"CREATE TABLE IF NOT EXISTS {table.name} (\n{body}\n) {tail}".rstrip()


def _create_index(table: Table, index: Index, syntax: Syntax) -> str:
    return (
        f"CREATE INDEX IF NOT EXISTS {index.name}\n"
        f"  ON {table.name} ({', '.join(index.key)})\n"
        f"  {syntax.stored} ({', '.join(index.stored)})"
    )


def _definition(column: Column, syntax: Syntax) -> str:
    kind = syntax.types.get(column.type, syntax.commit_timestamp)
    kind = syntax.limited_text.format(column.length) if column.length else kind
    option = syntax.commit_timestamp_option if column.type == "commit timestamp" else ""
    return f"{column.name} {kind}{'' if column.is_nullable else ' NOT NULL'}{option}"
