"""`@atomic`, in place of Django's `@transaction.atomic`."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NoReturn, Unpack, overload

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, MiddlewareNotUsed
from django.core.handlers.base import BaseHandler
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from .._api.decorator import Transactional, transactional_of
from .._api.run import check_callback
from .._api.typed import DecoratorOptions, P, R
from .._core.runtime import callables, checks
from .._core.runtime.drivers import THREADED
from .._core.runtime.objects import DROPPED_PARAMETER
from .._core.runtime.patches import wrap_once
from .._core.runtime.wrappers import Function, around, in_place_of
from ..errors import TransactionUsageError

# This attribute lists the aliases on which a view has our `@atomic`. Django's decorators and
# `as_view()` copy it to their wrappers.
_ALIASES = "_spanner_retry_aliases"


class Atomic:
    """The decorator that `atomic(...)` returns."""

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        checks.instance("using", alias, str)
        self._alias = alias
        self._make = transactional_of(lambda: connections[alias], **options)

    def __call__(self, f: Callable[P, R], /) -> Callable[P, R]:
        decorated = self.marked(self.transactional(f).wrapper())
        vars(decorated)["__wrapped__"] = f
        return decorated

    def transactional(self, f: Callable[..., Any]) -> Transactional:
        """Check that `f` can be a callback, and return its `Transactional` on this alias."""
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
        """Mark a view, so that the middleware knows that the view has a transaction of its own."""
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
    using: str | None = None,
    *,
    savepoint: bool = True,
    durable: bool = False,
    **options: Unpack[DecoratorOptions],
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

    Raises:
        TransactionUsageError: It is put on an `async def`, or used in a `with` statement. The
            decorated function raises this inside a block of Django's own `atomic`, and otherwise
            raises what `run_with_retry` does.

    Example:
        @atomic
        def close(account_id):
            Account.objects.filter(id=account_id).update(is_open=False)
            transaction.on_commit(lambda: notify(account_id))
    """
    if callable(using) or isinstance(using, classmethod):
        return atomic(savepoint=savepoint, durable=durable, **options)(using)
    options.setdefault("join", not durable)
    return Atomic(DEFAULT_DB_ALIAS if using is None else using, options)


def _taking_a_connection(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f`, to take and drop the connection that `@transactional` passes to a callback."""
    signature = callables.signature_of(f)
    parameters = list(signature.parameters.values())
    position = int(bool(parameters) and parameters[0].name in ("self", "cls"))

    @functools.wraps(f)
    def callback(*args: Any, **kwargs: Any) -> Any:
        return f(*args[:position], *args[position + 1 :], **kwargs)

    kind = parameters[0].kind if position else inspect.Parameter.POSITIONAL_ONLY
    parameters.insert(position, inspect.Parameter(DROPPED_PARAMETER, kind))
    vars(callback)["__signature__"] = signature.replace(parameters=parameters)
    return callback


# `ATOMIC_REQUESTS`, with our `atomic` in place of Django's.
#
# Django opens that transaction in `BaseHandler.make_view_atomic`, after every `process_view` and
# inside the reach of `process_exception`. No middleware method runs there, so we wrap that method.
# The wrapper changes a view only for requests that have passed through this middleware. It also
# records the handler, whose middleware `@idempotent` needs.


View = Callable[..., Any]

_alias: ContextVar[str | None] = ContextVar("spanner_retry.atomic_requests", default=None)
current_handler: ContextVar[Any] = ContextVar("spanner_retry.django_handler", default=None)


class AtomicRequestsMiddleware:
    """Runs the views that `ATOMIC_REQUESTS` covers under `spanner_retry.django.atomic`.

    The views of the packages in the setting `SPANNER_RETRY_EXEMPT` stay under Django's `atomic`.

    Args:
        get_response: The next middleware, which Django passes.

    Raises:
        ImproperlyConfigured: Several databases have `ATOMIC_REQUESTS`, or `SPANNER_RETRY_EXEMPT` is
            not a list of names.

    Example:
        MIDDLEWARE = [..., "spanner_retry.django.AtomicRequestsMiddleware"]
    """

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
        self._alias, self._get_response = aliases[0], get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        wrap_once(BaseHandler, "make_view_atomic", with_our_atomic)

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


@around
def with_our_atomic(make_view_atomic: Function, handler: Any, view: View) -> Any:
    """Wrap `make_view_atomic`, to record the handler and to put a covered view under `atomic`."""
    current_handler.set(handler)
    alias = _alias.get()
    is_exempt = alias in getattr(view, "_non_atomic_requests", ())
    if alias is not None and not is_exempt and not iscoroutinefunction(view):
        wrap = _under_atomic if type(view) is FunctionType else _under_atomic.__wrapped__
        view = wrap(view, alias)
    return make_view_atomic(handler, view)


@functools.lru_cache(maxsize=1024)  # Django asks on every request. Only a function is a safe key.
def _under_atomic(view: View, alias: str) -> View:
    """Wrap a view in our `atomic`, unless the method for the request has one of its own."""

    callback = in_place_of(view, view)
    if (view_class := _class_of(view)) is not None:
        # Telemetry shows this name, and Django names every class-based view `view`.
        callback.__qualname__ = view_class.__name__
    wrapped_in = functools.cache(lambda decorator: decorator(alias)(callback))

    @functools.wraps(view)
    def run(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = view.func if isinstance(view, functools.partial) else view
        if any([alias in getattr(f, _ALIASES, ()) for f in (inner, _handler_of(inner, request))]):
            return view(request, *args, **kwargs)
        module = getattr(_class_of(inner) or inner, "__module__", "")
        decorator = transaction.atomic if f"{module}.".startswith(_exempt_packages()) else atomic
        return wrapped_in(decorator)(request, *args, **kwargs)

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
    """Return the method of a class-based view that will serve the request."""
    name = request.method.lower()
    handler: Any = getattr(_class_of(view), getattr(view, "actions", {}).get(name, name), None)
    if getattr(handler, "__module__", None) == "rest_framework.decorators":  # `@api_view` made it.
        return inspect.getclosurevars(handler).nonlocals.get("func")
    return handler
