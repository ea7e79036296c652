"""One of the client's transactions: building it, committing it, and cleaning up after it.

The callback gets the client's own object. A `StatementTracker` watches its methods, and a
`TransactionStub` its requests.
"""

import copy
import functools
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any

from ..runtime.drivers import Job
from ..runtime.interruptions import ignoring, is_interruption, raise_if_interruption
from ..runtime.objects import within_reach
from ..state import failures, sql
from ..state.attempt import Attempt, cannot_write
from ..state.commit_state import CommitState
from . import mutations, own_rows
from .classes import is_result_set, require_names, unsupported
from .sender import Sender
from .statements import Listener
from .stub import TransactionStub

_BEGIN_OPTIONS = (
    "exclude_txn_from_change_streams",
    "isolation_level",
    "read_lock_mode",
    "transaction_tag",
)
_MUTATIONS = "insert", "update", "insert_or_update", "replace", "delete", "send", "ack"
_WRITES = *_MUTATIONS, "execute_update", "batch_update"
OPTIONS = {*_BEGIN_OPTIONS, "client_context", "commit_request_options", "max_commit_delay"}


class BaseTransaction(ABC):
    """What a call needs of one attempt's transaction. The test kit's subclass sends nothing."""

    txn: Any  # What the callback gets.

    @abstractmethod
    async def read_row(self, table: str, columns: Sequence[str], key: str) -> Sequence[Any] | None:
        """Read one row of a table of ours, with a lock."""

    @abstractmethod
    async def commit(self, inserts: Sequence[own_rows.Insert], survivors: Iterable[object]) -> None:
        """Commit what the callback did, together with `inserts`, and tell the attempt.

        `survivors` are the objects that outlive the callback, such as its result.
        """

    def add_listener(self, listener: Listener) -> None:
        """Tell `listener` what has been done with the transaction, and all that follows."""

    def callback_ended(self) -> None:
        """Take no more statements and no more mutations."""

    async def stop_committing(self) -> None:
        """Wait for a Commit that was interrupted. Safe to repeat."""

    async def close(self) -> None:
        """Roll back, unless there is nothing to roll back. Safe to repeat."""


