"""Refusing an attempt in which one function's mutation would wipe out another's write.

Mutations wait for the Commit, so no read and no DML sees them. Someone who writes a whole
transaction can keep that in mind. The authors of two functions that join each other cannot, and
there are two ways for them to lose a write:

1. One buffers a mutation of a cell. The other reads the old value, and buffers its own.
2. One buffers a mutation. The other sends DML for that row, which the mutation then overwrites,
   or which finds no row yet.

The first is found when the callback returns, by comparing the mutations' keys. For the second,
most DML names its rows by their keys. For any that does not, we read the mutation's cells before
it is sent and again when the callback returns. All this begins when a first function joins.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _client
from .._client.own_rows import COMMIT_TIMESTAMP, COMPARING, query_strongly
from .._client.sender import Sender
from .._client.sessions import on_its_own_session
from .._runtime.callables import printable
from .._runtime.drivers import Driver
from .._state import sql
from .._state.attempt import Attempt
from .context import AttemptContext, current
from .participant import AttemptParticipant

_MOST_DATABASES = 256
_primary_keys: dict[str, dict[str, list[KeyColumn]]] = {}  # By database, and then by table.

Author = AttemptContext | None  # One run of a function that joined, or else the callback.


@dataclass(eq=False)
class _BufferedWrite:
    """A mutation, and the function that buffered it."""

    mutation: Mutation
    author: Author
    position: int  # How many mutations came before it.
    is_probed: bool = False


class _Read(NamedTuple):
    """A read or a query, and how many mutations had been buffered before it."""

    text: str
    columns: Sequence[str] | None
    author: Author
    position: int

    def may_see(self, table: str, columns: set[str]) -> bool:
        if self.columns is not None:
            return self.text.lower() == table and bool(columns & set(map(str.lower, self.columns)))
        return sql.may_read(self.text, table, columns)


class _Probe(NamedTuple):
    """Cells that a mutation will write, as they were before another author's DML."""

    write: _BufferedWrite
    columns: Sequence[str]
    key_set: Any
    before: list[str]


@dataclass
class _WritesToATable:
    writes: list[_BufferedWrite] = field(default_factory=list)
    authors: set[Author] = field(default_factory=set)
    key: list[KeyColumn] | None = None
    by_row: dict[Key, list[_BufferedWrite]] = field(default_factory=lambda: defaultdict(list))
    indexed: int = 0  # How many of `writes` are in `by_row`.


