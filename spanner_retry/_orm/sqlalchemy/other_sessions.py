"""Sessions other than the attempt's own. What a callback changes in one of those is never stored.

That is easy to do by mistake, since `Model.query` and `db.session` find a session by themselves.
A session that the callback builds on its `Connection` does write in the transaction, but only what
it flushes. This module is imported for any call in a program that uses SQLAlchemy on Spanner.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Engine, Pool, event, inspect
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import ORMExecuteState, PassiveFlag, Session, scoped_session
from sqlalchemy.orm.attributes import get_history

from ..._client.dbapi import has_written
from ..._core.context import running_callbacks, this_attempt
from ..._core.participant import Participant
from ..._rules.attempt import Attempt, Stage
from ..._runtime.fork import clear_after_fork
from ..._runtime.interruptions import ignoring

_WITHOUT_LOADING = PassiveFlag.PASSIVE_NO_INITIALIZE | PassiveFlag.INCLUDE_PENDING_MUTATIONS

# A DB-API connection with each engine's settings, until `engine.dispose()` replaces the pool.
models: WeakKeyDictionary[Pool, Any] = clear_after_fork(WeakKeyDictionary())


def is_an_attempts(session: Session) -> bool:
    return "runs_in_an_attempt" in vars(session)


def has_unsaved_changes(session: Session) -> bool:
    """Flushed or not."""
    transaction: Any = session.get_transaction()
    connections = [each[0] for each in transaction._connections.values()] if transaction else []
    return bool(_unflushed(session)) or any(
        has_written(each.connection.dbapi_connection)
        for each in connections
        if each.dialect.name.startswith("spanner")
    )


def pending_changes(session: Session) -> dict[int, list[object]]:
    """What a flush would send, to be compared with a later answer. It loads nothing."""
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
    """Those that one call has used, and that had no changes until then."""

    def __init__(self) -> None:
        self._was_clean: dict[Session, bool] = {}
        self._displaced: list[tuple[scoped_session[Any], Session, Session | None]] = []

    def watch(self, session: Session, attempt: Attempt) -> None:
        if is_an_attempts(session):
            return
        if session not in self._was_clean:
            self._was_clean[session] = not _unflushed(session)
        if self._was_clean[session] and "close" not in vars(session):
            vars(session)["close"] = functools.partial(_check_and_close, session, attempt)

    @contextmanager
    def displacing(self, scoped: scoped_session[Any] | None, ours: Session) -> Iterator[None]:
        """In the block, `scoped` gives `ours`."""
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
            scoped.registry.clear() if before is None else scoped.registry.set(before)

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        for session, was_clean in list(self._was_clean.items()):
            if was_clean:
                _check_unchanged(session, attempt)

    def attempt_closed(self, attempt: Attempt) -> None:
        for session in self._was_clean:
            if getattr(vars(session).get("close"), "func", None) is _check_and_close:
                del vars(session)["close"]
        # In case an interruption kept a block from ending.
        for scoped, ours, before in reversed(self._displaced):
            if scoped.registry.has() and scoped.registry() is ours:
                scoped.registry.clear() if before is None else scoped.registry.set(before)


def _check_and_close(session: Session, attempt: Attempt) -> None:
    """Closing a session drops its changes, as at the end of a `with` block or an app context."""
    if attempt.stage is Stage.CALLBACK:
        _check_unchanged(session, attempt)
    type(session).close(session)


def _check_unchanged(session: Session, attempt: Attempt) -> None:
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
def _watch_if_queried(query: ORMExecuteState) -> None:
    """Reading an object that was passed in is no sign of a mistake, although that may load it."""
    if query.is_select and not (query.is_column_load or query.is_relationship_load):
        _watch(query.session)
