"""What a program may rely on, as data. `python -m tests.released.surface` records a release."""

import base64
import enum
import importlib.metadata
import inspect
import json
import pickle
from datetime import UTC, datetime
from pathlib import Path

import spanner_retry

MODULES = (
    "",
    ".backoff",
    ".budget",
    ".django",
    ".errors",
    ".health",
    ".idempotency",
    ".outbox",
    ".policy",
    ".schema",
    ".testing",
)
MOMENT = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)


def names():
    """Each public name, with its parameters if it has any."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"spanner_retry{suffix}")
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            for member in members(value):
                found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member))
    return found


def members(value):
    if not isinstance(value, type):
        return []
    inherited = dir(Exception) if issubclass(value, Exception) else []
    return [name for name in dir(value) if name[0] != "_" and name not in inherited]


def parameters(value):
    if not callable(value) or isinstance(value, enum.EnumType):
        return []
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # An exception that takes what `Exception` takes.
        return []
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def errors():
    return [
        spanner_retry.SpannerRetryError("text"),
        spanner_retry.RetriesExhausted("budget", 3, 1.5),
        spanner_retry.CommitOutcomeUnknown("db", "session", b"id", "tag", MOMENT),
        spanner_retry.AfterCommitError({"balance": 1}, [KeyError("k")], MOMENT),
        spanner_retry.SideEffectError("network traffic", "app.py", 7),
        spanner_retry.TransactionUsageError("Do it this way"),
        spanner_retry.DatabaseUnhealthy(spanner_retry.Health.HALTED, MOMENT),
        spanner_retry.idempotency.KeyReused("An earlier call did commit"),
        spanner_retry.testing.EmulatorUnavailable("None was found"),
    ]


def record():
    surface = {"names": names(), "pickles": {}}
    values = [
        *errors(),
        spanner_retry.RetryPolicy(deadline=5, backoff=spanner_retry.backoff.FullJitter()),
        spanner_retry.health.HealthEvent(spanner_retry.Health.DEGRADED, MOMENT, 1, None, None),
    ]
    for value in values:
        surface["pickles"][type(value).__name__] = {
            "base64": base64.b64encode(pickle.dumps(value)).decode(),
            "attributes": {name: repr(item) for name, item in vars(value).items()},
        }
    sections = (
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in entries.items())
        + "\n }"
        for section, entries in surface.items()
    )
    path = Path(__file__).with_name(f"{importlib.metadata.version('spanner-retry')}.json")
    with path.open("x") as file:  # A release's record is never rewritten.
        file.write("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    record()
