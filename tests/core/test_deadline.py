"""The deadline and Spanner sessions, beyond the rows of the fault table."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from google.api_core import exceptions as api
from google.api_core.timeout import ConstantTimeout
from google.cloud.spanner_v1 import BurstyPool, FixedSizePool, PingingPool

from spanner_retry import RetriesExhausted, RetryPolicy

from .. import wire_faults as wire
from ..harness import (
    DEBIT,
    MOVED_ONCE,
    NOTES,
    SELECT,
    SLACK,
    UNTOUCHED,
    Fixed,
    done,
    eventually,
    rows,
)
from ..wire_faults import inject


@pytest.fixture
def nowhere():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # Ours, and not listening.
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_the_deadline_holds_with_no_server_at_all(bank, sessions, spanner_emulator, nowhere):
    connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
    bank.database = connect(bank.direct, via=nowhere)

    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, timeout_secs=0.3)
    assert bank.elapsed < 0.3 + SLACK


@pytest.mark.long
def test_an_abandoned_checkout_does_not_hold_up_the_exit(threads_bank):
    threads_bank.faults.hang("session")
    script = f"""
from google.cloud import spanner
from spanner_retry import RetriesExhausted, run_with_retry
from spanner_retry._core.client.classes import skip_region_lookup
skip_region_lookup()
database = spanner.Client("test-project").instance("test-instance").database(
    "{threads_bank.database.database_id}")
try:
    run_with_retry(database, print, timeout_secs=0.5)
except RetriesExhausted:
    print("gave up")
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=20)
    assert (output.stdout, output.returncode) == (b"gave up\n", 0)


def test_abandoned_checkouts_do_not_pile_up(bank):
    bank.faults.hang("session", times=None)
    for _ in range(30):
        with pytest.raises(RetriesExhausted):
            bank.run(bank.transfer, timeout_secs=0.02)
    assert 1 <= len(bank.wire("session")) <= 8


def test_a_session_that_arrives_late_goes_back_to_its_pool(bank):
    bank.faults.hang("session", seconds=0.5)
    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, timeout_secs=0.1)
    assert bank.together(lambda: bank.until(bank.database._pool._sessions.qsize)) == [None]

    assert bank.run(bank.transfer) == "moved"
    assert len(bank.wire("session")) == 1


def test_a_failed_checkout_leaves_the_thread_usable(bank, sessions):
    bank.faults.fail("PERMISSION_DENIED", "session", times=2)

    async def calls():
        for start in bank.call, bank.database.run_in_transaction:
            with pytest.raises(api.PermissionDenied):
                await done(start(print))
        return await done(bank.call(bank.transfer))

    assert bank.together(calls) == ["moved"]


@pytest.mark.parametrize("pool", [FixedSizePool, PingingPool])
def test_a_pool_of_one_survives_a_lost_session(threads_bank, spanner_emulator, pool):
    bank = threads_bank
    bank.database = spanner_emulator.connect(bank.direct, via=bank.faults.host, pool=pool(size=1))
    wire.lose_session(bank.faults, "dml")

    bank.run(bank.transfer)
    bank.run(bank.transfer)

    assert bank.receipts == [2, 1]


def test_waiting_for_an_empty_pool_is_bounded(threads_bank, spanner_emulator):
    bank, pool = threads_bank, PingingPool(size=1, default_timeout=60)
    bank.database = spanner_emulator.connect(bank.direct, via=bank.faults.host, pool=pool)
    taken = pool.get()

    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, timeout_secs=0.2)

    pool.put(taken)
    assert bank.run(bank.transfer) == "moved"


def test_a_session_really_deleted_is_replaced(threads_bank):
    bank = threads_bank
    bank.run(bank.transfer)
    bank.direct.spanner_api.delete_session(name=bank.wire("commit")[0].request.session)

    bank.run(bank.transfer)

    assert bank.balances() == {"alice": 80, "bob": 20}


def test_returning_a_session_to_a_full_pool_is_bounded(threads_bank, spanner_emulator):
    bank, pool = threads_bank, BurstyPool(target_size=1)
    bank.database = spanner_emulator.connect(bank.direct, via=bank.faults.host, pool=pool)
    spare = pool.get()

    def callback(txn):
        pool.put(spare)
        bank.faults.hang("session")  # The full pool will delete ours.

    bank.run(callback)

    eventually(lambda: bank.wire("session")[-1].method == "DeleteSession")
    assert bank.elapsed < 10


