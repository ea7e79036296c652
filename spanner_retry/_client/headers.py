"""The headers that the client would put on a request, for the requests that we build ourselves."""

import os
from collections.abc import Sequence
from typing import Any, cast

from opentelemetry import propagate, trace

from .classes import require_names

Metadata = Sequence[tuple[str, Any]]

_REQUEST_ID = "x-goog-spanner-request-id"


def for_own_request(database: Any, *, writes: bool) -> Metadata:
    """Any replica can serve a read that takes no locks, so only a write asks for the leader."""
    require_names("Database", database)
    headers = {"google-cloud-resource-prefix": database.name}
    if writes and database._route_to_leader_enabled:
        headers["x-goog-spanner-route-to-leader"] = "true"
    is_on_for_all = os.environ.get("SPANNER_ENABLE_END_TO_END_TRACING", "").lower() == "true"
    if is_on_for_all or database.observability_options.get("enable_end_to_end_tracing"):
        headers["x-goog-spanner-end-to-end-tracing"] = "true"
        propagate.inject(headers)
    return with_new_request_id(database, list(headers.items()))


def with_new_request_id(database: Any, metadata: Metadata) -> Metadata:
    others = [header for header in metadata if header[0] != _REQUEST_ID]
    number, span = database._next_nth_request, trace.INVALID_SPAN  # It would label the current one.
    return cast(Metadata, database.metadata_with_request_id(number, 1, others, span))


def for_resend(metadata: Metadata) -> Metadata:
    """A resend keeps its request id, but for the last number in it."""
    return [(key, _next_attempt(value) if key == _REQUEST_ID else value) for key, value in metadata]


def _next_attempt(request_id: str) -> str:
    request, _, attempt = request_id.rpartition(".")
    return f"{request}.{int(attempt) + 1}"
