"""The load that we add when every commit aborts, and how our own cost scales."""

import gc
import time
import tracemalloc
from contextlib import suppress

from spanner_retry import RetriesExhausted, RetryBudget, RetryPolicy, after_commit, run_with_retry
from spanner_retry.backoff import FullJitter
from spanner_retry.testing import FaultProxy

from . import report
from .counter import Tally, fresh_counter, increment

CALLS = 1000


def amplification(emulator, **settings):
    policy, attempts = RetryPolicy(backoff=FullJitter(0.001), **settings), Tally()
    with fresh_counter(emulator, 0) as direct, FaultProxy(emulator.host) as faults:
        faults.abort(times=None)
        database = emulator.connect(direct, via=faults.host)
        for _ in range(CALLS):
            with suppress(RetriesExhausted):
                run_with_retry(database, increment, attempts, policy=policy)
    return len(attempts) / CALLS


def cost(database, calls, hooks, keys):
    """Microseconds per call, and KB kept afterwards. The callback sends no RPC."""
    policy = RetryPolicy(budget=RetryBudget())

    def callback(txn):
        for _ in range(hooks):
            after_commit(int)

    def run_all():
        for call in range(calls):
            key = {(call, part) for part in range(keys)}
            run_with_retry(database, callback, policy=policy, contention_key=key)

    started = time.perf_counter()
    run_all()
    elapsed = time.perf_counter() - started
    tracemalloc.start()
    run_all()
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return elapsed / calls * 1e6, kept / 1000


def run(emulator):
    budget = amplification(emulator, budget=RetryBudget())
    three = amplification(emulator, max_attempts=3)
    report.table(
        "Every commit aborts, 1,000 calls",
        ["Policy", "Transactions per call"],
        [["`budget=RetryBudget()`", f"{budget:.3f}"], ["`max_attempts=3`", f"{three:.3f}"]],
    )
    report.target("at most 1.11x load with a budget", f"{budget:.3f}x", budget <= 1.11)

    sizes = (2000, 1, 1), (20_000, 1, 1), (2000, 10, 10), (2000, 100, 100)
    with fresh_counter(emulator, 0) as database:
        got = [cost(database, *size) for size in sizes]
    report.table(
        "Our own cost, with a new key for every call",
        ["Calls", "Hooks a call", "Keys a call", "Microseconds a call", "KB kept"],
        [[f"{n:,.0f}" for n in (*size, *each)] for size, each in zip(sizes, got, strict=True)],
    )
    (small, small_kept), (large, large_kept) = got[:2]
    report.target(
        "time per call and memory flat at 10x the calls, keys and hooks",
        f"{large / small:.2f}x, {large_kept - small_kept:+.0f} KB",
        large / small < 1.2 and large_kept - small_kept < 50,
    )
