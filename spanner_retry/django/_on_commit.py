"""Refusing a durable hook in a transaction of Django's own, which could not store the hook.

`outbox/_frameworks.py` calls `patch` once the program has both a durable function and Django's
database layer.
"""

import functools
from collections.abc import Callable
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from .._core.runtime.patches import wrap_once
from ..errors import TransactionUsageError
from ..outbox._hidden_calls import stored_function_behind


def patch() -> None:
    """Wrap `on_commit` and `commit` of every Django connection. A second call does nothing."""
    wrap_once(BaseDatabaseWrapper, "on_commit", _refusing_a_durable_hook)
    wrap_once(BaseDatabaseWrapper, "commit", _unless_a_hook_was_refused)


class _Refused:
    """Records a refusal in Django's list of callbacks, which a rollback clears."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self) -> None:
        raise TransactionUsageError(
            f"The durable function {self._name} was passed to on_commit() under Django's own "
            "atomic, which cannot store it, so a crash would lose it. Nothing was committed. Use "
            "spanner_retry.django.atomic for that transaction, or AtomicRequestsMiddleware."
        )


def _refusing_a_durable_hook(on_commit: Callable[..., None]) -> Callable[..., None]:
    """Wrap Django's `on_commit`, so that it refuses a durable hook outside an attempt."""

    @functools.wraps(on_commit)
    def wrapper(database: Any, func: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = hasattr(database.connection, "runs_in_an_attempt")
        # A test case's block stands for no transaction at all.
        blocks = [b for b in database.atomic_blocks if not getattr(b, "_from_testcase", False)]
        name = stored_function_behind(func) if blocks and not is_ours else None
        if name is not None:
            refused = _Refused(name)
            on_commit(database, refused)
            refused()
        on_commit(database, func, *args, **kwargs)

    return wrapper


def _unless_a_hook_was_refused(commit: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap Django's commit, so that it fails after a durable hook was refused.

    The refusal may have been caught, as by `Signal.send_robust`.
    """

    @functools.wraps(commit)
    def wrapper(database: Any) -> None:
        for _, callback, *_ in database.run_on_commit:
            if type(callback) is _Refused:
                database.rollback()
                callback()
        commit(database)

    return wrapper
