"""The instruments, on the global meter provider."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from opentelemetry import metrics

from ..runtime.interruptions import ignoring
from . import SCOPE

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ATTEMPTS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 25, 50, 100)
_MOST_NAMES = 200


T = TypeVar("T")
Readings = Iterable[tuple[str, float]]  # The value of one gauge for each database.

HEALTH_LEVELS = {"NORMAL": 0, "DEGRADED": 1, "HALTED": 2}
HEALTH = "spanner_retry.health.state"

_names: set[str] = set()
_gauge_sources = weakref.WeakKeyDictionary[Any, Callable[[Any, str], Readings]]()


class CallInstruments(NamedTuple):
    duration: metrics.Histogram
    attempts: metrics.Histogram
    backoff: metrics.Histogram
    retries: metrics.Counter


class Instruments:
    """The histograms, counters and gauges of calls, on one provider."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        self._meter = meter = provider.get_meter(*SCOPE)

        def histogram(name: str, what: str, unit: str = "s") -> metrics.Histogram:
            buckets = _SECONDS if unit == "s" else _ATTEMPTS
            return meter.create_histogram(
                f"spanner_retry.{name}", unit, what, explicit_bucket_boundaries_advisory=buckets
            )

        self.writes = CallInstruments(
            histogram("transaction.duration", "Length of a call, hooks included"),
            histogram("transaction.attempts", "Attempts per call", "{attempt}"),
            histogram("backoff.duration", "Length of one backoff"),
            self.counter("retries", "Reruns of a callback and resends of an RPC", "{retry}"),
        )
        # Under names of their own, so that reads do not water down an alert on transactions.
        self.reads = CallInstruments(
            histogram("read.duration", "Length of a read-only call"),
            histogram("read.attempts", "Attempts per read-only call", "{attempt}"),
            histogram("read.backoff.duration", "Length of one backoff of a read-only call"),
            self.counter("read.retries", "Reruns and resends of read-only calls", "{retry}"),
        )
        self.queue = histogram("queue.duration", "Wait for a turn at a hot row")
        self.refusals = self.counter("budget.refusals", "Calls ended by the retry budget", "{call}")
        self.hook_failures = self.counter("hook.failures", "Hooks that raised", "{hook}")
        self.guard_hits = self.counter("guard.hits", "Side effects seen in callbacks", "{hit}")
        self.unknown = self.counter("commit.unknown", "Commits with no definite answer", "{commit}")
        self.settled = self.counter("commit.settled", "Commits settled by their marker", "{commit}")
        self.duplicates = self.counter(
            "duplicates", "Calls answered from an idempotency key", "{call}"
        )
        self.gauge(HEALTH, str(HEALTH_LEVELS), "{state}")

    def counter(self, name: str, what: str, unit: str) -> metrics.Counter:
        """Create a counter. A feature calls this for its own counters."""
        return self._meter.create_counter(f"spanner_retry.{name}", unit, what)

    def gauge(self, full_name: str, what: str, unit: str) -> None:
        """Create a gauge, whose values come from the sources given to `add_gauge_source`."""
        observe = functools.partial(_observe, full_name)
        self._meter.create_observable_gauge(full_name, [observe], unit, what)


_instruments_of = functools.lru_cache(maxsize=1)(Instruments)


def instruments() -> Instruments | None:
    """Return our instruments, or `None` while the provider is one that records nothing."""
    with ignoring(Exception):
        provider = metrics.get_meter_provider()
        if not type(provider).__module__.startswith("opentelemetry.metrics."):
            return _instruments_of(provider)
    return None


def about(database: str) -> dict[str, str]:
    """Return the attributes that name a database."""
    return {"db.system.name": "gcp.spanner", "db.namespace": database}


def bounded(name: str) -> str:
    """Return a name for use as an attribute, or `_OTHER` once there are too many.

    Tags that are made from data must not flood a backend.
    """
    if name not in _names:
        if len(_names) >= _MOST_NAMES:
            return "_OTHER"
        _names.add(name)
    return name


def add_gauge_source(source: T, read: Callable[[T, str], Readings]) -> None:
    """For as long as `source` lives, call `read(source, name)` whenever a gauge is collected."""
    _gauge_sources[source] = read


def _observe(name: str, _: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    """Report the highest value that any source has for each database."""
    readings: list[tuple[str, float]] = []
    for reference in _gauge_sources.keyrefs():  # A copy, since other threads may add to them.
        if (source := reference()) is not None:
            readings += _gauge_sources[source](source, name)
    highest = dict(sorted(readings))
    return [metrics.Observation(value, about(database)) for database, value in highest.items()]
