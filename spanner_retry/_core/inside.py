"""What a callback, or a hook, can ask of its attempt."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any, ParamSpec

from .._rules.attempt import Attempt, Stage, cannot_write
from .._runtime import callables
from .._runtime.drivers import discard
from ..errors import TransactionUsageError
from .context import AttemptContext, current
from .hooks import USE_ASYNC
from .stored_hooks import stored_function_behind, stored_hook

P = ParamSpec("P")


def after_commit(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call `fn(*args, **kwargs)` if the current attempt commits.

    Hooks run in order, outside the transaction, and at most once: a crash after the commit
    loses them. A function marked `@outbox.durable` runs at least once instead.
    """
    context = _context_for("after_commit", fn)
    if context.is_read_only:
        raise cannot_write(context.attempt, "called after_commit(), and has no commit")
    hook = functools.partial(fn, *args, **kwargs)
    if (stored := stored_hook(hook)) is not None:
        queue, direct_call = stored
        queue(context, hook, direct_call)
    elif name := stored_function_behind(hook):
        raise context.attempt.misuse(
            f"A plain hook would call the durable function {name}, so nothing would be stored and "
            "a crash would lose it",
            "Pass that function itself, as in after_commit(fn, x) or on_commit(partial(fn, x)), "
            "and put @durable above any other decorator",
        )
    else:
        _check_can_run(fn, context)
        context.attempt.queue_hook(hook)


def after_rollback(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call `fn(*args, **kwargs)` once the current attempt is known not to have committed.

    These hooks run in reverse order, before the next attempt starts or the call ends. If one
    raises, the call ends with its error. None runs while the outcome of a commit is unknown.
    """
    context = _context_for("after_rollback", fn)
    _check_can_run(fn, context)
    context.attempt.queue_rollback_hook(functools.partial(fn, *args, **kwargs))


def _context_for(name: str, fn: Callable[..., object]) -> AttemptContext:
    """The attempt on which the function of that name is to queue `fn`."""
    context = current.get()
    if context is None or context.attempt.stage is not Stage.CALLBACK:
        raise TransactionUsageError(
            f"{name}() was called outside a transaction callback, or after its attempt had "
            "ended, and nothing was queued. Call it from the function that run_with_retry runs, "
            "or from a thread or a task which that function starts and waits for."
        )
    attempt = context.attempt
    if not callable(fn):
        discard(fn)
        raise attempt.misuse(
            f"{name}() needs a callable, not {type(fn).__name__}",
            f"Write {name}(send, x), not {name}(send(x))",
        )
    if callables.is_generator_function(fn):
        raise attempt.misuse("A generator function as a hook would never run", "Remove the yield")
    return context


def _check_can_run(fn: Callable[..., object], context: AttemptContext) -> None:
    if not context.asynchronous and callables.is_coroutine_function(fn):
        raise context.attempt.misuse("run_with_retry cannot await a coroutine function", USE_ASYNC)


class AttemptInfo:
    """What `current_attempt()` returns."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def number(self) -> int:
        """Counts from 1."""
        return self._attempt.number

    @property
    def remaining(self) -> float:
        """Seconds until the call's deadline, and never negative."""
        return self._attempt.schedule.remaining

    @property
    def commit_timestamp(self) -> datetime | None:
        """Set in hooks, unless the callback did nothing that needed a Commit."""
        return self._attempt.commit_timestamp


def current_attempt() -> AttemptInfo | Any:
    """The attempt whose callback or hook is running, or `None` elsewhere."""
    # The annotation has `Any` for `None`, so that a callback need not check for what cannot happen.
    context = current.get()
    if context is None:
        return None
    is_running = context.is_rolled_back or context.attempt.stage in (Stage.CALLBACK, Stage.HOOKS)
    return AttemptInfo(context.attempt) if is_running else None
