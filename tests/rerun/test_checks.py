"""A rerun is checked before its Commit, against what was undone and what stayed changed."""

import asyncio
import contextlib
import dataclasses
import dis
import logging
import random
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor

import flask
import pytest
import sqlalchemy.orm
from sortedcontainers import SortedDict

from spanner_retry import (
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    allow_side_effects,
    current_attempt,
    run_with_retry,
)
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, SELECT, UNTOUCHED, Fixed, done, rows, set_balance
from ..orm.alchemy import engine_for
from .test_putting_back import AT_ONCE, elsewhere, run_async


def run(fn, *args, aborts=1, **options):
    return run_with_retry(FakeDatabase(aborts=aborts), fn, *args, **options)


def refused(name=None):
    return pytest.raises(TransactionUsageError, match=name and f"`{name}`")


def is_first():
    return current_attempt().number == 1


def enter(txn, key, amount):
    txn.insert_or_update("Ledger", ["Id", "Amount"], [[str(key), amount]])


def ledger(bank):
    return dict(bank.table("SELECT Id, Amount FROM Ledger"))


def nothing_is_committed(bank):
    return (bank.balances(), ledger(bank)) == (UNTOUCHED, {})


class Rival:
    """A backoff during which someone else sets Alice's balance."""

    def __init__(self, bank, balance):
        self.bank, self.balance = bank, balance

    def delay(self, **_):
        with self.bank.direct.batch() as batch:
            set_balance(batch, "alice", self.balance)
        return 0


@dataclasses.dataclass
class Order:
    total: int = 30
    status: str = "new"


class Importer:
    """Its memo makes a rerun skip the step that was undone."""

    def __init__(self):
        self.enriched = set()

    def save(self, txn, order):
        if "order" not in self.enriched:
            order.total = 70
            self.enriched.add("order")
        enter(txn, "order", order.total)


