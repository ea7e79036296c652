"""SQLAlchemy: a new `Connection`, or a new `Session`, for each attempt.

SQLAlchemy's own transaction lasts as long as ours. It is prepared inside the attempt, and told to
commit or to roll back once we know which it was, so its events say what really happened.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, NullPool, Pool, event, inspect, orm
from sqlalchemy.exc import StatementError, UnboundExecutionError
from sqlalchemy.orm import InstanceState, Session, scoped_session
from sqlalchemy.orm.attributes import get_history

from .._core.client.dbapi import AttemptConnection, batch_failed, has_written
from .._core.context import AttemptContext, running_callbacks, this_attempt
from .._core.participant import Participant, Run
from .._core.runtime.fork import clear_after_fork
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.runtime.objects import within_reach
from .._core.state.attempt import Attempt, Stage, cannot_write
from .._core.state.commit_state import CommitState
from .._orm import Binding, UnitOfWork, session_keys
from .._rerun import puts_back
from ..errors import TransactionUsageError
from .mapped import MappedState


def bind(source: Any) -> Binding:
    """Make the binding for an `Engine`, a `sessionmaker` or a `scoped_session`."""
    maker = source.session_factory if isinstance(source, scoped_session) else source
    engine = source if isinstance(source, Engine) else _engine_of(maker)
    if not engine.dialect.name.startswith("spanner"):
        raise TransactionUsageError(
            f"This engine is for {engine.dialect.name}, not for Spanner. "
            'Pass one that was made with create_engine("spanner+spanner:///projects/...").'
        )
    pool: Any = engine.pool
    model = models.get(pool) or models.setdefault(pool, pool._invoke_creator(None))
    if model.database is None:
        raise TransactionUsageError("The engine's URL names no database. Add /databases/NAME.")
    return _SqlAlchemyBinding(model, engine, maker, source)


def _engine_of(maker: Any) -> Engine:
    """Find the one engine that a `sessionmaker` is bound to."""
    settings = getattr(maker, "kw", {})
    binds = {settings.get("bind")} - {None} or set((settings.get("binds") or {}).values())
    if not binds:  # The class of its sessions may know, as that of Flask-SQLAlchemy does.
        with ignoring(UnboundExecutionError), maker() as session:
            binds = {session.get_bind()}
    engine = binds.pop() if len(binds) == 1 else None
    if not isinstance(engine, Engine):
        raise TransactionUsageError(
            "This sessionmaker is not bound to one Engine. Make it with sessionmaker(engine), or "
            "call its configure(bind=engine) first."
        )
    return engine


def scoped_session_of(source: Any) -> scoped_session[Any] | None:
    """Find the `scoped_session` behind what the user passed, if there is one.

    A sessionmaker of Flask-SQLAlchemy leads to its `db.session`, which `Model.query` uses.
    """
    if isinstance(source, scoped_session):
        return source
    scoped = getattr(getattr(source, "kw", {}).get("db"), "session", None)
    return scoped if getattr(scoped, "session_factory", None) is source else None


class _SqlAlchemyBinding(Binding):
    """Gives each attempt of one call a new connection or session.

    `maker` makes the sessions, or is the engine. `source` is what the user passed.
    """

    def __init__(self, model: Any, engine: Engine, maker: Any, source: Any) -> None:
        super().__init__(model)
        self._engine, self._source = engine, source
        self._maker = self.session_key = maker

    def check(self) -> None:
        """Refuse a `scoped_session` whose current session has unsaved changes."""
        if isinstance(self._source, scoped_session) and self._source.registry.has():
            session = self._source.registry()
            if not is_an_attempts(session) and has_unsaved_changes(session):
                raise TransactionUsageError(
                    "This scoped_session has unsaved changes, which could not be part of the call. "
                    "Nothing was sent. Make them inside the callback, or commit them or roll them "
                    "back first."
                )

    def _run(self, run: Run, context: AttemptContext) -> Any:
        """Run a function in the attempt's session, which the functions that join it share."""
        found = context.participants.find(_CoreTransaction, self._maker)
        session_keys[context] = self._maker
        try:
            if found is None:
                kind = _CoreTransaction if self._maker is self._engine else _SessionTransaction
                found = kind(self._connect(context), self._maker, context)
                found = context.participants.add(found, self._maker)
                found.open(self._engine)
            if context.function and context.function.is_read_only:
                run = functools.partial(found.without_writing, run)
            return found.run(run, scoped_session_of(self._source))
        except StatementError as error:
            if error.orig is not None:  # SQLAlchemy may have wrapped an interruption.
                raise_if_interruption(error.orig)
            raise


