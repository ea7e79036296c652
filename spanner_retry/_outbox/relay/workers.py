"""Running the messages that a relay holds, a limited number at a time, on threads or in tasks."""

import asyncio
import contextvars
import functools
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable

from ..._core.seam import SEAM
from ..._runtime.drivers import Driver
from ..._runtime.jobs import run_to_end
from ...errors import RetryLater
from ..calling import MOST_OVERDUE_THREADS, HookCaller
from ..messages import Durable, Message, deliver
from ..telemetry import OutboxTelemetry
from .state import State


class Workers:
    """A worker that is done starts the next message itself, whatever the relay's loop is doing."""

    def __init__(
        self,
        state: State,
        driver: Driver,
        caller: HookCaller,
        telemetry: OutboxTelemetry,
        wake: Callable[[], None],
    ) -> None:
        self.failure: RuntimeError | None = None  # Why no more hooks can be run.
        self._state = state
        self._driver = driver
        self._caller = caller
        self._telemetry = telemetry
        self._wake = wake
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Message]] = {}  # By name, the last served last.
        self._running: Counter[str] = Counter()
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._for_threads: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._threads = 0
        self._is_open = True

    def add(self, messages: Iterable[Message]) -> None:
        """They wait for `start_more`."""
        with self._lock:
            for message in messages:
                self._waiting.setdefault(message.durable.name, deque()).append(message)

    def hand_back(self, messages: Iterable[Message]) -> list[Message]:
        """Those that have still not started."""
        with self._lock:
            unstarted = [each for each in messages if each.started_at is None]
            for message in unstarted:
                message.hand_back(SEAM.clock())
        return unstarted

    def start_more(self) -> None:
        state = self._state
        with self._lock:
            state.excess_threads = max(0, self._caller.overdue_threads() - MOST_OVERDUE_THREADS)
            most = state.settings.concurrency - state.excess_threads
            while self._waiting and self._running.total() < most and state.stop_by is None:
                name = min(self._waiting, key=self._running.__getitem__)
                if self._running.total() + self._kept_from(name) >= most:
                    break
                message = (line := self._waiting.pop(name)).popleft()
                if line:
                    self._waiting[name] = line
                if not message.has_ended:
                    self._start(message)

    def close(self) -> None:
        """A hook that is still running is cancelled if it can be, and otherwise left alone."""
        self._is_open = False
        for task in self._tasks:
            task.cancel()
        for _ in range(self._threads):
            self._for_threads.put(None)

    def _kept_from(self, name: str) -> int:
        """How many workers wait for the next message of a key, whose name has fewer than this.

        That message cannot be claimed in advance, so it would otherwise never find a worker free.
        """
        names = [each.durable.name for each in self._state.lines_about_to_move()]
        return len([each for each in names if self._running[each] < self._running[name]])

    def _start(self, message: Message) -> None:
        if not self._driver.asynchronous and self._threads <= self._running.total():
            try:
                threading.Thread(target=self._work, name="spanner_retry.relay", daemon=True).start()
                self._threads += 1
            except RuntimeError as error:  # As at the interpreter's shutdown, in some versions.
                self.failure = error
                self._state.stop(SEAM.clock())
                return
        self._running[message.durable.name] += 1
        if self._driver.asynchronous:
            task = asyncio.Task(self._deliver(message), context=contextvars.Context())
            self._tasks[task] = None
            task.add_done_callback(self._tasks.pop)
            task.add_done_callback(lambda _: self._finished(message))
        else:
            self._for_threads.put(message)

    def _work(self) -> None:
        while (message := self._for_threads.get()) is not None:
            try:
                contextvars.Context().run(run_to_end, self._deliver(message))
            finally:
                self._finished(message)

    async def _deliver(self, message: Message) -> None:
        with self._lock:
            if message.has_ended or self._state.stop_by is not None:
                return
            if may_start := message.may_start(now := SEAM.clock()):
                message.started_at = now
        if may_start:
            call = functools.partial(self._call, message)
            try:
                await deliver(message, call, self._telemetry, can_be_interrupted=False)
            except Exception as error:  # The worker must go on. `_finished` ends the message.
                self._telemetry.unhandled(message.durable.name, message.id, error)
        else:
            self._telemetry.lease_ran_short(message.durable.name, message.id)

    async def _call(self, message: Message, hook: Callable[[], object], durable: Durable) -> object:
        try:
            # `asyncio.run` ends by cancelling every task, but that stops no hook on a thread.
            return await self._caller.call(
                self._driver, hook, durable, lambda: self._is_open, message.left_running
            )
        except RuntimeError as error:
            if threading.main_thread().is_alive() or "shutdown" not in str(error):
                raise
            # Python has shut its thread pools down. Every delivery here would fail the same way.
            self.failure = error
            error.add_note("The relay has stopped. Keep the main thread alive while it runs.")
            self._state.stop(SEAM.clock())
            raise RetryLater(1) from error

    def _finished(self, message: Message) -> None:
        with self._lock:
            message.hand_back(now := SEAM.clock())  # Unless it has ended.
            self._running[message.durable.name] -= 1
            if message.started_at is not None:
                self._state.finishes.append((now, message.durable.name))
        self.start_more()
        self._wake()
