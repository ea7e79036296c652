"""Each view gives under our `atomic`, with two aborts, what it gives under Django's with none."""

import contextlib
import logging
import re
from datetime import datetime

import pytest

from ..harness import mostly_long

pytest.importorskip("django")

from ..orm import django_app  # noqa: F401  # isort: skip
from django.contrib.auth.models import Group, User
from django.contrib.auth.tokens import default_token_generator
from django.contrib.contenttypes.models import ContentType
from django.contrib.messages.storage.cookie import CookieStorage
from django.contrib.sessions.backends import cached_db
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.core.cache import cache
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.test import Client, RequestFactory, override_settings

from spanner_retry.django import atomic

from ..orm.shop import urls
from ..orm.shop.kit import OURS, all_models, atomic_requests, spanner_ddl  # noqa: F401
from ..orm.shop.models import Invoice, Wallet

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)

NEW_PASSWORD = {"new_password1": "new", "new_password2": "new"}
INLINES = {
    "invoice_set-TOTAL_FORMS": 2,
    "invoice_set-INITIAL_FORMS": 1,
    "invoice_set-0-id": 1,
    "invoice_set-0-amount": 5,
    "invoice_set-0-DELETE": "on",
    "invoice_set-1-amount": 6,
}


def post(url, data=(), **options):
    return lambda client: client.post(url, dict(data), **options)


def send_json(method, url, data=""):
    return lambda client: getattr(client, method)(url, data, "application/json")


def upload(url, size):
    return lambda client: client.post(url, {"f": SimpleUploadedFile("a.txt", b"x" * size)})


def reset_password(client):
    session = client.session
    session["_password_reset_token"] = default_token_generator.make_token(User.objects.get(id=2))
    session.save()
    return lambda: client.post("/reset/Mg/set-password/", NEW_PASSWORD)


# These have a function of their own under `atomic`, and are also run whole by the middleware.
CONVERTED = {
    "login": post("/login/", {"username": "bob", "password": "old"}),
    "login again": post("/login/", {"username": "ann", "password": "old"}),
    "logout": post("/logout/"),
    "change password": post("/password/", {"old_password": "old", **NEW_PASSWORD}),
    "reset password": reset_password,
    "DeleteView": post("/delete/1/"),
    "session, user and messages": post("/cart/", {"item": "pen"}),
    "nested function": post("/pay/", {"amount": 10}),
    "upload": upload("/upload/", 10),
    "upload on disk": upload("/upload/", 3000),
    "DRF create": send_json("post", "/invoices/", {"wallet": 1, "amount": 10}),
    "DRF create from a form": post("/invoices/", {"wallet": 1, "amount": 10}),
    "DRF create many": send_json("post", "/invoices/", [{"wallet": 1, "amount": 10}] * 2),
    "DRF update": send_json("put", "/invoices/1/", {"wallet": 1, "amount": 10}),
    "DRF partial update": send_json("patch", "/invoices/1/", {"amount": 10}),
    "DRF destroy": send_json("delete", "/invoices/1/"),
    "DRF upload": upload("/documents/", 10),
    "DRF upload on disk": upload("/documents/", 3000),
    "DRF raw upload": lambda client: client.put(
        "/raw/", b"x" * 3000, headers={"Content-Disposition": "attachment; filename=a.txt"}
    ),
}
UNCHANGED = {
    "failed login": post("/login/", {"username": "bob", "password": "wrong"}),
    "DRF list": lambda client: client.get("/invoices/"),
    "admin login": post("/admin/login/", {"username": "ann", "password": "old"}),
    "admin logout": post("/admin/logout/"),
    "admin own password": post("/admin/password_change/", {"old_password": "old", **NEW_PASSWORD}),
    "admin add user": post(
        "/admin/auth/user/add/", {"username": "cy", "password1": "x", "password2": "x"}
    ),
    "admin change user": post(
        "/admin/auth/user/2/change/",
        {"username": "bo", "groups": 1, "date_joined_0": "2026-01-01", "date_joined_1": "00:00"},
    ),
    "admin set password": post(
        "/admin/auth/user/1/password/", {"password1": "x", "password2": "x"}
    ),
    "admin inlines": post("/admin/shop/wallet/1/change/", {"owner": "a", "balance": 7, **INLINES}),
    "admin invalid form": post("/admin/shop/wallet/1/change/", {"owner": "", **INLINES}),
    "admin delete": post("/admin/shop/wallet/1/delete/", {"post": "yes"}),
    "admin action": post(
        "/admin/shop/wallet/", {"action": "delete_selected", "_selected_action": 1, "post": "yes"}
    ),
    "admin editable list": post(
        "/admin/shop/wallet/",
        {
            "form-TOTAL_FORMS": 1,
            "form-INITIAL_FORMS": 1,
            "form-0-id": 1,
            "form-0-balance": 7,
            "_save": "",
        },
    ),
    "simple-history revert": post(
        "/admin/shop/wallet/1/history/1/", {"owner": "a", "balance": 7, "_change_history": ""}
    ),
}


