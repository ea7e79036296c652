"""Wrapping functions of other packages, and keeping them wrapped.

Modules get imported late, and tests patch and restore. So an `Installer` is asked before every
attempt, and has a quick way to tell that nothing has changed since it last looked.
"""

import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .callables import is_mock_object
from .fork import reset_now_and_after_fork
from .interruptions import ignoring, raise_if_interruption

_MARK = "_spanner_retry_guard"
_REPLACED_WHOLE = ("os", "io")  # pyfakefs replaces these modules in `sys.modules`.


class Patch(NamedTuple):
    """Wraps some functions of a module, or methods of a class, once that module is imported."""

    module: str
    class_name: str  # Empty for the module's own functions.
    names: str  # Separated by spaces.
    wrap: Callable[[Any], Any]
    on_top: bool = False  # Whether to wrap again if someone else's wrapper is above ours.
    import_with: str = ""  # If this other module is loaded, `module` is imported and patched.


class Setup(NamedTuple):
    """A function to call once a module is imported. It must be safe to call again."""

    module: str
    run: Callable[[], object]


class Installer:
    """Keeps some patches in place, each from the moment at which its module is imported."""

    def __init__(self, patches: Sequence[Patch], setups: Sequence[Setup] = ()) -> None:
        self._patches = list(patches)
        self._setups = list(setups)
        self._last_look: _LastLook | None = None
        reset_now_and_after_fork(self, Installer._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def add(self, *additions: Patch | Setup) -> None:
        """Add more patches and setups. A setup may call this method."""
        self._patches += [each for each in additions if isinstance(each, Patch)]
        self._setups += [each for each in additions if isinstance(each, Setup)]
        self._last_look = None

    def install(self) -> None:
        """Apply the patches, unless nothing has changed since they were last applied."""
        if self._last_look is None or not self._last_look.still_holds():
            with self._lock:
                self._last_look = self._apply()

    def _apply(self) -> "_LastLook":
        """Apply the patches of every loaded module, and note what each target then is."""
        look = _LastLook()
        for name in _REPLACED_WHOLE:
            look.note(sys.modules, name)
        for setup in self._setups:
            if look.is_loaded(setup.module):
                with ignoring(Exception):  # A name that has moved must not stop the other patches.
                    setup.run()
        for patch in self._patches:
            if look.is_loaded(patch.import_with or patch.module):
                with ignoring(Exception):
                    _apply(patch, look)
        return look


class _LastLook:
    """What every target was when we last looked."""

    def __init__(self) -> None:
        self._not_imported: set[str] = set()
        self._noted: set[tuple[int, str]] = set()
        self._namespaces: list[Mapping[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def is_loaded(self, module: str) -> bool:
        """Return whether a module is fully imported. If it is not, watch for its import."""
        spec = getattr(sys.modules.get(module), "__spec__", None)
        if module in sys.modules and not getattr(spec, "_initializing", False):
            return True
        self._not_imported.add(module)
        return False

    def note(self, owner: object, name: str) -> None:
        """Remember the current value of `owner.name`."""
        namespace = owner if isinstance(owner, dict) else vars(owner)
        if name in namespace and (id(owner), name) not in self._noted:
            self._noted.add((id(owner), name))
            self._namespaces.append(namespace)
            self._names.append(sys.intern(name))  # An interned name is quicker to look up.
            self._values.append(namespace[name])

    def still_holds(self) -> bool:
        """Return whether no target has been replaced, and no awaited module imported."""
        now = map(operator.getitem, self._namespaces, self._names)
        try:
            unchanged = all(map(operator.is_, now, self._values))
        except KeyError as error:
            raise_if_interruption(error)
            return False
        return unchanged and sys.modules.keys().isdisjoint(self._not_imported)


def _apply(patch: Patch, look: _LastLook) -> None:
    """Wrap each function that a patch names, and note the result in `look`."""
    owner = importlib.import_module(patch.module)
    if patch.class_name:
        look.note(owner, patch.class_name)
        owner = _original(getattr(owner, patch.class_name), patch.class_name)
    for name in patch.names.split():
        with ignoring(Exception):
            wrap_once(owner, name, patch.wrap, on_top=patch.on_top)
            look.note(owner, name)


def _original(kind: Any, name: str) -> Any:
    """Find the class called `name` among `kind` and its bases.

    A test tool, such as pytest-socket, may have replaced a class by a subclass.
    """
    named = [base for base in getattr(kind, "__mro__", ()) if base.__name__ == name]
    return named[0] if named else kind


def wrap_once(owner: Any, name: str, wrap: Callable[[Any], Any], *, on_top: bool = False) -> None:
    """Replace `owner.name` by `wrap(owner.name)`, unless our wrapper is already there."""
    # wrapt's wrappers, which instrumentations use, can be removed only while they are on top.
    above: Any = vars(owner).get(name)
    while type(above).__name__ == "FunctionWrapper":
        owner, name, above = above, "__wrapped__", above.__wrapped__
    current = getattr(owner, name)
    # Other wrappers may need to stay on top too, so ours counts even if it is further down. But a
    # test tool's wrapper may never call ours, so with `on_top` only the top layer counts.
    layer = current if on_top else inspect.unwrap(current, stop=_is_ours)
    if not is_mock_object(current) and not _is_ours(layer):  # A mock has no effect to stop.
        wrapper = wrap(current)
        setattr(wrapper, _MARK, wrapper)
        setattr(owner, name, wrapper)


def _is_ours(layer: object) -> bool:
    """Return whether `layer` itself is a wrapper of ours.

    The mark points at its own wrapper, since `functools.wraps` copies the mark to outer wrappers.
    """
    return getattr(layer, _MARK, None) is layer
