"""Taking an instance apart, and putting it together again without running its class's code."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, get_type_hints

from .._core.runtime.callables import cached_by_class, class_names
from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import MISSING, fields_of, first_base, slots_of

# How to get the plain value out of an instance of a subclass. `str(value)` may return `value`.
BUILT_IN_BASES: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    Decimal: Decimal,
    tuple: tuple,
    frozenset: frozenset,
    list: list,
    set: set,
    dict: lambda value: dict(value.items()),
}
# A `Default` takes the values of the other fields, and returns a field's default or `MISSING`.
Default = Callable[[dict[str, Any]], object]


@dataclass
class Parts:
    """The state of an instance, split up as it is stored."""

    fields: dict[str, Any] = field(default_factory=dict)  # The fields that the class declares.
    attributes: dict[str, Any] = field(default_factory=dict)  # Undeclared and private attributes.
    extra: dict[str, Any] = field(default_factory=dict)  # The extra fields of a pydantic model.
    unset: list[str] = field(default_factory=list)  # A model's fields that were not passed.
    value: Any = MISSING  # The plain value, if the class extends a built-in type.


@cached_by_class
def built_in_base(kind: type) -> Any:
    """Return the built-in type that a class extends, or `None`."""
    return first_base(kind, BUILT_IN_BASES)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_a_value(kind: type) -> bool:
    """Tell whether a class's instances are stored with a `Parts.value`."""
    return _is_a_url(kind) or bool(built_in_base(kind) and not is_named_tuple(kind))


@cached_by_class
def is_model(kind: type) -> bool:
    """Tell whether a class is a pydantic model, without importing pydantic."""
    return "pydantic.BaseModel" in class_names(kind)


def pydantic_fields(kind: Any) -> Any:
    """Return pydantic's `FieldInfo` for each field of a model, or of one of its dataclasses.

    A model has `__pydantic_fields__` only from pydantic 2.10.
    """
    return kind.model_fields if is_model(kind) else getattr(kind, "__pydantic_fields__", {})


@cached_by_class
def excluded_fields(kind: Any) -> list[str]:
    """List the fields that have pydantic's `Field(exclude=True)`, in any kind of class."""
    marks = list(pydantic_fields(kind).items())
    if not marks:  # Pydantic obeys the marks of a plain class too, without collecting them.
        marks = [(n, each.default) for n, each in getattr(kind, "__dataclass_fields__", {}).items()]
        with ignoring(Exception):  # Pydantic cannot use unresolvable annotations either.
            for name, hint in get_type_hints(kind, include_extras=True).items():
                marks += [(name, each) for each in getattr(hint, "__metadata__", ())]
    return [name for name, each in marks if _is_field_info(each) and each.exclude is True]


def _is_field_info(value: object) -> bool:
    return "pydantic.FieldInfo" in class_names(type(value))


@cached_by_class
def declared_fields(kind: Any) -> dict[str, Default]:
    """Map each field of a class, in order, to a function that gives its default."""
    if is_model(kind):
        fields = kind.model_fields
        return {name: functools.partial(_model_default, each) for name, each in fields.items()}
    if dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        return {each.name: functools.partial(_dataclass_default, each) for each in fields}
    if is_named_tuple(kind):
        return {name: functools.partial(_tuple_default, kind, name) for name in kind._fields}
    fields = getattr(kind, "__attrs_attrs__", ())
    return {each.name: functools.partial(_attrs_default, each) for each in fields}


def _model_default(info: Any, others: dict[str, Any]) -> object:
    if info.is_required():
        return MISSING
    # From pydantic 2.10, a factory may take the other fields.
    takes_others = "validated_data" in info.get_default.__code__.co_varnames
    given = {"validated_data": others} if takes_others else {}
    default = info.get_default(call_default_factory=True, **given)
    if info.validate_default:  # As in `Field("0.00", validate_default=True)`, for a Decimal.
        return sys.modules["pydantic"].TypeAdapter(info.annotation).validate_python(default)
    return default


def _dataclass_default(info: Any, others: dict[str, Any]) -> object:
    if info.default_factory is not dataclasses.MISSING:
        return info.default_factory()
    if _is_field_info(info.default):
        return _model_default(info.default, others)
    return MISSING if info.default is dataclasses.MISSING else info.default