class Transaction(BaseTransaction):
    """A read-write transaction. `txn` is the client's own, whose RPCs go to our stub."""

    def __init__(
        self,
        attempt: Attempt,
        sender: Sender,
        session: Any,
        options: Mapping[str, Any],
        on_write: Callable[[], None],
        observability_options: object,
    ) -> None:
        self._attempt = attempt
        self._sender = sender
        self._options = options
        self._stub = TransactionStub(attempt, sender, multiplexed=session.is_multiplexed)
        self._rollback: Job | None = None
        view = _session_view(session, attempt.database, self._stub, observability_options)
        self.txn = txn = self._open(view)
        if txn._session._database.spanner_api is not self._stub:
            raise unsupported("its Transaction does not use the session that it was given")
        # The client's waits for the first statement ignore our deadline. `Statements` has its own.
        txn._lock = _NoLock()
        if hasattr(txn, "_wait_for_transaction_begin"):
            txn._wait_for_transaction_begin = _Nothing
        elif hasattr(txn, "_transaction_begin_event"):
            txn._transaction_begin_event.set()
        self._tracker = StatementTracker(txn, self._stub, on_write)

    def _open(self, session: Any) -> Any:
        """Build the client's transaction on `session`, with the call's options."""
        txn = session.transaction(client_context=self._options.get("client_context"))
        require_names("Transaction", txn)
        for name in _BEGIN_OPTIONS:
            setattr(txn, name, self._options.get(name))
        if session.is_multiplexed:
            txn._multiplexed_session_previous_transaction_id = self._attempt.predecessor
        return txn

    def add_listener(self, listener: Listener) -> None:
        self._tracker.add_listener(listener)

    def callback_ended(self) -> None:
        self._tracker.detach()
        self.txn._mutations = _FinalMutations(self.txn._mutations)
        self.txn._mutations.refusal = self._attempt.too_late

    async def commit(self, inserts: Sequence[own_rows.Insert], survivors: Iterable[object]) -> None:
        attempt, txn, database = self._attempt, self.txn, self._sender.database
        await self._tracker.check_complete(survivors)
        has_writes = txn._mutations or [each for each in inserts if each.is_worth_a_commit]
        if attempt.transaction_id is None and not has_writes:
            attempt.commit_needless()
            return
        if inserts:
            self._add(inserts)
        await self._sender.driver.call(
            txn.commit,
            return_commit_stats=database.log_commit_stats,
            request_options=self._options.get("commit_request_options"),
            max_commit_delay=self._options.get("max_commit_delay"),
        )
        # The client may return without a definite answer. If we recorded no success, the Commit is
        # in doubt.
        attempt.commit_unanswered()
        if database.log_commit_stats and txn.commit_stats:
            stats = txn.commit_stats
            database.logger.info(f"CommitStats: {stats}", extra={"commit_stats": stats})

    async def read_row(self, table: str, columns: Sequence[str], key: str) -> Sequence[Any] | None:
        rows = await own_rows.read_in(self._sender.driver, self.txn, table, columns, [key])
        return rows[0] if rows else None

    async def stop_committing(self) -> None:
        await self._stub.committing.await_interrupted_commit()

    def _add(self, inserts: Sequence[own_rows.Insert]) -> None:
        """Add our rows to the Commit. They are built on a copy, since `txn` refuses mutations."""
        builder = copy.copy(self.txn)
        builder._mutations = []
        for each in inserts:
            mutations.buffer(builder, "insert", builder.insert, each.table, each.columns, each.rows)
        self.txn._mutations.extend(builder._mutations)

    async def close(self) -> None:
        attempt, schedule = self._attempt, self._sender.schedule
        self._stub.close()
        if attempt.commit_state is CommitState.COMMITTED:
            self.txn.committed = attempt.commit_timestamp
            return
        reason = attempt.retry_reason
        already_gone = reason is not None and reason.cause in ("aborted", "fenced", "session_lost")
        grace_is_spent = attempt.commit_is_open and attempt.interruption is not None
        if attempt.transaction_id is None or already_gone or grace_is_spent:
            return
        if self._rollback is None:
            sent = attempt.commit_sent_at is not None
            self._stub.rollback_limit = schedule.rollback_limit(commit_sent=sent)
            self._rollback = self._sender.driver.protected_job(self._roll_back)
        await self._rollback.finish()

    async def _roll_back(self) -> None:
        txn, limit = self.txn, self._stub.rollback_limit
        if limit is not None and limit > self._sender.schedule.now():
            txn._transaction_id, txn.rolled_back = self._attempt.transaction_id, False
            with ignoring(Exception):
                await self._sender.driver.call(type(txn).rollback, txn)


class Snapshot(Transaction):
    """The transaction of a read-only call. It holds no locks, and needs no Commit or Rollback."""

    def _open(self, session: Any) -> Any:
        snapshot = session.snapshot(multi_use=True, **self._options)
        require_names("Snapshot", snapshot)
        vars(snapshot).update(refusals_to_write(self._attempt))
        return snapshot

    def callback_ended(self) -> None:
        self._tracker.detach()

    async def commit(self, inserts: Sequence[own_rows.Insert], survivors: Iterable[object]) -> None:
        await self._tracker.check_complete(survivors)
        self._attempt.commit_needless()

    async def close(self) -> None:
        self._stub.close()


def refusals_to_write(attempt: Attempt) -> dict[str, Callable[..., None]]:
    """Map the name of each method that writes to a function that refuses the write."""

    def refuse(name: str, /, *_: object, **__: object) -> None:
        raise cannot_write(attempt, f"called {name}()")

    return {name: functools.partial(refuse, name) for name in _WRITES}


def _session_view(session: Any, name: str, stub: TransactionStub, observability: object) -> Any:
    """Return a copy of the session whose RPCs go to `stub`. The shared session keeps its own."""
    require_names("Session", session)
    session._last_use_time = datetime.now(session.last_use_time.tzinfo)
    real = session._database
    database: Any = object.__new__(_view_class(real.__class__))
    database.__dict__ = vars(real)
    database.spanner_api, database.name = stub, name
    database.observability_options = observability
    view = object.__new__(type(session))
    vars(view).update(vars(session), _database=database)
    return view


