"""The requests by which we read and write rows of our own. Each table's key is one string.

A function that takes a `sender` and a `session` works outside any user's transaction, and sends its
request once: `sessions.py` resends it. Its values are as on the wire, where integers and timestamps
travel as text. A function that takes a `txn` is part of that transaction.
"""

import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, cast

from google.api_core.exceptions import Aborted
from google.protobuf.struct_pb2 import NULL_VALUE, ListValue, Value

from ..runtime.drivers import Driver
from .sender import Rpc, Sender

Key = Sequence[str | None]
KeyRange = tuple[Key, Key]  # A range excludes its first key and includes its second.

DIALECT_QUERY = (
    "SELECT option_value FROM information_schema.database_options "
    "WHERE option_name = 'database_dialect'"
)
COMMIT_TIMESTAMP = "spanner.commit_timestamp()"
PREFIX = "spanner_retry_"  # The name of every table of ours starts with this.
TAG = "spanner_retry"
OWN_READ = {"request_tag": TAG}  # `TransactionStub` sends a read with this tag as a unary Read.
COMPARING = {"request_tag": "spanner_retry.cells"}  # This tags our reads of the user's rows.
_STRONG = {
    "transaction": {"single_use": {"read_only": {"strong": True, "return_read_timestamp": True}}},
    "request_options": {"request_tag": TAG},
}


class Insert(NamedTuple):
    """Rows for a Commit. If one of their keys is taken, the Commit fails."""

    table: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_worth_a_commit: bool = True  # If True, a Commit is sent even if the callback did nothing.


async def read_strongly(
    sender: Sender,
    session: str,
    table: str,
    columns: Sequence[str],
    keys: Iterable[str],
    until: float,
    *,
    index: str = "",
    ranges: Iterable[KeyRange] = (),
    limit: int = 0,
) -> tuple[list[Any], datetime]:
    """Read rows with no locks, and return them with the server's time."""
    from google.cloud.spanner_v1 import ReadRequest

    request = ReadRequest.pb()(
        session=session, table=table, columns=columns, index=index, limit=limit, **_STRONG
    )
    _add_keys(request.key_set, keys)
    for after, last in ranges:
        request.key_set.ranges.add(start_open=_encoded(after), end_closed=_encoded(last))
    reply = await Rpc(sender, "read", ReadRequest.wrap(request)).send(until)
    return _rows(reply), reply.metadata.transaction.read_timestamp


async def query_strongly(sender: Sender, session: str, sql: str, until: float) -> list[Any]:
    """Run a query with no locks, and return its rows."""
    from google.cloud.spanner_v1 import ExecuteSqlRequest

    request = ExecuteSqlRequest(session=session, sql=sql, **_STRONG)
    return _rows(await Rpc(sender, "execute_sql", request).send(until))


async def dialect(sender: Sender, session: str, until: float) -> str:
    """Ask the database for its dialect, and return "postgresql" or "googlesql"."""
    [[name]] = await query_strongly(sender, session, DIALECT_QUERY, until)
    return "postgresql" if name == "POSTGRESQL" else "googlesql"


async def insert(
    sender: Sender,
    session: str,
    table: str,
    columns: Sequence[str],
    row: Sequence[object],
    until: float,
    *,
    or_update: bool = False,
) -> None:
    """Write one row, in a transaction of its own."""
    request, mutation = _commit_request(session)
    _fill(mutation.insert_or_update if or_update else mutation.insert, table, columns, row)
    await _commit(sender, request, until)


async def begin_to_insert(
    sender: Sender,
    session: str,
    table: str,
    columns: Sequence[str],
    row: Sequence[object],
    until: float,
) -> Callable[[], Awaitable[datetime]]:
    """Begin a transaction that inserts one row, and return a function that commits it.

    Each call of that function sends the same Commit, and returns the commit timestamp.
    """
    from google.cloud.spanner_v1 import BeginTransactionRequest

    request, mutation = _commit_request(session)
    _fill(mutation.insert, table, columns, row)
    begin = BeginTransactionRequest(
        session=session,
        options=request.single_use_transaction,
        mutation_key=mutation,
        request_options=request.request_options,
    )
    begun = await Rpc(sender, "begin_transaction", begin).send(until)
    request.transaction_id, request.precommit_token = begun.id, begun.precommit_token or None
    rpc = Rpc(sender, "commit", request)

    async def commit() -> datetime:
        while "precommit_token" in (reply := await rpc.send(until)):
            request.precommit_token = reply.precommit_token
        return cast(datetime, reply.commit_timestamp)

    return commit


async def delete(
    sender: Sender, session: str, table: str, keys: Iterable[str], until: float
) -> None:
    """Delete rows by key, in a transaction of their own."""
    request, mutation = _commit_request(session)
    mutation.delete.table = table
    _add_keys(mutation.delete.key_set, keys)
    await _commit(sender, request, until)


async def read_in(
    driver: Driver,
    txn: Any,
    table: str,
    columns: Sequence[str],
    keys: Iterable[str],
    *,
    ranges: Sequence[KeyRange] = (),
    **options: Any,
) -> list[list[Any]]:
    """Read rows in a transaction, with locks. The rows must fit into one reply."""
    wanted = list(keys)
    if not wanted and not ranges:
        return []
    rows = txn.read(table, columns, _key_set(wanted, ranges), request_options=OWN_READ, **options)
    return [row async for row in await rows] if driver.asynchronous else list(rows)


def delete_in(txn: Any, table: str, keys: Sequence[str]) -> None:
    """Buffer the deletion of rows by key, in a transaction."""
    if keys:
        txn.delete(table, _key_set(keys))


def _key_set(keys: Iterable[str], ranges: Sequence[KeyRange] = ()) -> Any:
    from google.cloud import spanner_v1

    spans = [spanner_v1.KeyRange(start_open=after, end_closed=last) for after, last in ranges]
    return spanner_v1.KeySet([[key] for key in keys], spans)


def _fill(write: Any, table: str, columns: Sequence[str], row: Sequence[object]) -> None:
    """Put one row into the `Write` message of a mutation."""
    write.table = table
    write.columns.extend(columns)
    write.values.add().extend(map(str, row))


def _add_keys(key_set: Any, keys: Iterable[str]) -> None:
    for key in keys:
        key_set.keys.add().append(key)


def _encoded(key: Key) -> ListValue:
    return ListValue(values=list(map(_encoded_part, key)))


@functools.lru_cache(maxsize=256)  # A poll encodes hundreds of parts, of which few differ.
def _encoded_part(part: str | None) -> Value:
    return Value(null_value=NULL_VALUE) if part is None else Value(string_value=part)


def _rows(reply: Any) -> list[Any]:
    return [list(row) for row in type(reply).pb(reply).rows]


def _commit_request(session: str) -> tuple[Any, Any]:
    """Build a Commit that needs no Begin, and return the request and its one mutation."""
    from google.cloud.spanner_v1 import CommitRequest

    request = CommitRequest(
        session=session,
        single_use_transaction={"read_write": {}, "exclude_txn_from_change_streams": True},
        request_options={"transaction_tag": TAG},
    )
    return request, CommitRequest.pb(request).mutations.add()


async def _commit(sender: Sender, request: Any, until: float) -> None:
    reply = await Rpc(sender, "commit", request).send(until)
    if "precommit_token" in reply:  # Such a reply asks for another Commit, and committed nothing.
        raise Aborted("The write was not committed")
