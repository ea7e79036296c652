"""Running a callback, or a joined function, unless its key has been used.

The key is read and written in the user's own transaction, so it is stored exactly if their work is.

An attempt first reads the key. If it is there, the stored result is returned and nothing is
committed. If not, the function runs, and its result is inserted with the Commit. Of two calls with
one key, only one insert can succeed. The other call is aborted or refused, looks again, and finds
that result.
"""

from __future__ import annotations

import inspect
import json
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from google.api_core import exceptions as api

from .._core.client import Sender, own_rows
from .._core.client.sessions import SessionLease, resend_until_answered
from .._core.context import AttemptContext, current, this_attempt
from .._core.options import Callback
from .._core.overrides import OVERRIDES
from .._core.participant import AttemptParticipant, Participant, Run
from .._core.runtime import checks
from .._core.runtime.drivers import Driver, Event, discard, run_to_end
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.state.attempt import Attempt
from .._core.state.schedule import Schedule
from .._core.telemetry.report import Telemetry
from .._stored.annotations import RETURN, AnnotationMismatch, annotation_of
from .._stored.decoding import Decoder
from .._stored.encoding import MOST_BYTES, Encoder, Unfit, hash_of_key
from .._stored.old_formats import name_in_old_fingerprint
from .._stored.tables import Column, Expiry, our_table
from ..errors import KeyReused, RetriesExhausted, TransactionUsageError
from ._fingerprints import Request, digest_of, of_call, of_value
from ._settling import Marker

DEFAULT_RETENTION = timedelta(days=7)
_LONGEST_RETENTION = timedelta(days=36_500)
_NEW = object()
_FORMAT = 4  # New keys are written in this format. `old_formats` explains the earlier ones.


def retention_of(given: object) -> timedelta:
    """Check the option `idempotency_retention`, and return it or its default."""
    if given is None:
        return DEFAULT_RETENTION
    seconds = checks.seconds("idempotency_retention", given)
    if seconds > _LONGEST_RETENTION.total_seconds():
        raise ValueError(f"idempotency_retention must be at most 100 years, not {given!r}")
    return timedelta(seconds=seconds)


def hash_or_refuse(key: object, what: str, fix: str) -> str:
    """Hash a key or a scope, or raise `TransactionUsageError` if it is blank or of a wrong type."""
    try:
        return hash_of_key(key, what)
    except TypeError as error:
        raise_if_interruption(error)
        raise _refusal(Unfit(str(error), fix)) from None


def _refusal(unfit: Unfit) -> TransactionUsageError:
    return TransactionUsageError(f"{unfit.problem}. Nothing was sent. {unfit.fix}.")


class _Keys(AttemptParticipant):
    """The keys, by hash, that one attempt uses for its callback and for joined functions."""

    def __init__(self, context: AttemptContext) -> None:
        self.found: dict[str, KeyRow] = {}
        self.absent: dict[str, Claim] = {}  # The keys that the attempt read and did not find.
        self.new: dict[str, KeyRow] = {}
        self.of_the_call = ""  # The callback's own key. Any others belong to joined functions.
        # The first function that used each key, and an event that is set once it has ended.
        self.first_uses: dict[str, tuple[weakref.ref[AttemptContext], Event]] = {}
        self._lease, self._telemetry = context.lease, context.telemetry
        context.attempt.expect_own_rows()

    def rows_to_commit(self, attempt: Attempt) -> list[own_rows.Insert]:
        rows = [row for key, row in self.new.items() if self.absent[key].is_to_store(attempt)]
        return [own_rows.Insert(KEYS.name, KeyRow._fields, rows)] if rows else []

    async def attempt_declined(self, attempt: Attempt) -> None:
        """Read the keys again before the call fails, in case a concurrent call has committed one.

        Such a call may be the cause of the failure. An attempt can lose its locks without notice,
        and then read the other call's writes. Its Commit can also fail on the user's own rows,
        before it gets to ours.
        """
        if not self.absent or self._lease is None:
            return
        was_refused = attempt.commit_sent_at is not None
        try:
            taken = [key for [key] in await self._read(self._lease, ["key_hash"], self.absent)]
            if not was_refused and self.of_the_call in taken:
                await self._take_stored_result(self._lease, attempt)
        except Exception as error:
            raise_if_interruption(error)
            if attempt.fatal is not None:
                return
            if not (was_refused and isinstance(attempt.error, api.AlreadyExists)):
                self._could_not_look(attempt, error)
                return
            taken = list(self.absent)  # The next attempt will read the keys again.
        if taken and not attempt.is_duplicate:
            cause = api.AlreadyExists("A key was taken") if attempt.error is None else attempt.error
            attempt.retry_because("key_collision", "commit" if was_refused else "callback", cause)

    async def _take_stored_result(self, lease: SessionLease, attempt: Attempt) -> None:
        """End the call with the result that a concurrent call has stored under its key."""
        claim = self.absent[self.of_the_call]
        for row in await self._read(lease, KeyRow._fields, [claim.key_hash]):
            attempt.answer_as_a_duplicate(claim.result_in(KeyRow(*row), attempt.give_up, _REUSED))
            self._telemetry.duplicate_found()

    def _could_not_look(self, attempt: Attempt, error: Exception) -> None:
        """Tell the caller, or else the log, that the search for a duplicate failed."""
        if attempt.error is None:
            self._telemetry.log_failure(error)
            return
        with ignoring(AttributeError):  # A frozen exception takes no note.
            attempt.error.add_note(_COULD_NOT_LOOK)

    async def _read(
        self, lease: SessionLease, columns: Sequence[str], keys: Iterable[str]
    ) -> list[Any]:
        """Read rows of keys outside the transaction, resending until the call's time is up."""
        now, limit = lease.sender.schedule.now, lease.sender.schedule.limit

        async def read(outside: own_rows.Outside) -> list[Any]:
            until = (now() + limit) / 2  # A read that hangs must leave time for another.
            return (await outside._replace(until=until).read(KEYS.name, columns, keys))[0]

        return await resend_until_answered(read, lease, lambda: limit, "settle")


