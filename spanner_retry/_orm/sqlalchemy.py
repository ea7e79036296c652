"""SQLAlchemy: a new `Connection`, or a new `Session`, for each attempt.

SQLAlchemy's own transaction lasts as long as ours. It is prepared inside the attempt, and told to
commit or to roll back once we know which it was, so its events say what really happened.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, NullPool, Pool, inspect
from sqlalchemy.exc import StatementError
from sqlalchemy.orm import sessionmaker

from .._client.dbapi import AttemptConnection, batch_failed
from .._engine.context import AttemptContext, Companion
from .._engine.seam import Run
from .._rules.attempt import Attempt
from .._rules.commit_state import CommitState
from .._runtime.fork import clear_after_fork
from .._runtime.interruptions import raise_if_interruption
from ..errors import TransactionUsageError
from .binding import Binding
from .mapped_objects import AddedObjects, load_expired_attributes

# `engine.dispose()` replaces the pool, and so the client too.
_models: WeakKeyDictionary[Pool, Any] = clear_after_fork(WeakKeyDictionary())


def bind(source: Any) -> Binding:
    engine = source if isinstance(source, Engine) else _engine_of(source)
    if not engine.dialect.name.startswith("spanner"):
        raise TransactionUsageError(
            f"This engine is for {engine.dialect.name}, not for Spanner. "
            'Pass one that was made with create_engine("spanner+spanner:///projects/...").'
        )
    pool: Any = engine.pool
    model = _models.get(pool) or _models.setdefault(pool, pool._invoke_creator(None))
    if model.database is None:
        raise TransactionUsageError("The engine's URL names no database. Add /databases/NAME.")
    return _Binding(model, engine, source)


def _engine_of(maker: sessionmaker[Any]) -> Engine:
    binds = {maker.kw.get("bind")} - {None} or set((maker.kw.get("binds") or {}).values())
    if len(binds) != 1 or not isinstance(engine := binds.pop(), Engine):
        raise TransactionUsageError(
            "This sessionmaker is not bound to one Engine. Make it with sessionmaker(engine), or "
            "call its configure(bind=engine) first."
        )
    return engine


class _Binding(Binding):
    def __init__(self, model: Any, engine: Engine, source: Any) -> None:
        super().__init__(model)
        self._engine = engine
        self._source = self.session_key = source

    def _run(self, run: Run, context: AttemptContext) -> Any:
        found: Any = context.companions.get(self._source)  # Functions that join share it.
        context.session_key = self._source
        try:
            if found is None:
                found = context.companions[self._source] = self._new_transaction(context)
                found.open(self._engine)
            return run(found.handle)
        except StatementError as error:
            if error.orig is not None:  # It wraps whatever is raised while it builds a statement.
                raise_if_interruption(error.orig)
            raise

    def _new_transaction(self, context: AttemptContext) -> "_CoreTransaction":
        if self._source is self._engine:
            return _CoreTransaction(self._connect(context))
        added = context.call_state.setdefault(AddedObjects, AddedObjects())
        return _SessionTransaction(self._connect(context), self._source, added)


class _Connection(Connection):
    driver: AttemptConnection

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> Any:
        """A long list of parameters can become several statements, with no executemany()."""
        try:
            return super().execute(statement, parameters, **options)
        except Exception as error:
            if isinstance(parameters, list | tuple) and len(parameters) > 1:
                batch_failed(self.driver.attempt, error)
            raise


class _CoreTransaction(Companion):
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

    def callback_returned(self, result: object, attempt: Attempt) -> None:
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
        self, driver: AttemptConnection, maker: sessionmaker[Any], added: AddedObjects
    ) -> None:
        super().__init__(driver)
        self._maker = maker
        self._added = added

    def callback_returned(self, result: object, attempt: Attempt) -> None:
        super().callback_returned(result, attempt)
        if attempt.may_commit:
            self.handle.flush()
            if not self._driver.wrote_a_commit_timestamp:  # That makes its table unreadable.
                load_expired_attributes(self.handle, [result, attempt.hooks])
            self._transaction._prepare_impl()  # Runs `before_commit`, and flushes again.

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
        self._added.watch(session, self._driver.attempt)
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