class TestWhatWasUndoneMustBeDoneAgain:
    def test_a_list_that_grows_less_is_refused_and_nothing_is_committed(self, bank):
        async def pay(txn, errors):
            if is_first():
                errors.append("once")
            await done(txn.execute_update(DEBIT))
            after_commit(bank.receipts.append, "paid")

        bank.faults.abort()
        with refused("errors"):
            bank.run(pay, errors := [], policy=AT_ONCE)
        assert (errors, bank.receipts, nothing_is_committed(bank)) == (["once"], [], True)

    @pytest.mark.parametrize("aborts", [1, 3])
    def test_another_threads_item_is_given_back_on_the_refusal(self, aborts):
        def pay(txn, log):
            log.append("mine")
            theirs()

        log = ["old"]
        theirs = elsewhere(lambda: log.append("theirs"))
        with refused("log"):
            run(pay, log, aborts=aborts)
        assert [each for each in log if each != "mine"] == ["old", "theirs"]

    def test_another_threads_member_of_a_set_is_given_back_on_the_refusal(self):
        def pay(txn, seen):
            seen.add("mine")
            theirs()

        seen = set()
        theirs = elsewhere(lambda: seen.add("theirs"))
        with refused("seen"):
            run(pay, seen)
        assert seen == {"mine", "theirs"}

    def test_an_item_that_another_thread_took_does_not_come_back(self):
        def pay(txn, jobs):
            if "poison" in jobs:
                jobs.remove("poison")
            theirs()

        jobs = ["a", "b"]
        theirs = elsewhere(jobs.pop)
        with refused("jobs"):
            run(pay, jobs)
        assert jobs == ["a"]

    def test_a_dict_that_changes_at_other_keys_is_refused_and_given_back(self):
        def note(txn, notes):
            notes[current_attempt().number] = "seen"

        with refused("notes"):
            run(note, notes := {})
        assert notes[1] == "seen"

    def test_a_list_that_grows_as_much_by_other_items_commits(self):
        run(lambda txn, log: log.append(current_attempt().number), log := [], aborts=3)
        assert log == [4]

    def test_a_list_that_shrinks_as_much_commits(self):
        assert run(lambda txn, jobs: jobs.pop(), jobs := [1, 2, 3], aborts=3) == 3
        assert jobs == [1, 2]

    def test_a_dict_that_gets_other_values_at_the_same_keys_commits(self):
        def note(txn, notes, key):
            notes[key] = current_attempt().number

        run(note, notes := {}, "attempt", aborts=3)
        assert notes == {"attempt": 4}

    def test_a_container_that_the_function_first_clears_is_exempt(self):
        def look(txn, found):
            found.clear()
            found.extend("abc" if is_first() else "a")

        run(look, found := [])
        assert found == ["a"]

    def test_a_key_that_the_code_names_as_a_constant_is_exempt(self):
        def pay(txn, out):
            if is_first():
                out["error"] = "no funds"
            else:
                out["paid"] = True

        run(pay, out := {})
        assert out == {"paid": True}

    def test_an_attribute_need_not_be_assigned_again_if_only_a_number_stayed_changed(self):
        class Shop:
            def __init__(self):
                self.attempts = 0

            def pay(self, txn, order):
                self.attempts += 1
                if is_first():
                    order.status = "declined"

        run(Shop().pay, order := Order())
        assert order.status == "new"

    def test_a_step_that_a_memo_skips_is_refused_and_given_back(self):
        with refused():
            run(Importer().save, order := Order())
        assert order.total == 70

    def test_a_step_that_is_done_again_beside_a_memo_commits(self):
        class Shop:
            def __init__(self):
                self.rates = {}

            def pay(self, txn, order):
                order.total *= self.rates.setdefault("eur", 2)

        run(Shop().pay, order := Order(), aborts=2)
        assert order.total == 60

    def test_what_was_undone_is_given_back_if_the_rerun_raises(self, unit):
        async def pay(txn, log):
            if not is_first():
                raise LookupError
            log.append("mine")
            theirs()

        log = []
        theirs = elsewhere(lambda: log.append("theirs"))
        unit.database.aborts = 1
        with pytest.raises(LookupError):
            unit.run(pay, log)
        assert log.count("theirs") == 1

    @pytest.mark.parametrize("how", ["at_the_top", "in_each_branch"])
    def test_what_the_rerun_resets_before_it_raises_is_not_given_back(self, threads_bank, how):
        class Till:
            def at_the_top(self, txn, order, sent):
                nonlocal receipt
                order.status, receipt = "new", None
                sent.clear()
                self.pay(txn, order, sent)
                receipt = "printed"

            def in_each_branch(self, txn, order, sent):
                sent.clear()
                try:
                    self.pay(txn, order, sent)
                except ValueError:
                    order.status = "new"
                    raise

            def pay(self, txn, order, sent):
                self.last_order = order  # This may be a memo, for all that we know.
                [[balance]] = txn.execute_sql(SELECT)
                if balance < order.total:
                    raise ValueError("too little money")
                txn.execute_update(DEBIT)
                order.status = "paid"
                sent.append("receipt")

        receipt, policy = None, RetryPolicy(backoff=Rival(threads_bank, 10))
        threads_bank.faults.abort()
        with pytest.raises(ValueError, match="too little"):
            threads_bank.run(getattr(Till(), how), order := Order(), sent := [], policy=policy)
        assert (order.status, receipt, sent) == ("new", None, [])

    def test_a_step_that_a_memo_skips_is_given_back_if_the_rerun_raises(self):
        class Failing(Importer):
            def save(self, txn, order):
                super().save(txn, order)
                if not is_first():
                    raise KeyError

        with pytest.raises(KeyError):
            run(Failing().save, order := Order())
        assert order.total == 70

    def test_two_steps_that_a_memo_skips_are_given_back_on_the_refusal(self):
        class Pricer:
            is_done = False

            def save(self, txn, order):
                if not self.is_done:
                    order.total = 50
                    order.total += 20
                    self.is_done = True

        with refused("order"):
            run(Pricer().save, order := Order())
        assert order.total == 70

    def test_an_item_that_came_in_a_middle_attempt_is_not_lost(self):
        def pay(txn, log):
            log.append("mine")
            if current_attempt().number == 2:
                theirs()

        log = []
        theirs = elsewhere(lambda: log.append("theirs"))
        with contextlib.suppress(TransactionUsageError):
            run(pay, log, aborts=3)
        assert log.count("theirs") == 1

    def test_a_rerun_may_change_more_than_an_attempt_that_was_cut_short(self, bank):
        async def pay(txn, steps):
            steps.append("read")
            await rows(txn.execute_sql(SELECT))
            steps.append("debit")
            await done(txn.execute_update(DEBIT))

        bank.faults.abort("query")
        bank.run(pay, steps := [], policy=AT_ONCE)
        assert (steps, bank.balances()["alice"]) == (["read", "debit"], 90)

    def test_a_middle_attempt_that_is_cut_short_need_not_do_it_all_again(self, threads_bank):
        def pay(txn, steps):
            steps.append("read")
            list(txn.execute_sql(SELECT))
            if current_attempt().number == 2:
                txn.execute_update(DEBIT)  # It is aborted here.
            steps.append("write")
            set_balance(txn, "bob", len(steps))

        threads_bank.faults.abort()
        threads_bank.faults.abort("dml")
        threads_bank.run(pay, steps := [], policy=AT_ONCE)
        assert (steps, threads_bank.balances()) == (["read", "write"], {"alice": 100, "bob": 2})


