"""The settings of a call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ._core.runtime import callables, checks
from .backoff import Backoff, ScaledJitter
from .budget import RetryBudget
from .health import HealthMonitor

_DEFAULT_BACKOFF = ScaledJitter()
_Classes = tuple[type[BaseException], ...]
_Predicate = Callable[[Exception], object]


@dataclass(frozen=True, init=False)
class RetryPolicy:
    """How long and how often a call tries. Durations are seconds or `timedelta`.

    Args:
        deadline: Bounds all that the call waits for. Past the deadline, no new Commit is sent.
        grace: Time past the deadline for a Commit already sent, or a Rollback.
        max_attempts: How often the callback may run. `None` leaves that to the deadline.
        backoff: The wait between attempts.
        hook_errors: Whether a failing hook raises `AfterCommitError` or is logged.
        side_effects: What the guard does about a side effect in the callback.
        budget: A cap on retries, shared with other calls.
        health: A monitor that refuses calls during an outage, shared with other calls.
        essential: Lets the call through while `health` is DEGRADED.
        allow_modules: Modules whose I/O the guard lets through, with their submodules.
        retry_on: Errors of the callback after which it is rolled back and run again: an exception
            class, a tuple of them, or a function that is given the error.
        settle_commits: Write a marker row with each Commit, and look for that row if the Commit
            gets no answer. This needs the tables of `spanner_retry.schema`.
        error_messages: Put the messages of errors on spans and in logs. They can hold row keys
            and other data of yours.
        report_row_keys: Put the key range of a conflict on the aborted attempt's span and log
            record, and the contention key on the `queue` span. Neither reaches a metric.

    Raises:
        TypeError: A setting has the wrong type. The message names the setting.
        ValueError: A setting is out of range, or is not one of its choices.

    Example:
        policy = RetryPolicy(deadline=5, hook_errors="log")
        run_with_retry(database, transfer, amount=10, policy=policy)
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
    allow_modules: tuple[str, ...]
    retry_on: _Classes | _Predicate
    settle_commits: bool
    error_messages: bool
    report_row_keys: bool = False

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
        allow_modules: str | Iterable[str] = (),
        retry_on: type[BaseException] | _Classes | _Predicate = (),
        settle_commits: bool = False,
        error_messages: bool = False,
        report_row_keys: bool = False,
    ) -> None:
        if max_attempts is not None:
            checks.count("max_attempts", max_attempts, minimum=1)
        vars(self).update(
            deadline=checks.seconds("deadline", deadline),
            grace=checks.seconds("grace", grace, allow_zero=True),
            max_attempts=max_attempts,
            backoff=checks.instance("backoff", backoff, Backoff),
            hook_errors=checks.choice("hook_errors", hook_errors, "raise", "log"),
            side_effects=checks.choice("side_effects", side_effects, "raise", "warn", "off"),
            budget=None if budget is None else checks.instance("budget", budget, RetryBudget),
            health=None if health is None else checks.instance("health", health, HealthMonitor),
            essential=checks.instance("essential", essential, bool),
            allow_modules=_module_names(allow_modules),
            retry_on=_errors_to_retry(retry_on),
            settle_commits=checks.instance("settle_commits", settle_commits, bool),
            error_messages=checks.instance("error_messages", error_messages, bool),
            report_row_keys=checks.instance("report_row_keys", report_row_keys, bool),
        )


def _module_names(given: object) -> tuple[str, ...]:
    """Check `allow_modules`, and return its names without spaces or a final `.*`."""
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    cleaned = []
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f'allow_modules takes names, such as "geoip2", not {name!r}')
        cleaned.append(name.strip().removesuffix(".*"))
        if not all(part.isidentifier() for part in cleaned[-1].split(".")):
            raise ValueError(
                f"allow_modules has {name!r}, which is no module name. "
                'Write each as it is imported, as in ("geoip2", "myapp.rates")'
            )
    return tuple(cleaned)


def _errors_to_retry(given: object) -> _Classes | _Predicate:
    """Check `retry_on`, and return it as a tuple of classes or as a function."""
    if callable(given) and not isinstance(given, type):
        if callables.accepts(given, 1) is False or callables.is_coroutine_function(given):
            raise TypeError(f"retry_on must be a plain function of one argument, not {given!r}")
        return given
    kinds = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(
                f"retry_on takes an exception class, a tuple of them, or a function, not {kind!r}"
            )
    return kinds
