"""Values that only an annotation can rebuild, such as a dataclass or an enum, through pydantic.

A stored value never names its class. The function's own annotation does, as it is now.
"""

import dataclasses
import enum
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from .._runtime.callables import name_of
from .._runtime.interruptions import ignoring, raise_if_interruption

RETURN = "return"  # In place of a parameter's name.
_FIX = (
    "Annotate it, and each of its fields, with the exact type. `Any` keeps only what JSON has, and "
    "classes in a union need a Literal field to tell them apart. An enum's values must be strings "
    "or ints, and as a dict's key it must have strings or be an IntEnum. NaN, secrets, excluded "
    "fields and classes that compare by identity cannot be stored"
)


class AnnotationMismatch(ValueError):
    """The value and the annotation do not fit each other. The text holds none of the value."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem)
        self.fix = fix


class Annotation:
    """That of one parameter of a function, or of its result. It is resolved only when used."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._name = name

    def exists(self) -> bool:
        return self._as_written() not in (inspect.Signature.empty, Any, "Any")

    def dump(self, value: object) -> dict[str, object]:
        """As JSON has it. It must come back equal."""
        adapter = self._adapter()
        try:
            stored: dict[str, Any] = {"value": _dump(adapter, value)}
            if unset := [f"{path}.{name}" for path, name in _unset_fields(value)]:
                stored["unset"] = unset
            for path, owner, name in _derived_fields(value):
                plain = _dump(_adapter_of_field(owner, name), getattr(owner, name))
                stored.setdefault("derived", {})[path] = plain
            change = _first_change(value, self.rebuild(stored))
        except Exception as error:  # A serializer or an `__eq__` of the user's may raise anything.
            raise_if_interruption(error)
            is_ours = isinstance(error, AnnotationMismatch)
            raise AnnotationMismatch(str(error) if is_ours else _misfit(error), _FIX) from None
        if change is not None:
            raise AnnotationMismatch(f"does not fit its annotation ({change})", _FIX)
        return stored

    def rebuild(self, stored: Any) -> Any:
        adapter, plain = self._adapter(), stored["value"]
        derived = dict(stored.get("derived", {}))
        try:
            value = _validate(adapter, plain)
            for path, owner, name in _derived_fields(value) if derived else ():
                if path in derived:
                    part = _validate(_adapter_of_field(owner, name), derived.pop(path))
                    object.__setattr__(owner, name, part)  # It may be frozen.
            kept = _dump(adapter, value)
        except Exception as error:
            raise_if_interruption(error)
            raise AnnotationMismatch(_misfit(error)) from None
        if (lost := min(derived).lstrip(".") if derived else _field_lost(plain, kept)) is not None:
            raise AnnotationMismatch(f"has a field {lost!a:.60} that its annotation lacks")
        if unset := set(stored.get("unset", ())):  # `model_dump(exclude_unset=True)` goes by them.
            for path, model in _models(value):
                fields = model.model_fields_set
                fields -= {name for name in fields if f"{path}.{name}" in unset}
        return value

    def _as_written(self) -> Any:
        with ignoring(TypeError, ValueError):  # A builtin has no signature.
            signature = inspect.signature(self._fn)
            if self._name == RETURN:
                return signature.return_annotation
            if self._name in signature.parameters:
                return signature.parameters[self._name].annotation
        return inspect.Signature.empty

    def _adapter(self) -> Any:
        if not self.exists():
            raise AnnotationMismatch("has no annotation to be rebuilt by")
        # Only this one is resolved. Another may name what is imported only for a type checker.
        holder = SimpleNamespace(__annotations__={"value": self._as_written()})
        try:
            hints = typing.get_type_hints(holder, *_namespaces(self._fn), include_extras=True)
            with ignoring(TypeError):  # Not every annotation can be hashed.
                return _cached_adapter_for(hints["value"])
            return _adapter_for(hints["value"])
        except AnnotationMismatch:
            raise
        except Exception as error:
            raise_if_interruption(error)
            why = str(error).partition("\n")[0]
            raise AnnotationMismatch(
                f"has an annotation that cannot be used ({type(error).__name__}: {why!a:.200})",
                "Use types that pydantic knows, and that have a name at the top of the module",
            ) from error


def _adapter_for(kind: Any) -> Any:
    try:
        import pydantic
    except ImportError:
        raise AnnotationMismatch(
            "needs pydantic to be rebuilt", "Install it: pip install 'spanner-retry[typed]'"
        ) from None
    config = pydantic.ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
    )
    return pydantic.TypeAdapter(tuple[kind], config=config)  # A class alone would take no config.


