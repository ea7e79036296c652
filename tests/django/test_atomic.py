import contextlib
import functools
import inspect
import pkgutil
import sys
import types

import pytest

pytest.importorskip("django")

from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models.signals import post_save
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View

from spanner_retry import (
    AfterCommitError,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    run_with_retry,
)
from spanner_retry.django import atomic

from ..docs.test_docs import BLOCKS
from ..harness import MOVED_ONCE, UNTOUCHED
from ..orm import django_app
from ..orm.django_app import Account
from ..outbox.kit import Mail, stored

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)


def test_atomic_passes_no_argument_retries_and_joins(orm):
    @atomic
    def debit(account, *, amount):
        """Takes it."""
        Account.objects.filter(id=account).update(
            balance=Account.objects.get(id=account).balance - amount
        )

    class Teller:
        @atomic(using="default", transaction_tag="move", contention_key=lambda self, n: n)
        def move(self, amount):
            orm.note()
            debit("alice", amount=amount)
            debit("bob", amount=-amount)
            return self

    orm.faults.abort("commit")
    assert (teller := Teller()).move(10) is teller
    assert (orm.balances(), orm.receipts, len(orm.wire("commit"))) == (MOVED_ONCE, [2], 2)
    assert (str(inspect.signature(debit)), debit.__doc__) == ("(account, *, amount)", "Takes it.")
    with pytest.raises(TransactionUsageError, match="nested"):
        atomic(atomic(durable=True)(orm.debit))()


@pytest.mark.with_tables
def test_atomic_takes_an_idempotency_key(orm):
    @atomic(idempotency_key=lambda order: order)
    def pay(order):
        return orm.transfer(connection)

    assert ([pay(1), pay(order=1)], orm.balances()) == (["moved"] * 2, MOVED_ONCE)


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_an_atomic_view_is_retried_or_refused_under_djangos_atomic_requests(
    orm, monkeypatch, atomic_requests
):
    @method_decorator(atomic, name="post")
    class Move(View):
        def post(self, request):
            return HttpResponse(orm.transfer(connection))

    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", Move.as_view())]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    with override_settings(ROOT_URLCONF=urls):
        if atomic_requests:
            with pytest.raises(TransactionUsageError, match="ATOMIC_REQUESTS"):
                Client().post("/")
        else:
            orm.faults.abort("commit")
            assert Client().post("/").content == b"moved"
    assert orm.balances() == (UNTOUCHED if atomic_requests else MOVED_ONCE)


def test_what_atomic_cannot_do_is_a_clear_error(orm):
    async def view(): ...

    with pytest.raises(TransactionUsageError, match="Move its body"), atomic():
        pass
    with pytest.raises(TransactionUsageError, match="sync_to_async"):
        atomic(view)
    with pytest.raises(TransactionUsageError, match="SQLite, not Spanner"):
        atomic(using="local")(orm.debit)()
    with pytest.raises(TransactionUsageError, match="one Django connection"):
        run_with_retry(connections, orm.debit)


def test_on_commit_runs_once_after_the_commit_in_order_with_our_hooks(orm, caplog):
    ran = []

    def saved(**_):
        transaction.on_commit(lambda: ran.append(Account.objects.get(id="alice").balance))

    def callback(handle):
        after_commit(ran.append, "first")
        transaction.on_commit(functools.partial(int, "x"), robust=True)
        with transaction.atomic():
            orm.debit()
        after_commit(ran.append, "last")

    orm.faults.abort("commit")
    post_save.connect(saved, Account)
    try:
        orm.run(callback)
    finally:
        post_save.disconnect(saved, Account)
    assert ran == ["first", 90, "last"] and caplog.text.count("Error calling int") == 1
    with pytest.raises(AfterCommitError):
        orm.run(lambda handle: transaction.on_commit(lambda: 1 / 0))


@pytest.mark.with_tables
def test_on_commit_takes_a_durable_hook(orm):
    hook = functools.partial(Mail(inline=False).send, "bob")
    orm.run(lambda handle: transaction.on_commit(hook, robust=True))
    assert stored(orm.direct) == ["mail"]


def test_get_or_create_and_an_object_from_outside_survive_a_retry(orm):
    dave = Account(id="dave", balance=4)

    def callback(handle):
        dave.save()
        return [
            Account.objects.get_or_create(id=id, defaults={"balance": 3}) for id in ("bob", "cy")
        ]

    orm.faults.abort("commit")
    assert [(each.balance, is_new) for each, is_new in orm.run(callback)] == [(0, False), (3, True)]
    assert orm.balances() == UNTOUCHED | {"cy": 3, "dave": 4}


