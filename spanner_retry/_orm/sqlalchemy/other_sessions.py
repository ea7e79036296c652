"""Sessions other than the attempt's own. What a callback changes in one of those is never stored.

That is easy to do by mistake, since `Model.query` and `db.session` find a session by themselves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Engine, event, inspect
from sqlalchemy.orm import ORMExecuteState, PassiveFlag, Session, scoped_session
from sqlalchemy.orm.attributes import get_history

from ..._client.dbapi import has_written
from ..._core.context import running_callbacks
from ..._core.participant import Participant
from ..._rules.attempt import Attempt

_WITHOUT_LOADING = PassiveFlag.PASSIVE_NO_INITIALIZE | PassiveFlag.INCLUDE_PENDING_MUTATIONS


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

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._was_clean: dict[Session, bool] = {}
        self._displaced: list[tuple[scoped_session[Any], Session, Session | None]] = []

    def watch(self, session: Session) -> None:
        if session not in self._was_clean and not is_an_attempts(session):
            self._was_clean[session] = not _unflushed(session)

    @contextmanager
    def displacing(self, scoped: scoped_session[Any] | None, ours: Session) -> Iterator[None]:
        """In the block, `scoped` gives `ours`."""
        if scoped is None:
            yield
            return
        before = scoped.registry() if scoped.registry.has() else None
        if before is not None:
            self.watch(before)
        self._displaced.append((scoped, ours, before))
        try:
            scoped.registry.set(ours)
            yield
        finally:
            scoped.registry.clear() if before is None else scoped.registry.set(before)

    def check_unchanged(self, attempt: Attempt) -> None:
        for session in [each for each, was_clean in self._was_clean.items() if was_clean]:
            for each in _unflushed(session):
                if session.get_bind(inspect(each).mapper).engine.pool is self._engine.pool:
                    raise attempt.misuse(
                        f"The callback changed a {type(each).__name__} in another Session than its "
                        "own, and that change would be lost",
                        "Load it inside the callback, from the Session that is passed in. To use "
                        "Model.query or a scoped_session, pass that scoped_session as the database",
                    )

    def attempt_closed(self, attempt: Attempt) -> None:
        """In case an interruption kept a block from ending."""
        for scoped, ours, before in reversed(self._displaced):
            if scoped.registry.has() and scoped.registry() is ours:
                scoped.registry.clear() if before is None else scoped.registry.set(before)


@event.listens_for(Session, "before_attach")
def _watch(session: Session, *_: object) -> None:
    for context in running_callbacks():
        if isinstance(others := context.participants.get(OtherSessions), OtherSessions):
            others.watch(session)


@event.listens_for(Session, "do_orm_execute")
def _watch_if_queried(query: ORMExecuteState) -> None:
    """Reading an object that was passed in is no sign of a mistake, although that may load it."""
    if query.is_select and not (query.is_column_load or query.is_relationship_load):
        _watch(query.session)
