"""Running a `@transactional(join=True)` function in the attempt that its caller is in."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _client
from .._client import cells
from .._runtime.callables import printable
from .._runtime.drivers import Driver, Event
from .._runtime.interruptions import is_interruption
from .._state import failures, sql
from .._state.attempt import Attempt, Stage, cannot_write
from .._state.commit_state import CommitState
from .._state.sql import is_dml
from .branches import is_apart
from .context import AttemptContext, JoinedFunction, current
from .participant import AttemptParticipant
from .sessions import on_its_own_session

# Refusing an attempt in which one function's mutation would wipe out another's write.
#
# Mutations wait for the Commit, so no read and no DML sees them. Someone who writes a whole
# transaction can keep that in mind. The authors of two functions that join each other cannot, and
# there are two ways for them to lose a write:
#
# 1. One buffers a mutation of a cell. The other reads the old value, and buffers its own.
# 2. One buffers a mutation. The other sends DML for that row, which the mutation then overwrites,
#    or which finds no row yet.
#
# The first is found when the callback returns, by comparing the mutations' keys. For the second,
# most DML names its rows by their keys. For any that does not, we read the mutation's cells before
# it is sent and again when the callback returns. All this begins when a first function joins.


_MOST_DATABASES = 256
_primary_keys: dict[str, dict[str, list[cells.KeyColumn]]] = {}  # By database, and then by table.

Author = AttemptContext | None  # One run of a function that joined, or else the callback.


@dataclass(eq=False)
class _Write:
    mutation: cells.Mutation
    author: Author
    position: int  # How many mutations came before it.
    is_probed: bool = False


class _Read(NamedTuple):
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

    write: _Write
    columns: Sequence[str]
    key_set: Any
    before: list[str]


@dataclass
class _Table:
    writes: list[_Write] = field(default_factory=list)
    authors: set[Author] = field(default_factory=set)
    key: list[cells.KeyColumn] | None = None
    by_row: dict[cells.Key, list[_Write]] = field(default_factory=lambda: defaultdict(list))
    indexed: int = 0  # How many of `writes` are in `by_row`.


class Overwrites(AttemptParticipant, _client.Listener):
    """Listens to the transaction of an attempt that a function has joined."""

    def __init__(self, context: AttemptContext) -> None:
        self._attempt = context.attempt
        self._sender = context.sender
        self._txn = context.transaction.txn
        self._tables: dict[str, _Table] = defaultdict(_Table)
        self._reads: list[_Read] = []
        self._probes: list[_Probe] = []
        self._buffered = 0

    def buffered(self, mutation: Any) -> None:
        write = _Write(cells.Mutation(mutation), _author(), self._buffered)
        self._buffered += 1
        table = self._tables[write.mutation.table]
        table.writes.append(write)
        table.authors.add(write.author)

    def read(self, text: str, columns: Sequence[str] | None) -> None:
        self._reads.append(_Read(text, columns, _author(), self._buffered))

    async def sending_dml(self, text: str, params: Mapping[str, Any]) -> None:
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
        rows: dict[_Write, list[cells.Key]] = defaultdict(list)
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

    async def _check_mutations(self, name: str, table: _Table) -> None:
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
        write: _Write,
        keys: list[cells.Key],
        key: list[cells.KeyColumn],
        *,
        may_be_new: bool,
    ) -> None:
        self._attempt.expect_own_rows()  # Our second read is to follow any `last_statement`.
        columns = write.mutation.columns_as_given or [column.name for column in key]
        key_set = write.mutation.key_set(keys)
        before = await self._read(write, columns, key_set)
        if len(before) < len(set(keys)) and not may_be_new:  # The DML would pass over that row.
            raise self._refuse_dml(write)
        write.is_probed = not may_be_new and len(keys) == len(write.mutation.keys(key))
        self._probes.append(_Probe(write, columns, key_set, before))

    async def _read(self, write: _Write, columns: Sequence[str], key_set: Any) -> list[str]:
        table = write.mutation.table_as_given
        return await cells.read(self._sender.driver, self._txn, table, columns, key_set)

    async def _index(self, name: str) -> list[cells.KeyColumn]:
        """Bring a table's `by_row` up to date, and return its primary key."""
        table = self._tables[name]
        if table.key is None:
            table.key = await self._primary_key(name)
        for write in table.writes[table.indexed :]:
            table.indexed += 1
            for row in write.mutation.keys(table.key):
                table.by_row[row].append(write)
        return table.key

    async def _primary_key(self, table: str) -> list[cells.KeyColumn]:
        """Look up the key columns of a table, which are read once for each database.

        If the database does not tell, there are none, and all rows count as the same.
        """
        sender, database = self._sender, self._attempt.database
        keys = _primary_keys.get(database, {})
        if table not in keys:
            keys = await on_its_own_session(
                lambda session: cells.primary_keys(sender, session, sender.schedule.deadline),
                sender,
                "query",
            )
            if len(_primary_keys) >= _MOST_DATABASES:
                _primary_keys.clear()
            _primary_keys[database] = keys
        return keys.get(table, [])

    def _refuse_dml(self, write: _Write) -> Exception:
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


