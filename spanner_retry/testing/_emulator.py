"""A running emulator, and clients that can reach nothing else."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from google.api_core.exceptions import AlreadyExists
from google.api_core.retry import Retry

from .._core import client
from .._core.runtime import checks
from .._core.runtime.drivers import run_to_end
from ..errors import SpannerRetryError

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database


_PROJECT, _INSTANCE = "test-project", "test-instance"
_TIMEOUT = 30

# The emulator fails concurrent transactions that share a multiplexed session.
_POOLED_SESSIONS = {
    f"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS{suffix}": "false"
    for suffix in ("", "_FOR_RW", "_PARTITIONED_OPS")
}


class Emulator:
    """A context manager that runs an emulator, and points every new client at it while it is open.

    It uses the one at `SPANNER_EMULATOR_HOST`, or else starts Google's `emulator_main`, or else the
    official image. Its address is `.host`.

    Args:
        flags: Flags for `emulator_main`. With any, it always starts an emulator of its own.

    Raises:
        EmulatorUnavailable: On entering, no emulator could be found, started or reached.

    Example:
        with Emulator() as emulator:
            database = emulator.create_database(ddl)
    """

    host: str

    def __init__(self, *flags: str) -> None:
        self._flags = flags

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.host = stack.enter_context(launch(self._flags))
            for name, value in {HOST_VARIABLE: self.host, **_POOLED_SESSIONS}.items():
                stack.enter_context(_variable(name, value))
            self._admin = self._client(self.host)
            self._create_instance()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def create_database(
        self,
        ddl: str | Sequence[str] = (),
        *,
        dialect: Literal["googlesql", "postgresql"] = "googlesql",
    ) -> Database:
        """Create a database with a new name, and return it.

        Args:
            ddl: The schema, as a list of statements or as a script.
            dialect: The database's dialect of SQL.

        Raises:
            ValueError: The dialect is unknown.
            GoogleAPICallError: The emulator refused a statement.

        Example:
            database = emulator.create_database("CREATE TABLE T (Id INT64) PRIMARY KEY (Id)")
        """
        import sqlparse
        from google.cloud.spanner_admin_database_v1 import DatabaseDialect

        checks.choice("dialect", dialect, "googlesql", "postgresql")
        if isinstance(ddl, str):
            ddl = sqlparse.split(sqlparse.format(ddl, strip_comments=True), strip_semicolon=True)
        is_postgres = dialect == "postgresql"
        kind = DatabaseDialect.POSTGRESQL if is_postgres else DatabaseDialect.GOOGLE_STANDARD_SQL
        name = f"db_{uuid.uuid4().hex[:20]}"
        database = self._admin.instance(_INSTANCE).database(name, database_dialect=kind)
        database.create().result(_TIMEOUT)
        if ddl:  # PostgreSQL takes no schema at creation.
            database.update_ddl(list(ddl)).result(_TIMEOUT)
        return cast("Database", database)

    def connect(
        self, database: Database, *, via: str | None = None, pool: Any = None, **client_options: Any
    ) -> Database:
        """Open one of the emulator's databases on a new `Client`.

        Args:
            database: What `create_database` returned.
            via: The `host` of a `FaultProxy` to connect through.
            pool: The session pool, if not the client's default.
            client_options: More arguments for the `Client`.

        Example:
            faulty = emulator.connect(database, via=faults.host)
        """
        instance = self._client(via or self.host, **client_options).instance(_INSTANCE)
        return cast("Database", instance.database(database.database_id, pool=pool))

    def connect_async(
        self, database: Database, *, via: str | None = None, **client_options: Any
    ) -> AsyncDatabase:
        """Open one of the emulator's databases on a new `AsyncClient`.

        The result belongs to the first event loop that uses it.

        Args:
            database: What `create_database` returned.
            via: The `host` of a `FaultProxy` to connect through.
            client_options: More arguments for the `AsyncClient`.

        Example:
            await run_with_retry_async(emulator.connect_async(database), transfer)
        """
        client = self._client(via or self.host, "AsyncClient", **client_options)
        opening = client.instance(_INSTANCE).database(database.database_id)
        return cast("AsyncDatabase", run_to_end(opening))  # The default pool does no I/O.

    def _client(self, host: str, kind: str = "Client", **options: Any) -> Any:
        from google.cloud import spanner_v1

        client.skip_region_lookup()
        with _variable(HOST_VARIABLE, host):
            return getattr(spanner_v1, kind)(_PROJECT, disable_builtin_metrics=True, **options)

    def _create_instance(self) -> None:
        project = self._admin.project_name
        with suppress(AlreadyExists):
            self._admin.instance_admin_api.create_instance(
                parent=project,
                instance_id=_INSTANCE,
                instance={
                    "config": f"{project}/instanceConfigs/emulator-config",
                    "display_name": _INSTANCE,
                    "node_count": 1,
                },
                retry=Retry(initial=0.1, timeout=10),  # A container's port opens before it serves.
                timeout=10,
            ).result(_TIMEOUT)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Set one environment variable for the length of the block."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


# Finding an emulator, starting it, and making sure that it stops.


HOST_VARIABLE = "SPANNER_EMULATOR_HOST"
BINARY_VARIABLE = "SPANNER_EMULATOR_BINARY"
IMAGE = "gcr.io/cloud-spanner-emulator/emulator:1.5.28"

_HOW_TO_GET_ONE = f"""\
No Cloud Spanner emulator was found. Do one of these:
  - install Google's: `gcloud components install cloud-spanner-emulator`,
    or the apt package google-cloud-cli-spanner-emulator;
  - set {BINARY_VARIABLE} to the path of its emulator_main;
  - start Docker, and install the `testing` extra of spanner-retry;
  - set {HOST_VARIABLE} to the host:port of one that is running."""

# Runs the emulator until our end of its standard input says so, or closes. The pipe closes
# however this process dies, SIGKILL included.
_SUPERVISOR = """
import os, subprocess, sys, threading
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), child.kill()), daemon=True).start()
sys.exit(child.wait())
"""


class EmulatorUnavailable(SpannerRetryError):
    """No emulator could be found, started or reached."""


def launch(flags: Sequence[str]) -> AbstractContextManager[str]:
    """Return a context manager that finds or starts an emulator, and gives its host:port."""
    host = os.environ.get(HOST_VARIABLE)
    if host and not flags:
        return nullcontext(_check_running(host))
    binary = _find_binary()
    return _native(binary, flags) if binary else _container(flags)


def _check_running(host: str) -> str:
    """Return `host`, unless it is real Spanner or nothing answers there."""
    if host.rsplit(":", 1)[0].rstrip(".").lower().endswith("googleapis.com"):
        raise EmulatorUnavailable(f"{HOST_VARIABLE}={host} is not an emulator. Unset it.")
    if not _wait_for_port(host, 2):
        raise EmulatorUnavailable(
            f"Nothing answers at {HOST_VARIABLE}={host}. Start an emulator at that host:port, "
            "or unset the variable to have one started."
        )
    return host


def _find_binary() -> str | None:
    """Look for `emulator_main` where the variable says, on the path, and beside gcloud."""
    named = os.environ.get(BINARY_VARIABLE)
    found = shutil.which(named or "emulator_main")
    if named and not found:
        raise EmulatorUnavailable(
            f"{BINARY_VARIABLE}={named} is not an executable file. Point it at emulator_main."
        )
    gcloud = shutil.which("gcloud")
    if found or not gcloud:
        return found
    return shutil.which(Path(gcloud).resolve().parent / "cloud_spanner_emulator/emulator_main")


@contextmanager
def _native(binary: str, flags: Sequence[str]) -> Iterator[str]:
    """Run `emulator_main` on a free port of loopback, for the length of the block."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        host = f"127.0.0.1:{placeholder.getsockname()[1]}"
    command = [sys.executable, "-I", "-S", "-c", _SUPERVISOR, binary, "--host_port", host, *flags]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as supervisor,
    ):
        try:
            if not _wait_for_port(host, 20, lambda: supervisor.poll() is None):
                log.seek(0)
                output = log.read().decode(errors="replace")
                raise EmulatorUnavailable(f"{binary} did not start. It said:\n{output}")
            yield host
        finally:
            supervisor.communicate(b"x")


