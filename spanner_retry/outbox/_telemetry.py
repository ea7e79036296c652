"""What durable hooks report, in a call and in a relay."""

import logging

from opentelemetry.trace import SpanKind, TracerProvider

from .._core.runtime.callables import short_name
from .._core.runtime.interruptions import ignoring
from .._core.telemetry import logs, metrics
from .._core.telemetry.spans import Span, tracer_for
from ..errors import TransactionUsageError
from ._rows import FLOORS, LINES, OUTBOX, PLACES

_NAME = "spanner_retry.outbox.name"
_OUTCOME = "spanner_retry.outcome"
_MESSAGE = "message %(message_id)s (%(hook)s)"
_DEAD = "is dead, and is kept for `spanner-retry outbox retry`"
_MOST_WARNINGS = 100


class OutboxTelemetry:
    """Reports the deliveries of one call or of one relay."""

    def __init__(
        self, provider: TracerProvider | None, database: str, error_messages: bool | None = None
    ) -> None:
        self._error_messages = error_messages  # A relay follows the default policy.
        self._provider = provider
        self.database = database
        self._common = {"db.system.name": "gcp.spanner", "db.namespace": database}
        self._warned: set[str] = set()

    def delivery(self, name: str, message_id: str, number: int, traceparent: str | None) -> Span:
        """Start the span of a delivery, with a link to the call that queued its message."""
        attributes = {
            **self._common,
            _NAME: name,
            "messaging.system": "spanner_retry",
            "messaging.operation.name": "deliver",
            "messaging.operation.type": "process",
            "messaging.destination.name": name,
            "messaging.message.id": message_id,
            "spanner_retry.outbox.delivery": number,
        }
        tracer = tracer_for(self._provider)
        return Span(tracer, f"deliver {name}", attributes, SpanKind.CONSUMER, traceparent)

    def delivered(self, span: Span, name: str) -> None:
        span.set({_OUTCOME: "delivered"})
        self._count(name, "delivered")

    def postponed(self, span: Span, name: str, delay: float) -> None:
        span.set({_OUTCOME: "postponed", "spanner_retry.delay": delay})
        self._count(name, "postponed")

    def failed(
        self,
        span: Span,
        name: str,
        message_id: str,
        number: int,
        error: BaseException,
        delay: float | None,
    ) -> None:
        """Report a failed delivery. With no `delay`, the message is dead."""
        outcome = "dead" if delay is None else "failed"
        span.fail(error, with_message=self._shows_messages)
        span.set({_OUTCOME: outcome, "spanner_retry.delay": delay})
        self._count(name, outcome)
        sequel = f"it {_DEAD}" if delay is None else "a relay tries again in %(delay).1f s"
        logs.log(
            logging.ERROR if delay is None else logging.WARNING,
            f"{_MESSAGE}: delivery %(delivery)d raised %(error_type)s; {sequel}",
            error,
            with_traceback=True,
            with_message=self._shows_messages,
            hook=name,
            message_id=short_name(message_id),
            delivery=number,
            delay=delay,
        )

    def marked_dead(self, name: str, message_id: str) -> None:
        self._count(name, "dead")
        message = f"{_MESSAGE}: its last delivery never reported back; it {_DEAD}"
        logs.log(logging.ERROR, message, hook=name, message_id=short_name(message_id))

    def skipped(self, name: str, format_version: int) -> None:
        name = short_name(name)
        self._count(name, "unknown")
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            message = (
                "this relay does not know messages named %(hook)s in format %(format_version)d, "
                "and leaves them for one that does"
            )
            logs.log(logging.WARNING, message, hook=name, format_version=format_version)

    def lease_lost(self, name: str, message_id: str) -> None:
        message = f"{_MESSAGE} is no longer leased to this process, and may run twice"
        logs.log(logging.WARNING, message, hook=name, message_id=short_name(message_id))

    def lease_ran_short(self, name: str, message_id: str) -> None:
        message = f"{_MESSAGE} was not started, because too little of its lease was left"
        logs.log(logging.WARNING, message, hook=name, message_id=short_name(message_id))

    def unreachable(self, error: BaseException | None) -> None:
        message = (
            "the outbox could not be read or updated (%(error_type)s); no message is lost, but "
            "one that was delivered may be delivered again"
        )
        logs.log(logging.WARNING, message, error, with_message=self._shows_messages)

    def denied(self, error: BaseException, *, needs_order: bool) -> None:
        """Log the grants that the role needs, since Spanner's own message is withheld."""
        needed = (PLACES, LINES) if needs_order else (OUTBOX, FLOORS)
        message = (
            "the relay was denied access, so %(waiting)s wait; grant its role SELECT, INSERT, "
            "UPDATE and DELETE on %(tables)s"
        )
        waiting = "ordered messages" if needs_order else "messages"
        tables = " and ".join([table.name for table in needed])
        shows = self._shows_messages
        logs.log(
            logging.WARNING, message, error, with_message=shows, waiting=waiting, tables=tables
        )

    def unhandled(self, name: str, message_id: str, error: BaseException) -> None:
        message = f"{_MESSAGE}: its delivery broke off with %(error_type)s, and counts as failed"
        with ignoring(Exception):
            logs.log(logging.ERROR, message, error, hook=name, message_id=short_name(message_id))

    def relay_failed(self, error: BaseException) -> None:
        """Log that the relay has stopped, since its caller may not look until it shuts down."""
        message = "the relay has stopped, since it cannot use the outbox (%(error_type)s)"
        shows = self._shows_messages or isinstance(error, TransactionUsageError)
        logs.log(logging.ERROR, message, error, with_message=shows)

    def out_of_threads(self) -> None:
        message = "the drain is ending early, since too many hooks that timed out are still running"
        logs.log(logging.WARNING, message)

    @property
    def _shows_messages(self) -> bool:
        return logs.messages_by_default if self._error_messages is None else self._error_messages

    def _count(self, name: str, outcome: str) -> None:
        instruments = metrics.instruments()
        if instruments is not None:
            with ignoring(Exception):  # A broken provider must not change an outcome.
                attributes = {**self._common, _NAME: metrics.bounded(name), _OUTCOME: outcome}
                instruments.deliveries.add(1, attributes)