class Command:
    def __init__(self):
        self.amount, self.is_created, self.lines, self.pending = 30, False, [], {"a": 1, "b": 2}
        self.batch = ["a", "b"]

    def subtracts_for_a_mutation(self, txn):
        self.amount -= 3
        set_balance(txn, "bob", self.amount)

    def subtracts_for_a_parameter(self, txn):
        self.amount -= 3
        txn.execute_update("UPDATE Accounts SET Balance = @n WHERE Id = 'bob'", {"n": self.amount})

    def subtracts_for_a_hook(self, txn):
        self.amount -= 3
        txn.execute_update(DEBIT)
        after_commit(print, self.amount)

    def subtracts_for_its_result(self, txn):
        self.amount -= 3
        txn.execute_update(DEBIT)
        return {"amount": self.amount}

    def skips_a_write(self, txn):
        set_balance(txn, "bob", 1)
        if not self.is_created:
            enter(txn, "created", 1)
            self.is_created = True

    def skips_a_hook(self, txn):
        set_balance(txn, "bob", 1)
        if not self.is_created:
            after_commit(print, "welcome")
            self.is_created = True

    def writes_more(self, txn):
        self.lines.append("fee")
        for number, _ in enumerate(self.lines):
            enter(txn, number, 1)

    def drains_a_dict(self, txn):
        set_balance(txn, "bob", 1)
        while self.pending:
            enter(txn, *self.pending.popitem())

    def drains_a_list(self, txn):
        set_balance(txn, "bob", 1)
        while self.batch:
            enter(txn, self.batch.pop(), 1)


COMMAND, BALANCES = Command(), {}


