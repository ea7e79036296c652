"""Copying one mapped object of SQLAlchemy's, with its unsaved changes, and putting it back."""

import copy
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement
from sqlalchemy.orm import InstanceState
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import collection_adapter

from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import keeps_items_inside

_LOGS = "added_items", "deleted_items"


class MappedState:
    """An object's values, and what SQLAlchemy knows of their changes."""

    def __init__(self, state: InstanceState[Any]) -> None:
        self._values, self.collections = {}, {}
        for name in state.manager.keys() & state.dict.keys():
            if state.manager[name].impl.collection:
                self.collections[name] = list(collection_adapter(state.dict[name]))
            else:
                self._values[name] = state.dict[name]
        self._contents = {name: _contents_of(value) for name, value in self._values.items()}
        self._key = state.key
        self._history = _copy_changes(state.committed_state)
        self._parents = dict(state.parents)
        self._unloaded_changes = _copy_changes(state._pending_mutations)
        self._flags = state.modified, state.expired, set(state.expired_attributes)

    @property
    def related(self) -> list[Any]:
        """List the items of the object's collections, and the items gained or lost."""
        changes = [*self._history.values(), *self._unloaded_changes.values()]
        sets = [getattr(each, name) for each in changes if _is_log(each) for name in _LOGS]
        return [*self.collections.values(), *changes, *map(list, sets)]

    def restore(self, state: InstanceState[Any]) -> None:
        """Put the values back, with SQLAlchemy's record of the unsaved changes."""
        if state.session is not None:
            return
        for name in state.manager.keys() - self._values.keys():  # The others keep their places.
            state.dict.pop(name, None)
        state.dict.update(self._values)
        for name, value in self._values.items():
            _refill(value, self._contents[name])
        for name in state.mapper.composites.keys():  # noqa: SIM118
            state.dict.pop(name, None)  # A composite is built again from its columns.
        state.key = self._key
        for name, items in self.collections.items():
            set_committed_value(state.object, name, items)
        state.committed_state = _copy_changes(self._history)
        vars(state).update(
            parents=dict(self._parents),
            _pending_mutations=_copy_changes(self._unloaded_changes),
            _empty_collections={},
        )
        state.modified, state.expired, expired_attributes = self._flags
        state.expired_attributes = set(expired_attributes)

    def difference_from(self, other: "MappedState") -> str | None:
        """Name an attribute that differs between two states, if there is one."""
        mine, theirs = self._contents | self.collections, other._contents | other.collections
        different = [key for key in mine | theirs if not _is_same(mine.get(key), theirs.get(key))]
        return min(different, default=None)


def _is_log(change: object) -> bool:
    """Tell whether a change is the log, which grows in place, of an unloaded collection."""
    return type(change).__module__.startswith("sqlalchemy.") and hasattr(change, _LOGS[0])


def _copy_changes(changes: dict[str, Any]) -> dict[str, Any]:
    """Copy SQLAlchemy's record of an object's changes, with the logs inside the record."""
    copies = dict(changes)
    for name, change in changes.items():
        if _is_log(change):
            copies[name] = log = copy.copy(change)
            for items in _LOGS:
                setattr(log, items, getattr(change, items).copy())
    return copies


def _contents_of(value: Any) -> Any:
    """Copy a column's value, if the value can change in place as JSON and arrays can."""
    if isinstance(value, dict) and keeps_items_inside(type(value)):
        return _Inside(copy.deepcopy(dict(dict.items(value))), copy.deepcopy(vars(value)))
    for kind in dict, list, set:
        if isinstance(value, kind):
            return copy.deepcopy(kind(value))
    return value


class _Inside(NamedTuple):
    """The contents of the client's `JsonObject`, which keeps an array in an attribute."""

    items: dict[str, Any]
    attributes: dict[str, Any]


def _refill(value: Any, contents: Any) -> None:
    """Refill a container by the builtin's methods, which a `Mutable` does not take for a change."""
    with ignoring(Exception):  # Some values, such as numpy's arrays, cannot be compared.
        if contents is value or _is_same(contents, _contents_of(value)):
            return  # The containers inside it stay the same objects, so the checks can follow them.
    if type(contents) is _Inside:
        vars(value).update(copy.deepcopy(contents.attributes))
        contents = contents.items
    type(contents).clear(value)
    type(contents).__init__(value, copy.deepcopy(contents))


def _is_same(one: Any, other: Any) -> bool:
    """Tell whether two values of an attribute are equal. Either may be a SQL expression."""
    if isinstance(one, ClauseElement) and isinstance(other, ClauseElement):
        return one.compare(other)
    return one is other or (type(one) is type(other) and bool(one == other))
