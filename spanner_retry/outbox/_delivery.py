"""One delivery of a message, in the call that queued it or in a relay.

`deliver` decodes the arguments, runs the hook, and notes on the message what is to be recorded:
that it was delivered, is due again later, or is dead. It writes nothing itself. A `HookCaller`
finds the thread or the event loop on which the hook can run, and be timed out.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import math
import operator
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from .._core.overrides import OVERRIDES
from .._core.runtime import callables, checks
from .._core.runtime.callables import printable
from .._core.runtime.drivers import Driver, ThreadJob, discard, on_a_thread
from .._core.runtime.fork import reset_now_and_after_fork
from .._core.runtime.interruptions import ignoring, is_interruption, raise_if_interruption
from .._core.runtime.wrappers import Function
from .._core.telemetry import logs
from ..errors import GiveUp, RetryLater, TransactionUsageError
from ._messages import Message, Release, baggage_in, decode_call, restoring_baggage
from ._telemetry import OutboxTelemetry

_LONGEST_REASON = 500


@dataclass(frozen=True)
class Delivery:
    """One run of a durable hook, as `current_delivery()` returns it.

    Attributes:
        id: The message's id, which is equal in every delivery of that message.
        number: Which delivery of the message this is, counting from 1.
        database: The full name of the database that stores the message.
    """

    id: str
    number: int
    database: str


# The deliveries that the current code is inside of, with the innermost last.
_running: ContextVar[tuple[Delivery, ...]] = ContextVar("spanner_retry.delivery", default=())

# Calls the hook of a message, which has been bound to its arguments.
_Call = Callable[[Callable[[], Any], Message], Awaitable[object]]


def current_delivery() -> Delivery | Any:
    """Return the delivery whose durable hook is running, or `None` outside a delivery.

    Example:
        @durable("charge")
        def charge(order_id: str) -> None:
            payments.charge(order_id, idempotency_key=current_delivery().id)
    """
    # The annotation has `Any` for `None`, so that a hook need not check for what cannot happen.
    running = _running.get()
    return running[-1] if running else None


def delivery_depth() -> int:
    """Count the deliveries that the current code is inside of."""
    return len(_running.get())


async def deliver(
    message: Message, call: _Call, telemetry: OutboxTelemetry, *, can_be_interrupted: bool
) -> None:
    """Run a message's hook through `call`, and note the outcome on the message."""
    message.started_at = started = OVERRIDES.clock()
    with restoring_baggage(baggage_in(message.arguments)), telemetry.delivery(message) as span:
        try:
            await _call_hook(message, call, telemetry.database)
        except BaseException as raised:
            if can_be_interrupted and is_interruption(raised, called=message.durable.fn):
                span.fail(raised)
                raise
            try:
                error = _only_error_in(raised)
                release = _release_after(error, message, OVERRIDES.clock() - started)
            except Exception as broken:  # A subclass of `GiveUp` may lack its `reason`.
                raise_if_interruption(broken)
                error = broken
                release = _release_after(broken, message, OVERRIDES.clock() - started)
            if OVERRIDES.skip_backoff and release.wait is not None:
                release = release._replace(wait=0.0)
            message.fail(OVERRIDES.clock(), release)
            with ignoring(Exception):  # Reporting the user's error may run its code.
                if isinstance(error, RetryLater):
                    telemetry.ended(span, message, "postponed", error.seconds)
                else:
                    telemetry.failed(span, message, error, release.wait)
        else:
            message.end(OVERRIDES.clock())
            telemetry.ended(span, message, "delivered", None)


async def _call_hook(message: Message, call: _Call, database: str) -> None:
    """Decode the arguments and call the hook, with `current_delivery()` set."""
    hook = decode_call(message.arguments, message.durable.fn, message.durable.signature)
    delivery = Delivery(message.id, message.number, database)
    token = _running.set((*_running.get(), delivery))
    try:
        if isinstance(await call(hook, message), GeneratorType | AsyncGeneratorType):
            raise TransactionUsageError("A hook returned a generator, which never ran.")
    finally:
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            _running.reset(token)


