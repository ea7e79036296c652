"""A first request behaves as it does without `@idempotent`, and a repeat as that first one did."""

import gzip
import hashlib
import json
import tracemalloc
import types
import uuid

import pytest

pytest.importorskip("django")

from ...orm import django_app  # isort: skip
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import connection
from django.http import Http404, HttpResponse, JsonResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, override_settings
from django.urls import path
from django.views.decorators.gzip import gzip_page
from opentelemetry.trace import StatusCode
from rest_framework import exceptions, parsers, response, views

from spanner_retry import TransactionUsageError, after_commit, schema
from spanner_retry.django import idempotent

from ...core.telemetry.conftest import backend  # noqa: F401
from ...harness import DEBIT, SELECT, set_balance
from .test_as_undecorated_fastapi import large_parses  # noqa: F401

pytestmark = pytest.mark.with_tables
REPLAYED = "Idempotent-Replayed"
JSON, BYTES = "application/json", "application/octet-stream"
MULTIPART = "multipart/form-data; boundary=b"
once = idempotent(scope=lambda request: "shop")
EVENTS = []


class TooPoor(Exception):
    """The exception handler of Django REST Framework maps it to 402."""


class Frozen(Exception):
    """The middleware maps it to 402."""


class Watch:
    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        reply = self.get_response(request)
        EVENTS.append(("middleware", reply.status_code))
        reply["X-Request-Id"] = request.headers["X-Caller"]
        return reply

    def process_exception(self, request, error):
        EVENTS.append(("process_exception", type(error)))
        return HttpResponse("frozen", status=402) if isinstance(error, Frozen) else None

    def process_template_response(self, request, reply):
        EVENTS.append(("process_template_response", reply.is_rendered))
        if isinstance(reply, TemplateResponse):
            reply.context_data["shop"] = "the middleware's shop"
        else:
            reply.data = {"wrapped": reply.data}
        return reply


def handle(error, context):
    EVENTS.append(("handler", type(error)))
    if isinstance(error, TooPoor):
        return response.Response({"short": str(error)}, 402, headers={"X-Reason": "funds"})
    return views.exception_handler(error, context)


def handler404(request, exception):
    EVENTS.append(("handler", type(exception)))
    return HttpResponse("no such account", status=404)


@pytest.fixture(scope="module")
def database(spanner_emulator):
    database = spanner_emulator.create_database(schema.ddl("googlesql"))
    yield database
    database.drop()


@pytest.fixture
def key(database):
    """A new key, in a database that is shared by the tests that write nothing of their own."""
    django_app.point_at(database)
    return uuid.uuid4().hex


@pytest.fixture
def bank(threads_bank):
    django_app.point_at(threads_bank.database)
    return threads_bank


def post(view, key="k", body=b"{}", content_type=JSON, caller="ann", raises=True, **headers):
    """Send a request through the whole handler. The reply has the `events` that it caused."""
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view) if isinstance(view, tuple) else path("pay", view)]
    urls.handler404 = handler404
    headers |= {"X-Caller": caller, "Content-Disposition": "attachment; filename=a.bin"}
    headers |= {} if key is None else {"Idempotency-Key": key}
    EVENTS.clear()
    with override_settings(
        ROOT_URLCONF=urls,
        MIDDLEWARE=[f"{__name__}.Watch"],
        REST_FRAMEWORK={"EXCEPTION_HANDLER": f"{__name__}.handle"},
    ):
        client = Client(raise_request_exception=raises)
        reply = client.generic("POST", "/pay", body, content_type, headers=headers)
    reply.events = list(EVENTS)
    return reply


def seen(reply):
    headers = {name.lower(): value for name, value in reply.items() if name != REPLAYED}
    return reply.status_code, reply.content, headers


def undecorated(view):
    return view


def plain(view):
    return lambda decorate: decorate(view)


def rest(view, permission=lambda request: None, **attributes):
    def make(decorate):
        class Pay(views.APIView):
            authentication_classes = ()

            def check_permissions(self, request):
                permission(request)

            @decorate
            def post(self, request):
                return view(request)

        return Pay.as_view(**attributes)

    return make


