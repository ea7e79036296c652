"""The way from a variable to an object, and following it without running the user's code."""

import dataclasses
import functools
import inspect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from ..callables import cached_by_class, class_names
from ..interruptions import ignoring

MISSING: Any = object()
_CONTAINERS = OrderedDict, dict, list, tuple, set, frozenset, deque
_PLAIN_KEYS = str, int, bytes, UUID
_LONGEST = 8
_SAMPLE = 50


@dataclass(frozen=True)
class Attribute:
    name: str


@dataclass(frozen=True)
class Item:
    """Of a container. With neither field, any of its items."""

    key: object = MISSING
    variable: object = None  # The one that holds the key.

    @staticmethod
    def under(key: object) -> "Item":
        """Any item, unless that key can be hashed without running the user's code."""
        return Item(key) if type(key) in _PLAIN_KEYS else ANY


@dataclass(frozen=True)
class Result:
    """What the call with that number returns."""

    call: int


ANY = Item()
DEEP = Attribute("**")  # Any number of steps, as in a walk through a tree.

Step = Attribute | Item


@dataclass(frozen=True)
class Path:
    root: Any  # The name of a variable, or a `Result`. While scanning, other things too.
    steps: tuple[Step, ...] = ()
    wraps: int = 0  # How many new containers are around it, as after `list(...)`.

    def then(self, step: Step) -> "Path | None":
        """`None` for an attribute of a new container, which is nothing that was given."""
        if self.wraps:
            return Path(self.root, self.steps, self.wraps - 1) if type(step) is Item else None
        if DEEP in self.steps:
            return self
        is_a_loop = step != ANY and step in self.steps
        is_endless = is_a_loop or len(self.steps) >= _LONGEST
        return Path(self.root, (*self.steps, DEEP if is_endless else step))

    def wrapped(self, times: int = 1) -> "Path":
        return Path(self.root, self.steps, min(self.wraps + times, 3))


@cached_by_class
def container_base(kind: type) -> Any:
    """The built-in container that `kind` is, or `None`. Its methods bypass those of a subclass."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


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


def namespace_of(value: object) -> dict[str, Any]:
    """Its `__dict__`, or an empty one."""
    if type(value).__dictoffset__:
        with ignoring(AttributeError, TypeError):
            if type(found := object.__getattribute__(value, "__dict__")) is dict:
                return found
    return {}


def fields_of(value: object) -> dict[str, Any]:
    """A copy of all of an instance's own attributes."""
    fields = namespace_of(value).copy()
    for name, slot in slots_of(type(value)).items():
        with ignoring(AttributeError):
            fields[name] = slot.__get__(value)
    return fields


def attribute_of(value: object, name: str) -> Any:
    """`getattr`, but `MISSING` where that would have to run a property or a `__getattr__`."""
    namespace = namespace_of(value)
    if name in namespace:
        return namespace[name]
    is_a_class = issubclass(type(value), type)
    kind: Any = value if is_a_class else type(value)
    found = MISSING
    for base in kind.__mro__:
        if name in base.__dict__:
            found = base.__dict__[name]
            break
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return MethodType(found.__func__, kind)
    if is_a_class:
        return found
    if type(found) is MemberDescriptorType:
        with ignoring(AttributeError):
            return found.__get__(value)
        return MISSING
    if hasattr(type(found), "__get__"):
        return MethodType(found, value) if inspect.isfunction(found) else MISSING
    return found


def items_of(container: Any) -> Iterator[Any]:
    """Of a dict, both its keys and its values. It reads a copy, which no thread can change."""
    base = container_base(type(container))
    if issubclass(base, dict):
        return iter(list(itertools.chain.from_iterable(base.items(container))))
    return iter(list(base.__iter__(container)))


def contents(value: object, is_opened: Callable[[type], object] = is_record) -> Iterable[Any]:
    """The items of a container, or the attributes of an object whose class `is_opened`."""
    if container_base(type(value)):
        return items_of(value)
    return fields_of(value).values() if is_opened(type(value)) else ()


def everything_in(
    roots: Iterable[object], is_opened: Callable[[type], object] = is_record
) -> Iterator[Any]:
    """The roots and their contents at any depth, the nearest first."""
    level, opened = list(roots), dict[int, object]()
    yield from level
    while level:
        kinds = {kind for kind in set(map(type, level)) if container_base(kind) or is_opened(kind)}
        inner: list[Any] = []
        for each in itertools.compress(level, map(kinds.__contains__, map(type, level))):
            if id(each) not in opened:
                opened[id(each)] = each
                inner += (found := list(contents(each, is_opened)))
                yield from found
        level = inner


def follow(values: list[Any], step: Step) -> list[Any]:
    """Where that step leads from each of `values`."""
    if step == DEEP:
        return list(_walk(values))
    if type(step) is Attribute:
        found = [attribute_of(each, step.name) for each in values]
        return [each for each in found if each is not MISSING]
    key = step.key if type(step) is Item else MISSING
    items: list[Any] = []
    for each in values:
        if key is not MISSING and issubclass(type(each), dict):
            if dict.__contains__(each, key):
                items.append(dict.__getitem__(each, key))
        elif container_base(type(each)):  # A list's items may move, so a position says nothing.
            items += items_of(each)
    return items


def one_of_each_class(path: Path, *, functions_too: bool = False) -> list[Any]:
    """Of the objects on a bound path. Functions differ although they are of one class."""
    if path.steps[-1:] == (DEEP,):  # The first levels of a tree show what it is made of.
        values = list(itertools.islice(_walk(path.root.at(path.steps[:-1])), _SAMPLE))
    else:
        values = path.root.at(path.steps)
    if len(values) < 2:
        return values
    samples = dict(zip(map(type, values), values, strict=True))
    if functions_too and FunctionType in samples:
        functions = {id(each.__code__): each for each in values if type(each) is FunctionType}
        return [*samples.values(), *functions.values()]
    return list(samples.values())


def _walk(values: list[Any]) -> Iterator[Any]:
    return everything_in(values, functools.partial(_is_akin, set(map(type, values))))


def _is_akin(kinds: set[type], kind: type) -> bool:
    """A walk goes through records, and through objects like those that it began with."""
    if issubclass(kind, type | ModuleType | FunctionType):
        return False
    return is_record(kind) or kind.__module__ in [each.__module__ for each in kinds]
