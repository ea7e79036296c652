"""One `run()`, `run_async()` or `drain()`: a loop that decides on a step, and takes it."""

import asyncio
import functools
import math
from collections.abc import Callable, Coroutine
from typing import Any

from google.api_core.exceptions import PermissionDenied

from ..._core.seam import SEAM
from ..._rules import failures
from ..._runtime.drivers import Driver
from ..._runtime.interruptions import raise_if_interruption
from ..._runtime.jobs import Event, run_to_end
from ..._telemetry import metrics
from ...errors import TransactionUsageError
from .. import ordering, registry, rows, running
from ..calling import HookCaller, InAThread
from ..holder import Holder
from ..scan import PAGE, TICK, Scan
from ..store import FAILURES, Store
from ..telemetry import OutboxTelemetry
from . import deciding
from .claiming import Done, carry_out
from .deciding import Chore, HandBack, LookAhead, Sleep, Write, kind_of
from .overdue import hold_until_it_ends
from .poller import Poller
from .state import Settings, State
from .survey import Surveyor
from .troubles import Kind
from .workers import Workers

_PAGE_AHEAD = 1000
_LONGEST_OUTAGE_OF_A_DRAIN = 30.0
_SAVE_FLOOR_OF_A_DRAIN_AFTER = 1.0


