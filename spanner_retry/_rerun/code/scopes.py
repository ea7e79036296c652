"""Following a function's calls into the user's other functions, within a budget and only once."""

import builtins
import functools
import gc
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar, cast

from ..._core.runtime.objects import DROPPED_PARAMETER
from .binding import (
    OUTERMOST,
    Layer,
    Lookup,
    Objects,
    Origin,
    Role,
    Source,
    Unbuilt,
    defaults_of,
    is_data,
    parameters_announced_by,
)
from .paths import ANY, DEEP, EACH, Attribute, Item, Path, Result, Step
from .scanning import BUDGET, CallSite, OverBudget, Uses, parameters_of, uses_of

T = TypeVar("T")

_RECEIVERS = "self", "cls"
# A method of one of these names is taken to be that of a built-in type, and is not looked for.
_BUILT_IN_METHODS = {name for kind in (str, dict) for name in dir(kind)} - {"update", "clear"}
_BUILT_IN_METHODS.add("__aiter__")
_STEPS_OF_A_SCOPE, _STEPS_OF_A_LOOKUP = 10, 5
_MOST_FUNCTIONS, _MOST_READINGS_OF_ONE = 2048, 16


class _Reading(NamedTuple):
    """A result, and the answers to the lookups that it depends on, in the order of asking."""

    result: Any
    shapes: list[tuple[Lookup, object]]


_readings: dict[object, list[_Reading]] = {}


def read(reader: Callable[["Walk"], T], objects: Objects) -> T:
    """Return what `reader` makes of a function's code, from the cache where possible.

    The result must hold only paths, and no scope or object of the user's.
    """
    arguments = len(objects.before), len(objects.after), *objects.kwargs
    key = reader, objects.package, objects.look_up(OUTERMOST).shape, arguments
    earlier = _readings.get(key, [])
    for result, shapes in earlier:
        for lookup, shape in shapes:
            if objects.look_up(lookup).shape != shape:  # The later ones may then lead nowhere.
                break
        else:
            return cast(T, result)
    walk = Walk(objects)
    result = reader(walk)
    if len(_readings) >= _MOST_FUNCTIONS:
        _readings.clear()
    _readings[key] = [_Reading(result, [*walk.shapes.items()]), *earlier][:_MOST_READINGS_OF_ONE]
    return result


@dataclass
class Arguments:
    """Bound paths, as they are passed to a function."""

    positional: list[list[Path]] = field(default_factory=list)
    keywords: dict[str, list[Path]] = field(default_factory=dict)
    spread: list[Path] = field(default_factory=list)  # May go to any parameter that is left.

    def paths(self) -> list[Path]:
        return list(itertools.chain(*self.positional, *self.keywords.values(), self.spread))


