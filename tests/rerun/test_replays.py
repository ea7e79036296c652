"""What `--spanner-replay` takes for a difference. tests/testing runs the option itself."""

import itertools

import pytest

from spanner_retry import RetryPolicy, after_commit, run_with_retry
from spanner_retry.testing import FakeDatabase
from spanner_retry.testing._replay import replay_transactions

from ..harness import SELECT, set_balance

RUNS = itertools.count()


@pytest.fixture
def differences(monkeypatch):
    return replay_transactions(monkeypatch)


def test_a_rerun_that_only_adds_work_differs(differences):
    def greet(txn):
        for _ in range(next(RUNS)):
            after_commit(str, "hello")

    run_with_retry(FakeDatabase(), greet)
    assert len(differences) == 1 and "hello" in differences[0]


def test_other_work_after_a_rival_has_written_does_not_differ(threads_bank, differences):
    class Rival:
        def delay(self, **_):
            with threads_bank.direct.batch() as batch:
                set_balance(batch, "alice", 60)
            return 0

    def copy_balance(txn):
        [[balance]] = txn.execute_sql(SELECT)
        set_balance(txn, "bob", balance)

    run_with_retry(threads_bank.database, copy_balance, policy=RetryPolicy(backoff=Rival()))
    assert (threads_bank.balances()["bob"], differences) == (60, [])
