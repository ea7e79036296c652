"""Work that a callback starts is a part of the callback.

A *child* is a thread, a timer, an executor's job or a task that a callback started, or that
another child did. It runs in the callback's attempt and under its guard, so it can join, can
queue hooks, and has its side effects stopped. The wrappers further down notice each start.

When the callback returns, each child must have ended, and must not have failed unnoticed.
Otherwise a Commit could hold half of the work. A child that was cancelled, or whose parent was,
need not have ended unless it has written. A child that is left running stays under the guard for as
long as it runs, since every attempt would start another like it.

Some work only happens to be started during a callback, as a client's or a log handler's worker is.
The stack at the start of the work tells who owns the work:

| Started by                                     | Can join        | Guarded          | Must end |
|------------------------------------------------|-----------------|------------------|----------|
| The Spanner client, gRPC, logging or an import | No              | No               | No       |
| Code under `allow_side_effects()`              | Unless a daemon | No               | No       |
| An allowed module, or one such as Sentry       | Unless a daemon | Unless a daemon  | No       |
| Any other library, as a daemon thread          | No              | For the callback | No       |
| Anything else                                  | Yes             | For good         | Yes      |
"""

import asyncio
import dataclasses
import functools
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context, ContextVar
from types import FrameType, MethodType
from typing import Any, NamedTuple

from . import guard
from .context import AttemptContext, current
from .runtime.callables import Lookalike, printable
from .runtime.drivers import Driver
from .runtime.patches import Installer, Patch
from .runtime.wrappers import InSteps, around
from .state.attempt import Attempt, Stage, work_listeners

# Seconds to wait for a thread to end. It may have handed over its result just before its last line.
_LAST_MOMENT = 0.025
_MOST_FRAMES = 200  # A child keeps no more of its stack, since tasks can start tasks without end.
# These packages catch an error only to keep it for whoever takes the result, which is no handling.
_RUNNERS = ("threading", "concurrent", "multiprocessing", "asyncio", "spanner_retry")

running_child: ContextVar["Child | None"] = ContextVar("spanner_retry.child", default=None)


class Carrying:
    """A context manager that sets the attempt, the guard and the child for a block.

    With no child, the block runs outside any attempt.
    """

    def __init__(self, child: "Child | None" = None) -> None:
        self._values: dict[ContextVar[Any], object] = {
            current: child and child.context,
            guard.watched: child and child.watch,
            running_child: child,
            work_listeners: () if child is None else child.work_listeners,
        }

    def __enter__(self) -> None:
        self._tokens = [variable.set(value) for variable, value in self._values.items()]

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        with self:
            return fn(*args)

    def __exit__(self, *_: object) -> None:
        for token in self._tokens:
            self._values[token.var] = token.var.get()  # A task re-enters at each step, with these.
            token.var.reset(token)


