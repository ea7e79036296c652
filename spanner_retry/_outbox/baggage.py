"""OpenTelemetry's baggage, such as a tenant, which a hook must also find under a relay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import baggage, context

from .._storage.refusals import Unfit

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
