"""Refusing a durable hook in a transaction of Django's own, which could not store the hook.

`outbox/_frameworks.py` calls `patch` once the program has both a durable function and Django's
database layer.
"""

import functools
from typing import Any, NoReturn

from django.db.backends.base.base import BaseDatabaseWrapper

from .._core.runtime.patches import wrap_once
from .._core.runtime.wrappers import around
from ..errors import TransactionUsageError
from ..outbox._hidden_calls import stored_function_behind


def patch() -> None:
    """Wrap `on_commit` and `commit` of every Django connection. A second call does nothing."""
    wrap_once(BaseDatabaseWrapper, "on_commit", _unless_durable)
    wrap_once(BaseDatabaseWrapper, "commit", _unless_a_hook_was_refused)


def _refuse(name: str) -> NoReturn:
    raise TransactionUsageError(
        f"The durable function {name} was passed to on_commit() under Django's own "
        "atomic, which cannot store it, so a crash would lose it. Nothing was committed. Use "
        "spanner_retry.django.atomic for that transaction, or AtomicRequestsMiddleware."
    )


@around
def _unless_durable(on_commit: Any, database: Any, func: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap Django's `on_commit`, so that it refuses a durable hook outside an attempt."""
    is_ours = hasattr(database.connection, "runs_in_an_attempt")
    # A test case's block stands for no transaction at all.
    blocks = [b for b in database.atomic_blocks if not getattr(b, "_from_testcase", False)]
    name = stored_function_behind(func) if blocks and not is_ours else None
    if name is not None:
        on_commit(database, functools.partial(_refuse, name))  # A rollback clears this record.
        _refuse(name)
    on_commit(database, func, *args, **kwargs)


@around
def _unless_a_hook_was_refused(commit: Any, database: Any) -> None:
    """Wrap Django's commit, so that it fails after a durable hook was refused.

    The refusal may have been caught, as by `Signal.send_robust`.
    """
    for _, callback, *_ in database.run_on_commit:
        if type(callback) is functools.partial and callback.func is _refuse:
            database.rollback()
            callback()
    commit(database)
