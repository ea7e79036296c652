"""Hot rows under Spanner's locks: the real engine, on the tests' model of Spanner."""

import asyncio
import itertools
from statistics import quantiles

from google.cloud.spanner_v1 import KeySet

from spanner_retry import RetryPolicy, run_with_retry_async
from spanner_retry._rules.tables import Column, Table
from tests.model import Network, Spanner, World, connect

from . import report

THINKING = 0.001  # Mean seconds. In the model, a hop takes as long, and a commit 0.004.
CALLS = 1500
_COLUMNS = Column("id", "integer"), Column("balance", "integer")
_TABLES = [Table(name, _COLUMNS, 1, frozenset()) for name in ("accounts", "settings")]
SETTINGS = "settings", 0


def zipf(rows):
    weights = list(itertools.accumulate(1 / rank for rank in range(1, rows + 1)))

    def transfer(rng, now):
        while (pair := rng.choices(range(rows), cum_weights=weights, k=2))[0] == pair[1]:
            pass
        return updating(*pair)

    return transfer


def updating(*accounts, after=()):
    return [*after, *[("accounts", account) for account in accounts]], accounts


def after_a_harmless_read(rows):
    return lambda rng, now: updating(rng.randrange(rows), after=[SETTINGS])


# Processes, workers in each, and a function that gives the rows to read and the accounts to write.
WORKLOADS = {
    "One hot row": (1, 16, lambda rng, now: updating(0)),
    "Zipf transfers, 1,000 accounts": (1, 16, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 64 workers": (1, 64, zipf(1000)),
    "Zipf transfers, 20 accounts": (1, 16, zipf(20)),
    "No conflicts": (1, 16, lambda rng, now: updating(rng.getrandbits(60))),
    "The same first read, then 1 of 500 rows": (1, 16, after_a_harmless_read(500)),
    "The same first read, then 1 of 10 rows": (1, 16, after_a_harmless_read(10)),
    "A hot row that moves each second": (1, 16, lambda rng, now: updating(int(now))),
    "One hot row, 8 processes": (8, 4, lambda rng, now: updating(0)),
}


def measure(workload, learns, seed=0, calls=CALLS):
    """Commits a second, the p99 in milliseconds, and attempts per commit."""
    processes, workers, choose = workload
    network = Network(Spanner(world := World(seed), _TABLES))
    policy = RetryPolicy(learn_contention=learns, side_effects="off")
    numbers, attempts, latencies = itertools.count(), itertools.count(), []

    async def callback(txn, reads, writes):
        next(attempts)
        for table, key in reads:
            [row async for row in await txn.read(table, ["balance"], KeySet([[key]]))]
        await asyncio.sleep(world.about(THINKING))
        txn.insert_or_update("accounts", ["id", "balance"], [[key, 1] for key in writes])

    async def worker(database):
        while next(numbers) < calls:
            started, rows = world.now, choose(world.rng, world.now)
            await run_with_retry_async(database, callback, *rows, policy=policy)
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
    return calls / seconds, quantiles(latencies, n=100)[98] * 1000, next(attempts) / calls


def run():
    rows, rates, tails = [], [], []
    for name, workload in WORKLOADS.items():
        off, on = measure(workload, False), measure(workload, True)
        rates.append(on[0] / off[0])
        tails.append(on[1] / off[1])
        pairs = f"{off[0]:,.0f} / {on[0]:,.0f}", f"{off[1]:,.0f} / {on[1]:,.0f}"
        rows.append([name, *pairs, f"{off[2]:.2f} / {on[2]:.2f}"])
    header = ["Workload", "Commits/s", "p99, ms", "Attempts per commit"]
    report.table("Simulated row locks: learn_contention off / on", header, rows)
    report.target("at least 0.95x the throughput", f"{min(rates):.2f}x", min(rates) >= 0.95)
    report.target("at most 1.1x the p99", f"{max(tails):.2f}x", max(tails) <= 1.1)
