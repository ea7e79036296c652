"""`@idempotent`, for a FastAPI endpoint that commits exactly once.

An error of the endpoint's passes through the dependencies to the application's own handler, as it
would without us. To store that handler's response, and to carry a stored one past the dependencies,
we wrap the handlers that Starlette lists in the request's scope. FastAPI has no public way to.
"""

import functools
import inspect
import io
from collections import Counter
from collections.abc import Callable
from typing import Any, Unpack

from fastapi import BackgroundTasks, Depends, Header, HTTPException, Request, Response, params
from fastapi.concurrency import run_in_threadpool
from fastapi.datastructures import DefaultPlaceholder
from fastapi.routing import serialize_response
from fastapi.utils import is_body_allowed_for_status_code

from ._api.decorator import Transactional, transactional_of
from ._api.typed import EndpointOptions
from ._core.runtime import checks
from ._core.runtime.callables import class_names, is_coroutine_function, signature_of
from ._core.runtime.drivers import run_to_end
from ._core.runtime.interruptions import ignoring, raise_if_interruption
from ._core.runtime.wrappers import in_place_of
from .errors import TransactionUsageError
from .idempotency import _http as http
from .idempotency import _http_requests as http_requests
from .idempotency._keys import Claim

__all__ = ["idempotent"]

_DUMP_OPTIONS = "include exclude by_alias exclude_unset exclude_defaults exclude_none"
_CAN_DUMP_JSON = "dump_json" in inspect.signature(serialize_response).parameters
_ABOUT_THE_HEADER = "A repeat with the same key gets the first request's response."
_PENDING = "spanner_retry.exchange"  # The scope's key for an exchange that awaits a handler.
_LARGEST_ON_THE_LOOP = 16 << 10  # A body of more bytes than this is parsed on a thread.


