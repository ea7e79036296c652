"""Finding the inputs of a keyed function that its arguments do not show.

A fingerprint covers the arguments. If the user is in the closure or in `self`, two users who send
one key would be taken for one request. We cannot put such a value into the fingerprint either: it
may be a request's id, which differs for an honest repeat. So the function is refused.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Set
from datetime import date, time, timedelta
from numbers import Number
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from .._runtime.callables import class_names, innermost, is_defined_by_a_library, package_of
from .._runtime.code.paths import (
    SAMPLE,
    Attribute,
    Path,
    Step,
    attribute_of,
    container_base,
    contents,
    is_record,
    namespace_of,
)
from .._runtime.code.scanning import CHANGING_METHODS, Uses, uses_of
from .._runtime.code.scopes import Arguments, Origin, Role, Scope, enter, given
from .._slate.kinds import is_an_instance, note_for

_SCALARS = str, bytes, Number, UUID, date, time, timedelta, enum.Enum
_DEEPEST = 4  # How far calls are followed, and how far a container is looked into.


def scopes_of(fn: Callable[..., Any], before: tuple[Any, ...]) -> list[Scope]:
    """The function, its decorators, and the helpers that act for it. It gets `before`, then txn."""
    arguments = [given("", each) for each in before]  # `enter` names them.
    arguments.append(given("txn", None, Role.NOTHING))
    scopes = enter(fn, Arguments(arguments), package=package_of(innermost(fn)))
    for scope in scopes:
        for number, call in scope.uses.calls.items() if scope.depth < _DEEPEST else ():
            # A method of another object, such as a repository, has that object's own settings.
            others = [path for path, method in scope.receivers(call) if method and path.steps]
            if not others and (not call.method or _is_on_self(scope, call.target)):
                scopes += scope.callees(number)
    return scopes


def hidden_input(scopes: list[Scope], arguments: Set[str]) -> str | None:
    """The name of a variable from which the function reads a plain value, if there is one."""
    reads: list[Path] = []
    changed: list[Path] = []  # A counter, a memo or a list of results is no input.
    names = {"self"}
    for scope in scopes:
        captured = [name for name in _captured_names(scope) if name not in arguments]
        names.update(captured)
        reads += scope.bound(map(Path, captured))
        for uses, shared in _all_uses(scope.function.__code__):
            read, written = _reads_and_changes(uses)
            reads += scope.bound([path for path in read if shared is None or path.root in shared])
            changed += scope.bound(written)
    spared = {(path.root.name, path.steps) for path in changed}
    for path in reads:
        is_counted = path.root.name in names and not path.root.is_global
        if is_counted and (name := _plain_value_on(path, spared)):
            return name
    return None


def _is_on_self(scope: Scope, target: frozenset[Path]) -> bool:
    return "self" in [path.root.name for path in scope.bound(target)]


def _captured_names(scope: Scope) -> list[str]:
    """The variables that may hold one request's values: those of a closure, and its defaults."""
    function, code = scope.function, scope.function.__code__
    is_a_decorator = "__wrapped__" in vars(function) and code.co_flags & inspect.CO_VARARGS
    is_global = function.__globals__.get(function.__name__) is function
    if is_a_decorator or (scope.caller and (is_global or not _is_captured(scope))):
        return []
    names = [name for name in code.co_freevars if name != "__class__"]
    if function.__name__ == "<lambda>":  # As in `lambda txn, user=user: ...`.
        count = len(function.__defaults__ or ())
        names += code.co_varnames[code.co_argcount - count : code.co_argcount]
        names += function.__kwdefaults__ or ()
    return names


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


def _reads_and_changes(uses: Uses) -> tuple[set[Path], set[Path]]:
    reads = uses.loads | uses.loops | uses.returns
    changed = set(map(Path, uses.assigned))
    for call in uses.calls.values():
        reads |= call.passed | call.target
        if call.method in CHANGING_METHODS:
            changed |= call.target
    for owner, step in uses.stores | uses.deletions:
        is_an_attribute = type(step) is Attribute
        changed.add(Path(owner.root, (*owner.steps, step)) if is_an_attribute else owner)
    for path in uses.loads:  # As in `after_commit(results.append, x)`.
        if getattr(path.steps[-1], "name", None) in CHANGING_METHODS:
            changed.add(Path(path.root, path.steps[:-1]))
    # What a call returns is looked at in the function that it calls, if that acts for this one.
    return {path for path in reads if type(path.root) is str}, changed


def _plain_value_on(path: Path, spared: set[tuple[str, tuple[Step, ...]]]) -> str | None:
    """Follow a path's attributes until they come to a plain value, and return its name."""
    origin: Origin = path.root
    name, owner, is_in_a_service = origin.name, None, False
    for length, value in _values_on(path):
        if (origin.name, path.steps[:length]) in spared:
            return None
        if length:
            attribute = getattr(path.steps[length - 1], "name", "")
            if _belongs_to_the_class(owner, attribute):
                return None
            name += f".{attribute}"
        if _is_an_identity(value, name) or (not is_in_a_service and _is_plain(value)):
            return name
        kind = type(value)
        is_data = is_record(kind) or kind is SimpleNamespace or note_for(kind)
        if not is_data and (length or origin.name != "self"):
            if is_defined_by_a_library(kind) or issubclass(kind, type | ModuleType):
                return None
            is_in_a_service = True
        owner = value
    return None


def _values_on(path: Path) -> Iterator[tuple[int, object]]:
    """Each with the number of steps that lead to it. It ends at the first that is no attribute."""
    for length in range(len(path.steps) + 1):
        if length and not getattr(path.steps[length - 1], "name", "").isidentifier():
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
    return is_an_instance(value) or (issubclass(kind, str | int | UUID) and kind is not bool)


def _is_plain(value: object, depth: int = 0) -> bool:
    """Whether it is a scalar, or a container or a record that holds something and only those."""
    kind = type(value)
    if issubclass(kind, _SCALARS) or is_an_instance(value):
        return True
    if not (container_base(kind) or is_record(kind)):
        return depth > 0 and (value is None or kind.__module__.startswith("pydantic"))
    parts = contents(value, SAMPLE) if depth < _DEEPEST else []
    others = [part for part in parts if not _is_plain(part, depth + 1)]
    return bool(parts or depth) and not others
