"""What the service sets up: telemetry first, and then the database."""

import logging
import os
from contextlib import contextmanager, nullcontext

from google.cloud import spanner
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanner_retry.testing import Emulator


def set_up_telemetry(service_name):
    logging.basicConfig()
    logging.getLogger("spanner_retry").setLevel(logging.INFO)
    resource = Resource.create({"service.name": service_name})
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()], resource))
    trace.set_tracer_provider(tracing := TracerProvider(resource=resource))
    if os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT"):
        tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return tracing


@contextmanager
def open_database():
    project, instance, database = os.environ["DATABASE"].split("/")[1::2]
    # `Emulator` adapts the client to one that is running. Production needs only the last two lines.
    with Emulator() if os.getenv("SPANNER_EMULATOR_HOST") else nullcontext():
        client = spanner.Client(project, disable_builtin_metrics=True)
        yield client.instance(instance).database(database)
