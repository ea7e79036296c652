"""The names that the manual documents. A program that uses them keeps working."""

import pickle
import pkgutil
from datetime import UTC, datetime

import pytest

import spanner_retry
from spanner_retry import RetryPolicy, current_attempt, transactional
from spanner_retry.idempotency import KeyReused

from ..harness import ROOT

NAMES = {
    "": "run_with_retry run_with_retry_async read_with_retry read_with_retry_async transactional "
    "after_commit after_rollback current_attempt deadline set_default_policy allow_side_effects "
    "side_effect RetryPolicy RetryBudget Health HealthMonitor SpannerRetryError RetriesExhausted "
    "CommitOutcomeUnknown AfterCommitError SideEffectError TransactionUsageError DatabaseUnhealthy",
    ".backoff": "Backoff ScaledJitter FullJitter EqualJitter DecorrelatedJitter",
    ".django": "atomic idempotent AtomicRequestsMiddleware",
    ".fastapi": "idempotent",
    ".health": "HealthEvent",
    ".idempotency": "run_once run_once_async resolve resolve_async KeyReused",
    ".outbox": "durable current_delivery Relay GiveUp RetryLater",
    ".schema": "ddl",
    ".testing": "Emulator EmulatorUnavailable FakeDatabase FaultProxy",
}
MOMENT = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("module", NAMES)
def test_each_name_exists_and_is_in_the_manual(module):
    if module == ".django":
        pytest.importorskip("django")
    for name in NAMES[module].split():
        assert pkgutil.resolve_name(f"spanner_retry{module}:{name}") and name in MANUAL, name


@pytest.mark.parametrize(
    "value",
    [
        spanner_retry.RetriesExhausted("budget", 3, 1.5, "Accounts", "Balance"),
        spanner_retry.CommitOutcomeUnknown("db", "session", b"id", "tag", MOMENT, "v1"),
        spanner_retry.AfterCommitError({"balance": 1}, [KeyError("k")], MOMENT),
        spanner_retry.SideEffectError("network traffic", "app.py", 7),
        spanner_retry.DatabaseUnhealthy(spanner_retry.Health.HALTED, MOMENT),
        KeyReused("An earlier call did commit"),
        RetryPolicy(deadline=5, settle_commits=True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_error_and_the_policy_survive_pickle(value):
    copy = pickle.loads(pickle.dumps(value))
    assert (repr(copy), repr(vars(copy))) == (repr(value), repr(vars(value)))


def test_the_options_of_a_call_are_fixed(threads_bank):
    """A new one would take a keyword away from users' callbacks."""
    options = [
        *("policy", "contention_key", "timeout_secs", "default_retry_delay", "transaction_tag"),
        *("isolation_level", "read_lock_mode", "max_commit_delay", "commit_request_options"),
        *("exclude_txn_from_change_streams", "client_context"),
    ]
    others = dict.fromkeys(["join", "deadline", "database", "fn", *vars(RetryPolicy())])

    assert threads_bank.run(lambda txn, **rest: rest, **dict.fromkeys(options), **others) == others
    assert transactional(threads_bank.database, **dict.fromkeys(options))(lambda txn: 7)() == 7


def test_current_attempt_keeps_its_released_surface(threads_bank):
    attempt = threads_bank.run(lambda txn: current_attempt())
    assert (attempt.number, attempt.commit_timestamp) == (1, None)
    assert attempt.remaining > 0


@pytest.mark.long
def test_the_plugins_fixtures_flag_and_marker(pytester):
    listing = pytester.runpytest_subprocess("--fixtures").stdout.str().split()
    assert set(listing) >= {
        *("spanner_emulator", "spanner_ddl", "spanner_dialect", "spanner_faults"),
        *("spanner_database", "spanner_async_database", "spanner_no_backoff", "spanner_hooks"),
    }
    result = pytester.runpytest_subprocess("--spanner-replay", "--markers")
    assert "@pytest.mark.spanner_replay(enabled=True)" in result.stdout.str()
