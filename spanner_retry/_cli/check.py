"""`spanner-retry check`: does a database have what we need, and behave as we assume?

Each check gives one `Finding`. An `Inspection` runs the checks that write nothing, and `_exercises`
runs the ones that `--exercise` adds.
"""

from __future__ import annotations

import argparse
import contextvars
import functools
import itertools
import json
import re
import statistics
import time
import timeit
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from google.api_core import exceptions as api

from .. import schema
from .._api.run import run_with_retry
from .._core import options
from .._core.client import Rpc
from .._core.client.classes import supported_version
from .._core.client.own_rows import Outside
from .._core.client.sessions import on_its_own_session
from .._core.deadlines import deadline, sender_for
from .._core.hooks import after_commit
from .._core.overrides import OVERRIDES
from .._core.runtime.callables import printable
from .._core.runtime.drivers import THREADED, run_to_end
from .._core.state import failures
from .._stored import tables
from .._stored.tables import Addition, Column, Index, Syntax, Table
from ..errors import TransactionUsageError
from ..idempotency import run_once
from ..idempotency._keys import KEYS
from ..idempotency._settling import COMMITS, FENCE, MARKER, inserting
from ..outbox._rows import FLOORS, LINES, OUTBOX, PLACES
from ..outbox._store import FAILURES
from ..policy import RetryPolicy
from .common import CHECK_THE_CONNECTION, Databases, Refusal, add_command, cause_of

_SECONDS_IN_ALL = 50  # With the last check's grace added, the command ends within a minute.


def add_to(commands: Any, databases: Databases) -> None:
    about = "check that a database has what this package needs, and behaves as it assumes"
    command = add_command(commands, databases, "check", about, _run, "check")
    about = "also try commits, with a few markers and keys that expire"
    command.add_argument("--exercise", action="store_true", help=about)
    command.add_argument("--json", action="store_true", help="print JSON")


def _run(given: argparse.Namespace) -> None:
    findings = []
    with deadline(_SECONDS_IN_ALL):
        for finding in _findings(given):
            findings.append(finding)
            if not given.json:
                print(printable(str(finding)), flush=True)
    failed = [each for each in findings if not each.ok]
    if given.json:
        checks = [{**each._asdict(), "ok": each.ok} for each in findings]
        print(json.dumps({"database": given.database, "ok": not failed, "checks": checks}))
    if failed:
        raise Refusal(f"{len(failed)} of {len(findings)} checks failed.")


def _findings(given: argparse.Namespace) -> Iterator[Finding]:
    open_database = functools.partial(given.databases.open, given.database, given.database_role)
    inspection = Inspection(open_database, given.database, given.database_role)
    yield from inspection.findings()
    if given.exercise and inspection.database is not None:
        yield from _exercises(inspection.database, open_database)


# Running one check, in bounded time, and saying what came of it.


_SECONDS = 10
_GRANT = "Grant this account or role access to the database and to the spanner_retry_ tables."


class Finding(NamedTuple):
    """What one check has found."""

    name: str
    detail: str
    fix: str | None = None  # Only a failure has one.

    @property
    def ok(self) -> bool:
        return self.fix is None

    def __str__(self) -> str:
        line = f"{self.name}: {self.detail}."
        return f"ok    {line}" if self.ok else f"FAIL  {line} {self.fix}"


class Failed(Exception):
    """A check has failed. The two arguments say what is wrong, and how to fix it."""


def check(name: str, look: Callable[..., str], *args: Any) -> Finding:
    """Run one check, and turn its result or its error into a finding.

    `look` returns a description of what it found to be in order, or raises.
    """
    try:
        with deadline(_SECONDS):
            return Finding(name, look(*args))
    except Failed as failure:
        return Finding(name, *failure.args)
    except TransactionUsageError as error:  # Our messages give the problem, and then the fix.
        problem, _, fix = str(error).partition(". ")
        return Finding(name, problem, fix)
    except FAILURES as error:
        fix = _GRANT if isinstance(error, api.PermissionDenied) else CHECK_THE_CONNECTION
        return Finding(name, cause_of(error), fix)


def send(database: Any, request: Callable[..., Awaitable[Any]], *args: Any, **where: Any) -> Any:
    """Send one request outside any call, and wait for its answer."""
    sender = sender_for(database, THREADED, options.parse({}))
    return run_to_end(on_its_own_session(lambda outside: request(outside, *args, **where), sender))


# The checks that write nothing.


