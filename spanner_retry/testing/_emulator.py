"""A running emulator, and clients that can reach nothing else."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, cast

from google.api_core.exceptions import AlreadyExists
from google.api_core.retry import Retry

from .._core.client.classes import skip_region_lookup
from .._core.runtime import checks
from .._core.runtime.drivers import run_to_end
from ._launch import HOST_VARIABLE, launch

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

    from .._stored.tables import Dialect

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
        self, ddl: str | Sequence[str] = (), *, dialect: Dialect = "googlesql"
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

        skip_region_lookup()
        with _variable(HOST_VARIABLE, host):
            return getattr(spanner_v1, kind)(_PROJECT, disable_builtin_metrics=True, **options)

    def _create_instance(self) -> None:
        project, admin = self._admin.project_name, self._admin.instance_admin_api
        config = f"{project}/instanceConfigs/emulator-config"
        instance = {"config": config, "display_name": _INSTANCE, "node_count": 1}
        request = {"parent": project, "instance_id": _INSTANCE, "instance": instance}
        retry = Retry(initial=0.1, timeout=10)  # A container's port opens before it serves.
        with suppress(AlreadyExists):
            admin.create_instance(request, retry=retry, timeout=10).result(_TIMEOUT)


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
