"""Responses that commit 88a72d4 stored through `@idempotent`.

The JSON file never changes, and so neither may a key, a URL or a first body here. Each row was
written by `send` with the first body, with a retention of 100 years and with `paid`
returning the key. The row of `dependency` was written by `send_with` and `OLD_HEADERS`.
"""

import json
import types
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
from fastapi import Depends, FastAPI, Form, HTTPException, Response, UploadFile
from fastapi.testclient import TestClient

from spanner_retry.fastapi import idempotent

from .test_stored_rows import load

FIXTURE = Path(__file__).with_name("responses-88a72d4.json")
OPTIONS = {}
OLD_HEADERS = {"Authorization": "Bearer old-token", "X-Request-Id": "old-request"}
URL = "/pay?b=2&a=%C3%A9"


def paid(key):
    raise AssertionError("it ran again")


class Bodies(NamedTuple):
    """`same` is `first` in other bytes, where there are any. `other` is another request."""

    content_type: str
    first: bytes
    same: bytes
    other: bytes


def of_json(first, other):
    same = json.dumps(json.loads(first), indent=1, sort_keys=True)
    return Bodies("application/json", first.encode(), same.encode(), other.encode())


def large(last):
    lines = [{"sku": f"é-{n}", "price": n / 8, "count": n, "gift": n % 2 == 0} for n in range(4500)]
    return json.dumps({"lines": lines, "last": last})


def multipart(*parts):
    lines = [b"--edge\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n" % p for p in parts]
    return b"".join(lines) + b"--edge--\r\n"


MEMO, FILE = (b'"memo"', "café".encode()), (b'"file"; filename="a.bin"', b"\xff\x00one")
NESTED = '{"to": {"tags": ["é", null, true, [], {}], "at": [[1, 2.5], {"z": 0, "a": %s}]}}'
BODIES = {
    "ints": of_json(
        '{"n": 10, "big": -1180591620717411303424, "a": 0, "round": 1000}',
        '{"n": 99, "big": -1180591620717411303424, "a": 0, "round": 1000}',
    ),
    "floats": of_json('{"n": 1.50, "a": [0.1, 1e-7, 2.0]}', '{"n": 1.51, "a": [0.1, 1e-7, 2.0]}'),
    "nested": of_json(NESTED % '"x"', NESTED % '"y"'),
    "large": of_json(large(1), large(2)),
    "urlencoded": Bodies(
        "application/x-www-form-urlencoded",
        b"memo=caf%C3%A9+au+lait&n=1&n=2&blank=",
        b"blank=&n=1&n=2&memo=caf%c3%a9%20au%20lait",
        b"memo=caf%C3%A9+au+lait&n=2&n=1&blank=",
    ),
    "multipart": Bodies(
        "multipart/form-data; boundary=edge",
        multipart(MEMO, FILE),
        multipart(FILE, MEMO),
        multipart(MEMO, (FILE[0], b"\xff\x00two")),
    ),
    "bytes": Bodies("application/octet-stream", b"\xff\x00one", b"\xff\x00one", b"\xff\x00two"),
    "declined": of_json('{"n": 10, "a": 1}', '{"n": 99, "a": 1}'),
}
JSON, FORMS = ["ints", "floats", "nested", "large"], ["urlencoded", "multipart"]
STACKS = {
    "fastapi": [*JSON, *FORMS, "bytes", "declined"],
    "fastapi with parameters": ["floats", *FORMS],
    "django": [*JSON, *FORMS, "bytes"],
    "django after csrf": FORMS,
    "drf": ["floats", *FORMS, "bytes", "declined"],
    "drf after csrf": FORMS,
    "drf after a permission": [*JSON, *FORMS],
}
CASES = [(stack, kind) for stack, kinds in STACKS.items() for kind in kinds]


def to_fastapi(database, stack, kind, body, headers, stamps):
    def stamp(response: Response):
        response.headers.update(stamps)

    def raw(txn, response: Response):
        result = {"paid": paid(headers["Idempotency-Key"])}
        if kind == "declined":
            raise HTTPException(402, result)
        response.headers["X-Receipt"] = "1"
        return result

    def of_a_dict(txn, response: Response, order: dict):
        return raw(txn, response)

    def of_a_form(txn, response: Response, memo: Annotated[str, Form()], file: UploadFile = None):
        return raw(txn, response)

    endpoint = raw if stack == "fastapi" else of_a_form if kind in FORMS else of_a_dict
    app = FastAPI(dependencies=[Depends(stamp)])
    once = idempotent(database, scope=lambda: "ann", **OPTIONS)
    app.post("/pay", status_code=201)(once(endpoint))
    headers = {**headers, "Content-Type": BODIES[kind].content_type}
    return TestClient(app).post(URL, content=body, headers=headers)


