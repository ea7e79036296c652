"""What the program around a call can do to it, beyond the points of the sweep."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
from multiprocessing.pool import ThreadPool

import gevent
import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import PingingPool

from spanner_retry import (
    AfterCommitError,
    CommitOutcomeUnknown,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    allow_side_effects,
    current_attempt,
    run_with_retry_async,
)

from .. import wire_faults as wire
from ..harness import (
    CREDIT,
    DDL,
    DEBIT,
    MOVED_ONCE,
    ROOT,
    SLACK,
    UNTOUCHED,
    Bank,
    apart,
    done,
    eventually,
    said,
    time_limit,
)
from ..wire_faults import inject


class TimeLimit(Exception):
    pass


def expiring(expire, *, forward=False):
    """A fault that makes a time limit expire while the caller waits for the reply."""

    def action(rpc):
        if forward:
            list(rpc.forward())
        rpc.wait(0.3)  # Let the caller settle into its wait: gRPC's own locks are not signal-safe.
        expire()
        rpc.wait(5)
        return ()

    return action


@pytest.mark.parametrize("order", ["limit, then abort", "abort, then limit"])
@pytest.mark.parametrize("installed", ["around the call", "inside the callback"])
def test_an_abort_does_not_bury_a_time_limit(bank, order, installed):
    bank.faults.abort("dml")
    limit = TimeLimit()

    def expire():
        with time_limit(limit) if installed == "inside the callback" else contextlib.nullcontext():
            signal.raise_signal(signal.SIGALRM)

    async def callback(txn):
        bank.note()
        try:
            expire() if order == "limit, then abort" else await done(txn.execute_update(DEBIT))
        finally:
            await done(txn.execute_update(DEBIT)) if order == "limit, then abort" else expire()

    around = time_limit(limit) if installed == "around the call" else contextlib.nullcontext()
    with around, pytest.raises(TimeLimit) as caught:
        bank.run(callback)

    assert caught.value is limit
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)


def test_an_abort_does_not_bury_a_timeout_of_gevent(threads_bank):
    threads_bank.faults.abort("dml")

    def callback(txn):
        threads_bank.note()
        try:
            gevent.sleep(10)
        finally:
            txn.execute_update(DEBIT)

    with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
        threads_bank.run(callback)
    assert threads_bank.attempts == [1]


@pytest.mark.parametrize("parent", ["waits for the group", "is in its body", "awaits its task"])
@pytest.mark.parametrize("order", ["limit, then abort", "abort, then limit", "a retry between"])
def test_an_abort_does_not_bury_a_timeout_around_a_task_group(asyncio_bank, parent, order):
    bank, timers = asyncio_bank, []
    bank.faults.abort("dml")

    async def expire():
        timers[0].reschedule(0)
        await asyncio.sleep(10)

    async def first(txn):
        if order != "limit, then abort" and bank.attempts == [1]:
            await txn.execute_update(DEBIT)
        try:
            await expire()
        finally:
            if order == "limit, then abort":
                await txn.execute_update(DEBIT)

    async def second():
        try:
            await asyncio.sleep(10)
        finally:
            if order == "abort, then limit":
                timers[0].reschedule(0)
                await asyncio.sleep(0.05)

    async def callback(txn):
        bank.note()
        await (asyncio.gather(run_group(txn)) if parent == "awaits its task" else run_group(txn))

    async def run_group(txn):
        async with asyncio.TaskGroup() as group:
            group.create_task(first(txn))
            group.create_task(second())
            if parent == "is in its body":
                await asyncio.sleep(10)

    async def main():
        async with asyncio.timeout(None) as timer:
            timers.append(timer)
            await bank.call(callback, timeout_secs=3)

    with pytest.raises(TimeoutError):
        bank.finish(main())
    assert bank.attempts == ([1, 2] if order == "a retry between" else [1])


def test_a_timeout_of_the_callbacks_own_after_an_abort_is_retried(asyncio_bank):
    bank = asyncio_bank
    bank.faults.abort("dml")

    async def callback(txn):
        try:
            await bank.transfer(txn)
        except api.Aborted:
            await asyncio.wait_for(asyncio.sleep(10), 0.01)

    bank.run(callback)
    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)


def test_a_time_limit_in_dml_ends_the_call_even_if_the_callback_swallows_it(threads_bank):
    bank = threads_bank

    def callback(txn):
        bank.note()
        txn.execute_update(DEBIT)
        inject(bank.faults, "dml", expiring(expire))
        with contextlib.suppress(Exception):
            txn.execute_update(CREDIT)

    with time_limit(TimeLimit()) as expire, pytest.raises(TimeLimit):
        bank.run(callback)
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)


@pytest.mark.parametrize("at", ["read", "dml", "commit"])
@pytest.mark.parametrize("kind", [api.Aborted, api.ServiceUnavailable, TimeoutError])
def test_a_time_limit_is_not_taken_for_the_error_that_it_looks_like(threads_bank, at, kind):
    bank, limit = threads_bank, kind("Out of time")

    with time_limit(limit) as expire, pytest.raises(kind) as caught:
        inject(bank.faults, at, expiring(expire))
        bank.run(bank.transfer)

    assert caught.value is limit
    assert bank.attempts == [1]
    assert said(limit) == (["committed"] if at == "commit" else [])


def test_a_time_limit_during_rollback_reaches_the_caller(threads_bank):
    bank = threads_bank
    bank.faults.abort()

    async def callback(txn):
        await bank.transfer(txn)
        if current_attempt().number == 2:
            raise ValueError

    with time_limit(TimeLimit()) as expire, pytest.raises(TimeLimit) as caught:
        inject(bank.faults, "rollback", expiring(expire))
        bank.run(callback)

    assert said(caught.value) == ["not committed"]
    assert len(bank.wire("rollback")) == 2


@pytest.mark.parametrize("applied", [True, False])
def test_a_time_limit_during_a_commit_that_follows_an_abort_gets_a_note(threads_bank, applied):
    bank = threads_bank

    with time_limit(TimeLimit()) as expire, pytest.raises(TimeLimit) as caught:
        bank.faults.abort()
        inject(bank.faults, "commit", expiring(expire, forward=applied))
        if not applied:
            bank.faults.abort()
        bank.run(bank.transfer)

    assert said(caught.value) == ["committed" if applied else "not committed"]
    assert bank.attempts == [1, 2]
    assert (bank.receipts, bank.balances()) == (([2], MOVED_ONCE) if applied else ([], UNTOUCHED))


def test_a_second_ctrl_c_does_not_wait_for_the_commit(threads_bank):
    bank = threads_bank
    with time_limit(KeyboardInterrupt) as expire, pytest.raises(KeyboardInterrupt) as caught:
        inject(bank.faults, "commit", expiring(expire), times=2)
        bank.run(bank.transfer, policy=RetryPolicy(grace=20))

    assert said(caught.value) == ["unknown"]
    assert len(bank.wire("commit")) == 2


@pytest.mark.parametrize("answer", ["committed", "unknown"])
def test_the_end_of_asyncio_run_during_a_commit(
    threads_bank, spanner_async_database, sessions, answer
):
    bank, caught, sent = threads_bank, [], []
    bank.faults.hang("commit", times=1 if answer == "committed" else None)

    async def send():
        await asyncio.sleep(0.01)
        sent.append(True)

    async def callback(txn):
        after_commit(send)
        await bank.transfer(txn)

    async def pay():
        try:
            await run_with_retry_async(
                spanner_async_database, callback, policy=RetryPolicy(grace=1)
            )
        except asyncio.CancelledError as error:
            caught.append(error)
            raise

    async def main():
        task = asyncio.create_task(pay())
        while not bank.wire("commit"):
            await asyncio.sleep(0.01)
        return task

    assert asyncio.run(main()).cancelled()
    assert said(caught[0]) == [answer]
    assert (sent, bank.balances()) == (
        ([True], MOVED_ONCE) if answer == "committed" else ([], UNTOUCHED)
    )


@pytest.mark.parametrize("closed_while", ["holding the key", "waiting for it"])
def test_a_closed_loop_frees_its_key(threads_bank, spanner_async_database, closed_while):
    bank, loop = threads_bank, asyncio.new_event_loop()
    short = RetryPolicy(deadline=0.6, grace=0.2)

    async def stuck(txn):
        bank.note()
        await asyncio.Event().wait()

    def abandon_a_call(txn=None):
        call = run_with_retry_async(spanner_async_database, stuck, policy=short, contention_key="k")
        task = loop.create_task(call)
        loop.run_until_complete(asyncio.sleep(0.3))
        loop.close()
        return task

    if closed_while == "holding the key":
        task = abandon_a_call()
        assert bank.attempts == [1]
    else:
        with contextlib.closing(ThreadPool(1)) as pool:
            task = bank.run(lambda txn: apart(pool.apply, abandon_a_call), contention_key="k")

    assert bank.run(bank.transfer, contention_key="k", timeout_secs=5) == "moved"
    assert bank.elapsed < 0.5 + SLACK
    del task
    gc.collect()  # Closing what is left of the call must do no harm.


def test_a_child_works_whatever_another_thread_held_at_the_fork():
    script = """
