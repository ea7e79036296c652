"""Holding a Spanner session for one call, within its deadline.

The client's checkout takes no timeout. Whatever may block runs in the background, and a session
that arrives after its caller left goes back to the pool.
"""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from google.api_core.exceptions import DeadlineExceeded, GoogleAPIError, RetryError

from .._client import Pool, Sender
from .._rules import failures
from .._runtime.interruptions import raise_if_interruption
from .._runtime.jobs import Job
from .slow_checkouts import SLOW, slow_checkouts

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
        """Safe to call again."""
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
                if broken := failures.broken_credentials(cause, None):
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
