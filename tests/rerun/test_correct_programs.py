"""Programs that are right on the plain client after an abort are neither refused nor changed.

Each takes `run`, which stands for `run_with_retry` on a database. Its right work is that of a run
with no abort: the same balances, the same amounts in the ledger, and the same return value.
"""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import datetime
import functools
import io
import itertools
import logging
import random
import threading
import time
import uuid

import prometheus_client
import pydantic
import pytest
from google.cloud.spanner_v1 import KeySet

from spanner_retry import RetryPolicy, after_commit

from ..harness import SELECT, rows, set_balance
from .test_checks import Rival, enter

PROGRAMS = []
ACTOR = contextvars.ContextVar("actor", default="nobody")


def program(fn):
    PROGRAMS.append(fn)
    return fn


def read(txn):
    [[balance]] = txn.execute_sql(SELECT)
    return balance


def debit(txn, amount):
    set_balance(txn, "alice", balance := read(txn) - amount)
    return balance


@dataclasses.dataclass
class Account:
    balance: int = 0
    events: list = dataclasses.field(default_factory=list)

    def withdraw(self, amount):
        self.balance -= amount
        self.events.append(amount)


@program
def a_repository_argument_counts_its_rows_and_time(run):
    class Repository:
        def __init__(self):
            self.rows, self.seconds = 0, 0.0

        def debit(self, txn, amount):
            start = time.perf_counter()
            balance = debit(txn, amount)
            self.rows += 2
            self.seconds += time.perf_counter() - start
            return balance

    return run(lambda txn, repository: repository.debit(txn, 30), Repository())


@program
def a_repository_in_self_keeps_the_current_transaction(run):
    class Repository:
        txn = None

        def pay(self, txn):
            self.txn = txn
            try:
                return debit(self.txn, 30)
            finally:
                self.txn = None

    return run(Repository().pay)


class UnitOfWork:
    def __init__(self):
        self.txn, self.loaded, self.dirty = None, {}, []

    def begin(self, txn):
        self.txn, self.loaded, self.dirty = txn, {}, []

    def get(self, name):
        if name not in self.loaded:
            self.loaded[name] = Account(read(self.txn))
            self.dirty.append(name)
        return self.loaded[name]

    def flush(self):
        while self.dirty:
            name = self.dirty.pop()
            set_balance(self.txn, name, self.loaded[name].balance)

    def pay(self, txn):
        self.begin(txn)
        self.get("alice").withdraw(30)
        self.flush()


@program
def a_unit_of_work_argument_begins_afresh(run):
    run(lambda txn, work: work.pay(txn), UnitOfWork())


@program
def a_unit_of_work_in_self_begins_afresh(run):
    run(UnitOfWork().pay)


@program
def a_unit_of_work_in_the_closure_is_used_for_two_calls(run):
    work = UnitOfWork()
    work.begin(None)
    work.loaded["stale"] = Account(5)
    for _ in range(2):
        run(lambda txn: work.pay(txn))


@program
def a_context_manager_flushes_and_clears_its_buffer(run):
    class Batch:
        def __init__(self):
            self.rows = []

        @contextlib.contextmanager
        def on(self, txn):
            try:
                yield self
                for row in self.rows:
                    enter(txn, *row)
            finally:
                self.rows.clear()

    def save(txn, batch):
        with batch.on(txn) as open_batch:
            open_batch.rows.append(("a", 1))
            open_batch.rows.append(("b", read(txn)))

    run(save, Batch())


@program
def an_aggregate_is_reloaded_and_publishes_its_events(run):
    sent = []

    def pay(txn, account):
        account.balance, account.events = read(txn), []
        account.withdraw(30)
        set_balance(txn, "alice", account.balance)
        for event in account.events:
            after_commit(sent.append, event)

    run(pay, account := Account())
    return account, sent


class Rates:
    def __init__(self):
        self.cache, self.hits, self.misses = {}, 0, 0

    def get(self, txn, name):
        if name in self.cache:
            self.hits += 1
        else:
            self.misses += 1
            [[self.cache[name]]] = txn.execute_sql("SELECT 3")
        return self.cache[name]


