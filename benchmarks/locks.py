"""A seeded simulation of Spanner's row locks, driving our backoff and our admission code.

A read takes a shared lock, and a commit takes exclusive ones. An older transaction wounds a
younger one that is in its way, and a younger one waits. A retry keeps its age. A wounded
transaction loses its locks at once, and learns of it at its next request.
"""

import heapq
import itertools
from collections import defaultdict
from random import Random
from statistics import mean, quantiles

from spanner_retry._load.hot_statements import HotStatements, Place
from spanner_retry.backoff import ScaledJitter

from . import report

HOP, THINKING, COMMITTING = 0.001, 0.001, 0.004  # Mean seconds.
SECONDS, SEEDS = 20, 5


def zipf(rows):
    weights = list(itertools.accumulate(1 / rank for rank in range(1, rows + 1)))

    def transfer(rng, now):
        while (pair := rng.choices(range(rows), cum_weights=weights, k=2))[0] == pair[1]:
            pass
        return pair, pair

    return transfer


def after_a_harmless_read(rows):
    return lambda rng, now: (["settings", row := rng.randrange(rows)], [row])


# Processes, workers in each, and a function that gives the rows to read and the rows to write.
WORKLOADS = {
    "One hot row": (1, 16, lambda rng, now: ([0], [0])),
    "Zipf transfers, 1,000 accounts": (1, 16, zipf(1000)),
    "Zipf transfers, 1,000 accounts, 64 workers": (1, 64, zipf(1000)),
    "Zipf transfers, 20 accounts": (1, 16, zipf(20)),
    "No conflicts": (1, 16, lambda rng, now: ([row := rng.random()], [row])),
    "The same first read, then 1 of 500 rows": (1, 16, after_a_harmless_read(500)),
    "The same first read, then 1 of 10 rows": (1, 16, after_a_harmless_read(10)),
    "A hot row that moves each second": (1, 16, lambda rng, now: ([int(now)], [int(now)])),
    "One hot row, 8 processes": (8, 4, lambda rng, now: ([0], [0])),
}


class Transaction:
    def __init__(self, age):
        self.age, self.rows, self.is_wounded, self.is_committing = age, set(), False, False


class World:
    """A worker is a generator. It yields seconds to sleep, or something to be woken by."""

    def __init__(self, workload, seed, learns, seconds=SECONDS):
        self.learns, self.seconds = learns, seconds
        processes, workers, self.choose = workload
        self.rng, self.now = Random(seed), 0.0
        self.latencies, self.attempts = [], 0
        self.locks = defaultdict(dict)  # By row: each holder, and whether it is exclusive.
        self.blocked = defaultdict(list)
        self.asleep, self.agenda, self.order = {}, [], itertools.count()
        for _ in range(processes):
            hot = HotStatements()
            for _ in range(workers):
                self.resume(self.worker(hot), self.rng.random() * HOP)

    def run(self):
        while self.agenda:
            self.now, _, worker = heapq.heappop(self.agenda)
            if isinstance(wish := next(worker, None), float):
                self.resume(worker, wish)
            elif wish is not None:
                self.asleep[wish] = worker
        assert not self.asleep, "a deadlock"
        return self

    def resume(self, worker, seconds=0.0):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), worker))

    def wake(self, *sleepers):
        for each in sleepers:
            if each in self.asleep:
                self.resume(self.asleep.pop(each))

    def about(self, seconds):
        return seconds * self.rng.lognormvariate(0, 0.3)

    def lock(self, txn, row, exclusive):
        while not txn.is_wounded:
            holders = self.locks[row]
            rivals = [each for each in holders if each is not txn and (exclusive or holders[each])]
            victims = [each for each in rivals if each.age > txn.age and not each.is_committing]
            for victim in victims:
                victim.is_wounded = True
                self.unlock(victim)
            if len(victims) == len(rivals):
                self.locks[row][txn] = exclusive
                txn.rows.add(row)
                return
            self.blocked[row].append(txn)
            yield txn

    def unlock(self, txn):
        self.wake(txn)
        for row in sorted(txn.rows, key=str):
            del self.locks[row][txn]
            self.wake(*sorted(self.blocked.pop(row, ()), key=lambda each: each.age))
        txn.rows.clear()

    def attempt(self, txn, reads, writes, sending_commit):
        for row in reads:
            yield self.about(HOP)
            yield from self.lock(txn, row, exclusive=False)
            yield self.about(HOP)
            if txn.is_wounded:
                return False
        yield self.about(THINKING)
        sending_commit()
        yield self.about(HOP)
        for row in writes:
            yield from self.lock(txn, row, exclusive=True)
        if not txn.is_wounded:
            txn.is_committing = True
            yield self.about(COMMITTING)
            self.unlock(txn)
        yield self.about(HOP)
        return txn.is_committing

    def call(self, hot):
        (reads, writes), started, age = self.choose(self.rng, self.now), self.now, None

        def tell(step, *args):
            step(place, *args)
            self.wake(*hot.to_wake(place))

        for number in itertools.count(1):
            hot.join(place := Place(reads[0], started))
            while seconds := hot.try_to_start(place, self.now):
                self.resume(self.alarm(place), seconds + 1e-9)
                yield place
            self.wake(*hot.to_wake(place))
            self.attempts += 1
            began, age = self.now, age or next(self.order)
            has_committed = yield from self.attempt(
                Transaction(age), reads, writes, lambda: tell(hot.committing, self.now)
            )
            if has_committed:
                hot.committed(place, self.now)
            elif self.learns:
                hot.aborted(place, self.now)
            tell(hot.leave)
            if has_committed:
                self.latencies.append(self.now - started)
                return
            yield ScaledJitter().delay(
                attempt=number, attempt_duration=self.now - began, previous_delay=0, rng=self.rng
            )

    def alarm(self, sleeper):
        yield self.wake(sleeper)

    def worker(self, hot):
        while self.now < self.seconds:
            yield from self.call(hot)
        self.ended = self.now


def measure(workload, learns, seeds=SEEDS, seconds=SECONDS):
    """The means of commits a second, the p99 in milliseconds, and attempts per commit."""
    runs = []
    for seed in range(seeds):
        world = World(workload, seed, learns, seconds).run()
        commits, p99 = len(world.latencies), quantiles(world.latencies, n=100)[98]
        runs.append((commits / world.ended, p99 * 1000, world.attempts / commits))
    return [mean(each) for each in zip(*runs, strict=True)]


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
