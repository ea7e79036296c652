"""What a Commit's mutations mean: `Mutation`, in the protos."""

from typing import NamedTuple

from google.api_core import exceptions as api

from .locks import EXISTS, Cells
from .storage import Span, Table, from_wire

MOST_MUTATIONS = 80_000  # "Quotas & limits"


class Write(NamedTuple):
    kind: str
    table: Table
    span: Span
    values: dict | None = None

    @property
    def cells(self):
        """An update only needs its row to exist. An insert needs it not to, and makes it."""
        exists = frozenset([EXISTS])
        if self.kind == "update":
            return Cells(exists, self.table.cells_among(self.values))
        written = exists | self.table.cells_among(self.table.columns)
        return Cells(exists if self.kind == "insert" else frozenset(), written)

    @property
    def cost(self):
        """One for each column, or one for a deletion, and one for each index entry."""
        return len(self.values or [None]) + len(self.table.indexes)


def parse(mutations, table_named):
    writes = []
    for mutation in mutations:
        given = getattr(mutation, kind := mutation.WhichOneof("operation"))
        table = table_named(given.table)
        if kind == "delete":
            writes += [Write(kind, table, span) for span in table.spans(given.key_set)]
            continue
        columns = [table.column(name) for name in given.columns]
        for row in given.values:
            values = dict(zip(given.columns, map(from_wire, columns, row.values), strict=True))
            writes.append(Write(kind, table, Span.of(table.key_of(values)), values))
    if sum(write.cost for write in writes) > MOST_MUTATIONS:
        raise api.InvalidArgument("The transaction contains too many mutations.")
    return writes


def apply(write, changes, at):
    """Adds it to `changes`, which has the new row, or `None`, by table and key."""
    kind, table, span, values = write
    if kind == "delete":
        changed = [key for each, key in changes if each is table and span.low <= key < span.high]
        changes.update({(table, key): None for key in (*table.read([span], at), *changed)})
        return
    old = changes.get((table, span.low), table.get(span.low, at))
    for name, column in table.columns.items():
        is_null = values.get(name) is None and (name in values or kind != "update")
        if is_null and not column.is_nullable:
            raise api.FailedPrecondition(f"{name} must not be NULL in table {table.name}.")
    if kind == "insert" and old is not None:
        raise api.AlreadyExists(f"Row {shown(span)} in table {table.name} already exists")
    if kind == "update" and old is None:
        raise api.NotFound(f"Row {shown(span)} in table {table.name} is missing.")
    row = dict.fromkeys(table.columns) | (old if old and kind != "replace" else {}) | values
    changes[table, span.low] = row


def shown(span):
    return f"[{','.join(str(value) for _, value in span.low)}]"
