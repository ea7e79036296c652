"""Read-only calls."""

import time
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import KeySet

from spanner_retry import (
    DatabaseUnhealthy,
    HealthMonitor,
    RetriesExhausted,
    RetryBudget,
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    after_rollback,
    current_attempt,
    deadline,
    read_with_retry,
    read_with_retry_async,
    side_effect,
    transactional,
)

from .. import wire_faults as wire
from ..harness import (
    DEBIT,
    SELECT,
    SLACK,
    UNTOUCHED,
    decorated,
    done,
    mostly_long,
    rows,
    said,
    set_balance,
)
from .test_fault_table import CASES, ROOMY

# A snapshot is never aborted, and sends nothing but reads.
FAULTS = [
    name
    for name, case in CASES.items()
    if not case.blind and not any(word in name.lower() for word in ("abort", "commit", "dml"))
    if not any(word in name for word in ("batch", "short outage", "later on"))
]


async def look(snapshot):
    [[alice]] = await rows(snapshot.execute_sql(SELECT))
    [[bob]] = await rows(snapshot.read("Accounts", ["Balance"], KeySet([["bob"]])))
    return {"alice": alice, "bob": bob}


async def alices(snapshot):
    return (await rows(snapshot.execute_sql(SELECT)))[0][0]


def read(bank, *args, **kwargs):
    return bank.finish(bank.read(*args, **kwargs))


def sent(bank):
    return [rpc.method for rpc in bank.wire() if "session" not in rpc.kinds]


def pay_alice(bank, balance):
    with bank.direct.batch() as batch:
        set_balance(batch, "alice", balance)
    return batch.committed


@pytest.mark.parametrize("name", mostly_long(FAULTS, every=3))
def test_a_read_returns_or_fails_in_time(name, bank, sessions):
    case = CASES[name]
    policy = case.policy or ROOMY

    async def callback(snapshot):
        bank.attempts.append(current_attempt().number)
        return await look(snapshot)

    case.inject(bank.faults)
    started = time.monotonic()
    if case.raises is None:
        assert read(bank, callback, policy=policy) == UNTOUCHED
    else:
        with pytest.raises(case.raises):
            read(bank, callback, policy=policy)
    assert time.monotonic() - started < policy.deadline + policy.grace + SLACK
    assert bank.attempts == list(range(1, case.attempts + 1))
    assert not {"Commit", "Rollback"} & set(sent(bank))


def test_one_query_is_one_rpc_whatever_the_policy(bank, sessions):
    policy = RetryPolicy(settle_commits=True)
    assert read(bank, alices, policy=policy) == 100
    assert sent(bank) == ["ExecuteStreamingSql"]
    assert bank.wire("query")[0].begins.read_only.strong


def test_all_reads_see_one_moment_even_if_opened_together(bank):
    async def callback(snapshot):
        first, second = [await done(snapshot.execute_sql(SELECT)) for _ in range(2)]
        before = await rows(second)
        pay_alice(bank, 7)
        return before, await rows(first), await alices(snapshot)

    policy = RetryPolicy(side_effects="off", deadline=5)
    assert read(bank, callback, policy=policy) == ([[100]], [[100]], 100)
    assert read(bank, alices) == 7


def test_a_read_honours_its_timestamp_or_staleness(bank):
    moment = pay_alice(bank, 1)
    time.sleep(0.5)
    pay_alice(bank, 2)
    assert read(bank, alices, read_timestamp=moment) == 1
    assert read(bank, alices, exact_staleness=0, read_timestamp=None) == 2
    stale = decorated(bank, bank.database, read_only=True, exact_staleness=0.25)(alices)
    bank.finish(stale())
    assert bank.wire("query")[-1].begins.read_only.exact_staleness.ToMilliseconds() == 250


def test_the_shared_deadline_the_budget_and_the_monitor_apply(bank):
    bank.faults.outage("query")
    health = HealthMonitor(window=1)
    with pytest.raises(RetriesExhausted, match="time"), deadline(0.3):
        read(bank, alices, policy=RetryPolicy(health=health))
    with pytest.raises(DatabaseUnhealthy):
        read(bank, alices, policy=RetryPolicy(health=health))
    with pytest.raises(RetriesExhausted) as caught:
        read(bank, alices, policy=RetryPolicy(budget=RetryBudget(reserve=1)))
    assert caught.value.reason == "budget"


def test_a_failed_attempt_runs_its_rollback_hooks_and_a_good_one_does_not(bank):
    undone = []

    async def callback(snapshot):
        after_rollback(undone.append, current_attempt().number)
        return await alices(snapshot)

    wire.lose_session(bank.faults, "query")
    assert (read(bank, callback), undone) == (100, [1])


def test_the_guard_is_on_and_an_interruption_gets_no_note(bank):
    with pytest.raises(SideEffectError, match="Move it out of the read-only function"):
        read(bank, lambda snapshot: side_effect(print)())

    def interrupted(snapshot):
        raise SystemExit

    with pytest.raises(SystemExit) as caught:
        read(bank, interrupted)
    assert said(caught.value) == []


