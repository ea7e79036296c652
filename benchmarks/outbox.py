"""One relay: how fast it works off a backlog, and how soon it gets to a new message."""

import logging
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


def wait_behind(emulator, size):
    """For a healthy message, behind that many of another name that each fail after a second."""
    arrived = threading.Event()
    healthy = durable("healthy", inline=False)(lambda: arrived.set())
    failing = durable("failing", inline=False)(lambda text: time.sleep(1) or 1 / 0)
    relay = Relay(database := backlog(emulator, failing, size), names=["healthy", "failing"])
    logging.disable(logging.WARNING)
    (thread := threading.Thread(target=relay.run)).start()
    time.sleep(0.5)
    run_with_retry(database, lambda txn: after_commit(healthy))
    committed = time.perf_counter()
    arrived.wait()
    waited = time.perf_counter() - committed
    relay.stop()
    thread.join()
    logging.disable(logging.NOTSET)
    return waited


def run_ordered(emulator):
    """The kinds take turns, since the emulator slows down with use."""
    kinds = {
        "No order": (durable("unordered", inline=False)(lambda key: None), 10_000, 1000),
        "1,000 keys": (hook := durable("ordered", order_key=str)(lambda key: None), 10_000, 1000),
        "One key": (hook, 1000, 1),
    }
    rates = {name: [] for name in kinds}
    for _ in range(ROUNDS):
        for name, (hook, size, keys) in kinds.items():
            database = emulator.create_database(schema.ddl())
            for first in range(0, size, 100):
                run_with_retry(database, queue, hook, [n % keys for n in range(first, first + 100)])
            rates[name].append(size / seconds(database, size))
            database.drop()
    one = median(rates["One key"])
    rows = [[name, f"{kinds[name][1]:,}", f"{median(rates[name]):,.0f}"] for name in kinds]
    report.table("One relay, with order keys", ["", "Backlog", "Messages/s"], rows)
    report.target("one key: 100 messages a second", f"{one:.0f}", one >= 100)


def queue(txn, hook, keys):
    for key in keys:
        after_commit(hook, key)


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
    report.target("2,000 messages a second", f"{max(rates):.0f}", max(rates) >= 2000)
    report.target("at most 0.2 RPCs each", f"{max(per_message):.3f}", max(per_message) <= 0.2)
    for claim, ratio in ("time", rates[0] / rates[-1]), ("memory", peaks[-1] / peaks[0]):
        report.target(f"ten times the backlog costs no more {claim}", f"{ratio:.2f}x", ratio <= 1.1)
    times = latencies(emulator)
    measured = f"median {median(times) * 1000:.0f} ms, longest {max(times) * 1000:.0f} ms"
    report.target("a commit wakes a relay within 50 ms", measured, median(times) <= 0.05)
    for size, most in (600, 5), (10_000, 15):
        waited = wait_behind(emulator, size)
        claim = f"a message waits at most {most} s behind {size:,} that fail"
        report.target(claim, f"{waited:.1f} s", waited <= most)
