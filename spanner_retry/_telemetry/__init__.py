"""Spans, metrics and logs."""

from . import logs
from .outbox import OutboxTelemetry, warn_of_a_plain_atomic, warn_of_a_plain_hook
from .report import SilentTelemetry, Telemetry

__all__ = [
    "OutboxTelemetry",
    "SilentTelemetry",
    "Telemetry",
    "logs",
    "warn_of_a_plain_atomic",
    "warn_of_a_plain_hook",
]
