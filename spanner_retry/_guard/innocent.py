"""The code whose I/O is no side effect. Module names here end in a dot."""

# Whatever these do is let through, the user's handlers and imported modules included.
_PLUMBING = (
    "importlib.",
    "_frozen_importlib",
    "logging.",
    "loguru.",
    "structlog.",
    "opentelemetry.exporter.",
    "opentelemetry.sdk.",
)
_CREDENTIALS = ("google.auth.", "google.oauth2.", "google.cloud.spanner_v1.omni.")

# What these do themselves is let through, but not what a function of the user's does below them.
_OBSERVABILITY = (
    *("statsd.", "datadog.", "prometheus_client."),
    *("sentry_sdk.", "bugsnag.", "honeybadger.", "rollbar.", "google.cloud.error_reporting."),
    *("ddtrace.", "elasticapm.", "newrelic.", "aws_xray_sdk.", "opencensus."),
    *("cProfile.", "googlecloudprofiler.", "pyinstrument.", "pyroscope."),
)
# Their decorators and instrumentations wrap the very calls that we look for. When those report
# something, a frame of the library proper is further in.
_WRAPPERS = (
    *("statsd.client.timer.", "datadog.dogstatsd.context.", "datadog.dogstatsd.context_async."),
    *("prometheus_client.context_managers.", "prometheus_client.decorator."),
    *("sentry_sdk.integrations.", "sentry_sdk.tracing_utils.", "sentry_sdk.ai."),
    *("ddtrace.contrib.", "elasticapm.instrumentation.", "newrelic.hooks.", "newrelic.api."),
    *("aws_xray_sdk.ext.", "opencensus.ext.", "opentelemetry.instrumentation.", "wrapt."),
)
_WRAPPER_FUNCTIONS = ("runcall", "runner", "wrapped", "wrapper", "_wrapped", "inner")

# The standard library runs programs and writes files to learn about the machine.
_PROBES = ("platform.", "uuid.", "ctypes.util.", "_aix_support.", "_osx_support.")
# Django writes a large upload to a temporary file as it parses a request.
_UPLOADS = ("django.core.files.uploadedfile.", "django.core.files.uploadhandler.")
_HARMLESS_IN_TEMPFILE = ("_get_default_tempdir", "TemporaryFile")  # Neither leaves a file.


def is_plumbing(module: str, function: str) -> bool:
    return (
        module.startswith(_PLUMBING)
        or (module.startswith(_CREDENTIALS) and function in ("before_request", "refresh"))
        or (module.startswith("asyncio.") and function == "_write_to_self")  # The loop's wake-up.
        # The garbage collector runs anyone's finalizers, on whichever thread it likes.
        or function == "__del__"
        or (module, function) == ("weakref.", "__call__")
    )


def only_wraps(module: str) -> bool:
    return module.startswith(_WRAPPERS)


def is_harmless(module: str, function: str) -> bool:
    if module.startswith(_OBSERVABILITY):
        return not only_wraps(module) and function not in _WRAPPER_FUNCTIONS
    return module.startswith(_PROBES + _UPLOADS) or (
        module == "tempfile." and function in _HARMLESS_IN_TEMPFILE
    )
