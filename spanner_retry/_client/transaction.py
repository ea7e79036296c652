"""One of the client's transactions: building it, committing it, and cleaning up after it."""

import copy
import functools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from .._rules.attempt import Attempt, cannot_write
from .._rules.commit_state import CommitState
from .._rules.tables import Insert
from .._runtime.interruptions import ignoring
from .._runtime.jobs import Job
from . import own_rows
from .classes import require_names, unsupported
from .sender import Sender, Watcher
from .stub import TransactionStub
from .tracker import Listener, StatementTracker

_BEGIN_OPTIONS = (
    "exclude_txn_from_change_streams",
    "isolation_level",
    "read_lock_mode",
    "transaction_tag",
)
_WRITES = (
    *("insert", "update", "insert_or_update", "replace", "delete", "send", "ack"),
    *("execute_update", "batch_update"),
)
OPTIONS = frozenset(
    {*_BEGIN_OPTIONS, "client_context", "commit_request_options", "max_commit_delay"}
)


class Transaction:
    """`txn` is the client's own object, for the callback. Its RPCs go to a `TransactionStub`."""

    def __init__(
        self,
        attempt: Attempt,
        sender: Sender,
        session: Any,
        options: Mapping[str, Any],
        on_write: Callable[[], None],
        *,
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
        # The client's waits for the first statement ignore our deadline. `BeginGate` has its own.
        txn._lock = _NoLock()
        if hasattr(txn, "_wait_for_transaction_begin"):
            txn._wait_for_transaction_begin = _Nothing
        elif hasattr(txn, "_transaction_begin_event"):
            txn._transaction_begin_event.set()
        self._tracker = StatementTracker(txn, attempt, sender.driver, self._stub, on_write)

    def _open(self, session: Any) -> Any:
        txn = session.transaction(client_context=self._options.get("client_context"))
        require_names("Transaction", txn)
        for name in _BEGIN_OPTIONS:
            setattr(txn, name, self._options.get(name))
        if session.is_multiplexed:
            txn._multiplexed_session_previous_transaction_id = self._attempt.predecessor
        return txn

    def follow(self, listener: Listener) -> None:
        self._tracker.follow(listener)

    def watch(self, watcher: Watcher) -> None:
        self._stub.watcher = watcher

    def callback_ended(self) -> None:
        self._tracker.detach()
        self.txn._mutations = _FinalMutations(self.txn._mutations)
        self.txn._mutations.refusal = self._attempt.too_late

    async def commit(
        self, inserts: Sequence[Insert], objects_outliving_callback: Iterable[object]
    ) -> None:
        """Commit what the callback did, together with `inserts`."""
        attempt, txn, database = self._attempt, self.txn, self._sender.database
        await self._tracker.check_complete(objects_outliving_callback)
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
        attempt.commit_unanswered()  # If it was not told otherwise: the client assumes success.
        if database.log_commit_stats and (stats := txn.commit_stats):
            database.logger.info(f"CommitStats: {stats}", extra={"commit_stats": stats})

    async def read_row(self, table: str, columns: Sequence[str], key: str) -> Sequence[Any] | None:
        rows = await own_rows.read_in(self._sender.driver, self.txn, table, columns, [key])
        return rows[0] if rows else None

    async def stop_committing(self) -> None:
        """Wait for a Commit that was interrupted. Like `close`, it is safe to call again."""
        await self._stub.committing.await_interrupted_commit()

    def _add(self, inserts: Sequence[Insert]) -> None:
        """They are built on a copy, since `txn` itself takes no more mutations."""
        builder = copy.copy(self.txn)
        builder._mutations = []
        for each in inserts:
            builder.insert(each.table, each.columns, each.rows)
        self.txn._mutations.extend(builder._mutations)

    async def close(self) -> None:
        """Roll back, unless there is nothing to roll back."""
        attempt, schedule = self._attempt, self._sender.schedule
        for stream in list(self._stub.streams.values()):
            stream.close()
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
    """For a read-only call. It holds no locks, and Spanner need not hear of its end."""

    def _open(self, session: Any) -> Any:
        snapshot = session.snapshot(multi_use=True, **self._options)
        require_names("Snapshot", snapshot)
        vars(snapshot).update(refusals_to_write(self._attempt))
        return snapshot

    def callback_ended(self) -> None:
        self._tracker.detach()

    async def commit(
        self, inserts: Sequence[Insert], objects_outliving_callback: Iterable[object]
    ) -> None:
        await self._tracker.check_complete(objects_outliving_callback)
        self._attempt.commit_needless()

    async def close(self) -> None:
        for stream in list(self._stub.streams.values()):
            stream.close()


def refusals_to_write(attempt: Attempt) -> dict[str, Callable[..., None]]:
    """By name, something to take the place of each method by which a transaction writes."""

    def refuse(name: str, /, *_: object, **__: object) -> None:
        raise cannot_write(attempt, f"called {name}()")

    return {name: functools.partial(refuse, name) for name in _WRITES}


def _session_view(session: Any, name: str, stub: TransactionStub, observability: object) -> Any:
    """A copy of the session whose RPCs go to `stub`. Nothing shared is rewired."""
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
    """Shares every attribute of a database but `spanner_api`, and two that are slow to compute."""
    slots = "spanner_api", "name", "observability_options"
    # Dropping a view must not close the database, as a subclass's finalizer might.
    finalizer = {"__del__": lambda _: None} if hasattr(database_class, "__del__") else {}
    return type(database_class.__name__, (database_class,), {"__slots__": slots, **finalizer})


class _Nothing:
    def __await__(self) -> Generator[None]:
        yield from ()


class _NoLock:
    """A transaction's lock, less its hold on the first statement.

    The client takes that hold with `acquire`, and some releases keep it when the statement
    fails. `with` guards its precommit token, and needs no lock either: we keep the newest.
    """

    def acquire(self) -> _Nothing:
        return _Nothing()

    def release(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass


class _FinalMutations(list[Any]):
    """proto-plus copies a list by calling its type, so this keeps the constructor of `list`."""

    refusal: Callable[[], Exception]

    def append(self, _: object) -> None:
        raise self.refusal()
