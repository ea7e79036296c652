"""The two ways to wait and to call, and work that can outlast its caller.

Every rule in this package is an `async def`, so that it is written once. That does not mean that it
needs an event loop. Under `Threaded`, whatever a rule awaits simply blocks and never suspends, so
one `send` runs the coroutine to its end. Under `Asyncio`, the same awaits really suspend.

A `Job` is work that goes on, or can be taken up again, when its caller is interrupted.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

from .interruptions import ignoring, is_interruption, raise_if_interruption, related

Work = Callable[[], Coroutine[Any, Any, object]]


class Driver(Protocol):
    """Supplies the way to wait and to call, for threads or for asyncio."""

    asynchronous: bool

    def run_or_return_awaitable(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine and return its result, or under asyncio return it to be awaited."""

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Call a function of the client, which is async only under asyncio."""

    def next(self, iterator: Any) -> Awaitable[Any]:
        """Return the next item of one of the client's streams, or `None` at its end."""

    async def call_blocking(self, fn: Callable[[], Any]) -> Any:
        """Call a user's function that may block or be async, without blocking an event loop."""

    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds`."""

    async def wait(self, event: Event, timeout: float) -> bool:
        """Wait for an event, and return whether it was set in time."""

    def background_job(self, work: Work) -> Job:
        """Make a job of work that the caller may have to walk away from."""

    def protected_job(self, work: Work) -> Job:
        """Make a job of work that bounds its own time, and that no interruption may cut short."""

    def time_limit(self) -> AbstractAsyncContextManager[asyncio.Timeout | None]:
        """Return a timeout that is yet to be set. Threads cannot be cancelled, and get `None`."""


class Threaded(Driver):
    """Blocks its thread wherever it has to wait, so that no coroutine ever suspends."""

    asynchronous = False

    def run_or_return_awaitable(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return run_to_end(coroutine)

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    async def next(self, iterator: Any) -> Any:
        return next(iterator, None)

    async def call_blocking(self, fn: Callable[[], Any]) -> Any:
        result = fn()
        if inspect.isawaitable(result):
            discard(result)
            raise TypeError("a synchronous call cannot await a coroutine function")
        return result

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, event: Event, timeout: float) -> bool:
        return event.block(timeout)

    def background_job(self, work: Work) -> Job:
        return ThreadJob(work)

    def protected_job(self, work: Work) -> Job:
        return InlineJob(work)

    def time_limit(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()


class Asyncio(Driver):
    """Suspends its task wherever it has to wait."""

    asynchronous = True

    def run_or_return_awaitable(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def next(self, iterator: Any) -> Awaitable[Any]:
        return anext(iterator, None)

    async def call_blocking(self, fn: Callable[[], Any]) -> Any:
        def in_a_thread() -> Any:
            try:
                return fn()
            except StopIteration as error:  # A future cannot hold this, so the waiter would hang.
                raise RuntimeError("a function raised StopIteration") from error

        result = fn() if inspect.iscoroutinefunction(fn) else await asyncio.to_thread(in_a_thread)
        return await result if inspect.isawaitable(result) else result

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, event: Event, timeout: float) -> bool:
        return await event.wait(timeout)

    def background_job(self, work: Work) -> Job:
        return TaskJob(work)

    protected_job = background_job

    def time_limit(self) -> asyncio.Timeout:
        return asyncio.timeout(None)


THREADED = Threaded()
ASYNCIO = Asyncio()


def discard(awaitable: object) -> None:
    """Drop a coroutine without Python's warning, where we raise a clearer error."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()


# Work that goes on, or can be taken up again, when its caller is interrupted.


_tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("a coroutine suspended under the threaded driver")


class Event:
    """An event that is set once, from any thread, for waiters on any thread or loop.

    `threading.Event` takes a lock in Python code, which an interruption can leave locked.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers.copy():
            with ignoring(RuntimeError):  # The waiter was woken already, or its loop has closed.
                wake()

    def block(self, timeout: float) -> bool:
        """Block this thread until the event is set or the time is up. Return whether it is set."""
        woken = threading.Lock()
        woken.acquire()
        self._wakers.append(woken.release)
        if not self.is_set:
            woken.acquire(timeout=max(0.0, timeout))
        self._wakers.remove(woken.release)
        return self.is_set

    async def wait(self, timeout: float) -> bool:
        """Suspend this task until the event is set or the time is up. Return whether it is set."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        thread = threading.get_ident()

        def wake() -> None:
            # `call_soon_threadsafe` swallows any OSError, and a time limit's exception can be one.
            is_own = threading.get_ident() == thread and loop.is_running()
            (loop.call_soon if is_own else loop.call_soon_threadsafe)(woken.set)

        self._wakers.append(wake)
        timer = loop.call_later(timeout, woken.set)
        try:
            if not self.is_set:
                await woken.wait()
        finally:
            timer.cancel()
            self._wakers.remove(wake)
        return self.is_set


class Job(ABC):
    """Work that can outlast an interruption of its caller.

    An interrupted job goes on by running its work again, so the work must be safe to repeat.
    """

    _most_waits = 2  # After this many calls, `finish` no longer waits.

    def __init__(self, work: Work) -> None:
        self._work = work
        self._waits = 0
        self._error: BaseException | None = None

    @property
    def is_running(self) -> bool:
        """Whether the job is making progress without its caller."""
        return False

    def start(self) -> None:
        """Let the job run without its caller, if it can and has not started yet."""

    @abstractmethod
    async def join(self, timeout: float | None) -> bool:
        """Start the job, wait for it, and return whether it ended in time."""

    async def wait(self, timeout: float | None) -> bool:
        """Wait as `join` does, and then raise the job's error. Only the job's owner calls this."""
        ended = await self.join(timeout)
        self.raise_error()
        return ended

    async def finish(
        self, timeout: float | None = None, *, despite_cancellations: bool = False
    ) -> bool:
        """Wait for the job, unless the caller keeps being interrupted and so wants to leave.

        With `despite_cancellations`, repeated cancellations do not count. Some frameworks send one
        at every `await`, whereas a second Ctrl-C is meant.
        """
        self._waits += 1
        if self._waits <= self._most_waits:
            return await self.wait(timeout)
        self.start()
        return False

    def cancel(self) -> None:
        """Stop the job, if its kind can be stopped."""

    def raise_error(self) -> None:
        """Raise the error that the job ended with, if any, and only once."""
        error = self._error
        if error is not None:
            self._error = None
            raise error


class InlineJob(Job):
    """A job that runs in its caller's thread. The work must bound its own time."""

    _done = False

    async def join(self, timeout: float | None) -> bool:
        if not self._done:
            try:
                await self._work()
            except Exception as error:
                raise_if_interruption(error)
                self._done = True
                raise
            self._done = True
        return True


class ThreadJob(Job):
    """A job that runs on a daemon thread, in a copy of its caller's context.

    Jobs, hooks with a timeout and a relay's workers all get their threads in this way.
    """

    def __init__(self, work: Work, thread_name: str = "spanner_retry") -> None:
        super().__init__(work)
        self.ended = Event()
        self.result: Any = None
        self._thread_name = thread_name
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive() and not self.ended.is_set

    def start(self) -> None:
        """Start the job's thread. If none can be started, as at shutdown, run the job here."""
        if self._thread is None and not self.ended.is_set:
            with ignoring(RuntimeError):
                self.start_thread()
            if self._thread is None:
                contextvars.copy_context().run(self._run)

    def start_thread(self) -> None:
        """Start the job's thread, or raise `RuntimeError`."""
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[self._run], name=self._thread_name, daemon=True)
        already_handling = sys.exception()
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            # An interruption inside `start` can break a lock, whose RuntimeError then hides it.
            for each in related(error, stop_at=already_handling):
                if is_interruption(each):
                    raise each from None
            raise

    async def join(self, timeout: float | None) -> bool:
        self.start()
        return self.ended.block(threading.TIMEOUT_MAX if timeout is None else timeout)

    def _run(self) -> None:
        try:
            self.result = run_to_end(self._work())
        except BaseException as error:
            self._error = error
        self.ended.set()


def on_a_thread(fn: Callable[[], object], thread_name: str) -> ThreadJob:
    """Call `fn` on a new thread, or raise `RuntimeError` if no thread can be started."""
    job = ThreadJob(lambda: THREADED.call(fn), thread_name)
    job.start_thread()
    return job


class TaskJob(Job):
    """A job that runs in its own task, which a cancellation of its caller does not reach."""

    _most_waits = 3  # `asyncio.run` ends by cancelling both the caller and the task.

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._task: asyncio.Task[None] | None = None
        self._is_awaited = False

    @property
    def is_running(self) -> bool:
        task = self._task
        return task is not None and not task.done() and not task.get_loop().is_closed()

    def start(self) -> None:
        if self._task is None:
            # Step into `_run` here, so that even an immediate cancellation lands inside its `try`.
            # A loop's task factory may refuse a coroutine that has begun, so we bypass the factory.
            try:
                run = self._run()
                run.send(None)
            except StopIteration:  # `_run` was interrupted in that first step, and has ended.
                self.raise_error()
            self._task = task = asyncio.Task(run)
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)

    async def join(self, timeout: float | None) -> bool:
        self.start()
        task = self._task
        assert task is not None
        if not task.done() and (timeout is None or timeout > 0):
            self._is_awaited = True
            try:
                await asyncio.wait([task], timeout=timeout)
            finally:
                self._is_awaited = False
        if self._error is not None and is_interruption(self._error):
            self._task = None  # The work was cut short, so the next wait starts it anew.
        return task.done()

    async def finish(
        self, timeout: float | None = None, *, despite_cancellations: bool = False
    ) -> bool:
        return await (self.wait(timeout) if despite_cancellations else super().finish(timeout))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        try:
            await asyncio.sleep(0)
            await self._work()
        except BaseException as error:
            self._error = error
            if isinstance(error, KeyboardInterrupt | SystemExit) and not self._is_awaited:
                raise
