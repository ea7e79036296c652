"""Our own rows inside a transaction of either client. Each table's key is one string."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._runtime.drivers import Driver
from .single_use import KeyRange


async def read(
    driver: Driver,
    txn: Any,
    table: str,
    columns: Sequence[str],
    keys: Iterable[str],
    *,
    ranges: Sequence[KeyRange] = (),
    **options: Any,
) -> list[list[Any]]:
    if not (wanted := list(keys)) and not ranges:
        return []
    rows = txn.read(table, columns, _key_set(wanted, ranges), **options)
    return [row async for row in await rows] if driver.asynchronous else list(rows)


def delete(txn: Any, table: str, keys: Sequence[str]) -> None:
    if keys:
        txn.delete(table, _key_set(keys))


def _key_set(keys: Iterable[str], ranges: Sequence[KeyRange] = ()) -> Any:
    from google.cloud import spanner_v1

    spans = [spanner_v1.KeyRange(start_open=after, end_closed=last) for after, last in ranges]
    return spanner_v1.KeySet([[key] for key in keys], spans)
