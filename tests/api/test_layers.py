"""Composing transactions: joining, shared deadlines, the default policy and `retry_on`."""

import asyncio
import contextlib
import functools
import sys
from datetime import timedelta

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import TransactionOptions

from spanner_retry import (
    AfterCommitError,
    Health,
    HealthMonitor,
    RetriesExhausted,
    RetryBudget,
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    allow_side_effects,
    current_attempt,
    deadline,
    set_default_policy,
    side_effect,
    transactional,
)
from spanner_retry.testing import FakeDatabase

from ..harness import (
    CREDIT,
    DEBIT,
    MOVED_ONCE,
    SLACK,
    UNTOUCHED,
    Bank,
    decorated,
    done,
    set_balance,
)

Level = TransactionOptions.IsolationLevel


class Declined(Exception):
    pass


def joined(bank, **options):
    return decorated(bank, bank.database, join=True, **options)


class TestJoin:
    @pytest.fixture
    def debit(self, bank):
        @joined(bank)
        async def debit(txn, error=None):
            bank.note()
            await done(txn.execute_update(DEBIT))
            if error is not None:
                raise error
            return txn

        return debit

    def test_a_joined_function_shares_the_attempt_and_its_hooks(self, bank, debit):
        bank.faults.abort()

        async def pay(txn):
            assert await done(debit()) is txn
            await done(txn.execute_update(CREDIT))

        bank.run(pay)
        assert (bank.attempts, bank.receipts, bank.balances()) == ([1, 2], [2], MOVED_ONCE)
        assert len(bank.wire("commit")) == 2

    def test_outside_a_callback_a_joining_function_starts_its_own_transaction(self, bank, debit):
        bank.finish(debit())
        bank.run(lambda txn: after_commit(debit))
        assert (len(bank.wire("commit")), bank.balances()["alice"]) == (2, 80)

    def test_an_error_that_ends_the_callback_too_comes_out_unchanged(self, bank, debit):
        with pytest.raises(Declined):
            bank.run(lambda txn: debit(Declined()))
        assert bank.balances() == UNTOUCHED

    @pytest.mark.parametrize("error", [Declined(), asyncio.CancelledError(), StopIteration()])
    def test_a_joined_functions_error_that_is_caught_dooms_the_attempt(self, bank, debit, error):
        async def pay(txn):
            with contextlib.suppress(BaseException):
                await done(debit(error))
            await done(txn.execute_update(CREDIT))

        with pytest.raises(TransactionUsageError, match="debit joined this transaction and raised"):
            bank.run(pay)
        assert (bank.attempts, bank.receipts, bank.balances()) == ([1], [], UNTOUCHED)

    @pytest.mark.parametrize("forced", [False, True])
    def test_an_abort_that_is_caught_is_retried(self, bank, debit, forced):
        if not forced:
            bank.faults.abort("dml")

        async def pay(txn):
            with contextlib.suppress(api.Aborted):
                await done(debit(api.Aborted("again") if forced and not bank.attempts else None))
            set_balance(txn, "bob", 10)

        bank.run(pay)
        assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)

    def test_a_joined_function_that_is_still_running_dooms_the_attempt(self, asyncio_bank):
        @joined(asyncio_bank)
        async def slow(txn):
            await txn.execute_update(DEBIT)
            started.set()
            await asyncio.sleep(10)

        async def pay(txn):
            task = asyncio.create_task(slow())
            await started.wait()
            return [task]

        started = asyncio.Event()
        with pytest.raises(
            TransactionUsageError, match="slow joined this transaction, and has not"
        ):
            asyncio_bank.run(pay)
        assert asyncio_bank.balances() == UNTOUCHED

    def test_a_task_that_its_attempt_left_behind_does_not_commit_by_itself(self, asyncio_bank):
        bank, tasks = asyncio_bank, asyncio_bank.seen
        bank.faults.abort("dml")

        @joined(bank)
        async def credit(txn):
            await txn.execute_update(CREDIT)

        async def later():
            await asyncio.sleep(0.05)
            await credit()

        async def pay(txn):
            bank.seen.append(asyncio.create_task(later()))
            await asyncio.gather(txn.execute_update(DEBIT), tasks[-1])

        bank.run(pay)
        bank.finish(asyncio.wait(tasks))
        assert (type(tasks[0].exception()), bank.balances()) == (TransactionUsageError, MOVED_ONCE)

    def test_the_outer_calls_policy_and_options_apply(self, bank):
        bank.faults.abort()
        options = {"transaction_tag": "inner", "contention_key": "k", "timeout_secs": 0}
        transfer = joined(bank, **options)(bank.transfer)

        bank.run(lambda txn: transfer(), transaction_tag="outer", contention_key="k")

        assert {rpc.request.request_options.transaction_tag for rpc in bank.wire("dml")} == {
            "outer"
        }

    @pytest.mark.parametrize(
        ("outer", "inner", "fits"),
        [
            (None, Level.SERIALIZABLE, True),
            (Level.SERIALIZABLE, "SERIALIZABLE", True),
            (Level.REPEATABLE_READ, None, True),
            (None, Level.REPEATABLE_READ, False),
            (Level.REPEATABLE_READ, Level.SERIALIZABLE, False),
        ],
    )
    def test_isolation_levels_must_agree(self, bank, outer, inner, fits):
        @joined(bank, isolation_level=inner)
        async def nothing(txn):
            return "joined"

        refusal = pytest.raises(TransactionUsageError, match="nothing has isolation_level")
        with contextlib.nullcontext() if fits else refusal:
            assert bank.run(lambda txn: nothing(), isolation_level=outer) == "joined"

    def test_a_plain_function_cannot_join_an_async_attempt(self, threads_bank, asyncio_bank):
        transfer = joined(threads_bank)(threads_bank.transfer)
        with pytest.raises(TransactionUsageError, match="Make both functions async"):
            asyncio_bank.run(lambda txn: transfer())

    def test_a_function_joins_its_own_database_through_a_call_on_another(self, bank, debit):
        other = Bank(FakeDatabase(), None, None, bank.loop)
        with pytest.raises(SideEffectError, match="another Spanner database"):
            other.run(lambda txn: debit())

        async def pay(txn):
            with allow_side_effects():
                await done(other.call(lambda _: debit()))
            assert bank.receipts == []

        bank.run(pay)
        assert (bank.receipts, bank.balances()["alice"]) == ([1], 90)