class TestWhatStayedChangedMustNotShow:
    @pytest.mark.parametrize("how", ["subtracts_for_a_mutation", "skips_a_hook", "writes_more"])
    def test_a_global_self_is_checked_in_a_flask_request_too(self, threads_bank, how, monkeypatch):
        monkeypatch.setitem(globals(), "COMMAND", Command())
        threads_bank.faults.abort()
        with flask.Flask(__name__).test_request_context(), refused("self"):
            run_with_retry(threads_bank.database, getattr(COMMAND, how), policy=AT_ONCE)
        assert nothing_is_committed(threads_bank)

    def test_a_view_that_clears_a_global_cache_may_write_less_on_other_answers(self, threads_bank):
        def pay(txn):
            [[balance]] = txn.execute_sql(SELECT)
            if balance >= 30:
                txn.execute_update(DEBIT)
                BALANCES.pop("alice", None)
            return balance

        BALANCES["alice"], policy = 100, RetryPolicy(backoff=Rival(threads_bank, 10))
        threads_bank.faults.abort()
        with flask.Flask(__name__).test_request_context():
            assert run_with_retry(threads_bank.database, pay, policy=policy) == 10

    @pytest.mark.parametrize("how", [name for name in vars(Command) if not name.startswith("_")])
    def test_other_work_from_the_same_answers_is_refused(self, threads_bank, how, capsys):
        threads_bank.faults.abort()
        with refused():
            threads_bank.run(getattr(Command(), how), policy=AT_ONCE)
        assert (nothing_is_committed(threads_bank), capsys.readouterr().out) == (True, "")

    def test_the_third_attempt_is_refused_if_the_first_was_cut_short(self, bank):
        class Backfill:
            def __init__(self):
                self.offset = 0

            async def step(self, txn):
                [[balance]] = await rows(txn.execute_sql(SELECT))
                self.offset += 100
                enter(txn, "row", balance + self.offset)

        bank.faults.abort("query")
        bank.faults.abort()
        with refused():
            bank.run(Backfill().step, policy=AT_ONCE)
        assert nothing_is_committed(bank)

    def test_writing_less_after_keys_left_self_is_refused_on_other_answers_too(self, threads_bank):
        class Writer(Command):
            def flush(self, txn):
                list(txn.execute_sql(SELECT))
                self.drains_a_dict(txn)

        threads_bank.faults.abort()
        with refused("self"):
            threads_bank.run(Writer().flush, policy=RetryPolicy(backoff=Rival(threads_bank, 60)))
        assert ledger(threads_bank) == {}

    def test_other_answers_may_lead_to_fewer_writes_and_hooks(self, bank):
        class Shop:
            def __init__(self):
                self.statements, self.seen = 0, []

            async def pay(self, txn):
                self.statements += 2
                self.seen.append("pay")
                [[balance]] = await rows(txn.execute_sql(SELECT))
                enter(txn, "seen", balance)
                if balance >= 30:
                    set_balance(txn, "alice", balance - 30)
                    after_commit(bank.receipts.append, "paid")

        bank.faults.abort()
        bank.run(Shop().pay, policy=RetryPolicy(backoff=Rival(bank, 5)))
        assert (ledger(bank), bank.balances()["alice"], bank.receipts) == ({"seen": 5}, 5, [])

    def test_a_number_that_moves_by_one_may_show_in_the_work(self, threads_bank):
        class Orders:
            def __init__(self):
                self.last = 0

            def place(self, txn):
                self.last += 1
                enter(txn, "order", self.last)

        threads_bank.faults.abort(times=2)
        threads_bank.run(Orders().place, policy=AT_ONCE)
        assert ledger(threads_bank) == {"order": 3}

    @pytest.mark.parametrize(
        "fresh",
        [
            pytest.param(lambda: random.getrandbits(61) + 2**61, id="a random id"),
            pytest.param(lambda: uuid.uuid4().int >> 65, id="part of a UUID"),
            pytest.param(time.time_ns, id="nanoseconds"),
            pytest.param(lambda: int(time.time() * 1000), id="milliseconds"),
        ],
    )
    def test_ids_and_times_may_differ_beside_a_number_that_moves(self, threads_bank, fresh):
        class Repository:
            def __init__(self):
                self.bytes_sent = 0

            def save(self, txn):
                self.bytes_sent += 512
                enter(txn, uuid.uuid4(), fresh())
                return time.time()

        threads_bank.faults.abort(times=2)
        threads_bank.run(Repository().save, policy=AT_ONCE)
        assert len(ledger(threads_bank)) == 1


def discount_after_a_look_up(txn, order):
    with allow_side_effects():
        pass
    order.total -= 3
    set_balance(txn, "bob", order.total)


def fee_before_a_look_up(txn, order):
    order.total += 3
    with allow_side_effects():
        pass
    set_balance(txn, "bob", order.total)