_DAYS = {"day": 1, "week": 7, "mon": 30, "year": 365}  # PostgreSQL has 30 days as 4 WEEKS 2 DAYS.
_INTERVAL = re.compile(rf"(\d+) ({'|'.join(_DAYS)})")
_NEEDED_BY = {
    COMMITS: "settled commits and idempotency keys",
    KEYS: "idempotency keys",
    OUTBOX: "durable hooks",
    FLOORS: "the relay of durable hooks",
    PLACES: "durable hooks with an order_key",
    LINES: "durable hooks with an order_key",
}


class Inspection:
    """Checks the client, the connection, and then each table."""

    def __init__(self, open_database: Callable[[], Any], name: str, role: str | None) -> None:
        self.database: Any = None  # This is set once the database has answered.
        self._open = open_database
        self._role = role
        self._apply = f"Run: spanner-retry schema --apply --database {name}"
        if role:  # The information schema hides what a role may not use.
            self._apply = f"Grant the role access to it, if it exists. {self._apply}"

    def findings(self) -> Iterator[Finding]:
        """Yield each finding as it is made, and skip the checks that could only fail again."""
        version = check("client", lambda: f"google-cloud-spanner {supported_version()}")
        yield version
        if version.ok:
            yield check("connection", self._connect)
        if self.database is None:
            return
        for table in schema.TABLES:
            shape = check(f"table {table.name}", self._table, table)
            yield shape
            if table.name not in self._found.expiries:
                continue
            findings = [check(f"index {i.name}", self._index, table, i) for i in table.indexes]
            yield from findings
            yield check(f"row deletion policy of {table.name}", self._expiry, table)
            if shape.ok and all(each.ok for each in findings):
                yield check(f"reading {table.name}", self._read, table)
        yield check("change streams", self._change_streams)

    def _connect(self) -> str:
        database = self._open()
        dialect = send(database, Outside.dialect)
        self._syntax = tables.DIALECTS[dialect]
        query = functools.partial(send, database, Outside.query)
        self._found = tables.look(query, self._syntax)
        self._definitions, self.database = Definitions(query, self._syntax), database
        return f"a {dialect} database answers"

    def _table(self, table: Table) -> str:
        additions = tables.additions_to_table(table, self._found, self._syntax)
        fix = "Alter it to match what `spanner-retry schema` prints."
        return self._judge(table, additions, self._definitions.faults_of_table(table), fix)

    def _index(self, table: Table, index: Index) -> str:
        additions = tables.additions_to_indexes(table, self._found, self._syntax)
        fix = f"Drop the index {index.name}. {self._apply}"
        return self._judge(table, additions, self._definitions.faults_of_index(table, index), fix)

    def _judge(
        self, table: Table, additions: Iterable[Addition], faults: Iterable[str], fix: str
    ) -> str:
        """Fail if a table or an index lacks a part, or else if it is wrongly defined."""
        if missing := " and ".join([each.what for each in additions]):
            raise Failed(f"{_NEEDED_BY[table]} cannot work without {missing}", self._apply)
        if wrong := " and ".join(faults):
            raise Failed(f"{_NEEDED_BY[table]} cannot work, since {wrong}", fix)
        return f"in place for {_NEEDED_BY[table]}"

    def _change_streams(self) -> str:
        streams = self._definitions.streams_for_all
        if self._role and not streams:  # Only `spanner_info_reader` is shown all of them.
            return "cannot tell, since a role may not see them all. Check without --database-role"
        if not (streams and self._found.expiries):
            return "none is FOR ALL tables, or we have no table"
        raise Failed(
            f"being FOR ALL tables, {' and '.join(streams)} will also receive our rows, with the "
            "arguments of hooks and the stored results",
            f"Narrow each to your own tables: ALTER CHANGE STREAM {streams[0]} SET FOR table, ...",
        )

    def _expiry(self, table: Table) -> str:
        """Check a row deletion policy. A policy that keeps rows longer than ours is fine."""
        policy, ours = self._found.expiries[table.name], table.expiry
        if not policy and ours is not None:
            raise Failed("it has none, as after a restore, so it will grow for good", self._apply)
        if not policy:
            return "it has none, and needs none"
        days = sum(int(count) * _DAYS[unit] for count, unit in _INTERVAL.findall(policy.lower()))
        problem = f"{policy} can delete rows that {_NEEDED_BY[table]} still need"
        if ours is None:
            raise Failed(problem, "Drop that policy.")
        if days < ours.days or ours.column not in re.findall(r"\w+", policy.lower()):
            raise Failed(problem, f"Drop that policy. {self._apply}")
        return policy

    def _read(self, table: Table) -> str:
        read = functools.partial(send, self.database, Outside.read, table.name)
        read(table.column_names, [""])
        for index in table.indexes:  # This also fails while Spanner is still filling it.
            read([*index.key, *index.stored], [], index=index.name, ranges=[(["0"], ["0"])])
        return "allowed"


