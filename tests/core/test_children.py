"""Work that a callback starts is a part of the callback. Every server here is the test's own."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import pickle
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool
from unittest import mock

import anyio
import pytest
import sentry_sdk
import uvloop
from google.api_core import exceptions as api
from google.cloud.spanner_v1.transaction import Transaction

from spanner_retry import (
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    allow_side_effects,
    current_attempt,
    run_with_retry,
    run_with_retry_async,
    transactional,
)
from spanner_retry._core.children import _Task
from spanner_retry.testing import FakeDatabase

from .. import servers
from ..harness import (
    CREDIT,
    DEBIT,
    MOVED_ONCE,
    SELECT,
    UNTOUCHED,
    decorated,
    done,
    eventually,
    rows,
    set_balance,
)

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

BAD_DML = "UPDATE Nowhere SET x = 1 WHERE true"
LOOPS = pytest.mark.parametrize("loop_factory", [None, uvloop.new_event_loop])


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def peer():
    """`send()` is network traffic, and `tried` counts those that got through or were stopped."""
    with servers.serve(servers.Smtp) as server:
        server.tried = []

        def send():
            try:
                with socket.create_connection(server.server_address) as connection:
                    connection.recv(99), connection.sendall(b"charge\n"), connection.recv(99)
            finally:
                server.tried.append(True)

        server.send = send
        yield server


def in_a_thread(fn, pool=None, **options):
    (thread := threading.Thread(target=fn, **options)).start()
    return thread.join


def in_a_timer(fn, pool):
    (timer := threading.Timer(0.001, fn)).start()
    return timer.join


def in_a_subclass(fn, pool):
    class Worker(threading.Thread):
        def run(self):
            fn()

    (worker := Worker()).start()
    return worker.join


def in_a_thread_pool(fn, pool):
    workers = ThreadPool(1)
    result = workers.apply_async(fn)
    workers.close()
    return result.wait


# Each starts a function, and returns a way to wait for it that ignores its result.
THREADS = {
    "thread": in_a_thread,
    "daemon": functools.partial(in_a_thread, daemon=True),
    "timer": in_a_timer,
    "subclass": in_a_subclass,
    "executor": lambda fn, pool: functools.partial(wait, [pool.submit(fn)]),
    "multiprocessing's pool": in_a_thread_pool,
    "a thread's thread": lambda fn, pool: in_a_thread(lambda: in_a_thread(fn)()),
}
each_thread = pytest.mark.parametrize("start", THREADS.values(), ids=THREADS)


@each_thread
def test_an_effect_in_a_thread_is_stopped(threads_bank, start, pool, peer):
    def callback(txn):
        txn.execute_update(DEBIT)
        start(peer.send, pool)()

    with pytest.raises(SideEffectError, match="network traffic") as caught:
        threads_bank.run(callback)
    assert (peer.received, threads_bank.balances()) == ([], UNTOUCHED)
    assert caught.value.filename == __file__


def test_an_effect_in_the_done_callback_of_a_job_is_stopped(pool, peer):
    def callback(txn):
        go = threading.Event()
        pool.submit(go.wait).add_done_callback(lambda _: peer.send())
        go.set()
        eventually(lambda: peer.tried)

    with pytest.raises(SideEffectError):
        run_with_retry(FakeDatabase(), callback)
    assert peer.received == []


@LOOPS
def test_an_effect_in_run_in_executor_is_stopped(asyncio_bank, peer):
    with pytest.raises(SideEffectError):
        asyncio_bank.run(lambda txn: asyncio.get_running_loop().run_in_executor(None, peer.send))
    assert peer.received == []


@each_thread
def test_a_thread_that_is_left_running_is_refused_and_stopped(threads_bank, start, pool, peer):
    go = threading.Event()

    def callback(txn):
        txn.execute_update(DEBIT)
        start(lambda: (go.wait(), peer.send()), pool)

    try:
        with pytest.raises(TransactionUsageError, match=r"test_children.py:\d+ .* after_commit"):
            threads_bank.run(callback)
    finally:
        go.set()
    eventually(lambda: peer.tried)
    assert (peer.received, threads_bank.balances()) == ([], UNTOUCHED)


async def later(fn):
    await asyncio.sleep(0.1)
    fn()


TASKS = {
    "create_task": lambda fn: asyncio.create_task(later(fn)),
    "gather": lambda fn: asyncio.gather(later(fn)),
    "call_later": lambda fn: asyncio.get_running_loop().call_later(0.1, fn),
    "call_at": lambda fn: (loop := asyncio.get_running_loop()).call_at(loop.time() + 0.1, fn),
    "threadsafe": lambda fn: asyncio.run_coroutine_threadsafe(
        later(fn), asyncio.get_running_loop()
    ),
    "to_thread": lambda fn: asyncio.ensure_future(
        asyncio.to_thread(lambda: (time.sleep(0.1), fn()))
    ),
}


@LOOPS
@pytest.mark.parametrize("start", TASKS.values(), ids=TASKS)
def test_a_task_that_is_left_running_is_refused_and_stopped(asyncio_bank, start, peer):
    async def callback(txn):
        await txn.execute_update(DEBIT)
        start(peer.send)

    with pytest.raises(TransactionUsageError, match=r"still running.* after_commit"):
        asyncio_bank.run(callback)
    asyncio_bank.finish(asyncio_bank.until(lambda: peer.tried))
    assert (peer.received, asyncio_bank.balances()) == ([], UNTOUCHED)


def test_what_an_aborted_attempt_left_running_is_stopped(threads_bank, peer):
    go = threading.Event()
    threads_bank.faults.abort("dml")

    def callback(txn):
        if current_attempt().number == 1:
            in_a_thread(lambda: (go.wait(), peer.send()))
        txn.execute_update(DEBIT)

    threads_bank.run(callback)
    go.set()
    eventually(lambda: peer.tried)
    assert (peer.received, threads_bank.balances()["alice"]) == ([], 90)


def test_under_warn_a_child_that_is_left_running_is_only_logged(peer, caplog):
    go = threading.Event()
    start = lambda txn: in_a_thread(lambda: (go.wait(), peer.send()))  # noqa: E731
    join = run_with_retry(FakeDatabase(), start, policy=RetryPolicy(side_effects="warn"))
    go.set(), join()
    assert (len(peer.received), "outlives its callback" in caplog.text) == (1, True)


@each_thread
@pytest.mark.parametrize(
    "work",
    [
        lambda txn: txn.execute_update(BAD_DML),
        lambda txn: txn.update("Accounts", ["Id", "Balance"], [["bob", object()]]),
        lambda txn: {}["amount"] and txn.execute_update(CREDIT),
    ],
    ids=["dml", "mutation", "before its write"],
)
def test_a_failure_that_no_one_took_is_refused(threads_bank, start, pool, work):
    def callback(txn):
        txn.execute_update(DEBIT)
        start(lambda: work(txn), pool)()

    with pytest.raises(TransactionUsageError, match="nothing caught the error") as caught:
        threads_bank.run(callback)
    assert isinstance(caught.value.__cause__, api.InvalidArgument | ValueError | KeyError)
    assert threads_bank.balances() == UNTOUCHED


@pytest.mark.parametrize("statement", [BAD_DML, "SELECT nonsense"])
@pytest.mark.parametrize("how", ["at the statement", "at the result", "by looking"])
def test_a_childs_failure_that_was_handled_is_not_refused(bank, pool, statement, how):
    async def work(txn):
        with contextlib.suppress(*[api.InvalidArgument] * (how == "at the statement")):
            await rows(txn.execute_sql(statement))

    async def callback(txn):
        await bank.transfer(txn)
        if bank.is_async:
            job = asyncio.gather(work(txn), return_exceptions=how == "by looking")
        else:
            job = pool.submit(lambda: list(work(txn).__await__()))
        with contextlib.suppress(api.InvalidArgument):
            await job if bank.is_async else job.exception() if how == "by looking" else job.result()

    is_refused = (statement, how) == (BAD_DML, "by looking")
    with pytest.raises(TransactionUsageError) if is_refused else contextlib.nullcontext():
        bank.run(callback)
    assert bank.balances() == (UNTOUCHED if is_refused else MOVED_ONCE)


async def under_wait_for(txn):
    await asyncio.wait_for(txn.execute_update(BAD_DML), 5)


async def in_a_group(txn):
    async with asyncio.TaskGroup() as group:
        group.create_task(txn.execute_update(BAD_DML))


async def in_a_group_of_anyio(txn):
    async with anyio.create_task_group() as group:
        group.start_soon(txn.execute_update, BAD_DML)


@pytest.mark.parametrize("work", [under_wait_for, in_a_group, in_a_group_of_anyio])
@pytest.mark.parametrize("how", ["directly", "through a task", "gathered"])
def test_an_error_counts_as_caught_only_at_the_end_of_its_way(asyncio_bank, work, how):
    async def callback(txn):
        await asyncio_bank.transfer(txn)
        try:
            if how == "directly":
                await work(txn)
            else:
                await asyncio.gather(work(txn), return_exceptions=how == "gathered")
        except* api.InvalidArgument:
            pass

    with pytest.raises(TransactionUsageError) if how == "gathered" else contextlib.nullcontext():
        asyncio_bank.run(callback)
    assert asyncio_bank.balances() == (UNTOUCHED if how == "gathered" else MOVED_ONCE)


@each_thread
@pytest.mark.parametrize("then", ["returns", "raises"])
def test_a_function_joins_from_another_thread(threads_bank, start, pool, then):
    bank = threads_bank
    transfer = decorated(bank, bank.database, join=True)(bank.transfer)

    def callback(txn):
        start(transfer, pool)()
        if then == "raises":
            raise LookupError

    if then == "returns":
        bank.faults.abort(times=2)
    with pytest.raises(LookupError) if then == "raises" else contextlib.nullcontext():
        bank.run(callback)
    expected = ([], UNTOUCHED) if then == "raises" else ([3], MOVED_ONCE)
    assert (bank.receipts, bank.balances()) == expected


def test_functions_that_join_at_the_same_time_take_turns(bank, pool):
    @decorated(bank, bank.database, join=True)
    async def debit(txn):
        [[balance]] = await rows(txn.execute_sql(SELECT))
        await bank.sleep(0.05)
        await done(
            txn.execute_update(f"UPDATE Accounts SET Balance = {balance - 10} WHERE Id = 'alice'")
        )

    async def callback(txn):
        if bank.is_async:
            await asyncio.gather(debit(), debit())
        else:
            list(pool.map(lambda _: debit(), range(2)))

    bank.run(callback)
    assert bank.balances()["alice"] == 80


@transactional(FakeDatabase(), join=True)
async def at_the_top_of_a_module(txn, amount: int):
    return amount


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_function_that_was_to_join_must_be_awaited(asyncio_bank):
    class Service:
        @transactional(asyncio_bank.database, join=True)
        async def credit(self, txn):
            set_balance(txn, "bob", 10)

    async def callback(txn, awaits):
        await txn.execute_update(DEBIT)
        coroutine = Service().credit()
        return await coroutine if awaits else None

    with pytest.raises(TransactionUsageError, match=r"credit was called at .* never awaited"):
        asyncio_bank.run(callback, False)
    assert asyncio_bank.balances() == UNTOUCHED
    asyncio_bank.run(callback, True)
    assert asyncio_bank.balances() == MOVED_ONCE
    assert inspect.iscoroutinefunction(Service().credit)
    assert inspect.iscoroutinefunction(mock.create_autospec(Service)().credit)


def test_an_async_function_that_joins_is_still_a_coroutine_function():
    fn = at_the_top_of_a_module
    assert inspect.iscoroutinefunction(fn) and str(inspect.signature(fn)) == "(amount: int)"
    assert asyncio.run(pickle.loads(pickle.dumps(fn))(7)) == 7


@LOOPS
@pytest.mark.parametrize("wait_with", ["wait", "gather"])
def test_a_failed_job_of_the_loop_is_refused_unless_its_error_was_taken(asyncio_bank, wait_with):
    async def callback(txn):
        job = asyncio.get_running_loop().run_in_executor(None, int, "x")
        if wait_with == "wait":
            await asyncio.wait([job])
        else:
            await asyncio.gather(job, asyncio.to_thread(int, "x"), return_exceptions=True)

    with pytest.raises(TransactionUsageError) if wait_with == "wait" else contextlib.nullcontext():
        asyncio_bank.run(callback)


def test_a_thread_that_exits_after_a_write_is_refused(threads_bank):
    with pytest.raises(TransactionUsageError):
        threads_bank.run(lambda txn: in_a_thread(lambda: sys.exit(txn.execute_update(DEBIT)))())


def test_children_are_followed_beside_sentrys_own_wrappers():
    script = """
