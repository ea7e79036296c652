"""`connection.run_on_commit` during an attempt: what Django adds to it becomes one of our hooks."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from ..._core.inside import after_commit
from ..._core.stored_hooks import stored_hook
from ..._rules.attempt import Attempt
from ..._runtime.callables import name_of
from ..._runtime.interruptions import raise_if_interruption

_djangos_logger = logging.getLogger("django.db.backends.base")


class OnCommit(list[Any]):
    """An entry is Django's tuple of savepoints, a function, and whether that is robust."""

    def __init__(self, attempt: Attempt) -> None:
        self.hooks: list[tuple[Any, object]] = []  # Each entry, with its hook unless it is durable.
        self._attempt = attempt

    def append(self, entry: Any) -> None:
        _, fn, robust = entry
        is_durable = stored_hook(fn) is not None
        after_commit(_robust(fn) if robust and not is_durable else fn)
        self.hooks.append((entry, None if is_durable else self._attempt.hooks[-1]))
        super().append(entry)

    def catch_up_with(self, entries: list[Any]) -> None:
        """Follows a package that has edited the list in some other way, or has replaced it."""
        wanted = {id(entry): entry for entry in entries}
        dropped = {id(hook) for entry, hook in self.hooks if id(entry) not in wanted}
        self._attempt.drop_hooks(dropped)
        known = {id(entry) for entry, _ in self.hooks}
        self[:] = [entry for key, entry in wanted.items() if key in known]
        for key, entry in wanted.items():
            if key not in known:
                self.append(entry)


def _robust(fn: Callable[[], object]) -> Callable[[], object]:
    @functools.wraps(fn, updated=())
    def run() -> object:
        try:
            return fn()
        except Exception as error:
            raise_if_interruption(error)
            _djangos_logger.exception("Error calling %s in on_commit() (%s).", name_of(fn), error)
            return None

    return run
