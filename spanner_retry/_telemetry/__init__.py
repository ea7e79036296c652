"""Spans, metrics and logs."""

from .report import Telemetry

__all__ = ["Telemetry"]
