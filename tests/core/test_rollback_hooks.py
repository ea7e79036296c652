"""`after_rollback`."""

import asyncio
import contextlib
import subprocess
from unittest import mock

import pytest
from google.api_core import exceptions as api

from spanner_retry import (
    AfterCommitError,
    CommitOutcomeUnknown,
    RetriesExhausted,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    after_rollback,
    current_attempt,
    run_with_retry,
)
from spanner_retry._core.runtime.interruptions import related
from spanner_retry.testing import FakeDatabase

from .. import wire_faults as wire
from ..harness import CREDIT, DEBIT, UNTOUCHED, decorated, done, said, time_limit
from ..sweep import TimeLimit


def fail(error):
    raise error


async def debit(txn, *hooks, then=None):
    for hook in hooks:
        after_rollback(hook)
    await done(txn.execute_update(DEBIT))
    if then:
        raise then


def test_rollback_hooks_run_in_reverse_before_a_retry_and_never_after_a_commit(bank):
    events = []

    async def callback(txn):
        events.append(number := current_attempt().number)
        after_rollback(events.append, f"first of {number}")
        after_rollback(lambda fn: events.append(f"{fn} of {current_attempt().number}"), fn="last")
        await debit(txn)

    bank.faults.abort(times=2)
    bank.run(callback)
    assert events == [1, "last of 1", "first of 1", 2, "last of 2", "first of 2", 3]


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_rollback_hooks_run_after_the_rollback_with_the_guard_off(threads_bank, error):
    bank, seen = threads_bank, []

    def hook():
        seen.append((len(bank.wire("rollback")), subprocess.call(["true"])))

    with pytest.raises(error):
        bank.run(debit, hook, then=error)
    assert seen == [(1, 0)]


def test_rollback_hooks_run_when_attempts_run_out_or_the_commit_is_refused(bank):
    hook = mock.Mock(return_value=None)
    bank.faults.abort(times=2)
    with pytest.raises(RetriesExhausted):
        bank.run(debit, hook, policy=RetryPolicy(max_attempts=2))
    bank.faults.fail("FAILED_PRECONDITION", "commit")
    with pytest.raises(api.FailedPrecondition):
        bank.run(debit, hook)
    assert hook.call_count == 3


@pytest.mark.with_tables
def test_a_commit_in_doubt_runs_rollback_hooks_only_once_it_is_fenced(bank):
    fences, policy = [], RetryPolicy(settle_commits=True)

    def hook():
        fences.append(bank.table("SELECT kind FROM spanner_retry_commits"))

    bank.faults.fail("UNKNOWN", "commit")
    bank.run(debit, hook, policy=policy)
    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    bank.run(debit, hook, policy=policy)
    bank.faults.fail("UNKNOWN", "commit")
    bank.faults.fail("PERMISSION_DENIED", "read")
    with pytest.raises(CommitOutcomeUnknown) as caught:
        bank.run(debit, hook, policy=policy)
    assert (bank.resolve(caught.value.commit_id), fences) == (None, [[["fence"]]])


@pytest.mark.parametrize("cause", [api.Aborted, LookupError])
def test_a_rollback_hook_that_raises_ends_the_call_and_the_others_still_run(bank, cause):
    first, second, other = KeyError(), api.Aborted("not ours"), mock.Mock(return_value=None)
    hooks = other, lambda: fail(second), lambda: fail(first)
    if cause is api.Aborted:
        bank.faults.abort()
    policy = RetryPolicy(hook_errors="log", retry_on=KeyError)
    with pytest.raises(api.Aborted) as caught:
        bank.run(debit, *hooks, then=LookupError if cause is LookupError else None, policy=policy)
    assert (caught.value, second.__cause__, type(first.__cause__)) == (second, first, cause)
    assert (other.call_count, len(bank.wire("dml")), bank.balances()) == (1, 1, UNTOUCHED)


def test_a_hooks_own_chain_is_kept(unit):
    def hook():
        raise OSError from KeyError()

    with pytest.raises(OSError) as caught:
        unit.run(debit, hook, then=LookupError)
    assert list(map(type, related(caught.value))) == [OSError, KeyError, LookupError]


def test_a_hook_may_run_a_call_whose_ending_is_not_taken_for_this_ones(bank):
    @decorated(bank, bank.database, join=True)
    async def credit(txn):
        await done(txn.execute_update(CREDIT))
        after_commit(fail, OSError)

    bank.faults.abort()
    with pytest.raises(TransactionUsageError, match="was not committed") as caught:
        bank.run(debit, credit)
    assert type(caught.value.__cause__) is AfterCommitError
    assert bank.balances() == {"alice": 100, "bob": 10}


def test_an_interruption_wins_and_no_failure_goes_unseen(bank, caplog):
    other = mock.Mock(return_value=None)
    bank.faults.abort()
    with time_limit(TimeLimit) as expire, pytest.raises(TimeLimit) as caught:
        bank.run(debit, other, expire, lambda: fail(KeyError))
    assert (other.call_count, said(caught.value)) == (1, ["not committed"])
    assert "after_rollback hook of transaction debit raised KeyError" in caplog.text


def test_an_async_rollback_hook_runs_when_the_call_is_cancelled(asyncio_bank):
    ran = []

    async def hook():
        await asyncio.sleep(0)
        ran.append(True)

    async def callback(txn):
        await debit(txn, hook)
        asyncio.current_task().cancel()
        await asyncio.sleep(30)

    with pytest.raises(asyncio.CancelledError):
        asyncio_bank.run(callback)
    assert ran == [True]


def test_a_mock_that_runs_the_callback_twice_has_rolled_back_once(unit):
    hook, txn = mock.Mock(return_value=None), FakeDatabase().txn

    async def twice(fn, *args):
        return [await done(fn(txn, *args)) for _ in range(2)]

    unit.database = mock.Mock()
    unit.database.run_in_transaction.side_effect = (
        twice if unit.is_async else lambda fn, *args: [fn(txn, *args) for _ in range(2)]
    )
    unit.run(debit, hook)
    assert hook.call_count == 1


@pytest.mark.parametrize("hook", [None, asyncio.sleep, lambda: (yield)])
def test_a_rollback_hook_that_cannot_run_is_refused_even_if_that_is_caught(hook):
    def callback(txn):
        with contextlib.suppress(Exception):
            after_rollback(hook)

    with pytest.raises(TransactionUsageError, match="Nothing was committed"):
        run_with_retry(FakeDatabase(), callback)
    with pytest.raises(TransactionUsageError, match=r"after_rollback\(\) was called outside"):
        after_rollback(print)
