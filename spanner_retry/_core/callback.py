"""Running the user's callback as part of one attempt."""

import inspect
import sys
from asyncio import CancelledError
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType

from .. import _guard
from .._rules import failures
from .._rules.attempt import Attempt, Stage
from .._runtime.drivers import Driver, discard
from .._runtime.interruptions import is_interruption, raise_if_interruption, related
from .._runtime.tasks import Cancellation
from ..policy import RetryPolicy
from . import starters
from .context import AttemptContext, current, runs_on
from .participant import Run

_LAZY = CoroutineType, GeneratorType, AsyncGeneratorType


@_guard.boundary
async def run_callback(callback: Run, context: AttemptContext, driver: Driver) -> None:
    """Tells the attempt how the callback ended, and raises only an interruption.

    Its error is kept, not raised: a StopIteration cannot leave a coroutine unchanged.
    """
    attempt, policy = context.attempt, context.options.policy
    schedule, watch = attempt.schedule, None
    starters.install()
    if policy.side_effects != "off":
        _guard.install()
        watch = _guard.Watch(
            attempt,
            policy.side_effects,
            policy.allow_modules,
            context.package,
            context.telemetry,
            runs_on,
        )
    cancellation = Cancellation() if driver.asynchronous else None
    already_handling = sys.exception()
    result = error = timer = None
    attempt.enter(Stage.CALLBACK)
    tokens = current.set(context), _guard.watched.set(watch)
    try:
        async with driver.time_limit(schedule.remaining) as timer:
            result = callback(context.transaction.txn)
            if driver.asynchronous and inspect.isawaitable(result):
                result = await result
            told = 0
            while told < len(context.participants):  # Telling one can bring in another.
                await context.participants.all()[told].callback_returned(result, attempt)
                told += 1
    except Exception as raised:
        raise_if_interruption(raised)
        error = raised
    finally:
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            current.reset(tokens[0])
            _guard.watched.reset(tokens[1])
    attempt.callback_ended(result, error)
    for participant in context.participants.all():
        participant.callback_ended(attempt)
    if timer is not None and timer.expired():
        schedule.last_error = schedule.last_error or error
        attempt.fail(schedule.exhausted("deadline"))
    if error is None:
        if isinstance(result, _LAZY):
            _refuse_lazy_result(result, attempt)
    elif policy.retry_on and attempt.retry_reason is None and attempt.fatal is None:
        _consult_retry_on(error, attempt, policy)
    if attempt.retry_reason is not None or attempt.fatal is not None:
        _raise_buried_interruption(related(error, stop_at=already_handling), cancellation)


def _refuse_lazy_result(result: object, attempt: Attempt) -> None:
    if inspect.iscoroutine(result):
        discard(result)
        attempt.misuse(
            "The callback returned a coroutine that was never awaited",
            "Await it in an async callback, under run_with_retry_async",
        )
    else:
        attempt.misuse(
            "The callback returned a generator, which would run after the commit", "Return a list"
        )


def _consult_retry_on(error: Exception, attempt: Attempt, policy: RetryPolicy) -> None:
    wanted = policy.retry_on
    if failures.is_ours(error):
        return
    try:
        if isinstance(error, wanted) if isinstance(wanted, tuple) else wanted(error):
            attempt.retry_because("retry_on", "callback", error)
    except Exception as broken:
        raise_if_interruption(broken)
        broken.__context__ = broken.__context__ or error
        attempt.fail(broken)


def _raise_buried_interruption(
    errors: list[BaseException], cancellation: Cancellation | None
) -> None:
    """One that was unwinding the callback when a statement in a `finally` failed."""
    for error in errors:
        # A cancellation may be the callback's own, as of a timeout around one statement.
        if not isinstance(error, CancelledError | GeneratorExit) and is_interruption(error):
            raise error
    if cancellation is not None and (cancelled := cancellation.hidden_in(errors)) is not None:
        raise cancelled
