"""Reading the stack at a side effect: is it innocent, and if not, whose line is it?"""

from __future__ import annotations

import asyncio
import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from ..runtime.callables import is_library_file

F = TypeVar("F", bound=Callable[..., Any])

# Where the callback's part of the stack begins, in its own task and in those it started.
_boundaries = {asyncio.Handle._run.__code__}
_DJANGO_FILES = "django.core.files.storage.base", "django.db.models.fields.files"
# These start a thread or a task for whoever calls them. A task group also raises its tasks' errors.
_CONCURRENCY = ("threading.", "concurrent.", "multiprocessing.", "asyncio.", "uvloop.")
_TASK_GROUPS = "asyncio.taskgroups"
_OUR_WRAPPERS = "spanner_retry._core.children."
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
        """In one of those modules, or in a submodule of one."""
        return f"{self.module}.".startswith(tuple(f"{module}." for module in modules))


def boundary(fn: F) -> F:
    """Marks the function that calls callbacks."""
    _boundaries.add(fn.__code__)
    return fn


def is_started_by_the_client() -> bool:
    """Whether the Spanner client, or what it runs on, has called our caller.

    It starts tasks for every request, so this looks no further up the stack than it must.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code not in _boundaries:
        module = f"{frame.f_globals.get('__name__')}."
        if not _only_starts_work(module) and module != _OUR_WRAPPERS:
            return module.startswith(_CLIENT)
        frame = frame.f_back
    return False


def _only_starts_work(module: str) -> bool:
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

    In a thread or a task, it goes on with the stack that this was `started_from`.
    """

    def __init__(
        self, target_module: str, users_package: str, started_from: Sequence[Frame] = ()
    ) -> None:
        self.frames = (*_callbacks_frames(), *started_from)
        self._frames = (Frame(target_module), *self.frames)
        self._users_package = users_package

    def is_called_by_the_user(self) -> bool:
        return bool(self.frames) and self._is_users(self.frames[0])

    def is_started_by_the_user(self) -> bool:
        """Whether the thread or task that is being started is the user's, and not a library's."""
        for frame in self.frames:
            if frame.module == _TASK_GROUPS or not _only_starts_work(f"{frame.module}."):
                return self._is_users(frame)
        return True

    def user_of_the_cache(self, backend: str) -> str:
        """Name the module that has called Django's cache."""
        for frame in self.frames:
            is_on_the_way = frame.is_in(["django.core.cache", "asgiref", backend])
            if self._is_users(frame) or not (
                is_on_the_way or _only_starts_work(f"{frame.module}.")
            ):
                return frame.module
        return self._users_package

    def caller(self) -> Frame:
        """Return the frame that made the call, behind any instrumentation."""
        callers = [frame for frame in self.frames if not only_wraps(f"{frame.module}.")]
        return callers[0] if callers else Frame("")

    def is_plumbing(self) -> bool:
        return any(map(is_plumbing, self._modules(), [f.function for f in self._frames]))

    def is_allowed(self, allow_modules: Sequence[str]) -> bool:
        """Tell whether it is the doing of an innocent or allowed module.

        The user's code does not count as such when one of those modules has called it back.
        """
        called: set[str] = set()  # The user's modules further in.
        for index, frame in enumerate(self._frames):
            if frame.is_in(allow_modules):
                # One of the user's own modules may have helpers. It must only not call back.
                callers = {outer.module for outer in self._frames[index:]}
                if not (called & callers if self._is_users(frame) else called):
                    return True
            elif is_harmless(f"{frame.module}.", frame.function) and not called:
                return True
            elif self._is_users(frame):
                called.add(frame.module)
        return False

    def site(self) -> tuple[str, int]:
        """The user's file and line."""
        blamed = self._frames[self._users_position()]
        return blamed.filename, blamed.lineno

    def module_to_allow(self) -> str | None:
        """Name the Django storage, or else the user's helper module, that caused the effect.

        It is never another library, since one client both looks up a rate and charges a card. Nor
        is it the callback's own module, which would allow all that the callback does.
        """
        position = self._users_position()
        for inner, outer in itertools.pairwise(self._frames):
            if outer.is_in(_DJANGO_FILES) and not inner.is_in(_DJANGO_FILES):
                return inner.module
        if self._frames[position - 1].is_in(["django.core.files.storage"]):
            return self._frames[position - 1].module
        users = [frame.module for frame in self._frames if self._is_users(frame)]
        return users[0] if users and users[0] != users[-1] else None

    def _modules(self) -> list[str]:
        return [f"{frame.module}." for frame in self._frames]

    def _users_position(self) -> int:
        positions = [index for index, frame in enumerate(self._frames) if self._is_users(frame)]
        return positions[0] if positions else len(self._frames) - 1

    def _is_users(self, frame: Frame) -> bool:
        name = frame.filename
        if name.startswith("<"):  # Generated by a library, unless it was typed at a prompt.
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
_HARMLESS_IN_TEMPFILE = "_get_default_tempdir", "TemporaryFile", "NamedTemporaryFile"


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
