"""A web framework gives each request a clean `scoped_session`. A relay has no requests."""

import functools
import inspect
import sys
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from .._runtime.interruptions import ignoring
from .sqlalchemy import scoped_session_of

Hook = Callable[[], Any]


def around_deliveries_for(source: Any) -> Callable[[Hook], Any] | None:
    """What a relay that was given `source` must do around each hook, if anything."""
    scoped = scoped_session_of(source)
    if scoped is None:
        return None
    if "db" in scoped.session_factory.kw:  # Flask-SQLAlchemy has found its engine through the app.
        app = sys.modules["flask"].current_app._get_current_object()
        return functools.partial(_in_an_app_context, app)
    return functools.partial(_with_its_own_session, scoped.registry)


def _in_an_app_context(app: Any, hook: Hook) -> Any:
    """Call a hook in a new Flask app context.

    Each context has a session of its own, which is removed as the context ends.
    """

    async def awaiting(result: Awaitable[object]) -> object:
        with app.app_context():
            return await result

    with app.app_context():
        result = hook()
    return awaiting(result) if inspect.isawaitable(result) else result


def _with_its_own_session(registry: Any, hook: Hook) -> Any:
    async def awaiting(result: Awaitable[object]) -> object:
        with _OwnSession(registry) as session:
            return await session.around_each_step(result)

    with _OwnSession(registry) as session, session.in_scope():
        result = hook()
    return awaiting(result) if inspect.isawaitable(result) else result


class _OwnSession:
    """The session of one delivery. It is made when the hook first asks for it."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry
        self._session: Any = None

    def __enter__(self) -> "_OwnSession":
        return self

    def __exit__(self, *_: object) -> None:
        if self._session is not None:
            with ignoring(Exception):  # A delivery that has succeeded must not be repeated.
                self._session.close()

    @contextmanager
    def in_scope(self) -> Iterator[None]:
        other = self._swap(self._session)
        try:
            yield
        finally:
            self._session = self._swap(other)

    @types.coroutine
    def around_each_step(self, result: Awaitable[object]) -> Generator[Any, Any, object]:
        """Async hooks share a thread, and so a scope. Each has it only between two awaits."""
        steps = result.__await__()
        resume = functools.partial(steps.send, None)
        while True:
            try:
                with self.in_scope():
                    waited_for = resume()
            except StopIteration as finished:
                return finished.value
            try:
                resume = functools.partial(steps.send, (yield waited_for))
            except BaseException as error:
                resume = functools.partial(steps.throw, error)

    def _swap(self, session: Any) -> Any:
        before = self._registry() if self._registry.has() else None
        if session is None:
            self._registry.clear()
        else:
            self._registry.set(session)
        return before
