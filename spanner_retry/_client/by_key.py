"""Our own rows inside a transaction of either client. Each table's key is one string."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._runtime.drivers import Driver


async def read(
    driver: Driver, txn: Any, table: str, columns: Sequence[str], keys: Iterable[str]
) -> list[list[Any]]:
    if not (wanted := list(keys)):
        return []
    rows = txn.read(table, columns, _key_set(wanted))
    return [row async for row in await rows] if driver.asynchronous else list(rows)


def delete(txn: Any, table: str, keys: Sequence[str]) -> None:
    if keys:
        txn.delete(table, _key_set(keys))


def _key_set(keys: Iterable[str]) -> Any:
    from google.cloud.spanner_v1 import KeySet

    return KeySet([[key] for key in keys])
