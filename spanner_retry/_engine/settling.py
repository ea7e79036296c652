"""Finding out what became of a Commit that carried a marker row.

If the marker is there, it committed. If not, it may still be on its way, so we insert a fence under
the same id. Both are plain inserts of one key, so Spanner lets exactly one of them through, and
from then on the kind of that row is the answer, for everyone.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TypeVar

from google.api_core import exceptions as api
from google.api_core.datetime_helpers import DatetimeWithNanoseconds

from .._client import Rpc, Sender, single_use
from .._rules import tables
from .._rules.attempt import Attempt
from .._rules.commit_ids import CommitId
from .._rules.commit_state import CommitState
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._telemetry import Telemetry
from ..errors import TransactionUsageError
from .errands import persist
from .sessions import SessionLease

T = TypeVar("T")

_LONGEST_ROLLBACK = 1.0


async def settle_attempt(
    attempt: Attempt, sender: Sender, lease: SessionLease, telemetry: Telemetry
) -> None:
    """Tells the attempt what became of its Commit, if that can be learned in time."""
    assert attempt.commit_id is not None
    if not attempt.commit_is_open or sender.schedule.now() >= attempt.commit_limit:
        return
    settler = Settler(sender, lease, lambda: attempt.commit_limit)
    with telemetry.settling() as span:
        try:
            timestamp = await settler.settle(attempt.commit_id, attempt)
        except Exception as error:
            raise_if_interruption(error)
            telemetry.settling_failed(span, error)
            return
        if timestamp is None:
            attempt.commit_fenced()
        else:
            attempt.commit_succeeded(timestamp)
        telemetry.commit_settled(committed=timestamp is not None)


async def retry_if_a_key_collided(attempt: Attempt, sender: Sender, lease: SessionLease) -> None:
    """Any refusal may mean that: a duplicate can fail on the user's own rows first."""
    error, is_decided = attempt.error, attempt.retry_reason or attempt.fatal is not None
    if attempt.commit_state is not CommitState.REJECTED or error is None or is_decided:
        return
    collided = isinstance(error, api.AlreadyExists)  # If we cannot look, the next attempt will.
    with ignoring(api.GoogleAPICallError):
        settler = Settler(sender, lease, lambda: sender.schedule.deadline)
        collided = await settler.any_key_exists(list(attempt.key_rows))
    if collided:
        attempt.retry_because("key_collision", "commit", error)


class Settler:
    def __init__(self, sender: Sender, lease: SessionLease, limit: Callable[[], float]) -> None:
        self._sender = sender
        self._lease = lease
        self._limit = limit
        self._now = sender.schedule.now

    async def settle(self, commit_id: CommitId, attempt: Attempt | None = None) -> datetime | None:
        """The commit timestamp, or `None` once there can never be one.

        Raises the last error if that cannot be learned in time.
        """
        rollbacks = [] if attempt is None else [attempt]

        async def read_or_fence(session: str) -> datetime | None:
            table, columns = tables.COMMITS, tables.COMMIT_COLUMNS
            rows, server_time = await single_use.read_strongly(
                self._sender, session, table, columns, [commit_id.marker], self._share(2)
            )
            if rows:
                return _timestamp_of(*rows[0][1:])
            if attempt is None:
                commit_id.check_fresh(server_time)
            while rollbacks:
                await self._roll_back(rollbacks.pop())
            fence = tables.commit_row(commit_id.marker, tables.FENCE)
            await single_use.insert(self._sender, session, table, columns, fence, self._share(2))
            return None

        # After ALREADY_EXISTS or a lost reply, the row may be the marker or our own fence.
        return await self._persist(read_or_fence)

    async def any_key_exists(self, key_hashes: list[str]) -> bool:
        async def read(session: str) -> bool:
            rows, _ = await single_use.read_strongly(
                self._sender,
                session,
                tables.KEYS,
                tables.KEY_COLUMNS[:1],
                key_hashes,
                self._share(2),
            )
            return bool(rows)

        return await self._persist(read)

    async def _persist(self, step: Callable[[str], Awaitable[T]]) -> T:
        return await persist(step, self._sender, self._lease, self._limit, "settle")

    async def _roll_back(self, attempt: Attempt) -> None:
        """Frees the locks that could hold up the fence. Its answer proves nothing."""
        request = {"session": attempt.session, "transaction_id": attempt.transaction_id}
        until = min(self._share(4), self._now() + _LONGEST_ROLLBACK)
        with ignoring(api.GoogleAPICallError):
            await Rpc(self._sender, "rollback", request).send(until)

    def _share(self, parts: int) -> float:
        """When to give up on one RPC, so that one that hangs leaves time for the next."""
        return self._now() + (self._limit() - self._now()) / parts


def _timestamp_of(format_version: str, kind: str, written_at: str) -> datetime | None:
    if int(format_version) != tables.FORMAT_VERSION or kind not in (tables.MARKER, tables.FENCE):
        raise TransactionUsageError(
            "The row of this commit is in a format that this release does not know, so its outcome "
            "is still unknown. Upgrade spanner-retry."
        )
    timestamp: datetime = DatetimeWithNanoseconds.from_rfc3339(written_at)
    return timestamp if kind == tables.MARKER else None
