"""The transaction that every emulator benchmark runs: read one row, and add one to it."""

import threading
from contextlib import contextmanager

from google.cloud.spanner import KeySet

DDL = "CREATE TABLE Counter (Id INT64, Value INT64) PRIMARY KEY (Id)"
ROW = KeySet([[1]])


class Tally:
    """Counts attempts. Its lock makes it a service, which is not put back for a rerun."""

    def __init__(self):
        self._marks, self._lock = [], threading.Lock()

    def add_one(self):
        self._marks.append(None)

    def __len__(self):
        return len(self._marks)


def add(txn, amount):
    [[value]] = txn.read("Counter", ["Value"], ROW)
    txn.update("Counter", ["Id", "Value"], [[1, value + amount]])


async def add_async(txn, amount):
    [[value]] = [row async for row in await txn.read("Counter", ["Value"], ROW)]
    txn.update("Counter", ["Id", "Value"], [[1, value + amount]])


def increment(txn, attempts):
    attempts.add_one()
    add(txn, 1)


async def increment_async(txn, attempts):
    attempts.add_one()
    await add_async(txn, 1)


@contextmanager
def fresh_counter(emulator, expected, more_ddl=()):
    database = emulator.create_database([DDL, *more_ddl])
    with database.batch() as batch:
        batch.insert("Counter", ["Id", "Value"], [[1, 0]])
    yield database
    with database.snapshot() as snapshot:
        assert list(snapshot.read("Counter", ["Value"], ROW)) == [[expected]], "an update was lost"
    database.drop()
