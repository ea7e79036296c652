"""Rebuilding a stored value, for classes that a deploy may have changed since."""

import enum
import functools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from typing import Any

from .._core.runtime.callables import name_of
from .._core.runtime.objects import MISSING
from . import objects, scalars
from .annotations import AnnotationMismatch, Expected, Member, full_class_name, short_class_name
from .old_formats import rebuild_by_validating

# The factories that a stored `defaultdict` may have, by name.
FACTORIES: dict[str, Any] = {"": None}
FACTORIES |= {kind.__name__: kind for kind in (list, dict, set, tuple, frozenset, Counter, deque)}
FACTORIES |= {kind.__name__: kind for kind in (int, float, str, bytes, bool, Decimal)}
# The containers that are stored as a tag and a list: of their items, or of their pairs.
COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordereddict", Counter: "$counter"}
_CONTAINER_BY_TAG = {tag: kind for kind, tag in (COLLECTIONS | MAPPINGS).items()}


def _candidates(classes: dict[str, list[Member]], stored: dict[str, Any]) -> list[list[Member]]:
    """List the classes that a stored name may mean, when no class has that name today."""
    name, others = stored["$class"], set(stored.get("$others", ()))
    left = []
    for members in classes.values():
        kind = members[0].unparametrized
        if full_class_name(kind) == name:
            return [members]
        known = others & {full_class_name(kind), short_class_name(kind)}
        if known:
            others -= known
        else:
            left.append(members)
    short = name.rpartition(":")[2]
    if short in [other.rpartition(":")[2] for other in others]:  # A namesake has moved too.
        return left
    return [each for each in left if short_class_name(each[0].unparametrized) == short] or left