@program
def a_cache_argument_counts_hits_and_misses(run):
    return run(lambda txn, rates: debit(txn, rates.get(txn, "a") + rates.get(txn, "a")), Rates())


@program
def a_cache_in_the_closure_counts_hits_and_misses(run):
    rates = Rates()
    return run(lambda txn: debit(txn, sum(rates.get(txn, name) for name in "aabb")))


@program
def a_cache_argument_drops_an_expired_entry(run):
    def pay(txn, cache):
        for key in [key for key, expiry in cache.items() if expiry < time.time()]:
            del cache[key]
        cache[f"fee:{30}"] = time.time() + 60
        return debit(txn, 30)

    return run(pay, cache := {"old": 0}), list(cache)


@program
def a_service_invalidates_its_cache(run):
    class Accounts:
        def __init__(self):
            self.cache = {"alice": 100, "bob": 0}

        def pay(self, txn):
            self.cache.pop("alice", None)
            return debit(txn, 30)

    return run((accounts := Accounts()).pay), accounts.cache


@program
def an_lru_cache_is_filled_by_the_first_attempt(run):
    @functools.lru_cache
    def fee(kind):
        return len(kind)

    return run(lambda txn, kind: debit(txn, fee(kind)), "express")


@program
def a_property_builds_its_helper_lazily(run):
    class Shop:
        def __init__(self):
            self._prices = None

        @property
        def prices(self):
            if self._prices is None:
                self._prices = {"book": 30}
            return self._prices

        def buy(self, txn, other):
            return debit(txn, self.prices["book"] + other.prices["book"])

    return run(Shop().buy, Shop())


@program
def a_memo_in_self_stands_beside_a_status_that_is_assigned(run):
    class Shop:
        def __init__(self):
            self.rates = Rates()

        def pay(self, txn, order):
            order["left"] = debit(txn, self.rates.get(txn, "eur"))
            order["status"] = "paid"

    run(Shop().pay, order := {"status": "new"})
    return order


@program
def a_counter_of_metrics_is_keyed_by_what_was_read(run):
    class Shop:
        def __init__(self):
            self.by_balance, self.latencies = collections.Counter(), []

        def pay(self, txn):
            start = time.monotonic()
            self.by_balance[debit(txn, 30)] += 1
            self.latencies.append(time.monotonic() - start)

    run(Shop().pay)


@program
def prometheus_metrics_are_arguments(run):
    options = {"registry": prometheus_client.CollectorRegistry()}

    def pay(txn, paid, latency):
        with latency.time():
            paid.labels("eur").inc(30)
            return debit(txn, 30)

    paid = prometheus_client.Counter("paid", "", ["currency"], **options)
    return run(pay, paid, prometheus_client.Histogram("latency", "", **options))


@program
def a_stopwatch_argument_notes_each_step(run):
    class Stopwatch:
        def __init__(self):
            self.laps = {}

        @contextlib.contextmanager
        def lap(self, name):
            start = time.perf_counter()
            yield
            self.laps[name] = self.laps.get(name, 0) + time.perf_counter() - start

    def pay(txn, watch):
        with watch.lap("debit"):
            return debit(txn, 30)

    return run(pay, watch := Stopwatch()), list(watch.laps)


@program
def a_logger_argument_writes_to_a_buffer(run):
    logger = logging.Logger("payments")
    logger.addHandler(logging.StreamHandler(io.StringIO()))

    def pay(txn, log):
        log.extra["left"] = debit(txn, 30)
        log.info("paid")

    run(pay, logging.LoggerAdapter(logger, {}))


@program
def a_service_warns_only_once(run):
    class Shop:
        def __init__(self):
            self.has_warned = False

        def pay(self, txn, account):
            if not self.has_warned:
                logging.getLogger("payments").debug("this API is deprecated")
                self.has_warned = True
            account.balance = debit(txn, 30)

    run(Shop().pay, account := Account())
    return account


