"""Running a callback, or a joined function, unless its key has been used.

The key is read and written in the user's own transaction, so it is stored exactly if their work is.
"""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from .._engine.context import AttemptContext, current
from .._engine.seam import Run
from .._rules import encoding
from .._rules.tables import FORMAT_VERSION, KeyRow
from .._runtime import checks
from .._runtime.drivers import Driver, discard
from .._runtime.interruptions import raise_if_interruption
from .._runtime.jobs import Event, run_to_end
from ..errors import KeyReused, TransactionUsageError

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


def claim(key: object, fingerprint: Callable[[], str], retention: timedelta) -> "Claim":
    if isinstance(key, bool) or not isinstance(key, str | UUID | int) or not str(key).strip():
        shown = "blank" if isinstance(key, str) else f"a {type(key).__name__}"
        raise TransactionUsageError(
            f"An idempotency key must be a str, a UUID or an int, and this one is {shown}. Nothing "
            "was sent. If a request has no key, refuse it, or run it with run_with_retry."
        )
    try:
        digest = fingerprint()
    except encoding.Unfit as unfit:
        raise TransactionUsageError(f"{unfit.problem}. Nothing was sent. {unfit.fix}.") from None
    key_hash = hashlib.sha256(str(key).encode(errors="surrogatepass")).hexdigest()
    return Claim(key_hash, digest, retention)


@dataclass(frozen=True)
class Claim:
    """A key, and the request that it is claimed for."""

    key_hash: str
    fingerprint: str
    retention: timedelta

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

    async def _earlier_result(self, driver: Driver) -> object:
        context = _context()
        attempt, mine = context.attempt, Event()
        if (ended := context.keys_in_use.setdefault(self.key_hash, mine)) is mine:
            context.keys_held += (self.key_hash,)
            try:
                if (row := await context.transaction.read_key(self.key_hash)) is None:
                    return _NEW
                context.keys_found[self.key_hash] = row
            except BaseException:
                ended.set()
                raise
            ended.set()
        elif self.key_hash in context.keys_held and not ended.is_set:
            raise attempt.misuse(
                "A function used an idempotency key that its own caller is still using",
                "Give each its own key",
            )
        else:
            await driver.wait(ended, attempt.schedule.remaining)
        return self._duplicate(context)

    def _duplicate(self, context: AttemptContext) -> object:
        attempt = context.attempt
        stored = context.keys_found.get(self.key_hash)
        if (row := stored or attempt.key_rows.get(self.key_hash)) is None:
            attempt.check_may_send()
            raise attempt.misuse(
                "An earlier function with this idempotency key failed in this transaction",
                "Let its error end the transaction",
            )
        if row.format_version != FORMAT_VERSION:
            raise attempt.fail(_unreadable("is in a newer format. Upgrade spanner-retry"))
        if row.fingerprint != self.fingerprint:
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
        attempt = _context().attempt
        attempt.raise_if_cannot_commit()  # What a callback returns after an abort does not count.
        if attempt.wants_rollback:
            return result
        try:
            text = encoding.encode(result, "result")
        except encoding.Unfit as unfit:
            discard(result)
            problem = f"A duplicate call could not be given this result: {unfit.problem}"
            raise attempt.misuse(problem, unfit.fix) from None
        expires = datetime.now(UTC) + self.retention
        attempt.store_key(KeyRow(self.key_hash, FORMAT_VERSION, self.fingerprint, text, expires))
        return result

    def _let_others_in(self) -> None:
        if (context := current.get()) and self.key_hash in context.keys_in_use:
            context.keys_in_use[self.key_hash].set()


_REUSED = (
    "An earlier call with this idempotency key did commit, with other arguments or another "
    "function. This call committed nothing. Use a new key for a new request."
)
_REUSED_AT_ONCE = (
    "This transaction used one idempotency key twice, with other arguments or another function. "
    "Nothing was committed. Give each request its own key."
)


def _context() -> AttemptContext:
    context = current.get()
    assert context is not None
    return context


def _unreadable(why: str) -> TransactionUsageError:
    return TransactionUsageError(
        "An earlier call with this idempotency key did commit, and this one committed nothing. "
        f"The stored result {why}."
    )
