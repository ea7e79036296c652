import logging
import traceback
from datetime import timedelta

import pytest
from google.api_core import exceptions as api
from google.cloud import spanner_v1
from google.cloud.spanner_v1._async.transaction import Transaction as AsyncTransaction
from google.cloud.spanner_v1.transaction import Transaction

from spanner_retry import (
    RetriesExhausted,
    RetryPolicy,
    TransactionUsageError,
    current_attempt,
    run_with_retry,
)
from spanner_retry.testing import Emulator

from .. import wire_faults as wire
from ..harness import (
    DDL,
    DEBIT,
    MOVED_ONCE,
    SELECT,
    UNTOUCHED,
    Bank,
    Fixed,
    done,
    rows,
    set_balance,
)
from ..wire_faults import forget_rpcs, inject


def test_the_callback_gets_the_clients_own_transaction_and_the_arguments(bank):
    async def callback(txn, first, *, database, fn):
        await done(txn.execute_update(DEBIT))
        return txn, first, database, fn

    txn, *arguments = bank.run(callback, 1, database=2, fn=3)

    assert type(txn) is (AsyncTransaction if bank.is_async else Transaction)
    assert txn.committed is not None
    assert arguments == [1, 2, 3]


def test_a_callback_that_does_nothing_returns_its_value(bank):
    assert bank.run(lambda txn: bank.note() or 7) == 7
    assert bank.receipts == [1]
    assert not bank.wire("begin")


@pytest.mark.parametrize("at", ["begin", "commit"])
def test_max_attempts_is_the_number_of_transactions_on_the_wire(bank, sessions, at):
    bank.faults.abort(at, times=None)

    with pytest.raises(RetriesExhausted) as caught:
        bank.run(bank.blind_transfer, policy=RetryPolicy(max_attempts=3))

    assert len(bank.wire("begin")) == 3
    assert (caught.value.reason, caught.value.attempts) == ("attempts", 3)
    assert type(caught.value.__cause__) is api.Aborted


def test_a_retry_keeps_its_lock_priority(bank, sessions):
    bank.faults.abort("commit")

    async def callback(txn):
        if current_attempt().number == 2:
            bank.faults.abort("begin")  # This attempt never gets an id of its own.
        await bank.transfer(txn)

    bank.run(callback)

    first_id = bank.wire("commit")[0].transaction_id
    named = [
        rpc.begins.read_write.multiplexed_session_previous_transaction_id
        for rpc in bank.wire("begin")
    ]
    assert named == ([b"", first_id, first_id] if sessions == "multiplexed" else [b""] * 3)
    assert len({rpc.request.session for rpc in bank.wire("begin")}) == 1


def test_every_client_option_reaches_every_attempt(bank):
    options = spanner_v1.TransactionOptions
    bank.faults.abort()

    bank.run(
        bank.transfer,
        transaction_tag="pay",
        isolation_level=options.IsolationLevel.SERIALIZABLE,
        read_lock_mode=options.ReadWrite.ReadLockMode.PESSIMISTIC,
        exclude_txn_from_change_streams=True,
        max_commit_delay=timedelta(milliseconds=7),
        commit_request_options={"priority": spanner_v1.RequestOptions.Priority.PRIORITY_LOW},
        client_context={"secure_context": {"who": "me"}},
    )

    assert len(bank.wire("begin")) == len(bank.wire("commit")) == 2
    for begin, commit in zip(bank.wire("begin"), bank.wire("commit"), strict=True):
        assert begin.begins.isolation_level == options.IsolationLevel.SERIALIZABLE
        assert begin.begins.read_write.read_lock_mode == options.ReadWrite.ReadLockMode.PESSIMISTIC
        assert begin.begins.exclude_txn_from_change_streams
        assert commit.request.max_commit_delay == timedelta(milliseconds=7)
        assert commit.request.request_options.priority.name == "PRIORITY_LOW"
        for rpc in begin, commit:
            assert rpc.request.request_options.transaction_tag == "pay"
            assert rpc.request.request_options.client_context.secure_context["who"] == "me"


