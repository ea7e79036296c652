"""Whatever a callback does with a failure, a part of it never commits alone."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import KeySet

from spanner_retry import RetriesExhausted, RetryPolicy, TransactionUsageError, current_attempt

from ... import wire_faults as wire
from ...harness import (
    CREDIT,
    DEBIT,
    DUPLICATE,
    MOVED_ONCE,
    SELECT,
    UNTOUCHED,
    done,
    rows,
    set_balance,
)
from ...wire_faults import inject


def swallow(error):
    pass


def rewrap(error):
    raise RuntimeError("payment failed") from error


def group(error):
    raise ExceptionGroup("several", [error, ValueError()])


@pytest.mark.parametrize("handle", [swallow, rewrap, group])
@pytest.mark.parametrize("position", ["first statement", "later statement"])
@pytest.mark.parametrize("credit", ["mutation", "dml"])
def test_an_attempt_that_saw_an_abort_is_retried(bank, sessions, handle, position, credit):
    bank.faults.abort("dml")

    async def callback(txn):
        bank.note()
        if position == "later statement":
            await rows(txn.execute_sql(SELECT))
        try:
            await done(txn.execute_update(DEBIT))
        except api.Aborted as error:
            handle(error)
        if credit == "dml":
            await done(txn.execute_update(CREDIT))
        else:
            set_balance(txn, "bob", 10)

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert len(bank.wire("commit")) == 1
    assert len(bank.wire("begin")) == 2


def test_an_abort_in_a_batch_status_sends_no_commit(bank):
    wire.abort_in_batch_status(bank.faults)
    bank.run(bank.transfer)
    assert (bank.receipts, len(bank.wire("commit"))) == ([2], 1)


FIRST_STATEMENTS = {
    "dml": lambda txn: done(txn.execute_update(DUPLICATE)),
    "query": lambda txn: rows(txn.execute_sql("SELECT nonsense")),
    "batch": lambda txn: done(txn.batch_update(["UPDATE nonsense"])),
}


@pytest.mark.parametrize("first", FIRST_STATEMENTS)
@pytest.mark.parametrize("then", ["query", "commit"])
def test_going_on_after_a_failed_first_statement_reruns_with_an_explicit_begin(
    bank, sessions, first, then
):
    bank.faults.fail("INVALID_ARGUMENT", "query" if first == "query" else "dml", times=2)

    async def callback(txn):
        with contextlib.suppress(api.InvalidArgument):
            await FIRST_STATEMENTS[first](txn)
        if then == "query":
            await rows(txn.execute_sql(SELECT))
        await bank.blind_transfer(txn)

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert [rpc.method == "BeginTransaction" for rpc in bank.wire("begin")] == [False, True]


@pytest.mark.parametrize("before", [[], [DEBIT]], ids=["first", "second"])
@pytest.mark.parametrize("then", ["returns", "goes on", "raises"])
def test_a_batch_that_fails_reports_its_status_and_never_commits(bank, before, then):
    async def callback(txn):
        status, counts = await done(txn.batch_update(iter([*before, "UPDATE Nowhere SET x = 1"])))
        assert (status.code, counts) == (3, [1] * len(before))  # INVALID_ARGUMENT
        if then == "raises":
            raise LookupError
        if then == "goes on":
            await bank.transfer(txn)

    with pytest.raises(LookupError if then == "raises" else TransactionUsageError) as caught:
        bank.run(callback)
    assert then == "raises" or isinstance(caught.value.__cause__, api.InvalidArgument)
    assert (bank.receipts, bank.balances(), bank.wire("commit")) == ([], UNTOUCHED, [])


def test_a_failed_first_statement_that_is_not_caught_comes_out_at_once(bank):
    with pytest.raises(api.AlreadyExists):
        bank.run(lambda txn: bank.note() or txn.execute_update(DUPLICATE))
    assert bank.attempts == [1]


def test_the_emulator_refuses_to_commit_after_a_caught_constraint_error(bank):
    async def callback(txn):
        await done(txn.execute_update(DEBIT))
        with contextlib.suppress(api.AlreadyExists):
            await done(txn.execute_update(DUPLICATE))

    with pytest.raises(api.AlreadyExists):
        bank.run(callback)
    assert bank.balances() == UNTOUCHED


def test_dml_with_no_answer_is_not_built_on(bank):
    bank.faults.hang("dml")

    async def callback(txn):
        bank.note()
        await rows(txn.execute_sql(SELECT))
        with contextlib.suppress(api.DeadlineExceeded):
            await done(txn.execute_update(DEBIT, timeout=0.5))
        set_balance(txn, "bob", 10)

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert len(bank.wire("rollback")) == 1


def test_swallowing_the_deadline_commits_nothing(bank):
    bank.faults.outage("dml")

    async def callback(txn):
        with contextlib.suppress(Exception):
            await done(txn.execute_update(DEBIT))
        set_balance(txn, "bob", 10)

    with pytest.raises(RetriesExhausted):
        bank.run(callback, timeout_secs=0.5)
    assert not bank.wire("commit")


def test_an_abort_built_by_hand_rolls_back_and_retries(bank):
    async def callback(txn):
        await bank.transfer(txn)
        if current_attempt().number == 1:
            raise api.Aborted("once more")

    bank.run(callback)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert len(bank.wire("rollback")) == 1


def test_the_abort_of_another_request_is_the_callbacks_own_error(bank, spanner_database):
    bank.faults.abort("begin")
    with pytest.raises(api.Aborted) as foreign:
        spanner_database.run_in_transaction(lambda txn: txn.execute_update(DEBIT), timeout_secs=0)

    async def callback(txn):
        await bank.transfer(txn)
        raise foreign.value

    with pytest.raises(api.Aborted) as caught:
        bank.run(callback)

    assert caught.value is foreign.value
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)


def test_a_resent_dml_keeps_its_sequence_number_and_a_resent_commit_its_id(bank, sessions):
    wire.fail_after_effect(bank.faults, "dml", "UNAVAILABLE")
    bank.faults.lose_commit_reply()

    bank.run(bank.transfer)

    assert bank.wire("dml")[0].request == bank.wire("dml")[1].request
    first, second = bank.wire("commit")
    assert first.request == second.request


def numbers(count):
    return f"SELECT n FROM UNNEST({list(range(count))}) AS n ORDER BY n"


@pytest.mark.parametrize("tokens", [True, False])
def test_a_resumed_stream_repeats_and_drops_no_row(bank, sessions, tokens):
    wire.stream_row_by_row(bank.faults, wire.once_at(20, "UNAVAILABLE"), tokens=tokens)

    async def callback(txn):
        bank.note()
        return await rows(txn.execute_sql(numbers(50)))

    assert bank.run(callback) == [[n] for n in range(50)]
    assert bank.attempts == [1]
    first, second = bank.wire("query")
    assert second.request.resume_token == (b"20" if tokens else b"")
    assert second.transaction_id == first.transaction_id


def test_a_stream_too_long_to_resume_is_read_again(bank):
    wire.stream_row_by_row(bank.faults, wire.once_at(590, "UNAVAILABLE"), tokens=False)

    async def callback(txn):
        with contextlib.suppress(api.ServiceUnavailable):
            return await rows(txn.execute_sql(numbers(600)))

    assert bank.run(callback) == [[n] for n in range(600)]


def test_rows_are_handed_over_before_the_stream_ends(bank):
    wire.stream_row_by_row(bank.faults, lambda rpc, index: index == 5 and rpc.wait())

    async def callback(txn):
        stream = await done(txn.execute_sql(numbers(50)))
        return await anext(aiter(stream)) if bank.is_async else next(iter(stream))

    assert bank.run(callback, timeout_secs=10) == [0]


async def debit_and_read_one_row(txn, bank):
    bank.note()
    stream = await done(txn.execute_sql(f"{DEBIT} THEN RETURN Balance"))
    await anext(aiter(stream)) if bank.is_async else next(iter(stream))
    set_balance(txn, "bob", 10)


def test_dml_whose_stream_breaks_after_its_first_row_is_not_built_on(bank):
    wire.stream_row_by_row(bank.faults, wire.once_at(1, "UNAVAILABLE"), at="dml")

    bank.run(debit_and_read_one_row, bank)

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)


def test_streams_may_be_read_in_any_order(bank, sessions):
    async def callback(txn):
        first = await done(txn.execute_sql(SELECT))
        second = await done(txn.read("Accounts", ["Balance"], KeySet([["bob"]])))
        return await rows(second), await rows(first)

    assert bank.run(callback, policy=RetryPolicy(max_attempts=1)) == ([[0]], [[100]])
    assert len(bank.wire("begin")) == 1


def test_first_statements_from_two_threads_share_one_transaction(threads_bank):
    bank = threads_bank
    bank.faults.hang("begin", seconds=0.2)

    def callback(txn):
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(lambda: list(txn.execute_sql(SELECT))) for _ in range(2)]
        return [job.result() for job in jobs]

    assert bank.run(callback) == [[[100]], [[100]]]
    assert len(bank.wire("begin")) == 1


def test_a_refusal_after_the_first_row_of_dml_comes_out_at_once(bank):
    wire.stream_row_by_row(bank.faults, wire.once_at(1, "OUT_OF_RANGE"), at="dml")

    with pytest.raises(api.OutOfRange):
        bank.run(debit_and_read_one_row, bank)
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)


def test_a_statement_in_a_finally_block_does_not_bury_ctrl_c(threads_bank):
    threads_bank.faults.abort("dml")

    def callback(txn):
        try:
            raise KeyboardInterrupt
        finally:
            txn.execute_update(DEBIT)

    with pytest.raises(KeyboardInterrupt):
        threads_bank.run(callback)
    assert len(threads_bank.wire("dml")) == 1


def test_a_call_made_while_handling_ctrl_c_still_retries(threads_bank):
    threads_bank.faults.abort("dml")
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert threads_bank.run(threads_bank.transfer) == "moved"


@pytest.mark.parametrize("sibling", ["is aborted", "goes on"])
def test_a_task_left_behind_does_not_change_how_its_callback_ended(asyncio_bank, sibling):
    bank = asyncio_bank
    bank.faults.hang("rollback", seconds=0.3)

    def late_abort(rpc):
        rpc.wait(0.1)
        rpc.fail("ABORTED")

    async def work(txn):
        with contextlib.suppress(Exception):
            await asyncio.sleep(0 if sibling == "is aborted" else 0.1)
            await txn.execute_update(CREDIT)

    async def callback(txn):
        bank.note()
        await txn.execute_update(DEBIT)
        if sibling == "is aborted":
            inject(bank.faults, "dml", late_abort)
        task = asyncio.create_task(work(txn))
        await asyncio.sleep(0.03)
        raise KeyError(task)

    with pytest.raises(KeyError):
        bank.run(callback)
    assert (bank.attempts, bank.balances()) == ([1], UNTOUCHED)
