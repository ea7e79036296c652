"""A message that this process holds, and one delivery of it."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from opentelemetry import baggage, context

from .._call.seam import SEAM
from .._runtime import checks
from .._runtime.callables import printable
from .._runtime.drivers import Event
from .._runtime.interruptions import ignoring, is_interruption, raise_if_interruption
from .._storage.annotations import Expected, annotation_of
from .._storage.decoding import Decoder
from .._storage.encoding import Encoder
from .._storage.refusals import Unfit
from .._telemetry import logs
from ..backoff import Backoff
from ..errors import GiveUp, RetryLater, TransactionUsageError
from .telemetry import OutboxTelemetry

# OpenTelemetry's baggage, such as a tenant, which a hook must also find under a relay.


_MOST_BYTES = 8192  # Of names and values. The W3C's header has the same limit.


def current_baggage() -> dict[str, object]:
    """What to store. A value that JSON lacks becomes text, as it would in a header."""
    found = {
        str(name): value if type(value) in (int, bool) else str(value)
        for name, value in baggage.get_all().items()
    }
    text = "".join([f"{name}{value}" for name, value in found.items()])
    if len(text.encode(errors="replace")) > _MOST_BYTES:
        raise Unfit("its OpenTelemetry baggage is over 8 KiB", "Take the large entries out of it")
    return found


@contextmanager
def restoring_baggage(stored: Mapping[str, object]) -> Iterator[None]:
    if not stored:
        yield
        return
    changed = context.get_current()
    for name, value in stored.items():
        changed = baggage.set_baggage(name, value, changed)
    token = context.attach(changed)
    try:
        yield
    finally:
        context.detach(token)


# A durable hook's arguments as text. This is a stored format: see docs/reference/tables.md.


# Takes "args" or "kwargs", the position or the keyword, the argument, and its annotation.
_Convert = Callable[[str, object, object, Expected], object]


def encode_call(
    call: functools.partial[Any], fn: Any, signature: inspect.Signature
) -> tuple[str, bool]:
    """Return the text, and whether the first format is too old for it."""
    encoder = Encoder("the message")

    def encode(part: str, key: object, value: object, annotation: Expected) -> object:
        encoder.location.keys = [part, key]
        return encoder.encode(value, annotation)

    args, kwargs = _converted(call.args, call.keywords, fn, signature, encode)
    if [name for name in kwargs if name.startswith("$")]:  # It would be taken for a tag.
        kwargs = {"$dict": list(kwargs.items())}
    stored = {"args": args, "kwargs": kwargs}
    entries = current_baggage()
    if entries:
        return encoder.text_of({"baggage": entries, **stored}), True
    return encoder.text_of(stored), encoder.needs_a_later_format


def baggage_in(text: str) -> dict[str, object]:
    """Read the trace's baggage from a message's stored arguments.

    It comes first, if at all. A row that is damaged fails when its arguments are decoded.
    """
    if text.startswith('{"baggage":'):
        with ignoring(ValueError, TypeError, RecursionError):
            return dict(json.loads(text)["baggage"])
    return {}


def decode_call(text: str, fn: Any, signature: inspect.Signature) -> functools.partial[Any]:
    def decode(_part: str, _key: object, plain: object, annotation: Expected) -> object:
        return Decoder().decode(plain, annotation)

    stored = json.loads(text)
    keywords = dict(stored["kwargs"].get("$dict", stored["kwargs"]))
    args, kwargs = _converted(stored["args"], keywords, fn, signature, decode)
    return functools.partial(fn, *args, **kwargs)


def _converted(
    args: Any, kwargs: dict[str, Any], fn: Any, signature: inspect.Signature, convert: _Convert
) -> tuple[list[object], dict[str, object]]:
    # Binding the arguments' positions and keywords shows which parameter takes each.
    bound = signature.bind(*range(len(args)), **{name: name for name in kwargs})
    annotations: dict[object, Expected] = {}
    for name, taken in bound.arguments.items():
        keys = taken if isinstance(taken, tuple | dict) else [taken]
        annotations |= dict.fromkeys(keys, annotation_of(fn, name))
    return (
        [convert("args", at, value, annotations[at]) for at, value in enumerate(args)],
        {key: convert("kwargs", key, value, annotations[key]) for key, value in kwargs.items()},
    )


# A message that this process holds, and one delivery of it.


_LONGEST_REASON = 500


@dataclass(frozen=True, eq=False)
class Durable:
    """A function that `@durable` has marked, with its options."""

    name: str
    fn: Callable[..., Any]
    signature: inspect.Signature
    inline: bool
    lease: float
    max_deliveries: int
    backoff: Backoff
    timeout: float | None
    delay: checks.Duration | Callable[..., object] | None
    order_key: Callable[..., object] | None
    import_: object  # Stands for the import, or the reload, of the module that defined it.


class Release(NamedTuple):
    """What to record of a message that was not delivered."""

    wait: float | None  # Until it is due again. `None` if it is dead.
    deliveries: int
    error: str | None = None


class Overdue(NamedTuple):
    """An ordered message that has timed out. It ends, with that release, once its thread has."""

    thread_ended: Event
    release: Release


@dataclass(eq=False)
class Message:
    """Its times are by this host's clock."""

    id: str
    durable: Durable
    arguments: str
    traceparent: str | None
    number: int = 1
    previous_delay: float = 0.0
    is_ordered: bool = False
    is_suspect: bool = False  # See `planning.is_suspect`.
    claimed_at: float = 0.0
    leased_at: float = 0.0  # Never after the server's lease began.
    is_lost: bool = False  # To another holder, or to an operator.
    started_at: float | None = None
    ended_at: float | None = None
    release: Release | None = None  # If it has ended without one, it was delivered.
    thread_ended: Event | None = None  # Of a sync hook that has timed out.
    overdue: Overdue | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def is_delivered(self) -> bool:
        return self.ended_at is not None and self.release is None

    @property
    def renew_at(self) -> float:
        return self.leased_at + self.durable.lease / 3

    def may_start(self, now: float) -> bool:
        """Whether the lease is ours, with time left to renew it."""
        return not self.is_lost and now < self.leased_at + self.durable.lease * 2 / 3

    def end(self, now: float, release: Release | None = None) -> None:
        self.release = release  # First, since another thread reads it once it sees `ended_at`.
        self.ended_at = now

    def left_running(self, thread_ended: Event) -> None:
        self.thread_ended = thread_ended

    def fail(self, now: float, release: Release) -> None:
        if self.is_ordered and self.thread_ended is not None:
            self.overdue = Overdue(self.thread_ended, release)
        else:
            self.end(now, release)

    def hand_back(self, now: float) -> None:
        """Give up a message that has not ended, for another relay to take.

        Unless it has ended. A hook that was interrupted may have left work under way.
        """
        if self.overdue is not None:
            return
        if self.started_at is None and not self.has_ended:
            self.end(now, Release(0, self.number - 1))
        elif not self.has_ended:
            self.end(now, Release(self.durable.lease, self.number))


