"""The threads on which a relay runs its hooks."""

import contextvars
import inspect
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..._runtime.jobs import run_to_end
from ..messages import Message, deliver
from ..telemetry import OutboxTelemetry
from .loop import HookLoop

_MOST_AHEAD = 50
_SECONDS_AHEAD = 0.5


class Workers:
    def __init__(
        self,
        count: int,
        loop: HookLoop,
        telemetry: OutboxTelemetry,
        wake: Callable[[], None],
        around: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.count = count
        self.is_stopping = False
        self._telemetry = telemetry
        self._wake = wake
        self._around = around
        self._threads = ThreadPoolExecutor(count, "spanner_retry.relay")
        self._waiting: deque[tuple[float, Message, Future[None]]] = deque()
        self._finished_at: deque[float] = deque(maxlen=_MOST_AHEAD)
        self._loop = loop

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

    def _deliver(self, message: Message) -> None:
        try:
            if not message.may_start(time.monotonic()):
                self._telemetry.lease_ran_short(message.durable.name, message.id)
            elif not self.is_stopping:
                run_to_end(deliver(message, self._call, self._telemetry, can_be_interrupted=False))
                self._finished_at.append(time.monotonic())
        finally:
            message.hand_back()
            self._wake()

    async def _call(self, hook: Callable[[], Any]) -> object:
        result = self._around(hook)
        return self._loop.wait_for(result) if inspect.isawaitable(result) else result
