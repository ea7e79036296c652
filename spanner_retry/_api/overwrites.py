"""Refusing an attempt in which one function's mutation would wipe out another's write.

Mutations wait for the Commit, so no read and no DML sees them. Someone who writes a whole
transaction can keep that in mind. The authors of two functions that join each other cannot, and
there are two ways for them to lose a write:

1. One buffers a mutation of a cell. The other reads the old value, and buffers its own.
2. One buffers a mutation. The other sends DML for that row, which the mutation then overwrites,
   or which finds no row yet.

We do not work out from SQL what it reads or writes, since views, synonyms and casts hide that. For
the first, every query counts as a read of every column, and the mutations' keys are compared when
the callback returns. For the second, we read the mutation's cells before any DML of another
function, and again when the callback returns. All this begins when a first function joins.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._core import client
from .._core.client.own_rows import COMMIT_TIMESTAMP, COMPARING, PREFIX, Outside
from .._core.client.sessions import on_its_own_session
from .._core.context import AttemptContext, current
from .._core.participant import AttemptParticipant
from .._core.runtime.callables import printable
from .._core.state import sql
from .._core.state.attempt import Attempt

_USE_DML = "Write with DML, not mutations, in functions that share a transaction"

Author = AttemptContext | None  # One run of a function that joined, or else the callback.
Key = tuple[Any, ...]  # Its values are as on the wire.


class _Write:
    """One mutation, and the function that buffered it. `position` counts those before it."""

    def __init__(self, message: Any, position: int) -> None:
        fields = type(message).pb(message)
        self.author, self.position = _author(), position
        self.operation: str = fields.WhichOneof("operation")
        self.fields = getattr(fields, self.operation)
        self.table: str = getattr(self.fields, "table", "")  # A queue's `send` has none.
        self.columns = tuple(getattr(self.fields, "columns", ()))
        self.wipes_the_row = self.operation in ("replace", "delete")

    def columns_in(self, table: _Table) -> Sequence[str]:
        return table.columns if self.wipes_the_row and table.columns else self.columns

    def keys(self, table: _Table) -> list[Key]:
        """List the keys of its rows, less those that Spanner has yet to choose."""
        if self.operation == "delete":
            return [tuple(key) for key in self.fields.key_set.keys]
        columns = _lower(self.columns)
        if not set(_lower(table.key)) <= set(columns):
            return []
        indexes = list(map(columns.index, _lower(table.key)))
        keys = [tuple([row[index] for index in indexes]) for row in self.fields.values]
        return [key for key in keys if COMMIT_TIMESTAMP not in key]

    def ranges(self, table: _Table) -> list[dict[str, list[Any]]]:
        """List the ranges of keys that it writes. They also cover the rows interleaved in those."""
        ranges = [{"start_closed": [*key], "end_closed": [*key]} for key in self.keys(table)]
        if self.operation == "delete":
            key_set = self.fields.key_set
            ranges += [{f.name: [*end] for f, end in each.ListFields()} for each in key_set.ranges]
            ranges += [{}] if key_set.all_ else []
        return ranges


class _Read(NamedTuple):
    """A read, and how many mutations had been buffered before it. A query has no `columns`."""

    columns: set[str] | None
    author: Author
    position: int


class _Probe(NamedTuple):
    """Cells that a mutation will write or wipe, as they were before another author's DML."""

    write: _Write
    table: str
    columns: Sequence[str]
    ranges: list[dict[str, list[Any]]]
    before: list[str]


