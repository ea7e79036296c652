"""Hot rows under Spanner's locks: the real engine, on the tests' model of Spanner."""

import asyncio
import itertools
from collections import Counter
from random import Random
from statistics import quantiles
from typing import NamedTuple
from unittest import mock

from google.cloud.spanner_v1 import KeySet

from spanner_retry import (
    CommitOutcomeUnknown,
    RetriesExhausted,
    RetryPolicy,
    after_commit,
    run_with_retry_async,
    schema,
)
from spanner_retry._stored.tables import Column, Table
from spanner_retry.outbox import _registry as registry
from spanner_retry.outbox import durable
from tests.model import Network, Settings, Spanner, World, connect

from . import report
from .counter import Tally

THINKING = 0.001  # Mean seconds. In the model, a hop takes as long, and a commit 0.004.
CALLS = 3000
_COLUMNS = Column("id", "integer"), Column("balance", "integer")
_TABLES = [Table("accounts", _COLUMNS)]
_PROFILES = Table("profiles", (*_COLUMNS, Column("name", "text")))
_HINTED = "@{LOCK_SCANNED_RANGES=exclusive} SELECT balance FROM profiles WHERE id = @id"


class Plan(NamedTuple):
    """What one call does."""

    reads: list  # Both are of accounts.
    writes: list


def updating(*accounts):
    return Plan(accounts, accounts)


def zipf(rows):
    weights = list(itertools.accumulate(1 / rank for rank in range(1, rows + 1)))

    def transfer(rng, now):
        while (pair := rng.choices(range(rows), cum_weights=weights, k=2))[0] == pair[1]:
            pass
        return updating(*pair)

    return transfer


def mostly_read(share):
    return lambda rng, now: Plan(HOT.reads, []) if rng.random() < share else HOT


