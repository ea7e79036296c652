"""Following a function's calls into the user's other functions, within a budget and only once."""

import builtins
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from inspect import CO_VARARGS
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from ..._core.runtime import objects as peek
from ..._core.runtime.callables import defaults_of, parameters_of
from ..._core.runtime.interruptions import ignoring
from .binding import OUTERMOST, Found, Layer, Lookup, Objects, Origin, Role, Source
from .paths import ANY, DEEP, EACH, Attribute, Item, Path, Result, Step
from .scanning import IMPORT, CallSite, Spender, Uses, uses_of

T = TypeVar("T")
_RECEIVERS = "self", "cls"
# A method of one of these names is taken to be that of a built-in type, and is not looked for.
_BUILT_IN_METHODS = {name for kind in (str, dict) for name in dir(kind)} - {"update", "clear"}
_STEPS_OF_A_SCOPE, _STEPS_OF_A_LOOKUP = 10, 5
_MOST_READINGS_OF_ONE = 16


@lru_cache(maxsize=2048)
def _readings(*_key: object) -> list[tuple[Any, dict[Lookup, object]]]:
    """Return the list that keeps one function's results.

    Each comes with the answers to the lookups that it depends on, in the order of asking.
    """
    return []


def read(reader: Callable[["Walk"], T], objects: Objects) -> T:
    """Return what `reader` makes of a function's code, from the cache where possible.

    The result must hold only paths, and no scope or object of the user's.
    """
    arguments = objects.before, len(objects.args), *objects.keywords
    earlier = _readings(reader, objects.package, objects.look_up(OUTERMOST).shape, arguments)
    for result, shapes in earlier.copy():
        # This stops at the first that differs, since the later ones may then lead nowhere.
        if all(map(objects.still_finds, shapes, shapes.values())):
            return cast(T, result)
    walk = Walk(objects)
    result = reader(walk)
    earlier[:] = [(result, walk.shapes), *earlier][:_MOST_READINGS_OF_ONE]
    return result


@dataclass
class Arguments:
    """Bound paths, as they are passed to a function."""

    positional: list[list[Path]] = field(default_factory=list)
    keywords: dict[str, list[Path]] = field(default_factory=dict)
    spread: list[Path] = field(default_factory=list)  # May go to any parameter that is left.

    def paths(self) -> list[Path]:
        return [p for ps in (*self.positional, *self.keywords.values(), self.spread) for p in ps]

    def bind(self, function: Any, where: Layer, names: tuple[str, ...]) -> dict[str, list[Path]]:
        """Match the arguments to a function's parameters, and add their defaults.

        `names` has the parameters that a decorator around it takes, if those are other ones.
        """
        code, is_called_by_us = function.__code__, where.lookup.path is None
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        starred = parameters_of(code)[len(named) :]
        in_order = names or code.co_varnames[: code.co_argcount]
        bound = dict(zip(in_order, self.positional, strict=False)) | self.keywords
        others = [paths for name, paths in bound.items() if name not in named]
        others += [*self.positional[len(in_order) :], self.spread]
        bound |= {name: [path.wrapped() for paths in others for path in paths] for name in starred}
        role, defaults = Role.GIVEN if is_called_by_us else Role.SHARED, defaults_of(function)
        for name in named:
            if name not in bound:
                default = _given(name, where, defaults_of, name, role) if name in defaults else []
                bound[name] = default + self.spread
            for path in bound[name] if is_called_by_us else ():
                path.root.name = name
                if name in _RECEIVERS and path.root.role is Role.GIVEN:
                    path.root.role = Role.SHARED
        return {name: bound[name] for name in (*named, *starred)}


