"""Running the hooks of a committed attempt."""

import inspect
from asyncio import CancelledError
from collections import deque
from contextlib import suppress

from .._rules.attempt import Stage
from .._runtime import callables
from .._runtime.drivers import Driver
from .._runtime.interruptions import is_interruption, raise_if_interruption
from ..errors import TransactionUsageError
from .context import AttemptContext, current
from .seam import SEAM

USE_ASYNC = "Use run_with_retry_async, or pass a plain function"


class Hooks:
    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        self._context = context
        self._attempt = attempt = context.attempt
        self._driver = driver
        self._telemetry = context.telemetry
        self._pending = deque(attempt.hooks)
        self._failures: list[Exception] = []
        self._job = driver.protected_job(self._run_pending)

    async def run(self) -> None:
        """Run each hook once, whatever the others do. Called again, it runs those that are left."""
        if SEAM.collect_hooks is not None and self._pending:
            hooks, self._pending = list(self._pending), deque()
            SEAM.collect_hooks(hooks)
        if self._driver.asynchronous and self._attempt.interruption is not None:
            # Some frameworks cancel again at every await, which would end each hook in turn.
            await self._job.finish()
        else:
            await self._run_pending()

    async def _run_pending(self) -> None:
        attempt = self._attempt
        attempt.enter(Stage.HOOKS)
        companions = self._context.companions.values()
        token = current.set(self._context)
        try:
            for companion in companions:
                try:
                    companion.hooks_starting(attempt)
                except Exception as error:
                    raise_if_interruption(error)
                    self._failures.append(error)
                    self._telemetry.hook_failed(None, error)
            while self._pending:
                try:
                    await self._run_next()
                except CancelledError:
                    if attempt.interruption is None:
                        raise
        finally:
            with suppress(ValueError):  # An abandoned task is closed in someone else's context.
                current.reset(token)
        attempt.enter(Stage.OVER)
        if self._context.options.policy.hook_errors == "log" or attempt.interruption is not None:
            while self._failures:
                self._telemetry.log_hook_failure(self._failures.pop(0))
        attempt.hooks_failed(self._failures)
        for companion in companions:
            await companion.hooks_ended()

    async def _run_next(self) -> None:
        with self._telemetry.hook(callables.name_of(self._pending[0])) as span:
            try:
                result = self._pending.popleft()()
                if self._driver.asynchronous and inspect.isawaitable(result):
                    await result
                elif inspect.iscoroutine(result):
                    result.close()
                    raise TransactionUsageError(
                        f"A hook returned a coroutine, which never ran. {USE_ASYNC}."
                    )
            except BaseException as error:
                if not isinstance(error, Exception) or is_interruption(error):
                    self._telemetry.hook_failed(span, error)
                    raise
                self._failures.append(error)
                self._telemetry.hook_failed(span, error)
