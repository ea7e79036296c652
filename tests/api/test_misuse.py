"""Each mistake gets a `TransactionUsageError` with the fix, and commits nothing."""

import asyncio
import contextlib
import functools

import google.cloud.spanner_v1
import pytest

from spanner_retry import (
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    run_with_retry,
    run_with_retry_async,
)
from spanner_retry._core.client import classes

from ..harness import CREDIT, DEBIT, MOVED_ONCE, SELECT, UNTOUCHED, done, rows, set_balance


def refused(bank, callback, fix, **options):
    with pytest.raises(TransactionUsageError, match=fix):
        bank.run(callback, **options)
    assert bank.balances() == UNTOUCHED
    assert not bank.wire("commit")


def generator(txn):
    yield txn.execute_update(DEBIT)


async def async_generator(txn):
    yield


async def coroutine_function(txn=None):
    pass


class AsyncCallable:
    async def __call__(self, txn=None):
        pass


@pytest.mark.parametrize(
    "callback",
    [generator, async_generator, lambda txn: set_balance(txn, "bob", 1) or generator(txn)],
)
def test_a_generator_as_callback(bank, callback):
    refused(bank, callback, "Return a list")


def test_a_callback_that_is_not_callable(bank):
    refused(bank, 42, "must be callable")


@pytest.mark.parametrize(
    "callback", [coroutine_function, AsyncCallable(), lambda txn: coroutine_function(txn)]
)
def test_a_coroutine_function_as_callback_in_the_sync_api(spanner_database, callback):
    with pytest.raises(TransactionUsageError, match="run_with_retry_async"):
        run_with_retry(spanner_database, callback)


@pytest.mark.parametrize("hook", [coroutine_function, AsyncCallable(), generator, 42])
def test_a_hook_that_could_not_run_in_the_sync_api(threads_bank, hook):
    def callback(txn):
        txn.execute_update(DEBIT)
        with contextlib.suppress(TransactionUsageError):
            after_commit(hook)

    refused(threads_bank, callback, "Nothing was committed")


def test_a_database_of_the_wrong_kind(spanner_database, asyncio_bank):
    with pytest.raises(TransactionUsageError, match="Use run_with_retry_async"):
        run_with_retry(asyncio_bank.database, lambda txn: None)
    with pytest.raises(TransactionUsageError, match="Use a database of AsyncClient"):
        asyncio_bank.finish(run_with_retry_async(spanner_database, coroutine_function))
    with pytest.raises(TransactionUsageError, match="Expected a Spanner Database, not str"):
        run_with_retry("projects/p/instances/i/databases/d", lambda txn: None)


@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: {"rows": [stream]}])
def test_returning_an_unread_stream(bank, wrap):
    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        return wrap(await done(txn.execute_sql(SELECT)))

    refused(bank, callback, r"list\(rows\)")


def test_a_query_that_is_dropped_unread_is_no_mistake(bank):
    async def callback(txn):
        cycle = [await done(txn.execute_sql(f"/* a */ @{{h=1}} -- b\n ({SELECT})"))]
        cycle.append(cycle)
        await bank.transfer(txn)

    bank.run(callback)
    assert bank.balances() == MOVED_ONCE


def test_a_stream_that_was_read_may_be_returned(bank):
    async def callback(txn):
        stream = await done(txn.execute_sql(f"{DEBIT} THEN RETURN Balance"))
        await rows(stream)
        return stream

    assert bank.run(callback).stats.row_count_exact == 1


@pytest.mark.parametrize("prefix", ["", "-- select\n", "/* select */ ", "@{a=select} "])
def test_dml_that_is_never_iterated(bank, prefix):
    async def callback(txn):
        await done(txn.execute_update(CREDIT))
        await done(txn.execute_sql(sql=f"{prefix}{DEBIT} THEN RETURN Balance"))

    refused(bank, callback, "execute_update")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("method", ["execute_update", "execute_sql"])
