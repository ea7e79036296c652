"""Checked by mypy, and never run. An ignore that is not needed is an error."""

from datetime import timedelta
from typing import assert_type, cast

from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
from google.cloud.spanner_v1._async.transaction import Transaction as AsyncTransaction
from google.cloud.spanner_v1.database import Database
from google.cloud.spanner_v1.transaction import Transaction
from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, sessionmaker

from spanner_retry import (
    RetryPolicy,
    after_commit,
    run_with_retry,
    run_with_retry_async,
    side_effect,
    transactional,
)
from spanner_retry.django import atomic
from spanner_retry.outbox import Relay, durable

database = cast(Database, None)
async_database = cast(AsyncDatabase, None)


@transactional(lambda: database, policy=RetryPolicy(deadline=timedelta(seconds=5)))
def function(txn: Transaction, account: str, *, amount: int) -> float:
    return 0.0


@transactional(lambda: async_database)
async def coroutine(txn: AsyncTransaction, account: str) -> bytes:
    return b""


class Service:
    @transactional(lambda: database)
    def method(self, txn: Transaction, amount: int) -> str:
        return ""

    @transactional(lambda: async_database)
    async def async_method(self, txn: AsyncTransaction, amount: int) -> bool:
        return True


engine = cast(Engine, None)


@transactional(sessionmaker(engine))
def in_a_session(session: Session, account: str) -> int:
    return 0


class Repository:
    @transactional(engine)
    def method(self, connection: Connection, account: str) -> bool:
        return True


@atomic
def view(account: str) -> int:
    return 0


@atomic(using="spanner", transaction_tag="t")
def other_view(account: str) -> int:
    return 0


@durable("receipt")
def receipt(to: str) -> int:
    return 0


@side_effect
def send(to: str) -> int:
    return 0


def plain(txn: Transaction) -> int:
    return 0


async def plain_async(txn: AsyncTransaction) -> int:
    return 0


async def uses() -> None:
    assert_type(function("alice", amount=1), float)
    assert_type(await coroutine(account="alice"), bytes)
    assert_type(Service().method(amount=1), str)
    assert_type(await Service().async_method(1), bool)
    assert_type(run_with_retry(database, plain), int)
    assert_type(await run_with_retry_async(async_database, plain_async), int)
    assert_type(send("alice"), int)
    assert_type(in_a_session("alice") + view("alice") + other_view("alice") + receipt("a"), int)
    assert_type(Repository().method("alice"), bool)
    assert_type(run_with_retry(sessionmaker(engine), plain) + Relay(engine).drain(), int)

    in_a_session(1)  # type: ignore[arg-type]
    view(1)  # type: ignore[arg-type]
    after_commit(receipt, 1)  # type: ignore[arg-type]
    run_with_retry(Session(), plain)  # type: ignore[arg-type]
    function("alice", amount="1")  # type: ignore[arg-type]
    function("alice")  # type: ignore[call-arg]
    await coroutine(1)  # type: ignore[arg-type]
    Service().method("1")  # type: ignore[arg-type]
    await Service().async_method()  # type: ignore[call-arg]
    after_commit(send, 1)  # type: ignore[arg-type]
    run_with_retry(async_database, plain)  # type: ignore[arg-type]
