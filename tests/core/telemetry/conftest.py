import logging

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanner_retry._core.telemetry import metrics as our_metrics


class Backend:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)

    def spans(self, name=None):
        spans = sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)
        ours = [span for span in spans if span.instrumentation_scope.name == "spanner_retry"]
        return [span for span in ours if name in (None, span.name)]

    def below(self, parent):
        spans = self.exporter.get_finished_spans()
        children = [s for s in spans if s.parent and s.parent.span_id == parent.context.span_id]
        return [span for child in children for span in (child, *self.below(child))]

    def metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [scope] = [each for each in resource.scope_metrics if each.scope.name == "spanner_retry"]
        return {metric.name.removeprefix("spanner_retry."): metric for metric in scope.metrics}

    def points(self, name):
        return self.metrics()[name].data.data_points


@pytest.fixture
def backend(monkeypatch, caplog):
    """OpenTelemetry lets a process set its global providers only once, so we swap the getters."""
    backend = Backend()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: backend.tracing)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: backend.metering)
    monkeypatch.setattr(our_metrics, "_names", set())
    our_metrics._gauge_sources.clear()  # A relay that has drained reports until it is collected.
    caplog.set_level(logging.DEBUG, "spanner_retry")
    return backend
