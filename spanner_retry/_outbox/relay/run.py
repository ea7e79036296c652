"""One `run()` or `drain()`. A single thread talks to the database, and the workers never do."""

import functools
import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from random import SystemRandom
from typing import Any

from ..._rules import failures
from ..._runtime.interruptions import raise_if_interruption
from ..._runtime.jobs import run_to_end
from ...backoff import EqualJitter
from ...errors import TransactionUsageError
from .. import registry, rows
from ..holder import Holder
from ..messages import Message
from ..rows import Entry
from ..store import FAILURES, Store
from ..telemetry import OutboxTelemetry
from . import choosing
from .backlog import Backlog
from .claiming import carry_out
from .loop import HookLoop
from .poller import Poller
from .workers import Workers

_MOST_CHARACTERS = 32 << 20  # Of arguments in memory.
_LINGER = 0.25  # For which an ending waits, to be recorded together with others.
_LONGEST_TURN_WAIT = 5.0  # After which a message is better off with another relay.
_SUSPECT_ALONE = 2.0  # One that has run for this long holds up the next no further.
_LONGEST_OUTAGE_OF_A_DRAIN = 30.0
_POLLS_PER_SURVEY = 5
_SAVE_FLOOR_EVERY, _SAVE_FLOOR_OF_A_DRAIN_AFTER = 60.0, 1.0
_OUTAGE_BACKOFF = EqualJitter(initial=0.2, max_delay=5.0)
_RNG = SystemRandom()


