"""What one call reports: which span, metric and log record goes with each event."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from opentelemetry.trace import SpanKind

from ...errors import RetriesExhausted
from ..client import Observability
from ..runtime.interruptions import ignoring
from ..state import failures
from ..state.outcome import Ending, Outcome
from ..state.schedule import Schedule
from . import logs, metrics
from .spans import Attributes, Span, error_attributes, tracer_for

_NAME = "spanner_retry.transaction.name"
_OUTCOME = "spanner_retry.outcome"
_CAUSE = "spanner_retry.cause"
_PHASE = "spanner_retry.phase"
_SETTLED = "spanner_retry.settled"
_KIND = "spanner_retry.abort.kind"
_TABLE = "db.collection.name"
_COLUMN = "spanner_retry.conflict.column"
_DELAY = "spanner_retry.delay"
_NO_SPAN = Span(None, "", {})
_Method = Callable[[metrics.Instruments], Callable[[float, Attributes], None]]


@dataclass(eq=False, repr=False)
class Telemetry:
    """Reports one call. `attempt_ended` and `call_ended` are safe to repeat."""

    database: Any
    name: str
    schedule: Schedule
    policy: Any  # The call's `RetryPolicy`, which says whether to show messages and keys.
    is_read_only: bool = False

    def __post_init__(self) -> None:
        self.client = Observability(self.database)
        self._tracer = tracer_for(self.client.tracer_provider)
        self._instruments = metrics.instruments()
        self._common = metrics.about(self.database.name) | {_NAME: self.name}
        self._call = self._attempt = _NO_SPAN
        self._reported = self._found_duplicate = False
        self._decline: BaseException | None = None

    def call_started(self) -> None:
        if self._tracer is not None:
            operation = "read" if self.is_read_only else "transaction"
            about = {**self._common, **self.client.server, "db.operation.name": operation}
            self._call = Span(self._tracer, self.name, about, kind=SpanKind.CLIENT)
            self._call.__enter__()

    @property
    def traceparent(self) -> str | None:
        """The W3C `traceparent` of the call's span, for a link from another process."""
        return self._call.traceparent

    def call_ended(self, outcome: Outcome) -> None:
        if not self._reported:
            self._reported = True
            self._report(outcome)
        self._call.__exit__()

    def _report(self, outcome: Outcome) -> None:
        """Put the call's ending on its span and in the metrics, and log a bad ending."""
        outcome = self._as_reported(outcome)
        schedule, error = self.schedule, outcome.error
        ending = {_OUTCOME: self._label(outcome)}
        if error is not None:
            ending |= error_attributes(error)
            self.fail(self._call, error)
        if outcome.ending is Ending.UNKNOWN:
            self.measure(lambda m: m.unknown.add, 1)
            message = "the outcome of its commit is unknown (commit_id: %(commit_id)s)"
            self._log(logging.ERROR, message, schedule.last_error, commit_id=outcome.commit_id)
        elif isinstance(error, RetriesExhausted):
            ending["spanner_retry.reason"] = error.reason
            if error.reason == "budget":
                self.measure(lambda m: m.refusals.add, 1)
            message = "gave up (%(reason)s); the last error was %(error_type)s"
            message += ", and it kept losing table %(table)s" if error.table else ""
            about = {"reason": error.reason, "table": error.table, "column": error.column}
            self._log(logging.WARNING, message, error.__cause__, **about)
            self._call.set({_TABLE: error.table, _COLUMN: error.column})
        if not self._call and self._instruments is None:
            return
        self._call.set({**ending, "spanner_retry.attempts": schedule.attempts})
        self.measure(lambda m: self._of_its_kind(m).duration.record, schedule.elapsed, ending)
        self.measure(lambda m: self._of_its_kind(m).attempts.record, schedule.attempts, ending)

    @contextmanager
    def queue(self, keys: Iterable[object]) -> Iterator[None]:
        """Trace and time a block in which the call waits for its turn at a hot row."""
        started = self.schedule.now()
        try:
            with self.span("queue") as span:
                if span and self.policy.report_row_keys:
                    text = logs.text_of(", ".join(sorted(map(logs.text_of, keys))))
                    span.set({"spanner_retry.contention_key": text})
                yield
        finally:
            self.measure(lambda m: m.queue.record, self.schedule.now() - started)

    def attempt_started(self) -> None:
        if self._tracer is not None:
            attributes = {**self._common, "spanner_retry.attempt": self.schedule.attempts}
            self._attempt = Span(self._tracer, "attempt", attributes)
            self._attempt.__enter__()

    @property
    def in_attempt(self) -> bool:
        return bool(self._attempt)

    def attempt_ended(self, outcome: Outcome, delay: float | None = None) -> None:
        """End the attempt's span, with the reason for a retry and the `delay` before it."""
        span = self._attempt
        if not span:
            return
        outcome = self._as_reported(outcome)
        reason = outcome.retry_reason
        aborted = reason is not None and reason.cause in ("aborted", "forced")
        span.set({_OUTCOME: "aborted" if aborted else self._label(outcome), _DELAY: delay})
        if reason is not None:
            self.fail(span, reason.error)
            span.set({_CAUSE: reason.cause, _PHASE: reason.phase})
            span.set({"spanner_retry.server_delay": failures.server_delay(reason.error)})
            abort = _abort_of(reason.cause, reason.error)
            if abort:
                span.set({_KIND: abort.kind, _TABLE: abort.table, _COLUMN: abort.column})
                span.set({"spanner_retry.conflict.key_range": self._key_range(reason.error)})
        elif outcome.error is not None and outcome.ending is not Ending.COMMITTED:
            self.fail(span, outcome.error)
        span.__exit__()

    def backoff(self, cause: str, phase: str, error: BaseException, delay: float) -> Span:
        """Report a retry or a resend, and return the span in which to sleep before it."""
        why = {_CAUSE: cause, _PHASE: phase}
        if code := failures.status_code(error):
            why["db.response.status_code"] = code
        self.measure(lambda m: self._of_its_kind(m).backoff.record, delay, why)
        kind, table, column = _abort_of(cause, error) or (None, None, None)
        if kind:
            why[_KIND] = kind
        self.measure(lambda m: self._of_its_kind(m).retries.add, 1, why)
        message = "%(error_type)s at %(phase)s"
        if kind:
            message += " (%(abort_kind)s in table %(table)s)" if table else " (%(abort_kind)s)"
        message += "; retrying in %(delay).3f s, %(remaining).3f s left"
        about = {"abort_kind": kind, "table": table, "column": column}
        if kind and (key_range := self._key_range(error)):
            about["key_range"] = key_range
            message += " [keys in range %(key_range)s]"
        self._log(logging.INFO, message, error, cause=cause, phase=phase, delay=delay, **about)
        return Span(self._tracer, "backoff", {**why, _DELAY: delay})

    def span(self, name: str) -> Span:
        """Start a span for a step of this call, such as a hook."""
        return Span(self._tracer, name, {})

    def settling_failed(self, span: Span, error: Exception) -> None:
        self.fail(span, error)
        self._log(logging.WARNING, "its commit could not be settled: %(error_type)s", error)

    def commit_settled(self, *, committed: bool) -> None:
        found = "committed" if committed else "fenced"
        for span in self._call, self._attempt:
            span.set({_SETTLED: found})
        self.measure(lambda m: m.settled.add, 1, {_SETTLED: found})
        message = "a commit that got no answer was settled as %(settled)s"
        self._log(logging.WARNING, message, self.schedule.last_error, settled=found)

    def duplicate_found(self) -> None:
        """Count a duplicate, once for a call, however many of its attempts find one."""
        if not self._found_duplicate:
            self._found_duplicate = True
            self._call.set({"spanner_retry.duplicate": True})
            self.measure(lambda m: m.duplicates.add, 1)
            self._log(logging.INFO, "a duplicate was given the stored result", None)

    def declined(self, error: BaseException) -> None:
        """Note that the callback's error is an answer for its caller, and no failure."""
        self._decline = error

    def hook_failed(self, span: Span | None, error: BaseException) -> None:
        self.fail(span or _NO_SPAN, error)
        self.measure(lambda m: m.hook_failures.add, 1, {"error.type": logs.error_type(error)})

    def fail(self, span: Span, error: BaseException) -> None:
        """Mark a span as failed, with the error's message only if the policy allows that."""
        span.fail(error, with_message=self.policy.error_messages)

    def guard_hit(self, mode: str) -> None:
        self.measure(lambda m: m.guard_hits.add, 1, {"spanner_retry.guard.mode": mode})

    def warn(self, message: str, **fields: object) -> None:
        """Log a warning about this call. `fields` fill in `message`."""
        self._log(logging.WARNING, message, None, **fields)

    def log_failure(self, error: Exception, of: str = "cleaning up after %s") -> None:
        """Log an error that the caller will not see. `of` says what failed, around the call."""
        message = of % "transaction %(transaction)s" + " raised %(error_type)s"
        log = partial(logs.log, logging.ERROR, with_message=self.policy.error_messages)
        log(message, error, with_traceback=True, transaction=self.name)

    def _key_range(self, abort: BaseException) -> str | None:
        """Return the keys that an abort names, if the policy lets us report them."""
        key_range = failures.key_range_of(abort) if self.policy.report_row_keys else None
        return key_range and logs.text_of(key_range)

    def _as_reported(self, outcome: Outcome) -> Outcome:
        """Drop the outcome's error, if `declined` has marked that error as an answer."""
        return outcome._replace(error=None) if outcome.error is self._decline else outcome

    def _label(self, outcome: Outcome) -> str:
        """Return the value of the `spanner_retry.outcome` attribute."""
        if self.is_read_only and outcome.ending is Ending.COMMITTED:
            return "read"
        if outcome.ending is not Ending.NOT_COMMITTED:
            return outcome.ending.value
        was_asked_for = outcome.error is None and outcome.retry_reason is None
        return "rolled_back" if was_asked_for else "failed"

    def _of_its_kind(self, instruments: metrics.Instruments) -> metrics.CallInstruments:
        """Choose the instruments for reads or for transactions, as fits this call."""
        return instruments.reads if self.is_read_only else instruments.writes

    def measure(self, method: _Method, value: float, attributes: Attributes | None = None) -> None:
        """Record a value on the instrument that `method` chooses, if anything is recording."""
        if self._instruments is not None:
            with ignoring(Exception):  # A broken provider must not change an outcome.
                every = {**self._common, _NAME: metrics.bounded(self.name), **(attributes or {})}
                method(self._instruments)(value, every)

    def _log(self, level: int, message: str, error: BaseException | None, **fields: Any) -> None:
        """Log a message, prefixed with the call's name and the number of its attempt."""
        text = f"transaction %(transaction)s, attempt %(attempt)d: {message}"
        fields |= {"attempt": self.schedule.attempts, "remaining": self.schedule.remaining}
        fields["transaction"] = self.name
        logs.log(level, text, error, with_message=self.policy.error_messages, **fields)


def _abort_of(cause: str, error: BaseException) -> failures.Abort | None:
    """Describe an abort, unless the callback raised it and so chose its text."""
    return failures.abort_of(error) if cause == "aborted" else None


class SilentTelemetry(Telemetry):
    """Reports nothing. The retries and doubts of our own transactions must raise no alert."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tracer = self._instruments = None

    def _log(self, level: int, message: str, error: BaseException | None, **fields: Any) -> None:
        pass
