"""Which delivery the running code belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from .._core import context
from .._rules.attempt import Stage


@dataclass(frozen=True)
class Delivery:
    """What `current_delivery()` returns."""

    id: str  # The same at every delivery of a message.
    number: int  # Counts from 1.


# The delivery, and the attempt among whose hooks it runs, if any.
_running: ContextVar[tuple[Delivery | None, context.AttemptContext | None]] = ContextVar(
    "spanner_retry.delivery", default=(None, None)
)


def current_delivery() -> Delivery | None:
    """The delivery whose durable hook is running, or `None` elsewhere."""
    return _running.get()[0]


@contextmanager
def delivering(delivery: Delivery) -> Iterator[None]:
    token = _running.set((delivery, context.current.get()))
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            _running.reset(token)


def is_in_a_plain_hook() -> bool:
    found = context.current.get()
    is_a_hook = found is not None and found.attempt.stage is Stage.HOOKS
    return is_a_hook and _running.get()[1] is not found
