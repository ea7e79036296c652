"""The CPU time of each path, against the same work done without this package.

Each case builds its two sides, which then take turns in this one process. The emulator is another
process, so its time is not counted.
"""

import asyncio
import inspect
import json
import os
import time
import uuid
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple
from unittest import mock

import pydantic
from google.cloud.spanner import COMMIT_TIMESTAMP, KeySet

from spanner_retry import (
    after_commit,
    read_with_retry,
    run_with_retry,
    run_with_retry_async,
    schema,
)
from spanner_retry.idempotency import run_once
from spanner_retry.outbox import durable

from . import report
from .counter import DDL, ROW, add, add_async

TABLES = [
    DDL,
    "CREATE TABLE Items (Id INT64, Name STRING(MAX), Price INT64, Note STRING(MAX)) "
    "PRIMARY KEY (Id)",
    "CREATE TABLE OwnKeys (Id STRING(MAX), Result STRING(MAX), Made TIMESTAMP "
    "OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (Id)",
    "CREATE TABLE OwnOutbox (Id STRING(36), Name STRING(MAX), Arguments STRING(MAX), Made "
    "TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (Id)",
]
COLUMNS = ["Id", "Name", "Price", "Note"]
MULTIPLEXED = {f"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS{x}": "true" for x in ("", "_FOR_RW")}


class Case(NamedTuple):
    work: str
    against: str
    target: float | None
    build: Callable  # Takes the database, and returns the other side and ours.
    rounds: int = 1000
    is_async: bool = False


def same_callback(callback, *args):
    def build(database):
        ours = run_with_retry_async if inspect.iscoroutinefunction(callback) else run_with_retry
        return (
            partial(database.run_in_transaction, callback, *args),
            partial(ours, database, callback, *args),
        )

    return build


class Line(pydantic.BaseModel):
    item: int
    quantity: int
    is_done: bool = False


class Order(pydantic.BaseModel):
    customer: str
    lines: list[Line]


def order_of(size):
    return Order(customer="alice", lines=[Line(item=n, quantity=1) for n in range(size)])


class Counters:
    def get(self, txn):
        [[value]] = txn.read("Counter", ["Value"], ROW)
        return value

    def put(self, txn, value):
        txn.update("Counter", ["Id", "Value"], [[1, value]])


class Prices:
    def __init__(self):
        self.by_item = {n: 10 + n for n in range(20)}

    def of(self, line):
        return self.by_item[line.item] * line.quantity


class Items:
    def save(self, txn, order, total):
        txn.insert_or_update("Items", COLUMNS, [[0, order.customer, total, "order"]])


class Shop:
    def __init__(self):
        self.counters, self.prices, self.items = Counters(), Prices(), Items()

    def place(self, txn, order):
        total = sum(self.prices.of(line) for line in order.lines)
        self.counters.put(txn, self.counters.get(txn) + 1)
        self.items.save(txn, order, total)
        return total


def mark(txn, order):
    for line in order.lines:
        line.is_done = True
    add(txn, 1)


def look(snapshot):
    return list(snapshot.read("Counter", ["Value"], ROW))


def read_often(txn, times):
    for _ in range(times):
        look(txn)
    add(txn, 1)


def reads(database):
    def in_a_snapshot():
        with database.snapshot(multi_use=True) as snapshot:
            look(snapshot)

    return in_a_snapshot, partial(read_with_retry, database, look)


def pay(txn, order, amount):
    add(txn, amount)
    return {"order": order, "paid": amount}


def keys(database):
    def pay_once(txn, key, order, amount):
        for [stored] in txn.read("OwnKeys", ["Result"], KeySet([[key]])):
            return json.loads(stored)
        result = pay(txn, order, amount)
        row = [key, json.dumps(result), COMMIT_TIMESTAMP]
        txn.insert("OwnKeys", ["Id", "Result", "Made"], [row])
        return result

    return (
        lambda: database.run_in_transaction(pay_once, str(uuid.uuid4()), "order", 1),
        lambda: run_once(database, str(uuid.uuid4()), pay, "order", 1),
    )


