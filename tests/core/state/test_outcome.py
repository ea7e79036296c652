"""Which ending wins when several things happen to one attempt, and what its notes then say."""

from asyncio import CancelledError
from datetime import UTC, datetime

import pytest
from google.api_core import exceptions as api

from spanner_retry import RetryPolicy, TransactionUsageError
from spanner_retry._core.state.attempt import Attempt, Stage
from spanner_retry._core.state.outcome import Ending, add_notes, cause_of_rollback, outcome_of

from ...harness import Clock, said
from .test_schedule import schedule_of

NOW = datetime.now(UTC)


def running(**options):
    attempt = Attempt(schedule_of(RetryPolicy(), Clock()), "db", **options).successor("session")
    attempt.enter(Stage.CALLBACK)
    attempt.began(b"id")
    return attempt


def committing(**options):
    attempt = running(**options)
    attempt.callback_ended("result", None)
    attempt.sending_commit(NOW)
    return attempt


def interrupted(attempt, error, handled_before=None, handled=None):
    attempt.interrupt(error)
    add_notes(attempt, outcome_of(attempt), handled_before, handled)
    return error


def test_an_abort_is_no_error_until_the_last_attempt():
    attempt, abort = running(), api.Aborted("")
    attempt.refused("dml", abort)
    attempt.callback_ended(None, abort)
    assert (outcome_of(attempt).error, outcome_of(attempt, is_last=True).error) == (None, abort)
    assert cause_of_rollback(attempt) is abort


def test_an_attempt_that_sent_no_commit_is_no_success():
    attempt = running()
    attempt.callback_ended("result", None)
    assert isinstance(outcome_of(attempt).error, TransactionUsageError)


@pytest.mark.parametrize("trouble", [None, "abort", "error", "misuse"])
@pytest.mark.parametrize("ending", [Ending.DUPLICATE, Ending.NOT_COMMITTED])
def test_a_result_with_no_commit_stands_only_if_nothing_went_wrong(ending, trouble):
    attempt, error = running(), None
    if ending is Ending.DUPLICATE:
        attempt.found_to_be_a_duplicate()
    else:
        attempt.ask_for_rollback(True)
    if trouble == "abort":
        attempt.refused("dml", api.Aborted(""))
    elif trouble == "misuse":
        error = attempt.misuse("A problem", "A fix")
    elif trouble == "error":
        error = LookupError()
    attempt.callback_ended("result", error if trouble == "error" else None)

    outcome = outcome_of(attempt)
    expected = (Ending.NOT_COMMITTED, error, None) if trouble else (ending, None, "result")
    assert (outcome.ending, outcome.error, outcome.result) == expected
    assert (outcome.retry_reason is not None) == (trouble == "abort")
    assert (cause_of_rollback(attempt) is None) == (trouble is None)


@pytest.mark.parametrize("count", [1, 3])
def test_the_last_failure_of_a_rollback_hook_wins_except_over_an_interruption(count):
    attempt, failures = running(), [KeyError(number) for number in range(count)]
    attempt.callback_ended(None, LookupError())
    for failure in failures:
        attempt.rollback_hook_failed(failure)
    assert outcome_of(attempt).error is failures[-1]
    attempt.interrupt(stop := KeyboardInterrupt())
    assert outcome_of(attempt).error is stop


def test_the_first_hook_that_failed_is_the_cause():
    attempt, failures = committing(), [KeyError(), OSError(), ValueError()]
    attempt.commit_succeeded(NOW)
    attempt.hooks_failed(failures)
    assert outcome_of(attempt).error.__cause__ is failures[0]


@pytest.mark.parametrize("commit_id", [None, "v1-abc"])
def test_the_note_of_an_unknown_commit_has_its_id(commit_id):
    attempt = committing()
    if commit_id:
        attempt.can_be_settled_by(commit_id)
    [note] = interrupted(attempt, KeyboardInterrupt()).__notes__
    assert note.endswith("Its commit_id is v1-abc" if commit_id else "no hook ran.")


def test_a_commit_that_was_not_needed_is_noted_too():
    attempt = running()
    attempt.callback_ended("result", None)
    attempt.commit_needless()
    assert said(interrupted(attempt, KeyboardInterrupt())) == ["committed"]


def test_a_read_only_call_leaves_no_note():
    attempt = committing(is_read_only=True)
    assert not hasattr(interrupted(attempt, KeyboardInterrupt()), "__notes__")


def test_the_note_of_a_nested_call_is_not_taken_for_that_of_its_caller():
    inner = committing()
    inner.commit_succeeded(NOW)
    error = interrupted(inner, KeyboardInterrupt())
    assert interrupted(running(), error).__notes__ == [
        "spanner_retry: a call made inside this one did commit.",
        "spanner_retry: the transaction was not committed, and no hook ran.",
    ]


def test_other_notes_are_left_as_they_are():
    error = KeyboardInterrupt()
    error.add_note("the user's own")
    assert interrupted(running(), error).__notes__ == ["the user's own"]


@pytest.mark.parametrize(
    "difference", [None, "no commit", "no cancellation", "handled before", "an ordinary error"]
)
def test_an_interruption_that_cancels_a_commit_gets_the_note_too(difference):
    """As when `asyncio.run` cancels its tasks on Ctrl-C, and drops what they raise."""
    attempt = running() if difference == "no commit" else committing()
    error = SystemExit() if difference == "no cancellation" else CancelledError()
    handled = LookupError() if difference == "an ordinary error" else KeyboardInterrupt()
    interrupted(attempt, error, handled if difference == "handled before" else None, handled)
    assert said(handled) == ([] if difference else ["unknown"])


def test_a_cancellation_that_is_being_handled_gets_one_note():
    error = CancelledError()
    assert len(interrupted(committing(), error, None, error).__notes__) == 1