def _tuple_default(kind: Any, name: str, _others: dict[str, Any]) -> object:
    return kind._field_defaults.get(name, MISSING)


def _attrs_default(info: Any, others: dict[str, Any]) -> object:
    attrs, default = sys.modules["attr"], info.default
    if default is attrs.NOTHING:
        return MISSING
    if isinstance(default, attrs.Factory):
        arguments = [SimpleNamespace(**others)] if default.takes_self else []
        default = default.factory(*arguments)
    return info.converter(default) if callable(info.converter) else default


def take_apart(value: Any) -> Parts:
    """Collect an instance's fields, its other attributes and its built-in value."""
    kind = type(value)
    names = declared_fields(kind)
    own = vars(value) if is_model(kind) else fields_of(value)
    parts = Parts({name: own[name] if name in own else getattr(value, name) for name in names})
    if not hasattr(kind, "__mapper__"):  # The rest of a mapped object belongs to its session.
        parts.attributes = {name: each for name, each in own.items() if name not in names}
    parts.attributes.pop("__orig_class__", None)  # `Box[int](...)` leaves this attribute.
    if "_attrs_cached_hash" in parts.attributes:  # Another process hashes differently.
        parts.attributes["_attrs_cached_hash"] = None
    if is_model(kind):
        parts.attributes |= value.__pydantic_private__ or {}
        parts.extra = value.model_extra or {}
        parts.unset = [name for name in names if name not in value.model_fields_set]
    elif _is_a_url(kind):
        parts = Parts(value=str(value))
    elif is_a_value(kind):
        parts.value = BUILT_IN_BASES[built_in_base(kind)](value)
    return parts


def put_together(kind: Any, parts: Parts) -> Any:
    """Make an instance from its parts, with no constructor, validator or setter."""
    if _is_a_url(kind):
        return kind(parts.value)
    instance = _bare_instance(kind, parts)
    attributes = parts.attributes if is_named_tuple(kind) else parts.fields | parts.attributes
    if is_model(kind):
        _fill_model(instance, attributes, parts)
    else:
        slots = slots_of(kind)
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(instance, value)
            else:
                vars(instance)[name] = value  # `setattr` could run a descriptor that validates.
    return instance


def _bare_instance(kind: Any, parts: Parts) -> Any:
    """Make an instance with no attributes, as its kind of class requires."""
    base = built_in_base(kind)
    if is_named_tuple(kind):
        return tuple.__new__(kind, parts.fields.values())
    if base is not None:
        instance = base.__new__(kind, parts.value)
        if base in (list, set, dict):
            base.__init__(instance, parts.value)
        return instance
    if hasattr(kind, "__mapper__"):  # SQLAlchemy keeps a state beside each instance.
        kind.__mapper__.registry.configure()
        return kind.__mapper__.class_manager.new_instance()
    return object.__new__(kind)


def _fill_model(model: Any, attributes: dict[str, Any], parts: Parts) -> None:
    """Set a model's state as `pickle` does. `model_construct` would run `model_post_init`."""
    kind = type(model)
    private = {}
    for name, info in kind.__private_attributes__.items():
        if name in attributes:
            private[name] = attributes.pop(name)
        elif info.default_factory is not None:
            private[name] = info.default_factory()
        elif info.default is not sys.modules["pydantic_core"].PydanticUndefined:
            private[name] = info.get_default()
    allows_extra = kind.model_config.get("extra") == "allow"
    state = {
        "__dict__": vars(model) | attributes,
        "__pydantic_fields_set__": {*parts.fields, *parts.extra} - {*parts.unset},
        "__pydantic_extra__": parts.extra if allows_extra or parts.extra else None,
        "__pydantic_private__": private if kind.__private_attributes__ else None,
    }
    pydantics = [base for base in kind.__mro__ if base.__module__.startswith("pydantic.")]
    own: list[Any] = [base for base in pydantics if "__setstate__" in vars(base)]
    own[0].__setstate__(model, state)


@cached_by_class
def _is_a_url(kind: type) -> bool:
    """Tell whether a class is one of pydantic's URLs, which have to be made from their text."""
    return kind.__module__.startswith("pydantic") and hasattr(kind, "unicode_string")