class Claim(Participant):
    """One idempotency key, with the request that wants to use it."""

    most_bytes = MOST_BYTES  # The limit on the size of the stored result.
    is_reported = True  # Whether the call has spans, metrics and log records.

    def __init__(
        self, key: object, request: Callable[[], Request], retention: timedelta, fn: Any
    ) -> None:
        self._annotation = annotation_of(fn, RETURN)
        self.key_hash = hash_or_refuse(key, "An idempotency key", _IF_THERE_IS_NO_KEY)
        self._retention = retention
        self._unfit: Unfit | None = None
        try:
            self._request = request()
        except Unfit as unfit:
            raise _refusal(unfit) from None

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._take_fingerprint(sender.schedule)

    def run_joined(self, run: Run, driver: Driver, txn: Any) -> Any:
        """Run a function that joins a call under way, unless the function's key has been used."""
        attempt = this_attempt().attempt
        try:
            self._take_fingerprint(attempt.schedule)
        except RetriesExhausted as error:
            attempt.fail(error)
            raise
        return self.around(run, driver)(txn)

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the function, so that it runs only if its key is new."""

        def once(txn: Any) -> Any:
            earlier = run_to_end(self._earlier_result(driver))
            if earlier is not _NEW:
                return earlier
            try:
                return self._keep(self.finish(run(txn), txn))
            finally:
                self._let_others_in()

        async def once_async(txn: Any) -> Any:
            earlier = await self._earlier_result(driver)
            if earlier is not _NEW:
                return earlier
            try:
                result = run(txn)
                result = await result if inspect.isawaitable(result) else result
                return self._keep(self.finish(result, txn))
            finally:
                self._let_others_in()

        return once_async if driver.asynchronous else once

    def finish(self, result: Any, txn: Any) -> Any:
        """Turn what the function returned into the call's result, inside the transaction."""
        return result

    def to_store(self, result: Any) -> object:
        """Return the value to store, which is what a duplicate call will get."""
        return result

    def is_to_store(self, attempt: Attempt) -> bool:
        """Tell whether the attempt's Commit should store the key. If not, the key stays free."""
        return True

    def older_request(self) -> Request:
        """Return the request as keys before format 4 described it."""
        return self._request

    def result_in(self, row: KeyRow, fail: Callable[[Exception], Exception], if_reused: str) -> Any:
        """Rebuild the result in a key's row, or raise if the row is for another request."""
        if not KEYS.can_read(row.format_version):
            raise fail(_unreadable("is in a newer format. Upgrade spanner-retry"))
        if row.fingerprint != self._fingerprint_in(int(row.format_version)):
            raise fail(KeyReused(if_reused))
        try:
            return Decoder().decode(json.loads(row.result), self._annotation)
        except AnnotationMismatch as mismatch:
            fix = mismatch.fix or "Undo that change to the class, or give a new field a default"
            raise fail(_unreadable(f"{mismatch}. {fix}")) from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise_if_interruption(error)
            raise fail(_unreadable("cannot be decoded. Repair its row")) from error

    def _take_fingerprint(self, schedule: Schedule) -> None:
        self._check_deadline = schedule.check_deadline
        try:
            self._fingerprint = digest_of(self._request, schedule.check_deadline)
        except Unfit as unfit:
            # The request may repeat an older key. It is refused now only if no format can hold it.
            self._unfit = unfit
            self._fingerprint_in(_FORMAT - 1)

    def _fingerprint_in(self, version: int) -> str:
        """Return the request's fingerprint in the given format of keys."""
        if version == _FORMAT:
            if self._unfit is not None:
                raise this_attempt().attempt.misuse(self._unfit.problem, self._unfit.fix)
            return self._fingerprint
        try:
            request = self.older_request()
            name = name_in_old_fingerprint(version, request.name or "", request.full_name)
            request = request._replace(full_name=name)
            return digest_of(request, self._check_deadline, with_attributes=False)
        except Unfit as unfit:
            raise _refusal(unfit) from None

    async def _earlier_result(self, driver: Driver) -> object:
        """Return the key's stored result, or `_NEW`.

        Of the functions that use one key in one attempt, the first reads it and the rest wait.
        """
        context = this_attempt()
        attempt, keys = context.attempt, context.participant(_Keys, context)
        mine = weakref.ref(context), Event()
        user, ended = first_use = keys.first_uses.setdefault(self.key_hash, mine)
        if first_use is mine:
            try:
                row = await context.transaction.read_row(KEYS.name, KeyRow._fields, self.key_hash)
                if row is None:
                    self._fingerprint_in(_FORMAT)  # This refuses what only an old key could hold.
                    keys.absent[self.key_hash] = self
                    if context.function is None:
                        keys.of_the_call = self.key_hash
                    return _NEW
                keys.found[self.key_hash] = KeyRow(*row)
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
        """Return the result from the row that this attempt has found, or is about to write."""
        attempt = context.attempt
        stored = keys.found.get(self.key_hash)
        row = stored or keys.new.get(self.key_hash)
        if row is None:
            attempt.check_may_send()
            raise attempt.misuse(
                "An earlier function with this idempotency key failed in this transaction",
                "Let its error end the transaction",
            )
        result = self.result_in(row, attempt.fail, _REUSED if stored else _REUSED_AT_ONCE)
        if context.function is None:
            attempt.found_to_be_a_duplicate()
        context.telemetry.duplicate_found()
        return result

    def _keep(self, result: Any) -> Any:
        """Encode the result, and add its row to the attempt's Commit."""
        context = this_attempt()
        attempt = context.attempt
        attempt.raise_if_cannot_commit()  # What a callback returns after an abort does not count.
        if attempt.wants_rollback:
            return result
        try:
            encoder = Encoder("result", self.most_bytes)
            text = encoder.text_of(encoder.encode(self.to_store(result), self._annotation))
        except Unfit as unfit:
            discard(result)
            problem = f"A duplicate call could not be given this result: {unfit.problem}"
            raise attempt.misuse(problem, unfit.fix) from None
        expires = OVERRIDES.utc_now() + self._retention
        row = KeyRow(self.key_hash, _FORMAT, self._fingerprint, text, expires)
        context.participant(Marker, context)
        context.participant(_Keys, context).new[self.key_hash] = row
        return result

    def _let_others_in(self) -> None:
        """Wake the other functions of this attempt that wait to use the key."""
        context = current.get()  # An abandoned task is closed in someone else's context, or none.
        keys = None if context is None else context.participants.find(_Keys)
        if keys is not None and self.key_hash in keys.first_uses:
            keys.first_uses[self.key_hash][1].set()


