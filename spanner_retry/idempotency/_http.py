"""The rules of an HTTP endpoint that commits exactly once, whatever the framework.

The response is rendered inside the transaction, and stored as the result of an idempotency key. So
it is stored exactly if the endpoint's writes are, and a repeat finds it.

An exception of the endpoint's goes on to the framework, which handles it as it always would. If the
response is a decline, it has no commit to ride on, and is stored by a second call with the same
key. That call finds a concurrent request's success if there is one, so one key has one answer.

The header and the status codes follow the IETF's draft on `Idempotency-Key`.
"""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from http import HTTPStatus
from typing import Any, NamedTuple

from .. import errors
from .._core.context import this_attempt
from .._core.participant import Run
from .._core.runtime.drivers import Driver
from .._core.runtime.interruptions import raise_if_interruption
from .._core.state.attempt import Attempt
from .._core.state.failures import is_ours
from .._core.telemetry import logs
from .._stored.encoding import MOST_BYTES
from .._stored.old_formats import complete_old_answer
from . import _fingerprints as fingerprints
from ._http_requests import Description
from ._keys import Claim, KeyRow, hash_or_refuse, retention_of

HEADER = "Idempotency-Key"
_LONGEST_KEY = 255
_MAY_PASS = 401, 403, 408, 409, 425, 429  # These declines can be temporary, so they are not stored.
_NEVER_STORED = "set-cookie", "authorization", "proxy-authorization"
_IF_UNKNOWN = "Refuse a caller who is not known before this point, and give the id of one who is"
_NOT_OUR_OPTIONS = "idempotency_key", "idempotency_fingerprint", "join", "read_only"


class Answer(NamedTuple):
    """A response, as it is stored. Rows before format 4 have only the first three fields."""

    status: int
    headers: list[tuple[str, str]]  # These are only the headers that the endpoint added.
    body: bytes
    was_raised: bool
    # The names of the dependencies' headers that the response lacked. `None` if that is not known.
    hides: list[str] | None = None


class _Fresh(NamedTuple):
    """A response that this request has made, as opposed to a stored `Answer`."""

    response: Any
    answer: Answer
    is_rolled_back: bool


def _problem(status: int, detail: str) -> Answer:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    headers = [("Content-Type", "application/problem+json")]
    if status >= 500:
        headers.append(("Retry-After", "1"))
    return Answer(status, headers, json.dumps({"type": "about:blank", **body}).encode(), True)


BAD_KEY = _problem(400, f"Send an {HEADER} header of 1 to {_LONGEST_KEY} characters.")
_REUSED = _problem(422, f"This {HEADER} was used for another request. Use a new key.")
_BUSY = _problem(503, f"This request changed nothing. Send it again with the same {HEADER}.")
_UNKNOWN = _problem(504, f"This request may have succeeded. Send it again with the same {HEADER}.")


def retention_in(options: Any) -> timedelta:
    """Remove and return `idempotency_retention`, and refuse options that no endpoint can use."""
    for name in _NOT_OUR_OPTIONS:
        if options.pop(name, None):
            raise errors.TransactionUsageError(
                f"@idempotent has no option `{name}`. It runs a read-write transaction of its own, "
                f"whose key is the {HEADER} header. Leave it out."
            )
    return retention_of(options.pop("idempotency_retention", None))


class Exchange(ABC):
    """One request and its response. Each framework implements the abstract methods."""

    @abstractmethod
    async def describe(self) -> Description:
        """Describe the parts of this request that must be equal in a repeat."""

    @abstractmethod
    async def call(self, claim: Claim) -> object:
        """Run the endpoint as a transaction, under the claim's key."""

    @abstractmethod
    def render(self, result: object, txn: Any) -> Any:
        """Turn what the endpoint returned into a finished response."""

    @abstractmethod
    def is_a_decline(self, error: BaseException) -> bool:
        """Tell whether the framework turns an error into a 4xx response, and does not report it."""

    @abstractmethod
    async def pass_on(self, error: Exception) -> Any:
        """Hand the endpoint's error to the framework, and have its response go to `declined`."""

    @abstractmethod
    def to_answer(self, response: Any) -> Answer | None:
        """Turn the framework's response into one that can be stored, or `None` if it streams."""

    @abstractmethod
    def to_response(self, answer: Answer) -> Any:
        """Turn a stored answer into the framework's kind of response."""

    def deliver(self, answer: Answer) -> Any:
        """End the request with a stored answer, or with one of our own problem responses."""
        return self.to_response(answer)

    def rolled_back(self, response: Any) -> None:
        """Drop any work that was to follow the commit."""

    def can_store_a_decline(self) -> bool:
        """Tell whether a second transaction can run now, to store a decline."""
        return True

    async def respond(self, header: str | None, scope: object, retention: timedelta) -> Any:
        """Run the endpoint under its key, or replay its response."""
        # The hash has a fixed length, so no other scope and key can give the same text.
        scope_hash = hash_or_refuse(scope, "The scope of an @idempotent endpoint", _IF_UNKNOWN)
        key = _key_in(header or "")
        if key is None:
            return self.deliver(BAD_KEY)
        self._claim = _RequestClaim(self, f"{scope_hash}:{key}", await self.describe(), retention)
        try:
            outcome = await self._call()
        except Exception as error:
            raise_if_interruption(error)
            if is_ours(error):
                raise
            return await self.pass_on(error)
        if isinstance(outcome, _Fresh) and outcome.is_rolled_back:
            self.rolled_back(outcome.response)
            outcome = await self._store(outcome)
        if isinstance(outcome, Answer):
            return self.deliver(outcome)
        return outcome.response if isinstance(outcome, _Fresh) else outcome  # Or a mock's result.

    async def declined(self, response: Any) -> Any:
        """Store the response that the framework made of an error, and return the one to send."""
        if not _is_a_lasting_decline(response.status_code):
            return response
        answer = _storable(self.to_answer(response))._replace(was_raised=True)
        outcome = await self._store(_Fresh(response, answer, is_rolled_back=True))
        return self.to_response(outcome) if isinstance(outcome, Answer) else response

    async def _store(self, rolled_back: _Fresh) -> object:
        """Store a lasting decline by a second call, which may find a success to send instead."""
        if not (_is_a_lasting_decline(rolled_back.answer.status) and self.can_store_a_decline()):
            return rolled_back
        self._claim.decline, self._claim.is_reported = rolled_back, False
        return await self._call()

    async def _call(self) -> object:
        """Run the transaction, and turn each of our own errors into an answer."""
        try:
            return await self.call(self._claim)
        except errors.KeyReused:
            return _REUSED
        except (errors.RetriesExhausted, errors.DatabaseUnhealthy):
            return _BUSY
        except errors.CommitOutcomeUnknown:
            return _UNKNOWN
        except errors.AfterCommitError as error:
            message = "a request committed, and then a hook raised %(error_type)s"
            for failure in error.errors:
                logs.log(logging.ERROR, message, failure, with_traceback=True)
            return error.result