import asyncio, pytest, sentry_sdk, threading
from sentry_sdk.integrations.asyncio import AsyncioIntegration
from spanner_retry import *
from spanner_retry._core.children import _Task
from spanner_retry.testing import FakeDatabase

async def fail():
    raise LookupError

async def callback(txn):
    (thread := threading.Thread(target=after_commit, args=[print, "ran"])).start()
    thread.join()

async def main():
    sentry_sdk.init(transport=type("Nowhere", (sentry_sdk.Transport,), {"capture_envelope": id}),
                    integrations=[AsyncioIntegration()])
    await run_with_retry_async(FakeDatabase(aborts=2), callback)
    with pytest.raises(TransactionUsageError):
        forget = lambda _: asyncio.wait([asyncio.create_task(fail())])
        await run_with_retry_async(FakeDatabase(), forget)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ran\n"


def test_a_job_from_an_allowed_block_may_join_or_be_a_transaction_of_its_own(pool):
    database, done = FakeDatabase(aborts=2), []
    joined = transactional(database, join=True)(lambda txn: after_commit(done.append, "joined"))

    def callback(txn):
        with allow_side_effects():
            pool.submit(joined).result()
            return pool.submit(run_with_retry, database, lambda txn: "its own").result()

    assert (run_with_retry(database, callback), done) == ("its own", ["joined"])


