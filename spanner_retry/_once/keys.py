"""Running a callback, or a joined function, unless its key has been used.

The key is read and written in the user's own transaction, so it is stored exactly if their work is.
"""

import hashlib
import inspect
import weakref
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from google.api_core import exceptions as api

from .._client import Sender, single_use
from .._core.context import AttemptContext, current, this_attempt
from .._core.own_requests import resend_until_answered
from .._core.participant import Participant, Run
from .._rules import encoding
from .._rules.attempt import Attempt
from .._rules.schedule import Schedule
from .._rules.tables import Insert
from .._runtime import checks
from .._runtime.drivers import Driver, discard
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._runtime.jobs import Event, run_to_end
from .._telemetry import Telemetry
from ..errors import KeyReused, RetriesExhausted, TransactionUsageError
from .fingerprints import Request, digest_of
from .settling import Marker
from .tables import KEYS, KeyRow

DEFAULT_RETENTION = timedelta(days=7)
_LONGEST_RETENTION = timedelta(days=36_500)
_NEW = object()


def retention_of(given: object) -> timedelta:
    if given is None:
        return DEFAULT_RETENTION
    seconds = checks.seconds("idempotency_retention", given)
    if seconds > _LONGEST_RETENTION.total_seconds():
        raise ValueError(f"idempotency_retention must be at most 100 years, not {given!r}")
    return timedelta(seconds=seconds)


def _hash_of(key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | UUID | int) or not str(key).strip():
        shown = "blank" if isinstance(key, str) else f"a {type(key).__name__}"
        raise TransactionUsageError(
            f"An idempotency key must be a str, a UUID or an int, and this one is {shown}. Nothing "
            "was sent. If a request has no key, refuse it, or run it with run_with_retry."
        )
    return hashlib.sha256(str(key).encode(errors="surrogatepass")).hexdigest()


def _refusal(unfit: encoding.Unfit) -> TransactionUsageError:
    return TransactionUsageError(f"{unfit.problem}. Nothing was sent. {unfit.fix}.")


class _Keys(Participant):
    """The keys that one attempt uses, for its callback and the functions that join it, by hash."""

    lasts_one_attempt = True

    def __init__(self, context: AttemptContext) -> None:
        self.found: dict[str, KeyRow] = {}
        self.new: dict[str, KeyRow] = {}
        # The first function that used each key, and an event that is set once it has ended.
        self.first_uses: dict[str, tuple[weakref.ref[AttemptContext], Event]] = {}
        self._sender, self._lease = context.sender, context.lease

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        return [Insert(KEYS.name, KeyRow._fields, list(self.new.values()))] if self.new else []

    async def commit_refused(self, attempt: Attempt) -> None:
        """Any refusal may come from a duplicate, which can fail on the user's own rows first."""
        if not self.new or self._lease is None or (error := attempt.error) is None:
            return
        collided = isinstance(error, api.AlreadyExists)  # If we cannot look, the next attempt will.
        with ignoring(api.GoogleAPICallError):
            collided = await resend_until_answered(
                self._any_is_taken,
                self._sender,
                self._lease,
                lambda: attempt.schedule.deadline,
                "settle",
            )
        if collided:
            attempt.retry_because("key_collision", "commit", error)

    async def _any_is_taken(self, session: str) -> bool:
        schedule = self._sender.schedule
        until = schedule.now() + schedule.remaining / 2  # One that hangs leaves time for another.
        rows, _ = await single_use.read_strongly(
            self._sender, session, KEYS.name, ["key_hash"], self.new, until
        )
        return bool(rows)


