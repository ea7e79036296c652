"""Delivering a durable hook in the call that queued it, right after the commit."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .._core.context import AttemptContext
from .._core.deadlines import leave_shared_deadline
from .._core.overrides import OVERRIDES
from .._core.participant import AttemptParticipant
from .._core.runtime import callables
from .._core.runtime.drivers import Event, Job
from .._core.state.attempt import Attempt
from . import _rows as rows
from ._delivery import MOST_OVERDUE_THREADS, HookCaller, deliver, delivery_depth
from ._holder import Holder, next_renewal, wake_relays_of
from ._messages import Durable, Message
from ._store import Store
from ._telemetry import OutboxTelemetry

# How long a call waits for its rows to be removed. The removal goes on without it.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 2.0
_PAUSE = 0.25  # Seconds to wait after a renewal has failed.
_DEEPEST = 10  # A hook that is queued inside this many nested deliveries is left to a relay.


_caller = HookCaller()


def may_run_inline(durable: Durable) -> bool:
    """Return whether the call itself may deliver a hook, or must leave the hook to a relay."""
    lacks_threads = durable.timeout and _caller.overdue_threads() >= MOST_OVERDUE_THREADS
    return durable.inline and delivery_depth() < _DEEPEST and not lacks_threads


def deliver_after_commit(
    message: Message, context: AttemptContext, *, is_stored: bool
) -> str | None:
    """Queue a message's delivery as a hook. For a stored message, return its holder's name."""
    deliveries = context.participant(_LeasedDeliveries if is_stored else _Deliveries, context)

    def hook() -> Any:
        return deliveries.driver.run_or_return_awaitable(deliveries.deliver(message))

    hook.__qualname__ = callables.name_of(message.durable.fn)  # This names the hook's span.
    context.attempt.queue_hook(functools.partial(hook))
    return deliveries.add(message)


class _Deliveries(AttemptParticipant):
    """The deliveries of one attempt. By itself, this serves a database that stores nothing."""

    def __init__(self, context: AttemptContext) -> None:
        self.driver, database = context.sender.driver, context.sender.database
        self._telemetry = OutboxTelemetry(database, context.options.policy.error_messages)

    def add(self, message: Message) -> str | None:
        """Take on a message, and return the name under which the message is leased."""
        return None

    async def deliver(self, message: Message) -> None:
        await deliver(message, self._call, self._telemetry, can_be_interrupted=True)

    async def _call(self, hook: Callable[[], Any], message: Message) -> object:
        durable = message.durable
        if durable.timeout is None and (durable.inline or self.driver.asynchronous):
            return await self.driver.call_blocking(hook)  # A blocked loop could renew no lease.
        return await _caller.call(self.driver, hook, message)


class _LeasedDeliveries(_Deliveries):
    """While the hooks run, a job renews the leases. After them, it records how each ended."""

    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        store = Store(context.sender.database, self.driver)
        self._holder = Holder(rows.CALL + OVERRIDES.new_id(), store, self._telemetry)
        self._messages: list[Message] = []
        self._hooks_are_over = Event()
        self._keeper: Job | None = None
        self._in_threads: list[Job] = []
        self._longest_wait = _SHORTEST_WAIT

    def add(self, message: Message) -> str:
        self._messages.append(message)
        return self._holder.name

    def hooks_starting(self, attempt: Attempt) -> None:
        """Start the job that renews the leases, which count from when the Commit was sent."""
        if self._keeper is None:
            for message in self._messages:
                message.leased_at = attempt.commit_began
                self._holder.held[message.id] = message
            time_left = attempt.schedule.limit - OVERRIDES.clock()
            self._longest_wait = min(_LONGEST_WAIT, max(_SHORTEST_WAIT, time_left))
            caller = None if self.driver.asynchronous else threading.current_thread()
            self._keeper = self.driver.background_job(lambda: self._keep(caller))
        self._keeper.start()

    async def deliver(self, message: Message) -> None:
        """Run a message's hook, unless its lease stays in doubt and may have gone to a relay."""
        if message.has_ended:
            return
        until = OVERRIDES.clock() + self._longest_wait
        while not message.may_start(OVERRIDES.clock()):
            now = OVERRIDES.clock()
            if message.is_lost or now >= until:
                self._telemetry.lease_ran_short(message)
                self._longest_wait = max(0.0, until - now)
                return
            await self.driver.sleep(0.01)
        run = functools.partial(super().deliver, message)
        if self.driver.asynchronous and not callables.is_coroutine_function(message.durable.fn):
            # A cancellation cannot stop its thread, so it must not end its lease.
            job = self.driver.protected_job(run)
            self._in_threads.append(job)
            await job.wait(None)
        else:
            await run()
        if message.has_timed_out:  # What hung once may hang again, and each time the caller waits.
            for each in self._messages:
                if each.started_at is None:
                    each.hand_back(OVERRIDES.clock())
            self._hooks_are_over.set()

    async def hooks_ended(self) -> None:
        assert self._keeper is not None
        self._hooks_are_over.set()
        if await self._keeper.finish(self._longest_wait) and self._holder.held:
            await self._let_go()  # The job got no thread, so the caller does its work.

    async def _keep(self, caller: threading.Thread | None) -> None:
        """Renew the leases while the hooks run, and then record how each delivery ended."""
        if threading.current_thread() is caller:
            return  # No thread was to be had, as during interpreter shutdown.
        leave_shared_deadline()
        while self._holder.held:
            wait = min(next_renewal(self._holder.held.values()) - OVERRIDES.clock(), _LONGEST_WAIT)
            running = [job for job in self._in_threads if job.is_running]
            if running and self._hooks_are_over.is_set:
                await running[0].join(wait)
            elif self._hooks_are_over.is_set:
                await self._let_go()
            elif await self.driver.wait(self._hooks_are_over, wait):
                continue
            is_due = OVERRIDES.clock() >= next_renewal(self._holder.held.values())
            if is_due and not await self._holder.try_to_write():
                await self.driver.sleep(_PAUSE)

    async def _let_go(self) -> None:
        """Record each delivery's outcome, and hand the unfinished messages over to the relays."""
        for message in self._messages:
            message.hand_back(OVERRIDES.clock())
        await self._holder.try_to_write()
        self._holder.held.clear()
        if [each for each in self._messages if each.release and each.release.wait == 0]:
            wake_relays_of(self._telemetry.database)
