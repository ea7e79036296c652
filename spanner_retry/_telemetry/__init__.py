"""Spans, metrics and logs.

A call reports each event to its `Telemetry`, and `report.py` decides which span, metric and record
go with it. A broken provider or handler never changes the outcome of a call. An error's message can
hold row keys, so only its type is reported unless the policy asks for more.
"""

from . import logs
from .report import SilentTelemetry, Telemetry

__all__ = ["SilentTelemetry", "Telemetry", "logs"]
