"""Telling an ORM's objects from a database, by the names of their classes."""

import functools
from typing import Any

from .. import _guard
from .._engine import databases
from .._runtime.drivers import Driver
from ..errors import TransactionUsageError
from .binding import Binding

_SQLALCHEMY = {"sqlalchemy.Engine", "sqlalchemy.sessionmaker"}
_DJANGO = {"django.BaseDatabaseWrapper", "django.ConnectionProxy"}
_NO_ASYNC = (
    "Spanner's ORM drivers are synchronous. Pass a sessionmaker, an Engine or a Django connection "
    "to run_with_retry, or decorate a plain def, and call that through asyncio.to_thread()."
)
_REFUSED = {
    "sqlalchemy.Session": "Each attempt needs a new Session. Pass the sessionmaker, not a Session.",
    "sqlalchemy.Connection": "Each attempt needs a new Connection. Pass its Engine instead.",
    "sqlalchemy.scoped_session": (
        "Each attempt needs a new Session, and a scoped_session keeps one. Pass its "
        "session_factory, and use the Session that the callback is given."
    ),
    "django.BaseConnectionHandler": "Pass one Django connection, as in connections['default'].",
    **{
        f"sqlalchemy.{name}": _NO_ASYNC
        for name in ("AsyncEngine", "AsyncSession", "AsyncConnection", "async_sessionmaker")
    },
}


def is_orm(value: object) -> bool:
    return _kind_of(value) is not None


def resolve(value: Any, driver: Driver) -> tuple[Any, Binding | None]:
    """What `databases.resolve` gives, and the binding if `value` belongs to an ORM."""
    if (kind := _kind_of(value)) is None:
        return databases.resolve(value, driver), None
    if driver.asynchronous or kind in _REFUSED:
        raise TransactionUsageError(_NO_ASYNC if driver.asynchronous else _REFUSED[kind])
    with _guard.allow_side_effects():  # A function that joins may be the first to need a client.
        if kind in _SQLALCHEMY:
            from .sqlalchemy import bind
        else:
            from .django import bind
        binding = bind(value)
    return binding.database, binding


def _kind_of(value: object) -> str | None:
    kind: Any = type(value)
    return _kind_of_class(kind)


@functools.lru_cache(maxsize=64)
def _kind_of_class(kind: Any) -> str | None:
    names = [f"{base.__module__}".partition(".")[0] + f".{base.__name__}" for base in kind.__mro__]
    known = [name for name in names if name in _SQLALCHEMY | _DJANGO or name in _REFUSED]
    return known[0] if known else None
