"""Spans, metrics and logs."""

from .outbox import OutboxTelemetry, warn_of_a_plain_hook
from .report import SilentTelemetry, Telemetry

__all__ = ["OutboxTelemetry", "SilentTelemetry", "Telemetry", "warn_of_a_plain_hook"]