class Overwrites(AttemptParticipant, _client.Listener):
    """Listens to the transaction of an attempt that a function has joined."""

    def __init__(self, context: AttemptContext) -> None:
        self._attempt = context.attempt
        self._sender = context.sender
        self._txn = context.transaction.txn
        self._tables: dict[str, _WritesToATable] = defaultdict(_WritesToATable)
        self._reads: list[_Read] = []
        self._probes: list[_Probe] = []
        self._buffered = 0

    def buffered(self, mutation: Any) -> None:
        write = _BufferedWrite(Mutation(mutation), _author(), self._buffered)
        self._buffered += 1
        table = self._tables[write.mutation.table]
        table.writes.append(write)
        table.authors.add(write.author)

    def read(self, text: str, columns: Sequence[str] | None) -> None:
        self._reads.append(_Read(text, columns, _author(), self._buffered))

    async def sending_dml(self, text: str, params: Mapping[str, Any]) -> None:
        """Refuse DML that another function's mutation would undo, or prepare to find out later."""
        if not self._tables:
            return
        dml, author = sql.parse_dml(text, params), _author()
        table = self._tables.get(dml.table)
        if table is None or table.authors == {author}:
            return
        key = await self._index(dml.table)
        # For each column of the key, the values that the statement asks for, if it says.
        wanted = [dml.equalities.get(column.name) if column.is_plain else None for column in key]
        names_its_rows = None not in wanted
        rows: dict[_BufferedWrite, list[Key]] = defaultdict(list)
        for row in _rows_that_may_match(table, wanted):
            for write in table.by_row[row]:
                rows[write].append(row)
        if dml.verb == "insert":  # A deletion may have ranges, and no rows that we know of.
            rows |= {w: rows[w] for w in table.writes if w.mutation.operation == "delete"}
        for write, keys in rows.items():
            if write.author is author or _cannot_collide(write.mutation, dml, key):
                continue
            if names_its_rows and _overwrites(write.mutation, dml, key):
                raise self._refuse_dml(write)
            if not write.is_probed:
                await self._probe(write, keys, key, may_be_new=dml.verb == "insert")

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        if not attempt.may_commit:
            return
        for probe in self._probes:
            if await self._read(probe.write, probe.columns, probe.key_set) != probe.before:
                raise self._refuse_dml(probe.write)
        for name, table in list(self._tables.items()):
            if len(table.authors) > 1:
                await self._check_mutations(name, table)

    async def _check_mutations(self, name: str, table: _WritesToATable) -> None:
        """Refuse two functions' mutations of one cell, if the later may build on a stale read."""
        written = {column for write in table.writes for column in write.mutation.columns}
        reads = [read for read in self._reads if read.may_see(name, written)]
        if not reads:
            return
        key_names = {column.name for column in await self._index(name)}
        for writes in table.by_row.values():
            for earlier, later in itertools.combinations(writes, 2):
                columns = set(later.mutation.columns) - key_names
                if earlier.mutation.operation != "delete":
                    columns &= set(earlier.mutation.columns)
                if earlier.author is later.author or not columns:
                    continue
                if any(_is_stale(r, earlier, later) and r.may_see(name, columns) for r in reads):
                    raise self._attempt.misuse(
                        f"{_name(later.author)} overwrote a row of {_table(later)} for which "
                        f"{_name(earlier.author)} had buffered a mutation, after a read that could "
                        "not see that mutation, so a write would be lost",
                        "Write with DML, not mutations, in functions that share a transaction",
                    )

    async def _probe(
        self,
        write: _BufferedWrite,
        keys: list[Key],
        key: list[KeyColumn],
        *,
        may_be_new: bool,
    ) -> None:
        """Read a mutation's cells before the DML is sent, to compare them afterwards."""
        self._attempt.expect_own_rows()  # Our second read is to follow any `last_statement`.
        columns = write.mutation.columns_as_given or [column.name for column in key]
        key_set = write.mutation.key_set(keys)
        before = await self._read(write, columns, key_set)
        if len(before) < len(set(keys)) and not may_be_new:  # The DML would pass over that row.
            raise self._refuse_dml(write)
        write.is_probed = not may_be_new and len(keys) == len(write.mutation.keys(key))
        self._probes.append(_Probe(write, columns, key_set, before))

    async def _read(self, write: _BufferedWrite, columns: Sequence[str], key_set: Any) -> list[str]:
        table = write.mutation.table_as_given
        return await _read_cells(self._sender.driver, self._txn, table, columns, key_set)

    async def _index(self, name: str) -> list[KeyColumn]:
        """Bring a table's `by_row` up to date, and return its primary key."""
        table = self._tables[name]
        if table.key is None:
            table.key = await self._primary_key(name)
        for write in table.writes[table.indexed :]:
            table.indexed += 1
            for row in write.mutation.keys(table.key):
                table.by_row[row].append(write)
        return table.key

    async def _primary_key(self, table: str) -> list[KeyColumn]:
        """Look up the key columns of a table, which are read once for each database.

        If the database does not tell, there are none, and all rows count as the same.
        """
        sender, database = self._sender, self._attempt.database
        keys = _primary_keys.get(database, {})
        if table not in keys:
            keys = await on_its_own_session(
                lambda session: _read_primary_keys(sender, session, sender.schedule.deadline),
                sender,
                "query",
            )
            if len(_primary_keys) >= _MOST_DATABASES:
                _primary_keys.clear()
            _primary_keys[database] = keys
        return keys.get(table, [])

    def _refuse_dml(self, write: _BufferedWrite) -> Exception:
        return self._attempt.misuse(
            f"DML that was sent after {_name(write.author)} had buffered a mutation of "
            f"{_table(write)} may be for the same row, and the mutation would undo it",
            "Write with DML, not mutations, in functions that share a transaction",
        )


def _author() -> Author:
    context = current.get()
    return context if context is not None and context.function is not None else None


def _name(author: Author) -> str:
    return author.function.name if author and author.function else "the outermost function"


def _table(write: _BufferedWrite) -> str:
    return printable(write.mutation.table_as_given)


def _rows_that_may_match(table: _WritesToATable, wanted: list[set[str] | None]) -> list[Key]:
    known = [values for values in wanted if values is not None]
    if len(known) == len(wanted):
        return [row for row in itertools.product(*known) if row in table.by_row]
    return [
        row
        for row in table.by_row
        if all(values is None or part in values for part, values in zip(row, wanted, strict=False))
    ]


