"""A small bank, and a way to write each test once for threads and asyncio.

A test's callback is an `async def` that passes each statement through `done` or `rows`. Under
the threaded driver nothing in it suspends, so it is run as a plain function.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.cloud.spanner_v1 import KeySet

from spanner_retry import (
    after_commit,
    current_attempt,
    idempotency,
    read_with_retry,
    read_with_retry_async,
    run_with_retry,
    run_with_retry_async,
    transactional,
)

from .wire_faults import rpcs_seen

ROOT = Path(__file__).parents[1]
DDL = [
    "CREATE TABLE Accounts (Id STRING(64) NOT NULL, Balance INT64 NOT NULL) PRIMARY KEY (Id)",
    "CREATE TABLE Ledger (Id STRING(64) NOT NULL, Amount INT64) PRIMARY KEY (Id)",
]
POSTGRESQL_DDL = [
    "CREATE TABLE accounts (id varchar PRIMARY KEY, balance bigint NOT NULL)",
    "CREATE TABLE ledger (id varchar PRIMARY KEY, amount bigint)",
]
UNTOUCHED = {"alice": 100, "bob": 0}
MOVED_ONCE = {"alice": 90, "bob": 10}
SELECT = "SELECT Balance FROM Accounts WHERE Id = 'alice'"
DEBIT = "UPDATE Accounts SET Balance = Balance - 10 WHERE Id = 'alice'"
CREDIT = "UPDATE Accounts SET Balance = Balance + 10 WHERE Id = 'bob'"
DUPLICATE = "INSERT INTO Accounts (Id, Balance) VALUES ('bob', 1)"
MULTIPLEXED = (
    "GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS",
    "GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW",
)
NOTES = {
    "committed": "the transaction committed",
    "not committed": "was not committed",
    "unknown": "is unknown",
}
SLACK = 0.5  # For a busy machine. `core/test_time.py` checks the same bounds with no slack.


class Fixed:
    """A backoff with no jitter."""

    def __init__(self, seconds):
        self.seconds = seconds

    def delay(self, **_):
        return self.seconds


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def rows(statement):
    stream = await done(statement)
    return [row async for row in stream] if hasattr(stream, "__aiter__") else list(stream)


def apart(start, *args):
    """From a callback, starts work that is no part of it, as a rival's is."""
    return contextvars.Context().run(start, *args)


def set_balance(txn, account, balance):
    txn.update("Accounts", ["Id", "Balance"], [[account, balance]])


@contextlib.contextmanager
def time_limit(error):
    """A job runner's time limit. Yields a function that makes it expire, on any thread."""

    def handler(number, frame):
        raise error

    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
    finally:
        signal.signal(signal.SIGALRM, before)


def said(error):
    """What the notes on an interruption say of its call."""
    notes = " ".join(getattr(error, "__notes__", []))
    return [answer for answer, text in NOTES.items() if text in notes]


def eventually(condition, seconds=10):
    until = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < until, "the condition never came true"
        time.sleep(0.01)


def as_plain_function(callback):
    @functools.wraps(callback)
    def plain(*args, **kwargs):
        try:
            callback(*args, **kwargs).send(None)
        except StopIteration as finished:
            return finished.value
        raise AssertionError("the callback suspended")

    return plain


def decorated(bank, *args, **options):
    """`@transactional`, over an `async def` or over its synchronous version."""
    return lambda f: transactional(*args, **options)(f if bank.is_async else as_plain_function(f))


class Bank:
    """`database` is the one under test. `direct` bypasses the proxy, to see what was committed."""

    def __init__(self, database, direct, faults, loop):
        self.database, self.direct, self.faults, self.loop = database, direct, faults, loop
        self.is_async = loop is not None
        self.attempts = []
        self.receipts = []
        self.seen = []  # For a callback to append to. A list of its own would be put back.
        self.elapsed = None

    def call(self, callback, /, *args, **kwargs):
        """Under asyncio, a coroutine. Under threads, the result."""
        if self.is_async:
            return run_with_retry_async(self.database, callback, *args, **kwargs)
        if inspect.iscoroutinefunction(callback):
            callback = as_plain_function(callback)
        return run_with_retry(self.database, callback, *args, **kwargs)

    def read(self, callback, /, *args, **kwargs):
        if self.is_async:
            return read_with_retry_async(self.database, callback, *args, **kwargs)
        if inspect.iscoroutinefunction(callback):
            callback = as_plain_function(callback)
        return read_with_retry(self.database, callback, *args, **kwargs)

    def call_once(self, key, callback, /, *args, **kwargs):
        if self.is_async:
            return idempotency.run_once_async(self.database, key, callback, *args, **kwargs)
        if inspect.iscoroutinefunction(callback):
            callback = as_plain_function(callback)
        return idempotency.run_once(self.database, key, callback, *args, **kwargs)

    def once(self, key, callback, /, *args, **kwargs):
        return self.finish(self.call_once(key, callback, *args, **kwargs))

    def resolve(self, commit_id):
        resolve = idempotency.resolve_async if self.is_async else idempotency.resolve
        return self.finish(resolve(self.database, commit_id))

    def finish(self, value):
        if not self.is_async:
            return value
        return self.loop.run(done(value), context=contextvars.copy_context())

    def run(self, callback, /, *args, **kwargs):
        started = time.monotonic()
        try:
            return self.finish(self.call(callback, *args, **kwargs))
        finally:
            self.elapsed = time.monotonic() - started

    def together(self, *jobs):
        """Run `async def` jobs as concurrent tasks or threads. Errors are returned."""
        if self.is_async:

            async def gather():
                return await asyncio.gather(*(job() for job in jobs), return_exceptions=True)

            return self.loop.run(gather())
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(as_plain_function(job)) for job in jobs]
        return [future.exception() or future.result() for future in futures]

    async def sleep(self, seconds):
        await asyncio.sleep(seconds) if self.is_async else time.sleep(seconds)

    async def until(self, condition):
        limit = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < limit, "the condition never came true"
            await self.sleep(0.005)

    def note(self):
        """Record the attempt, and queue a receipt that says which attempt queued it."""
        number = current_attempt().number
        self.attempts.append(number)
        after_commit(self.receipts.append, number)

    async def transfer(self, txn):
        """One statement of each kind: query, read, DML, batch DML."""
        self.note()
        await rows(txn.execute_sql(SELECT))
        await rows(txn.read("Accounts", ["Balance"], KeySet([["bob"]])))
        await done(txn.execute_update(DEBIT))
        await done(txn.batch_update([CREDIT]))
        return "moved"

    async def blind_transfer(self, txn):
        """Mutations only, so the client sends an explicit BeginTransaction."""
        self.note()
        set_balance(txn, "alice", 90)
        set_balance(txn, "bob", 10)
        return "moved"

    def table(self, sql):
        with self.direct.snapshot() as snapshot:
            return list(snapshot.execute_sql(sql))

    def balances(self):
        return dict(self.table("SELECT Id, Balance FROM Accounts"))

    def wire(self, place="any"):
        return [rpc for rpc in rpcs_seen(self.faults) if place in rpc.kinds]


def mostly_long(cases, every):
    """`make test` runs only every so many of a large table's cases. CI runs them all."""
    marks = [[] if number % every == 0 else [pytest.mark.long] for number in range(len(cases))]
    values = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*each, marks=mark) for each, mark in zip(values, marks, strict=True)]
