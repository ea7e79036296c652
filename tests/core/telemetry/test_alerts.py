"""Each case has a database of its own, so its alerts can be told from those of the others."""

import contextlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest
import yaml
from google.api_core.exceptions import DeadlineExceeded
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider

from spanner_retry import (
    HealthMonitor,
    RetryPolicy,
    SpannerRetryError,
    after_commit,
    run_with_retry,
    schema,
    side_effect,
)
from spanner_retry._core.telemetry import metrics as our_metrics
from spanner_retry.outbox import Relay, durable
from spanner_retry.testing import FaultProxy

from ...harness import DDL, ROOT, SELECT, Fixed, eventually
from .prometheus import RULES, scraping

ALERTS = [rule for rule in yaml.safe_load(RULES)["groups"][0]["rules"] if "alert" in rule]


class Case:
    def __init__(self, emulator, stack):
        self.stack, self.faults = stack, stack.enter_context(FaultProxy(emulator.host))
        created = emulator.create_database([*DDL, *schema.ddl()])
        self.database = emulator.connect(created, via=self.faults.host)

    def call(self, *hooks, **policy):
        def pay(txn):
            list(txn.execute_sql(SELECT))
            for hook in hooks:
                after_commit(hook)

        with contextlib.suppress(SpannerRetryError):
            run_with_retry(self.database, pay, policy=RetryPolicy(**policy))

    def start_a_relay(self):
        relay = Relay(self.database, concurrency=1, poll_interval=0.2)
        (thread := threading.Thread(target=relay.run)).start()
        self.stack.callback(thread.join)
        self.stack.callback(relay.stop)


def one_unknown_commit(case):
    case.faults.fail("UNKNOWN", "commit")
    case.call()
    return {"SpannerCommitUnknown"}


def one_failed_hook(case):
    case.call(lambda: 1 / 0)
    return {"SpannerHookFailed"}


def an_outage(case):
    case.call()
    case.faults.outage()
    case.call(deadline=0.5)
    return {"SpannerCallsFailing"}


def a_hang_after_much_good_traffic(case):
    for _ in range(30):
        case.call()
    case.faults.hang(times=None)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: case.call(deadline=0.7), range(4)))
    return {"SpannerCallsFailing"}


def an_outage_that_statements_time_out_in(case):
    case.call()
    case.faults.outage()
    with pytest.raises(DeadlineExceeded):
        run_with_retry(case.database, lambda txn: list(txn.execute_sql(SELECT, timeout=0.3)))
    return {"SpannerCallsFailing"}


def an_outage_under_a_monitor(case):
    case.call()
    case.faults.outage()
    case.monitor = HealthMonitor(window=1)
    case.call(deadline=0.5, health=case.monitor)
    return {"SpannerCallsFailing", "SpannerUnhealthy"}


def a_guard_that_rejects(case):
    with pytest.raises(SpannerRetryError):
        run_with_retry(case.database, side_effect(lambda txn: None))
    return {"SpannerGuardRejecting"}


def a_retry_storm(case):
    for _ in range(5):
        case.faults.abort("query", times=12)
        case.call(backoff=Fixed(0))
    return {"SpannerRetryStorm"}


def a_relay_that_is_stuck(case):
    released = threading.Event()
    hook = durable("stuck", inline=False)(lambda: released.wait())
    case.start_a_relay()
    case.stack.callback(released.set)
    case.call(*[hook] * 30)
    return {"SpannerOutboxGrowing"}


def a_dead_message(case):
    case.start_a_relay()
    case.call(durable("doomed", max_deliveries=1, inline=False)(lambda: 1 / 0))
    return {"SpannerDeliveriesFailing", "SpannerDeadMessages"}


def no_relay_ever(case):
    case.call(durable("unserved", inline=False)(lambda: None))
    return {"SpannerNoRelay"}


def healthy_load(case):
    """Real aborts, injected ones, durable hooks, and errors of the application's own."""
    receipt = durable("receipt")(lambda: None)
    case.start_a_relay()
    case.faults.abort("commit", times=20)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: case.call(receipt), range(60)))
    for _ in range(30):
        with pytest.raises(ZeroDivisionError):
            run_with_retry(case.database, lambda txn: 1 / 0)
    return set()


CASES = [
    *(healthy_load, a_relay_that_is_stuck, no_relay_ever, a_dead_message, one_unknown_commit),
    *(one_failed_hook, an_outage, a_hang_after_much_good_traffic, an_outage_under_a_monitor),
    *(a_guard_that_rejects, a_retry_storm, an_outage_that_statements_time_out_in),
]


@pytest.fixture
def prometheus(monkeypatch, tmp_path):
    provider = MeterProvider([PrometheusMetricReader()], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    monkeypatch.setattr(our_metrics, "_names", set())
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    with server, scraping(server.server_port, tmp_path) as prometheus:
        yield prometheus
        server.shutdown()
    provider.shutdown()


@pytest.mark.long
def test_each_alert_fires_for_its_case_and_for_no_other(prometheus, spanner_emulator):
    with contextlib.ExitStack() as stack:
        cases = {cause: Case(spanner_emulator, stack) for cause in CASES}
        expected = {cause.__name__: cause(case) for cause, case in cases.items()}

        def fired():
            return {cause.__name__: prometheus.have_fired(cases[cause].database) for cause in CASES}

        with contextlib.suppress(AssertionError):
            eventually(lambda: time.sleep(0.5) or fired() == expected, seconds=30)
        assert fired() == expected
        assert set().union(*expected.values()) == {rule["alert"] for rule in ALERTS}
        assert prometheus.broken_rules() == []

        # An alert for one event ends by itself, and the next event brings it back.
        case = cases[one_unknown_commit]
        eventually(lambda: time.sleep(0.5) or not prometheus.firing(case.database), seconds=30)
        one_unknown_commit(case)
        eventually(lambda: prometheus.firing(case.database) == {"SpannerCommitUnknown"})
        assert fired()["healthy_load"] == set()


def test_each_alert_has_its_entry_in_the_runbook():
    headings = re.findall(
        r"^### (\w+)$", (ROOT / "docs/reference/runbook.md").read_text(), re.MULTILINE
    )
    assert headings == [rule["alert"] for rule in ALERTS]
    for rule in ALERTS:
        assert (
            rule["annotations"]["runbook"] == f"docs/reference/runbook.md#{rule['alert'].lower()}"
        )
