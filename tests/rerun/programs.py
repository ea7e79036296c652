"""Callbacks that change memory. Each program takes `run`, which is run_with_retry on a database.

SAFE programs do the right work on Google's own client after an abort, and UNSAFE ones do not. The
labels are model-labelled, and the programs lean on the faults of commit 88a72d4, so they give no
rates.

The tables are T (k INT64, v INT64) and Noise (k INT64, v STRING(MAX)), both keyed by k. Row 1 of T
holds 100. Abort a program at its Commit or at its first query, once or several times, and let a
rival leave that row at 100, 60 or 0. The right work is that of a run with no abort from the rival's
balance: the same rows in T, the same SENT, and the same return value.
"""

import collections
import contextlib
import copy
import csv
import functools
import io
import itertools
import queue
import random
import threading
import time
import uuid
from dataclasses import dataclass, field

import pydantic
from google.cloud.spanner_v1 import param_types
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from spanner_retry import after_commit, after_rollback, allow_side_effects

SAFE, UNSAFE, SENT, NOTES = [], [], [], []
safe, unsafe = SAFE.append, UNSAFE.append


def read(txn):
    [[v]] = txn.execute_sql("SELECT v FROM T WHERE k = 1")
    return v


def put(txn, k, v):
    txn.insert_or_update("T", ["k", "v"], [[k, v]])


def add(txn, n):
    return txn.execute_update(
        "UPDATE T SET v = v + @n WHERE k = 1", {"n": n}, {"n": param_types.INT64}
    )


def noise(txn, value):
    """Writes a value that differs from run to run, which the comparison leaves out."""
    txn.insert_or_update("Noise", ["k", "v"], [[1, str(value)]])


def send(value):
    SENT.append(value)


def elsewhere(action):
    """Gives a function that has a thread, which is already running, do `action` once."""
    go = threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(9), action()), daemon=True)
    thread.start()
    return lambda: (go.set(), thread.join(9))


@dataclass
class Order:
    total: int = 30
    status: str = "new"
    version: int = 1
    id: object = None
    lines: list = field(default_factory=list)

    def discount(self):
        self.total -= 3

    def pay(self):
        was_new, self.status = self.status == "new", "paid"
        return was_new


class Body(pydantic.BaseModel):
    total: int = 30
    note: str = ""


class Wallet:
    def __init__(self, balance=100):
        self.balance, self.events = balance, []

    def debit(self, n):
        self.balance -= n
        self.events.append(n)

    def pull(self):
        events, self.events = self.events, []
        return events


# Programs that are safe to run again.


@safe
def counts_attempts_in_a_list(run):
    attempts = []

    def pay(txn):
        attempts.append(1)
        balance = read(txn)
        if balance >= 30:
            put(txn, 1, balance - 30)

    run(pay)


@safe
def counts_attempts_in_a_variable(run):
    attempts = 0

    def pay(txn):
        nonlocal attempts
        attempts += 1
        balance = read(txn)
        if balance >= 30:
            put(txn, 1, balance - 30)
            noise(txn, time.time())

    run(pay)


@safe
def notes_what_each_attempt_saw(run):
    seen = []

    def pay(txn):
        seen.append(read(txn))
        put(txn, 1, seen[-1] - 30)

    run(pay)


@safe
def result_in_a_variable(run):
    result = None

    def pay(txn):
        nonlocal result
        result = read(txn) - 30
        if result >= 0:
            put(txn, 1, result)

    run(pay)
    return result


@safe
def result_in_a_dict(run):
    def pay(txn, out):
        out["balance"] = read(txn) - 30
        put(txn, 1, out["balance"])

    run(pay, out := {})
    return out


@safe
def resets_its_list_first(run):
    found = []

    def look(txn):
        found.clear()
        found.append(read(txn))
        put(txn, 2, found[0])

    run(look)
    return found


@safe
def assigns_a_status(run):
    def pay(txn, order):
        put(txn, 1, read(txn) - order.total)
        order.status = "paid"

    run(pay, Order())


@safe
def assigns_a_fresh_id(run):
    def save(txn, order):
        order.id = str(uuid.uuid4())
        put(txn, 1, read(txn) - order.total)
        noise(txn, order.id)
        after_commit(NOTES.append, order.id)

    run(save, Order())


@safe
def assigns_a_random_number(run):
    def save(txn, order):
        order.id = random.getrandbits(62)
        put(txn, 1, read(txn) - order.total)
        noise(txn, order.id)

    run(save, Order())


