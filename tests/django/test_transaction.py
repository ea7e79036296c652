"""To Django and to other packages, an attempt is an outermost atomic block."""

import contextlib
import contextvars
import functools
import threading

import pytest

pytest.importorskip("django")

from ..orm.django_app import Account  # isort: skip
from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection, transaction
from django.db.models.signals import post_save

from spanner_retry import (
    CommitOutcomeUnknown,
    TransactionUsageError,
    after_commit,
    after_rollback,
    run_with_retry,
)
from spanner_retry.django import atomic
from spanner_retry.outbox import Relay

from ..harness import MOVED_ONCE, UNTOUCHED
from ..outbox.kit import Mail, stored

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)


@pytest.fixture
def blocks(monkeypatch):
    """What a package that patches `Atomic` sees of the outermost blocks."""
    seen, enter, leave = [], transaction.Atomic.__enter__, transaction.Atomic.__exit__

    def entering(block):
        if not connection.in_atomic_block:
            seen.append("begin")
        enter(block)

    def leaving(block, kind, *details):
        ending = kind.__name__ if kind else "rollback" if connection.needs_rollback else "commit"
        try:
            leave(block, kind, *details)
        except DatabaseError:
            ending = "failed commit"
            raise
        finally:
            seen.extend([ending] * (not connection.in_atomic_block))

    monkeypatch.setattr(transaction.Atomic, "__enter__", entering)
    monkeypatch.setattr(transaction.Atomic, "__exit__", leaving)
    return seen


def test_each_attempt_begins_and_ends_as_it_really_did(orm, blocks):
    orm.faults.abort("commit")
    atomic(lambda: (orm.debit(), after_commit(blocks.append, "hook")))()
    with pytest.raises(ZeroDivisionError):
        atomic(lambda: 1 / 0)()
    atomic(transaction.set_rollback)(True)
    orm.faults.fail("UNKNOWN", "commit")
    with pytest.raises(CommitOutcomeUnknown):
        atomic(orm.debit)()
    assert blocks == [
        *("begin", "Aborted", "begin", "commit", "hook", "begin", "ZeroDivisionError"),
        *("begin", "rollback", "begin", "failed commit"),
    ]


def test_functions_that_join_a_plain_call_share_one_block(orm, blocks, spanner_database):
    run_with_retry(spanner_database, lambda txn: (atomic(orm.debit)(), atomic(orm.debit)()))
    assert (blocks, orm.balances()["alice"]) == (["begin", "commit"], 80)


def test_a_function_that_joins_from_another_thread_leaves_no_block_open(
    orm, blocks, spanner_database
):
    def callback(txn):
        worker = threading.Thread(target=contextvars.copy_context().run, args=[atomic(orm.debit)])
        worker.start(), worker.join()

    run_with_retry(spanner_database, callback)
    assert (blocks, orm.balances()["alice"]) == (["begin", "failed commit"], 90)


def unless_queued(fn):
    if all(entry[1] is not fn for entry in connection.run_on_commit):
        transaction.on_commit(fn)


def in_place_of_the_last(fn):
    connection.run_on_commit = [entry for entry in connection.run_on_commit if entry[1] is not fn]
    transaction.on_commit(fn)


@pytest.mark.parametrize("queue", [unless_queued, in_place_of_the_last])
def test_a_signal_handler_can_queue_its_callback_once(orm, queue):
    calls = []
    reindex = functools.partial(calls.append, "reindex")

    def saved(**_):
        queue(reindex)

    post_save.connect(saved, Account)  # Weakly, so it goes with the test.
    orm.faults.abort("commit")
    atomic(lambda: [orm.debit() for _ in range(5)])()
    post_save.disconnect(saved, Account)
    assert calls == ["reindex"]


