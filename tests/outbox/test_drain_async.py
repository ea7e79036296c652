"""A drain on the caller's event loop."""

import asyncio

import pytest

from spanner_retry import after_commit
from spanner_retry.outbox import Relay, durable

from ..harness import MOVED_ONCE
from .kit import stored

pytestmark = pytest.mark.with_tables


@pytest.mark.parametrize("has_async_database", [True, False])
def test_drain_async_runs_a_delayed_hook_on_the_callers_loop(asyncio_bank, has_async_database):
    bank, loops = asyncio_bank, []

    @durable("transfer", delay=3600)
    async def transfer_later():
        loops.append(asyncio.get_running_loop())
        await bank.call(bank.transfer)

    async def scenario():
        await bank.call(lambda txn: after_commit(transfer_later))
        relay = Relay(bank.database if has_async_database else bank.direct)
        assert await relay.drain_async() == 0
        assert await relay.drain_async(advance=3601) == 1
        assert loops == [asyncio.get_running_loop()]

    bank.finish(scenario())
    assert bank.balances() == MOVED_ONCE
    assert stored(bank.direct) == []


def test_cancelling_drain_async_lets_a_running_hook_finish(asyncio_bank):
    bank, started = asyncio_bank, asyncio.Event()

    @durable("slow", inline=False)
    async def slow():
        started.set()
        await asyncio.sleep(0.05)

    async def scenario():
        await bank.call(lambda txn: after_commit(slow))
        draining = asyncio.create_task(Relay(bank.database).drain_async())
        await started.wait()
        draining.cancel()
        with pytest.raises(asyncio.CancelledError):
            await draining

    bank.finish(scenario())
    assert stored(bank.direct) == []
