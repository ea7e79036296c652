"""Every wait is bounded exactly. The clock is passed in, and moves only when a test moves it."""

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from spanner_retry import (
    CommitOutcomeUnknown,
    RetriesExhausted,
    RetryPolicy,
    current_attempt,
    deadline,
    run_with_retry,
)
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, MOVED_ONCE, UNTOUCHED, Fixed, done

POLICY = RetryPolicy(deadline=100, grace=7, backoff=Fixed(0))
METHODS = (
    *("execute_streaming_sql", "streaming_read", "execute_sql", "execute_batch_dml"),
    *("begin_transaction", "commit", "rollback"),
)


@pytest.fixture
def timeouts(bank, clock, monkeypatch):
    """The timeout of each RPC, as a user's wrapper sees it. Each takes 1 s on the clock."""
    seen = []

    def wrap(name, send):
        def wrapper(*args, timeout, **kwargs):
            seen.append((name, timeout))
            clock.now += 1
            return send(*args, timeout=min(timeout, 5), **kwargs)

        return wrapper

    async def install():
        api = bank.database.spanner_api
        for name in METHODS:
            monkeypatch.setattr(api, name, wrap(name, getattr(api, name)))

    assert bank.together(install) == [None]
    return seen


def test_a_statement_gets_what_is_left_of_the_deadline_and_a_commit_the_grace_too(bank, timeouts):
    bank.faults.fail("UNAVAILABLE", "dml")
    bank.faults.lose_commit_reply()

    assert bank.run(bank.transfer, policy=POLICY) == "moved"

    assert timeouts == [
        *[("execute_streaming_sql", 100 + 7 / 4), ("streaming_read", 99)],  # The first begins.
        *[("execute_sql", 98), ("execute_sql", 97), ("execute_batch_dml", 96)],
        *[("commit", 95 + 7), ("commit", 94 + 7)],
    ]
    assert bank.balances() == MOVED_ONCE


def test_a_retry_gets_no_new_deadline(bank, timeouts):
    bank.faults.abort()
    bank.run(bank.blind_transfer, policy=POLICY)
    assert [timeout for _, timeout in timeouts] == [100, 99 + 7, 98, 97 + 7]


@pytest.mark.parametrize(("taken", "commits"), [(98.9, True), (99, False)])
def test_no_commit_is_first_sent_at_the_deadline(bank, clock, timeouts, taken, commits):
    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        clock.now += taken
        return current_attempt().remaining

    if commits:
        assert bank.run(callback, policy=POLICY) == pytest.approx(0.1)
    else:
        with pytest.raises(RetriesExhausted):
            bank.run(callback, policy=POLICY)
        assert (timeouts[1:], bank.balances()) == ([("rollback", 7)], UNTOUCHED)


def test_a_commit_is_resent_until_the_grace_is_over_and_no_longer(bank, clock, timeouts):
    bank.faults.outage("commit")

    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        clock.now += 98

    with pytest.raises(CommitOutcomeUnknown):
        bank.run(callback, policy=RetryPolicy(deadline=100, grace=2))

    assert timeouts[1:] == [("commit", 3), ("commit", 2), ("commit", 1)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_deadline_in_a_fastapi_dependency_holds_or_is_warned_of(caplog, is_async):
    def in_a_thread():
        with deadline(2):
            yield

    async def on_the_loop():
        with deadline(2):
            yield

    app = FastAPI(dependencies=[Depends(on_the_loop if is_async else in_a_thread)])

    @app.get("/")
    def remaining():
        return run_with_retry(FakeDatabase(), lambda txn: current_attempt().remaining)

    answers = [TestClient(app).get("/").json() for _ in range(2)]
    assert [each <= 2 for each in answers] == [is_async] * 2
    assert caplog.text.count("make that an `async def`") == (not is_async)
