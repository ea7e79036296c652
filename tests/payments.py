"""Pays through the example service, on uvicorn workers that are killed, under faults on the wire.

    python -m tests.payments [payments]

Each client sends a payment until it has an answer, and then again to another worker.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import requests

from spanner_retry import schema
from spanner_retry.testing import Emulator, FaultProxy

from .harness import MULTIPLEXED, ROOT
from .wire_faults import inject

DDL = ";".join([(ROOT / "emulator/schema.sql").read_text().rstrip().rstrip(";"), *schema.ddl()])
OPENING = 1_000_000


class Worker:
    """It inherits its socket, so a request waits for its successor and is not refused."""

    def __init__(self, variables):
        self._variables = variables
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/payments"
        self._start()

    def _start(self):
        descriptor = self._socket.fileno()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "examples.service.web:app",
            f"--fd={descriptor}",
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=self._variables, pass_fds=[descriptor], **quiet
        )

    def replace(self):
        self._process.kill(), self._process.wait()
        self._start()

    def close(self):
        self._process.kill(), self._process.wait()
        self._socket.close()


def pay_through_faults(direct, faults, count, kill_every):
    """Checks that each payment was made once, with one answer. Returns what happened."""
    rng, counts, lock = Random(1), Counter(), threading.Lock()
    with direct.batch() as batch:
        batch.insert_or_update("Accounts", ["Id", "Balance"], [["alice", OPENING], ["bob", 0]])
    variables = {"DATABASE": direct.name, "SPANNER_EMULATOR_HOST": faults.host}
    variables = os.environ | variables | dict.fromkeys(MULTIPLEXED, "false")

    def is_a_payment(rpc):
        return any(each.insert.table == "Transfers" for each in rpc.request.mutations)

    def at_a_payments_commit(rpc):
        with lock:
            counts["commits"] += 1
            fault = rng.choices(["none", "aborts", "lost replies"], [80, 12, 8])[0]
            fault = "kills" if counts["commits"] % kill_every == 0 else fault
            is_applied = fault != "aborts" and (fault != "kills" or counts["kills"] % 3 != 2)
            counts[fault] += 1
            replies = list(rpc.forward()) if is_applied else rpc.roll_back()
            if fault == "kills":  # All of them, since we cannot tell whose this is.
                for worker in workers:
                    worker.replace()
        if fault == "none":
            return replies
        return rpc.fail("UNAVAILABLE" if is_applied else "ABORTED")

    def answer(number, worker):
        amount = 2 * OPENING if number % 10 == 9 else 1  # Every tenth is declined.
        payment = {"payer": "alice", "payee": "bob", "amount": amount}
        until = time.monotonic() + 120
        while time.monotonic() < until:
            with contextlib.suppress(
                requests.ConnectionError, requests.exceptions.ChunkedEncodingError
            ):
                headers = {"Idempotency-Key": f"order-{number}"}
                reply = requests.post(worker.url, json=payment, headers=headers, timeout=100)
                if reply.status_code not in (503, 504):
                    return reply
            counts["sent again"] += 1
        raise AssertionError(f"Payment {number} got no answer")

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(variables))) for _ in range(2)]
        inject(faults, "commit", at_a_payments_commit, times=None, when=is_a_payment)
        stack.callback(faults.clear)
        with ThreadPoolExecutor(3) as clients:  # So the two sends of a payment often overlap.
            sends = [[clients.submit(answer, n, each) for each in workers] for n in range(count)]
            replies = [[send.result() for send in pair] for pair in sends]

    for number, (one, other) in enumerate(replies):
        assert (one.status_code, one.content) == (other.status_code, other.content), number
        assert one.status_code == (402 if number % 10 == 9 else 201), number
    paid = sorted(one.json()["id"] for one, _ in replies if one.status_code == 201)
    with direct.snapshot(multi_use=True) as snapshot:
        assert sorted(id_ for [id_] in snapshot.execute_sql("SELECT Id FROM Transfers")) == paid
        balances = dict(snapshot.execute_sql("SELECT Id, Balance FROM Accounts"))
    assert balances == {"alice": OPENING - len(paid), "bob": len(paid)}
    return counts + Counter({"paid": len(paid), "declined": count - len(paid)})


def main(count=5000):
    with Emulator() as emulator, FaultProxy(emulator.host) as faults:
        print(dict(pay_through_faults(emulator.create_database(DDL), faults, int(count), 200)))


if __name__ == "__main__":
    main(*sys.argv[1:])
