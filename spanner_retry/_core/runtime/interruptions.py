"""Telling the host program's exceptions from those of the code that they interrupt.

An interruption is an exception outside `Exception`, or one that a signal handler raised, as the
time limits of RQ and Celery are. The second kind can be of any class and can arrive at any line,
so no `except` clause in this package acts on an error before it has asked here.
"""

import asyncio
import dis
import functools
import inspect
import signal
import sys
from collections.abc import Callable
from itertools import islice, pairwise
from traceback import walk_tb
from types import CodeType, FrameType, FunctionType
from typing import Any

_SIGNALS = tuple(signal.valid_signals())
_GETS_A_FRAME = {"_getframe", "currentframe"}


def is_interruption(error: BaseException, *, called: object = None) -> bool:
    """Return whether the host program raised `error`, as opposed to the code that was running.

    `called` is the function that the catching code called. It may also be installed as a signal
    handler, but an error from an ordinary call of it is no interruption.
    """
    if not isinstance(error, Exception):
        return True
    handlers = set(map(_code_of, filter(callable, map(signal.getsignal, _SIGNALS))))
    for frame, _ in islice(walk_tb(error.__traceback__), 1, None):  # Skip the catching frame.
        code, arguments = frame.f_code, inspect.getargvalues(frame)
        values = list(map(arguments.locals.get, arguments.args))
        rest = arguments.locals.get(arguments.varargs or "")
        if type(rest) is tuple:
            values += rest
        kinds = set(map(type, values))
        # A signal passes its handler a number and a frame. Without a frame, this was an ordinary
        # call of the same function, unless the function has let go of its arguments.
        if code in handlers and (
            FrameType in kinds
            or (code is not _code_of(called) and _may_hide_a_signal(arguments, code))
        ):
            return True
        if _was_called_as_a_handler(frame, values):  # The handler may be uninstalled by now.
            return True
    return False


def raise_if_interruption(error: BaseException) -> None:
    """Raise `error` again if it is an interruption. An `except` clause calls this first."""
    if is_interruption(error):
        raise error


class ignoring:
    """Suppresses errors as `contextlib.suppress` does, but lets an interruption through.

    `then` is called with each error that is suppressed.
    """

    def __init__(self, *kinds: type[Exception], then: Callable[[Any], object] = id) -> None:
        self._kinds, self._then = kinds, then

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, self._kinds) or is_interruption(error):
            return False
        self._then(error)
        return True


def related(
    error: BaseException | None, stop_at: BaseException | None = None
) -> list[BaseException]:
    """List an error with its causes, contexts and group members, stopping short of `stop_at`."""
    found: dict[int, BaseException] = {}
    pending = [error]
    while pending:
        each = pending.pop()
        if each is not None and each is not stop_at and id(each) not in found:
            found[id(each)] = each
            pending += each.__context__, each.__cause__
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
    return list(found.values())


def _was_called_as_a_handler(frame: FrameType, arguments: list[object]) -> bool:
    """Return whether a frame's arguments hold a signal's number and then the calling frame.

    Ordinary code can pass its own frame too, as to a logging helper, but must first ask for it.
    """
    caller = frame.f_back
    if caller is None or not _GETS_A_FRAME.isdisjoint(caller.f_code.co_names):
        return False
    for number, following in pairwise(arguments):
        if following is caller and type(number) in (int, signal.Signals) and number in _SIGNALS:
            return True
    return False


def function_behind(fn: Any) -> Callable[..., Any]:
    """Return the function that runs when `fn` is called, through partials and `__call__`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn if type(fn) is FunctionType or inspect.isroutine(fn) else type(fn).__call__


def _code_of(handler: object) -> CodeType | None:
    """Return the code that runs when a signal handler is called."""
    return getattr(function_behind(handler), "__code__", None)


def _may_hide_a_signal(arguments: inspect.ArgInfo, code: CodeType) -> bool:
    """Return whether a handler has dropped or reassigned the arguments that show a signal."""
    # All the functions under one decorator share its wrapper's code, so a match proves nothing.
    if code.co_freevars or code.co_name == "__call__":
        return False
    names = {*arguments.args, *filter(None, [arguments.varargs])}
    assigned = [each.argval for each in dis.get_instructions(code) if "STORE" in each.opname]
    return not names.issubset(arguments.locals) or bool(names.intersection(assigned))


# What asyncio knows about tasks and has no public way to say.


_GROUPS_KEEP_COUNT = sys.version_info >= (3, 13)


class Cancellation:
    """Notices a request to cancel the running task, after a `TaskGroup` has hidden it.

    A group that is cancelled raises its tasks' errors in place of the `CancelledError`.
    """

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._requests_before = task.cancelling()

    def hidden_in(self, errors: list[BaseException]) -> asyncio.CancelledError | None:
        """Return a cancellation that an exception group has swallowed, if there is one.

        Call this once, with the `related` errors of whatever the watched code raised.
        """
        exits = [
            frame.f_locals
            for error in errors
            if isinstance(error, BaseExceptionGroup)
            for frame, _ in walk_tb(error.__traceback__)
            if frame.f_code is asyncio.TaskGroup.__aexit__.__code__
        ]
        cancelled = [error for error in errors if isinstance(error, asyncio.CancelledError)]
        requests = self._task.cancelling() - self._requests_before
        stale = min(requests, sum(map(self._left_its_own_request, exits)))
        is_cancelled = requests > stale and bool(exits or cancelled or _GROUPS_KEEP_COUNT)
        for _ in range(stale if is_cancelled else requests):
            self._task.uncancel()  # A stale request would confuse an `asyncio.timeout`.
        if not is_cancelled:
            return None
        return cancelled[0] if cancelled else asyncio.CancelledError()

    def _left_its_own_request(self, exit_variables: dict[str, Any]) -> bool:
        """Return whether a task group has left its own request to cancel standing.

        Before 3.13, a group that cancels its parent while it exits never takes that back.
        """
        group = exit_variables.get("self")
        return (
            not _GROUPS_KEEP_COUNT
            and getattr(group, "_parent_task", None) in (self._task, None)
            and getattr(group, "_parent_cancel_requested", False)
            and exit_variables.get("et") is None
        )