class Overwrites(AttemptParticipant, client.Listener):
    """Listens to the transaction of an attempt that a function has joined."""

    def __init__(self, context: AttemptContext) -> None:
        self._attempt = context.attempt
        self._sender = context.sender
        self._txn = context.transaction.txn
        self._writes: list[_Write] = []
        self._reads: list[_Read] = []
        self._unprobed: dict[tuple[object, ...], list[_Write]] = defaultdict(list)
        self._probes: list[_Probe] = []
        self._adding_rows: list[_Write] = []  # Those that were probed, and lack a row as yet.

    def buffered(self, mutation: Any) -> None:
        write = _Write(mutation, len(self._writes))
        self._writes.append(write)
        if write.table:  # Those of one kind are probed with one read.
            self._unprobed[write.author, write.table, write.operation, write.columns].append(write)

    def read(self, text: str, columns: Sequence[str] | None) -> None:
        if columns is None or not text.startswith(PREFIX):
            names = None if columns is None else set(_lower(columns))
            self._reads.append(_Read(names, _author(), len(self._writes)))

    async def sending_dml(self, text: str, params: Mapping[str, Any]) -> None:
        """Read the cells of other functions' mutations, to compare them when the callback ends."""
        for kind, writes in list(self._unprobed.items()):
            # Only an INSERT can matter to rows that are to be deleted.
            may_matter = writes[0].operation != "delete" or sql.first_word(text) == "insert"
            if writes[0].author is not _author() and may_matter:
                await self._probe(list(writes))
                self._unprobed.pop(kind, None)

    def answered(self, request: Any, answer: Any, *, writes: bool) -> None:
        """Refuse DML that changed no row, if it may have looked for one that is yet to be added."""
        if not (writes and self._adding_rows) or isinstance(answer, Exception):
            return
        texts = [each.sql.lower() for each in getattr(request, "statements", [request])]
        texts = [text for text in texts if sql.first_word(text) != "insert"]
        if answer.HasField("stats") and not answer.stats.row_count_exact:
            for write in self._adding_rows:
                if write.author is not _author() and write.table.lower() in " ".join(texts):
                    self._refuse_dml(write)

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        if not attempt.may_commit:
            return
        for probe in self._probes:
            if await self._read_cells(probe.table, probe.columns, probe.ranges) != probe.before:
                raise self._refuse_dml(probe.write)
        by_table = defaultdict(list)
        for write in self._writes if self._reads else ():
            by_table[write.table.lower()].append(write)
        for name, writes in by_table.items():
            if name and len({write.author for write in writes}) > 1:
                self._check_mutations(writes, await self._table(name))

    def _check_mutations(self, writes: list[_Write], table: _Table) -> None:
        """Refuse two functions' mutations of one cell, if the later may build on a stale read."""
        by_row = defaultdict(list)
        for write in writes:
            for key in write.keys(table):
                by_row[key].append(write)
        for of_one_row in by_row.values():
            for earlier, later in itertools.combinations(of_one_row, 2):
                if earlier.author is not later.author and self._is_lost(earlier, later, table):
                    raise self._attempt.misuse(
                        f"{_name(later.author)} overwrote a row of {printable(later.table)} for "
                        f"which {_name(earlier.author)} had buffered a mutation, after a read that "
                        "could not see that mutation, so a write would be lost",
                        _USE_DML,
                    )

    def _is_lost(self, earlier: _Write, later: _Write, table: _Table) -> bool:
        """Tell whether `later` overwrites `earlier` after a read that did not see it."""
        first, second = earlier.columns_in(table), later.columns_in(table)
        columns = set(_lower(first)) & set(_lower(second)) - set(_lower(table.key))
        for read in self._reads if columns and later.operation != "delete" else ():
            is_between = read.position > earlier.position and read.author is not earlier.author
            is_its_own = read.author is later.author
            is_stale = read.position <= later.position and (is_between or is_its_own)
            if is_stale and (read.columns is None or read.columns & columns):
                return True
        return False

    async def _probe(self, writes: list[_Write]) -> None:
        """Read the cells that some mutations of one kind will write, and any that they wipe."""
        self._attempt.expect_own_rows()  # Our second read is to follow any `last_statement`.
        write = writes[0]
        table = await self._table(write.table.lower())
        ranges = [each for one in writes for each in one.ranges(table)]
        cells = [(write.table, write.columns_in(table))]
        cells += [(each.name, each.key) for each in table.descendants if write.wipes_the_row]
        for name, columns in cells if ranges and cells[0][1] else ():
            before = await self._read_cells(name, columns, ranges)
            self._probes.append(_Probe(write, name, columns, ranges, before))
            count = len({key for each in writes for key in each.keys(table)})
            if name == write.table and len(before) < count and write.operation != "delete":
                self._adding_rows.append(write)

    async def _read_cells(
        self, table: str, columns: Sequence[str], ranges: list[dict[str, list[Any]]]
    ) -> list[str]:
        """Read those cells as the transaction sees them now, in a form that can be compared."""
        from google.cloud.spanner_v1 import KeyRange, KeySet

        bounded = [KeyRange(**each) for each in ranges if any(each.values())]
        key_set = KeySet(ranges=bounded) if len(bounded) == len(ranges) else KeySet(all_=True)
        rows = self._txn.read(table, columns, key_set, request_options=COMPARING)
        found = [row async for row in await rows] if self._sender.driver.asynchronous else [*rows]
        return list(map(repr, found))

    async def _table(self, name: str) -> _Table:
        """Look up a table, in a schema that is read once for each database.

        If the database does not tell of it, it has no key, and all of its rows count as the same.
        """
        database = self._attempt.database
        if name not in _schemas.get(database, {}):
            tables = await on_its_own_session(_read_tables, self._sender, "query")
            if len(_schemas) >= _MOST_DATABASES:
                _schemas.clear()
            _schemas[database] = tables
        return _schemas.get(database, {}).get(name) or _Table(name)

    def _refuse_dml(self, write: _Write) -> Exception:
        return self._attempt.misuse(
            f"DML that was sent after {_name(write.author)} had buffered a mutation of "
            f"{printable(write.table)} may be for the same row, and the mutation would undo it",
            _USE_DML,
        )


