"""How an attempt, and so its call, has ended. This is decided nowhere else."""

import enum
from asyncio import CancelledError
from typing import Any, NamedTuple

from ...errors import AfterCommitError, CommitOutcomeUnknown, TransactionUsageError
from ..runtime.interruptions import is_interruption, related
from .attempt import Attempt, RetryReason
from .commit_state import CommitState


class Ending(enum.StrEnum):
    COMMITTED = enum.auto()
    NOT_COMMITTED = enum.auto()
    UNKNOWN = enum.auto()
    DUPLICATE = enum.auto()  # An earlier call with the same key committed, and this one need not.


class Outcome(NamedTuple):
    """What the caller gets, or why the callback is to run again.

    With no `error`, the attempt committed, is a duplicate, asked for a rollback, or is to be
    retried.
    """

    ending: Ending
    error: BaseException | None
    result: Any = None
    retry_reason: RetryReason | None = None
    commit_id: str | None = None  # Set if the ending is unknown and the Commit has a marker.


# An interruption gets one of these notes. If it then leaves an outer call, the note is reworded.
_NOTES = {
    Ending.COMMITTED: "spanner_retry: the transaction committed. Do not run it again.",
    Ending.NOT_COMMITTED: "spanner_retry: the transaction was not committed, and no hook ran.",
    Ending.UNKNOWN: "spanner_retry: the outcome of the commit is unknown, and no hook ran.",
    Ending.DUPLICATE: "spanner_retry: the transaction committed in an earlier call with this key.",
}
_AS_NESTED = {
    _NOTES[Ending.COMMITTED]: "spanner_retry: a call made inside this one did commit.",
    _NOTES[Ending.NOT_COMMITTED]: "spanner_retry: a call made inside this one did not commit.",
    _NOTES[Ending.UNKNOWN]: "spanner_retry: a call made inside this one may have committed.",
    _NOTES[Ending.DUPLICATE]: "spanner_retry: a call made inside this one was a duplicate.",
}


def outcome_of(attempt: Attempt, *, is_last: bool = False) -> Outcome:
    """Read an attempt's outcome from its record.

    The Commit's state comes first, since no error may contradict that state. With `is_last`, no
    attempt is to follow, so an attempt that could have been retried gets an error too.
    """
    if attempt.commit_state is CommitState.COMMITTED:
        # Any other error is dropped, since the caller would take it to mean "not committed".
        error = _first(attempt.interruption, _hook_error(attempt))
        return Outcome(Ending.COMMITTED, error, attempt.result)
    if attempt.commit_is_open:
        unknown = _unknown(attempt)
        error = _first(attempt.interruption, unknown)
        return Outcome(Ending.UNKNOWN, error, commit_id=unknown.commit_id)
    error = _first(attempt.interruption, attempt.fatal)
    if attempt.rollback_failures and attempt.interruption is None:
        error = _own_error(attempt.rollback_failures[-1])
    went_wrong = attempt.retry_reason or _first(attempt.fatal, attempt.error) is not None
    if attempt.is_duplicate and not went_wrong:
        return Outcome(Ending.DUPLICATE, error, attempt.result)
    if attempt.wants_rollback and not went_wrong:
        return Outcome(Ending.NOT_COMMITTED, error, attempt.result)
    if error is None and (attempt.retry_reason is None or is_last):
        error = _own_error(attempt.error)
    return Outcome(Ending.NOT_COMMITTED, error, retry_reason=attempt.retry_reason)


def cause_of_rollback(attempt: Attempt) -> BaseException | None:
    """Return the error that kept an attempt from committing. A duplicate has none."""
    outcome = outcome_of(attempt)
    reason = outcome.retry_reason
    return _first(outcome.error, None if reason is None else reason.error)


def add_notes(
    attempt: Attempt,
    outcome: Outcome,
    handled_before: BaseException | None,
    handled: BaseException | None,
) -> None:
    """Add a note to an interruption that says whether the transaction committed.

    The note is added only if the caller could be in doubt. `handled_before` is the exception that
    the program was handling when the call began, and `handled` is the one that it is handling now.
    """
    error = outcome.error
    if error is None or attempt.is_read_only:
        return
    note, has_nested = _NOTES[outcome.ending], False
    if outcome.commit_id is not None:
        note += f" Its commit_id is {outcome.commit_id}"
    for each in related(error, stop_at=handled_before):
        notes = getattr(each, "__notes__", [])
        reworded = list(map(_as_nested, notes))
        if reworded != notes:
            each.__notes__, has_nested = reworded, True
    commit_was_sent = attempt.commit_sent_at is not None or attempt.follows_a_commit
    may_have_committed = commit_was_sent or outcome.ending is Ending.COMMITTED
    in_doubt = attempt.interruption is not None and may_have_committed
    # `asyncio.run` cancels its tasks on behalf of an exception, and drops what they raise.
    is_new = isinstance(error, CancelledError) and handled not in (handled_before, error)
    if in_doubt and is_new and handled is not None and is_interruption(handled):
        handled.add_note(note)
    if in_doubt or has_nested:
        error.add_note(note)


def _as_nested(note: str) -> str:
    """Reword an inner call's note, so that it is not read as being about the outer call."""
    for own, nested in _AS_NESTED.items():
        note = note.replace(own, nested)
    return note


def _first(error: BaseException | None, other: BaseException | None) -> BaseException | None:
    """Return the first error that is not `None`. `or` would skip an error whose length is 0."""
    return other if error is None else error


def _hook_error(attempt: Attempt) -> AfterCommitError | None:
    """Build the `AfterCommitError` for an attempt whose hooks failed, or return `None`."""
    if not attempt.hook_failures:
        return None
    error = AfterCommitError(attempt.result, attempt.hook_failures, attempt.commit_timestamp)
    error.__cause__ = attempt.hook_failures[0]
    return error


def _unknown(attempt: Attempt) -> CommitOutcomeUnknown:
    """Build the error for a Commit that is still open."""
    assert attempt.transaction_id is not None and attempt.commit_sent_at is not None
    transaction = attempt.database, attempt.session, attempt.transaction_id, attempt.tag
    error = CommitOutcomeUnknown(*transaction, attempt.commit_sent_at, attempt.commit_id)
    error.__cause__ = _first(attempt.schedule.last_error, attempt.error)
    return error


def _own_error(error: BaseException | None) -> BaseException:
    """Return the error that the caller of an uncommitted call gets.

    That is the callback's own error, unless it is the `AfterCommitError` or `CommitOutcomeUnknown`
    of another call. Those are wrapped, since the caller would take them to be about this call.
    """
    if error is None:  # An attempt that did not commit must never look like a success.
        return TransactionUsageError("The attempt ended without a Commit. Nothing was committed.")
    if not BaseExceptionGroup("", [error]).subgroup((AfterCommitError, CommitOutcomeUnknown)):
        return error
    wrapped = TransactionUsageError(
        "This transaction was not committed. Its callback, or an after_rollback hook, raised the "
        "ending of another call, which did or may have, and which is the __cause__. Catch that "
        "error where it is raised, or start the other transaction from after_commit()."
    )
    wrapped.__cause__ = error
    return wrapped
