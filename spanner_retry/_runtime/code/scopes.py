"""Putting real objects behind the paths of a function, and of the user's functions that it calls.

A variable is bound to paths from an `Origin`, and not to the objects at their ends. So a large
argument costs nothing until someone asks for a part of it.
"""

import enum
import functools
import gc
import importlib.util
import itertools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from ..callables import cached_by_class, is_defined_by_a_library, is_library_file, package_of
from ..interruptions import ignoring
from .paths import (
    ANY,
    DEEP,
    EACH,
    MISSING,
    SAMPLE,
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
)
from .scanning import IMPORT, CallSite, parameters_of, uses_of

DROPPED_PARAMETER = "_connection"  # A wrapper of ours takes it, and does not pass it on.
SCALARS = {type(None), bool, int, float, str, bytes}
_RECEIVERS = "self", "cls"
_MOST_THOROUGH_SCOPES = 200
_MOST_LAYERS = 20  # Of partials and decorators. A mock makes up as many as it is asked for.
# A method of one of these names is taken to be that of a built-in type, and is not looked for.
_BUILT_IN_METHODS = {name for kind in (str, dict) for name in dir(kind)} - {"update", "clear"}
_BUILT_IN_METHODS.add("__aiter__")


class Role(enum.Enum):
    GIVEN = enum.auto()  # An argument, or a variable of the closure.
    SHARED = enum.auto()  # `self`, a global, or what a helper keeps for itself.
    RECEIVER = enum.auto()  # A record that was given, as one of its own methods sees it.
    NOTHING = enum.auto()  # The transaction, which has nothing to put back.


@dataclass(eq=False)
class Origin:
    """The root of a bound path. `name` is what a message calls it."""

    name: str
    values: list[Any]
    role: Role = Role.GIVEN
    is_enclosed: bool = False  # Whether it is a variable of a closure.
    is_global: bool = False
    is_built: bool = False  # Whether it only stands for an object that the function will build.
    kept: dict[Step, list[Path]] = field(default_factory=dict)  # By that object's `__init__`.
    _reached: dict[tuple[object, ...], list[Any]] = field(default_factory=dict)

    @property
    def top(self) -> object:
        """The value of the variable."""
        return self.values[0] if self.values else MISSING

    def at(self, steps: tuple[Step, ...]) -> list[Any]:
        """All the objects at the end of those steps."""
        return self._follow(steps, "all")

    def sample(self, steps: tuple[Step, ...]) -> list[Any]:
        """The same, but only a few of the items from among which the code picks one."""
        return self._follow(steps, "sample")

    def some_at(self, steps: tuple[Step, ...]) -> list[Any]:
        """Only a few items of any container."""
        return self._follow(steps, "some")

    def _follow(self, steps: tuple[Step, ...], how_many: str) -> list[Any]:
        """Follow the steps, and remember the answer, since many paths begin alike."""
        if not steps:
            return self.values
        found = self._reached.get((steps, how_many))
        if found is None:
            owners, step = self._follow(steps[:-1], how_many), steps[-1]
            is_whole = how_many == "all" or (how_many == "sample" and step == EACH)
            found = follow(
                owners[:SAMPLE] if how_many == "some" else owners,
                step,
                None if is_whole else SAMPLE,
            )
            if type(step) is Attribute and len(found) < len(owners):
                found += _through_properties(owners, step.name)
            self._reached[steps, how_many] = found
        return found


def _through_properties(owners: list[Any], name: str) -> list[Any]:
    """What a property returns, if that is something which its object already holds."""
    found = []
    for kind in set(map(type, owners)):
        getter = getattr(attribute_of(kind, name), "fget", None)
        if type(getter) is FunctionType and getter.__code__.co_argcount:
            for path in uses_of(getter.__code__).returns:
                if path.root == getter.__code__.co_varnames[0] and not path.wraps:
                    values = [each for each in owners if type(each) is kind]
                    for step in path.steps:
                        values = follow(values, step)
                    found += values
    return found


def _one_of_each_class(path: Path) -> list[Any]:
    """Pick an object of each class on a bound path, and each function that differs."""
    values: list[Any] = path.root.sample(path.steps)
    if len(values) < 2:
        return values
    samples: dict[object, Any] = dict(zip(map(type, values), values, strict=True))
    if samples.pop(FunctionType, None) is not None:
        samples |= {id(each.__code__): each for each in values if type(each) is FunctionType}
    return list(samples.values())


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


@dataclass
class Walk:
    """What the scopes below one function share."""

    package: str = ""  # The user's, which may be installed like any library.
    # Whether to follow constructors, `getattr` and imports too. That finds more that may change,
    # but the answer is too loose to refuse a first attempt on.
    is_thorough: bool = False
    # Without this, helpers that call each other would be entered once for each way to them.
    entered: dict[object, "Scope"] = field(default_factory=dict)
    stand_ins: dict[object, Origin] = field(default_factory=dict)  # For objects yet to be built.


