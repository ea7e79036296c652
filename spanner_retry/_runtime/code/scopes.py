"""Putting real objects behind the paths of a function, and of the user's functions that it calls.

A variable is bound to paths from an `Origin`, and not to the objects at their ends. So a large
argument costs nothing until someone asks for a part of it.
"""

import enum
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from ..callables import is_library_file
from ..interruptions import ignoring
from .paths import (
    ANY,
    DEEP,
    MISSING,
    Attribute,
    Item,
    Path,
    Result,
    Step,
    attribute_of,
    container_base,
    follow,
    is_record,
    namespace_of,
    one_of_each_class,
)
from .scanning import Call, parameters_of, uses_of

_RECEIVERS = "self", "cls"
_MOST_LAYERS = 20  # Of partials and decorators. A mock makes up as many as it is asked for.
# A method of one of these names is taken to be that of a built-in type, and is not looked for.
_BUILT_IN_METHODS = {name for kind in (str, dict) for name in dir(kind)} - {"update", "clear"}


class Role(enum.Enum):
    GIVEN = enum.auto()  # An argument, or a variable of the closure.
    SHARED = enum.auto()  # `self`, a global, or what a helper keeps for itself.
    RECEIVER = enum.auto()  # A record that was given, as one of its own methods sees it.
    TRANSACTION = enum.auto()


@dataclass(eq=False)
class Origin:
    """The root of a bound path. `name` is what a message calls it."""

    name: str
    values: list[Any]
    role: Role = Role.GIVEN
    top: object = None  # The argument or the variable's value that it lies in, if it is not that.
    reached: dict[tuple[Step, ...], list[Any]] = field(default_factory=dict)

    def at(self, steps: tuple[Step, ...]) -> list[Any]:
        if not steps:
            return self.values
        if steps not in self.reached:
            self.reached[steps] = follow(self.at(steps[:-1]), steps[-1])
        return self.reached[steps]


def objects_at(path: Path) -> list[Any]:
    """Those at the end of a bound path. A new container is none."""
    return [] if path.wraps else path.root.at(path.steps)


@dataclass
class Arguments:
    """Bound paths, as they are passed to a function."""

    positional: list[list[Path]] = field(default_factory=list)
    keywords: dict[str, list[Path]] = field(default_factory=dict)
    spread: list[Path] = field(default_factory=list)  # May go to any parameter that is left.

    def paths(self) -> list[Path]:
        return list(itertools.chain(*self.positional, *self.keywords.values(), self.spread))


def given(name: str, value: object, role: Role = Role.GIVEN) -> list[Path]:
    return [Path(Origin(name, [value], role))]


class Scope:
    """One function of the user's, with what it may be passed."""

    def __init__(
        self,
        function: FunctionType,
        parameters: dict[str, list[Path]],
        closure_role: Role,
        caller: "Scope | None",
        package: str,
    ) -> None:
        self.function = function
        self.uses = uses_of(function.__code__)
        self.cells: dict[str, CellType] = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self.closure_role = closure_role
        self.caller = caller
        self.depth: int = 0 if caller is None else caller.depth + 1
        self._package = package
        self._variables = parameters
        self._callees: dict[int, list[Scope]] = {}

    def bound(self, paths: Iterable[Path]) -> list[Path]:
        """Those paths of the code, each from an `Origin`."""
        found = []
        for path in paths:
            for start in self._starts(path.root):
                end: Path | None = start
                for step in path.steps:
                    end = end and end.then(self.bound_step(step))
                if end is not None:
                    found.append(end.wrapped(path.wraps) if path.wraps else end)
        return found

    def bound_step(self, step: Step) -> Step:
        if type(step) is not Item or step.variable is None:
            return step
        keys = self._starts(step.variable)
        if len(keys) != 1 or keys[0].steps or len(values := objects_at(keys[0])) != 1:
            return ANY
        return Item.under(values[0])

    def receivers(self, call: Call) -> Iterator[tuple[Path, str]]:
        """What a call may be made on, each with the name of the method, or else with none."""
        for path in self.bound(call.target):
            last = path.steps[-1] if path.steps else None
            if not call.method and type(last) is Attribute and last != DEEP and not path.wraps:
                yield Path(path.root, path.steps[:-1]), last.name
            elif not path.wraps:
                yield path, call.method

    def targets(self, call: Call) -> Iterator[tuple[Any, Path]]:
        """The callables that a call may be of, each with the path by which it was found."""
        for path, method in self.receivers(call):
            if not method:
                for each in one_of_each_class(path, functions_too=True):
                    yield each, path
            elif method not in _BUILT_IN_METHODS or not path.steps or path.steps[-1] != ANY:
                for each in one_of_each_class(path):
                    if (found := attribute_of(each, method)) is not MISSING:
                        yield found, path

    def arguments(self, call: Call) -> Arguments:
        return Arguments(
            [self.bound(each) for each in call.args],
            {name: self.bound(each) for name, each in call.keywords.items()},
            self.bound(call.spread),
        )

    def callees(self, number: int) -> list["Scope"]:
        """The user's functions that the call with that number may run."""
        if number not in self._callees:
            self._callees[number] = found = []  # Set first: its arguments may be its own result.
            call = self.uses.calls.get(number)
            for target, path in self.targets(call) if call else ():
                if call and _layers(target, self._package):
                    found += enter(target, self.arguments(call), path, self, self._package)
        return self._callees[number]

    def _starts(self, root: Any) -> list[Path]:
        if type(root) is Result:
            scopes = self.callees(root.call)
            return [path for each in scopes for path in each.bound(each.uses.returns)]
        if root not in self._variables:
            value, role = MISSING, Role.SHARED
            if root in self.cells:
                role = Role.SHARED if root in _RECEIVERS else self.closure_role
                with ignoring(ValueError):  # The cell is empty.
                    value = self.cells[root].cell_contents
            else:
                value = self.function.__globals__.get(root, MISSING)
            self._variables[root] = [] if value is MISSING else given(root, value, role)
        return self._variables[root]