class _Connection(Connection):
    """The `Connection` of one attempt."""

    driver: AttemptConnection

    def __getattr__(self, name: str) -> Any:
        problem = f"'Connection' object has no attribute {name!r}"
        if name == "exec" or hasattr(Session, name):
            problem += (
                ". The call was given an Engine, so its function gets a Connection. For a Session, "
                "pass sessionmaker(engine), or sessionmaker(engine, class_=sqlmodel.Session)."
            )
        raise AttributeError(problem)

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> Any:
        """Run a statement, and note a failure that may have left part of a batch applied.

        A long list of parameters can become several statements, with no executemany().
        """
        try:
            return super().execute(statement, parameters, **options)
        except Exception as error:
            if isinstance(parameters, list | tuple) and len(parameters) > 1:
                batch_failed(self.driver.attempt, error)
            raise


class _CoreTransaction(UnitOfWork):
    """SQLAlchemy's side of one attempt, for a callback that gets a `Connection`."""

    handle: Any = None

    def __init__(self, driver: AttemptConnection, maker: Any, context: AttemptContext) -> None:
        self._driver, self._maker, self._context = driver, maker, context
        self._connection: Connection | None = None
        self._transaction: Any = None

    def open(self, engine: Engine) -> None:
        """Make the callback's handle on the attempt's connection, and begin its transaction."""
        self._driver.ignore_endings()
        pool = NullPool(lambda: self._driver, dialect=engine.dialect)
        pool.dispatch = engine.pool.dispatch  # The pool's listeners set the isolation level.
        self._connection = connection = _Connection(engine, pool.connect(), _allow_revalidate=False)
        connection.driver = self._driver
        self.handle = self._make_handle(connection)
        self._transaction = self.handle.begin()
        vars(self.handle).update(begin=self._refuse_to_begin, commit=self._refuse_to_commit)
        self._driver.apply_settings()
        self._driver.watch_endings()

    def run(self, run: Run, scoped: scoped_session[Any] | None) -> Any:
        return run(self.handle)

    def without_writing(self, run: Run, handle: Any) -> Any:
        """Run a read-only function that has joined the attempt, and refuse its writes."""
        with self._driver.refusing_writes():
            return run(handle)

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        was_replaced = self.handle.get_transaction() is not self._transaction
        if was_replaced or not self._transaction.is_active:
            self._driver.was_rolled_back()
        self._driver.check_complete()

    def attempt_closed(self, attempt: Attempt) -> None:
        self._driver.ignore_endings()
        if attempt.commit_state is not CommitState.COMMITTED:
            self._end(commits=False)

    def hooks_starting(self, attempt: Attempt) -> None:
        self._end(commits=True)

    def _make_handle(self, connection: Connection) -> Any:
        return connection

    def _end(self, *, commits: bool) -> None:
        """Tell SQLAlchemy of the commit or the rollback, once, and close the handle."""
        transaction, self._transaction = self._transaction, None
        try:
            if transaction is not None and commits:
                transaction.commit()
            elif transaction is not None:
                self.handle.rollback()
        finally:
            self._close(commits)

    def _close(self, has_committed: bool) -> None:
        if self._connection is not None:
            self._connection.close()

    def _refuse_to_begin(self, nested: bool = False) -> None:
        if nested:
            raise self._driver.no_savepoints()
        raise self._driver.ended_by_hand("began a transaction of its own")

    def _refuse_to_commit(self) -> None:
        raise self._driver.ended_by_hand("called commit()")


