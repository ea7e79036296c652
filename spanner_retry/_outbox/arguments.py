"""A durable hook's arguments as text. This is a stored format: see docs/tables.md."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._rules import encoding
from .._rules.typed import Annotation

_WHERE = "the message"
_Convert = Callable[[object, str, Annotation], object]


def encode_call(call: partial[Any], fn: Any, signature: inspect.Signature) -> tuple[str, bool]:
    """The text, and whether any of it needs an annotation."""
    stored = {"args": list(call.args), "kwargs": call.keywords}
    with suppress(encoding.UnfitType):
        return encoding.encode(stored, _WHERE), False
    return encoding.encode(_converted(stored, fn, signature, encoding.by_annotation), _WHERE), True


def decode_call(text: str, fn: Any, signature: inspect.Signature) -> partial[Any]:
    def rebuilt(value: object, _where: str, annotation: Annotation) -> object:
        return encoding.rebuilt(value, annotation)

    stored = _converted(encoding.decode(text), fn, signature, rebuilt)
    return partial(fn, *stored["args"], **stored["kwargs"])


def _converted(stored: Any, fn: Any, signature: inspect.Signature, convert: _Convert) -> Any:
    # Binding the arguments' positions and keywords shows which parameter takes each.
    names: dict[object, str] = {}
    keywords = {name: name for name in stored["kwargs"]}
    for name, taken in signature.bind(*range(len(stored["args"])), **keywords).arguments.items():
        names |= dict.fromkeys(taken if isinstance(taken, tuple | dict) else [taken], name)

    def one(part: str, key: object, value: object) -> object:
        return convert(value, f"{_WHERE}[{part!r}][{key!r}]", Annotation(fn, names[key]))

    return {
        "args": [one("args", *pair) for pair in enumerate(stored["args"])],
        "kwargs": {key: one("kwargs", key, value) for key, value in stored["kwargs"].items()},
    }
