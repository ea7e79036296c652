"""Arguments that can be read only once."""

import asyncio
import collections
import csv
import functools
import itertools
import operator
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanner_retry import (
    TransactionUsageError,
    after_commit,
    after_rollback,
    current_attempt,
    read_with_retry,
    run_with_retry,
    transactional,
)
from spanner_retry.testing import FakeDatabase

from ..harness import CREDIT, DEBIT, SELECT, UNTOUCHED, as_plain_function, done, set_balance

IDS = ["a", "b", "c"]


def load(txn, ids):
    txn.insert("Ledger", ["Id"], [["always"], *([key] for key in ids)])


def stored(bank):
    return [key for (key,) in bank.table("SELECT Id FROM Ledger WHERE Id != 'always' ORDER BY Id")]


SOURCES = {
    "generator": lambda: (key for key in IDS),
    "iter": lambda: iter(IDS),
    "map": lambda: map(str.lower, "ABC"),
    "filter": lambda: filter(None, ["", *IDS]),
    "reversed": lambda: reversed(IDS),
    "chain": lambda: itertools.chain("a", "bc"),
    "dict": lambda: iter(dict.fromkeys(IDS)),
    "deque": lambda: iter(collections.deque(IDS)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_attempt_sees_the_same_items(threads_bank, source, caplog):
    threads_bank.faults.abort(times=2)
    threads_bank.run(load, SOURCES[source]())
    assert (stored(threads_bank), caplog.records) == (IDS, [])


@pytest.mark.parametrize("way", ["keyword", "partial", "decorator"])
def test_an_iterator_is_replayed_however_it_is_passed(bank, way):
    async def load_async(txn, ids):
        load(txn, ids)

    bank.faults.abort()
    if way == "keyword":
        bank.run(load, ids=iter(IDS))
    elif way == "partial":
        bank.run(functools.partial(load, ids=iter(IDS)))
    else:
        function = load_async if bank.is_async else as_plain_function(load_async)
        bank.finish(transactional(bank.database)(function)(iter(IDS)))
    assert stored(bank) == IDS


def test_an_async_generator_is_replayed(asyncio_bank):
    async def ids():
        for key in IDS:
            yield key

    async def callback(txn, source):
        load(txn, [key async for key in source])

    asyncio_bank.faults.abort()
    asyncio_bank.run(callback, ids())
    assert stored(asyncio_bank) == IDS


def test_an_endless_source_gives_only_what_is_asked_for(bank):
    source, seen = itertools.count(), bank.seen
    bank.faults.abort(times=2)

    def callback(txn, ids, same):
        bank.seen.append([next(ids), *itertools.islice(same, current_attempt().number)])
        load(txn, [])

    bank.run(callback, source, source)
    assert (seen, next(source)) == ([[0, 1], [0, 1, 2], [0, 1, 2, 3]], 4)


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError, OSError), (GeneratorExit, TransactionUsageError)]
)
def test_a_source_that_failed_does_not_look_finished_to_the_next_attempt(bank, error, raised):
    def ids():
        yield "a"
        raise error

    async def callback(txn, source):
        if current_attempt().number == 1:
            with pytest.raises(error):
                list(source)
            await done(txn.execute_update("DELETE FROM Ledger WHERE true"))
        load(txn, source)

    bank.faults.abort("dml")
    with pytest.raises(raised):
        bank.run(callback, ids())
    assert stored(bank) == []


@pytest.mark.parametrize("wrap", [iter, enumerate], ids=["itself", "wrapped"])
def test_an_error_of_the_source_comes_again_in_its_place(threads_bank, wrap):
    threads_bank.faults.abort()
    seen = threads_bank.seen

    def callback(txn, numbers):
        with pytest.raises(ValueError):
            list(numbers)
        threads_bank.seen.append(len(list(numbers)))
        load(txn, [])

    threads_bank.run(callback, wrap(map(int, "1x3")))
    assert seen == [1, 1]


