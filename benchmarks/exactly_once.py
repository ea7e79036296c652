"""What settling and idempotency keys cost when nothing goes wrong."""

import os
import time
from statistics import median
from unittest import mock

from spanner_retry import RetryPolicy, run_with_retry, schema
from spanner_retry.idempotency import run_once

from . import report
from .counter import Tally, fresh_counter, increment

ROUNDS = 1000
SETTLING = RetryPolicy(settle_commits=True)


def add_one(txn, order):
    increment(txn, Tally())
    return {"order": order}


def run(emulator):
    variable = {"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW": "true"}
    counter = fresh_counter(emulator, 3 * ROUNDS, schema.ddl())
    with counter as direct, mock.patch.dict(os.environ, variable):
        database = emulator.connect(direct)
        calls = {
            "run_with_retry": lambda n: run_with_retry(database, add_one, n),
            "settle_commits=True": lambda n: run_with_retry(database, add_one, n, policy=SETTLING),
            "run_once, a new key": lambda n: run_once(database, n, add_one, n),
            "run_once, a duplicate": lambda n: run_once(database, n, add_one, n),
        }
        times = {name: [] for name in calls}
        for order in range(ROUNDS):
            for name, call in calls.items():
                started = time.perf_counter()
                call(order)
                times[name].append((time.perf_counter() - started) * 1000)
    plain, settling, *_ = medians = [median(samples) for samples in times.values()]
    report.table(
        "Exactly once, no contention: median latency",
        ["Call", "ms", "Ratio"],
        [
            [name, f"{ms:.2f}", f"{ms / plain:.2f}x"]
            for name, ms in zip(calls, medians, strict=True)
        ],
    )
    ratio = settling / plain
    report.target("settling costs at most 1.15x", f"{ratio:.3f}x", ratio <= 1.15)
