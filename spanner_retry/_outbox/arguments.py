"""A durable hook's arguments as text. This is a stored format: see docs/tables.md."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

from .._runtime.interruptions import ignoring
from .._storage.annotations import Expected, annotation_of
from .._storage.decoding import Decoder
from .._storage.encoding import Encoder
from . import baggage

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
    if entries := baggage.current_baggage():
        return encoder.text_of({"baggage": entries, **stored}), True
    return encoder.text_of(stored), encoder.needs_a_later_format


def baggage_in(text: str) -> dict[str, object]:
    """It comes first, if at all. A row that is damaged fails when its arguments are decoded."""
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
