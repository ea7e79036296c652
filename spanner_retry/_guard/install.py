"""Putting the wrappers in place: before a guarded callback, and never at import."""

import inspect
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._runtime.fork import reset_now_and_after_fork
from .._runtime.interruptions import ignoring
from .targets import TARGETS
from .watch import Describe, WrappedBuiltin, wrap_function

_MARK = "_spanner_retry_guard"


class _Survey:
    """What every target was when we last looked, to tell quickly whether to look again."""

    def __init__(self) -> None:
        self.not_imported: set[str] = set()
        self._lookups: list[Callable[[str], object]] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def note(self, owner: object, name: str) -> Any:
        self._lookups.append(look_up := vars(owner).get)
        self._names.append(name)
        self._values.append(look_up(name))
        return getattr(owner, name)

    def still_holds(self) -> bool:
        now = map(operator.call, self._lookups, self._names)
        unchanged = all(map(operator.is_, now, self._values))
        return unchanged and sys.modules.keys().isdisjoint(self.not_imported)


class _Installer:
    def __init__(self) -> None:
        self._survey: _Survey | None = None
        reset_now_and_after_fork(self, _Installer._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def install(self) -> None:
        """Runs before every attempt: modules get imported late, and tests patch and restore."""
        if self._survey is None or not self._survey.still_holds():
            with self._lock:
                self._survey = _wrap_every_target()


install = _Installer().install


def _wrap_every_target() -> _Survey:
    survey = _Survey()
    for module, class_name, names, describe in TARGETS:
        if not _is_loaded(module):
            survey.not_imported.add(module)
            continue
        with ignoring(Exception):  # A name that has moved costs only its own check.
            owner = sys.modules[module]
            if class_name:
                owner = survey.note(owner, class_name)
            for name in names.split():
                with ignoring(Exception):
                    _wrap(owner, name, describe)
                    survey.note(owner, name)
    return survey


def _is_loaded(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in sys.modules and not getattr(spec, "_initializing", False)


def _wrap(owner: Any, name: str, describe: Describe) -> None:
    current = getattr(owner, name)
    is_mock = type(current).__module__ == "unittest.mock"  # It has no effect to stop.
    if not is_mock and not _is_guarded(current):
        wrapper = (wrap_function if isinstance(owner, type) else WrappedBuiltin)(current, describe)
        setattr(wrapper, _MARK, True)
        setattr(owner, name, wrapper)


def _is_guarded(fn: Any) -> bool:
    """True also under another library's wrapper, which must stay where it can be removed."""

    def is_marked(layer: object) -> bool:
        return getattr(layer, _MARK, None) is True

    return is_marked(inspect.unwrap(fn, stop=is_marked))
