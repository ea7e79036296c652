"""Sixteen workers increment one row, 15 times each."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles

import tenacity
from google.api_core.exceptions import Aborted

from spanner_retry import run_with_retry, run_with_retry_async
from spanner_retry.testing import Emulator, FaultProxy

from . import report
from .counter import Tally, fresh_counter, increment, increment_async

WORKERS, EACH = 16, 15
PLAIN, TENACITY, DEFAULT, KEYED = NAMES = (
    "Plain client",
    "Tuned tenacity",
    "Default policy",
    "With contention_key",
)
tuned = tenacity.retry(
    retry=tenacity.retry_if_exception_type(Aborted),
    wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
)


def contender(name, database, *, asynchronous=False):
    ours = run_with_retry_async if asynchronous else run_with_retry

    def one_attempt(*args):
        return database.run_in_transaction(*args, timeout_secs=0)

    async def one_attempt_async(*args):
        return await one_attempt(*args)

    return {
        PLAIN: lambda *args: database.run_in_transaction(*args, timeout_secs=600),
        TENACITY: tuned(one_attempt_async if asynchronous else one_attempt),
        DEFAULT: lambda *args: ours(database, *args),
        KEYED: lambda *args: ours(database, *args, contention_key=1),
    }[name]


# Each way to run returns its start, its end, every call's latency, and the number of attempts.


def threads(emulator, database, name, workers=WORKERS, via=None):
    call, latencies, attempts = contender(name, emulator.connect(database, via=via)), [], Tally()

    def worker(_):
        for _ in range(EACH):
            started = time.monotonic()
            call(increment, attempts)
            latencies.append(time.monotonic() - started)

    started = time.monotonic()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(worker, range(workers)))
    return started, time.monotonic(), latencies, len(attempts)


def tasks(emulator, database, name):
    call = contender(name, emulator.connect_async(database), asynchronous=True)
    latencies, attempts = [], Tally()

    async def worker():
        for _ in range(EACH):
            started = time.monotonic()
            await call(increment_async, attempts)
            latencies.append(time.monotonic() - started)

    async def main():
        await asyncio.gather(*(worker() for _ in range(WORKERS)))

    started = time.monotonic()
    asyncio.run(main())
    return started, time.monotonic(), latencies, len(attempts)


def with_retry_info(emulator, database, name):
    def advise(rpc):
        try:
            yield from rpc.forward()
        except Exception:
            if rpc._context.code().name == "ABORTED":
                rpc.fail("ABORTED", retry_delay=0.02)
            raise

    with FaultProxy(emulator.host) as proxy:
        proxy._inject("any", advise, times=None)
        return threads(emulator, database, name, via=proxy.host)


def _child(database_id, name, barrier, results):
    with Emulator() as emulator:
        database = emulator._admin.instance("test-instance").database(database_id)
        barrier.wait()
        results.put(threads(emulator, database, name, workers=4))


def processes(emulator, database, name):
    spawn = multiprocessing.get_context("spawn")
    args = database.database_id, name, spawn.Barrier(4), spawn.Queue()
    children = [spawn.Process(target=_child, args=args) for _ in range(4)]
    for child in children:
        child.start()
    starts, ends, latencies, attempts = zip(
        *(args[-1].get(timeout=600) for _ in children), strict=True
    )
    for child in children:
        child.join()
    return min(starts), max(ends), [each for part in latencies for each in part], sum(attempts)


def compare(emulator, title, way, rounds):
    """Contenders take turns. Returns the medians of commits/s, p50, p99 and attempts."""
    runs = {name: [] for name in NAMES}
    for number in range(rounds):
        for name in NAMES:
            if name == PLAIN and number >= 3:  # It is slow, and far from the others.
                continue
            with fresh_counter(emulator, WORKERS * EACH) as database:
                started, ended, latencies, attempts = way(emulator, database, name)
            cuts, calls = quantiles(latencies, n=100), len(latencies)
            runs[name].append(
                (calls / (ended - started), cuts[49] * 1000, cuts[98] * 1000, attempts / calls)
            )
    got = {name: [median(each) for each in zip(*runs[name], strict=True)] for name in NAMES}
    report.table(
        title,
        ["", "Commits/s", "p50, ms", "p99, ms", "Attempts per commit"],
        [[name, *(f"{n:,.0f}" for n in got[name][:3]), f"{got[name][3]:.2f}"] for name in NAMES],
    )
    return got


def run(emulator):
    got = compare(emulator, "One hot row, 16 threads", threads, rounds=15)
    for ours, theirs, goal in (DEFAULT, PLAIN, 4), (DEFAULT, TENACITY, 1), (KEYED, TENACITY, 1.2):
        ratio = got[ours][0] / got[theirs][0]
        report.target(f"{ours}: {goal}x the throughput of {theirs}", f"{ratio:.2f}x", ratio >= goal)
    tail, attempts = got[TENACITY][2] / got[KEYED][2], got[KEYED][3]
    report.target(f"{KEYED}: p99 5x lower than {TENACITY}", f"{tail:.1f}x", tail >= 5)
    report.target(f"{KEYED}: 1.00 attempts per commit", f"{attempts:.2f}", attempts == 1)
    return got


def run_variants(emulator):
    compare(emulator, "Aborts carry a 20 ms RetryInfo (through the proxy)", with_retry_info, 3)
    compare(emulator, "4 processes x 4 threads", processes, 15)
    compare(emulator, "16 asyncio tasks", tasks, 3)
