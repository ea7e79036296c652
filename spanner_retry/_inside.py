"""What a callback, or a hook, can ask of its attempt."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import ParamSpec

from ._engine.context import current
from ._engine.hooks import USE_ASYNC
from ._outbox.registry import durable_call
from ._rules.attempt import Attempt, Stage
from ._runtime import callables
from ._runtime.drivers import discard
from .errors import TransactionUsageError

P = ParamSpec("P")


def after_commit(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call `fn(*args, **kwargs)` if the current attempt commits.

    Hooks run in order, outside the transaction, and at most once: a crash after the commit
    loses them. A function marked `@outbox.durable` runs at least once instead.
    """
    context = current.get()
    if context is None or context.attempt.stage is not Stage.CALLBACK:
        raise TransactionUsageError(
            "after_commit() was called outside a transaction callback, or after its attempt had "
            "ended, and nothing was queued. Call it from the function that run_with_retry runs; "
            "to reach a worker thread, use contextvars.copy_context().run."
        )
    attempt = context.attempt
    if not callable(fn):
        discard(fn)
        raise attempt.misuse(
            f"after_commit() needs a callable, not {type(fn).__name__}",
            "Write after_commit(send, x), not after_commit(send(x))",
        )
    if callables.is_generator_function(fn):
        raise attempt.misuse("A generator function as a hook would never run", "Remove the yield")
    hook = functools.partial(fn, *args, **kwargs)
    if (call := durable_call(hook)) is not None:
        from ._outbox.inline import queue_durable  # Most programs never need it.

        queue_durable(context, hook, call)
    elif not context.asynchronous and callables.is_coroutine_function(fn):
        raise attempt.misuse("run_with_retry cannot await a coroutine function", USE_ASYNC)
    else:
        attempt.queue_hook(hook)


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


def current_attempt() -> AttemptInfo | None:
    """The attempt whose callback or hook is running, or `None` elsewhere."""
    context = current.get()
    if context is None or context.attempt.stage not in (Stage.CALLBACK, Stage.HOOKS):
        return None
    return AttemptInfo(context.attempt)
