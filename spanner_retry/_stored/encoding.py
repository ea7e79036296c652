"""Writing a value as JSON that an operator can read, or refusing it."""

import enum
import functools
import hashlib
import json
import math
from collections import defaultdict, deque
from datetime import datetime
from typing import Any
from uuid import UUID

from .._core.runtime.callables import is_defined_by_a_library, name_of, short_name
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.runtime.objects import MISSING, attribute_of, is_record
from . import objects, scalars
from .annotations import AnnotationMismatch, Expected, Member
from .decoding import COLLECTIONS, FACTORIES, MAPPINGS, Decoder

MOST_BYTES = 1 << 20
DEEPEST = 100
A_KEY = object()  # In a `Location`, this means a dict's key and not the value under it.

_LONGEST_INT = 10_000  # Bits. Python refuses to read much longer ones from text.
_ANNOTATE = (
    "Annotate the function's result, or the hook's parameter, with the exact class at that place, "
    "or use a plain value"
)
_USE_ANOTHER = "Use a plain value or a dataclass in its place, and no NaN"


class Unfit(Exception):
    """A value cannot be stored or fingerprinted. `problem` says where and why."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


class Location:
    """The path to the part of a value that is being read, for errors. It also limits the depth."""

    def __init__(self, root: str, fix_for_depth: str) -> None:
        self.root = root
        self.keys: list[object] = []
        self._fix = fix_for_depth

    def enter(self, key: object) -> None:
        self.keys.append(key)
        if len(self.keys) > DEEPEST:
            problem = f"{str(self)[:60]}... contains itself, or is over {DEEPEST} deep"
            raise Unfit(problem, self._fix)

    def leave(self) -> None:
        self.keys.pop()

    def __str__(self) -> str:
        text = self.root
        for key in self.keys:
            shown = short_name(repr(key)) if type(key) in (str, int) else "..."
            text = f"a key of {text}" if key is A_KEY else f"{text}[{shown}]"
        return text


class Encoder:
    """Encodes the values of one row, which share its limit on size."""

    def __init__(self, where: str, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self.location = Location(where, "Flatten it")
        self._met_an_instance = False
        self._size = 0  # A lower bound of the JSON's size, so a huge value is refused early.
        self._objects_entered = 0

    def encode(self, value: object, annotation: Expected) -> object:
        """Turn a result or an argument into JSON's types, or raise `Unfit`."""
        self._annotation = annotation
        try:
            plain = self._plain(value, annotation)
            # Each scalar was checked by itself, but a class has its own idea of equality.
            if self._met_an_instance and Decoder().decode(plain, annotation) != value:
                raise self._not_equal(value)
        except AnnotationMismatch as mismatch:
            raise Unfit(f"{self.location} {mismatch}", mismatch.fix or _ANNOTATE) from None
        except Unfit:
            raise
        except Exception as error:  # An `__eq__` or a property of the user's may raise anything.
            raise_if_interruption(error)
            problem = f"{self.location} cannot be stored and rebuilt ({type(error).__name__})"
            raise Unfit(problem, _USE_ANOTHER) from None
        return plain

    def text_of(self, plain: object) -> str:
        """Write encoded values as compact JSON, or raise `Unfit` if the text is too big."""
        text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
        data = text.encode(errors="backslashreplace")  # A lone surrogate becomes a JSON escape.
        if len(data) > self._most_bytes:
            raise self._too_big()
        return data.decode()

    def _part(self, value: object, expected: Expected, key: object) -> object:
        self.location.enter(key)
        plain = self._plain(value, expected)
        self.location.leave()
        return plain

    def _plain(self, value: Any, expected: Expected) -> object:
        plain = self._built_in(value, expected)
        if plain is MISSING:
            self._met_an_instance = True
            return self._instance(value, expected)
        if self._objects_entered and not expected.admits(value):
            # A field may differ from its annotation. The tag says that no deploy caused this.
            return self._tagged("$as_is", plain)
        return plain

    def _built_in(self, value: Any, expected: Expected) -> object:
        """Encode a value whose type needs no annotation, or else return `MISSING`."""
        kind = type(value)
        if kind is str:
            self._count(len(value) + 2)
            # JSON would join two halves of a surrogate pair that are separate characters here.
            if not value.isascii() and json.loads(json.dumps(value)) != value:
                raise self._not_equal(value)
            return value
        if kind is int:
            if value.bit_length() > _LONGEST_INT:
                raise Unfit(f"{self.location} is an int of over 10,000 bits", "Pass it as bytes")
            self._count(1 + value.bit_length() // 4)
            return value
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            self._count(len(repr(value)))
            return value
        if kind is list:
            return self._items(value, expected)
        if kind is dict and all([type(key) is str and not key.startswith("$") for key in value]):
            return dict(self._pairs(value, expected))
        if kind in COLLECTIONS:
            return self._tagged(COLLECTIONS[kind], self._items(value, expected))
        if kind in MAPPINGS:
            return self._tagged(MAPPINGS[kind], self._pairs(value, expected))
        if kind is deque:
            return self._tagged("$deque", [self._items(value, expected), value.maxlen])
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            factory = getattr(value.default_factory, "__name__", "")
            return self._tagged("$defaultdict", [self._pairs(value, expected), factory])
        codec = scalars.codec_for(kind)
        return MISSING if codec is None else self._scalar(value, codec)

    def _items(self, values: Any, expected: Expected) -> list[object]:
        self._count(len(values) + 1)
        if type(values) is tuple:
            return [self._part(each, expected.item(at), at) for at, each in enumerate(values)]
        item = expected.item()
        return [self._part(each, item, at) for at, each in enumerate(values)]

    def _pairs(self, mapping: Any, expected: Expected) -> list[Any]:
        self._count(2 * len(mapping) + 1)
        return [
            [self._part(key, expected.key(), A_KEY), self._part(each, expected.value(key), key)]
            for key, each in mapping.items()
        ]

    def _scalar(self, value: Any, codec: scalars.Codec) -> object:
        if type(value) is bytes and len(value) > self._most_bytes:
            raise self._too_big()
        if codec.tag == "$json":  # The client would serialize the whole cell, however large.
            self._measure(value)
        text = codec.write(value)
        self._count(len(text) + 2)
        with ignoring(ArithmeticError):  # A signalling NaN cannot even be compared.
            if codec.read(text) == value:
                return self._tagged(codec.tag, text)
        raise self._not_equal(value)

    def _measure(self, cell: Any) -> None:
        """Refuse a JSON cell that is too big, or holds what JSON would change."""
        size = self._size
        contents = dict(dict.items(cell)), *vars(cell).values()
        self._part(contents, Expected(list), None)
        self._size = size

    def _instance(self, value: Any, expected: Expected) -> object:
        """Encode an instance of a class that only the annotation can name."""
        kind = type(value)
        if hasattr(kind, "get_secret_value"):
            raise Unfit(f"{self.location} is a secret", "Store an id by which it can be looked up")
        classes = expected.classes
        for name, members in classes.items():
            if kind in [member.kind for member in members]:
                stored: dict[str, object] = {"$class": name}
            elif kind is members[0].unparametrized:
                stored = {"$class": name, "$bare": True}
            else:
                continue
            if len(classes) > 1:  # The other names help to find this class after a rename.
                stored["$others"] = [other for other in classes if other != name]
            if kind is not members[0].unparametrized and len({each.kind for each in members}) > 1:
                stored["$generic"] = kind.__name__
            self._count(len('{"$class":""}') + sum(map(len, classes)))
            if isinstance(value, enum.Enum):
                return stored | _member_of_enum(value)
            return stored | self._object(value, members, expected)
        return self._as_its_base(value, expected)

    def _object(self, value: Any, members: list[Member], expected: Expected) -> dict[str, object]:
        """Encode an instance's fields, its other attributes and its built-in value."""
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__:
            raise self._not_equal(value, "Give its class an `__eq__`, as a dataclass has")
        parts = objects.take_apart(value)
        self._leave_out_excluded(kind, parts)

        def encoded(named: dict[str, object], *, is_extra: bool = False) -> dict[str, object]:
            self._objects_entered += 1
            found = {}
            for name, each in named.items():
                self._count(len(name) + 4)
                allowed = expected.field(members, name, is_extra=is_extra)
                found[name] = self._part(each, allowed, name)
            self._objects_entered -= 1
            return found

        stored = encoded(parts.fields)
        attributes: dict[str, object] = {}
        for name, each in parts.attributes.items():
            before = self._size, self._objects_entered, self.location.keys.copy()
            try:
                attributes |= encoded({name: each})
            except Unfit:
                if not is_cached(kind, name) or self._size > self._most_bytes:
                    raise
                # A `cached_property`, such as a client, is made again when it is next used.
                self._size, self._objects_entered, self.location.keys = before
        extra = encoded(parts.extra, is_extra=True)
        optional = {"$attributes": attributes, "$extra": extra, "$unset": parts.unset}
        stored |= {tag: part for tag, part in optional.items() if part}
        if parts.value is not MISSING:
            stored["$value"] = self._built_in(parts.value, expected)
        return stored

    def _leave_out_excluded(self, kind: Any, parts: objects.Parts) -> None:
        """Drop the fields that pydantic never serializes, which must not reach a table either."""
        for name in objects.excluded_fields(kind):
            if name in parts.fields:
                value = parts.fields.pop(name)
                if value != objects.declared_fields(kind)[name](parts.fields):
                    problem = f"{self.location} has a value in its excluded field {name!a:.60}"
                    raise Unfit(problem, "Leave that field at its default")

    def _as_its_base(self, value: Any, expected: Expected) -> object:
        """Encode an instance of a subclass of a built-in type as that built-in type.

        The annotation must name the built-in type. Where it only says `Any`, the subclass must be a
        library's, such as a rendered template in a `dict`.
        """
        kind = type(value)
        base = datetime if isinstance(value, datetime) else objects.built_in_base(kind)
        has_names = isinstance(value, enum.Enum) or objects.is_named_tuple(kind) or is_record(kind)
        if base is not None and not has_names:
            named = [each.kind for each in expected.members if each.kind is not object]
            is_named = [each for each in named if each in base.__mro__ or _is_abstract(each, base)]
            is_annotated = [each for each in self._annotation.members if each.kind is not object]
            is_a_librarys = is_defined_by_a_library(kind) and kind is not defaultdict
            if is_named or (is_annotated and is_a_librarys):
                if base is datetime:
                    return self._scalar(value, scalars.BY_TAG["$datetime"])
                plain = objects.BUILT_IN_BASES[base](value)
                if plain != value:  # A `QueryDict`, for one, holds more than its items show.
                    raise self._not_equal(value)
                return self._plain(plain, expected)
        raise Unfit(f"{self.location} is a {name_of(kind)}, which no annotation names", _ANNOTATE)

    def _tagged(self, tag: str, plain: object) -> object:
        self._count(len(tag) + len('{"":}'))
        return {tag: plain}

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._most_bytes:
            raise self._too_big()

    def _too_big(self) -> Unfit:
        problem = f"{self.location.root} is over 1 MiB as JSON"
        return Unfit(problem, "Use an id by which the rest can be looked up")

    def _not_equal(self, value: object, fix: str = _USE_ANOTHER) -> Unfit:
        what = name_of(type(value))
        return Unfit(f"{self.location} is a {what} that would not come back equal", fix)


def _member_of_enum(member: enum.Enum) -> dict[str, object]:
    """Encode an enum's member by its name, since `auto()` renumbers.

    A text value is stored too, to find a member that has been renamed.
    """
    if isinstance(member, enum.Flag):
        flags = list(member)
        unnamed = member.value - sum([flag.value for flag in flags])
        names: list[object] = [flag.name for flag in flags]
        return {"$flags": [*names, unnamed] if unnamed else names}
    if type(member.value) is str:
        return {"$member": member.name, "$value": member.value}
    return {"$member": member.name}


def is_cached(kind: type, name: str) -> bool:
    """Tell whether an attribute of a class is a `cached_property`, from any library."""
    found = attribute_of(kind, name)
    return isinstance(found, functools.cached_property) or "cached_prop" in type(found).__name__


def _is_abstract(kind: type, base: type) -> bool:
    """Tell whether `kind` is an abstract class, such as `Mapping`, that `base` fits."""
    return kind.__module__ == "collections.abc" and issubclass(base, kind)


def hash_of_key(key: object, what: str) -> str:
    """Check an idempotency key or an order key, and return the hash that is stored of it."""
    if isinstance(key, bool) or not isinstance(key, str | UUID | int) or not str(key).strip():
        shown = "blank" if isinstance(key, str) else f"a {type(key).__name__}"
        raise TypeError(f"{what} must be a str, a UUID or an int, and this one is {shown}")
    if str(key) != _text_of_its_value(key):
        raise TypeError(
            f"{what} is compared as text, and str() of this {type(key).__name__} is not its value. "
            "Pass the plain value, such as the `.value` of an enum's member"
        )
    return hashlib.sha256(str(key).encode(errors="surrogatepass")).hexdigest()


def _text_of_its_value(key: str | UUID | int) -> str:
    if isinstance(key, str):
        return str.__str__(key)
    return int.__repr__(key) if isinstance(key, int) else str(UUID(int=key.int))