class Child:
    """A thread, a timer, a job or a task that a callback has started.

    `kind` is the word for the child in messages. `stack` is that of the code which starts it.
    """

    def __init__(
        self, kind: str, context: AttemptContext, stack: guard.Stack, *, is_daemon: bool
    ) -> None:
        self.kind = kind
        self.attempt = context.attempt
        self.frames = stack.frames[:_MOST_FRAMES]
        self.parent = child_of(context.attempt)
        self.has_written = False
        self.work_listeners = work_listeners.get()
        self.was_looked_at: Callable[[], bool] = lambda: False  # Whether its error was asked for.
        self.was_cancelled: Callable[[], bool] = lambda: False
        self._error: BaseException | None = None
        self.has_ended: Callable[[], bool] = lambda: False
        self._siblings: list[Child] = context.children
        self.site = stack.site()
        self.outermost: list[FrameType | None] = []  # The frames at the root of a task.
        # A library that starts work also reports its errors, so we check only the user's work.
        self._reports_to_the_user = stack.is_started_by_the_user()

        watch = guard.watched.get()
        if watch is None:
            is_allowed = context.options.policy.side_effects != "off"
        else:
            is_allowed = stack.is_allowed(watch.allow_modules)
        is_the_callbacks = not is_allowed and (self._reports_to_the_user or not is_daemon)
        self.must_end = is_the_callbacks and watch is not None
        self.context = context if is_the_callbacks or not is_daemon else None
        # An allowed thread or job may join the callback, but may also run its own transaction.
        self.is_apart = is_allowed and kind != "task"
        self.watch = None
        if watch is not None and not (is_allowed and is_daemon):
            frames, is_left_behind = self.frames, self.is_left_behind
            self.watch = dataclasses.replace(watch, started_from=frames, stays_on=is_left_behind)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` as this child on the current thread, and remember its first error."""
        with Carrying(self):
            try:
                return fn(*args, **kwargs)
            except BaseException as error:
                if self._error is None:
                    self._error = error
                raise

    def started(self, has_ended: Callable[[], bool]) -> None:
        """Register this child with its attempt. `has_ended` tells when its work is over."""
        self.has_ended = has_ended
        self._siblings.append(self)

    def is_left_behind(self) -> bool:
        """Return whether this child has to end with the callback, and is still running."""
        return self.must_end and not self.has_ended()

    def is_abandoned(self) -> bool:
        """Return whether this child or an ancestor was cancelled, and it has written nothing."""
        child: Child | None = self
        while child is not None and not child.was_cancelled():
            child = child.parent
        return child is not None and not self.has_written

    def is_ending(self) -> bool:
        """Return whether this child has ended, or the callback has given up on it."""
        return self.has_ended() or self.is_abandoned()

    def needs_a_moment(self) -> bool:
        """Return whether a brief wait might let this child end."""
        return self.is_left_behind() and not self.is_abandoned()

    def check(self, failures: "_Failures") -> None:
        """Fail the attempt if this child is still running, or has failed unnoticed."""
        if self.must_end and not self.is_ending():
            self._left_running()
        elif self._reports_to_the_user and (self.must_end or self.has_written):
            error = self.failure()
            if error is not None and not (failures.was_caught(error) or self._is_excused(failures)):
                self.attempt.misuse(
                    f"A statement, or other work, failed in a {self.kind} that was started at "
                    f"{self._where()}, and nothing caught the error, which is the __cause__",
                    "Await every statement and task, and take the result of every job. To go on "
                    "after a failed write, catch its error with `except`",
                ).__cause__ = error

    def failure(self) -> BaseException | None:
        """Return the error that this child ended with, if any."""
        return self._error

    def _is_excused(self, failures: "_Failures") -> bool:
        """Return whether an uncaught error in this child may be ignored.

        Work that wrote is never excused. We cannot tell code that inspects the results of `gather`
        from code that drops them, and dropping one would commit half of the transaction.
        """
        if self.has_written:
            return False
        # `Executor.map` raises only the first of its jobs' errors.
        is_seen = self.was_looked_at() or self.site in failures.sites_of_caught_ones
        return is_seen or isinstance(self.failure(), SystemExit) or self.is_abandoned()

    def _left_running(self) -> None:
        """Fail the attempt because this child still runs, or under "warn" only log that."""
        if self.watch is not None and self.watch.mode == "warn":
            self.watch.warn(f"a {self.kind} that outlives its callback", self.site)
            return
        self.attempt.misuse(
            f"A {self.kind} that was started at {self._where()} was still running when the "
            "callback returned, and every attempt would start another",
            "Await every task and join every thread, or start it from after_commit(). Start a "
            "worker that is meant to stay inside `with allow_side_effects():`",
        )

    def _where(self) -> str:
        return printable(f"{self.site[0]}:{self.site[1]}")


class _Failures:
    """The errors that the children of one attempt have ended with."""

    def __init__(self, children: list[Child]) -> None:
        failed = [(each, error) for each in children if (error := each.failure()) is not None]
        self._ways_out = {(id(error), frame) for each, error in failed for frame in each.outermost}
        self.sites_of_caught_ones = {each.site for each, error in failed if self.was_caught(error)}

    def was_caught(self, error: BaseException) -> bool:
        """Return whether an `except` clause has handled an error.

        A traceback begins at the last frame that its error reached. The error is unhandled if that
        frame is the root of a task, or belongs to the code that runs threads and tasks.
        """
        if error.__traceback__ is None:
            return True
        frame = error.__traceback__.tb_frame
        is_a_runner = str(frame.f_globals.get("__name__")).partition(".")[0] in _RUNNERS
        return not is_a_runner and (id(error), frame) not in self._ways_out


def child_of(attempt: Attempt) -> Child | None:
    """Return the child of `attempt` that the running code belongs to, if any."""
    child = running_child.get()
    return child if child is not None and child.attempt is attempt else None


def is_apart() -> bool:
    """Return whether the running code is a thread or a job started with the guard lifted."""
    context = current.get()
    child = None if context is None else child_of(context.attempt)
    return child is not None and child.is_apart


def is_in_a_callback(context: AttemptContext) -> bool:
    """Return whether the running code is the context's callback, or a child left behind."""
    if context.attempt.stage is Stage.CALLBACK:
        return True
    child = child_of(context.attempt)
    return child is not None and child.is_left_behind()


def note_a_write() -> None:
    """Note that the running code is about to send DML, or to buffer a mutation."""
    child = running_child.get()
    while child is not None and not child.has_written:
        child.has_written = True
        child = child.parent


async def check_children(context: AttemptContext, driver: Driver) -> None:
    """Fail an attempt that could otherwise commit, if a child still runs or failed unnoticed."""
    attempt, children = context.attempt, context.children
    if attempt.error is None and attempt.may_commit and attempt.unresolved_failure is None:
        until = time.monotonic() + _LAST_MOMENT
        while [each for each in children if each.needs_a_moment()] and time.monotonic() < until:
            await driver.sleep(0.001)
        failures = _Failures(children)
        for child in list(children):
            if attempt.may_commit:
                child.check(failures)
    children.clear()


# The ways to start work that goes on by itself, each wrapped to make a `Child` of that work.
#
# A pool's thread serves everyone, so the attempt is carried with each job and never with the
# thread.


Start = Callable[..., Any]


class _Task(Child):
    """A child that is a task. We read its error from the task, and need not wrap its coroutine."""

    _task: asyncio.Task[Any]

    def start(self, create: Callable[[], asyncio.Task[Any]], coroutine: object) -> Any:
        self.outermost = [getattr(coroutine, "cr_frame", None)]
        self._task = task = Carrying(self).run(create)
        # A task factory may have wrapped the coroutine in another.
        self.outermost.append(getattr(task.get_coro(), "cr_frame", None))
        self.was_cancelled = lambda: task.cancelling() > 0 or task.cancelled()
        self.started(task.done)
        return task

    def is_ending(self) -> bool:
        return self.was_cancelled() or super().is_ending()

    def needs_a_moment(self) -> bool:
        return False  # A task that woke the callback has already run on to its next `await`.

    def failure(self) -> BaseException | None:
        task = self._task
        if not task.done() or task.cancelled():
            return None
        if self._error is None:
            was_retrieved = _was_retrieved(task)  # Ask first, since `exception()` sets this.
            self.was_looked_at = lambda: was_retrieved
            self._error = task.exception()
        return self._error


def _was_retrieved(future: asyncio.Future[Any]) -> bool:
    """Return whether anyone has asked for a future's error.

    asyncio has no public way to say. If its private attribute is gone, the answer is no.
    """
    return not getattr(future, "_log_traceback", True)


class _UnstartedCall(Child):
    """A child for the coroutine of a joining function, which fails if it is never awaited."""

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self.started(lambda: True)

    def check(self, failures: _Failures) -> None:
        if inspect.getcoroutinestate(self._coroutine) == inspect.CORO_CREATED:
            self.attempt.misuse(
                f"{self.kind} was called at {self._where()} to join this transaction, and was "
                "never awaited",
                "Await it, or start it from after_commit()",
            )


class MustBeAwaited(Lookalike):
    """A wrapper of an `async def` that joins, which notices a call that is never awaited.

    To `inspect`, `pickle` and a class, it looks like the function. A wrapper that was itself an
    `async def` would run none of our code if its caller forgot the `await`.
    """

    def __init__(self, fn: Start, name: str) -> None:
        super().__init__(fn)
        self._name = name

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self._fn.__qualname__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        coroutine, context = self._fn(*args, **kwargs), current.get()
        if context is not None and is_in_a_callback(context):
            _UnstartedCall(self._name, context, _stack(context), is_daemon=False).start(coroutine)
        return coroutine


def _stack(context: AttemptContext) -> guard.Stack:
    """Capture the current stack, followed by the stack that started the running child."""
    parent = child_of(context.attempt)
    return guard.Stack("", context.package, parent.frames if parent else ())


class _Starting(NamedTuple):
    """A call, from a callback, of a function that starts work."""

    start: Start  # The function that was called.
    context: AttemptContext
    stack: guard.Stack

    def child(self, kind: str, *, is_daemon: bool = False) -> Child:
        return Child(kind, self.context, self.stack, is_daemon=is_daemon)


def _starter(start_a_child: Start) -> Callable[[Start], Start]:
    """Turn `start_a_child` into the `wrap` of a patch on a function that starts work.

    In a callback, the wrapper calls `start_a_child` with a `_Starting` and the arguments. Anywhere
    else, it calls the original function.
    """

    @around
    def wrap(start: Start, /, *args: Any, **kwargs: Any) -> Any:
        context = current.get()
        if context is None or guard.is_started_by_the_client() or not is_in_a_callback(context):
            return start(*args, **kwargs)
        stack = _stack(context)
        if stack.is_plumbing():
            with Carrying():
                return start(*args, **kwargs)
        return start_a_child(_Starting(start, context, stack), *args, **kwargs)

    return wrap


@_starter
def _thread(call: _Starting, thread: Any) -> None:
    """Start a thread as a child, by shadowing its `run` method."""
    if thread.ident is not None:
        call.start(thread)  # This raises Python's own error, since a thread starts only once.
    child, run = call.child("thread", is_daemon=thread.daemon), thread.run

    def run_as_a_child(_thread: object) -> None:
        vars(thread).pop("run", None)  # The shadow would keep the attempt alive.
        child.run(run)

    def has_ended() -> bool:
        was_cancelled = isinstance(thread, threading.Timer) and thread.finished.is_set()
        return not thread.is_alive() or (was_cancelled and thread is not threading.current_thread())

    thread.run = MethodType(run_as_a_child, thread)  # Sentry expects `run` to be a method.
    Carrying().run(call.start, thread)
    child.started(has_ended)


@_starter
def _job(call: _Starting, executor: Any, fn: Start, /, *args: Any, **kwargs: Any) -> Any:
    """Submit a job to an executor, as a child."""
    child, job = call.child("job"), functools.partial(fn, *args, **kwargs)
    # `to_thread` submits `Context.run`, so the child must be entered inside that context.
    if type(getattr(job.func, "__self__", None)) is Context:
        job = functools.partial(job.func, child.run, *job.args, **job.keywords)
    future = Carrying().run(call.start, executor, functools.partial(child.run, job))
    return _following(future, child)


@_starter
def _job_of_a_loop(call: _Starting, /, *args: Any, **kwargs: Any) -> Any:
    """Run `loop.run_in_executor`, and follow the future that it returns.

    The loop asks the job for its error only to pass that on, so that is no sign of handling it.
    """
    count = len(call.context.children)
    future = call.start(*args, **kwargs)
    for child in call.context.children[count:]:
        child.was_looked_at = functools.partial(_was_retrieved, future)
        child.was_cancelled = future.cancelled
    return future


@_starter
def _job_of_a_thread_pool(call: _Starting, pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Submit a job to a `multiprocessing.pool.ThreadPool`, with its callbacks."""
    child = call.child("job")
    child.was_looked_at = lambda: kwargs.get("error_callback") is not None
    for name in "callback", "error_callback":
        if kwargs.get(name) is not None:
            kwargs[name] = functools.partial(child.run, kwargs[name])
    result = call.start(pool, functools.partial(child.run, func), *args, **kwargs)
    child.started(getattr(result, "ready", lambda: True))
    return result


@_starter
def _thread_pool(call: _Starting, /, *args: Any, **kwargs: Any) -> None:
    """Build a `ThreadPool`, whose own threads belong to no attempt."""
    with Carrying():
        call.start(*args, **kwargs)


@_starter
def _task(call: _Starting, /, loop: Any, coro: Any, **kwargs: Any) -> Any:
    """Create a task as a child."""
    # With such a task the loop closes an abandoned generator, which is no work of the callback's.
    if type(coro).__name__ == "async_generator_athrow":
        return call.start(loop, coro, **kwargs)
    child = _Task("task", call.context, call.stack, is_daemon=False)
    # Other tasks may be using the same `Context`, so this one is a child only during its steps.
    if kwargs.get("context") is not None and asyncio.iscoroutine(coro):
        coro = InSteps(coro, Carrying(child).run)
    return child.start(functools.partial(call.start, loop, coro, **kwargs), coro)


@_starter
def _task_on_another_loop(call: _Starting, /, *args: Any, **kwargs: Any) -> Any:
    """Run `asyncio.run_coroutine_threadsafe`, with its task as a child."""
    child = call.child("task")
    with Carrying(child):
        return _following(call.start(*args, **kwargs), child)


@_starter
def _timer_of_a_loop(call: _Starting, /, *args: Any, **kwargs: Any) -> Any:
    """Run `loop.call_later` or `loop.call_at`, with the user's timer as a child."""
    if len(args) < 3 or not call.stack.is_called_by_the_user():  # A sleep or a timeout is no work.
        return call.start(*args, **kwargs)
    loop, time, callback, *arguments = args
    child, has_run = call.child("timer"), threading.Event()

    def run(*args: Any) -> None:
        try:
            child.run(callback, *args)
        finally:
            has_run.set()

    handle = call.start(loop, time, run, *arguments, **kwargs)
    child.started(lambda: has_run.is_set() or handle.cancelled())
    return handle


def _following(future: Future[Any], child: Child) -> Future[Any]:
    """Make `child` end with the future, and run the future's done-callbacks as `child`."""
    exception, add_done_callback = future.exception, future.add_done_callback

    askers: list[bool] = []
    child.was_looked_at = lambda: bool(askers)

    def look_at_the_exception(timeout: float | None = None) -> BaseException | None:
        askers.append(True)
        return exception(timeout)

    vars(future).update(
        exception=look_at_the_exception,
        add_done_callback=lambda fn: add_done_callback(functools.partial(child.run, fn)),
    )
    child.started(future.done)
    return future


_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered"
_LOOPS = ("asyncio.base_events", "BaseEventLoop"), ("uvloop", "Loop")

watch_for_children = Installer(
    [
        Patch("threading", "Thread", "start", _thread),
        # `concurrent.futures` imports its executors on first use, which may be in a callback.
        Patch(
            "concurrent.futures.thread", "ThreadPoolExecutor", "submit", _job, import_with="asyncio"
        ),
        Patch("multiprocessing.pool", "ThreadPool", "__init__", _thread_pool),
        Patch("multiprocessing.pool", "ThreadPool", _POOL_METHODS, _job_of_a_thread_pool),
        Patch("asyncio", "", "run_coroutine_threadsafe", _task_on_another_loop),
        *(Patch(module, loop, "create_task", _task) for module, loop in _LOOPS),
        *(Patch(module, loop, "call_later call_at", _timer_of_a_loop) for module, loop in _LOOPS),
        *(Patch(module, loop, "run_in_executor", _job_of_a_loop) for module, loop in _LOOPS),
    ]
).install
