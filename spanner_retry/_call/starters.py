"""The ways to start work that goes on by itself, each wrapped to make a `Branch` of that work.

A pool's thread serves everyone, so the attempt is carried with each job and never with the thread.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import FrameType, MethodType
from typing import Any

from .. import _guard
from .._runtime.callables import StandIn
from .._runtime.patches import Installer, Patch
from .branches import Branch, Carrying, branch_of, is_in_a_callback
from .context import AttemptContext, current

Start = Callable[..., Any]


class _Task(Branch):
    """A task's error is read from the task, so its coroutine stays as it was given."""

    _task: asyncio.Task[Any]
    _outermost: list[FrameType | None]

    def start(self, create: Callable[[], asyncio.Task[Any]], coroutine: object) -> Any:
        self._outermost = [getattr(coroutine, "cr_frame", None)]
        with self.entered():
            self._task = task = create()
        self._outermost.append(getattr(task.get_coro(), "cr_frame", None))  # A factory's wrapper.
        self.started(task.done)
        return task

    def is_ending(self) -> bool:
        return self._task.done() or self._task.cancelling() > 0

    def needs_a_moment(self) -> bool:
        return False  # Whatever woke the callback, the task has run on to its next `await`.

    def failure(self) -> BaseException | None:
        task = self._task
        if not task.done() or task.cancelled():
            return None
        if self._error is None:
            was_retrieved = _was_retrieved(task)  # Before we retrieve it ourselves.
            self.was_looked_at = lambda: was_retrieved
            self._error = task.exception()
        return self._error

    def ended_with(self, error: BaseException, frame: FrameType) -> bool:
        return frame in self._outermost and self.failure() is error


def _was_retrieved(future: asyncio.Future[Any]) -> bool:
    """Whether anyone has asked for its error. asyncio has no public way to say, so we err to no."""
    return not getattr(future, "_log_traceback", True)


class _UnstartedCall(Branch):
    """The coroutine of a function that is to join. Until it is awaited, none of it runs."""

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self.started(lambda: True)

    def check(self) -> None:
        if inspect.getcoroutinestate(self._coroutine) == inspect.CORO_CREATED:
            self.attempt.misuse(
                f"{self.kind} was called at {self._where()} to join this transaction, and was "
                "never awaited",
                "Await it, or start it from after_commit()",
            )


class MustBeAwaited(StandIn):
    """An `async def` that joins. To `inspect`, `pickle` and a class, it is that function.

    A real one would run none of our code if its caller forgot the `await`.
    """

    def __init__(self, fn: Start, name: str) -> None:
        functools.update_wrapper(self, fn)
        self._fn = fn
        self._name = name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._fn.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn, name)

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self._fn.__qualname__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        coroutine, context = self._fn(*args, **kwargs), current.get()
        if context is not None and is_in_a_callback(context):
            _UnstartedCall(self._name, context, _stack(context), is_daemon=False).start(coroutine)
        return coroutine


def _stack(context: AttemptContext) -> _guard.Stack:
    parent = branch_of(context.attempt)
    return _guard.Stack("", context.package, parent.frames if parent else ())


def _starter(start_a_branch: Start) -> Callable[[Start], Start]:
    """Makes a patch's `wrap`. In a callback, it passes the start to `start_a_branch`."""

    def wrap(start: Start) -> Start:
        @functools.wraps(start)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            context = current.get()
            if context is None or _guard.is_started_by_the_client():
                return start(*args, **kwargs)
            if not is_in_a_callback(context):
                return start(*args, **kwargs)
            stack = _stack(context)
            if stack.is_plumbing():
                with Carrying():
                    return start(*args, **kwargs)
            return start_a_branch(start, context, stack, *args, **kwargs)

        return wrapper

    return wrap


@_starter
def _thread(start: Start, context: AttemptContext, stack: _guard.Stack, thread: Any) -> None:
    if thread.ident is not None:
        start(thread)  # It raises, since a thread is started only once.
    branch = Branch("thread", context, stack, is_daemon=thread.daemon)
    run = thread.run

    def run_as_a_branch(_thread: object) -> None:
        vars(thread).pop("run", None)  # It would keep the attempt alive.
        branch.run(run)

    def has_ended() -> bool:
        was_cancelled = isinstance(thread, threading.Timer) and thread.finished.is_set()
        return not thread.is_alive() or (was_cancelled and thread is not threading.current_thread())

    thread.run = MethodType(run_as_a_branch, thread)  # Sentry wraps it as a method.
    with Carrying():
        start(thread)
    branch.started(has_ended)


