"""Django's objects that a call is given, in a rerun and after the call."""

import asyncio
import functools
import io
import re
import sys
import types

import pytest

from ..wire_faults import forget_rpcs

pytest.importorskip("django")

from ..orm.django_app import Account  # isort: skip
from django import forms
from django.contrib import messages
from django.contrib.auth.middleware import AuthenticationMiddleware
from django.contrib.auth.models import User
from django.contrib.messages.storage.cookie import CookieStorage
from django.contrib.sessions.backends.db import SessionStore
from django.core import mail
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.core.handlers.asgi import ASGIRequest
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.test import AsyncClient, Client, RequestFactory, override_settings
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.views import View
from rest_framework import serializers

from spanner_retry import RetryPolicy, SideEffectError, TransactionUsageError, current_attempt
from spanner_retry._web import body
from spanner_retry.django import atomic

from ..docs.test_docs import BLOCKS
from ..harness import UNTOUCHED
from ..orm.shop import models
from ..orm.shop.kit import serving, spanner_ddl  # noqa: F401
from ..orm.shop.models import Document, Invoice, Wallet

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)

SHARED = []


@pytest.fixture
def abort(orm, spanner_no_backoff):
    return functools.partial(orm.faults.abort, "commit", times=2)


def store(text):
    Document.objects.create(text=text.decode())
    return HttpResponse()


def stored():
    return [each.text for each in Document.objects.all()]


def a_request(**files):
    request = RequestFactory().post("/", {k: SimpleUploadedFile(k, v) for k, v in files.items()})
    request.session, request._messages = SessionStore(), CookieStorage(request)
    return request


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_instances_of_a_queryset_are_put_back(orm, abort, is_loaded):
    @atomic
    def add_ten(accounts):
        for account in accounts:
            account.balance += 10
        Account.objects.bulk_update(accounts, ["balance"])

    accounts = Account.objects.all()
    assert not is_loaded or len(accounts) == 2
    abort()
    add_ten(accounts)
    assert orm.balances() == {"alice": 110, "bob": 10}


@atomic
def add_ten_to(items):
    accounts = [each[-1] if type(each) is tuple else each for each in items]
    for account in accounts:
        account.balance += 10
    Account.objects.bulk_update(accounts, ["balance"])


@pytest.mark.parametrize(
    "items",
    [
        lambda accounts: (each for each in accounts),
        lambda accounts: enumerate(filter(None, accounts)),
        lambda accounts: accounts.in_bulk().values(),
        lambda accounts: accounts.in_bulk().items(),
        lambda accounts: Paginator(list(accounts), 5).page(1),
        lambda accounts: Paginator(accounts, 5).page(1),
    ],
    ids=["generator", "iterator", "values", "items", "page of a list", "page"],
)
def test_instances_in_a_container_or_an_iterator_are_put_back(orm, abort, items):
    given = items(Account.objects.order_by("id"))
    abort()
    add_ten_to(given)
    assert orm.balances() == {"alice": 110, "bob": 10}


@pytest.mark.parametrize(
    "items",
    [
        lambda: Account.objects.iterator(),
        lambda: Account.objects.values_list("balance").iterator(),
        lambda: (Account.objects.update(balance=0) for _ in range(1)),
        lambda: (each for each in range(1) if Account.objects.update(balance=0) < 0),
    ],
    ids=["instances", "values", "a write", "a write and no item"],
)
def test_an_iterator_that_used_an_aborted_transaction_is_not_replayed(orm, abort, items):
    abort(times=1)
    with pytest.raises(TransactionUsageError, match="Pass the QuerySet"):
        atomic(lambda rows: list(rows))(items())
    assert orm.balances() == UNTOUCHED
    atomic(lambda rows: list(rows))(items())


def test_what_a_generator_does_to_a_related_instance_stays(orm, abort):
    def invoices():
        wallet = Wallet(owner="ann", balance=0)
        for amount in 10, 20, 30:
            wallet.balance += amount
            yield Invoice(wallet=wallet, amount=amount)

    @atomic
    def save(items):
        (items := list(items))[0].wallet.save()
        Invoice.objects.bulk_create(items)

    abort()
    save(invoices())
    assert Wallet.objects.get().balance == 60 and Wallet.objects.get().invoice_set.count() == 3


def test_a_related_manager_leads_to_what_was_prefetched(orm, abort):
    Invoice.objects.create(wallet=Wallet.objects.create(owner="ann", balance=0), amount=5)

    @atomic
    def double(invoices):
        [invoice] = invoices.all()
        invoice.amount *= 2
        Invoice.objects.bulk_update([invoice], ["amount"])

    abort()
    double(Wallet.objects.prefetch_related("invoice_set").get().invoice_set)
    assert Invoice.objects.get().amount == 10


