"""A call leaves nothing behind."""

import asyncio
import contextlib
import gc
import threading
import weakref

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import PingingPool

from spanner_retry import RetriesExhausted, RetryPolicy, TransactionUsageError, after_commit

from .. import wire_faults as wire
from ..harness import DEBIT, SELECT, Fixed, done, eventually, rows
from ..sweep import background_jobs


class Local:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("at", ["query", "dml", "commit"])
@pytest.mark.parametrize("handling", ["raises", "swallows", "rewraps"])
def test_at_most_two_attempts_keep_their_locals(bank, no_collector, at, handling):
    bank.faults.abort(at, times=12)
    alive, counts = weakref.WeakSet(), bank.seen

    async def callback(txn):
        alive.add(local := Local())
        bank.seen.append(len(alive))
        after_commit(id, local)
        try:
            await rows(txn.execute_sql(SELECT))
            await done(txn.execute_update(DEBIT))
        except api.Aborted as error:
            if handling != "swallows":
                raise error if handling == "raises" else RuntimeError() from None
        return local

    bank.run(callback, policy=RetryPolicy(backoff=Fixed(0)))

    assert len(counts) == 13
    assert max(counts) <= 2


def test_the_last_error_keeps_its_traceback(bank):
    bank.faults.abort("dml", times=2)
    with pytest.raises(RetriesExhausted) as caught:
        bank.run(bank.transfer, policy=RetryPolicy(max_attempts=2))
    assert caught.value.__cause__.__traceback__ is not None


@pytest.mark.parametrize("route", ["result", "hook", "default", "argument", "closure", "garbage"])
def test_an_unread_stream_is_traced_without_a_collection(bank, no_collector, route):
    outside, before = [], gc.get_stats()

    async def callback(txn, argument):
        await done(txn.execute_update(DEBIT))
        cycle = [await done(txn.execute_sql(SELECT))]
        cycle.append(cycle)
        if route == "hook":
            after_commit(print, cycle)
        elif route == "default":
            after_commit(lambda cycle=cycle: None)
        {"argument": argument, "closure": outside}.get(route, []).append(cycle)
        return cycle if route == "result" else None

    refusal = pytest.raises(TransactionUsageError, match="unread result stream")
    with contextlib.nullcontext() if route == "garbage" else refusal:
        bank.run(callback, [])
    assert gc.get_stats() == before


@pytest.fixture
def pool(threads_bank, spanner_emulator):
    pool = PingingPool(size=5, ping_interval=0)
    threads_bank.database = spanner_emulator.connect(
        threads_bank.direct, via=threads_bank.faults.host, pool=pool
    )
    return pool._sessions


def test_checkouts_that_fail_cost_a_fixed_pool_one_session_and_only_for_a_time(threads_bank, pool):
    bank = threads_bank
    bank.faults.fail("DEADLINE_EXCEEDED", "session", times=None)
    jobs_before = background_jobs()
    for _ in range(2):
        with pytest.raises(RetriesExhausted):
            bank.run(bank.transfer, timeout_secs=0.4)
        eventually(lambda: background_jobs() <= jobs_before)  # A checkout under way holds another.
    assert (pool.qsize(), len(bank.wire("session")) > 6) == (4, True)

    bank.faults.clear()
    bank.run(bank.transfer)
    eventually(lambda: pool.qsize() == 5)


@pytest.mark.parametrize("attempts", [1, 2])
def test_a_lost_session_is_replaced_without_taking_another(threads_bank, pool, attempts):
    bank = threads_bank
    wire.lose_session(bank.faults, "dml")

    def callback(txn):
        bank.seen.append(pool.qsize())
        txn.execute_update(DEBIT)

    with contextlib.suppress(RetriesExhausted):
        bank.run(callback, policy=RetryPolicy(max_attempts=attempts))

    assert bank.seen == [4] * attempts
    eventually(lambda: pool.qsize() == 5)
    assert bank.wire("dml")[0].request.session not in [session.name for _, session in pool.queue]


@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
def test_a_lost_multiplexed_session_leaves_no_thread_and_no_task(bank, sessions):
    def maintainers(txn):
        if bank.is_async:
            return {task for task in asyncio.all_tasks() if "_maintain" in repr(task)}
        return {thread for thread in threading.enumerate() if "maintenance" in thread.name}

    before = bank.run(maintainers)
    for _ in range(3):
        wire.lose_session(bank.faults, "dml")
        bank.run(bank.transfer)

    assert len({rpc.request.session for rpc in bank.wire("dml")}) == 4
    assert set() < bank.run(maintainers) <= before