_cached_adapter_for = functools.lru_cache(maxsize=1024)(_adapter_for)


def _adapter_of_field(owner: object, name: str) -> Any:
    return _cached_adapter_for(typing.get_type_hints(type(owner))[name])


def _validate(adapter: Any, plain: object) -> Any:
    return adapter.validate_json(json.dumps([plain]), by_name=True, by_alias=False)[0]


def _dump(adapter: Any, value: object) -> object:
    text = adapter.dump_json((value,), by_alias=False, round_trip=True, warnings=False)
    return json.loads(text)[0]


def _namespaces(fn: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The names that a function can see: its module's, and those that it closes over."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    if not hasattr(fn, "__globals__"):
        fn = type(fn).__call__
    local = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with ignoring(ValueError):  # It has no value yet.
            local[name] = cell.cell_contents
    return fn.__globals__, local


def _field_lost(stored: object, kept: object) -> str | None:
    """Pydantic drops an unknown field without a word."""
    pairs: list[tuple[object, object]] = []
    if isinstance(stored, dict) and isinstance(kept, dict):
        if names := stored.keys() - kept.keys():
            return str(min(names))
        pairs = [(value, kept[name]) for name, value in stored.items()]
    elif isinstance(stored, list) and isinstance(kept, list):
        pairs = list(zip(stored, kept, strict=False))
    return next((lost for pair in pairs if (lost := _field_lost(*pair)) is not None), None)


def _misfit(error: Exception) -> str:
    """Pydantic's own message quotes the value."""
    why = type(error).__name__
    for each in getattr(error, "errors", list)()[:1]:
        where = ".".join(map(str, each["loc"][1:]))
        why = f"{each['type']} at {where!a:.60}" if where else each["type"]
    return f"does not fit its annotation ({why})"


def _parts(value: Any) -> dict[object, object] | None:
    """What a value holds, by field or by position. `None` if it is to be taken as a whole."""
    if _is_model(value):
        fields: dict[object, object] = {n: getattr(value, n) for n in type(value).model_fields}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | dict) and not isinstance(value, enum.Enum):
        return dict(enumerate(value.items() if isinstance(value, dict) else value))
    return None


def _is_model(value: object) -> bool:
    return hasattr(type(value), "model_fields_set")


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | enum.Enum)


def _walk(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, value
    for key, part in (_parts(value) or {}).items():
        yield from _walk(part, f"{path}.{key}")


def _models(value: object) -> Iterator[tuple[str, Any]]:
    return ((path, part) for path, part in _walk(value) if _is_model(part))


def _derived_fields(value: object) -> Iterator[tuple[str, object, str]]:
    """Those with `init=False`. Their class would compute them anew, perhaps from today's rates."""
    for path, part in _walk(value):
        for field in dataclasses.fields(part) if _is_dataclass(part) else ():
            if not field.init:
                yield f"{path}.{field.name}", part, field.name


def _unset_fields(value: object) -> Iterator[tuple[str, str]]:
    for path, model in _models(value):
        yield from ((path, n) for n in type(model).model_fields if n not in model.model_fields_set)


def _first_change(value: Any, back: Any, path: str = "") -> str | None:
    """This is stricter than `==`, for which an enum's member can equal a plain string."""
    parts, parts_back = _parts(value), _parts(back) or {}
    if isinstance(value, datetime) and isinstance(back, datetime):
        # Only the offset of a zone is kept, and `==` would then deny a time in a repeated hour.
        is_same = datetime.isoformat(value) == datetime.isoformat(back)
        is_same &= not getattr(value, "nanosecond", 0) % 1000
    elif type(value) is not type(back):
        # A field may be an int that comes back as a float, or a dict of the client's own class.
        has_names = isinstance(value, enum.Enum) or hasattr(value, "_fields")
        is_same = bool(path) and not has_names and value == back
    elif parts is None:
        is_same = value == back
    else:
        kind: Any = type(value)
        is_same = parts.keys() == parts_back.keys() and kind.__eq__ is not object.__eq__
    if not is_same:
        where = f" at {path[1:]!a:.60}" if path else ""
        return f"the {name_of(type(value))}{where} would come back as another {name_of(type(back))}"
    changes = (_first_change(v, parts_back[k], f"{path}.{k}") for k, v in (parts or {}).items())
    return next(filter(None, changes), None)
