"""The threads on which a relay runs its hooks, and the event loop that async hooks share."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._outbox.messages import Message, deliver
from .._runtime.jobs import run_to_end
from .._telemetry import OutboxTelemetry

_MOST_AHEAD = 200
_SECONDS_AHEAD = 0.5


class Workers:
    def __init__(self, count: int, telemetry: OutboxTelemetry, wake: Callable[[], None]) -> None:
        self.count = count
        self.is_stopping = False
        self._telemetry = telemetry
        self._wake = wake
        self._threads = ThreadPoolExecutor(count, "spanner_retry.relay")
        self._waiting: deque[tuple[float, Message, Future[None]]] = deque()
        self._finished_at: deque[float] = deque(maxlen=_MOST_AHEAD)
        self._loop = _Loop()

    @property
    def ahead(self) -> int:
        """How many messages are worth holding beyond those that run: half a second's work."""
        since = time.monotonic() - _SECONDS_AHEAD
        return sum(at > since for at in self._finished_at.copy())

    def submit(self, message: Message) -> None:
        future = self._threads.submit(contextvars.Context().run, self._deliver, message)
        self._waiting.append((time.monotonic(), message, future))

    def hand_back(self, *, waiting_for: float) -> None:
        """Those that have not started in that many seconds."""
        while self._waiting:
            since, message, future = self._waiting[0]
            if not (message.has_started or since + waiting_for <= time.monotonic()):
                return
            self._waiting.popleft()
            if future.cancel():
                message.hand_back()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._loop.close()

    def _deliver(self, message: Message) -> None:
        try:
            if message.may_start(time.monotonic()) and not self.is_stopping:
                run_to_end(deliver(message, self._call, self._telemetry, can_be_interrupted=False))
                self._finished_at.append(time.monotonic())
        finally:
            message.hand_back()
            self._wake()

    async def _call(self, hook: Callable[[], Any]) -> None:
        if inspect.isawaitable(result := hook()):
            self._loop.wait_for(result)


class _Loop:
    """One for all hooks, since an async client belongs to the loop that first used it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Event()

    def wait_for(self, awaitable: Awaitable[object]) -> None:
        async def error_of() -> BaseException | None:
            try:
                await awaitable
            except BaseException as error:  # A SystemExit would end the loop.
                return error
            return None

        error = asyncio.run_coroutine_threadsafe(error_of(), self._started()).result()
        if error is not None:
            raise error

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._closing.set)

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                name = "spanner_retry.relay.loop"
                threading.Thread(target=self._run, args=[loop], name=name, daemon=True).start()
            return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._closing.wait())
