"""Checked by mypy and pyright, and never run. An ignore that is not needed is an error."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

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
    read_with_retry,
    read_with_retry_async,
    run_with_retry,
    run_with_retry_async,
    side_effect,
    transactional,
)
from spanner_retry.django import atomic, idempotent
from spanner_retry.fastapi import idempotent as idempotent_endpoint
from spanner_retry.idempotency import run_once, run_once_async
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
    @transactional(sessionmaker(engine))
    def with_a_session(self, session: Session, account: str) -> int:
        return 0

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
    assert_type(Repository().with_a_session("alice"), int)
    assert_type(Repository().method("alice"), bool)
    assert_type(run_with_retry(sessionmaker(engine), plain) + Relay(engine).drain(), int)

    in_a_session(1)  # type: ignore[arg-type]
    view(1)  # type: ignore[arg-type]
    after_commit(receipt, 1)  # type: ignore[arg-type]
    run_with_retry(Session(), plain)  # type: ignore
    function("alice", amount="1")  # type: ignore[arg-type]
    function("alice")  # type: ignore[call-arg]
    await coroutine(1)  # type: ignore[arg-type]
    Service().method("1")  # type: ignore[arg-type]
    await Service().async_method()  # type: ignore[call-arg]
    after_commit(send, 1)  # type: ignore[arg-type]


def pay(txn: Transaction, amount: int, note: str = "") -> str:
    return ""


async def pay_async(txn: AsyncTransaction, amount: int, note: str = "") -> str:
    return ""


fast = RetryPolicy(deadline=1)


def calls_of_run_with_retry() -> None:
    assert_type(run_with_retry(database, pay, 10), str)
    assert_type(run_with_retry(database, pay, amount=10), str)
    assert_type(run_with_retry(database, pay, 10, transaction_tag="t"), str)
    assert_type(run_with_retry(database, pay, 10, policy=fast), str)
    assert_type(run_with_retry(database, pay, amount=10, policy=fast), str)
    assert_type(run_with_retry(database, pay, 10, note="n", policy=fast), str)
    assert_type(run_with_retry(database, pay, 10, note="n", contention_key={"a", "b"}), str)
    assert_type(run_with_retry(database, pay, amount=10, transaction_tag="t"), str)

    run_with_retry(database, pay, "ten")  # type: ignore
    run_with_retry(database, pay)  # type: ignore
    run_with_retry(database, pay, amout=1)  # type: ignore
    run_with_retry(database, pay, 10, policy="fast")  # type: ignore
    run_with_retry(database, pay, "ten", policy=fast)  # type: ignore
    run_with_retry(database, pay, 10, polcy=fast)  # type: ignore


async def calls_of_run_with_retry_async() -> None:
    assert_type(await run_with_retry_async(async_database, pay_async, 10), str)
    assert_type(await run_with_retry_async(async_database, pay_async, amount=10), str)
    assert_type(await run_with_retry_async(async_database, pay_async, 10, timeout_secs=3), str)
    assert_type(await run_with_retry_async(async_database, pay_async, 10, policy=fast), str)
    assert_type(await run_with_retry_async(async_database, pay_async, amount=10, policy=fast), str)
    assert_type(
        await run_with_retry_async(async_database, pay_async, 10, note="n", policy=fast), str
    )
    assert_type(
        await run_with_retry_async(
            async_database, pay_async, 10, note="n", contention_key={"a", "b"}
        ),
        str,
    )
    assert_type(
        await run_with_retry_async(async_database, pay_async, amount=10, transaction_tag="t"), str
    )
    assert_type(await run_with_retry_async(async_database, pay, 10), str)

    await run_with_retry_async(async_database, pay_async, "ten")  # type: ignore
    await run_with_retry_async(async_database, pay_async)  # type: ignore
    await run_with_retry_async(async_database, pay_async, amout=1)  # type: ignore
    await run_with_retry_async(async_database, pay_async, 10, policy="fast")  # type: ignore
    await run_with_retry_async(async_database, pay_async, "ten", policy=fast)  # type: ignore
    await run_with_retry_async(async_database, pay_async, 10, polcy=fast)  # type: ignore


def calls_of_read_with_retry() -> None:
    assert_type(read_with_retry(database, pay, 10), str)
    assert_type(read_with_retry(database, pay, amount=10), str)
    assert_type(read_with_retry(database, pay, 10, exact_staleness=10), str)
    assert_type(read_with_retry(database, pay, 10, policy=fast), str)
    assert_type(read_with_retry(database, pay, amount=10, policy=fast), str)
    assert_type(read_with_retry(database, pay, 10, note="n", policy=fast), str)

    read_with_retry(database, pay, "ten")  # type: ignore
    read_with_retry(database, pay)  # type: ignore
    read_with_retry(database, pay, amout=1)  # type: ignore
    read_with_retry(database, pay, 10, policy="fast")  # type: ignore
    read_with_retry(database, pay, "ten", policy=fast)  # type: ignore
    read_with_retry(database, pay, 10, polcy=fast)  # type: ignore


async def calls_of_read_with_retry_async() -> None:
    assert_type(await read_with_retry_async(async_database, pay_async, 10), str)
    assert_type(await read_with_retry_async(async_database, pay_async, amount=10), str)
    assert_type(await read_with_retry_async(async_database, pay_async, 10, exact_staleness=10), str)
    assert_type(await read_with_retry_async(async_database, pay_async, 10, policy=fast), str)
    assert_type(await read_with_retry_async(async_database, pay_async, amount=10, policy=fast), str)
    assert_type(
        await read_with_retry_async(async_database, pay_async, 10, note="n", policy=fast), str
    )

    await read_with_retry_async(async_database, pay_async, "ten")  # type: ignore
    await read_with_retry_async(async_database, pay_async)  # type: ignore
    await read_with_retry_async(async_database, pay_async, amout=1)  # type: ignore
    await read_with_retry_async(async_database, pay_async, 10, policy="fast")  # type: ignore
    await read_with_retry_async(async_database, pay_async, "ten", policy=fast)  # type: ignore
    await read_with_retry_async(async_database, pay_async, 10, polcy=fast)  # type: ignore


def calls_of_run_once() -> None:
    assert_type(run_once(database, "key", pay, 10), str)
    assert_type(run_once(database, "key", pay, amount=10), str)
    assert_type(run_once(database, "key", pay, 10, idempotency_retention=60), str)
    assert_type(run_once(database, "key", pay, 10, policy=fast), str)
    assert_type(run_once(database, "key", pay, amount=10, policy=fast), str)
    assert_type(run_once(database, "key", pay, 10, note="n", policy=fast), str)

    run_once(database, "key", pay, "ten")  # type: ignore
    run_once(database, "key", pay)  # type: ignore
    run_once(database, "key", pay, amout=1)  # type: ignore
    run_once(database, "key", pay, 10, policy="fast")  # type: ignore
    run_once(database, "key", pay, "ten", policy=fast)  # type: ignore
    run_once(database, "key", pay, 10, polcy=fast)  # type: ignore


async def calls_of_run_once_async() -> None:
    assert_type(await run_once_async(async_database, "key", pay_async, 10), str)
    assert_type(await run_once_async(async_database, "key", pay_async, amount=10), str)
    assert_type(
        await run_once_async(async_database, "key", pay_async, 10, idempotency_fingerprint=[1]), str
    )
    assert_type(await run_once_async(async_database, "key", pay_async, 10, policy=fast), str)
    assert_type(await run_once_async(async_database, "key", pay_async, amount=10, policy=fast), str)
    assert_type(
        await run_once_async(async_database, "key", pay_async, 10, note="n", policy=fast), str
    )
    assert_type(await run_once_async(async_database, "key", pay, 10), str)

    await run_once_async(async_database, "key", pay_async, "ten")  # type: ignore
    await run_once_async(async_database, "key", pay_async)  # type: ignore
    await run_once_async(async_database, "key", pay_async, amout=1)  # type: ignore
    await run_once_async(async_database, "key", pay_async, 10, policy="fast")  # type: ignore
    await run_once_async(async_database, "key", pay_async, "ten", policy=fast)  # type: ignore
    await run_once_async(async_database, "key", pay_async, 10, polcy=fast)  # type: ignore


def options_of_decorators() -> None:
    transactional(database, join=True, contention_key=lambda account: account, timeout_secs=2)
    transactional(database, read_only=True, exact_staleness=timedelta(seconds=10))
    transactional(database, idempotency_key=lambda request: request.id)

    atomic(durable=True, policy=fast)
    idempotent(scope=id, idempotency_retention=60)
    idempotent_endpoint(database, scope=id, policy=fast)

    atomic(policy="fast")  # type: ignore
    idempotent(scope=id, polcy=fast)  # type: ignore
    idempotent_endpoint(database, scope=id, policy="fast")  # type: ignore
    transactional(database, policy="fast")  # type: ignore
    transactional(database, joins=True)  # type: ignore
    transactional(database, idempotency_key="key")  # type: ignore