def _table(write: _Write) -> str:
    return printable(write.mutation.table_as_given)


def _rows_that_may_match(table: _Table, wanted: list[set[str] | None]) -> list[cells.Key]:
    known = [values for values in wanted if values is not None]
    if len(known) == len(wanted):
        return [row for row in itertools.product(*known) if row in table.by_row]
    return [
        row
        for row in table.by_row
        if all(values is None or part in values for part, values in zip(row, wanted, strict=False))
    ]


def _cannot_collide(mutation: cells.Mutation, dml: sql.Dml, key: list[cells.KeyColumn]) -> bool:
    """Whether the two give the same result in either order, or else fail the Commit."""
    if mutation.operation == "delete":
        return dml.verb != "insert"
    if mutation.operation == "insert":
        return dml.verb == "insert"
    return mutation.operation == "update" and not _overwrites(mutation, dml, key)


def _overwrites(mutation: cells.Mutation, dml: sql.Dml, key: list[cells.KeyColumn]) -> bool:
    """Whether the mutation undoes the DML, if the two are for one row and that row exists."""
    if dml.verb != "update" or mutation.operation in ("insert", "replace"):
        return True
    return bool(dml.assigned & (set(mutation.columns) - {column.name for column in key}))


def _is_stale(read: _Read, earlier: _Write, later: _Write) -> bool:
    """Whether `later` may build on that read, which did not see `earlier`."""
    if read.position > later.position:
        return False
    is_between = read.position > earlier.position and read.author is not earlier.author
    return is_between or read.author is later.author


# Running a `@transactional(join=True)` function in the attempt that its caller is in.


def attempt_to_join(database: Any) -> AttemptContext | None:
    innermost = current.get()
    if innermost is None:
        return None
    for context in innermost, *innermost.enclosing:
        attempt = context.attempt
        is_a_hook = attempt.commit_state is CommitState.COMMITTED or context.is_rolled_back
        if attempt.database == database.name and not is_a_hook:
            if attempt.stage is not Stage.CALLBACK and is_apart():
                return None
            if attempt.stage is not Stage.CALLBACK:
                # Work that its attempt left behind. On its own, it would commit a part of that.
                raise attempt.too_late()
            return context
    return None


async def run_joined(
    outer: AttemptContext,
    function: JoinedFunction,
    run: Callable[[Any], Any],
    database: Any,
    driver: Driver,
    *,
    takes_turns: bool,
) -> tuple[Any, Exception | None]:
    """The result or the error, which is not raised: a StopIteration cannot leave a coroutine."""
    attempt, transaction = outer.attempt, outer.transaction
    _check_compatible(outer, function, database, driver)
    attempt.note_work()
    context = outer.joined_by(function)
    outer.participant(Overwrites, outer)
    turn = Event()
    unfinished = outer.participant(_Unfinished)
    unfinished.names[context] = function.name
    token = current.set(context)
    try:
        if takes_turns:
            await _wait_for(turn, outer, driver)
        is_guest = function.is_read_only and not attempt.is_read_only
        result = run(ReadsOnly(transaction.txn, attempt) if is_guest else transaction.txn)
        if driver.asynchronous and inspect.isawaitable(result):
            result = await result
    except BaseException as error:
        _note_failure(attempt, function, error)
        del unfinished.names[context]
        if isinstance(error, StopIteration):
            return None, error
        raise
    finally:
        turn.set()
        if turn in outer.turns:
            outer.turns.remove(turn)
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            current.reset(token)
    del unfinished.names[context]
    return result, None