@contextmanager
def _container(flags: Sequence[str]) -> Iterator[str]:
    """Run the official image, for the length of the block."""
    try:
        from testcontainers.core.container import DockerContainer

        container = DockerContainer(IMAGE, docker_client_kw={"timeout": 5})
        container.with_command(["./emulator_main", "--host_port", "0.0.0.0:9010", *flags])
        # The emulator has no authentication, so a local daemon publishes it on loopback only.
        is_local = container.get_docker_client().host() in ("localhost", "127.0.0.1")
        container.ports["9010"] = ("127.0.0.1", None) if is_local else None  # type: ignore[assignment]
        container.start()
    except Exception as error:
        raise EmulatorUnavailable(f"{_HOW_TO_GET_ONE}\nTrying Docker gave: {error!r}") from None
    try:
        yield f"{container.get_container_host_ip()}:{container.get_exposed_port(9010)}"
    finally:
        container.stop()


def _wait_for_port(host: str, seconds: float, alive: Callable[[], bool] = lambda: True) -> bool:
    """Tell whether `host` accepts a connection within `seconds`, and while `alive()` is true."""
    name, _, port = host.rpartition(":")
    until = time.monotonic() + seconds
    while alive() and time.monotonic() < until and port.isdigit():
        with suppress(OSError), socket.create_connection((name.strip("[]"), int(port)), 1):
            return True
        time.sleep(0.02)
    return False
