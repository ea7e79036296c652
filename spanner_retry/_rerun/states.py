"""Copying what objects hold, comparing two such copies, and putting one back in place.

A state is a dict or a list of references, or a `range` where we keep only a length. We compare the
references, and write only to cells, built-in containers, `__dict__` and slots. So none of the
user's code runs here.
"""

import asyncio
import gc
import io
import queue
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Set
from decimal import Decimal
from types import CellType, ModuleType
from typing import Any, NamedTuple

from .._core.runtime import objects
from .._core.runtime.callables import cached_by_class, class_names
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.runtime.objects import MISSING, SCALARS, container_base, fields_of, size_of, slots_of

# The parts of a state are its keys, or the names of attributes.
EVERYTHING: Any = object()  # As a part: the one part of a sequence, or any of a dict's.
DIGEST = object()  # The one part of a protobuf message.

_MUTATORS = "__setitem__", "__delitem__", "append", "add", "pop"
_FIELDS_SET = "__pydantic_fields_set__"
_SLOTS_OF_A_MODEL = _FIELDS_SET, "__pydantic_private__", "__pydantic_extra__"
_SLOTS_OF_A_CELL = {"": vars(CellType)["cell_contents"]}


class Keeper(NamedTuple):
    """How the state of one kind of object is copied, and put back if it can be."""

    copy: Callable[[Any], Any]
    restore: Callable[[Any, Any, set[Any]], None] | None


def is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def is_a_number(value: object) -> bool:
    return type(value) in (int, float, Decimal)


def changed_parts(one: Any, other: Any) -> set[Any]:
    """Find the keys under which two states differ. For sequences, that is `EVERYTHING` or none."""
    is_alike = len(one) == len(other) and (type(one) is range or all(map(is_same, one, other)))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return set() if is_alike else {EVERYTHING}
    if is_alike:  # The keys are the same, so the user's `__hash__` runs only for a changed item.
        triples = zip(one, one.values(), other.values(), strict=True)
        return {key for key, old, new in triples if not is_same(old, new)}
    keys = one.keys() | other.keys()
    changed = {key for key in keys if not is_same(one.get(key, MISSING), other.get(key, MISSING))}
    return changed or keys  # If no value has changed, their order has.


def _copy_items(container: Any) -> Any:
    base, items = container_base(type(container)), objects.items_at_once(container)
    if base in (dict, OrderedDict):
        return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=False))
    return sorted(items, key=id) if base is set else items


def replace_items(container: Any, old: list[Any], new: list[Any]) -> None:
    """Replace a sequence's or a set's items, and keep any that another thread has just added.

    It uses the built-in type's own methods, which a subclass does not take for a change.
    """
    base = container_base(type(container)) or bytearray
    if base is set:
        set.difference_update(container, old)
        set.update(container, new)
    elif base is deque:
        for _ in range(min(len(old), size_of(container))):
            deque.popleft(container)
        deque.extendleft(container, reversed(new))
    else:
        base.__setitem__(container, slice(len(old)), new)


def restore_items(container: Any, state: Any, keys: set[Any]) -> None:
    """Put back a sequence's items, or a dict's items under `keys`."""
    base, now = container_base(type(container)), _copy_items(container)
    if type(now) is list:
        replace_items(container, now, state)
        return
    for key in keys:
        if key in state:
            base.__setitem__(container, key, state[key])
        else:
            base.pop(container, key, None)
    order = [key for key in base.keys(container) if key in state]
    if order != [key for key in state if base.__contains__(container, key)]:
        for key in state:  # A key that was removed has lost its place.
            with ignoring(KeyError):
                base.__setitem__(container, key, base.pop(container, key))


class _Fields(dict[str, Any]):
    """The attributes of a pydantic model, with the names of those that count as set."""

    __slots__ = ("were_set",)
    were_set: frozenset[str]


def _copy_inner_fields_too(value: object) -> dict[str, Any]:
    namespaces = [objects.namespace_of(value), *objects.inner_namespaces(value)]
    return {name: field for each in namespaces for name, field in each.copy().items()}


def _copier_of_models(kind: type) -> Callable[[Any], _Fields]:
    """Return what copies a pydantic model of one class. A callback may change thousands."""
    get_namespace = objects.member_of(kind, "__dict__").__get__
    get_set, get_private, get_extra = [slots_of(kind)[name].__get__ for name in _SLOTS_OF_A_MODEL]
    # Most models of a class have the same fields set, so each shares the last one's set if it can.
    last = [frozenset[str]()]

    def copy(model: object) -> _Fields:
        fields, old = _Fields(get_namespace(model)), last[0]
        try:
            fields.were_set = last[0] = old if get_set(model) == old else frozenset(get_set(model))
            if get_private(model) or get_extra(model):
                fields.update(_copy_inner_fields_too(model))
        except AttributeError as error:  # It is still being built.
            raise_if_interruption(error)
        return fields

    return copy


def _restore_fields(value: object, state: dict[str, Any], names: set[Any]) -> None:
    """Put back the named attributes, past any setter. A cell has one slot, with no name."""
    slots = _SLOTS_OF_A_CELL if type(value) is CellType else slots_of(type(value))
    are_set = fields_of(value).get(_FIELDS_SET, set())
    for name in names:
        inner = [each for each in objects.inner_namespaces(value) if name in each]
        namespace = inner[0] if inner else objects.namespace_of(value)
        if name in slots and name in state:
            slots[name].__set__(value, state[name])
        elif name in slots:
            with ignoring(AttributeError):
                slots[name].__delete__(value)
        elif name in state:
            namespace[name] = state[name]
        else:
            namespace.pop(name, None)
        (are_set.add if name in getattr(state, "were_set", ()) else are_set.discard)(name)


