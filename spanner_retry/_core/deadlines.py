"""`deadline()`, which bounds several calls together, and the schedule that each call gets."""

import functools
import logging
import math
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..errors import TransactionUsageError
from .client import Sender
from .options import Options
from .overrides import OVERRIDES
from .runtime import checks
from .runtime.callables import short_name
from .runtime.drivers import Driver
from .state.schedule import Schedule
from .telemetry import logs


@dataclass(eq=False)
class _Block:
    """One entry into a `with deadline(...)` block."""

    # Becomes infinite at the block's exit, which frees the tasks that copied the context.
    ends: float
    was_used: bool = False


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("spanner_retry.deadlines", default=())


class _Deadline:
    """The context manager that `deadline()` returns.

    A `@contextmanager` could also be used as a decorator, and would not bound an `async def`.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._block = _Block(math.inf)

    def __enter__(self) -> None:
        if self._block.ends < math.inf:
            raise TransactionUsageError(
                "This deadline is already in use. Write `with deadline(seconds):` for each block."
            )
        self._block = _Block(OVERRIDES.clock() + self._seconds)
        _blocks.set((*[block for block in _blocks.get() if block.ends < math.inf], self._block))

    def __exit__(self, kind: object, *_: object) -> None:
        block = self._block
        block.ends = math.inf
        if not (block.was_used or block in _blocks.get() or kind is GeneratorExit):
            _warn_of_a_lost_deadline(sys._getframe(1).f_code)


@functools.lru_cache(maxsize=128)  # The cache limits the warning to once for each function.
def _warn_of_a_lost_deadline(code: CodeType) -> None:
    message = (
        "the deadline() in %(function)s bounded nothing, because its block began and ended in "
        "different contexts, as in a sync FastAPI dependency; make that an `async def`, or use "
        "deadline() in the endpoint itself"
    )
    logs.log(logging.WARNING, message, function=short_name(code.co_qualname))


def deadline(seconds: checks.Duration) -> AbstractContextManager[None]:
    """Bound all the calls in a `with` block together, including those in tasks that it starts.

    The block only ever shortens a call's own deadline. With no time left, a call sends nothing and
    raises `RetriesExhausted`.

    Args:
        seconds: The time for the whole block, as a number or a `timedelta`. Zero or less means
            that no time is left.

    Raises:
        TypeError: `seconds` is no number or `timedelta`.
        ValueError: `seconds` is infinite or NaN.
        TransactionUsageError: The result is entered again while its block is still running.

    Example:
        with deadline(2.5):
            run_with_retry(database, reserve, seat)
            run_with_retry(database, charge, customer)
    """
    return _Deadline(checks.seconds_left("seconds", seconds))


def schedule_for(options: Options) -> Schedule:
    """Build the schedule of a call that starts here and now."""
    policy, blocks = options.policy, _blocks.get()
    for block in blocks:
        block.was_used = True
    return Schedule(
        seconds=policy.deadline,
        shared_deadline=min([block.ends for block in blocks]) if blocks else math.inf,
        grace=policy.grace,
        max_attempts=policy.max_attempts,
        backoff=policy.backoff,
        budget=policy.budget,
        default_retry_delay=options.default_retry_delay,
        now=OVERRIDES.clock,
        rng=OVERRIDES.rng,
    )


def leave_shared_deadline() -> None:
    """Drop the caller's `deadline()`, in background work that has a context of its own."""
    _blocks.set(())


def sender_for(database: Any, driver: Driver, options: Options) -> Sender:
    """Build a sender for requests outside any call. Its deadline starts now."""
    return Sender(database, driver, schedule_for(options), lambda *_: nullcontext())
