"""SQLAlchemy's objects that outlive an attempt: those that came in, and those that go out."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ClauseElement, Connection, Engine, event, inspect
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import collection_adapter

from .._rules.attempt import Attempt
from .._runtime.references import within_reach


class AddedObjects:
    """The objects that one call has added to its sessions, each as it was when first added.

    A flush forgets which changes were pending, and a rollback does not bring them back. Added
    again by a retry, such an object would be stored in part, or not at all.
    """

    def __init__(self) -> None:
        self._snapshots: dict[InstanceState[Any], _Snapshot] = {}
        self._restored: set[InstanceState[Any]] = set()

    def watch(self, session: Session, attempt: Attempt) -> None:
        event.listen(session, "before_attach", functools.partial(self._note, attempt), raw=True)
        save_in_bulk = session.bulk_save_objects

        def note_and_save(objects: Iterable[Any], *args: Any, **kwargs: Any) -> None:
            for each in (listed := list(objects)):  # It changes them, and attaches none.
                self._note(attempt, session, inspect(each))
            save_in_bulk(listed, *args, **kwargs)

        vars(session)["bulk_save_objects"] = note_and_save

    def restore(self) -> None:
        for state, snapshot in self._snapshots.items():
            if state.object is not None and state.session is None:
                snapshot.restore(state)
                self._restored.add(state)

    def _note(self, attempt: Attempt, _session: Session, state: InstanceState[Any]) -> None:
        now = _Snapshot(state)
        first = self._snapshots.setdefault(state, now)
        if state in self._restored and (name := first.difference_from(now)):
            raise attempt.misuse(
                f"A {state.class_.__name__} that was made outside the callback was added again by "
                f"a retry, and an aborted attempt has changed its `{name}`",
                "Make or load the object inside the callback",
            )
        self._restored.discard(state)


class _Snapshot:
    def __init__(self, state: InstanceState[Any]) -> None:
        self._values, self._collections = {}, {}
        for name in state.manager.keys() & state.dict.keys():
            if state.manager[name].impl.collection:
                self._collections[name] = list(collection_adapter(state.dict[name]))
            else:
                self._values[name] = state.dict[name]
        self._contents = {name: _contents_of(value) for name, value in self._values.items()}
        self._key = state.key
        self._history = dict(state.committed_state)
        self._flags = state.modified, state.expired, set(state.expired_attributes)

    def restore(self, state: InstanceState[Any]) -> None:
        for name in state.manager:
            state.dict.pop(name, None)
        state.dict.update(self._values)
        for name, value in self._values.items():
            _refill(value, self._contents[name])
        state.key = self._key
        for name, items in self._collections.items():
            set_committed_value(state.object, name, items)
        state.committed_state = dict(self._history)
        state.modified, state.expired, expired_attributes = self._flags
        state.expired_attributes = set(expired_attributes)

    def difference_from(self, other: "_Snapshot") -> str | None:
        """The name of an attribute that differs."""
        mine, theirs = self._contents | self._collections, other._contents | other._collections
        names = sorted(mine.keys() | theirs.keys())
        different = [name for name in names if not _is_same(mine.get(name), theirs.get(name))]
        return different[0] if different else None


def _contents_of(value: Any) -> Any:
    """A JSON or an array value can be changed in place."""
    for kind in dict, list, set:
        if isinstance(value, kind):
            return copy.deepcopy(kind(value))
    return value


def _refill(value: Any, contents: Any) -> None:
    """Through the builtin's own methods, which a `Mutable` does not take for a change."""
    if contents is not value:
        type(contents).clear(value)
        type(contents).__init__(value, copy.deepcopy(contents))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, ClauseElement) and isinstance(other, ClauseElement):
        return one.compare(other)
    return one is other or (type(one) is type(other) and bool(one == other))


def load_expired_attributes(session: Session, roots: Iterable[object]) -> None:
    """A flush expires what the database computes. After the commit it could not be loaded."""
    expired = [each for each in session if inspect(each).expired_attributes]
    for each in within_reach(roots, expired, stop_at=(InstanceState, Session, Connection, Engine)):
        state: Any = inspect(each)
        if columns := state.expired_attributes & set(state.mapper.column_attrs.keys()):
            session.refresh(each, columns)
