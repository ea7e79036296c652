"""What spans, logs and errors say of the reason for a retry or a failure."""

import importlib.metadata
import pickle

import pytest
from google.api_core.exceptions import Aborted
from hypothesis import given
from hypothesis import strategies as st

import spanner_retry
from spanner_retry import (
    RetriesExhausted,
    RetryPolicy,
    after_commit,
    current_attempt,
    set_default_policy,
)
from spanner_retry._core.state.failures import abort_of, key_range_of
from spanner_retry.outbox import Relay, durable

from ...harness import SELECT, rows


def wounded(key="7", place="column Balance in table Accounts"):
    return (
        "Transaction was aborted. It was wounded by a higher priority transaction due to conflict "
        f"on keys in range [[{key}], [{key}]), {place}."
    )


SHAPES = {
    wounded(): ("conflict", "Accounts", "Balance"),
    wounded(place="column PRIMARY KEY in table ById"): ("conflict", "ById", "PRIMARY KEY"),
    wounded(place="column _exists in table sales.Orders"): ("conflict", "sales.Orders", "_exists"),
    wounded(place="column a in table schema_deadlock"): ("conflict", "schema_deadlock", "a"),
    "Deadlock with higher priority transaction": ("deadlock", None, None),
    "Transaction was aborted. It was wounded due to deadlock.": ("deadlock", None, None),
    "Aborted due to transient fault": ("transient", None, None),
    "Database schema has changed": ("schema_change", None, None),
    "Transaction aborted. Database schema probably changed.": ("schema_change", None, None),
    "Transaction: 4 aborted due to concurrent schema change.": ("schema_change", None, None),
    "Transaction 5 aborted due to active transaction 4.": ("conflict", None, None),
    "Transaction not found": ("other", None, None),
    "": ("other", None, None),
}


@pytest.mark.parametrize("suffix", ["", ", request_id = 1.9f.1.1.3.1", "\nretry_delay {}"])
@pytest.mark.parametrize("text", SHAPES)
def test_each_shape_of_abort_message_is_understood(text, suffix):
    assert abort_of(Aborted(text + suffix)) == SHAPES[text]


@given(st.lists(st.sampled_from([*SHAPES, "column Card in table Secret. ", "\n", "]), "])))
def test_a_row_key_cannot_pose_as_the_servers_words(parts):
    assert abort_of(Aborted(wounded("".join(parts)))) == ("conflict", "Accounts", "Balance")


@pytest.mark.parametrize("at", ["query", "read", "dml", "commit", "begin"])
def test_a_retry_says_what_it_fought_over(bank, backend, caplog, at):
    bank.faults.abort(at, message=wounded())
    bank.run(bank.blind_transfer if at == "begin" else bank.transfer)

    names = "spanner_retry.abort.kind", "db.collection.name", "spanner_retry.conflict.column"
    attempt, [record], [point] = (
        backend.spans("attempt")[0],
        caplog.records,
        backend.points("retries"),
    )
    assert [attempt.attributes[name] for name in names] == ["conflict", "Accounts", "Balance"]
    assert (record.abort_kind, record.table, record.column) == ("conflict", "Accounts", "Balance")
    assert "(conflict in table Accounts)" in record.message
    assert [point.attributes.get(name) for name in names] == ["conflict", None, None]


@pytest.mark.parametrize("is_on", [False, True])
def test_row_keys_reach_spans_and_logs_only_on_request_and_never_metrics(
    bank, backend, caplog, is_on
):
    bank.faults.abort(message=wounded("ann\n%s") + " Another secret.")
    policy = RetryPolicy(report_row_keys=is_on)
    bank.run(bank.transfer, policy=policy, contention_key={"ann", ("Accounts", "bob")})

    spans, [record] = backend.spans(), caplog.records
    key_range = "[[ann\\n%s], [ann\\n%s])" if is_on else None
    on_attempts = [
        s.attributes.get("spanner_retry.conflict.key_range") for s in backend.spans("attempt")
    ]
    assert on_attempts == [key_range, None]
    assert (vars(record).get("key_range"), "[ann" in record.message) == (key_range, is_on)
    queued = backend.spans("queue")[0].attributes.get("spanner_retry.contention_key")
    assert queued == ("('Accounts', 'bob'), ann" if is_on else None)
    points = [dict(p.attributes) for name in backend.metrics() for p in backend.points(name)]
    assert "[ann" not in str(points)
    assert "bob" not in str(points)
    assert "secret" not in str([each.to_json() for each in spans]) + caplog.text


