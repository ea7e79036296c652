"""The client's classes and private names, and the check that they are where we expect them."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from ...errors import TransactionUsageError
from ..runtime.interruptions import ignoring, raise_if_interruption

_PACKAGE = "google.cloud.spanner_v1"
_MODULES = "database", "session", "pool", "database_sessions_manager"
# The private names that a call cannot do without. Each is looked for before the callback runs. Our
# `Transaction` also disarms a wait that only some releases have, under one of two names.
PRIVATE_NAMES = {
    "Database": ("_local", "_next_nth_request", "_route_to_leader_enabled"),
    "DatabaseSessionsManager": (
        "_build_multiplexed_session",
        "_database",
        "_multiplexed_session",
        "_multiplexed_session_lock",
        "_pool",
        "_use_multiplexed",
    ),
    "DB-API Connection": (
        "_batch_mode",
        "_connection_variables",
        "_spanner_transaction_started",
        "_transaction_helper",
    ),
    "BurstyPool": ("_sessions",),
    "Session": ("_database", "_last_use_time"),
    "Snapshot": ("_read_request_count", "_session"),
    "Transaction": (
        "_lock",
        "_multiplexed_session_previous_transaction_id",
        "_mutations",
        "_read_request_count",
        "_session",
        "_transaction_id",
    ),
}


@dataclass(frozen=True)
class Classes:
    """The classes that we need, of the synchronous or of the asynchronous client."""

    database: type
    session: type
    bursty_pool: type
    fixed_size_pool: type
    read_write: Any


def unsupported(detail: str) -> TransactionUsageError:
    """Build the error for a release of the client that we cannot work with."""
    return TransactionUsageError(
        f"spanner_retry cannot keep its guarantees with this google-cloud-spanner: {detail}. "
        "Nothing was committed. Install a release from 3.64 to 3.72, or upgrade spanner-retry."
    )


def require_names(kind: str, instance: object) -> None:
    """Raise unless `instance` has every private name that is listed for `kind`."""
    for name in PRIVATE_NAMES[kind]:
        if not hasattr(instance, name):
            raise unsupported(f"its {kind} has no {name}")


def supported_version() -> str:
    """Return the client's version, or raise if we do not support that version."""
    version: str = import_module(_PACKAGE).__version__
    if not [3, 64] <= [int(part) for part in re.findall(r"\d+", version)[:2]] < [4]:
        raise unsupported(f"its version is {version}")
    return version


@functools.cache
def classes(asynchronous: bool) -> Classes:
    """Import the classes of one of the two clients, or refuse a release that lacks them."""
    supported_version()
    package = f"{_PACKAGE}._async" if asynchronous else _PACKAGE
    try:
        database, session, pool, manager = [import_module(f"{package}.{m}") for m in _MODULES]
        pools, kind = (pool.BurstyPool, pool.FixedSizePool), manager.TransactionType.READ_WRITE
        return Classes(database.Database, session.Session, *pools, kind)
    except (ImportError, AttributeError) as error:
        raise_if_interruption(error)
        raise unsupported(str(error)) from error


def database_behind(value: Any, *, asynchronous: bool) -> Any:
    """Return the client's `Database` that `value` is or is a proxy of, or else `None`."""
    kind = classes(asynchronous).database
    if issubclass(type(value), kind):
        return value
    behind = getattr(getattr(value, "sessions_manager", None), "_database", None)
    return behind if issubclass(type(behind), kind) else None


def is_patched(database: Any, method: str) -> bool:
    """Return whether a database's method has been replaced, other than by a declared wrapper."""
    function = inspect.unwrap(getattr(database, method))
    function = inspect.unwrap(getattr(function, "__func__", function))
    defined_as = getattr(getattr(function, "__code__", None), "co_qualname", "")
    return defined_as not in [f"{kind.__qualname__}.{method}" for kind in type(database).__mro__]


def isolation(level: object, database: Any) -> str:
    """Return the name of the isolation level that `level` gives, with the database's default."""
    options = import_module(_PACKAGE).TransactionOptions
    default = getattr(getattr(database, "default_transaction_options", None), "isolation_level", 0)
    chosen = options(isolation_level=level or default).isolation_level
    return str((chosen or options.IsolationLevel.SERIALIZABLE).name)


def is_result_set(value: object) -> bool:
    """Return whether `value` is a result stream of the sync or the async client."""
    kind = type(value)
    return kind.__name__ == "StreamedResultSet" and kind.__module__.startswith(_PACKAGE)


def skip_region_lookup() -> None:
    """Keep the first `Client` from asking the GCE metadata host where it runs."""
    helpers: Any = import_module(f"{_PACKAGE}._helpers")
    if getattr(helpers, "_cloud_region", None) is None:
        helpers._cloud_region = "global"


def in_plain_transaction(database: Any) -> bool:
    """Return whether the running code is inside the client's own `run_in_transaction`."""
    require_names("Database", database)
    if getattr(database._local, "transaction_running", False) is not True:
        return False
    # The flag alone proves nothing: a failed checkout leaves it set, and tasks inherit it.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "Database.run_in_transaction":
            return frame.f_locals.get("self") is database
        frame = frame.f_back
    return False


class _Flag:
    """Stands in for the client's flag of a running transaction, and runs a check when read."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def __bool__(self) -> bool:
        self._check()
        return False


def forbid_plain_transactions(database: Any, check: Callable[[], None]) -> None:
    """Make `database.run_in_transaction` call `check` first, in this thread or task."""
    database._local.transaction_running = _Flag(check)


# Where a database's client sends its telemetry.


class Observability:
    """A database's tracer and address. They are slow to look up, so a call does that once."""

    def __init__(self, database: Any) -> None:
        self.options = options = database.observability_options  # The client's spans use these.
        self.tracer_provider: trace.TracerProvider | None = None
        self._database = database
        with ignoring(Exception):  # A broken provider must not change an outcome.
            own = options.get("tracer_provider") if options else None
            self.tracer_provider = provider = own or trace.get_tracer_provider()
            self.options = {**options, "tracer_provider": _remembering(provider)}

    @property
    def server(self) -> Mapping[str, object]:
        """The span attributes for the server's address and port."""
        with ignoring(Exception):  # A fake or a mock of a database has no address.
            database = self._database
            return _address(database._instance.emulator_host or database.spanner_api.transport.host)
        return {}


@functools.lru_cache(maxsize=8)
def _address(host: str) -> Mapping[str, object]:
    parts = urlsplit(f"//{host.rpartition('/')[2]}")
    return {"server.address": parts.hostname or host, "server.port": parts.port or 443}


def tracer_provider(database: Any) -> Any:
    """Return the tracer provider that the database's client was built with, if any."""
    options = database.observability_options
    return options.get("tracer_provider") if isinstance(options, Mapping) else None


@functools.lru_cache(maxsize=8)
def _remembering(provider: trace.TracerProvider) -> object:
    """Wrap a tracer provider so that it caches its tracers.

    The client asks for a tracer at every RPC, and the SDK builds a new one each time.
    """
    return SimpleNamespace(get_tracer=functools.cache(provider.get_tracer))
