"""Work that a callback starts is a part of the callback.

A *branch* is a thread, a timer, an executor's job or a task that a callback started, or that
another branch did. It runs in the callback's attempt and under its guard, so it can join, can
queue hooks, and has its side effects stopped. `starters.py` notices each one as it starts.

When the callback returns, each branch must have ended, and must not have failed unnoticed.
Otherwise a Commit could hold half of the work. A branch that is left running stays under the guard
for as long as it runs, since every attempt would start another like it.

Some work only happens to be started during a callback, as a client's or a log handler's worker is.
The stack at its start tells whose it is:

| Started by                                     | Can join        | Guarded          | Must end |
|------------------------------------------------|-----------------|------------------|----------|
| The Spanner client, gRPC, logging or an import | No              | No               | No       |
| Code under `allow_side_effects()`              | Unless a daemon | No               | No       |
| An allowed module, or one such as Sentry       | Unless a daemon | Unless a daemon  | No       |
| Any other library, as a daemon thread          | No              | For the callback | No       |
| Anything else                                  | Yes             | For good         | Yes      |
"""

import dataclasses
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from .. import _guard
from .._runtime.callables import printable
from .._runtime.drivers import Driver
from .._state.attempt import Attempt, Stage, work_listeners
from .context import AttemptContext, current

# A thread that has handed over its result, as through a queue, needs a moment more to end.
_LAST_MOMENT = 0.025
_MOST_FRAMES = 200  # Tasks can start tasks without end.
# A frame of these holds an error for whoever takes the result, and has not handled it.
_RUNNERS = ("threading", "concurrent", "multiprocessing", "asyncio", "spanner_retry")

running_branch: ContextVar["Branch | None"] = ContextVar("spanner_retry.branch", default=None)


class Carrying:
    """A block that runs in the given attempt, under the given guard, as the given branch."""

    def __init__(
        self,
        context: AttemptContext | None = None,
        watch: _guard.Watch | None = None,
        branch: "Branch | None" = None,
    ) -> None:
        self._values: dict[ContextVar[Any], object] = {
            current: context,
            _guard.watched: watch,
            running_branch: branch,
            work_listeners: () if branch is None else branch.work_listeners,
        }

    def __enter__(self) -> None:
        self._tokens = [variable.set(value) for variable, value in self._values.items()]

    def __exit__(self, *_: object) -> None:
        for token in self._tokens:
            token.var.reset(token)


