"""Spans, metrics and logs.

A call reports each event to its `Telemetry`, and `report.py` decides which span, metric and record
go with it. A broken provider or handler never changes the outcome of a call. An error's message can
hold row keys, so only its type is reported unless the policy asks for more.

`spans.py`, `metrics.py` and `logs.py` each wrap one kind of signal so that it cannot raise.
"""

VERSION = "0.5.0"  # The package's own: pyproject.toml reads it from here.
# OpenTelemetry's instrumentation scope.
SCOPE = "spanner_retry", VERSION, "https://opentelemetry.io/schemas/1.45.0"
