"""The few statements that the model knows, in place of a SQL engine."""

import re

from google.api_core import exceptions as api

from spanner_retry._api.overwrites import _COLUMNS as SCHEMA_QUERY
from spanner_retry._core.client.own_rows import DIALECT_QUERY
from spanner_retry._stored.tables import Column

from .storage import Span, from_wire

_EXCLUSIVE = re.compile(r"@\{LOCK_SCANNED_RANGES=exclusive\}\s*", re.IGNORECASE)
_NUMBER, _TEXT = [Column("", "integer")], [Column("", "text")]


async def run(server, txn, sql, params):
    """The columns, the rows, and for DML the number of rows that it changed."""
    sql, hints = _EXCLUSIVE.subn("", sql)
    for pattern, statement in _KNOWN.items():
        if match := re.fullmatch(pattern, sql):
            return await statement(_Context(server, txn, params, bool(hints)), *match.groups())
    raise api.InvalidArgument(f"The model does not know the statement {sql}")


class _Context:
    def __init__(self, server, txn, params, is_exclusive):
        self.table, self.tables, self.txn = server.table, server.tables, txn
        self._params, self._is_exclusive = params.fields, is_exclusive

    def param(self, name, column):
        return from_wire(column, self._params[name])

    async def row(self, table, columns, param="id"):
        key = table.key([self.param(param, table.key_columns[0])])
        return await self.txn.read(table, [Span.of(key)], columns, exclusive=self._is_exclusive)


async def _one(context):
    return _NUMBER, [[1]], None


async def _dialect(context):
    return _TEXT, [["GOOGLE_STANDARD_SQL"]], None


async def _schema(context):
    """List each column with its schema, table, parent table, and position in the primary key."""
    rows = [
        ["", name, None, column, 1 if column == table.key_columns[0].name else None]
        for name, table in context.tables.items()
        for column in table.columns
    ]
    return _TEXT * 4 + _NUMBER, rows, None


async def _select(context, column, name):
    table = context.table(name)
    return (
        [table.column(column)],
        [[row[column]] for row in await context.row(table, [column])],
        None,
    )


async def _join(context, column, name, other_name):
    table = context.table(name)
    others = await context.row(context.table(other_name), [], "other")
    rows = [[row[column]] for row in await context.row(table, [column]) for _ in others]
    return [table.column(column)], rows, None


async def _add(context, name, column):
    table = context.table(name)
    for row in (rows := await context.row(table, [column])):
        total = row[column] + context.param("amount", table.column(column))
        await context.txn.write("update", table, {"id": row["id"], column: total})
    return [], [], len(rows)


async def _insert(context, name, columns):
    table = context.table(name)
    values = {each: context.param(each, table.column(each)) for each in columns.split(", ")}
    await context.txn.write("insert", table, values)
    return [], [], 1


_KNOWN = {
    r"SELECT (\w+) FROM (\w+) WHERE id = @id": _select,
    r"UPDATE (\w+) SET (\w+) = \2 \+ @amount WHERE id = @id": _add,
    r"INSERT INTO (\w+) \(([\w, ]+)\) VALUES \([@\w, ]+\)": _insert,
    r"SELECT a\.(\w+) FROM (\w+) a, (\w+) b WHERE a\.id = @id AND b\.id = @other": _join,
    r"SELECT 1": _one,
    re.escape(DIALECT_QUERY): _dialect,
    re.escape(SCHEMA_QUERY): _schema,
}
