"""What FastAPI does for an endpoint, it does for an idempotent one."""

from __future__ import annotations

from typing import Annotated

import pydantic
import pytest
import sqlmodel
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Depends,
    FastAPI,
    Form,
    HTTPException,
    Response,
    UploadFile,
)
from fastapi.exceptions import ResponseValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.testclient import TestClient
from sqlalchemy.orm import sessionmaker

from spanner_retry import TransactionUsageError, allow_side_effects
from spanner_retry.fastapi import idempotent
from spanner_retry.testing import FakeDatabase

from ...orm.alchemy import engine_for

KEY = {"Idempotency-Key": "k"}


class Payment(pydantic.BaseModel):
    amount: int


class Receipt(pydantic.BaseModel):
    total: int = pydantic.Field(serialization_alias="Total")
    note: str | None = None


class Entry(sqlmodel.SQLModel, table=True):
    __tablename__ = "Ledger"
    Id: str = sqlmodel.Field(primary_key=True)
    Amount: int


def once(database=None, **options):
    return idempotent(database or FakeDatabase(aborts=2), scope=lambda: 7, **options)


def twice(app, url="/", **request):
    client = TestClient(app)
    return [client.post(url, headers=KEY, **request) for _ in range(2)]


@pytest.mark.parametrize(
    "route",
    [
        {},
        {"status_code": 201, "response_model_exclude_none": True},
        {"response_model": None},
        {"response_model_by_alias": False, "response_model_exclude_unset": True},
        {"status_code": 204, "response_model": None},
    ],
)
def test_the_response_is_the_one_that_fastapi_would_make(route):
    def stamp(response: Response):
        response.headers["X-Stamp"] = "1"

    def plain(payment: Payment, response: Response, fee: int = 0) -> Receipt:
        payment.amount += fee
        response.headers.append("X-Once", "1")
        return {"total": payment.amount, "secret": "x"}

    def pay(txn, payment: Payment, response: Response, fee: int = 0) -> Receipt:
        return plain(payment, response, fee)

    app, router = FastAPI(), APIRouter(dependencies=[Depends(stamp)])
    router.post("/plain", **route)(plain)
    router.post("/pay", **route)(once()(pay))
    app.include_router(router, prefix="/v1")
    expected, _ = twice(app, "/v1/plain?fee=3", json={"amount": 10})
    for reply in twice(app, "/v1/pay?fee=3", json={"amount": 10}):
        reply.headers.pop("idempotent-replayed", None)
        assert (reply.status_code, reply.content) == (expected.status_code, expected.content)
        assert reply.headers["x-once"] == reply.headers["x-stamp"] == "1"


def test_a_result_that_does_not_fit_its_model_commits_nothing():
    app, database = FastAPI(), FakeDatabase()
    app.post("/", response_model=Receipt)(once(database)(lambda txn: {"total": "many"}))
    with pytest.raises(ResponseValidationError):
        twice(app)
    assert not database._tables["spanner_retry_keys"]


@pytest.mark.parametrize(("status", "count"), [(200, 1), (402, 0), (500, 0)])
def test_a_background_job_runs_once_and_only_after_a_commit(status, count):
    app, jobs = FastAPI(), []

    @app.post("/")
    @once()
    async def pay(txn, tasks: BackgroundTasks):
        tasks.add_task(jobs.append, "sent")
        if status == 402:
            raise HTTPException(402)
        return JSONResponse({}, status)

    assert [reply.status_code for reply in twice(app)] == [status] * 2
    assert jobs == ["sent"] * count


def test_a_job_and_a_cookie_are_there_once_even_after_a_lifted_guard():
    app, jobs = FastAPI(), []

    @app.post("/")
    @idempotent(FakeDatabase(aborts=2), scope=lambda: "ann")
    def pay(txn, tasks: BackgroundTasks, response: Response):
        with allow_side_effects():
            tasks.add_task(jobs.append, "sent")
            response.set_cookie("paid")

    assert len(twice(app)[0].headers.get_list("set-cookie")) == 1 and jobs == ["sent"]


def test_a_decline_goes_through_the_apps_own_handler():
    app = FastAPI(exception_handlers={402: lambda request, error: PlainTextResponse("no", 402)})

    @app.post("/")
    @once()
    def pay(txn):
        raise HTTPException(402)

    assert [reply.text for reply in twice(app)] == ["no"] * 2


def test_an_upload_is_whole_in_every_attempt():
    app = FastAPI()

    @app.post("/")
    @once()
    def upload(txn, name: Annotated[str, Form()], file: UploadFile):
        return [name, file.file.read().decode()]

    replies = twice(app, data={"name": "a"}, files={"file": ("f", b"text")})
    assert [reply.json() for reply in replies] == [["a", "text"]] * 2


def test_openapi_shows_the_header_and_not_the_transaction():
    app = FastAPI()

    @app.post("/")
    @once()
    def pay(txn, payment: Payment) -> Receipt: ...

    operation = app.openapi()["paths"]["/"]["post"]
    assert [(each["in"], each["name"]) for each in operation["parameters"]] == [
        ("header", "Idempotency-Key")
    ]
    assert "Payment" in str(operation["requestBody"]) and "Receipt" in str(operation["responses"])


@pytest.mark.with_tables
def test_an_endpoint_can_return_a_new_sqlmodel_object(threads_bank):
    app = FastAPI()

    @app.post("/")
    @once(sessionmaker(engine_for(threads_bank.database), class_=sqlmodel.Session))
    def record(session, payment: Payment) -> Entry:
        session.add(entry := Entry(Id="a", Amount=payment.amount))
        return entry

    threads_bank.faults.abort("commit")
    replies = twice(app, json={"amount": 3})
    assert [reply.json() for reply in replies] == [{"Id": "a", "Amount": 3}] * 2
    assert threads_bank.table("SELECT * FROM Ledger") == [["a", 3]]


@pytest.mark.parametrize("option", ["join", "read_only", "idempotency_key", "deadline"])
def test_an_option_that_does_not_apply_is_refused(option):
    with pytest.raises(TransactionUsageError, match=f"no option `{option}`"):
        once(**{option: True})


def test_a_contention_key_is_a_function_of_the_endpoints_own_arguments():
    app, keys = FastAPI(), []

    @app.post("/")
    @once(contention_key=lambda amount: keys.append(amount) or "k")
    def pay(txn, amount: int):
        return amount

    assert [reply.json() for reply in twice(app, "/?amount=3")] == [3, 3] and keys == [3, 3]
