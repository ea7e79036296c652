"""The project's own tests, which pytest-django runs."""

import contextlib
import io
import subprocess

import pytest
from bank.hooks import send
from bank.models import Account
from django.core.management import call_command
from django.db import connection, transaction
from django.http import Http404, JsonResponse
from django.test import Client, TestCase, override_settings
from django.urls import path

from spanner_retry import SideEffectError, TransactionUsageError, after_commit, after_rollback
from spanner_retry.django import atomic, idempotent

calls = []


@atomic(idempotency_key=lambda name: name)
def open_account(name):
    Account.objects.create(id=name, balance=1)
    after_commit(calls.append, name)
    return name


class InATestCase(TestCase):
    def setUp(self):
        calls.clear()

    @classmethod
    def setUpTestData(cls):
        Account.objects.create(id="ann", balance=5)

    def test_a_key_lasts_for_the_test(self):
        with self.captureOnCommitCallbacks(execute=True) as callbacks:
            assert [open_account("bob"), open_account("bob")] == ["bob"] * 2
            assert calls == []
        assert (len(callbacks), calls, Account.objects.count()) == (1, ["bob"], 2)

    test_a_key_does_not_outlast_its_test = test_a_key_lasts_for_the_test

    def test_atomic_sees_the_tests_rows_and_leaves_its_callbacks_as_they_were_queued(self):
        @atomic
        def callback():
            transaction.on_commit(calls.clear, robust=True)
            return open_account("bob"), Account.objects.get(id="ann").balance

        with self.captureOnCommitCallbacks() as callbacks, self.assertNumQueries(2):
            assert callback() == ("bob", 5)
        assert (callbacks[0], len(callbacks), connection.run_on_commit[0][2]) == (
            calls.clear,
            2,
            True,
        )

    def test_a_block_of_the_tests_own_code_is_still_refused(self):
        with pytest.raises(TransactionUsageError, match="open Django"), transaction.atomic():
            open_account("bob")


@idempotent(scope=lambda request: "ann")
def open_by_post(request):
    name = request.POST["name"]
    if name != "nobody":
        Account.objects.create(id=name, balance=1)
    if name != "bob":
        raise Http404
    return JsonResponse({"opened": name})


urlpatterns = [path("", open_by_post)]


@override_settings(ROOT_URLCONF=__name__)
def post(name):
    response = Client().post("/", {"name": name}, headers={"Idempotency-Key": name})
    return response.status_code, response.get("Idempotent-Replayed")


def test_an_endpoint_and_its_decline_are_replayed(db):
    answers = [post(name) for name in ("nobody", "nobody", "bob", "bob")]
    assert answers == [(404, None), (404, "true"), (200, None), (200, "true")]
    assert Account.objects.count() == 1


def test_an_endpoint_that_wrote_and_declined_marks_the_transaction(db):
    assert post("cy") == (404, None) and transaction.get_rollback()


def fail():
    open_account("bob")
    after_rollback(calls.append, "undone")
    raise LookupError


def swallow_a_side_effect():
    with contextlib.suppress(Exception):
        subprocess.call(["true"])


@pytest.mark.parametrize(
    ("step", "error"), [(fail, LookupError), (swallow_a_side_effect, SideEffectError)]
)
def test_a_failure_marks_the_transaction(db, step, error):
    calls.clear()
    with pytest.raises(error):
        atomic(step)()
    assert (transaction.get_rollback(), connection.run_on_commit) == (True, [])
    assert calls == (["undone"] if step is fail else [])
    with pytest.raises(transaction.TransactionManagementError):
        open_account("cy")


def test_a_read_that_fails_does_not_mark_the_transaction(db):
    with pytest.raises(Account.DoesNotExist):
        atomic(read_only=True)(lambda: Account.objects.get(id="nobody"))()
    assert Account.objects.count() == 0


def test_a_dry_run_marks_the_transaction(db):
    assert atomic(lambda: transaction.set_rollback(True) or "dry")() == "dry"
    assert transaction.get_rollback()


@pytest.mark.spanner_replay
def test_atomic_in_a_tests_transaction_runs_once_even_under_replay(db):
    atomic(lambda: Account.objects.create(id="bob", balance=1))()
    assert Account.objects.count() == 1


def test_a_durable_hook(db, django_capture_on_commit_callbacks, capfd):
    with django_capture_on_commit_callbacks(execute=True):
        atomic(lambda: (open_account("bob"), after_commit(send, "bob")))()
    assert capfd.readouterr().out == "bob has 1\n"


def test_the_hooks_fixture(db, spanner_hooks):
    open_account("bob")
    assert [hook.args for hook in spanner_hooks] == [("bob",)]


def test_earlier_tests_committed_nothing(db):
    assert Account.objects.count() == 0


@pytest.mark.parametrize("_", range(2))
def test_a_flush_forgets_keys(transactional_db, _):
    open_account("bob")
    call_command("dumpdata", stdout=(out := io.StringIO()))
    assert Account.objects.count() == 1 and "spanner_retry" not in out.getvalue()
