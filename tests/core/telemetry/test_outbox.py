import time

import pytest
from opentelemetry.trace import SpanKind, StatusCode

from spanner_retry.outbox import Relay, RetryLater

from ...harness import Fixed, eventually
from ...outbox.kit import Gate, Mail, both_dialects, edit, refuse, relaying
from ...wire_faults import inject

pytestmark = pytest.mark.with_tables


def gauge(backend, name, database):
    found = backend.metrics().get(name) if backend.reader.get_metrics_data() else None
    points = found.data.data_points if found else ()
    return [point.value for point in points if point.attributes["db.namespace"] == database.name]


def test_each_delivery_is_a_span_that_links_to_its_call(direct, backend, caplog):
    mail = Mail(then=refuse, backoff=Fixed(0), max_deliveries=2)
    mail.queue(direct, "bob")
    Relay(direct).drain()

    call, _, hook, inline, relayed = backend.spans()
    assert (inline.name, inline.kind) == ("deliver mail", SpanKind.CONSUMER)
    assert (inline.parent.span_id, relayed.parent) == (hook.context.span_id, None)
    for number, span in enumerate([inline, relayed], start=1):
        assert [link.context.span_id for link in span.links] == [call.context.span_id]
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["messaging.system"] == "spanner_retry"
        assert span.attributes["messaging.operation.name"] == "deliver"
        assert span.attributes["messaging.message.id"] == mail.deliveries[0].id
        assert span.attributes["spanner_retry.outbox.delivery"] == number
        assert span.attributes["spanner_retry.outcome"] == ["failed", "dead"][number - 1]
        assert "bob" not in span.to_json()
    assert "about bob" not in caplog.text


def test_the_metrics_count_outcomes_and_show_what_is_stuck(direct, backend):
    Mail("unknown", inline=False).queue(direct, 1)
    edit(direct, "name = 'gone'")
    time.sleep(0.2)
    Mail("good", inline=False).queue(direct, 1, 2)
    Mail("bad", refuse, max_deliveries=1).queue(direct, 1, 2, 3)
    (relay := Relay(direct)).drain()

    counts = {
        (p.attributes["spanner_retry.outbox.name"], p.attributes["spanner_retry.outcome"]): p.value
        for p in backend.points("outbox.deliveries")
    }
    assert counts == {("gone", "unknown"): 1, ("good", "delivered"): 2, ("bad", "dead"): 3}
    assert gauge(backend, "outbox.dead", direct) == [3]
    assert 0.2 < gauge(backend, "outbox.oldest_due.age", direct)[0] < 30
    assert sum(point.count for point in backend.points("transaction.duration")) == 4

    Mail("gone")
    relay.drain()
    assert gauge(backend, "outbox.oldest_due.age", direct) == [0]


def test_the_gauges_are_there_only_while_a_relay_runs(direct, backend):
    with relaying(direct) as relay:
        eventually(lambda: gauge(backend, "outbox.dead", direct) == [0])
    assert relay and gauge(backend, "outbox.dead", direct) == []


def test_a_relay_that_is_stuck_still_reports_the_age(direct, backend):
    mail = Mail(then=(gate := Gate()), inline=False)
    mail.queue(direct, 1, 2)
    with relaying(direct, concurrency=1):
        eventually(lambda: gauge(backend, "outbox.oldest_due.age", direct) > [0.5])
        gate.open()


def test_a_postponed_delivery_has_an_outcome_of_its_own(direct, backend):
    def be_busy(to):
        raise RetryLater(30)

    Mail(then=be_busy).queue(direct, 1)
    [point], [span] = backend.points("outbox.deliveries"), backend.spans("deliver mail")
    assert point.attributes["spanner_retry.outcome"] == "postponed"
    assert (span.status.status_code, span.attributes["spanner_retry.delay"]) == (
        StatusCode.UNSET,
        30,
    )


@both_dialects
def test_a_slow_count_of_the_dead_holds_up_no_delivery_and_no_other_gauge(threads_bank, backend):
    def is_a_count(rpc):
        return "COUNT" in getattr(rpc.request, "sql", "")

    bank, mail, gate = threads_bank, Mail(inline=False), Gate()
    Mail("bad", refuse, max_deliveries=1).queue(bank.direct, 1, 2)
    inject(bank.faults, "any", lambda rpc: gate() or rpc.forward(), when=is_a_count)
    with relaying(bank.database):
        eventually(lambda: list(filter(is_a_count, bank.wire())))
        mail.queue(bank.direct, "bob")
        eventually(lambda: mail.sent and gauge(backend, "outbox.oldest_due.age", bank.direct), 4)
        assert gauge(backend, "outbox.relay.healthy", bank.direct) == [1]
        assert gauge(backend, "outbox.dead", bank.direct) == []
        gate.open()
        eventually(lambda: gauge(backend, "outbox.dead", bank.direct) == [2])
    assert all("FORCE_INDEX" in rpc.request.sql for rpc in filter(is_a_count, bank.wire()))
    assert gauge(backend, "outbox.relay.healthy", bank.direct) == []