@pytest.mark.with_tables
def test_the_outermost_function_may_ask_for_a_rollback(orm):
    mail, undone, unstorable = Mail(), [], object()

    @atomic(idempotency_key=lambda: "k", idempotency_fingerprint=lambda: 1)
    def dry_run():
        orm.transfer(connection)
        after_commit(mail.send, "bob")
        after_rollback(undone.append, True)
        transaction.set_rollback(True)
        assert transaction.get_rollback()
        return unstorable

    assert [dry_run(), dry_run()] == [unstorable] * 2
    assert (orm.balances(), orm.receipts, mail.sent, undone) == (UNTOUCHED, [], [], [True] * 2)
    assert (len(orm.wire("rollback")), orm.table("SELECT 1 FROM spanner_retry_keys")) == (2, [])


def test_a_request_for_a_rollback_can_be_withdrawn(orm):
    atomic(lambda: (orm.transfer(connection), *map(transaction.set_rollback, [True, False])))()
    assert orm.balances() == MOVED_ONCE


def test_set_rollback_false_cannot_commit_what_a_failed_block_left(orm):
    @atomic
    def callback():
        with contextlib.suppress(LookupError), transaction.atomic():
            orm.debit()
            raise LookupError
        transaction.set_rollback(True)
        transaction.set_rollback(False)

    with pytest.raises(TransactionUsageError, match="rolled back"):
        callback()
    assert orm.balances() == UNTOUCHED


def swallow_and_roll_back(step):
    with contextlib.suppress(Exception):
        step()
    transaction.set_rollback(True)
    return "dry"


@pytest.mark.parametrize(
    "step",
    [
        lambda: Account.objects.create(id="bob", balance=1),
        lambda: connection.cursor().execute("SELECT * FROM Nowhere"),
    ],
)
def test_set_rollback_is_refused_after_a_swallowed_database_error(orm, step):
    with pytest.raises(TransactionUsageError, match="rolled back") as caught:
        atomic(lambda: (orm.debit(), swallow_and_roll_back(step)))()
    assert caught.value.__cause__ is not None


def test_set_rollback_is_refused_in_a_function_that_joined(orm, spanner_database):
    with pytest.raises(TransactionUsageError, match="rolled back"):
        run_with_retry(spanner_database, lambda txn: atomic(transaction.set_rollback)(True))


def test_a_swallowed_abort_is_still_retried(orm):
    orm.faults.abort("dml")
    assert atomic(swallow_and_roll_back)(lambda: orm.transfer(connection)) == "dry"
    assert (orm.attempts, orm.balances()) == ([1, 2], UNTOUCHED)


@pytest.mark.with_tables
@pytest.mark.parametrize("wrap", [functools.partial, lambda fn, to: lambda: fn(to)])
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_durable_hook_under_djangos_own_atomic_is_refused(orm, wrap, is_caught):
    mail = Mail()
    with pytest.raises(TransactionUsageError, match=r"django\.atomic"), transaction.atomic():
        orm.debit()
        with contextlib.suppress(*[TransactionUsageError] * is_caught):
            transaction.on_commit(wrap(mail.send, "bob"))
    assert (mail.sent, orm.balances()) == ([], UNTOUCHED)
    with transaction.atomic():
        orm.debit()
    assert orm.balances()["alice"] == 90


@pytest.mark.with_tables
@pytest.mark.parametrize("robust", [False, True])
def test_a_lambda_around_a_durable_hook_is_refused_under_our_atomic(orm, robust):
    mail = Mail()
    with pytest.raises(TransactionUsageError, match="A plain hook would call"):
        atomic(lambda: transaction.on_commit(lambda: mail.send("bob"), robust=robust))()
    atomic(lambda: transaction.on_commit(functools.partial(mail.send, "ann"), robust=robust))()
    assert mail.sent == ["ann"]


@pytest.mark.with_tables
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("max_age", [0, None])
def test_a_relay_replaces_a_dropped_connection(orm, monkeypatch, is_async, max_age):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", max_age)

    def query(_):
        Account.objects.count()
        if len(mail.sent) == 1:
            connection.connection.close()  # Behind Django's back.

    mail = Mail(then=sync_to_async(query) if is_async else query, inline=False)
    mail.queue(orm.direct, *"abcd")
    # Django learns that a connection which it keeps is broken from the first query that fails.
    assert Relay(connection, concurrency=1).drain() == (4 if max_age == 0 else 3)
    assert len(stored(orm.direct)) == (max_age is None)