def idempotent(
    database: Any,
    *,
    scope: Callable[..., Any],
    required: bool = True,
    **options: Unpack[EndpointOptions],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Run `endpoint(txn, ...)` as one transaction, and only once for each `Idempotency-Key`.

    Put it below `@app.post(...)`. The response is stored in the same commit, and a repeat gets it.

    Args:
        database: What `@transactional` takes, or a `Depends` that gives that.
        scope: A dependency that gives the caller's id, as a `str`, an `int` or a `UUID`. Each
            scope has keys of its own.
        required: If false, a request with no key runs as a plain transaction, and gets no 400.
        options: Those of `@transactional`.

    Raises:
        TransactionUsageError: The response cannot be stored, or the request cannot be compared.

    Example:
        @app.post("/payments")
        @idempotent(Depends(get_database), scope=current_user_id)
        def pay(txn, payment: Payment) -> Receipt: ...
    """
    dependency = scope if isinstance(scope, params.Depends) else Depends(scope)
    if not callable(dependency.dependency):
        raise TransactionUsageError("scope must be a dependency that gives the caller's id.")
    checks.instance("required", required, bool)
    retention = http.retention_in(options)
    make_transactional = transactional_of(database, **options)
    header = Header(... if required else None, alias=http.HEADER, description=_ABOUT_THE_HEADER)

    async def start(request: Request, response: Response, jobs: BackgroundTasks) -> _Exchange:
        exchange = _Exchange(request, response, jobs)
        if required and not request.headers.get(http.HEADER):
            exchange.deliver(http.BAD_KEY)  # This raises, before FastAPI can answer with a 422.
        return exchange

    ours = {"_scope": dependency, "_exchange": Depends(start), "_key": header}
    if issubclass(type(database), params.Depends):
        ours["_database"] = database

    def decorate(endpoint: Callable[..., Any]) -> Callable[..., Any]:
        transaction = make_transactional(_taking_keywords(endpoint))

        @functools.wraps(endpoint)
        async def respond(*args: Any, _exchange: _Exchange, _scope: object, **kwargs: Any) -> Any:
            key, database = kwargs.pop("_key"), kwargs.pop("_database", None)
            _exchange.prepare(transaction, database, args, kwargs)
            if http.HEADER not in _exchange.request.headers:
                return await _exchange.call(None)
            return await _exchange.respond(key, _scope, retention)

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        parameters = [*transaction.signature.parameters.values()]
        for name, default in ours.items():
            annotation = str if name == "_key" else inspect.Parameter.empty
            parameters.append(keyword(name, default=default, annotation=annotation))
        vars(respond)["__signature__"] = transaction.signature.replace(parameters=parameters)
        return respond

    return decorate


def _taking_keywords(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an endpoint, so that it gets `txn` by keyword, as FastAPI passes all other arguments.

    A decorator below ours may rely on keywords. `_objects` is passed only so that a rerun puts
    the request's objects back.
    """
    first = [*signature_of(endpoint).parameters.values()][:1]
    names = [each.name for each in first if each.kind is each.POSITIONAL_OR_KEYWORD]

    def call(*args: Any, _objects: object, **kwargs: Any) -> Any:
        if len(args) == len(names):
            return endpoint(**{names[0]: args[0]}, **kwargs)
        return endpoint(*args, **kwargs)

    return in_place_of(endpoint, call)


class _Exchange(http.Exchange):
    """One request to an endpoint of FastAPI's.

    `settings` is FastAPI's `Response` parameter, on which a status and headers may be set.
    """

    def __init__(self, request: Request, settings: Response, jobs: BackgroundTasks) -> None:
        self.request = request
        self.carried: http.Answer | None = None  # When set, this replaces the handler's response.
        self._settings, self._jobs = settings, jobs
        vars(settings)["is_of_an_exchange"] = vars(jobs)["is_of_an_exchange"] = True
        self._dependencies_headers = settings.headers.items()

    def prepare(self, transaction: Transactional, database: Any, args: Any, kwargs: Any) -> None:
        """Keep the endpoint's arguments, and the headers and jobs that dependencies have set."""
        self._transaction, self._database = transaction, database
        self._args, self._kwargs = args, kwargs
        self._dependencies_headers = self._settings.headers.items()
        self._dependencies_jobs = list(self._jobs.tasks)

    async def describe(self) -> http_requests.Description:
        request = self.request
        query = request.scope["query_string"].decode(errors="surrogateescape")
        content = await _content_of(request)
        return http_requests.describe(request.method, request.scope["path"], query, content)

    async def call(self, claim: Claim | None) -> object:
        objects = self.request, self._settings, self._jobs
        endpoint = self._transaction.for_one_call(claim, self._database, _objects=objects)
        return await _call(endpoint, *self._args, **self._kwargs)

    def render(self, result: object, txn: Any) -> Response:
        """Build the response now, as FastAPI would build it once the endpoint has returned."""
        if isinstance(result, Response):
            return result
        if "sqlalchemy.Session" in class_names(type(txn)):
            txn.flush()  # A new object gets its id here.
        scope = self.request.scope  # Newer versions keep apart what the outer routers add.
        route = scope.get("fastapi", {}).get("effective_route_context") or scope["route"]
        kind, field = route.response_class, route.response_field
        options = {name: getattr(route, f"response_model_{name}") for name in _DUMP_OPTIONS.split()}
        if isinstance(kind, DefaultPlaceholder) and field is not None and _CAN_DUMP_JSON:
            kind = functools.partial(Response, media_type="application/json")
            options["dump_json"] = True
        kind = kind.value if isinstance(kind, DefaultPlaceholder) else kind
        content = run_to_end(serialize_response(field=field, response_content=result, **options))
        status = self._settings.status_code or route.status_code
        response: Response = kind(content, **{} if status is None else {"status_code": status})
        response.raw_headers += self._settings.raw_headers
        if not is_body_allowed_for_status_code(response.status_code):
            response.body = b""
            if "content-length" in response.headers:
                response.headers["content-length"] = "0"
        return response

    def is_a_decline(self, error: BaseException) -> bool:
        by_class, _ = self.request.scope["starlette.exception_handlers"]
        is_handled = not by_class.keys().isdisjoint(type(error).__mro__)
        return is_handled and getattr(error, "status_code", 400) in range(400, 500)

    async def pass_on(self, error: Exception) -> Any:
        self._await_a_handler()
        raise error

    def deliver(self, answer: http.Answer) -> Response:
        """Return a stored response, or raise if the first request did, for dependencies to see."""
        if answer.was_raised:
            self.carried = answer
            self._await_a_handler()
            raise HTTPException(answer.status)
        self._jobs.tasks[:] = self._dependencies_jobs  # Drop an uncommitted attempt's jobs.
        return self.to_response(answer)

    def rolled_back(self, response: Response) -> None:
        self._jobs.tasks[:] = self._dependencies_jobs
        response.background = None  # FastAPI then attaches the dependencies' jobs.

    def to_answer(self, response: Response) -> http.Answer | None:
        if not hasattr(response, "body"):
            return None
        sent, theirs = Counter(response.headers.items()), Counter(self._dependencies_headers)
        added, hidden = list((sent - theirs).elements()), [name for name, _ in theirs - sent]
        return http.Answer(response.status_code, added, bytes(response.body), False, hidden)

    def to_response(self, answer: http.Answer) -> Response:
        """Build a stored response, with the headers that the dependencies have set just now."""
        theirs = [p for p in self._dependencies_headers if p[0] not in (answer.hides or ())]
        replaced = {"content-length", *(dict(theirs) if answer.hides is None else ())}
        response = Response(answer.body, answer.status)
        for name, value in [p for p in answer.headers if p[0].lower() not in replaced] + theirs:
            response.headers.append(name, value)
        return response

    def _await_a_handler(self) -> None:
        """Wrap the exception handlers, so that this exchange sees the next error's response."""
        self.request.scope[_PENDING] = self
        for handlers in self.request.scope["starlette.exception_handlers"]:
            for kind, handler in handlers.items():
                if getattr(handler, "func", None) is not _handle:
                    handlers[kind] = functools.partial(_handle, handler)


async def _handle(handler: Callable[..., Any], request: Request, error: Exception) -> Any:
    """Run one of the application's exception handlers, and store or replace its response."""
    exchange: _Exchange | None = request.scope.pop(_PENDING, None)
    if exchange is not None and exchange.carried is not None:
        return exchange.to_response(exchange.carried)
    response = await _call(handler, request, error)
    return response if exchange is None or response is None else await exchange.declined(response)


async def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    bound = functools.partial(fn, *args, **kwargs)
    return await (bound() if is_coroutine_function(fn) else run_in_threadpool(bound))


async def _content_of(request: Request) -> http_requests.Description:
    """Describe a request's body, and leave it as the endpoint would have found it."""
    content_type = request.headers.get("content-type", "")
    kind = http_requests.media_type(content_type)
    try:
        body = await request.body()
    except RuntimeError as error:  # The body has been read, which is fine if it was as a form.
        raise_if_interruption(error)
        with ignoring(RuntimeError):
            if kind in (http_requests.MULTIPART, http_requests.URL_ENCODED):
                return await _of_form(await request.form())
        raise http_requests.already_read() from None

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    if kind == http_requests.MULTIPART:
        with ignoring(Exception):  # The endpoint may never parse it, or do so with other limits.
            async with Request(request.scope, receive).form() as form:
                return await _of_form(form)
    describe = functools.partial(http_requests.of_body, content_type, io.BytesIO(body))
    return describe() if len(body) < _LARGEST_ON_THE_LOOP else await run_in_threadpool(describe)


async def _of_form(form: Any) -> http_requests.Description:
    fields: list[tuple[str, object]] = []
    for name, value in form.multi_items():
        if not isinstance(value, str):
            value = await run_in_threadpool(http_requests.of_file, value.filename, value.file)
        fields.append((name, value))
    return http_requests.unchanged(http_requests.of_form(fields))
