"""Running an attempt's hooks: those of `after_commit`, or else those of `after_rollback`."""

import asyncio
import inspect
import sys
from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .._rules.attempt import Stage
from .._rules.outcome import cause_of_rollback
from .._runtime import callables
from .._runtime.drivers import Driver
from .._runtime.interruptions import is_interruption, raise_if_interruption, related
from .._runtime.jobs import Job
from ..errors import TransactionUsageError
from .context import AttemptContext, current
from .participant import AttemptParticipant
from .seam import SEAM

USE_ASYNC = "Use run_with_retry_async, or pass a plain function"


class Hooks(ABC):
    """Runs each hook once, whatever the others do."""

    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        self._context = context
        self._attempt = context.attempt
        self._driver = driver
        self._telemetry = context.telemetry
        self._job = driver.protected_job(self._run_in_context)
        self._async_hook: Job | None = None  # The latest.

    async def run(self) -> None:
        """Called again after an interruption, it runs those that are left."""
        if self._driver.asynchronous and self._attempt.interruption is not None:
            # Some frameworks cancel again at every await, which would end each hook in turn.
            await self._job.finish()
        else:
            await self._run_in_context()

    async def _run_in_context(self) -> None:
        token = current.set(self._context)
        try:
            if self._async_hook is not None and self._async_hook.is_running:
                await self._async_hook.join(None)
            await self._run_all()
        finally:
            with suppress(ValueError):  # An abandoned task is closed in someone else's context.
                current.reset(token)

    @abstractmethod
    async def _run_all(self) -> None: ...

    async def _call(
        self, take_hook: Callable[[], Callable[[], object]], report: Callable[[BaseException], None]
    ) -> Exception | None:
        """Returns the hook's error. It is taken off its queue only as it starts."""
        hook = None
        try:
            result = (hook := take_hook())()
            if self._driver.asynchronous and inspect.isawaitable(result):
                await self._await_with_grace(result)
            elif inspect.iscoroutine(result):
                result.close()
                raise TransactionUsageError(
                    f"A hook returned a coroutine, which never ran. {USE_ASYNC}."
                )
        except BaseException as error:
            report(error)
            if isinstance(error, Exception) and not is_interruption(error, called=hook):
                return error
            is_running = self._async_hook is not None and self._async_hook.is_running
            is_first = self._attempt.interruption is None
            if is_first or is_running or not isinstance(error, CancelledError):
                raise
        return None

    async def _await_with_grace(self, hook: Awaitable[object]) -> None:
        """Await a hook in a task of its own, which a cancellation reaches only after the grace.

        A second cancellation ends the wait, and the hook has the rest of its grace by itself.
        """
        failures: list[Exception] = []

        async def run() -> None:
            try:
                await hook
            except Exception as error:
                failures.append(error)

        job = self._async_hook = self._driver.protected_job(run)
        try:
            await job.join(None)
        except CancelledError as cancellation:
            self._attempt.interrupt(cancellation)
            timer = asyncio.get_running_loop().call_later(self._attempt.schedule.grace, job.cancel)
            if job.is_running:
                await job.join(None)
            timer.cancel()
        job.raise_error()
        if failures:
            raise failures.pop()


class CommitHooks(Hooks):
    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        super().__init__(context, driver)
        self._pending = deque(context.attempt.hooks)
        self._failures: list[Exception] = []

    async def _run_all(self) -> None:
        attempt, telemetry = self._attempt, self._telemetry
        if SEAM.collect_hooks is not None and self._pending:
            hooks, self._pending = list(self._pending), deque()
            SEAM.collect_hooks(hooks)
        attempt.enter(Stage.HOOKS)
        participants = self._context.participants.of_class(AttemptParticipant)
        for participant in participants:
            try:
                participant.hooks_starting(attempt)
            except Exception as error:
                raise_if_interruption(error)
                self._failures.append(error)
                telemetry.hook_failed(None, error)
        while self._pending:
            with telemetry.hook(callables.name_of(self._pending[0])) as span:
                failure = await self._call(
                    self._pending.popleft, partial(telemetry.hook_failed, span)
                )
                if failure is not None:
                    self._failures.append(failure)
        attempt.enter(Stage.OVER)
        if self._context.options.policy.hook_errors == "log" or attempt.interruption is not None:
            while self._failures:
                telemetry.log_hook_failure(self._failures.pop(0))
        attempt.hooks_failed(self._failures)
        for participant in participants:
            await participant.hooks_ended()


class RollbackHooks(Hooks):
    """Last in, first out. As with nested `finally` blocks, errors form one chain."""

    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        super().__init__(replace(context, is_rolled_back=True), driver)

    async def _run_all(self) -> None:
        attempt, telemetry = self._attempt, self._telemetry
        while pending := attempt.rollback_hooks:
            with telemetry.rollback_hook(callables.name_of(pending[-1])) as span:
                failure = await self._call(
                    pending.pop, partial(telemetry.rollback_hook_failed, span)
                )
            if failure is not None:
                if attempt.interruption is None:
                    _chain(failure, cause_of_rollback(attempt))
                attempt.rollback_hook_failed(failure)
        while attempt.interruption is not None and attempt.rollback_failures:
            telemetry.log_rollback_hook_failure(attempt.rollback_failures.pop(0))


def _chain(error: BaseException, earlier: BaseException | None) -> None:
    """As if `error` had been raised while `earlier` was being handled."""
    in_earlier = set(map(id, related(earlier)))
    own = [each for each in related(error, stop_at=sys.exception()) if id(each) not in in_earlier]
    if earlier is not None and own:
        own[-1].__cause__ = own[-1].__context__ = earlier