@pytest.mark.parametrize("way", ["create", "update", "closure", "with its serializer"])
def test_a_serializers_data_may_be_popped(orm, abort, way):
    def write(data, attempts):
        attempts.append(current_attempt().number)
        return store(data.pop("text", "lost").encode())

    class Serializer(serializers.Serializer):
        text = serializers.CharField()

        @atomic
        def create(self, validated_data):
            return write(validated_data, attempts)

        @atomic
        def update(self, instance, validated_data):
            return write(validated_data, instance)

    def nested(validated_data):
        atomic(lambda: write(validated_data, attempts))()

    attempts = []
    serializer = Serializer(attempts if way == "update" else None, data={"text": "kept"})
    serializer.is_valid(raise_exception=True)
    abort()
    if way == "closure":
        nested({**serializer.validated_data})
    elif way == "with its serializer":
        atomic(lambda _, data: write(data, attempts))(serializer, serializer.validated_data)
    else:
        serializer.save()
    assert (stored(), attempts) == (["kept"], [3])


@pytest.mark.parametrize("way", ["self", "partial", "closure", "container", "lazy", "helper"])
def test_an_instance_is_put_back_however_the_function_reaches_it(orm, abort, way):
    def debit(account):
        if account.balance == 100:  # A retry that found 90 would skip the work.
            account.balance -= 10
            account.save()

    def helper():
        debit(alice)

    alice = Account.objects.get(id="alice")
    abort()
    {
        "self": atomic(types.MethodType(debit, alice)),
        "partial": atomic(functools.partial(debit, account=alice)),
        "closure": atomic(lambda: debit(alice)),
        "helper": atomic(functools.partial(lambda inner=atomic(helper): inner())),  # noqa: B008
        "container": lambda: atomic(lambda legs: debit(legs[0]["from"]))([{"from": alice}]),
        "lazy": lambda: atomic(debit)(SimpleLazyObject(lambda: Account.objects.get(id="alice"))),
    }[way]()
    assert orm.balances()["alice"] == 90


def test_related_and_deleted_instances_are_put_back(orm, abort):
    Invoice.objects.create(wallet=Wallet.objects.create(owner="ann", balance=0), amount=5)
    wallet = Wallet.objects.prefetch_related("invoice_set").get()

    @atomic
    def settle(wallet):
        for invoice in wallet.invoice_set.all():
            invoice.wallet.balance += invoice.amount
            invoice.delete()
        wallet.save()

    abort()
    settle(wallet)
    assert (Wallet.objects.get().balance, Invoice.objects.count()) == (5, 0)


def test_an_instance_that_is_put_back_is_not_reloaded(orm, abort):
    alice = Account.objects.get(id="alice")
    Account.objects.filter(id="alice").update(balance=50)
    abort()
    assert atomic(lambda: (Account.objects.count(), alice.balance))() == (2, 100)


def test_noting_sends_no_query_and_a_lazy_user_alone_leads_to_its_request(orm, abort):
    (client := Client()).force_login(User.objects.create_user("ann"))
    request = a_request()
    request.session = SessionStore(client.session.session_key)
    AuthenticationMiddleware(print).process_request(request)
    atomic(print)()  # Creates a session.
    forget_rpcs(orm.faults)
    atomic(lambda *_: None)(request, Account.objects.all(), Document(scan="missing"))
    assert orm.wire() == []

    @atomic
    def rename(user):
        user.username += "!"
        user.save()

    abort()
    rename(request.user)
    assert User.objects.get().username == "ann!"


def test_what_threads_may_share_is_left_alone(orm, abort):
    built, own, given = [], [], []
    service = SimpleLazyObject(lambda: built.append(1) or types.SimpleNamespace(calls=[]))

    class Count(View):
        of_the_class, of_the_url = [], None

        def setup(self, request):
            super().setup(request)
            self.of_the_request, request.own, request.shared, request.service = (
                [],
                own,
                SHARED,
                service,
            )

        @method_decorator(atomic)
        def get(self, request):
            lists = self.of_the_request, self.of_the_class, self.of_the_url, request.service.calls
            for each in *lists, own, request.shared:
                each.append(Account.objects.count())
            return [len(each) for each in (*lists, own, request.shared)]

    SHARED.clear()
    abort()
    assert Count.as_view(of_the_url=given)(RequestFactory().get("/")) == [1, 3, 3, 3, 1, 3]
    assert built == [1]


def test_what_a_session_stores_goes_back_although_the_function_holds_it_too(orm, abort):
    request = a_request()
    cart = request.session["cart"] = []
    abort()
    atomic(lambda: (cart.append("pen"), request.session.save()))()
    assert cart == ["pen"]


def test_after_a_failure_a_forms_errors_and_a_message_reach_the_user(orm):
    request, form, dave = a_request(), forms.Form({}), Account(id="dave", balance=1)
    form.add_error(None, "Before")

    @atomic
    def refuse():
        form.add_error(None, "Too little")
        messages.error(request, "Refused")
        dave.save()
        if current_attempt().number == 2:
            raise LookupError

    orm.faults.abort("commit")
    with pytest.raises(LookupError):
        refuse()
    assert list(form.non_field_errors()) == ["Before", "Too little"]
    assert (list(map(str, messages.get_messages(request))), dave._state.adding) == (
        ["Refused"],
        True,
    )


READERS = {
    "body": lambda request: request.body,
    "read": lambda request: request.read(3) + request.readline() + request.read(),
    "lines": b"".join,
    "more each time": lambda request: request.read(current_attempt().number * 7),
}