class RelayRun:
    def __init__(
        self,
        store: Store,
        loop: HookLoop,
        telemetry: OutboxTelemetry,
        concurrency: int,
        poll_interval: float,
        around: Callable[[Callable[[], Any]], Any],
        *,
        drains: bool,
    ) -> None:
        self.delivered = 0
        self._store = store
        self._drains = drains
        self._poll_interval = poll_interval
        self._telemetry = telemetry
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in a signal handler.
        self._holder = Holder(rows.RELAY, store, telemetry)
        self._poller = Poller(store)
        self._workers = Workers(
            concurrency, loop, telemetry, lambda: self._wakeups.put(None), around
        )

        self._backlog = Backlog()
        self._is_planned = True  # Whether all of that has been looked at.
        self._has_polled = False
        self._names_known = len(registry.by_name)
        self._suspect: Message | None = None
        self._suspect_is_cleared_at = 0.0
        self._failures = 0

        # When each thing is next to be done.
        self._began = self._last_success = self._poll_at = self._resume_at = time.monotonic()
        self._record_at = math.inf
        self._survey_at = math.inf if drains else self._began
        self._save_at = self._began + _SAVE_FLOOR_EVERY

    def stop(self) -> None:
        self._workers.is_stopping = True
        self._wakeups.put(None)

    def work(self) -> None:
        try:
            self._loop()
        except BaseException:  # Ctrl-C, too, lets the running hooks finish. A second one does not.
            self.stop()
            self._loop()
            raise
        finally:
            self._workers.close()

    def _loop(self) -> None:
        while not self._is_over():
            try:
                if time.monotonic() >= self._resume_at:
                    run_to_end(self._turn())
                    self._failures, self._last_success = 0, time.monotonic()
            except FAILURES as error:
                raise_if_interruption(error)
                self._back_off(error)
            self._sleep()

    def _is_over(self) -> bool:
        return self._workers.is_stopping and not self._holder.held

    async def _turn(self) -> None:
        self._holder.limit_requests()
        await self._write()
        if self._workers.is_stopping:
            return
        self._holder.limit_requests()
        if self._backlog.is_stale:
            await self._backlog.refresh(self._store)
        if time.monotonic() >= self._next_poll():
            await self._poll()
        is_idle = not (self._backlog.entries or self._holder.held)
        if self._drains and self._poller.is_caught_up and is_idle:
            self.stop()
            is_long = time.monotonic() - self._began > _SAVE_FLOOR_OF_A_DRAIN_AFTER
            await self._survey(saves=is_long)
        elif (now := time.monotonic()) >= self._survey_at and self._is_planned:
            self._survey_at = now + _POLLS_PER_SURVEY * self._poll_interval
            await self._survey(saves=now >= self._save_at)

    async def _write(self) -> None:
        holder, workers = self._holder, self._workers
        longest_wait = math.inf if self._drains else _LONGEST_TURN_WAIT
        workers.hand_back(waiting_for=0 if workers.is_stopping else longest_wait)
        before, now = list(holder.held.values()), time.monotonic()
        unfinished = [message for message in before if not message.has_ended]
        if len(unfinished) < len(before):
            self._record_at = min(self._record_at, now + _LINGER if unfinished else now)
        plan = self._plan(unfinished)
        if plan.to_write or now >= min(self._record_at, holder.renew_at):
            also = functools.partial(carry_out, plan, holder.name) if plan.to_write else None
            done = await holder.write(also)
            self._record_at = math.inf
            claimed, buried = done or ([], [])
            for entry in buried:
                self._telemetry.buried(entry.name, entry.id)
            for message in claimed:
                self._start(message, plan.to_claim[message.id], now)
            self._backlog.is_stale |= len(claimed) < len(plan.to_claim)
        for entry in plan.to_skip.values():
            self._telemetry.skipped(entry.name, entry.format_version)
        self._backlog.remove(dealt_with := [*plan.to_write, *plan.to_skip])
        # What a rival took first has left room for others, and so have the messages that ended.
        gone = [message for message in before if message.id not in holder.held]
        self.delivered += sum(message.is_delivered for message in gone)
        self._is_planned = not (self._backlog.entries and (dealt_with or gone))

    def _plan(self, unfinished: list[Message]) -> choosing.Plan:
        workers = self._workers
        most = workers.count + workers.ahead
        is_running_low = len(unfinished) < max(workers.count, most / 2)
        if workers.is_stopping or (self._is_planned and not is_running_low):
            return choosing.Plan()
        room = choosing.Room(
            messages=most - len(unfinished) if is_running_low else 0,
            workers=workers.count - len(unfinished),
            characters=_MOST_CHARACTERS - sum(len(message.arguments) for message in unfinished),
            suspect=self._suspect not in unfinished
            or time.monotonic() > self._suspect_is_cleared_at,
        )
        known, held = registry.by_name, self._holder.held
        return choosing.plan(self._backlog.entries.values(), self._poller.now, known, held, room)

    def _start(self, message: Message, entry: Entry, leased_at: float) -> None:
        message.leased_at = leased_at
        self._holder.held[message.id] = message
        if choosing.is_suspect(entry, message.durable):
            self._suspect, self._suspect_is_cleared_at = message, leased_at + _SUSPECT_ALONE
        self._workers.submit(message)

    def _next_poll(self) -> float:
        if self._backlog.is_full:
            return math.inf
        if not self._poller.is_caught_up:
            return 0.0
        return math.inf if self._drains else self._poll_at

    async def _poll(self) -> None:
        if len(registry.by_name) != self._names_known:  # It may know what it has skipped.
            self._names_known = len(registry.by_name)
            self._poller.rewind()
        # Jittered, so that relays that were started together do not poll together.
        self._poll_at = time.monotonic() + self._poll_interval * _RNG.uniform(0.8, 1)
        entries = await self._poller.page()
        self._backlog.add(entries)
        self._has_polled = True
        self._is_planned &= not entries

    async def _survey(self, *, saves: bool) -> None:
        """Nothing that a delivery needs depends on it, so a failure holds nothing up."""
        try:
            if saves or not self._drains or self._telemetry.has_gauges:
                age = await self._poller.raise_the_floor()
                age = max(age, self._backlog.longest_due(self._poller.now))
                if self._telemetry.has_gauges:
                    self._telemetry.backlog(age, await self._store.count_dead())
            if saves:
                self._save_at = time.monotonic() + _SAVE_FLOOR_EVERY
                await self._poller.save_the_floor()
        except FAILURES as error:
            raise_if_interruption(error)
            self._telemetry.forget_backlog()
            self._telemetry.unreachable(error)

    def _back_off(self, error: Exception) -> None:
        now, held = time.monotonic(), self._holder.held
        is_permanent = isinstance(error, TransactionUsageError) or failures.is_permanent(error)
        has_lasted = self._drains and now - self._last_success > _LONGEST_OUTAGE_OF_A_DRAIN
        if not self._workers.is_stopping:
            if has_lasted or (is_permanent and not self._has_polled):
                raise error
        elif self._failures and all(message.has_ended for message in held.values()):
            self.delivered += sum(message.is_delivered for message in held.values())
            held.clear()  # Their leases will run out.
        self._telemetry.forget_backlog()
        self._telemetry.unreachable(error)
        self._failures += 1
        delay = _OUTAGE_BACKOFF.delay(
            attempt=self._failures, attempt_duration=0, previous_delay=0, rng=_RNG
        )
        self._resume_at = now + min(delay, self._store.patience)

    def _sleep(self) -> None:
        """Until something is to be done, or a hook ends."""
        times = [self._record_at, self._holder.renew_at, time.monotonic() + self._poll_interval]
        if not self._workers.is_stopping:
            times += self._next_poll(), self._survey_at, math.inf if self._is_planned else 0.0
        wake_at = self._resume_at if self._failures else min(times)
        with suppress(queue.Empty):
            if not self._is_over():
                self._wakeups.get(timeout=max(0.0, wake_at - time.monotonic()))
            while True:
                self._wakeups.get_nowait()
