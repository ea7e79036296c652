"""A first request behaves as it does without `@idempotent`, and a repeat as that first one did."""

import asyncio
import functools
import inspect
import json
import tracemalloc
from typing import Annotated

import pydantic
import pytest
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Depends,
    FastAPI,
    Form,
    HTTPException,
    Request,
    Response,
)
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.testclient import TestClient
from opentelemetry.trace import StatusCode

from spanner_retry import RetryPolicy, TransactionUsageError, after_commit
from spanner_retry.fastapi import idempotent
from spanner_retry.testing import FakeDatabase

from ...core.telemetry.conftest import backend  # noqa: F401
from ...harness import DEBIT, SELECT, set_balance

REPLAYED = "idempotent-replayed"
on_the_emulator = pytest.mark.with_tables


class TooPoor(Exception):
    """The app's handler maps it to 402."""


class FarTooPoor(TooPoor):
    pass


class Frozen(Exception):
    """The app has no handler for it."""


class Payment(pydantic.BaseModel):
    amount: int


class Rate(pydantic.BaseModel):
    rate: float


def without_the_transaction(endpoint):
    async def awaited(**kwargs):
        return await endpoint(None, **kwargs)

    def called(**kwargs):
        return endpoint(None, **kwargs)

    plain = functools.wraps(endpoint)(awaited if inspect.iscoroutinefunction(endpoint) else called)
    signature = inspect.signature(endpoint, eval_str=True)
    plain.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return plain


class Service:
    """An app that notes what its dependencies, jobs, handlers and middleware see.

    With no database, its endpoint is undecorated.
    """

    def __init__(self, database=None, **options):
        self.database, self.options, self.events = database, options, []

        def unit_of_work(request: Request, response: Response, jobs: BackgroundTasks):
            caller = request.headers["X-Caller"]
            response.headers["Authorization"] = f"Bearer token-of-{caller}"
            response.headers["X-Request-Id"] = f"request-of-{caller}"
            response.headers["Cache-Control"] = "no-store"
            response.set_cookie("session", f"cookie-of-{caller}")
            jobs.add_task(self.note, "job", "of the dependency")
            try:
                yield
            except Exception as error:
                self.note("dependency", type(error), getattr(error, "status_code", None))
                raise
            self.note("dependency", "commits")

        self.app = app = FastAPI(dependencies=[Depends(unit_of_work)])

        @app.exception_handler(TooPoor)
        def too_poor(request, error):
            self.note("handler", type(error))
            return JSONResponse({"short": str(error)}, 402, {"X-Reason": "funds"})

        @app.exception_handler(HTTPException)
        async def of_http(request, error):
            self.note("handler", type(error))
            return await http_exception_handler(request, error)

        @app.middleware("http")
        async def watch(request, call_next):
            try:
                response = await call_next(request)
            except Exception as error:
                self.note("middleware", type(error))
                raise
            self.note("middleware", response.status_code)
            return response

    def note(self, *event):
        self.events.append(event)

    def decorated(self, endpoint, below=lambda endpoint: endpoint):
        if self.database is None:
            return below(without_the_transaction(endpoint))
        return idempotent(self.database, scope=lambda: "shop", **self.options)(below(endpoint))

    def serve(self, endpoint, **route):
        self.app.post("/pay", **route)(self.decorated(endpoint))
        return self

    def post(self, key="k", caller="ann", raises=False, headers=None, **request):
        self.events = []
        headers = {"X-Caller": caller, **(headers or {})}
        headers |= {} if key is None else {"Idempotency-Key": key}
        client = TestClient(self.app, raise_server_exceptions=raises)
        return client.post("/pay", headers=headers, **request or {"json": {"amount": 10}})

    def saw(self, who):
        return [event[1:] for event in self.events if event[0] == who]

    def assert_it_saw_a_failure(self):
        [seen] = self.saw("dependency")
        assert seen != ("commits",) and self.saw("job") == []


