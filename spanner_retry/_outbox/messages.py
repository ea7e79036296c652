"""A message that this process holds, and running its hook."""

import inspect
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from random import SystemRandom
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from .._rules import encoding
from .._runtime import checks
from .._runtime.interruptions import ignoring, is_interruption
from .._telemetry import logs
from ..backoff import Backoff
from ..errors import TransactionUsageError
from .current import Delivery, delivering
from .telemetry import OutboxTelemetry

_RNG = SystemRandom()


@dataclass(frozen=True, eq=False)
class Durable:
    name: str
    fn: Callable[..., Any]
    signature: inspect.Signature
    inline: bool
    lease: float
    max_deliveries: int
    backoff: Backoff
    import_: object  # Stands for the import, or the reload, of the module that defined it.


class Release(NamedTuple):
    """What to record of a message that was not delivered."""

    wait: float | None  # Until it is due again. `None` if it is dead.
    deliveries: int
    error_type: str | None = None


@dataclass(eq=False)
class Message:
    id: str
    durable: Durable
    arguments: str
    traceparent: str | None
    number: int = 1
    previous_delay: float = 0.0
    leased_at: float = 0.0  # By this host's clock, and never after the server's lease began.
    is_lost: bool = False  # To another holder, or to an operator.
    has_started: bool = False
    is_delivered: bool = False
    release: Release | None = None

    @property
    def has_ended(self) -> bool:
        return self.is_delivered or self.release is not None

    @property
    def renew_at(self) -> float:
        return self.leased_at + self.durable.lease / 3

    @property
    def expires_at(self) -> float:
        return self.leased_at + self.durable.lease

    def may_start(self, now: float) -> bool:
        """Whether the lease is ours, with time left to renew it."""
        return not self.is_lost and now < self.expires_at - self.durable.lease / 3

    def hand_back(self) -> None:
        """Unless it has ended. A hook that was interrupted may have left work under way."""
        if not self.has_ended:
            started = Release(self.durable.lease, self.number)
            self.release = started if self.has_started else Release(0, self.number - 1)


def encode_arguments(call: partial[Any]) -> str:
    return encoding.encode({"args": list(call.args), "kwargs": call.keywords}, "the message")


async def deliver(
    message: Message,
    call: Callable[[Callable[[], Any]], Awaitable[object]],
    telemetry: OutboxTelemetry,
    *,
    can_be_interrupted: bool,
) -> None:
    """Run the hook through `call`, and note on the message how that ended."""
    name, started = message.durable.name, time.monotonic()
    message.has_started = True
    with telemetry.delivery(name, message.id, message.number, message.traceparent) as span:
        try:
            stored = encoding.decode(message.arguments)
            with delivering(Delivery(message.id, message.number)):
                hook = partial(message.durable.fn, *stored["args"], **stored["kwargs"])
                if isinstance(await call(hook), GeneratorType | AsyncGeneratorType):
                    raise TransactionUsageError("A hook returned a generator, which never ran.")
        except BaseException as error:
            if can_be_interrupted and is_interruption(error, called=message.durable.fn):
                span.fail(error)
                raise
            delay = _delay(message, time.monotonic() - started)
            message.release = Release(delay, message.number, logs.error_type(error))
            telemetry.failed(span, name, message.id, message.number, error, delay)
        else:
            message.is_delivered = True
            telemetry.delivered(span, name)


def _delay(message: Message, duration: float) -> float | None:
    durable = message.durable
    if message.number >= durable.max_deliveries:
        return None
    with ignoring(Exception):  # A broken backoff must not keep a failure from being recorded.
        delay = durable.backoff.delay(
            attempt=message.number,
            attempt_duration=duration,
            previous_delay=message.previous_delay,
            rng=_RNG,
        )
        return checks.number("delay", delay)
    return durable.lease