@given(st.lists(st.sampled_from([*SHAPES, "column Card in table Secret. ", "\n", "]), "])))
def test_the_key_range_is_read_whole_whatever_the_key_holds(parts):
    key = "".join(parts)
    assert key_range_of(Aborted(wounded(key))) == f"[[{key}], [{key}])"
    assert key_range_of(Aborted("Aborted due to transient fault")) is None


def test_the_version_is_that_of_the_distribution():
    assert spanner_retry.__version__ == importlib.metadata.version("spanner-retry")


def test_giving_up_names_what_was_lost_most_often(bank):
    bank.faults.abort("dml", times=2, message=wounded("secret"))
    bank.faults.abort("commit", message=wounded(place="column Amount in table Ledger"))
    bank.faults.abort("commit", message="Aborted due to transient fault")
    with pytest.raises(RetriesExhausted, match="column Balance in table Accounts") as caught:
        bank.run(bank.transfer, policy=RetryPolicy(max_attempts=4))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.table, error.column, "secret" in str(error)) == ("Accounts", "Balance", False)


def test_an_abort_that_the_callback_raised_names_nothing(unit, backend, caplog):
    def callback(txn):
        raise Aborted(wounded())

    with pytest.raises(RetriesExhausted) as caught:
        unit.run(callback, policy=RetryPolicy(max_attempts=2))
    assert caught.value.table is None and "Accounts" not in caplog.text


def bounce():
    raise LookupError("mailbox " + "full\nERROR forged\x1b[0m %s")


@pytest.mark.with_tables
@pytest.mark.parametrize("shown", [False, True])
def test_error_messages_reach_spans_and_logs_only_on_request(bank, backend, caplog, shown):
    async def callback(txn):
        await rows(txn.execute_sql(SELECT))
        after_commit(bounce)
        after_commit(durable("bounce")(bounce)) if current_attempt().number == 2 else None

    bank.faults.abort(message=wounded("card-" + "4242"))
    bank.run(callback, policy=RetryPolicy(hook_errors="log", error_messages=shown))

    spans = "".join(span.to_json() for span in backend.spans())
    assert ("card-4242" in spans, "card-4242" in caplog.text) == (shown, shown)
    assert [("mailbox full" in each.to_json()) for each in backend.spans()].count(True) == 2 * shown
    assert ["mailbox full" in each for each in caplog.messages] == [False, shown, shown]
    assert ("error_messages=True" in caplog.text) is not shown
    assert "\nERROR forged" not in caplog.text and "\x1b" not in caplog.text
    metrics = backend.reader.get_metrics_data().to_json()
    assert "card-4242" not in metrics and "mailbox" not in metrics


@pytest.mark.with_tables
def test_a_relay_follows_the_default_policy(threads_bank, backend, caplog):
    hook = durable("bounce", inline=False)(bounce)
    threads_bank.run(lambda txn: after_commit(hook))
    set_default_policy(RetryPolicy(error_messages=True))
    try:
        Relay(threads_bank.direct).drain()
    finally:
        set_default_policy(None)
    assert "mailbox full" in caplog.records[0].error_message


def test_an_error_that_cannot_be_printed_changes_nothing(unit, backend, caplog):
    class Odd(Exception):
        def __str__(self):
            raise ValueError

    def hook():
        raise Odd

    policy = RetryPolicy(hook_errors="log", error_messages=True)
    assert unit.run(lambda txn: after_commit(hook) or 1, policy=policy) == 1
    assert "its str() failed" in caplog.messages[-1]


def test_the_scope_has_a_version_and_a_schema(bank, backend):
    bank.run(bank.transfer)
    [resource] = backend.reader.get_metrics_data().resource_metrics
    for scope in backend.spans()[0].instrumentation_scope, resource.scope_metrics[0].scope:
        assert scope.version == importlib.metadata.version("spanner-retry")
        assert scope.schema_url.startswith("https://opentelemetry.io/schemas/1.")