def remaining(txn):
    return current_attempt().remaining


class TestDeadline:
    def test_calls_in_one_block_share_its_deadline(self, bank, clock):
        with deadline(timedelta(seconds=10)):
            assert bank.run(remaining) == 10
            clock.now += 4
            assert bank.run(remaining) == 6
        assert bank.run(remaining) == 30

    def test_a_shared_deadline_only_ever_shortens_a_calls_own(self, bank, clock):
        with deadline(100):
            assert bank.run(remaining) == 30
            with deadline(5), deadline(50):
                assert (bank.run(remaining), bank.run(remaining, timeout_secs=2)) == (5, 2)

    @pytest.mark.parametrize("left", [0, -3, timedelta(seconds=-1)])
    def test_with_no_time_left_nothing_is_sent(self, bank, left):
        with deadline(left), pytest.raises(RetriesExhausted) as caught:
            bank.run(bank.transfer, contention_key="k")
        assert (caught.value.reason, caught.value.attempts, bank.wire()) == ("deadline", 0, [])

    def test_a_shared_deadline_bounds_a_hang_without_blaming_the_database(self, bank):
        bank.faults.hang("dml")
        monitor = HealthMonitor(window=1)
        with deadline(0.3), pytest.raises(RetriesExhausted):
            bank.run(bank.transfer, policy=RetryPolicy(health=monitor))
        assert bank.elapsed < 0.3 + SLACK
        assert monitor.state is Health.NORMAL

    def test_a_shared_deadline_follows_tasks_until_the_block_exits(self, asyncio_bank, clock):
        async def background(first_done, block_exited):
            during = await asyncio_bank.call(remaining)
            first_done.set()
            await block_exited.wait()
            return during, await asyncio_bank.call(remaining)

        async def main():
            first_done, block_exited = asyncio.Event(), asyncio.Event()
            with deadline(5):
                task = asyncio.create_task(background(first_done, block_exited))
                await first_done.wait()
            block_exited.set()
            return await task

        assert asyncio_bank.finish(main()) == (5, 30)

    @pytest.mark.parametrize("seconds", [None, "5", True, float("nan"), float("inf")])
    def test_a_bad_deadline_is_refused(self, seconds):
        with pytest.raises((TypeError, ValueError), match="seconds"):
            deadline(seconds)