@program
def a_ring_buffer_argument_keeps_the_latest_statements(run):
    def pay(txn, recent):
        recent.append("debit")
        return debit(txn, 30)

    return run(pay, collections.deque("abc", maxlen=3))


class Snowflakes:
    def __init__(self):
        self.lock, self.millisecond, self.sequence = threading.Lock(), 0, 0

    def next(self):
        with self.lock:
            now = time.time_ns() // 10**6
            self.sequence = self.sequence + 1 if now == self.millisecond else 0
            self.millisecond = now
            return now << 22 | self.sequence


@program
def snowflake_ids_come_from_an_argument(run):
    def save(txn, ids):
        made = [ids.next(), ids.next()]
        for each in made:
            enter(txn, each, read(txn))
        return len(set(made))

    return run(save, Snowflakes())


@program
def snowflake_ids_come_from_the_closure_and_are_returned(run):
    ids = Snowflakes()

    def save(txn):
        enter(txn, key := ids.next(), read(txn))
        return key

    return run(save) > 0


@program
def ids_come_from_a_counter_and_a_random_generator_in_self(run):
    class Orders:
        def __init__(self):
            self.numbers, self.random = itertools.count(), random.Random()

        def place(self, txn):
            enter(txn, f"{next(self.numbers)}-{self.random.randrange(16)}", read(txn))

    run(Orders().place)


@program
def results_are_keyed_by_input_and_hold_fresh_ids(run):
    def save(txn, names, ids):
        for name in names:
            ids[name] = str(uuid.uuid4())
            enter(txn, ids[name], read(txn))

    run(save, ["a", "b"], ids := {})
    return list(ids)


@program
def a_model_is_stamped_by_its_own_method(run):
    class Payment(pydantic.BaseModel, validate_assignment=True):
        amount: int
        id: uuid.UUID | None = None
        updated: datetime.datetime | None = None

        def touch(self):
            self.id = self.id or uuid.uuid4()
            self.updated = datetime.datetime.now(datetime.UTC)

    def save(txn, payment):
        payment.touch()
        enter(txn, payment.id, payment.amount + read(txn))

    run(save, payment := Payment(amount=30))
    return payment.model_fields_set


@program
def a_property_setter_tracks_dirty_fields(run):
    class Row:
        def __init__(self):
            self._values, self._dirty = {"balance": 0}, set()

        @property
        def balance(self):
            return self._values["balance"]

        @balance.setter
        def balance(self, value):
            if value != self._values["balance"]:
                self._values["balance"] = value
                self._dirty.add("balance")

    def save(txn, row):
        row.balance = read(txn) - 30
        if row._dirty:
            set_balance(txn, "alice", row.balance)

    run(save, Row())


@program
def setattr_tracks_changed_fields(run):
    class Row:
        def __init__(self):
            vars(self).update(status="new", changed={})

        def __setattr__(self, name, value):
            if getattr(self, name) != value:
                self.changed[name] = value
            super().__setattr__(name, value)

    def save(txn, row):
        row.status = "paid"
        for name in row.changed:
            enter(txn, name, read(txn))

    run(save, row := Row())
    return vars(row)


@program
def a_payload_is_normalised_in_place(run):
    def save(txn, payload):
        payload.setdefault("amount", 30)
        payload.pop("csrf", None)
        payload["name"] = payload["name"].strip().lower()
        payload["tags"].sort()
        payload.update(left=debit(txn, payload["amount"]))

    run(save, payload := {"name": " Ann ", "csrf": "x", "tags": ["b", "a"]})
    return payload


@program
def a_form_validates_once_and_keeps_its_result(run):
    class Form:
        def __init__(self, data):
            self.data, self.cleaned, self.errors = data, {}, None

        def is_valid(self):
            if self.errors is None:
                self.errors = []
                for name, value in self.data.items():
                    self.cleaned[name] = int(value)
            return not self.errors

    form = Form({"amount": "30"})
    return run(lambda txn, form: form.is_valid() and debit(txn, form.cleaned["amount"]), form)