@pytest.mark.parametrize("server", ["WSGI", "ASGI"])
@pytest.mark.parametrize("how", READERS)
def test_a_body_is_read_again(orm, abort, how, server):
    text = b"one\ntwo\nthree\nfour"
    request = RequestFactory().post("/", text, "text/plain")
    if server == "ASGI":
        request = ASGIRequest({"path": "/", "method": "POST"}, io.BytesIO(text))
    abort()
    atomic(lambda: store(READERS[how](request)))()
    assert stored() == [text.decode()]


def test_each_call_of_a_request_goes_on_where_the_last_one_stopped(orm, abort):
    request = RequestFactory().post("/", b"a\nb\nc\nd\n", "text/plain")
    for _ in range(2):
        abort()
        atomic(lambda: store(request.readline()))()
        assert request.readline() in (b"b\n", b"d\n")
    assert sorted(stored()) == ["a\n", "c\n"]


def test_a_body_that_is_too_long_to_keep_fails_only_a_retry(orm, monkeypatch):
    monkeypatch.setattr(body, "MOST_BYTES", 10)
    view = atomic(lambda request: store(b"".join(iter(lambda: request.read(4), b""))))
    orm.faults.abort("commit")
    with pytest.raises(TransactionUsageError, match=r"streamed the body.*before the call"):
        view(RequestFactory().post("/", b"x" * 11, "text/plain"))
    assert stored() == []
    view(RequestFactory().post("/", b"x" * 11, "text/plain"))
    assert stored() == ["x" * 11]


@pytest.mark.parametrize("server", ["WSGI", "ASGI"])
def test_a_view_may_choose_its_upload_handlers(orm, abort, server):
    @atomic
    def view(request):
        request.upload_handlers = [TemporaryFileUploadHandler(request)]
        assert request.FILES["f"].temporary_file_path()
        return store(request.FILES["f"].read())

    abort()
    with serving(view):
        data = {"f": SimpleUploadedFile("f", b"scan")}
        Client().post("/", data) if server == "WSGI" else asyncio.run(AsyncClient().post("/", data))
    assert stored() == ["scan"]


@pytest.mark.parametrize("size", [10, 3000])
@override_settings(FILE_UPLOAD_MAX_MEMORY_SIZE=1000)
def test_an_upload_parsed_before_the_call_is_rewound(orm, abort, size):
    request = a_request(f=b"x" * size)
    request.FILES["f"].read(2)
    abort()
    atomic(lambda: store(request.FILES["f"].read()))()
    request.close()
    assert stored() == ["x" * (size - 2)]


def test_the_test_backend_sends_no_mass_mail_from_a_callback(orm, monkeypatch):
    monkeypatch.setattr(mail, "outbox", [], raising=False)
    with pytest.raises(SideEffectError, match="sending an email") as caught:
        atomic(lambda: (orm.debit(), mail.send_mass_mail([("Hi", "", "a@b.c", ["d@e.f"])])))()
    assert (mail.outbox, orm.balances()) == ([], UNTOUCHED)
    assert "allow_modules" not in str(caught.value)


@pytest.mark.parametrize("backend", ["FileSystemStorage", "InMemoryStorage"])
@pytest.mark.parametrize("size", [10, 3000])
def test_the_storage_that_the_guard_names_can_be_allowed(orm, abort, tmp_path, backend, size):
    storages = {"default": {"BACKEND": f"django.core.files.storage.{backend}"}}
    with override_settings(MEDIA_ROOT=tmp_path, STORAGES=storages, FILE_UPLOAD_MAX_MEMORY_SIZE=99):
        request = a_request(f=b"x" * size)
        document = Document(scan=request.FILES["f"])
        with pytest.raises(SideEffectError) as caught:
            atomic(Document(scan=ContentFile("x", "name")).save)()
        [module] = re.findall(r'allow_modules=\("(.*?)"', str(caught.value))
        assert module == default_storage.__class__.__module__
        abort()
        atomic(policy=RetryPolicy(allow_modules=module))(document.save)()
        with Document.objects.get().scan as scan:
            assert scan.read() == b"x" * size
        request.close()


@pytest.mark.parametrize("size", [10, 3000])
@pytest.mark.parametrize("is_parsed", [False, True])
def test_the_manuals_recipe_leaves_one_file(orm, abort, tmp_path, monkeypatch, size, is_parsed):
    monkeypatch.setitem(sys.modules, "myapp.models", models)
    [recipe] = [block for block in BLOCKS["django.md"] if "after_rollback" in block]
    exec(recipe, page := {"__name__": "page"})
    with override_settings(MEDIA_ROOT=tmp_path, FILE_UPLOAD_MAX_MEMORY_SIZE=1000):
        request = a_request(scan=b"x" * size)
        assert not is_parsed or request.FILES
        abort()
        page["attach"](request)
        request.close()
    assert [(file.name, file.stat().st_size) for file in tmp_path.iterdir()] == [("scan", size)]
    assert Document.objects.get().scan.name == "scan"
