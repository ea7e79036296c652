"""Durable hooks: side effects that are stored with their commit, and so survive a crash.

`@durable` gives a function a name (`_registry.py`). `after_commit` of that function adds a
*message*, a row with the name and the arguments, to the attempt's Commit (`_queueing.py`). Whoever
then runs the hook (`_delivery.py`) is the message's *holder*. A holder *leases* the row by writing
its own name and a time there, renews the lease while the hook runs, and deletes the row once the
hook has succeeded (`_holder.py`). If the holder dies, the lease runs out and another takes over. So
a message can be delivered twice, but is never lost.

The call itself is the first holder, unless the hook opts out (`_inline.py`). Any other message is
left to a relay, which polls an index (`_relay/`). `_ordering.py` holds a message back until the
earlier messages with its order key have finished.

`_rows.py` defines the tables, and `_store.py` sends the requests. `_inspection.py` and
`_commands.py` are what an operator uses.
"""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import math
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from .._api import databases
from .._core import client
from .._core.context import running_callbacks
from .._core.overrides import Fake, Mocked
from .._core.runtime import checks
from .._core.runtime.drivers import ASYNCIO, THREADED, Driver, Job, TaskJob, run_to_end
from .._core.runtime.fork import reset_now_and_after_fork
from ..errors import GiveUp, RetryLater, TransactionUsageError
from . import _registry as registry
from ._delivery import HookCaller, current_delivery
from ._frameworks import around_deliveries
from ._registry import durable
from ._relay.polling import Measurer
from ._relay.run import RelayRun
from ._relay.state import Settings
from ._rows import LONGEST_WAIT
from ._store import Store
from ._telemetry import OutboxTelemetry

if TYPE_CHECKING:
    from .._api.typed import AsyncDb, Db

__all__ = ["GiveUp", "Relay", "RetryLater", "current_delivery", "durable"]


_LONGEST_INTERVAL = 86_400.0


