"""Calls on a fake or on a mock, where there is no Spanner. The guard and the hooks still work."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import Aborted

from .._core.call import Call, run_callback
from .._core.children import check_children
from .._core.client import BaseTransaction
from .._core.client.own_rows import Insert
from .._core.context import AttemptContext
from .._core.hooks import RollbackHooks
from .._core.options import Options
from .._core.overrides import Fake, Mocked
from .._core.participant import Run
from .._core.runtime import callables
from .._core.runtime.drivers import THREADED, Driver, run_to_end
from .._core.state.attempt import Attempt, Stage


class _FakeTransaction(BaseTransaction):
    """A transaction that sends nothing, aborts as often as its fake says, and keeps our rows."""

    def __init__(self, attempt: Attempt, fake: Fake) -> None:
        self.txn = fake.txn
        self._attempt = attempt
        self._fake = fake

    async def read_row(self, table: str, columns: Sequence[str], key: str) -> Sequence[Any] | None:
        return self._fake._tables.setdefault(table, {}).get(key)

    async def commit(self, inserts: Sequence[Insert], survivors: Iterable[object]) -> None:
        """Store the attempt's rows in the fake, which keeps only tables that have been read."""
        attempt, fake = self._attempt, self._fake
        rows = [(fake._tables.get(each.table, {}), row) for each in inserts for row in each.rows]
        attempt.began(b"fake")
        with fake._lock:
            now = datetime.now(UTC)
            attempt.sending_commit(now)
            if attempt.number <= fake.aborts or [row for table, row in rows if row[0] in table]:
                attempt.commit_failed(Aborted("Aborted by FakeDatabase"))
                return
            for table, row in rows:
                table[row[0]] = row
            attempt.commit_succeeded(now)


class _NoBackoff:
    def delay(self, **_: object) -> float:
        return 0.0


def call_for(database: Fake | Mocked, options: Options) -> tuple[type[Call], Options]:
    """Choose the kind of call for a stand-in, and its options. A fake never makes a call wait."""
    if isinstance(database, Mocked):
        return MockCall, options
    policy = dataclasses.replace(options.policy, backoff=_NoBackoff(), health=None)
    return FakeCall, dataclasses.replace(options, policy=policy, default_retry_delay=0.0)


class FakeCall(Call):
    """A whole call, over transactions that send nothing."""

    async def _session(self) -> Any:
        return self._sender.database

    def _open_transaction(self, session: Any) -> _FakeTransaction:
        return _FakeTransaction(self._attempt, self._sender.database)


class MockCall(Call):
    """A call that calls a mock's `run_in_transaction`, as the program would without this package.

    Each run of the callback is an attempt, and the last one has committed if the mock returns.
    """

    def __init__(self, driver: Driver, mock: Mocked, *others: Any) -> None:
        super().__init__(driver, mock, *others)
        self._mock = mock
        self._abandoned: list[AttemptContext] = []

    async def _transact(self) -> None:
        callback, options = self._callback, self._options.as_the_client_took_them
        await self._start()
        keywords = {**options, **callback.kwargs}
        answer = self._mock.run_in_transaction(
            _InPlaceOf(callback.given, self._run), *callback.args[callback.before :], **keywords
        )
        while self._driver.asynchronous and inspect.iscoroutine(answer):
            # An AsyncMock with a plain function as its side effect has to be awaited twice.
            answer = await answer
        if self._attempt.fatal is None:
            self._attempt.mock_returned(answer, datetime.now(UTC))

    def _run(self, txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the callback as one attempt. The mock gets this method in place of the callback."""
        for name in self._options.as_the_client_took_them.keys() - self._callback.kwargs.keys():
            kwargs.pop(name, None)
        own = self._callback.args[: self._callback.before]
        callback: Run = dataclasses.replace(self._callback, args=(*own, *args), kwargs=kwargs)
        for participant in self._participants.all():
            if participant.serves_mocks:
                callback = participant.around(callback, self._driver)
        attempt = self._attempt.successor("")
        context = self._context_of(attempt, _FakeTransaction(attempt, Fake(txn, aborts=0)))
        if self._attempt.stage is not Stage.OVER:  # A test may keep the function, to call it later.
            self._abandoned += filter(None, [self._context])
            self._attempt, self._context = attempt, context
        if callables.is_coroutine_function(self._callback.given):
            return self._run_async(callback, context)
        run_to_end(self._roll_back_abandoned(THREADED))
        returned: list[Any] = []  # The result may be awaitable, for the mock to await.
        run_to_end(run_callback(lambda txn: returned.append(callback(txn)), context, THREADED))
        if returned and self._driver.asynchronous and inspect.isawaitable(returned[0]):
            return self._run_async(lambda _: returned[0], context)
        run_to_end(check_children(context, THREADED))
        self._raise_if_failed(attempt)
        return returned[0]

    async def _run_async(self, callback: Callable[[Any], Any], context: AttemptContext) -> Any:
        await self._roll_back_abandoned(self._driver)
        await run_callback(callback, context, self._driver)
        await check_children(context, self._driver)
        self._raise_if_failed(context.attempt)
        return context.attempt.result

    async def _roll_back_abandoned(self, driver: Driver) -> None:
        """Run the `after_rollback` hooks of earlier runs, which the mock has given up on."""
        while self._abandoned:
            context = self._abandoned.pop()
            context.attempt.enter(Stage.OVER)
            await RollbackHooks(context, driver).run()
            if context.attempt.rollback_failures:
                raise self._attempt.fail(context.attempt.rollback_failures[-1])

    def _raise_if_failed(self, attempt: Attempt) -> None:
        if attempt.error is not None:
            self._callback.explain(attempt.error)
        for error in attempt.fatal, attempt.error:
            if error is not None:
                raise error

    async def _close_attempt(self) -> None:
        self._attempt.enter(Stage.OVER)


class _InPlaceOf(callables.StandIn):
    """A callable that calls `run`, but equals the user's function for `assert_called_with`."""

    def __init__(self, fn: Callable[..., Any], run: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)
