"""What durable hooks need of Django and SQLAlchemy. Neither is imported before the program does.

An ORM counts on its web framework to renew its connections and its sessions between requests. A
relay has no requests, so it does that work around each delivery. Otherwise a hook would find a
broken connection, or the session of the hook before it.

Django's own `atomic` cannot store a durable hook, so its `on_commit` is made to refuse one.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.runtime.callables import class_names
from .._core.runtime.interruptions import ignoring

Hook = Callable[[], Any]

_MAKE_SESSIONS = {"sqlalchemy.scoped_session", "sqlalchemy.sessionmaker"}
_DJANGOS_BACKEND = "django.db.backends.base.base"  # Every backend of Django imports this module.


def watch_on_commit() -> None:
    """Have Django's `on_commit` refuse durable hooks, now or once the program imports Django.

    This cannot wait for a call of ours, since a program with that mistake may never make one.
    """
    if _DJANGOS_BACKEND in sys.modules:
        _patch_on_commit()
    elif _DjangoWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _DjangoWatcher)


class _DjangoWatcher:
    """An import finder that finds nothing, and only notices Django loading a database backend."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == _DJANGOS_BACKEND:
            # The class to patch does not exist yet. Every transaction needs a connection first.
            from django.db.backends.signals import connection_created

            connection_created.connect(_patch_on_commit)


def _patch_on_commit(**_signal: object) -> None:
    from ..django._on_commit import patch

    patch()


def around_deliveries(source: object) -> Callable[[Hook], Any]:
    """Return the function through which a relay that was given `source` calls each hook."""
    with_a_session = _session_keeper_for(source)
    return lambda hook: _with_fresh_connections(functools.partial(with_a_session, hook))


# Django closes broken and old connections before and after each request.


def _with_fresh_connections(hook: Hook) -> Any:
    """Call a hook, and close Django's old connections before and after the call."""
    if "django.db" not in sys.modules or not sys.modules["django.conf"].settings.configured:
        return hook()
    _close_old_connections()
    try:
        result = hook()
    finally:
        _close_old_connections()
    return _await_with_fresh_connections(result) if inspect.isawaitable(result) else result


async def _await_with_fresh_connections(result: Awaitable[object]) -> object:
    """Await an async hook, whose queries run on a thread of `sync_to_async`."""
    from asgiref.sync import sync_to_async

    await sync_to_async(_close_old_connections)()
    try:
        return await result
    finally:
        await sync_to_async(_close_old_connections)()


def _close_old_connections() -> None:
    from django.db import close_old_connections

    with ignoring(Exception):  # A delivery that has succeeded must not be repeated for this.
        close_old_connections()


# A web framework gives each request a clean `scoped_session` of SQLAlchemy.


def _session_keeper_for(source: object) -> Callable[[Hook], Any]:
    """Return a function that calls a hook, with a clean session if `source` is scoped."""
    if _MAKE_SESSIONS.isdisjoint(class_names(type(source))):
        return operator.call
    from .._sqlalchemy.deliveries import session_keeper_for

    return session_keeper_for(source)
