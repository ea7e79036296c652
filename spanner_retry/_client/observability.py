"""Where a database's client sends its telemetry."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from .._runtime.interruptions import ignoring


class Observability:
    """Read once for a call, since both the client and OpenTelemetry are slow to answer."""

    def __init__(self, database: Any) -> None:
        self.options = options = database.observability_options  # For the client's own spans.
        self.tracer_provider: trace.TracerProvider | None = None
        self._database = database
        with ignoring(Exception):  # A broken provider must not change an outcome.
            own = options.get("tracer_provider") if options else None
            self.tracer_provider = provider = own or trace.get_tracer_provider()
            self.options = {**options, "tracer_provider": _remembering(provider)}

    @property
    def server(self) -> Mapping[str, object]:
        with ignoring(Exception):  # A stand-in for a database has none.
            database = self._database
            return _address(database._instance.emulator_host or database.spanner_api.transport.host)
        return {}


@functools.lru_cache(maxsize=8)
def _address(host: str) -> Mapping[str, object]:
    parts = urlsplit(f"//{host.rpartition('/')[2]}")
    return {"server.address": parts.hostname or host, "server.port": parts.port or 443}


def tracer_provider(database: Any) -> Any:
    """The one that the database's client was built with, if any."""
    options = database.observability_options
    return options.get("tracer_provider") if isinstance(options, Mapping) else None


@functools.lru_cache(maxsize=8)
def _remembering(provider: trace.TracerProvider) -> object:
    """The client asks for a tracer at every RPC, and the SDK builds a new one each time."""
    return SimpleNamespace(get_tracer=functools.cache(provider.get_tracer))
