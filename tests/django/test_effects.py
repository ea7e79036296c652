"""Django's mail, cache and tasks in a callback. Every server and file here is the test's own."""

import contextlib
import contextvars
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("django")

from ..orm.django_app import Account  # isort: skip
from asgiref.sync import async_to_sync
from django.core import mail
from django.core.cache import cache, caches
from django.core.cache.backends.base import BaseCache
from django.core.exceptions import DisallowedHost, PermissionDenied
from django.db import connection, connections, transaction
from django.http import Http404, HttpResponse
from django.template import Context, Template
from django.test import Client, override_settings
from django.utils.log import AdminEmailHandler
from django.views.decorators.cache import cache_page
from rest_framework.decorators import api_view
from rest_framework.exceptions import APIException, ValidationError
from rest_framework.throttling import AnonRateThrottle

from spanner_retry import (
    AfterCommitError,
    RetryPolicy,
    SideEffectError,
    after_commit,
    allow_side_effects,
    current_attempt,
    read_with_retry,
    run_with_retry,
    set_default_policy,
    side_effect,
)
from spanner_retry.django import atomic
from spanner_retry.testing import FakeDatabase

from .. import servers
from ..harness import MOVED_ONCE, UNTOUCHED
from ..orm.shop.kit import OURS, atomic_requests, serving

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


@with_django
@pytest.mark.parametrize(
    ("error", "of_drf", "status"),
    [
        (PermissionDenied, False, 403),
        (Http404, False, 404),
        (DisallowedHost, False, 400),
        (ValidationError, True, 400),
        (PermissionDenied, True, 403),
        (APIException, True, 500),
        (KeyError, False, 500),
    ],
)
def test_mail_is_sent_once_for_a_4xx_and_else_is_logged(orm, outbox, caplog, error, of_drf, status):
    def view(request):
        mail.mail_admins(f"Attempt {current_attempt().number}", "")
        orm.transfer(connection)
        raise error

    orm.faults.abort("dml", retry_delay=0.01)
    with (
        serving(api_view()(view) if of_drf else view, ADMINS=[("", "admin@example.com")]),
        atomic_requests(OURS),
    ):
        assert Client(raise_request_exception=False).get("/").status_code == status
    assert [each.subject for each in outbox] == ["[Django] Attempt 2"] * (status < 500)
    assert caplog.text.count("an email was dropped") == (status == 500)
    assert orm.balances() == UNTOUCHED


def test_mail_is_sent_when_a_function_raises_drfs_exception_but_not_if_it_was_refused(outbox):
    def decline(effect):
        send()
        with contextlib.suppress(SideEffectError):
            effect()
        raise ValidationError

    with pytest.raises(SideEffectError):
        aborted_twice(lambda: decline(side_effect(print)))
    assert outbox == []
    with pytest.raises(ValidationError):
        aborted_twice(lambda: decline(int))
    assert len(outbox) == 1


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
def test_fail_silently_applies_to_mail_that_waited(fail_silently):
    with servers.serve(servers.Smtp) as server:  # It does not answer DATA as it should.
        host, port = server.server_address
        smtp = "django.core.mail.backends.smtp.EmailBackend"
        with (
            override_settings(EMAIL_BACKEND=smtp, EMAIL_HOST=host, EMAIL_PORT=port),
            contextlib.nullcontext() if fail_silently else pytest.raises(AfterCommitError),
        ):
            aborted_twice(lambda: send(fail_silently=fail_silently))
    assert [line for line in server.received if line.lower() == b"data\r\n"] == [b"data\r\n"]


def test_a_log_handlers_mail_does_not_wait_and_a_read_sends_none(outbox):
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

    def clear(self):
        self.values.clear()

    def delete(self, key, version=None):
        return self.values.pop(key, None) is not None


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
        cache.clear()
        yield


async def set_from_a_coroutine():
    await cache.aset("code", 2)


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
        lambda: cache.add("other", 2),
        lambda: cache.get_or_set("other", lambda: cache.add("code", 2)),
        lambda: (cache.get_or_set("other", 0), cache.incr("other")),
        lambda: cache.clear(),
        async_to_sync(set_from_a_coroutine),
    ):
        with pytest.raises(SideEffectError, match=f"Django's cache by {__name__}"):
            aborted_twice(write)
    assert cache.get_many(["code", "other"]) == {"code": 1}
    aborted_twice(lambda: cache.set("code", 3), policy=RetryPolicy(allow_modules=__name__))
    assert cache.get("code") == 3