def _copy_message(message: Any) -> dict[Any, int]:
    """Sum a protobuf message up in a number, which the checks then watch as they do any other."""
    return {DIGEST: hash(message.SerializePartialToString(deterministic=True))}


def _restore_buffer(stream: Any, state: dict[str, Any], _parts: set[Any]) -> None:
    """Put back a buffer's contents. The position goes back with every other file's."""
    if state and not stream.closed:
        stream.seek(0)
        stream.truncate()
        stream.write(state[""])


ITEMS = Keeper(_copy_items, restore_items)
LENGTH = Keeper(lambda each: range(size_of(each)), None)
BUFFER = Keeper(lambda each: {} if each.closed else {"": each.getvalue()}, _restore_buffer)
QUEUE = Keeper(lambda each: range(each.qsize()), None)
# An empty cell refers to nothing.
_CELL = Keeper(lambda each: dict(zip([""], gc.get_referents(each), strict=False)), _restore_fields)
_BY_CLASS: dict[type, Keeper] = {io.BytesIO: BUFFER, io.StringIO: BUFFER, bytearray: ITEMS}
_BY_CLASS |= {kind: ITEMS._replace(copy=kind.copy) for kind in (dict, list)} | {CellType: _CELL}


@cached_by_class
def keeper_of(kind: type) -> Keeper | None:
    """Choose how to copy an instance of a class, or return `None` if we can see nothing change."""
    if kind in _BY_CLASS or issubclass(kind, type | ModuleType | tuple | frozenset):
        return _BY_CLASS.get(kind)
    if issubclass(kind, queue.Queue | queue.SimpleQueue | asyncio.Queue):
        return QUEUE
    if container_base(kind):
        # A subclass with mutators of its own, such as a sorted dict, keeps more than we would undo.
        owners = [each for each in kind.__mro__ if not vars(each).keys().isdisjoint(_MUTATORS)]
        is_plain = owners[0].__module__ in ("builtins", "collections")
        return ITEMS if is_plain or objects.keeps_items_inside(kind) else Keeper(_copy_items, None)
    if hasattr(kind, "SerializePartialToString"):
        return Keeper(_copy_message, None)
    has_a_namespace = objects.has_a_namespace(kind)
    if _FIELDS_SET in slots_of(kind) and has_a_namespace:
        return Keeper(_copier_of_models(kind), _restore_fields)
    if not {"pydantic.BaseModel", "starlette.State"}.isdisjoint(class_names(kind)):
        return Keeper(_copy_inner_fields_too, _restore_fields)
    return Keeper(fields_of, _restore_fields) if has_a_namespace or slots_of(kind) else None


def holds_items(kind: type) -> bool:
    """Tell whether we copy the items of a class's instances, and not their attributes."""
    return bool(container_base(kind)) or kind in _BY_CLASS or keeper_of(kind) is QUEUE


# What has changed between two copies.


States = dict[int, Any]  # By the id of each object.


class Difference(NamedTuple):
    """The parts of one object that an attempt has changed."""

    value: Any
    keeper: Keeper
    before: Any
    after: Any
    parts: set[Any]
    name: str = ""  # Of the variable that leads to the object, once a verdict has found that.
    guessed: Set[Any] = frozenset()  # Of the undone parts, those that may be another thread's.
    # Of the others, those that several statements change. One of them may assign the old value.
    resets: Set[Any] = frozenset()

    @property
    def is_keyed(self) -> bool:
        return isinstance(self.before, dict) and isinstance(self.after, dict)

    @property
    def growth(self) -> int:
        return len(self.after) - len(self.before)

    def moves(self) -> dict[Any, tuple[Any, Any]]:
        """Return the old and the new value of each part. A list that kept its length has parts."""
        if self.is_keyed:
            old, new = self.before, self.after
            return {k: (old.get(k, MISSING), new.get(k, MISSING)) for k in self.parts}
        if self.growth:
            return {None: (self.before, self.after)}
        pairs = enumerate(zip(self.before, self.after, strict=True))
        return {index: pair for index, pair in pairs if not is_same(*pair)}

    def now(self) -> Any:
        return self.keeper.copy(self.value)

    def write(self, state: Any, parts: set[Any]) -> None:
        """Give some parts of the object the values that they have in a state."""
        if parts and self.keeper.restore:
            self.keeper.restore(self.value, state, parts)


def are_of_numbers(differences: Iterable[Difference]) -> bool:
    """Tell whether each changed part was a number and still is one."""
    moves = [move for each in differences for move in each.moves().values()]
    return all([is_a_number(value) for move in moves for value in move])


class Snapshots:
    """Copies of some objects, from before a callback and from its end. All are kept by id."""

    def __init__(self) -> None:
        self.before: States = {}
        self._after: States | None = None
        self._objects: dict[int, Any] = {}
        self._keepers: dict[int, Keeper] = {}

    def callback_ended(self) -> None:
        self._after = self._copy_everything()

    def differences(self) -> dict[int, Difference]:
        """Find every change that was made while the callback ran, by any thread."""
        return self._compare(self.before, self._after or self._copy_everything())

    def _copy_everything(self) -> States:
        return {key: self._keepers[key].copy(value) for key, value in self._objects.copy().items()}

    def _compare(self, olds: States, news: States) -> dict[int, Difference]:
        return {
            key: Difference(self._objects[key], self._keepers[key], old, news[key], parts)
            for key, old in list(olds.items())
            if key in news and (parts := changed_parts(old, news[key]))
        }
