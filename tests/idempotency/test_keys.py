import asyncio
import contextlib
import dataclasses
import hashlib
import pickle
from datetime import timedelta
from decimal import Decimal
from random import Random
from unittest import mock
from uuid import UUID

import pydantic
import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import KeySet, TransactionOptions

from spanner_retry import (
    RetriesExhausted,
    RetryPolicy,
    TransactionUsageError,
    deadline,
    transactional,
)
from spanner_retry.idempotency import KeyReused
from spanner_retry.testing import FakeDatabase

from .. import chaos, rivals
from .. import wire_faults as wire
from ..harness import DEBIT, MOVED_ONCE, UNTOUCHED, decorated, done
from ..wire_faults import forget_rpcs, inject

pytestmark = pytest.mark.with_tables


@pytest.fixture
def pay(bank):
    async def pay(txn, order, result="paid"):
        await bank.transfer(txn)
        return result

    return pay


def stored(bank, columns="key_hash"):
    return bank.table(f"SELECT {columns} FROM spanner_retry_keys")


@pytest.mark.parametrize("spanner_dialect", ["googlesql", "postgresql"])
def test_a_duplicate_gets_the_result_and_runs_nothing(bank, pay):
    result = {"total": Decimal("1.50"), "lines": [("é\0", 1)]}
    bank.faults.abort()

    first, second = (bank.once("order-1", pay, 1, result) for _ in range(2))

    assert (first is result, repr(second)) == (True, repr(result))
    assert (bank.attempts, bank.receipts, bank.balances()) == ([1, 2], [2], MOVED_ONCE)
    assert stored(bank, "key_hash, result") == [
        [
            hashlib.sha256(b"order-1").hexdigest(),
            '{"total":{"$decimal":"1.50"},"lines":[{"$tuple":["é\\u0000",1]}]}',
        ]
    ]


def test_a_key_costs_one_rpc_and_its_commit_is_settled(bank, sessions, pay):
    bank.run(lambda txn: None)
    counts = []
    for call in lambda: bank.run(pay, 1), lambda: bank.once("k", pay, 1):
        forget_rpcs(bank.faults)
        call()
        counts.append(len(bank.wire()))
    assert counts == [5, 6]

    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    assert bank.once("other", pay, 1) == "paid"


def test_a_call_that_fails_leaves_the_key_free(bank, pay):
    def decline(txn, order):
        raise LookupError

    with pytest.raises(LookupError):
        bank.once("k", decline, 1)
    assert (bank.once("k", pay, 2), bank.balances()) == ("paid", MOVED_ONCE)


def test_another_request_under_the_same_key_is_refused(bank, pay):
    def refund(txn, order):
        pytest.fail("it ran")

    bank.once("k", pay, 1)
    for callback, order in *[(pay, other) for other in range(2, 8)], (refund, 1):
        with pytest.raises(KeyReused, match=r"earlier call .* did commit") as caught:
            bank.once("k", callback, order, policy=RetryPolicy(retry_on=Exception))
    assert bank.balances() == MOVED_ONCE
    assert type(pickle.loads(pickle.dumps(caught.value))) is KeyReused


@pytest.mark.parametrize("level", ["SERIALIZABLE", "REPEATABLE_READ"])
def test_of_concurrent_calls_one_commits_and_all_get_its_result(bank, level):
    def callback(txn, order):
        bank.note()
        txn.insert("Ledger", ["Id"], [[f"{len(bank.attempts)}"]])
        return len(bank.attempts)

    async def submit():
        isolation = TransactionOptions.IsolationLevel[level]
        return await done(bank.call_once("k", callback, 1, isolation_level=isolation))

    results = bank.together(*[submit] * 8)
    [[winner]] = bank.table("SELECT Id FROM Ledger")
    assert (results, len(bank.receipts)) == ([int(winner)] * 8, 1)


