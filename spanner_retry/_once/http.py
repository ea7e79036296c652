"""The rules of an HTTP endpoint that commits exactly once, whatever the framework.

The response is rendered inside the transaction, and stored as the result of an idempotency key. So
it is stored exactly if the endpoint's writes are, and a repeat finds it. A decline that is rolled
back has no commit to ride on, and is stored by a second call with the same key. That call finds a
twin's success if there is one, so all the answers to one key are the same.

The header and the status codes follow the IETF's draft on `Idempotency-Key`.
"""

import hashlib
import inspect
import json
import logging
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal
from http import HTTPStatus
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl

from .._call.context import this_attempt
from .._call.participant import Run
from .._runtime.drivers import Driver
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._storage.encoding import MOST_BYTES, Unfit, hash_of_key
from .._telemetry import logs
from ..errors import (
    AfterCommitError,
    CommitOutcomeUnknown,
    DatabaseUnhealthy,
    KeyReused,
    RetriesExhausted,
    TransactionUsageError,
)
from . import fingerprints, keys
from .keys import KeyRow

HEADER = "Idempotency-Key"
URL_ENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_LONGEST_KEY = 255
_MAY_PASS = 401, 403, 408, 409, 425, 429  # Declines that a repeat may not get, and are not stored.
_NOT_OUR_OPTIONS = "idempotency_key", "idempotency_fingerprint", "join", "read_only"


class Answer(NamedTuple):
    """A response, as it is stored."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes


def _problem(status: int, detail: str) -> Answer:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    headers = [("Content-Type", "application/problem+json")]
    if status >= 500:
        headers.append(("Retry-After", "1"))
    return Answer(status, headers, json.dumps({"type": "about:blank", **body}).encode())


_BAD_KEY = _problem(400, f"Send an {HEADER} header of 1 to {_LONGEST_KEY} characters.")
_REUSED = _problem(422, f"This {HEADER} was used for another request. Use a new key.")
_BUSY = _problem(503, f"This request changed nothing. Send it again with the same {HEADER}.")
_UNKNOWN = _problem(504, f"This request may have succeeded. Send it again with the same {HEADER}.")


def retention_in(options: dict[str, Any]) -> timedelta:
    """Take that option out, and refuse those that make no sense for an endpoint."""
    for name in _NOT_OUR_OPTIONS:
        if options.pop(name, None):
            raise TransactionUsageError(
                f"@idempotent has no option `{name}`. It runs a read-write transaction of its own, "
                f"whose key is the {HEADER} header. Leave it out."
            )
    return keys.retention_of(options.pop("idempotency_retention", None))


class Exchange(ABC):
    """One request. A framework fills in the abstract methods, on its own kind of response."""

    @abstractmethod
    async def call(self, claim: keys.Claim) -> object:
        """Run the endpoint as a transaction, with that participant."""

    @abstractmethod
    def undo_attempt(self) -> None:
        """Forget what the endpoint has done to the framework's objects."""

    @abstractmethod
    def render(self, result: object, txn: Any) -> Any:
        """Turn what the endpoint returned into a finished response."""

    @abstractmethod
    async def render_decline(self, error: Exception) -> Any:
        """The response for the framework's own exception for a 4xx, or `None` for any other."""

    @abstractmethod
    def to_answer(self, response: Any) -> Answer | None:
        """Turn the framework's response into one that can be stored, or `None` if it streams."""

    @abstractmethod
    def to_response(self, answer: Answer) -> Any: ...

    def rolled_back(self, response: Any) -> Any:
        """That response, without any work that was to follow the commit."""
        return response

    def can_store_a_decline(self) -> bool:
        return True

    async def respond(
        self, header: str | None, scope: object, request: object, retention: timedelta
    ) -> Any:
        """Run the endpoint under its key, or replay. `request` is what `describe` gave."""
        scope_hash = _hash_of_scope(scope)
        key = _key_in(header or "")
        if key is None:
            return self.to_response(_BAD_KEY)
        claim = _RequestClaim(self, f"{scope_hash}:{key}", request, retention)
        try:
            return await self._first_or_repeat(claim)
        except KeyReused:
            return self.to_response(_REUSED)
        except (RetriesExhausted, DatabaseUnhealthy):
            return self.to_response(_BUSY)
        except CommitOutcomeUnknown:
            return self.to_response(_UNKNOWN)

    async def _first_or_repeat(self, claim: "_RequestClaim") -> Any:
        """Run the endpoint or replay its answer, and store a decline that was rolled back."""
        try:
            outcome = await self._call(claim)
        except Exception as error:
            raise_if_interruption(error)
            self.undo_attempt()
            response = await self.render_decline(error)
            if response is None:
                raise
            outcome = _Fresh(response, _storable(self.to_answer(response)), is_rolled_back=True)
        if isinstance(outcome, _Fresh) and outcome.is_rolled_back:
            decline = outcome._replace(response=self.rolled_back(outcome.response))
            outcome = decline
            if decline.answer.status >= 400 and decline.is_final and self.can_store_a_decline():
                claim.decline = decline
                outcome = await self._call(claim)
        if isinstance(outcome, Answer):
            headers = [*outcome.headers, ("Idempotent-Replayed", "true")]
            return self.to_response(outcome._replace(headers=headers))
        return outcome.response if isinstance(outcome, _Fresh) else outcome  # A mock's, otherwise.

    async def _call(self, claim: keys.Claim) -> object:
        try:
            return await self.call(claim)
        except AfterCommitError as error:
            message = "a request committed, and then a hook raised %(error_type)s"
            for failure in error.errors:
                logs.log(logging.ERROR, message, failure, with_traceback=True)
            return error.result


