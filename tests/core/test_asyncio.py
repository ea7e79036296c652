import asyncio
import contextlib

import anyio
import pytest

from spanner_retry import RetriesExhausted, RetryPolicy, after_commit, current_attempt

from .. import wire_faults as wire
from ..harness import (
    CREDIT,
    DEBIT,
    MOVED_ONCE,
    NOTES,
    SELECT,
    SLACK,
    UNTOUCHED,
    Fixed,
    apart,
    rows,
    said,
    set_balance,
)
from ..wire_faults import inject


@pytest.fixture
def bank(asyncio_bank):
    return asyncio_bank


def cancel(bank, callback, when, times=1, **options):
    """Cancel the call once `when()` holds, and return the CancelledError that it raised."""
    caught = []

    async def call():
        try:
            await bank.call(callback, **options)
        except asyncio.CancelledError as error:
            caught.append(error)
            raise

    async def main():
        task = asyncio.create_task(call())
        await bank.until(when)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0.01)
        await asyncio.wait([task], timeout=15)
        assert task.cancelled()

    bank.finish(main())
    return caught[0]


def test_hooks_may_be_sync_or_async(bank):
    seen = []

    async def slow(label):
        await asyncio.sleep(0.01)
        seen.append(label)

    def callback(txn):
        after_commit(slow, "a")
        after_commit(seen.append, "b")
        after_commit(lambda: slow("c"))

    bank.run(callback)
    assert seen == ["a", "b", "c"]


@pytest.mark.parametrize("reaction", ["none", "swallows", "rewraps"])
def test_the_deadline_ends_a_callback_stuck_in_an_await(bank, reaction):
    async def callback(txn):
        await bank.transfer(txn)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if reaction != "swallows":
                raise RuntimeError if reaction == "rewraps" else asyncio.CancelledError from None

    with pytest.raises(RetriesExhausted):
        bank.run(callback, timeout_secs=0.7)

    assert bank.elapsed < 0.7 + SLACK
    assert len(bank.wire("rollback")) == 1
    assert (bank.receipts, bank.balances()) == ([], UNTOUCHED)


def test_cancellation_in_the_callback_rolls_back(bank, sessions):
    bank.faults.hang("dml")
    cancel(bank, bank.transfer, lambda: bank.wire("dml"))
    assert len(bank.wire("rollback")) == 1
    assert (bank.receipts, bank.balances()) == ([], UNTOUCHED)


def test_cancellation_in_backoff_returns_the_session(bank, caplog):
    caplog.set_level("INFO", "spanner_retry")
    bank.faults.abort()
    cancel(bank, bank.transfer, lambda: caplog.records, policy=RetryPolicy(backoff=Fixed(20)))

    bank.run(bank.transfer)
    assert bank.attempts == [1, 1]
    assert len(bank.wire("session")) == 1


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("answer", NOTES)
def test_cancellation_during_commit_waits_for_the_answer(bank, sessions, answer, times):
    def late_abort(rpc):
        rpc.wait(0.3)
        rpc.roll_back()
        rpc.fail("ABORTED")

    if answer == "committed":
        bank.faults.hang("commit", seconds=0.3)
    elif answer == "not committed":
        inject(bank.faults, "commit", late_abort)
    else:
        wire.swallow_reply(bank.faults, "commit")
    policy = RetryPolicy(grace=0.3 if answer == "unknown" else 5)

    error = cancel(bank, bank.transfer, lambda: bank.wire("commit"), times, policy=policy)

    [note] = error.__notes__
    assert NOTES[answer] in note
    assert bank.attempts == [1]
    assert bank.receipts == ([1] if answer == "committed" else [])
    assert bank.balances() == (UNTOUCHED if answer == "not committed" else MOVED_ONCE)


def test_cancellation_in_a_hook_skips_no_other(bank):
    started = []

    async def stuck():
        started.append(True)
        await asyncio.Event().wait()

    async def callback(txn):
        after_commit(stuck)
        await bank.transfer(txn)

    error = cancel(bank, callback, lambda: started)
    assert NOTES["committed"] in error.__notes__[0]
    assert bank.receipts == [1]