# Comparing how our tables and indexes are defined in a database with how they should be.
#
# A table that was made by hand, or by a migration tool, can have every name and still not work.


_YES = True, "YES"  # The information schema says yes in either way, by dialect and view.
_TYPES = {
    "text": ("STRING", "character varying", "text"),
    "integer": ("INT64", "bigint"),
    "timestamp": ("TIMESTAMP", "timestamp with time zone", "spanner.commit_timestamp"),
}
_TYPES["commit timestamp"] = _TYPES["timestamp"]


class Definitions:
    """How a database defines our tables and indexes. `tables.look` finds what is missing."""

    def __init__(self, query: Callable[[str], Iterable[Any]], syntax: Syntax) -> None:
        ask = functools.partial(tables.ask, query, syntax)
        where, for_all = ("filter", '"all"') if syntax.default_schema else ("''", "`all`")
        of_a_column = "column_name, spanner_type, is_nullable, column_default IS NULL"
        of_a_key = "index_name, ordinal_position, column_name, column_ordering"
        self._columns = ask(of_a_column, "columns")
        self._indexes = ask(f"index_name, is_unique, is_null_filtered, {where}", "indexes")
        self._keys = ask(of_a_key, "index_columns")
        sql = f"SELECT change_stream_name, {for_all} FROM information_schema.change_streams"
        self.streams_for_all = sorted([name for name, is_all in query(sql) if is_all in _YES])

    def faults_of_table(self, table: Table) -> Iterator[str]:
        """Yield each way in which a table's columns or key would keep it from working."""
        ours = {column.name: column for column in table.columns}
        own = [row[1:] for row in self._columns if row[0] == table.name]
        for name, kind, is_nullable, lacks_a_default in sorted(own):
            column = ours.get(name)
            if column is not None and not _is_wide_enough(kind, column):
                yield f"its column {name} has the type {kind}"
            may_be_left_out = lacks_a_default if column is None else column.is_nullable
            if may_be_left_out and is_nullable not in _YES:
                yield f"its column {name} is NOT NULL"
        yield from self._faults_of_key(table, "PRIMARY_KEY", (table.columns[0].name,))

    def faults_of_index(self, table: Table, index: Index) -> Iterator[str]:
        """Yield each way in which an index's definition would keep it from working."""
        for table_name, name, is_unique, is_null_filtered, condition in self._indexes:
            if (table_name, name) == (table.name, index.name):
                if is_null_filtered in _YES or condition:
                    yield "it is filtered, which hides rows"
                if is_unique in _YES:
                    yield "it is unique"
        yield from self._faults_of_key(table, index.name, index.key)

    def _faults_of_key(self, table: Table, index: str, wanted: tuple[str, ...]) -> Iterator[str]:
        found = [row[2:] for row in self._keys if row[:2] == (table.name, index) and row[2]]
        found.sort(key=lambda row: int(row[0]))
        key = tuple([name for _, name, _ in found])
        if key != wanted:
            yield f"its key is ({', '.join(key)}), and not ({', '.join(wanted)})"
        for _, name, ordering in found:
            if not ordering.startswith("ASC"):
                yield f"it sorts {name} in descending order"


def _is_wide_enough(kind: str, column: Column) -> bool:
    length = re.search(r"\((\d+)\)", kind)
    if length and (column.length is None or int(length[1]) < column.length):
        return False
    return kind.partition("(")[0] in _TYPES[column.type]


# Trying what our promises assume of Spanner. This writes only markers and keys, which expire.


_DUPLICATES = 4
_TIMED_CALLS = 5
_OPTIONS: dict[str, Any] = {"transaction_tag": "spanner_retry.check"}
_KEYED = {**_OPTIONS, "idempotency_retention": timedelta(hours=1)}
_REPORT = "Please report this to the maintainers of spanner-retry, with this output."


class _Again(Exception):
    """Raised by an exercise to get a second attempt."""


def _exercises(database: Any, open_another: Callable[[], Any]) -> Iterator[Finding]:
    """Commit to a real database, and yield whether it answers as our rules expect."""
    yield check("a resent Commit", send, database, _resend_a_commit)
    yield check("a fence", send, database, _commit_after_a_fence)
    yield check("concurrent duplicates", _duplicates, open_another)
    yield check("a retry", _retry, database)
    yield check("times", _times, database)