class TestWhatMustStillCommit:
    def test_a_map_whose_first_error_was_caught(self, pool):
        def callback(txn):
            both = threading.Barrier(2)
            with contextlib.suppress(KeyError):
                list(pool.map(lambda key: (both.wait(), {}[key]), "ab"))

        run_with_retry(FakeDatabase(), callback)

    def test_an_async_generator_that_was_left_half_read(self, asyncio_bank):
        async def numbers():
            try:
                yield 1
            finally:
                await asyncio.sleep(0.1)

        async def callback(txn):
            async for _ in numbers():
                break
            await asyncio.sleep(0.01)

        asyncio_bank.run(callback)
        asyncio_bank.finish(asyncio.sleep(0.15))

    def test_a_pools_thread_that_was_born_in_a_callback(self, pool, peer):
        served = threading.Event()

        def neighbour():
            eventually(lambda: pool._threads)
            pool.submit(peer.send).result(), served.set()

        def callback(txn):
            pool.submit(int).result()
            assert served.wait(10)

        join = in_a_thread(neighbour)
        run_with_retry(FakeDatabase(aborts=2), callback), join()
        assert pool.submit(current_attempt).result() is None
        assert len(peer.received) == 1

    def test_a_worker_of_anyio(self, asyncio_bank):
        assert asyncio_bank.run(lambda txn: anyio.to_thread.run_sync(int, "7")) == 7

    @pytest.mark.parametrize("daemon", [False, True])
    @pytest.mark.parametrize("by", ["a log handler", "a hook", "an allowed block"])
    def test_a_worker_that_stays(self, threads_bank, peer, by, daemon):
        bank, jobs, workers = threads_bank, queue.Queue(), []
        transfer = decorated(bank, bank.database, join=True)(bank.transfer)

        def start(*_):
            if not workers:
                serve = lambda: [job() for job in iter(jobs.get, None)]  # noqa: E731
                workers.append(in_a_thread(serve, daemon=daemon))

        logger, handler = logging.Logger("app"), logging.Handler()
        handler.emit = start
        logger.addHandler(handler)

        def callback(txn):
            if by == "a log handler":
                logger.error("Starting")
            elif by == "a hook":
                after_commit(start)
            else:
                with allow_side_effects():
                    start()
            txn.execute_update(DEBIT)

        bank.faults.abort(times=2)
        try:
            bank.run(callback)
        finally:
            list(map(jobs.put, [peer.send, transfer, None])), workers[0]()
        assert (len(peer.received), bank.balances()) == (1, {"alice": 80, "bob": 10})

    def test_sentrys_worker(self):
        with servers.serve(servers.Http) as sentry:
            dsn = sentry.url.replace("//", "//key@") + "/1"
            client = sentry_sdk.Client(dsn, default_integrations=False, http_proxy="")

            def callback(txn):
                client.capture_event({"message": "Declined"})
                eventually(lambda: sentry.received)

            run_with_retry(FakeDatabase(), callback)
            client.close()

    def test_work_that_the_callback_has_ended(self, asyncio_bank, pool):
        async def callback(txn):
            await asyncio_bank.transfer(txn)
            results, timer = queue.Queue(), threading.Timer(60, int)
            in_a_thread(lambda: results.put(7)), results.get()
            timer.start(), timer.cancel()
            asyncio.create_task(asyncio.sleep(60)).cancel()
            asyncio.get_running_loop().call_later(60, int).cancel()

        asyncio_bank.run(callback)
        assert asyncio_bank.balances() == MOVED_ONCE


