"""`learn_contention` under Spanner's locks. The time is virtual, so the figures repeat."""

import asyncio

import pytest
from google.api_core.exceptions import ServiceUnavailable

from benchmarks import locks
from spanner_retry import RetriesExhausted, RetryPolicy, run_with_retry_async

from ..model import Network, Spanner, World, connect

pytestmark = pytest.mark.long


def compare(name, calls=600):
    """The ratios of throughput and of the p99, and the attempts per commit with learning."""
    off, on = (locks.measure(locks.WORKLOADS[name], learns, 0, calls) for learns in (False, True))
    return on[0] / off[0], on[1] / off[1], on[2]


def test_processes_queue_in_spanner_for_a_hot_row():
    rate, tail, attempts = compare("One hot row, 8 processes")
    assert rate > 1 and tail <= 0.5 and attempts <= 1.2


@pytest.mark.parametrize(
    "name",
    [
        "The same first read, then 1 of 10 rows",
        "The same, with both in one table",
        "1 of 10 rows, joined with a settings row",
        "A hot row that 9 calls in 10 only read",
        "A hot row that half of the calls only read",
    ],
)
def test_it_does_no_harm_where_locking_every_read_would(name):
    assert compare(name)[0] >= 0.95


@pytest.mark.parametrize("seed", range(20))
def test_a_call_that_runs_out_of_time_in_an_outage_says_so(seed):
    """Time spent on a turn is added to a statement's limit, which rounding must not shorten."""
    network = Network(Spanner(world := World(seed), []))

    async def callback(txn):
        network.call = refuse
        [row async for row in await txn.execute_sql("SELECT 1")]

    async def refuse(*_):
        raise ServiceUnavailable("down")

    async def main():
        database, policy = await connect(network), RetryPolicy(learn_contention=True, deadline=0.7)
        await asyncio.sleep(world.rng.uniform(0, 100))
        with pytest.raises(RetriesExhausted):
            await run_with_retry_async(database, callback, policy=policy)

    world.run(main())