def test_a_statement_that_is_never_awaited(asyncio_bank, method):
    async def callback(txn):
        getattr(txn, method)(DEBIT)
        await txn.execute_update(CREDIT)

    refused(asyncio_bank, callback, "Await every statement")


def test_a_statement_that_failed_in_a_task_that_no_one_awaits(asyncio_bank):
    async def callback(txn):
        await txn.execute_update(DEBIT)
        task = asyncio.create_task(txn.execute_update("UPDATE Nowhere SET x = 1 WHERE true"))
        await asyncio_bank.until(task.done)

    refused(asyncio_bank, callback, "Await every statement")


@pytest.mark.parametrize("credit", ["dml", "mutation"])
def test_a_task_that_starts_only_after_the_callback_has_returned(asyncio_bank, credit):
    async def helper(txn):
        with contextlib.suppress(TransactionUsageError):
            await txn.execute_update(CREDIT) if credit == "dml" else set_balance(txn, "bob", 10)

    async def callback(txn):
        await txn.execute_update(DEBIT)
        return [asyncio.create_task(helper(txn))]

    refused(asyncio_bank, callback, "Await every task")


def test_a_locking_read_that_is_never_iterated(bank):
    async def callback(txn):
        await done(txn.execute_sql(f"{SELECT} FOR UPDATE"))
        set_balance(txn, "alice", 0)

    refused(bank, callback, "never iterated")


@pytest.mark.parametrize("method", ["commit", "rollback"])
@pytest.mark.parametrize("through_the_class", [False, True])
def test_ending_the_transaction_by_hand(bank, method, through_the_class):
    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        with contextlib.suppress(TransactionUsageError):
            end = getattr(type(txn), method)
            await done(end(txn) if through_the_class else getattr(txn, method)())

    refused(bank, callback, "Return to commit, or raise to roll back")


def test_using_the_transaction_after_its_callback(bank):
    leaked = []
    with contextlib.suppress(ZeroDivisionError):
        bank.run(lambda txn: leaked.append(txn) or 1 / 0)

    with pytest.raises(TransactionUsageError, match="after its callback had ended"):
        bank.finish(leaked[0].execute_update(DEBIT))
    assert not bank.wire("dml")
    with pytest.raises(TransactionUsageError, match="after its callback had ended"):
        set_balance(leaked[0], "bob", 1)


@pytest.mark.parametrize("guard", ["raise", "off"])
@pytest.mark.parametrize("inner", ["ours", "the client's"])
def test_a_nested_transaction_is_refused_before_any_rpc(bank, guard, inner):
    async def callback(txn):
        start = bank.call if inner == "ours" else bank.database.run_in_transaction
        await done(start(lambda txn: txn.execute_update(DEBIT)))

    refused(bank, callback, "nested", policy=RetryPolicy(side_effects=guard))
    assert not bank.wire("begin")
    assert bank.run(bank.transfer) == "moved"


def test_nesting_inside_the_clients_own_transaction_is_refused(bank):
    with pytest.raises(TransactionUsageError, match="nested"):
        bank.finish(bank.database.run_in_transaction(lambda txn: bank.call(bank.transfer)))
    assert bank.attempts == []


@pytest.fixture
def client_is_looked_at_again():
    classes.classes.cache_clear()
    yield
    classes.classes.cache_clear()


@pytest.mark.parametrize("version", ["3.63.0", "4.0.0"])
def test_an_unsupported_client_version(bank, monkeypatch, client_is_looked_at_again, version):
    monkeypatch.setattr(google.cloud.spanner_v1, "__version__", version)
    refused(bank, bank.transfer, f"its version is {version}")


@pytest.mark.parametrize(
    "kind", sorted(classes.PRIVATE_NAMES.keys() - {"DB-API Connection", "Snapshot"})
)
def test_a_client_whose_private_names_have_moved(bank, monkeypatch, kind):
    monkeypatch.setitem(classes.PRIVATE_NAMES, kind, (*classes.PRIVATE_NAMES[kind], "_moved"))
    refused(bank, bank.transfer, f"its {kind} has no _moved")
    assert bank.attempts == []