def seen(reply):
    headers = sorted(pair for pair in reply.headers.multi_items() if pair[0] != REPLAYED)
    return reply.status_code, reply.content, headers


def raising(kind, *args):
    def pay(txn, jobs: BackgroundTasks, response: Response):
        jobs.add_task(pytest.fail, "the job of a declined request ran")
        response.headers["X-Receipt"] = "1"
        raise kind(*args)

    return pay


def converting(kind, status):
    def convert():
        try:
            yield
        except kind as error:
            raise HTTPException(status, "converted") from error

    return [Depends(convert)]


def succeeds(txn, payment: Payment, response: Response):
    response.headers["X-Receipt"] = "1"
    return {"paid": payment.amount}


async def declines_in_a_coroutine(txn):
    raise HTTPException(402, "no", {"X-Reason": "funds"})


def overrides_a_header(txn, response: Response):
    response.headers["Cache-Control"] = "max-age=60"


def appends_to_a_header(txn, response: Response):
    response.headers.append("Cache-Control", "private")


def returning(status):
    return lambda txn: JSONResponse({"said": status}, status, {"X-Receipt": "1"})


def has_string_annotations(txn, payment: "Payment", request: "Request") -> "Rate":
    return Rate(rate=payment.amount)


def serving(endpoint, **route):
    return lambda service: service.serve(endpoint, **route)


def queues_a_job(service):
    def pay(txn, jobs: BackgroundTasks):
        jobs.add_task(service.note, "job of the endpoint")

    service.serve(pay)


def under_an_outer_router(service):
    inner, outer = APIRouter(), APIRouter(default_response_class=PlainTextResponse)
    inner.post("/pay")(service.decorated(lambda txn: "paid"))
    outer.include_router(inner)
    service.app.include_router(outer)


def included_with_a_response_class(service):
    (router := APIRouter()).post("/pay")(service.decorated(lambda txn: "paid"))
    service.app.include_router(router, default_response_class=PlainTextResponse)


def over_slowapi(service, limit="100/hour", is_async=False):
    limiter = pytest.importorskip("slowapi").Limiter(key_func=lambda: "everyone")

    def pay(txn, request: Request):
        return "paid"

    async def pay_async(txn, request: Request):
        return "paid"

    service.app.state.limiter = limiter
    endpoint = pay_async if is_async else pay
    service.app.post("/pay")(service.decorated(endpoint, below=limiter.limit(limit)))


# How to set it up, its status, and whether a repeat is replayed. With `None` it may be or not.
ENDPOINTS = {
    "succeeds": (serving(succeeds, status_code=201), 201, True),
    "has no content": (serving(lambda txn: None, status_code=204), 204, True),
    "queues a job": (queues_a_job, 200, True),
    "overrides a dependency's header": (serving(overrides_a_header), 200, True),
    "appends to a dependency's header": (serving(appends_to_a_header), 200, True),
    "returns its own 200": (serving(returning(200)), 200, True),
    "returns its own 402": (serving(returning(402)), 402, True),
    "returns its own 409": (serving(returning(409)), 409, None),
    "returns its own 500": (serving(returning(500)), 500, False),
    "raises 402": (serving(raising(HTTPException, 402)), 402, True),
    "raises 402 in a coroutine": (serving(declines_in_a_coroutine), 402, True),
    "raises 409": (serving(raising(HTTPException, 409)), 409, False),
    "raises 503": (serving(raising(HTTPException, 503)), 503, False),
    "raises what a handler maps to 402": (serving(raising(TooPoor, 3)), 402, True),
    "raises a subclass of what is mapped": (serving(raising(FarTooPoor, 9)), 402, True),
    "raises what nothing handles": (serving(raising(Frozen)), 500, False),
    "raises what a dependency converts to 402": (
        serving(raising(Frozen), dependencies=converting(Frozen, 402)),
        402,
        None,
    ),
    "raises what a dependency converts before its handler sees it": (
        serving(raising(TooPoor, 3), dependencies=converting(TooPoor, 410)),
        410,
        None,
    ),
    "returns a NaN": (serving(lambda txn: {"rate": float("nan")}, response_model=Rate), None, None),
    "does not fit its model": (serving(lambda txn: {}, response_model=Rate), 500, False),
    "has string annotations": (serving(has_string_annotations), 200, True),
    "has an outer router's response class": (under_an_outer_router, 200, True),
    "is included with a response class": (included_with_a_response_class, 200, True),
    "is over slowapi": (over_slowapi, 200, True),
    "is a coroutine over slowapi": (functools.partial(over_slowapi, is_async=True), 200, True),
}