class Keying:
    """The options of a decorator that give each call its key."""

    def __init__(self, key: Any, fingerprint: Any, retention: object) -> None:
        if not callable(key) or not (fingerprint is None or callable(fingerprint)):
            raise TransactionUsageError(
                "On @transactional, idempotency_key must be given as a function of the call's "
                'arguments, as in `lambda order_id: f"pay:{order_id}"`. So must an '
                "idempotency_fingerprint, if there is one."
            )
        self._key, self._fingerprint, self._retention = key, fingerprint, retention_of(retention)

    def claim(self, call: Callback) -> Claim:
        """Make the claim for one call of a decorated function."""

        def request() -> Request:
            if self._fingerprint is not None:
                return of_value(self._fingerprint(*call.args, **call.kwargs))
            return of_call(call)

        return Claim(self._key(*call.args, **call.kwargs), request, self._retention, call.given)


_IF_THERE_IS_NO_KEY = "If a request has no key, refuse it, or run it with run_with_retry"
_REUSED = (
    "An earlier call with this idempotency key did commit, with other arguments or another "
    "function. This call committed nothing. Use a new key for a new request."
)
_REUSED_AT_ONCE = (
    "This transaction used one idempotency key twice, with other arguments or another function. "
    "Nothing was committed. Give each request its own key."
)
_COULD_NOT_LOOK = (
    "spanner_retry: this call committed nothing, but could not find out whether another with its "
    "idempotency key had, which would explain this error. Call again with the same key to be sure."
)


def _unreadable(why: str) -> TransactionUsageError:
    return TransactionUsageError(
        "An earlier call with this idempotency key did commit, and this one committed nothing. "
        f"The stored result {why}."
    )


# The table of keys. This is a stored format: see docs/reference/tables.md.


KEYS = our_table(
    "spanner_retry_keys",
    Column("key_hash", "text", 64),
    Column("fingerprint", "text", 64),
    Column("result", "text"),
    Column("expires_at", "timestamp"),
    Column("written_at", "commit timestamp"),
    latest_format=_FORMAT,
    expiry=Expiry("expires_at", 0),
)


class KeyRow(NamedTuple):
    """A row of `KEYS`."""

    key_hash: str
    format_version: int
    fingerprint: str
    result: str
    expires_at: Any
    written_at: Any = own_rows.COMMIT_TIMESTAMP