import os, signal, threading
from spanner_retry import HealthMonitor, RetryBudget
from spanner_retry._api.contention import _queue
from spanner_retry._core.guard.targets import _installer, install
from tests.api.test_health_states import DOWN, Admission

budget, monitor = RetryBudget(), HealthMonitor(window=1, halt_after=1e-9, on_change=print)
locks = budget._lock, monitor._lock, monitor._announcer._one_at_a_time, _queue.lock
monitor._states.record(0, DOWN, None)
monitor._states._ping_is_lost = lambda: False
locks += (_installer._lock,)
holder = threading.Thread(target=lambda: [lock.acquire() for lock in locks])
holder.start()
holder.join()
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
signal.alarm(10)
budget._count_call(0)
install()
assert not _queue.lock.locked()
assert monitor.state.name == "HALTED"
assert monitor._update(lambda states: states.admit(None, essential=False)) is not Admission.REFUSE
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "HALTED" in result.stdout


@pytest.mark.parametrize("pool", [None, PingingPool], ids=["default pool", "fixed pool"])
def test_a_signal_anywhere_in_a_checkout_leaves_the_pool_whole(
    threads_bank, spanner_emulator, pool
):
    """Unlike the sweep, this also lands in the standard library's queues, locks and threads."""
    bank, landed = threads_bank, []
    bank.database = spanner_emulator.connect(bank.direct, pool=pool and pool(size=1))
    bank.run(lambda txn: None)

    def trace(frame, event, argument):
        in_library = os.path.basename(frame.f_code.co_filename) in ("queue.py", "threading.py")
        if (in_library or frame.f_code.co_filename.endswith("pool.py")) and next(entries) == 0:
            landed.append(frame.f_code.co_name)
            signal.raise_signal(signal.SIGALRM)

    for point in itertools.count():
        entries = itertools.count(-point)
        with time_limit(TimeLimit), contextlib.suppress(TimeLimit):
            sys.settrace(trace)
            try:
                bank.run(lambda txn: None)
            finally:
                sys.settrace(None)
        assert bank.run(lambda txn: "works", timeout_secs=3) == "works", landed[-1]
        if len(landed) <= point:
            break
    assert len(landed) > 3
    eventually(lambda: bank.database._pool._sessions.qsize() == 1)