class TestAnAttemptThatLiftedTheGuard:
    @pytest.mark.parametrize("pay", [discount_after_a_look_up, fee_before_a_look_up])
    def test_repeating_a_change_to_a_field_of_an_argument_is_refused(self, bank, pay):
        bank.faults.abort()
        with refused("order"):
            bank.run(pay, Order(), policy=AT_ONCE)
        assert nothing_is_committed(bank)

    def test_repeating_a_change_is_refused_even_if_the_work_does_not_show_it(self):
        def discount(txn, order):
            with allow_side_effects():
                order.total -= 3

        with refused("order"):
            run(discount, Order())

    def test_a_later_assignment_that_does_not_run_hides_no_repeat(self):
        def discount(txn, order):
            with allow_side_effects():
                order.total -= 7
            if order.total < 0:
                order.total = 0

        with refused("order"):
            run(discount, Order())

    def test_a_sum_that_starts_from_an_assignment_may_come_out_differently(self):
        def price(txn, order):
            with allow_side_effects():
                order.total = 50
            order.total += current_attempt().number
            return order.total

        assert run(price, Order()) == 52

    def test_a_change_that_a_flag_keeps_from_repeating_commits(self):
        def pay(txn, order):
            if order.status == "new":
                with allow_side_effects():
                    order.status = "charged"
                order.total -= 3
            return order.total

        assert run(pay, Order(), aborts=2) == 27

    def test_overwriting_a_field_again_commits(self):
        def pay(txn, order):
            with allow_side_effects():
                order.total = 27
            return order.total

        assert run(pay, Order(), aborts=2) == 27

    def test_nothing_is_put_back_after_the_guard_was_lifted(self):
        def pay(txn, charges):
            with allow_side_effects():
                charges.append("charge")

        run(pay, charges := [])
        assert charges == ["charge", "charge"]


class TestUnderRealContention:
    @pytest.mark.parametrize("shared", ["a list", "a variable", "a dict", "a field of self"])
    def test_calls_that_share_a_count_of_attempts_all_commit(self, bank, shared):
        attempts, count, counts = [], 0, {"attempts": 0}

        async def add_one(txn):
            [[balance]] = await rows(txn.execute_sql(SELECT))
            set_balance(txn, "alice", balance + 1)

        async def with_a_list(txn):
            attempts.append(1)
            await add_one(txn)

        async def with_a_variable(txn):
            nonlocal count
            count += 1
            await add_one(txn)

        async def with_a_dict(txn):
            counts["attempts"] += 1
            await add_one(txn)

        class Service:
            def __init__(self):
                self.attempts = 0

            async def add(self, txn):
                self.attempts += 1
                await add_one(txn)

        callback = {
            "a list": with_a_list,
            "a variable": with_a_variable,
            "a dict": with_a_dict,
            "a field of self": Service().add,
        }[shared]

        async def worker():
            for _ in range(3):
                await done(bank.call(callback))

        bank.faults.abort(times=3)  # Besides those that they cause each other.
        assert bank.together(*[worker] * 4) == [None] * 4
        assert bank.balances()["alice"] == 112

    def test_a_rerun_may_do_more_work_after_another_task_added_a_job(self):
        class Worker:
            def __init__(self):
                self.attempts, self.jobs = 0, ["old"]

            async def work(self, txn):
                self.attempts += 1
                for job in self.jobs:
                    after_commit(finished.append, job)
                await asyncio.sleep(0)

        async def main():
            asyncio.get_running_loop().call_soon(worker.jobs.append, "new")
            await run_async(worker.work)

        finished, worker = [], Worker()
        asyncio.run(main())
        assert finished == ["old", "new"]

    def test_a_list_that_only_the_rerun_shows_to_be_shared_gets_its_item_back(self):
        async def step(txn, log):
            log.append("mine")
            unseen()
            await asyncio.sleep(0)

        async def main():
            call = asyncio.create_task(run_async(step, log))
            while log != ["mine"] and not call.done():  # Until the rerun waits.
                await asyncio.sleep(0)
            log.append("seen")
            await call

        log = []
        unseen = elsewhere(lambda: log.append("unseen"))
        asyncio.run(main())
        assert set(log) == {"mine", "unseen", "seen"}

    def test_threads_that_all_abort_at_once_lose_no_item_of_a_shared_list(self):
        log, all_running = [], threading.Barrier(4, timeout=20)

        def note(txn, log, number):
            all_running.wait()
            log.append(number)
            all_running.wait()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: run(note, log, number, aborts=2), range(4)))
        assert set(log) == {0, 1, 2, 3}


def adds_to_a_sorted_dict(txn, prices):
    prices["a"] += 5
    set_balance(txn, "bob", prices["a"])


