"""Whether a call retries, and after what delay. The clock and the randomness are passed in."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from types import TracebackType

from google.api_core.exceptions import Aborted

from ...backoff import Backoff, EqualJitter
from ...budget import RetryBudget
from ...errors import RetriesExhausted, _Reason
from ..runtime import checks
from . import failures

_LONGEST = 30 * 86_400.0  # Times are capped, since gRPC and threading overflow on huge timeouts.
_DRAWS = 10  # How often the backoff is asked for a delay that fits before the deadline.
_RESEND_BACKOFF = EqualJitter(initial=0.02, max_delay=1.0)
_SHORTEST_RESEND_DELAY = 0.01
_SHORTEST_ROLLBACK = 0.25


@dataclass(kw_only=True, eq=False, repr=False)
class Schedule:
    """The time, the attempts and the budget of one call."""

    seconds: float
    shared_deadline: float = math.inf
    grace: float
    max_attempts: int | None
    backoff: Backoff
    budget: RetryBudget | None
    default_retry_delay: float
    now: Callable[[], float]
    rng: Random

    def __post_init__(self) -> None:
        self.started = self.now()
        self.deadline = min(self.started + min(self.seconds, _LONGEST), self.shared_deadline)
        self.grace = min(self.grace, _LONGEST)
        self.limit = self.deadline + self.grace
        # We wait until this time for the request that brings a transaction's id. Without the id, we
        # could not roll back, and the locks of a call that gave up would block all the others.
        self.begin_limit = self.deadline + self.grace / 4
        self.attempts = 0
        self.last_error: BaseException | None = None
        self._last_traceback: TracebackType | None = None
        self._previous_delay = 0.0
        self._conflicts: dict[tuple[str, str | None], int] = {}  # Aborts, by table and column.

    @property
    def remaining(self) -> float:
        return max(0.0, self.deadline - self.now())

    @property
    def elapsed(self) -> float:
        return self.now() - self.started

    def exhausted(self, reason: _Reason) -> RetriesExhausted:
        """Build the error for a call that gives up, with the column that it lost most often."""
        most_lost = max(reversed(self._conflicts), key=self._conflicts.__getitem__, default=())
        error = RetriesExhausted(reason, self.attempts, self.elapsed, *most_lost)
        error.__cause__ = self.last_error
        if self.last_error is not None and self.last_error.__traceback__ is None:
            self.last_error.__traceback__ = self._last_traceback
        return error

    def keep_the_last_traceback(self) -> None:
        """Save the last error's traceback for `exhausted`, before an attempt clears it."""
        if self.last_error is not None:
            self._last_traceback = self.last_error.__traceback__ or self._last_traceback

    def call_ended(self) -> None:
        self._last_traceback = None

    def check_deadline(self) -> None:
        if not self.remaining:
            raise self.exhausted("deadline")

    def count_call(self) -> None:
        """Count this call towards the budget's allowance, if there is a budget."""
        if self.budget is not None:
            self.budget._count_call(self.now())

    def spend_budget(self) -> None:
        """Take one retry from the budget, or raise `RetriesExhausted`."""
        if self.budget is not None and not self.budget._try_retry(self.now()):
            raise self.exhausted("budget")

    def retry_delay(self, error: BaseException, attempt_duration: float) -> float:
        """Return the wait before the next attempt, or raise `RetriesExhausted`."""
        self.last_error = error
        abort = failures.abort_of(error)
        if abort and abort.table and not failures.is_forced_retry(error):
            location = abort.table, abort.column
            self._conflicts[location] = self._conflicts.pop(location, 0) + 1
        if self.attempts == self.max_attempts:
            raise self.exhausted("attempts")
        asked_for = failures.server_delay(error)
        floor = self.default_retry_delay if asked_for is None else asked_for
        # One unlucky draw must not end a call that has time left.
        for _ in range(_DRAWS):
            jitter = self.backoff.delay(
                attempt=self.attempts,
                attempt_duration=attempt_duration,
                previous_delay=self._previous_delay,
                rng=self.rng,
            )
            if floor + checks.number("The result of backoff.delay()", jitter) < self.remaining:
                self.spend_budget()
                self._previous_delay = jitter
                return floor + jitter
        raise self.exhausted("deadline")

    def resend_delay(self, error: BaseException, sends: int, until: float) -> float | None:
        """Return the wait before a request is resent, or `None` if none fits before `until`.

        The policy's backoff is not used, so that no setting can turn an outage into a busy loop.
        """
        floor = failures.server_delay(error) or 0.0
        jitter = _RESEND_BACKOFF.delay(
            attempt=sends, attempt_duration=0, previous_delay=0, rng=self.rng
        )
        jitter = min(jitter, (until - self.now() - floor) / 2)  # Leave time for the reply.
        return floor + jitter if jitter >= _SHORTEST_RESEND_DELAY else None

    def rollback_limit(self, *, commit_sent: bool) -> float:
        """Return the time at which to stop waiting for a Rollback."""
        now = self.now()
        limit = min(self.limit, now + max(self.grace, _SHORTEST_ROLLBACK))
        if commit_sent:
            return limit
        # A slow callback may have used up the grace, and its locks must still be released.
        return max(limit, now + min(self.grace, _SHORTEST_ROLLBACK))


# What the RPCs of one call say about the database being up, and which error to name for it.


class Verdict(enum.Enum):
    """What an RPC showed about whether the database is up."""

    ANSWERED = enum.auto()
    UNAVAILABLE = enum.auto()
    SILENT = enum.auto()  # A timeout: an outage, or only a long wait for a lock.


class Availability:
    """Follows the answers to one call's RPCs, for its health monitor."""

    def __init__(self, schedule: Schedule) -> None:
        self.verdict: Verdict | None = None  # The latest RPC decides the verdict.
        self._schedule = schedule
        self._contended = False

    def saw_answer(self) -> None:
        self.verdict = Verdict.ANSWERED

    def saw_refusal(self, error: BaseException) -> None:
        self._contended |= isinstance(error, Aborted)
        self.verdict = None if failures.lacked_credentials(error) else Verdict.ANSWERED
        self._schedule.last_error = error

    def saw_outage(self, error: BaseException) -> None:
        self.verdict, self._schedule.last_error = Verdict.UNAVAILABLE, error

    def saw_silence(self, error: BaseException, since: float) -> None:
        """Note a timeout. A short timeout, or one that follows an abort, proves no outage."""
        schedule = self._schedule
        long_enough = schedule.now() - since >= min(1.0, schedule.seconds / 2)
        if long_enough or schedule.last_error is None:
            schedule.last_error = error
        if self.verdict is not Verdict.UNAVAILABLE:
            self.verdict = Verdict.SILENT if long_enough and not self._contended else None