class Walk(Spender):
    """One reading of a function and of its helpers: the budget, and what its scopes share."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.shapes: dict[Lookup, object] = {}
        # Without this, helpers that call each other would be entered once for each way to them.
        self.entered: dict[object, Scope] = {}
        self.origins: dict[object, Origin] = {}  # Of globals, and of objects yet to be built.
        # Following constructors finds more, but too loosely to refuse a first attempt on.
        self.follows_constructors = False
        self.guesses = False  # Whether to follow `getattr` and local imports.
        self.could_guess = False  # True once the code turns out to have one of those.
        self._scanned: set[int] = set()
        self.arguments = _bound_in(objects, None, Role.GIVEN)
        txn = _given("txn", None, lambda _: {}, None, Role.NOTHING)
        self.arguments.positional.insert(objects.before, txn)

    def scan(self, code: CodeType) -> Uses:
        """Scan a function. A cached scan is charged in full, so that no answer varies."""
        uses = uses_of(code)
        self.spend(0 if id(code) in self._scanned else uses.steps)
        self._scanned.add(id(code))
        return uses

    def look_up(self, lookup: Lookup) -> Found:
        """Find the callables of a call site, and make the reading depend on the answer."""
        self.spend(0 if lookup in self.shapes else _STEPS_OF_A_LOOKUP)
        found = self.objects.look_up(lookup)
        self.shapes[lookup] = found.shape
        return found

    def outermost(self, arguments: Arguments | None = None) -> list["Scope"]:
        """Enter the outermost function and its decorators. That reads no code yet."""
        is_the_users, first = self.objects.look_up(OUTERMOST).users, Layer(OUTERMOST, 0)
        return _enter(first, arguments or self.arguments, self, None) if is_the_users else []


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
        # The functions through which the outermost one gets here, and then this one.
        self.line: list[object] = [*(self.caller.line if self.caller else ()), self.function]
        self._variables: dict[Any, list[Path]] = dict(self.parameters)
        self._answers: dict[object, list[Any]] = {}

    @cached_property
    def uses(self) -> Uses:
        return self.walk.scan(self.function.__code__)

    @cached_property
    def cells(self) -> dict[str, Path]:
        """Map the names in the closure to the paths of their cells, not of their values."""
        names, role = self.function.__code__.co_freevars, self.closure_role
        return {name: _given(name, self.layer, peek.cells_of, name, role)[0] for name in names}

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
        return self._once("return", lambda: self.bound(self.uses.returns))

    def receivers(self, call: CallSite) -> list[tuple[Path, str]]:
        """List what a call may be made on, each with the name of the method, or else with none."""
        found = []
        for path in [path for path in self.bound(call.target) if not path.wraps]:
            last = path.steps[-1] if path.steps else None
            name = "" if call.method or last == DEEP else getattr(last, "name", "")
            found.append((path.first(-1), name) if name else (path, call.method))
        return found

    def lookups(self, call: CallSite) -> dict[Lookup, Found]:
        """Look up what a call may run."""
        is_on_super = call.is_on_super and "__class__" in self.cells
        [after] = self._starts("__class__") if is_on_super else [None]
        lookups = [
            Lookup(path, method, after)
            for path, method in self.receivers(call)
            if path.root.role is not Role.NOTHING and (call.names or "?" not in method)
            if method not in _BUILT_IN_METHODS or EACH not in path.steps
        ]
        return {lookup: self.walk.look_up(lookup) for lookup in lookups}

    def arguments(self, call: CallSite) -> Arguments:
        keywords = {name: self.bound(each) for name, each in call.keywords.items()}
        return Arguments(list(map(self.bound, call.args)), keywords, self.bound(call.spread))

    def callees(self, number: int) -> list["Scope"]:
        """List the user's functions that the numbered call may run."""
        call = self.uses.calls.get(number)
        return self._once(number, lambda: self.callees_of(call, number) if call else [])

    def callees_of(self, call: CallSite, number: int = -1) -> list["Scope"]:
        """List the user's functions that any call may run, even one that a library makes."""
        scopes = []
        self.walk.could_guess |= bool(call.sought)
        self._variables[Result(number)] = self.bound(call.sought if self.walk.guesses else ())
        for lookup, found in self.lookups(call).items():
            scopes += self.enter(lookup, self.arguments(call)) if found.users else []
            for index, kind in enumerate(found.classes if self.walk.follows_constructors else ()):
                new = Origin("", Source(None, partial(_classes, lookup), index), Role.BUILT)
                scopes += self._build(new, (number, id(kind)), self.arguments(call))
        return scopes

    def enter(self, lookup: Lookup, arguments: Arguments | None = None) -> list["Scope"]:
        """Enter the user's functions that a lookup finds, such as a property's getter."""
        firsts = [Layer(lookup, at) for at in range(len(self.walk.look_up(lookup).users))]
        return [s for one in firsts for s in _enter(one, arguments or Arguments(), self.walk, self)]

    def _once(self, question: object, work_out: Callable[[], list[T]]) -> list[T]:
        """Work an answer out once for each reading. One that depends on itself finds it empty."""
        if (key := (question, self.walk.guesses)) not in self._answers:
            self._answers[key] = []
            self._answers[key] = work_out()
        return self._answers[key]

    def _build(self, new: Origin, call: tuple[int, int], arguments: Arguments) -> list["Scope"]:
        """Enter the `__init__` of a class, with `new` as the origin of the object that it builds.

        `call` has the number of the call and the id of the class. One origin stands for all that it
        builds from the same variables. With one for each set of paths, a query builder would double
        their number at every `if`.
        """
        roots = frozenset([p.root for p in arguments.paths() if p.root.role is not Role.BUILT])
        origin = self.walk.origins.setdefault((self.function, call, roots), new)
        self._variables[Result(call[0])].append(Path(origin))
        scopes = self.enter(Lookup(Path(origin), "__init__"), arguments)
        kept = [(store.part[0], s.bound(store.value)) for s in scopes for store in s.uses.stores]
        named = [pair for scope in scopes for pair in scope.parameters.items()]
        for name, paths in *kept, *named, *arguments.keywords.items():
            origin.built_from.setdefault(str(name).lstrip("_"), {}).update(dict.fromkeys(paths))
        return scopes

    def _starts(self, root: Any) -> list[Path]:
        """Find what the root of a path stands for: a variable, a global or a call's result."""
        if type(root) is Result:
            returned = [path for each in self.callees(root.call) for path in each.returned()]
            return returned + self._variables.get(root, [])
        self.walk.could_guess |= IMPORT in root
        if root in self._variables or (IMPORT in root and not self.walk.guesses):
            return self._variables.get(root, [])
        shared = self.function.__globals__
        if root in self.function.__code__.co_freevars:
            role = Role.SHARED if root in _RECEIVERS else self.closure_role
            origin = Origin(root, Source(self.layer, peek.closure_of, root), role, is_enclosed=True)
        elif root in shared or root not in vars(builtins):
            source = Source(self.layer, partial(_globals, root), root)
            new = Origin(root.removeprefix(IMPORT), source, Role.SHARED, is_global=True)
            origin = self.walk.origins.setdefault((id(shared), root), new)
        else:
            return []
        return self._variables.setdefault(root, [Path(origin)])


