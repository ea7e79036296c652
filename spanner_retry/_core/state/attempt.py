"""The record of one attempt. The record, and not what the callback raised, decides what comes next.

Other code reports events here and assigns no field. `outcome.outcome_of` reads the result. A
callback can catch any error, so a failure is always recorded here before it is raised. The verbs
differ in what the callback may still make of it, and the strongest comes first:

    Verb              For                                 The attempt then
    interrupt         an exception of the host program    ends the call with that exception
    give_up           what ends the call, at any stage    ends the call with that error
    fail              a fatal error during the attempt    ends the call, if the attempt is not over
    misuse            a mistake of the user's             fails, with a `TransactionUsageError`
    retry_because     an abort, a lost session and so on  is run again, whatever the callback does
    refused           a definite no from Spanner          is rerun, fails, or goes on, by the error
    left_unresolved   a statement of unknown effect       is run again if the callback goes on
    forbid_commit     a part of the work that has failed  fails if the callback returns
    raised            an error of the client              ends with it, if nothing stronger came
"""

import enum
from asyncio import CancelledError
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar

from google.api_core.exceptions import Aborted

from ...errors import TransactionUsageError
from ..runtime.interruptions import is_interruption, related
from . import commit_state, failures
from .commit_state import CommitEvent, CommitState
from .schedule import Schedule

E = TypeVar("E", bound=BaseException)
Cause = Literal[
    "aborted",
    "fenced",
    "forced",
    "given_back",
    "key_collision",
    "last_statement",
    "retry_on",
    "session_lost",
    "statement_failed",
]


class Stage(enum.Enum):
    """How far an attempt has got."""

    SETUP = enum.auto()
    CALLBACK = enum.auto()
    COMMIT = enum.auto()
    HOOKS = enum.auto()
    OVER = enum.auto()


_DECIDED = Stage.OVER, Stage.HOOKS

# Each listener is called when the running code, or a child of it, does work in an attempt.
work_listeners: ContextVar[tuple[Callable[["Attempt"], None], ...]] = ContextVar(
    "spanner_retry.work_listeners", default=()
)


class AttemptAborted(Aborted):
    """Unwinds a callback that will be rerun.

    The client's inner retry loops match the exact class `Aborted`, so they let this subclass out.
    """


@dataclass(frozen=True)
class RetryReason:
    """Why an attempt cannot commit although the next one might, and the phase that showed it."""

    cause: Cause
    phase: str
    error: BaseException


