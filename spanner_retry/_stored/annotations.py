"""What an annotation allows at each position in a value.

Nothing is resolved until it is needed. So a plain value costs nothing, and a function may have
other annotations that only a type checker can resolve.
"""

import dataclasses
import enum
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, NamedTuple

from .._core.runtime.callables import annotations_of, cached_by_class, innermost, signature_of
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.runtime.objects import MISSING, closure_of, is_record
from . import scalars
from .objects import pydantic_fields

RETURN = "return"  # Stands for the result where a parameter's name is expected.
_SELF = "<Self>"  # The local name under which a field's annotation finds its own class.
_BUILT_IN = NoneType, bool, int, str, list, tuple, dict, set, frozenset
_NEED_NO_NAME = "builtins", "collections", "collections.abc", "typing", "types"
_WRAPPERS = "Annotated", "Final", "ClassVar", "Required", "NotRequired", "ReadOnly"


class AnnotationMismatch(ValueError):
    """A stored value does not fit today's annotation. The message never quotes the value."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem)
        self.fix = fix


class Hint(NamedTuple):
    """An annotation as it was written, with the namespaces that resolve its strings."""

    written: Any
    module: dict[str, Any]
    local: dict[str, Any]

    def of(self, part: Any) -> "Hint":
        """Make a hint for a part of this annotation, with the same namespaces."""
        return self._replace(written=part)

    def resolved(self) -> Any:
        """Evaluate the annotation's strings and forward references."""
        holder = type("Holder", (), {"__annotations__": {"value": self.written}})
        return typing.get_type_hints(holder, self.module, self.local, include_extras=True)["value"]


class Member(NamedTuple):
    """One of the alternatives of an annotation: `list[int]` has the kind `list` and one arg."""

    kind: type
    args: tuple[Any, ...]
    source: Hint
    literal: Any = MISSING

    @property
    def unparametrized(self) -> type:
        """The class without its parameters, such as `Page` for pydantic's `Page[Item]`."""
        generic = getattr(self.kind, "__pydantic_generic_metadata__", {})
        return generic.get("origin") or self.kind