class Decoder:
    """Rebuilds one stored value."""

    def __init__(self) -> None:
        self._fields: list[str] = []  # The names of the fields that lead to the current value.

    def decode(self, plain: Any, expected: Expected) -> Any:
        """Rebuild a value from parsed JSON, or raise `AnnotationMismatch` if it no longer fits."""
        if type(plain) is dict and "$as_is" in plain:
            return self._value(plain["$as_is"], expected)
        value = self._value(plain, expected)
        is_an_instance = type(plain) is dict and "$class" in plain
        if self._fields and not is_an_instance and not expected.admits(value):
            raise self._mismatch(f"a {name_of(type(value))} that its annotation does not allow")
        return value

    def _value(self, plain: Any, expected: Expected) -> Any:
        """Rebuild a value by its tag. A value of one of JSON's own types needs no tag."""
        if type(plain) is list:
            item = expected.item()
            return [self.decode(each, item) for each in plain]
        if type(plain) is not dict:
            return plain
        if "$class" in plain:
            return self._instance(plain, expected)
        tag = next(iter(plain), "")
        if len(plain) != 1 or not tag.startswith("$"):
            return self._mapping(plain.items(), expected)
        inner = plain[tag]
        if tag == "$tuple":
            return tuple([self.decode(each, expected.item(at)) for at, each in enumerate(inner)])
        if tag in COLLECTIONS.values():
            return _CONTAINER_BY_TAG[tag](self._value(inner, expected))
        if tag in MAPPINGS.values():
            return _CONTAINER_BY_TAG[tag](self._mapping(inner, expected))
        if tag == "$deque":
            return deque(self._value(inner[0], expected), maxlen=inner[1])
        if tag == "$defaultdict":
            return defaultdict(FACTORIES[inner[1]], self._mapping(inner[0], expected))
        if tag == "$typed":
            return rebuild_by_validating(self._value(inner, Expected(list)), expected)
        return scalars.BY_TAG[tag].read(inner)

    def _mapping(self, pairs: Any, expected: Expected) -> dict[Any, Any]:
        mapping = {}
        for stored_key, each in pairs:
            key = self.decode(stored_key, expected.key())
            mapping[key] = self.decode(each, expected.value(key))
        return mapping

    def _instance(self, stored: dict[str, Any], expected: Expected) -> object:
        """Rebuild an instance by its class's name, or as the only renamed class that fits."""
        classes = expected.classes
        name = stored["$class"]
        if name in classes:
            return self._build(stored, classes[name], expected)
        built, errors = [], []
        depth = len(self._fields)
        for members in _candidates(classes, stored):
            try:
                built.append(self._build(stored, members, expected))
            except AnnotationMismatch as error:
                errors.append(error)
                del self._fields[depth:]
        if len(built) == 1:
            return built[0]
        if built:
            raise self._mismatch(f"a {name!a:.60} that could now be any of several classes")
        if len(errors) == 1:
            raise errors[0]
        raise self._mismatch(f"a {name!a:.60}, and no annotation there has a class for it")

    def _build(self, stored: dict[str, Any], members: list[Member], expected: Expected) -> object:
        """Rebuild an instance of one class, with a default for each field that was added since."""
        kind = self._class_among(members, stored)
        if issubclass(kind, enum.Enum):
            return self._member(kind, stored)
        declared = objects.declared_fields(kind)
        if "$member" in stored or ("$value" in stored) != objects.is_a_value(kind):
            raise self._mismatch(f"a {stored['$class']!a:.60} that is now another kind of class")

        def decoded(named: dict[str, Any], *, is_extra: bool = False) -> dict[str, Any]:
            found = {}
            for name, plain in named.items():
                self._fields.append(name)
                found[name] = self.decode(plain, expected.field(members, name, is_extra=is_extra))
                self._fields.pop()
            return found

        fields = {name: plain for name, plain in stored.items() if not name.startswith("$")}
        for name in fields.keys() - declared.keys():
            raise self._mismatch(f"a field {name!a:.60} that its annotation lacks")
        fields = decoded(fields)
        parts = objects.Parts(
            attributes=decoded(stored.get("$attributes", {})),
            extra=decoded(stored.get("$extra", {}), is_extra=True),
            unset=list(stored.get("$unset", ())),
        )
        for name, default in declared.items():
            # A stored extra or attribute may have become a declared field since.
            holders = [each for each in (fields, parts.extra, parts.attributes) if name in each]
            parts.fields[name] = holders[0].pop(name) if holders else default(parts.fields)
            if parts.fields[name] is MISSING:
                raise self._mismatch(f"the field {name!a:.60} missing, which has no default")
            if not holders:
                parts.unset.append(name)
        if "$value" in stored:
            parts.value = self._value(stored["$value"], expected)
        return objects.put_together(kind, parts)

    def _class_among(self, members: list[Member], stored: dict[str, Any]) -> type:
        """Choose the exact class among the members that share a stored name.

        They differ only for a generic model, of which pydantic makes a subclass for each use.
        """
        if "$bare" in stored:
            return members[0].unparametrized
        kinds = {member.kind.__name__: member.kind for member in members}
        if len(kinds) == 1:
            return members[0].kind
        return kinds.get(stored.get("$generic", ""), members[0].unparametrized)

    def _member(self, kind: Any, stored: dict[str, Any]) -> object:
        """Find an enum's member by its name, or by its text value if it was renamed."""
        if issubclass(kind, enum.Flag) and "$flags" in stored:
            names = [each for each in stored["$flags"] if type(each) is str]
            if kind.__members__.keys() >= set(names):
                parts = [kind[each] if each in names else kind(each) for each in stored["$flags"]]
                return functools.reduce(operator.or_, parts, kind(0))
        if stored.get("$member") in kind.__members__:
            return kind[stored["$member"]]
        for member in kind:
            if "$member" in stored and member.value == stored.get("$value", MISSING):
                return member
        raise self._mismatch(f"a member that {name_of(kind)} lacks")

    def _mismatch(self, what: str) -> AnnotationMismatch:
        where = f", at {'.'.join(self._fields)!a:.60}," if self._fields else ""
        return AnnotationMismatch(f"has{where} {what}")