def test_dml_that_the_callback_itself_cancelled_is_not_built_on(bank):
    bank.faults.hang("dml")

    async def callback(txn):
        bank.note()
        await rows(txn.execute_sql(SELECT))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(txn.execute_update(DEBIT), 0.5)
        set_balance(txn, "bob", 10)

    bank.run(callback)
    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)


@pytest.mark.parametrize("aborted", [False, True])
def test_concurrent_first_statements_share_one_transaction(bank, sessions, aborted):
    if aborted:
        bank.faults.abort("begin")

    async def callback(txn):
        bank.note()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(rows(txn.execute_sql(SELECT)))
            tasks.create_task(txn.execute_update(DEBIT))
        await txn.execute_update(CREDIT)

    bank.run(callback)

    assert len(bank.wire("begin")) == 1 + aborted
    assert (bank.receipts, bank.balances()) == ([1 + aborted], MOVED_ONCE)


def test_a_task_that_outlives_its_callback_can_run_transactions(bank):
    async def main():
        ended = asyncio.Event()

        async def later():
            await ended.wait()
            assert current_attempt() is None
            await bank.call(bank.transfer)
            await bank.database.run_in_transaction(lambda txn: txn.execute_update(CREDIT))

        [task] = await bank.call(lambda txn: [apart(asyncio.create_task, later())])
        ended.set()
        await task

    bank.finish(main())
    assert bank.balances() == {"alice": 90, "bob": 20}


@pytest.mark.parametrize("at", ["session", "query", "dml", "commit"])
def test_the_loop_keeps_turning_while_the_server_is_silent(bank, at):
    def wait_for_the_loop(rpc):
        before = len(turns)
        while len(turns) < before + 5 and rpc.wait(0.01):
            pass
        return rpc.forward()

    async def turn():
        await bank.until(lambda: turns.append(1) or bank.receipts)

    turns = []
    inject(bank.faults, at, wait_for_the_loop)
    assert bank.together(lambda: bank.call(bank.transfer), turn) == ["moved", None]


def test_a_statement_in_a_finally_block_does_not_bury_a_cancellation(bank):
    bank.faults.hang("dml")

    async def callback(txn):
        try:
            await bank.transfer(txn)
        finally:
            await txn.execute_update(CREDIT)

    cancel(bank, callback, lambda: bank.wire("dml"))
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)


@pytest.mark.parametrize("at", ["dml", "commit"])
def test_cancellation_that_repeats_at_every_await_loses_no_rollback_and_no_hook(bank, at):
    bank.faults.hang(at, seconds=0.3)
    sent = []

    async def send():
        await asyncio.sleep(0.01)
        sent.append(True)

    async def callback(txn):
        after_commit(send)
        await bank.transfer(txn)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(bank.call, callback)
            await bank.until(lambda: bank.wire(at))
            tasks.cancel_scope.cancel()
        await bank.until(lambda: sent or bank.wire("rollback"))

    bank.finish(main())
    assert (sent, bank.balances()) == (([True], MOVED_ONCE) if at == "commit" else ([], UNTOUCHED))


@pytest.mark.parametrize(("needs", "finishes"), [(0.2, True), (30, False)])
def test_an_async_hook_has_the_grace_to_finish(bank, needs, finishes):
    events = []

    async def hook(timeout):
        timeout.reschedule(0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.01):  # Its own cancellation is not put off.
                await asyncio.sleep(30)
        await asyncio.sleep(needs)
        events.append("finished")

    async def main():
        async with asyncio.timeout(None) as timeout:
            await bank.call(
                lambda txn: (after_commit(hook, timeout), after_commit(events.append, "next")),
                policy=RetryPolicy(grace=1),
            )

    with pytest.raises(TimeoutError) as caught:
        bank.finish(main())
    assert events == ["finished"] * finishes + ["next"]
    assert said(caught.value.__cause__) == ["committed"]