def test_a_held_back_write_is_seen_by_its_attempt_alone_until_the_commit(backend):
    cache.set_many({"old": 1, "other": 2})
    seen = []

    def callback():
        assert cache.get_many(["old", "new"]) == {"old": 1}
        after_commit(lambda: seen.append(cache.get_many(["old", "new"])))
        cache.delete_many(key for key in ["old"])
        cache.get_or_set("new", [3]).append("later")
        assert (cache.get("old", "gone"), "old" in cache, "new" in cache) == ("gone", False, True)
        assert cache.get_many(iter(["old", "new", "other"])) == {"new": [3], "other": 2}
        assert cache.get_or_set("new", 4) == [3]
        with ThreadPoolExecutor() as pool:
            assert pool.submit(cache.get, "old").result() is None
        assert contextvars.Context().run(backend_in_use.get_many, ["old", "new"]) == {"old": 1}

    backend_in_use = caches["default"]
    aborted_twice(callback)
    assert seen == [{"new": [3]}]


def test_the_async_methods_of_the_cache_are_held_back_too(backend):
    async def callback():
        assert await cache.aget_many(["old", "new"]) == {"old": 1}
        await cache.adelete("old")
        assert (await cache.aget_or_set("new", 2), await cache.aget("old")) == (2, None)

    cache.set("old", 1)
    aborted_twice(async_to_sync(callback))
    assert cache.get_many(["old", "new"]) == {"new": 2}


def test_a_call_that_fails_drops_from_the_cache_and_keeps_nothing(backend):
    cache.set("code", 1)
    with pytest.raises(ZeroDivisionError):
        aborted_twice(lambda: (cache.delete("code"), cache.get_or_set("copy", 2), 1 / 0))
    assert cache.get_many(["code", "copy"]) == {}


def test_the_answer_of_a_cache_delete_may_be_used_only_after_the_call(backend):
    cache.set_many({"code": 1, "other": 1})
    assert [bool(aborted_twice(lambda: cache.delete("code"))) for _ in "12"] == [True, False]
    with pytest.raises(SideEffectError, match="the answer of a delete"):
        aborted_twice(lambda: "redeemed" if cache.delete("other") else "used")


def test_a_held_back_delete_does_not_undo_a_later_write_that_is_allowed(backend):
    def callback():
        cache.delete("key")
        with allow_side_effects():
            assert cache.get("key") is None
            cache.set("key", "new")

    cache.set("key", "old")
    aborted_twice(callback)
    assert cache.get("key") == "new"


def test_a_lock_in_the_cache_that_was_taken_at_once_is_never_released_late():
    def locked(allowance):
        with allowance():
            assert cache.add("lock", 1)
        cache.delete("lock")

    aborted_twice(
        lambda: locked(contextlib.nullcontext), policy=RetryPolicy(allow_modules=__name__)
    )
    with pytest.raises(SideEffectError):
        aborted_twice(lambda: locked(allow_side_effects))
    cache.clear()


def test_a_read_only_call_may_fill_the_cache(backend):
    assert read_with_retry(FakeDatabase(), lambda snapshot: cache.get_or_set("copy", 1)) == 1
    assert cache.get("copy") == 1


@with_django
@pytest.mark.parametrize("by", ["cache_page", "the template tag"])
def test_a_cold_page_is_cached_as_the_attempt_that_committed_made_it(orm, by):
    def number():
        Account.objects.filter(id="alice").update(balance=90)
        return current_attempt().number

    tag = "{% load cache %}{% cache 60 part %}{{ number }}{% endcache %}"
    view = {
        "cache_page": cache_page(60)(lambda request: HttpResponse(number())),
        "the template tag": lambda request: HttpResponse(
            Template(tag).render(Context({"number": number}))
        ),
    }[by]
    cache.clear()
    orm.faults.abort("commit", retry_delay=0.01)
    with serving(view), atomic_requests(OURS):
        assert [Client().get("/").content for _ in "12"] == [b"2", b"2"]


def test_the_error_names_the_library_that_wrote():
    class Throttle(AnonRateThrottle):
        rate, key, history, now = "1/s", "key", [], 0

    with pytest.raises(SideEffectError, match=r"cache by rest_framework\.throttling") as caught:
        aborted_twice(Throttle().throttle_success)
    caught.match("SPANNER_RETRY_EXEMPT.*DatabaseCache")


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


def test_enqueueing_a_django_task_is_a_side_effect(outbox):
    task = pytest.importorskip("django.tasks").task(a_task)
    for enqueue in lambda: task.enqueue(), lambda: async_to_sync(task.aenqueue)():
        with pytest.raises(SideEffectError, match="enqueueing a Django task"):
            aborted_twice(enqueue)
    aborted_twice(lambda: after_commit(task.enqueue))
    assert outbox == ["ran"]


@with_django
@pytest.mark.parametrize("under", ["our atomic", "Django's own", "an allowed block"])
def test_a_view_that_charges_under_warn_is_rerun_only_if_allowed(orm, outbox, under):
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