@pytest.mark.parametrize("users_row", ["is new", "collides too", "is gone"])
def test_a_key_that_collides_at_commit_reruns_the_attempt(bank, users_row):
    """As under repeatable read, where the read can be older than a rival's commit."""

    def callback(txn, users_row):
        bank.note()
        row = "same" if users_row == "collides too" else f"{len(bank.attempts)}"
        if users_row == "is gone":
            txn.update("Accounts", ["Id", "Balance"], [["bob", 1]])
            txn.delete("Accounts", KeySet([["bob"]]))
        txn.insert("Ledger", ["Id"], [[row]])
        return len(bank.attempts)

    def read_too_early(rpc):
        rpc.request.key_set.keys[0] = ["no such key"]
        return rpc.forward(rpc.request)

    bank.once("k", callback, users_row)
    inject(bank.faults, "read", read_too_early)

    assert bank.once("k", callback, users_row) == 1
    assert (len(bank.attempts), bank.receipts, len(bank.table("SELECT Id FROM Ledger"))) == (
        2,
        [1],
        1,
    )


@pytest.mark.parametrize("refusal", ["ALREADY_EXISTS", "FAILED_PRECONDITION"])
def test_if_a_refused_commits_key_cannot_be_read_only_a_collision_is_rerun(bank, pay, refusal):
    def refuse(rpc):
        rpc.roll_back()
        bank.faults.fail("PERMISSION_DENIED", "read")
        rpc.fail(refusal)

    inject(bank.faults, "commit", refuse)
    if refusal == "ALREADY_EXISTS":
        assert (bank.once("k", pay, 1), bank.receipts) == ("paid", [2])
    else:
        with pytest.raises(api.FailedPrecondition) as raised:
            bank.once("k", pay, 1)
        assert "Call again with the same key" in raised.value.__notes__[0]


def test_a_collision_on_the_last_attempt_has_spanners_error_as_its_cause(bank, pay):
    def refuse(rpc):
        rpc.roll_back()
        bank.faults.fail("PERMISSION_DENIED", "read")
        rpc.fail("ALREADY_EXISTS", "Spanner's own words")

    inject(bank.faults, "commit", refuse)
    with pytest.raises(RetriesExhausted) as raised:
        bank.once("k", pay, 1, policy=RetryPolicy(max_attempts=1))
    assert raised.value.__cause__.message.startswith("Spanner's own words")


def test_a_collision_of_the_users_own_comes_out(bank):
    with pytest.raises(api.AlreadyExists):
        bank.once(
            "k",
            lambda txn, n: bank.note() or txn.insert("Accounts", ["Id", "Balance"], [["bob", n]]),
            1,
        )
    assert (bank.attempts, stored(bank)) == ([1], [])


def test_keys_are_compared_as_text(unit):
    uuid = UUID(int=7)
    for key in 7, "7", uuid, str(uuid):
        unit.once(key, lambda txn, n: unit.note(), 1)
    assert len(unit.attempts) == 2


@pytest.mark.parametrize("key", [None, "", " ", True, 1.0, b"k", ("a", 1)], ids=repr)
def test_a_bad_key_is_refused_before_anything_is_sent(threads_bank, key):
    with pytest.raises(TransactionUsageError, match="must be a str, a UUID or an int"):
        threads_bank.once(key, lambda txn, n: n, 1)
    assert threads_bank.wire() == []


def test_what_cannot_be_fingerprinted_needs_a_fingerprint(bank, pay):
    for callback, args in (pay, [object()]), (bank.transfer, []), (lambda txn: bank.note(), []):
        with pytest.raises(TransactionUsageError, match="idempotency_fingerprint="):
            bank.once("k", callback, *args)
    assert bank.wire() == []

    assert bank.once("k", pay, object(), idempotency_fingerprint={"order": 1}) == "paid"
    assert bank.once("k", bank.transfer, idempotency_fingerprint={"order": 1}) == "paid"
    with pytest.raises(KeyReused):
        bank.once("k", pay, object(), idempotency_fingerprint={"order": 2})


class Receipt(pydantic.BaseModel):
    total: int


def test_a_result_that_cannot_be_stored_commits_nothing(bank, pay):
    with pytest.raises(TransactionUsageError, match=r"result\[0\] is a Receipt.*Annotate"):
        bank.once("k", pay, 1, [Receipt(total=1)])
    assert (bank.wire("commit"), bank.balances()) == ([], UNTOUCHED)


def test_what_a_callback_returns_after_an_abort_is_not_judged(bank):
    async def callback(txn, order):
        try:
            return await bank.transfer(txn)
        except api.Aborted as error:
            return error

    bank.faults.abort("dml")
    assert bank.once("k", callback, 1) == "moved"


