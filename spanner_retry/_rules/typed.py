"""Values that only an annotation can rebuild, such as a dataclass or an enum, through pydantic.

A stored value never names its class. The function's own annotation does, as it is now.
"""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .._runtime.interruptions import ignoring, raise_if_interruption

RETURN = "return"  # In place of a parameter's name.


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

    def dump(self, value: object) -> object:
        """As JSON has it. It must come back equal."""
        adapter = self._adapter()
        try:
            back = self.rebuild(plain := _dump(adapter, value))
            is_equal = type(back) is type(value) and back == value
        except Exception as error:  # A serializer or an `__eq__` of the user's may raise anything.
            raise_if_interruption(error)
            is_equal = False
        if not is_equal:
            raise AnnotationMismatch(
                "does not fit its annotation",
                "Annotate it with its exact type. Each field must fit its own, and none be NaN",
            )
        return plain

    def rebuild(self, plain: object) -> Any:
        adapter = self._adapter()
        try:
            [value] = adapter.validate_json(json.dumps([plain]), by_name=True, by_alias=False)
            kept = _dump(adapter, value)
        except Exception as error:
            raise_if_interruption(error)
            raise AnnotationMismatch(f"does not fit its annotation{_where(error)}") from None
        if (lost := _field_lost(plain, kept)) is not None:
            raise AnnotationMismatch(f"has a field {lost!a:.60} that its annotation lacks")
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
            raise AnnotationMismatch(
                f"has an annotation that cannot be used ({type(error).__name__})",
                "Import its classes at the top of the module, and use types that pydantic knows",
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


def _where(error: Exception) -> str:
    """Pydantic's own message quotes the value."""
    for each in getattr(error, "errors", list)():
        return f" ({each['type']} at {'.'.join(map(str, each['loc'][1:]))!a:.60})"
    return f" ({type(error).__name__})"
