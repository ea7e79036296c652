"""Django's mail, cache and tasks in a callback. Every server and file here is the test's own."""

import contextlib
import logging
import threading

import pytest

pytest.importorskip("django")

from .django_app import Account  # isort: skip
from asgiref.sync import async_to_sync
from django.core import mail
from django.core.cache import cache
from django.core.cache.backends.base import BaseCache
from django.db import connection, connections, transaction
from django.http import HttpResponse
from django.test import Client, override_settings
from django.utils.log import AdminEmailHandler
from rest_framework.throttling import AnonRateThrottle

from spanner_retry import (
    AfterCommitError,
    RetryPolicy,
    SideEffectError,
    after_commit,
    allow_side_effects,
    read_with_retry,
    run_with_retry,
    set_default_policy,
    side_effect,
)
from spanner_retry.django import atomic
from spanner_retry.testing import FakeDatabase

from .. import servers
from ..harness import MOVED_ONCE, UNTOUCHED
from .shop.kit import OURS, atomic_requests, serving

with_django = pytest.mark.parametrize("orm", ["Django"], indirect=True)


def aborted_twice(fn, **options):
    return run_with_retry(FakeDatabase(aborts=2), lambda txn: fn(), **options)


@pytest.fixture(autouse=True)
def outbox():
    mail.outbox = []
    return mail.outbox


def send(**options):
    return mail.send_mail(
        "Receipt", "Thank you", "shop@example.com", ["bob@example.com"], **options
    )


@with_django
def test_mail_waits_for_the_commit(orm, outbox):
    @atomic
    def check_out(fails):
        orm.transfer(connection)
        assert (send(), outbox) == (1, [])
        return 1 / (not fails)

    with pytest.raises(ZeroDivisionError):
        check_out(True)
    orm.faults.abort(times=2)
    check_out(False)
    assert (len(outbox), orm.balances()) == (1, MOVED_ONCE)


def test_a_message_goes_as_it_was_when_it_was_sent(outbox):
    def callback():
        message = mail.EmailMessage("News", to=[])
        for name in "ab":
            message.to[:] = [f"{name}@example.com"]
            message.send()
        assert mail.EmailMessage("To no one").send() == 0
        with pytest.raises(ValueError, match="Header values"):
            mail.EmailMessage("Two\nlines", to=["a@example.com"]).send()

    aborted_twice(callback)
    assert [each.to for each in outbox] == [["a@example.com"], ["b@example.com"]]


@pytest.mark.parametrize("fail_silently", [False, True])
def test_fail_silently_holds(fail_silently):
    with servers.serve(servers.Smtp) as server:  # It does not answer DATA as it should.
        host, port = server.server_address
        smtp = "django.core.mail.backends.smtp.EmailBackend"
        with (
            override_settings(EMAIL_BACKEND=smtp, EMAIL_HOST=host, EMAIL_PORT=port),
            contextlib.nullcontext() if fail_silently else pytest.raises(AfterCommitError),
        ):
            aborted_twice(lambda: send(fail_silently=fail_silently))
    assert [line for line in server.received if line.lower() == b"data\r\n"] == [b"data\r\n"]


def test_but_a_log_handlers_mail_does_not_wait_and_a_read_sends_none(outbox):
    (logger := logging.Logger("app")).addHandler(AdminEmailHandler())
    with override_settings(ADMINS=[("", "admin@example.com")]), pytest.raises(ZeroDivisionError):
        aborted_twice(lambda: (logger.error("Broken"), 1 / 0))
    with pytest.raises(SideEffectError, match="sending an email"):
        read_with_retry(FakeDatabase(), lambda snapshot: send())
    assert len(outbox) == 1


class Homemade(BaseCache):
    def __init__(self, location, params):
        super().__init__(params)
        self.values = {}

    def get(self, key, default=None, version=None):
        return self.values.get(key, default)

    def set(self, key, value, timeout=None, version=None):
        self.values[key] = value

    add = set

    def delete(self, key, version=None):
        del self.values[key]


