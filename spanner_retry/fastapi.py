"""`@idempotent`, for a FastAPI endpoint that commits exactly once."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from fastapi import BackgroundTasks, Depends, Header, Request, Response, params
from fastapi.concurrency import run_in_threadpool
from fastapi.datastructures import DefaultPlaceholder
from fastapi.encoders import jsonable_encoder
from fastapi.exceptions import RequestValidationError, ResponseValidationError
from starlette.exceptions import HTTPException

from ._api.decorator import Transactional, transactional_of
from ._once import http
from ._once.keys import Claim
from ._runtime.callables import class_names, is_coroutine_function
from .errors import TransactionUsageError

__all__ = ["idempotent"]

_DUMP_OPTIONS = (
    "include",
    "exclude",
    "by_alias",
    "exclude_unset",
    "exclude_defaults",
    "exclude_none",
)
_adapters: dict[int, pydantic.TypeAdapter[Any]] = {}  # By the id of a route, which has no hash.
_ABOUT_THE_HEADER = "Required. A repeat with the same key gets the first request's response."


def idempotent(
    database: Any, *, scope: Callable[..., Any], **options: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Run `endpoint(txn, ...)` as one transaction, and only once for each `Idempotency-Key`.

    Put it below `@app.post(...)`. The response is stored in the same commit, and a repeat gets it.

    Args:
        database: What `@transactional` takes.
        scope: A dependency that gives the caller's id, as a `str`, an `int` or a `UUID`. Each
            scope has keys of its own.
        options: Those of `@transactional`.
    """
    dependency = scope if isinstance(scope, params.Depends) else Depends(scope)
    if not callable(dependency.dependency):
        raise TransactionUsageError("scope must be a dependency that gives the caller's id.")
    retention = http.retention_in(options)
    make_transactional = transactional_of(database, **options)

    def decorate(endpoint: Callable[..., Any]) -> Callable[..., Any]:
        transaction = make_transactional(endpoint)

        @functools.wraps(endpoint)
        async def respond(
            *args: Any, _exchange: _FastApiExchange, _scope: object, **kwargs: Any
        ) -> Any:
            _exchange.prepare(transaction, args, kwargs)
            return await _exchange.respond(
                _exchange.header, _scope, await _describe(_exchange.request), retention
            )

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        parameters = [
            *transaction.signature.parameters.values(),
            keyword("_scope", default=dependency),
            keyword("_exchange", default=Depends(_new_exchange)),
        ]
        vars(respond)["__signature__"] = transaction.signature.replace(parameters=parameters)
        return respond

    return decorate


async def _new_exchange(
    request: Request,
    response: Response,
    jobs: BackgroundTasks,
    header: Annotated[str | None, Header(alias=http.HEADER, description=_ABOUT_THE_HEADER)] = None,
) -> "_FastApiExchange":
    """Make the exchange for one request, as a dependency.

    The header is optional to FastAPI, so that a missing one gets our 400 and not its 422.
    """
    return _FastApiExchange(request, response, jobs, header)


async def _describe(request: Request) -> object:
    """Build what must be equal in a repeat of this request."""
    content_type = request.headers.get("content-type", "")
    body = None
    with suppress(RuntimeError):  # FastAPI has read it as a form.
        body = await request.body()
    if body is None or http.media_type(content_type) == http.MULTIPART:
        fields: list[tuple[str, object]] = []
        for name, value in (await request.form()).multi_items():
            if isinstance(value, str):
                fields.append((name, value))
            else:
                file = await run_in_threadpool(http.of_file, value.filename, value.file)
                fields.append((name, file))
        content = http.of_form(fields)
    else:
        content = http.of_body(content_type, body)
    query = request.scope["query_string"].decode(errors="surrogateescape")
    return http.describe(request.method, request.scope["path"], query, content)