def _only_error_in(error: BaseException) -> BaseException:
    """Unwrap a `GiveUp` or a `RetryLater`, which counts even inside a `TaskGroup`'s error."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
    return inner if isinstance(inner, GiveUp | RetryLater) else error


def _release_after(error: BaseException, message: Message, duration: float) -> Release:
    """Decide what becomes of a message whose hook has raised."""
    durable, number = message.durable, message.number
    if isinstance(error, RetryLater):
        return Release(checks.number("seconds", error.seconds), number - 1)
    if isinstance(error, GiveUp):
        return Release(None, number, f"GiveUp: {printable(error.reason[:_LONGEST_REASON])}")
    if number >= durable.max_deliveries:
        return Release(None, number, logs.error_type(error))
    delay = durable.lease
    with ignoring(Exception):  # A broken backoff must not keep a failure from being recorded.
        drawn = durable.backoff.delay(
            attempt=number,
            attempt_duration=duration,
            previous_delay=message.previous_delay,
            rng=OVERRIDES.rng,
        )
        delay = checks.number("delay", drawn)
    return Release(delay, number, logs.error_type(error))


# Calling a hook, sync or async, from a thread or a task, within its timeout.


MOST_OVERDUE_THREADS = 16  # How many threads of timed-out hooks may run on without using a worker.
_LONGEST_WAIT = 86_400.0


async def wait_for_thread(
    job: ThreadJob, driver: Driver, until: float, keeps_waiting: Callable[[], bool]
) -> bool:
    """Wait until a thread ends or the time is up, and return whether the thread has ended.

    A cancellation cannot stop the thread, so it is ignored for as long as `keeps_waiting` says.
    """
    while not job.ended.is_set and OVERRIDES.clock() < until:
        try:
            await driver.wait(job.ended, min(until - OVERRIDES.clock(), _LONGEST_WAIT))
        except asyncio.CancelledError:
            if not keeps_waiting():
                raise
    return job.ended.is_set


class HookCaller:
    """Calls hooks, and counts the threads that timed-out hooks have left running.

    `around` calls a hook, and does what an ORM needs before and after.
    """

    def __init__(self, around: Function = operator.call) -> None:
        self._around = around
        reset_now_and_after_fork(self, HookCaller._forget_threads)

    def _forget_threads(self) -> None:
        self._overdue: set[ThreadJob] = set()
        self._loop = _HookLoop()

    def overdue_threads(self) -> int:
        """Count the threads of timed-out hooks that are still running."""
        self._overdue -= {each for each in self._overdue.copy() if each.ended.is_set}
        return len(self._overdue)

    async def call(
        self, driver: Driver, hook: Function, message: Message, keeps_waiting: Function = bool
    ) -> object:
        """Call a hook on a suitable thread or event loop, within the hook's timeout.

        Once the hook has had its time, this sets `message.has_timed_out` and raises `TimeoutError`.
        Only that flag tells the error from a hook's own `TimeoutError`. While `keeps_waiting()` is
        true, a cancellation does not end the wait for a thread.
        """
        durable = message.durable
        until = OVERRIDES.clock() + (durable.timeout or math.inf)
        may_block_here = not driver.asynchronous and durable.timeout is None
        if may_block_here or callables.is_coroutine_function(durable.fn):
            result = self._around(hook)
        else:
            running = on_a_thread(functools.partial(self._around, hook), "spanner_retry.hook")
            if not await wait_for_thread(running, driver, until, keeps_waiting):
                self._overdue.add(running)
                message.thread_ended = running.ended
                raise _time_out(message)
            running.raise_error()
            result = running.result
        if not inspect.isawaitable(result):
            return result
        if driver.asynchronous and durable.timeout is None:
            return await result
        timeout = None if durable.timeout is None else until - OVERRIDES.clock()
        future: Any = None
        try:
            if driver.asynchronous:
                future = asyncio.ensure_future(_outcome_of(result))
                has_ended = (await asyncio.wait([future], timeout=timeout))[0]
            else:
                future = asyncio.run_coroutine_threadsafe(_outcome_of(result), self._loop.started())
                has_ended = concurrent.futures.wait([future], timeout).done
        finally:
            if future is None:
                discard(result)
            else:
                future.cancel()
        if not has_ended:
            raise _time_out(message)
        value, error = future.result()
        if error is not None:
            raise error
        return value


def _time_out(message: Message) -> TimeoutError:
    """Mark a message as timed out, and return the error to raise."""
    message.has_timed_out = True
    return TimeoutError(f"The durable hook {message.durable.name!r} ran past its timeout.")


async def _outcome_of(awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
    """Await a hook, and return its result and error. A task's `SystemExit` would stop the loop."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


class _HookLoop:
    """An event loop on a thread, for async hooks where the caller has none.

    It lasts as long as its owner, since an async client belongs to the loop that first used it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def started(self) -> asyncio.AbstractEventLoop:
        """Return the event loop, which is started on first use."""
        with self._lock:
            if self._loop is None:
                made: concurrent.futures.Future[asyncio.Future[None]] = concurrent.futures.Future()
                _start_a_real_thread(functools.partial(_run_a_loop, made))
                unused = made.result()
                self._loop = unused.get_loop()
                stop = self._loop.call_soon_threadsafe
                weakref.finalize(self, stop, unused.set_result, None).atexit = False
            return self._loop


def _start_a_real_thread(run: Callable[[], None]) -> None:
    """Start a thread of the operating system, also under gevent.

    gevent's threads are greenlets, and all the greenlets of a thread would see its loop.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(run, ())
    else:
        Context().run(on_a_thread, run, "spanner_retry.relay.loop")


def _run_a_loop(made: concurrent.futures.Future[asyncio.Future[None]]) -> None:
    """Run a new event loop on this thread, until the future that is put in `made` is done."""
    try:
        until: asyncio.Future[None] = asyncio.new_event_loop().create_future()
    except Exception as error:  # The process may have no file descriptor left.
        made.set_exception(error)
        return
    made.set_result(until)
    while not until.done():
        with suppress(SystemExit, KeyboardInterrupt):  # A hook raised it, and its task reports it.
            until.get_loop().run_until_complete(until)
    until.get_loop().close()