def appends_only_at_first(txn, lines):
    if not SEEN:
        SEEN.append(True)
        lines.append("fee")
    set_balance(txn, "bob", len(lines))


SEEN = []
REFUSED_PROGRAMS = {
    "a list that grows less": lambda: (SEEN.clear(), (appends_only_at_first, []))[1],
    "a step that a memo skips": lambda: (Importer().save, Order()),
    "a number in self": lambda: (Command().subtracts_for_a_mutation,),
    "a flag in self": lambda: (Command().skips_a_write,),
    "a drained list": lambda: (Command().drains_a_list,),
    "a lifted guard": lambda: (discount_after_a_look_up, Order()),
    "a sorted dict": lambda: (adds_to_a_sorted_dict, SortedDict(a=1)),
}
WARN = RetryPolicy(side_effects="warn", backoff=Fixed(0))
OFF = RetryPolicy(side_effects="off")


def warnings(caplog):
    ours = [each for each in caplog.records if each.name.partition(".")[0] == "spanner_retry"]
    return [each for each in ours if each.levelno == logging.WARNING]


class TestWarn:
    @pytest.mark.parametrize("program", REFUSED_PROGRAMS)
    def test_a_refusal_is_logged_and_what_the_plain_client_would_commit_commits(
        self, threads_bank, program, caplog
    ):
        bank, make = threads_bank, REFUSED_PROGRAMS[program]
        bank.faults.abort(retry_delay=0)
        bank.database.run_in_transaction(*make())
        plain = bank.balances(), ledger(bank)
        bank.direct.run_in_transaction(
            lambda txn: (txn.execute_update("DELETE Ledger WHERE TRUE"), set_balance(txn, "bob", 0))
        )

        bank.faults.abort()
        bank.run(*make(), policy=WARN)
        assert (bank.balances(), ledger(bank)) == plain
        assert warnings(caplog)

    def test_a_call_through_an_orm_is_still_refused(self, spanner_database, spanner_faults):
        def add(session, prices):
            prices["a"] += 5
            session.execute(sqlalchemy.text(DEBIT))

        maker = sqlalchemy.orm.sessionmaker(engine := engine_for(spanner_database))
        spanner_faults.abort()
        with refused("prices"):
            run_with_retry(maker, add, SortedDict(a=1), policy=WARN)
        engine.dispose()

    def test_an_async_call_logs_its_refusal_and_goes_on(self, asyncio_bank, caplog):
        asyncio_bank.faults.abort()
        asyncio_bank.run(Command().subtracts_for_a_mutation, policy=WARN)
        assert (asyncio_bank.balances()["bob"], bool(warnings(caplog))) == (24, True)

    def test_a_rerun_that_passes_is_put_back_and_logs_nothing(self, threads_bank, caplog):
        def discount(txn, order):
            order.total -= 3
            set_balance(txn, "bob", order.total)

        threads_bank.faults.abort()
        threads_bank.run(discount, Order(), policy=WARN)
        assert (threads_bank.balances()["bob"], warnings(caplog)) == (27, [])


class TestOff:
    @pytest.mark.parametrize("program", REFUSED_PROGRAMS)
    def test_no_rerun_is_refused_or_warned_of(self, program, caplog):
        run(*REFUSED_PROGRAMS[program](), policy=OFF)
        assert warnings(caplog) == []

    def test_no_code_is_read_and_nothing_is_put_back(self, monkeypatch):
        def discount(txn, order):
            order.total -= 3
            return order.total

        read, original = [], dis.get_instructions
        monkeypatch.setattr(
            dis, "get_instructions", lambda code, **kw: read.append(code) or original(code, **kw)
        )
        assert run(discount, Order(), policy=OFF) == 24
        assert discount.__code__ not in read and discount not in read

    def test_the_functions_own_data_is_not_copied(self):
        def replace_the_last(txn, numbers):
            numbers.append(numbers.pop())

        numbers = [0] * 500_000
        run(replace_the_last, [0], policy=OFF)
        tracemalloc.start()
        try:
            run(replace_the_last, numbers, policy=OFF)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1_000_000
