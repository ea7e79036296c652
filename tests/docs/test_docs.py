import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from google.cloud import pubsub_v1, spanner_v1
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanner_retry import after_commit, run_with_retry, schema, set_default_policy

from .. import servers

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]}
BLOCKS = {
    name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for name, page in PAGES.items()
}
# These need a process of their own.
[GEVENT] = [block for block in BLOCKS["service.md"] if "patch_all" in block]
TRACING = BLOCKS["README.md"][1]
ENDPOINTS = {"FastAPI": BLOCKS["endpoints.md"][:2], "Django": BLOCKS["endpoints.md"][2:]}
CODE = {name: "\n".join(blocks).replace(GEVENT, "") for name, blocks in BLOCKS.items() if blocks}
TESTED_APART = {"testing.md", "django.md", "endpoints.md", "recipes.md", "telemetry.md"}


@pytest.fixture
def spanner_ddl():
    return (ROOT / "emulator/schema.sql").read_text()


@pytest.fixture(autouse=True)
def _built_in_policy():
    yield
    set_default_policy(None)


@pytest.mark.parametrize("name", sorted(CODE.keys() - TESTED_APART))
def test_the_examples_of_a_page_run(name, direct, spanner_database, spanner_async_database):
    names = {"__name__": "page", "async_database": spanner_async_database}
    for block in BLOCKS[name]:
        if block not in (GEVENT, TRACING):
            names["database"] = spanner_database
            exec(compile(block, name, "exec"), names)


