"""Cloud Spanner transactions with a hard deadline, after-commit hooks and traced retries."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import backoff
    from . import idempotency as idempotency
    from . import schema as schema
    from ._api.decorator import transactional
    from ._api.run import run_with_retry, run_with_retry_async
    from ._engine.deadlines import deadline
    from ._engine.options import set_default_policy
    from ._guard import allow_side_effects, side_effect
    from ._inside import after_commit, after_rollback, current_attempt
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
    "run_with_retry",
    "run_with_retry_async",
    "set_default_policy",
    "side_effect",
    "transactional",
]

# The core is loaded when a name is first asked for: all of it, so that no callback has to import.
_MODULES = "backoff", "budget", "errors", "health", "idempotency", "policy", "schema"
_HOMES = {
    "Health": "health",
    "HealthMonitor": "health",
    "RetryBudget": "budget",
    "RetryPolicy": "policy",
    "after_commit": "_inside",
    "after_rollback": "_inside",
    "allow_side_effects": "_guard",
    "current_attempt": "_inside",
    "deadline": "_engine.deadlines",
    "run_with_retry": "_api.run",
    "run_with_retry_async": "_api.run",
    "set_default_policy": "_engine.options",
    "side_effect": "_guard",
    "transactional": "_api.decorator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for each in set(__all__).difference(_MODULES):
            home = import_module(f"{__name__}.{_HOMES.get(each, 'errors')}")
            globals().setdefault(each, getattr(home, each))
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_MODULES})
