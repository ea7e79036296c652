"""What asyncio knows about tasks and has no public way to say."""

import asyncio
import sys
from traceback import walk_tb
from typing import Any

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