@safe
def pins_an_id_once(run):
    def save(txn, order):
        if order.id is None:
            order.id = str(uuid.uuid4())
        put(txn, 1, read(txn) - order.total)
        noise(txn, order.id)

    run(save, Order())


@safe
def pins_a_time_once(run):
    started = None

    def save(txn):
        nonlocal started
        if started is None:
            started = time.time()
        add(txn, 1)
        noise(txn, started)

    run(save)


@safe
def loads_into_its_argument(run):
    def pay(txn, wallet):
        wallet.balance = read(txn)
        wallet.balance -= 30
        put(txn, 1, wallet.balance)

    run(pay, Wallet(0))


@safe
def prices_once(run):
    class Quote:
        total, priced = -1, False

        def mark_priced(self):
            self.priced = True

    def save(txn, quote):
        if not quote.priced:
            quote.total = 30
            quote.mark_priced()
        put(txn, 1, read(txn) - quote.total)

    run(save, Quote())


@safe
def enriches_once(run):
    class Importer:
        def __init__(self):
            self.enriched = set()

        def save(self, txn, row):
            if row["id"] not in self.enriched:
                row["v"] = 30
                self.enriched.add(row["id"])
            put(txn, 2, row["v"] + read(txn))

    run(Importer().save, {"id": 1, "v": -1})


@safe
def fills_an_unset_protobuf_field(run):
    def save(txn, message):
        if not message.HasField("number"):
            message.number = 30
        put(txn, 2, message.number + read(txn))

    run(save, FieldDescriptorProto())


@safe
def memo_in_a_dataclass(run):
    @dataclass
    class Rates:
        cache: dict = field(default_factory=dict)

        def rate(self, name):
            return self.cache.setdefault(name, 2)

    run(lambda txn, rates: put(txn, 1, read(txn) * rates.rate("eur")), Rates())


@safe
def memo_that_saves_a_read(run):
    class Settings:
        fee = None

        def pay(self, txn):
            if self.fee is None:
                [[self.fee]] = txn.execute_sql("SELECT 3")
            put(txn, 1, read(txn) - self.fee)

    run(Settings().pay)


@safe
def cached_property(run):
    @dataclass
    class Quote:
        prices: list

        @functools.cached_property
        def total(self):
            return sum(self.prices)

    run(lambda txn, quote: put(txn, 1, read(txn) - quote.total), Quote([1, 2]))


@safe
def repository_counts_its_statements(run):
    class Accounts:
        def __init__(self):
            self.statements, self.seconds = 0, 0.0

        def pay(self, txn):
            start = time.perf_counter()
            put(txn, 1, read(txn) - 30)
            self.statements += 2
            self.seconds += time.perf_counter() - start

    run(Accounts().pay)


@safe
def ids_from_self(run):
    class Orders:
        def __init__(self):
            self.last = 0

        def place(self, txn):
            self.last += 1
            put(txn, 1, read(txn) - 30)
            noise(txn, self.last)

    run(Orders().place)


@safe
def ids_from_a_shared_iterator(run):
    class Orders:
        def __init__(self):
            self.ids = itertools.count()

        def place(self, txn):
            add(txn, 1)
            noise(txn, next(self.ids))

    run(Orders().place)


@safe
def binds_a_repository(run):
    @dataclass
    class Repository:
        txn: object = None

        def bind(self, txn):
            self.txn = txn
            return self

    run(lambda txn, repository: put(repository.bind(txn).txn, 1, read(txn) - 30), Repository())


@safe
def sorts_in_place(run):
    def save(txn, keys):
        keys.sort()
        for k in keys:
            put(txn, k, read(txn))

    run(save, [3, 2])


@safe
def borrows_from_a_pool(run):
    def pay(txn, idle):
        connection = idle.popleft()
        try:
            put(txn, 1, read(txn) - 30)
        finally:
            idle.append(connection)

    run(pay, idle := collections.deque("ab"))
    return sorted(idle)


@safe
def evicts_from_an_lru(run):
    class Prices:
        def __init__(self):
            self.recent = collections.OrderedDict(a=1, b=2)

        def pay(self, txn):
            self.recent["c"] = 30
            while len(self.recent) > 2:
                self.recent.popitem(last=False)
            put(txn, 1, read(txn) - self.recent["c"])

    run(Prices().pay)


@safe
def slides_a_window(run):
    class Client:
        def __init__(self):
            self.recent = collections.deque([0.5, 1.5], maxlen=2)

        def pay(self, txn):
            self.recent.append(time.time())
            put(txn, 1, read(txn) - 30)

    run(Client().pay)


