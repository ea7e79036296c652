"""`Relay`."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

from .. import _client, _orm
from .._core import databases
from .._core.context import running_callbacks
from .._core.seam import Fake
from .._outbox.relay.loop import HookLoop
from .._outbox.relay.run import RelayRun
from .._outbox.store import Store
from .._outbox.telemetry import OutboxTelemetry
from .._runtime import checks
from .._runtime.drivers import THREADED
from ..errors import TransactionUsageError

if TYPE_CHECKING:
    from google.cloud.spanner_v1.database import Database

_LONGEST_INTERVAL = 86_400.0


class Relay:
    """Delivers the messages of durable hooks, in no particular order. Start as many as you like.

    Args:
        database: What `run_with_retry` takes. It serves async hooks too.
        concurrency: How many hooks may run at once.
        poll_interval: The longest pause between two looks for new messages.
    """

    def __init__(
        self,
        database: Database | _orm.Orm,
        *,
        concurrency: int = 8,
        poll_interval: checks.Duration = 1.0,
    ) -> None:
        self._concurrency = checks.count("concurrency", concurrency, minimum=1)
        self._poll_interval = min(checks.seconds("poll_interval", poll_interval), _LONGEST_INTERVAL)
        if _client.database_behind(database, asynchronous=True) is not None:
            raise TransactionUsageError(
                "A Relay needs a database of the synchronous Client, even for async hooks."
            )
        self._database = found = _orm.resolve(database, THREADED)[0]
        if isinstance(found, Fake | databases.Mocked):
            raise TransactionUsageError(
                "A Relay needs a real database. A FakeDatabase or a mock stores no message, and "
                "runs each durable hook in the call that queues it."
            )
        self._telemetry = OutboxTelemetry(_client.tracer_provider(found), found.name)
        self._loop = HookLoop()
        self._shifts: list[RelayRun] = []
        self._was_stopped = False  # Before `run` could begin.

    def run(self) -> None:
        """Deliver messages until `stop()`. It waits out an outage of the database.

        Raises at its start if it cannot read the outbox, as when the table is missing.
        """
        try:
            self._work(drains=False)
        finally:
            self._was_stopped = False
            self._telemetry.forget_backlog()

    def drain(self) -> int:
        """Deliver what is due now, once, and return how many deliveries succeeded."""
        return self._work(drains=True)

    def stop(self) -> None:
        """Make `run` or `drain` return, once its running hooks have finished.

        This returns at once, and is safe in a signal handler, a hook, or another thread.
        """
        self._was_stopped = not self._shifts
        for shift in self._shifts.copy():
            shift.stop()

    def _work(self, *, drains: bool) -> int:
        if running_callbacks():
            raise TransactionUsageError(
                "A Relay cannot run inside a transaction callback. Run it after the call."
            )
        store = Store(self._database, THREADED)
        shift = RelayRun(
            store,
            self._loop,
            self._telemetry,
            self._concurrency,
            self._poll_interval,
            _orm.around_delivery,
            drains=drains,
        )
        self._shifts.append(shift)
        try:
            if self._was_stopped and not drains:
                shift.stop()
            contextvars.Context().run(shift.work)  # The caller's deadline and span are not ours.
        finally:
            self._shifts.remove(shift)
        return shift.delivered
