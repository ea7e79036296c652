"""Reading what earlier releases stored. Nothing is written in these formats.

Rows outlive a deploy, so every format stays readable. `tests/released` holds rows of each, and
docs/reference/tables.md describes them.
"""

import dataclasses
import enum
import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, get_type_hints

from .._core.runtime.interruptions import raise_if_interruption
from .annotations import AnnotationMismatch, Expected
from .objects import is_model

# Keys in formats 1 to 3. Their fingerprints also leave out an object's undeclared attributes.


def name_in_old_fingerprint(version: int, name: str, full_name: str) -> str:
    """Return a function's name as a key of that format has it. Format 3 added module and class."""
    return name if version < 3 else full_name


def parse_old_json_body(body: bytes) -> object:
    """Parse a request's JSON as old fingerprints did, with every number as a `Decimal`."""
    return json.loads(body, parse_float=Decimal, parse_int=Decimal)


def complete_old_answer(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that an old HTTP answer lacks. Any status from 400 counts as raised."""
    return {"was_raised": stored["status"] >= 400, "hides": None} | stored


# Messages in formats 1 to 4. They have today's columns, and those in these two have an order key.

OLD_ORDERED_FORMATS = 2, 4


# `$typed` values, in format 2 of keys and formats 3 and 4 of the outbox.
#
# Such a value is pydantic's JSON and names no class, so it can only be rebuilt by validating it.


def rebuild_by_validating(stored: Any, annotation: Expected) -> Any:
    """Validate a `$typed` value as the annotation's type, and refuse it if a field is lost."""
    if not annotation.members:
        raise AnnotationMismatch("has no annotation to be rebuilt by")
    plain = stored["value"]
    derived = dict(stored.get("derived", {}))  # The fields that have `init=False`, by path.
    try:
        adapter = _adapter_for(annotation.hints()[0].resolved())
        value = _validate(adapter, plain)
        for path, part in _walk(value):
            _set_derived_fields(part, path, derived)
        text = adapter.dump_json((value,), by_alias=False, round_trip=True, warnings=False)
    except AnnotationMismatch:
        raise
    except Exception as error:  # A validator of the user's may raise anything.
        raise_if_interruption(error)
        raise AnnotationMismatch(_misfit(error)) from None
    [kept] = json.loads(text)
    lost = {path.lstrip(".") for path in derived} or _names_in(plain) - _names_in(kept)
    if lost:  # Pydantic silently drops a field that it does not know.
        raise AnnotationMismatch(f"has a field {min(lost)!a:.60} that its annotation lacks")
    unset = set(stored.get("unset", ()))  # `model_dump(exclude_unset=True)` leaves these out.
    for path, part in _walk(value):
        if is_model(type(part)):
            fields = part.model_fields_set
            fields -= {name for name in fields if f"{path}.{name}" in unset}
    return value


def _set_derived_fields(owner: Any, path: str, derived: dict[str, object]) -> None:
    """Move a dataclass's `init=False` fields out of `derived` and onto the instance."""
    for field in _dataclass_fields(owner):
        if not field.init and f"{path}.{field.name}" in derived:
            adapter = _adapter_for(get_type_hints(type(owner))[field.name])
            value = _validate(adapter, derived.pop(f"{path}.{field.name}"))
            object.__setattr__(owner, field.name, value)


def _adapter_for(kind: Any) -> Any:
    try:
        import pydantic
    except ImportError:
        raise AnnotationMismatch(
            "needs pydantic to be rebuilt", "Install it: pip install 'pydantic>=2.11'"
        ) from None
    config = pydantic.ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
    )
    return pydantic.TypeAdapter(tuple[kind], config=config)  # A class alone would take no config.


def _validate(adapter: Any, plain: object) -> Any:
    return adapter.validate_json(json.dumps([plain]), by_name=True, by_alias=False)[0]


def _names_in(plain: object, path: str = "") -> set[str]:
    """Collect the path of each key, without positions, since a set's order varies by process."""
    names = set()
    if isinstance(plain, dict):
        for name, part in plain.items():
            names |= {path + name, *_names_in(part, f"{path}{name}.")}
    elif isinstance(plain, list):
        for part in plain:
            names |= _names_in(part, path)
    return names


def _misfit(error: Exception) -> str:
    """Say where a value does not fit. Pydantic's own message would quote the value."""
    why = type(error).__name__
    for each in getattr(error, "errors", list)()[:1]:
        where = ".".join(map(str, each["loc"][1:]))
        why = f"{each['type']} at {where!a:.60}" if where else each["type"]
    return f"does not fit its annotation ({why})"


def _walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a value and all of its parts, each with its path of field names and positions."""
    yield path, value
    parts: dict[object, object]
    if is_model(type(value)):
        parts = {name: getattr(value, name) for name in type(value).model_fields}
        parts |= (value.model_extra or {}) | (value.__pydantic_private__ or {})
    else:
        parts = {field.name: getattr(value, field.name) for field in _dataclass_fields(value)}
    if not parts and isinstance(value, list | tuple | dict) and not isinstance(value, enum.Enum):
        parts = dict(enumerate(value.items() if isinstance(value, dict) else value))
    for key, part in parts.items():
        yield from _walk(part, f"{path}.{key}")


def _dataclass_fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    is_an_instance = dataclasses.is_dataclass(value) and not isinstance(value, type | enum.Enum)
    return dataclasses.fields(value) if is_an_instance else ()
