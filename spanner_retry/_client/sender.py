"""Sending an RPC once, with none of the client's retries, and pausing before it is sent again."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._rules.availability import Availability
from .._rules.schedule import Schedule
from .._runtime.drivers import Driver
from . import headers
from .headers import Metadata

# Reports the sleep in its block. Takes the cause, the phase, the error and the delay.
ReportBackoff = Callable[[str, str, BaseException, float], AbstractContextManager[object]]


class Watcher(Protocol):
    """Sees the fields of each request of an attempt before it is first sent."""

    async def sending(self, method: str, request: Any) -> None:
        """It may hold the request back."""

    def committing(self, request: Any) -> None: ...


class Sender:
    """The means by which one call reaches its database."""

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
        """Back off before a resend; `False` if there is no time. `free` skips the budget."""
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
        self._metadata = metadata or headers.for_own_request(
            sender.database, writes=method not in ("read", "execute_sql")
        )

    def send(self, until: float) -> Awaitable[Any]:
        sender = self._sender
        if self.sends:
            self._metadata = headers.for_resend(self._metadata)
        self.sends += 1
        # The transport's own stubs cost less, but only these methods know the client's headers.
        method = getattr(sender.database.spanner_api, self.method)
        timeout = until - sender.schedule.now()
        return sender.driver.call(
            method, request=self.message, metadata=self._metadata, retry=None, timeout=timeout
        )