def both_ways(set_up, aborts=1):
    services = Service(), Service(FakeDatabase(aborts=aborts))
    for service in services:
        set_up(service)
    return services


@pytest.mark.parametrize("name", ENDPOINTS)
def test_a_first_request_is_seen_by_all_as_without_the_decorator(name):
    set_up, status, _ = ENDPOINTS[name]
    plain, ours = both_ways(set_up)
    expected, reply = plain.post(), ours.post()
    assert status in (None, expected.status_code)
    assert seen(reply) == seen(expected) and REPLAYED not in reply.headers
    assert ours.events == plain.events


@pytest.mark.parametrize("name", ENDPOINTS)
def test_a_repeat_is_seen_as_the_first_request_was_with_its_own_dependencies_headers(name):
    set_up, _, is_replayed = ENDPOINTS[name]
    plain, ours = both_ways(set_up)
    ours.post(caller="ann")
    expected, reply = plain.post(caller="bob"), ours.post(caller="bob")
    assert seen(reply) == seen(expected)
    assert is_replayed in (None, REPLAYED in reply.headers)
    assert (ours.saw("middleware"), ours.saw("job")) == (plain.saw("middleware"), plain.saw("job"))
    assert ours.saw("job of the endpoint") == []
    assert len(ours.saw("handler")) <= len(plain.saw("handler"))
    if plain.saw("dependency") == [("commits",)]:
        assert ours.saw("dependency") == [("commits",)]
    else:
        ours.assert_it_saw_a_failure()


def test_slowapi_below_the_decorator_still_limits_requests():
    for service in both_ways(functools.partial(over_slowapi, limit="1/hour"), aborts=0):
        assert [service.post(key).status_code for key in "ab"] == [200, 429]


@pytest.mark.parametrize(("key", "status"), [(None, 400), (" ", 400), ("k", 422)])
def test_a_dependency_sees_an_exception_for_a_bad_or_reused_key(key, status):
    service = Service(FakeDatabase(aborts=1)).serve(succeeds)
    service.post()
    reply = service.post(key, json={"amount": 99})
    assert (reply.status_code, reply.json()["status"]) == (status, status)
    assert service.saw("middleware") == [(status,)]
    service.assert_it_saw_a_failure()


@on_the_emulator
@pytest.mark.parametrize("status", [503, 504])
def test_a_dependency_sees_an_exception_for_trouble_with_the_database(threads_bank, status):
    policy = RetryPolicy(deadline=1, grace=0.3, max_attempts=2)
    service = Service(threads_bank.database, policy=policy)
    service.serve(lambda txn: txn.execute_update(DEBIT))
    if status == 503:
        threads_bank.faults.abort("commit", times=2)
    else:
        threads_bank.faults.outage("commit")
    reply = service.post()
    threads_bank.faults.clear()
    assert (reply.status_code, reply.json()["status"]) == (status, status)
    service.assert_it_saw_a_failure()


