"""First in, first out, per contention key, across threads and event loops.

A call joins the lines of all its keys in one step, and runs when it heads them all. Every
line is thus in the same order, so no cycle of waiters can form.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from .._core.client import Sender
from .._core.participant import Participant
from .._core.runtime.drivers import Driver, Event
from .._core.runtime.fork import reset_now_and_after_fork
from .._core.state.attempt import Attempt
from .._core.state.schedule import Schedule
from .._core.telemetry.report import Telemetry

_LOOK_AGAIN = 0.25  # The head of a line can change to one that will never leave it.


class QueueEntry(Participant):
    """One call's position in the line of each of its keys, which it keeps over all its attempts."""

    def __init__(self, contention_keys: Iterable[Hashable]) -> None:
        self._contention_keys = contention_keys
        self._keys: list[Hashable] = []  # The same, each with its database.
        self._turn = Event()
        self._expires = math.inf

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        self._keys = [(sender.database.name, key) for key in self._contention_keys]
        # A thread always gets to leave, but a task does not if its loop is closed. Past its
        # limit it can commit nothing, so those behind it may take it out.
        if sender.driver.asynchronous:
            self._expires = sender.schedule.limit
        with telemetry.queue(self._contention_keys):
            await self._wait(sender.driver, sender.schedule)

    async def attempts_ended(self, attempt: Attempt) -> None:
        self._leave()

    async def _wait(self, driver: Driver, schedule: Schedule) -> None:
        """Join the lines, and wait until this entry heads them all."""
        with _queue.lock:
            for key in self._keys:
                _queue.lines.setdefault(key, OrderedDict())[self] = None
        while True:
            schedule.check_deadline()
            self._turn = Event()
            with _queue.lock:
                ahead = self._heads() - {self}
            if not ahead:
                return
            first = min(ahead, key=lambda entry: entry._expires)
            seconds_left = first._expires - schedule.now()
            if seconds_left <= 0:
                first._leave()
            else:
                await driver.wait(self._turn, min(seconds_left, schedule.remaining, _LOOK_AGAIN))

    def _leave(self) -> None:
        """Leave every line. Safe to repeat, and to call without having waited."""
        with _queue.lock:
            for key in self._keys:
                line = _queue.lines.get(key)
                if line is not None:
                    line.pop(self, None)
                    if not line:
                        del _queue.lines[key]
            heads = self._heads()
        for head in heads:
            head._turn.set()

    def _heads(self) -> set[QueueEntry]:
        lines = [_queue.lines.get(key) for key in self._keys]
        return {next(iter(line)) for line in lines if line}


class _KeyQueues:
    """The lines of this process, by database and key."""

    def __init__(self) -> None:
        reset_now_and_after_fork(self, _KeyQueues._empty)

    def _empty(self) -> None:
        self.lock = threading.Lock()
        self.lines: dict[Hashable, dict[QueueEntry, None]] = {}


_queue = _KeyQueues()
