"""The records of the `spanner_retry` logger.

No record holds an error's message: Spanner's can quote row keys, and a hook's its arguments.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from .._runtime.callables import printable
from .._runtime.interruptions import ignoring, raise_if_interruption

_logger = logging.getLogger("spanner_retry")


class MessageWithheld(Exception):
    """Stands in for a user's error, to log its type and its traceback only."""


def error_type(error: BaseException) -> str:
    kind = type(error)
    prefix = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return printable(prefix + kind.__qualname__)


def log(level: int, message: str, failure: BaseException | None = None, **fields: object) -> None:
    """`fields` fill in `message`, and are also attributes of the record."""
    if not _logger.isEnabledFor(level):
        return
    stand_in = None
    if failure is not None:
        fields["error_type"] = error_type(failure)
        stand_in = MessageWithheld(error_type(failure)).with_traceback(failure.__traceback__)
    with ignoring(Exception):  # A broken handler must not change an outcome.
        _logger.log(level, message, fields, extra=fields, exc_info=stand_in)


def health_changed(state: str, failures: int, last_error: BaseException | None) -> None:
    log(
        logging.ERROR if state == "HALTED" else logging.WARNING,
        "health is now %(state)s after %(failures)d failed call(s), the last with %(error_type)s",
        state=state,
        failures=failures,
        error_type=last_error and error_type(last_error),
    )


@contextmanager
def logging_failure(callback: str) -> Iterator[None]:
    """Log and swallow the error of one of a health monitor's callbacks."""
    try:
        yield
    except Exception as error:
        raise_if_interruption(error)
        log(logging.ERROR, "%(callback)s raised %(error_type)s", error, callback=callback)
