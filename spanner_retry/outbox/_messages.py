"""A message that this process holds: its hook, its lease and its stored arguments."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from opentelemetry import baggage, context

from .._core.runtime import checks
from .._core.runtime.drivers import Event
from .._core.runtime.interruptions import ignoring
from .._stored.annotations import Expected, annotation_of
from .._stored.decoding import Decoder
from .._stored.encoding import Encoder, Unfit
from ..backoff import Backoff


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

    wait: float | None  # Seconds until the message is due again, or `None` if it is dead.
    deliveries: int
    error: str | None = None


class Overdue(NamedTuple):
    """An ordered message that has timed out. It ends with `release` once its hook's thread has."""

    thread_ended: Event
    release: Release


@dataclass(eq=False)
class Message:
    """A message that is leased to this process. Its times are by this host's clock."""

    id: str
    durable: Durable
    arguments: str
    traceparent: str | None
    number: int = 1
    previous_delay: float = 0.0
    is_ordered: bool = False
    is_suspect: bool = False  # See `planning.is_suspect`.
    claimed_at: float = 0.0
    leased_at: float = 0.0  # This is never later than the start of the lease on the server.
    is_lost: bool = False  # True if another holder or an operator has taken the message.
    started_at: float | None = None
    ended_at: float | None = None
    release: Release | None = None  # A message that has ended with no release was delivered.
    has_timed_out: bool = False  # Whether the hook ran past its `timeout`.
    thread_ended: Event | None = None  # The end of the thread of a sync hook that has timed out.
    overdue: Overdue | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def is_delivered(self) -> bool:
        return self.ended_at is not None and self.release is None

    @property
    def moves_a_line(self) -> bool:
        """Whether recording the delivery frees the next message with the same order key."""
        return self.is_ordered and self.is_delivered

    @property
    def renew_at(self) -> float:
        return self.leased_at + self.durable.lease / 3

    def may_start(self, now: float) -> bool:
        """Return whether the lease is still ours, with time left for a renewal."""
        return not self.is_lost and now < self.leased_at + self.durable.lease * 2 / 3

    def end(self, now: float, release: Release | None = None) -> None:
        """End the delivery. With no `release`, the message counts as delivered."""
        self.release = release  # Set first, since other threads read it once `ended_at` is set.
        self.ended_at = now

    def fail(self, now: float, release: Release) -> None:
        """End a failed delivery. An ordered message waits for its hook's thread to end first."""
        if self.is_ordered and self.thread_ended is not None:
            self.overdue = Overdue(self.thread_ended, release)
        else:
            self.end(now, release)

    def hand_back(self, now: float) -> None:
        """Give up an unfinished message, for another relay to take.

        A message whose hook had started waits out a lease, since work may still be under way.
        """
        if self.has_ended or self.overdue is not None:
            return
        if self.started_at is None:
            self.end(now, Release(0, self.number - 1))
        else:
            self.end(now, Release(self.durable.lease, self.number))


# A durable hook's arguments as text. This is a stored format: see docs/reference/tables.md.


# Takes "args" or "kwargs", the position or the keyword, the argument, and its annotation.
_Convert = Callable[[str, object, object, Expected], object]


def encode_call(call: functools.partial[Any], fn: Any, signature: inspect.Signature) -> str:
    """Encode a hook's arguments and the current baggage as the text that a message stores."""
    encoder = Encoder("the message")

    def encode(part: str, key: object, value: object, annotation: Expected) -> object:
        encoder.location.keys = [part, key]
        return encoder.encode(value, annotation)

    args, kwargs = _converted(call.args, call.keywords, fn, signature, encode)
    if [name for name in kwargs if name.startswith("$")]:  # It would be taken for a tag.
        kwargs = {"$dict": list(kwargs.items())}
    stored = {"args": args, "kwargs": kwargs}
    entries = current_baggage()
    return encoder.text_of({"baggage": entries, **stored} if entries else stored)


def baggage_in(text: str) -> dict[str, object]:
    """Read the trace's baggage from a message's stored arguments.

    It comes first, if at all. A row that is damaged fails when its arguments are decoded.
    """
    if text.startswith('{"baggage":'):
        with ignoring(ValueError, TypeError, RecursionError):
            return dict(json.loads(text)["baggage"])
    return {}


def decode_call(text: str, fn: Any, signature: inspect.Signature) -> functools.partial[Any]:
    """Rebuild the call of a hook from a message's stored arguments."""

    def decode(_part: str, _key: object, plain: object, annotation: Expected) -> object:
        return Decoder().decode(plain, annotation)

    stored = json.loads(text)
    keywords = dict(stored["kwargs"].get("$dict", stored["kwargs"]))
    args, kwargs = _converted(stored["args"], keywords, fn, signature, decode)
    return functools.partial(fn, *args, **kwargs)


def _converted(
    args: Any, kwargs: dict[str, Any], fn: Any, signature: inspect.Signature, convert: _Convert
) -> tuple[list[object], dict[str, object]]:
    """Encode or decode each argument, by the annotation of its parameter."""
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


# OpenTelemetry's baggage, such as a tenant, which a hook must also find under a relay.


_MOST_BYTES = 8192  # The limit on the baggage's names and values, as in the W3C's header.


def current_baggage() -> dict[str, object]:
    """Return the baggage to store. A value that JSON lacks becomes text, as in a header."""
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
    """Make the stored baggage the current one, for a block."""
    changed = context.get_current()
    for name, value in stored.items():
        changed = baggage.set_baggage(name, value, changed)
    token = context.attach(changed)
    try:
        yield
    finally:
        context.detach(token)
