"""Finding the inputs of a keyed function that its arguments do not show.

A fingerprint covers the arguments. If the user is in the closure or in `self`, two users who send
one key would be taken for one request. We cannot put such a value into the fingerprint either: it
may be a request's id, which differs for an honest repeat. So the function is refused.
"""

import enum
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from .._runtime.callables import class_names, innermost, is_defined_by_a_library, package_of
from .._runtime.code.paths import (
    DEEP,
    MISSING,
    SAMPLE,
    Attribute,
    Item,
    Path,
    Step,
    attribute_of,
    container_base,
    contents,
    is_record,
    namespace_of,
)
from .._runtime.code.scanning import CHANGING_METHODS, TAKING_METHODS, CallSite, Uses, uses_of
from .._runtime.code.scopes import Arguments, Origin, Role, Scope, Walk, add_new, enter, given
from .._slate.frameworks import is_an_instance, note_for

_SCALARS = str, bytes, Number, UUID, date, time, timedelta, enum.Enum, PurePath
_REQUESTS = {
    "django.HttpRequest",
    "rest_framework.Request",
    "werkzeug.Request",
    "starlette.Request",
}
_FILLS = CHANGING_METHODS - TAKING_METHODS | {"clear"}
_Place = tuple[str, tuple[Step, ...]]  # The name of a variable, and the way from it.
_DEEPEST = 4  # How far calls are followed, and how far a container is looked into.


def scopes_of(fn: Callable[..., Any], before: tuple[Any, ...]) -> list[Scope]:
    """The function, its decorators, and the helpers that act for it. It gets `before`, then txn."""
    arguments = [given("", each) for each in before]  # `enter` names them.
    arguments.append(given("txn", None, Role.NOTHING))
    scopes = enter(fn, Arguments(arguments), Walk(package_of(innermost(fn))))
    for scope in scopes:
        if scope.depth < _DEEPEST and not _is_anothers_method(scope):
            for number in scope.uses.calls:
                add_new(scopes, scope.callees(number))
            add_new(scopes, _properties_read_by(scope))
    return scopes


def hidden_input(scopes: list[Scope], arguments: Set[str]) -> str | None:
    """The name of a variable from which the function reads a plain value, if there is one."""
    reads: list[Path] = []
    changes = _Changes()
    names = {"self"}
    for scope in scopes:
        captured = _captured_names(scope, arguments)
        names.update(captured)
        reads += scope.bound(map(Path, captured))
        for uses, shared in _all_uses(scope.function.__code__):
            own = [path for path in _reads(uses) if shared is None or path.root in shared]
            if _is_anothers_method(scope):
                own = [path for path in own if path.root != "self"]
            reads += scope.bound(own)
            changes.note(scope, uses)
    for path in reads:
        is_counted = path.root.name in names and not path.root.is_global
        name = _plain_value_on(path, changes) if is_counted else None
        if name:
            return name
    return None


class _Changes:
    """What the function writes to. A counter, a memo or a list of results is no input."""

    def __init__(self) -> None:
        self._assigned: set[_Place] = set()
        self._filled: set[_Place] = set()  # Containers.
        self._keys: dict[_Place, set[object]] = defaultdict(set)  # Constant ones that it stores.

    def note(self, scope: Scope, uses: Uses) -> None:
        """Add the places that one function assigns or fills."""
        assigned = list(map(Path, uses.assigned))
        filled = [p for call in uses.calls.values() if call.method in _FILLS for p in call.target]
        for path in uses.loads:  # As in `after_commit(results.append, x)`.
            if getattr(path.steps[-1], "name", None) in _FILLS:
                filled.append(Path(path.root, path.steps[:-1]))
        for owner, step in uses.stores:
            if type(step) is Attribute:
                assigned.append(Path(owner.root, (*owner.steps, step)))
            elif getattr(step, "key", MISSING) is MISSING:
                filled.append(owner)
            else:
                for place in _places(scope, [owner]):
                    self._keys[place].add(getattr(step, "key", MISSING))
        self._assigned |= _places(scope, assigned)
        self._filled |= _places(scope, filled)

    def explain(self, place: _Place, value: object) -> bool:
        """Whether the function itself may have put that value there."""
        if place in self._assigned:
            return True
        if type(value) is dict and place in self._keys and value.keys() <= self._keys[place]:
            return True
        return place in self._filled and container_base(type(value)) is not None


def _places(scope: Scope, paths: list[Path]) -> set[_Place]:
    return {(path.root.name, path.steps) for path in scope.bound(paths)}


def _is_anothers_method(scope: Scope) -> bool:
    """Whether it is that of a collaborator, such as a repository, which has its own settings."""
    if scope.caller is None or scope.function.__code__.co_varnames[:1] != ("self",):
        return False
    receivers = scope.bound([Path("self")])
    return not [path for path in receivers if path.root.name == "self" and not path.steps]


