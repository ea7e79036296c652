"""OpenTelemetry's instrumentation scope."""

VERSION = "0.4.0"  # The package's own: pyproject.toml reads it from here.
SCOPE = "spanner_retry", VERSION, "https://opentelemetry.io/schemas/1.45.0"
