"""What the emulator cannot show: locks, and how many keys a read passes over."""

import asyncio
from unittest import mock

import pytest

from spanner_retry import after_commit, current_attempt, run_with_retry_async, schema
from spanner_retry.outbox import GiveUp, Relay, durable

from ..model import Network, Spanner, World, connect

BY_TIME = "spanner_retry_outbox", "spanner_retry_outbox_by_time"
IN_ORDER = "spanner_retry_places", "spanner_retry_places_in_order"


def run(scenario):
    """Beside a relay. `scenario` gets a function that queues, and one that counts keys scanned."""
    network = Network(server := Spanner(world := World(1), schema.TABLES))

    async def main():
        database = await connect(network)
        relaying = asyncio.create_task((relay := Relay(database)).run_async())

        async def queue(hook, numbers):
            async def callback(txn):
                for number in numbers:
                    after_commit(hook, number)
                return current_attempt().number

            return await run_with_retry_async(database, callback)

        await scenario(queue, lambda table, index: server.tables[table].indexes[index].scanned)
        relay.stop()
        await relaying

    # Once another test has set Django up, this would wait for real threads.
    with mock.patch("spanner_retry.outbox.around_deliveries", lambda _: lambda hook: hook()):
        world.run(main())


@pytest.mark.long
def test_commits_on_one_key_conflict_with_nothing_and_scan_no_deleted_place():
    sent = []

    @durable("ordered", order_key=lambda number: "busy")
    async def hook(number):
        sent.append(number)

    async def scenario(queue, scanned):
        async def producer(first):
            return [await queue(hook, [number]) for number in range(first, first + 40)]

        attempts = await asyncio.gather(*map(producer, range(0, 200, 40)))
        await asyncio.sleep(10)
        assert attempts == [[1] * 40] * 5
        assert sorted(sent, key=lambda number: number // 40) == list(range(200))
        await queue(hook, [200])  # By now its line is empty.
        await asyncio.sleep(10)
        # Each place is scanned to link it, and those behind a head once more, to read ahead.
        assert (sent[-1], scanned(*IN_ORDER)) == (200, 201 + 199)

    run(scenario)


@pytest.mark.parametrize("options", [{"order_key": lambda number: "stuck"}, {"delay": 86_400}])
def test_messages_that_wait_make_no_poll_longer(options, count=300):
    @durable("waits", **options)
    async def hook(number):
        raise GiveUp("never")

    async def scenario(queue, scanned):
        for _ in range(count // 100):
            await queue(hook, range(100))
        await asyncio.sleep(30)
        before = scanned(*BY_TIME), scanned(*IN_ORDER)
        await asyncio.sleep(30)
        assert (scanned(*BY_TIME), scanned(*IN_ORDER)) == before

    run(scenario)
