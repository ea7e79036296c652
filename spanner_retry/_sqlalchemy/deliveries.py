"""Giving each delivery of a durable hook a clean session, as a web framework does a request."""

import functools
import inspect
import operator
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .._core.runtime.interruptions import ignoring
from .._core.runtime.wrappers import Function, InSteps
from .binding import scoped_session_of, swap_session

# While it is entered, it gives a function that calls its arguments with the delivery's session.
_Scope = Callable[[], AbstractContextManager[Function]]


def session_keeper_for(source: object) -> Function:
    """Return a function that calls a hook, with a clean session if `source` is scoped."""
    scoped = scoped_session_of(source)
    if scoped is None:
        return operator.call
    scope = functools.partial(_own_session, scoped)
    if "db" in scoped.session_factory.kw:  # Flask-SQLAlchemy has found its engine through the app.
        app = sys.modules["flask"].current_app._get_current_object()
        scope = functools.partial(_app_context, app)
    return functools.partial(_call_in, scope)


def _call_in(scope: _Scope, hook: Callable[[], Any]) -> Any:
    """Call a hook in a scope, and await an async hook in another."""

    async def awaiting(result: Awaitable[Any]) -> object:
        with scope() as run:
            return await InSteps(result.__await__(), run)

    with scope() as run:
        result = run(hook)
    return awaiting(result) if inspect.isawaitable(result) else result


@contextmanager
def _app_context(app: Any) -> Iterator[Function]:
    """Enter a new context of a Flask app, whose session is removed as the context ends."""
    with app.app_context():
        yield operator.call


@contextmanager
def _own_session(scoped: Any) -> Iterator[Function]:
    """Keep the session that a hook makes when it first asks for one, and close it at the end.

    Async hooks share a thread, and so a registry. Each has it only between two awaits.
    """
    session = None

    def run(fn: Function, *args: object) -> Any:
        nonlocal session
        other = swap_session(scoped, session)
        try:
            return fn(*args)
        finally:
            session = swap_session(scoped, other)

    try:
        yield run
    finally:
        if session is not None:
            with ignoring(Exception):  # A delivery that has succeeded must not be repeated.
                session.close()