@dataclass(frozen=True)
class Delivery:
    """What `current_delivery()` returns."""

    id: str  # The same at every delivery of a message.
    number: int  # Counts from 1.
    database: str  # Its full name.


class _Running(NamedTuple):
    delivery: Delivery | None
    depth: int  # How many deliveries this code is inside of.


_NOTHING = _Running(None, 0)
_running: ContextVar[_Running] = ContextVar("spanner_retry.delivery", default=_NOTHING)


def current_delivery() -> Delivery | Any:
    """The delivery whose durable hook is running, or `None` elsewhere."""
    # The annotation has `Any` for `None`, so that a hook need not check for what cannot happen.
    return _running.get().delivery


def delivery_depth() -> int:
    return _running.get().depth


async def deliver(
    message: Message,
    call: Callable[[Callable[[], Any], Durable], Awaitable[object]],
    telemetry: OutboxTelemetry,
    *,
    can_be_interrupted: bool,
) -> None:
    """Run the hook through `call`, and note on the message how that ended."""
    durable, started = message.durable, SEAM.clock()
    message.started_at = started
    with (
        restoring_baggage(baggage_in(message.arguments)),
        telemetry.delivery(durable.name, message.id, message.number, message.traceparent) as span,
    ):
        try:
            await _call_hook(message, call, telemetry.database)
        except BaseException as raised:
            if can_be_interrupted and is_interruption(raised, called=durable.fn):
                span.fail(raised)
                raise
            try:
                error = _only_error_in(raised)
                release = _release_after(error, message, SEAM.clock() - started)
            except Exception as broken:  # As from a `GiveUp` that never called its `__init__`.
                raise_if_interruption(broken)
                error = broken
                release = _release_after(broken, message, SEAM.clock() - started)
            if SEAM.skip_backoff and release.wait is not None:
                release = release._replace(wait=0.0)
            message.fail(SEAM.clock(), release)
            with ignoring(Exception):  # Reporting the user's error may run its code.
                if isinstance(error, RetryLater):
                    telemetry.postponed(span, durable.name, error.seconds)
                else:
                    telemetry.failed(
                        span, durable.name, message.id, message.number, error, release.wait
                    )
        else:
            message.end(SEAM.clock())
            telemetry.delivered(span, durable.name)


async def _call_hook(
    message: Message, call: Callable[[Callable[[], Any], Durable], Awaitable[object]], database: str
) -> None:
    hook = decode_call(message.arguments, message.durable.fn, message.durable.signature)
    delivery = Delivery(message.id, message.number, database)
    token = _running.set(_Running(delivery, delivery_depth() + 1))
    try:
        if isinstance(await call(hook, message.durable), GeneratorType | AsyncGeneratorType):
            raise TransactionUsageError("A hook returned a generator, which never ran.")
    finally:
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            _running.reset(token)


def _only_error_in(error: BaseException) -> BaseException:
    """A verdict counts even if a `TaskGroup` has wrapped it."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
    return inner if isinstance(inner, GiveUp | RetryLater) else error


def _release_after(error: BaseException, message: Message, duration: float) -> Release:
    durable, number = message.durable, message.number
    if isinstance(error, RetryLater):
        return Release(checks.number("seconds", error.seconds), number - 1)
    if isinstance(error, GiveUp):
        return Release(None, number, f"GiveUp: {printable(error.reason[:_LONGEST_REASON])}")
    if number >= durable.max_deliveries:
        return Release(None, number, logs.error_type(error))
    delay = durable.lease
    with ignoring(Exception):  # A broken backoff must not keep a failure from being recorded.
        drawn = durable.backoff.delay(
            attempt=number,
            attempt_duration=duration,
            previous_delay=message.previous_delay,
            rng=SEAM.rng,
        )
        delay = checks.number("delay", drawn)
    return Release(delay, number, logs.error_type(error))