class _SessionTransaction(_CoreTransaction):
    """SQLAlchemy's side of one attempt, for a callback that gets a `Session`.

    The session is flushed when the callback returns.
    """

    def __init__(self, driver: AttemptConnection, maker: Any, context: AttemptContext) -> None:
        super().__init__(driver, maker, context)
        self._others = context.participant(OtherSessions)
        self._added = context.participant(AddedObjects)
        self._scoped: scoped_session[Any] | None = None

    def run(self, run: Run, scoped: scoped_session[Any] | None) -> Any:
        self._scoped = scoped or self._scoped
        with self._others.displacing(scoped, self.handle):
            return run(self.handle)

    def without_writing(self, run: Run, handle: Any) -> Any:
        # The function's first query would send its caller's changes, so they go now. Unlike
        # flush(), this heeds `no_autoflush` and a flush that is running.
        if self._driver.attempt.may_commit:
            handle._autoflush()
        before = pending_changes(handle)
        result = super().without_writing(run, handle)
        if pending_changes(handle) != before:
            raise cannot_write(self._driver.attempt, "changed a mapped object")
        return result

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        await super().callback_returned(result, attempt)
        if not attempt.may_commit:
            return
        with self._others.displacing(self._scoped, self.handle):  # Listeners run in here.
            self.handle.flush()
            # A table cannot be read once a commit timestamp has been written to it.
            if not self._driver.wrote_a_commit_timestamp:
                load_expired_attributes(self.handle, [result, attempt.hooks])
            self._transaction._prepare_impl()  # Runs `before_commit`, and flushes again.
        await self._others.callback_returned(result, attempt)

    def write_pending(self) -> None:
        if self._driver.attempt.may_commit:
            self.handle.flush()

    def forget_reads(self) -> None:
        self.write_pending()  # The other code may have changed an object that it was passed.
        for each in self.handle.identity_map.values():
            self.handle.expire(each, inspect(each).mapper.column_attrs.keys())

    def _make_handle(self, connection: Connection) -> Any:
        session = self._maker()
        if options := getattr(session, "execution_options", None):
            connection.execution_options(**options)
        session.get_bind = functools.partial(self._get_bind, session.get_bind, connection)
        vars(session)["runs_in_an_attempt"] = True
        self._added.watch(session, self._context)
        return session

    def _get_bind(self, get_bind: Any, connection: Connection, /, *args: Any, **more: Any) -> Any:
        """Return the attempt's connection, or refuse a model that is bound to another engine."""
        if get_bind(*args, **more).engine.pool is not connection.engine.pool:
            raise self._driver.attempt.misuse(
                "The Session would use a second engine, which cannot be part of this transaction",
                "Use that engine before the call, or from after_commit()",
            )
        return connection

    def hooks_starting(self, attempt: Attempt) -> None:
        self.handle.expire_on_commit = False  # There will be no session to reload the objects.
        super().hooks_starting(attempt)

    def _close(self, has_committed: bool) -> None:
        try:
            if self.handle is not None:
                self.handle.close()
            if not has_committed:
                self._added.restore()
        finally:
            super()._close(has_committed)


# SQLAlchemy's objects that outlive an attempt: those that came in, and those that go out.


