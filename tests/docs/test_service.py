"""The example service, as its own processes, over HTTP."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanner_retry import schema

from .. import servers
from ..harness import ROOT, UNTOUCHED, eventually
from ..outbox.kit import stored
from ..wire_faults import inject


@pytest.fixture
def spanner_ddl():
    return ";".join(
        [(ROOT / "emulator/schema.sql").read_text().rstrip().rstrip(";"), *schema.ddl()]
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Service:
    def __init__(self, stack, folder, **variables):
        self.port = free_port()
        self._stack, self._output = stack, folder / "output"
        self._variables = os.environ | variables | {"PORT": str(self.port)}

    def start(self, *command):
        with self._output.open("a") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=ROOT, env=self._variables, stdout=output
            )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def start_a_worker(self):
        worker = self.start("uvicorn", "examples.service.web:app", f"--port={self.port}")
        eventually(self.metrics, seconds=60)
        return worker

    def health(self):
        return requests.get(f"http://127.0.0.1:{self.port}/health", timeout=10).status_code

    def metrics(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{self.port}/metrics", timeout=10).text
        return ""

    def pay(self, key, amount=10, payee="bob"):
        return requests.post(
            f"http://127.0.0.1:{self.port}/payments",
            json={"payer": "alice", "payee": payee, "amount": amount},
            headers={"Idempotency-Key": key},
            timeout=30,
        )

    def account(self, name):
        return requests.get(f"http://127.0.0.1:{self.port}/accounts/{name}", timeout=30)

    def receipts(self):
        lines = self._output.read_text().splitlines()
        return [line.split()[2].rstrip(":") for line in lines if line.startswith("receipt")]


@pytest.mark.long
def test_each_payment_is_made_once_and_gets_its_receipt(threads_bank, tmp_path):
    bank, faults = threads_bank, threads_bank.faults
    with servers.serve(servers.Http) as collector, contextlib.ExitStack() as stack:
        service = Service(
            stack,
            tmp_path,
            DATABASE=bank.database.name,
            SPANNER_EMULATOR_HOST=faults.host,
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            REQUEST_SECONDS="2",
        )
        worker = service.start_a_worker()

        refused = [("a", 101), ("b", 10, "nobody"), ("c", -1), (None,)]
        assert [service.pay(*each).status_code for each in refused] == [402, 404, 422, 400]
        faults.outage("query")
        reply = service.pay("aborted")
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        faults.clear()
        assert (bank.balances(), service.receipts()) == (UNTOUCHED, [])

        faults.abort("commit", times=3)
        first = service.pay("aborted")
        assert (first.status_code, first.json()["balance"]) == (201, 90)
        assert service.pay("aborted").json() == first.json()
        assert service.pay("aborted", amount=11).status_code == 422
        assert service.account("alice").json() == {"id": "alice", "balance": 90}
        assert service.account("nobody").status_code == 404

        # Receipts that wait together have no order, and the relay's commit could take the fault.
        eventually(lambda: len(service.receipts()) == 1 and not stored(bank.direct))
        faults.lose_commit_reply()
        second = service.pay("lost reply")
        assert (second.status_code, second.json()["balance"]) == (201, 80)
        assert 'spanner_retry_cause="aborted"' in service.metrics()

        eventually(lambda: len(service.receipts()) == 2 and not stored(bank.direct))

        def kill_the_worker(rpc):
            replies = list(rpc.forward())
            worker.kill()
            worker.wait()
            return replies

        def is_a_payment(rpc):
            return any(each.insert.table == "Transfers" for each in rpc.request.mutations)

        inject(faults, "commit", kill_the_worker, when=is_a_payment)
        with pytest.raises(requests.ConnectionError):
            service.pay("killed")
        assert len(service.receipts()) == 2
        service.start_a_worker()
        third = service.pay("killed")
        assert (third.status_code, third.json()["balance"]) == (201, 70)

        eventually(lambda: len(service.receipts()) == 3, seconds=30)
        assert service.receipts() == [each.json()["id"] for each in (first, second, third)]
        assert bank.balances() == {"alice": 70, "bob": 30}
        eventually(lambda: "spanner_retry_outbox_dead" in service.metrics())

    names = {
        span.name
        for _, body in collector.received
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    assert "deliver send-receipt" in names


@pytest.mark.long
def test_make_service_runs_all_of_it_and_stops_cleanly(spanner_emulator, tmp_path):
    with contextlib.ExitStack() as stack:
        service = Service(stack, tmp_path)
        launcher = service.start("examples.service")
        eventually(lambda: service.metrics() and service.health() == 200, seconds=60)
        assert [service.pay("order-1").json()["balance"] for _ in range(2)] == [90, 90]
        eventually(service.receipts)
    assert (launcher.returncode, service.metrics(), len(service.receipts())) == (0, "", 1)
