"""SQLAlchemy: a new `Connection`, or a new `Session`, for each attempt.

SQLAlchemy's own transaction lasts as long as ours. It is prepared inside the attempt, and told to
commit or to roll back once we know which it was, so its events say what really happened.
"""

import functools
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, inspect, orm
from sqlalchemy.exc import StatementError, UnboundExecutionError
from sqlalchemy.orm import scoped_session, sessionmaker

from ..._client.dbapi import AttemptConnection, batch_failed
from ..._core.context import AttemptContext
from ..._core.participant import Run
from ..._rules.attempt import Attempt, cannot_write
from ..._rules.commit_state import CommitState
from ..._runtime.interruptions import ignoring, raise_if_interruption
from ...errors import TransactionUsageError
from ..binding import Binding, Session, session_keys
from .mapped_objects import AddedObjects, load_expired_attributes
from .other_sessions import (
    OtherSessions,
    has_unsaved_changes,
    is_an_attempts,
    models,
    pending_changes,
)


def bind(source: Any) -> Binding:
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
    return _Binding(model, engine, maker, source)


def _engine_of(maker: Any) -> Engine:
    settings = getattr(maker, "kw", {})
    binds = {settings.get("bind")} - {None} or set((settings.get("binds") or {}).values())
    if not binds:  # The class of its sessions may know, as that of Flask-SQLAlchemy does.
        with ignoring(UnboundExecutionError), maker() as session:
            binds = {session.get_bind()}
    if len(binds) != 1 or not isinstance(engine := binds.pop(), Engine):
        raise TransactionUsageError(
            "This sessionmaker is not bound to one Engine. Make it with sessionmaker(engine), or "
            "call its configure(bind=engine) first."
        )
    return engine


def scoped_session_of(source: Any) -> scoped_session[Any] | None:
    """A sessionmaker of Flask-SQLAlchemy leads to its `db.session`, which `Model.query` uses."""
    if isinstance(source, scoped_session):
        return source
    scoped = getattr(getattr(source, "kw", {}).get("db"), "session", None)
    return scoped if getattr(scoped, "session_factory", None) is source else None


class _Binding(Binding):
    """`maker` makes the sessions, or is the engine. `source` is what the user passed."""

    def __init__(self, model: Any, engine: Engine, maker: Any, source: Any) -> None:
        super().__init__(model)
        self._engine = engine
        self._maker = self.session_key = maker
        self._source = source

    def check(self) -> None:
        if isinstance(self._source, scoped_session) and self._source.registry.has():
            session = self._source.registry()
            if not is_an_attempts(session) and has_unsaved_changes(session):
                raise TransactionUsageError(
                    "This scoped_session has unsaved changes, which could not be part of the call. "
                    "Nothing was sent. Make them inside the callback, or commit them or roll them "
                    "back first."
                )

    def _run(self, run: Run, context: AttemptContext) -> Any:
        # Functions that join share it.
        found = context.participants.find(_CoreTransaction, self._maker)
        session_keys[context] = self._maker
        try:
            if found is None:
                found = context.participants.add(self._new_transaction(context), self._maker)
                found.open(self._engine)
            if context.function and context.function.is_read_only:
                run = functools.partial(found.without_writing, run)
            return found.run(run, scoped_session_of(self._source))
        except StatementError as error:
            if error.orig is not None:  # It wraps whatever is raised while it builds a statement.
                raise_if_interruption(error.orig)
            raise

    def _new_transaction(self, context: AttemptContext) -> "_CoreTransaction":
        if self._maker is self._engine:
            return _CoreTransaction(self._connect(context))
        others = context.participant(OtherSessions)
        return _SessionTransaction(self._connect(context), self._maker, context, others)


class _Connection(Connection):
    driver: AttemptConnection

    def __getattr__(self, name: str) -> Any:
        problem = f"'Connection' object has no attribute {name!r}"
        if name == "exec" or hasattr(orm.Session, name):
            problem += (
                ". The call was given an Engine, so its function gets a Connection. For a Session, "
                "pass sessionmaker(engine), or sessionmaker(engine, class_=sqlmodel.Session)."
            )
        raise AttributeError(problem)

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> Any:
        """A long list of parameters can become several statements, with no executemany()."""
        try:
            return super().execute(statement, parameters, **options)
        except Exception as error:
            if isinstance(parameters, list | tuple) and len(parameters) > 1:
                batch_failed(self.driver.attempt, error)
            raise


class _CoreTransaction(Session):
    handle: Any = None

    def __init__(self, driver: AttemptConnection) -> None:
        self._driver = driver
        self._connection: Connection | None = None
        self._transaction: Any = None

    def open(self, engine: Engine) -> None:
        self._driver.ignore_endings()
        pool = NullPool(lambda: self._driver, dialect=engine.dialect)
        pool.dispatch = engine.pool.dispatch  # For its listeners, which set the isolation level.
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
        with self._driver.refusing_writes():
            return run(handle)

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        if (
            self.handle.get_transaction() is not self._transaction
            or not self._transaction.is_active
        ):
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
        transaction, self._transaction = self._transaction, None
        try:
            if transaction is not None:
                self._commit(transaction) if commits else self.handle.rollback()
        finally:
            self._close(commits)

    def _commit(self, transaction: Any) -> None:
        transaction.commit()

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
    def __init__(
        self,
        driver: AttemptConnection,
        maker: sessionmaker[Any],
        context: AttemptContext,
        others: OtherSessions,
    ) -> None:
        super().__init__(driver)
        self._maker = maker
        self._context = context
        self._added = context.participant(AddedObjects)
        self._others = others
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
        with self._others.displacing(self._scoped, self.handle):  # For the session's listeners.
            self.handle.flush()
            if not self._driver.wrote_a_commit_timestamp:  # That makes its table unreadable.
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
        if get_bind(*args, **more).engine.pool is not connection.engine.pool:
            raise self._driver.attempt.misuse(
                "The Session would use a second engine, which cannot be part of this transaction",
                "Use that engine before the call, or from after_commit()",
            )
        return connection

    def _commit(self, transaction: Any) -> None:
        self.handle.expire_on_commit = False  # There will be no session to reload them.
        transaction.commit()

    def _close(self, has_committed: bool) -> None:
        try:
            if self.handle is not None:
                self.handle.close()
            if not has_committed:
                self._added.restore()
        finally:
            super()._close(has_committed)