def _one_step_on(path: Path, step: Step) -> list[Path]:
    """Extend a bound path. A built object's attribute is taken to be the argument of that name."""
    is_of_the_root = type(step) is Attribute and not (path.steps or path.wraps)
    passed = is_of_the_root and path.root.built_from.get(str(step[0]).lstrip("_"))
    return list(passed or filter(None, [path.then(step)]))


def _enter(first: Layer, arguments: Arguments, walk: Walk, caller: Scope | None) -> list[Scope]:
    """Make a scope for each function of the user's that a target runs, from its first layer on."""
    scopes, lookup = [], first.lookup
    owner, layers, shape = walk.objects.look_up(lookup).users[first.target]
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    names: tuple[str, ...] = ()  # Those of a decorator that has changed the signature.
    role = Role.GIVEN if lookup.path is None or lookup.path.root.role is Role.GIVEN else Role.SHARED
    # A helper that gets the transaction is a part of the function. Any other keeps its own state.
    is_its_own = caller is None or Role.NOTHING in [path.root.role for path in arguments.paths()]
    for depth, (is_the_users, announced, *_) in enumerate(shape):
        layer, where = layers[depth], first._replace(depth=depth)
        if issubclass(type(layer), partial):
            bound = _bound_in(layer, where, role)
            positional, keywords = bound.positional + positional, bound.keywords | keywords
        elif type(layer) is MethodType and layer.__self__ is owner and lookup.path is not None:
            positional.insert(0, [_as_self(lookup.path, type(owner))])
        elif type(layer) is MethodType:
            positional.insert(0, _given("self", where, lambda m: {0: m.__self__}, 0, Role.SHARED))
        elif is_the_users:
            code = layer.__code__
            has_room = len(positional) <= code.co_argcount or code.co_flags & CO_VARARGS
            if ("?" in lookup.method and not has_room) or (caller and caller.line.count(layer) > 1):
                break
            parameters = Arguments(positional, keywords, arguments.spread).bind(layer, where, names)
            if caller and layer in caller.line:  # The first repeat stands for all later ones.
                parameters = {n: [p.and_below() for p in paths] for n, paths in parameters.items()}
            # A decorator's closure serves every call.
            closure_role = role if is_its_own and "__wrapped__" not in vars(layer) else Role.SHARED
            scope = Scope(layer, where, parameters, closure_role, caller, walk)
            if caller is not None:
                walk.spend(_STEPS_OF_A_SCOPE)
                # Two ways to one closure may lead to different closures in another call.
                which = where if layer.__closure__ else layer
                key = which, closure_role, *[_passed(paths, where) for paths in parameters.values()]
                scope = walk.entered.setdefault(key, scope)
            scopes.append(scope)
        names = names or announced
        if peek.DROPPED_PARAMETER in names:
            index, names = names.index(peek.DROPPED_PARAMETER), ()
            del positional[index : index + 1]
    return scopes


