"""Whether the running code is watched, and what happens when it causes a side effect."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from .._rules.attempt import Attempt, Stage
from .._runtime.callables import name_of, printable
from .._runtime.interruptions import raise_if_interruption
from ..errors import SideEffectError, TransactionUsageError
from .stack import blame

F = TypeVar("F", bound=Callable[..., Any])

# Takes the arguments of a wrapped call. Names its side effect, or returns None if it has none.
Describe = Callable[..., str | None]


class Reporter(Protocol):
    def guard_hit(self, mode: str) -> None: ...
    def log_side_effect(self, what: str, site: str) -> None: ...


@dataclass
class Watch:
    """The callback that the guard is on for."""

    attempt: Attempt
    mode: str
    reporter: Reporter
    runs_on: Callable[[str], bool]  # Whether we are inside a callback on the named database.


watched: ContextVar[Watch | None] = ContextVar("spanner_retry.watched", default=None)
_warned: set[tuple[str, int]] = set()


class _Allowance:
    """Not a `@contextmanager`: that is also a decorator, and does nothing for an `async def`."""

    def __enter__(self) -> None:
        self._token = watched.set(None)

    def __exit__(self, *_: object) -> None:
        watched.reset(self._token)


def allow_side_effects() -> AbstractContextManager[None]:
    """Lift the guard for a block. What the block does is done again by every attempt."""
    return _Allowance()


def side_effect(fn: F) -> F:
    """Mark a function that no transaction callback may call. Hooks may."""
    if not callable(fn) or isinstance(fn, type | staticmethod):
        raise TransactionUsageError(
            "@side_effect marks a function or a method. Put it right above the def."
        )
    what = f"a call to {name_of(fn)}(), which is marked @side_effect"
    return cast(F, wrap_function(fn, lambda *_, **__: what))


def check(what: str | None) -> None:
    watch = watched.get()
    if what is None or watch is None or watch.attempt.stage is not Stage.CALLBACK:
        return
    if (site := blame()) is None:
        return
    with allow_side_effects():
        watch.reporter.guard_hit(watch.mode)
        if watch.mode == "raise":
            raise watch.attempt.fail(SideEffectError(what, *site))
        if site not in _warned:
            _warned.add(site)
            watch.reporter.log_side_effect(what, printable(f"{site[0]}:{site[1]}"))


def _check_call(describe: Describe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        what = describe(*args, **kwargs)
    except Exception as error:  # Bad arguments, or a private name that has moved.
        raise_if_interruption(error)
        return
    check(what)


def wrap_function(fn: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    is_watched = watched.get

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_watched() is not None:
            _check_call(describe, args, kwargs)
        return fn(*args, **kwargs)

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        return await guarded(*args, **kwargs)

    return functools.wraps(fn)(guarded_async if inspect.iscoroutinefunction(fn) else guarded)


class WrappedBuiltin:
    """Like the builtin it wraps, it does not bind as a method, pickles by name, and equals it."""

    def __init__(self, fn: Callable[..., Any], describe: Describe) -> None:
        self._fn = fn
        self._describe = describe
        functools.update_wrapper(self, fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if watched.get() is not None:
            _check_call(self._describe, args, kwargs)
        return self._fn(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._fn

    def __hash__(self) -> int:
        return hash(self._fn)

    def __repr__(self) -> str:
        return repr(self._fn)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._fn.__module__}:{self._fn.__name__}",)
