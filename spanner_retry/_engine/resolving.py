"""Settling a commit after its call has ended, from its `commit_id` alone."""

from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import GoogleAPIError

from .. import _client
from .._rules import commit_ids, failures, tables
from .._runtime.drivers import Driver
from .._runtime.interruptions import raise_if_interruption
from .._telemetry import Telemetry
from ..errors import CommitOutcomeUnknown, RetriesExhausted
from . import options
from .deadlines import schedule_for
from .sessions import SessionLease
from .settling import Settler


async def resolve_commit(driver: Driver, database: Any, text: object) -> datetime | None:
    commit_id = commit_ids.parse(text, database.name)
    commit_id.check_fresh(datetime.now(UTC))
    schedule = schedule_for(defaults := options.parse({}))
    telemetry = Telemetry(
        _client.Observability(database),
        database.name,
        "resolve",
        schedule,
        error_messages=defaults.policy.error_messages,
    )
    sender = _client.Sender(database, driver, schedule, telemetry.backoff)
    lease = SessionLease(sender)
    try:
        schedule.check_deadline()
        timestamp = await Settler(sender, lease, lambda: schedule.deadline).settle(commit_id)
    except (GoogleAPIError, RetriesExhausted) as error:
        raise_if_interruption(error)
        if missing := tables.missing_table(error, database.name):
            raise missing from error
        if failures.is_permanent(error):
            raise
        sent_at = commit_id.expires - commit_ids.LIFETIME
        raise CommitOutcomeUnknown(database.name, "", b"", None, sent_at, str(commit_id)) from error
    finally:
        try:
            await lease.release()
        finally:
            await lease.release()  # In case an interruption cut the first short.
    telemetry.commit_settled(committed=timestamp is not None)
    return timestamp