def test_the_lines_for_tracing_send_every_attempt():
    script = f"""{TRACING}
from spanner_retry import run_with_retry
from spanner_retry.testing import FakeDatabase
run_with_retry(FakeDatabase(aborts=2), lambda txn: None)
"""
    with servers.serve(servers.Http) as collector:
        env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        subprocess.run([sys.executable, "-c", script], env=env, check=True)
    [(_, body)] = collector.received
    [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
    assert [span.name for span in resource.scope_spans[0].spans].count("attempt") == 3


def test_the_fastapi_endpoint_passes_its_test(direct, capsys):
    direct.update_ddl(schema.ddl()).result()
    exec(compile("\n".join(ENDPOINTS["FastAPI"]), "page", "exec"), page := {"database": direct})
    page["test_a_repeat_pays_once"]()
    assert capsys.readouterr().out == "alice paid 10\n"


def test_the_example_of_testing_a_hook_passes(direct, capsys):
    exec(compile(CODE["durable-hooks.md"], "page", "exec"), page := {"database": direct})
    capsys.readouterr()
    page["test_the_mail_service_gets_a_key"](capsys)


@pytest.mark.long
@pytest.mark.skipif(spanner_v1.__version__ == "3.64.0", reason="mypy cannot find its `spanner`")
def test_the_examples_pass_strict_mypy_but_for_their_missing_annotations(tmp_path):
    given = "from google.cloud.spanner_v1.database import Database\ndatabase: Database\n"
    parts = {name: "\n".join(blocks) for name, blocks in ENDPOINTS.items()}
    for name, code in (CODE | {"endpoints.md": ""} | parts).items():
        (tmp_path / f"page_{re.sub(r'[.-]', '_', name)}.py").write_text(given + code)
    # The examples leave out annotations, and use names that stand for the reader's own.
    excused = "no-untyped-def", "no-untyped-call", "name-defined", "var-annotated", "no-redef"
    excused += "import-untyped", "import-not-found", "untyped-decorator", "misc"
    flags = ["--strict", "--cache-dir", tmp_path, *[f"--disable-error-code={e}" for e in excused]]
    command = [sys.executable, "-m", "mypy", *flags, *tmp_path.glob("page_*")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_pubsub_hook_publishes_with_the_real_client(direct, monkeypatch):
    exec(compile(CODE["durable-hooks.md"], "page", "exec"), page := {"database": direct})
    reply = pubsub_v1.types.PublishResponse(message_ids=["1"])
    with servers.Grpc(type(reply).serialize(reply)) as server:
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", server.host)
        hook = page["hand_over_to"](pubsub_v1.PublisherClient())
        run_with_retry(direct, lambda txn: after_commit(hook, "projects/p/topics/t", "order-7"))
    [(_, request)] = server.received
    [message] = pubsub_v1.types.PublishRequest.deserialize(request).messages
    assert (message.data, len(message.attributes["outbox_id"])) == (b"order-7", 32)


@pytest.mark.parametrize("sessions", ["pooled", "multiplexed"], indirect=True)
@pytest.mark.long
def test_calls_work_in_greenlets_after_the_gevent_recipe(threads_bank, sessions):
    bank = threads_bank
    bank.faults.hang("commit")
    bank.faults.abort("dml")
    script = f"""{GEVENT}
import gevent, pytest, socket
from google.cloud import spanner
from spanner_retry import *
from spanner_retry._core.client.classes import skip_region_lookup
skip_region_lookup()
client = spanner.Client("test-project", disable_builtin_metrics=True)
database = client.instance("test-instance").database("{bank.database.database_id}")
receipts = []

def debit(txn, who):
    after_commit(receipts.append, who)
    txn.execute_update("UPDATE Accounts SET Balance = Balance - 10 WHERE Id = 'alice'")

with pytest.raises(gevent.Timeout) as caught, gevent.Timeout(2):
    run_with_retry(database, debit, "interrupted")
assert "the transaction committed" in caught.value.__notes__[0]
with pytest.raises(SideEffectError), socket.create_server(("127.0.0.1", 0)) as server:
    run_with_retry(database, lambda txn: socket.create_connection(server.getsockname()))
jobs = [gevent.spawn(run_with_retry, database, debit, n, contention_key="k") for n in range(4)]
gevent.joinall(jobs, raise_error=True)
assert receipts == ["interrupted", 0, 1, 2, 3], receipts
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()
    assert bank.balances()["alice"] == 50


def test_the_testing_page_is_a_passing_test_file(pytester, spanner_emulator):
    pytester.makepyfile(CODE["testing.md"])
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_one_meter_provider_serves_us_and_cloud_monitoring(spanner_database):
    setup = BLOCKS["tracing.md"][0] + BLOCKS["telemetry.md"][0]
    script = f"""{setup}
import concurrent.futures, grpc, prometheus_client
from google.cloud import monitoring_v3 as monitoring, spanner
from google.cloud.monitoring_v3.services.metric_service import transports
from spanner_retry import run_with_retry

def receive(request, context):
    for each in monitoring.CreateTimeSeriesRequest.deserialize(request).time_series:
        print(each.metric.type)
    return b""

methods = {{"CreateServiceTimeSeries": grpc.unary_unary_rpc_method_handler(receive)}}
handler = grpc.method_handlers_generic_handler("google.monitoring.v3.MetricService", methods)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [handler])
channel = grpc.insecure_channel(f"127.0.0.1:{{server.add_insecure_port('127.0.0.1:0')}}")
server.start()
transport = transports.MetricServiceGrpcTransport(channel=channel)
client = monitoring.MetricServiceClient(transport=transport)
metrics.set_meter_provider(provider := provider_for_both("project", client=client))

from spanner_retry._core.client.classes import skip_region_lookup
skip_region_lookup()
project, instance, name = {spanner_database.name!r}.split("/")[1::2]
database = spanner.Client(project).instance(instance).database(name)
run_with_retry(database, lambda txn: list(txn.execute_sql("SELECT 1")))
# The client records its own only on a channel to the real service.
from google.cloud.spanner_v1.metrics import constants
meter = metrics.get_meter(constants.BUILT_IN_METRICS_METER_NAME)
meter.create_counter(constants.METRIC_NAME_OPERATION_COUNT).add(1)
print(prometheus_client.generate_latest().decode().replace("spanner_retry", "OURS"))
provider.shutdown()
"""
    env = os.environ | {"SPANNER_EMULATOR_HOST": spanner_database._instance.emulator_host}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert "# TYPE OURS_" in output and "spanner_retry" not in output
    assert "spanner.googleapis.com/internal/client/operation_count" in output
