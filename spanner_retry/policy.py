"""The settings of a call."""

from dataclasses import dataclass
from typing import Literal

from ._runtime import checks
from .backoff import Backoff, ScaledJitter
from .budget import RetryBudget
from .health import HealthMonitor

_DEFAULT_BACKOFF = ScaledJitter()


@dataclass(frozen=True, init=False)
class RetryPolicy:
    """How long and how often a call tries. Durations are seconds or `timedelta`.

    Args:
        deadline: Bounds all that the call waits for. No Commit is first sent after it.
        grace: Time past the deadline for a Commit already sent, or a Rollback.
        max_attempts: How often the callback may run. `None` leaves that to the deadline.
        backoff: The wait between attempts.
        hook_errors: Whether a failing hook raises `AfterCommitError` or is logged.
        side_effects: What the guard does about a side effect in the callback.
        budget: A cap on retries, shared with other calls.
        health: A monitor that refuses calls during an outage, shared with other calls.
        essential: Lets the call through while `health` is DEGRADED.
    """

    deadline: float
    grace: float
    max_attempts: int | None
    backoff: Backoff
    hook_errors: Literal["raise", "log"]
    side_effects: Literal["raise", "warn", "off"]
    budget: RetryBudget | None
    health: HealthMonitor | None
    essential: bool

    def __init__(
        self,
        *,
        deadline: checks.Duration = 30.0,
        grace: checks.Duration = 2.0,
        max_attempts: int | None = None,
        backoff: Backoff = _DEFAULT_BACKOFF,
        hook_errors: Literal["raise", "log"] = "raise",
        side_effects: Literal["raise", "warn", "off"] = "raise",
        budget: RetryBudget | None = None,
        health: HealthMonitor | None = None,
        essential: bool = False,
    ) -> None:
        if max_attempts is not None:
            checks.count("max_attempts", max_attempts, minimum=1)
        if budget is not None:
            checks.instance("budget", budget, RetryBudget)
        if health is not None:
            checks.instance("health", health, HealthMonitor)
        checks.instance("backoff", backoff, Backoff)
        checks.instance("essential", essential, bool)
        checks.choice("hook_errors", hook_errors, "raise", "log")
        checks.choice("side_effects", side_effects, "raise", "warn", "off")
        vars(self).update(
            deadline=checks.seconds("deadline", deadline),
            grace=checks.seconds("grace", grace, allow_zero=True),
            max_attempts=max_attempts,
            backoff=backoff,
            hook_errors=hook_errors,
            side_effects=side_effects,
            budget=budget,
            health=health,
            essential=essential,
        )
