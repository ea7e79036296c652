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
from typing import Any, Literal, NamedTuple

from ..._core.runtime import objects
from ..._core.runtime.callables import is_defined_by_a_library, is_library_file, package_of
from ..._core.runtime.objects import MISSING, attribute_of, class_of, namespace_of
from .paths import EACH, SAMPLE, Attribute, Item, Path, Step, follow, item_under
from .scanning import uses_of


class Role(enum.Enum):
    GIVEN = enum.auto()  # An argument, or a variable of the closure.
    SHARED = enum.auto()  # `self`, a global, or what a helper keeps for itself.
    RECEIVER = enum.auto()  # An ordinary object that was given, as its own method sees it.
    BUILT = enum.auto()  # An object that the function builds. Its class stands for it.
    NOTHING = enum.auto()  # The transaction, which has nothing to put back.


class Lookup(NamedTuple):
    """The question of what a call site calls: the objects on a path, or a method of theirs."""

    path: Path | None  # `None` stands for the outermost function.
    method: str = ""  # "on_|do_?" is any whose name has such a start, or any at all if none has.
    after: Path | None = None  # For `super()`, the class whose bases are searched.
    accessor: str = ""  # "fget" or "fset", to ask for that function of a property.


OUTERMOST = Lookup(None)


class Layer(NamedTuple):
    """Where to find one partial, method or function among those that a lookup gives."""

    lookup: Lookup
    target: int
    depth: int = 0


@dataclass(eq=False)
class Source:
    """Where a value is: at `held_by(layer)[key]`. With no layer, the call holds it."""

    layer: Layer | None
    held_by: Callable[[Any], dict[Any, Any]]
    key: object


@dataclass(eq=False)
class Origin:
    """The root of a bound path. `name` is what a message calls it."""

    name: str
    source: Source
    role: Role = Role.GIVEN
    is_enclosed: bool = False  # Whether it is a variable of a closure.
    is_global: bool = False
    # For an object that is built, what its constructor may be passed, by the parameter's name.
    built_from: dict[str, dict[Path, None]] = field(default_factory=dict)

    @functools.cached_property
    def as_a_receiver(self) -> "Origin":
        return replace(self, role=Role.RECEIVER)


class Target(NamedTuple):
    """One callable that a lookup has found, with all that it passes the call on to."""

    owner: object
    layers: list[Any]
    shape: tuple[tuple[Any, ...], ...]  # What `Objects._shape_of` says of each layer.


class Found(NamedTuple):
    """The answer to a lookup. Two with the same `shape` lead to the same reading."""

    users: list[Target]  # Each has a function of the user's among its layers.
    others: list[Target]
    classes: list[type]  # Those of the others that are classes of the user's.
    shape: tuple[object, ...]


