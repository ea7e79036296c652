"""Tables and indexes that keep every version of every row. Times are in microseconds."""

import functools
from datetime import datetime, timedelta
from typing import NamedTuple

from google.api_core import exceptions as api
from google.cloud.spanner_v1 import COMMIT_TIMESTAMP
from sortedcontainers import SortedDict

from spanner_retry.outbox._rows import EPOCH

MICROSECOND = timedelta(microseconds=1)
LATEST = 1 << 62
_NULL, _PAST_ALL = (0, 0), (2, 0)  # NULL sorts first: "Data types", on ordering.


class Span(NamedTuple):
    """The keys from `low` up to, but without, `high`."""

    low: tuple
    high: tuple
    is_one_key: bool = False

    @classmethod
    def of(cls, key):
        return cls(key, (*key, _PAST_ALL), is_one_key=True)


def microseconds(moment):
    return (moment - EPOCH) // MICROSECOND


def from_wire(column, value):
    """`value` is a `google.protobuf.Value`."""
    return None if (text := _text_of(value)) is None else _parsed(column.type, text)


def _text_of(value):
    return value.string_value or (None if value.HasField("null_value") else "")


def _parsed(kind, text):
    if kind == "text" or text == COMMIT_TIMESTAMP:
        return text
    return int(text) if kind == "integer" else microseconds(datetime.fromisoformat(text))


@functools.lru_cache(maxsize=4096)  # A relay's poll has hundreds, and few that differ.
def _key_part(kind, text):
    return _NULL if text is None else (1, _parsed(kind, text))


def to_wire(column, value):
    if value is None or column.type == "text":
        return value
    if column.type == "integer":
        return str(value)
    return f"{EPOCH + value * MICROSECOND:%Y-%m-%dT%H:%M:%S.%f}".rstrip("0").rstrip(".") + "Z"


class Rows:
    """A table or one of its indexes, in the order of its key."""

    def __init__(self, name, columns, key):
        self.name = name
        self.columns = {column.name: column for column in columns}
        self.key_columns = [self.columns[name] for name in key]
        self._key_types = [column.type for column in self.key_columns]
        self.read_until = 0  # The latest timestamp that anyone has read at.
        self.scanned = 0  # Keys that reads have passed over, deleted ones included.
        self._versions = SortedDict()  # By key, each timestamp with its row, or with None.

    def column(self, name):
        if name not in self.columns:
            raise api.NotFound(f"Column not found in table {self.name}: {name}")
        return self.columns[name]

    def key_of(self, row):
        return self.key(row[column.name] for column in self.key_columns)

    def cells_among(self, names):
        return frozenset(names) - {column.name for column in self.key_columns}

    def entry_of(self, row, whole_prefix):
        """A commit timestamp is not known yet, and will be later than any that can be read."""
        values = [row[column.name] for column in self.key_columns]
        if whole_prefix and COMMIT_TIMESTAMP in values:
            values = values[: values.index(COMMIT_TIMESTAMP) + 1]
        return Span.of(self.key(LATEST if each == COMMIT_TIMESTAMP else each for each in values))

    def key(self, values):
        return tuple([_NULL if value is None else (1, value) for value in values])

    def spans(self, key_set):
        """A range's ends may be prefixes of a key: `KeyRange`, in the protos."""
        if key_set.all_:
            return [Span((), (_PAST_ALL,))]
        spans = [Span.of(self._parse(key)) for key in key_set.keys]
        for each in key_set.ranges:
            start, end = each.WhichOneof("start_key_type"), each.WhichOneof("end_key_type")
            low = self._parse(getattr(each, start)) + (_PAST_ALL,) * (start == "start_open")
            high = self._parse(getattr(each, end)) + (_PAST_ALL,) * (end == "end_closed")
            spans.append(Span(low, high))
        return spans

    def get(self, key, at=LATEST):
        for written, row in reversed(self._versions.get(key, ())):
            if written <= at:
                return row
        return None

    def last_written(self, key):
        return self._versions[key][-1][0] if key in self._versions else 0

    def keys_in(self, span):
        if span.is_one_key:
            return [span.low]
        return self._versions.irange(span.low, span.high, inclusive=(True, False))

    def read(self, spans, at=LATEST, limit=0):
        """By key, in order, and each row once: `KeySet`, in the protos."""
        found = {}
        for span in sorted(spans):
            for key in self.keys_in(span):
                self.scanned += 1
                if (row := self.get(key, at)) is not None:
                    found[key] = row
                    if len(found) == limit:
                        return found
        return found

    def all(self):
        return [row for *_, (_, row) in self._versions.values() if row is not None]

    def put(self, key, row, at):
        self._versions.setdefault(key, []).append((at, row))

    def _parse(self, key):
        return tuple(map(_key_part, self._key_types, map(_text_of, key.values)))


class Table(Rows):
    """From the same description as our DDL."""

    def __init__(self, description):
        super().__init__(description.name, description.columns, description.column_names[:1])
        self.expiry = description.expiry
        self.indexes = {index.name: self._index(index) for index in description.indexes}

    def _index(self, index):
        """The table's key is a part of every index's: "Secondary indexes"."""
        key = list(dict.fromkeys([*index.key, self.key_columns[0].name]))
        return Rows(index.name, map(self.columns.get, (*key, *index.stored)), key)

    def write(self, key, row, at):
        """Returns the row as it was, and as it is. A row of `None` is deleted."""
        if row is not None:
            row = {name: at if value == COMMIT_TIMESTAMP else value for name, value in row.items()}
        if (old := self.get(key)) is not None:
            for index in self.indexes.values():
                index.put(index.key_of(old), None, at)
        self.put(key, row, at)
        if row is not None:
            for index in self.indexes.values():
                index.put(index.key_of(row), row, at)
        return old, row