@on_the_emulator
@pytest.mark.parametrize(
    ("work", "status"),
    [("dml", 409), ("dml", 429), ("batch dml", 409), ("mutation", 403), ("hook", 429)],
)
def test_a_returned_come_back_later_is_stored_if_anything_commits(threads_bank, work, status):
    bank = threads_bank

    def pay(txn):
        if work == "dml":
            txn.execute_update(DEBIT)
        elif work == "batch dml":
            txn.batch_update([DEBIT])
        elif work == "mutation":
            set_balance(txn, "alice", 90)
        else:
            after_commit(bank.receipts.append, "sent")
        return Response(status_code=status)

    service = Service(bank.database).serve(pay)
    replies = [service.post() for _ in range(3)]
    assert [reply.status_code for reply in replies] == [status] * 3
    assert [REPLAYED in reply.headers for reply in replies] == [False, True, True]
    expected = (100, ["sent"]) if work == "hook" else (90, [])
    assert (bank.balances()["alice"], bank.receipts) == expected


@on_the_emulator
def test_a_returned_409_is_not_stored_if_the_endpoint_only_read(threads_bank):
    def pay(txn):
        [[balance]] = txn.execute_sql(SELECT)
        return Response(status_code=409 if balance == 100 else 201)

    service = Service(threads_bank.database).serve(pay)
    assert service.post().status_code == 409
    threads_bank.direct.run_in_transaction(set_balance, "alice", 500)
    assert service.post().status_code == 201


@on_the_emulator
def test_a_repeat_cannot_pay_after_a_domain_error_was_mapped_to_402(threads_bank):
    def pay(txn):
        txn.execute_update(DEBIT)
        [[balance]] = txn.execute_sql(SELECT)
        if balance < 100:
            raise TooPoor(100 - balance)

    service = Service(threads_bank.database).serve(pay)
    first = service.post()
    assert (first.status_code, threads_bank.balances()["alice"]) == (402, 100)
    threads_bank.direct.run_in_transaction(set_balance, "alice", 500)
    assert seen(service.post()) == seen(first) and threads_bank.balances()["alice"] == 500


@on_the_emulator
def test_neither_a_dependencys_headers_nor_any_authorization_is_stored(threads_bank):
    def pay(txn, response: Response):
        response.headers["X-Receipt"] = "the-receipt"
        response.headers["Authorization"] = "Bearer of-the-endpoint"

    reply = Service(threads_bank.database).serve(pay).post()
    assert reply.headers["Authorization"] == "Bearer of-the-endpoint"
    [[row]] = threads_bank.table("SELECT result FROM spanner_retry_keys")
    assert "the-receipt" in row
    assert [text for text in ("Bearer", "-of-ann", "no-store") if text in row] == []


@pytest.mark.parametrize("content_type", ["application/json", "application/octet-stream"])
def test_a_body_that_a_dependency_streamed_is_compared_or_refused(content_type):
    async def streamed(request: Request):
        return int(b"".join([chunk async for chunk in request.stream()]))

    def pay(txn, amount: Annotated[int, Depends(streamed)]):
        txn.execute_update(DEBIT)
        return amount

    service = Service(database := FakeDatabase(aborts=1)).serve(pay)
    post = functools.partial(service.post, raises=True, headers={"Content-Type": content_type})
    try:
        first = post(content=b"10")
    except TransactionUsageError as error:
        assert "stream" in str(error) and not database.txn.execute_update.called
    else:
        assert (first.json(), post(content=b"10").json()) == (10, 10)
        assert post(content=b"99").status_code == 422


def test_two_latin_1_forms_that_differ_in_one_byte_are_two_requests():
    def pay(txn, name: Annotated[str, Form()]):
        return name

    form = b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\ncaf%b\r\n--b--\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b; charset=latin-1"}
    post = functools.partial(Service(FakeDatabase(aborts=1)).serve(pay).post, headers=headers)
    assert [post(content=form % b"\xe9").json() for _ in range(2)] == ["café"] * 2
    assert post(content=form % b"\xe8").status_code == 422


