"""Whether the running code is watched, and what happens when it causes a side effect."""

import functools
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from ...errors import SideEffectError, TransactionUsageError
from ..runtime.callables import Lookalike, name_of, printable
from ..runtime.interruptions import ignoring
from ..runtime.wrappers import Function, in_place_of
from ..state.attempt import Attempt, Stage
from ..telemetry.report import Telemetry
from .stack import Frame, Stack

QUEUE_IT = "Queue it with after_commit(fn, ...)."
_RECIPE = (
    "If the transaction needs its result, as with a card charge, authorize before the call, pass "
    "that in, and capture from a hook."
)
_REPEATS = "%(what)s at %(site)s repeats with every attempt; move it to after_commit()"
_NOT_RERUN = (
    'Under side_effects="warn", a function that uses an ORM is not run again after an effect. '
    f"{QUEUE_IT} Or leave that function to the ORM's own transaction."
)


@dataclass(frozen=True)
class Effect:
    """A kind of side effect, and what to tell the user about it."""

    what: str  # This text is logged, so it must quote no argument.
    advice: str | None = None  # If set, this replaces the usual advice.
    is_never_safe: bool = False  # If True, `allow_modules` cannot let the effect through.


@dataclass
class LetThrough:
    """What the guard has let happen in one attempt, in the callback or in its children."""

    # True if the user let something through, so an effect may have happened.
    was_lifted: bool = False
    first_warning: SideEffectError | None = None  # Set only under `side_effects="warn"`.
    # The attempt's own batches and temporary paths, and the cache keys that it wrote at once.
    made: set[object] = field(default_factory=set)
    # These functions run once the call's outcome is known, if no other attempt follows this one.
    held_back: dict[object, Callable[[], object]] = field(default_factory=dict)


@dataclass
class Watch:
    """The guard's settings and state for one run of a callback."""

    attempt: Attempt
    mode: str
    allow_modules: tuple[str, ...]
    package: str  # The top-level package in which the callback is defined.
    telemetry: Telemetry
    let_through: LetThrough
    runs_on: Callable[[str], bool]  # Whether we are inside a callback on the named database.
    # These two are for a thread or a task that the callback has started.
    started_from: tuple[Frame, ...] = ()
    stays_on: Callable[[], bool] | None = None  # Says if the guard outlasts the callback.

    def is_on(self) -> bool:
        """Return whether the running code counts as the callback's.

        The call itself commits with no watch. So code that has a watch during the Commit was left
        behind by the callback, as with `loop.call_soon`.
        """
        if self.attempt.stage is Stage.CALLBACK:
            return True
        if self.stays_on is not None:
            return self.stays_on()
        return self.attempt.stage is Stage.COMMIT

    def stack(self, target_module: str = "") -> Stack:
        return Stack(target_module, self.package, self.started_from)

    def warn(self, what: str, site: tuple[str, int]) -> None:
        """Report an effect that is let through under `side_effects="warn"`."""
        self.let_through.was_lifted = True
        if self.let_through.first_warning is None:
            error = SideEffectError(what, *site, advice=_NOT_RERUN, was_stopped=False)
            self.let_through.first_warning = error
        with Unwatched():
            self.telemetry.guard_hit(self.mode)
            if site not in _warned:
                _warned.add(site)
                self.telemetry.warn(_REPEATS, what=what, site=printable(f"{site[0]}:{site[1]}"))


watched: ContextVar[Watch | None] = ContextVar("spanner_retry.watched", default=None)
# Inside `allow_side_effects()`, this holds the watch that was lifted.
lifted: ContextVar[Watch | None] = ContextVar("spanner_retry.lifted", default=None)
_warned: set[tuple[str, int]] = set()


class Unwatched:
    """A context manager that lifts the guard for a block.

    A `@contextmanager` could also be used as a decorator, and would do nothing for an `async def`.
    """

    def __enter__(self) -> None:
        self._token = watched.set(None)

    def __exit__(self, *_: object) -> None:
        watched.reset(self._token)


class _Allowance(Unwatched):
    """Lifts the guard at the user's request, and records that an effect may have happened."""

    def __enter__(self) -> None:
        watch = watched.get()
        if watch is not None:
            watch.let_through.was_lifted = True
        self._lifted = lifted.set(watch or lifted.get())
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        lifted.reset(self._lifted)


