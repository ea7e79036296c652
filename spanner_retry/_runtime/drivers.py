"""The two ways to wait and to call.

Every rule in this package is a coroutine, written once. Under `Threaded` nothing that it
awaits ever suspends, so one `send` runs it to its end, with no event loop.
"""

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from .jobs import Event, InlineJob, Job, TaskJob, ThreadJob, Work, run_to_end


class Driver(ABC):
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
        """For work that the caller may have to walk away from."""

    @abstractmethod
    def protected_job(self, work: Work) -> Job:
        """For work that bounds its own time, and that an interruption must not cut short."""

    @abstractmethod
    def time_limit(self, seconds: float) -> AbstractAsyncContextManager[asyncio.Timeout | None]:
        """End a block that takes too long, where that is possible."""


class Threaded(Driver):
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

    def time_limit(self, seconds: float) -> AbstractAsyncContextManager[None]:
        return nullcontext()


class Asyncio(Driver):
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

    def time_limit(self, seconds: float) -> asyncio.Timeout:
        return asyncio.timeout(seconds)


THREADED = Threaded()
ASYNCIO = Asyncio()


def discard(awaitable: object) -> None:
    """Drop a coroutine without Python's warning, where we raise a clearer error."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
