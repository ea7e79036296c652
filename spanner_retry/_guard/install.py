"""Putting the wrappers in place: before a guarded callback, and never at import."""

import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._runtime.callables import is_mock_object
from .._runtime.fork import reset_now_and_after_fork
from .._runtime.interruptions import ignoring, raise_if_interruption
from .targets import ENTRY_POINTS, IMPORT_WITH, TARGETS, Target
from .wrappers import WrappedBuiltin, remember_who_starts_tasks, wrap_function

_MARK = "_spanner_retry_guard"
_REPLACED_WHOLE = ("os", "io")  # By pyfakefs, in `sys.modules`.


class _Patch(NamedTuple):
    module: str
    class_name: str
    names: str
    wrap: Callable[[Any], Any]
    on_top: bool


class _Survey:
    """What every target was when we last looked, to tell quickly whether to look again."""

    def __init__(self) -> None:
        self.not_imported: set[str] = set()
        self._noted: set[tuple[int, str]] = set()
        self._namespaces: list[Mapping[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def note(self, owner: object, name: str) -> None:
        namespace = owner if isinstance(owner, dict) else vars(owner)
        if name in namespace and (id(owner), name) not in self._noted:
            self._noted.add((id(owner), name))
            self._namespaces.append(namespace)
            self._names.append(sys.intern(name))  # Found without comparing its characters.
            self._values.append(namespace[name])

    def still_holds(self) -> bool:
        now = map(operator.getitem, self._namespaces, self._names)
        try:
            unchanged = all(map(operator.is_, now, self._values))
        except KeyError as error:
            raise_if_interruption(error)
            return False
        return unchanged and sys.modules.keys().isdisjoint(self.not_imported)


class _Installer:
    def __init__(self, patches: list[_Patch]) -> None:
        self._patches = patches
        self._survey: _Survey | None = None
        reset_now_and_after_fork(self, _Installer._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def install(self) -> None:
        if self._survey is None or not self._survey.still_holds():
            with self._lock:
                self._survey = _apply(self._patches)


def _guarding(target: Target, *, on_top: bool) -> _Patch:
    module, class_name, names, describe = target
    wrap = wrap_function if class_name else WrappedBuiltin
    return _Patch(module, class_name, names, lambda fn: wrap(fn, describe, module), on_top)


_effects = _Installer(
    [_guarding(target, on_top=False) for target in TARGETS]
    + [_guarding(target, on_top=True) for target in ENTRY_POINTS]
)
_tasks = _Installer(
    [
        _Patch(module, class_name, "create_task", remember_who_starts_tasks, on_top=False)
        for module, class_name in (("asyncio.base_events", "BaseEventLoop"), ("uvloop", "Loop"))
    ]
)


def install(*, follow_tasks: bool = False) -> None:
    """Runs before every attempt: modules get imported late, and tests patch and restore."""
    _effects.install()
    if follow_tasks:
        _tasks.install()


def _apply(patches: list[_Patch]) -> _Survey:
    survey = _Survey()
    for name in _REPLACED_WHOLE:
        survey.note(sys.modules, name)
    for patch in patches:
        if not _is_loaded(trigger := IMPORT_WITH.get(patch.module, patch.module)):
            survey.not_imported.add(trigger)
            continue
        with ignoring(Exception):  # A name that has moved costs only its own check.
            owner = importlib.import_module(patch.module)
            if patch.class_name:
                survey.note(owner, patch.class_name)
                owner = _original(getattr(owner, patch.class_name), patch.class_name)
            for name in patch.names.split():
                with ignoring(Exception):
                    _wrap(owner, name, patch)
                    survey.note(owner, name)
    return survey


def _original(kind: Any, name: str) -> Any:
    """A test tool, such as pytest-socket, may have put a subclass in the place of a class."""
    named = [base for base in getattr(kind, "__mro__", ()) if base.__name__ == name]
    return named[0] if named else kind


def _is_loaded(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in sys.modules and not getattr(spec, "_initializing", False)


def _wrap(owner: Any, name: str, patch: _Patch) -> None:
    # wrapt's wrappers, which instrumentations use, can be removed only while they are on top.
    above: Any = vars(owner).get(name)
    while type(above).__name__ == "FunctionWrapper":
        owner, name, above = above, "__wrapped__", above.__wrapped__
    current = getattr(owner, name)
    # So can some others. But where test tools step in, what is on top may never call ours.
    layer = current if patch.on_top else inspect.unwrap(current, stop=_is_ours)
    if not is_mock_object(current) and not _is_ours(layer):  # A mock has no effect to stop.
        wrapper = patch.wrap(current)
        setattr(wrapper, _MARK, wrapper)
        setattr(owner, name, wrapper)


def _is_ours(layer: object) -> bool:
    """The mark points at its wrapper, since `functools.wraps` copies it to those above."""
    return getattr(layer, _MARK, None) is layer
