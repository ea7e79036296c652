"""Holding a Spanner session for one call, within its deadline.

The client's checkout takes no timeout. Whatever may block runs in the background, and a session
that arrives after its caller left goes back to the pool.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from google.api_core import exceptions as api
from google.api_core.exceptions import (
    DeadlineExceeded,
    GoogleAPIError,
    RetryError,
    ServiceUnavailable,
)

from .._client import Pool, Rpc, Sender
from .._runtime.drivers import Driver, Job
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._state import failures
from .._state.inserts import missing_table
from .deadlines import schedule_for
from .options import Options

# What the calls on one database share about session checkouts that take long.
#
# Jobs are held weakly. A running one is kept alive by its thread or task, and one that has ended
# must not keep its database alive.


SLOW = 0.6  # How long a checkout may take before we look for the reason.
_LONGEST_PROBE = 10.0

_by_pool: weakref.WeakKeyDictionary[Any, SlowCheckouts] = weakref.WeakKeyDictionary()


def slow_checkouts(pool: Pool) -> SlowCheckouts:
    return _by_pool.setdefault(pool.manager, SlowCheckouts())


class SlowCheckouts:
    def __init__(self) -> None:
        self._abandoned: set[weakref.ref[Job]] = set()
        self._probe: weakref.ref[Job] | None = None
        self._probed_at = self._answered_at = -math.inf
        self._probe_failure = ""

    def abandon(self, job: Job) -> None:
        self._abandoned.add(weakref.ref(job, self._abandoned.discard))

    def abandoned(self) -> list[Job]:
        running = []
        for reference in list(self._abandoned):
            job = reference()
            if job is not None and job.is_running:
                running.append(job)
            else:
                self._abandoned.discard(reference)
        return running

    def check_credentials(self, sender: Sender, since: float) -> None:
        """The client hides broken credentials behind 30 s of resends, so we ask for ourselves."""
        broken = failures.broken_credentials(ServiceUnavailable(self._probe_failure), None)
        if broken is not None and self._answered_at >= since:
            raise broken
        probe, now = self._probe and self._probe(), sender.schedule.now()
        if now - self._probed_at >= SLOW and not (probe and probe.is_running):
            probe = sender.driver.background_job(lambda: self._send_probe(sender))
            self._probe, self._probed_at = weakref.ref(probe), now
            probe.start()

    async def _send_probe(self, sender: Sender) -> None:
        """Asks for a session that does not exist. All that counts is whether it can be sent."""
        rpc = Rpc(sender, "get_session", {"name": f"{sender.database.name}/sessions/probe"})
        failure = ""
        with ignoring(Exception):
            try:
                await rpc.send(sender.schedule.now() + _LONGEST_PROBE)
            except ServiceUnavailable as error:
                raise_if_interruption(error)
                failure = str(error.message)
        self._probe_failure, self._answered_at = failure, sender.schedule.now()


# Holding a Spanner session for one call, within its deadline.


_MOST_ABANDONED = 8  # Past this many, callers wait for one to end, so threads cannot pile up.
_LONGEST_CHECKIN = 0.1


class SessionLease:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._driver = sender.driver
        self._schedule = sender.schedule
        self._pool = Pool(sender.database, sender.driver)
        self._held: list[Any] = []
        self._lost_one = False
        self._released = False
        self._checkout: Job | None = None
        self._checkin: Job | None = None

    async def session(self, *, settling_until: float | None = None) -> Any:
        """Settling a commit may wait past the deadline, and needs no budget."""
        if not self._held and not self._lost_one:
            self._pool.take_at_once(self._held)
        if not self._held:
            until = self._schedule.deadline if settling_until is None else settling_until
            await self._check_out(until, free=settling_until is not None)
        return self._held[0]

    def discard(self) -> None:
        """Give up a session that the server no longer knows."""
        self._lost_one = True
        if self._held:
            self._pool.discard(self._held)

    async def release(self) -> None:
        """Return the session to its pool. Safe to repeat, since winding up can start again."""
        self._released = True
        if self._checkout is None and self._lost_one and self._pool.has_vacancy:
            self._checkout = self._driver.background_job(self._fetch)  # For the client's own use.
            self._checkout.start()
        if self._checkout is not None and self._checkout.is_running:
            slow_checkouts(self._pool).abandon(self._checkout)
        self._pool.put_at_once(self._held)
        if self._held:
            self._checkin = self._checkin or self._driver.background_job(self._put)
            time_left = self._schedule.limit - self._schedule.now()
            await self._checkin.finish(min(_LONGEST_CHECKIN, time_left))

    async def _check_out(self, until: float, *, free: bool) -> None:
        sender, checkouts = self._sender, slow_checkouts(self._pool)
        for sends in itertools.count(1):
            while len(abandoned := checkouts.abandoned()) >= _MOST_ABANDONED:
                await self._wait(abandoned[0].join, until)
            try:
                if self._checkout is None or not self._checkout.is_running:
                    self._checkout = self._driver.background_job(self._fetch)
                await self._wait(self._checkout.wait, until)
                self._checkout = None
                return
            except GoogleAPIError as error:
                raise_if_interruption(error)
                # The client has been resending for 30 s of its own, and has given up.
                cause = error.cause if isinstance(error, RetryError) else error
                broken = failures.broken_credentials(cause, None)
                if broken:
                    raise broken from cause
                if not (failures.is_transient(cause) or failures.is_cut_short(cause)):
                    raise
            sender.availability.saw_outage(cause)
            if not await sender.pause_to_resend(cause, "checkout", sends, until, free=free):
                raise self._schedule.exhausted("deadline")

    async def _wait(self, wait_for_job: Callable[[float], Awaitable[bool]], until: float) -> None:
        schedule, since = self._schedule, self._schedule.now()
        while not await wait_for_job(min(SLOW, until - schedule.now())):
            if schedule.now() >= until:
                silence = DeadlineExceeded("No Spanner session arrived")
                self._sender.availability.saw_silence(silence, since)
                raise schedule.exhausted("deadline")
            slow_checkouts(self._pool).check_credentials(self._sender, since)

    async def _fetch(self) -> None:
        await self._pool.take(self._held)
        if self._released:
            await self._put()

    async def _put(self) -> None:
        await self._pool.put(self._held)


# Sending a request of our own, outside any user's transaction, until it gets an answer.


T = TypeVar("T")


def sender_for(database: Any, driver: Driver, options: Options) -> Sender:
    """For requests that belong to no call. Its deadline starts now, and it reports nothing."""
    return Sender(database, driver, schedule_for(options), lambda *_: nullcontext())


async def send_own_request(
    sender: Sender, request: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
) -> T:
    """Send one of `own_rows`'s requests, on a session of its own, until the sender's deadline."""

    def step(session: str) -> Awaitable[T]:
        return request(sender, session, *args, sender.schedule.deadline, **kwargs)

    return await on_its_own_session(step, sender, "own")


async def on_its_own_session(step: Callable[[str], Awaitable[T]], sender: Sender, phase: str) -> T:
    """Take a session and run `step` with it, resending until the sender's deadline."""
    lease, schedule = SessionLease(sender), sender.schedule
    try:
        return await resend_until_answered(step, sender, lease, lambda: schedule.deadline, phase)
    except api.GoogleAPIError as error:
        raise_if_interruption(error)
        missing = missing_table(error, sender.database.name)
        if missing:
            raise missing from error
        raise
    finally:
        try:
            await lease.release()
        finally:
            await lease.release()  # In case an interruption cut the first short.


async def resend_until_answered(
    step: Callable[[str], Awaitable[T]],
    sender: Sender,
    lease: SessionLease,
    limit: Callable[[], float],
    phase: str,
) -> T:
    """Run `step`, which takes a session's name. Raises its last error once `limit` is near.

    This is no retry of the user's work, so no budget or health monitor has a say.
    """
    for sends in itertools.count(1):
        session = await lease.session(settling_until=limit())
        try:
            answer = await step(session.name)
        except api.GoogleAPICallError as raised:
            raise_if_interruption(raised)
            error = failures.broken_credentials(raised, sends) or raised
            if failures.is_lost_session(error):
                lease.discard()
            elif failures.is_transient(error):
                sender.availability.saw_outage(error)
            # A write that lost to another transaction is no sign of an outage.
            pauses = min(sends, 3) if isinstance(error, api.Aborted) else sends
            if failures.is_permanent(error) or not await sender.pause_to_resend(
                error, phase, pauses, limit(), free=True
            ):
                raise error from error.__cause__
        else:
            sender.availability.saw_answer()
            return answer
    raise AssertionError("count() has no end")
