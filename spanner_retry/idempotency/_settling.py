"""Finding out what became of a Commit that carried a marker row.

If the marker is there, it committed. If not, it may still be on its way, so we insert a fence under
the same id. Both are plain inserts of one key, so Spanner lets exactly one of them through, and
from then on the kind of that row is the answer, for everyone.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from google.api_core import exceptions as api
from google.api_core.datetime_helpers import DatetimeWithNanoseconds

from .._core import options
from .._core.client import Sender, own_rows
from .._core.client.own_rows import COMMIT_TIMESTAMP, Insert, Outside
from .._core.client.sessions import SessionLease, on_its_own_session, resend_until_answered
from .._core.context import AttemptContext, this_attempt
from .._core.deadlines import schedule_for
from .._core.overrides import OVERRIDES
from .._core.participant import AttemptParticipant, Participant, Run
from .._core.runtime.drivers import Driver, Job
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.state import failures
from .._core.state.attempt import Attempt
from .._core.telemetry.report import Telemetry
from .._stored.tables import Column, Expiry, our_table
from ..errors import CommitOutcomeUnknown, RetriesExhausted, TransactionUsageError

_LONGEST_ROLLBACK = 1.0


class SettlingCommits(Participant):
    """Gives each attempt of a call a `Marker`."""

    def around(self, run: Run, driver: Driver) -> Run:
        def mark_and_run(txn: Any) -> Any:
            this_attempt().participant(Marker, this_attempt())
            return run(txn)

        return mark_and_run


class Marker(AttemptParticipant):
    """Adds a marker to one attempt's Commit, and looks for it if the Commit gets no answer."""

    def __init__(self, context: AttemptContext) -> None:
        self._lease, self._telemetry = context.lease, context.telemetry
        self._settling: Job | None = None
        context.attempt.expect_own_rows()

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        expires = OVERRIDES.utc_now() + LIFETIME
        self._commit_id = CommitId(attempt.database, OVERRIDES.new_id(), expires)
        attempt.can_be_settled_by(str(self._commit_id))
        row = commit_row(self._commit_id.marker, MARKER)
        return [Insert(COMMITS.name, COMMITS.column_names, [row], is_worth_a_commit=False)]

    async def commit_left_open(self, attempt: Attempt) -> None:
        lease = self._lease
        if lease is not None:
            start = lease.sender.driver.protected_job
            self._settling = self._settling or start(lambda: self._settle(attempt, lease))
            # The job's RPCs end in time by themselves, unless an interruption cut the limit.
            time_left = attempt.commit_limit - attempt.schedule.now()
            if not await self._settling.finish(time_left, despite_cancellations=True):
                self._settling.cancel()
        self._settling = None

    async def _settle(self, attempt: Attempt, lease: SessionLease) -> None:
        """Tell the attempt what became of its Commit, if that can be learned in time."""
        if not attempt.commit_is_open or attempt.schedule.now() >= attempt.commit_limit:
            return
        telemetry, limit = self._telemetry, lambda: attempt.commit_limit
        settle = _Settler(self._commit_id, attempt).read_or_fence
        with telemetry.span("settle") as span:
            try:
                timestamp = await resend_until_answered(settle, lease, limit, "settle")
            except Exception as error:
                raise_if_interruption(error)
                telemetry.settling_failed(span, error)
                return
            if timestamp is None:
                attempt.commit_fenced()
            else:
                attempt.commit_succeeded(timestamp)
            telemetry.commit_settled(committed=timestamp is not None)


async def resolve_commit(driver: Driver, database: Any, text: object) -> datetime | None:
    """Settle a commit after its call has ended, from its `commit_id` alone."""
    commit_id = parse_commit_id(text, database.name)
    commit_id.check_fresh(OVERRIDES.utc_now())
    defaults = options.parse({})
    schedule = schedule_for(defaults)
    telemetry = Telemetry(database, "resolve", schedule, defaults.policy)
    sender = Sender(database, driver, schedule, telemetry.backoff)
    try:
        schedule.check_deadline()
        timestamp = await on_its_own_session(_Settler(commit_id).read_or_fence, sender, "settle")
    except (api.GoogleAPIError, RetriesExhausted) as error:
        raise_if_interruption(error)
        if failures.is_permanent(error):
            raise
        sent_at = commit_id.expires - LIFETIME
        raise CommitOutcomeUnknown(database.name, "", b"", None, sent_at, str(commit_id)) from error
    telemetry.commit_settled(committed=timestamp is not None)
    return timestamp