@functools.cache
def _view_class(database_class: type) -> type:
    """Build a subclass whose instances can share a database's `__dict__`.

    Its slots override `spanner_api`, and two properties that are slow to compute.
    """
    slots = "spanner_api", "name", "observability_options"
    # Dropping a view must not close the database, as a subclass's finalizer might.
    finalizer = {"__del__": lambda _: None} if hasattr(database_class, "__del__") else {}
    return type(database_class.__name__, (database_class,), {"__slots__": slots, **finalizer})


class _Nothing:
    """An awaitable that does nothing, and that a synchronous caller can drop with no warning."""

    def __await__(self) -> Generator[None]:
        yield from ()


class _NoLock(nullcontext[None]):
    """Replaces a transaction's lock, and never blocks.

    The client calls `acquire` for its first statement, and some releases keep the lock if that
    statement fails. It uses `with` around its precommit token, which needs no lock either, since
    `Statements` keeps the newest.
    """

    def acquire(self) -> _Nothing:
        return _Nothing()

    def release(self) -> None:
        pass


class _FinalMutations(list[Any]):
    """A list of mutations that refuses any more.

    proto-plus copies a list by calling its type, so this keeps the constructor of `list`.
    """

    refusal: Callable[[], Exception]

    def append(self, _: object) -> None:
        raise self.refusal()


# Catching statements that a callback wrote but that never reached the server.
#
# The client sends a query only when it is iterated, and an async statement only when it is awaited.
# Committing without them would commit half of what the callback meant.


_STREAMS = {"execute_sql": "sql", "read": "table"}  # With the parameter that names each stream.
_STATEMENTS = *_STREAMS, "execute_update", "batch_update", "begin"


