"""Reading a `$typed` value, which only format 2 of keys and formats 3 and 4 of the outbox have.

It is pydantic's JSON and names no class, so it can only be rebuilt by validating it.
"""

import dataclasses
import enum
import json
import typing
from collections.abc import Iterator
from typing import Any

from .._runtime.interruptions import raise_if_interruption
from .annotations import Expected
from .objects import is_model
from .refusals import AnnotationMismatch


def rebuild_by_validating(stored: Any, annotation: Expected) -> Any:
    if not annotation.members:
        raise AnnotationMismatch("has no annotation to be rebuilt by")
    plain = stored["value"]
    derived = dict(stored.get("derived", {}))  # Fields with `init=False`, by path.
    try:
        adapter = _adapter_for(annotation.hints()[0].resolved())
        value = _validate(adapter, plain)
        for path, owner, name in _derived_fields(value):
            if path in derived:
                field = _adapter_for(typing.get_type_hints(type(owner))[name])
                object.__setattr__(owner, name, _validate(field, derived.pop(path)))
        kept = _dump(adapter, value)
    except AnnotationMismatch:
        raise
    except Exception as error:  # A validator of the user's may raise anything.
        raise_if_interruption(error)
        raise AnnotationMismatch(_misfit(error)) from None
    lost = {path.lstrip(".") for path in derived} or _names_in(plain) - _names_in(kept)
    if lost:  # Pydantic drops an unknown field without a word.
        raise AnnotationMismatch(f"has a field {min(lost)!a:.60} that its annotation lacks")
    unset = set(stored.get("unset", ()))  # `model_dump(exclude_unset=True)` goes by them.
    for path, part in _walk(value):
        if is_model(type(part)):
            fields = part.model_fields_set
            fields -= {name for name in fields if f"{path}.{name}" in unset}
    return value


def _adapter_for(kind: Any) -> Any:
    try:
        import pydantic
    except ImportError:
        raise AnnotationMismatch(
            "needs pydantic to be rebuilt", "Install it: pip install pydantic"
        ) from None
    config = pydantic.ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
    )
    return pydantic.TypeAdapter(tuple[kind], config=config)  # A class alone would take no config.


def _validate(adapter: Any, plain: object) -> Any:
    return adapter.validate_json(json.dumps([plain]), by_name=True, by_alias=False)[0]


def _dump(adapter: Any, value: object) -> object:
    text = adapter.dump_json((value,), by_alias=False, round_trip=True, warnings=False)
    return json.loads(text)[0]


def _names_in(plain: object, path: str = "") -> set[str]:
    """The path of each key. Positions are left out, as each process orders a set in its own way."""
    names = set()
    if isinstance(plain, dict):
        for name, part in plain.items():
            names |= {path + name, *_names_in(part, f"{path}{name}.")}
    elif isinstance(plain, list):
        for part in plain:
            names |= _names_in(part, path)
    return names


def _misfit(error: Exception) -> str:
    """Pydantic's own message quotes the value."""
    why = type(error).__name__
    for each in getattr(error, "errors", list)()[:1]:
        where = ".".join(map(str, each["loc"][1:]))
        why = f"{each['type']} at {where!a:.60}" if where else each["type"]
    return f"does not fit its annotation ({why})"


def _parts(value: Any) -> dict[object, object] | None:
    """What a value holds, by field or by position. `None` if it is to be taken as a whole."""
    if is_model(type(value)):
        fields: dict[object, object] = {n: getattr(value, n) for n in type(value).model_fields}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | dict) and not isinstance(value, enum.Enum):
        return dict(enumerate(value.items() if isinstance(value, dict) else value))
    return None


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | enum.Enum)


def _walk(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, value
    for key, part in (_parts(value) or {}).items():
        yield from _walk(part, f"{path}.{key}")


def _derived_fields(value: object) -> Iterator[tuple[str, object, str]]:
    for path, part in _walk(value):
        for field in dataclasses.fields(part) if _is_dataclass(part) else ():
            if not field.init:
                yield f"{path}.{field.name}", part, field.name
