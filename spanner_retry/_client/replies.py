"""Sparing the client the work of converting a reply's fields.

proto-plus converts a field anew each time that it is read, and the client reads the same few over
and over. That takes a tenth of a short transaction's CPU time. An attribute that is set on the
message itself is found first, so we convert each once and leave it there.
"""

import functools
from datetime import datetime
from importlib import import_module
from typing import Any

from google.api_core.datetime_helpers import DatetimeWithNanoseconds


def prefill_chunk(chunk: Any, fields: Any) -> None:
    """`fields` is the plain protobuf of this part of a result stream."""
    types, attributes = _types(), vars(chunk)
    attributes.update(last=fields.last, resume_token=fields.resume_token)
    if fields.HasField("metadata"):
        given = fields.metadata
        attributes["metadata"] = metadata = types.ResultSetMetadata.wrap(given)
        transaction = types.Transaction.wrap(given.transaction)
        vars(transaction)["id"] = given.transaction.id
        vars(metadata).update(row_type=given.row_type, transaction=transaction)


def prefill_commit(reply: Any, fields: Any) -> datetime:
    """Returns the commit timestamp."""
    timestamp: datetime = DatetimeWithNanoseconds.from_timestamp_pb(fields.commit_timestamp)
    vars(reply)["commit_timestamp"] = timestamp
    return timestamp


@functools.cache
def _types() -> Any:
    return import_module("google.cloud.spanner_v1.types")