class _Unfinished(AttemptParticipant):
    """The functions that have joined an attempt, and have not returned."""

    def __init__(self) -> None:
        self.names: dict[AttemptContext, str] = {}

    def callback_ended(self, attempt: Attempt) -> None:
        if attempt.error is None and attempt.retry_reason is None:
            for name in list(self.names.values()):
                attempt.misuse(f"{name} joined this transaction, and has not returned", "Await it")


def _note_failure(attempt: Attempt, function: JoinedFunction, error: BaseException) -> None:
    if failures.is_forced_retry(error) and not is_interruption(error):
        attempt.retry_because("forced", "callback", error)
        return
    attempt.forbid_commit(
        f"{function.name} joined this transaction and raised {type(error).__name__}, "
        "and its caller went on",
        "Let the error end the transaction, or return a value instead",
        error,
    )


async def _wait_for(turn: Event, outer: AttemptContext, driver: Driver) -> None:
    """Functions that join one caller from several threads or tasks run one after another.

    Each was written as a transaction, and locks do not keep apart the parts of a single one.
    """
    schedule = outer.attempt.schedule
    outer.turns.append(turn)
    turns = outer.turns.copy()
    for earlier in turns[: turns.index(turn)]:
        if not earlier.is_set and not await driver.wait(earlier, schedule.remaining):
            raise outer.attempt.fail(schedule.exhausted("deadline"))


class ReadsOnly:
    """A read-write transaction, as a read-only function that has joined it sees it."""

    def __init__(self, txn: Any, attempt: Attempt) -> None:
        vars(self).update(_client.refusals_to_write(attempt))
        self._txn, self._attempt = txn, attempt

    def execute_sql(self, sql: str, *args: Any, **kwargs: Any) -> Any:
        if is_dml(sql):
            raise cannot_write(self._attempt, "sent DML")
        return self._txn.execute_sql(sql, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._txn, name)


def _check_compatible(
    outer: AttemptContext, function: JoinedFunction, database: Any, driver: Driver
) -> None:
    if driver.asynchronous != outer.asynchronous:
        raise outer.attempt.misuse(
            f"{function.name} cannot join a transaction of the "
            f"{'async' if outer.asynchronous else 'synchronous'} API",
            "Make both functions async, or neither",
        )
    if outer.is_read_only and not function.is_read_only:
        raise outer.attempt.misuse(
            f"{function.name} may write, and cannot join a read-only function",
            "Give it read_only=True if it only reads, or else take that off its caller",
        )
    if function.staleness and function.staleness != outer.options.for_the_client:
        raise outer.attempt.misuse(
            f"{function.name} asks for a stale read, and cannot join a call that reads another "
            "moment",
            f"Call it before that one, or leave out {min(function.staleness)}",
        )
    if function.isolation_level is None:
        return
    outer_level = outer.options.for_the_client.get("isolation_level")
    if outer_level is None:  # An ORM may have set it. A mock would make one up for `getattr`.
        outer_level = getattr(outer.transaction.txn, "__dict__", {}).get("isolation_level")
    levels = [
        _client.isolation(level, database) for level in (function.isolation_level, outer_level)
    ]
    if levels[0] != levels[1]:
        raise outer.attempt.misuse(
            f"{function.name} has isolation_level {levels[0]}, and cannot join a transaction "
            f"that is {levels[1]}",
            "Give both the same isolation_level",
        )