@dataclass(eq=False, repr=False)
class Objects:
    """The objects of one call of `fn`. Its transaction comes after `before` of the `args`.

    `package` is the user's own, which may be installed like any library. Each answer is remembered,
    so it shows the objects as they were when it was first asked for.
    """

    fn: object
    package: str
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    before: int = 0
    found: dict[Lookup, Found] = field(default_factory=dict)
    _reached: dict[object, list[Any]] = field(default_factory=dict)

    def top(self, path: Path) -> object:
        """Return the value of the variable at the start of a path, or `MISSING`."""
        return next(iter(self._values(path.root.source)), MISSING)

    def at(self, path: Path, how_many: Literal["all", "sample", "some"] = "all") -> list[Any]:
        """List the objects at the end of a path.

        A "sample" has only a few items where the code picks one, and "some" has only a few items
        of any container.
        """
        if not path.steps:
            return self._values(path.root.source)
        key = path.root.source, path.steps, how_many  # Many paths begin alike.
        if key not in self._reached:
            owners, step = self.at(path.first(-1), how_many), self.with_its_key(path.steps[-1])
            is_whole = how_many == "all" or (how_many == "sample" and step == EACH)
            owners = owners[:SAMPLE] if how_many == "some" else owners
            found = follow(owners, step, None if is_whole else SAMPLE)
            if type(step) is Attribute and len(found) < len(owners):
                found += _through_properties(owners, step.name)
            self._reached[key] = found
        return self._reached[key]

    def with_its_key(self, step: Step) -> Step:
        """Fill in an item's key from the variable that the code uses as the key."""
        if type(step) is not Item or step.variable is None:
            return step
        return item_under(self.top(step.variable))

    def with_value(self, variables: list[Path], value: object) -> "Objects":
        """Return a copy in which the variables have another value."""
        return replace(self, _reached={path.root.source: [value] for path in variables})

    def look_up(self, lookup: Lookup) -> Found:
        """Find the callables that a call site may call."""
        if lookup not in self.found:
            users, others = list[Target](), list[Target]()
            for owner, callee in self._callees(lookup):
                layers = objects.layers_of(callee)
                shape = tuple([self._shape_of(layer, owner) for layer in layers])
                is_users = any([each[0] for each in shape])
                (users if is_users else others).append(Target(owner, layers, shape))
            classes = [v for each in others for v in each.layers if self._is_a_users_class(v)]
            whole = *[each.shape for each in users], bool(others), len(classes)
            self.found[lookup] = Found(users, others, classes, whole)
        return self.found[lookup]

    def still_finds(self, lookup: Lookup, shape: object) -> bool:
        """Tell whether a lookup leads to the same reading as when it gave that shape."""
        return self.look_up(lookup).shape == shape

    def _is_users(self, function: FunctionType) -> bool:
        """Tell whether a function is the user's, and not a library's."""
        own = str(function.__globals__.get("__name__")).partition(".")[0]
        is_installed = own == self.package and own not in sys.stdlib_module_names
        is_a_librarys = is_library_file(function.__code__.co_filename) and not is_installed
        return own != "spanner_retry" and not is_a_librarys

    def _is_a_users_class(self, layer: Any) -> bool:
        is_one = issubclass(type(layer), type) and type(layer).__hash__ is not None
        return is_one and (package_of(layer) == self.package or not is_defined_by_a_library(layer))

    def _shape_of(self, layer: Any, owner: object) -> tuple[object, ...]:
        """Describe what a reading asks of a layer.

        First comes whether the user wrote it, and then the parameters that it claims to have, if
        it is a decorator that has given itself another signature.
        """
        kind, signature = type(layer), namespace_of(layer).get("__signature__")
        names = tuple(signature.parameters) if signature else ()
        if kind is MethodType:
            return False, names, layer.__self__ is owner, objects.is_data(type(layer.__self__))
        if issubclass(kind, functools.partial):
            return False, names, len(layer.args), *layer.keywords
        if kind is FunctionType and self._is_users(layer):
            return True, names, layer.__code__, "__wrapped__" in vars(layer)
        return False, names

    def _callees(self, lookup: Lookup) -> list[tuple[object, object]]:
        """List the owners on a lookup's path, each with the callable that would run."""
        if lookup.path is None:
            return [(MISSING, self.fn)]
        owners = _one_of_each_class(self.at(lookup.path, "sample"))
        if lookup.accessor:
            return [(v, MethodType(fn, v)) for v in owners if (fn := _accessor(v, lookup))]
        name, after = lookup.method, lookup.after and self.top(lookup.after)
        if name.endswith("?"):
            names = _method_names(owners, starts=tuple(name[:-1].split("|")))
            return [pair for each in names for pair in self._callees(lookup._replace(method=each))]
        if lookup.path.root.role is Role.BUILT and not lookup.path.steps:
            return [(kind, _method_of(kind, name or "__call__", after)) for kind in owners]
        return [(each, attribute_of(each, name, after) if name else each) for each in owners]

    def _values(self, source: Source) -> list[Any]:
        if source not in self._reached:
            holder: object = self
            if source.layer is not None:
                lookup, target, depth = source.layer
                holder = self.look_up(lookup).users[target].layers[depth]
            held = source.held_by(holder)
            self._reached[source] = [held[source.key]] if source.key in held else []
        return self._reached[source]


def _method_names(owners: list[Any], starts: tuple[str, ...]) -> list[str]:
    """List the names of the owners' methods that have one of the starts, or else all of them."""
    members = [(v, n) for v in owners for n in (*type.__dir__(class_of(v)), *namespace_of(v))]
    names = sorted({n for v, n in members if n[:2] != "__" and callable(attribute_of(v, n))})
    return [name for name in names if name.startswith(starts)] or names


def _method_of(kind: type, name: str, after: object) -> object:
    """Return the method that an instance of a class would have, with the class as its `self`."""
    member = objects.member_of(kind, name, after)
    return MethodType(member, kind) if type(member) is FunctionType else attribute_of(kind, name)


def _accessor(owner: Any, lookup: Lookup) -> Any:
    """Return the getter or the setter of a class's property, or `None`."""
    member = objects.member_of(class_of(owner), lookup.method)  # See `Role.BUILT`.
    if issubclass(type(member), functools.cached_property) and lookup.accessor == "fget":
        return member.func
    return getattr(member, lookup.accessor) if issubclass(type(member), property) else None


def _one_of_each_class(values: list[Any]) -> list[Any]:
    """Pick an object of each class, and each function that differs."""
    return [*{id(v.__code__ if type(v) is FunctionType else type(v)): v for v in values}.values()]


def _through_properties(owners: list[Any], name: str) -> list[Any]:
    """List what a property returns, where the getter hands out an attribute of its owner.

    If the code does not tell, it is taken to be the private attribute of the same name.
    """
    found = []
    for kind, alike in objects.by_class(owners, lambda _: True).items():
        getter = getattr(attribute_of(kind, name), "fget", None)
        if type(getter) is FunctionType and getter.__code__.co_argcount:
            returned = uses_of(getter.__code__).returns
            own = [p for p in returned if p.root == getter.__code__.co_varnames[0] and not p.wraps]
            for steps in [path.steps for path in own] or [(Attribute(f"_{name}"),)]:
                found += functools.reduce(follow, steps, alike)
    return found