class Scope:
    """One function of the user's, with what it may be passed."""

    def __init__(
        self,
        function: FunctionType,
        parameters: dict[str, list[Path]],
        closure_role: Role,
        caller: "Scope | None",
        walk: Walk,
    ) -> None:
        self.function = function
        self.uses = uses_of(function.__code__)
        self.cells: dict[str, CellType] = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self.closure_role = closure_role
        self.caller = caller
        self.depth: int = 0 if caller is None else caller.depth + 1
        self.followed: set[int | None] = set()  # The calls that were found to be of user's code.
        self.constructions: set[int | None] = set()  # Those that are of a class of the user's.
        self.walk = walk
        # A library's own view, such as Django's admin, would lead through all of that library.
        is_near = len(walk.entered) < _MOST_THOROUGH_SCOPES
        is_installed = is_library_file(function.__code__.co_filename)
        self.is_thorough = walk.is_thorough and is_near and not (is_installed and self.depth)
        self._returned: list[Path] | None = None
        self._parameters = set(parameters)
        self._variables = parameters
        self._callees: dict[int, list[Scope]] = {}
        self._built: dict[int | None, list[Path]] = {}  # The objects that calls of classes make.

    def bound(self, paths: Iterable[Path]) -> list[Path]:
        """Bind paths of the code, so that each starts from an `Origin`."""
        found = []
        for path in paths:
            ends = self._starts(path.root)
            for step in map(self.bound_step, path.steps):
                ends = [further for end in ends for further in _one_step_on(end, step)]
            found += [end.wrapped(path.wraps) for end in ends] if path.wraps else ends
        return _distinct(found)

    def returned(self) -> list[Path]:
        """What the function may return."""
        if self._returned is None:
            self._returned = []  # Set first: it may return its own result.
            self._returned = self.bound(self.uses.returns)
        return self._returned

    def inert_parameters(self) -> set[object]:
        """List those that hold only a transaction, a number or text, which cannot change."""
        names = set[object]()
        for name, paths in self._variables.items():
            if len(paths) == 1 and not paths[0].steps:
                origin = paths[0].root
                if origin.role is Role.NOTHING or set(map(type, origin.values)) <= SCALARS:
                    names.add(name)
        return names

    def is_global(self, root: object) -> bool:
        """Whether it is a global or a builtin."""
        return type(root) is str and root not in self.cells and root not in self._parameters

    def bound_step(self, step: Step) -> Step:
        """Fill in the key of an item, if the variable that holds it has just one value."""
        if type(step) is not Item or step.variable is None:
            return step
        keys = self._starts(step.variable)
        if len(keys) != 1 or keys[0].steps or keys[0].wraps:
            return ANY
        values = keys[0].root.values
        return Item.under(values[0]) if len(values) == 1 else ANY

    def receivers(self, call: CallSite) -> list[tuple[Path, str]]:
        """What a call may be made on, each with the name of the method, or else with none."""
        found = []
        for path in self.bound(call.target):
            last = path.steps[-1] if path.steps else None
            if path.wraps:
                continue
            if not call.method and type(last) is Attribute and last != DEEP:
                found.append((Path(path.root, path.steps[:-1]), last.name))
            else:
                found.append((path, call.method))
        return found

    def targets(self, call: CallSite) -> list[tuple[Any, Path]]:
        """The callables that a call may be of, each with the path by which it was found."""
        after = self._defining_class() if call.is_on_super else None
        found = self._chosen_by_name(call) if self.is_thorough else []
        for path, method in self.receivers(call):
            if not method:
                found += [(each, path) for each in _one_of_each_class(path)]
            elif method not in _BUILT_IN_METHODS or EACH not in path.steps:
                owners = _one_of_each_class(path)
                found += [(attribute_of(each, method, after), path) for each in owners]
        return [(target, path) for target, path in found if target is not MISSING]

    def arguments(self, call: CallSite) -> Arguments:
        return Arguments(
            [self.bound(each) for each in call.args],
            {name: self.bound(each) for name, each in call.keywords.items()},
            self.bound(call.spread),
        )

    def callees(self, number: int) -> list["Scope"]:
        """The user's functions that the call with that number may run."""
        if number not in self._callees:
            self._callees[number] = []  # Set first: its arguments may be its own result.
            call = self.uses.calls.get(number)
            if call is not None:
                self._callees[number] = self._enter(call, number)
        return self._callees[number]

    def callees_of(self, call: CallSite) -> list["Scope"]:
        """The same for a call that a library or Python makes for the function."""
        return self._enter(call, None)

    def _enter(self, call: CallSite, number: int | None) -> list["Scope"]:
        found = []
        for target, path in self.targets(call):
            if _layers(target, self.walk.package):
                self.followed.add(number)
                found += enter(target, self.arguments(call), self.walk, path, self)
            elif self.is_thorough and _is_a_users_class(target, self.walk.package):
                self.constructions.add(number)
                found += self._build(target, call, number)
        return found

    def _build(self, kind: type, call: CallSite, number: int | None) -> list["Scope"]:
        """Enter the `__init__` of a class, and let a bare instance stand for the result.

        One instance stands for all that this call builds from the same objects. With one for each
        set of paths, a query builder would double their number at every `if`.
        """
        if not _can_be_built_bare(kind):
            return []
        arguments = self.arguments(call)
        sources = {id(path.root.top) for path in arguments.paths() if not path.root.is_built}
        key = kind, self.function, number, frozenset(sources)
        if key not in self.walk.stand_ins:
            bare: list[object] = [object.__new__(kind)]
            self.walk.stand_ins[key] = Origin(kind.__name__, bare, Role.SHARED, is_built=True)
        origin = self.walk.stand_ins[key]
        self._built.setdefault(number, []).append(Path(origin))
        scopes = enter(
            attribute_of(origin.top, "__init__"), arguments, self.walk, Path(origin), self
        )
        _note_what_is_kept(origin, scopes)
        return scopes

    def _defining_class(self) -> object:
        """The class in whose body the function stands. Python gives it a cell for `super()`."""
        return next(iter(gc.get_referents(self.cells.get("__class__"))), None)

    def _chosen_by_name(self, call: CallSite) -> list[tuple[Any, Path]]:
        """The methods that `getattr(owner, "on_" + kind)(...)` may call.

        Those are the ones whose name starts with a string of the function's, or else all.
        """
        found = []
        for target in [] if call.method else call.target:
            lookup = self.uses.calls.get(target.root.call) if type(target.root) is Result else None
            if lookup is None or lookup.names != {"getattr"} or not lookup.args or target.steps:
                continue
            constants = self.function.__code__.co_consts
            starts = tuple(each for each in constants if each and type(each) is str)
            for path in self.bound(lookup.args[0]):
                for owner in _one_of_each_class(path):
                    names = _method_names(type(owner))
                    likely = [name for name in names if name.startswith(starts)] or names
                    found += [(attribute_of(owner, name), path) for name in likely]
        return found

    def _starts(self, root: Any) -> list[Path]:
        """Find what the root of a path stands for: a variable, a global or a call's result."""
        if type(root) is Result:
            scopes = self.callees(root.call)
            returned = [path for each in scopes for path in each.returned()]
            return _distinct(returned + self._built.get(root.call, []))
        if root not in self._variables:
            origin = Origin(root, [], Role.SHARED, is_enclosed=root in self.cells)
            if origin.is_enclosed:
                origin.role = Role.SHARED if root in _RECEIVERS else self.closure_role
                origin.values = gc.get_referents(self.cells[root])  # It may be empty.
            elif root in self.function.__globals__:
                origin.values, origin.is_global = [self.function.__globals__[root]], True
            elif root.startswith(IMPORT) and self.is_thorough:
                origin.name = root.removeprefix(IMPORT)
                origin.values, origin.is_global = self._imported(origin.name), True
            self._variables[root] = [Path(origin)] if origin.values else []
        return self._variables[root]

    def _imported(self, name: str) -> list[Any]:
        """The module of that name, unless the function has yet to import it for the first time."""
        with ignoring(ImportError, KeyError):
            package = self.function.__globals__.get("__package__")
            return [sys.modules[importlib.util.resolve_name(name, package)]]
        return []


