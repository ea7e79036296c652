"""`@idempotent`, for a Django view that commits exactly once.

Django runs its middleware's `process_template_response` and `process_exception` after the view, and
a view has no way to reach them. So we wrap two methods of its handler: one tells us which handler
is serving the request, and the other hands us the response that was made of an error.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from asgiref.sync import SyncToAsync, async_to_sync, iscoroutinefunction
from django.core.handlers.base import BaseHandler
from django.core.handlers.exception import response_for_exception
from django.db import DEFAULT_DB_ALIAS, connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from .._api.decorator import Transactional
from .._api.typed import EndpointOptions
from .._core.runtime import checks
from .._core.runtime.callables import class_names, package_of
from .._core.runtime.drivers import run_to_end
from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import layers_of
from .._core.runtime.patches import wrap_once
from .._core.runtime.wrappers import around
from ..errors import TransactionUsageError
from ..idempotency import _http as http
from ..idempotency import _http_requests as http_requests
from ..idempotency._keys import Claim
from ._atomic import Atomic, current_handler, with_our_atomic
from ._bodies import content_of
from ._mail import means_a_4xx

F = TypeVar("F", bound=Callable[..., Any])

_SAFE_METHODS = "GET", "HEAD", "OPTIONS", "TRACE"
_PENDING = "_spanner_retry_exchange"  # Where a request keeps its exchange after an error.


def idempotent(
    *,
    scope: Callable[[Any], object],
    using: str | None = None,
    required: bool = True,
    savepoint: bool = True,
    durable: bool = False,
    **options: Unpack[EndpointOptions],
) -> Callable[[F], F]:
    """Run a view as one transaction, and only once for each `Idempotency-Key`.

    The response is stored in the same commit, and a repeat gets it. A GET needs no key.

    Args:
        scope: A function of the request that gives the caller's id, as a `str`, an `int` or a
            `UUID`. Each scope has keys of its own.
        using: The alias of the database.
        required: If false, a request with no key runs as a plain transaction, and gets no 400.
        savepoint: Has no effect, since the view never joins a call.
        durable: Has no effect either.
        options: Those of `@atomic`.

    Raises:
        TransactionUsageError: The response cannot be stored, the request cannot be compared, or a
            replay would come before the framework's authentication.

    Example:
        @login_required
        @idempotent(scope=lambda request: request.user.pk)
        def pay(request): ...
    """
    if not callable(scope):
        raise TransactionUsageError(
            "scope must be a function of the request, as in `lambda request: request.user.pk`."
        )
    checks.instance("required", required, bool)
    retention = http.retention_in(options)
    alias = DEFAULT_DB_ALIAS if using is None else using
    atomic = Atomic(alias, dict(options))
    wrap_once(BaseHandler, "make_view_atomic", with_our_atomic)
    wrap_once(BaseHandler, "process_exception_by_middleware", _storing_a_decline)

    def decorate(view: F) -> F:
        bound_to = [type(getattr(each, "__self__", None)) for each in layers_of(view)]
        _refuse_a_wrong_position(getattr(view, "cls", object))
        transaction = atomic.transactional(view)
        without_a_key = transaction.wrapper()

        @functools.wraps(view)
        def respond(*args: Any, **kwargs: Any) -> Any:
            request = _request_among(args)
            if not _is_of_drf(request):  # The decorator may be on an `APIView`'s `dispatch`.
                route = getattr(request.resolver_match, "func", None)
                _refuse_a_wrong_position(type(args[0]), *bound_to, package=package_of(route))
            header = request.headers.get(http.HEADER)
            if request.method in _SAFE_METHODS or (header is None and not required):
                return without_a_key(*args, **kwargs)
            exchange = _Exchange(request, alias, transaction, args, kwargs)
            response = run_to_end(exchange.respond(header, scope(request), retention))
            return exchange.finished(response)

        return cast(F, atomic.marked(respond))

    return decorate


def _refuse_a_wrong_position(*view_classes: type, package: str = "") -> None:
    """Refuse `@idempotent` where a replay would skip the authentication of DRF or of Ninja."""
    names = [name for each in view_classes for name in class_names(each)]
    if "rest_framework.APIView" in names:
        raise TransactionUsageError(
            "Here @idempotent would replay a response before Django REST Framework has checked "
            "who is asking. Put it on the handler, such as post() or create(), or below @api_view."
        )
    if "ninja.Operation" in names or package == "ninja":
        raise TransactionUsageError(
            "@idempotent cannot serve Django Ninja, which authenticates, renders and handles "
            "errors out of its sight. Call a function with @atomic(idempotency_key=...) from the "
            "operation instead."
        )


def _is_of_drf(request: object) -> bool:
    return "rest_framework.Request" in class_names(type(request))


def _request_among(args: tuple[Any, ...]) -> Any:
    """Find the request, which is a view's first argument or else follows `self`."""
    for each in args[:2]:
        if _is_of_drf(each) or isinstance(each, HttpRequest):
            return each
    raise TransactionUsageError("@idempotent is for a view, whose first argument is the request.")