def _passed(paths: list[Path], where: Layer) -> frozenset[Path]:
    """Leave the default out of a parameter's paths, since it is the same for every caller."""
    return frozenset([path for path in paths if path.root.source.layer != where])


def _as_self(path: Path, kind: type) -> Path:
    """Return what `self` is in a method of the objects on a path."""
    is_ordinary = path.root.role is Role.GIVEN and not peek.is_data(kind)
    return path._replace(root=path.root.as_a_receiver) if is_ordinary else path


# The places in which a call or a layer holds values.


def _given(name: str, layer: Layer | None, get: Any, key: object, role: Role) -> list[Path]:
    return [Path(Origin(name, Source(layer, get, key), role))]


def _bound_in(holder: Any, layer: Layer | None, role: Role) -> Arguments:
    """Make the paths of the arguments that a call or a partial holds."""
    positional = [_given("", layer, _arguments, at, role) for at in range(len(holder.args))]
    keywords = {name: _given(name, layer, _arguments, name, role) for name in holder.keywords}
    return Arguments(positional, keywords)


def _arguments(holder: Any) -> dict[object, Any]:
    return {**dict(enumerate(holder.args)), **holder.keywords}


def _globals(root: str, function: FunctionType) -> dict[str, Any]:
    """Return a function's globals. For an `IMPORT`, return only that module."""
    if root.startswith(IMPORT):
        with ignoring(ImportError):
            name = resolve_name(root.removeprefix(IMPORT), function.__globals__.get("__package__"))
            return {root: sys.modules.get(name)}
    return function.__globals__


def _classes(lookup: Lookup, objects: Objects) -> dict[int, type]:
    return dict(enumerate(objects.look_up(lookup).classes))