class Branch:
    """`kind` is what a message calls it. `stack` is that of the code which is starting it."""

    def __init__(
        self, kind: str, context: AttemptContext, stack: _guard.Stack, *, is_daemon: bool
    ) -> None:
        self.kind = kind
        self.attempt = context.attempt
        self.frames = stack.frames[:_MOST_FRAMES]
        self.parent = branch_of(context.attempt)
        self.has_written = False
        self.work_listeners = work_listeners.get()
        self.was_looked_at: Callable[[], bool] = lambda: False  # Whether its error was asked for.
        self._error: BaseException | None = None
        self._has_ended: Callable[[], bool] = lambda: False
        self._siblings: list[Branch] = context.branches
        self._site = stack.site()
        # A library that starts work takes the result itself, and raises in its own way.
        self._reports_to_the_user = stack.is_started_by_the_user()

        watch = _guard.watched.get()
        if watch is None:
            is_allowed = context.options.policy.side_effects != "off"
        else:
            is_allowed = stack.is_allowed(watch.allow_modules)
        is_the_callbacks = not is_allowed and (self._reports_to_the_user or not is_daemon)
        self.must_end = is_the_callbacks and watch is not None
        self._context = context if is_the_callbacks or not is_daemon else None
        # It may join while the callback runs, but may also make a transaction of its own.
        self.is_apart = is_allowed and kind != "task"
        self._watch = None
        if watch is not None and not (is_allowed and is_daemon):
            self._watch = dataclasses.replace(
                watch, started_from=self.frames, stays_on=self.is_left_behind
            )

    def entered(self) -> Carrying:
        return Carrying(self._context, self._watch, self)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` as this branch, on whichever thread this is."""
        with self.entered():
            try:
                return fn(*args, **kwargs)
            except BaseException as error:
                if self._error is None:
                    self._error = error
                raise

    def started(self, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended
        self._siblings.append(self)

    def is_left_behind(self) -> bool:
        return self.must_end and not self._has_ended()

    def is_ending(self) -> bool:
        """Whether the callback has done its part to end it."""
        return self._has_ended()

    def needs_a_moment(self) -> bool:
        return self.is_left_behind()

    def check(self) -> None:
        """Fail the attempt unless this has ended well."""
        if self.must_end and not self.is_ending():
            self._left_running()
        elif self._reports_to_the_user and (self.must_end or self.has_written):
            error = self.failure()
            if error is not None and not self._was_caught(error) and not self._is_excused(error):
                self.attempt.misuse(
                    f"A statement, or other work, failed in a {self.kind} that was started at "
                    f"{self._where()}, and nothing caught the error, which is the __cause__",
                    "Await every statement and task, and take the result of every job. To go on "
                    "after a failed write, catch its error with `except`",
                ).__cause__ = error

    def failure(self) -> BaseException | None:
        return self._error

    def ended_with(self, error: BaseException, frame: FrameType) -> bool:
        """Whether `frame` is the outermost of this branch, and `error` came out of it."""
        return False

    def _is_excused(self, error: BaseException) -> bool:
        """Never after a write, since looking through a list of results is like ignoring it."""
        if self.has_written:
            return False
        if self.was_looked_at() or isinstance(error, SystemExit):
            return True
        # `Executor.map` raises only the first of its jobs' errors.
        others = [each.failure() for each in self._siblings if each._site == self._site]
        return bool([each for each in others if each is not None and self._was_caught(each)])

    def _was_caught(self, error: BaseException) -> bool:
        """A traceback begins at the last frame that its error reached."""
        if error.__traceback__ is None:
            return True
        frame = error.__traceback__.tb_frame
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _RUNNERS:
            return False
        return not [each for each in self._siblings if each.ended_with(error, frame)]

    def _left_running(self) -> None:
        if self._watch is not None and self._watch.mode == "warn":
            self._watch.warn(f"a {self.kind} that outlives its callback", self._site)
            return
        self.attempt.misuse(
            f"A {self.kind} that was started at {self._where()} was still running when the "
            "callback returned, and every attempt would start another",
            "Await every task and join every thread, or start it from after_commit(). Start a "
            "worker that is meant to stay inside `with allow_side_effects():`",
        )

    def _where(self) -> str:
        return printable(f"{self._site[0]}:{self._site[1]}")


def branch_of(attempt: Attempt) -> Branch | None:
    """The branch of that attempt in which the running code is."""
    branch = running_branch.get()
    return branch if branch is not None and branch.attempt is attempt else None


def is_apart() -> bool:
    """Whether the running code is a thread or a job that was started with the guard lifted."""
    context = current.get()
    branch = None if context is None else branch_of(context.attempt)
    return branch is not None and branch.is_apart


def is_in_a_callback(context: AttemptContext) -> bool:
    """Whether the running code is that attempt's callback, or a branch which that left behind."""
    if context.attempt.stage is Stage.CALLBACK:
        return True
    branch = branch_of(context.attempt)
    return branch is not None and branch.is_left_behind()


def note_a_write() -> None:
    """The running code is about to send DML, or to buffer a mutation."""
    branch = running_branch.get()
    while branch is not None and not branch.has_written:
        branch.has_written, branch = True, branch.parent


async def check_branches(context: AttemptContext, driver: Driver) -> None:
    """The callback has ended. If the attempt could commit, its branches have to allow that."""
    attempt, branches = context.attempt, context.branches
    if attempt.error is None and attempt.may_commit and attempt.unresolved_failure is None:
        until = time.monotonic() + _LAST_MOMENT
        while [each for each in branches if each.needs_a_moment()] and time.monotonic() < until:
            await driver.sleep(0.001)
        for branch in list(branches):
            if attempt.may_commit:
                branch.check()
    branches.clear()
