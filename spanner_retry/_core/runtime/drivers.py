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
from typing import Any

from .interruptions import ignoring, is_interruption, raise_if_interruption, related

Work = Callable[[], Coroutine[Any, Any, object]]


class Driver(ABC):
    """Supplies the way to wait and to call, for threads or for asyncio."""

    asynchronous: bool

    @abstractmethod
    def run_or_return_awaitable(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Hand a coroutine to code outside this package: as its result, or to be awaited."""

    @abstractmethod
    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Call into the client."""

    @abstractmethod
    def next(self, iterator: Any) -> Awaitable[Any]:
        """The next item of a stream of the client, or `None` at its end."""

    @abstractmethod
    async def call_blocking(self, fn: Callable[[], Any]) -> Any:
        """Call a user's function that may block, or return an awaitable."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def wait(self, event: Event, timeout: float) -> bool:
        """Whether the event was set in time."""

    @abstractmethod
    def background_job(self, work: Work) -> Job:
        """Make a job of work that the caller may have to walk away from."""

    @abstractmethod
    def protected_job(self, work: Work) -> Job:
        """Make a job of work that bounds its own time, and that no interruption may cut short."""

    @abstractmethod
    def time_limit(self) -> AbstractAsyncContextManager[asyncio.Timeout | None]:
        """Give a block a timeout that is yet to be set, or `None` where it cannot be ended."""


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

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        awaitable: Awaitable[Any] = fn(*args, **kwargs)
        return awaitable

    def next(self, iterator: Any) -> Awaitable[Any]:
        return anext(iterator, None)

    async def call_blocking(self, fn: Callable[[], Any]) -> Any:
        def in_a_thread() -> Any:
            try:
                return fn()
            except StopIteration as error:  # No future can hold it, so its waiter would hang.
                raise RuntimeError("a function raised StopIteration") from error

        result = fn() if inspect.iscoroutinefunction(fn) else await asyncio.to_thread(in_a_thread)
        return await result if inspect.isawaitable(result) else result

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, event: Event, timeout: float) -> bool:
        return await event.wait(timeout)

    def background_job(self, work: Work) -> Job:
        return TaskJob(work)

    def protected_job(self, work: Work) -> Job:
        return TaskJob(work)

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
    """Set once, from any thread, for waiters on any thread or loop.

    The standard library's take a lock in Python code, which an interruption can leave locked.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers.copy():
            with ignoring(RuntimeError):  # It was woken already, or its loop has closed.
                wake()

    def block(self, timeout: float) -> bool:
        """Block this thread until the event is set or the time is up, and say whether it is set."""
        woken = threading.Lock()
        woken.acquire()
        self._wakers.append(woken.release)
        if not self.is_set:
            woken.acquire(timeout=max(0.0, timeout))
        self._wakers.remove(woken.release)
        return self.is_set

    async def wait(self, timeout: float) -> bool:
        """The same, for a task."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        thread = threading.get_ident()

        def wake() -> None:
            # The threadsafe way swallows an OSError, which a time limit's exception can be.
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

    An interrupted job goes on by running its work again, which must be safe.
    """

    _most_waits = 2  # How many waits `finish` sits through.

    def __init__(self, work: Work) -> None:
        self._work = work
        self._waits = 0
        self._error: BaseException | None = None

    @property
    def is_running(self) -> bool:
        """Whether it is making progress without its caller."""
        return False

    @abstractmethod
    def start(self) -> None:
        """Let it run without its caller, if it can and has not yet."""

    @abstractmethod
    async def join(self, timeout: float | None) -> bool:
        """Start it, and say whether it ended in time."""

    async def wait(self, timeout: float | None) -> bool:
        """Wait as `join` does, and raise the job's error. This is for its owner."""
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
        """Stop it, where that is possible."""

    def raise_error(self) -> None:
        error = self._error
        if error is not None:
            self._error = None
            raise error


class InlineJob(Job):
    """Runs in its caller, who must bound its time."""

    _done = False

    def start(self) -> None:
        pass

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
    """Runs on a thread that holds up no exit, in a copy of its caller's context.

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
        """Start its thread. If none is to be had, as at the interpreter's shutdown, run it here."""
        if self._thread is None and not self.ended.is_set:
            with ignoring(RuntimeError):
                self.start_thread()
            if self._thread is None:
                contextvars.copy_context().run(self._run)

    def start_thread(self) -> None:
        """Start its thread, or raise `RuntimeError`."""
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[self._run], name=self._thread_name, daemon=True)
        already_handling = sys.exception()
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            # An interruption can break a lock in `start`, and get replaced by the complaint.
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
    """Start a call that may block. Raises `RuntimeError` if no thread is to be had."""
    job = ThreadJob(lambda: THREADED.call(fn), thread_name)
    job.start_thread()
    return job


class TaskJob(Job):
    """Runs in a task, which a cancellation of its caller does not reach."""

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
            # Entered here, so that the task begins inside the `try`. A loop's task factory may
            # refuse a coroutine that has begun, so none is used.
            try:
                run = self._run()
                run.send(None)
            except StopIteration:  # It was interrupted on the way in.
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
            self._task = None  # It was cut short, so the next wait starts it anew.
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
