"""Spans, metrics and logs."""

from . import logs
from .report import SilentTelemetry, Telemetry

__all__ = ["SilentTelemetry", "Telemetry", "logs"]