def test_commit_stats_are_logged(bank, caplog):
    def with_stats(rpc):
        reply = spanner_v1.CommitResponse.deserialize(*rpc.forward())
        reply.commit_stats = {"mutation_count": 4}
        yield spanner_v1.CommitResponse.serialize(reply)

    inject(bank.faults, "commit", with_stats)
    bank.database.log_commit_stats = True

    bank.run(bank.transfer)

    assert bank.wire("commit")[0].request.return_commit_stats
    assert [record.commit_stats.mutation_count for record in caplog.records] == [4]


def test_timeout_secs_sets_the_deadline(bank):
    remaining = bank.run(lambda txn: current_attempt().remaining, timeout_secs=500)
    assert 400 < remaining <= 500


def test_timeout_secs_of_zero_means_one_attempt(bank):
    bank.faults.abort()
    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, timeout_secs=0)
    assert bank.run(bank.transfer, timeout_secs=0) == "moved"
    assert bank.attempts == [1, 1]


def test_an_absurd_timeout_still_works(bank):
    assert bank.run(bank.transfer, timeout_secs=1e300) == "moved"


@pytest.mark.parametrize(
    ("inject", "options"),
    [
        (lambda faults: faults.abort(retry_delay=0.2), {}),
        (lambda faults: faults.abort(retry_delay=0.2), {"default_retry_delay": 5}),
        (lambda faults: wire.abort_with_details(faults, 0.2), {}),
        (lambda faults: wire.abort_in_batch_status(faults, 0.2), {}),
        (lambda faults: faults.abort(), {"default_retry_delay": 0.2}),
    ],
    ids=["trailer", "trailer over default", "details", "batch status", "default"],
)
def test_the_servers_delay_is_a_floor_under_the_jitter(bank, caplog, inject, options):
    caplog.set_level(logging.INFO, "spanner_retry")
    inject(bank.faults)

    bank.run(bank.transfer, policy=RetryPolicy(backoff=Fixed(0.01)), **options)

    assert [record.delay for record in caplog.records] == [pytest.approx(0.21)]
    assert bank.elapsed >= 0.21


def test_no_sleep_starts_that_would_end_past_the_deadline(bank):
    bank.faults.abort(retry_delay=100)
    with pytest.raises(RetriesExhausted) as caught:
        bank.run(bank.transfer)
    assert caught.value.reason == "deadline"
    assert caught.value.elapsed < 15


class Odd(BaseException):
    pass


@pytest.mark.parametrize(
    "error",
    [ValueError("x"), api.NotFound("x"), api.ServiceUnavailable("x"), TimeoutError(), Odd()],
    ids=repr,
)
@pytest.mark.parametrize("rollback", ["works", "fails", "is unavailable"])
def test_the_callbacks_error_comes_out_unchanged_after_a_rollback(bank, error, rollback):
    if rollback != "works":
        bank.faults.fail(
            "INTERNAL" if rollback == "fails" else "UNAVAILABLE", "rollback", times=None
        )

    async def callback(txn):
        await bank.transfer(txn)
        raise error

    with pytest.raises(type(error)) as caught:
        bank.run(callback)

    assert caught.value is error
    assert len(bank.wire("rollback")) == (3 if rollback == "is unavailable" else 1)
    assert (bank.attempts, bank.receipts, bank.balances()) == ([1], [], UNTOUCHED)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, StopIteration, GeneratorExit])
def test_pythons_special_errors_come_out_unchanged_too(threads_bank, kind):
    error = kind()

    def callback(txn):
        txn.execute_update(DEBIT)
        raise error

    with pytest.raises(kind) as caught:
        threads_bank.run(callback)

    assert caught.value is error
    assert len(threads_bank.wire("rollback")) == 1


def test_a_real_permanent_error_is_not_retried(bank):
    def callback(txn):
        bank.note()
        txn.insert("Accounts", ["Id", "Balance"], [["bob", 1]])

    with pytest.raises(api.AlreadyExists):
        bank.run(callback)
    assert (bank.attempts, bank.receipts) == ([1], [])


