"""Sending a request of our own, outside any user's transaction, until it gets an answer."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from google.api_core import exceptions as api

from .._client import Sender
from .._rules import failures, tables
from .._runtime.drivers import Driver
from .._runtime.interruptions import raise_if_interruption
from .deadlines import schedule_for
from .options import Options
from .sessions import SessionLease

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
    """`resend_until_answered`, until the sender's deadline."""
    lease, schedule = SessionLease(sender), sender.schedule
    try:
        return await resend_until_answered(step, sender, lease, lambda: schedule.deadline, phase)
    except api.GoogleAPIError as error:
        raise_if_interruption(error)
        if missing := tables.missing_table(error, sender.database.name):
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
