"""Our way of buffering rows, against the client's own."""

import datetime
import decimal
import enum
import functools
import uuid
from unittest import mock

import pytest
from google.cloud.spanner import COMMIT_TIMESTAMP
from google.cloud.spanner_v1 import JsonObject, Mutation
from google.cloud.spanner_v1.transaction import Transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from spanner_retry._core.client import mutations


class Colour(enum.IntEnum):
    RED = 1


class Text(str):
    def __str__(self):
        return "not its value"


NAMES = st.sampled_from(["insert", "update", "insert_or_update", "replace"])
ODD = [Colour.RED, Text("a"), COMMIT_TIMESTAMP, JsonObject({"a": [1]}), JsonObject(None)]
BAD = [object(), {"a": 1}, "\ud800", b"\xff", decimal.Decimal("1e-20"), {1}]
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.dates(),
    st.datetimes(min_value=datetime.datetime(1900, 1, 1), timezones=st.just(datetime.UTC)),
    st.decimals(-1000, 1000, places=2),
    st.sampled_from([*ODD, b"YQ==", uuid.UUID(int=1)]),
)
CELLS = st.one_of(SCALARS, st.lists(SCALARS, max_size=3))
ROWS = st.lists(st.lists(CELLS, max_size=4) | st.tuples(CELLS, CELLS), max_size=3)
BAD_ROWS = st.lists(st.lists(CELLS | st.sampled_from(BAD), max_size=3) | SCALARS, max_size=3)
COLUMNS = st.lists(st.text(max_size=3), max_size=3)


def transaction():
    return Transaction(mock.Mock())


def ours(txn, name, *args, **kwargs):
    mutations.buffer(txn, name, getattr(txn, name), *args, **kwargs)


def theirs(txn, name, *args, **kwargs):
    getattr(txn, name)(*args, **kwargs)


def outcome(way, *args, **kwargs):
    txn, error = transaction(), None
    try:
        way(txn, *args, **kwargs)
    except Exception as raised:
        error = type(raised), str(raised)
    return [(type(each), Mutation.serialize(each)) for each in txn._mutations], error


@settings(max_examples=300)
@given(NAMES, st.text(max_size=3), COLUMNS, ROWS)
def test_rows_give_the_clients_bytes(name, table, columns, rows):
    assert outcome(ours, name, table, columns, rows) == outcome(theirs, name, table, columns, rows)


@settings(max_examples=300)
@given(NAMES, st.just("T") | SCALARS, COLUMNS | CELLS, BAD_ROWS | SCALARS)
def test_bad_arguments_give_the_clients_errors(name, table, columns, rows):
    arguments = {"table": table, "columns": columns, "values": rows}
    assert outcome(ours, name, **arguments) == outcome(theirs, name, **arguments)


@pytest.mark.parametrize("args", [(), ("T",), ("T", ["Id"], [[1]], 4)])
def test_a_wrong_number_of_arguments_gives_the_clients_error(args):
    assert outcome(ours, "insert", *args) == outcome(theirs, "insert", *args)


@pytest.mark.parametrize("rows", [lambda: iter([[1], [2]]), lambda: [[1], iter([2])]])
def test_an_iterator_of_rows_or_cells_is_read_once(rows):
    expected = outcome(theirs, "insert", "T", ["Id"], [[1], [2]])
    assert outcome(ours, "insert", "T", ["Id"], rows()) == expected


def test_plain_rows_do_not_go_through_proto_plus():
    with mock.patch("google.cloud.spanner_v1.batch._make_write_pb", side_effect=AssertionError):
        buffered, error = outcome(ours, "insert", "T", ["Id"], [[1, "a", None]])
    assert (len(buffered), error) == (1, None)


@pytest.mark.parametrize("disguise", [lambda fn: fn, functools.wraps(Transaction.insert)])
def test_a_patched_method_is_called(disguise):
    calls = []
    with mock.patch.object(Transaction, "insert", disguise(lambda _, *args: calls.append(args))):
        ours(transaction(), "insert", "T", ["Id"], [[1]])
    assert calls == [("T", ["Id"], [[1]])]