def hooks(*, inline):
    def build(database):
        hook = durable(f"receipt-{inline}", inline=inline)(lambda to: None)

        def queue(txn):
            add(txn, 1)
            after_commit(hook, "alice")

        def queue_by_hand(txn, message):
            add(txn, 1)
            row = [message, "receipt", json.dumps(["alice"]), COMMIT_TIMESTAMP]
            txn.insert("OwnOutbox", ["Id", "Name", "Arguments", "Made"], [row])

        def by_hand():
            database.run_in_transaction(queue_by_hand, message := str(uuid.uuid4()))
            if inline:
                with database.batch() as batch:
                    batch.delete("OwnOutbox", KeySet([[message]]))

        return by_hand, partial(run_with_retry, database, queue)

    return build


def views(database):
    from . import django_site

    return django_site.requests_to(database)


def rows(count):
    return [[n, f"item {n}", n * 7, "a note"] for n in range(count)]


def write_at_once(txn, rows):
    txn.insert_or_update("Items", COLUMNS, rows)


def write_each(txn, rows):
    for row in rows:
        txn.insert_or_update("Items", COLUMNS, [row])


PLAIN = "The plain client"
CASES = [
    Case("One read and one write, with threads", PLAIN, 1.2, same_callback(add, 1)),
    Case("The same with asyncio", PLAIN, 1.2, same_callback(add_async, 1), is_async=True),
    Case("10 reads and one write", PLAIN, None, same_callback(read_often, 9), 200),
    Case("100 reads and one write", PLAIN, None, same_callback(read_often, 99), 30),
    Case(
        "A service with three repositories and a pydantic body",
        PLAIN,
        1.2,
        same_callback(Shop().place, order_of(3)),
    ),
    Case("A read-only call", "A snapshot", 1.2, reads, 300),  # The emulator's snapshots slow down.
    Case(
        "A callback that marks 1,000 models", PLAIN, 1.5, same_callback(mark, order_of(1000)), 300
    ),
    Case("The same with 10,000", PLAIN, None, same_callback(mark, order_of(10_000)), 100),
    Case("`run_once`", "A key table written by hand", 1.3, keys),
    Case("A durable hook, queued", "An outbox written by hand", 1.3, hooks(inline=False), 500),
    Case("The same, delivered inline", "An outbox written by hand", 1.4, hooks(inline=True), 500),
    Case("1,000 rows in one mutation", PLAIN, None, same_callback(write_at_once, rows(1000)), 20),
    Case("10,000 rows in one", PLAIN, 0.33, same_callback(write_at_once, rows(10_000)), 7),
    Case("200 mutations of one row each", PLAIN, None, same_callback(write_each, rows(200)), 20),
    Case("2,000 of one row each", PLAIN, 0.45, same_callback(write_each, rows(2000)), 7),
    # Last, since Django stays loaded.
    Case("A Django view that makes no query", "`ATOMIC_REQUESTS`", 1.5, views),
]


async def take_turns(sides, rounds):
    """Return the median CPU time of each side, in milliseconds."""
    samples = [[] for _ in sides]
    for _ in range(rounds):
        for side, times in zip(sides, samples, strict=True):
            started = time.process_time()
            if inspect.isawaitable(result := side()):
                await result
            times.append(time.process_time() - started)
    return [median(times) * 1000 for times in samples]


def measure(emulator, case, time_them=take_turns):
    direct = emulator.create_database([*TABLES, *schema.ddl()])
    with direct.batch() as batch:
        batch.insert("Counter", ["Id", "Value"], [[1, 0]])
    with mock.patch.dict(os.environ, MULTIPLEXED):
        connect = emulator.connect_async if case.is_async else emulator.connect
        timing = time_them(case.build(connect(direct)), case.rounds)
        try:
            # Without a loop where none is needed, since Django refuses to run under one.
            return asyncio.run(timing) if case.is_async else timing.send(None)
        except StopIteration as end:
            return end.value
        finally:
            direct.drop()


def run(emulator):
    results = [(case, *measure(emulator, case)) for case in CASES]
    lines = [
        [case.work, case.against, f"{theirs:.2f} / {ours:.2f}", f"{ours / theirs:.2f}x"]
        for case, theirs, ours in results
    ]
    report.table("CPU time of a call", ["Work", "Against", "Theirs / ours, ms", "Ratio"], lines)
    for case, theirs, ours in results:
        if case.target is not None:
            ratio = ours / theirs
            report.target(f"{case.work}: {case.target}x", f"{ratio:.2f}x", ratio <= case.target)
