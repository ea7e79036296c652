"""Names, settings and errors."""

import dataclasses
import json
import pickle
import threading
from datetime import UTC, datetime, timedelta

import pydantic_core
import pytest
from google.api_core.exceptions import GoogleAPIError
from google.api_core.retry import if_transient_error

import spanner_retry
from spanner_retry import (
    AfterCommitError,
    CommitOutcomeUnknown,
    DatabaseUnhealthy,
    Health,
    HealthMonitor,
    RetriesExhausted,
    RetryBudget,
    RetryPolicy,
    SideEffectError,
    SpannerRetryError,
    TransactionUsageError,
)
from spanner_retry.backoff import FullJitter, ScaledJitter

NOW = datetime.now(UTC)
BAD_DURATIONS = [-1, float("nan"), float("inf"), "30", None, True, timedelta(seconds=-1), 10**400]


def test_the_public_names():
    assert set(spanner_retry.__all__) == {
        *("run_with_retry", "run_with_retry_async", "transactional"),
        *("read_with_retry", "read_with_retry_async"),
        *("deadline", "set_default_policy"),
        *("after_commit", "after_rollback", "current_attempt"),
        *("allow_side_effects", "side_effect"),
        *("RetryPolicy", "RetryBudget", "HealthMonitor", "Health", "backoff"),
        *("SpannerRetryError", "RetriesExhausted", "CommitOutcomeUnknown", "AfterCommitError"),
        *("SideEffectError", "TransactionUsageError", "DatabaseUnhealthy"),
    }


@pytest.mark.parametrize(
    ("kind", "field", "values"),
    [
        (RetryPolicy, "deadline", [0, *BAD_DURATIONS]),
        (RetryPolicy, "grace", BAD_DURATIONS),
        (RetryPolicy, "max_attempts", [0, -1, 2.5, float("inf"), True, "3"]),
        (RetryPolicy, "backoff", [None, 0.1, FullJitter]),
        (RetryPolicy, "hook_errors", ["ignore", None]),
        (RetryPolicy, "side_effects", ["on", False]),
        (RetryPolicy, "budget", [0.1, RetryBudget]),
        (RetryPolicy, "health", [True, Health.NORMAL]),
        (RetryPolicy, "essential", ["yes", None]),
        (RetryPolicy, "allow_modules", [None, 7, [pickle], "", "redis, myapp", "my-app", b"redis"]),
        (RetryPolicy, "retry_on", [None, "KeyError", KeyError(), int, (KeyError, 1), lambda: True]),
        (RetryPolicy, "settle_commits", ["yes", None, 1]),
        (FullJitter, "initial", [0, 100, *BAD_DURATIONS]),
        (FullJitter, "multiplier", [0.5, float("nan"), "2"]),
        (FullJitter, "max_delay", BAD_DURATIONS),
        (ScaledJitter, "min_window", [0, *BAD_DURATIONS]),
        (RetryBudget, "ratio", [-0.1, float("inf"), "1"]),
        (RetryBudget, "reserve", [-1, 0.5]),
        (RetryBudget, "window", [0, *BAD_DURATIONS]),
        (HealthMonitor, "window", [0, 1.5]),
        (HealthMonitor, "degraded_ratio", [0, 40, float("nan")]),
        (HealthMonitor, "halt_after", [0, *BAD_DURATIONS]),
        (HealthMonitor, "on_change", ["pager", lambda: None]),
        (HealthMonitor, "reconcile", [True, lambda database: None]),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, field, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=field):
            kind(**{field: value})


@pytest.mark.parametrize(
    "option",
    [
        {"timeout_secs": float("inf")},
        {"timeout_secs": -1},
        {"default_retry_delay": "1"},
        {"policy": {"deadline": 1}},
        {"transaction_tag": 7},
        {"contention_key": ["a", "b"]},
        {"contention_key": lambda: "a"},
        {"contention_key": iter("ab")},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_is_refused_by_name_before_any_rpc(threads_bank, option):
    with pytest.raises((TypeError, ValueError, TransactionUsageError), match=next(iter(option))):
        threads_bank.run(threads_bank.transfer, **option)
    assert not threads_bank.wire()


def test_a_policy_is_a_frozen_value_with_durations_in_seconds():
    policy = RetryPolicy(deadline=timedelta(minutes=1))
    assert dataclasses.replace(policy, grace=0) == RetryPolicy(deadline=60, grace=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.deadline = 1


@pytest.mark.parametrize(
    "error",
    [
        RetriesExhausted("budget", 3, 1.5),
        CommitOutcomeUnknown("db", "session", b"id", "tag", NOW, "commit-id"),
        spanner_retry.idempotency.KeyReused("An earlier call did commit"),
        AfterCommitError({"balance": 1}, [], NOW),
        SideEffectError("network traffic", "app.py", 7),
        TransactionUsageError("Do it this way"),
        DatabaseUnhealthy(Health.HALTED, NOW),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_survive_pickle_and_invite_no_retry(error):
    error.add_note("a note")
    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert isinstance(error, SpannerRetryError)
    assert not isinstance(error, GoogleAPIError | OSError)
    assert not if_transient_error(error)


def test_a_hook_error_that_cannot_be_pickled_does_not_hide_the_commit():
    error = AfterCommitError(5, [ValueError(threading.Lock()), KeyError("k")], NOW)
    copy = pickle.loads(pickle.dumps(error))
    assert copy.result == 5
    assert [type(each) for each in copy.errors] == [RuntimeError, KeyError]


def test_an_unknown_commit_carries_what_is_needed_to_check(bank):
    bank.faults.fail("UNKNOWN", "commit")
    with pytest.raises(CommitOutcomeUnknown) as caught:
        bank.run(bank.transfer, transaction_tag="pay")

    error, sent = caught.value, bank.wire("commit")[0].request
    assert (error.database, error.transaction_tag) == (bank.database.name, "pay")
    assert (error.session, error.transaction_id) == (sent.session, sent.transaction_id)
    assert error.sent_at > NOW
    assert error.__cause__.grpc_status_code.name == "UNKNOWN"


def test_an_error_is_not_taken_for_a_record_by_a_serializer():
    error = CommitOutcomeUnknown("db", "session", b"\xff", "tag", NOW)
    assert json.loads(pydantic_core.to_json(error, fallback=str)) == str(error)