@LOOPS
@pytest.mark.parametrize("context", [contextvars.copy_context, contextvars.Context])
class TestATaskWithAContextOfItsOwn:
    def test_a_failure_after_a_write_is_refused(self, asyncio_bank, context):
        async def leg(txn):
            await txn.execute_update(DEBIT)
            raise KeyError

        async def callback(txn):
            task = asyncio.create_task(leg(txn), context=context())
            await asyncio.gather(task, return_exceptions=True)

        with pytest.raises(TransactionUsageError, match="nothing caught the error"):
            asyncio_bank.run(callback)
        assert asyncio_bank.balances() == UNTOUCHED

    def test_the_task_is_guarded_and_may_join_and_keeps_its_context(
        self, asyncio_bank, context, peer
    ):
        variable, bank = contextvars.ContextVar("variable"), asyncio_bank

        async def leg():
            variable.set("set by the task")
            return await transactional(bank.database, join=True)(bank.transfer)()

        async def send():
            peer.send()

        async def callback(txn, work):
            await asyncio.create_task(work(), context=(given := context()))
            return given[variable]

        with pytest.raises(SideEffectError):
            bank.run(callback, send)
        assert (bank.run(callback, leg), bank.balances()) == ("set by the task", MOVED_ONCE)


@pytest.mark.skipif(not hasattr(Transaction, "send"), reason="this client has no queues")
@pytest.mark.parametrize("method", ["send", "ack"])
def test_a_task_that_fails_after_a_mutation_of_a_queue_is_refused(asyncio_bank, method):
    async def leg(txn):
        getattr(txn, method)("Queue", [1])
        raise KeyError

    async def callback(txn):
        await asyncio.gather(leg(txn), return_exceptions=True)

    with pytest.raises(TransactionUsageError, match="nothing caught the error"):
        asyncio_bank.run(callback)


