"""Hooks: queueing them from a callback, and running them once its attempt has ended.

The hooks of `after_commit` run in order after a commit. The hooks of `after_rollback` run in
reverse once an attempt is known not to have committed. A durable function is not kept here: it is
handed to the feature that stores it with the commit.
"""

import asyncio
import inspect
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from types import FunctionType, MethodType
from typing import Any, ParamSpec
from weakref import WeakKeyDictionary

from ..errors import TransactionUsageError
from .context import AttemptContext, current
from .overrides import OVERRIDES
from .participant import AttemptParticipant
from .runtime import callables
from .runtime.drivers import Driver, Job, discard
from .runtime.interruptions import is_interruption, raise_if_interruption, related
from .state.attempt import Attempt, Stage, cannot_write
from .state.outcome import cause_of_rollback

P = ParamSpec("P")
Hook = partial[Any]  # A function with its arguments.


def after_commit(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call `fn(*args, **kwargs)` if the current attempt commits.

    Hooks run in order, outside the transaction, and at most once: a crash after the commit loses
    them. A function marked `@outbox.durable` runs at least once instead. A hook that another hook
    queues runs after the rest. If a hook raises, the others still run, and the call then raises
    `AfterCommitError`, unless the policy has `hook_errors="log"`.

    Args:
        fn: The function to call. It may be an `async def` if the call is async.
        *args: The positional arguments for `fn`.
        **kwargs: The keyword arguments for `fn`.

    Raises:
        TransactionUsageError: No callback or hook is running, the call is read-only, or `fn`
            could never run, as a generator function could not.

    Example:
        def pay(txn, order):
            txn.insert("Payments", ["OrderId"], [[order]])
            after_commit(send_receipt, order)
    """
    context = _context_for("after_commit", fn, Stage.CALLBACK, Stage.HOOKS)
    if context.is_read_only:
        raise cannot_write(context.attempt, "called after_commit(), and has no commit")
    hook = partial(fn, *args, **kwargs)
    stored = stored_hook(hook)
    if stored is not None and context.attempt.stage is Stage.HOOKS:
        raise context.attempt.misuse(
            "A hook queued a durable function, which can be stored only with a commit",
            "Queue it from the callback, or from a transaction that the hook starts",
        )
    if stored is not None:
        queue, direct_call = stored
        queue(context, hook, direct_call)
        context.attempt.hook_was_stored(direct_call)
        return
    for check in plain_hook_checks:
        check(hook, context.attempt)
    _check_can_run(fn, context)
    context.attempt.queue_hook(hook)


def after_rollback(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Call `fn(*args, **kwargs)` once the current attempt is known not to have committed.

    These hooks run in reverse order, before the next attempt starts or the call ends. If one
    raises, the call ends with its error. None runs while the outcome of a commit is unknown.

    Args:
        fn: The function to call. It may be an `async def` if the call is async.
        *args: The positional arguments for `fn`.
        **kwargs: The keyword arguments for `fn`.

    Raises:
        TransactionUsageError: No callback is running, or `fn` could never run.

    Example:
        def attach(txn, data):
            with allow_side_effects():
                name = upload(data)
            after_rollback(delete_upload, name)
            txn.insert("Files", ["Name"], [[name]])
    """
    context = _context_for("after_rollback", fn, Stage.CALLBACK)
    _check_can_run(fn, context)
    context.attempt.queue_rollback_hook(partial(fn, *args, **kwargs))


def _context_for(name: str, fn: Callable[..., object], *stages: Stage) -> AttemptContext:
    """Return the context in which to queue the hook `fn`, or refuse the hook.

    `name` is the public function that was called, and `stages` are those in which it may be.
    """
    context = current.get()
    if context is None or context.attempt.stage not in stages:
        raise TransactionUsageError(
            f"{name}() was called outside a transaction callback, or after its attempt had "
            "ended, and nothing was queued. Call it from the function that run_with_retry runs, "
            "or from a thread or a task which that function starts and waits for."
        )
    attempt = context.attempt
    if not callable(fn):
        discard(fn)
        raise attempt.misuse(
            f"{name}() needs a callable, not {type(fn).__name__}",
            f"Write {name}(send, x), not {name}(send(x))",
        )
    if callables.is_generator_function(fn):
        raise attempt.misuse("A generator function as a hook would never run", "Remove the yield")
    attempt.note_work()
    return context


def _check_can_run(fn: Callable[..., object], context: AttemptContext) -> None:
    """Refuse an `async def` as the hook of a synchronous call."""
    if not context.asynchronous and callables.is_coroutine_function(fn):
        raise context.attempt.misuse("run_with_retry cannot await a coroutine function", USE_ASYNC)


class AttemptInfo:
    """A read-only view of the running attempt, as `current_attempt()` returns it.

    Example:
        def transfer(txn):
            attempt = current_attempt()
            print(f"Attempt {attempt.number}, with {attempt.remaining:.1f} s left")
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def number(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._attempt.number

    @property
    def remaining(self) -> float:
        """The seconds until the call's deadline, and never negative."""
        return self._attempt.schedule.remaining

    @property
    def commit_timestamp(self) -> datetime | None:
        """The time of the commit, in hooks. `None` earlier, or if no Commit was needed."""
        return self._attempt.commit_timestamp


def current_attempt() -> AttemptInfo | Any:
    """Return the attempt whose callback or hook is running, or `None` elsewhere.

    Example:
        def log_commit():
            print("Committed at", current_attempt().commit_timestamp)

        def transfer(txn):
            after_commit(log_commit)
    """
    # The annotation has `Any` for `None`, so that a callback need not check for what cannot happen.
    context = current.get()
    if context is None:
        return None
    is_running = context.is_rolled_back or context.attempt.stage in (Stage.CALLBACK, Stage.HOOKS)
    return AttemptInfo(context.attempt) if is_running else None


# Running an attempt's hooks: those of `after_commit`, or else those of `after_rollback`.


USE_ASYNC = "Use run_with_retry_async, or pass a plain function"


class Hooks(ABC):
    """Runs each of an attempt's hooks once, even if other hooks fail or are interrupted."""

    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        self._context = context
        self._attempt = context.attempt
        self._driver = driver
        self._telemetry = context.telemetry
        self._job = driver.protected_job(self._run_in_context)
        self._async_hook: Job | None = None  # The job of the latest async hook.

    async def run(self) -> None:
        """Run the hooks, or after an interruption the hooks that are left."""
        if self._driver.asynchronous and self._attempt.interruption is not None:
            # Some frameworks cancel again at every await, which would end each hook in turn.
            await self._job.finish()
        else:
            await self._run_in_context()

    async def _run_in_context(self) -> None:
        """Run the hooks with `current` set, after any that an interruption left running."""
        token = current.set(self._context)
        try:
            if self._async_hook is not None and self._async_hook.is_running:
                await self._async_hook.join(None)
            await self._run_all()
        finally:
            # `reset` fails if an abandoned task is closed in another context.
            with suppress(ValueError):
                current.reset(token)

    @abstractmethod
    async def _run_all(self) -> None:
        """Run each hook that is still queued."""

    async def _call(
        self, take_hook: Callable[[], Callable[[], object]], report: Callable[[BaseException], None]
    ) -> Exception | None:
        """Run the next hook, and return its error, if any.

        `take_hook` removes the hook from its queue just before the hook starts, so that an
        interruption at an earlier line does not lose the hook.
        """
        hook = None
        try:
            hook = take_hook()
            result = hook()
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
            if is_first or is_running or not isinstance(error, asyncio.CancelledError):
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
        except asyncio.CancelledError as cancellation:
            self._attempt.interrupt(cancellation)
            timer = asyncio.get_running_loop().call_later(self._attempt.schedule.grace, job.cancel)
            if job.is_running:
                await job.join(None)
            timer.cancel()
        job.raise_error()
        if failures:
            raise failures.pop()


class CommitHooks(Hooks):
    """Runs the hooks of `after_commit`, in order, and collects their errors."""

    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        super().__init__(context, driver)
        self._pending = deque(context.attempt.hooks)
        self._queued = len(self._pending)  # How many of the hooks have entered `_pending`.
        self._failures: list[Exception] = []

    async def _run_all(self) -> None:
        attempt, telemetry = self._attempt, self._telemetry
        if OVERRIDES.collect_hooks is not None and self._pending:
            hooks, self._pending = list(self._pending), deque()
            OVERRIDES.collect_hooks(hooks)
        attempt.enter(Stage.HOOKS)
        participants = self._context.participants.of_class(AttemptParticipant)
        for participant in participants:
            try:
                participant.hooks_starting(attempt)
            except Exception as error:
                raise_if_interruption(error)
                self._failures.append(error)
                telemetry.hook_failed(None, error)
        while self._has_pending():
            with telemetry.span(f"after_commit {callables.name_of(self._pending[0])}") as span:
                report = partial(telemetry.hook_failed, span)
                if (failure := await self._call(self._pending.popleft, report)) is not None:
                    self._failures.append(failure)
        attempt.enter(Stage.OVER)
        if self._context.options.policy.hook_errors == "log" or attempt.interruption is not None:
            while self._failures:
                telemetry.log_failure(self._failures.pop(0), "%s committed, and then a hook")
        attempt.hooks_failed(self._failures)
        for participant in participants:
            await participant.hooks_ended()

    def _has_pending(self) -> bool:
        """Return whether a hook is left, counting the hooks that other hooks have queued."""
        queued_since, self._queued = self._attempt.hooks[self._queued :], len(self._attempt.hooks)
        self._pending += queued_since
        return bool(self._pending)


class RollbackHooks(Hooks):
    """Runs the hooks of `after_rollback`, last in, first out.

    As with nested `finally` blocks, their errors form one chain.
    """

    def __init__(self, context: AttemptContext, driver: Driver) -> None:
        super().__init__(replace(context, is_rolled_back=True), driver)

    async def _run_all(self) -> None:
        attempt, telemetry = self._attempt, self._telemetry
        pending = attempt.rollback_hooks
        while pending:
            with telemetry.span(f"after_rollback {callables.name_of(pending[-1])}") as span:
                failure = await self._call(pending.pop, partial(telemetry.fail, span))
            if failure is not None:
                if attempt.interruption is None:
                    _chain(failure, cause_of_rollback(attempt))
                attempt.rollback_hook_failed(failure)
        while attempt.interruption is not None and attempt.rollback_failures:
            telemetry.log_failure(attempt.rollback_failures.pop(0), "an after_rollback hook of %s")


def _chain(error: BaseException, earlier: BaseException | None) -> None:
    """Link the two errors, as if `error` had been raised while `earlier` was being handled."""
    in_earlier = set(map(id, related(earlier)))
    own = [each for each in related(error, stop_at=sys.exception()) if id(each) not in in_earlier]
    if earlier is not None and own:
        own[-1].__cause__ = own[-1].__context__ = earlier


# Functions that a feature stores with the commit, and finding them in what is queued as a hook.


# A queue takes the context, the hook as the user gave it, and the hook unwrapped to a direct call.
Queue = Callable[[AttemptContext, Hook, Hook], None]

# This maps each durable function to the queue that stores its calls.
stored_functions: WeakKeyDictionary[Callable[..., Any], Queue] = WeakKeyDictionary()
# Each of these checks may refuse a plain hook that would call a durable function.
plain_hook_checks: list[Callable[[Any, Attempt], None]] = []


def may_store_hooks() -> bool:
    """Return whether the program has any function that is stored with the commit."""
    return bool(stored_functions)


def stored_hook(hook: Any) -> tuple[Queue, Hook] | None:
    """Unwrap `hook` to a call of a durable function, and return its queue and that call.

    A plain hook gives `None`.
    """
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while isinstance(hook, partial | MethodType):
        if isinstance(hook, MethodType):
            hook, args = hook.__func__, (hook.__self__, *args)
        else:
            hook, args, kwargs = hook.func, hook.args + args, hook.keywords | kwargs
    queue = stored_functions.get(hook) if type(hook) is FunctionType else None
    return None if queue is None else (queue, partial(hook, *args, **kwargs))