@around
def _storing_a_decline(process_exception: Any, handler: Any, error: Exception, request: Any) -> Any:
    """Wrap Django's handling of a view's error, to store the response under the request's key."""
    exchange = vars(request).pop(_PENDING, None)
    response = process_exception(handler, error, request)
    if exchange is not None and response is None and means_a_4xx(error):
        response = response_for_exception(request, error)
    if exchange is None or response is None:
        return response
    return exchange.finished(run_to_end(exchange.declined(exchange.rendered(response))))


class _Exchange(http.Exchange):
    """One request to a view of Django's, or of Django REST Framework's."""

    def __init__(
        self, request: Any, alias: str, transaction: Transactional, args: Any, kwargs: Any
    ) -> None:
        self._request, self._alias = request, alias
        self._transaction, self._args, self._kwargs = transaction, args, kwargs
        self._drf_view: Any = request.parser_context["view"] if _is_of_drf(request) else None
        self._djangos_request = request if self._drf_view is None else request._request
        # A view that is called directly has no route, and no handler.
        self._handler = current_handler.get() if request.resolver_match else None
        self._rendered: Any = None
        self._handled: list[Any] = []  # Empty, or else what DRF made of the view's error.

    async def describe(self) -> http_requests.Description:
        request, query = self._request, self._request.META.get("QUERY_STRING", "")
        content = content_of(self._djangos_request, request)
        return http_requests.describe(request.method, request.path, query, content)

    async def call(self, claim: Claim) -> object:
        return self._transaction.for_one_call(claim)(*self._args, **self._kwargs)

    def render(self, result: Any, txn: Any) -> Any:
        """Finish the view's response inside the transaction, as Django would after the view."""
        if not isinstance(result, HttpResponseBase):
            raise TransactionUsageError(
                f"An @idempotent view returned a {type(result).__name__}. Nothing was committed. "
                "Return an HttpResponse."
            )
        view = self._drf_view
        if view is not None:
            result = view.finalize_response(self._request, result, *view.args, **view.kwargs)
        return self.rendered(result)

    def rendered(self, response: Any) -> Any:
        """Pass a template response through the middleware, and render it."""
        if callable(getattr(response, "render", None)):
            for method in getattr(self._handler, "_template_response_middleware", ()):
                if iscoroutinefunction(method):  # Django has adapted the method for ASGI.
                    method = method.func if type(method) is SyncToAsync else async_to_sync(method)
                response = method(self._djangos_request, response)
            response = response.render()
        self._rendered = response
        return response

    def finished(self, response: Any) -> Any:
        """Keep the framework from finishing a second time the response that we have rendered."""
        if response is self._rendered and self._handler is not None:
            response.render = None
        if response is self._rendered and self._drf_view is not None:
            self._drf_view.finalize_response = lambda _request, response, *_, **__: response
        return response

    def is_a_decline(self, error: BaseException) -> bool:
        if self._drf_view is None:
            return means_a_4xx(error)
        return getattr(self._handled_by_drf(error), "status_code", 500) in range(400, 500)

    async def pass_on(self, error: Exception) -> Any:
        """Have DRF answer the view's error, or else raise the error for Django's handler."""
        if self._drf_view is not None:
            handled = self._handled_by_drf(error)
            if not isinstance(handled, Exception):
                return await self.declined(self.render(handled, None))
            error, self._drf_view.handle_exception = handled, _raise  # DRF must not try twice.
        vars(self._djangos_request)[_PENDING] = self
        raise error

    def can_store_a_decline(self) -> bool:
        """Tell whether the response to a declined request can be stored.

        In a `TestCase`, a view that wrote and was undone has broken the test's transaction.
        """
        return not connections[self._alias].needs_rollback

    def to_answer(self, response: Any) -> http.Answer | None:
        if response.streaming:
            return None
        hidden = [name for name in getattr(self._drf_view, "headers", ()) if name not in response]
        status, headers = response.status_code, list(response.items())
        return http.Answer(status, headers, response.content, False, hidden)

    def to_response(self, answer: http.Answer) -> Any:
        response = HttpResponse(answer.body, status=answer.status)
        del response["Content-Type"]
        for name in answer.hides or ():  # DRF adds its view's headers afresh.
            self._drf_view.headers.pop(name, None)
        for name, value in answer.headers:
            response[name] = value
        return response

    def _handled_by_drf(self, error: BaseException) -> Any:
        """Return the response that the view's handler makes of an error, or what it raises."""
        if not self._handled:
            with ignoring(Exception, then=self._handled.append):
                self._handled.append(self._drf_view.handle_exception(error))
        return self._handled[0]


def _raise(error: Exception) -> None:
    raise error