class Attempt:
    """The record of one run of the callback, and of its Commit.

    A call starts with attempt 0, which runs nothing and holds what goes wrong before attempt 1.
    """

    def __init__(
        self, schedule: Schedule, database: str, tag: str | None = None, is_read_only: bool = False
    ) -> None:
        self.schedule = schedule
        self.database = database
        self.tag = tag
        self.is_read_only = is_read_only  # A read-only attempt that succeeds counts as COMMITTED.
        self.number = schedule.attempts
        self.session = ""
        self.stage = Stage.SETUP
        self.transaction_id: bytes | None = None
        # True while the statement that begins the transaction is in flight.
        self.is_beginning = False
        self.hooks: list[partial[Any]] = []
        self.stored_hooks: list[partial[Any]] = []  # Durable hooks, stored with the commit.
        self.rollback_hooks: list[partial[Any]] = []  # Each is removed as it starts.
        self.result: Any = None
        self.is_duplicate = False  # An earlier call with the same key has given `result`.
        self.has_written = False  # True once the user has sent DML or buffered a mutation.
        self.wants_rollback = False  # The callback has asked to return without committing.
        self._sent_last_statement = False

        # `successor` hands these down from earlier attempts.
        self.predecessor: bytes | None = None  # The transaction whose lock priority is inherited.
        self.begin_explicitly = False  # True once a first statement has failed to bring an id.
        # True if an earlier attempt sent a Commit, which was rejected.
        self.follows_a_commit = False
        self._expects_own_rows = False

        # These record what went wrong, with the strongest kind first.
        self.interruption: BaseException | None = None
        self.rollback_failures: list[Exception] = []  # The errors of `after_rollback` hooks.
        self.fatal: BaseException | None = None  # Ends the call, whatever the callback does.
        self.retry_reason: RetryReason | None = None
        self.error: BaseException | None = None  # What the callback or the client raised.
        # This becomes the reason to retry if the callback goes on after the failure.
        self.unresolved_failure: RetryReason | None = None
        self._broken_streams: dict[object, RetryReason] = {}
        self._partial_failure: TransactionUsageError | None = None

        self.commit_state = CommitState.NOT_SENT
        self.commit_id: str | None = None  # Set if a Commit with no answer can be settled later.
        self.commit_limit = schedule.limit  # The time at which we stop waiting for the Commit.
        self.commit_sent_at: datetime | None = None
        self.commit_began = schedule.started  # `commit_sent_at`, by the schedule's clock.
        self.commit_timestamp: datetime | None = None
        self.hook_failures: tuple[Exception, ...] = ()

    def successor(self, session: str) -> "Attempt":
        """Build the next attempt, with what it needs to know of this one."""
        self.schedule.attempts += 1
        attempt = Attempt(self.schedule, self.database, self.tag, self.is_read_only)
        attempt.session = session
        attempt.follows_a_commit = self.follows_a_commit or self.commit_sent_at is not None
        attempt._expects_own_rows = self._expects_own_rows
        if session == self.session and not self.lost_its_session:
            never_began = self.transaction_id is None and self.unresolved_failure is not None
            attempt.predecessor = self.transaction_id or self.predecessor
            attempt.begin_explicitly = self.begin_explicitly or never_began
        return attempt

    @property
    def lost_its_session(self) -> bool:
        return self.retry_reason is not None and self.retry_reason.cause == "session_lost"

    @property
    def may_commit(self) -> bool:
        """Whether nothing has ruled out a Commit so far."""
        if self._has_failed or self._partial_failure is not None:
            return False
        return not (self.is_duplicate or self.wants_rollback)

    @property
    def was_declined(self) -> bool:
        """Whether the attempt is uncommitted only by the callback's choice or a refused Commit."""
        is_uncommitted = self.commit_state in (CommitState.NOT_SENT, CommitState.REJECTED)
        return is_uncommitted and not self._has_failed and not self.is_duplicate

    @property
    def _has_failed(self) -> bool:
        """Whether something has gone wrong that the callback cannot recover from."""
        return not (self.fatal is None and self.retry_reason is None and self.interruption is None)

    @property
    def _is_decided(self) -> bool:
        """Whether the attempt is over, so that work which was left behind changes nothing."""
        return self.stage in _DECIDED

    def forget_tracebacks(self, keep: BaseException | None) -> None:
        """Clear the tracebacks of this attempt's errors, except that of `keep`.

        They hold the callback's locals, in cycles that only a full garbage collection would free.
        """
        self.schedule.keep_the_last_traceback()
        reasons = self.retry_reason, self.unresolved_failure, *self._broken_streams.values()
        for error in self.error, self._partial_failure, *[each.error for each in reasons if each]:
            for each in related(error, stop_at=keep):
                each.__traceback__ = None
        self.result, self.hooks, self.stored_hooks = None, [], []

    # The callback

    def enter(self, stage: Stage) -> None:
        self.stage = stage

    def note_work(self) -> None:
        """Tell `work_listeners` of a statement, a mutation, a hook or a function that joins."""
        for listener in work_listeners.get():
            listener(self)

    def wrote(self) -> None:
        self.has_written = True

    def queue_hook(self, hook: partial[Any]) -> None:
        self.note_work()
        self.hooks.append(hook)

    def hook_was_stored(self, hook: partial[Any]) -> None:
        self.stored_hooks.append(hook)

    def drop_hooks(self, ids: Container[int]) -> None:
        """Remove the queued hooks whose `id()` is among `ids`."""
        self.hooks[:] = [hook for hook in self.hooks if id(hook) not in ids]

    def queue_rollback_hook(self, hook: partial[Any]) -> None:
        self.rollback_hooks.append(hook)

    def ask_for_rollback(self, wanted: bool) -> None:
        self.wants_rollback = wanted

    def callback_ended(self, result: Any, error: BaseException | None) -> None:
        """Record how the callback ended, and act on the failures that it caught or ignored."""
        self.stage, self.result, self.error = Stage.COMMIT, result, error
        # A stream that is still broken was never resumed, so the callback may have missed rows. The
        # client cannot resume one that went on too long without a resume token.
        for broken in list(self._broken_streams.values()):
            self.retry_because(broken.cause, broken.phase, broken.error)
        if error is not None and failures.is_forced_retry(error):
            self.retry_because("forced", "callback", error)
        has_returned = error is None and self.retry_reason is None
        if has_returned and self._partial_failure is not None and not self.wants_rollback:
            self.fail(self._partial_failure)

    def forbid_commit(self, problem: str, fix: str, cause: BaseException | None) -> None:
        """Record that a part of the work has failed. The callback may raise, but not return."""
        if self._partial_failure is None:
            self._partial_failure = TransactionUsageError(
                f"{problem}. Nothing was committed, because a part of a transaction cannot be "
                f"undone. {fix}."
            )
            self._partial_failure.__cause__ = cause

    def found_to_be_a_duplicate(self) -> None:
        """Record that an earlier call with the same key has committed, so this one must not."""
        self.is_duplicate = True

    def answer_as_a_duplicate(self, result: Any) -> None:
        """Replace the callback's result or error by the result of a call with the same key."""
        self.is_duplicate, self.result, self.error = True, result, None

    def hooks_failed(self, errors: list[Exception]) -> None:
        self.hook_failures = tuple(errors)

    def rollback_hook_failed(self, error: Exception) -> None:
        self.rollback_failures.append(error)

    # Failures

    def interrupt(self, error: BaseException) -> None:
        """Record an exception of the host program, and leave the Commit only its grace.

        A later interruption replaces an earlier one, as in Python, unless it only cancels.
        """
        if self.interruption is None or not isinstance(error, CancelledError):
            self.interruption = error
        self.commit_limit = min(self.commit_limit, self.schedule.now() + self.schedule.grace)

    def fail(self, error: E) -> E:
        """End the call with `error`, unless the attempt is over. Return `error`, to be raised."""
        return error if self._is_decided else self.give_up(error)

    def give_up(self, error: E) -> E:
        """End the call with `error`, even if the attempt is over. The first such error wins."""
        if self.fatal is None:
            self.fatal = error
        return error

    def misuse(self, problem: str, fix: str) -> TransactionUsageError:
        """Fail the attempt for a mistake of the user's, and return the error to raise."""
        has_committed = self.stage is Stage.HOOKS
        ending = "The transaction did commit" if has_committed else "Nothing was committed"
        return self.fail(TransactionUsageError(f"{problem}. {ending}. {fix}."))

    def too_late(self) -> TransactionUsageError:
        """Return the error for a transaction that is used after its callback has ended.

        The attempt fails too, unless it already has an error or a reason to retry, or is over.
        """
        error = TransactionUsageError(
            "A transaction or its result stream was used after its callback had ended, and that "
            "was not sent. Await every task, and read every stream, inside the callback."
        )
        return error if self.retry_reason or self.error is not None else self.fail(error)

    def raised(self, error: BaseException) -> None:
        """Record an error of the client, from before or after the callback."""
        if self.error is None:
            self.error = error

    def retry_because(self, cause: Cause, phase: str, error: BaseException) -> None:
        """Record a reason to run the callback again.

        The first reason is kept, but a lost session replaces any other. Once the attempt is over,
        only the fate of its Commit or a collision on its key can still be a reason.
        """
        if self._is_decided and phase != "commit" and cause != "key_collision":
            return
        if self.retry_reason is None or cause == "session_lost":
            self.retry_reason = RetryReason(cause, phase, error)

    # Statements

    def beginning(self, is_under_way: bool) -> None:
        """Record whether the statement that begins the transaction is in flight."""
        self.is_beginning = is_under_way and not self.is_read_only

    def began(self, transaction_id: bytes) -> None:
        self.transaction_id, self.is_beginning = transaction_id, False

    def may_send_last_statement(self) -> bool:
        """Decide whether a statement keeps its `last_statement` flag.

        Spanner takes no mutations after a statement with that flag. The flag is only a hint, so it
        is dropped if the Commit may have to carry rows of ours.
        """
        self._sent_last_statement = not self._expects_own_rows
        return self._sent_last_statement

    def expect_own_rows(self) -> None:
        """Note that the Commit may carry rows of ours, so no statement may be marked as last."""
        self._expects_own_rows = True
        if self._sent_last_statement:
            error = AttemptAborted("A key or a message came after last_statement=True")
            self.retry_because("last_statement", "callback", error)

    def refused(self, phase: str, error: BaseException) -> None:
        """Record Spanner's refusal of a request.

        An abort or a lost session calls for another attempt. Broken credentials, or a missing table
        of ours, end the call. Any other refusal is the callback's to handle.
        """
        if isinstance(error, Aborted):
            self.retry_because("aborted", phase, error)
        elif failures.is_lost_session(error):
            self.retry_because("session_lost", phase, error)
        elif failures.lacked_credentials(error):
            self.fail(error)
        elif missing := failures.missing_table(error, self.database):
            self.fail(missing)

    def left_unresolved(self, phase: str, error: BaseException) -> None:
        """Record a statement of unknown effect. If the callback goes on, it is run again."""
        if self.unresolved_failure is None:
            self.unresolved_failure = RetryReason("statement_failed", phase, error)
        if isinstance(error, Exception) and is_interruption(error):
            self.interrupt(error)  # An `except Exception` must not turn a time limit into a retry.

    def stream_broke(self, stream: object, phase: str, error: BaseException) -> None:
        """Record a broken stream, which forces a retry unless the client resumes the stream."""
        self._broken_streams[stream] = RetryReason("statement_failed", phase, error)

    def stream_resumed(self, stream: object) -> None:
        self._broken_streams.pop(stream, None)

    def raise_if_cannot_commit(self) -> None:
        """Stop the attempt before its next step, if it has failed or is to be run again."""
        if self.fatal is not None:
            raise self.fatal
        is_decided = self.stage in _DECIDED
        if not is_decided:
            self.retry_reason = self.retry_reason or self.unresolved_failure
        if is_decided or self.retry_reason is not None or self.interruption is not None:
            raise AttemptAborted("This attempt is over, and will not commit")

    def check_may_send(self) -> None:
        """Raise if the deadline has passed, or the attempt can no longer commit."""
        if self.schedule.now() >= self.schedule.deadline:
            self.fail(self.schedule.exhausted("deadline"))
        self.raise_if_cannot_commit()

    def check_may_run_statement(self) -> None:
        """Raise unless the callback is still running and may send a request."""
        if self.stage is not Stage.CALLBACK:
            raise self.too_late()
        self.note_work()
        self.check_may_send()

    # The Commit

    @property
    def commit_is_open(self) -> bool:
        """Whether a Commit that was sent may have been applied, or may still be."""
        return self.commit_state in (CommitState.IN_FLIGHT, CommitState.IN_DOUBT)

    @property
    def resend_limit(self) -> float:
        """The time at which resends of a Commit stop. Settling keeps half of the grace."""
        return self.commit_limit - (0 if self.commit_id is None else self.schedule.grace / 2)

    def can_be_settled_by(self, commit_id: str) -> None:
        """Record the id of the marker row by which an unanswered Commit can be settled."""
        self.commit_id = commit_id

    def commit_fenced(self) -> None:
        """Record that the Commit can never be applied, so that the callback may run again."""
        if self.commit_is_open:
            self._move(CommitEvent.FENCED)
            error = self.schedule.last_error or Aborted("The Commit was fenced")
            self.retry_because("fenced", "commit", error)

    def commit_needless(self) -> None:
        """Count the attempt as committed, since the callback did nothing that needs a Commit."""
        self.raise_if_cannot_commit()
        if self.commit_state is CommitState.NOT_SENT:
            self.commit_state = CommitState.COMMITTED

    def mock_returned(self, answer: Any, now: datetime) -> None:
        """Count the attempt as committed, with the answer of a mock of `run_in_transaction`.

        The mock has the last word, but the hooks of a callback that failed do not run.
        """
        if self.error is not None:
            self.hooks = []
        self.result, self.commit_timestamp, self.commit_state = answer, now, CommitState.COMMITTED

    def sending_commit(self, now: datetime) -> None:
        """Record that the Commit is about to be sent, or raise if it may not be.

        An open Commit may always be resent, since that is how we learn its fate.
        """
        if self.commit_state is CommitState.NOT_SENT:
            self.check_may_send()
            self.commit_sent_at, self.commit_began = now, self.schedule.now()
        elif self.commit_state is CommitState.REJECTED:
            self.raise_if_cannot_commit()
        self._move(CommitEvent.SEND)

    def commit_succeeded(self, timestamp: datetime) -> None:
        if self.commit_is_open:
            self.commit_timestamp = timestamp
            self._move(CommitEvent.OK)

    def commit_failed(self, error: BaseException) -> None:
        """Record the error that one send of the Commit got."""
        if self.commit_id is not None and self.commit_state is CommitState.IN_DOUBT:
            # The marker row will settle the Commit, so no error is trusted, not even ABORTED.
            return
        self._move(commit_state.event_of(error))
        if self.commit_state is CommitState.REJECTED and not failures.is_transient(error):
            self.refused("commit", error)

    def commit_deferred(self) -> None:
        """Record that the server wants the Commit again, with a newer precommit token."""
        self._move(CommitEvent.REFUSED)

    def commit_unanswered(self) -> None:
        """Leave the Commit in doubt, unless it is known to have been applied or was never sent."""
        self._move(CommitEvent.NO_ANSWER)

    def _move(self, event: CommitEvent) -> None:
        self.commit_state = commit_state.after(self.commit_state, event)


def cannot_write(attempt: Attempt, what: str) -> TransactionUsageError:
    """Fail the attempt for a write in a read-only function, and return the error to raise."""
    return attempt.misuse(
        f"A read-only function {what}", "Run it with run_with_retry, or without read_only=True"
    )