def reads_the_form(get_response):
    """Middleware that looks for a token, as Django's against CSRF does."""

    def middleware(request):
        request.POST.get("csrfmiddlewaretoken")
        return get_response(request)

    return middleware


def to_django(database, stack, kind, body, headers):
    pytest.importorskip("django")
    from ..orm import django_app  # isort: skip
    from django.http import JsonResponse
    from django.test import Client, override_settings
    from django.urls import path
    from rest_framework import exceptions, response, views

    from spanner_retry.django import idempotent

    once = idempotent(scope=lambda request: "ann", **OPTIONS)

    @once
    def plain(request):
        result = {"paid": paid(headers["Idempotency-Key"])}
        return JsonResponse(result, status=201, headers={"X-Receipt": "1"})

    class Declined(exceptions.APIException):
        status_code = 402

    class Rest(views.APIView):
        authentication_classes = ()

        def check_permissions(self, request):
            assert not stack.endswith("permission") or request.data

        @once
        def post(self, request):
            result = {"paid": paid(headers["Idempotency-Key"])}
            if kind == "declined":
                raise Declined({"detail": result})
            return response.Response(result, status=201, headers={"X-Receipt": "1"})

    django_app.point_at(database)
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("pay", Rest.as_view() if stack.startswith("drf") else plain)]
    middleware = [f"{__name__}.reads_the_form"] if stack.endswith("csrf") else []
    with override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware):
        return Client().generic("POST", URL, body, BODIES[kind].content_type, headers=headers)


@pytest.fixture(scope="module")
def database(spanner_emulator):
    database = load(spanner_emulator, FIXTURE, "googlesql")
    yield database
    database.drop()


def send(database, stack, kind, body):
    headers = {"Idempotency-Key": f"{stack}: {kind}"}
    if stack.startswith("fastapi"):
        return to_fastapi(database, stack, kind, body, headers, {})
    return to_django(database, stack, kind, body, headers)


def send_with(database, stamps):
    """Send a request to an endpoint whose dependency sets those headers on the response."""
    headers = {"Idempotency-Key": "dependency"}
    return to_fastapi(database, "fastapi", "ints", BODIES["ints"].first, headers, stamps)


def test_each_released_response_still_has_its_request():
    assert len(json.loads(FIXTURE.read_text())["rows"]["spanner_retry_keys"]) == len(CASES) + 1


@pytest.mark.parametrize(("stack", "kind"), CASES)
def test_a_repeat_gets_the_released_response_however_its_body_is_laid_out(database, stack, kind):
    result = {"paid": f"{stack}: {kind}"}
    expected = (402, {"detail": result}, None) if kind == "declined" else (201, result, "1")
    for body in dict.fromkeys([BODIES[kind].first, BODIES[kind].same]):
        reply = send(database, stack, kind, body)
        assert (reply.status_code, reply.json(), reply.headers.get("X-Receipt")) == expected
        assert reply.headers["Idempotent-Replayed"] == "true"


@pytest.mark.parametrize(("stack", "kind"), CASES)
def test_a_released_key_with_another_body_is_422(database, stack, kind):
    reply = send(database, stack, kind, BODIES[kind].other)
    assert (reply.status_code, reply.headers["Content-Type"]) == (422, "application/problem+json")


def test_a_dependencys_fresh_headers_win_over_those_in_a_released_row(database):
    fresh = {"Authorization": "Bearer new-token", "X-Request-Id": "new-request"}
    reply = send_with(database, fresh)
    assert (reply.json(), reply.headers["X-Receipt"]) == ({"paid": "dependency"}, "1")
    assert {name: reply.headers[name] for name in fresh} == fresh


def test_the_authorization_header_in_a_released_row_is_never_sent(database):
    assert OLD_HEADERS["Authorization"] in FIXTURE.read_text()
    reply = send_with(database, {})
    assert reply.json() == {"paid": "dependency"} and "Authorization" not in reply.headers
