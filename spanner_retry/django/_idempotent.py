"""`@idempotent`, for a Django view that commits exactly once."""

import functools
import io
from collections.abc import Callable
from typing import Any, TypeVar, cast

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.core.handlers.exception import response_for_exception
from django.db import DEFAULT_DB_ALIAS, connections
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, RawPostDataException
from django.http.multipartparser import MultiPartParserError

from .._api.decorator import Transactional
from .._once import http
from .._once.keys import Claim
from .._runtime.callables import class_names
from .._runtime.drivers import run_to_end
from .._runtime.objects import layers_of
from ..errors import TransactionUsageError
from ._atomic import Atomic

F = TypeVar("F", bound=Callable[..., Any])

_SAFE_METHODS = "GET", "HEAD", "OPTIONS", "TRACE"
_DECLINES = Http404, BadRequest, SuspiciousOperation, MultiPartParserError


def idempotent(
    *, scope: Callable[[Any], object], using: str | None = None, **options: Any
) -> Callable[[F], F]:
    """Run a view as one transaction, and only once for each `Idempotency-Key`.

    The response is stored in the same commit, and a repeat gets it. A GET needs no key.

    Args:
        scope: A function of the request that gives the caller's id, as a `str`, an `int` or a
            `UUID`. Each scope has keys of its own.
        using: The alias of the database.
        options: Those of `@atomic`.
    """
    if not callable(scope):
        raise TransactionUsageError(
            "scope must be a function of the request, as in `lambda request: request.user.pk`."
        )
    retention = http.retention_in(options)
    alias = DEFAULT_DB_ALIAS if using is None else using
    for name in "savepoint", "durable":  # It never joins, so these change nothing.
        options.pop(name, None)
    atomic = Atomic(alias, options)

    def decorate(view: F) -> F:
        _refuse_if_before_authentication(getattr(view, "cls", None))
        transaction = atomic.transactional(view)
        without_a_key = transaction.wrapper()

        @functools.wraps(view)
        def respond(*args: Any, **kwargs: Any) -> Any:
            request = _request_among(args)
            if not _is_of_drf(request):  # It may be on the `dispatch` of an `APIView`.
                bound_to = [getattr(each, "__self__", None) for each in layers_of(view)]
                for each in args[0], *bound_to:
                    _refuse_if_before_authentication(type(each))
            if request.method in _SAFE_METHODS:
                return without_a_key(*args, **kwargs)
            exchange = _DjangoExchange(request, alias, transaction, args, kwargs)
            header = request.headers.get(http.HEADER)
            return run_to_end(
                exchange.respond(header, scope(request), _describe(request), retention)
            )

        return cast(F, atomic.marked(respond))

    return decorate


def _refuse_if_before_authentication(view_class: type | None) -> None:
    if view_class is not None and "rest_framework.APIView" in class_names(view_class):
        raise TransactionUsageError(
            "Here @idempotent would replay a response before Django REST Framework has checked "
            "who is asking. Put it on the handler, such as post() or create(), or below @api_view."
        )


def _is_of_drf(request: object) -> bool:
    return "rest_framework.Request" in class_names(type(request))


def _request_among(args: tuple[Any, ...]) -> Any:
    """Find the request among a view's arguments. It comes first, or after `self`."""
    for each in args[:2]:
        if _is_of_drf(each) or isinstance(each, HttpRequest):
            return each
    raise TransactionUsageError("@idempotent is for a view, whose first argument is the request.")


def _describe(request: Any) -> object:
    """Build what must be equal in a repeat of this request."""
    content_type = request.META.get("CONTENT_TYPE", "")
    if http.media_type(content_type) == http.MULTIPART:
        content = http.of_form(_parts_of(request))
    else:
        try:
            content = http.of_body(content_type, request.body)
        except RawPostDataException:  # Django REST Framework has parsed it, as for a permission.
            data = request.data
            is_a_form = hasattr(data, "lists")
            content = http.of_form(_pairs(data)) if is_a_form else http.of_json(data)
    return http.describe(
        request.method, request.path, request.META.get("QUERY_STRING", ""), content
    )


def _parts_of(request: Any) -> list[tuple[str, object]]:
    if request.method == "POST" or _is_of_drf(request):
        fields, files = request.POST, request.FILES
    else:  # Django parses a form only for a POST.
        fields, files = request.parse_file_upload(request.META, io.BytesIO(request.body))
    texts = [(name, value) for name, value in _pairs(fields) if isinstance(value, str)]
    return texts + [(name, http.of_file(file.name, file)) for name, file in _pairs(files)]


def _pairs(form: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, values in form.lists() for value in values]


class _DjangoExchange(http.Exchange):
    """One request to a view of Django's, or of Django REST Framework's."""

    def __init__(
        self, request: Any, alias: str, transaction: Transactional, args: Any, kwargs: Any
    ) -> None:
        self._request, self._alias = request, alias
        self._transaction, self._args, self._kwargs = transaction, args, kwargs
        self._drf_view = request.parser_context["view"] if _is_of_drf(request) else None

    async def call(self, claim: Claim) -> object:
        return self._transaction.with_claim(claim)(*self._args, **self._kwargs)

    def undo_attempt(self) -> None:
        """Every call puts a request and its view back by itself."""

    def render(self, result: Any, txn: Any) -> Any:
        """Finish the response now, as Django would after the view, outside the transaction."""
        if not isinstance(result, HttpResponseBase):
            raise TransactionUsageError(
                f"An @idempotent view returned a {type(result).__name__}. Nothing was committed. "
                "Return an HttpResponse."
            )
        view = self._drf_view
        if view is not None:
            headers = dict(view.headers)  # It uses some up, and will be asked again.
            result = view.finalize_response(self._request, result, *view.args, **view.kwargs)
            view.headers = headers
        return result.render() if hasattr(result, "render") else result

    async def render_decline(self, error: Exception) -> Any:
        is_of_drf = "rest_framework.APIException" in class_names(type(error))
        if self._drf_view is None:
            is_a_decline = isinstance(error, _DECLINES)
            return response_for_exception(self._request, error) if is_a_decline else None
        if isinstance(error, Http404) or (is_of_drf and getattr(error, "status_code", 500) < 500):
            return self.render(self._drf_view.handle_exception(error), None)
        return None

    def can_store_a_decline(self) -> bool:
        """Tell whether a decline can be stored.

        Not in a `TestCase` whose transaction is broken, since the view wrote and was undone.
        """
        return not connections[self._alias].needs_rollback

    def to_answer(self, response: Any) -> http.Answer | None:
        if response.streaming:
            return None
        return http.Answer(response.status_code, list(response.items()), response.content)

    def to_response(self, answer: http.Answer) -> Any:
        response = HttpResponse(answer.body, status=answer.status)
        del response["Content-Type"]
        for name, value in answer.headers:
            response[name] = value
        return response
