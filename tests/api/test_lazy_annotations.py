"""From Python 3.14, an unquoted annotation may name what is not defined at run time."""

import dataclasses
import functools
import sys
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import pytest

if sys.version_info < (3, 14):
    pytest.skip("Annotations are evaluated where they are written.", allow_module_level=True)

from fastapi import FastAPI
from fastapi.testclient import TestClient

from spanner_retry import TransactionUsageError, after_commit, run_with_retry, transactional
from spanner_retry import fastapi as ours
from spanner_retry.idempotency import run_once
from spanner_retry.outbox import Relay, durable

from ..harness import DEBIT, decorated

if TYPE_CHECKING:
    from collections.abc import Sequence

    from django.http import HttpRequest, HttpResponse
    from google.cloud.spanner_v1.transaction import Transaction

pytestmark = pytest.mark.with_tables


@dataclasses.dataclass
class Receipt:
    line: Line  # noqa: F821
    totals: Totals  # noqa: F821
    notes: Sequence[str]
    previous: Receipt | None = None  # noqa: F821


class Totals(TypedDict):
    lines: list[Line]  # noqa: F821
    notes: Sequence[str]


class Line(NamedTuple):
    amount: Decimal


def receipt(previous=None):
    line = Line(Decimal(10))
    return Receipt(line, {"lines": [line], "notes": ["a"]}, ["b"], previous)


def passing_on(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def test_a_transactional_method_may_name_its_own_class_and_a_type_checkers_import(bank):
    class Account:
        @decorated(bank, bank.database)
        async def debit(self, txn: Transaction, other: Account) -> Account:  # noqa: F821
            await bank.transfer(txn)
            return other

    other = Account()
    assert bank.finish(Account().debit(other)) is other


@pytest.mark.parametrize("wrap", [lambda fn: fn, passing_on], ids=["bare", "wrapped"])
def test_a_keyed_call_rebuilds_its_result_beside_undefined_annotations(direct, wrap):
    runs = []

    @wrap
    def pay(txn: Transaction, notes: Sequence[str], times: int = 1) -> Receipt:
        after_commit(runs.append, "ran")
        return receipt(receipt())

    for _ in range(2):
        assert run_once(direct, "k", pay, ["a"]) == receipt(receipt())
    assert runs == ["ran"]


def test_a_keyed_decorator_resolves_a_class_that_is_defined_after_it(direct):
    @transactional(direct, idempotency_key=lambda key: key)
    def pay(txn: Transaction, key: str) -> list[Later] | None:  # noqa: F821
        return [Later(Decimal(1))]

    @dataclasses.dataclass
    class Later:
        amount: Decimal

    assert pay("k") == pay("k") == [Later(Decimal(1))]


@pytest.mark.parametrize("wrap", [lambda fn: fn, passing_on], ids=["bare", "wrapped"])
def test_a_durable_hook_gets_its_arguments_beside_undefined_annotations(direct, wrap):
    got = []

    @durable("mail", inline=False, order_key=lambda notes, paid: notes[0])
    @wrap
    def mail(notes: Sequence[str], paid: Receipt) -> HttpResponse:
        got.append((notes, paid))

    run_with_retry(direct, lambda txn: after_commit(mail, ["a"], receipt()))
    assert Relay(direct).drain() == 1
    assert got == [(["a"], receipt())]


def test_an_object_that_only_an_undefined_annotation_names_is_refused(direct):
    def pay(txn: Transaction) -> Sequence[Line]:
        return [Line(Decimal(1))]

    with pytest.raises(TransactionUsageError, match="'Sequence' is not defined"):
        run_once(direct, "k", pay)


def posted_twice(post):
    replies = [post("/pay", headers={"Idempotency-Key": "k"}) for _ in range(2)]
    return [(each.json(), each.headers.get("Idempotent-Replayed")) for each in replies]


def test_a_fastapi_endpoint_may_name_a_type_checkers_import(direct):
    app = FastAPI()

    @app.post("/pay")
    @ours.idempotent(direct, scope=lambda: "ann")
    def pay(txn: Transaction, times: int = 1) -> dict[str, int]:
        return {"rows": txn.execute_update(DEBIT)}

    assert posted_twice(TestClient(app).post) == [({"rows": 1}, None), ({"rows": 1}, "true")]


def test_a_django_view_may_name_a_type_checkers_import(direct):
    pytest.importorskip("django")
    from ..orm import django_app  # isort: skip
    from django.http import JsonResponse
    from django.test import Client, override_settings
    from django.urls import path

    from spanner_retry.django import idempotent

    @idempotent(scope=lambda request: "ann")
    def pay(request: HttpRequest) -> HttpResponse:
        return JsonResponse({"paid": 1})

    django_app.point_at(direct)
    with override_settings(ROOT_URLCONF=(path("pay", pay),), ALLOWED_HOSTS=["*"]):
        assert posted_twice(Client().post) == [({"paid": 1}, None), ({"paid": 1}, "true")]
