"""Telling an ORM's objects from a database, by the names of their classes."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from .. import _guard
from .._call import databases
from .._runtime.callables import cached_by_class, class_names
from .._runtime.drivers import Driver
from ..errors import TransactionUsageError
from .binding import Binding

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


def is_orm(value: object) -> bool:
    return _kind_of(type(value)) is not None


def resolve(value: Any, driver: Driver, *, to_read: bool = False) -> tuple[Any, Binding | None]:
    """What `databases.resolve` gives, and the binding if `value` belongs to an ORM."""
    if "google.cloud.sqlalchemy_spanner" in sys.modules:
        _watch_other_sessions()
    kind = _kind_of(type(value))
    if kind is None:
        return databases.resolve(value, driver, to_read=to_read), None
    if driver.asynchronous or kind in _REFUSED:
        raise TransactionUsageError(_NO_ASYNC if driver.asynchronous else _REFUSED[kind])
    with _guard.Unwatched():  # A function that joins may be the first to need a client.
        if kind in _SQLALCHEMY:
            from .sqlalchemy import bind
        else:
            from .django import bind
        binding = bind(value)
    return binding.database, binding


def around_deliveries(source: object) -> Callable[[Callable[[], Any]], Any]:
    """How a relay that was given `source` calls each hook."""
    if _kind_of(type(source)) in _SQLALCHEMY:
        from .sqlalchemy_deliveries import around_deliveries_for

        with_a_session = around_deliveries_for(source)
        if with_a_session is not None:
            return lambda hook: _around_delivery(functools.partial(with_a_session, hook))
    return _around_delivery


def _around_delivery(hook: Callable[[], Any]) -> Any:
    """Calls a relay's hook, and looks after the connections of an ORM that is in use."""
    if "django.db" not in sys.modules:
        return hook()
    from .django_deliveries import with_fresh_connections

    return with_fresh_connections(hook)


@functools.cache
def _watch_other_sessions() -> None:
    """Whatever a call was given, its callback may use `Model.query`."""
    importlib.import_module(".sqlalchemy", __package__)


@cached_by_class
def _kind_of(kind: type) -> str | None:
    known = _SQLALCHEMY | _DJANGO | _REFUSED.keys()
    return next((name for name in class_names(kind) if name in known), None)