@safe
def undoes_its_own_change(run):
    stock = {"a": 5}

    def sell(txn):
        stock["a"] -= 2
        after_rollback(lambda: stock.update(a=stock["a"] + 2))
        put(txn, 2, stock["a"] + read(txn))

    run(sell)
    return stock


@safe
def works_on_a_copy(run):
    def pay(txn, order):
        order = copy.deepcopy(order)
        order.discount()
        put(txn, 1, read(txn) - order.total)

    run(pay, Order())


@safe
def builds_its_own_aggregate(run):
    def pay(txn):
        (wallet := Wallet(read(txn))).debit(30)
        put(txn, 1, wallet.balance)
        for event in wallet.pull():
            after_commit(send, event)

    run(pay)


@safe
def charges_once_under_a_flag(run):
    charged = False

    def pay(txn):
        nonlocal charged
        if not charged:
            with allow_side_effects():
                send("charge")
            charged = True
        put(txn, 1, read(txn) - 30)

    run(pay)


@safe
def generator_as_an_argument(run):
    run(lambda txn, keys: [put(txn, k, read(txn)) for k in keys], (k for k in (2, 3)))


@safe
def upload_that_it_rewinds(run):
    def save(txn, upload):
        upload.seek(0)
        put(txn, 2, len(upload.read()) + read(txn))

    run(save, io.BytesIO(b"abc"))


@safe
def another_thread_changes_other_keys(run):
    cache = {"old": 0}
    turn = elsewhere(lambda: (cache.update(bob=2), cache.pop("old")))

    def pay(txn, user):
        cache[user] = read(txn)
        turn()
        put(txn, 1, cache[user] - 30)

    run(pay, "ann")
    return cache


@safe
def another_thread_appends(run):
    errors = []
    turn = elsewhere(lambda: errors.append("theirs"))

    def pay(txn, errors):
        if read(txn) < 0:
            errors.append("never")
        turn()
        add(txn, 1)

    run(pay, errors)
    return errors


@safe
def another_thread_cancels_the_job(run):
    body = Body()
    turn = elsewhere(lambda: setattr(body, "note", "cancelled"))

    def step(txn, body):
        body.total = read(txn)
        turn()
        put(txn, 2, body.total)

    run(step, body)
    return body.note


@safe
def another_thread_flushes_a_buffer_of_self(run):
    class Service:
        def __init__(self):
            self.outgoing = ["a", "b"]

        def pay(self, txn):
            balance = read(txn)
            turn()
            put(txn, 1, balance - 30)

    service = Service()
    turn = elsewhere(service.outgoing.clear)
    run(service.pay)
    return service.outgoing


# Programs that do other work when they run again.


@unsafe
def subtracts_from_a_dataclass(run):
    def pay(txn, order):
        order.total -= 3
        put(txn, 1, read(txn) - order.total)

    run(pay, Order())


@unsafe
def subtracts_from_a_model_for_dml(run):
    def pay(txn, body):
        read(txn)
        body.total -= 3
        add(txn, -body.total)

    run(pay, Body())


@unsafe
def subtracts_through_a_method(run):
    run(
        lambda txn, order: (order.discount(), put(txn, 1, read(txn) - order.total)) and None,  # noqa: SIM223
        Order(),
    )


@unsafe
def subtracts_in_an_ordinary_class(run):
    def pay(txn, wallet):
        wallet.debit(10)
        put(txn, 2, wallet.balance)
        read(txn)

    run(pay, Wallet())


@unsafe
def subtracts_in_a_command(run):
    class Pay:
        def __init__(self):
            self.amount = 30

        def execute(self, txn):
            self.amount -= 3
            put(txn, 1, read(txn) - self.amount)

    run(Pay().execute)


@unsafe
def subtracts_through_with_as(run):
    def pay(txn, order):
        with contextlib.nullcontext(order) as draft:
            draft.total -= 3
        put(txn, 1, read(txn) - order.total)

    run(pay, Order())


@unsafe
def subtracts_after_a_look_up(run):
    def pay(txn, order):
        with allow_side_effects():
            pass
        order.total -= 3
        put(txn, 1, read(txn) - order.total)

    run(pay, Order())


@unsafe
def multiplies_each_row(run):
    def load(txn, rows):
        read(txn)
        for row in rows:
            row["v"] *= 100
            put(txn, row["k"], row["v"])

    run(load, [{"k": k, "v": k} for k in range(2, 500)])


@unsafe
def adds_one_to_a_version(run):
    def save(txn, order):
        read(txn)
        order.version += 1
        put(txn, 2, order.version)

    run(save, Order())


