"""The requests by which we read and write rows of our own. Each table's key is one string.

`Outside` works outside any user's transaction, and sends each request once: `sessions.py` resends
it. Its values are as on the wire, where integers and timestamps travel as text. A function that
takes a `txn` is part of that transaction.
"""

import functools
from collections.abc import Awaitable, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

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
_STRONG = {"single_use": {"read_only": {"strong": True, "return_read_timestamp": True}}}
_ALONE = {
    "single_use_transaction": {"read_write": {}, "exclude_txn_from_change_streams": True},
    "request_options": {"transaction_tag": TAG},
}


class Insert(NamedTuple):
    """Rows for a Commit. If one of their keys is taken, the Commit fails."""

    table: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_worth_a_commit: bool = True  # If True, a Commit is sent even if the callback did nothing.


class Outside(NamedTuple):
    """Sends requests on a session, outside any user's transaction. Each must end by `until`."""

    sender: Sender
    session: str
    until: float

    async def read(
        self, table: str, columns: Sequence[str], keys: Iterable[str], **where: Any
    ) -> tuple[list[Any], datetime]:
        """Read rows with no locks, and return them with the server's time.

        `where` may name an `index`, `ranges` of keys and a `limit`.
        """
        from google.cloud.spanner_v1 import ReadRequest

        ranges: Iterable[KeyRange] = where.pop("ranges", ())
        request = ReadRequest.pb()(table=table, columns=columns, **where, **self._strongly())
        request.key_set.keys.extend([_listed([key]) for key in keys])
        for after, last in ranges:
            request.key_set.ranges.add(start_open=_encoded(after), end_closed=_encoded(last))
        reply = await self.send("read", ReadRequest.wrap(request))
        return _rows(reply), reply.metadata.transaction.read_timestamp

    async def query(self, sql: str) -> list[Any]:
        """Run a query with no locks, and return its rows."""
        return _rows(await self.send("execute_sql", {"sql": sql, **self._strongly()}))

    async def dialect(self) -> str:
        """Ask the database for its dialect, and return "postgresql" or "googlesql"."""
        [[name]] = await self.query(DIALECT_QUERY)
        return "postgresql" if name == "POSTGRESQL" else "googlesql"

    async def write(self, mutation: Any) -> None:
        """Apply one mutation, in a transaction of its own."""
        reply = await self.send("commit", self.commit_of(mutation))
        if "precommit_token" in reply:  # Such a reply asks for another Commit, and did not commit.
            raise Aborted("The write was not committed")

    def commit_of(self, mutation: Any) -> Any:
        """Build a Commit of one mutation that needs no Begin."""
        from google.cloud.spanner_v1 import CommitRequest

        request = CommitRequest.pb()(session=self.session, mutations=[mutation], **_ALONE)
        return CommitRequest.wrap(request)

    def send(self, method: str, request: Any) -> Awaitable[Any]:
        return Rpc(self.sender, method, request).send(self.until)

    def _strongly(self) -> dict[str, Any]:
        """Return the fields of a request that reads the latest data with no locks."""
        return {"session": self.session, "transaction": _STRONG, "request_options": OWN_READ}


def writing(operation: str, table: str, columns: Sequence[str], row: Sequence[object]) -> Any:
    """Build a mutation of one row. `operation` is "insert" or the like."""
    return {operation: {"table": table, "columns": columns, "values": [_listed(map(str, row))]}}


def deleting(table: str, keys: Iterable[str]) -> Any:
    """Build a mutation that deletes rows by key."""
    return {"delete": {"table": table, "key_set": {"keys": [_listed([key]) for key in keys]}}}


async def read_in(
    driver: Driver, txn: Any, table: str, columns: Sequence[str], keys: Iterable[str], **where: Any
) -> list[list[Any]]:
    """Read rows in a transaction, with locks. The rows must fit into one reply."""
    wanted, ranges = list(keys), where.pop("ranges", ())
    if not wanted and not ranges:
        return []
    rows = txn.read(table, columns, _key_set(wanted, ranges), request_options=OWN_READ, **where)
    return [row async for row in await rows] if driver.asynchronous else list(rows)


def delete_in(txn: Any, table: str, keys: Sequence[str]) -> None:
    """Buffer the deletion of rows by key, in a transaction."""
    if keys:
        txn.delete(table, _key_set(keys))


def _key_set(keys: Iterable[str], ranges: Sequence[KeyRange] = ()) -> Any:
    from google.cloud import spanner_v1

    spans = [spanner_v1.KeyRange(start_open=after, end_closed=last) for after, last in ranges]
    return spanner_v1.KeySet([[key] for key in keys], spans)


def _listed(texts: Iterable[str]) -> ListValue:
    return ListValue(values=[Value(string_value=text) for text in texts])


def _encoded(key: Key) -> ListValue:
    return ListValue(values=list(map(_encoded_part, key)))


@functools.lru_cache(maxsize=256)  # A poll encodes hundreds of parts, of which few differ.
def _encoded_part(part: str | None) -> Value:
    return Value(null_value=NULL_VALUE) if part is None else Value(string_value=part)


def _rows(reply: Any) -> list[Any]:
    return [list(row) for row in type(reply).pb(reply).rows]