class StatementTracker:
    """Shadows the methods of one of the client's transactions, until `detach`."""

    def __init__(self, txn: Any, stub: TransactionStub, on_write: Callable[[], None]) -> None:
        self._txn = txn
        self._attempt = attempt = stub.statements.attempt
        self._driver = stub.statements.sender.driver
        self._stub = stub
        self._on_write = on_write
        # These are replayed to a listener that is added later.
        self._reads: list[tuple[str, Sequence[str] | None]] = []
        self._unfinished: set[object] = set()
        self._streams: list[tuple[str, bool, weakref.ref[Any]]] = []
        shadows = vars(txn)
        for name in _STATEMENTS:
            shadows[name] = functools.partial(self._call, name, getattr(txn, name))
        for name in "commit", "rollback":
            shadows[name] = functools.partial(self._refuse, name)
        if not attempt.is_read_only:
            # Older releases lack `send` and `ack`.
            for name in filter(functools.partial(hasattr, txn), _MUTATIONS):
                shadows[name] = functools.partial(self._buffer, name, getattr(txn, name))

    def add_listener(self, listener: Listener) -> None:
        """Tell `listener` of the reads and the mutations so far, and of all that is to come."""
        for text, columns in self._reads:
            listener.read(text, columns)
        for mutation in () if self._attempt.is_read_only else self._txn._mutations:
            listener.buffered(mutation)
        self._stub.statements.listeners.append(listener)

    def detach(self) -> None:
        """Give the transaction its own methods back."""
        self._txn._read_request_count = 0  # A query that was never sent must not bar a Begin.
        writes = () if self._attempt.is_read_only else _MUTATIONS
        for name in *_STATEMENTS, *writes, "commit", "rollback":
            vars(self._txn).pop(name, None)

    async def check_complete(self, survivors: Iterable[object]) -> None:
        """Raise unless every statement that the callback started was sent and has finished."""
        attempt, stub = self._attempt, self._stub
        streams = list(stub.streams.values())
        attempt.raise_if_cannot_commit()
        if self._unfinished or [stream for stream in streams if stream.reading]:
            raise attempt.misuse(
                "A statement was never awaited, or was still running when the callback returned",
                "Await every statement",
            )
        if streams or len(self._streams) > len(stub.opened):
            self._check_streams_were_read(survivors)
        for stream in streams:
            if stream.statement.writes:
                try:
                    await stream.drain()
                except Exception as error:
                    if is_interruption(error) or failures.is_refusal(error):
                        raise
                    attempt.left_unresolved("dml", error)
                    attempt.raise_if_cannot_commit()

    def _check_streams_were_read(self, survivors: Iterable[object]) -> None:
        """Refuse a query that was never sent, if it has an effect or would be read later."""
        attempt = self._attempt
        unsent = Counter(text for text, _, _ in self._streams) - Counter(self._stub.opened)
        suspects = [stream for stream in self._streams if stream[0] in unsent]
        if [text for text, is_sql, _ in suspects if is_sql and sql.has_effect(text)]:
            raise attempt.misuse(
                "DML or a locking read was passed to execute_sql(), never iterated, and never sent",
                "Read its rows with list(...), or use execute_update()",
            )
        # A live stream may be held only by garbage, so we also check that it can be reached.
        alive = [reference() for _, _, reference in suspects]
        unread = [rows for rows in alive if rows and rows.metadata is None]
        returned_part_read = self._stub.streams and is_result_set(attempt.result)
        if returned_part_read or within_reach(survivors, unread):
            raise attempt.misuse(
                "An unread result stream outlives the callback, and would be read after the call",
                "Read it inside the callback, with list(rows)",
            )

    def _refuse(self, name: str, /, *_: object, **__: object) -> None:
        raise self._stub.ended_by_hand(name)

    def _buffer(self, name: str, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Run one of the mutation methods, and tell the attempt and the listeners."""
        self._attempt.note_work()
        self._attempt.wrote()
        self._on_write()
        mutations.buffer(self._txn, name, method, *args, **kwargs)
        for listener in self._stub.statements.listeners:
            listener.buffered(self._txn._mutations[-1])

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run one of the statement methods, and count it as unfinished until it returns."""
        attempt, marker, parameter = self._attempt, object(), _STREAMS.get(name)
        attempt.check_may_run_statement()
        # The statements may be a generator, and we read them before the client does.
        if name == "batch_update":
            args = (list(args[0] if args else kwargs.pop("statements")), *args[1:])
        dml = _dml_in(name, args, kwargs)
        if dml and attempt.is_read_only:
            raise cannot_write(attempt, "sent DML")
        self._unfinished.add(marker)

        async def statement() -> Any:
            try:
                if dml:
                    attempt.wrote()
                    self._on_write()
                for listener in self._stub.statements.listeners:
                    for text, params in dml:
                        await listener.sending_dml(text, params or {})
                # Some releases refuse a statement while an earlier one has not brought the id.
                self._txn._read_request_count = 0
                if attempt.begin_explicitly and name != "begin":
                    await self._begin()
                result = await self._driver.call(method, *args, **kwargs)
                if parameter is not None:
                    text = args[0] if args else kwargs[parameter]
                    self._streams.append((text, parameter == "sql", weakref.ref(result)))
                    if not dml and kwargs.get("request_options") is not own_rows.COMPARING:
                        columns = _second(args, kwargs, "columns") if name == "read" else None
                        self._note_read(text, columns)
                return result
            except BaseException as error:
                if parameter is None and is_interruption(error):
                    attempt.left_unresolved("begin" if name == "begin" else "dml", error)
                raise
            finally:
                self._unfinished.discard(marker)

        return self._driver.run_or_return_awaitable(statement())

    def _note_read(self, text: str, columns: Sequence[str] | None) -> None:
        self._reads.append((text, columns))
        for listener in self._stub.statements.listeners:
            listener.read(text, columns)

    async def _begin(self) -> None:
        """Send an explicit Begin before a statement, unless the transaction has begun.

        This is not done when the attempt starts: if the callback only buffers mutations, the Begin
        must carry one of them.
        """
        try:
            if self._attempt.transaction_id is None:
                await self._driver.call(type(self._txn).begin, self._txn)
        except ValueError as error:
            raise_if_interruption(error)
            if self._attempt.transaction_id is None:  # Otherwise, another thread got there first.
                raise


def _dml_in(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """List the text and the parameters of each DML statement in a call of `method`."""
    if method == "batch_update":
        return [(each, None) if isinstance(each, str) else (each[0], each[1]) for each in args[0]]
    text = args[0] if args else kwargs.get("sql", kwargs.get("dml"))
    if method == "execute_update" or (method == "execute_sql" and sql.is_dml(text)):
        return [(str(text), _second(args, kwargs, "params"))]
    return []


def _second(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """Return the second argument of a call, whether it came by position or as `name`."""
    return args[1] if len(args) > 1 else kwargs.get(name)
