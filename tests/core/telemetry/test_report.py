import asyncio
import contextlib
import functools
import logging

import pytest
from google.api_core import exceptions as api
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from opentelemetry.trace import StatusCode

from spanner_retry import (
    HealthMonitor,
    RetryBudget,
    RetryPolicy,
    SpannerRetryError,
    after_commit,
    after_rollback,
    side_effect,
)

from ... import wire_faults as wire
from ...harness import MOVED_ONCE, done, rows

WOUNDED = (
    "Transaction was aborted. It was wounded by a higher priority transaction due to conflict "
    "on keys in range [[{0}], [{0}]), column Balance in table Accounts."
)


def test_a_trace_tells_the_story_of_a_retried_call(bank, backend):
    wire.abort_with_details(bank.faults, 0.02, WOUNDED.format("alice"))

    async def request():
        with backend.tracing.get_tracer("app").start_as_current_span("request") as span:
            await done(bank.call(bank.transfer, transaction_tag="pay", contention_key="k"))
        return span

    [caller] = bank.together(request)

    call, *steps = backend.spans()
    _, first, backoff, second, _ = steps
    assert (call.name, call.parent.span_id) == ("pay", caller.context.span_id)
    assert [span.name for span in steps] == [
        *("queue", "attempt", "backoff", "attempt", "after_commit list.append")
    ]
    assert {span.parent.span_id for span in steps} == {call.context.span_id}
    assert call.status.status_code is second.status.status_code is StatusCode.UNSET
    common = {
        "db.system.name": "gcp.spanner",
        "db.namespace": bank.database.name,
        "spanner_retry.transaction.name": "pay",
    }
    committed = {**common, "spanner_retry.outcome": "committed"}
    assert call.attributes == {
        **committed,
        "spanner_retry.attempts": 2,
        "db.operation.name": "transaction",
        "server.address": "127.0.0.1",
        "server.port": int(bank.faults.host.partition(":")[2]),
    }
    assert second.attributes == {**committed, "spanner_retry.attempt": 2}
    assert first.status.status_code is StatusCode.ERROR
    assert first.attributes == {
        **common,
        "spanner_retry.attempt": 1,
        "spanner_retry.outcome": "aborted",
        "spanner_retry.cause": "aborted",
        "spanner_retry.phase": "commit",
        "spanner_retry.server_delay": 0.02,
        "spanner_retry.delay": backoff.attributes["spanner_retry.delay"],
        "db.collection.name": "Accounts",
        "spanner_retry.conflict.column": "Balance",
        "spanner_retry.abort.kind": "conflict",
        "db.response.status_code": "ABORTED",
        "error.type": "google.api_core.exceptions.Aborted",
    }
    assert first.end_time <= backoff.start_time <= backoff.end_time <= second.start_time
    for attempt in first, second:
        below = {span.name.removeprefix("CloudSpanner.") for span in backend.below(attempt)}
        assert {"Transaction.execute_update", "Transaction.commit"} <= below


@pytest.mark.parametrize("at", ["query", "read", "dml", "commit", "begin"])
def test_an_abort_names_its_phase_and_wakes_no_retry_loop_of_the_client(bank, backend, at):
    bank.faults.abort(at)
    bank.run(bank.blind_transfer if at == "begin" else bank.transfer)
    assert backend.spans("attempt")[0].attributes["spanner_retry.phase"] == at
    events = [event.name for span in backend.exporter.get_finished_spans() for event in span.events]
    assert "Starting Commit" in events
    assert not [name for name in events if "retrying" in name.lower()]


@pytest.mark.parametrize(
    ("code", "outcome", "kind"),
    [("UNKNOWN", "unknown", "CommitOutcomeUnknown"), ("NOT_FOUND", "failed", "NotFound")],
)
def test_a_call_that_fails_is_an_error(bank, backend, code, outcome, kind):
    bank.faults.fail(code, "commit")
    with pytest.raises((SpannerRetryError, api.NotFound)):
        bank.run(bank.transfer)

    call, attempt = backend.spans()
    for span in call, attempt:
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["spanner_retry.outcome"] == outcome
        assert span.attributes["db.response.status_code"] == code
        assert span.attributes["error.type"].endswith(kind)


def test_the_span_of_a_call_cancelled_during_commit_says_that_it_committed(asyncio_bank, backend):
    bank = asyncio_bank
    bank.faults.hang("commit", seconds=0.3)

    async def main():
        task = asyncio.create_task(bank.call(bank.transfer))
        await bank.until(lambda: bank.wire("commit"))
        task.cancel()
        await asyncio.wait([task])

    bank.finish(main())

    call, attempt, _ = backend.spans()
    assert call.attributes["error.type"].endswith("CancelledError")
    assert {span.attributes["spanner_retry.outcome"] for span in (call, attempt)} == {"committed"}


class Payer:
    def __call__(self, txn):
        pass