def test_a_result_of_the_largest_size_is_stored(threads_bank):
    largest = "é" * (2**19 - 1)
    for _ in range(2):
        assert threads_bank.once("k", lambda txn, text: text, largest) == largest


@pytest.mark.parametrize("retention", [None, 3600, timedelta(days=36_500)])
def test_a_key_expires_after_its_retention(threads_bank, retention):
    threads_bank.once("k", lambda txn, n: n, 1, idempotency_retention=retention)
    [[expires, written]] = stored(threads_bank, "expires_at, written_at")
    expected = {None: timedelta(days=7), 3600: timedelta(hours=1)}.get(retention, retention)
    assert abs(expires - written - expected) < timedelta(seconds=5)


def test_a_key_is_written_in_the_current_format_whatever_it_holds(threads_bank):
    def echo(txn, value):
        return value

    threads_bank.once("a", echo, "plain", idempotency_fingerprint=1)
    threads_bank.once("b", echo, {1}, idempotency_fingerprint=1)
    threads_bank.once("c", echo, "named")
    formats = dict(stored(threads_bank, "result, format_version"))
    assert formats == {'"plain"': 4, '{"$set":[1]}': 4, '"named"': 4}


def test_a_key_counts_for_as_long_as_its_row_is_there(threads_bank):
    for _ in range(2):
        threads_bank.once("k", lambda txn, n: threads_bank.note(), 1, idempotency_retention=1e-6)
    assert threads_bank.attempts == [1]


@pytest.mark.parametrize(
    ("change", "advice"),
    [("format_version = 9", "Upgrade"), ('result = \'{"$import":"os"}\'', "Repair")],
)
def test_a_row_that_cannot_be_read_runs_nothing(threads_bank, change, advice):
    bank, callback = threads_bank, lambda txn, n: threads_bank.note()
    bank.once("k", callback, 1)
    bank.run(lambda txn: txn.execute_update(f"UPDATE spanner_retry_keys SET {change} WHERE true"))
    with pytest.raises(TransactionUsageError, match=f"did commit.*{advice}"):
        bank.once("k", callback, 1)
    assert bank.attempts == [1]


class TestTheDecorator:
    def test_the_key_and_fingerprint_are_functions_of_the_arguments(self, unit):
        class Shop:
            @decorated(unit, unit.database, idempotency_key=lambda self, order, memo="": order)
            async def pay(self, txn, order, memo=""):
                return unit.note() or memo

            @decorated(
                unit,
                unit.database,
                idempotency_key=lambda self, order, request: order,
                idempotency_fingerprint=lambda self, order, request: order,
            )
            async def ship(self, txn, order, request):
                return unit.note() or order

        assert unit.finish(Shop().pay(1, "a")) == unit.finish(Shop().pay(memo="a", order=1)) == "a"
        with pytest.raises(KeyReused):
            unit.finish(Shop().pay(1, "b"))
        assert [unit.finish(Shop().ship(2, object())) for _ in range(2)] == [2, 2]
        assert unit.receipts == [1, 1]

    @pytest.mark.parametrize(
        "options",
        [
            {"idempotency_key": "one for every call"},
            {"idempotency_fingerprint": str},
            {"idempotency_retention": 60},
            {"idempotency_key": str, "idempotency_fingerprint": 1},
            {"idempotency_key": str, "idempotency_retention": 0},
            {"idempotency_key": str, "idempotency_retention": 1e30},
            {"idempotency_key": str, "idempotency_retention": timedelta(days=36_501)},
        ],
    )
    def test_mistakes_show_at_decoration(self, options):
        with pytest.raises((TransactionUsageError, ValueError), match="idempotency_"):
            transactional(None, **options)