@dataclass
class _Settler:
    """Finds the marker of one Commit, or fences it.

    `attempt` is the one that sent the Commit, if its call is still under way.
    """

    commit_id: CommitId
    attempt: Attempt | None = None
    has_rolled_back: bool = False

    async def read_or_fence(self, outside: Outside) -> datetime | None:
        """Return the commit timestamp, or `None` once a fence has made the commit impossible.

        This may be called again after an error. The row may then be the marker, or our own fence.
        """
        marker, attempt = self.commit_id.marker, self.attempt
        reading = self._within(outside, 1 / 2).read(COMMITS.name, COMMITS.column_names, [marker])
        rows, server_time = await reading
        if rows:
            return _timestamp_of(*rows[0][1:])
        if attempt is None:
            self.commit_id.check_fresh(server_time)
        elif not self.has_rolled_back:
            # Try to free the locks that could hold up the fence. The answer proves nothing.
            self.has_rolled_back = True
            request = {"session": attempt.session, "transaction_id": attempt.transaction_id}
            with ignoring(api.GoogleAPICallError):
                await self._within(outside, 1 / 4, _LONGEST_ROLLBACK).send("rollback", request)
        await self._within(outside, 1 / 2).write(inserting(marker, FENCE))
        return None

    def _within(self, outside: Outside, share: float, longest: float = math.inf) -> Outside:
        """Give one RPC a share of the time left, so that a hang leaves some for the next."""
        now = outside.sender.schedule.now()
        limit = outside.until if self.attempt is None else self.attempt.commit_limit
        return outside._replace(until=now + min((limit - now) * share, longest))


def _timestamp_of(format_version: str, kind: str, written_at: str) -> datetime | None:
    """Return the commit timestamp in a marker's row, or `None` for a fence."""
    if not COMMITS.can_read(format_version) or kind not in (MARKER, FENCE):
        raise TransactionUsageError(
            "The row of this commit is in a format that this release does not know, so its outcome "
            "is still unknown. Upgrade spanner-retry."
        )
    timestamp: datetime = DatetimeWithNanoseconds.from_rfc3339(written_at)
    return timestamp if kind == MARKER else None


# The table of markers. This is a stored format: see docs/reference/tables.md.


MARKER, FENCE = "marker", "fence"  # The kinds of row in COMMITS.
MARKER_DAYS = 7


COMMITS = our_table(
    "spanner_retry_commits",
    Column("id", "text", 32),
    Column("kind", "text", 16),
    Column("written_at", "commit timestamp"),
    expiry=Expiry("written_at", MARKER_DAYS),
)


def commit_row(marker: str, kind: str) -> Sequence[object]:
    return marker, COMMITS.latest_format, kind, COMMIT_TIMESTAMP


def inserting(marker: str, kind: str) -> Any:
    """Build the mutation that inserts a marker or a fence."""
    return own_rows.writing("insert", COMMITS.name, COMMITS.column_names, commit_row(marker, kind))


# The text that lets any process settle a commit later. Users store it, so it is a format too.


# A marker outlives its id by half a day, in case the clock of the host that made it was ahead.
LIFETIME = timedelta(days=MARKER_DAYS, hours=-12)
_SHAPE = re.compile(r"(v1-([0-9a-f]{8})-([0-9]{1,11})-([0-9a-f]{32}))-([0-9a-f]{8})")


class CommitId(NamedTuple):
    """Names the marker of one Commit. Its text has checksums of the database and of itself."""

    database: str
    marker: str
    expires: datetime

    def __str__(self) -> str:
        body = f"v1-{_digest(self.database)}-{int(self.expires.timestamp())}-{self.marker}"
        return f"{body}-{_digest(body)}"

    def check_fresh(self, now: datetime) -> None:
        """Refuse an id that is so old that its marker may have been deleted."""
        if now >= self.expires:
            raise TransactionUsageError(
                f"This commit_id expired at {self.expires.isoformat()}. Its marker may be gone, so "
                "it cannot be resolved. Look for what the transaction would have written."
            )


def parse_commit_id(text: object, database: str) -> CommitId:
    """Read a `commit_id`, and refuse one that is mistyped or from another database."""
    # Without the checksum, a mistyped id would be fenced and reported as not committed.
    match = _SHAPE.fullmatch(text.strip().strip("'\"").lower()) if isinstance(text, str) else None
    if match is None or match[5] != _digest(match[1]):
        raise TransactionUsageError(
            "This is not a well-formed commit_id. Pass all of CommitOutcomeUnknown.commit_id, "
            "which is None unless the call had RetryPolicy(settle_commits=True) or a key."
        )
    if match[2] != _digest(database):
        raise TransactionUsageError(
            f"This commit_id is from another database than {database}. "
            "Pass the one that CommitOutcomeUnknown.database names."
        )
    return CommitId(database, match[4], datetime.fromtimestamp(int(match[3]), UTC))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
