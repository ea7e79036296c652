"""A relay inside another program: on its event loop, or on one of its threads."""

import asyncio
import subprocess
import sys

import anyio
import httpx
import pytest

from spanner_retry import TransactionUsageError, after_commit, deadline, run_with_retry
from spanner_retry.outbox import Relay, durable

from .. import servers
from .kit import Gate, Mail, stored

pytestmark = pytest.mark.with_tables


@pytest.fixture(params=["Client", "AsyncClient"])
def relay_of(request, asyncio_bank):
    database = asyncio_bank.direct if request.param == "Client" else asyncio_bank.database
    return lambda **options: Relay(database, poll_interval=3600, **options)


def test_async_hooks_share_the_applications_client(asyncio_bank, relay_of):
    bank, answers = asyncio_bank, []

    async def serve(url):
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.post(url)

            @durable("webhook", inline=False)
            async def webhook():
                answers.append(((await client.post(url)).status_code, asyncio.get_running_loop()))

            with deadline(0):  # It is not the relay's.
                relaying = asyncio.create_task((relay := relay_of()).run_async())
                await bank.until(lambda: relay.is_healthy)
            await bank.call(lambda txn: after_commit(webhook))
            await bank.until(lambda: answers)
            relay.stop()
            await relaying
        assert (answers, relay.is_healthy) == ([(200, asyncio.get_running_loop())], False)
        await bank.until(lambda: len(asyncio.all_tasks()) == 1)

    with servers.serve(servers.Http) as server:
        bank.finish(serve(server.url))
    assert stored(bank.direct) == []


def test_sync_hooks_run_side_by_side_and_off_the_loop(asyncio_bank, relay_of):
    bank, mail = asyncio_bank, Mail(then=(gate := Gate()), inline=False)
    mail.queue(bank.direct, *range(40))

    async def serve():
        relaying = asyncio.create_task((relay := relay_of(concurrency=40)).run_async())
        await bank.until(lambda: len(mail.sent) == 40)
        relay.stop(), gate.open()
        await relaying

    bank.finish(serve())
    assert stored(bank.direct) == []


@pytest.mark.parametrize("canceller", ["asyncio", "anyio"])
@pytest.mark.parametrize("timeout", [None, 0.05])
def test_a_cancellation_lets_a_running_hook_finish(asyncio_bank, relay_of, canceller, timeout):
    bank, steps = asyncio_bank, []

    @durable("slow", inline=False)
    async def slow():
        steps.append("started")
        await asyncio.sleep(30 if timeout else 0.2)
        steps.append("finished")

    async def serve():
        relay = relay_of(shutdown_timeout=timeout)
        if canceller == "anyio":
            async with anyio.create_task_group() as group:
                group.start_soon(relay.run_async)
                await bank.until(lambda: steps)
                group.cancel_scope.cancel()
            return
        relaying = asyncio.create_task(relay.run_async())
        await bank.until(lambda: steps)
        relaying.cancel()
        with pytest.raises(asyncio.CancelledError):
            await relaying

    run_with_retry(bank.direct, lambda txn: after_commit(slow))
    bank.finish(serve())
    expected = (["started"], [60_000]) if timeout else (["started", "finished"], [])
    assert (steps, stored(bank.direct, "wait_ms")) == expected


def test_a_relay_raises_at_its_start_if_the_table_is_missing(asyncio_bank, relay_of):
    asyncio_bank.direct.update_ddl(["DROP TABLE spanner_retry_floors"]).result(30)
    with pytest.raises(TransactionUsageError, match="schema --apply"):
        asyncio_bank.finish(relay_of().run_async())


PROGRAM = """
import asyncio, os, sys, threading, time
from spanner_retry._cli.common import open_database
from spanner_retry.outbox import Relay, durable

relay, sent = Relay(open_database(sys.argv[1])), []

@durable("mail")
def send(to):
    threading.main_thread().join(0.1 + to / 100 if sys.argv[2] != "thread" else None)
    os.write(1, b"%d\\n" % to)
    sent.append(to)
    if len(sent) == 20:
        relay.stop()

async def serve():
    task = asyncio.create_task(relay.run_async())
    while len(sent) < 3:
        await asyncio.sleep(0.01)

if sys.argv[2] == "a loop that ends":
    asyncio.run(serve())
else:
    threading.Thread(target=relay.run, daemon=sys.argv[2] == "daemon").start()
while sys.argv[2] == "daemon" and len(sent) < 3:
    time.sleep(0.01)
"""


@pytest.mark.parametrize("how", ["thread", "daemon", "a loop that ends"])
def test_when_the_main_thread_returns_what_finished_is_recorded(direct, how):
    (mail := Mail(inline=False)).queue(direct, *range(20))
    command = [sys.executable, "-c", PROGRAM, direct.name, how]
    sent = list(map(int, subprocess.check_output(command, timeout=60).split()))
    Relay(direct).drain()
    assert len(sent) >= (20 if how == "thread" else 3)
    assert (sorted(sent + mail.sent), stored(direct)) == (list(range(20)), [])


PROGRAM_WITH_A_POOL = """
import concurrent.futures, sys, threading
from spanner_retry._cli.common import open_database
from spanner_retry.outbox import Relay, durable

pool = concurrent.futures.ThreadPoolExecutor()

@durable("mail", max_deliveries=1)
def send(to):
    threading.main_thread().join()
    pool.submit(print).result()

threading.Thread(target=Relay(open_database(sys.argv[1])).run).start()
"""


def test_a_hook_that_needs_the_main_thread_alive_loses_no_delivery(direct):
    Mail(inline=False).queue(direct, 0)
    command = [sys.executable, "-c", PROGRAM_WITH_A_POOL, direct.name]
    ended = subprocess.run(command, timeout=60, capture_output=True, text=True, check=True)
    assert "Keep the main thread alive" in ended.stderr
    assert stored(direct, "deliveries, holder") == [[0, None]]
