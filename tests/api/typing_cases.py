"""Checked by mypy, and never run. An ignore that is not needed is an error."""

from datetime import timedelta
from typing import assert_type, cast

from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
from google.cloud.spanner_v1._async.transaction import Transaction as AsyncTransaction
from google.cloud.spanner_v1.database import Database
from google.cloud.spanner_v1.transaction import Transaction

from spanner_retry import (
    RetryPolicy,
    after_commit,
    run_with_retry,
    run_with_retry_async,
    side_effect,
    transactional,
)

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

    function("alice", amount="1")  # type: ignore[arg-type]
    function("alice")  # type: ignore[call-arg]
    await coroutine(1)  # type: ignore[arg-type]
    Service().method("1")  # type: ignore[arg-type]
    await Service().async_method()  # type: ignore[call-arg]
    after_commit(send, 1)  # type: ignore[arg-type]
    run_with_retry(async_database, plain)  # type: ignore[arg-type]