def test_a_snapshot_whose_private_names_have_moved(bank, monkeypatch):
    monkeypatch.setitem(classes.PRIVATE_NAMES, "Snapshot", ("_moved",))
    with pytest.raises(TransactionUsageError, match="its Snapshot has no _moved"):
        bank.finish(bank.read(lambda snapshot: pytest.fail("it ran")))


BAD_DML = "UPDATE Nowhere SET x = 1 WHERE true"


async def rewrapped(txn):
    try:
        await txn.execute_update(BAD_DML)
    except Exception:
        raise RuntimeError from None


async def slow_to_end(txn):
    try:
        await txn.execute_update(BAD_DML)
    finally:
        await asyncio.sleep(0.5)


async def in_a_group(txn):
    async with asyncio.TaskGroup() as group:
        group.create_task(txn.execute_update(BAD_DML))


async def in_wait_for(txn, work=None):
    await asyncio.wait_for(work or txn.execute_update(BAD_DML), 5)


async def checks_its_batch(txn):
    status, _ = await txn.batch_update([BAD_DML])
    assert not status.code


async def fails_by_itself(txn):
    await txn.execute_update("UPDATE Accounts SET Balance = 0 WHERE false")
    raise LookupError


STARTS = {
    "a batch under wait_for": lambda txn: in_wait_for(txn, checks_its_batch(txn)),
    "an error of its own": fails_by_itself,
    "then return": lambda txn: rows(txn.execute_sql(f"{BAD_DML} THEN RETURN x")),
    "wait_for": in_wait_for,
    "rewrapped under wait_for": lambda txn: in_wait_for(txn, rewrapped(txn)),
    "a task group": in_a_group,
    "gather": lambda txn: asyncio.gather(txn.execute_update(BAD_DML)),
    "shield": lambda txn: asyncio.shield(txn.execute_update(BAD_DML)),
    "still unwinding": slow_to_end,
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("looks", [False, True], ids=["unseen", "seen"])
def test_a_failure_in_a_task_stops_the_commit_unless_it_was_seen(asyncio_bank, start, looks):
    bank = asyncio_bank

    async def callback(txn):
        await txn.execute_update(DEBIT)
        task = asyncio.ensure_future(STARTS[start](txn))
        if looks:
            with contextlib.suppress(Exception):
                await task
            await txn.execute_update(CREDIT)
        else:
            del task
            await bank.until(lambda: len(bank.wire("dml")) == 2)
            await asyncio.sleep(0.15)

    if "batch" in start:
        refused(bank, callback, "A batch of DML failed")
    elif looks:
        bank.run(callback)
        assert bank.balances() == MOVED_ONCE
    else:
        refused(
            bank, callback, "still running" if start == "still unwinding" else "failed in a task"
        )


def test_a_task_that_handled_its_failure_may_be_cancelled(asyncio_bank):
    async def worker(txn, handled):
        with contextlib.suppress(Exception):
            await txn.execute_update(BAD_DML)
        handled.set()
        await asyncio.sleep(10)

    async def callback(txn):
        await asyncio_bank.transfer(txn)
        task = asyncio.create_task(worker(txn, handled := asyncio.Event()))
        await handled.wait()
        task.cancel()

    asyncio_bank.run(callback)
    assert asyncio_bank.balances() == MOVED_ONCE


@pytest.mark.parametrize("owner", ["the instance", "its class"])
def test_a_plain_function_patched_over_run_in_transaction(bank, monkeypatch, owner):
    target = bank.database if owner == "the instance" else type(bank.database)
    real = target.run_in_transaction
    with monkeypatch.context() as patch:
        patch.setattr(target, "run_in_transaction", lambda *args, **kwargs: "fake")
        refused(bank, bank.transfer, "patched over run_in_transaction")
    wrapper = functools.wraps(real)(lambda *args, **kwargs: real(*args, **kwargs))
    monkeypatch.setattr(target, "run_in_transaction", wrapper)
    assert bank.run(bank.transfer) == "moved"
