"""`@atomic`, in place of Django's `@transaction.atomic`."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, MiddlewareNotUsed
from django.core.handlers.base import BaseHandler
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from .._api.decorator import Transactional, transactional_of
from .._api.run import check_callback
from .._core.runtime import callables, checks
from .._core.runtime.drivers import THREADED
from .._core.runtime.objects import DROPPED_PARAMETER
from ..errors import TransactionUsageError

P = ParamSpec("P")
R = TypeVar("R")

# An attribute of what `@atomic` returns. Django's decorators and `as_view()` copy it outwards.
_ALIASES = "_spanner_retry_aliases"


def is_under_atomic(f: object, alias: str) -> bool:
    return alias in getattr(f, _ALIASES, ())


class Atomic:
    """What `atomic(...)` returns."""

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        checks.instance("using", alias, str)
        self._alias = alias
        self._make = transactional_of(lambda: connections[alias], **options)

    def __call__(self, f: Callable[P, R], /) -> Callable[P, R]:
        decorated = self.marked(self.transactional(f).wrapper())
        vars(decorated)["__wrapped__"] = f
        return decorated

    def transactional(self, f: Callable[..., Any]) -> Transactional:
        if isinstance(f, classmethod | staticmethod):
            raise TransactionUsageError(f"Put @{type(f).__name__} above @atomic.")
        if callable(f) and callables.is_coroutine_function(f):
            raise TransactionUsageError(
                "Django's transactions are synchronous. Put @atomic on a plain def, and call that "
                "through sync_to_async()."
            )
        check_callback(f, THREADED)
        return self._make(_taking_a_connection(f))

    def marked(self, view: Callable[..., Any]) -> Callable[..., Any]:
        """Tell the middleware that this has a transaction of its own."""
        vars(view)[_ALIASES] = {*vars(view).get(_ALIASES, ()), self._alias}
        return view

    def __enter__(self) -> NoReturn:
        raise TransactionUsageError(
            "A `with atomic():` block cannot be run again after an abort. Move its body into a "
            "function, and decorate that with @atomic."
        )

    def __exit__(self, *_: object) -> None:
        pass


@overload
def atomic(using: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def atomic(
    using: str | None = None, *, savepoint: bool = True, durable: bool = False, **options: Any
) -> Atomic: ...
def atomic(
    using: Any = None, *, savepoint: bool = True, durable: bool = False, **options: Any
) -> Any:
    """Run a function or a view as one transaction, and again if Spanner aborts it.

    Inside another call on the same database, it joins that call's transaction.

    Args:
        using: The alias of the database.
        savepoint: Has no effect, since Spanner has none.
        durable: As in Django, refuse to run inside another transaction.
        options: Those of `@transactional`.
    """
    if callable(using) or isinstance(using, classmethod):
        return atomic(savepoint=savepoint, durable=durable, **options)(using)
    options.setdefault("join", not durable)
    return Atomic(DEFAULT_DB_ALIAS if using is None else using, options)


def _taking_a_connection(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with one more parameter where `@transactional` expects it."""
    signature = callables.signature_of(f)
    parameters = list(signature.parameters.values())
    place = int(bool(parameters) and parameters[0].name in ("self", "cls"))

    @functools.wraps(f)
    def callback(*args: Any, **kwargs: Any) -> Any:
        return f(*args[:place], *args[place + 1 :], **kwargs)

    kind = parameters[0].kind if place else inspect.Parameter.POSITIONAL_ONLY
    parameters.insert(place, inspect.Parameter(DROPPED_PARAMETER, kind))
    vars(callback)["__signature__"] = signature.replace(parameters=parameters)
    return callback


# `ATOMIC_REQUESTS`, with our `atomic` in place of Django's.
#
# Django opens that transaction in `BaseHandler.make_view_atomic`, after every `process_view` and
# inside the reach of `process_exception`. No middleware method runs there, so we wrap that method.
# The wrapper acts only on requests that have passed through this middleware.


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
        _exempt_packages()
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
    """Wrap Django's method, once for the process."""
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
    """Wrap a view in our `atomic`, unless the method for the request has one of its own."""

    @functools.wraps(view)
    def callback(*args: Any, **kwargs: Any) -> Any:
        return view(*args, **kwargs)

    view_class = _class_of(view)
    if view_class is not None:
        callback.__qualname__ = view_class.__name__  # For telemetry. Django calls them all `view`.

    @functools.wraps(view)
    def run(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = view.func if isinstance(view, functools.partial) else view
        has_its_own = any(is_under_atomic(f, alias) for f in (inner, _handler_of(inner, request)))
        if has_its_own:
            return view(request, *args, **kwargs)
        module = getattr(_class_of(inner) or inner, "__module__", "")
        around = transaction.atomic if f"{module}.".startswith(_exempt_packages()) else atomic
        return around(alias)(callback)(request, *args, **kwargs)

    vars(run)["_non_atomic_requests"] = {alias}
    return run


def _exempt_packages() -> tuple[str, ...]:
    """Read `SPANNER_RETRY_EXEMPT`, and return its names with a dot after each."""
    names = getattr(settings, "SPANNER_RETRY_EXEMPT", ())
    if not isinstance(names, list | tuple | set) or not all([type(name) is str for name in names]):
        raise ImproperlyConfigured('SPANNER_RETRY_EXEMPT must list packages, as in ["allauth"].')
    return tuple([f"{name}." for name in names])


def _class_of(view: View) -> type | None:
    return getattr(view, "view_class", None) or getattr(view, "cls", None)  # A viewset has `cls`.


def _handler_of(view: View, request: Any) -> object:
    """The method of a class-based view that this request is for."""
    name = request.method.lower()
    handler: Any = getattr(_class_of(view), getattr(view, "actions", {}).get(name, name), None)
    if getattr(handler, "__module__", None) == "rest_framework.decorators":  # Made by `@api_view`.
        return inspect.getclosurevars(handler).nonlocals.get("func")
    return handler
