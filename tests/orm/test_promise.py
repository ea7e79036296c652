"""What holds through every ORM."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
from random import Random

import pytest
from google.api_core import exceptions as api
from google.cloud import spanner_dbapi

from spanner_retry import (
    CommitOutcomeUnknown,
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    run_with_retry,
    run_with_retry_async,
    transactional,
)
from spanner_retry._core.client.classes import PRIVATE_NAMES
from spanner_retry.outbox import Relay

from .. import chaos
from .. import wire_faults as wire
from ..core.test_fault_table import CASES, ROOMY
from ..harness import (
    CREDIT,
    DEBIT,
    DUPLICATE,
    MOVED_ONCE,
    SLACK,
    UNTOUCHED,
    mostly_long,
    time_limit,
)
from ..outbox.kit import Mail
from ..sweep import Sweep, TimeLimit
from ..wire_faults import forget_rpcs, inject
from .bank import AsTheClient

each_orm = pytest.mark.parametrize("orm", ["Session", "Django"], indirect=True)
# An ORM sends no mutations and no Read.
FAULTS = [
    name
    for name, case in CASES.items()
    if not (case.blind or name.endswith(("at read", "on a stream")))
]


@each_orm
@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
@pytest.mark.parametrize("name", mostly_long(FAULTS, every=6))
def test_a_call_ends_as_promised(name, orm, sessions):
    case = CASES[name]
    policy = case.policy or ROOMY
    case.inject(orm.faults)

    if case.raises is None:
        assert orm.run(orm.transfer, policy=policy) == "moved"
        assert orm.receipts == [case.attempts]
    else:
        with pytest.raises(Exception) as caught:
            orm.run(orm.transfer, policy=policy)
        error = caught.value
        while issubclass(case.raises, api.GoogleAPICallError) and type(error) is not case.raises:
            error = error.__cause__  # The ORM has classes of its own for some.
        assert (type(error), orm.receipts) == (case.raises, [])

    applied = case.raises is None if case.applied is None else case.applied
    assert orm.balances() == (MOVED_ONCE if applied else UNTOUCHED)
    assert orm.attempts == list(range(1, case.attempts + 1))
    assert orm.elapsed < policy.deadline + policy.grace + SLACK


@each_orm
@pytest.mark.with_tables
@pytest.mark.long
def test_every_report_matches_the_ledger(orm):
    chaos.unleash(orm.faults, Random(7))
    endings, _ = chaos.run_round(AsTheClient(orm), Random(7), calls=60, workers=3, settle=True)
    assert endings["committed"] > 15


@each_orm
@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.long
def test_an_interruption_anywhere_leaves_nothing_behind(orm, sessions):
    points, problems = Sweep(AsTheClient(orm), "commit", TimeLimit).run(itertools.count())
    assert problems == []
    assert points > 50


@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
def test_a_call_sends_no_more_rpcs_than_the_plain_orm(orm, sessions):
    sent = []
    for run in orm.run, orm.plainly:
        forget_rpcs(orm.faults)
        run(orm.transfer)
        sent.append([rpc.method for rpc in orm.wire() if "session" not in rpc.kinds])
    assert sent[0] == sent[1]

    orm.faults.abort("commit")
    orm.plainly(orm.transfer)
    assert orm.balances() == {"alice": 70, "bob": 30}


@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
def test_a_retry_keeps_its_lock_priority_and_its_options(orm, sessions):
    orm.faults.abort("commit")
    orm.run(orm.transfer, transaction_tag="pay", isolation_level="REPEATABLE_READ")
    _, retry = orm.wire("begin")
    previous = retry.begins.read_write.multiplexed_session_previous_transaction_id
    assert previous == orm.wire("commit")[0].transaction_id
    assert (retry.begins.isolation_level, retry.request.request_options.transaction_tag) == (
        2,
        "pay",
    )


def test_threads_on_one_row_lose_no_update(orm):
    debit = transactional(orm.database, contention_key="alice")(orm.debit)

    async def worker():
        debit(), debit()
        orm.assert_left_as_it_was()

    assert orm.together(*[worker] * 4) == [None] * 4
    assert orm.balances()["alice"] == 20


@pytest.mark.with_tables
def test_keys_settling_and_durable_hooks_work_through_an_orm(orm):
    mail = Mail(inline=False)

    def pay(handle, order):
        after_commit(mail.send, order)
        return orm.transfer(handle)

    orm.faults.abort("commit")
    wire.fail_after_effect(orm.faults, "commit", "UNKNOWN")
    assert [orm.once("k", pay, 7), orm.once("k", pay, 7)] == ["moved"] * 2
    assert (Relay(orm.database).drain(), mail.sent, orm.balances()) == (1, [7], MOVED_ONCE)

    def then_an_outage(handle):
        orm.transfer(handle)
        wire.fail_after_effect(orm.faults, "commit", "UNKNOWN")
        orm.faults.fail("PERMISSION_DENIED", "read")

    with pytest.raises(CommitOutcomeUnknown) as caught:
        orm.run(then_an_outage, policy=RetryPolicy(settle_commits=True))
    assert orm.resolve(caught.value.commit_id) is not None


def test_layers_join_across_the_orm_and_the_client(orm, spanner_database):
    handles = []

    @transactional(orm.database, join=True)
    def debit(handle):
        handles.append(handle)
        orm.debit(handle)

    @transactional(spanner_database, join=True)
    def credit(txn):
        txn.execute_update(CREDIT)

    def through_the_orm(handle):
        debit(), credit()
        assert handles[-1] is handle

    orm.faults.abort("commit")
    orm.run(through_the_orm)
    orm.faults.abort("commit")
    run_with_retry(spanner_database, lambda txn: (debit(), credit()))
    assert (orm.balances(), len(orm.wire("commit"))) == ({"alice": 80, "bob": 20}, 4)
    with pytest.raises(TransactionUsageError, match="nested"):
        orm.run(lambda handle: orm.run(orm.debit))


def test_an_error_keeps_its_class_and_shows_spanners_message(orm):
    with pytest.raises(orm.IntegrityError, match=r"Failed to insert row .*bob"):
        orm.run(lambda handle: orm.execute(handle, DUPLICATE))
    assert len(orm.wire("dml")) == 1


def test_a_first_statement_that_fails_may_be_caught(orm):
    def callback(handle):
        with contextlib.suppress(Exception):
            orm.execute(handle, "SELECT Id FROM NoSuchTable")
        return orm.transfer(handle)

    assert (orm.run(callback), orm.balances()) == ("moved", MOVED_ONCE)


@pytest.mark.parametrize("statement", ["debit", "credit"])
def test_a_time_limit_during_the_first_statement_is_not_swallowed(orm, statement):
    def interrupt(rpc):
        rpc.wait(0.2), expire(), rpc.wait(2)
        rpc.fail("UNAVAILABLE")

    with time_limit(TimeLimit) as expire, pytest.raises(TimeLimit):
        inject(orm.faults, "begin", interrupt)
        orm.run(getattr(orm, statement))
    assert (len(orm.wire("begin")), orm.balances()) == (1, UNTOUCHED)


def read_all_then_transfer(handle, orm, seen):
    seen.append(len(orm.execute(handle, "SELECT n FROM UNNEST([1, 2, 3, 4]) AS n")))
    orm.transfer(handle)


def test_a_query_that_fails_after_its_first_rows_does_not_look_complete(orm):
    wire.stream_row_by_row(orm.faults, wire.once_at(2, "PERMISSION_DENIED"))
    with pytest.raises(api.PermissionDenied):
        orm.run(read_all_then_transfer, orm, seen := [])
    assert (seen, orm.balances()) == ([], UNTOUCHED)


def test_a_query_that_is_aborted_after_its_first_rows_does_not_look_complete(orm):
    wire.stream_row_by_row(orm.faults, wire.once_at(2, "ABORTED"))
    orm.run(read_all_then_transfer, orm, seen := [])
    assert (seen, orm.balances()) == ([4], MOVED_ONCE)


def test_a_time_limit_between_rows_is_not_swallowed(orm):
    def interrupt(rpc, index):
        if index == 2:
            rpc.wait(0.2), expire(), rpc.wait(2)

    with time_limit(TimeLimit) as expire, pytest.raises(TimeLimit):
        wire.stream_row_by_row(orm.faults, interrupt)
        orm.run(read_all_then_transfer, orm, seen := [])
    assert (seen, orm.balances()) == ([], UNTOUCHED)


def test_a_failed_executemany_cannot_be_built_on(orm):
    def callback(handle):
        orm.transfer(handle)
        with pytest.raises(Exception, match="bob"):
            orm.insert_many(handle, "carol", "bob")

    with pytest.raises(TransactionUsageError, match="executemany"):
        orm.run(callback)
    assert (orm.receipts, orm.balances()) == ([], UNTOUCHED)


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("COMMIT", "Return to commit"),
        (" /* now */ commit transaction;", "Return to commit"),
        ("ROLLBACK", "raise to roll back"),
        ("BEGIN", "begins and ends"),
        ("SAVEPOINT a", "Spanner has none"),
        ("-- Why not\ndrop table Ledger", "outside the call"),
    ],
)
def test_sql_that_has_no_place_in_a_callback_is_refused_even_if_caught(orm, sql, words):
    def callback(handle):
        orm.transfer(handle)
        with contextlib.suppress(Exception):
            orm.execute(handle, sql)

    with pytest.raises(TransactionUsageError, match=words):
        orm.run(callback)
    assert (orm.receipts, orm.balances()) == ([], UNTOUCHED)


def test_a_batch_that_is_never_run_is_noticed(orm):
    def callback(handle):
        cursor = getattr(handle, "cursor", None) or sqlalchemy_connection(handle).connection.cursor
        cursor().execute("START BATCH DML")
        cursor().execute(DEBIT)

    def sqlalchemy_connection(handle):
        return handle.connection() if callable(handle.connection) else handle

    with pytest.raises(TransactionUsageError, match="RUN BATCH"):
        orm.run(callback)


def test_a_second_connection_may_not_write(orm, direct):
    def callback(handle):
        orm.debit(handle)
        spanner_dbapi.Connection(direct._instance, direct).cursor().execute(CREDIT)

    with pytest.raises(SideEffectError, match="second session or connection"):
        orm.run(callback)
    assert orm.balances() == UNTOUCHED


def test_the_async_api_is_refused(orm):
    with pytest.raises(TransactionUsageError, match="to_thread"):
        asyncio.run(run_with_retry_async(orm.database, orm.transfer))


def test_no_orm_is_imported_unless_it_is_used():
    code = """
import sys, spanner_retry.outbox, spanner_retry.testing as kit
spanner_retry.run_with_retry(kit.FakeDatabase(), lambda txn: None)
assert not {"django", "sqlalchemy", "google.cloud.spanner_dbapi"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_executemany_that_is_refused_whole_dooms_the_attempt_too(orm):
    def callback(handle):
        orm.debit(handle)
        orm.faults.fail("INVALID_ARGUMENT", "dml")
        with pytest.raises(Exception, match="Injected"):
            orm.credit(handle)

    with pytest.raises(TransactionUsageError, match="executemany"):
        orm.run(callback)
    assert orm.balances() == UNTOUCHED


def test_a_driver_whose_private_names_have_moved_is_refused(orm, monkeypatch):
    monkeypatch.setitem(PRIVATE_NAMES, "DB-API Connection", ("_moved",))
    with pytest.raises(TransactionUsageError, match="DB-API Connection has no _moved"):
        orm.run(orm.transfer)
    assert orm.attempts == []
