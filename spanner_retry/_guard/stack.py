"""Reading the stack at a side effect: is it innocent, and if not, whose line is it?"""

import asyncio
import inspect
import sysconfig
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Work done on behalf of these is plumbing. OpenTelemetry's instrumentations are not listed:
# they wrap the very calls that we look for.
_INNOCENT_MODULES = (
    "importlib.",
    "_frozen_importlib",
    "logging.",
    "loguru.",
    "structlog.",
    "opentelemetry.exporter.",
    "opentelemetry.sdk.",
)
_CREDENTIAL_MODULES = ("google.auth.", "google.oauth2.")
_CREDENTIAL_FUNCTIONS = ("before_request", "refresh")
_LOOP_WAKE_UP = "_write_to_self"

# Where the callback's part of the stack begins, in its own task and in those it started.
_boundaries = {asyncio.Handle._run.__code__}
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen ")


def boundary(fn: F) -> F:
    """Marks the function that calls callbacks."""
    _boundaries.add(fn.__code__)
    return fn


def blame() -> tuple[str, int] | None:
    """The user's file and line, or `None` if this is no side effect of theirs."""
    users = outermost = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if frame.f_code in _boundaries:
            break
        if _is_innocent(f"{module}.", function):
            return None
        if not module.startswith("spanner_retry."):
            outermost = frame.f_code.co_filename, frame.f_lineno
            if users is None and not _is_library(outermost[0]):
                users = outermost
    return users or outermost or ("<unknown>", 0)


def _is_innocent(module: str, function: str) -> bool:
    return (
        module.startswith(_INNOCENT_MODULES)
        or (module.startswith(_CREDENTIAL_MODULES) and function in _CREDENTIAL_FUNCTIONS)
        or (module.startswith("asyncio.") and function == _LOOP_WAKE_UP)
        # The garbage collector runs anyone's finalizers, on whichever thread it likes.
        or function == "__del__"
        or (module, function) == ("weakref.", "__call__")
    )


def _is_library(filename: str) -> bool:
    installed = "site-packages" in filename or "dist-packages" in filename
    return installed or filename.startswith(_LIBRARIES)
