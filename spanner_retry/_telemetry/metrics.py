"""The instruments, on the global meter provider."""

import functools
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from opentelemetry import metrics

from .._health_states import Health
from .._runtime.interruptions import ignoring
from .scope import SCOPE

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ATTEMPTS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 25, 50, 100)
_HEALTH_LEVELS = {"NORMAL": 0, "DEGRADED": 1, "HALTED": 2}
_MOST_NAMES = 200


class _Monitor(Protocol):
    @property
    def state(self) -> Health: ...


class Backlog(NamedTuple):
    database: str
    oldest_due: float
    dead: int


backlogs: weakref.WeakKeyDictionary[object, Backlog] = weakref.WeakKeyDictionary()  # By relay.
_names: set[str] = set()
_monitors: weakref.WeakKeyDictionary[_Monitor, set[str]] = weakref.WeakKeyDictionary()


class Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(*SCOPE)

        def histogram(name: str, what: str, unit: str = "s") -> metrics.Histogram:
            buckets = _SECONDS if unit == "s" else _ATTEMPTS
            return meter.create_histogram(
                f"spanner_retry.{name}", unit, what, explicit_bucket_boundaries_advisory=buckets
            )

        def counter(name: str, what: str, unit: str) -> metrics.Counter:
            return meter.create_counter(f"spanner_retry.{name}", unit, what)

        self.duration = histogram("transaction.duration", "Length of a call, hooks included")
        self.attempts = histogram("transaction.attempts", "Attempts per call", "{attempt}")
        self.backoff = histogram("backoff.duration", "Length of one backoff")
        self.queue = histogram("queue.duration", "Wait for a turn at a hot row")
        self.retries = counter("retries", "Reruns of a callback and resends of an RPC", "{retry}")
        self.refusals = counter("budget.refusals", "Calls ended by the retry budget", "{call}")
        self.hook_failures = counter("hook.failures", "Hooks that raised", "{hook}")
        self.guard_hits = counter("guard.hits", "Side effects seen in callbacks", "{hit}")
        self.unknown = counter("commit.unknown", "Commits with no definite answer", "{commit}")
        self.settled = counter("commit.settled", "Commits settled by their marker", "{commit}")
        self.duplicates = counter("duplicates", "Calls answered from an idempotency key", "{call}")
        self.messages = counter("outbox.messages", "Messages that commits stored", "{message}")
        self.deliveries = counter("outbox.deliveries", "Runs of durable hooks", "{delivery}")
        for name, observe, unit, what in (
            ("health.state", _observe_health, "{state}", str(_HEALTH_LEVELS)),
            ("outbox.oldest_due.age", _observe_age, "s", "How long a due message has waited"),
            ("outbox.dead", _observe_dead, "{message}", "Messages that are out of deliveries"),
        ):
            meter.create_observable_gauge(f"spanner_retry.{name}", [observe], unit, what)


_instruments_of = functools.lru_cache(maxsize=1)(Instruments)


def instruments() -> Instruments | None:
    """`None` while the provider is one of the API's own, which record nothing."""
    with ignoring(Exception):
        provider = metrics.get_meter_provider()
        if not type(provider).__module__.startswith("opentelemetry.metrics."):
            return _instruments_of(provider)
    return None


def bounded(name: str) -> str:
    """A transaction's name as a metric attribute. Tags made from data must not flood a backend."""
    if name not in _names:
        if len(_names) >= _MOST_NAMES:
            return "_OTHER"
        _names.add(name)
    return name


def watch_health(monitor: _Monitor, database_name: str) -> None:
    _monitors.setdefault(monitor, set()).add(database_name)


def _observe_health(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return _worst(
        (database, _HEALTH_LEVELS[monitor.state.name])
        for reference in _monitors.keyrefs()
        if (monitor := reference()) is not None
        for database in list(_monitors[monitor])
    )


def _observe_age(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return _worst((backlog.database, backlog.oldest_due) for backlog in _backlogs())


def _observe_dead(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return _worst((backlog.database, backlog.dead) for backlog in _backlogs())


def _backlogs() -> Iterable[Backlog]:
    relays = [reference() for reference in backlogs.keyrefs()]
    return filter(None, [backlogs.get(relay) for relay in relays if relay is not None])


def _worst(values: Iterable[tuple[str, float]]) -> Iterable[metrics.Observation]:
    return [
        metrics.Observation(value, {"db.system.name": "gcp.spanner", "db.namespace": database})
        for database, value in dict(sorted(values)).items()
    ]