def _properties_read_by(scope: Scope) -> list[Scope]:
    found = []
    for path in scope.bound(scope.uses.loads):
        if path.root.name == "self" and len(path.steps) == 1:
            member = attribute_of(type(path.root.top), getattr(path.steps[0], "name", ""))
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                found += enter(getter, Arguments([[Path(path.root)]]), scope.walk, None, scope)
    return found


def _captured_names(scope: Scope, arguments: Set[str]) -> list[str]:
    """The variables that may hold one request's values: those of a closure, and its defaults."""
    function, code = scope.function, scope.function.__code__
    if scope.caller and not _is_captured(scope):
        return []
    names = [name for name in code.co_freevars if name != "__class__"]
    if "__wrapped__" in vars(function):  # A decorator has settings, which it does not pass on.
        calls = [call for call in scope.uses.calls.values() if _calls_the_wrapped(scope, call)]
        passed = [path.root for call in calls for path in call.passed]
        return [name for name in names if name in passed]
    if function.__name__ == "<lambda>":  # As in `lambda txn, user=user: ...`.
        count = len(function.__defaults__ or ())
        defaults = code.co_varnames[code.co_argcount - count : code.co_argcount]
        names += [n for n in (*defaults, *(function.__kwdefaults__ or ())) if n not in arguments]
    return names


def _calls_the_wrapped(scope: Scope, call: CallSite) -> bool:
    return id(vars(scope.function)["__wrapped__"]) in [id(each) for each, _ in scope.targets(call)]


def _is_captured(helper: Scope) -> bool:
    """Whether its caller has it in a closure, so that it may have been made for this request."""
    assert helper.caller is not None
    held = helper.caller.bound(map(Path, helper.caller.cells))
    return helper.function in [path.root.top for path in held if inspect.isfunction(path.root.top)]


@functools.lru_cache(maxsize=1024)
def _all_uses(code: CodeType) -> list[tuple[Uses, tuple[str, ...] | None]]:
    """Also those of its hooks, each with the names that mean the same there as in the function."""
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return [(uses_of(code), None), *[(uses_of(each), each.co_freevars) for each in inner]]


def _reads(uses: Uses) -> list[Path]:
    reads = uses.loads | uses.loops | uses.returns
    for call in uses.calls.values():
        reads |= call.passed | call.target
    # What a call returns is looked at in the function that it calls.
    return [path for path in reads if type(path.root) is str]


def _plain_value_on(path: Path, changes: _Changes) -> str | None:
    """Follow a path until it comes to a plain value, and return the name of that."""
    origin: Origin = path.root
    name, owner, is_in_a_service = origin.name, None, False
    for length, value in _values_on(path):
        if changes.explain((origin.name, path.steps[:length]), value):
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


def _values_on(path: Path) -> Iterator[tuple[int, object]]:
    """Yield the values along a path, each with the number of steps that lead to it.

    It ends where a step could lead anywhere.
    """
    for length in range(len(path.steps) + 1):
        step = path.steps[length - 1] if length else None
        if step == DEEP or (type(step) is Item and step.key is MISSING):
            return
        for value in path.root.some_at(path.steps[:length])[:1]:
            yield length, value


def _belongs_to_the_class(owner: object, name: str) -> bool:
    """Whether it is a constant of the class, or what a `cached_property` has worked out."""
    of_the_class = attribute_of(type(owner), name)
    if isinstance(of_the_class, functools.cached_property):
        return True
    return name not in namespace_of(owner) and not hasattr(type(of_the_class), "__get__")


def _is_an_identity(value: object, name: str) -> bool:
    """Whether it could say who is asking, wherever it is kept."""
    kind = type(value)
    if "django.SimpleLazyObject" in class_names(kind):
        return name.endswith("user")
    if _REQUESTS.intersection(class_names(kind)):
        return True
    return is_an_instance(value) or (issubclass(kind, str | int | UUID) and kind is not bool)


def _is_plain(value: object, depth: int = 0) -> bool:
    """Whether it is a scalar, or a container or a record that holds something and only those."""
    kind = type(value)
    if issubclass(kind, _SCALARS) or is_an_instance(value):
        return True
    if type(value) is functools.partial:
        return depth == 0 and any(map(_is_plain, [*value.args, *value.keywords.values()]))
    if not (container_base(kind) or is_record(kind)):
        return depth > 0 and (value is None or kind.__module__.startswith("pydantic"))
    parts = contents(value, SAMPLE) if depth < _DEEPEST else []
    others = [part for part in parts if not _is_plain(part, depth + 1)]
    return bool(parts or depth) and not others
