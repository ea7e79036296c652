"""The errors that a call can raise, and the two that a durable hook raises to the relay.

None of these is a Google API error, so a retry layer above never mistakes one for a transient
failure. No message quotes the server, whose own messages can hold row keys.
"""

import enum
import math
import pickle
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Literal

_Reason = Literal["deadline", "attempts", "budget"]
_FIX = "Queue it with after_commit(fn, ...)."


class SpannerRetryError(Exception):
    """The base of every error of this package. All of them survive `pickle`."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: _picklable(value) for name, value in vars(self).items()}
        return _restore, (type(self), self.args), state


class RetriesExhausted(SpannerRetryError):
    """The call ran out of time, attempts or budget. Nothing was committed.

    The last error is the `__cause__`.

    Attributes:
        reason: What ran out: `"deadline"`, `"attempts"` or `"budget"`.
        attempts: How many attempts were started.
        elapsed: The seconds since the call began.
        table: The table or index on which the attempts lost most conflicts, if Spanner named one.
        column: The column of those conflicts, if Spanner named one.

    Example:
        try:
            run_with_retry(database, transfer, amount=10)
        except RetriesExhausted as error:
            print(f"Out of {error.reason} after {error.attempts} attempts")
    """

    def __init__(
        self,
        reason: _Reason,
        attempts: int,
        elapsed: float,
        table: str | None = None,
        column: str | None = None,
    ) -> None:
        self.reason, self.attempts, self.elapsed = reason, attempts, elapsed
        self.table, self.column = table, column
        limit, advice = {
            "deadline": (
                "time for another try",
                "If the database was unavailable, come back later. Otherwise, shorten the "
                "transaction, or raise the policy's deadline, timeout_secs or deadline().",
            ),
            "attempts": (
                "attempts",
                "Aborts are normal: raise max_attempts, and do not pass timeout_secs=0.",
            ),
            "budget": ("retry budget", "Many calls are failing: shed load and come back later."),
        }[reason]
        location = f"column {column} in table {table}" if column else f"table {table}"
        conflict = ""
        if table:
            conflict = (
                f"It kept losing to other transactions over {location}. To make them wait "
                "instead, read just the columns that you will write, exclusively: "
                f"@{{LOCK_SCANNED_RANGES=exclusive}} SELECT {column or '...'} FROM {table} "
                "WHERE ... (in PostgreSQL, /*@ lock_scanned_ranges=exclusive */). "
            )
        super().__init__(
            f"The transaction ran out of {limit} after {attempts} attempt(s) in {elapsed:.3f} s. "
            f"{conflict}Nothing was committed; the last error is the __cause__. {advice}"
        )


class CommitOutcomeUnknown(SpannerRetryError):
    """A Commit was sent and got no definite answer, so it may have been applied.

    No hook ran. Find out whether the transaction committed before you run it again.

    Attributes:
        database: The full name of the database.
        session: The full name of the session that sent the Commit.
        transaction_id: Spanner's id of the transaction.
        transaction_tag: The call's `transaction_tag`, if it had one.
        sent_at: When the Commit was first sent, by this machine's clock.
        commit_id: What to pass to `idempotency.resolve`, or `None` if the Commit had no marker.

    Example:
        try:
            run_with_retry(database, transfer, amount=10)
        except CommitOutcomeUnknown as error:
            flag_for_review(error.commit_id, error.sent_at)
    """

    def __init__(
        self,
        database: str,
        session: str,
        transaction_id: bytes,
        transaction_tag: str | None,
        sent_at: datetime,
        commit_id: str | None = None,
    ) -> None:
        self.database, self.session, self.transaction_id = database, session, transaction_id
        self.transaction_tag, self.sent_at, self.commit_id = transaction_tag, sent_at, commit_id
        advice = "Read what it would have written"
        if self.commit_id is not None:
            advice = f"Pass its commit_id, {self.commit_id}, to spanner_retry.idempotency.resolve()"
        super().__init__(
            f"A Commit was sent to {self.database} at {self.sent_at.isoformat()} and got no "
            "definite answer. The transaction may or may not have committed, and no hook ran. "
            f"{advice} before you run it again."
        )


class AfterCommitError(SpannerRetryError):
    """The transaction committed, and at least one hook raised. Do not run it again.

    Attributes:
        result: What the callback returned.
        errors: What the hooks raised, in order. The first is also the `__cause__`.
        commit_timestamp: The time of the commit, or `None` if the callback needed no Commit.

    Example:
        try:
            receipt = run_with_retry(database, transfer, amount=10)
        except AfterCommitError as error:
            receipt = error.result
    """

    def __init__(
        self, result: Any, errors: Sequence[Exception], commit_timestamp: datetime | None
    ) -> None:
        kinds = ", ".join(sorted({type(error).__name__ for error in errors}))
        super().__init__(
            f"The transaction committed, and then {len(errors)} after_commit hook(s) raised "
            f"({kinds}). Do not run it again: its result is in .result, the failures in .errors."
        )
        self.result = result
        self.errors = list(errors)
        self.commit_timestamp = commit_timestamp


class SideEffectError(SpannerRetryError):
    """The guard stopped a side effect in a callback, or a rerun that would repeat one.

    Nothing was committed, even if the callback caught this error. Queue the effect with
    `after_commit`, or put it under `allow_side_effects()` if it is safe to repeat.

    Attributes:
        what: The kind of effect, such as "network traffic".
        filename: The file of your code that caused the effect.
        lineno: The line in that file.
    """

    def __init__(
        self, what: str, filename: str, lineno: int, *, advice: str = _FIX, was_stopped: bool = True
    ) -> None:
        self.what, self.filename, self.lineno = what, filename, lineno
        effect = f"{what}, at {filename}:{lineno}."
        problem = "A side effect has happened once in an attempt that then had to be run again:"
        if was_stopped:
            problem = "Stopped a side effect in a transaction callback:"
            effect += " The callback can run more than once, and so would this."
        super().__init__(f"{problem} {effect} Nothing was committed. {advice}")


class TransactionUsageError(SpannerRetryError):
    """The API was misused. The message says how to fix the mistake."""


class KeyReused(SpannerRetryError):
    """An idempotency key was already used for another request. This call committed nothing."""


class GiveUp(SpannerRetryError):
    """Raise this from a durable hook to make its message dead at once.

    Args:
        reason: Why no further delivery can help. Its text is stored with the message.

    Example:
        if response.status_code == 410:
            raise GiveUp("The subscriber is gone")
    """

    def __init__(self, reason: object) -> None:
        self.reason = str(reason)
        super().__init__(self.reason)


class RetryLater(SpannerRetryError):
    """Raise this from a durable hook to postpone its message, without using up a delivery.

    Args:
        seconds: How long to wait: a number, a `timedelta`, or the text of a Retry-After header,
            which is a number or a date. The wait is kept between a second and a year.

    Raises:
        ValueError: `seconds` is none of those.

    Example:
        if response.status_code == 429:
            raise RetryLater(response.headers["Retry-After"])
    """

    def __init__(self, seconds: float | timedelta | str) -> None:
        try:
            given = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        except (TypeError, ValueError):
            given = _seconds_until(seconds)
        if math.isnan(given):
            raise ValueError(
                f"RetryLater needs a number of seconds, a timedelta or a date, not {seconds!r}"
            )
        self.seconds = min(max(given, 1.0), 365 * 86_400.0)
        super().__init__(f"The hook asked to be delivered again in {self.seconds:g} s.")


def _seconds_until(http_date: object) -> float:
    """Count the seconds until an HTTP date. Anything else gives NaN."""
    try:
        moment = parsedate_to_datetime(str(http_date))
    except ValueError:
        return math.nan
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


class DatabaseUnhealthy(SpannerRetryError):
    """The policy's health monitor refused the call. Nothing was committed.

    Attributes:
        state: `Health.DEGRADED` or `Health.HALTED`.
        since: When the monitor entered that state.

    Example:
        try:
            run_with_retry(database, transfer, amount=10, policy=policy)
        except DatabaseUnhealthy:
            return Response(status=503)
    """

    def __init__(self, state: enum.Enum, since: datetime) -> None:
        super().__init__(
            f"The call was refused: the database has been {state.name} since "
            f"{since.isoformat()}. Nothing was committed. Shed the work, or come back later."
        )
        self.state = state
        self.since = since


def _restore(kind: type[SpannerRetryError], args: tuple[Any, ...]) -> SpannerRetryError:
    """Rebuild a pickled error without its constructor, which does not take the error's `args`."""
    error = kind.__new__(kind)
    error.args = args
    return error


def _picklable(value: Any) -> Any:
    """Return the value, or its repr if the value cannot be pickled.

    A hook's error that cannot be pickled must not hide from the caller that the commit happened.
    """
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        if isinstance(value, list):
            return [_picklable(item) for item in value]
        return RuntimeError(repr(value)) if isinstance(value, Exception) else repr(value)
    return value