def enter(
    target: Any,
    arguments: Arguments,
    found_at: Path | None = None,
    caller: Scope | None = None,
    package: str = "",
) -> list[Scope]:
    """A scope for each function of the user's that calling `target` runs, decorators included.

    `found_at` is the path by which a caller reached it. `package` is the user's, which may be
    installed like any library.
    """
    scopes = []
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    names: list[str] | None = None  # Those of a decorator that has changed the signature.
    is_given = found_at is None or found_at.root.role is Role.GIVEN
    role = Role.GIVEN if is_given else Role.SHARED
    # A helper that gets the transaction is a part of the function. Any other keeps its own state.
    has_the_transaction = Role.TRANSACTION in [path.root.role for path in arguments.paths()]
    for layer in _layers(target, package):
        if issubclass(type(layer), functools.partial):
            positional[:0] = [given("", each, role) for each in layer.args]
            keywords = {n: given(n, each, role) for n, each in layer.keywords.items()} | keywords
        elif type(layer) is MethodType:
            positional.insert(0, _receiver(layer.__self__, found_at))
        elif type(layer) is FunctionType and _is_users(layer, package):
            if caller is not None and _repeats(layer, caller):
                break
            is_a_decorator = "__wrapped__" in vars(layer)
            is_its_own = not is_a_decorator and (caller is None or has_the_transaction)
            passed = Arguments(positional, keywords, arguments.spread)
            parameters = _bind(layer, passed, names, is_called_by_us=caller is None)
            closure_role = role if is_its_own else Role.SHARED
            scopes.append(Scope(layer, parameters, closure_role, caller, package))
        if names is None and (signature := namespace_of(layer).get("__signature__")):
            names = list(signature.parameters)
    return scopes


def layers_of(target: Any) -> list[Any]:
    """A callable, and what it passes a call on to: through partials, methods and decorators."""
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
        elif issubclass(kind, type | BuiltinFunctionType):
            break
        elif "__wrapped__" in (namespace := namespace_of(target)):
            target = namespace["__wrapped__"]
        else:
            target = attribute_of(target, "__call__")
    return layers


def _layers(target: Any, package: str) -> list[Any]:
    """`layers_of`, or none if there is no function of the user's among them."""
    layers = layers_of(target)
    for each in layers:
        if type(each) is FunctionType and _is_users(each, package):
            return layers
    return []


def _is_users(function: FunctionType, package: str) -> bool:
    own = str(function.__globals__.get("__name__")).partition(".")[0]
    if own == "spanner_retry":
        return False
    is_installed = own == package and own not in sys.stdlib_module_names
    return is_installed or not is_library_file(function.__code__.co_filename)


def _repeats(function: FunctionType, caller: Scope) -> bool:
    """Whether to stop following a recursion. The first repeat stands for all the later ones."""
    scope: Scope | None = caller
    times = 0
    while scope is not None:
        times += scope.function is function
        scope = scope.caller
    return times > 1 or (times == 1 and not uses_of(function.__code__).may_change)


def _receiver(instance: object, found_at: Path | None) -> list[Path]:
    """What `self` is, in a method of that instance or of others like it on that path."""
    if found_at is None:
        return given("self", instance, Role.SHARED)
    origin, kind = found_at.root, type(instance)
    role = origin.role
    if role is Role.GIVEN and not container_base(kind):
        role = Role.RECEIVER if is_record(kind) else Role.SHARED
    alike = [each for each in objects_at(found_at) if type(each) is kind] or [instance]
    top = origin.values[0] if origin.top is None else origin.top
    return [Path(Origin(origin.name, alike, role, top))]


def _bind(
    function: FunctionType, passed: Arguments, names: list[str] | None, *, is_called_by_us: bool
) -> dict[str, list[Path]]:
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    starred = parameters_of(code)[len(named) :]
    in_order = names or code.co_varnames[: code.co_argcount]
    bound = dict(zip(in_order, passed.positional, strict=False)) | passed.keywords
    others = [paths for name, paths in bound.items() if name not in named]
    others += [*passed.positional[len(in_order) :], passed.spread]
    for name in starred:
        bound[name] = [path.wrapped() for paths in others for path in paths]
    last_first = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(last_first, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    role = Role.GIVEN if is_called_by_us else Role.SHARED
    for name in named:
        if name not in bound:
            default = given(name, defaults[name], role) if name in defaults else []
            bound[name] = default + passed.spread
        for path in bound[name] if is_called_by_us else ():
            path.root.name = name
            if name in _RECEIVERS:
                path.root.role = Role.SHARED
    return {name: bound[name] for name in (*named, *starred)}
