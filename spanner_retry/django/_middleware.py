"""`ATOMIC_REQUESTS`, with our `atomic` in place of Django's.

Django opens that transaction in `BaseHandler.make_view_atomic`, after every `process_view` and
inside the reach of `process_exception`. No middleware method runs there, so we wrap that method.
The wrapper acts only on requests that have passed through this middleware.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured, MiddlewareNotUsed
from django.core.handlers.base import BaseHandler
from django.db import connections

from ._atomic import atomic, is_under_atomic

View = Callable[..., Any]

_alias: ContextVar[str | None] = ContextVar("spanner_retry.atomic_requests", default=None)


class AtomicRequestsMiddleware:
    """Runs the views that `ATOMIC_REQUESTS` covers under `spanner_retry.django.atomic`."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        aliases = [name for name, each in connections.settings.items() if each["ATOMIC_REQUESTS"]]
        if len(aliases) > 1:
            raise ImproperlyConfigured(
                f"ATOMIC_REQUESTS is set for {' and '.join(map(repr, aliases))}, but a view can be "
                "run again for only one database. Leave it on for one Spanner database."
            )
        if not aliases or connections[aliases[0]].vendor != "spanner":
            raise MiddlewareNotUsed("No Spanner database has ATOMIC_REQUESTS")
        self._alias = aliases[0]
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        _wrap_make_view_atomic()

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return self._call_async(request)
        token = _alias.set(self._alias)
        try:
            return self._get_response(request)
        finally:
            _alias.reset(token)

    async def _call_async(self, request: Any) -> Any:
        token = _alias.set(self._alias)
        try:
            return await self._get_response(request)
        finally:
            _alias.reset(token)


@functools.cache
def _wrap_make_view_atomic() -> None:
    make_view_atomic = BaseHandler.make_view_atomic

    @functools.wraps(make_view_atomic)
    def wrapper(handler: Any, view: View) -> Any:
        alias = _alias.get()
        is_exempt = alias in getattr(view, "_non_atomic_requests", ())
        if alias is not None and not is_exempt and not iscoroutinefunction(view):
            view = _under_atomic(view, alias)
        return make_view_atomic(handler, view)

    BaseHandler.make_view_atomic = wrapper


def _under_atomic(view: View, alias: str) -> View:
    @functools.wraps(view)
    def callback(*args: Any, **kwargs: Any) -> Any:
        return view(*args, **kwargs)

    if (view_class := _class_of(view)) is not None:
        callback.__qualname__ = view_class.__name__  # For telemetry. Django calls them all `view`.

    @functools.wraps(view)
    def run(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = view.func if isinstance(view, functools.partial) else view
        has_its_own = any(is_under_atomic(f, alias) for f in (inner, _handler_of(inner, request)))
        return (view if has_its_own else atomic(alias)(callback))(request, *args, **kwargs)

    vars(run)["_non_atomic_requests"] = {alias}
    return run


def _class_of(view: View) -> type | None:
    return getattr(view, "view_class", None) or getattr(view, "cls", None)  # A viewset has `cls`.


def _handler_of(view: View, request: Any) -> object:
    """The method of a class-based view that this request is for."""
    name = request.method.lower()
    handler: Any = getattr(_class_of(view), getattr(view, "actions", {}).get(name, name), None)
    if getattr(handler, "__module__", None) == "rest_framework.decorators":  # Made by `@api_view`.
        return inspect.getclosurevars(handler).nonlocals.get("func")
    return handler
