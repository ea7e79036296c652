"""Processes submit the same idempotency keys, under faults, and are killed at random moments.

python -m tests.rivals [keys]
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path
from random import Random

from spanner_retry import CommitOutcomeUnknown, RetriesExhausted, RetryPolicy, after_commit, schema
from spanner_retry.idempotency import run_once
from spanner_retry.testing import Emulator, FaultProxy

from . import chaos
from .harness import DDL, ROOT

PROCESSES = 4


def record(**fields):
    os.write(sys.stdout.fileno(), f"{json.dumps(fields)}\n".encode())


def pay(txn, key):
    receipt = f"{key}/{uuid.uuid4().hex}"  # New in each run, so that a second commit would show.
    txn.insert("Ledger", ["Id", "Amount"], [[receipt, 1]])
    after_commit(record, hook=receipt)
    return receipt


def submit(database_id, first, keys):
    from google.cloud import spanner

    from spanner_retry._core.client.classes import skip_region_lookup

    logging.disable()
    skip_region_lookup()
    client = spanner.Client("test-project", disable_builtin_metrics=True)
    database = client.instance("test-instance").database(database_id)
    policy = RetryPolicy(deadline=2, grace=0.6)
    for key in range(first, keys):
        while True:
            try:
                record(key=key, result=run_once(database, key, pay, key, policy=policy))
                break
            except (CommitOutcomeUnknown, RetriesExhausted):
                pass


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def compete(database, host, keys, kill_every):
    """Checks that each key was applied once, and returns the number of kills."""
    rng, kills = Random(3), 0
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(number)) for number in range(PROCESSES)]

        def answered(log):
            return sum("key" in line for line in read(log))

        def start(log):
            with log.open("a") as output:
                arguments = "submit", database.database_id, str(answered(log)), str(keys)
                process = subprocess.Popen(
                    [sys.executable, "-m", "tests.rivals", *arguments],
                    cwd=ROOT,
                    env=os.environ | {"SPANNER_EMULATOR_HOST": host},
                    stdout=output,
                )
            return process, answered(log) + rng.randint(1, 2 * kill_every)

        running = {log: start(log) for log in logs}
        try:
            while running:
                time.sleep(rng.uniform(0, 0.03))
                for log, (process, kill_at) in list(running.items()):
                    if process.poll() is not None:
                        assert running.pop(log)[0].returncode == 0
                    elif kill_at <= answered(log) < keys:
                        process.kill()
                        process.wait()
                        running[log], kills = start(log), kills + 1
        finally:
            for process, _ in running.values():
                process.kill()
        lines = [line for log in logs for line in read(log)]

    with database.snapshot() as snapshot:
        ledger = [receipt for (receipt,) in snapshot.execute_sql("SELECT Id FROM Ledger")]
    assert sorted(int(receipt.split("/")[0]) for receipt in ledger) == list(range(keys))
    results = Counter(line["result"] for line in lines if "key" in line)
    assert results == dict.fromkeys(ledger, PROCESSES), "a process got another result"
    hooks = Counter(line["hook"] for line in lines if "hook" in line)
    assert hooks <= Counter(ledger), "a hook ran twice, or without a commit"
    return kills


def main(keys):
    with Emulator() as emulator, FaultProxy(emulator.host) as faults:
        database = emulator.create_database([*DDL, *schema.ddl()])
        fired = chaos.unleash(faults, Random(4))
        kills = compete(database, faults.host, keys, kill_every=40)
    print(f"{keys} keys were each applied once, through {kills} kills\nfaults: {dict(fired)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["submit"]:
        submit(sys.argv[2], *map(int, sys.argv[3:]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 500)
