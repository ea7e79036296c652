"""What we add to the wire: our rows in a user's Commit, and requests of our own."""

import pytest
from opentelemetry.sdk.trace import TracerProvider

from spanner_retry import RetryPolicy, after_commit
from spanner_retry._core import call
from spanner_retry.outbox import durable

from ...harness import CREDIT, DEBIT, MOVED_ONCE, decorated, done, rows

pytestmark = pytest.mark.with_tables
SETTLED = RetryPolicy(settle_commits=True, deadline=2)
LAST = {
    "update": lambda txn: done(txn.execute_update(CREDIT, last_statement=True)),
    "batch": lambda txn: done(txn.batch_update([CREDIT], last_statement=True)),
    "stream": lambda txn: rows(txn.execute_sql(f"{CREDIT} THEN RETURN Id", last_statement=True)),
}


def flagged(bank):
    """The ids of the transactions that sent the flag."""
    names = "last_statement", "last_statements"
    sent = [rpc for rpc in bank.wire("dml") if any(getattr(rpc.request, n, 0) for n in names)]
    return {rpc.transaction_id for rpc in sent}


@pytest.mark.parametrize("last", LAST)
@pytest.mark.parametrize("feature", ["none", "key", "marker", "hook", "joined key"])
def test_last_statement_never_goes_with_our_mutations(bank, monkeypatch, feature, last):
    if feature == "hook":
        hook = durable("hook")(lambda: None)
    else:  # Other tests' hooks last until they are collected.
        monkeypatch.setattr(call, "may_store_hooks", lambda: False)

    @decorated(bank, bank.database, join=True, idempotency_key=str)
    async def joined(txn, key):
        pass

    async def transfer(txn, _):
        bank.note()
        await done(txn.execute_update(DEBIT))
        await LAST[last](txn)
        if feature == "hook":
            after_commit(hook)
        if feature == "joined key":
            await done(joined("key"))

    options = {"policy": SETTLED} if feature == "marker" else {}
    if feature == "key":
        bank.once("key", transfer, 1, idempotency_fingerprint=1)
    else:
        bank.run(transfer, 1, **options)
    commit = bank.wire("commit")[0]
    assert bank.balances() == MOVED_ONCE
    assert (
        (commit.transaction_id in flagged(bank))
        == (feature == "none")
        != bool(commit.request.mutations)
    )
    assert bank.attempts == ([1, 2] if feature == "joined key" else [1])


@pytest.mark.parametrize("is_traced", [False, True])
def test_our_requests_have_the_clients_headers_and_a_tag(bank, monkeypatch, is_traced):
    monkeypatch.setenv("SPANNER_ENABLE_END_TO_END_TRACING", str(is_traced))
    bank.faults.fail("UNKNOWN", "commit")
    hook = durable("hook")(lambda: None)
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        bank.run(lambda txn: after_commit(hook), policy=SETTLED)
    alone = [rpc for rpc in bank.wire("commit") if "single_use_transaction" in rpc.request]
    [fence, _], [rollback], [read] = alone, bank.wire("rollback"), bank.wire("read")
    for rpc in *alone, rollback, read:
        assert ("x-goog-spanner-route-to-leader" in rpc.metadata) == (rpc is not read)
        assert ("x-goog-spanner-end-to-end-tracing" in rpc.metadata) == is_traced
    for rpc in fence, rollback, read:
        assert (f"{span.context.trace_id:032x}" in rpc.metadata.get("traceparent", "")) == is_traced
    assert {rpc.request.request_options.transaction_tag for rpc in alone} == {"spanner_retry"}
    assert read.request.request_options.request_tag == "spanner_retry"
    ids = [rpc.metadata["x-goog-spanner-request-id"] for rpc in bank.wire()]
    assert len(set(ids)) == len(ids)
