import contextvars
import pickle
import signal
import threading

import pytest

from spanner_retry import (
    AfterCommitError,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    after_rollback,
    current_attempt,
)
from spanner_retry.outbox import durable

from ..harness import DEBIT, MOVED_ONCE, done


def test_hooks_run_once_in_order_after_the_commit(bank):
    bank.faults.abort(times=2)
    seen = []

    def deep(label):
        after_commit(lambda *args, **kwargs: seen.append((args, kwargs)), label, fn="keyword")

    async def callback(txn):
        await bank.transfer(txn)
        deep("first")
        after_commit(lambda: seen.append(bank.balances()))
        deep("last")

    bank.run(callback)

    assert seen == [(("first",), {"fn": "keyword"}), MOVED_ONCE, (("last",), {"fn": "keyword"})]


def test_a_hook_can_start_a_transaction_on_the_session_just_returned(bank):
    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        after_commit(bank.call, bank.transfer)

    bank.run(callback)

    assert bank.balances() == {"alice": 80, "bob": 10}
    assert len({rpc.request.session for rpc in bank.wire("commit")}) == 1


def failing(bank):
    async def callback(txn):
        after_commit(int, "not a number")
        after_commit(next, iter([]))
        return await bank.transfer(txn)

    return callback


def test_a_failing_hook_skips_no_other_and_reruns_nothing(bank):
    with pytest.raises(AfterCommitError) as caught:
        bank.run(failing(bank))

    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert error.result == "moved"
        assert [type(each) for each in error.errors] == [ValueError, StopIteration]
        assert error.commit_timestamp is not None
    assert (bank.attempts, bank.receipts, bank.balances()) == ([1], [1], MOVED_ONCE)


def test_hook_errors_can_be_logged_instead(bank, caplog):
    assert bank.run(failing(bank), policy=RetryPolicy(hook_errors="log")) == "moved"
    assert [record.error_type for record in caplog.records] == ["ValueError", "StopIteration"]
    assert bank.receipts == [1]


def test_an_interrupt_in_a_hook_skips_no_other_and_says_committed(threads_bank):
    def interrupt():
        raise KeyboardInterrupt

    async def callback(txn):
        after_commit(interrupt)
        await threads_bank.transfer(txn)

    with pytest.raises(KeyboardInterrupt) as caught:
        threads_bank.run(callback)

    assert "the transaction committed" in caught.value.__notes__[0]
    assert threads_bank.receipts == [1]


def test_a_coroutine_that_a_sync_hook_returns_is_reported(threads_bank):
    async def send():
        pass

    with pytest.raises(AfterCommitError) as caught:
        threads_bank.run(lambda txn: after_commit(lambda: send()))
    assert "never ran" in str(caught.value.errors[0])


def test_after_commit_needs_a_running_callback(bank):
    with pytest.raises(TransactionUsageError, match="outside a transaction callback"):
        after_commit(print)

    stale = bank.run(lambda txn: contextvars.copy_context())
    with pytest.raises(TransactionUsageError, match="after its attempt had ended"):
        stale.run(after_commit, print)

    with pytest.raises(AfterCommitError) as caught:
        bank.run(lambda txn: after_commit(after_rollback, print))
    assert type(caught.value.errors[0]) is TransactionUsageError


def test_concurrent_calls_never_see_each_others_hooks(bank):
    inside, ran = [], []

    def job(name):
        async def callback(txn):
            inside.append(name)
            await bank.until(lambda: len(inside) >= 2)
            after_commit(ran.append, name)
            await bank.until(lambda: inside.append(name) or len(set(inside[2:])) == 2)
            if name == "loser":
                raise ValueError

        async def run():
            await done(bank.call(callback))

        return run

    bank.together(job("winner"), job("loser"))
    assert ran == ["winner"]


def test_a_thread_started_by_the_callback_can_queue_a_hook(threads_bank):
    def callback(txn):
        thread = threading.Thread(target=threads_bank.note)
        thread.start()
        thread.join()

    threads_bank.run(callback)
    assert threads_bank.receipts == [1]


def test_current_attempt_describes_the_running_attempt(bank):
    bank.faults.abort()
    seen = []

    def look():
        attempt = current_attempt()
        seen.append((attempt.number, attempt.commit_timestamp))
        assert 0 < attempt.remaining <= 30

    async def callback(txn):
        look()
        after_commit(look)
        await done(txn.execute_update(DEBIT))
        return txn

    txn = bank.run(callback)

    assert seen == [(1, None), (2, None), (2, txn.committed)]
    assert current_attempt() is None


def reload(number=None, frame=None):
    raise FileNotFoundError


def reload_quietly(number=None, frame=None):
    del number, frame
    raise FileNotFoundError


@pytest.mark.parametrize(
    ("handler", "hook"),
    [
        (reload, [reload]),
        (reload, [reload, signal.SIGHUP, None]),
        (reload, [lambda: reload()]),
        (reload_quietly, [reload_quietly]),
    ],
)
def test_a_hook_that_is_also_a_signal_handler_fails_like_any_other(unit, handler, hook):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with pytest.raises(AfterCommitError):
            unit.run(lambda txn: after_commit(*hook))
        logging = RetryPolicy(hook_errors="log")
        assert unit.run(lambda txn: after_commit(*hook) or 7, policy=logging) == 7
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_hook_that_a_hook_queues_runs_after_those_already_queued(unit):
    def first():
        unit.seen.append("first")
        after_commit(unit.seen.append, "queued by the first")

    unit.run(lambda txn: (after_commit(first), after_commit(unit.seen.append, "second")))
    assert unit.seen == ["first", "second", "queued by the first"]


def test_a_hook_may_not_queue_a_durable_one(unit):
    receipt = durable("receipt")(lambda: unit.seen.append("sent"))
    with pytest.raises(AfterCommitError) as caught:
        unit.run(lambda txn: after_commit(lambda: after_commit(receipt)))
    assert "did commit" in str(caught.value.errors[0]) and unit.seen == []
