"""The way from a variable to an object, and following it without running the user's code."""

import dataclasses
import functools
import gc
import inspect
import itertools
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import (
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any
from uuid import UUID

from ..callables import cached_by_class, class_names
from ..interruptions import ignoring

MISSING: Any = object()
_CONTAINERS = OrderedDict, dict, list, tuple, set, frozenset, deque
_PLAIN_KEYS = str, int, bytes, UUID
_FIELD_OF_A_NAMED_TUPLE = type(vars(namedtuple("Pair", "first"))["first"])
_BUILT_IN_DESCRIPTORS = GetSetDescriptorType, MemberDescriptorType
_LONGEST = 8
SAMPLE = 50


@dataclass(frozen=True)
class Attribute:
    name: str


@dataclass(frozen=True)
class Item:
    """An item of a container. With no field set, it is any of them."""

    key: object = MISSING
    variable: object = None  # The one that holds the key.
    is_each: bool = False  # Whether the code goes through all of them, and does not pick one.
    is_a_slice: bool = False

    @staticmethod
    def under(key: object) -> "Item":
        """Name the item under a key, or any item if hashing the key would run the user's code."""
        return Item(key) if type(key) in _PLAIN_KEYS else ANY


@dataclass(frozen=True)
class Result:
    """What the call with that number returns."""

    call: int


ANY = Item()
EACH = Item(is_each=True)
SLICE = Item(is_a_slice=True)
DEEP = Attribute("**")  # Any number of steps, as in a walk through a tree.

Step = Attribute | Item


@dataclass(frozen=True)
class Path:
    """A variable, and the attributes and items by which code gets from it to an object."""

    root: Any  # The name of a variable, or a `Result`. While scanning, other things too.
    steps: tuple[Step, ...] = ()
    wraps: int = 0  # How many new containers are around it, as after `list(...)`.

    def then(self, step: Step) -> "Path | None":
        """Extend the path by a step.

        It returns `None` for an attribute of a new container, which is nothing that was given.
        """
        if self.wraps:
            return Path(self.root, self.steps, self.wraps - 1) if type(step) is Item else None
        if DEEP in self.steps:
            return self
        is_a_loop = step not in (ANY, EACH) and step in self.steps
        is_endless = is_a_loop or len(self.steps) >= _LONGEST
        return Path(self.root, (*self.steps, DEEP if is_endless else step))

    def wrapped(self, times: int = 1) -> "Path":
        return Path(self.root, self.steps, min(self.wraps + times, 3))


@cached_by_class
def container_base(kind: type) -> Any:
    """The built-in container that `kind` is, or `None`. Its methods bypass those of a subclass."""
    for base in _CONTAINERS:
        if issubclass(kind, base):
            return base
    return None


@cached_by_class
def is_record(kind: type) -> bool:
    """Whether it is a dataclass, a pydantic model or an attrs class."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        return True
    return "pydantic.BaseModel" in class_names(kind)


@cached_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """The descriptors of the attributes that its instances keep outside a `__dict__`."""
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }


@cached_by_class
def has_a_namespace(kind: type) -> bool:
    """Whether `vars` gives an instance's own `__dict__`, and runs none of a proxy's code."""
    descriptors = [vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)]
    is_built_in = bool(descriptors) and type(descriptors[0]) in _BUILT_IN_DESCRIPTORS
    return is_built_in and not issubclass(kind, type)


def namespace_of(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty one."""
    return object.__getattribute__(value, "__dict__") if has_a_namespace(type(value)) else {}


def fields_of(value: object) -> dict[str, Any]:
    """A copy of all of an instance's own attributes."""
    fields = namespace_of(value).copy()
    for name, slot in slots_of(type(value)).items():
        with ignoring(AttributeError):
            fields[name] = slot.__get__(value)
    return fields


def attribute_of(value: object, name: str, after: object = None) -> Any:
    """`getattr`, but `MISSING` where that would have to run a property or a `__getattr__`.

    With `after`, it looks only in the bases that follow that class, as `super()` does.
    """
    namespace = namespace_of(value)
    if name in namespace and after is None:
        return namespace[name]
    is_a_class = issubclass(type(value), type)
    kind: Any = value if is_a_class else type(value)
    found, bases = MISSING, kind.__mro__
    if after is not None and after in bases:
        bases = bases[bases.index(after) + 1 :]
    for base in bases:
        if name in base.__dict__:
            found = base.__dict__[name]
            break
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return MethodType(found.__func__, kind)
    if is_a_class:
        return found
    if type(found) in (MemberDescriptorType, _FIELD_OF_A_NAMED_TUPLE):
        with ignoring(AttributeError):
            return found.__get__(value)
        return MISSING
    if hasattr(type(found), "__get__"):
        return MethodType(found, value) if inspect.isfunction(found) else MISSING
    return found


def items_of(container: Any, most: int | None = None) -> list[Any]:
    """List a container's items. Of a dict, those are both its keys and its values.

    No other thread can run while they are copied.
    """
    kind = type(container)
    base = container_base(kind)
    if issubclass(base, dict):
        items = [*itertools.islice(base.keys(container), most)]
        items += itertools.islice(base.values(container), most)
    else:
        items = list(itertools.islice(base.__iter__(container), most))
    return items if kind is base else items + _items_inside(container, most)


def _items_inside(value: object, most: int | None) -> list[Any]:
    """List the items that it keeps in an attribute, as a `UserList` or a JSON array does."""
    fields = fields_of(value).values()
    return [item for each in fields if type(each) in _CONTAINERS for item in items_of(each, most)]


def contents(value: object, most: int | None = None) -> list[Any]:
    """The items of a container, or else the values of an object's attributes."""
    return items_of(value, most) if container_base(type(value)) else [*fields_of(value).values()]


def everything_in(
    roots: Iterable[object],
    is_opened: Callable[[type], object] = is_record,
    most: int | None = None,
) -> list[Any]:
    """The roots and their contents at any depth, the nearest first, until there are `most`."""
    found, opened = list(roots), set[int]()
    level = found.copy()
    while level and (most is None or len(found) < most):
        kinds = {kind for kind in set(map(type, level)) if container_base(kind) or is_opened(kind)}
        inner: list[Any] = []
        for each in itertools.compress(level, map(kinds.__contains__, map(type, level))):
            if id(each) not in opened and (most is None or len(inner) < most):
                opened.add(id(each))
                inner += contents(each, most)
        found += inner
        level = inner
    return found


def follow(values: list[Any], step: Step, most: int | None = None) -> list[Any]:
    """Where that step leads from each of `values`. `most` limits the items of one container."""
    if step == DEEP:
        return everything_in(values, functools.partial(_is_akin, set(map(type, values))), most)
    if type(step) is Attribute:
        found = [MISSING]
        if len(values) > SAMPLE and all(map(has_a_namespace, set(map(type, values)))):
            found = [each.__dict__.get(step.name, MISSING) for each in values]  # The quick way.
        if id(MISSING) in map(id, found):
            found = [attribute_of(each, step.name) for each in values]
        return [each for each in found if each is not MISSING]
    key = step.key if type(step) is Item else MISSING
    items: list[Any] = []
    for each in values:
        kind = type(each)
        if key is not MISSING and issubclass(kind, dict) and dict.__contains__(each, key):
            items.append(dict.__getitem__(each, key))
        elif key is not MISSING and issubclass(kind, dict):
            items += _items_inside(each, most) if kind is not dict else []
        elif container_base(kind):  # A list's items may move, so a position says nothing.
            items += items_of(each, most)
        elif kind not in _PLAIN_KEYS and hasattr(kind, "__iter__"):
            items += _items_inside(each, most)
    return items


def _is_akin(kinds: set[type], kind: type) -> bool:
    """Tell whether a walk goes through that class: a record, or one like those it began with."""
    if issubclass(kind, type | ModuleType | FunctionType):
        return False
    return is_record(kind) or kind.__module__ in [each.__module__ for each in kinds]


# Whether an object can be reached from others, without the cost of a garbage collection.


_MOST_OBJECTS = 20_000
_DEAD_ENDS = (type, ModuleType, FrameType, TracebackType)  # These lead to the whole program.


def within_reach(
    roots: Iterable[object], targets: Iterable[object], stop_at: tuple[type, ...] = ()
) -> list[object]:
    """Find those of `targets` that `roots` lead to.

    It looks near to `roots`, and not at global variables.
    """
    wanted, seen, pending = set(map(id, targets)), set[int](), deque(roots)
    found, dead_ends = [], _DEAD_ENDS + stop_at
    while wanted and pending and len(seen) < _MOST_OBJECTS:
        each = pending.popleft()
        if id(each) in wanted:
            wanted.remove(id(each))
            found.append(each)
        if id(each) in seen or not gc.is_tracked(each) or issubclass(type(each), dead_ends):
            continue
        seen.add(id(each))
        if type(each) is FunctionType:
            pending += each.__closure__, each.__defaults__, each.__kwdefaults__
        else:
            pending += gc.get_referents(each)
    return found