def add_new(scopes: list[Scope], more: list[Scope]) -> None:
    """Add to a list of scopes those that it lacks."""
    scopes += [scope for scope in dict.fromkeys(more) if scope not in scopes]


def _note_what_is_kept(origin: Origin, inits: list[Scope]) -> None:
    """Fill in `origin.kept` from its `__init__`, and from those of the bases that it calls."""
    scopes = list(inits)
    for scope in scopes:
        for number, call in scope.uses.calls.items():
            if call.method == "__init__":
                add_new(scopes, scope.callees(number))
        for owner, step, value in scope.uses.kept:
            if id(origin.top) in [id(path.root.top) for path in scope.bound([owner])]:
                origin.kept[step] = _distinct([*origin.kept.get(step, []), *scope.bound([value])])


def _key(path: Path) -> object:
    """What is equal for two bound paths that mean the same."""
    origin = path.root
    return id(origin.top), origin.name, origin.role, path.steps, path.wraps


def _keys(paths: list[Path]) -> frozenset[object]:
    return frozenset(map(_key, paths))


def _distinct(paths: list[Path]) -> list[Path]:
    return list({_key(path): path for path in paths}.values()) if len(paths) > 1 else paths


def _one_step_on(path: Path, step: Step) -> list[Path]:
    """Extend a bound path. An attribute of an object that the function builds is what it kept."""
    if path.root.kept and not (path.steps or path.wraps) and step in path.root.kept:
        kept: list[Path] = path.root.kept[step]
        return kept
    further = path.then(step)
    return [] if further is None else [further]