class _FastApiExchange(http.Exchange):
    """One request to an endpoint of FastAPI's.

    `settings` is FastAPI's `Response` parameter, on which a status and headers may be set.
    """

    def __init__(
        self, request: Request, settings: Response, jobs: BackgroundTasks, header: str | None
    ) -> None:
        self.request, self.header = request, header
        self._settings, self._jobs = settings, jobs

    def prepare(self, transaction: Transactional, args: Any, kwargs: dict[str, Any]) -> None:
        """Note what the dependencies have set, which every attempt is to start from."""
        self._transaction, self._args, self._kwargs = transaction, args, kwargs
        self._status_before = self._settings.status_code
        self._headers_before = list(self._settings.raw_headers)
        self._jobs_before = list(self._jobs.tasks)

    async def call(self, claim: Claim) -> object:
        endpoint = self._transaction.with_claim(claim)
        return await _call(endpoint, *self._args, **self._kwargs)

    def undo_attempt(self) -> None:
        self._settings.status_code = self._status_before
        self._settings.raw_headers[:] = self._headers_before
        self._jobs.tasks[:] = self._jobs_before

    def render(self, result: object, txn: Any) -> Response:
        """Turn an endpoint's result into a response.

        As FastAPI would after the endpoint, by which time the transaction would be over.
        """
        if isinstance(result, Response):
            return result
        if "sqlalchemy.Session" in class_names(type(txn)):
            txn.flush()  # So that a new object has its id.
        route = self.request.scope["route"]
        kind = route.response_class
        if isinstance(kind, DefaultPlaceholder):
            kind = self.request.app.router.default_response_class
        kind = kind.value if isinstance(kind, DefaultPlaceholder) else kind
        status = self._settings.status_code or route.status_code
        given = {} if status is None else {"status_code": status}
        response: Response = kind(_serialized(result, route), **given)
        if response.status_code in (204, 205, 304):
            response = Response(status_code=response.status_code)
        response.raw_headers += self._settings.raw_headers
        return response

    async def render_decline(self, error: Exception) -> Any:
        is_http = isinstance(error, HTTPException) and 400 <= error.status_code < 500
        if not (is_http or isinstance(error, RequestValidationError)):
            return None
        handlers = self.request.app.exception_handlers
        kinds = getattr(error, "status_code", None), *type(error).__mro__
        [handler, *_] = [handlers[kind] for kind in kinds if kind in handlers]
        return await _call(handler, self.request, error)

    def rolled_back(self, response: Response) -> Response:
        self.undo_attempt()
        response.background = None  # FastAPI then gives it the jobs of the dependencies.
        return response

    def to_answer(self, response: Response) -> http.Answer | None:
        if not hasattr(response, "body"):
            return None
        return http.Answer(response.status_code, response.headers.items(), bytes(response.body))

    def to_response(self, answer: http.Answer) -> Response:
        self.undo_attempt()
        response = Response(answer.body, answer.status)
        for name, value in answer.headers:
            if name.lower() != "content-length":
                response.headers.append(name, value)
        for cookie in self._settings.headers.getlist("set-cookie"):  # A dependency's, of just now.
            response.headers.append("set-cookie", cookie)
        return response


async def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    bound = functools.partial(fn, *args, **kwargs)
    return await (bound() if is_coroutine_function(fn) else run_in_threadpool(bound))


def _serialized(result: object, route: Any) -> object:
    """Pass a result through the route's `response_model`, as FastAPI does."""
    if route.response_model is None:
        return jsonable_encoder(result)
    if id(route) not in _adapters:
        _adapters[id(route)] = pydantic.TypeAdapter(route.response_model)
        weakref.finalize(route, _adapters.pop, id(route), None)
    adapter = _adapters[id(route)]
    try:
        value = adapter.validate_python(result, from_attributes=True)
    except pydantic.ValidationError as error:
        raise ResponseValidationError(error.errors(), body=result) from None
    options = {name: getattr(route, f"response_model_{name}") for name in _DUMP_OPTIONS}
    return adapter.dump_python(value, mode="json", **options)