def pay(txn, card=None):
    pass


def test_a_call_is_named_by_its_function(threads_bank, backend):
    for callback in pay, functools.partial(pay, card="4242"), Payer(), lambda txn: None:
        threads_bank.run(callback)

    assert [span.name for span in backend.spans() if span.name != "attempt"] == [
        *("pay", "pay", "Payer", "test_a_call_is_named_by_its_function.<lambda>")
    ]


def test_the_clients_own_tracer_provider_wins(bank, backend, spanner_emulator):
    own = type(backend)()
    connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
    bank.database = connect(bank.direct, observability_options={"tracer_provider": own.tracing})

    bank.run(pay)

    assert ([span.name for span in own.spans()], backend.spans()) == (["pay", "attempt"], [])


def everything_goes_wrong(bank, secret="x"):
    def leak(value):
        raise KeyError(value)

    health = HealthMonitor(window=1)
    wire.abort_with_details(bank.faults, 0, WOUNDED.format(secret))
    bank.faults.fail("UNAVAILABLE", "dml", message=secret)

    async def callback(txn, value):
        after_commit(functools.partial(leak, value))
        await bank.transfer(txn)

    bank.run(callback, secret, contention_key=secret, policy=RetryPolicy(hook_errors="log"))
    with contextlib.suppress(KeyError):
        bank.run(lambda txn: leak(secret))
    with contextlib.suppress(SpannerRetryError):
        bank.run(lambda txn: side_effect(leak)(secret))
    wire.abort_with_details(bank.faults, 0, WOUNDED.format(secret))
    with contextlib.suppress(SpannerRetryError):
        bank.run(bank.transfer, policy=RetryPolicy(budget=RetryBudget(0, 0)))
    bank.faults.fail("UNKNOWN", "commit", message=secret)
    with contextlib.suppress(SpannerRetryError):
        bank.run(bank.transfer, policy=RetryPolicy(health=health))
    return health


def test_each_metric_has_its_unit_and_its_values(bank, backend):
    _health = everything_goes_wrong(bank)

    assert {name: metric.unit for name, metric in backend.metrics().items()} == {
        "transaction.duration": "s",
        "transaction.attempts": "{attempt}",
        "retries": "{retry}",
        "backoff.duration": "s",
        "queue.duration": "s",
        "budget.refusals": "{call}",
        "hook.failures": "{hook}",
        "guard.hits": "{hit}",
        "commit.unknown": "{commit}",
        "health.state": "{state}",
    }
    for counter in "budget.refusals", "hook.failures", "guard.hits", "commit.unknown":
        assert [point.value for point in backend.points(counter)] == [1]
    retries = {p.attributes["spanner_retry.cause"]: p.value for p in backend.points("retries")}
    assert retries == {"aborted": 1, "transient": 1}
    assert sum(point.sum for point in backend.points("transaction.attempts")) == 6
    assert sum(point.count for point in backend.points("transaction.duration")) == 5
    assert backend.points("transaction.duration")[0].explicit_bounds[0] == 0.001
    states = {p.attributes["db.namespace"]: p.value for p in backend.points("health.state")}
    assert states[bank.database.name] == 1


def test_tags_made_from_data_cannot_flood_the_metrics(threads_bank, backend):
    for order in range(300):
        threads_bank.run(pay, transaction_tag=f"order-{order}")
    assert len(backend.points("transaction.duration")) == 201


def test_each_event_is_logged_at_its_level(bank, backend, caplog):
    bank.run(bank.transfer)
    assert caplog.records == []

    everything_goes_wrong(bank)

    resend, retry, hook, gave_up, health, unknown = caplog.records
    assert [record.levelname for record in caplog.records] == [
        *("INFO", "INFO", "ERROR", "WARNING", "WARNING", "ERROR")
    ]
    assert (retry.transaction, retry.attempt, retry.phase) == ("callback", 1, "commit")
    assert retry.error_type == "google.api_core.exceptions.Aborted"
    assert f"retrying in {retry.delay:.3f} s, {retry.remaining:.3f} s left" in retry.message
    assert (resend.cause, hook.error_type, gave_up.reason) == ("transient", "KeyError", "budget")
    assert health.state == "DEGRADED"
    assert "unknown" in unknown.message


def test_no_data_reaches_spans_metrics_or_logs(bank, backend, caplog):
    secret = "card-" + "4242"
    everything_goes_wrong(bank, secret)

    assert "in leak" in caplog.text
    assert secret not in caplog.text
    assert secret not in repr([vars(record) for record in caplog.records])
    assert len(backend.spans()) > 10
    assert secret not in "".join(span.to_json() for span in backend.spans())
    assert secret not in backend.reader.get_metrics_data().to_json()


def test_a_tag_cannot_forge_a_log_line(bank, backend, caplog):
    bank.faults.abort()
    bank.run(bank.transfer, transaction_tag="pay\nERROR forged\r\u2028\x1b[0m %s")
    assert [message.isprintable() for message in caplog.messages] == [True]


