"""Which attempt the running code belongs to."""

from __future__ import annotations

from contextvars import ContextVar

from .._rules.attempt import Attempt, Stage
from ..errors import TransactionUsageError


class AttemptContext:
    def __init__(self, attempt: Attempt, *, asynchronous: bool) -> None:
        self.attempt = attempt
        self.asynchronous = asynchronous
        self.enclosing = running_callbacks()


current: ContextVar[AttemptContext | None] = ContextVar("spanner_retry.attempt", default=None)


def running_callbacks() -> list[AttemptContext]:
    """Those that this code is inside of, innermost first."""
    if (innermost := current.get()) is None:
        return []
    contexts = innermost, *innermost.enclosing
    return [context for context in contexts if context.attempt.stage is Stage.CALLBACK]


def runs_on(database_name: str) -> bool:
    return database_name in [context.attempt.database for context in running_callbacks()]


def nested_transaction() -> TransactionUsageError:
    return TransactionUsageError(
        "A nested transaction was started on the same database, and nothing was sent. Pass `txn` "
        "to the inner function, or start the second transaction from after_commit()."
    )
