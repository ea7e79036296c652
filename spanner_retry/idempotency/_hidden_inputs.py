"""Finding the inputs of a keyed function that its arguments do not show.

A fingerprint covers the arguments. If the user is in the closure or in `self`, two users who send
one key would be taken for one request. We cannot put such a value into the fingerprint either: it
may be a request's id, which differs for an honest repeat. So the function is refused.
"""

import enum
import functools
from collections.abc import Callable, Set
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from uuid import UUID

from .._core.runtime import objects as peek
from .._core.runtime.callables import class_names, defaults_of, is_defined_by_a_library
from .._core.runtime.objects import MISSING, container_base, fields_of, is_record
from .._rerun.code import scanning
from .._rerun.code.binding import Lookup, Objects, Origin, Role
from .._rerun.code.paths import DEEP, SAMPLE, Attribute, Item, Path, Step
from .._rerun.code.scanning import CallSite, How, OverBudget, Unreadable, Uses
from .._rerun.code.scopes import Scope, Walk
from .._rerun.frameworks import is_an_instance, note_for

_SCALARS = str, bytes, Number, UUID, date, time, timedelta, enum.Enum, PurePath
_REQUESTS = {
    "django.HttpRequest",
    "rest_framework.Request",
    "werkzeug.Request",
    "starlette.Request",
}
_FILLS = scanning.CHANGING_METHODS - scanning.TAKING_METHODS | {"clear"}
_NAMESPACE = Attribute("__dict__")
_SEES_NO_ATTRIBUTE = {"isinstance", "type", "id", "super", "hasattr", "setattr"}
_SHOWS = {"str", "repr", "format", "print", "debug", "info", "warning", "error", "exception"}
_WAYS_TO_SHOW = "__str__", "__repr__", "__format__"
_Location = tuple[str, tuple[Step, ...]]  # A variable's name, and the steps from it.
_IsOwn = Callable[[Path, object], bool]
_DEEPEST = 4  # How far calls are followed, and how far a container is looked into.


