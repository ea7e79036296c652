"""Reading the stack at a side effect, to tell whether it is harmless and which line caused it."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from ..runtime.callables import is_library_file

F = TypeVar("F", bound=Callable[..., Any])

# The callback's part of the stack begins at one of these functions, in any of its tasks.
_boundaries = {asyncio.Handle._run.__code__}
# These start a thread or a task for whoever calls them. A task group also raises its tasks' errors.
_CONCURRENCY = ("threading.", "concurrent.", "multiprocessing.", "asyncio.", "uvloop.")
_TASK_GROUPS = "asyncio.taskgroups"
_OUR_WRAPPERS = "spanner_retry._core.children.", "spanner_retry._core.runtime.wrappers."
_CLIENT = (
    *("spanner_retry.", "google.cloud.spanner_v1.", "google.cloud.aio."),
    *("grpc.", "google.api_core.", "google.auth."),
)


class Frame(NamedTuple):
    """What we keep of one frame of a stack."""

    module: str
    function: str = ""
    filename: str = "<unknown>"
    lineno: int = 0

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_in(self, modules: Sequence[str]) -> bool:
        """Return whether the frame is in one of `modules`, or in a submodule of one."""
        return f"{self.module}.".startswith(tuple(f"{module}." for module in modules))


# A framework may add a function here that names the pluggable backend behind an effect, if any. It
# takes the frames, innermost first, and the index of the user's innermost frame.
backend_finders: list[Callable[[Sequence[Frame], int], str | None]] = []


def boundary(fn: F) -> F:
    """Mark the function that calls callbacks, at which reading the stack stops."""
    _boundaries.add(fn.__code__)
    return fn


def is_started_by_the_client() -> bool:
    """Return whether the Spanner client, or a library below it, is starting a thread or task.

    The client starts tasks for every request, so this looks no further up the stack than it must.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code not in _boundaries:
        module = f"{frame.f_globals.get('__name__')}."
        if not _only_starts_work(module) and module not in _OUR_WRAPPERS:
            return module.startswith(_CLIENT)
        frame = frame.f_back
    return False


def _only_starts_work(module: str) -> bool:
    """Return whether a module only starts or wraps work on behalf of its caller."""
    return module.startswith(_CONCURRENCY) or only_wraps(module)


def _callbacks_frames() -> list[Frame]:
    """List the callback's frames, innermost first, and without our own."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in _boundaries:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if not module.startswith("spanner_retry."):
            frames.append(Frame(module, code.co_name, code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


class Stack:
    """The callback's part of the stack, at a call to something in `target_module`.

    In a thread or a task, the frames go on with `started_from`, the stack that started the work.
    """

    def __init__(
        self, target_module: str, users_package: str, started_from: Sequence[Frame] = ()
    ) -> None:
        self.frames = (*_callbacks_frames(), *started_from)
        self._frames = (Frame(target_module), *self.frames)
        self._users_package = users_package

    def is_called_by_the_user(self) -> bool:
        """Return whether the user's code made the call directly."""
        return bool(self.frames) and self._is_users(self.frames[0])

    def is_started_by_the_user(self) -> bool:
        """Return whether the user, and not a library, is starting the thread or task."""
        for frame in self.frames:
            if frame.module == _TASK_GROUPS or not _only_starts_work(f"{frame.module}."):
                return self._is_users(frame)
        return True

    def module_behind(self, layers: Sequence[str]) -> str:
        """Name the module that made the call, skipping the modules in `layers`."""
        for frame in self.frames:
            is_on_the_way = frame.is_in(layers) or _only_starts_work(f"{frame.module}.")
            if self._is_users(frame) or not is_on_the_way:
                return frame.module
        return self._users_package

    def caller(self) -> Frame:
        """Return the frame that made the call, behind any instrumentation."""
        callers = [frame for frame in self.frames if not only_wraps(f"{frame.module}.")]
        return callers[0] if callers else Frame("")

    def is_plumbing(self) -> bool:
        """Return whether the call comes from an import, logging, credentials or a finalizer."""
        return any([is_plumbing(f"{each.module}.", each.function) for each in self._frames])

    def is_allowed(self, allow_modules: Sequence[str]) -> bool:
        """Return whether a harmless module, or one of `allow_modules`, made the call.

        If such a module has called back into the user's code, what that code does is not allowed.
        """
        called: set[str] = set()  # The user's modules between this frame and the effect.
        for index, frame in enumerate(self._frames):
            if frame.is_in(allow_modules):
                # An allowed module of the user's may call helpers, but not the modules that called
                # it.
                callers = {outer.module for outer in self._frames[index:]}
                if not (called & callers if self._is_users(frame) else called):
                    return True
            elif is_harmless(f"{frame.module}.", frame.function) and not called:
                return True
            elif self._is_users(frame):
                called.add(frame.module)
        return False

    def site(self) -> tuple[str, int]:
        """Return the file and line of the innermost frame of the user's code."""
        blamed = self._frames[self._users_position()]
        return blamed.filename, blamed.lineno

    def module_to_allow(self) -> str | None:
        """Name the framework's backend, or else the user's helper module, that caused the effect.

        It is never another library, since one client both looks up a rate and charges a card. Nor
        is it the callback's own module, which would allow all that the callback does.
        """
        for find_backend in backend_finders:
            backend = find_backend(self._frames, self._users_position())
            if backend is not None:
                return backend
        users = [frame.module for frame in self._frames if self._is_users(frame)]
        return users[0] if users and users[0] != users[-1] else None

    def _users_position(self) -> int:
        """Return the index of the user's innermost frame, or else of the outermost frame."""
        positions = [index for index, frame in enumerate(self._frames) if self._is_users(frame)]
        return positions[0] if positions else len(self._frames) - 1

    def _is_users(self, frame: Frame) -> bool:
        """Return whether a frame runs the user's code, and not a library's."""
        name = frame.filename
        if name.startswith("<"):  # Such code is generated, unless it was typed at a prompt.
            return frame.module == "__main__" and name.startswith(("<stdin", "<string", "<python"))
        if frame.package == self._users_package and frame.package not in sys.stdlib_module_names:
            return True  # An application can be installed like any library.
        return not is_library_file(name)


# The code whose I/O is no side effect. Module names here end in a dot.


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
# These decorators and instrumentations wrap the very calls that we look for, so they excuse
# nothing. When one of them sends a report, a frame of its library proper is further in.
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
_HARMLESS_IN_TEMPFILE = "_get_default_tempdir", "TemporaryFile", "NamedTemporaryFile"


def is_plumbing(module: str, function: str) -> bool:
    """Return whether a function excuses every effect below it, even the user's own."""
    return (
        module.startswith(_PLUMBING)
        or (module.startswith(_CREDENTIALS) and function in ("before_request", "refresh"))
        or (module.startswith("asyncio.") and function == "_write_to_self")  # The loop's wake-up.
        # The garbage collector runs anyone's finalizers, on whichever thread it likes.
        or function == "__del__"
        or (module, function) == ("weakref.", "__call__")
    )


def only_wraps(module: str) -> bool:
    """Return whether a module is an instrumentation that wraps the calls of others."""
    return module.startswith(_WRAPPERS)


def is_harmless(module: str, function: str) -> bool:
    """Return whether a function's own I/O is safe to repeat."""
    if module.startswith(_OBSERVABILITY):
        return not only_wraps(module) and function not in _WRAPPER_FUNCTIONS
    is_about_a_temporary_file = module == "tempfile." and function in _HARMLESS_IN_TEMPFILE
    return is_about_a_temporary_file or module.startswith(_PROBES + _UPLOADS)
