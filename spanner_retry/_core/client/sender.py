"""Sending an RPC once, with none of the client's retries, and pausing before it is sent again."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from opentelemetry import propagate, trace

from ..runtime.drivers import Driver
from ..state.schedule import Availability, Schedule
from .classes import require_names

# This takes a cause, a phase, an error and a delay, and returns the context in which to sleep.
ReportBackoff = Callable[[str, str, BaseException, float], AbstractContextManager[object]]


class Sender:
    """The database, the driver and the schedule with which one call sends its requests."""

    def __init__(
        self, database: Any, driver: Driver, schedule: Schedule, report: ReportBackoff
    ) -> None:
        self.database = database
        self.driver = driver
        self.schedule = schedule
        self.availability = Availability(schedule)
        self._report = report

    async def pause_to_resend(
        self, error: BaseException, phase: str, sends: int, until: float, *, free: bool = False
    ) -> bool:
        """Sleep before a resend, and return `False` if there is no time for one.

        The resend is taken from the retry budget, unless it is `free`.
        """
        delay = self.schedule.resend_delay(error, sends, until)
        if delay is None:
            return False
        if not free:
            self.schedule.spend_budget()
        with self._report("transient", phase, error, delay):
            await self.driver.sleep(delay)
        return True


class Rpc:
    """One request, over all of its sends."""

    def __init__(
        self, sender: Sender, method: str, message: Any, metadata: Metadata | None = None
    ) -> None:
        self.method = method
        self.message = message
        self.sends = 0
        self._sender = sender
        writes = method not in ("read", "execute_sql")
        self._metadata = metadata or for_own_request(sender.database, writes=writes)

    def send(self, until: float) -> Awaitable[Any]:
        """Send the request once, with a timeout that ends at `until`."""
        sender = self._sender
        if self.sends:
            self._metadata = for_resend(self._metadata)
        self.sends += 1
        # The transport's own stubs cost less, but only these methods know the client's headers.
        method = getattr(sender.database.spanner_api, self.method)
        timeout = until - sender.schedule.now()
        return sender.driver.call(
            method, request=self.message, metadata=self._metadata, retry=None, timeout=timeout
        )


# The headers that the client would put on a request, for the requests that we build ourselves.


Metadata = Sequence[tuple[str, Any]]

_REQUEST_ID = "x-goog-spanner-request-id"


def for_own_request(database: Any, *, writes: bool) -> Metadata:
    """Build the headers for a request outside a user's transaction.

    Any replica can serve a read that takes no locks, so only a write asks for the leader.
    """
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
    """Return the headers with the database's next request id, instead of any old one."""
    others = [header for header in metadata if header[0] != _REQUEST_ID]
    # With no span given, the client would put the id on the current span.
    number, span = database._next_nth_request, trace.INVALID_SPAN
    return cast(Metadata, database.metadata_with_request_id(number, 1, others, span))


def for_resend(metadata: Metadata) -> Metadata:
    """Build the headers of a resend, whose request id differs only in its last number."""
    return [(key, _next_attempt(value) if key == _REQUEST_ID else value) for key, value in metadata]


def _next_attempt(request_id: str) -> str:
    """Add one to the last number of a request id."""
    request, _, attempt = request_id.rpartition(".")
    return f"{request}.{int(attempt) + 1}"