def allow_side_effects() -> AbstractContextManager[None]:
    """Lift the guard for a `with` block. Every attempt repeats what the block does.

    Use this for I/O that is safe to repeat. Outside a callback, it does nothing.

    Example:
        def convert(txn, amount):
            with allow_side_effects():
                rate = requests.get(RATES_URL, timeout=2).json()["EUR"]
            txn.insert("Quotes", ["Amount"], [[amount * rate]])
    """
    return _Allowance()


def check(effect: Effect, module: str = "") -> None:
    """Stop an effect or warn of it, if a callback causes it.

    `module` is the module of the function that is about to be called.
    """
    watch = watched.get()
    if watch is None or not watch.is_on():
        return
    stack = watch.stack(module)
    if stack.is_plumbing() or (not effect.is_never_safe and stack.is_allowed(())):
        return
    if not effect.is_never_safe and stack.is_allowed(watch.allow_modules):
        watch.let_through.was_lifted = True
        return
    if watch.mode == "warn":
        watch.warn(effect.what, stack.site())
        return
    with Unwatched():
        watch.telemetry.guard_hit(watch.mode)
    advice = effect.advice or _advice(stack.module_to_allow())
    if watch.attempt.is_read_only:
        advice = advice.replace(QUEUE_IT, "Move it out of the read-only function.")
    elif effect.advice in (None, QUEUE_IT):
        advice = f"{advice} {_RECIPE}"
    raise watch.attempt.fail(SideEffectError(effect.what, *stack.site(), advice=advice))


def _advice(module: str | None) -> str:
    advice = f"{QUEUE_IT} If it is safe to repeat, put it in a `with allow_side_effects():` block"
    if module is None:
        return f"{advice}."
    return f'{advice}, or allow its module: RetryPolicy(allow_modules=("{printable(module)}",)).'


# The wrappers that put a check in front of a function.


F = TypeVar("F", bound=Callable[..., Any])

# This takes the arguments of a wrapped call, and returns its side effect, or None if it has none.
Describe = Callable[..., Effect | None]

_marked: WeakSet[Callable[..., Any]] = WeakSet()


def side_effect(fn: F) -> F:
    """Mark a function that no transaction callback may call. Hooks may call it.

    Use this for an effect that the guard cannot see. A callback that calls the marked function
    gets `SideEffectError`.

    Args:
        fn: A function or a method, sync or async.

    Raises:
        TransactionUsageError: `fn` is a class, a `staticmethod` object, or not callable.

    Example:
        @side_effect
        def send_receipt(order):
            mail_queue.put(order)
    """
    if not callable(fn) or isinstance(fn, type | staticmethod):
        raise TransactionUsageError(
            "@side_effect marks a function or a method. Put it right above the def."
        )
    if type(fn) is FunctionType and fn in _marked:  # A second wrapper would hide a durable one.
        return fn
    what = f"a call to {name_of(fn)}(), which is marked @side_effect"
    effect = Effect(what, QUEUE_IT, is_never_safe=True)
    marked = wrap_function(fn, lambda *_, **__: effect)
    _marked.add(marked)
    return cast(F, marked)


def _checked(fn: Function, describe: Describe, module: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`. In a callback, first work out its effect from the arguments, and check that."""
    effect = None
    if watched.get() is not None:
        with ignoring(Exception):  # The arguments may be bad, or a private name may have moved.
            effect = describe(*args, **kwargs)
    if effect is not None:
        check(effect, module)
    return fn(*args, **kwargs)


def wrap_function(fn: Function, describe: Describe, module: str = "") -> Function:
    """Wrap a function, sync or async, so that each call from a callback is checked first."""
    return in_place_of(fn, functools.partial(_checked, fn, describe, module))


class WrappedBuiltin(Lookalike):
    """A wrapper that checks each call of a module's function, such as `open`, from a callback.

    Like a builtin, it does not bind as a method, and pickles by name.
    """

    def __init__(self, fn: Callable[..., Any], describe: Describe, module: str = "") -> None:
        super().__init__(fn)
        self._call = functools.partial(_checked, fn, describe, module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._fn if watched.get() is None else self._call)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._fn.__module__}:{self._fn.__name__}",)