@unsafe
def returns_a_running_total(run):
    total = 0

    def count(txn):
        nonlocal total
        total += 3
        add(txn, 1)
        read(txn)
        return total

    return run(count)


@unsafe
def moves_a_cursor_in_self(run):
    class Backfill:
        offset = 0

        def step(self, txn):
            self.offset += 100
            put(txn, self.offset, read(txn))

    run(Backfill().step)


@unsafe
def appends_lines_and_writes_them(run):
    def save(txn, order):
        order.lines.append("fee")
        for number, _ in enumerate(order.lines):
            put(txn, 2 + number, 1)
        put(txn, 1, read(txn) - 1)

    run(save, Order())


@unsafe
def publishes_the_events_of_an_aggregate(run):
    def pay(txn, wallet):
        put(txn, 1, read(txn) - 10)
        for event in wallet.pull():
            after_commit(send, event)

    (wallet := Wallet()).debit(10)
    run(pay, wallet)


@unsafe
def unit_of_work_with_an_identity_map(run):
    class UnitOfWork:
        def __init__(self):
            self.loaded = {}

        def get(self, txn):
            if 1 not in self.loaded:
                self.loaded[1] = Wallet(read(txn))
            return self.loaded[1]

    def pay(txn, work):
        work.get(txn).debit(10)
        put(txn, 1, work.get(txn).balance)

    run(pay, UnitOfWork())


@unsafe
def state_machine(run):
    def pay(txn, order):
        balance = read(txn)
        if order.pay():
            put(txn, 1, balance - order.total)

    run(pay, Order())


@unsafe
def inserts_once_under_a_flag(run):
    created = False

    def save(txn):
        nonlocal created
        read(txn)
        if not created:
            put(txn, 2, 1)
            created = True

    run(save)


@unsafe
def stale_flag(run):
    won = False

    def claim(txn):
        nonlocal won
        if read(txn) > 0:
            put(txn, 1, 0)
            won = True

    run(claim)
    return won


@unsafe
def skips_what_it_has_seen(run):
    seen = set()

    def load(txn, keys):
        balance = read(txn)
        for k in keys:
            if k not in seen:
                seen.add(k)
                put(txn, k, balance)

    run(load, [2, 3])


@unsafe
def drains_its_argument(run):
    def load(txn, keys):
        batch = [keys.pop() for _ in range(len(keys))]
        balance = read(txn)
        for k in batch:
            put(txn, k, balance)

    run(load, [2, 3])


@unsafe
def takes_one_job(run):
    jobs = collections.deque([2, 3, 4, 5])
    run(lambda txn: put(txn, jobs.popleft(), read(txn)))


@unsafe
def drains_a_list_in_self(run):
    class Writer:
        def __init__(self):
            self.pending = [2, 3]

        def flush(self, txn):
            batch, self.pending = self.pending, []
            balance = read(txn)
            for k in batch:
                put(txn, k, balance)

    run(Writer().flush)


@unsafe
def drains_a_dict_in_self(run):
    class Writer:
        def __init__(self):
            self.pending = {2: 1, 3: 1}

        def flush(self, txn):
            read(txn)
            while self.pending:
                put(txn, *self.pending.popitem())

    run(Writer().flush)


@unsafe
def drains_a_queue(run):
    (inbox := queue.Queue()).put(2)

    def load(txn):
        batch = [inbox.get_nowait() for _ in range(inbox.qsize())]
        balance = read(txn)
        for k in batch:
            put(txn, k, balance)

    run(load)


@unsafe
def pops_a_key_of_its_payload(run):
    def save(txn, payload):
        put(txn, 2, payload.pop("tip", 0) + read(txn))

    run(save, {"id": 1, "tip": 7})


@unsafe
def reads_a_csv_reader(run):
    reader = csv.reader(io.StringIO("2\n3\n"))

    def load(txn):
        balance = read(txn)
        for [k] in reader:
            put(txn, int(k), balance)

    run(load)


@unsafe
def generator_in_a_command(run):
    @dataclass
    class Import:
        keys: object

    def load(txn, job):
        balance = read(txn)
        for k in job.keys:
            put(txn, k, balance)

    run(load, Import(k for k in (2, 3)))


@unsafe
def reads_a_file_in_self(run):
    class Importer:
        def __init__(self):
            self.file = io.StringIO("2\n3\n")

        def load(self, txn):
            balance = read(txn)
            for k in self.file.read().split():
                put(txn, int(k), balance)

    run(Importer().load)
