"""The client's flag against nested transactions."""

import inspect
from collections.abc import Callable
from typing import Any

from .classes import require_names


def in_plain_transaction(database: Any) -> bool:
    """Whether we were called from a callback of the client's own `run_in_transaction`."""
    require_names("Database", database)
    if getattr(database._local, "transaction_running", False) is not True:
        return False
    # The flag alone proves nothing: a failed checkout leaves it set, and tasks inherit it.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "Database.run_in_transaction":
            return frame.f_locals.get("self") is database
    return False


class _Flag:
    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def __bool__(self) -> bool:
        self._check()
        return False


def forbid_plain_transactions(database: Any, check: Callable[[], None]) -> None:
    """From now on, in this thread or task, `database.run_in_transaction` first calls `check`."""
    database._local.transaction_running = _Flag(check)