@pytest.mark.parametrize("writes", [False, True])
def test_a_thread_that_timed_out_is_given_up_unless_it_wrote(asyncio_bank, peer, writes):
    has_begun, go = threading.Event(), threading.Event()

    def slow(txn):
        if writes:
            set_balance(txn, "bob", 10)
        has_begun.set()
        go.wait(10)
        peer.send()

    async def callback(txn):
        await txn.execute_update(DEBIT)
        task = asyncio.ensure_future(asyncio.to_thread(slow, txn))
        await asyncio_bank.until(has_begun.is_set)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(task, 0.02)

    with pytest.raises(TransactionUsageError) if writes else contextlib.nullcontext():
        asyncio_bank.run(callback)
    go.set()
    eventually(lambda: peer.tried)
    assert (asyncio_bank.balances()["alice"], peer.received) == (100 if writes else 90, [])


def test_the_tasks_of_a_cancelled_tasks_group_are_given_up(asyncio_bank):
    async def prefetch():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(10))

    async def callback(txn):
        task = asyncio.create_task(prefetch())
        await txn.execute_update(DEBIT)
        task.cancel()

    asyncio_bank.run(callback)
    assert asyncio_bank.balances()["alice"] == 90


def test_each_of_many_failed_tasks_is_looked_at_only_a_few_times():
    async def fail():
        raise KeyError

    async def callback(txn):
        return len(await asyncio.gather(*[fail() for _ in range(300)], return_exceptions=True))

    with mock.patch.object(_Task, "failure", autospec=True, side_effect=_Task.failure) as failure:
        assert asyncio.run(run_with_retry_async(FakeDatabase(), callback)) == 300
    assert failure.call_count <= 3 * 300
