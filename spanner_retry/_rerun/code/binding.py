"""Putting the objects of one call behind the paths that were read from a function's code.

A bound path starts from an `Origin`, which says where to find a value and does not hold it. So a
large argument costs nothing until someone asks for a part of it, and one reading serves every call.
"""

import enum
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ..._core.runtime.callables import (
    cached_by_class,
    is_defined_by_a_library,
    is_library_file,
    package_of,
)
from ..._core.runtime.objects import (
    MISSING,
    attribute_of,
    container_base,
    is_record,
    layers_of,
    member_of,
    namespace_of,
)
from .paths import ANY, EACH, SAMPLE, Attribute, Item, Path, Step, follow
from .scanning import uses_of


class Role(enum.Enum):
    GIVEN = enum.auto()  # An argument, or a variable of the closure.
    SHARED = enum.auto()  # `self`, a global, or what a helper keeps for itself.
    RECEIVER = enum.auto()  # An ordinary object that was given, as its own method sees it.
    NOTHING = enum.auto()  # The transaction, which has nothing to put back.


class Lookup(NamedTuple):
    """The question of what a call site calls: the objects on a path, or a method of theirs."""

    path: Path | None  # `None` stands for the outermost function.
    method: str = ""
    after: Path | None = None  # For `super()`, the class whose bases are searched.
    accessor: str = ""  # "fget" or "fset", to ask for that function of a property.


OUTERMOST = Lookup(None)


class Layer(NamedTuple):
    """Where to find one partial, method or function among those that a lookup gives."""

    lookup: Lookup
    target: int
    depth: int


@dataclass(eq=False)
class Source:
    """Where a value is: `get(holder, name)` lists it. With no layer, the holder is the call."""

    layer: Layer | None
    get: Callable[[Any, Any], list[Any]]
    name: object = None


@dataclass(eq=False)
class Origin:
    """The root of a bound path. `name` is what a message calls it."""

    name: str
    source: Source
    role: Role = Role.GIVEN
    is_enclosed: bool = False  # Whether it is a variable of a closure.
    is_global: bool = False
    # If it stands for an object that the function will build: its constructor's arguments, by name.
    built_from: dict[str, list[Path]] | None = None

    @functools.cached_property
    def as_a_receiver(self) -> "Origin":
        return replace(self, role=Role.RECEIVER)


@dataclass
class Unbuilt:
    """Stands for an instance of a class, so that its methods can be found before it exists."""

    kind: type


class Target(NamedTuple):
    """One callable that a lookup has found, with all that it passes the call on to."""

    owner: object
    layers: list[Any]


@dataclass
class Found:
    """The answer to a lookup. Two with the same `shape` lead to the same reading."""

    users: list[Target] = field(default_factory=list)  # Functions and classes of the user's.
    others: list[Target] = field(default_factory=list)
    shape: tuple[object, ...] = ()


