"""Values as JSON that an operator can read, and that comes back equal and of the same type.

This is a stored format: see docs/tables.md. A tag selects one of the functions here, and nothing
that a row says is ever imported.
"""

import base64
import functools
import hashlib
import json
import math
import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from google.api_core.datetime_helpers import DatetimeWithNanoseconds

from .._runtime.callables import name_of, short_name
from .._runtime.interruptions import ignoring
from .typed import Annotation, AnnotationMismatch

MOST_BYTES = 1 << 20
DEEPEST = 100
_LONGEST_INT = 10_000  # Bits. Python refuses to read much longer ones from text.

_A_KEY = object()  # In a path, stands for the key of a dict itself.
_FIX = (
    "Annotate the function's result, or the hook's parameter, with its type. With no annotation, "
    "only None, bool, int, float, str, bytes, Decimal, datetime, date, UUID, list, tuple and dict "
    "can be stored, and no NaN"
)


class Unfit(Exception):
    """A value that cannot be stored, or fingerprinted. The text says which, and where."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


class UnfitType(Unfit):
    """It may yet be stored by an annotation."""


@dataclass(frozen=True)
class _Typed:
    plain: object


def by_annotation(value: object, where: str, annotation: Annotation) -> object:
    """What to encode in place of a value that may need its annotation."""
    try:
        encode(value, where)
        return value
    except UnfitType:
        if not annotation.exists():
            raise
        try:
            return _Typed(annotation.dump(value))
        except AnnotationMismatch as mismatch:
            raise Unfit(f"{where} {mismatch}", mismatch.fix) from None


def rebuilt(decoded: object, annotation: Annotation) -> Any:
    return annotation.rebuild(decoded.plain) if type(decoded) is _Typed else decoded


def encode(value: object, where: str) -> str:
    text = json.dumps(_Encoder(where).plain(value), ensure_ascii=False, separators=(",", ":"))
    data = text.encode(errors="backslashreplace")  # A lone surrogate becomes a JSON escape.
    if len(data) > MOST_BYTES:
        raise _too_big(where)
    return data.decode()


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_untag)


class Path:
    """Where in a value a walk has got to, for an error. It stops a walk that goes too deep."""

    def __init__(self, root: str, fix_for_depth: str) -> None:
        self.root = root
        self._fix = fix_for_depth
        self._keys: list[object] = []

    def enter(self, key: object) -> None:
        self._keys.append(key)
        if len(self._keys) > DEEPEST:
            problem = f"{str(self)[:60]}... contains itself, or is over {DEEPEST} deep"
            raise Unfit(problem, self._fix)

    def leave(self) -> None:
        self._keys.pop()

    def __str__(self) -> str:
        text = self.root
        for key in self._keys:
            shown = short_name(repr(key)) if type(key) in (str, int) else "..."
            text = f"a key of {text}" if key is _A_KEY else f"{text}[{shown}]"
        return text


class _Encoder:
    def __init__(self, where: str) -> None:
        self._path = Path(where, "Flatten it")
        self._size = 0  # Of the JSON, at least. A huge value is refused before all of it is read.

    def plain(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            self._count(len(value) + 2)
            if _is_whole(value):
                return value
        elif kind is int:
            if value.bit_length() > _LONGEST_INT:
                raise Unfit(f"{self._path} is an int of over 10,000 bits", "Pass it as bytes")
            self._count(1 + value.bit_length() // 4)
            return value
        elif value is None or kind is bool or (kind is float and math.isfinite(value)):
            self._count(len(repr(value)))
            return value
        elif kind in (list, tuple):
            self._count(len(value) + (1 if kind is list else len('{"$tuple":}')))
            items = [self._part(item, index) for index, item in enumerate(value)]
            return items if kind is list else {"$tuple": items}
        elif kind is dict:
            self._count(2 * len(value) + 1)
            pairs = [(self._part(k, _A_KEY), self._part(v, k)) for k, v in value.items()]
            needs_tag = [key for key in value if type(key) is not str or key.startswith("$")]
            return {"$dict": pairs} if needs_tag else dict(pairs)
        elif kind is _Typed:
            return {"$typed": self.plain(value.plain)}
        return self._tagged(value)

    def _tagged(self, value: Any) -> object:
        kind = type(value)
        if kind is bytes and len(value) > MOST_BYTES:
            raise _too_big(self._path.root)
        # The names are looked up again because freezegun replaces these two classes.
        if tag := _TAGS.get(kind) or {datetime: "$datetime", date: "$date"}.get(kind):
            write, read = _CODECS[tag]
            self._count(len(tag) + len(text := write(value)) + len('{"":""}'))
            with ignoring(ArithmeticError):  # A signalling NaN cannot even be compared.
                if read(text) == value:
                    return {tag: text}
        problem = f"{self._path} is a {name_of(kind)} that would not come back equal"
        raise UnfitType(problem, _FIX)

    def _part(self, value: object, key: object) -> object:
        self._path.enter(key)
        plain = self.plain(value)
        self._path.leave()
        return plain

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MOST_BYTES:
            raise _too_big(self._path.root)


def _is_whole(text: str) -> bool:
    """JSON would join two halves of a surrogate pair that are separate characters here."""
    return text.isascii() or json.loads(json.dumps(text)) == text


def _too_big(where: str) -> Unfit:
    return Unfit(f"{where} is over 1 MiB as JSON", "Use an id by which the rest can be looked up")


def _untag(fields: dict[str, Any]) -> object:
    if len(fields) != 1 or not (tag := next(iter(fields))).startswith("$"):
        return fields
    if tag in _WRAPPERS:
        return _WRAPPERS[tag](fields[tag])
    return _CODECS[tag][1](fields[tag])


def _write_datetime(value: datetime) -> str:
    text = value.isoformat(timespec="microseconds")
    if isinstance(value, DatetimeWithNanoseconds):
        text = f"{text[:26]}{value.nanosecond % 1000:03}{text[26:]}"
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return f"{text}[{zone}]" if zone else text


def _read_datetime(text: str) -> datetime:
    text, _, zone = text.removesuffix("]").partition("[")
    value = datetime.fromisoformat(text)
    if not zone or zone not in _zones():
        return value
    for fold in 0, 1:  # The offset stands even if the zone's rules have changed since.
        zoned = value.replace(tzinfo=zoneinfo.ZoneInfo(zone), fold=fold)
        if zoned.utcoffset() == value.utcoffset():
            return zoned
    return value


def _read_timestamp(text: str) -> datetime:
    value = _read_datetime(text)
    nanosecond = value.microsecond * 1000 + int(text[26:29])
    timestamp: datetime = DatetimeWithNanoseconds(
        *value.timetuple()[:6], nanosecond=nanosecond, tzinfo=value.tzinfo, fold=value.fold
    )
    return timestamp


_zones = functools.cache(zoneinfo.available_timezones)

_WRAPPERS: dict[str, Callable[[Any], object]] = {"$tuple": tuple, "$dict": dict, "$typed": _Typed}
_TAGS = {
    float: "$float",
    bytes: "$bytes",
    Decimal: "$decimal",
    datetime: "$datetime",
    DatetimeWithNanoseconds: "$timestamp",
    date: "$date",
    UUID: "$uuid",
}
_CODECS: dict[str, tuple[Callable[[Any], str], Callable[[str], object]]] = {
    "$float": (repr, float),
    "$bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "$decimal": (str, Decimal),
    "$datetime": (_write_datetime, _read_datetime),
    "$timestamp": (_write_datetime, _read_timestamp),
    "$date": (date.isoformat, date.fromisoformat),
    "$uuid": (str, UUID),
}


def hash_of_key(key: object, what: str) -> str:
    """What is stored of an idempotency key or an order key."""
    if isinstance(key, bool) or not isinstance(key, str | UUID | int) or not str(key).strip():
        shown = "blank" if isinstance(key, str) else f"a {type(key).__name__}"
        raise TypeError(f"{what} must be a str, a UUID or an int, and this one is {shown}")
    return hashlib.sha256(str(key).encode(errors="surrogatepass")).hexdigest()