class AddedObjects(Participant):
    """The objects that one call has added to its sessions, each as it was when first added.

    A flush forgets which changes were pending, and a rollback does not bring them back. Added
    again by a retry, such an object would be stored in part, or not at all. For an object
    that `_rerun` does not put back, such as a global, we cannot undo what the callback did
    before adding it, and can only notice it done twice.
    """

    def __init__(self) -> None:
        self._snapshots: dict[InstanceState[Any], MappedState] = {}
        self._restored: set[InstanceState[Any]] = set()

    def watch(self, session: Session, context: AttemptContext) -> None:
        """Note each object that is added to the session, or that the session saves in bulk."""
        event.listen(session, "before_attach", functools.partial(self._note, context), raw=True)
        save_in_bulk = session.bulk_save_objects

        def note_and_save(objects: Iterable[Any], *args: Any, **kwargs: Any) -> None:
            listed = list(objects)
            for each in listed:  # A bulk save changes objects without attaching them.
                self._note(context, session, inspect(each))
            save_in_bulk(listed, *args, **kwargs)

        vars(session)["bulk_save_objects"] = note_and_save

    def restore(self) -> None:
        """Put back each added object, after an attempt that did not commit."""
        for state, snapshot in self._snapshots.items():
            if state.object is not None and state.session is None:
                snapshot.restore(state)
                self._restored.add(state)

    def _note(self, context: AttemptContext, _session: Session, state: InstanceState[Any]) -> None:
        """Note an object that is being added, and refuse one that was changed twice."""
        context.attempt.note_work()
        now = MappedState(state)
        if state in self._restored and puts_back(context, state.object):
            self._snapshots[state] = now
        first = self._snapshots.setdefault(state, now)
        name = first.difference_from(now) if state in self._restored else None
        if name is not None:
            raise context.attempt.misuse(
                f"A {state.class_.__name__} that was made outside the callback was added again by "
                f"a retry, and an aborted attempt has changed its `{name}`",
                "Pass the object as an argument, or make or load it inside the callback",
            )
        self._restored.discard(state)


def load_expired_attributes(session: Session, roots: Iterable[object]) -> None:
    """Load the expired columns of the objects that `roots` lead to.

    A flush expires what the database computes. After the commit it could not be loaded.
    """
    expired = [each for each in session if inspect(each).expired_attributes]
    for each in within_reach(roots, expired, stop_at=(InstanceState, Session, Connection, Engine)):
        state: Any = inspect(each)
        if columns := state.expired_attributes & set(state.mapper.column_attrs.keys()):
            session.refresh(each, columns)


# Sessions other than the attempt's own. What a callback changes in one of those is never stored.
#
# That is easy to do by mistake, since `Model.query` and `db.session` find a session by themselves.
# A session that the callback builds on its `Connection` does write in the transaction, but only
# what it flushes. This module is imported for any call in a program that uses SQLAlchemy on
# Spanner.


_WITHOUT_LOADING = orm.PassiveFlag.PASSIVE_NO_INITIALIZE | orm.PassiveFlag.INCLUDE_PENDING_MUTATIONS

# A DB-API connection with each engine's settings, until `engine.dispose()` replaces the pool.
models: WeakKeyDictionary[Pool, Any] = clear_after_fork(WeakKeyDictionary())


def is_an_attempts(session: Session) -> bool:
    """Tell whether a session is one that we made for an attempt."""
    return "runs_in_an_attempt" in vars(session)


def has_unsaved_changes(session: Session) -> bool:
    """Tell whether a session has changes that are not committed, flushed or not."""
    transaction: Any = session.get_transaction()
    connections = [each[0] for each in transaction._connections.values()] if transaction else []
    ours = [each.connection for each in connections if each.dialect.name.startswith("spanner")]
    return bool(_unflushed(session)) or any([has_written(each.dbapi_connection) for each in ours])


def pending_changes(session: Session) -> dict[int, list[object]]:
    """Describe what a flush would send, for comparing with a later answer. It loads nothing."""
    changes: dict[int, list[object]] = {}
    for each in *session.new, *session.deleted, *session.dirty:
        state: Any = inspect(each)
        histories = {key: get_history(each, key, _WITHOUT_LOADING) for key in state.manager}
        edits = [(key, [*h.added], [*h.deleted]) for key, h in histories.items() if h.has_changes()]
        if edits or state.pending or each in session.deleted:
            changes[id(each)] = [each in session.deleted, *edits]
    return changes