@_starter
def _job(
    submit: Start,
    context: AttemptContext,
    stack: _guard.Stack,
    executor: Any,
    fn: Start,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    branch = Branch("job", context, stack, is_daemon=False)
    with Carrying():
        future = submit(executor, functools.partial(branch.run, fn), *args, **kwargs)
    return _following(future, branch)


@_starter
def _job_of_a_loop(
    run: Start, context: AttemptContext, stack: _guard.Stack, /, *args: Any, **kwargs: Any
) -> Any:
    """The loop asks the job for its error only to pass that on, to the future that counts."""
    count = len(context.branches)
    future = run(*args, **kwargs)
    for branch in context.branches[count:]:
        branch.was_looked_at = functools.partial(_was_retrieved, future)
    return future


@_starter
def _job_of_a_thread_pool(
    submit: Start,
    context: AttemptContext,
    stack: _guard.Stack,
    pool: Any,
    func: Start,
    *args: Any,
    **kwargs: Any,
) -> Any:
    branch = Branch("job", context, stack, is_daemon=False)
    branch.was_looked_at = lambda: kwargs.get("error_callback") is not None
    for name in "callback", "error_callback":
        if kwargs.get(name) is not None:
            kwargs[name] = functools.partial(branch.run, kwargs[name])
    result = submit(pool, functools.partial(branch.run, func), *args, **kwargs)
    branch.started(getattr(result, "ready", lambda: True))
    return result


@_starter
def _thread_pool(
    initialize: Start, context: AttemptContext, stack: _guard.Stack, /, *args: Any, **kwargs: Any
) -> None:
    with Carrying():
        initialize(*args, **kwargs)


@_starter
def _task(
    create: Start,
    context: AttemptContext,
    stack: _guard.Stack,
    /,
    loop: Any,
    coro: Any,
    **kwargs: Any,
) -> Any:
    if type(coro).__name__ == "async_generator_athrow":  # The loop closes an abandoned generator.
        return create(loop, coro, **kwargs)
    branch = _Task("task", context, stack, is_daemon=False)
    return branch.start(functools.partial(create, loop, coro, **kwargs), coro)


@_starter
def _task_on_another_loop(
    run: Start, context: AttemptContext, stack: _guard.Stack, /, *args: Any, **kwargs: Any
) -> Any:
    branch = Branch("task", context, stack, is_daemon=False)
    with branch.entered():
        return _following(run(*args, **kwargs), branch)


@_starter
def _timer_of_a_loop(
    schedule: Start, context: AttemptContext, stack: _guard.Stack, /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) < 3 or not stack.is_called_by_the_user():  # A sleep or a timeout is no work.
        return schedule(*args, **kwargs)
    loop, time, callback, *arguments = args
    branch, has_run = Branch("timer", context, stack, is_daemon=False), threading.Event()

    def run(*args: Any) -> None:
        try:
            branch.run(callback, *args)
        finally:
            has_run.set()

    handle = schedule(loop, time, run, *arguments, **kwargs)
    branch.started(lambda: has_run.is_set() or handle.cancelled())
    return handle


def _following(future: Future[Any], branch: Branch) -> Future[Any]:
    """Have `branch` end with the future, and take in the callbacks that are added to it."""
    exception, add_done_callback = future.exception, future.add_done_callback

    askers: list[bool] = []
    branch.was_looked_at = lambda: bool(askers)

    def look_at_the_exception(timeout: float | None = None) -> BaseException | None:
        askers.append(True)
        return exception(timeout)

    vars(future).update(
        exception=look_at_the_exception,
        add_done_callback=lambda fn: add_done_callback(functools.partial(branch.run, fn)),
    )
    branch.started(future.done)
    return future


_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered"
_LOOPS = ("asyncio.base_events", "BaseEventLoop"), ("uvloop", "Loop")

install = Installer(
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
