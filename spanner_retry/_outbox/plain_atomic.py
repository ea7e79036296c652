"""Refusing a durable hook in a transaction of Django's own, which could not store it."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from .._core.stored_hooks import stored_function_behind
from .._runtime.patches import wrap_once
from ..errors import TransactionUsageError


def watch_on_commit() -> None:
    """Called as a hook is defined, since such a program may never make a call of ours."""
    if "django" in sys.modules or _has_djangos_backend():
        from django.db.backends.base.base import BaseDatabaseWrapper

        wrap_once(BaseDatabaseWrapper, "on_commit", _refusing_a_durable_hook)
        wrap_once(BaseDatabaseWrapper, "commit", _unless_a_hook_was_refused)


@functools.cache
def _has_djangos_backend() -> bool:
    return importlib.util.find_spec("django_spanner") is not None


class _Refused:
    """Stands in Django's list of callbacks, so that it is forgotten with a rollback."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self) -> None:
        raise TransactionUsageError(
            f"The durable function {self._name} was passed to on_commit() under Django's own "
            "atomic, which cannot store it, so a crash would lose it. Nothing was committed. Use "
            "spanner_retry.django.atomic for that transaction, or AtomicRequestsMiddleware."
        )


def _refusing_a_durable_hook(on_commit: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(on_commit)
    def wrapper(database: Any, func: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = hasattr(database.connection, "runs_in_an_attempt")
        # A test case's block stands for no transaction at all.
        blocks = [b for b in database.atomic_blocks if not getattr(b, "_from_testcase", False)]
        if blocks and not is_ours and (name := stored_function_behind(func)):
            on_commit(database, refused := _Refused(name))
            refused()
        on_commit(database, func, *args, **kwargs)

    return wrapper


def _unless_a_hook_was_refused(commit: Callable[[Any], None]) -> Callable[[Any], None]:
    """The refusal may have been caught, as by `Signal.send_robust`."""

    @functools.wraps(commit)
    def wrapper(database: Any) -> None:
        for _, callback, *_ in database.run_on_commit:
            if type(callback) is _Refused:
                database.rollback()
                callback()
        commit(database)

    return wrapper