def _unflushed(session: Session) -> list[object]:
    return [*session.new, *session.deleted, *filter(session.is_modified, session.dirty)]


class OtherSessions(Participant):
    """The other sessions that one call has used, and whether each had changes before."""

    def __init__(self) -> None:
        self._was_clean: dict[Session, bool] = {}
        self._displaced: list[tuple[scoped_session[Any], Session, Session | None]] = []

    def watch(self, session: Session, attempt: Attempt) -> None:
        """Remember whether a session is clean, and if so have it checked before it closes."""
        if is_an_attempts(session):
            return
        if session not in self._was_clean:
            self._was_clean[session] = not _unflushed(session)
        if self._was_clean[session] and "close" not in vars(session):
            vars(session)["close"] = functools.partial(_check_and_close, session, attempt)

    @contextmanager
    def displacing(self, scoped: scoped_session[Any] | None, ours: Session) -> Iterator[None]:
        """Make a `scoped_session` give the attempt's session, for the length of the block."""
        if scoped is None:
            yield
            return
        before = scoped.registry() if scoped.registry.has() else None
        if before is not None:
            self.watch(before, this_attempt().attempt)
        self._displaced.append((scoped, ours, before))
        try:
            scoped.registry.set(ours)
            yield
        finally:
            swap_session(scoped, before)

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        for session, was_clean in list(self._was_clean.items()):
            if was_clean:
                _check_unchanged(session, attempt)

    def attempt_closed(self, attempt: Attempt) -> None:
        for session in self._was_clean:
            if getattr(vars(session).get("close"), "func", None) is _check_and_close:
                del vars(session)["close"]
        # An interruption may have kept `displacing` from giving a session back.
        for scoped, ours, before in reversed(self._displaced):
            if scoped.registry.has() and scoped.registry() is ours:
                swap_session(scoped, before)


def swap_session(scoped: scoped_session[Any], session: Session | None) -> Session | None:
    """Put a session, or none, in a scope's registry, and return the one that was there."""
    before = scoped.registry() if scoped.registry.has() else None
    if session is None:
        scoped.registry.clear()
    else:
        scoped.registry.set(session)
    return before


def _check_and_close(session: Session, attempt: Attempt) -> None:
    """Check a session for changes that would be lost, and then close the session.

    Closing a session drops its changes, as at the end of a `with` block or an app context.
    """
    if attempt.stage is Stage.CALLBACK:
        _check_unchanged(session, attempt)
    type(session).close(session)


def _check_unchanged(session: Session, attempt: Attempt) -> None:
    """Forbid the commit if another session has unflushed changes for the attempt's database."""
    for each in _unflushed(session):
        bind = None
        with ignoring(UnboundExecutionError):
            bind = session.get_bind(inspect(each).mapper)
        if bind is not None and _database_of(bind.engine) == attempt.database:
            attempt.forbid_commit(
                f"The callback changed a {type(each).__name__} in another Session than its own, "
                "and that change would be lost",
                "Pass the sessionmaker as the database, and use the Session that the function "
                "gets. To use Model.query or a scoped_session, pass that scoped_session",
                None,
            )
            return


def _database_of(engine: Engine) -> str | None:
    model = models.get(engine.pool)  # The URL may leave the database to `connect_args`.
    return engine.url.database if model is None else model.database.name


@event.listens_for(Session, "before_attach")
def _watch(session: Session, *_: object) -> None:
    for context in running_callbacks():
        context.participant(OtherSessions).watch(session, context.attempt)


@event.listens_for(Session, "do_orm_execute")
def _watch_if_queried(query: orm.ORMExecuteState) -> None:
    """Watch a session that a query is run on.

    Reading an object that was passed in is no sign of a mistake, although that may load it.
    """
    if query.is_select and not (query.is_column_load or query.is_relationship_load):
        _watch(query.session)
