"""What asyncio knows about tasks and has no public way to say."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb
from typing import Any

from .interruptions import related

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
        """Call this once, with all that is related to the error that the watched code raised."""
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
            self._task.uncancel()  # Left standing, they would confuse an `asyncio.timeout`.
        if not is_cancelled:
            return None
        return cancelled[0] if cancelled else asyncio.CancelledError()

    def _left_its_own_request(self, exit_variables: dict[str, Any]) -> bool:
        """Before 3.13, a group that cancels its parent while it exits never takes that back."""
        group = exit_variables.get("self")
        return (
            not _GROUPS_KEEP_COUNT
            and getattr(group, "_parent_task", None) in (self._task, None)
            and getattr(group, "_parent_cancel_requested", False)
            and exit_variables.get("et") is None
        )


class TaskFailures:
    """Failures in tasks other than the one that built this, and whether anyone saw them."""

    def __init__(self) -> None:
        self._owner = asyncio.current_task()
        self._workers: set[Any] = set()
        self._errors: list[BaseException] = []
        self._futures: set[asyncio.Future[Any]] = set()

    def note_worker(self) -> None:
        """The running task takes part, so whatever error it ends with counts."""
        if (task := asyncio.current_task()) is not self._owner:
            self._workers.add(task)

    def note_error(self, error: BaseException) -> None:
        if asyncio.current_task() is not self._owner:
            self.note_worker()
            self._errors.append(error)
            # `wait_for`, `gather` and the like hand the error on, to a future that exists by now.
            for task in asyncio.all_tasks() - {self._owner}:
                self._futures.update([task], _futures_fed_by(task))

    def any_unseen(self) -> bool:
        endings = [task._exception for task in self._workers if task._exception is not None]
        ours = set(map(id, self._errors + endings))
        futures = self._futures | self._workers if ours else ()
        return bool([f for f in futures if not ours.isdisjoint(list(map(id, _held_by(f))))])


def _futures_fed_by(task: asyncio.Task[Any]) -> Iterator[asyncio.Future[Any]]:
    for callback, _ in getattr(task, "_callbacks", None) or ():
        for cell in getattr(callback, "__closure__", None) or ():
            with suppress(ValueError):  # The cell is empty.
                if issubclass(type(cell.cell_contents), asyncio.Future):
                    yield cell.cell_contents


def _held_by(future: Any) -> Iterator[object]:
    """The errors that no one has retrieved from a future, or that a task may yet end with."""
    if future._log_traceback:
        yield from related(future._exception)
    coroutine = future.get_coro() if isinstance(future, asyncio.Task) else None
    while getattr(coroutine, "cr_frame", None) is not None:
        yield from gc.get_referents(coroutine)
        coroutine = getattr(coroutine, "cr_await", None)