class Claim(Participant):
    """A key, and the request that it is claimed for."""

    def __init__(self, key: object, request: Callable[[], Request], retention: timedelta) -> None:
        self._key_hash = _hash_of(key)
        self._retention = retention
        try:
            self._request = request()
        except encoding.Unfit as unfit:
            raise _refusal(unfit) from None

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        self._take_fingerprint(sender.schedule)

    def run_joined(self, run: Run, driver: Driver, txn: Any) -> Any:
        """For a function that joins a call which is under way."""
        attempt = this_attempt().attempt
        try:
            self._take_fingerprint(attempt.schedule)
        except RetriesExhausted as error:
            attempt.fail(error)
            raise
        return self.around(run, driver)(txn)

    def around(self, run: Run, driver: Driver) -> Run:
        def once(txn: Any) -> Any:
            if (earlier := run_to_end(self._earlier_result(driver))) is not _NEW:
                return earlier
            try:
                return self._keep(run(txn))
            finally:
                self._let_others_in()

        async def once_async(txn: Any) -> Any:
            if (earlier := await self._earlier_result(driver)) is not _NEW:
                return earlier
            try:
                result = run(txn)
                return self._keep(await result if inspect.isawaitable(result) else result)
            finally:
                self._let_others_in()

        return once_async if driver.asynchronous else once

    def _take_fingerprint(self, schedule: Schedule) -> None:
        try:
            self._fingerprint = digest_of(self._request, schedule.check_deadline)
        except encoding.Unfit as unfit:
            raise _refusal(unfit) from None

    async def _earlier_result(self, driver: Driver) -> object:
        context = this_attempt()
        attempt, keys = context.attempt, context.participant(_Keys, context)
        mine = weakref.ref(context), Event()
        user, ended = first_use = keys.first_uses.setdefault(self._key_hash, mine)
        if first_use is mine:
            try:
                row = await context.transaction.read_row(KEYS.name, KeyRow._fields, self._key_hash)
                if row is None:
                    return _NEW
                keys.found[self._key_hash] = KeyRow(*row)
            except BaseException:
                ended.set()
                raise
            ended.set()
        elif user() in context.enclosing and not ended.is_set:
            raise attempt.misuse(
                "A function used an idempotency key that its own caller is still using",
                "Give each its own key",
            )
        else:
            await driver.wait(ended, attempt.schedule.remaining)
        return self._duplicate(context, keys)

    def _duplicate(self, context: AttemptContext, keys: _Keys) -> object:
        attempt = context.attempt
        stored = keys.found.get(self._key_hash)
        if (row := stored or keys.new.get(self._key_hash)) is None:
            attempt.check_may_send()
            raise attempt.misuse(
                "An earlier function with this idempotency key failed in this transaction",
                "Let its error end the transaction",
            )
        if not KEYS.can_read(row.format_version):
            raise attempt.fail(_unreadable("is in a newer format. Upgrade spanner-retry"))
        if row.fingerprint != self._fingerprint:
            raise attempt.fail(KeyReused(_REUSED if stored else _REUSED_AT_ONCE))
        try:
            result = encoding.decode(row.result)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise_if_interruption(error)
            raise attempt.fail(_unreadable("cannot be decoded. Repair its row")) from error
        if context.function is None:
            attempt.found_to_be_a_duplicate()
        context.telemetry.duplicate_found()
        return result

    def _keep(self, result: Any) -> Any:
        context = this_attempt()
        attempt = context.attempt
        attempt.raise_if_cannot_commit()  # What a callback returns after an abort does not count.
        if attempt.wants_rollback:
            return result
        try:
            text = encoding.encode(result, "result")
        except encoding.Unfit as unfit:
            discard(result)
            problem = f"A duplicate call could not be given this result: {unfit.problem}"
            raise attempt.misuse(problem, unfit.fix) from None
        expires = datetime.now(UTC) + self._retention
        row = KeyRow(self._key_hash, KEYS.plain_format, self._fingerprint, text, expires)
        context.participant(Marker, context)
        context.participant(_Keys, context).new[self._key_hash] = row
        return result

    def _let_others_in(self) -> None:
        context = current.get()  # An abandoned task is closed in someone else's context, or none.
        keys = context and context.participants.get(_Keys)
        if isinstance(keys, _Keys) and self._key_hash in keys.first_uses:
            keys.first_uses[self._key_hash][1].set()


_REUSED = (
    "An earlier call with this idempotency key did commit, with other arguments or another "
    "function. This call committed nothing. Use a new key for a new request."
)
_REUSED_AT_ONCE = (
    "This transaction used one idempotency key twice, with other arguments or another function. "
    "Nothing was committed. Give each request its own key."
)


def _unreadable(why: str) -> TransactionUsageError:
    return TransactionUsageError(
        "An earlier call with this idempotency key did commit, and this one committed nothing. "
        f"The stored result {why}."
    )
