"""What Spanner expects of a client: precommit tokens, request ids, and an explicit begin."""

import ast
import contextlib

import pytest
from google.api_core import exceptions as api

from spanner_retry._core.client.classes import PRIVATE_NAMES

from ... import wire_faults as wire
from ...harness import CREDIT, DEBIT, MOVED_ONCE, ROOT, SELECT, done, rows


async def read_one_row(txn):
    stream = await done(txn.execute_sql(f"{DEBIT} THEN RETURN Balance"))
    await anext(aiter(stream)) if hasattr(stream, "__aiter__") else next(iter(stream))


async def fail(txn):
    with contextlib.suppress(api.InvalidArgument):
        await rows(txn.execute_sql("SELECT nonsense"))


LAST_STEPS = {
    "a query": lambda txn: rows(txn.execute_sql(SELECT)),
    "dml": lambda txn: done(txn.execute_update(DEBIT)),
    "a batch": lambda txn: done(txn.batch_update([DEBIT, CREDIT])),
    "a stream that we drain": read_one_row,
    "only mutations": lambda txn: done(None),
    "a begin by hand": lambda txn: done(txn.begin()),
    "a failed statement": fail,
}


@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
@pytest.mark.parametrize("step", LAST_STEPS)
def test_commit_carries_the_newest_precommit_token(bank, sessions, step):
    issued = wire.add_precommit_tokens(bank.faults)

    async def callback(txn):
        await LAST_STEPS[step](txn)
        await bank.blind_transfer(txn)

    bank.run(callback)

    [commit] = bank.wire("commit")
    assert commit.request.precommit_token.precommit_token == b"token %d" % issued[-1]
    assert bank.balances() == MOVED_ONCE
    asked = [rpc for rpc in bank.wire("query") if getattr(rpc.request, "sql", "") == "SELECT 1"]
    assert len(asked) == (step in ("a begin by hand", "a failed statement"))


@pytest.mark.parametrize("at", ["begin", "read", "dml", "commit", "rollback"])
def test_a_resend_raises_the_attempt_number_of_its_request_id(bank, at):
    bank.faults.fail("UNAVAILABLE", at, times=2)

    async def callback(txn):
        await (bank.blind_transfer if at == "begin" else bank.transfer)(txn)
        if at == "rollback":
            raise KeyError

    with contextlib.suppress(KeyError):
        bank.run(callback)

    ids = [rpc.metadata["x-goog-spanner-request-id"] for rpc in bank.wire(at)[:3]]
    request, _, first = ids[0].rpartition(".")
    assert ids == [f"{request}.{int(first) + resends}" for resends in range(3)]


def test_a_resumed_stream_raises_the_attempt_number_of_its_request_id(bank):
    bank.faults.fail("UNAVAILABLE", "query")
    wire.stream_row_by_row(bank.faults, wire.once_at(1, "UNAVAILABLE"))

    async def callback(txn):
        return await rows(txn.execute_sql("SELECT 1, 2"))

    assert bank.run(callback) == [[1, 2]]

    ids = [rpc.metadata["x-goog-spanner-request-id"].rpartition(".") for rpc in bank.wire("query")]
    assert [attempt for _, _, attempt in ids] == ["1", "2", "3"]
    assert len({request for request, _, _ in ids}) == 1


@pytest.mark.parametrize("first", ["a query", "dml", "a batch"])
def test_an_invalidated_inline_begin_is_rerun_with_an_explicit_one(bank, sessions, first):
    bank.faults.fail("CANCELLED", "begin", message="It was invalidated by a later transaction")

    async def callback(txn):
        await LAST_STEPS[first](txn)
        await bank.blind_transfer(txn)

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert [rpc.method == "BeginTransaction" for rpc in bank.wire("begin")] == [False, True]


def test_every_private_name_that_the_adapter_uses_is_checked():
    used = {
        node.attr
        for path in (ROOT / "spanner_retry/_core/client").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if ast.unparse(node.value) != "self"
    }
    set_but_not_needed = {
        "_cloud_region",
        "_instance",
        "_make_value_pb",  # Without it, the client builds the mutation.
        "_statement_result_details_list",  # Of a scoped_session's own connection.
        "_wait_for_transaction_begin",
        "_transaction_begin_event",
    }
    checked = {name for names in PRIVATE_NAMES.values() for name in names}
    inherited = {"_batch_mode"}
    assert used - set_but_not_needed - {"_fields"} == checked - inherited