def _duplicates(open_another: Callable[[], Any]) -> str:
    """Check that of several calls with one key, exactly one commits."""
    key, committed = _new_key(), list[str]()

    def pay(txn: Any, request: str) -> str:
        time.sleep(0.05)  # This makes the calls overlap.
        receipt = OVERRIDES.new_id()
        after_commit(committed.append, receipt)
        return receipt

    def call() -> str:  # Each has a session of its own, as another process would.
        return run_once(open_another(), key, pay, key, **_KEYED)

    with ThreadPoolExecutor(_DUPLICATES) as threads:
        calls = [threads.submit(contextvars.copy_context().run, call) for _ in range(_DUPLICATES)]
    results = {each.result() for each in calls}
    if len(committed) != 1 or results != set(committed):
        problem = f"{len(committed)} of {_DUPLICATES} committed, with {len(results)} result(s)"
        raise Failed(problem, f"Do not rely on idempotency keys here. {_REPORT}")
    return f"1 of {_DUPLICATES} committed, and all got its result"


def _retry(database: Any) -> str:
    """Check that an attempt may name the previous attempt, to inherit its lock priority."""
    attempts = itertools.count(1)

    def fail_once(txn: Any) -> None:
        _read(txn)
        if next(attempts) == 1:
            raise _Again

    policy = RetryPolicy(retry_on=_Again)
    try:
        run_with_retry(database, fail_once, policy=policy, **_OPTIONS)
    except (api.InvalidArgument, api.FailedPrecondition) as error:
        fix = f"Set GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW=false. {_REPORT}"
        raise Failed(f"it was refused: {error.message}", fix) from None
    return "it may follow on from its predecessor"


def _times(database: Any) -> str:
    plain = functools.partial(run_with_retry, database, _read, **_OPTIONS)
    calls: dict[str, Callable[[], None]] = {
        "plain": plain,
        "settled": functools.partial(plain, policy=RetryPolicy(settle_commits=True)),
        "keyed": lambda: run_once(database, _new_key(), _read, **_KEYED),
    }
    times = {kind: timeit.repeat(calls[kind], number=1, repeat=_TIMED_CALLS) for kind in calls}
    return ", ".join(f"{kind} {statistics.median(times[kind]) * 1000:.1f} ms" for kind in times)


async def _resend_a_commit(outside: Outside) -> str:
    """Check that a Commit which is sent twice gets the same timestamp twice."""
    commit = await _begin_with_marker(outside, OVERRIDES.new_id())
    first, second = await commit(), await _answer_to(commit)
    if first != second:
        problem = f"it had committed at {first}, and then got the answer {second}"
        raise Failed(problem, f"Use RetryPolicy(settle_commits=True) everywhere. {_REPORT}")
    return "it got the same answer"


async def _commit_after_a_fence(outside: Outside) -> str:
    """Check that a fence stops a Commit with the same marker."""
    marker = OVERRIDES.new_id()
    commit = await _begin_with_marker(outside, marker)
    await outside.write(inserting(marker, FENCE))
    answer = await _answer_to(commit)
    if not isinstance(answer, datetime | api.AlreadyExists):  # The emulator ended the transaction.
        answer = await _answer_to(await _begin_with_marker(outside, marker))
    if not isinstance(answer, api.AlreadyExists):
        problem = f"a Commit that came after it got the answer {answer}"
        raise Failed(problem, f"Do not rely on settled commits or resolve() here. {_REPORT}")
    return "it stopped a late Commit"


async def _begin_with_marker(outside: Outside, marker: str) -> Callable[[], Awaitable[datetime]]:
    """Begin a transaction that inserts a marker, and return what sends its Commit."""
    request = outside.commit_of(inserting(marker, MARKER))
    begin = {"options": request.single_use_transaction, "mutation_key": request.mutations[0]}
    begin.update(session=request.session, request_options=request.request_options)
    begun = await outside.send("begin_transaction", begin)
    request.transaction_id, request.precommit_token = begun.id, begun.precommit_token or None
    rpc = Rpc(outside.sender, "commit", request)

    async def commit() -> Any:
        while "precommit_token" in (reply := await rpc.send(outside.until)):
            request.precommit_token = reply.precommit_token
        return reply.commit_timestamp

    return commit


async def _answer_to(commit: Callable[[], Awaitable[datetime]]) -> datetime | Exception:
    """Return a Commit's timestamp or its refusal. Raise an outage, so the exercise restarts."""
    try:
        return await commit()
    except api.GoogleAPICallError as error:
        if failures.is_transient(error) or failures.is_cut_short(error):
            raise
        return error


def _read(txn: Any) -> None:
    from google.cloud.spanner_v1 import KeySet

    list(txn.read(COMMITS.name, ["id"], KeySet([[OVERRIDES.new_id()]])))


def _new_key() -> str:
    return f"spanner-retry check {OVERRIDES.new_id()}"
