"""Looking into the user's objects without running any of their code, not even a property."""

import dataclasses
import functools
import gc
import inspect
import itertools
import types
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from .callables import cached_by_class, class_names
from .interruptions import ignoring, raise_if_interruption

MISSING: Any = object()
SCALARS = {type(None), bool, int, float, str, bytes}
DROPPED_PARAMETER = "_connection"  # Our wrappers take this parameter, and do not pass it on.
_MOST_TRIES = 100
_CONTAINERS = OrderedDict, dict, list, tuple, set, frozenset, deque
_FIELD_OF_A_NAMED_TUPLE = type(vars(namedtuple("Pair", "first"))["first"])
_BUILT_IN_DESCRIPTORS = types.GetSetDescriptorType, MemberDescriptorType
_INNER_NAMESPACES = {
    "pydantic.BaseModel": ("__pydantic_private__", "__pydantic_extra__"),
    "starlette.State": ("_state",),
}
_LEVELS = 5  # A search with a limit for each level finds at most this many times that limit.
_OF_EACH_CONTAINER = 10  # The least that is read of each, so a long container hides no other.
_DICT_VIEWS = tuple(map(type, [{}.keys(), {}.values(), {}.items()]))
_MOST_LAYERS = 20  # Unwrapping stops here, since a mock makes up layers without end.


def first_base(kind: type, bases: Iterable[type]) -> Any:
    """Return the first of `bases` that a class derives from, or `None`."""
    return [*[base for base in bases if issubclass(kind, base)], None][0]


@cached_by_class
def container_base(kind: type) -> Any:
    """Return the built-in container that a class derives from, or `None`."""
    return first_base(kind, _CONTAINERS)


@cached_by_class
def is_record(kind: type) -> bool:
    """Return whether a class is a dataclass, a pydantic model or an attrs class."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        return True
    return "pydantic.BaseModel" in class_names(kind)


def is_data(kind: type) -> bool:
    """Tell whether a class is that of a record or a container, and so never that of a service."""
    return is_record(kind) or container_base(kind) is not None


def size_of(value: Any) -> int:
    """Count a container's items. Any other object counts as empty."""
    base = container_base(type(value))
    return 0 if base is None else int(base.__len__(value))


@cached_by_class
def keeps_items_inside(kind: type) -> bool:
    """Tell whether a class may keep its items in a container among its attributes."""
    return issubclass(kind, UserDict | UserList) or "google.JsonObject" in class_names(kind)


def by_class(values: list[Any], is_wanted: Callable[[type], object]) -> dict[type, list[Any]]:
    """Group the values by class, and leave out the classes that are not wanted."""
    present = set(map(type, values))
    kinds = set(filter(is_wanted, present))
    if len(present) == 1:
        return dict.fromkeys(kinds, values)
    groups = defaultdict(list)
    for each in itertools.compress(values, map(kinds.__contains__, map(type, values))):
        groups[type(each)].append(each)
    return groups


@cached_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """Map the attributes that a class keeps outside a `__dict__` to their descriptors."""
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }


@cached_by_class
def has_a_namespace(kind: type) -> bool:
    """Return whether `vars` gives an instance's own `__dict__` without running a proxy's code."""
    descriptors = [vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)]
    is_built_in = bool(descriptors) and type(descriptors[0]) in _BUILT_IN_DESCRIPTORS
    return is_built_in and not issubclass(kind, type)