def start_afresh():
    with connection.cursor() as cursor, transaction.atomic():
        for model in all_models(include_auto_created=True):
            cursor.execute(f"DELETE FROM {model._meta.db_table} WHERE true")
        ContentType.objects.clear_cache()
        for number, model in enumerate([User, Group, Wallet], start=1):
            ContentType.objects.create(
                id=number, app_label=model._meta.app_label, model=model._meta.model_name
            )
        ann = User.objects.create_superuser("ann", password="old", id=1)
        User.objects.create_user("bob", password="old", id=2)
        Group.objects.create(id=1, name="clerks")
        Invoice.objects.create(
            id=1, amount=5, wallet=Wallet.objects.create(id=1, owner="ann", balance=100)
        )
        Wallet.history.update(history_date=datetime.fromisoformat("2026-01-01T00:00Z"))
        old = Wallet.history.get()
        Wallet.history.all().delete()
        old.history_id = 1
        old.save()
        (client := Client()).force_login(ann)
        session = client.session
        session["cart"] = ["ink"]
        session.save()
    return client


def without_chance(value):
    text = "a time" if isinstance(value, datetime) else str(value)
    return re.sub(r"\d{12,}|\b[a-zA-Z0-9]{64}\b", "...", text)


def observe(scenario, before_the_request=lambda: None):
    """The response, and every table."""
    client = start_afresh()
    old_key = client.session.session_key
    prepared = scenario(client) if scenario is reset_password else lambda: scenario(client)
    before_the_request()
    response = prepared()
    request = RequestFactory().get("/")
    request.COOKIES = {name: cookie.value for name, cookie in response.cookies.items()}
    seen = {
        "status": response.status_code,
        "body": without_chance(response.content.decode()),
        "headers": {
            k: without_chance(v)
            for k, v in response.items()
            if k not in ("Expires", "Content-Length")
        },
        "cookies": {name: bool(value) for name, value in request.COOKIES.items()},
        "messages": [without_chance(each) for each in CookieStorage(request)],
        "sessions": [
            (each.pk == old_key, SessionStore().decode(each.session_data))
            for each in Session.objects.all()
        ],
    }
    for model in set(all_models(include_auto_created=True)) - {Session}:
        seen[model._meta.db_table] = sorted(
            [*map(without_chance, row)] for row in model.objects.values_list()
        )
    return seen


@pytest.mark.parametrize(
    ("name", "by"),
    mostly_long(
        [(name, "middleware") for name in CONVERTED | UNCHANGED]
        + [(name, "decorator") for name in CONVERTED],
        every=13,
    ),
)
@override_settings(ROOT_URLCONF=urls, FILE_UPLOAD_MAX_MEMORY_SIZE=1000)
def test_two_aborts_change_nothing_in_a_stock_view(
    orm, name, by, caplog, monkeypatch, spanner_no_backoff
):
    scenario = (CONVERTED | UNCHANGED)[name]
    with atomic_requests() if by == "middleware" else contextlib.nullcontext():
        expected = observe(scenario)
    assert expected["status"] < 400

    caplog.set_level(logging.INFO, "spanner_retry")
    if by == "decorator":
        monkeypatch.setattr(urls.Switch, "atomic", atomic)
    with atomic_requests(OURS) if by == "middleware" else contextlib.nullcontext():
        assert observe(scenario, lambda: orm.faults.abort("commit", times=2)) == expected
    ours = [record for record in caplog.records if record.name == "spanner_retry"]
    assert [record.cause for record in ours] == ["aborted"] * 2


@pytest.mark.parametrize("joins", [False, True])
@override_settings(ROOT_URLCONF=urls)
def test_a_drf_view_that_debits_and_then_refuses_commits_nothing(orm, joins, monkeypatch):
    scenario = send_json("post", "/invoices/", {"wallet": 1, "amount": 500})
    with atomic_requests():
        expected = observe(scenario)
    monkeypatch.setattr(urls.Switch, "atomic", atomic if joins else transaction.atomic)
    with atomic_requests(OURS):
        assert observe(scenario) == expected
    assert (expected["status"], expected["shop_wallet"]) == (400, [["1", "ann", "100"]])


@pytest.mark.parametrize("name", mostly_long(["login", "logout", "change password"], every=3))
@override_settings(ROOT_URLCONF=urls, SESSION_ENGINE="django.contrib.sessions.backends.cached_db")
def test_cached_sessions_agree_with_their_rows_after_aborts(orm, name, spanner_no_backoff):
    with atomic_requests():
        expected = observe(CONVERTED[name], cache.clear)
    with atomic_requests(OURS):
        seen = observe(
            CONVERTED[name], lambda: (cache.clear(), orm.faults.abort("commit", times=2))
        )
    assert seen == expected
    prefix = cache.make_key(cached_db.KEY_PREFIX)
    cached = [key.removeprefix(prefix) for key in cache._cache]
    assert {key: cache.get(cached_db.KEY_PREFIX + key) for key in cached} == {
        each.pk: each.get_decoded() for each in Session.objects.all()
    }