class BrokenExporter(SpanExporter):
    def export(self, spans):
        raise OSError


class BrokenForOurSpans(SpanProcessor):
    def __init__(self, event):
        def fail(span, **_):
            if span.instrumentation_scope.name == "spanner_retry":
                raise OSError

        setattr(self, event, fail)


@pytest.mark.parametrize("part", ["exporter", "on_start", "on_end", "meter", "log handler"])
def test_broken_telemetry_changes_no_outcome(bank, backend, monkeypatch, part):
    if part == "meter":
        monkeypatch.setattr(backend.metering, "get_meter", None)
    elif part == "log handler":
        monkeypatch.setattr(logging.getLogger("spanner_retry"), "filters", [lambda _: 1 / 0])
    elif part == "exporter":
        backend.tracing.add_span_processor(SimpleSpanProcessor(BrokenExporter()))
    else:
        backend.tracing.add_span_processor(BrokenForOurSpans(part))
    bank.faults.abort()

    assert bank.run(bank.transfer, contention_key="k") == "moved"
    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)


def test_the_names_of_attributes_and_log_fields_are_those_released(bank, backend, caplog):
    _health = everything_goes_wrong(bank)
    standard = vars(logging.makeLogRecord({})).keys()

    on_spans = {name for span in backend.spans() for name in span.attributes}
    on_metrics = {
        name
        for metric in backend.metrics()
        for p in backend.points(metric)
        for name in p.attributes
    }
    in_logs = {name for record in caplog.records for name in vars(record).keys() - standard}

    ours = ("transaction.name", "outcome", "reason", "cause", "phase")
    common = {"db.system.name", "db.namespace", "db.response.status_code", "error.type"}
    common |= {f"spanner_retry.{name}" for name in ours}
    assert on_metrics >= {*common, "spanner_retry.guard.mode"}
    assert on_spans >= {
        *common,
        "db.collection.name",
        *(f"spanner_retry.{name}" for name in ("attempt", "attempts", "delay", "server_delay")),
    }
    assert in_logs >= {
        *("transaction", "attempt", "error_type", "cause", "phase", "delay", "remaining"),
        *("reason", "state", "failures"),
    }


@pytest.mark.with_tables
def test_settled_commits_and_duplicates_show_but_not_their_keys_or_results(bank, backend, caplog):
    secret = "card-" + "4242"

    def echo(txn, value):
        return value

    bank.faults.fail("UNKNOWN", "commit")
    for _ in range(2):
        bank.once(secret, echo, secret)
    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    bank.run(bank.transfer, transaction_tag="echo", policy=RetryPolicy(settle_commits=True))

    names = "outcome", "settled", "duplicate"
    assert [
        [s.attributes.get(f"spanner_retry.{n}") for n in names] for s in backend.spans("echo")
    ] == [
        ["committed", "fenced", None],
        ["duplicate", None, True],
        ["committed", "committed", None],
    ]
    assert backend.spans("attempt")[0].attributes["spanner_retry.cause"] == "fenced"
    assert len(backend.spans("settle")) == 2
    settled = {
        p.attributes["spanner_retry.settled"]: p.value for p in backend.points("commit.settled")
    }
    assert settled == {"fenced": 1, "committed": 1}
    assert [point.value for point in backend.points("duplicates")] == [1]
    assert all(text in caplog.text for text in ("as fenced", "as committed", "a duplicate"))
    spans = "".join(span.to_json() for span in backend.exporter.get_finished_spans())
    assert secret not in spans + caplog.text + backend.reader.get_metrics_data().to_json()


def test_reads_have_spans_and_metrics_of_their_own(bank, backend):
    async def look(snapshot):
        await rows(snapshot.execute_sql("SELECT 1"))

    bank.faults.fail("UNAVAILABLE", "query")
    bank.finish(bank.read(look))
    call, attempt, _backoff = backend.spans()
    assert call.attributes["db.operation.name"] == "read"
    assert [span.attributes["spanner_retry.outcome"] for span in (call, attempt)] == ["read"] * 2
    names = "transaction.duration", "transaction.attempts", "retries", "backoff.duration"
    reported = backend.reader.get_metrics_data().to_json()
    assert not [name for name in names if f"spanner_retry.{name}" in reported]
    assert all(backend.points(f"read.{name.removeprefix('transaction.')}") for name in names)


def test_a_rollback_hook_has_a_span_below_the_call(unit, backend):
    def release():
        raise LookupError

    def decline(txn):
        after_rollback(release)
        raise ValueError

    with pytest.raises(LookupError):
        unit.run(decline)
    call, _, hook = backend.spans()
    assert (hook.name, hook.parent.span_id) == ("after_rollback release", call.context.span_id)
    assert hook.attributes["error.type"] == "LookupError"
