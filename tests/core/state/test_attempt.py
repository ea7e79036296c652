"""The attempt's state and its outcome, over random sequences of events."""

import ast
import copy
from asyncio import CancelledError
from datetime import UTC, datetime

import pytest
from google.api_core import exceptions as api
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from spanner_retry import AfterCommitError, CommitOutcomeUnknown, RetryPolicy, SpannerRetryError
from spanner_retry._core.state.attempt import Attempt, Stage
from spanner_retry._core.state.commit_state import CommitState
from spanner_retry._core.state.outcome import Ending, add_notes, outcome_of

from ...harness import ROOT, Clock, said
from .test_schedule import schedule_of

NOW = datetime.now(UTC)


class Story(RuleBasedStateMachine):
    """Plays the engine, and beside it a server that knows what really became of each Commit."""

    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.attempt = Attempt(schedule_of(RetryPolicy(), self.clock), "db")
        self.applied = self.ever_sent = False
        self.interruptions = []
        self.next_attempt()

    def next_attempt(self):
        self.attempt = self.attempt.successor("session")
        self.attempt.enter(Stage.CALLBACK)
        self.attempt.began(b"id")
        self.is_spoiled = self.is_aborted = self.awaits_reply = False
        self.strays = 0  # Sends that got no answer, and could still be applied.

    def in_callback(self):
        return self.attempt.stage is Stage.CALLBACK

    @precondition(in_callback)
    @rule(event=st.sampled_from(["aborted", "session", "unanswered", "misuse", "stream", "late"]))
    def the_attempt_is_spoiled(self, event):
        attempt, self.is_spoiled = self.attempt, True
        if event == "late":
            self.clock.now += 30
        elif event == "unanswered":
            attempt.left_unresolved("dml", api.DeadlineExceeded(""))
        elif event == "stream":
            attempt.stream_broke(object(), "query", api.ServiceUnavailable(""))
        elif event == "misuse":
            attempt.misuse("A problem", "A fix")
        else:
            lost = api.NotFound("Session not found")
            attempt.refused("dml", api.Aborted("") if event == "aborted" else lost)

    @precondition(in_callback)
    @rule()
    def a_failure_is_handled(self):
        self.attempt.refused("query", api.InvalidArgument(""))
        self.attempt.stream_broke(stream := object(), "query", api.ServiceUnavailable(""))
        self.attempt.stream_resumed(stream)

    @precondition(in_callback)
    @rule(error=st.sampled_from([None] * 4 + [ValueError(), AfterCommitError(1, [], None)]))
    def the_callback_ends(self, error):
        self.attempt.callback_ended("result", error)

    @precondition(lambda self: not self.in_callback() and self.attempt.error is None)
    @rule()
    def a_commit_is_sent(self):
        if self.attempt.commit_state is CommitState.COMMITTED:
            return
        is_first = self.attempt.commit_state is CommitState.NOT_SENT
        try:
            self.attempt.sending_commit(NOW)
        except Exception as refusal:
            assert not self.attempt.commit_is_open, "an open Commit must be asked about again"
            self.attempt.raised(refusal)
            return
        assert not self.is_spoiled
        assert not (is_first and self.interruptions)
        self.strays += self.awaits_reply
        self.awaits_reply = self.ever_sent = True

    @precondition(lambda self: self.awaits_reply)
    @rule(answer=st.sampled_from(["ok", "aborted", "refused", "deferred", "lost", "unknown"]))
    def the_server_answers(self, answer):
        self.awaits_reply = False
        if answer == "ok" and not self.is_aborted:
            self.applied = True
            self.attempt.commit_succeeded(NOW)
        elif answer == "aborted" and not self.applied:
            self.is_aborted = True
            self.attempt.commit_failed(api.Aborted(""))
        elif self.applied and not self.strays:  # This very send went through.
            self.strays += 1
            self.attempt.commit_failed(api.Unknown(""))
        elif answer == "refused":
            self.attempt.commit_failed(api.FailedPrecondition(""))
        elif answer == "deferred":
            self.attempt.commit_deferred()
        else:
            self.strays += 1
            self.attempt.commit_failed((api.ServiceUnavailable, api.Unknown)[answer != "lost"](""))

    @precondition(lambda self: self.could_be_applied())
    @rule()
    def an_unanswered_commit_is_applied(self):
        self.applied = True

    @precondition(lambda self: self.attempt.commit_is_open)
    @rule()
    def the_commit_is_settled(self):
        if self.applied:
            self.attempt.commit_succeeded(NOW)
        else:
            self.is_aborted, self.awaits_reply = True, False
            self.attempt.commit_fenced()

    def could_be_applied(self):
        return (self.strays or self.awaits_reply) and not self.is_aborted

    @rule(kind=st.sampled_from([KeyboardInterrupt, CancelledError]))
    def the_host_interrupts(self, kind):
        self.interruptions.append(kind())
        self.attempt.interrupt(self.interruptions[-1])

    @precondition(lambda self: self.ever_sent and self.attempt.commit_sent_at)
    @rule(event=st.sampled_from(["late task", "client error", "hook"]))
    def something_else_goes_wrong(self, event):
        if event == "late task":
            self.attempt.too_late()
        elif event == "client error":
            self.attempt.raised(OSError())
        else:
            self.attempt.hooks_failed([KeyError()])

    @precondition(lambda self: not self.in_callback() and not self.awaits_reply)
    @rule()
    def tasks_that_were_left_behind_change_nothing(self):
        attempt = copy.copy(self.attempt)
        attempt.enter(Stage.OVER)
        before = outcome_of(attempt)
        attempt.too_late()
        attempt.refused("dml", api.Aborted(""))
        attempt.left_unresolved("dml", api.DeadlineExceeded(""))
        with pytest.raises((api.Aborted, SpannerRetryError)):
            attempt.check_may_send()
        assert repr(outcome_of(attempt)) == repr(before)

    @invariant()
    def only_a_commit_ends_a_call_without_an_error(self):
        outcome = outcome_of(self.attempt, is_last=True)
        assert outcome.error is not None or outcome.ending is Ending.COMMITTED

    @precondition(lambda self: not self.in_callback())
    @rule()
    def the_call_retries_if_told_to(self):
        outcome = outcome_of(self.attempt)
        if outcome.error is None and outcome.retry_reason is not None:
            assert not self.applied and not self.could_be_applied()
            self.next_attempt()

    @invariant()
    def the_outcome_is_true(self):
        outcome = outcome_of(self.attempt)
        if outcome.ending is Ending.COMMITTED:
            assert self.applied
            assert (outcome.result, outcome.retry_reason) == ("result", None)
            assert self.interruptions or isinstance(outcome.error, AfterCommitError | None)
        elif outcome.ending is Ending.UNKNOWN:
            assert self.strays or self.awaits_reply
            assert self.interruptions or type(outcome.error) is CommitOutcomeUnknown
        else:
            assert not self.applied and not self.could_be_applied()
            assert outcome.error is not None or outcome.retry_reason is not None
            assert not isinstance(outcome.error, AfterCommitError | CommitOutcomeUnknown)

    @invariant()
    def an_interruption_comes_out_with_its_note(self):
        if not self.interruptions:
            return
        outcome = outcome_of(self.attempt)
        stronger = [error for error in self.interruptions if type(error) is KeyboardInterrupt]
        assert outcome.error is (stronger[-1] if stronger else self.interruptions[0])
        add_notes(self.attempt, outcome, None, None)
        expected = outcome.ending.name.lower().replace("_", " ")
        assert said(outcome.error) == [expected] * self.ever_sent
        vars(outcome.error).clear()


TestStory = Story.TestCase
TestStory.settings = settings(max_examples=500, stateful_step_count=14)


def test_an_outcome_is_frozen():
    with pytest.raises(AttributeError):
        outcome_of(Story().attempt).error = None


def test_nothing_else_assigns_an_attempts_fields():
    assigned = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (ROOT / "spanner_retry").rglob("*.py")
        if path.name != "attempt.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value).endswith("attempt")
    ]
    assert assigned == []
