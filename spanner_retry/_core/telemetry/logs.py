"""The records of the `spanner_retry` logger.

Unless the policy says so, no record holds an error's message: Spanner's can quote row keys, and a
hook's its arguments.
"""

import functools
import logging

from ..runtime.callables import printable
from ..runtime.interruptions import ignoring

_LONGEST_MESSAGE = 2000
_logger = logging.getLogger("spanner_retry")

# This mirrors the default policy's `error_messages`, for records that belong to no call.
messages_by_default = False


class MessageWithheld(Exception):
    """Stands in for a user's error, to log its type and its traceback only."""


class LoggedError(Exception):
    """Stands in for a user's error, whose own message could forge a line of the log."""


def text_of(value: object) -> str:
    """Return an error's message, or any other `str(value)`, shortened and escaped for a log."""
    with ignoring(Exception):
        return printable(str(value)[:_LONGEST_MESSAGE])
    return "(its str() failed)"


def error_type(error: BaseException) -> str:
    """Return the qualified name of an error's class."""
    kind = type(error)
    prefix = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return printable(prefix + kind.__qualname__)


def log(
    level: int,
    message: str,
    error: BaseException | None = None,
    *,
    with_traceback: bool = False,
    with_message: bool | None = None,
    **fields: object,
) -> None:
    """Write a record to our logger.

    `fields` and `error_type` fill in `message`, and are also attributes of the record.
    """
    if not _logger.isEnabledFor(level):
        return
    stand_in: Exception | None = None
    fields["error_type"] = kind = None if error is None else error_type(error)
    if error is not None:
        if messages_by_default if with_message is None else with_message:
            fields["error_message"] = text = text_of(error)
            message += " [%(error_message)s]"
            stand_in = LoggedError(f"{kind}: {text}")
        else:
            stand_in = MessageWithheld(f"{kind} (to see why, set RetryPolicy(error_messages=True))")
        stand_in = stand_in.with_traceback(error.__traceback__) if with_traceback else None
    with ignoring(Exception):  # A broken handler must not change an outcome.
        _logger.log(level, message, fields, extra=fields, exc_info=stand_in)


def logging_failure(callback: str) -> ignoring:
    """Log and swallow the error of one of a health monitor's callbacks, in a `with` block."""
    report = functools.partial(log, logging.ERROR, "%(callback)s raised %(error_type)s")
    report = functools.partial(report, with_traceback=True, callback=callback)
    return ignoring(Exception, then=report)