class _RequestClaim(Claim):
    """The key of one request. Its result is the rendered response."""

    most_bytes = 2 * MOST_BYTES  # A body is stored in Base64.
    handles_rollback = True

    def __init__(
        self, exchange: Exchange, key: str, request: Description, retention: timedelta
    ) -> None:
        super().__init__(key, lambda: fingerprints.of_value(request.now), retention, _RequestClaim)
        # No text has that first byte, so no key of `run_once` can meet one of these.
        self.key_hash = hashlib.sha256(b"\xff" + self.key_hash.encode()).hexdigest()
        self.decline: _Fresh | None = None  # When set, it is stored and the endpoint is not run.
        self._exchange = exchange
        self._description = request

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the endpoint, so that it is skipped when only a decline is to be stored."""
        return super().around(lambda txn: self.decline or run(txn), driver)

    async def attempt_declined(self, attempt: Attempt) -> None:
        """Tell the telemetry that an error which becomes a 4xx response is no failure."""
        error = attempt.error
        if error is not None and not is_ours(error) and self._exchange.is_a_decline(error):
            self._telemetry.declined(error)

    def to_store(self, result: _Fresh) -> object:
        return result.answer._asdict()

    def is_to_store(self, attempt: Attempt) -> bool:
        """Leave the key free after a temporary decline, unless other work commits with it."""
        has_work = attempt.has_written or attempt.hooks or attempt.stored_hooks
        return bool(has_work) or attempt.result.answer.status not in _MAY_PASS

    def older_request(self) -> fingerprints.Request:
        return fingerprints.of_value(self._description.before())

    def result_in(self, row: KeyRow, fail: Callable[[Exception], Exception], if_reused: str) -> Any:
        answer = Answer(**complete_old_answer(super().result_in(row, fail, if_reused)))
        headers = [*_without_secrets(answer.headers), ("Idempotent-Replayed", "true")]
        return answer._replace(headers=headers)

    def finish(self, result: object, txn: Any) -> _Fresh:
        """Render the response inside the transaction. A server error rolls the work back."""
        if self.decline is not None:
            return self.decline
        attempt = this_attempt().attempt
        attempt.raise_if_cannot_commit()
        response = self._exchange.render(result, txn)
        answer = _storable(self._exchange.to_answer(response))
        if answer.status >= 500:
            attempt.ask_for_rollback(True)
        return _Fresh(response, answer, attempt.wants_rollback)


def _is_a_lasting_decline(status: int) -> bool:
    return 400 <= status < 500 and status not in _MAY_PASS


def _storable(answer: Answer | None) -> Answer:
    """Return an answer without its secrets, or refuse one that a repeat could not be given."""
    if answer is None or len(answer.body) > MOST_BYTES:
        raise errors.TransactionUsageError(
            "An @idempotent endpoint's response must be stored, so it cannot stream or be over "
            "1 MiB. Nothing was committed. Return an id or a link, and serve the content elsewhere."
        )
    if "content-encoding" in [name.lower() for name, _ in answer.headers]:
        raise errors.TransactionUsageError(
            "An @idempotent endpoint's response has a Content-Encoding, which a repeat may not "
            "accept. Nothing was committed. Put @gzip_page above @idempotent, or compress in a "
            "middleware."
        )
    return answer._replace(status=int(answer.status), headers=_without_secrets(answer.headers))


def _without_secrets(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _NEVER_STORED]


def _key_in(header: str) -> str | None:
    """Return the key in a header's value, quoted or bare, or `None` if it is not valid."""
    key = header.strip()
    if len(key) >= 2 and key[0] == key[-1] == '"':
        key = re.sub(r'\\(["\\])', r"\1", key[1:-1])
    return key if key.strip() and len(key) <= _LONGEST_KEY else None
