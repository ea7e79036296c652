"""What durable hooks report, in a call and in a relay."""

import functools
import logging
from typing import Any

from opentelemetry.trace import SpanKind

from .._core.client import tracer_provider
from .._core.runtime.callables import short_name
from .._core.runtime.interruptions import ignoring
from .._core.telemetry import logs, metrics
from .._core.telemetry.report import Telemetry
from .._core.telemetry.spans import Span, links_to, tracer_for
from ..errors import TransactionUsageError
from ._messages import Message
from ._rows import FLOORS, LINES, OUTBOX, PLACES, Entry

_NAME = "spanner_retry.outbox.name"
_OUTCOME = "spanner_retry.outcome"
_MESSAGE = "message %(message_id)s (%(hook)s)"
_DEAD = "is dead, and is kept for `spanner-retry outbox retry`"
_MOST_WARNINGS = 100

OLDEST_DUE = "spanner_retry.outbox.oldest_due.age"
DEAD_MESSAGES = "spanner_retry.outbox.dead"
RELAY_HEALTH = "spanner_retry.outbox.relay.healthy"


class _Instruments:
    """The outbox's counters and gauges, on the provider that has the core's instruments."""

    def __init__(self, core: metrics.Instruments) -> None:
        self.messages = core.counter("outbox.messages", "Messages that commits stored", "{message}")
        self.deliveries = core.counter("outbox.deliveries", "Runs of durable hooks", "{delivery}")
        core.gauge(OLDEST_DUE, "How long a due message has waited", "s")
        core.gauge(DEAD_MESSAGES, "Messages that are out of deliveries", "{message}")
        core.gauge(RELAY_HEALTH, "1 if a relay is healthy, and 0 if all are not", "{state}")


_instruments_beside = functools.lru_cache(maxsize=1)(_Instruments)


def instruments() -> _Instruments | None:
    """Return the outbox's instruments, or `None` while no provider records metrics."""
    core = metrics.instruments()
    with ignoring(Exception):  # A broken provider must not change an outcome.
        return None if core is None else _instruments_beside(core)
    return None


def count_stored(call: Telemetry, count: int) -> None:
    """Count the messages that a call's commit stored, with the attributes of that call."""
    call.measure(lambda core: _instruments_beside(core).messages.add, count)


class OutboxTelemetry:
    """Reports the deliveries of one call or of one relay."""

    def __init__(self, database: Any, error_messages: bool | None = None) -> None:
        self._error_messages = error_messages  # A relay follows the default policy.
        self._provider = tracer_provider(database)
        self.database: str = database.name
        self._common = metrics.about(self.database)
        self._warned: set[str] = set()

    def delivery(self, message: Message) -> Span:
        """Start the span of a delivery, with a link to the call that queued its message."""
        name = message.durable.name
        attributes = {
            **self._common,
            _NAME: name,
            "messaging.system": "spanner_retry",
            "messaging.operation.name": "deliver",
            "messaging.operation.type": "process",
            "messaging.destination.name": name,
            "messaging.message.id": message.id,
            "spanner_retry.outbox.delivery": message.number,
        }
        tracer = tracer_for(self._provider)
        links = tracer and links_to(message.traceparent or "")
        return Span(tracer, f"deliver {name}", attributes, kind=SpanKind.CONSUMER, links=links)

    def failed(
        self, span: Span, message: Message, error: BaseException, delay: float | None
    ) -> None:
        """Report a failed delivery. With no `delay`, the message is dead."""
        span.fail(error, with_message=self._shows_messages)
        self.ended(span, message, "dead" if delay is None else "failed", delay)
        sequel = f"it {_DEAD}" if delay is None else "a relay tries again in %(delay).1f s"
        level = logging.ERROR if delay is None else logging.WARNING
        text = f"{_MESSAGE}: delivery %(delivery)d raised %(error_type)s; {sequel}"
        fields = {**_fields_of(message), "delivery": message.number, "delay": delay}
        self._log(level, text, error, with_traceback=True, **fields)

    def marked_dead(self, entry: Entry) -> None:
        self._count(entry.name, "dead")
        text = f"{_MESSAGE}: its last delivery never reported back; it {_DEAD}"
        logs.log(logging.ERROR, text, hook=entry.name, message_id=short_name(entry.id))

    def skipped(self, name: str, format_version: int) -> None:
        """Count a message that this relay cannot deliver, and warn once for each name."""
        name = short_name(name)
        self._count(name, "unknown")
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            message = (
                "this relay does not know messages named %(hook)s in format %(format_version)d, "
                "and leaves them for one that does"
            )
            logs.log(logging.WARNING, message, hook=name, format_version=format_version)

    def lease_lost(self, message: Message) -> None:
        text = f"{_MESSAGE} is no longer leased to this process, and may run twice"
        logs.log(logging.WARNING, text, **_fields_of(message))

    def lease_ran_short(self, message: Message) -> None:
        text = f"{_MESSAGE} was not started, because too little of its lease was left"
        logs.log(logging.WARNING, text, **_fields_of(message))

    def unreachable(self, error: BaseException | None) -> None:
        message = (
            "the outbox could not be read or updated (%(error_type)s); no message is lost, but "
            "one that was delivered may be delivered again"
        )
        self._log(logging.WARNING, message, error)

    def denied(self, error: BaseException, *, needs_order: bool) -> None:
        """Log the grants that the role needs, since Spanner's own message is withheld."""
        needed = (PLACES, LINES) if needs_order else (OUTBOX, FLOORS)
        message = (
            "the relay was denied access, so %(waiting)s wait; grant its role SELECT, INSERT, "
            "UPDATE and DELETE on %(tables)s"
        )
        waiting = "ordered messages" if needs_order else "messages"
        tables = " and ".join([table.name for table in needed])
        self._log(logging.WARNING, message, error, waiting=waiting, tables=tables)

    def unhandled(self, message: Message, error: BaseException) -> None:
        text = f"{_MESSAGE}: its delivery broke off with %(error_type)s, and counts as failed"
        with ignoring(Exception):
            logs.log(logging.ERROR, text, error, **_fields_of(message))

    def relay_failed(self, error: BaseException) -> None:
        """Log that the relay has stopped, since its caller may not look until shutdown."""
        message = "the relay has stopped, since it cannot use the outbox (%(error_type)s)"
        shows = self._shows_messages or isinstance(error, TransactionUsageError)
        logs.log(logging.ERROR, message, error, with_message=shows)

    def out_of_threads(self) -> None:
        message = "the drain is ending early, since too many hooks that timed out are still running"
        logs.log(logging.WARNING, message)

    @property
    def _shows_messages(self) -> bool:
        return logs.messages_by_default if self._error_messages is None else self._error_messages

    def _log(self, level: int, text: str, error: BaseException | None, **fields: Any) -> None:
        logs.log(level, text, error, with_message=self._shows_messages, **fields)

    def ended(self, span: Span, message: Message, outcome: str, delay: float | None) -> None:
        """Report how a delivery ended, and after what `delay` its message is due again."""
        span.set({_OUTCOME: outcome, "spanner_retry.delay": delay})
        self._count(message.durable.name, outcome)

    def _count(self, name: str, outcome: str) -> None:
        if (recording := instruments()) is not None:
            with ignoring(Exception):  # A broken provider must not change an outcome.
                attributes = {**self._common, _NAME: metrics.bounded(name), _OUTCOME: outcome}
                recording.deliveries.add(1, attributes)


def _fields_of(message: Message) -> dict[str, Any]:
    """Return the fields by which a log record names a message."""
    return {"hook": message.durable.name, "message_id": short_name(message.id)}
