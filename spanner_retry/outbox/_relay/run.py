"""One `run()`, `run_async()` or `drain()`: a loop that decides on a step, and takes it."""

import asyncio
import atexit
import contextvars
import functools
import math
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any

from google.api_core.exceptions import PermissionDenied

from ..._core.overrides import OVERRIDES
from ..._core.runtime.drivers import Driver, Event, on_a_thread, run_to_end
from ..._core.runtime.fork import clear_after_fork
from ..._core.runtime.interruptions import ignoring
from ..._core.state import failures
from ...errors import RetryLater, TransactionUsageError
from .. import _ordering as ordering
from .. import _registry as registry
from .. import _rows as rows
from .._delivery import MOST_OVERDUE_THREADS, HookCaller, deliver, wait_for_thread
from .._holder import Holder, hold_until_it_ends, relay_wakers
from .._messages import Message
from .._store import FAILURES, PAGE, TICK, Scan, Store
from .._telemetry import OutboxTelemetry, instruments
from . import deciding
from .deciding import Chore, HandBack, LookAhead, Sleep, Write, kind_of
from .planning import Done, carry_out
from .polling import Measurer, Poller
from .state import Kind, Settings, State

_PAGE_AHEAD = 1000
_LONGEST_OUTAGE_OF_A_DRAIN = 30.0
_SAVE_FLOOR_OF_A_DRAIN_AFTER = 1.0


