"""The types that are stored as a tag and a text, such as `{"$decimal":"1.50"}`."""

import base64
import functools
import ipaddress
import pathlib
import re
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

from google.api_core.datetime_helpers import DatetimeWithNanoseconds

_MICROSECOND = timedelta(microseconds=1)
_zones = functools.cache(zoneinfo.available_timezones)


class Codec(NamedTuple):
    """How one type is written as text, and read back."""

    tag: str
    write: Callable[[Any], str]
    read: Callable[[str], object]


def codec_for(kind: type) -> Codec | None:
    """Return the codec for exactly this type, or `None`. A subclass has no codec."""
    # `datetime` and `date` are looked up on each call, because freezegun replaces them.
    if kind is datetime or kind is date:
        return BY_TAG["$datetime" if kind is datetime else "$date"]
    if kind.__name__ == "JsonObject" and kind.__module__.startswith("google.cloud.spanner_v1"):
        return _JSON_CELL
    return _BY_TYPE.get(kind)


def _write_with_zone(value: datetime | time) -> str:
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


def _read_time(text: str) -> time:
    text, _, zone = text.removesuffix("]").partition("[")
    value = time.fromisoformat(text)
    return value.replace(tzinfo=_read_zone(zone)) if zone else value


def _read_zone(name: str) -> zoneinfo.ZoneInfo:
    if name not in _zones():
        raise ValueError("This machine lacks the time zone")
    return zoneinfo.ZoneInfo(name)


def _read_json_cell(text: str) -> object:
    from google.cloud.spanner_v1 import JsonObject  # Importing this package loads no client.

    return JsonObject.from_str(text)


_JSON_CELL = Codec("$json", lambda cell: cell.serialize() or "null", _read_json_cell)
_MADE_FROM_THEIR_TEXT = (
    *(complex, Fraction, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
)
_BY_TYPE: dict[type, Codec] = {
    float: Codec("$float", repr, float),
    bytes: Codec("$bytes", lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: Codec("$decimal", str, Decimal),
    datetime: Codec("$datetime", _write_with_zone, _read_datetime),
    DatetimeWithNanoseconds: Codec("$timestamp", _write_with_zone, _read_timestamp),
    date: Codec("$date", date.isoformat, date.fromisoformat),
    UUID: Codec("$uuid", str, UUID),
    time: Codec("$time", _write_with_zone, _read_time),
    timedelta: Codec(
        "$timedelta",
        lambda value: str(value // _MICROSECOND),
        lambda text: int(text) * _MICROSECOND,
    ),
    zoneinfo.ZoneInfo: Codec("$zone", str, _read_zone),
    re.Pattern: Codec("$pattern", lambda value: str(value.pattern), re.compile),
    type(pathlib.Path()): Codec("$path", str, pathlib.Path),
    **{kind: Codec(f"${kind.__name__.lower()}", str, kind) for kind in _MADE_FROM_THEIR_TEXT},
}
BY_TAG = {codec.tag: codec for codec in [*_BY_TYPE.values(), _JSON_CELL]}
