"""Copying what one object holds, comparing two such copies, and putting one back in place.

A state is a dict or a list of references. Two are the same if they hold the very same objects, so
none of the user's code runs to compare them.
"""

import asyncio
import io
import operator
import queue
from collections import UserDict, UserList
from collections.abc import Callable, Collection
from types import CellType
from typing import Any, NamedTuple

from .._runtime.callables import cached_by_class, class_names
from .._runtime.code.paths import MISSING, container_base, fields_of, namespace_of, slots_of
from .._runtime.interruptions import ignoring

Parts = Collection[Any] | None  # Keys, or names of attributes. `None` stands for all.

_MUTATORS = "__setitem__", "__delitem__", "append", "add", "pop"


class Keeper(NamedTuple):
    """How the state of one kind of object is handled. Some cannot be put back."""

    copy: Callable[[Any], Any]
    restore: Callable[[Any, Any, Parts], None] | None
    is_same: Callable[[Any, Any, Parts], bool]


def _holds_the_same(one: Any, other: Any, parts: Parts) -> bool:
    if type(one) is dict and parts is not None:
        return not [key for key in parts if one.get(key, MISSING) is not other.get(key, MISSING)]
    if type(one) is dict:
        one, other = [*one, *one.values()], [*other, *other.values()]
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_equal(one: Any, other: Any, _parts: Parts) -> bool:
    return bool(one == other)


def _copy_items(container: Any) -> Any:
    base = container_base(type(container))
    return dict(base.items(container)) if issubclass(base, dict) else list(base.__iter__(container))


def _restore_items(container: Any, state: Any, keys: Parts) -> None:
    """Put back a container's items, or only those under `keys`.

    It uses the built-in type's own methods, which a subclass does not take for a change.
    """
    base = container_base(type(container))
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, state)
        return
    now = _copy_items(container)
    wanted = state
    if keys is not None:  # Any other key stays as it is now, in the place that it had.
        wanted = {k: v if k in keys else now[k] for k, v in state.items() if k in keys or k in now}
        wanted |= {k: v for k, v in now.items() if k not in keys and k not in state}
    for key in now.keys() - wanted.keys():
        base.__delitem__(container, key)
    if list(base.keys(container)) != list(wanted):  # A key that was removed has lost its place.
        base.clear(container)
    for key, value in wanted.items():
        base.__setitem__(container, key, value)


def _restore_fields(value: object, state: dict[str, Any], names: Parts) -> None:
    """Put back those attributes, or else all of them, past any setter."""
    namespace, slots = namespace_of(value), slots_of(type(value))
    if names is None:
        names = state | fields_of(value)
    for name in names:
        if name in slots and name in state:
            slots[name].__set__(value, state[name])
        elif name in slots:
            with ignoring(AttributeError):
                slots[name].__delete__(value)
        elif name in state:
            namespace[name] = state[name]
        else:
            namespace.pop(name, None)


def _copy_cell(cell: CellType) -> list[Any]:
    with ignoring(ValueError):  # It is empty.
        return [cell.cell_contents]
    return []


def _restore_cell(cell: CellType, state: list[Any], _parts: Parts) -> None:
    if state:
        cell.cell_contents = state[0]
    else:
        del cell.cell_contents


def _copy_buffer(stream: Any) -> object:
    return None if stream.closed else stream.getvalue()


def _restore_buffer(stream: Any, state: Any, _parts: Parts) -> None:
    """Put back a buffer's contents. Its position goes back with those of all other files."""
    if state is not None and not stream.closed:
        stream.seek(0)
        stream.truncate()
        stream.write(state)


def through_its_accessors(name: str) -> Keeper:
    """Make a keeper for an attribute that only its object can reach, as on a protobuf message."""

    def copy(value: object) -> list[Any]:
        with ignoring(Exception):
            return [getattr(value, name)]
        return []

    def restore(value: object, state: list[Any], _parts: Parts) -> None:
        if state:
            setattr(value, name, state[0])
        else:
            delattr(value, name)

    def is_same(one: list[Any], other: list[Any], _parts: Parts) -> bool:
        with ignoring(Exception):  # It may make a new object for each read.
            return one == other
        return False

    return Keeper(copy, restore, is_same)


ITEMS = Keeper(_copy_items, _restore_items, _holds_the_same)
FIELDS = Keeper(fields_of, _restore_fields, _holds_the_same)
NAMESPACE = FIELDS._replace(copy=lambda each: each.__dict__.copy())  # Quicker, if it has no slots.
CELL = Keeper(_copy_cell, _restore_cell, _holds_the_same)
BUFFER = Keeper(_copy_buffer, _restore_buffer, _is_equal)
QUEUE = Keeper(lambda each: [None] * each.qsize(), None, _holds_the_same)
_BYTES = Keeper(bytes, lambda each, state, _: each.__setitem__(slice(None), state), _is_equal)
_QUICK: dict[type, Keeper] = {
    dict: ITEMS._replace(copy=dict.copy),
    list: ITEMS._replace(copy=list.copy),
    bytearray: _BYTES,
}


@cached_by_class
def keeper_of_items(kind: type) -> Keeper | None:
    """Choose how to remember a container's items, or `None` if they cannot change."""
    if issubclass(kind, queue.Queue | queue.SimpleQueue | asyncio.Queue):
        return QUEUE
    base = container_base(kind)
    if kind in _QUICK or base in (None, tuple, frozenset):
        return _QUICK.get(kind)
    # A subclass with mutators of its own, such as a sorted dict, keeps more than we would undo.
    owners = [each for each in kind.__mro__ if not vars(each).keys().isdisjoint(_MUTATORS)]
    is_plain = owners[0].__module__ in ("builtins", "collections") or keeps_items_inside(kind)
    return ITEMS if is_plain else ITEMS._replace(restore=None)


@cached_by_class
def keeps_items_inside(kind: type) -> bool:
    """Whether its items may be in a container that is one of its attributes."""
    return issubclass(kind, UserDict | UserList) or "google.JsonObject" in class_names(kind)


def is_a_buffer(kind: type) -> bool:
    return kind in (io.BytesIO, io.StringIO)