def test_a_generator_that_the_callback_closes_is_closed_after_the_last_attempt(bank):
    bank.faults.abort()
    source = (key for key in IDS)

    def callback(txn, ids):
        load(txn, itertools.islice(ids, current_attempt().number))
        ids.close()

    bank.run(callback, source)
    assert (stored(bank), list(source)) == (["a", "b"], [])


@pytest.mark.parametrize(
    "source",
    [
        lambda: (IDS for _ in range(2)),
        lambda: iter([("key", iter(IDS))]),
        lambda: itertools.groupby(IDS),
        lambda: csv.reader(IDS),
    ],
    ids=["a reused buffer", "one-shot items", "groups", "another class"],
)
def test_an_iterator_that_cannot_be_replayed_refuses_only_a_rerun(source):
    def callback(txn, source):
        return list(source)

    assert run_with_retry(FakeDatabase(), callback, source())
    with pytest.raises(TransactionUsageError, match="`source`, which cannot be read again"):
        run_with_retry(FakeDatabase(aborts=1), callback, source())


def test_a_result_stream_that_was_read_refuses_the_rerun(threads_bank):
    threads_bank.faults.abort()
    with threads_bank.direct.snapshot() as snapshot, pytest.raises(TransactionUsageError):
        threads_bank.run(
            lambda txn, found: load(txn, [str(row) for row in found]), snapshot.execute_sql(SELECT)
        )
    assert stored(threads_bank) == []


def test_the_items_are_let_go_when_the_call_ends():
    class Item:
        pass

    def first(txn, items):
        return weakref.ref(next(items))

    assert run_with_retry(FakeDatabase(aborts=1), first, (Item() for _ in range(2)))() is None


WORK = {
    "DML": lambda bank, txn: txn.execute_update(DEBIT),
    "a mutation": lambda bank, txn: set_balance(txn, "alice", 90),
    "a query": lambda bank, txn: list(txn.execute_sql(SELECT)),
    "a hook": lambda bank, txn: after_commit(bank.receipts.append, "sent"),
    "a rollback hook": lambda bank, txn: after_rollback(bank.seen.append, "undone"),
    "a function that joins": lambda bank, txn: transactional(bank.database, join=True)(bool_of)(),
}


def bool_of(txn):
    return bool(txn)


def in_a_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.parametrize("run", [operator.call, in_a_thread])
def test_a_generator_that_did_a_part_of_the_work_is_not_replayed(threads_bank, work, run):
    bank, in_use = threads_bank, queue.SimpleQueue()

    def pay(txn, steps):
        in_use.put(txn)
        list(steps)
        txn.execute_update(CREDIT)

    def steps():
        yield run(work, bank, in_use.get())

    bank.faults.abort()
    with pytest.raises(TransactionUsageError, match="Create the iterator inside the function"):
        bank.run(pay, steps())
    assert (bank.balances(), bank.receipts) == (UNTOUCHED, [])
    in_use = queue.SimpleQueue()
    bank.run(pay, steps())
    assert bank.balances()["bob"] == 10


def test_work_that_goes_on_beside_a_generator_does_not_bar_its_replay(asyncio_bank):
    async def ids():
        for key in IDS:
            await asyncio.sleep(0.02)
            yield key

    async def insert(txn, key):
        txn.insert("Ledger", ["Id"], [[key]])

    async def load_each(txn, keys):
        async with asyncio.TaskGroup() as tasks:
            async for key in keys:
                tasks.create_task(insert(txn, key))

    asyncio_bank.faults.abort()
    asyncio_bank.run(load_each, ids())
    assert stored(asyncio_bank) == IDS


def test_a_generator_that_reads_another_database_is_replayed(threads_bank):
    other = FakeDatabase()
    threads_bank.faults.abort()
    threads_bank.run(load, (read_with_retry(other, lambda _, key: key, key) for key in IDS))
    assert stored(threads_bank) == IDS
