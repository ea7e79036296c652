"""SQLAlchemy's objects that outlive an attempt: those that came in, and those that go out."""

import functools
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Engine, event, inspect
from sqlalchemy.orm import InstanceState, Session

from ..._core.context import AttemptContext
from ..._core.participant import Participant
from ..._runtime.references import within_reach
from ..._slate import puts_back
from ..._slate.mapped import MappedState


class AddedObjects(Participant):
    """The objects that one call has added to its sessions, each as it was when first added.

    A flush forgets which changes were pending, and a rollback does not bring them back. Added
    again by a retry, such an object would be stored in part, or not at all. For an object
    that the clean slate does not reach, such as a global, we cannot undo what the callback did
    before adding it, and can only notice it done twice.
    """

    def __init__(self) -> None:
        self._snapshots: dict[InstanceState[Any], MappedState] = {}
        self._restored: set[InstanceState[Any]] = set()

    def watch(self, session: Session, context: AttemptContext) -> None:
        event.listen(session, "before_attach", functools.partial(self._note, context), raw=True)
        save_in_bulk = session.bulk_save_objects

        def note_and_save(objects: Iterable[Any], *args: Any, **kwargs: Any) -> None:
            for each in (listed := list(objects)):  # It changes them, and attaches none.
                self._note(context, session, inspect(each))
            save_in_bulk(listed, *args, **kwargs)

        vars(session)["bulk_save_objects"] = note_and_save

    def restore(self) -> None:
        for state, snapshot in self._snapshots.items():
            if state.object is not None and state.session is None:
                snapshot.restore(state)
                self._restored.add(state)

    def _note(self, context: AttemptContext, _session: Session, state: InstanceState[Any]) -> None:
        now = MappedState(state)
        if state in self._restored and puts_back(context, state.object):
            self._snapshots[state] = now
        first = self._snapshots.setdefault(state, now)
        if state in self._restored and (name := first.difference_from(now)):
            raise context.attempt.misuse(
                f"A {state.class_.__name__} that was made outside the callback was added again by "
                f"a retry, and an aborted attempt has changed its `{name}`",
                "Pass the object as an argument, or make or load it inside the callback",
            )
        self._restored.discard(state)


def load_expired_attributes(session: Session, roots: Iterable[object]) -> None:
    """A flush expires what the database computes. After the commit it could not be loaded."""
    expired = [each for each in session if inspect(each).expired_attributes]
    for each in within_reach(roots, expired, stop_at=(InstanceState, Session, Connection, Engine)):
        state: Any = inspect(each)
        if columns := state.expired_attributes & set(state.mapper.column_attrs.keys()):
            session.refresh(each, columns)