class TestJoined:
    @pytest.fixture
    def inner(self, bank):
        @decorated(bank, bank.database, join=True, idempotency_key=lambda order, *rest: order)
        async def inner(txn, order, *rest):
            await bank.transfer(txn)
            return [order]

        return inner

    def test_the_key_belongs_to_the_outer_transaction(self, bank, inner, caplog):
        async def outer(txn, row, fail=False):
            txn.insert("Ledger", ["Id"], [[row]])
            results = [await done(inner(1)), await done(inner(1))]
            assert not fail
            return results

        with pytest.raises(AssertionError):
            bank.run(outer, "never", fail=True)
        assert stored(bank) == []
        wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
        assert bank.run(outer, "a") == [[1], [1]]
        caplog.clear()
        assert (bank.run(outer, "b"), bank.finish(inner(1))) == ([[1], [1]], [1])

        assert (bank.receipts, bank.balances(), caplog.records) == ([1], MOVED_ONCE, [])
        assert bank.table("SELECT Id FROM Ledger ORDER BY Id") == [["a"], ["b"]]

    def test_one_key_joined_twice_at_the_same_time_runs_once(self, asyncio_bank):
        @decorated(asyncio_bank, asyncio_bank.database, join=True, idempotency_key=str)
        async def inner(txn, order):
            return await asyncio_bank.transfer(txn)

        assert asyncio_bank.run(lambda txn: asyncio.gather(inner(1), inner(1))) == ["moved"] * 2
        assert asyncio_bank.balances() == MOVED_ONCE

    @pytest.mark.parametrize("failure", ["its read", "its function"])
    def test_a_waiting_duplicate_hears_at_once_that_the_first_failed(self, asyncio_bank, failure):
        bank = asyncio_bank

        @decorated(bank, bank.database, join=True, idempotency_key=str)
        async def inner(txn, order):
            await bank.transfer(txn)
            raise LookupError

        async def outer(txn):
            await txn.execute_update(DEBIT)
            if failure == "its read":
                bank.faults.fail("PERMISSION_DENIED", "read")
            async with asyncio.timeout(5):
                await asyncio.gather(inner(1), inner(1), return_exceptions=True)
            bank.seen.append("both ended")

        with pytest.raises(TransactionUsageError, match="earlier function with this"):
            bank.run(outer)
        assert (bank.seen, bank.balances()) == (["both ended"], UNTOUCHED)

    def test_one_key_joined_twice_for_different_requests_is_refused(self, bank, inner):
        async def outer(txn):
            await done(inner(1))
            with contextlib.suppress(KeyReused):
                await done(inner(1, "another"))

        with pytest.raises(KeyReused):
            bank.run(outer)
        assert bank.balances() == UNTOUCHED

    def test_a_key_used_inside_a_function_with_that_key_is_refused(self, bank, inner):
        with pytest.raises(TransactionUsageError, match="its own caller is still using"):
            bank.once(1, lambda txn, order: inner(order), 1)


def test_the_fake_keeps_keys_in_memory(unit):
    unit.database = FakeDatabase(aborts=1)
    assert [unit.once("k", lambda txn, n: unit.note() or [n], 1) for _ in range(2)] == [[1], [1]]
    unit.database = FakeDatabase()
    unit.once("k", lambda txn, n: unit.note(), 2)
    assert (unit.attempts, unit.receipts) == ([1, 2, 1], [2, 1])


def test_a_mock_is_called_without_our_keywords(unit):
    unit.database = mock.MagicMock()
    unit.once("k", print, 1, idempotency_retention=60)
    unit.database.run_in_transaction.assert_called_once_with(print, 1)


@pytest.mark.long
def test_processes_that_are_killed_apply_each_key_once(threads_bank):
    chaos.unleash(threads_bank.faults, Random(4))
    assert rivals.compete(threads_bank.direct, threads_bank.faults.host, keys=20, kill_every=12) > 0


@pytest.mark.parametrize("joins", [False, True])
def test_fingerprinting_stops_at_the_deadline(unit, clock, joins):
    @dataclasses.dataclass
    class Slow:
        text: str

        def __getattribute__(self, name):
            clock.now += name == "text"
            return super().__getattribute__(name)

    @decorated(unit, unit.database, join=True, idempotency_key=lambda items: "import")
    async def import_all(txn, items):
        unit.receipts.append("ran")

    began, items = clock.now, [Slow("x" * 20_000) for _ in range(1000)]
    with pytest.raises(RetriesExhausted, match="deadline"), deadline(5):
        unit.run(lambda txn: import_all(items)) if joins else unit.finish(import_all(items))
    assert (clock.now - began, unit.receipts) == (5, [])