@pytest.mark.parametrize("timeout", [0.2, ConstantTimeout(0.2)], ids=["number", "object"])
@pytest.mark.parametrize("fault", ["hang", "outage"])
def test_a_shorter_timeout_of_the_users_still_counts(bank, fault, timeout):
    getattr(bank.faults, fault)("query")

    async def callback(txn):
        await rows(txn.execute_sql(SELECT, timeout=timeout))

    with pytest.raises(api.DeadlineExceeded):
        bank.run(callback)
    assert bank.elapsed < 10


def test_a_longer_timeout_of_the_users_does_not_extend_the_deadline(bank):
    bank.faults.hang("dml")
    with pytest.raises(RetriesExhausted):
        bank.run(lambda txn: txn.execute_update(DEBIT, timeout=60), timeout_secs=0.5)
    assert bank.elapsed < 0.5 + RetryPolicy().grace / 4 + SLACK


@pytest.mark.parametrize("place", ["query", "dml"])
def test_a_first_statement_that_is_answered_just_after_the_deadline_is_rolled_back(bank, place):
    async def callback(txn):
        await (
            rows(txn.execute_sql(SELECT)) if place == "query" else done(txn.execute_update(DEBIT))
        )
        bank.seen.append("went on")

    bank.run(lambda txn: None)  # It takes the session.
    inject(bank.faults, place, lambda rpc: time.sleep(0.5) or rpc.forward())
    with pytest.raises(RetriesExhausted):
        bank.run(callback, policy=RetryPolicy(deadline=0.3, grace=8))
    assert (len(bank.wire("rollback")), bank.seen, bank.balances()) == (1, [], UNTOUCHED)


def test_no_commit_is_first_sent_after_the_deadline(bank):
    async def callback(txn):
        await bank.transfer(txn)
        threading.Event().wait(1.3)  # Blocks even the event loop, past the grace too.

    with pytest.raises(RetriesExhausted):
        bank.run(callback, policy=RetryPolicy(deadline=1, grace=0.25))

    assert not bank.wire("commit")
    eventually(lambda: bank.wire("rollback"))
    assert bank.balances() == UNTOUCHED


@pytest.mark.parametrize("at", ["query", "dml", "commit"])
@pytest.mark.long
def test_an_outage_is_never_a_spin(bank, at):
    bank.faults.outage(at, seconds=1)
    bank.run(bank.transfer, policy=RetryPolicy(backoff=Fixed(0)))
    assert 2 < len(bank.wire()) < 40


@pytest.mark.parametrize("answer", ["committed", "not committed", "unknown"])
def test_ctrl_c_during_commit_stays_what_it_is_and_says_what_happened(threads_bank, answer):
    bank = threads_bank

    def interrupt(rpc):
        if answer == "committed":
            list(rpc.forward())
        rpc.wait(0.5)  # Let the caller settle into its wait: gRPC's own locks are not signal-safe.
        os.kill(os.getpid(), signal.SIGINT)
        rpc.wait(5)
        return ()

    inject(bank.faults, "commit", interrupt)
    if answer == "not committed":
        bank.faults.abort()
    elif answer == "unknown":
        bank.faults.hang("commit")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            bank.run(bank.transfer, policy=RetryPolicy(grace=1))
    finally:
        signal.signal(signal.SIGINT, handler)

    [note] = caught.value.__notes__
    assert NOTES[answer] in note
    assert bank.attempts == [1]
    assert bank.receipts == ([1] if answer == "committed" else [])
    assert bank.balances() == (MOVED_ONCE if answer == "committed" else UNTOUCHED)


def test_calls_work_when_no_thread_can_be_started(threads_bank, spanner_emulator, monkeypatch):
    def start(thread):
        if thread.name == "spanner_retry":
            raise RuntimeError("can't create new thread at interpreter shutdown")
        real_start(thread)

    bank, real_start = threads_bank, threading.Thread.start
    bank.database = spanner_emulator.connect(bank.direct, pool=PingingPool(size=1))
    monkeypatch.setattr(threading.Thread, "start", start)

    assert [bank.run(bank.transfer) for _ in range(2)] == ["moved"] * 2
