"""Our requests look like those of the plain client."""

import logging
from unittest import mock

import pytest
from google.cloud.spanner_v1 import DefaultTransactionOptions

from ...harness import MOVED_ONCE, SELECT, as_plain_function, done, rows
from ...wire_faults import forget_rpcs

VARYING = "x-goog-spanner-request-id", "grpc-timeout"


@pytest.mark.parametrize("callback", ["transfer", "blind_transfer"])
def test_we_send_the_plain_clients_headers(bank, sessions, callback):
    def headers_of(call):
        forget_rpcs(bank.faults)
        call()
        return [
            (rpc.method, {key: key in VARYING or value for key, value in rpc.metadata.items()})
            for rpc in bank.wire()
            if "session" not in rpc.kinds
        ]

    callback = getattr(bank, callback)
    plain = callback if bank.is_async else as_plain_function(callback)
    with mock.patch.object(bank, "note"):
        theirs = headers_of(lambda: bank.finish(bank.database.run_in_transaction(plain)))
    assert [headers_of(lambda: bank.run(callback)) for _ in range(2)] == [theirs] * 2


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_wrapper_that_comes_later_is_still_called(bank, owner):
    bank.run(bank.transfer)
    api = bank.database.spanner_api
    target = api if owner == "instance" else type(api)
    with mock.patch.object(target, "commit", autospec=True, side_effect=target.commit) as commit:
        bank.run(bank.transfer)
    assert (commit.call_count, bank.balances()["bob"]) == (1, 20)


def test_the_clients_wire_log_still_works(bank, caplog):
    pytest.importorskip("google.api_core.client_logging")  # Without it the client has no such log.
    bank.run(bank.transfer)
    transport = type(bank.database.spanner_api.transport)
    caplog.set_level(logging.DEBUG, transport.__module__)
    with mock.patch.object(logging.getLogger("google"), "propagate", True):
        bank.run(bank.transfer)
    assert [each for each in caplog.messages if "Sending request" in each and "/Commit" in each]


def test_a_results_metadata_is_the_clients_own(threads_bank):
    def callback(txn):
        list(result := txn.execute_sql("SELECT 1 AS one"))
        return result.metadata, txn._transaction_id

    metadata, transaction_id = threads_bank.run(callback)
    assert (metadata.row_type.fields[0].name, metadata.transaction.id) == ("one", transaction_id)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"isolation_level": "SERIALIZABLE"},
        {"read_lock_mode": 1, "exclude_txn_from_change_streams": True},
    ],
)
@pytest.mark.parametrize("default", [{}, {"isolation_level": 2, "read_lock_mode": 2}])
def test_a_transaction_begins_as_the_plain_clients_does(bank, spanner_emulator, default, options):
    async def callback(txn):
        await rows(txn.execute_sql(SELECT))

    connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
    defaults = DefaultTransactionOptions(**default)
    bank.database = connect(bank.direct, via=bank.faults.host, default_transaction_options=defaults)
    plain = callback if bank.is_async else as_plain_function(callback)
    bank.finish(bank.database.run_in_transaction(plain, **options))
    bank.run(callback, **options)
    theirs, ours = bank.wire("begin")
    assert ours.begins == theirs.begins


@pytest.mark.parametrize("then", ["begin", "commit"])
def test_a_query_that_is_never_sent_leaves_no_placeholder_behind(bank, then):
    async def callback(txn):
        await done(txn.execute_sql(SELECT))
        if then == "begin":
            await done(txn.begin())
        await bank.blind_transfer(txn)

    bank.run(callback)
    assert bank.balances() == MOVED_ONCE


@pytest.mark.with_tables
def test_our_own_read_is_unary_and_the_users_is_still_a_stream(bank):
    bank.once("k", bank.transfer, idempotency_fingerprint=1)
    reads = [(rpc.request.table, rpc.method) for rpc in bank.wire("read")]
    assert reads == [("spanner_retry_keys", "Read"), ("Accounts", "StreamingRead")]