class Expected:
    """What an annotation allows at one position. Its methods step into the parts of a value."""

    def __init__(
        self, hints: Callable[[], list[Hint]], fields: "dict[object, Expected] | None" = None
    ) -> None:
        self.hints = hints
        self._parts: dict[object, Expected] = {}
        self._fields = {} if fields is None else fields  # Shared, since a class may recur.

    @functools.cached_property
    def _resolved(self) -> list[Member] | Exception:
        try:
            return [member for hint in self.hints() for member in _members(hint)]
        except Exception as error:  # Evaluating an annotation may raise anything.
            raise_if_interruption(error)
            return error

    @property
    def members(self) -> list[Member]:
        """The alternatives that are allowed. An unusable annotation raises `AnnotationMismatch`."""
        found = self._resolved
        if isinstance(found, list):
            return found
        if isinstance(found, AnnotationMismatch):
            raise AnnotationMismatch(str(found), found.fix)
        why = str(found).partition("\n")[0]
        raise AnnotationMismatch(
            f"has an annotation that cannot be used ({type(found).__name__}: {why!a:.200})",
            "Use types that have a name at the top of the module",
        ) from found

    @functools.cached_property
    def classes(self) -> dict[str, list[Member]]:
        """The user's classes that the annotation allows, by the name under which each is stored.

        A name includes the module only if two classes share it. One class may have several
        members, as in `Page[Item] | Page[User]`.
        """
        by_class: dict[type, list[Member]] = {}
        for member in self.members:
            kind = member.unparametrized
            is_built_in = kind.__module__ in _NEED_NO_NAME and not is_record(kind)
            if not is_built_in and scalars.codec_for(kind) is None:
                by_class.setdefault(kind, []).append(member)
        names = list(map(short_class_name, by_class))
        classes = {}
        for name, (kind, members) in zip(names, by_class.items(), strict=True):
            stored_name = name if names.count(name) == 1 else full_class_name(kind)
            while stored_name in classes:  # Classes from one factory differ only by position.
                stored_name += "'"
            classes[stored_name] = members
        return classes

    def admits(self, value: object) -> bool:
        """Tell whether the annotation allows a value's type. When in doubt, say yes."""
        if not isinstance(self._resolved, list) or not self._resolved:
            return True
        kind = type(value)
        for member in self._resolved:
            fits = (float, int) if member.kind is float else member.kind  # As for a type checker.
            if member.literal is not MISSING:
                if kind is member.kind and value == member.literal:
                    return True
            elif not _is_concrete(member.kind) or issubclass(kind, fits):
                return True
        return False

    def item(self, position: int | None = None) -> "Expected":
        """Return what is allowed as an item of a list or a set, or at a position of a tuple."""
        return self._part(("item", position), lambda member: _item_hints(member, position))

    def key(self) -> "Expected":
        """Return what is allowed as a key of a dict."""
        return self._part("key", lambda member: _mapping_hints(member, 0))

    def value(self, key: object) -> "Expected":
        """Return what is allowed under one key of a dict."""
        name = key if type(key) is str else None

        def hints(member: Member) -> list[Hint]:
            if member.kind is dict and hasattr(member.source.written, "__required_keys__"):
                typed_dict = typing.get_origin(member.source.written) or member.source.written
                return _field_hints(member._replace(kind=typed_dict), name or "")
            return _mapping_hints(member, 1)

        return self._part(("value", name), hints)

    def field(self, owners: list[Member], name: str, *, is_extra: bool = False) -> "Expected":
        """Return what is allowed in a field of an object whose class is among `owners`."""
        if is_extra:
            return self.field(owners, "__pydantic_extra__").value(name)
        key = name, *[(owner.kind, *map(id, owner.args)) for owner in owners]
        if key not in self._fields:
            self._fields[key] = Expected(
                lambda: [hint for owner in owners for hint in _field_hints(owner, name)],
                self._fields,
            )
        return self._fields[key]

    def _part(self, key: object, hints: Callable[[Member], list[Hint]]) -> "Expected":
        def of_all_members() -> list[Hint]:
            ancestors = [each for member in self.members for each in _ancestry(member)]
            return [hint for ancestor in ancestors for hint in hints(ancestor)]

        if key not in self._parts:
            self._parts[key] = Expected(of_all_members, self._fields)
        return self._parts[key]


def short_class_name(kind: type) -> str:
    return kind.__qualname__.rpartition("<locals>.")[2]


def full_class_name(kind: type) -> str:
    return f"{kind.__module__}:{short_class_name(kind)}"


def annotation_of(fn: Callable[..., Any], name: str) -> Expected:
    """Return what a function's annotation allows for one parameter, or for `RETURN`."""

    def hints() -> list[Hint]:
        written = inspect.Signature.empty
        with ignoring(TypeError, ValueError):  # A builtin has no signature.
            signature = signature_of(fn)
            if name == RETURN:
                written = signature.return_annotation
            elif name in signature.parameters:
                written = signature.parameters[name].annotation
        if written is inspect.Signature.empty:
            return []
        return [Hint(written, *_names_seen_by(fn))]

    return Expected(hints)


