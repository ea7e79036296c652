"""Cloud Spanner transactions with a hard deadline, after-commit hooks and traced retries."""

from . import backoff
from . import idempotency as idempotency
from . import schema as schema
from ._api.decorator import transactional
from ._api.run import read_with_retry, read_with_retry_async, run_with_retry, run_with_retry_async
from ._call.deadlines import deadline
from ._call.hooks import after_commit, after_rollback, current_attempt
from ._call.options import set_default_policy
from ._guard import allow_side_effects, side_effect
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
