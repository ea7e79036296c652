"""Hot rows under Spanner's locks: the real engine, on the tests' model of Spanner."""

import asyncio
import itertools
from random import Random
from statistics import quantiles
from typing import NamedTuple

from google.cloud.spanner_v1 import KeySet

from spanner_retry import RetryPolicy, run_with_retry_async
from spanner_retry._rules.tables import Column, Table
from tests.model import Network, Spanner, World, connect

from . import report
from .counter import Tally

THINKING = 0.001  # Mean seconds. In the model, a hop takes as long, and a commit 0.004.
CALLS = 3000
_COLUMNS = Column("id", "integer"), Column("balance", "integer")
_TABLES = [Table(name, _COLUMNS, 1, frozenset()) for name in ("accounts", "settings")]
_JOIN = "SELECT a.balance FROM accounts a, settings b WHERE a.id = @id AND b.id = @other"


class Plan(NamedTuple):
    """What one call does."""

    reads: list  # Each is a table and a key, or a query and its parameters.
    writes: list  # Accounts.
    has_its_own_function: bool = False


def updating(*accounts, after=()):
    return Plan([*after, *[("accounts", account) for account in accounts]], accounts)


def zipf(rows):
    weights = list(itertools.accumulate(1 / rank for rank in range(1, rows + 1)))

    def transfer(rng, now):
        while (pair := rng.choices(range(rows), cum_weights=weights, k=2))[0] == pair[1]:
            pass
        return updating(*pair)

    return transfer


def after_reading(harmless, rows):
    return lambda rng, now: updating(2 + rng.randrange(rows), after=[harmless])


def joined(rows):
    def plan(rng, now):
        account = rng.randrange(rows)
        return Plan([(_JOIN, {"id": account, "other": 0})], [account])

    return plan


def mostly_read(share, elsewhere=False):
    return lambda rng, now: Plan(HOT.reads, [], elsewhere) if rng.random() < share else HOT


HOT = updating(0)
# Processes, workers in each, and a function that plans a call.
WORKLOADS = {
    "One hot row": (1, 16, lambda rng, now: HOT),
    "One hot row, 8 processes": (8, 4, lambda rng, now: HOT),
    "A hot row that moves each second": (1, 16, lambda rng, now: updating(int(now))),
    "Zipf transfers, 1,000 accounts": (1, 16, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 8 processes": (8, 2, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 64 workers": (1, 64, zipf(1000)),
    "Zipf transfers, 20 accounts": (1, 16, zipf(20)),
    "No conflicts": (1, 16, lambda rng, now: updating(rng.getrandbits(60))),
    "The same first read, then 1 of 500 rows": (1, 16, after_reading(("settings", 0), 500)),
    "The same first read, then 1 of 10 rows": (1, 16, after_reading(("settings", 0), 10)),
    "The same, with both in one table": (1, 16, after_reading(("accounts", 1), 10)),
    "1 of 10 rows, joined with a settings row": (1, 16, joined(10)),
    "One hot row, joined with a settings row": (1, 16, joined(1)),
    "The same, in 8 processes": (8, 4, joined(1)),
    "A hot row that 9 calls in 10 only read": (1, 16, mostly_read(0.9)),
    "The same, from another function": (1, 16, mostly_read(0.9, elsewhere=True)),
    "A hot row that half of the calls only read": (1, 16, mostly_read(0.5)),
}


def measure(workload, learns, seed=0, calls=CALLS):
    """Commits a second, the p99 in milliseconds, and attempts per commit."""
    processes, workers, choose = workload
    network = Network(Spanner(world := World(seed), _TABLES))
    network.server.load("settings", [{"id": 0, "balance": 0}])
    policy = RetryPolicy(learn_contention=learns, side_effects="off")
    rng = Random(f"calls {seed}")  # Both policies get the same calls.
    numbers, attempts, latencies = itertools.count(), Tally(), []

    async def callback(txn, plan):
        attempts.add_one()
        for what, which in plan.reads:
            if what == _JOIN:
                rows = await txn.execute_sql(what, which)
            else:
                rows = await txn.read(what, ["balance"], KeySet([[which]]))
            [row async for row in rows]
        await asyncio.sleep(world.about(THINKING))
        for key in plan.writes:
            txn.insert_or_update("accounts", ["id", "balance"], [[key, 1]])

    async def another(txn, plan):
        await callback(txn, plan)

    async def worker(database):
        while next(numbers) < calls:
            started, plan = world.now, choose(rng, world.now)
            function = another if plan.has_its_own_function else callback
            await run_with_retry_async(database, function, plan, policy=policy)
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


def run():
    rows, rates, tails, attempts = [], {}, {}, {}
    for name, workload in WORKLOADS.items():
        off, on = measure(workload, False), measure(workload, True)
        rates[name], tails[name], attempts[name] = on[0] / off[0], on[1] / off[1], on[2]
        pairs = f"{off[0]:,.0f} / {on[0]:,.0f}", f"{off[1]:,.0f} / {on[1]:,.0f}"
        rows.append([name, *pairs, f"{off[2]:.2f} / {on[2]:.2f}"])
    header = ["Workload", "Commits/s", "p99, ms", "Attempts per commit"]
    report.table("On a model of Spanner: learn_contention off / on", header, rows)
    hot, skewed = "One hot row, 8 processes", "Zipf transfers, 1,000 accounts"
    report.target(f"{hot}: at most 1.2 attempts", f"{attempts[hot]:.2f}", attempts[hot] <= 1.2)
    for name in skewed, f"{skewed}, 8 processes":
        report.target(f"{name}: 1.15x the throughput", f"{rates[name]:.2f}x", rates[name] >= 1.15)
    for name in hot, skewed, f"{skewed}, 8 processes":
        report.target(f"{name}: half the p99", f"{tails[name]:.2f}x", tails[name] <= 0.5)
    rate, tail = min(rates.values()), max(tails.values())
    report.target("Every workload: at least 0.95x the throughput", f"{rate:.2f}x", rate >= 0.95)
    report.target("Every workload: at most 1.1x the p99", f"{tail:.2f}x", tail <= 1.1)