def test_a_new_instance_is_still_new_in_a_retry(orm):
    dave, seen = Account(id="dave", balance=4), orm.seen
    orm.faults.abort("commit", times=2)
    orm.run(lambda handle: (orm.seen.append(dave._state.adding), dave.save()))
    assert (seen, dave._state.adding, orm.balances()["dave"]) == ([True] * 3, False, 4)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_an_instance_that_is_out_of_reach_is_never_debited_twice(orm, reloads, in_bulk):
    service = types.SimpleNamespace(alice=Account.objects.get(id="alice"))

    @atomic
    def debit():
        if reloads:
            service.alice.refresh_from_db()
        service.alice.balance -= 10
        Account.objects.bulk_update(
            [service.alice], ["balance"]
        ) if in_bulk else service.alice.save()

    orm.faults.abort("commit")
    refusal = pytest.raises(TransactionUsageError, match=r"`balance`.*refresh_from_db")
    with contextlib.nullcontext() if reloads else refusal:
        debit()
    assert orm.balances()["alice"] == (90 if reloads else 100)
    assert type(service.alice._state) is type(Account()._state)


def test_a_thread_that_never_connected_tells_the_connections_handlers(orm):
    statements = []

    def created(connection, **_):
        connection.execute_wrappers.append(lambda run, *args: statements.append(1) or run(*args))

    connection_created.connect(created)
    try:
        orm.run(orm.debit)
    finally:
        connection_created.disconnect(created)
    assert (len(statements), connection.execute_wrappers) == (2, [])


def test_without_autocommit_a_transaction_that_has_begun_is_refused(orm, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "AUTOCOMMIT", False)
    Account.objects.filter(id="bob").update(balance=5)
    with pytest.raises(TransactionUsageError, match="open Django transaction"):
        orm.run(orm.debit)
    connection.rollback()
    orm.run(orm.debit)
    assert orm.balances() == {"alice": 90, "bob": 0}


def leave_a_block_by_an_error():
    with transaction.atomic():
        Account.objects.create(id="cy", balance=1)
        raise LookupError


def and_clear_the_flag():
    with contextlib.suppress(LookupError):
        leave_a_block_by_an_error()
    transaction.set_rollback(False)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (leave_a_block_by_an_error, "rolled back"),
        (and_clear_the_flag, "rolled back"),
        (transaction.atomic(lambda: transaction.set_rollback(True)), "rolled back"),
        (atomic(lambda: transaction.set_rollback(True)), "rolled back"),
        (lambda: Account.objects.create(id="bob", balance=1), "rolled back"),
        (lambda: connection.close(), "rolled back"),
        (transaction.commit, "Return to commit"),
        (transaction.rollback, "raise to roll back"),
        (transaction.savepoint, "savepoint"),
        (lambda: transaction.savepoint_rollback(None), "savepoint"),
    ],
)
def test_a_mistake_commits_nothing_even_if_it_is_caught(orm, mistake, words):
    def callback(handle):
        orm.transfer(handle)
        with contextlib.suppress(Exception):
            mistake()

    with pytest.raises(TransactionUsageError, match=words):
        orm.run(callback)
    assert (orm.balances(), orm.receipts) == (UNTOUCHED, [])


def test_another_database_may_be_read_and_not_written(orm):
    cursor = connections["local"].cursor()
    cursor.execute("CREATE TABLE IF NOT EXISTS log (line TEXT)")
    orm.run(lambda handle: cursor.execute("SELECT * FROM log"))
    with pytest.raises(SideEffectError, match="Django database local"):
        orm.run(lambda handle: cursor.execute("INSERT INTO log VALUES ('x')"))
    assert cursor.execute("SELECT * FROM log").fetchall() == []


@pytest.mark.parametrize("ending", [None, LookupError, KeyboardInterrupt])
def test_the_connection_is_left_as_it_was(orm, ending):
    Account.objects.count()
    wrapper = connections["default"]
    before = dict(vars(wrapper))

    def callback(handle):
        assert handle is wrapper and handle.in_atomic_block
        orm.debit()
        if ending:
            raise ending

    with pytest.raises(ending) if ending else contextlib.nullcontext():
        run_with_retry(wrapper, callback)
    assert vars(wrapper) == before
    assert Account.objects.get(id="alice").balance == (100 if ending else 90)


def test_the_manuals_example_runs(orm, monkeypatch):
    monkeypatch.setitem(sys.modules, "myapp.models", django_app)
    example, settings, view, exempt, _recipe_for_files = BLOCKS["django.md"]
    exec(example + settings + view + exempt, page := {"__name__": "page"})
    assert all(map(pkgutil.resolve_name, [page["INSTALLED_APPS"][1], page["MIDDLEWARE"][1]]))
    assert orm.balances() == MOVED_ONCE
