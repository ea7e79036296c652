"""Cloud Spanner transactions with a hard deadline, after-commit hooks and traced retries."""

import importlib
from typing import TYPE_CHECKING

from . import backoff
from ._api.decorator import transactional
from ._api.run import read_with_retry, read_with_retry_async, run_with_retry, run_with_retry_async
from ._core.deadlines import deadline
from ._core.guard import allow_side_effects, side_effect
from ._core.hooks import after_commit, after_rollback, current_attempt
from ._core.options import set_default_policy
from ._core.telemetry import VERSION as _VERSION
from .budget import RetryBudget
from .errors import (
    AfterCommitError,
    CommitOutcomeUnknown,
    DatabaseUnhealthy,
    RetriesExhausted,
    SideEffectError,
    SpannerRetryError,
    TransactionUsageError,
)
from .health import Health, HealthMonitor
from .policy import RetryPolicy

__version__ = _VERSION

if TYPE_CHECKING:
    from . import idempotency as idempotency
    from . import schema as schema
else:

    def __getattr__(name: str) -> object:
        """Import a feature when it is first asked for, so that a plain call never loads it."""
        if name not in ("idempotency", "schema"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)


__all__ = [
    "AfterCommitError",
    "CommitOutcomeUnknown",
    "DatabaseUnhealthy",
    "Health",
    "HealthMonitor",
    "RetriesExhausted",
    "RetryBudget",
    "RetryPolicy",
    "SideEffectError",
    "SpannerRetryError",
    "TransactionUsageError",
    "after_commit",
    "after_rollback",
    "allow_side_effects",
    "backoff",
    "current_attempt",
    "deadline",
    "read_with_retry",
    "read_with_retry_async",
    "run_with_retry",
    "run_with_retry_async",
    "set_default_policy",
    "side_effect",
    "transactional",
]