HOT = updating(0)
# Processes, workers in each, and a function that plans a call.
WORKLOADS = {
    "One hot row": (1, 16, lambda rng, now: HOT),
    "One hot row, 8 processes": (8, 4, lambda rng, now: HOT),
    "Zipf transfers, 1,000 accounts": (1, 16, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 8 processes": (8, 2, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 64 workers": (1, 64, zipf(1000)),
    "Zipf transfers, 20 accounts": (1, 16, zipf(20)),
    "No conflicts": (1, 16, lambda rng, now: updating(rng.getrandbits(60))),
    "A hot row that 9 calls in 10 only read": (1, 16, mostly_read(0.9)),
    "A hot row that half of the calls only read": (1, 16, mostly_read(0.5)),
}


def measure(workload, seed=0, calls=CALLS):
    """Commits a second, the p99 in milliseconds, and attempts per commit."""
    processes, workers, choose = workload
    network = Network(Spanner(world := World(seed), _TABLES))
    policy = RetryPolicy(side_effects="off")
    rng = Random(f"calls {seed}")
    numbers, attempts, latencies = itertools.count(), Tally(), []

    async def callback(txn, plan):
        attempts.add_one()
        for account in plan.reads:
            rows = await txn.read("accounts", ["balance"], KeySet([[account]]))
            [row async for row in rows]
        await asyncio.sleep(world.about(THINKING))
        for key in plan.writes:
            txn.insert_or_update("accounts", ["id", "balance"], [[key, 1]])

    async def worker(database):
        while next(numbers) < calls:
            started, plan = world.now, choose(rng, world.now)
            await run_with_retry_async(database, callback, plan, policy=policy)
            latencies.append(world.now - started)

    async def process():
        database = await connect(network)
        await asyncio.gather(*[worker(database) for _ in range(workers)])

    async def main():
        tasks = [world.start_process(number).start(process()) for number in range(processes)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0.002)
        return world.now

    seconds = world.run(main())
    return calls / seconds, quantiles(latencies, n=100)[98] * 1000, len(attempts) / calls


def for_a_while(world, network, seconds, processes, works):
    """Each process has a worker for each of `works`. Returns their calls a second, by function."""
    counts = Counter()

    async def worker(database, work):
        while world.now < seconds:
            await work(database)
            counts[work] += 1

    async def process():
        database = await connect(network)
        await asyncio.gather(*[worker(database, work) for work in works])

    async def main():
        tasks = [world.start_process(number).start(process()) for number in range(processes)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0.002)
        return world.now

    took = world.run(main())
    return {work: count / took for work, count in counts.items()}, counts


class Rates(NamedTuple):
    writers: float
    attempts: float  # For each of their commits.
    others: float


def beside_bystanders(way, processes=1, seconds=5):
    """Eight writers read a hot row whole and update its balance. Eight others read its name."""
    network = Network(Spanner(world := World(0), [_PROFILES]))
    network.server.load("profiles", [{"id": 0, "balance": 0, "name": "a"}])
    policy, attempts = RetryPolicy(side_effects="off"), Tally()

    async def read(txn, *columns):
        return [row async for row in await txn.read("profiles", columns, KeySet([[0]]))]

    async def update(txn):
        attempts.add_one()
        if way == "hint":
            [row async for row in await txn.execute_sql(_HINTED, {"id": 0})]
        else:
            await read(txn, "balance", "name")
        await asyncio.sleep(world.about(THINKING))
        txn.update("profiles", ["id", "balance"], [[0, 1]])

    async def look(txn):
        await read(txn, "name")
        await asyncio.sleep(world.about(THINKING))

    def writer(database):
        return run_with_retry_async(database, update, policy=policy)

    def other(database):
        return run_with_retry_async(database, look, policy=policy)

    works = [writer, other] * (8 // processes)
    rates, counts = for_a_while(world, network, seconds, processes, works)
    return Rates(rates[writer], len(attempts) / counts[writer], rates[other])


def under_overload(deadline, seconds=10):
    """Commits a second of 32 workers on one row, and how many commits ended as unknown."""
    network = Network(Spanner(world := World(0), _TABLES))
    policy, endings = RetryPolicy(deadline=deadline, side_effects="off"), Counter()

    async def callback(txn):
        [row async for row in await txn.read("accounts", ["balance"], KeySet([[0]]))]
        await asyncio.sleep(world.about(THINKING))
        txn.insert_or_update("accounts", ["id", "balance"], [[0, 1]])

    async def work(database):
        try:
            await run_with_retry_async(database, callback, policy=policy)
            endings["committed"] += world.now <= seconds
        except (RetriesExhausted, CommitOutcomeUnknown) as error:
            endings[type(error)] += 1

    for_a_while(world, network, seconds, 1, [work] * 32)
    return endings["committed"] / seconds, endings[CommitOutcomeUnknown]


def with_durable_hooks(messages, locks_prefixes, seconds=0.4):
    """Commits a second of 64 workers that share no row. No relay runs."""
    settings = Settings(locks_timestamp_prefixes=locks_prefixes)
    network = Network(Spanner(world := World(0), [*_TABLES, *schema.TABLES], settings))
    policy = RetryPolicy(side_effects="off")

    async def callback(txn):
        key = world.rng.getrandbits(60)
        [row async for row in await txn.read("accounts", ["balance"], KeySet([[key]]))]
        txn.insert_or_update("accounts", ["id", "balance"], [[key, 1]])
        for _ in range(messages):
            after_commit(hook)

    def work(database):
        return run_with_retry_async(database, callback, policy=policy)

    with mock.patch.dict(registry.by_name):
        hook = durable("nothing", inline=False)(lambda: None)
        return for_a_while(world, network, seconds, 1, [work] * 64)[0][work]


def run():
    rows = []
    for name, workload in WORKLOADS.items():
        rate, tail, attempts = measure(workload)
        rows.append([name, f"{rate:,.0f}", f"{tail:,.0f}", f"{attempts:.2f}"])
    header = ["Workload", "Commits/s", "p99, ms", "Attempts per commit"]
    report.table("On a model of Spanner", header, rows)

    rows = []
    for processes, way in itertools.product((1, 8), ("default", "hint")):
        writers, attempts, others = beside_bystanders(way, processes)
        rows.append([processes, way, f"{writers:,.0f}", f"{attempts:.2f}", f"{others:,.0f}"])
    header = ["Processes", "Way", "Writers a second", "Attempts per commit", "The others"]
    report.table("A hot row, and others that read another of its columns", header, rows)

    (long, _), (short, unknown) = under_overload(30), under_overload(0.3)
    measured = f"{short:.0f} against {long:.0f} commits a second, {unknown} unknown"
    holds = short >= 0.9 * long and not unknown
    report.target("32 workers with a deadline of 0.3 s keep 0.9x the rate", measured, holds)

    rows = [
        [messages, *[f"{with_durable_hooks(messages, locks):,.0f}" for locks in (False, True)]]
        for messages in (0, 1, 10)
    ]
    header = ["Messages in a commit", "The lock is on the whole key", "It is on the prefix"]
    report.table("Commits a second with durable hooks", header, rows)