class RelayRun:
    """`driver` is how it waits and runs hooks. The store has its own, which suits its database."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        driver: Driver,
        caller: HookCaller,
        telemetry: OutboxTelemetry,
    ) -> None:
        self._store = store
        self._driver = driver
        self._telemetry = telemetry
        self._holder = Holder(rows.RELAY + SEAM.new_id(), store, telemetry)
        self._links = ordering.Links()
        self._began = SEAM.clock()
        self.state = State(
            settings, {}, self._holder.held, last_taken={Chore.SAVE_FLOOR: self._began}
        )
        self.surveyor = Surveyor(store.database, store.driver, telemetry)
        self._poller = self._poller_ahead = Poller(store, PAGE, advance=settings.advance)
        self._workers = Workers(self.state, driver, caller, telemetry, self._wake_loop)
        self._loop = asyncio.get_running_loop() if driver.asynchronous else None
        self._woken, self._ended = Event(), Event()

    # Other threads and signal handlers may call these.

    def is_healthy(self) -> bool:
        return not self._ended.is_set and deciding.is_healthy(self.state, SEAM.clock())

    def stop(self) -> None:
        self.state.stop(SEAM.clock())
        self._wake_loop()

    def wake(self) -> None:
        """A commit has stored a message."""
        self.state.was_woken = True
        self._wake_loop()

    def wait_at_exit(self) -> None:
        while (self._loop is None or self._loop.is_running()) and not self._ended.block(0.1):
            pass

    # The loop

    async def check(self) -> None:
        """Raise unless the outbox can be read."""

        async def read() -> None:
            _, now = await self._store.floor_and_time()
            await Scan(now - TICK, now).page(self._store)

        await self._without_blocking(read)
        self.state.reached_at = SEAM.clock()

    async def work(self) -> None:
        try:
            running.relays[self] = self._telemetry.database
            if not self.state.settings.drains:
                self.surveyor.is_healthy = self.is_healthy
            try:
                await self._take_steps()
            except GeneratorExit:  # Its task was abandoned, and can wait for nothing.
                raise
            except BaseException:  # Ctrl-C, too, lets running hooks finish. A second one does not.
                self.stop()
                await self._take_steps()
                raise
            if self._workers.failure is not None:
                raise self._workers.failure
            if self.state.settings.drains and self.state.stop_by is None:
                await self._without_blocking(self._survey_after_a_drain)
        finally:
            self._close()

    async def _take_steps(self) -> None:
        state = self.state
        while True:
            self._woken = Event()  # Before the state is read, so that no change to it is missed.
            self._learn_names()
            self._workers.start_more()
            self._part_with_overdue_hooks()
            state.forget_vanished_troubles()
            match step := deciding.next_step(state, now := SEAM.clock()):
                case Chore.FINISH:
                    return
                case Sleep(until):
                    state.went_idle(now)
                    await self._driver.wait(self._woken, until - now)
                case HandBack(messages):
                    state.handed_back(self._workers.hand_back(messages))
                case Chore.SURVEY:
                    state.last_taken[Chore.SURVEY] = now
                    self._start_survey()
                case _:
                    state.last_taken[kind_of(step)] = now
                    await self._without_blocking(functools.partial(self._request, step, now))

    async def _request(self, step: deciding.Request, began: float) -> None:
        state = self.state
        self._holder.limit_requests(math.inf if state.stop_by is None else state.stop_by)
        try:
            match step:
                case Write():
                    await self._write(step, began)
                case Chore.POLL:
                    entries = await self._page(self._poller)
                    state.polled(entries, self._poller.is_caught_up, began, SEAM.clock(), SEAM.rng)
                case LookAhead(from_the_cursor):
                    await self._look_ahead(from_the_cursor)
                case Chore.REFRESH:
                    await self._refresh()
                case Chore.SAVE_FLOOR:
                    await self._save_floor()
                    return
        except FAILURES as error:
            raise_if_interruption(error)
            self._back_off(step, error)
        else:
            state.succeeded(kind_of(step), SEAM.clock())

    async def _write(self, write: Write, began: float) -> None:
        state, holder, plan = self.state, self._holder, write.plan
        work = write.work()
        also = functools.partial(
            carry_out, plan, state.known, holder.name, state.in_doubt, self._links
        )
        insist = plan.needs_a_transaction or bool(state.in_doubt)
        finished = [each.id for each in write.held if each.is_ordered and each.is_delivered]
        ahead = self._links.worth_reading_ahead(finished)
        done = await holder.write(also, insist=insist, only=write.held, read_ahead=ahead) or Done()
        recorded = [message for message in write.held if message.id not in state.held]
        state.wrote(plan, done, recorded, began)
        state.troubles.succeeded(work)
        self._workers.add(done.claimed)
        for entry in done.marked_dead:
            self._telemetry.marked_dead(entry.name, entry.id)
        for entry in plan.to_skip.values():
            if state.settings.names is None or entry.name in state.settings.names:
                self._telemetry.skipped(entry.name, entry.format_version)

    async def _page(self, poller: Poller) -> list[rows.Entry]:
        state = self.state
        if poller.starts_a_scan and (poller is self._poller or state.backlog.is_full(state.known)):
            state.was_woken = False  # That scan will see whatever has committed by now.
        try:
            return await poller.page()
        finally:
            state.server_time = max(state.server_time, poller.now + state.settings.advance)
            if state.settings.drains and poller.latest is None and poller.now > rows.EPOCH:
                poller.latest = poller.now  # It delivers what is due now, and only once.

    async def _look_ahead(self, from_the_cursor: bool) -> None:
        if from_the_cursor:
            self._poller_ahead = self._poller.again(_PAGE_AHEAD, self._poller.cursor)
            self.state.backlog.passed_over.clear()
        entries = await self._page(self._poller_ahead)
        self.state.looked_ahead(entries, self._poller_ahead.is_caught_up)

    async def _refresh(self) -> None:
        state, backlog = self.state, self.state.backlog
        ids = {*backlog.polled, *backlog.found_ahead, *(backlog.to_read_again - state.held.keys())}
        entries, server_time = await self._store.entries_and_time(ids)
        state.server_time = max(state.server_time, server_time)
        state.refreshed(ids, entries)

    def _back_off(self, step: deciding.Request, error: Exception) -> None:
        state, now, patience = self.state, SEAM.clock(), self._store.patience
        is_permanent = isinstance(error, TransactionUsageError) or failures.is_permanent(error)
        work = step.work() if isinstance(step, Write) else {}
        kinds = set(work.values())
        if not work:
            since = state.failed(kind_of(step), now, patience, SEAM.rng).since
        elif state.settings.drains and is_permanent and kinds == {Kind.ORDERED}:
            state.leave_for_later(work)
            since = now
        else:
            state.troubles.failed(work, now, patience, SEAM.rng)
            since = min([now, *[pace.since for pace in state.troubles.paces.values()]])
        has_lasted = state.settings.drains and now - since > _LONGEST_OUTAGE_OF_A_DRAIN
        if state.stop_by is None and (has_lasted or (is_permanent and state.reached_at is None)):
            self._telemetry.relay_failed(error)
            raise error
        if isinstance(error, PermissionDenied) and kinds != set(Kind):
            self._telemetry.denied(error, needs_order=Kind.ORDERED in kinds)
        else:
            self._telemetry.unreachable(error)

    def _part_with_overdue_hooks(self) -> None:
        """Deal with sync hooks that have timed out, and whose threads go on."""
        state = self.state
        state.overdue = {id_: each for id_, each in state.overdue.items() if not each.has_ended}
        for message in list(state.held.values()):
            if message.overdue is not None:
                state.overdue[message.id] = state.held.pop(message.id)
                store = Store(self._store.database, self._store.driver)
                given = message, message.overdue, self._holder.name, store, self._telemetry
                store.driver.background_job(functools.partial(hold_until_it_ends, *given)).start()
        has_no_worker = state.excess_threads >= state.settings.concurrency
        if state.settings.drains and has_no_worker and state.stop_by is None:
            self._telemetry.out_of_threads()
            self.stop()

    # Around it

    def _wake_loop(self) -> None:
        self._woken.set()

    def _learn_names(self) -> None:
        state, names = self.state, self.state.settings.names
        known = {n: each for n, each in registry.by_name.copy().items() if not names or n in names}
        if known.keys() - state.known.keys():  # It may have skipped messages that it now knows.
            self._poller = self._poller.again(PAGE, rows.EPOCH)
            state.is_caught_up, state.poll_at = False, -math.inf
        state.known = known

    async def _without_blocking(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """A synchronous database must not block an event loop, so its requests go to a thread."""
        if self._driver is self._store.driver:
            await work()
            return

        def stop_after_it() -> bool:  # No other step may be taken until it has ended.
            self.stop()
            return True

        request = InAThread(lambda: run_to_end(work()))
        await request.wait(self._driver, math.inf, stop_after_it)
        request.result()

    def _start_survey(self) -> None:
        polled = self.state.backlog.entries()
        self.surveyor.start(min([entry.due for entry in polled], default=None))

    async def _survey_after_a_drain(self) -> None:
        is_long = SEAM.clock() - self._began > _SAVE_FLOOR_OF_A_DRAIN_AFTER
        if is_long or metrics.instruments() is not None:
            self._start_survey()
            await self.surveyor.wait(None)
        if is_long:
            await self._save_floor()

    async def _save_floor(self) -> None:
        """For the next relay that starts, and for the operators' commands. No delivery needs it."""
        try:
            if self.surveyor.floor > self.surveyor.saved_floor:
                await self._store.save_floor(self.surveyor.floor)
        except FAILURES as error:
            raise_if_interruption(error)
            self._telemetry.unreachable(error)

    def _close(self) -> None:
        self.stop()
        self.state.delivered += sum(each.is_delivered for each in self.state.held.values())
        self._workers.close()
        if not self.state.settings.drains:
            self.surveyor.close()
        running.relays.pop(self, None)
        self._ended.set()
