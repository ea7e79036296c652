"""Calling a durable hook, sync or async, from a thread or a task, within its timeout."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .._call.seam import SEAM
from .._runtime import callables
from .._runtime.drivers import Driver, Event, discard
from .._runtime.fork import reset_now_and_after_fork
from .messages import Durable

T = TypeVar("T")
Around = Callable[[Callable[[], Any]], Any]  # Calls a hook, and does what an ORM needs around that.

MOST_OVERDUE_THREADS = 16  # Of hooks that are past their timeout, and that cannot be stopped.
_LONGEST_WAIT = 86_400.0


class InAThread(Generic[T]):
    """A call on a thread of its own, which holds up no exit."""

    def __init__(self, fn: Callable[[], T]) -> None:
        self.ended = Event()
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        run = functools.partial(contextvars.copy_context().run, self._run, fn)
        threading.Thread(target=run, name="spanner_retry.hook", daemon=True).start()

    async def wait(self, driver: Driver, until: float, insists: Callable[[], bool]) -> bool:
        """Whether it ended in time. After a cancellation, it goes on waiting if it `insists`."""
        while not self.ended.is_set and SEAM.clock() < until:
            try:
                await driver.wait(self.ended, min(until - SEAM.clock(), _LONGEST_WAIT))
            except asyncio.CancelledError:
                if not insists():
                    raise
        return self.ended.is_set

    def result(self) -> T:
        return self._outcome.result()

    def _run(self, fn: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(fn())
        except BaseException as error:
            self._outcome.set_exception(error)
        self.ended.set()


class HookCaller:
    def __init__(self, around: Around = lambda hook: hook()) -> None:
        self._around = around
        reset_now_and_after_fork(self, HookCaller._forget_threads)

    def _forget_threads(self) -> None:
        self._overdue: set[InAThread[Any]] = set()
        self._loop = _HookLoop()

    def overdue_threads(self) -> int:
        self._overdue.difference_update(
            [each for each in self._overdue.copy() if each.ended.is_set]
        )
        return len(self._overdue)

    async def call(
        self,
        driver: Driver,
        hook: Callable[[], Any],
        durable: Durable,
        insists: Callable[[], bool] = lambda: False,
        left_running: Callable[[Event], None] = lambda _: None,
    ) -> object:
        """Call a hook, on the thread or the loop that suits it.

        Raises `TimeoutError` once the hook has had its time.

        If its thread goes on, `left_running` is first given the event of that thread's end.
        """
        until = SEAM.clock() + (durable.timeout or math.inf)
        may_block_here = not driver.asynchronous and durable.timeout is None
        if may_block_here or callables.is_coroutine_function(durable.fn):
            result = self._around(hook)
        else:
            running = InAThread(functools.partial(self._around, hook))
            if not await running.wait(driver, until, insists):
                self._overdue.add(running)
                left_running(running.ended)
                raise _timed_out(durable)
            result = running.result()
        if not inspect.isawaitable(result):
            return result
        if driver.asynchronous and durable.timeout is None:
            return await result
        timeout = None if durable.timeout is None else until - SEAM.clock()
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
            raise _timed_out(durable)
        value, error = future.result()
        if error is not None:
            raise error
        return value


def _timed_out(durable: Durable) -> TimeoutError:
    return TimeoutError(f"The durable hook {durable.name!r} ran past its timeout.")


async def _outcome_of(awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
    """Raised in a task of its own, a `SystemExit` would stop the whole event loop."""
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
    """gevent's threads are greenlets, and all the greenlets of a thread would see its loop."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(run, ())
    else:
        threading.Thread(target=run, name="spanner_retry.relay.loop", daemon=True).start()


def _run_a_loop(made: concurrent.futures.Future[asyncio.Future[None]]) -> None:
    """Run a new event loop on this thread, until the future that it hands over is done."""
    try:
        until: asyncio.Future[None] = asyncio.new_event_loop().create_future()
    except Exception as error:  # As when the process has no file descriptor left.
        made.set_exception(error)
        return
    made.set_result(until)
    while not until.done():
        with suppress(SystemExit, KeyboardInterrupt):  # A hook's, which is told so by its task.
            until.get_loop().run_until_complete(until)
    until.get_loop().close()