def _names_seen_by(fn: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a function's globals, and the variables of its closure."""
    fn = innermost(fn)
    if not hasattr(fn, "__globals__"):
        fn = type(fn).__call__
    return fn.__globals__, closure_of(fn)


def _members(hint: Hint) -> list[Member]:
    """Split an annotation into classes, through unions and aliases. `Any` gives `object`."""
    written = NoneType if hint.written is None else hint.written
    origin: Any = typing.get_origin(written) or written
    args = typing.get_args(written)
    if isinstance(written, str | typing.ForwardRef):
        return _members(hint.of(hint.resolved()))
    if written is typing.Self:
        return _members(hint.of(hint.local.get(_SELF, Any)))
    if origin is typing.Literal:
        return [Member(type(each), (), hint, each) for each in args]
    if origin in (typing.Union, UnionType):
        parts = args
    elif args and getattr(origin, "__name__", None) in _WRAPPERS:
        parts = args[:1]
    elif isinstance(written, typing.TypeVar):
        parts = written.__constraints__ or (written.__bound__ or Any,)
        if hasattr(written, "has_default") and written.has_default():
            parts = (*parts, getattr(written, "__default__", Any))
    elif isinstance(written, typing.NewType):
        parts = (written.__supertype__,)
    elif isinstance(written, dataclasses.InitVar):
        parts = (written.type,)
    elif type(origin).__name__ == "TypeAliasType":
        parts = (_substituted(origin.__value__, origin.__type_params__, args),)
    elif hasattr(origin, "__required_keys__"):  # A TypedDict.
        return [Member(dict, args, hint.of(origin))]
    else:
        is_a_class = isinstance(origin, type) and origin is not Any
        return [Member(origin if is_a_class else object, args, hint)]
    return [member for part in parts for member in _members(hint.of(part))]


def _substituted(written: Any, parameters: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Replace the type variables in an annotation with the arguments of a generic class."""
    given = dict(zip(parameters, args, strict=False))
    if isinstance(written, typing.TypeVar):
        return given.get(written, written)
    variables = () if isinstance(written, type) else getattr(written, "__parameters__", ())
    if given and variables:
        return written[tuple([given.get(each, each) for each in variables])]
    return written


def _ancestry(member: Member) -> list[Member]:
    """List a member and its base classes, each with the type arguments that it gets."""
    found = [member]
    kind = member.kind
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        origin = typing.get_origin(base) or base
        if isinstance(origin, type) and origin.__module__ != "typing" and origin is not object:
            base = _substituted(base, getattr(kind, "__parameters__", ()), member.args)
            found += _ancestry(Member(origin, typing.get_args(base), member.source))
    return found


def _item_hints(member: Member, position: int | None) -> list[Hint]:
    args = member.args
    if issubclass(member.kind, Mapping) or not issubclass(member.kind, Iterable):
        return []
    if member.kind is tuple and position is not None and ... not in args:
        args = args[position : position + 1]
    return [member.source.of(each) for each in args if each is not ...]


def _mapping_hints(member: Member, index: int) -> list[Hint]:
    args = member.args[index : index + 1] if issubclass(member.kind, Mapping) else ()
    return [member.source.of(each) for each in args]


def _field_hints(owner: Member, name: str) -> list[Hint]:
    """Find the annotation of a field, in its class or in a base."""
    source = owner.source._replace(local=owner.source.local | {_SELF: owner.kind})
    fields = pydantic_fields(owner.kind)
    if name in fields and not owner.args:  # Pydantic has resolved the annotation already.
        return [source.of(fields[name].annotation)]
    for base in _ancestry(owner):
        annotations = annotations_of(base.kind)
        if name in annotations and base.kind.__module__ != "pydantic.main":
            module = getattr(sys.modules.get(base.kind.__module__), "__dict__", {})
            parameters = getattr(base.kind, "__parameters__", ())
            local = {each.__name__: each for each in (base.kind, *parameters)}
            nested = {n: each for n, each in vars(base.kind).items() if isinstance(each, type)}
            local |= {n: each for n, each in nested.items() if each.__name__ == n}
            hint = Hint(annotations[name], module, source.local | local)
            return [hint.of(_substituted(hint.resolved(), parameters, base.args))]
    return []


@cached_by_class
def _is_concrete(kind: type) -> bool:
    """Tell whether an annotation's values are its instances. Not so for `FutureDatetime`."""
    is_known = kind in _BUILT_IN or scalars.codec_for(kind) is not None
    return is_known or is_record(kind) or issubclass(kind, enum.Enum)
