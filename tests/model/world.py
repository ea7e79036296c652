"""Virtual time, shared by several processes that each have an event loop."""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import os
from datetime import UTC, datetime, timedelta
from random import Random
from unittest import mock

from spanner_retry._api import contention
from spanner_retry._core.overrides import OVERRIDES
from spanner_retry.outbox import _holder as holder
from spanner_retry.outbox._relay import run

START = datetime(2030, 1, 1, tzinfo=UTC)
_MULTIPLEXED = [f"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS{end}" for end in ("", "_FOR_RW")]
# What the package keeps for a whole process, and how to make a new one of each.
PROCESS_WIDE = [
    (holder, "relay_wakers", dict),
    (run, "_running", dict),
    (contention, "_queue", contention._KeyQueues),
]


class World:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.now = 0.0
        self.process = None  # The one that is running.
        self.processes = []
        self._agenda, self._order = [], itertools.count()

    def start_process(self, name, clock_error=0.0):
        self.processes.append(process := Process(self, name, clock_error))
        return process

    def run(self, coroutine, *, multiplexed=True):
        """Until it ends, on a process of its own. Then all the others are ended too."""
        with contextlib.ExitStack() as stack:
            overrides = {"clock": lambda: self.now, "rng": self.rng, "utc_now": self._utc_now}
            stack.enter_context(mock.patch.multiple(OVERRIDES, **overrides))
            sessions = dict.fromkeys(_MULTIPLEXED, str(multiplexed))
            stack.enter_context(mock.patch.dict(os.environ, sessions))
            for module, name, make in PROCESS_WIDE:
                stack.enter_context(mock.patch.object(module, name, make()))
            stack.callback(asyncio._set_running_loop, None)
            stack.callback(self._end_all)
            main = self.start_process("main").create_task(coroutine)
            while not main.done():
                assert self._agenda, "Everything is waiting, and nothing will wake it"
                self._step()
            return main.result()

    def schedule(self, when, handle):
        heapq.heappush(self._agenda, (when, next(self._order), handle))
        return handle

    def about(self, seconds):
        return seconds * self.rng.lognormvariate(0, 0.3)

    def chance(self, probability):
        return probability > 0 and self.rng.random() < probability

    def _utc_now(self):
        return START + timedelta(seconds=self.now + self.process.clock_error)

    def _step(self):
        when, _, handle = heapq.heappop(self._agenda)
        if handle.callback is None:
            return
        process, self.now = handle.process, max(self.now, when)
        if process.paused_until > self.now:
            self.schedule(process.paused_until, handle)
            return
        if process is not self.process:
            self.process = process
            asyncio._set_running_loop(process)
            for module, name, value in process.globals:
                setattr(module, name, value)
        handle.context.run(handle.callback, *handle.args)

    def _end_all(self):
        """Tasks that were left to the garbage collector would wind up during some later test."""
        while alive := [each for each in self.processes if each.tasks()]:
            for process in alive:
                process.kill()
            self.now += 60
            while self._agenda and self._agenda[0][0] <= self.now:
                self._step()


class Handle:
    __slots__ = ("args", "callback", "context", "process")

    def __init__(self, process, callback, args, context):
        self.process, self.callback, self.args = process, callback, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = self.args = self.context = None


class Process(asyncio.AbstractEventLoop):
    def __init__(self, world, name, clock_error):
        self.world, self.name, self.clock_error = world, name, clock_error
        self.globals = [(module, key, make()) for module, key, make in PROCESS_WIDE]
        self.paused_until = self.seconds_paused = 0.0
        self.is_dead = False

    def pause(self, seconds):
        """As for a frozen container. Its clocks run on."""
        self.paused_until = max(self.paused_until, self.world.now + seconds)
        self.seconds_paused += seconds

    def kill(self):
        """Its tasks wind up, but nothing that they do from here on reaches the world."""
        self.is_dead, self.paused_until = True, 0.0
        for task in sorted(self.tasks(), key=lambda task: int(task.get_name().split("-")[1])):
            task.cancel()

    @property
    def relays(self):
        return [] if self.is_dead else self.globals[0][2]

    def tasks(self):
        return asyncio.all_tasks(self)

    # What asyncio needs of a loop.

    def time(self):
        return self.world.now

    def call_at(self, when, callback, *args, context=None):
        return self.world.schedule(when, Handle(self, callback, args, context))

    def call_later(self, delay, callback, *args, context=None):
        # A real timer is never early, and a real clock never stands still.
        return self.call_at(self.world.now + max(delay, 0) + 1e-7, callback, *args, context=context)

    def call_soon(self, callback, *args, context=None):
        return self.world.schedule(self.world.now, Handle(self, callback, args, context))

    call_soon_threadsafe = call_soon

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        return asyncio.Task(coro, loop=self, context=context)

    def start(self, coroutine):
        """A task that inherits nothing from its starter, and whose error ends the world."""
        task = self.create_task(coroutine, context=contextvars.Context())
        task.add_done_callback(lambda _: task.cancelled() or self.is_dead or task.result())
        return task

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        if not self.is_dead:
            raise AssertionError(context["message"]) from context.get("exception")