def _cannot_collide(mutation: Mutation, dml: sql.Dml, key: list[KeyColumn]) -> bool:
    """Whether the two give the same result in either order, or else fail the Commit."""
    if mutation.operation == "delete":
        return dml.verb != "insert"
    if mutation.operation == "insert":
        return dml.verb == "insert"
    return mutation.operation == "update" and not _overwrites(mutation, dml, key)


def _overwrites(mutation: Mutation, dml: sql.Dml, key: list[KeyColumn]) -> bool:
    """Whether the mutation undoes the DML, if the two are for one row and that row exists."""
    if dml.verb != "update" or mutation.operation in ("insert", "replace"):
        return True
    return bool(dml.assigned & (set(mutation.columns) - {column.name for column in key}))


def _is_stale(read: _Read, earlier: _BufferedWrite, later: _BufferedWrite) -> bool:
    """Whether `later` may build on that read, which did not see `earlier`."""
    if read.position > later.position:
        return False
    is_between = read.position > earlier.position and read.author is not earlier.author
    return is_between or read.author is later.author


# The cells that a mutation will write. Names are in lower case, and values as on the wire.


_PRIMARY_KEYS = (
    "SELECT table_schema, table_name, column_name, spanner_type "
    "FROM information_schema.index_columns WHERE index_type = 'PRIMARY_KEY' "
    "ORDER BY ordinal_position"
)
# A value of these types has one spelling, so two keys are the same if their texts are.
_PLAIN_TYPES = ("string", "int64", "character varying", "text", "bigint")

Key = tuple[Any, ...]


class KeyColumn(NamedTuple):
    name: str
    is_plain: bool


class Mutation:
    """One call of `txn.insert`, `update`, `insert_or_update`, `replace` or `delete`."""

    def __init__(self, message: Any) -> None:
        fields = type(message).pb(message)
        self.operation: str = fields.WhichOneof("operation")
        self._fields = getattr(fields, self.operation)
        self.table_as_given: str = getattr(self._fields, "table", "")  # A queue's `send` has none.
        self.table = self.table_as_given.lower()
        self.columns_as_given: list[str] = list(getattr(self._fields, "columns", ()))
        self.columns = [name.lower() for name in self.columns_as_given]

    def keys(self, key_columns: Sequence[KeyColumn]) -> list[Key]:
        """The keys of its rows, less those that Spanner has yet to choose."""
        if self.operation == "delete":
            return [tuple(key) for key in self._fields.key_set.keys]
        if not all(column.name in self.columns for column in key_columns):
            return []
        places = [self.columns.index(column.name) for column in key_columns]
        keys = [tuple(row[place] for place in places) for row in self._fields.values]
        return [key for key in keys if COMMIT_TIMESTAMP not in key]

    def key_set(self, keys: Sequence[Key]) -> Any:
        """Those rows, and any ranges that it deletes, as the client takes them."""
        from google.cloud.spanner_v1 import KeyRange, KeySet

        if self.operation != "delete":
            return KeySet(list(map(list, keys)))
        if self._fields.key_set.all_:
            return KeySet(all_=True)
        ranges = [
            KeyRange(**{field.name: list(end) for field, end in each.ListFields()})
            for each in self._fields.key_set.ranges
        ]
        return KeySet(list(map(list, keys)), ranges)


async def _read_cells(
    driver: Driver, txn: Any, table: str, columns: Sequence[str], keys: Any
) -> list[str]:
    """Read those cells as the transaction sees them now, in a form that can be compared."""
    rows = txn.read(table, columns, keys, request_options=COMPARING)
    found = [row async for row in await rows] if driver.asynchronous else list(rows)
    return list(map(repr, found))


async def _read_primary_keys(
    sender: Sender, session: str, until: float
) -> dict[str, list[KeyColumn]]:
    """Read each table's key columns. A read-write transaction may not ask for these."""
    keys: dict[str, list[KeyColumn]] = {}
    for schema, table, column, kind in await query_strongly(sender, session, _PRIMARY_KEYS, until):
        name = table if schema in ("", "public") else f"{schema}.{table}"
        is_plain = str(kind).lower().startswith(_PLAIN_TYPES)
        keys.setdefault(name.lower(), []).append(KeyColumn(column.lower(), is_plain))
    return keys
