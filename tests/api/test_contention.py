import asyncio
import itertools
import threading

import pytest

from spanner_retry import RetriesExhausted, after_commit, transactional
from spanner_retry._api.contention import _queue

from ..harness import DDL, SELECT, Bank, as_plain_function, done, eventually, rows, set_balance


def waiting():
    return len({entry for line in list(_queue.lines.values()) for entry in list(line)})


@pytest.fixture(autouse=True)
def idle_keys_take_no_memory():
    yield
    assert _queue.lines == {}


def holder(bank, key, until):
    async def job():
        async def callback(txn):
            await bank.until(until)

        await done(bank.call(callback, contention_key=key))

    return job


def test_calls_on_one_key_do_not_abort_each_other(bank):
    async def increment(txn):
        bank.note()
        [[balance]] = await rows(txn.execute_sql(SELECT))
        set_balance(txn, "alice", balance + 1)

    async def worker():
        for _ in range(5):
            await done(bank.call(increment, contention_key="alice"))

    bank.together(*[worker] * 8)

    assert bank.attempts == [1] * 40
    assert bank.balances()["alice"] == 140


def test_the_queue_is_first_in_first_out_and_holds_no_session(bank):
    order = []

    def job(place):
        async def run():
            await bank.until(lambda: waiting() == place)
            await done(bank.call(lambda txn: order.append(place), contention_key="k"))

        return run

    bank.together(holder(bank, "k", lambda: waiting() == 7), *map(job, [4, 2, 6, 1, 5, 3]))

    assert order == [1, 2, 3, 4, 5, 6]
    assert len(bank.wire("session")) == 1


def test_overlapping_sets_of_keys_exclude_each_other_without_deadlock(bank):
    held = set()

    def job(keys):
        async def callback(txn):
            assert not held & keys
            held.update(keys)
            await bank.sleep(0.001)
            held.difference_update(keys)

        async def run():
            for _ in range(10):
                await done(bank.call(callback, contention_key=keys))

        return run

    pairs = [set(pair) for pair in itertools.permutations("abcd", 2)]
    assert bank.together(*map(job, pairs)) == [None] * len(pairs)


@pytest.mark.parametrize("other", ["other key", "tuple", "other database"])
def test_other_calls_never_wait(bank, spanner_emulator, other):
    finished, neighbour = [], bank
    if other == "other database":
        connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
        neighbour = Bank(connect(spanner_emulator.create_database(DDL)), None, None, bank.loop)

    async def passer_by():
        await bank.until(waiting)
        key = {"other key": "j", "tuple": ("k", "j"), "other database": "k"}[other]
        await done(neighbour.call(finished.append, contention_key=key))

    assert bank.together(holder(bank, "k", lambda: finished), passer_by) == [None, None]


def test_waiting_counts_against_the_deadline_and_unblocks_those_behind(bank):
    finished = []

    async def impatient():
        await bank.until(waiting)
        await done(bank.call(bank.transfer, contention_key={"k", "j"}, timeout_secs=0.5))

    async def behind():
        await bank.until(lambda: waiting() == 2)
        await done(bank.call(finished.append, contention_key="j"))

    first, error, last = bank.together(holder(bank, "k", lambda: finished), impatient, behind)

    assert (first, last) == (None, None)
    assert (type(error), error.reason, error.attempts) == (RetriesExhausted, "deadline", 0)


def test_waiting_can_be_cancelled(asyncio_bank):
    bank, cancelled = asyncio_bank, []

    async def waiter():
        await bank.until(waiting)
        task = asyncio.create_task(bank.call(bank.transfer, contention_key="k"))
        await bank.until(lambda: waiting() == 2)
        task.cancel()
        await asyncio.wait([task])
        cancelled.append((task.cancelled(), waiting()))

    bank.together(holder(bank, "k", lambda: cancelled), waiter)
    assert (cancelled, bank.attempts) == ([(True, 1)], [])


def test_the_key_is_released_before_the_hooks(bank):
    def callback(txn):
        after_commit(bank.call, bank.transfer, contention_key="k", timeout_secs=5)

    bank.run(callback, contention_key="k")
    assert bank.receipts == [1]


def test_threads_and_tasks_share_one_queue(threads_bank, asyncio_bank):
    job = as_plain_function(holder(threads_bank, "k", lambda: waiting() == 2))
    thread = threading.Thread(target=job)
    thread.start()
    eventually(waiting)

    assert asyncio_bank.run(lambda txn: waiting(), contention_key="k") == 1
    thread.join()


def test_the_decorator_takes_a_function_of_the_arguments(spanner_database):
    @transactional(spanner_database, contention_key=lambda source, target: {source, target})
    def pay(txn, source, target):
        return {key for _, key in _queue.lines}

    assert pay("alice", target="bob") == {"alice", "bob"}