@pytest.fixture
def other(bank, spanner_emulator):
    connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
    database = spanner_emulator.create_database(DDL)
    return Bank(connect(database, via=bank.faults.host), database, bank.faults, bank.loop)


@pytest.mark.parametrize("ending", [AfterCommitError, CommitOutcomeUnknown])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_ending_of_an_inner_call_is_not_passed_off_as_the_outers(bank, other, ending, grouped):
    def inner(txn):
        txn.insert("Ledger", ["Id"], [["inner"]])
        after_commit(int, "not a number")
        if ending is CommitOutcomeUnknown:
            wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")

    async def outer(txn):
        await bank.transfer(txn)
        try:
            with allow_side_effects():
                await done(other.call(inner))
        except ending as error:
            raise ExceptionGroup("tasks", [error]) if grouped else error from None

    with pytest.raises(TransactionUsageError, match="This transaction was not committed") as caught:
        bank.run(outer)

    cause = caught.value.__cause__
    assert type(cause.exceptions[0] if grouped else cause) is ending
    assert (bank.balances(), other.table("SELECT Id FROM Ledger")) == (UNTOUCHED, [["inner"]])


def test_the_note_of_an_inner_call_is_not_passed_off_as_the_outers(bank, other):
    def inner(txn):
        txn.insert("Ledger", ["Id"], [["inner"]])
        after_commit(signal.raise_signal, signal.SIGALRM)

    async def outer(txn):
        await bank.transfer(txn)
        with allow_side_effects():
            await done(other.call(inner))

    with time_limit(TimeLimit), pytest.raises(TimeLimit) as caught:
        bank.run(outer)

    assert said(caught.value) == ["not committed"]
    assert "a call made inside this one did commit" in caught.value.__notes__[0]


def test_a_time_limit_in_a_hook_is_no_failure_of_that_hook(bank, caplog):
    async def callback(txn):
        after_commit(int, "not a number")
        after_commit(signal.raise_signal, signal.SIGALRM)
        await bank.transfer(txn)

    with time_limit(TimeLimit), pytest.raises(TimeLimit) as caught:
        bank.run(callback)

    assert (said(caught.value), bank.receipts) == (["committed"], [1])
    assert [record.error_type for record in caplog.records] == ["ValueError"]


def test_a_timeout_around_an_inner_call_does_not_carry_its_note_out(asyncio_bank, spanner_emulator):
    bank, timers = asyncio_bank, []
    other = spanner_emulator.connect_async(spanner_emulator.create_database(DDL))

    def inner(txn):
        txn.insert("Ledger", ["Id"], [["inner"]])
        after_commit(lambda: timers[0].reschedule(0) or asyncio.sleep(10))

    async def outer(txn):
        async with asyncio.timeout(None) as timer:
            timers.append(timer)
            with allow_side_effects():
                await run_with_retry_async(other, inner)

    with pytest.raises(TimeoutError) as caught:
        bank.run(outer)
    assert (said(caught.value), said(caught.value.__cause__)) == (["not committed"], [])


def test_a_time_limit_around_asyncio_run_gets_the_note(threads_bank, spanner_async_database):
    bank = threads_bank
    with time_limit(TimeLimit) as expire, pytest.raises(TimeLimit) as caught:
        inject(bank.faults, "commit", expiring(expire))
        asyncio.run(run_with_retry_async(spanner_async_database, bank.transfer))
    assert (said(caught.value), bank.receipts) == (["committed"], [1])


def test_hooks_that_are_cancelled_one_after_another_skip_no_other(asyncio_bank):
    async def cancelled():
        raise asyncio.CancelledError

    async def callback(txn):
        for _ in range(8):
            after_commit(cancelled)
        await asyncio_bank.transfer(txn)

    with pytest.raises(asyncio.CancelledError):
        asyncio_bank.run(callback)
    assert asyncio_bank.receipts == [1]