class _Fresh(NamedTuple):
    """A response that this request has made. A stored one is just an `Answer`."""

    response: Any
    answer: Answer
    is_rolled_back: bool

    @property
    def is_final(self) -> bool:
        """Whether a repeat is to get it too."""
        return self.answer.status < 500 and self.answer.status not in _MAY_PASS


class _RequestClaim(keys.Claim):
    """The key of one request. Its result is the rendered response."""

    most_bytes = 2 * MOST_BYTES  # A body is stored in Base64.
    answers_declines = True

    def __init__(self, exchange: Exchange, key: str, request: object, retention: timedelta) -> None:
        super().__init__(key, lambda: fingerprints.of_value(request), retention, _RequestClaim)
        # No text has that first byte, so no key of `run_once` can meet one of these.
        self.key_hash = hashlib.sha256(b"\xff" + self.key_hash.encode()).hexdigest()
        self.decline: _Fresh | None = None  # Once it is set, the endpoint is not run again.
        self._exchange = exchange

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the endpoint, so that its response is rendered inside the transaction."""

        def respond(txn: Any) -> _Fresh:
            self._exchange.undo_attempt()
            return self.decline or self._rendered(run(txn), txn)

        async def respond_async(txn: Any) -> _Fresh:
            self._exchange.undo_attempt()
            if self.decline is not None:
                return self.decline
            result = run(txn)
            return self._rendered(await result if inspect.isawaitable(result) else result, txn)

        return super().around(respond_async if driver.asynchronous else respond, driver)

    def to_store(self, result: _Fresh) -> object:
        return result.answer._asdict() if result.is_final else keys.NOTHING

    def result_in(self, row: KeyRow, fail: Callable[[Exception], Exception], if_reused: str) -> Any:
        return Answer(**super().result_in(row, fail, if_reused))

    def _rendered(self, result: object, txn: Any) -> _Fresh:
        attempt = this_attempt().attempt
        attempt.raise_if_cannot_commit()
        response = self._exchange.render(result, txn)
        answer = _storable(self._exchange.to_answer(response))
        if answer.status >= 500:
            attempt.ask_for_rollback(True)
        return _Fresh(response, answer, attempt.wants_rollback)


def _storable(answer: Answer | None) -> Answer:
    """Return an answer without its cookies, which may hold a session, or refuse it."""
    if answer is None or len(answer.body) > MOST_BYTES:
        raise TransactionUsageError(
            "An @idempotent endpoint's response must be stored, so it cannot stream or be over "
            "1 MiB. Nothing was committed. Return an id or a link, and serve the content elsewhere."
        )
    headers = [(name, value) for name, value in answer.headers if name.lower() != "set-cookie"]
    return Answer(int(answer.status), headers, answer.body)


def _key_in(header: str) -> str | None:
    key = header.strip()
    if len(key) >= 2 and key[0] == key[-1] == '"':
        key = re.sub(r'\\(["\\])', r"\1", key[1:-1])
    return key if key.strip() and len(key) <= _LONGEST_KEY else None


def _hash_of_scope(scope: object) -> str:
    """Hash the scope, to go in front of the client's key.

    It has a fixed length, so no scope and key can be cut differently to give another pair.
    """
    try:
        return hash_of_key(scope, "The scope of an @idempotent endpoint")
    except TypeError as error:
        raise_if_interruption(error)
        raise TransactionUsageError(
            f"{error}. Nothing was sent. Refuse a caller who is not known before this point, and "
            "give the id of one who is."
        ) from None


# What makes two requests the same.


def describe(method: str, path: str, query: str, content: object) -> object:
    """Build what must be equal in a repeat. `content` is what `of_body` or `of_form` gave."""
    return method, path, _of_query(query), content


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def of_body(content_type: str, body: bytes) -> object:
    kind = media_type(content_type)
    if kind == URL_ENCODED:
        return _of_query(body.decode(errors="surrogateescape"))
    if not kind or kind.endswith(("/json", "+json")):
        with ignoring(ValueError, ArithmeticError, RecursionError, Unfit):
            return of_json(json.loads(body, parse_float=Decimal, parse_int=Decimal))
    return hashlib.sha256(body).digest()


def of_json(parsed: object) -> object:
    return fingerprints.digest_of(fingerprints.of_value(parsed), lambda: None).by_name


def of_form(fields: Iterable[tuple[str, object]]) -> object:
    """Describe a form, where order counts only within a name. A file is what `of_file` gave."""
    by_name = defaultdict(list)
    for name, value in fields:
        by_name[name].append(value)
    return by_name


def of_file(name: str | None, file: IO[bytes]) -> object:
    digest, position = hashlib.sha256(), file.tell()
    file.seek(0)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    file.seek(position)
    return name, digest.digest()


def _of_query(text: str) -> object:
    return of_form(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))