WRITES = {
    "a mutation": lambda snapshot: set_balance(snapshot, "alice", 0),
    "DML": lambda snapshot: snapshot.execute_update(DEBIT),
    "a batch": lambda snapshot: snapshot.batch_update([DEBIT]),
    "DML as a query": lambda snapshot: snapshot.execute_sql(sql=DEBIT),
    "a hook": lambda snapshot: after_commit(print),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("joins", [False, True])
def test_a_write_is_refused_even_if_that_is_caught(bank, write, joins):
    @decorated(bank, bank.database, read_only=True, join=True)
    async def reader(snapshot):
        with pytest.raises(TransactionUsageError):
            await done(write(snapshot))

    async def outer(txn):
        await done(reader())

    with pytest.raises(TransactionUsageError, match=r"read-only function.*run_with_retry"):
        bank.run(outer) if joins else bank.finish(reader())
    assert bank.balances() == UNTOUCHED


def test_an_unread_stream_may_not_be_returned(bank):
    with pytest.raises(TransactionUsageError, match=r"list\(rows\)"):
        read(bank, lambda snapshot: snapshot.execute_sql(SELECT))


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"contention_key": "k"}, TransactionUsageError, "takes no `contention_key`"),
        ({"idempotency_key": str}, TransactionUsageError, "takes no `idempotency_key`"),
        ({"timeout_secs": 1}, TransactionUsageError, "policy, which has the deadline"),
        ({"exact_staleness": -1}, ValueError, "exact_staleness"),
        ({"read_timestamp": datetime(2026, 1, 1)}, ValueError, "time zone"),
        ({"read_timestamp": "today"}, TypeError, "read_timestamp"),
        ({"read_timestamp": datetime.now(UTC), "exact_staleness": 1}, ValueError, "not both"),
    ],
)
def test_options_that_do_not_fit_are_refused(unit, options, error, said):
    with pytest.raises(error, match=said):
        read(unit, alices, **options)
    with pytest.raises(error, match=said):
        transactional(unit.database, read_only=True, **options)


def test_staleness_is_only_for_reads_and_other_keywords_go_to_the_function(unit):
    with pytest.raises(TransactionUsageError, match="read_only=True"):
        transactional(unit.database, exact_staleness=1)
    assert unit.run(lambda txn, read_timestamp: read_timestamp, read_timestamp=1) == 1
    assert read(unit, lambda snapshot, transaction_tag: transaction_tag, transaction_tag=2) == 2


def test_the_rules_for_joining_with_a_read(bank):
    def joining(fn, **options):
        return decorated(bank, bank.database, join=True, **options)(fn)

    reader, writer = joining(alices, read_only=True), joining(alices)
    stale = joining(alices, read_only=True, exact_staleness=0.001)

    async def debit_then(txn, inner):
        await done(txn.execute_update(DEBIT))
        return await done(inner())

    async def only(snapshot, inner):
        return await done(inner())

    assert bank.run(debit_then, reader) == 90
    assert read(bank, only, reader) == read(bank, only, stale, exact_staleness=0.001) == 90
    with pytest.raises(TransactionUsageError, match="stale read"):
        bank.run(debit_then, stale)
    with pytest.raises(TransactionUsageError, match="may write"):
        read(bank, only, writer)
    with pytest.raises(TransactionUsageError, match="may write"):
        bank.run(debit_then, lambda: joining(only, read_only=True)(writer))
    with pytest.raises(TransactionUsageError, match="join=True"):
        bank.run(debit_then, lambda: bank.read(alices))
    assert bank.balances()["alice"] == 90


def test_a_callback_may_read_another_database(threads_bank, spanner_emulator):
    other = spanner_emulator.create_database([])

    def callback(txn):
        return read_with_retry(other, lambda snapshot: list(snapshot.execute_sql("SELECT 1")))

    assert threads_bank.run(callback) == [[1]]


def test_a_fake_database_serves_a_read(unit):
    assert read(unit, lambda snapshot, n: (snapshot, n), 1) == (unit.database.txn, 1)


@pytest.mark.parametrize("kind", [mock.MagicMock, mock.AsyncMock])
def test_a_read_calls_the_snapshot_of_a_mock(unit, kind):
    database = kind() if unit.is_async else mock.MagicMock()
    block = database.snapshot.return_value
    entered = (block.__aenter__ if unit.is_async else block.__enter__).return_value
    call = read_with_retry_async if unit.is_async else read_with_retry
    stale = {"exact_staleness": timedelta(seconds=5)}
    assert unit.finish(call(database, lambda s, n: (s, n), n=1, **stale)) == (entered, 1)
    database.snapshot.assert_called_once_with(multi_use=True, **stale)
    database.run_in_transaction.assert_not_called()


def test_an_error_of_the_server_is_the_callers(bank):
    async def callback(snapshot):
        await rows(snapshot.execute_sql("SELECT nothing"))

    with pytest.raises(api.InvalidArgument):
        read(bank, callback)


@pytest.mark.parametrize("option", ["max_staleness", "min_read_timestamp"])
def test_a_bound_for_single_reads_is_refused_with_what_to_use(unit, option):
    with pytest.raises(TransactionUsageError, match="Pass exact_staleness"):
        unit.finish(unit.read(lambda snapshot: None, **{option: 10}))
    with pytest.raises(TransactionUsageError, match="Pass exact_staleness"):
        transactional(unit.database, read_only=True, **{option: 10})
