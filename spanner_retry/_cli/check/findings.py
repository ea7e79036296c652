"""Running one check, in bounded time, and saying what came of it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from google.api_core.exceptions import PermissionDenied

from ..._core import options, own_requests
from ..._core.deadlines import deadline
from ..._outbox.store import FAILURES
from ..._runtime.drivers import THREADED
from ..._runtime.jobs import run_to_end
from ...errors import TransactionUsageError
from ..common import CHECK_THE_CONNECTION, cause_of

T = TypeVar("T")

_SECONDS = 10
_GRANT = "Grant this account or role access to the database and to the spanner_retry_ tables."


class Finding(NamedTuple):
    name: str
    detail: str
    fix: str | None = None  # Only a failure has one.

    @property
    def ok(self) -> bool:
        return self.fix is None

    def __str__(self) -> str:
        line = f"{self.name}: {self.detail}."
        return f"ok    {line}" if self.ok else f"FAIL  {line} {self.fix}"


class Failed(Exception):
    """Takes what is wrong, and its fix."""


def check(name: str, look: Callable[..., str], *args: Any) -> Finding:
    """`look` says what it found to be in order, or raises."""
    try:
        with deadline(_SECONDS):
            return Finding(name, look(*args))
    except Failed as failure:
        return Finding(name, *failure.args)
    except TransactionUsageError as error:  # Ours give the problem first, and end with the fix.
        problem, _, fix = str(error).partition(". ")
        return Finding(name, problem, fix)
    except FAILURES as error:
        fix = _GRANT if isinstance(error, PermissionDenied) else CHECK_THE_CONNECTION
        return Finding(name, cause_of(error), fix)


def send(database: Any, request: Callable[..., Awaitable[T]], *args: Any) -> T:
    sender = own_requests.sender_for(database, THREADED, options.parse({}))
    result: T = run_to_end(own_requests.send_own_request(sender, request, *args))
    return result