def _is_a_users_class(target: Any, package: str) -> bool:
    if not issubclass(type(target), type) or type(target).__hash__ is None:
        return False
    return package_of(target) == package or not _is_a_librarys(target)


_is_a_librarys = cached_by_class(is_defined_by_a_library)


@cached_by_class
def _can_be_built_bare(kind: type) -> bool:
    """Whether there can be an empty instance, for which none of the class's code runs."""
    if attribute_of(kind, "__del__") is MISSING:
        with ignoring(TypeError):  # It is abstract, or extends a built-in type.
            return object.__new__(kind) is not None
    return False


@cached_by_class
def _method_names(kind: type) -> list[str]:
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    return sorted(
        {name for name, each in members if type(each) is FunctionType and name[:2] != "__"}
    )


def enter(
    target: Any,
    arguments: Arguments,
    walk: Walk,
    found_at: Path | None = None,
    caller: Scope | None = None,
) -> list[Scope]:
    """A scope for each function of the user's that calling `target` runs, decorators included.

    `found_at` is the path by which a caller reached it.
    """
    scopes = []
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    names: list[str] | None = None  # Those of a decorator that has changed the signature.
    is_given = found_at is None or found_at.root.role is Role.GIVEN
    role = Role.GIVEN if is_given else Role.SHARED
    # A helper that gets the transaction is a part of the function. Any other keeps its own state.
    has_the_transaction = Role.NOTHING in [path.root.role for path in arguments.paths()]
    for layer in _layers(target, walk.package):
        if issubclass(type(layer), functools.partial):
            positional[:0] = [given("", each, role) for each in layer.args]
            keywords = {n: given(n, each, role) for n, each in layer.keywords.items()} | keywords
        elif type(layer) is MethodType:
            positional.insert(0, _receiver(layer.__self__, found_at))
        elif type(layer) is FunctionType and _is_users(layer, walk.package):
            if caller is not None and _repeats(layer, caller):
                break
            is_a_decorator = "__wrapped__" in vars(layer)
            is_its_own = not is_a_decorator and (caller is None or has_the_transaction)
            passed = Arguments(positional, keywords, arguments.spread)
            parameters = _bind(layer, passed, names, is_called_by_us=caller is None)
            closure_role = role if is_its_own else Role.SHARED
            scopes.append(_scope_for(layer, parameters, closure_role, caller, walk))
        signature = namespace_of(layer).get("__signature__")
        if names is None and signature:
            names = list(signature.parameters)
            if DROPPED_PARAMETER in names:
                place = names.index(DROPPED_PARAMETER)
                del positional[place : place + 1]
                names = None
    return scopes


def _scope_for(
    function: FunctionType,
    parameters: dict[str, list[Path]],
    closure_role: Role,
    caller: Scope | None,
    walk: Walk,
) -> Scope:
    """Make a scope, unless that function has been entered with those arguments already."""
    if caller is None:
        return Scope(function, parameters, closure_role, None, walk)
    key = function, closure_role, *map(_keys, parameters.values())
    if key not in walk.entered:
        distinct = {name: _distinct(paths) for name, paths in parameters.items()}
        walk.entered[key] = Scope(function, distinct, closure_role, caller, walk)
    return walk.entered[key]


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
        elif "__wrapped__" in namespace_of(target):
            target = namespace_of(target)["__wrapped__"]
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
    if found_at is None or id(instance) not in map(id, found_at.root.sample(found_at.steps)):
        return given("self", instance, Role.SHARED)  # It came with a method that was bound to it.
    origin, kind = found_at.root, type(instance)
    role = origin.role
    if role is Role.GIVEN and not container_base(kind):
        role = Role.RECEIVER if is_record(kind) else Role.SHARED
    return [replace(found_at, root=replace(origin, role=role))]


def _bind(
    function: FunctionType, passed: Arguments, names: list[str] | None, *, is_called_by_us: bool
) -> dict[str, list[Path]]:
    """Match a call's arguments to the function's parameters, and add their defaults."""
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
        if not is_called_by_us:
            continue
        for path in bound[name]:
            path.root.name = name
            if name in _RECEIVERS and path.root.role is Role.GIVEN:
                path.root.role = Role.SHARED
    return {name: bound[name] for name in (*named, *starred)}
