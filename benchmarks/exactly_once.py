"""What settling and idempotency keys cost when nothing goes wrong."""

import os
import time
from functools import partial
from statistics import median
from typing import Annotated
from unittest import mock

from fastapi import Body, FastAPI
from fastapi.testclient import TestClient

from spanner_retry import RetryPolicy, run_with_retry, schema, transactional
from spanner_retry.fastapi import idempotent
from spanner_retry.idempotency import run_once

from . import report
from .counter import add, fresh_counter

ROUNDS = 1000
SETTLING = RetryPolicy(settle_commits=True)


def add_one(txn, order):
    add(txn, 1)
    return {"order": order}


def medians(calls):
    """The wall time and the CPU time of each, in milliseconds, from calls that take turns."""
    samples = {name: ([], []) for name in calls}
    for order in range(ROUNDS):
        for name, call in calls.items():
            wall, cpu = time.perf_counter(), time.process_time()
            call(order)
            samples[name][1].append((time.process_time() - cpu) * 1000)
            samples[name][0].append((time.perf_counter() - wall) * 1000)
    return {name: (median(walls), median(cpus)) for name, (walls, cpus) in samples.items()}


def show(title, times):
    (wall, cpu), *_ = times.values()
    rows = [
        [name, f"{each[0]:.2f}", f"{each[0] / wall:.2f}x", f"{each[1] / cpu:.2f}x"]
        for name, each in times.items()
    ]
    report.table(title, ["Call", "ms", "Ratio", "Ratio of CPU"], rows)


def requests_to(database):
    app = FastAPI()

    def pay(txn, order: Annotated[int, Body(embed=True)]):
        return add_one(txn, order)

    app.post("/plain")(transactional(database)(pay))
    app.post("/once")(idempotent(database, scope=current_account)(pay))
    with TestClient(app) as client:

        def post(path, order):
            headers = {"Idempotency-Key": str(order)}
            client.post(path, json={"order": order}, headers=headers).raise_for_status()

        paths = {"`@transactional`": "/plain", "`@idempotent`": "/once", "A repeat": "/once"}
        return medians({name: partial(post, path) for name, path in paths.items()})


async def current_account():
    return "alice"


def run(emulator):
    variable = {"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW": "true"}
    counter = fresh_counter(emulator, 5 * ROUNDS, schema.ddl())
    with counter as direct, mock.patch.dict(os.environ, variable):
        database = emulator.connect(direct)
        times = medians(
            {
                "`run_with_retry`": partial(run_with_retry, database, add_one),
                "`settle_commits=True`": partial(
                    run_with_retry, database, add_one, policy=SETTLING
                ),
                "`run_once`, a new key": lambda n: run_once(database, n, add_one, n),
                "`run_once`, a duplicate": lambda n: run_once(database, n, add_one, n),
            }
        )
        show("Exactly once, no contention", times)
        show("A request to FastAPI", requests_to(database))
    plain, settling, *_ = times.values()
    ratio = settling[0] / plain[0]
    report.target("settling costs at most 1.15x", f"{ratio:.3f}x", ratio <= 1.15)
