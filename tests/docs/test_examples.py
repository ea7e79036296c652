import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from examples import traces

from .. import servers
from ..harness import eventually, mostly_long

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = {
    "transfer": r"receipt: bob got 10\n{'alice': 90, 'bob': 10}",
    "async_transfer": r"{'alice': 50, 'bob': 50}, 5 receipts",
    "receipt_twice": (
        r"plain client: 2 receipts\nguard: Stopped .*receipt_twice.py:\d+.*\n"
        r"after_commit: 1 receipt"
    ),
    "hot_counter": r"plain: counted 80 .*\nkeyed: counted 80 in 80 attempts\nsharded: counted 80 ",
    "crash": (
        r"the payer died of SIGKILL: {'bob': 10}\nreceipt: bob got 10 \(delivery 2\)\n"
        r"the relay delivered 1 message"
    ),
    "with_sqlalchemy": r"{'alice': 40, 'bob': 60}, 12 receipts",
    "with_django": r"{'alice': 40, 'bob': 60}, 12 receipts",
    "large_write": r"1000 accounts",
    "read_outside": r"{'alice': 100, 'bob': -25}",
    "outage": (
        r"alert: DEGRADED.*\nalert: HALTED.*\nreconcile: \d in doubt, 1 had committed\n"
        r"alert: DEGRADED.*\nalert: NORMAL"
    ),
    "demo": (
        r"(?s)200 transfers.*aborted at.*backoff.*committed.*after_commit send_receipt.*"
        r"Money conserved: True.*Receipts equal commits: True"
    ),
}

pytestmark = pytest.mark.usefixtures("spanner_emulator")


def run(name, **environment):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


@pytest.mark.parametrize("name", mostly_long(EXPECTED, every=4))
def test_an_example_prints_what_it_promises(name):
    if name == "with_django":
        pytest.importorskip("django")
    assert re.match(EXPECTED[name], run(name))


def test_a_durable_hook_reaches_a_celery_worker_through_redis():
    with servers.real_redis() as url:
        printed = run("celery_handover", REDIS_URL=url)
    assert re.fullmatch(r"handed over: 1\nstatement for bob, from message \w{32}\n", printed)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.long
def test_the_demo_exports_traces_and_metrics_over_otlp(protocol):
    with servers.Grpc() if protocol == "grpc" else servers.serve(servers.Http) as receiver:
        endpoint = f"http://{receiver.host}" if protocol == "grpc" else receiver.url
        run("demo", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_PROTOCOL=protocol)

    names = set()
    for path, body in receiver.received:
        if "trace" in path:
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            names |= {span.name for scope in resource.scope_spans for span in scope.spans}
        else:
            [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            names |= {metric.name for scope in resource.scope_metrics for metric in scope.metrics}
    assert {"transfer", "attempt", "backoff"} <= names
    assert {"spanner_retry.transaction.duration", "spanner_retry.retries"} <= names


@pytest.mark.long
def test_a_retried_transaction_can_be_read_back_from_jaeger():
    if not (binary := traces.find_jaeger()):
        (pytest.fail if os.getenv("CI") else pytest.skip)(traces.HOW_TO_GET_JAEGER)

    def attempts():
        [trace] = traces.fetch(f"{ui}/api/traces/{trace_id}")
        spans = sorted(trace["spans"], key=lambda span: span["startTime"])
        tags = [{tag["key"]: tag["value"] for tag in span["tags"]} for span in spans]
        return [each["spanner_retry.outcome"] for each in tags if "spanner_retry.attempt" in each]

    with traces.running_jaeger(binary) as (ui, zipkin):
        trace_id = traces.run_demo(zipkin)
        eventually(lambda: set(attempts()) == {"aborted", "committed"})
        assert attempts()[-1] == "committed"