class Walk:
    """One reading of a function and of its helpers: the budget, and what its scopes share."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.shapes: dict[Lookup, object] = {}
        # Following constructors finds more, but too loosely to refuse a first attempt on.
        self.follows_constructors = False
        # Without this, helpers that call each other would be entered once for each way to them.
        self.entered: dict[object, Scope] = {}
        self.origins: dict[object, Origin] = {}  # Of globals, and of objects yet to be built.
        self._scanned: set[int] = set()
        self._steps = 0
        indexes, role = range(len(objects.before) + len(objects.after)), Role.GIVEN
        positional = [_given("", None, _argument, index, role) for index in indexes]
        positional.insert(len(objects.before), _given("txn", None, _nothing, None, Role.NOTHING))
        keywords = {name: _given(name, None, _argument, name, role) for name in objects.kwargs}
        self.arguments = Arguments(positional, keywords)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > BUDGET:
            raise OverBudget

    def scan(self, code: CodeType) -> Uses:
        """Scan a function. A cached scan is charged in full, so that no answer varies."""
        uses = uses_of(code)
        self.spend(0 if id(code) in self._scanned else uses.steps)
        self._scanned.add(id(code))
        return uses

    def depend_on(self, lookup: Lookup) -> None:
        if lookup not in self.shapes:
            self.spend(_STEPS_OF_A_LOOKUP)
            self.shapes[lookup] = self.objects.look_up(lookup).shape

    def outermost(self, arguments: Arguments | None = None) -> list["Scope"]:
        """Enter the outermost function and its decorators. That reads no code yet."""
        if not self.objects.look_up(OUTERMOST).users:
            return []
        return _enter(OUTERMOST, 0, arguments or self.arguments, self, None)


@dataclass(eq=False, repr=False)
class Scope:
    """One function of the user's, with what it may be passed."""

    function: FunctionType
    layer: Layer
    parameters: dict[str, list[Path]]
    closure_role: Role
    caller: "Scope | None"
    walk: Walk

    def __post_init__(self) -> None:
        self.depth: int = 0 if self.caller is None else self.caller.depth + 1
        self.followed: set[int | None] = set()  # The calls that were found to be of user's code.
        self._returned: list[Path] | None = None
        self._variables = dict(self.parameters)
        self._callees: dict[int, list[Scope]] = {}
        self._built: dict[int | None, list[Path]] = {}  # The objects that calls of classes make.

    @functools.cached_property
    def uses(self) -> Uses:
        return self.walk.scan(self.function.__code__)

    @functools.cached_property
    def cells(self) -> dict[str, Path]:
        """Map the names in the closure to the paths of their cells, not of their values."""
        names, role = self.function.__code__.co_freevars, self.closure_role
        return {name: _given(name, self.layer, _cell, name, role)[0] for name in names}

    def bound(self, paths: Iterable[Path]) -> list[Path]:
        """Bind paths of the code, so that each starts from an `Origin`."""
        found = []
        for path in paths:
            ends = self._starts(path.root)
            self.walk.spend(1 + len(ends) * (1 + len(path.steps)) // 2)
            for step in map(self.bound_step, path.steps):
                ends = [further for end in ends for further in _one_step_on(end, step)]
            found += [end.wrapped(path.wraps) for end in ends] if path.wraps else ends
        return list(dict.fromkeys(found))

    def bound_step(self, step: Step) -> Step:
        """Bind the variable that holds an item's key, if the variable has just one value."""
        if type(step) is not Item or step.variable is None:
            return step
        keys = self._starts(step.variable)
        is_one_value = len(keys) == 1 and not (keys[0].steps or keys[0].wraps)
        return Item(variable=keys[0]) if is_one_value else ANY

    def returned(self) -> list[Path]:
        """List what the function may return."""
        if self._returned is None:
            self._returned = []  # Set first: it may return its own result.
            self._returned = self.bound(self.uses.returns)
        return self._returned

    def receivers(self, call: CallSite) -> list[tuple[Path, str]]:
        """List what a call may be made on, each with the name of the method, or else with none."""
        found = []
        for path in [path for path in self.bound(call.target) if not path.wraps]:
            last = path.steps[-1] if path.steps else None
            if not call.method and type(last) is Attribute and last != DEEP:
                found.append((path.first(-1), last.name))
            else:
                found.append((path, call.method))
        return found

    def lookups(self, call: CallSite) -> list[Lookup]:
        """List the lookups that find a call's callees, and make the reading depend on them."""
        after = None
        if call.is_on_super and "__class__" in self.cells:
            [after] = self._starts("__class__")
        lookups = [
            Lookup(path, method, after)
            for path, method in self.receivers(call)
            if path.root.role is not Role.NOTHING
            if method not in _BUILT_IN_METHODS or EACH not in path.steps
        ]
        for lookup in lookups:
            self.walk.depend_on(lookup)
        return lookups

    def arguments(self, call: CallSite) -> Arguments:
        return Arguments(
            [self.bound(each) for each in call.args],
            {name: self.bound(each) for name, each in call.keywords.items()},
            self.bound(call.spread),
        )

    def callees(self, number: int) -> list["Scope"]:
        """List the user's functions that the numbered call may run."""
        if number not in self._callees:
            self._callees[number] = []  # Set first: its arguments may be its own result.
            call = self.uses.calls.get(number)
            if call is not None:
                self._callees[number] = self.callees_of(call, number)
        return self._callees[number]

    def callees_of(self, call: CallSite, number: int | None = None) -> list["Scope"]:
        """List the user's functions that any call may run, even one that a library makes."""
        found = []
        for lookup in self.lookups(call):
            for target, (_, layers) in enumerate(self.walk.objects.look_up(lookup).users):
                if not issubclass(type(layers[-1]), type):
                    self.followed.add(number)
                    found += _enter(lookup, target, self.arguments(call), self.walk, self)
                elif self.walk.follows_constructors:
                    found += self._build(Layer(lookup, target, len(layers) - 1), call, number)
        return found

    def enter_method(self, lookup: Lookup, arguments: Arguments) -> list["Scope"]:
        """Enter a method that runs with no call in the code, as a property's does."""
        self.walk.depend_on(lookup)
        targets = range(len(self.walk.objects.look_up(lookup).users))
        return [each for at in targets for each in _enter(lookup, at, arguments, self.walk, self)]

    def _build(self, layer: Layer, call: CallSite, number: int | None) -> list["Scope"]:
        """Enter the `__init__` of a class, and make an origin that stands for the new object.

        One stands for all that this call builds from the same variables. With one for each set of
        paths, a query builder would double their number at every `if`.
        """
        arguments = self.arguments(call)
        sources = {path.root for path in arguments.paths() if path.root.built_from is None}
        key = self.function, number, layer.target, frozenset(sources)
        new = Origin("", Source(layer, _unbuilt), Role.SHARED, built_from={})
        path = Path(self.walk.origins.setdefault(key, new))
        self._built.setdefault(number, []).append(path)
        scopes = self.enter_method(Lookup(path, "__init__"), arguments)
        for parameters in arguments.keywords, *[scope.parameters for scope in scopes]:
            for name, paths in parameters.items():
                known = path.root.built_from.get(name, [])
                path.root.built_from[name] = list(dict.fromkeys(known + paths))
        return scopes

    def _starts(self, root: Any) -> list[Path]:
        """Find what the root of a path stands for: a variable, a global or a call's result."""
        if type(root) is Result:
            returned = [path for each in self.callees(root.call) for path in each.returned()]
            return list(dict.fromkeys(returned + self._built.get(root.call, [])))
        if root in self._variables:
            return self._variables[root]
        shared = self.function.__globals__
        if root in self.function.__code__.co_freevars:
            role = Role.SHARED if root in _RECEIVERS else self.closure_role
            origin = Origin(root, Source(self.layer, _enclosed, root), role, is_enclosed=True)
        elif root in shared or root not in vars(builtins):
            new = Origin(root, Source(self.layer, _global, root), Role.SHARED, is_global=True)
            origin = self.walk.origins.setdefault((id(shared), root), new)
        else:
            return []
        self._variables[root] = [Path(origin)]
        return self._variables[root]


def add_new(scopes: list[Scope], more: list[Scope]) -> None:
    """Append each scope that the list does not have yet."""
    scopes += [scope for scope in dict.fromkeys(more) if scope not in scopes]


def _one_step_on(path: Path, step: Step) -> list[Path]:
    """Extend a bound path.

    An attribute of an object that the function builds is taken to be the constructor's argument
    of the same name.
    """
    built_from: dict[str, list[Path]] = path.root.built_from or {}
    name = step.name.lstrip("_") if type(step) is Attribute else ""
    if name in built_from and not (path.steps or path.wraps):
        return built_from[name]
    further = path.then(step)
    return [] if further is None else [further]


def _enter(
    lookup: Lookup, target: int, arguments: Arguments, walk: Walk, caller: Scope | None
) -> list[Scope]:
    """Make a scope for each function of the user's that one target runs, decorators included."""
    scopes = []
    owner, layers = walk.objects.look_up(lookup).users[target]
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    names: tuple[str, ...] | None = None  # Those of a decorator that has changed the signature.
    role = Role.GIVEN if lookup.path is None or lookup.path.root.role is Role.GIVEN else Role.SHARED
    # A helper that gets the transaction is a part of the function. Any other keeps its own state.
    has_the_transaction = Role.NOTHING in [path.root.role for path in arguments.paths()]
    for depth, layer in enumerate(layers):
        where = Layer(lookup, target, depth)
        if issubclass(type(layer), functools.partial):
            positional[:0] = [_given("", where, _bound, at, role) for at in range(len(layer.args))]
            keywords = {n: _given(n, where, _bound, n, role) for n in layer.keywords} | keywords
        elif type(layer) is MethodType and layer.__self__ is owner and lookup.path is not None:
            positional.insert(0, [_as_self(lookup.path, type(owner))])
        elif type(layer) is MethodType:
            positional.insert(0, _given("self", where, _instance, None, Role.SHARED))
        elif type(layer) is FunctionType and walk.objects.is_users(layer):
            if caller is not None and _repeats(layer, caller):
                break
            is_a_decorator = "__wrapped__" in vars(layer)
            is_its_own = not is_a_decorator and (caller is None or has_the_transaction)
            passed = Arguments(positional, keywords, arguments.spread)
            parameters = _bind(layer, where, passed, names)
            closure_role = role if is_its_own else Role.SHARED
            scope = Scope(layer, where, parameters, closure_role, caller, walk)
            if caller is not None:
                walk.spend(_STEPS_OF_A_SCOPE)
                # Two ways to one closure may lead to different closures in another call.
                which = where if layer.__closure__ else layer
                key = which, closure_role, *[frozenset(p) for p in _passed_to(scope, where)]
                scope = walk.entered.setdefault(key, scope)
            scopes.append(scope)
        names = names or parameters_announced_by(layer)
        if names and DROPPED_PARAMETER in names:
            index, names = names.index(DROPPED_PARAMETER), None
            del positional[index : index + 1]
    return scopes


def _passed_to(scope: Scope, where: Layer) -> list[list[Path]]:
    """List the paths of each parameter, less the defaults, which are the same for every caller."""
    each_parameter = scope.parameters.values()
    return [[p for p in paths if p.root.source.layer != where] for paths in each_parameter]


def _repeats(function: FunctionType, caller: Scope) -> bool:
    """Tell whether to stop following a recursion. The first repeat stands for all later ones."""
    scope: Scope | None = caller
    times = 0
    while scope is not None:
        times += scope.function is function
        scope = scope.caller
    return times > 1 or (times == 1 and not uses_of(function.__code__).may_change)


def _as_self(path: Path, kind: type) -> Path:
    """Return what `self` is in a method of the objects on a path."""
    is_ordinary = path.root.role is Role.GIVEN and not is_data(kind)
    return path._replace(root=path.root.as_a_receiver) if is_ordinary else path


def _bind(
    function: FunctionType, where: Layer, passed: Arguments, names: tuple[str, ...] | None
) -> dict[str, list[Path]]:
    """Match a call's arguments to the function's parameters, and add their defaults."""
    code, is_called_by_us = function.__code__, where.lookup.path is None
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    starred = parameters_of(code)[len(named) :]
    in_order = names or code.co_varnames[: code.co_argcount]
    bound = dict(zip(in_order, passed.positional, strict=False)) | passed.keywords
    others = [paths for name, paths in bound.items() if name not in named]
    others += [*passed.positional[len(in_order) :], passed.spread]
    for name in starred:
        bound[name] = [path.wrapped() for paths in others for path in paths]
    role, defaults = Role.GIVEN if is_called_by_us else Role.SHARED, defaults_of(function)
    for name in named:
        if name not in bound:
            default = _given(name, where, _default, name, role) if name in defaults else []
            bound[name] = default + passed.spread
        if not is_called_by_us:
            continue
        for path in bound[name]:
            path.root.name = name
            if name in _RECEIVERS and path.root.role is Role.GIVEN:
                path.root.role = Role.SHARED
    return {name: bound[name] for name in (*named, *starred)}


# The places in which a call or a layer holds values.


def _given(name: str, layer: Layer | None, get: Any, key: object, role: Role) -> list[Path]:
    return [Path(Origin(name, Source(layer, get, key), role))]


def _argument(call: Objects, key: int | str) -> list[Any]:
    return [(call.before + call.after)[key] if isinstance(key, int) else call.kwargs[key]]


def _cell(function: FunctionType, name: str) -> list[Any]:
    return [(function.__closure__ or ())[function.__code__.co_freevars.index(name)]]


def _enclosed(function: FunctionType, name: str) -> list[Any]:
    return gc.get_referents(*_cell(function, name))  # The cell may be empty.


def _global(function: FunctionType, name: str) -> list[Any]:
    return [function.__globals__[name]] if name in function.__globals__ else []


def _nothing(*_: object) -> list[Any]:
    return []


def _bound(partial: functools.partial[Any], key: int | str) -> list[Any]:
    return [partial.args[key] if isinstance(key, int) else partial.keywords[key]]


def _instance(method: MethodType, _: object) -> list[Any]:
    return [method.__self__]


def _default(function: FunctionType, name: str) -> list[Any]:
    return [defaults_of(function).get(name)]


def _unbuilt(kind: type, _: object) -> list[Any]:
    return [Unbuilt(kind)]