@pytest.fixture(params=["locmem.LocMemCache", "filebased.FileBasedCache", "redis.RedisCache", ""])
def backend(request, tmp_path):
    name = (
        f"django.core.cache.backends.{request.param}" if request.param else f"{__name__}.Homemade"
    )
    is_redis = "redis" in name
    with (
        servers.real_redis() if is_redis else contextlib.nullcontext(str(tmp_path)) as location,
        override_settings(CACHES={"default": {"BACKEND": name, "LOCATION": location}}),
    ):
        yield


def test_the_cache_may_be_read_and_not_written(backend):
    assert aborted_twice(lambda: cache.get("code", "none")) == "none"
    aborted_twice(lambda: after_commit(cache.set, "code", 1))
    assert aborted_twice(lambda: (cache.get_many(["code"]), cache.get_or_set("code", 2))) == (
        {"code": 1},
        1,
    )
    for write in (
        lambda: cache.set("code", 2),
        lambda: cache.incr("code"),
        lambda: cache.delete_many(["code"]),
        lambda: cache.get_or_set("other", 2),
        lambda: async_to_sync(cache.aset)("code", 2),
    ):
        with pytest.raises(SideEffectError, match=f"Django's cache by {__name__}"):
            aborted_twice(write)
    assert cache.get_many(["code", "other"]) == {"code": 1}
    aborted_twice(lambda: cache.set("code", 3), policy=RetryPolicy(allow_modules=__name__))
    assert cache.get("code") == 3


def test_the_error_names_the_library_that_wrote():
    class Throttle(AnonRateThrottle):
        rate, key, history, now = "1/s", "key", [], 0

    with pytest.raises(SideEffectError, match=r"cache by rest_framework\.throttling"):
        aborted_twice(Throttle().throttle_success)


@with_django
def test_a_cache_in_this_database_is_a_part_of_the_transaction(orm, direct):
    table = "CREATE TABLE cache (cache_key STRING(255), value STRING(MAX), expires TIMESTAMP)"
    direct.update_ddl([f"{table} PRIMARY KEY (cache_key)"]).result()
    settings = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    orm.faults.abort(times=2)
    with override_settings(CACHES={"default": settings}):
        assert atomic(lambda: cache.add("code", 1))()
    assert len(orm.table("SELECT 1 FROM cache")) == 1


def test_a_write_to_another_database_is_stopped_in_any_call_and_on_any_thread():
    def write():
        with contextlib.suppress(SideEffectError), connections["local"].cursor() as cursor:
            cursor.execute("DELETE FROM anything")

    def on_a_thread():
        (thread := threading.Thread(target=write)).start(), thread.join()

    for callback in write, on_a_thread:
        with pytest.raises(SideEffectError, match="Django database local"):
            aborted_twice(callback)


def a_task():
    mail.outbox.append("ran")


def test_a_task_of_django_6(outbox):
    task = pytest.importorskip("django.tasks").task(a_task)
    for enqueue in lambda: task.enqueue(), lambda: async_to_sync(task.aenqueue)():
        with pytest.raises(SideEffectError, match="enqueueing a Django task"):
            aborted_twice(enqueue)
    aborted_twice(lambda: after_commit(task.enqueue))
    assert outbox == ["ran"]


@with_django
@pytest.mark.parametrize("under", ["our atomic", "Django's own", "an allowed block"])
def test_a_view_that_charges_under_warn(orm, outbox, under):
    def check_out(request):
        with allow_side_effects() if under == "an allowed block" else contextlib.nullcontext():
            side_effect(lambda: outbox.append("charge"))()
        Account.objects.filter(id="alice").update(balance=90)
        return HttpResponse()

    view = check_out
    if under == "Django's own":
        view = transaction.non_atomic_requests(transaction.atomic(check_out))
    orm.faults.abort(retry_delay=0.01)
    set_default_policy(RetryPolicy(side_effects="warn"))
    refusal = pytest.raises(SideEffectError, match="has happened once")
    try:
        with serving(view), atomic_requests(OURS):  # noqa: SIM117
            with refusal if under == "our atomic" else contextlib.nullcontext():
                Client().get("/")
    finally:
        set_default_policy(None)
    assert len(outbox) == (2 if under == "an allowed block" else 1)
    assert (orm.balances() == UNTOUCHED) == (under == "our atomic")