def test_the_default_policy_reaches_functions_decorated_earlier(bank, clock):
    async def ask(txn):
        return remaining(txn)

    earlier = decorated(bank, bank.database, transaction_tag="earlier")(ask)
    try:
        set_default_policy(RetryPolicy(deadline=7))
        assert (bank.finish(earlier()), bank.run(ask), bank.run(ask, policy=None)) == (7, 7, 7)
        assert (bank.run(ask, policy=RetryPolicy()), bank.run(ask, timeout_secs=9)) == (30, 9)
        with pytest.raises(TypeError, match="policy"):
            set_default_policy({"deadline": 1})
    finally:
        set_default_policy(None)
    assert bank.finish(earlier()) == 30


class TestRetryOn:
    @pytest.mark.parametrize(
        "retry_on",
        [Declined, Exception, (KeyError, Declined), [Declined], lambda e: e.args == ("stale",)],
    )
    def test_the_callback_is_rolled_back_and_rerun(self, bank, retry_on):
        async def callback(txn):
            await bank.transfer(txn)
            if len(bank.attempts) < 3:
                raise Declined("stale")

        bank.run(callback, policy=RetryPolicy(retry_on=retry_on))
        assert (bank.receipts, bank.balances(), len(bank.wire("rollback"))) == ([3], MOVED_ONCE, 2)

    @pytest.mark.parametrize(
        ("reason", "limit"),
        [
            ("attempts", {"max_attempts": 2}),
            ("budget", {"budget": RetryBudget(0, 0)}),
            ("deadline", {"deadline": 0.2}),
        ],
    )
    def test_retry_on_keeps_to_the_policys_limits(self, bank, reason, limit):
        with pytest.raises(RetriesExhausted) as caught:
            bank.run(lambda txn: 1 / 0, policy=RetryPolicy(retry_on=ZeroDivisionError, **limit))
        assert (caught.value.reason, type(caught.value.__cause__)) == (reason, ZeroDivisionError)

    @pytest.mark.parametrize(
        ("step", "raised"),
        [
            (lambda txn: side_effect(print)(), SideEffectError),
            (lambda txn: transactional(None, nonsense=1), TransactionUsageError),
            (lambda txn: after_commit(int, "not a number"), AfterCommitError),
            (
                lambda txn: txn.insert("Accounts", ["Id", "Balance"], [["bob", 1]]),
                api.AlreadyExists,
            ),
            (lambda txn: sys.exit(), SystemExit),
        ],
    )
    def test_what_retry_on_never_applies_to(self, threads_bank, step, raised):
        bank, policy = threads_bank, RetryPolicy(retry_on=BaseException, max_attempts=2)
        with pytest.raises(raised):
            bank.run(lambda txn: bank.note() or step(txn), policy=policy)
        assert bank.attempts == [1]

    @pytest.mark.parametrize(
        ("retry_on", "raised"), [(KeyError, ZeroDivisionError), (lambda e: e.code, AttributeError)]
    )
    def test_other_errors_and_a_broken_predicate_come_out(self, bank, retry_on, raised):
        async def callback(txn):
            await bank.transfer(txn)
            return 1 / 0

        with pytest.raises(raised):
            bank.run(callback, policy=RetryPolicy(retry_on=retry_on))
        assert (bank.attempts, len(bank.wire("rollback"))) == ([1], 1)


@pytest.mark.parametrize(
    ("keyword", "place"),
    [("deadline", "RetryPolicy(deadline=...)"), ("join", "@transactional(database, join=...)")],
)
def test_a_keyword_that_went_astray_gets_a_note(bank, keyword, place):
    with pytest.raises(TypeError, match=keyword) as caught:
        bank.run(bank.transfer, **{keyword: 5})
    assert place in caught.value.__notes__[0]


def test_a_type_error_of_the_callbacks_own_gets_no_note(bank):
    with pytest.raises(TypeError) as caught:
        bank.run(lambda txn, deadline: deadline + "s", deadline=5)
    assert not hasattr(caught.value, "__notes__")


def test_a_partial_gets_one_of_our_keywords_to_the_callback(bank):
    def save(txn, **fields):
        return fields

    assert bank.run(save, policy=None) == {}
    assert bank.run(functools.partial(save, policy=None)) == {"policy": None}