def raising(kind, *args):
    def pay(request):
        raise kind(*args)

    return pay


def renders_a_template(request):
    template = engines["django"].from_string("{{ paid }} to {{ shop }}")
    return TemplateResponse(request, template, {"paid": 10, "shop": "the view's shop"})


# The view, its status, and whether a repeat is replayed. With `None` it may be or not.
VIEWS = {
    "succeeds": (plain(lambda request: JsonResponse({}, status=201)), 201, True),
    "returns 402": (plain(lambda request: HttpResponse(status=402)), 402, True),
    "renders a template": (plain(renders_a_template), 200, True),
    "raises Http404": (plain(raising(Http404)), 404, True),
    "raises BadRequest": (plain(raising(BadRequest)), 400, True),
    "raises PermissionDenied": (plain(raising(PermissionDenied)), 403, False),
    "raises what middleware maps to 402": (plain(raising(Frozen)), 402, None),
    "raises what nothing handles": (plain(raising(LookupError)), 500, False),
    "DRF succeeds": (rest(lambda request: response.Response({"paid": 10}, 201)), 201, True),
    "DRF raises ValidationError": (rest(raising(exceptions.ValidationError, "no")), 400, True),
    "DRF raises Http404": (rest(raising(Http404)), 404, True),
    "DRF raises Throttled": (rest(raising(exceptions.Throttled, 5)), 429, False),
    "DRF raises APIException": (rest(raising(exceptions.APIException)), 500, False),
    "DRF raises what its handler maps to 402": (rest(raising(TooPoor, 3)), 402, True),
    "DRF raises what middleware maps to 402": (rest(raising(Frozen)), 402, None),
    "DRF raises what nothing handles": (rest(raising(LookupError)), 500, False),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_first_request_is_seen_by_all_as_without_the_decorator(key, name):
    make, status, _ = VIEWS[name]
    expected, reply = (post(make(each), key, raises=False) for each in (undecorated, once))
    assert expected.status_code == status
    assert seen(reply) == seen(expected) and REPLAYED not in reply
    assert reply.events == expected.events


@pytest.mark.parametrize("name", VIEWS)
def test_a_repeat_is_seen_as_the_first_request_was_with_its_own_middlewares_headers(key, name):
    make, status, is_replayed = VIEWS[name]
    post(view := make(once), key, caller="ann", raises=False)
    reply = post(view, key, caller="bob", raises=False)
    expected = post(make(undecorated), key, caller="bob", raises=False)
    assert seen(reply) == seen(expected) and is_replayed in (None, REPLAYED in reply)
    assert reply.events[-1] == ("middleware", status)
    assert len(reply.events) <= len(expected.events)


def form(name):
    return b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\n%b\r\n--b--\r\n' % name


def digest(content):
    return HttpResponse(hashlib.sha256(content).hexdigest())


def sets_the_encoding(request):
    request.encoding = "latin-1"
    return JsonResponse(request.POST.dict())


def reads_in_chunks(request):
    return digest(b"".join(iter(lambda: request.read(65536), b"")))


def reads_the_upload(request):
    return digest(request.data["file"].read())


def reads_the_data(request):
    return request.data


def echoes_the_data(request):
    return JsonResponse(dict(request.data.items()))


class Order:
    def __init__(self, text):
        self.text = text


class OrderParser(parsers.BaseParser):
    media_type = BYTES

    def parse(self, stream, media_type=None, parser_context=None):
        return Order(stream.read())


def after_streaming(decorate):
    view = decorate(lambda request: digest(request.streamed))

    def stream_it(request):
        request.streamed = request.read()
        return view(request)

    return stream_it


UPLOAD = {"parser_classes": [parsers.FileUploadParser]}
LARGE = b"\xff" * 3_000_000 + b"1", b"\xff" * 3_000_000 + b"2"
FORMS, OBJECTS = (form(b"caf\xe9"), form(b"caf\xe8")), (b'{"n": 1.5}', b'{"n": 2.5}')
ASCII_FORMS, SMALL = (form(b"ann"), form(b"bob")), (b"10", b"99")

# The view, a content type, and two bodies that differ in one detail.
READERS = {
    "sets the encoding of a multipart form": (plain(sets_the_encoding), MULTIPART, FORMS),
    "reads 3 MB in chunks": (plain(reads_in_chunks), BYTES, LARGE),
    "reads 3 MB through FileUploadParser": (rest(reads_the_upload, **UPLOAD), BYTES, LARGE),
    "a permission read its JSON": (rest(echoes_the_data, reads_the_data), JSON, OBJECTS),
    "a permission read its form": (rest(echoes_the_data, reads_the_data), MULTIPART, ASCII_FORMS),
}
MAY_BE_REFUSED = {
    "reads the body of a multipart form": (
        plain(lambda request: digest(request.body)),
        MULTIPART,
        ASCII_FORMS,
    ),
    "a permission read its upload": (
        rest(reads_the_upload, reads_the_data, **UPLOAD),
        BYTES,
        SMALL,
    ),
    "a permission read it with a custom parser": (
        rest(
            lambda request: digest(request.data.text), reads_the_data, parser_classes=[OrderParser]
        ),
        BYTES,
        SMALL,
    ),
    "its body was read as a stream": (after_streaming, BYTES, SMALL),
}


@pytest.mark.parametrize("name", READERS | MAY_BE_REFUSED)
def test_a_body_is_read_as_without_the_decorator_after_an_abort_and_is_compared(bank, name):
    make, content_type, (body, other) = (READERS | MAY_BE_REFUSED)[name]
    expected, view = post(make(undecorated), "k", body, content_type), make(once)
    assert expected.status_code == 200
    if name not in MAY_BE_REFUSED:
        bank.faults.abort("commit")
    try:
        first = post(view, "k", body, content_type)
    except TransactionUsageError as error:
        assert name in MAY_BE_REFUSED and "@idempotent" in str(error)
        assert bank.table("SELECT key_hash FROM spanner_retry_keys") == []
        return
    assert (seen(first), first.events) == (seen(expected), expected.events)
    repeat = post(view, "k", body, content_type)
    assert seen(repeat) == seen(expected) and REPLAYED in repeat
    assert post(view, "k", other, content_type).status_code == 422


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if sql == SELECT else None


@pytest.mark.parametrize(
    ("style", "work", "status"), [(plain, "sql", 409), (rest, "orm", 429), (plain, "hook", 429)]
)
def test_a_returned_come_back_later_is_stored_if_anything_commits(bank, style, work, status):
    def pay(request):
        if work == "sql":
            execute(DEBIT)
        elif work == "orm":
            django_app.Account.objects.filter(id="alice").update(balance=90)
        else:
            after_commit(bank.receipts.append, "sent")
        return HttpResponse(status=status)

    view = style(pay)(once)
    replies = [post(view) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [status] * 3
    assert [REPLAYED in reply for reply in replies] == [False, True, True]
    expected = (100, ["sent"]) if work == "hook" else (90, [])
    assert (bank.balances()["alice"], bank.receipts) == expected


def test_a_returned_409_is_not_stored_if_the_view_only_read(bank):
    view = once(lambda request: HttpResponse(status=409 if execute(SELECT)[0][0] == 100 else 201))
    assert post(view).status_code == 409
    bank.direct.run_in_transaction(set_balance, "alice", 500)
    assert post(view).status_code == 201


def pays_if_rich(request):
    execute(DEBIT)
    if execute(SELECT)[0][0] < 100:
        raise TooPoor(10)
    return response.Response({})


def test_a_repeat_cannot_pay_after_drf_mapped_a_domain_error_to_402(bank):
    first = post(view := rest(pays_if_rich)(once))
    assert (first.status_code, bank.balances()["alice"]) == (402, 100)
    bank.direct.run_in_transaction(set_balance, "alice", 500)
    assert seen(post(view)) == seen(first) and bank.balances()["alice"] == 500


def test_a_views_authorization_header_is_sent_once_and_never_stored(bank):
    view = once(lambda request: HttpResponse(headers={"Authorization": "Bearer token"}))
    assert [post(view).get("Authorization") for _ in range(2)] == ["Bearer token", None]
    assert "Bearer" not in str(bank.table("SELECT result FROM spanner_retry_keys"))


@pytest.mark.parametrize("position", ["in decorate_view", "directly under the route"])
def test_django_ninja_is_refused(bank, position):
    ninja = pytest.importorskip("ninja")
    from ninja.decorators import decorate_view

    def pay(request):
        execute(DEBIT)
        return HttpResponse()

    api = ninja.NinjaAPI(urls_namespace=uuid.uuid4().hex, auth=lambda request: "ann")
    with pytest.raises(TransactionUsageError, match="Ninja"):
        api.post("/pay")((decorate_view(once) if position == "in decorate_view" else once)(pay))
        post(api.urls)
    assert bank.balances()["alice"] == 100


def test_gzip_page_below_the_decorator_is_refused_with_the_fix(bank):
    def pay(request):
        execute(DEBIT)
        return HttpResponse("paid " * 100)

    with pytest.raises(TransactionUsageError, match="above"):
        post(once(gzip_page(pay)), **{"Accept-Encoding": "gzip"})
    assert bank.balances()["alice"] == 100


def test_gzip_page_above_the_decorator_suits_each_client(key):
    view = gzip_page(once(lambda request: HttpResponse("paid " * 100)))
    first, repeat = post(view, key, **{"Accept-Encoding": "gzip"}), post(view, key)
    assert gzip.decompress(first.content) == repeat.content == b"paid " * 100
    assert REPLAYED in repeat


@pytest.mark.parametrize("bad_key", [None, "x" * 256], ids=["none", "long"])
def test_large_json_is_not_parsed_for_a_bad_key(key, large_parses, bad_key):  # noqa: F811
    reply = post(once(lambda request: HttpResponse()), bad_key, b"[" + b"1," * 10**6 + b"1]")
    assert (reply.status_code, large_parses) == (400, [])


@pytest.mark.parametrize(
    "permission", [lambda request: None, reads_the_data], ids=["raw", "parsed"]
)
def test_2_mb_of_text_nested_98_deep_takes_under_50_mb(key, permission):
    view = rest(lambda request: HttpResponse(), permission)(once)
    body = "[" * 98 + json.dumps("x" * 2_000_000) + "]" * 98
    post(view, f"{key} warms up")  # What is imported on first use is not counted.
    tracemalloc.start()
    try:
        status = post(view, key, body).status_code
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status == 200 and peak < 50_000_000


@pytest.mark.parametrize("style", [plain, rest])
def test_with_an_optional_key_a_request_without_one_is_a_plain_transaction(bank, style):
    def pay(request):
        execute(DEBIT)
        if request.headers["X-Caller"] == "nobody":
            raise Http404
        return HttpResponse()

    view = style(pay)(idempotent(scope=lambda request: "shop", required=False))
    bank.faults.abort("commit")
    assert [post(view, None).status_code for _ in range(2)] == [200, 200]
    assert post(view, None, caller="nobody").status_code == 404
    assert bank.balances()["alice"] == 80
    assert bank.table("SELECT key_hash FROM spanner_retry_keys") == []
    assert [REPLAYED in post(view) for _ in range(2)] == [False, True]
    assert post(view, "x" * 256).status_code == 400
    assert bank.balances()["alice"] == 70


@pytest.mark.parametrize(
    ("make", "status"),
    [(plain(raising(Http404)), 404), (rest(pays_if_rich), 402)],
    ids=["plain", "DRF"],
)
def test_a_decline_is_one_rolled_back_call_span_with_no_error(bank, backend, make, status):  # noqa: F811
    assert post(make(once)).status_code == status
    calls = [span for span in backend.spans() if "db.operation.name" in span.attributes]
    assert [span.attributes["spanner_retry.outcome"] for span in calls] == ["rolled_back"]
    assert calls[0].status.status_code != StatusCode.ERROR
