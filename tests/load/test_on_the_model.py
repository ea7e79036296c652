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


def test_the_users_own_exclusive_read_queues_processes_and_spares_other_columns():
    default, exclusive = (locks.beside_bystanders(way, seconds=1) for way in ("default", "hint"))
    assert exclusive.attempts <= 1.2 < default.attempts
    assert exclusive.others >= 0.95 * default.others


def test_a_short_deadline_under_overload_keeps_the_rate_and_leaves_no_commit_unknown():
    (long, _), (short, unknown) = (locks.under_overload(each, seconds=3) for each in (30, 0.3))
    assert short >= 0.9 * long and not unknown


def test_the_learned_queue_spares_them_too():
    default, learned = (locks.beside_bystanders(way, seconds=1) for way in ("default", "learn"))
    assert learned.others >= 0.95 * default.others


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
def test_it_does_no_harm_where_queueing_every_call_would(name):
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