@program
def a_rate_limiter_with_a_lock_spends_tokens(run):
    class Bucket:
        def __init__(self):
            self.lock, self.tokens, self.refilled = threading.Lock(), 1000.0, time.monotonic()

        def take(self, tokens):
            with self.lock:
                self.tokens += time.monotonic() - self.refilled - tokens
                self.refilled = time.monotonic()

    return run(lambda txn, bucket: bucket.take(5) or debit(txn, 30), Bucket())


@program
def a_service_tracks_what_is_in_flight(run):
    class Shop:
        def __init__(self):
            self.in_flight, self.depth = set(), 0

        def pay(self, txn):
            self.in_flight.add(token := object())
            self.depth += 1
            try:
                return debit(txn, 30)
            finally:
                self.depth -= 1
                self.in_flight.remove(token)

    return run((shop := Shop()).pay), shop.in_flight, shop.depth


@program
def a_total_in_self_is_reset_and_then_summed(run):
    class Invoice:
        def __init__(self):
            self.total = 0

        def save(self, txn):
            self.total = 0
            for price in 10, 20, read(txn):
                self.total += price
            enter(txn, "invoice", self.total)
            return self.total

    return run(Invoice().save)


@program
def a_context_variable_is_set_and_reset(run):
    def pay(txn):
        token = ACTOR.set("billing")
        try:
            return debit(txn, 30), ACTOR.get()
        finally:
            ACTOR.reset(token)

    return run(pay), ACTOR.get()


@program
def a_thread_local_holds_the_transaction(run):
    local = threading.local()

    def pay(txn):
        local.txn = txn
        return debit(local.txn, 30)

    return run(pay)


@program
def async_gather_fills_a_dict_of_results(run):
    async def fetch(txn, found, number):
        [[found[number]]] = await rows(txn.execute_sql(f"SELECT {number}"))

    async def save(txn, found):
        [[balance]] = await rows(txn.execute_sql(SELECT))
        await asyncio.gather(*(fetch(txn, found, number) for number in range(3)))
        set_balance(txn, "alice", balance - sum(found.values()))

    run(save, found := {})
    return found


@program
def async_tasks_write_in_another_order_each_time(run):
    class Writer:
        def __init__(self):
            self.rows, self.turns = 0, itertools.count()

        async def write(self, txn, amount):
            for _ in range(next(self.turns) % 4):
                await asyncio.sleep(0)
            self.rows += 1
            enter(txn, amount, amount)

        async def save(self, txn):
            [[balance]] = await rows(txn.execute_sql(SELECT))
            await asyncio.gather(*(self.write(txn, balance + each) for each in range(3)))

    run(Writer().save)


@program
def async_service_holds_an_asyncio_lock_around_its_memo(run):
    class Fees:
        def __init__(self):
            self.lock, self.fee = asyncio.Lock(), None

        async def get(self, txn):
            async with self.lock:
                if self.fee is None:
                    [[self.fee]] = await rows(txn.execute_sql("SELECT 3"))
                return self.fee

    async def pay(txn, fees):
        [[balance]] = await rows(txn.execute_sql(SELECT))
        set_balance(txn, "alice", balance - await fees.get(txn))

    run(pay, Fees())


def work_of(bank, program, balance, **options):
    with bank.direct.batch() as batch:
        batch.delete("Ledger", KeySet(all_=True))
        set_balance(batch, "alice", balance)
    result = program(functools.partial(bank.run, **options))
    return result, bank.balances(), bank.table("SELECT Amount FROM Ledger ORDER BY Amount")


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_correct_program_commits_the_right_work_after_aborts(program, request):
    driver = "asyncio" if program.__name__.startswith("async_") else "threads"
    bank = request.getfixturevalue(f"{driver}_bank")
    right = {balance: work_of(bank, program, balance) for balance in (100, 60)}

    for places, left_by_a_rival in (["commit"], 100), (["query", "commit"], 100), (["commit"], 60):
        for place in places:
            bank.faults.abort(place)
        policy = RetryPolicy(backoff=Rival(bank, left_by_a_rival))
        work = work_of(bank, program, 100, policy=policy)
        assert work == right[left_by_a_rival], (places, left_by_a_rival)
