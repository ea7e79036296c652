import pytest

from spanner_retry import RetriesExhausted, RetryBudget, RetryPolicy

from ..harness import MOVED_ONCE, Fixed


def broke():
    return RetryPolicy(budget=RetryBudget(ratio=0, reserve=0))


def test_a_budget_is_shared_between_calls(bank):
    policy = RetryPolicy(budget=RetryBudget(ratio=0.25, reserve=2), backoff=Fixed(0))
    bank.faults.abort(times=None)

    for _ in range(20):
        with pytest.raises(RetriesExhausted) as caught:
            bank.run(bank.blind_transfer, policy=policy)
        assert caught.value.reason == "budget"

    assert len(bank.wire("commit")) == 20 + 5 + 2


@pytest.mark.parametrize("at", ["query", "dml"])
def test_resends_draw_on_the_budget(bank, at):
    bank.faults.outage(at)
    with pytest.raises(RetriesExhausted) as caught:
        bank.run(bank.transfer, policy=RetryPolicy(budget=RetryBudget(ratio=0, reserve=2)))
    assert caught.value.reason == "budget"
    assert len(bank.wire(at)) == 3


def test_settling_a_commit_is_never_refused(bank):
    bank.faults.lose_commit_reply()
    bank.faults.fail("UNAVAILABLE", "commit", times=2)
    bank.run(bank.transfer, policy=broke())
    assert bank.balances() == MOVED_ONCE


def test_rolling_back_is_never_refused(bank):
    bank.faults.fail("UNAVAILABLE", "rollback")

    async def callback(txn):
        await bank.transfer(txn)
        raise ValueError

    with pytest.raises(ValueError):
        bank.run(callback, policy=broke())
    assert len(bank.wire("rollback")) == 2