@pytest.mark.parametrize("name", ["policy", "transaction_tag", "timeout_secs"])
def test_a_reserved_keyword_that_the_callback_takes_is_refused(bank, name):
    def callback(txn, policy=None, *, transaction_tag=None, timeout_secs=None):
        return "ran"

    with pytest.raises(TransactionUsageError, match=name):
        bank.run(callback, **{name: None})
    assert not bank.wire()
    assert bank.run(callback, max_commit_delay=None) == "ran"


def test_the_second_commit_that_a_precommit_token_asks_for_is_the_real_one(bank, sessions):
    wire.ask_for_second_commit(bank.faults)
    bank.faults.abort()
    wire.ask_for_second_commit(bank.faults)

    def callback(txn):
        if current_attempt().number == 2:
            inject(bank.faults, "commit", lambda rpc: rpc.forward(bank.wire("commit")[-2].request))
        bank.note()
        set_balance(txn, "alice", 90)
        set_balance(txn, "bob", 10)

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)


class TestPostgreSQL:
    @pytest.fixture
    def spanner_dialect(self):
        return "postgresql"

    @pytest.fixture
    def spanner_ddl(self):
        return "CREATE TABLE accounts (id varchar PRIMARY KEY, balance bigint NOT NULL);"

    def test_retries_work(self, bank):
        bank.faults.abort("dml")
        bank.faults.abort("commit")

        assert bank.run(bank.transfer) == "moved"
        assert (bank.receipts, bank.balances()) == ([3], MOVED_ONCE)


def hammer(bank, workers, each):
    async def increment(txn):
        bank.note()
        [[balance]] = await rows(txn.execute_sql(SELECT))
        set_balance(txn, "alice", balance + 1)

    async def worker():
        for _ in range(each):
            await done(bank.call(increment))

    assert bank.together(*[worker] * workers) == [None] * workers
    assert bank.balances()["alice"] == 100 + workers * each
    assert len(bank.receipts) == workers * each
    assert len(bank.attempts) > workers * each


@pytest.mark.long
def test_16_workers_on_one_row_lose_no_update_and_repeat_no_hook(bank):
    hammer(bank, 16, 10)


@pytest.mark.long
def test_workers_lose_no_update_under_the_emulators_own_fault_injection():
    with Emulator("--enable_fault_injection") as emulator:
        database = emulator.create_database(DDL)
        run_with_retry(
            database, lambda txn: txn.insert("Accounts", ["Id", "Balance"], [["alice", 100]])
        )
        bank = Bank(database, database, None, None)
        hammer(bank, 16, 15)

        assert any(bank.run(_touch) > 1 for _ in range(500)), "it aborted nothing by itself"


def _touch(txn):
    set_balance(txn, "alice", 0)
    return current_attempt().number


def test_the_cause_of_giving_up_keeps_its_traceback(unit, clock):
    def callback(txn):
        if current_attempt().number == 1:
            raise api.Aborted("Try again")
        clock.now += 1000

    with pytest.raises(RetriesExhausted) as caught:
        unit.run(callback)
    assert "callback" in [
        each.name for each in traceback.extract_tb(caught.value.__cause__.__traceback__)
    ]


def test_a_call_that_kept_losing_shows_the_hint_for_its_column(bank):
    conflict = "due to conflict on keys in range [[7], [7]), column Balance in table Accounts."
    bank.faults.abort(message=f"It was wounded by a higher priority transaction {conflict}")
    with pytest.raises(RetriesExhausted, match="=exclusive} SELECT Balance FROM Accounts WHERE"):
        bank.run(bank.transfer, policy=RetryPolicy(max_attempts=1))


@pytest.mark.parametrize("sessions", ["pooled"], indirect=True)
def test_a_session_that_has_been_idle_for_hours_is_checked_first(sessions, threads_bank):
    bank = threads_bank
    bank.run(bank.transfer), forget_rpcs(bank.faults), bank.run(bank.transfer)
    assert bank.wire("session") == []
    [session] = bank.database._pool._sessions.queue
    session._last_use_time -= timedelta(hours=3)
    bank.run(bank.transfer)
    assert [rpc.method for rpc in bank.wire("session")] == ["GetSession"]
