"""Whether the running code is watched, and what happens when it causes a side effect."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from .._rules.attempt import Attempt, Stage
from .._runtime.callables import printable
from ..errors import SideEffectError
from .stack import Stack

QUEUE_IT = "Queue it with after_commit(fn, ...)."


@dataclass(frozen=True)
class Effect:
    what: str  # It names no argument: it reaches the logs.
    fix: str | None = None  # Given for an effect that is never safe to repeat, whoever causes it.


class Reporter(Protocol):
    def guard_hit(self, mode: str) -> None: ...
    def log_side_effect(self, what: str, site: str) -> None: ...


@dataclass
class Watch:
    """The callback that the guard is on for."""

    attempt: Attempt
    mode: str
    allow_modules: tuple[str, ...]
    package: str  # The one that the callback is defined in.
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


def check(effect: Effect, module: str = "") -> None:
    """`module` is that of the function which is about to be called."""
    watch = watched.get()
    if watch is None or watch.attempt.stage is not Stage.CALLBACK:
        return
    stack = Stack(module, watch.package)
    if stack.is_plumbing() or (effect.fix is None and stack.is_allowed(watch.allow_modules)):
        return
    site = stack.site()
    with allow_side_effects():
        watch.reporter.guard_hit(watch.mode)
        if watch.mode == "raise":
            advice = effect.fix or _advice(stack.module_to_allow())
            if watch.attempt.is_read_only:
                advice = advice.replace(QUEUE_IT, "Move it out of the read-only function.")
            raise watch.attempt.fail(SideEffectError(effect.what, *site, advice=advice))
        if site not in _warned:
            _warned.add(site)
            watch.reporter.log_side_effect(effect.what, printable(f"{site[0]}:{site[1]}"))


def _advice(module: str | None) -> str:
    advice = f"{QUEUE_IT} If it is safe to repeat, put it in a `with allow_side_effects():` block"
    if module is None:
        return f"{advice}."
    return f'{advice}, or allow its module: RetryPolicy(allow_modules=("{printable(module)}",)).'