@dataclass(eq=False, repr=False)
class RelayRun:
    """One run of a relay."""

    settings: Settings
    store: Store
    driver: Driver  # How it waits and runs hooks. The store has its own, which suits its database.
    caller: HookCaller
    telemetry: OutboxTelemetry

    def __post_init__(self) -> None:
        store, telemetry, self._began = self.store, self.telemetry, OVERRIDES.clock()
        self._holder = Holder(rows.RELAY + OVERRIDES.new_id(), store, telemetry)
        self._links = ordering.Links()
        self.state = State(self.settings, {}, self._holder.held)
        self.state.last_taken[Chore.SAVE_FLOOR] = self._began
        self.measurer = Measurer(store.database, store.driver, telemetry)
        self._poller = self._poller_ahead = Poller(store, PAGE, advance=self.settings.advance)
        self._workers = Workers(self)
        self._loop = asyncio.get_running_loop() if self.driver.asynchronous else None
        self._woken, self._ended = Event(), Event()

    # Other threads and signal handlers may call these.

    def is_healthy(self) -> bool:
        return not self._ended.is_set and deciding.is_healthy(self.state, OVERRIDES.clock())

    def stop(self) -> None:
        """Start no more hooks, and let the loop end once the running hooks have."""
        self.state.stop(OVERRIDES.clock())
        self.wake_loop()

    def wake(self) -> None:
        """Have the relay poll soon, since a commit has stored a message."""
        self.state.was_woken = True
        self.wake_loop()

    def wait_at_exit(self) -> None:
        """Block until the run has ended, or its event loop has stopped."""
        while (self._loop is None or self._loop.is_running()) and not self._ended.block(0.1):
            pass

    # The loop

    async def check(self) -> None:
        """Raise unless the outbox can be read."""

        async def read() -> None:
            _, now = await self.store.floor_and_time()
            await Scan(now - TICK, now).page(self.store)

        await self._without_blocking(read)
        self.state.reached_at = OVERRIDES.clock()

    async def work(self) -> None:
        """Take steps until the run is over. After any error, running hooks still get to finish."""
        try:
            _running[self] = None
            relay_wakers[self.wake] = self.telemetry.database
            if not self.settings.drains:
                self.measurer.is_healthy = self.is_healthy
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
            if self.settings.drains and self.state.stop_by is None:
                await self._without_blocking(self._measure_after_a_drain)
        finally:
            self._close()

    async def _take_steps(self) -> None:
        """Bring the state up to date, decide on a step and take the step, until the run is over."""
        state = self.state
        while True:
            self._woken = Event()  # Renewed before the state is read, so that no change is missed.
            self._learn_names()
            self._workers.start_more()
            self._part_with_overdue_hooks()
            state.forget_vanished_troubles()
            now = OVERRIDES.clock()
            step = deciding.next_step(state, now)
            match step:
                case Chore.FINISH:
                    return
                case Sleep(until):
                    state.went_idle(now)
                    await self.driver.wait(self._woken, until - now)
                case HandBack(messages):
                    state.handed_back(self._workers.hand_back(messages))
                case Chore.MEASURE:
                    state.last_taken[Chore.MEASURE] = now
                    self._start_measuring()
                case _:
                    state.last_taken[kind_of(step)] = now
                    await self._without_blocking(functools.partial(self._request, step, now))

    async def _request(self, step: deciding.Request, began: float) -> None:
        """Take a step that needs the database, and back off after a failure."""
        state = self.state
        self._holder.limit_requests(math.inf if state.stop_by is None else state.stop_by)
        with ignoring(*FAILURES, then=functools.partial(self._back_off, step)):
            match step:
                case Write():
                    await self._write(step, began)
                case Chore.POLL:
                    entries = await self._page(self._poller)
                    is_caught_up = self._poller.is_caught_up
                    state.polled(entries, is_caught_up, began, OVERRIDES.clock(), OVERRIDES.rng)
                case LookAhead(from_the_cursor):
                    await self._look_ahead(from_the_cursor)
                case Chore.REFRESH:
                    await self._refresh()
                case Chore.SAVE_FLOOR:
                    await self._save_floor()
                    return
            state.succeeded(kind_of(step), OVERRIDES.clock())

    async def _write(self, write: Write, began: float) -> None:
        """Run one transaction, and hand the claimed messages to the workers."""
        state, holder, plan = self.state, self._holder, write.plan
        work = write.work()
        given = plan, state.known, holder.name, state.in_doubt, self._links
        more_work = functools.partial(carry_out, *given)
        needs_a_transaction = plan.needs_a_transaction or bool(state.in_doubt)
        ahead = self._links.worth_reading_ahead([m.id for m in write.held if m.moves_a_line])
        result = await holder.write(
            more_work, needs_a_transaction=needs_a_transaction, only=write.held, read_ahead=ahead
        )
        done = result or Done()
        recorded = [message for message in write.held if message.id not in state.held]
        state.wrote(plan, done, recorded, began)
        state.troubles.succeeded(work)
        self._workers.add(done.claimed)
        for entry in done.marked_dead:
            self.telemetry.marked_dead(entry)
        for entry in plan.to_skip.values():
            if state.settings.names is None or entry.name in state.settings.names:
                self.telemetry.skipped(entry.name, entry.format_version)

    async def _page(self, poller: Poller) -> list[rows.Entry]:
        """Read a poller's next page, and note the server's time."""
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
            self._poller_ahead = replace(self._poller, page_size=_PAGE_AHEAD)
            self.state.backlog.passed_over.clear()
        entries = await self._page(self._poller_ahead)
        self.state.looked_ahead(entries, self._poller_ahead.is_caught_up)

    async def _refresh(self) -> None:
        state, backlog = self.state, self.state.backlog
        ids = {*backlog.polled, *backlog.found_ahead, *(backlog.to_read_again - state.held.keys())}
        entries, server_time = await self.store.entries_and_time(ids)
        state.server_time = max(state.server_time, server_time)
        state.refreshed(ids, entries)

    def _back_off(self, step: deciding.Request, error: Exception) -> None:
        """Blame a failure on the messages of its write, or else on the database.

        It raises only at the start, for a lasting error, or in a drain that has waited too long.
        """
        state, now, request_timeout = self.state, OVERRIDES.clock(), self.store.request_timeout
        is_permanent = isinstance(error, TransactionUsageError) or failures.is_permanent(error)
        work = step.work() if isinstance(step, Write) else {}
        kinds = set(work.values())
        if not work:
            since = state.failed(kind_of(step), now, request_timeout, OVERRIDES.rng).since
        elif state.settings.drains and is_permanent and kinds == {Kind.ORDERED}:
            state.leave_for_later(work)
            since = now
        else:
            state.troubles.failed(work, now, request_timeout, OVERRIDES.rng)
            since = min([now, *[pace.since for pace in state.troubles.paces.values()]])
        has_lasted = state.settings.drains and now - since > _LONGEST_OUTAGE_OF_A_DRAIN
        if state.stop_by is None and (has_lasted or (is_permanent and state.reached_at is None)):
            self.telemetry.relay_failed(error)
            raise error
        if isinstance(error, PermissionDenied) and kinds != set(Kind):
            self.telemetry.denied(error, needs_order=Kind.ORDERED in kinds)
        else:
            self.telemetry.unreachable(error)

    def _part_with_overdue_hooks(self) -> None:
        """Hand each timed-out ordered message to a job, and stop a drain with no worker left."""
        state = self.state
        state.overdue = {id_: each for id_, each in state.overdue.items() if not each.has_ended}
        for message in list(state.held.values()):
            if message.overdue is not None:
                state.overdue[message.id] = state.held.pop(message.id)
                store = Store(self.store.database, self.store.driver)
                given = message, message.overdue, self._holder.name, store, self.telemetry
                store.driver.background_job(functools.partial(hold_until_it_ends, *given)).start()
        has_no_worker = state.excess_threads >= state.settings.concurrency
        if state.settings.drains and has_no_worker and state.stop_by is None:
            self.telemetry.out_of_threads()
            self.stop()

    # Helpers of the loop

    def wake_loop(self) -> None:
        self._woken.set()

    def _learn_names(self) -> None:
        """Take up hooks that have been registered since the last step."""
        state, names = self.state, self.settings.names
        known = {n: each for n, each in registry.by_name.copy().items() if not names or n in names}
        if known.keys() - state.known.keys():  # It may have skipped messages that it now knows.
            self._poller = replace(self._poller, cursor=rows.EPOCH)
            state.is_caught_up, state.poll_at = False, -math.inf
        state.known = known

    async def _without_blocking(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do work that makes requests.

        A synchronous database must not block an event loop, so its requests go to a thread.
        """
        if self.driver is self.store.driver:
            await work()
            return

        def stop_after_it() -> bool:  # No other step may be taken until it has ended.
            self.stop()
            return True

        request = on_a_thread(lambda: run_to_end(work()), "spanner_retry.relay.request")
        await wait_for_thread(request, self.driver, math.inf, stop_after_it)
        request.raise_error()

    def _start_measuring(self) -> None:
        polled = self.state.backlog.entries()
        self.measurer.start(min([entry.due for entry in polled], default=None))

    async def _measure_after_a_drain(self) -> None:
        """Measure the gauges, and save the floor if the drain was long."""
        is_long = OVERRIDES.clock() - self._began > _SAVE_FLOOR_OF_A_DRAIN_AFTER
        if is_long or instruments() is not None:
            self._start_measuring()
            await self.measurer.wait()
        if is_long:
            await self._save_floor()

    async def _save_floor(self) -> None:
        """Store the floor, for the next relay and for the commands. No delivery needs it."""
        if self.measurer.floor > self.measurer.saved_floor:
            with ignoring(*FAILURES, then=self.telemetry.unreachable):
                await self.store.save_floor(self.measurer.floor)

    def _close(self) -> None:
        """Release the run's workers and gauges, and mark the run as ended."""
        self.stop()
        self.state.delivered += sum(each.is_delivered for each in self.state.held.values())
        self._workers.close()
        if not self.settings.drains:
            self.measurer.close()
        relay_wakers.pop(self.wake, None)
        _running.pop(self, None)
        self._ended.set()


_running: dict[RelayRun, None] = clear_after_fork({})


@atexit.register
def _stop_all() -> None:
    """Stop every relay as the process exits.

    One on a daemon thread would otherwise die before it had recorded its last deliveries.
    """
    runs = list(_running)
    for run in runs:
        run.stop()
    for run in runs:
        run.wait_at_exit()


# Running the messages that a relay holds, a limited number at a time, on threads or in tasks.


class Workers:
    """Runs the hooks of claimed messages.

    A worker that is done starts the next message itself, whatever the relay's loop is doing.
    """

    def __init__(self, run: RelayRun) -> None:
        self.failure: RuntimeError | None = None  # Why no more hooks can be run.
        self._state, self.driver, self._caller = run.state, run.driver, run.caller
        self.telemetry, self._wake = run.telemetry, run.wake_loop
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Message]] = {}  # The name served last comes last.
        self._running: Counter[str] = Counter()
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._for_threads: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._threads = 0
        self._is_open = True

    def add(self, messages: Iterable[Message]) -> None:
        """Queue messages for the workers. They wait for `start_more`."""
        with self._lock:
            for message in messages:
                self._waiting.setdefault(message.durable.name, deque()).append(message)

    def hand_back(self, messages: Iterable[Message]) -> list[Message]:
        """Give up the messages that have still not started, and return them."""
        with self._lock:
            unstarted = [each for each in messages if each.started_at is None]
            for message in unstarted:
                message.hand_back(OVERRIDES.clock())
        return unstarted

    def start_more(self) -> None:
        """Start waiting messages while a worker is free, the name with the fewest running first."""
        state = self._state
        with self._lock:
            state.excess_threads = max(0, self._caller.overdue_threads() - MOST_OVERDUE_THREADS)
            most = state.settings.concurrency - state.excess_threads
            while self._waiting and self._running.total() < most and state.stop_by is None:
                name = min(self._waiting, key=self._running.__getitem__)
                if self._running.total() + self._kept_from(name) >= most:
                    break
                line = self._waiting.pop(name)
                message = line.popleft()
                if line:
                    self._waiting[name] = line
                if not message.has_ended:
                    self._start(message)

    def close(self) -> None:
        """Cancel the running async hooks, and let each thread end once its hook has."""
        self._is_open = False
        for task in self._tasks:
            task.cancel()
        for _ in range(self._threads):
            self._for_threads.put(None)

    def _kept_from(self, name: str) -> int:
        """Count the workers that are kept free for ordered hooks with fewer running than `name`.

        A key's next message cannot be claimed in advance, so it would never find a worker free.
        """
        names = [each.durable.name for each in self._state.lines_about_to_move()]
        return len([each for each in names if self._running[each] < self._running[name]])

    def _start(self, message: Message) -> None:
        """Give one message a task, or a thread. A thread is kept for later messages."""
        if not self.driver.asynchronous and self._threads <= self._running.total():
            try:
                on_a_thread(self._work, "spanner_retry.relay")
                self._threads += 1
            except RuntimeError as error:  # Some Pythons start no thread during shutdown.
                self.failure = error
                self._state.stop(OVERRIDES.clock())
                return
        self._running[message.durable.name] += 1
        if self.driver.asynchronous:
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
        """Deliver one message, unless the relay is stopping or the lease has run short."""
        with self._lock:
            if message.has_ended or self._state.stop_by is not None:
                return
            now = OVERRIDES.clock()
            may_start = message.may_start(now)
            if may_start:
                message.started_at = now
        if not may_start:
            self.telemetry.lease_ran_short(message)
            return
        try:
            await deliver(message, self._call, self.telemetry, can_be_interrupted=False)
        except Exception as error:  # The worker must go on. `_finished` ends the message.
            self.telemetry.unhandled(message, error)

    async def _call(self, hook: Callable[[], object], message: Message) -> object:
        """Call a hook, and stop the relay if Python is shutting down and can run no more."""
        try:
            # `asyncio.run` ends by cancelling every task, but that stops no hook on a thread.
            return await self._caller.call(self.driver, hook, message, lambda: self._is_open)
        except RuntimeError as error:
            if threading.main_thread().is_alive() or "shutdown" not in str(error):
                raise
            # Python has shut its thread pools down. Every delivery here would fail the same way.
            self.failure = error
            error.add_note("The relay has stopped. Keep the main thread alive while it runs.")
            self._state.stop(OVERRIDES.clock())
            raise RetryLater(1) from error

    def _finished(self, message: Message) -> None:
        """Free a message's worker, start the next message, and wake the loop."""
        with self._lock:
            now = OVERRIDES.clock()
            message.hand_back(now)  # This does nothing to a message that has ended.
            self._running[message.durable.name] -= 1
            if message.started_at is not None:
                self._state.finishes.append((now, message.durable.name))
        self.start_more()
        self._wake()
