"""Two producers and two relays, as processes, under faults on the wire and `kill -9`.

python -m tests.crashes [transactions]
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

from google.cloud.spanner_v1 import COMMIT_TIMESTAMP

from spanner_retry import RetryPolicy, SpannerRetryError, after_commit, run_with_retry, schema
from spanner_retry._cli.common import open_database
from spanner_retry.backoff import FullJitter
from spanner_retry.outbox import current_delivery, durable
from spanner_retry.testing import Emulator, FaultProxy

from . import chaos
from .harness import DDL, ROOT, eventually
from .outbox.kit import stored
from .rivals import read, record

LEASE, DELAY = 4, 0.5
KINDS = {
    "inline": {},
    "relayed": {"inline": False},
    "delayed": {"delay": DELAY},
    "ordered": {"order_key": lambda receipt, key: key},
}
COMMITS = (
    "CREATE TABLE Commits (Id STRING(64), "
    "Committed TIMESTAMP OPTIONS (allow_commit_timestamp = true)) PRIMARY KEY (Id)"
)


class Trouble(logging.Handler):
    """Notes each time that this process fails to reach the outbox."""

    def emit(self, entry):
        if "could not be read or updated" in entry.getMessage():
            record(trouble=time.time(), pid=os.getpid())


def send(receipt, key):
    delivery = current_delivery()
    if delivery.number == 1 and receipt.startswith("0"):
        raise ConnectionError
    record(receipt=receipt, id=delivery.id, key=key, at=time.time(), pid=os.getpid())
    time.sleep(0.005)


def pay(txn, hook, receipt, key, declines):
    after_commit(hook, receipt := f"{receipt}/{uuid.uuid4().hex}", key)  # New in each attempt.
    txn.execute_update(f"INSERT INTO Ledger (Id) VALUES ('{receipt}')")
    txn.insert("Commits", ["Id", "Committed"], [[receipt, COMMIT_TIMESTAMP]])
    if declines:
        raise chaos.Declined


def set_up():
    logging.basicConfig(handlers=[Trouble()])
    options = {"lease": LEASE, "backoff": FullJitter(0.5)}
    return {name: durable(name, **kind, **options)(send) for name, kind in KINDS.items()}


def produce(database_name, seed, count):
    hooks, database, rng = set_up(), open_database(database_name), Random(seed)
    for _ in range(int(count)):
        record(began=True)
        key = f"{(kind := rng.choice(list(KINDS)))} {rng.randrange(5)}"
        plan = hooks[kind], f"{rng.randrange(100):02}", key, rng.random() < 0.05
        with contextlib.suppress(SpannerRetryError, chaos.Declined):
            run_with_retry(database, pay, *plan, policy=RetryPolicy(deadline=2, grace=0.5))


class Process:
    """A producer of `count` transactions, or with none a relay, that is restarted when killed."""

    def __init__(self, log, database, host, count=None):
        self.log, self._database, self._host, self._count = log, database, host, count
        self.start()

    def start(self):
        self.log.touch()
        self._size, begun = self.log.stat().st_size, sum("began" in x for x in read(self.log))
        if self._count is None:
            arguments = "relay", self._database.name
        else:
            arguments = "produce", self._database.name, f"{self.log.name}{begun}"
            arguments += (str(self._count - begun),)
        with self.log.open("a") as output:
            self.child = subprocess.Popen(
                [sys.executable, "-m", "tests.crashes", *arguments],
                cwd=ROOT,
                env=os.environ | {"SPANNER_EMULATOR_HOST": self._host},
                stdout=output,
                stderr=subprocess.DEVNULL,
            )

    @property
    def is_at_work(self):
        return self.child.poll() is None and self.log.stat().st_size > self._size

    def kill(self):
        self.child.kill()
        self.child.wait()


def run(database, host, transactions, seconds_between_kills):
    """Checks the promise, and returns what was counted."""
    rng, killed = Random(6), {}
    database.update_ddl([COMMITS]).result(30)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        everyone = []
        for number, count in enumerate([transactions // 2] * 2 + [None] * 2):
            everyone.append(Process(Path(folder, str(number)), database, host, count))
            cleanup.callback(everyone[-1].kill)
        producers, relays = everyone[:2], everyone[2:]
        while any(producer.child.poll() is None for producer in producers):
            time.sleep(rng.uniform(0, 2 * seconds_between_kills))
            if at_work := [process for process in everyone if process.is_at_work]:
                (victim := rng.choice(at_work)).kill()
                killed[victim.child.pid] = time.time()
                victim.start()
        assert [producer.child.returncode for producer in producers] == [0, 0]
        eventually(lambda: not stored(database), 90)
        assert [relay.child.poll() for relay in relays] == [None, None]
        lines = [line for process in everyone for line in read(process.log)]
    return check(database, lines, killed)


def check(database, lines, killed):
    with database.snapshot() as snapshot:
        both = "SELECT Id, Committed FROM Ledger FULL JOIN Commits USING (Id)"
        committed = {receipt: at.timestamp() for receipt, at in snapshot.execute_sql(both)}
    ledger = set(committed)
    deliveries, troubles = defaultdict(list), [line for line in lines if "trouble" in line]
    by_key = defaultdict(list)
    for line in sorted([line for line in lines if "receipt" in line], key=lambda line: line["at"]):
        deliveries[line["receipt"]].append(line)
        by_key[line["key"]].append(line)
    assert not ledger - deliveries.keys(), "a committed message was lost"
    assert not deliveries.keys() - ledger, "a message was delivered without a commit"

    counts = Counter(committed=len(ledger), kills=len(killed))
    for key, sent in by_key.items():
        commits = [committed[line["receipt"]] for line in sent]
        if key.startswith("ordered"):
            assert commits == sorted(commits), "a message was delivered out of order"
        elif key.startswith("delayed"):
            waits = [line["at"] - at for line, at in zip(sent, commits, strict=True)]
            assert min(waits) >= DELAY, "a message was delivered early"
        counts[key.split()[0]] += len({line["receipt"] for line in sent})
    for *repeated, last in deliveries.values():
        for line in repeated:
            assert line["id"] == last["id"]
            own = [each["trouble"] for each in troubles if each["pid"] == line["pid"]]
            if killed.get(line["pid"], float("inf")) < min(last["at"], line["at"] + LEASE):
                counts["duplicates after a kill"] += 1
            else:
                assert any(abs(at - line["at"]) < LEASE for at in own), f"duplicated: {line}"
                counts["duplicates after a lost reply"] += 1
    return counts


def main(transactions):
    with Emulator() as emulator, FaultProxy(emulator.host) as faults:
        database = emulator.create_database([*DDL, *schema.ddl()])
        fired = chaos.unleash(faults, Random(8))
        counts = run(database, faults.host, transactions, seconds_between_kills=1.5)
    print(f"{transactions} transactions: {dict(counts)}\nfaults: {dict(fired)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["produce"]:
        produce(*sys.argv[2:])
    elif sys.argv[1:2] == ["relay"]:
        from spanner_retry.outbox import Relay

        set_up()
        Relay(open_database(sys.argv[2]), poll_interval=0.2).run()
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 5000)