class Inputs:
    """What a keyed function and its helpers read and write, besides their arguments.

    It is read from a `Walk` of the function with only those arguments that come before `txn`.
    """

    def __init__(self, walk: Walk) -> None:
        self.is_readable = True
        self.passes_all_to: list[tuple[Path, str]] = []  # Pairs of a receiver and a method's name.
        self._reads: list[Path] = []
        self._names = {"self"}
        self._wholes: list[tuple[Path, bool]] = []  # Uses of all of `self`. True if only shown.
        self._defaults: set[str] = set()  # A lambda's default counts unless it is overridden.
        # The next three list what the function writes to. A counter or a memo is no input.
        self._assigned: list[Path] = []
        self._filled: list[Path] = []  # The containers that the function adds to.
        self._keys: list[tuple[Path, object]] = []  # The constant keys that it sets in each dict.
        scopes = walk.outermost()
        try:
            for scope in scopes:
                self._read(scope)
                if len(scope.line) <= _DEEPEST and not _is_anothers_method(scope):
                    called = [each for number in scope.uses.calls for each in scope.callees(number)]
                    found = dict.fromkeys(called + _properties_read_by(scope))
                    scopes += [each for each in found if each not in scopes]
        except Unreadable as error:  # Like the depth, the budget leaves out only distant helpers.
            self.is_readable = isinstance(error, OverBudget)

    def hidden_one(self, objects: Objects, arguments: Set[str]) -> str | None:
        """Name a variable from which the function reads a plain value, if there is one."""
        names = self._names | (self._defaults - arguments)
        reads = [path for path in self._reads if path.root.name in names]
        for path, is_only_shown in self._wholes:
            if not is_only_shown or _shows_its_fields(type(objects.top(path))):
                reads += [Path(path.root, (Attribute(n),)) for n in fields_of(objects.top(path))]
        is_own = self._own_writes(objects)
        return next(filter(None, [_plain_value_on(path, objects, is_own) for path in reads]), None)

    def _own_writes(self, objects: Objects) -> _IsOwn:
        """Build a test of whether the function itself may have put a value at a location."""
        assigned = {_location_of(path, objects) for path in self._assigned}
        filled = {_location_of(path, objects) for path in self._filled}
        keys: dict[_Location, set[object]] = {}
        for path, key in self._keys:
            keys.setdefault(_location_of(path, objects), set()).add(key)

        def is_own(path: Path, value: object) -> bool:
            location = _location_of(path, objects)
            if type(value) is dict and location in keys and value.keys() <= keys[location]:
                return True
            is_a_container = container_base(type(value)) is not None
            return location in assigned or (location in filled and is_a_container)

        return is_own

    def _read(self, scope: Scope) -> None:
        """Record one function's reads, its writes, and the calls that get all of its arguments."""
        captured, defaults = _captured_names(scope)
        self._names.update(captured)
        self._defaults.update(defaults)
        reads = scope.bound(map(Path, captured + defaults))
        # Nested functions, such as hooks, count too, for the variables that they close over.
        inner = [each for each in scope.function.__code__.co_consts if type(each) is CodeType]
        for code in scope.function.__code__, *inner:
            uses, is_inner = scope.walk.scan(code), code is not scope.function.__code__
            own = [path for path in _reads(uses) if not is_inner or path.root in code.co_freevars]
            if _is_anothers_method(scope):
                own = [path for path in own if path.root != "self"]
            reads += scope.bound(own)
            self._note_changes(scope, uses)
        self._note_wholes(scope)
        self._reads += [path for path in dict.fromkeys(reads) if not path.root.is_global]
        if "__wrapped__" not in vars(scope.function):  # A wrapper has its callee's name already.
            calls = [call for call in scope.uses.calls.values() if _passes_all_on(scope, call)]
            self.passes_all_to += [each for call in calls for each in scope.receivers(call)]

    def _note_wholes(self, scope: Scope) -> None:
        """Record each use of `self` by code that we do not read, which may see any attribute."""
        uses = [(path, True) for path in scope.uses.formatted]
        uses += [(p.first(-1), False) for p in scope.uses.loads if p.steps[-1:] == (_NAMESPACE,)]
        for call in scope.uses.calls.values():
            is_read = any([answer.users for answer in scope.lookups(call).values()])
            if not is_read and call.names.isdisjoint(_SEES_NO_ATTRIBUTE):
                uses += [(path, call.names <= _SHOWS) for path in call.passed]
        for used, is_only_shown in uses:
            bound = [path for path in scope.bound([used]) if path.root.name == "self"]
            self._wholes += [(path.first(0), is_only_shown) for path in bound if not path.steps]

    def _note_changes(self, scope: Scope, uses: Uses) -> None:
        """Record the variables that one function assigns, and the containers that it fills."""
        assigned = list(map(Path, uses.assigned))
        filled = [p for call in uses.calls.values() if call.method in _FILLS for p in call.target]
        # A method that is only loaded counts too, as in `after_commit(results.append, x)`.
        filled += [p.first(-1) for p in uses.loads if getattr(p.steps[-1], "name", None) in _FILLS]
        for owner, step, *_ in [store for store in uses.stores if store.how is not How.DELETES]:
            if type(step) is Attribute:
                assigned.append(Path(owner.root, (*owner.steps, step)))
            elif getattr(step, "key", MISSING) is MISSING:
                filled.append(owner)
            else:
                self._keys += [(path, getattr(step, "key", None)) for path in scope.bound([owner])]
        self._assigned += scope.bound(assigned)
        self._filled += scope.bound(filled)


def _shows_its_fields(kind: type) -> bool:
    return any([peek.member_of(kind, name) is not getattr(object, name) for name in _WAYS_TO_SHOW])


def _location_of(path: Path, objects: Objects) -> _Location:
    return path.root.name, tuple(map(objects.with_its_key, path.steps))


def _passes_all_on(scope: Scope, call: CallSite) -> bool:
    """Tell whether a call gets the transaction, and as many arguments as the function has."""
    code = scope.function.__code__
    count = code.co_argcount - (code.co_varnames[:1] == ("self",))
    has_all = call.spread or len(call.args) + len(call.keywords) >= count
    return bool(has_all) and Role.NOTHING in [p.root.role for p in scope.arguments(call).paths()]


def _is_anothers_method(scope: Scope) -> bool:
    """Tell whether a scope is a method of a collaborator, whose `self` holds only settings."""
    if scope.caller is None or scope.function.__code__.co_varnames[:1] != ("self",):
        return False
    receivers = scope.bound([Path("self")])
    return not [path for path in receivers if path.root.name == "self" and not path.steps]


def _properties_read_by(scope: Scope) -> list[Scope]:
    found = []
    for path in scope.bound(scope.uses.loads):
        if path.root.name == "self" and len(path.steps) == 1:
            getter = Lookup(path.first(0), getattr(path.steps[0], "name", ""), None, "fget")
            found += scope.enter(getter)
    return found