@dataclass(eq=False, repr=False)
class Objects:
    """The objects of one call of `fn(*before, txn, *after, **kwargs)`.

    `package` is the user's own, which may be installed like any library. Each answer is remembered,
    so it shows the objects as they were when it was first asked for.
    """

    fn: object
    package: str
    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    found: dict[Lookup, Found] = field(default_factory=dict)
    _reached: dict[object, list[Any]] = field(default_factory=dict)

    def top(self, path: Path) -> object:
        """Return the value of the variable at the start of a path, or `MISSING`."""
        return next(iter(self._values(path.root.source)), MISSING)

    def at(self, path: Path) -> list[Any]:
        """List all the objects at the end of a path."""
        return self._follow(path.root.source, path.steps, "all")

    def sample(self, path: Path) -> list[Any]:
        """List the objects on a path, with only a few items where the code picks one."""
        return self._follow(path.root.source, path.steps, "sample")

    def some_at(self, path: Path) -> list[Any]:
        """List the objects on a path, with only a few items of any container."""
        return self._follow(path.root.source, path.steps, "some")

    def with_its_key(self, step: Step) -> Step:
        """Fill in an item's key from the variable that the code uses as the key."""
        if type(step) is not Item or step.variable is None:
            return step
        key = self.top(step.variable)
        return ANY if key is MISSING else Item.under(key)

    def with_value(self, variables: list[Path], value: object) -> "Objects":
        """Return a copy in which the variables have another value."""
        return replace(self, _reached={path.root.source: [value] for path in variables})

    def look_up(self, lookup: Lookup) -> Found:
        """Find the callables that a call site may call."""
        found = self.found.get(lookup)
        if found is None:
            found = Found()
            for owner, callee in self._callees(lookup):
                target = Target(owner, layers_of(callee))
                shape = tuple([self._shape_of(layer, owner) for layer in target.layers])
                if any([is_users for is_users, *_ in shape]):
                    found.users.append(target)
                    found.shape += (shape,)
                else:
                    found.others.append(target)
            found.shape += (bool(found.others),)
            self.found[lookup] = found
        return found

    def is_users(self, layer: Any) -> bool:
        """Tell whether something is a function or a class of the user's."""
        if type(layer) is FunctionType:
            own = str(layer.__globals__.get("__name__")).partition(".")[0]
            is_installed = own == self.package and own not in sys.stdlib_module_names
            is_ours = own == "spanner_retry"
            return not is_ours and (is_installed or not is_library_file(layer.__code__.co_filename))
        if not issubclass(type(layer), type) or type(layer).__hash__ is None:
            return False
        return package_of(layer) == self.package or not is_a_librarys(layer)

    def _shape_of(self, layer: Any, owner: object) -> tuple[object, ...]:
        """Describe what a reading asks of a layer: first, whether the user wrote the layer."""
        kind, names = type(layer), parameters_announced_by(layer)
        if kind is MethodType:
            return False, layer.__self__ is owner, is_data(type(layer.__self__))
        if issubclass(kind, functools.partial):
            return False, names, len(layer.args), *layer.keywords
        if kind is FunctionType and self.is_users(layer):
            return True, names, layer.__code__, "__wrapped__" in vars(layer)
        return self.is_users(layer), names

    def _callees(self, lookup: Lookup) -> list[tuple[object, object]]:
        """List the owners on a lookup's path, each with the callable that would run."""
        if lookup.path is None:
            return [(MISSING, self.fn)]
        owners = _one_of_each_class(self.sample(lookup.path))
        if lookup.accessor:
            members = [(each, member_of(_class_of(each), lookup.method)) for each in owners]
            callees = [(each, _accessor(member, lookup.accessor)) for each, member in members]
            return [(each, MethodType(fn, each)) for each, fn in callees if fn is not None]
        if not lookup.method:
            return [(each, each) for each in owners]
        after = None if lookup.after is None else self.top(lookup.after)
        return [(each, _method_of(each, lookup.method, after)) for each in owners]

    def _values(self, source: Source) -> list[Any]:
        found = self._reached.get(source)
        if found is None:
            holder: object = self
            if source.layer is not None:
                lookup, target, depth = source.layer
                holder = self.look_up(lookup).users[target].layers[depth]
            found = self._reached[source] = source.get(holder, source.name)
        return found

    def _follow(self, source: Source, steps: tuple[Step, ...], how_many: str) -> list[Any]:
        """Follow the steps, and remember the answer, since many paths begin alike."""
        if not steps:
            return self._values(source)
        found = self._reached.get((source, steps, how_many))
        if found is None:
            owners, step = self._follow(source, steps[:-1], how_many), self.with_its_key(steps[-1])
            is_whole = how_many == "all" or (how_many == "sample" and step == EACH)
            owners = owners[:SAMPLE] if how_many == "some" else owners
            found = follow(owners, step, None if is_whole else SAMPLE)
            if type(step) is Attribute and len(found) < len(owners):
                found += _through_properties(owners, step.name)
            self._reached[source, steps, how_many] = found
        return found


is_a_librarys = cached_by_class(is_defined_by_a_library)


def is_data(kind: type) -> bool:
    """Tell whether a class is that of a record or a container, and so never that of a service."""
    return is_record(kind) or container_base(kind) is not None


def parameters_announced_by(layer: object) -> tuple[str, ...] | None:
    """List the parameters of a decorator that has given itself another signature."""
    signature = namespace_of(layer).get("__signature__")
    return tuple(signature.parameters) if signature else None


def defaults_of(function: FunctionType) -> dict[str, Any]:
    last_first = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
    defaults = dict(zip(last_first, reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})


def _class_of(value: object) -> type:
    return value.kind if type(value) is Unbuilt else type(value)


def _method_of(owner: object, name: str, after: object) -> object:
    if type(owner) is not Unbuilt:
        return attribute_of(owner, name, after)
    member = member_of(owner.kind, name, after)
    is_plain = type(member) is FunctionType
    return MethodType(member, owner) if is_plain else attribute_of(owner.kind, name, after)


def _accessor(member: object, name: str) -> Any:
    """Return the getter or the setter of a property, or `None`."""
    if issubclass(type(member), functools.cached_property) and name == "fget":
        name = "func"
    elif not issubclass(type(member), property):
        return None
    return getattr(member, name)


def _one_of_each_class(values: list[Any]) -> list[Any]:
    """Pick an object of each class, and each function that differs."""
    if len(values) < 2:
        return values
    samples: dict[object, Any] = dict(zip(map(type, values), values, strict=True))
    if samples.pop(FunctionType, None) is not None:
        samples |= {id(each.__code__): each for each in values if type(each) is FunctionType}
    return list(samples.values())


def _through_properties(owners: list[Any], name: str) -> list[Any]:
    """List what a property returns, where the getter hands out an attribute of its owner.

    If the code does not tell, it is taken to be the private attribute of the same name.
    """
    found = []
    for kind in set(map(type, owners)):
        getter = getattr(attribute_of(kind, name), "fget", None)
        if type(getter) is not FunctionType or not getter.__code__.co_argcount:
            continue
        returned = uses_of(getter.__code__).returns
        own = [p for p in returned if p.root == getter.__code__.co_varnames[0] and not p.wraps]
        for steps in [path.steps for path in own] or [(Attribute(f"_{name}"),)]:
            values = [each for each in owners if type(each) is kind]
            found += functools.reduce(follow, steps, values)
    return found