@pytest.fixture
def large_parses(monkeypatch):
    """Where each large JSON text was parsed."""
    parsed_on, raw_decode = [], json.JSONDecoder.raw_decode

    def spy(self, s, idx=0):
        if len(s) > 10**6:
            parsed_on.append("on the loop" if asyncio._get_running_loop() else "on a thread")
        return raw_decode(self, s, idx)

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", spy)
    return parsed_on


def post_json(body, key="k"):
    service = Service(FakeDatabase()).serve(lambda txn: None)
    return service.post(key, content=body, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize("key", [None, "x" * 256], ids=["none", "long"])
def test_large_json_is_not_parsed_for_a_bad_key(large_parses, key):
    assert (post_json(b"[" + b"1," * 10**6 + b"1]", key).status_code, large_parses) == (400, [])


def test_large_json_is_not_parsed_on_the_event_loop(large_parses):
    assert post_json(b"[" + b"1," * 10**6 + b"1]").status_code == 200
    assert "on the loop" not in large_parses


@pytest.mark.parametrize(("opens", "closes"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_2_mb_of_text_nested_98_deep_takes_under_50_mb(opens, closes):
    body = opens * 98 + b'"' + b"x" * 2_000_000 + b'"' + closes * 98
    post_json(b"{}")  # What is imported on first use is not counted.
    tracemalloc.start()
    try:
        status = post_json(body).status_code
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status == 200 and peak < 50_000_000


@pytest.mark.parametrize("is_async", [False, True])
def test_the_database_may_be_a_dependency_that_tests_override(is_async):
    real, other = FakeDatabase(txn="real", aborts=1), FakeDatabase(txn="other", aborts=1)

    def get_database():
        return real

    async def pay_async(txn):
        return txn

    service = Service(Depends(get_database)).serve(pay_async if is_async else lambda txn: txn)
    replies = [service.post(raises=True) for _ in range(2)]
    service.app.dependency_overrides[get_database] = lambda: other
    replies += [service.post(raises=True) for _ in range(2)]
    assert [reply.json() for reply in replies] == ["real", "real", "other", "other"]
    assert [REPLAYED in reply.headers for reply in replies] == [False, True] * 2


@on_the_emulator
def test_with_an_optional_key_a_request_without_one_is_a_plain_transaction(threads_bank):
    def pay(txn, payment: Payment):
        txn.execute_update(DEBIT)
        if payment.amount > 10:
            raise HTTPException(402)

    service = Service(threads_bank.database, required=False).serve(pay)
    threads_bank.faults.abort("commit")
    assert [service.post(None).status_code for _ in range(2)] == [200, 200]
    assert service.post(None, json={"amount": 99}).status_code == 402
    service.assert_it_saw_a_failure()
    assert threads_bank.balances()["alice"] == 80
    assert threads_bank.table("SELECT key_hash FROM spanner_retry_keys") == []
    assert [REPLAYED in service.post().headers for _ in range(2)] == [False, True]
    assert service.post("x" * 256).status_code == 400
    assert threads_bank.balances()["alice"] == 70


@pytest.mark.parametrize("options", [{}, {"required": True}, {"required": False}], ids=str)
def test_openapi_says_whether_the_key_is_required(options):
    app = Service(FakeDatabase(), **options).serve(succeeds).app
    [header] = app.openapi()["paths"]["/pay"]["post"]["parameters"]
    assert (header["in"], header["name"]) == ("header", "Idempotency-Key")
    assert header.get("required", False) == options.get("required", True)


@on_the_emulator
@pytest.mark.parametrize("kind", [HTTPException, TooPoor])
def test_a_decline_is_one_rolled_back_call_span_with_no_error(threads_bank, backend, kind):  # noqa: F811
    def pay(txn):
        txn.execute_update(DEBIT)
        raise kind(402)

    assert Service(threads_bank.database).serve(pay).post().status_code == 402
    calls = [span for span in backend.spans() if "db.operation.name" in span.attributes]
    assert [span.attributes["spanner_retry.outcome"] for span in calls] == ["rolled_back"]
    assert calls[0].status.status_code != StatusCode.ERROR
