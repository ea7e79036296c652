"""What was passed as a database.

It may be one of the client's, an object of an ORM, a stand-in for tests, a proxy for any of those,
or a function that returns one. An ORM's objects are known by the names of their classes, so that no
ORM is imported for a program that uses none.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core import client, guard
from .._core.client.classes import is_patched
from .._core.options import READ_OPTIONS
from .._core.overrides import Fake, Mocked
from .._core.runtime import callables
from .._core.runtime.drivers import Driver
from .._core.runtime.patches import Setup
from ..errors import TransactionUsageError

if TYPE_CHECKING:
    from .._orm import Binding


Target = tuple[Any, "Binding | None"]  # A database, and the binding if an ORM leads to it.

_SQLALCHEMY = {"sqlalchemy.Engine", "sqlalchemy.scoped_session", "sqlalchemy.sessionmaker"}
_DJANGO = {"django.BaseDatabaseWrapper", "django.ConnectionProxy"}
_NO_ASYNC = (
    "Spanner's ORM drivers are synchronous. Pass a sessionmaker, an Engine or a Django connection "
    "to run_with_retry, or decorate a plain def, and call that through asyncio.to_thread()."
)
_REFUSED = {
    "sqlalchemy.Session": "Each attempt needs a new Session. Pass the sessionmaker, not a Session.",
    "sqlalchemy.Connection": "Each attempt needs a new Connection. Pass its Engine instead.",
    "flask_sqlalchemy.SQLAlchemy": "Pass db.session, not db itself.",
    "django.BaseConnectionHandler": "Pass one Django connection, as in connections['default'].",
    **{
        f"sqlalchemy.{name}": _NO_ASYNC
        for name in ("AsyncEngine", "AsyncSession", "AsyncConnection", "async_sessionmaker")
    },
}


def resolve(value: Any, driver: Driver, *, to_read: bool = False) -> Target:
    """Return the database behind `value`, and the binding if `value` belongs to an ORM."""
    if "google.cloud.sqlalchemy_spanner" in sys.modules:  # Any callback may use `Model.query`.
        _load("_sqlalchemy.binding")
    kind = _kind_of(type(value))
    if kind is None:
        return _without_an_orm(value, driver, to_read=to_read), None
    if driver.asynchronous or kind in _REFUSED:
        raise TransactionUsageError(_NO_ASYNC if driver.asynchronous else _REFUSED[kind])
    with guard.Unwatched():  # A function that joins may be the first to need a client.
        if kind in _SQLALCHEMY:
            from .._sqlalchemy.binding import bind
        else:
            from ..django._binding import bind
        binding = bind(value)
    return binding.database, binding


@functools.cache
def _load(feature: str) -> None:
    importlib.import_module(f"..{feature}", __package__)


guard.add(
    Setup("django.conf", functools.partial(_load, "django._guard")),
    Setup("sqlalchemy.engine", functools.partial(_load, "_sqlalchemy.guard")),
)


@callables.cached_by_class
def _kind_of(kind: type) -> str | None:
    known = _SQLALCHEMY | _DJANGO | _REFUSED.keys()
    return next((name for name in callables.class_names(kind) if name in known), None)


def _without_an_orm(value: Any, driver: Driver, *, to_read: bool) -> Any:
    """Return a database of the client that suits `driver`, a `Fake`, or a `Mocked`."""
    run = getattr(value, "run_in_transaction", None)
    method = getattr(value, "snapshot", None) if to_read else run
    if callables.is_mock(method):
        name = getattr(value, "name", None)
        name = name if isinstance(name, str) else f"mock-{id(method if run is None else run):x}"
        return Mocked(name, _in_a_snapshot(method, driver) if to_read else run)
    fake = getattr(value, "_fake_database", None) if run is None else None
    if isinstance(fake, Fake):
        return fake
    database = client.database_behind(value, asynchronous=driver.asynchronous)
    if database is not None:
        name = "snapshot" if to_read else "run_in_transaction"
        if is_patched(database, name):
            raise TransactionUsageError(
                f"A plain function has been patched over {name}. We do not call that method, so "
                "the real database would be used. Nothing was sent. In a test, patch it with "
                "mock.Mock(side_effect=fn), or pass a FakeDatabase. Give an instrumentation's "
                "wrapper functools.wraps."
            )
        return database
    if client.database_behind(value, asynchronous=not driver.asynchronous) is None:
        raise TransactionUsageError(
            f"Expected a Spanner Database, not {type(value).__name__}. Pass the result of "
            "instance.database(...), which must be awaited on an AsyncClient, or a SQLAlchemy "
            "sessionmaker or Engine, or a Django connection. In a unit test, pass "
            "spanner_retry.testing.FakeDatabase() or a mock."
        )
    raise TransactionUsageError(
        "This database is of the synchronous Client, and would block the event loop. "
        "Use a database of AsyncClient, or run_with_retry or read_with_retry with a plain function."
        if driver.asynchronous
        else "This database is of AsyncClient. Use run_with_retry_async or read_with_retry_async, "
        "with an async def."
    )


def _in_a_snapshot(snapshot: Any, driver: Driver) -> Callable[..., Any]:
    """Make a mock of `snapshot` callable like one of `run_in_transaction`."""

    def enter(options: dict[str, Any]) -> Any:
        return snapshot(multi_use=True, **{k: v for k, v in options.items() if k in READ_OPTIONS})

    def run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with enter(kwargs) as entered:
            return fn(entered, *args, **kwargs)

    async def run_async(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        block = enter(kwargs)
        async with await block if inspect.iscoroutine(block) else block as entered:
            result = fn(entered, *args, **kwargs)
            return await result if inspect.iscoroutine(result) else result

    return run_async if driver.asynchronous else run


def is_factory(value: Any) -> bool:
    """Tell whether `value` is to be called for a database. A mock or a proxy is not."""
    if not callable(value) or _kind_of(type(value)) is not None:
        return False
    if callables.is_mock_object(value):
        return value.side_effect is not None or not callables.is_mock_object(value.return_value)
    return not (hasattr(value, "run_in_transaction") or hasattr(value, "_fake_database"))