def _lower(names: Sequence[str]) -> list[str]:
    return list(map(str.lower, names))


def _author() -> Author:
    context = current.get()
    return context if context is not None and context.function is not None else None


def _name(author: Author) -> str:
    return author.function.name if author and author.function else "the outermost function"


# What we need to know of the user's tables.


_MOST_DATABASES = 256
_COLUMNS = (
    "SELECT t.table_schema, t.table_name, t.parent_table_name, c.column_name, k.ordinal_position "
    "FROM information_schema.tables t JOIN information_schema.columns c "
    "ON c.table_schema = t.table_schema AND c.table_name = t.table_name "
    "LEFT JOIN information_schema.index_columns k ON k.index_type = 'PRIMARY_KEY' "
    "AND k.table_schema = c.table_schema AND k.table_name = c.table_name "
    "AND k.column_name = c.column_name WHERE t.table_type = 'BASE TABLE' "
    "AND (c.is_generated = 'NEVER' OR k.ordinal_position IS NOT NULL) ORDER BY k.ordinal_position"
)


@dataclass
class _Table:
    name: str
    columns: list[str] = field(default_factory=list)  # But for the generated ones.
    key: list[str] = field(default_factory=list)
    descendants: list[_Table] = field(default_factory=list)  # Those interleaved in it.


_schemas: dict[str, dict[str, _Table]] = {}  # By database, and then by a name in lower case.


async def _read_tables(outside: Outside) -> dict[str, _Table]:
    """Read the user's tables from the schema, which a read-write transaction may not do."""
    tables: dict[str, _Table] = {}
    parents: dict[str, str] = {}
    for schema, name, parent, column, place_in_the_key in await outside.query(_COLUMNS):
        prefix = "" if schema in ("", "public") else f"{schema}."
        table = tables.setdefault(f"{prefix}{name}".lower(), _Table(prefix + name))
        table.columns.append(column)
        table.key += [column] if place_in_the_key else []
        parents[table.name.lower()] = f"{prefix}{parent}".lower() if parent else ""
    for name, table in tables.items():
        while (name := parents[name]) in tables:
            tables[name].descendants.append(table)
    return tables
