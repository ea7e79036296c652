"""One relay: how fast it works off a backlog, and how soon it finds a new message."""

import threading
import time
import tracemalloc
from random import Random
from statistics import median

from spanner_retry import after_commit, run_with_retry, schema
from spanner_retry.outbox import Relay, durable
from spanner_retry.testing import FaultProxy

from . import report

BACKLOGS = 1_000, 3_000, 10_000
ROUNDS = 3


def backlog(emulator, hook, size):
    database = emulator.create_database(schema.ddl())
    for _ in range(size // 100):
        run_with_retry(database, lambda txn: [after_commit(hook, "x" * 100) for _ in range(100)])
    return database


def seconds(database, size):
    started = time.perf_counter()
    assert Relay(database).drain() == size
    return time.perf_counter() - started


def peak_memory(database, size):
    tracemalloc.start()
    seconds(database, size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def rpcs(emulator, database, size):
    with FaultProxy(emulator.host) as proxy:
        seconds(emulator.connect(database, via=proxy.host), size)
        return len(proxy._log)


def latencies(emulator):
    arrived, rng, times = threading.Semaphore(0), Random(1), []
    hook = durable("arrive", inline=False)(lambda: arrived.release())
    relay = Relay(database := emulator.create_database(schema.ddl()))
    (thread := threading.Thread(target=relay.run)).start()
    for _ in range(20):
        time.sleep(rng.uniform(0.1, 1.1))
        run_with_retry(database, lambda txn: after_commit(hook))
        committed = time.perf_counter()
        arrived.acquire()
        times.append(time.perf_counter() - committed)
    relay.stop()
    thread.join()
    return times


def run(emulator):
    hook, results = durable("nothing", inline=False)(lambda text: None), []
    for size in BACKLOGS:
        took = median(seconds(backlog(emulator, hook, size), size) for _ in range(ROUNDS))
        sent = rpcs(emulator, backlog(emulator, hook, size), size)
        peak = peak_memory(backlog(emulator, hook, size), size)
        results.append((size / took, sent / size, peak / 1e6))
    report.table(
        "One relay, with hooks that do nothing",
        ["Backlog", "Messages/s", "RPCs per message", "Peak Python heap, MB"],
        [
            [f"{size:,}", f"{rate:,.0f}", f"{each:.3f}", f"{peak:.2f}"]
            for size, (rate, each, peak) in zip(BACKLOGS, results, strict=True)
        ],
    )
    rates, per_message, peaks = zip(*results, strict=True)
    report.target("500 messages a second", f"{min(rates):.0f}", min(rates) >= 500)
    report.target("at most 0.2 RPCs each", f"{max(per_message):.3f}", max(per_message) <= 0.2)
    for claim, ratio in ("time", rates[0] / rates[-1]), ("memory", peaks[-1] / peaks[0]):
        report.target(f"ten times the backlog costs no more {claim}", f"{ratio:.2f}x", ratio <= 1.1)
    times = latencies(emulator)
    measured = f"median {median(times):.2f} s, longest {max(times):.2f} s"
    report.target("an idle relay finds a message within 2 s", measured, max(times) <= 2)
