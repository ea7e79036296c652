"""Reads and writes of our own rows, each sent once and outside any user's transaction."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from google.api_core.exceptions import Aborted

from .sender import Rpc, Sender


async def read_strongly(
    sender: Sender,
    session: str,
    table: str,
    columns: Sequence[str],
    keys: Sequence[str],
    until: float,
) -> tuple[list[Any], datetime]:
    """The rows as they are on the wire, and the server's time."""
    from google.cloud.spanner_v1 import ReadRequest

    strong = {"read_only": {"strong": True, "return_read_timestamp": True}}
    request = ReadRequest(
        session=session, transaction={"single_use": strong}, table=table, columns=columns
    )
    for key in keys:
        ReadRequest.pb(request).key_set.keys.add().append(key)
    reply = await Rpc(sender, "read", request).send(until)
    return [
        list(row) for row in type(reply).pb(reply).rows
    ], reply.metadata.transaction.read_timestamp


async def insert(
    sender: Sender,
    session: str,
    table: str,
    columns: Sequence[str],
    row: Sequence[object],
    until: float,
) -> None:
    from google.cloud.spanner_v1 import CommitRequest

    request = CommitRequest(session=session, single_use_transaction={"read_write": {}})
    write = CommitRequest.pb(request).mutations.add().insert
    write.table = table
    write.columns.extend(columns)
    write.values.add().extend(map(str, row))  # Integers travel as text too.
    reply = await Rpc(sender, "commit", request).send(until)
    if "precommit_token" in reply:  # That is a request to commit again, and no commit.
        raise Aborted("The write was not committed")