def _captured_names(scope: Scope) -> tuple[list[str], list[str]]:
    """List the closure's variables and a lambda's defaults, which may hold a request's values."""
    function, code = scope.function, scope.function.__code__
    if scope.caller and not _is_captured(scope):
        return [], []
    names = [name for name in code.co_freevars if name != "__class__"]
    if "__wrapped__" in vars(function):  # A decorator has settings, which it does not pass on.
        calls = [call for call in scope.uses.calls.values() if _calls_the_wrapped(scope, call)]
        passed = [path.root for call in calls for path in call.passed]
        return [name for name in names if name in passed], []
    if function.__name__ == "<lambda>":  # As in `lambda txn, user=user: ...`.
        return names, list(defaults_of(function))
    return names, []


def _calls_the_wrapped(scope: Scope, call: CallSite) -> bool:
    answers = scope.lookups(call).values()
    called = [target.layers[:1] for each in answers for target in each.users + each.others]
    return id(vars(scope.function)["__wrapped__"]) in [id(*each) for each in called if each]


def _is_captured(helper: Scope) -> bool:
    """Tell whether a helper is in its caller's closure, and so may be made for one request."""
    assert helper.caller is not None
    held = map(helper.walk.objects.top, helper.caller.bound(map(Path, helper.caller.cells)))
    return id(helper.function) in map(id, held)


def _reads(uses: Uses) -> list[Path]:
    reads = uses.loads | uses.loops | uses.returns
    for call in uses.calls.values():
        reads |= call.passed | call.target
    # What a call returns is looked at in the function that it calls.
    return [path for path in reads if type(path.root) is str]


def _plain_value_on(path: Path, objects: Objects, is_own: _IsOwn) -> str | None:
    """Follow a path to its first plain value, and return the dotted name of that value."""
    origin: Origin = path.root
    name, owner, is_in_a_service = origin.name, None, False
    for length, value in _values_on(path, objects):
        if is_own(path.first(length), value):
            return None
        step = path.steps[length - 1] if length else None
        if type(step) is Attribute:
            if _belongs_to_the_class(owner, step.name):
                return None
            name += f".{step.name}"
        if _is_an_identity(value, name) or (not is_in_a_service and _is_plain(value)):
            return name
        kind = type(value)
        is_data = is_record(kind) or container_base(kind) or kind is SimpleNamespace
        if not (is_data or note_for(kind)) and (length or origin.name != "self"):
            if is_defined_by_a_library(kind) or issubclass(kind, type | ModuleType):
                return None
            is_in_a_service = True
        owner = value
    return None


def _values_on(path: Path, objects: Objects) -> list[tuple[int, object]]:
    """List the values along a path, each with the number of steps that lead to it.

    The list ends at the first step whose key or depth is not known.
    """
    found = []
    for length in range(len(path.steps) + 1):
        step = objects.with_its_key(path.steps[length - 1]) if length else None
        if step == DEEP or (type(step) is Item and step.key is MISSING):
            break
        found += [(length, value) for value in objects.at(path.first(length), "some")[:1]]
    return found


def _belongs_to_the_class(owner: object, name: str) -> bool:
    """Tell whether an attribute is a constant of the class, or a `cached_property`."""
    of_the_class = peek.attribute_of(type(owner), name)
    if isinstance(of_the_class, functools.cached_property):
        return True
    return name not in peek.namespace_of(owner) and not hasattr(type(of_the_class), "__get__")


def _is_an_identity(value: object, name: str) -> bool:
    """Tell whether a value could identify the caller, and so counts even inside a service."""
    kind = type(value)
    if "django.SimpleLazyObject" in class_names(kind):
        return name.endswith("user")
    if _REQUESTS.intersection(class_names(kind)):
        return True
    return is_an_instance(value) or (issubclass(kind, str | int | UUID) and kind is not bool)


def _is_plain(value: object, depth: int = 0) -> bool:
    """Tell whether a value is a scalar, or a non-empty container or record of only plain values."""
    kind = type(value)
    if issubclass(kind, _SCALARS) or is_an_instance(value):
        return True
    if type(value) is functools.partial:
        return depth == 0 and any(map(_is_plain, [*value.args, *value.keywords.values()]))
    if not (container_base(kind) or is_record(kind)):
        return depth > 0 and (value is None or kind.__module__.startswith("pydantic"))
    parts = peek.contents(value, SAMPLE) if depth < _DEEPEST else []
    others = [part for part in parts if not _is_plain(part, depth + 1)]
    return bool(parts or depth) and not others