def namespace_of(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty one."""
    try:
        if has_a_namespace(type(value)):
            return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError as error:  # A proxy that is written in C passes the question on.
        raise_if_interruption(error)
    return {}


@cached_by_class
def _names_of_inner_namespaces(kind: type) -> list[str]:
    return [name for base in class_names(kind) for name in _INNER_NAMESPACES.get(base, ())]


def inner_namespaces(value: object) -> list[dict[str, Any]]:
    """List the dicts in which an object keeps attributes that its `__getattr__` hands out."""
    names = _names_of_inner_namespaces(type(value))
    fields = fields_of(value) if names else {}
    return [fields[name] for name in names if type(fields.get(name)) is dict]


def fields_of(value: object) -> dict[str, Any]:
    """Copy all of an instance's own attributes into a dict."""
    fields = namespace_of(value).copy()
    for name, slot in slots_of(type(value)).items():
        with ignoring(AttributeError):
            fields[name] = slot.__get__(value)
    return fields


def class_of(value: object) -> Any:
    """Return the class of an instance. A class stands for itself."""
    return value if issubclass(type(value), type) else type(value)


def attribute_of(value: object, name: str, after: object = None) -> Any:
    """Get an attribute, or return `MISSING` if that would run a property or other code.

    With `after`, look only in the bases that follow that class, as `super()` does.
    """
    namespace = namespace_of(value)
    if name in namespace and after is None:
        return namespace[name]
    kind = class_of(value)
    found = member_of(kind, name, after)
    if found is MISSING:
        return [*[each[name] for each in inner_namespaces(value) if name in each], MISSING][0]
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return MethodType(found.__func__, kind)
    if kind is value:
        return found
    if type(found) in (MemberDescriptorType, _FIELD_OF_A_NAMED_TUPLE):
        with ignoring(AttributeError):
            return found.__get__(value)
        return MISSING
    if hasattr(type(found), "__get__"):
        return MethodType(found, value) if inspect.isfunction(found) else MISSING
    return found


def member_of(kind: type, name: str, after: Any = None) -> Any:
    """Look a name up in the body of a class and of its bases, or return `MISSING`."""
    bases = kind.__mro__
    if after is not None and after in bases:
        bases = bases[bases.index(after) + 1 :]
    for base in bases:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def items_at_once(container: Any, most: int | None = None) -> list[Any]:
    """List a built-in container's items, or a dict's keys and then its values.

    They are read in one call of C, so no other thread can get in between. If one changes the
    container just before that, the iterators fail, and we make new ones.
    """
    base: Any = container_base(type(container)) or bytearray
    ways = (base.keys, base.values) if base in (dict, OrderedDict) else (base.__iter__,)
    for _ in range(_MOST_TRIES):
        with ignoring(RuntimeError):
            return list(itertools.chain(*[itertools.islice(way(container), most) for way in ways]))
    raise RuntimeError(f"A {type(container).__name__} changed each time that it was to be copied")


def items_of(container: Any, most: int | None = None) -> list[Any]:
    """List a container's items, or both the keys and the values of a dict."""
    items, kind = items_at_once(container, most), type(container)
    return items if kind is container_base(kind) else items + items_inside(container, most)


def items_inside(value: object, most: int | None) -> list[Any]:
    """List the items that an object keeps in an attribute, as a `UserList` does."""
    fields = fields_of(value).values()
    return [item for each in fields if type(each) in _CONTAINERS for item in items_of(each, most)]


def contents(value: object, most: int | None = None) -> list[Any]:
    """List the items of a container, or else the values of an object's attributes."""
    return items_of(value, most) if container_base(type(value)) else [*fields_of(value).values()]


def everything_in(
    roots: Iterable[object], is_opened: Callable[[type], bool] = is_record, most: int | None = None
) -> list[Any]:
    """List the roots and their contents, the nearest first, with about `most` at each depth."""
    found, opened = list(roots), set[int]()
    level = found.copy()
    while level and (most is None or len(found) < _LEVELS * most):
        kinds = {kind for kind in set(map(type, level)) if container_base(kind) or is_opened(kind)}
        holders = itertools.compress(level, map(kinds.__contains__, map(type, level)))
        unopened = {id(each): each for each in holders if id(each) not in opened}
        new = dict(itertools.islice(unopened.items(), most and most // _OF_EACH_CONTAINER))
        opened.update(new)
        share = most and most // max(len(new), 1)
        level = [item for each in new.values() for item in contents(each, share)]
        found += level
    return found


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Map the names in a closure to their cells."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Map the names in a closure to their values. An empty cell has none."""
    return {name: v for name, cell in cells_of(function).items() for v in gc.get_referents(cell)}


def carried_by(value: Any) -> list[Any]:
    """List what a callable holds in its closure, its defaults or its bound arguments."""
    kind = type(value)
    if kind is FunctionType:
        held = gc.get_referents(*value.__closure__ or ())  # A cell may be empty.
        return [*held, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if kind is MethodType or kind is types.BuiltinMethodType:
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return gc.get_referents(value) if issubclass(kind, _DICT_VIEWS) else []


def with_what_they_carry(roots: Iterable[object]) -> list[object]:
    """List the roots, with all that the callables among them carry or wrap, and their cells."""
    found: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            pending += carried_by(value)
            if type(value) is FunctionType:
                pending += vars(value).get("__wrapped__"), *(value.__closure__ or ())
    return list(found.values())


def layers_of(target: Any) -> list[Any]:
    """List a callable and each callable inside it, through partials, methods and decorators."""
    layers: list[Any] = []
    while target is not MISSING and len(layers) < _MOST_LAYERS:
        layers.append(target)
        kind = type(target)
        if kind is FunctionType:
            target = target.__dict__.get("__wrapped__", MISSING)
        elif kind is MethodType:
            target = target.__func__
        elif issubclass(kind, functools.partial):
            target = target.func
        elif issubclass(kind, type | types.BuiltinFunctionType):
            break
        elif "__wrapped__" in namespace_of(target):
            target = namespace_of(target)["__wrapped__"]
        else:
            target = attribute_of(target, "__call__")
    return layers


# Whether an object can be reached from others, without the cost of a garbage collection.


_MOST_OBJECTS = 20_000
# These lead to the whole program.
_DEAD_ENDS = type, types.ModuleType, types.FrameType, types.TracebackType


def within_reach(
    roots: Iterable[object], targets: Iterable[object], stop_at: tuple[type, ...] = ()
) -> list[object]:
    """List the `targets` that `roots` refer to, directly or through other objects.

    The search covers the objects nearest to `roots`, and no global variables.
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
        pending += carried_by(each) if type(each) is FunctionType else gc.get_referents(each)
    return found