class Relay:
    """Delivers the messages of durable hooks. Start as many relays as you like.

    Messages are delivered in no particular order, unless their hook has an `order_key`.

    Args:
        database: What `run_with_retry` takes. For async use, also a database of `AsyncClient`.
        concurrency: How many hooks may run at once.
        poll_interval: The longest pause between two looks for new messages.
        names: The durable names to deliver. By default, all that are registered.
        shutdown_timeout: How long a stop waits for running hooks. By default, until they end.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is out of range, or `names` is empty.
        TransactionUsageError: The database is a fake or a mock, which stores no message.

    Example:
        with Relay(database, concurrency=4):
            serve_requests()
    """

    def __init__(
        self,
        database: Db | AsyncDb,
        *,
        concurrency: int = 8,
        poll_interval: checks.Duration = 1.0,
        names: Iterable[str] | None = None,
        shutdown_timeout: checks.Duration | None = None,
    ) -> None:
        self._settings = Settings(
            checks.count("concurrency", concurrency, minimum=1),
            min(checks.seconds("poll_interval", poll_interval), _LONGEST_INTERVAL),
            checks.seconds_or("shutdown_timeout", shutdown_timeout, math.inf),
            None if names is None else _checked_names(names),
        )
        is_async = client.database_behind(database, asynchronous=True) is not None
        self._database_driver: Driver = ASYNCIO if is_async else THREADED
        self._database = found = databases.resolve(database, self._database_driver)[0]
        if isinstance(found, Fake | Mocked):
            raise TransactionUsageError(
                "A Relay needs a real database. A FakeDatabase or a mock stores no message, and "
                "runs each durable hook in the call that queues it."
            )
        self._telemetry = OutboxTelemetry(found)
        self._caller = HookCaller(around_deliveries(database))
        reset_now_and_after_fork(self, Relay._forget_runs)
        self._last_measurer: Measurer | None = None  # Keeps the last drain's gauges alive.
        self._was_stopped = False  # True if `stop()` came before a run had begun.

    def _forget_runs(self) -> None:
        self._runs: list[RelayRun] = []
        self._blocks: list[tuple[RelayRun, Job]] = []  # There is one for each open `with` block.

    def __enter__(self) -> Self:
        """Run the relay on a thread, for the length of a `with` block.

        Raises:
            TransactionUsageError: As for `run`.
            GoogleAPICallError: The outbox cannot be read.
        """
        run_to_end(self._enter(THREADED))
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the relay, and wait for the hooks that are running."""
        run_to_end(self._exit())

    async def __aenter__(self) -> Self:
        """Run the relay for the length of a block, with async hooks on the caller's event loop."""
        await self._enter(ASYNCIO)
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop the relay, and wait for the hooks that are running."""
        await self._exit()

    async def _enter(self, driver: Driver) -> None:
        """Check that the outbox can be read, and start a run in the background."""
        self._was_stopped = False
        run = self._new_run(driver, self._settings)
        try:
            await run.check()
            job = driver.background_job(run.work)
            contextvars.Context().run(job.start)  # The caller's deadline and span are not ours.
        except BaseException:
            self._forget(run)
            raise
        self._blocks.append((run, job))

    async def _exit(self) -> None:
        if self._blocks:  # A child that was forked inside the block has none.
            run, job = self._blocks.pop()
            run.stop()
            await self._wait_for(run, job)

    def run(self) -> None:
        """Deliver messages until `stop()` is called, and wait out any outage of the database.

        Raises:
            TransactionUsageError: The call is inside a transaction callback, one of `names` is
                not registered, the database is of `AsyncClient`, or the tables are missing.
            GoogleAPICallError: The outbox cannot be read at the start, as when access is denied.

        Example:
            relay = Relay(database)
            signal.signal(signal.SIGTERM, lambda *_: relay.stop())
            relay.run()
        """
        self._run_in_this_thread(self._settings)

    async def run_async(self) -> None:
        """Deliver messages until `stop()` is called, with async hooks on the caller's event loop.

        A cancellation stops the relay, and is raised once the running hooks have finished.

        Raises:
            TransactionUsageError: As for `run`, although a database of `AsyncClient` will do.
            GoogleAPICallError: The outbox cannot be read at the start.

        Example:
            task = asyncio.create_task(Relay(database).run_async())
        """
        run = self._new_run(ASYNCIO, self._settings)
        await self._wait_for(run, TaskJob(run.work))

    async def _wait_for(self, run: RelayRun, job: Job) -> None:
        """Wait for a run to end. A cancellation stops the run, and is raised afterwards."""
        cancelled = None
        try:
            contextvars.Context().run(job.start)  # The caller's deadline and span are not ours.
            while job.is_running:
                try:
                    await job.join(None)
                except asyncio.CancelledError as error:
                    cancelled = error
                    run.stop()
            if cancelled is not None:
                raise cancelled
            job.raise_error()
        finally:
            run.stop()
            self._forget(run)

    def drain(self, *, advance: checks.Duration = 0) -> int:
        """Deliver each message that is due now, once, and return how many deliveries succeeded.

        Args:
            advance: For tests. Also deliver what would be due within that time, after a delay or
                a backoff.

        Raises:
            TransactionUsageError: As for `run`.
            GoogleAPICallError: The outbox cannot be read at the start, or for 30 seconds.

        Example:
            delivered = Relay(database).drain(advance=timedelta(hours=1))
        """
        return self._run_in_this_thread(self._settings_of_a_drain(advance))

    async def drain_async(self, *, advance: checks.Duration = 0) -> int:
        """Deliver each message that is due now, once, with async hooks on the caller's event loop.

        A cancellation stops the drain, and is raised once the running hooks have finished.

        Args:
            advance: As for `drain`.

        Returns:
            How many deliveries succeeded.

        Raises:
            TransactionUsageError: As for `run_async`.
            GoogleAPICallError: The outbox cannot be read at the start, or for 30 seconds.

        Example:
            delivered = await Relay(database).drain_async()
        """
        run = self._new_run(ASYNCIO, self._settings_of_a_drain(advance))
        await self._wait_for(run, TaskJob(run.work))
        return run.state.delivered

    def _settings_of_a_drain(self, advance: checks.Duration) -> Settings:
        seconds = min(checks.seconds("advance", advance, allow_zero=True), 2 * LONGEST_WAIT)
        return dataclasses.replace(self._settings, drains=True, advance=timedelta(seconds=seconds))

    def stop(self) -> None:
        """Make a run or a drain return, once its running hooks have finished.

        This returns at once, and is safe in a signal handler, a hook, or another thread.

        Example:
            signal.signal(signal.SIGTERM, lambda *_: relay.stop())
        """
        self._was_stopped = not self._runs
        for run in self._runs.copy():
            run.stop()

    @property
    def is_healthy(self) -> bool:
        """Whether the relay is running, has reached the database lately, and can take work.

        Example:
            status = 200 if relay.is_healthy else 503
        """
        return any(run.is_healthy() for run in self._runs.copy())

    def _run_in_this_thread(self, settings: Settings) -> int:
        """Take a run to its end, and return how many deliveries succeeded."""
        run = self._new_run(THREADED, settings)
        try:
            # The caller's deadline and span are not ours.
            contextvars.Context().run(run_to_end, run.work())
        finally:
            self._forget(run)
        return run.state.delivered

    def _new_run(self, driver: Driver, settings: Settings) -> RelayRun:
        """Check that a relay may run here, and add a run that `stop()` will reach."""
        if self._database_driver.asynchronous and not driver.asynchronous:
            raise TransactionUsageError(
                "This Relay has a database of AsyncClient. Use `async with`, run_async() or "
                "drain_async(), or give it a database of the synchronous Client."
            )
        if running_callbacks():
            raise TransactionUsageError(
                "A Relay cannot run inside a transaction callback. Run it after the call."
            )
        unknown = (self._settings.names or frozenset()) - registry.by_name.keys()
        if unknown:
            raise TransactionUsageError(
                f"No @durable function is named {min(unknown)!r}. Correct the name, or import the "
                f"module that defines it. The names here are {sorted(registry.by_name)}."
            )
        store = Store(self._database, self._database_driver)
        run = RelayRun(settings, store, driver, self._caller, self._telemetry)
        self._runs.append(run)
        if self._was_stopped and not settings.drains:
            run.stop()
        return run

    def _forget(self, run: RelayRun) -> None:
        """Drop a run that has ended. The gauges of a drain are kept until the next run ends."""
        self._runs.remove(run)
        if self._last_measurer is not None:
            self._last_measurer.close()
        self._last_measurer = run.measurer
        self._was_stopped &= run.state.settings.drains


def _checked_names(names: Iterable[str]) -> frozenset[str]:
    """Check the `names` of a relay, and return them stripped."""
    if not isinstance(names, Iterable):
        raise TypeError(f"names must be a list of durable names, not {names!r}")
    given = [names] if isinstance(names, str) else list(names)
    if not given:
        raise ValueError("names must have at least one name. Pass None to deliver all of them.")
    return frozenset([checks.instance("Each of names", name, str).strip() for name in given])
