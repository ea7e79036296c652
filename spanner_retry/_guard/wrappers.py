"""The wrappers that put a check in front of a function."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from .._runtime.callables import StandIn, name_of
from .._runtime.interruptions import raise_if_interruption
from ..errors import TransactionUsageError
from .watch import QUEUE_IT, Effect, check, watched

F = TypeVar("F", bound=Callable[..., Any])

# Takes the arguments of a wrapped call. Returns its side effect, or None if it has none.
Describe = Callable[..., Effect | None]

_marked: WeakSet[Callable[..., Any]] = WeakSet()


def side_effect(fn: F) -> F:
    """Mark a function that no transaction callback may call. Hooks may."""
    if not callable(fn) or isinstance(fn, type | staticmethod):
        raise TransactionUsageError(
            "@side_effect marks a function or a method. Put it right above the def."
        )
    if type(fn) is FunctionType and fn in _marked:  # A second wrapper would hide a durable one.
        return fn
    what = f"a call to {name_of(fn)}(), which is marked @side_effect"
    effect = Effect(what, QUEUE_IT, is_never_safe=True)
    _marked.add(marked := wrap_function(fn, lambda *_, **__: effect))
    return cast(F, marked)


def _check_call(
    describe: Describe, module: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    try:
        effect = describe(*args, **kwargs)
    except Exception as error:  # Bad arguments, or a private name that has moved.
        raise_if_interruption(error)
        return
    if effect is not None:
        check(effect, module)


def wrap_function(
    fn: Callable[..., Any], describe: Describe, module: str = ""
) -> Callable[..., Any]:
    is_watched = watched.get

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_watched() is not None:
            _check_call(describe, module, args, kwargs)
        return fn(*args, **kwargs)

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        return await guarded(*args, **kwargs)

    return functools.wraps(fn)(guarded_async if inspect.iscoroutinefunction(fn) else guarded)


class WrappedBuiltin(StandIn):
    """Like the builtin it wraps, it does not bind as a method, pickles by name, and equals it."""

    def __init__(self, fn: Callable[..., Any], describe: Describe, module: str = "") -> None:
        functools.update_wrapper(self, fn)
        self._fn = fn
        self._describe = describe
        self._module = module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Tools such as pyfakefs look for functions to replace, and must find this one."""
        return self._fn.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if watched.get() is not None:
            _check_call(self._describe, self._module, args, kwargs)
        return self._fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._fn.__module__}:{self._fn.__name__}",)
