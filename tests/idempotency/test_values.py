"""The encoding of results, and the fingerprints of calls."""

import collections
import dataclasses
import enum
import functools
import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal, localcontext
from zoneinfo import ZoneInfo

import freezegun
import pydantic
import pytest
from google.api_core.datetime_helpers import DatetimeWithNanoseconds
from hypothesis import example, given, settings
from hypothesis import strategies as st
from werkzeug.datastructures import MultiDict

from spanner_retry._core.options import Callback
from spanner_retry._stored import encoding
from spanner_retry._stored.annotations import Expected
from spanner_retry._stored.decoding import Decoder
from spanner_retry._stored.encoding import Unfit
from spanner_retry.idempotency import _fingerprints as fingerprints


def encode(value, where):
    encoder = encoding.Encoder(where)
    return encoder.text_of(encoder.encode(value, Expected(list)))


def decode(text):
    return Decoder().decode(json.loads(text), Expected(list))


LONDON = ZoneInfo("Europe/London")
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text() | st.sampled_from(["$tuple", "$", "\udc80"]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=st.none() | st.just(UTC) | st.just(LONDON)).map(
        lambda d: d.replace(fold=0)
    ),
    st.dates(),
    st.uuids(),
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(scalars | st.tuples(scalars), inner)
    ),
    max_leaves=12,
)


@given(values)
@settings(max_examples=250)
@example({"$decimal": "1"})
@example(datetime(2026, 10, 25, 1, 30, tzinfo=LONDON, fold=1))
@example(datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30))))
@example(DatetimeWithNanoseconds(2026, 1, 1, nanosecond=123456789, tzinfo=UTC))
def test_a_value_comes_back_equal_and_of_the_same_type(value):
    text = encode(value, "result")
    json.loads(text.encode(), parse_constant=pytest.fail)
    copy = decode(text)
    assert (copy, repr(copy)) == (value, repr(value))
    assert getattr(copy, "nanosecond", None) == getattr(value, "nanosecond", None)


def test_a_frozen_clock_gives_values_that_can_be_stored():
    with freezegun.freeze_time("2001-02-03") as frozen:
        import datetime as module

        now = [module.datetime.now(), module.date.today(), frozen()]
        assert decode(encode(now, "result")) == now


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Line:
    price: object


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, range(1)]}, "result['a'][1] is a range"),
        ({range(1): 1}, "a key of result is a range"),
        ({"\x1b[0m": object()}, "result['\\x1b[0m'] is a object"),
        (Colour.RED, "Colour"),
        (collections.ChainMap(), "ChainMap"),
        (collections.namedtuple("Pair", "a")(1), "Pair"),
        (bytearray(), "bytearray"),
        (Line(1), "Annotate"),
        (float("nan"), "NaN"),
        (Decimal("sNaN"), "NaN"),
        ("\ud83d" + "\ude00", "is a str"),
        (1 << 20_000, "is an int of over 10,000 bits"),
        (looped(), "contains itself"),
        ("x" * 2**20, "over 1 MiB"),
        ("é" * 2**19, "over 1 MiB"),
        ([["x" * 1000] * 1000] * 10**6, "over 1 MiB"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) and each.isascii() else "",
)
def test_anything_else_is_refused_with_its_type_and_place(value, words):
    with pytest.raises(Unfit) as caught:
        encode(value, "result")
    assert words in f"{caught.value.problem} {caught.value.fix}"


def of_call(fn, before, after, kwargs):
    """Without the function's module and class, which `test_requests.py` covers."""
    request = fingerprints.of_call(Callback(fn, before + after, kwargs, len(before)))
    return fingerprints.digest_of(request._replace(full_name=request.name), lambda: None)


def of_value(value):
    return fingerprints.digest_of(fingerprints.of_value(value), lambda: None)


def fingerprint(fn, /, *args, **kwargs):
    return of_call(fn, (), args, kwargs)


def pay(txn, order, amount=0): ...


class Shop:
    def pay(self, txn, order, amount): ...


class Later:
    @staticmethod
    def pay(transaction, order, currency="EUR", *, amount): ...


class Loose:
    @staticmethod
    def pay(txn, order, **fields): ...


def test_how_the_arguments_are_passed_makes_no_difference():
    assert {
        fingerprint(pay, amount=2, order=1),
        fingerprint(functools.partial(pay, amount=2), 1),
        fingerprint(functools.partial(pay, amount=9), 1, amount=2),
        fingerprint(Shop().pay, 1, 2),
        fingerprint(functools.partial(Shop.pay, Shop()), 1, 2),
        of_call(Shop.pay, (Shop(),), (1, 2), {}),
        fingerprint(Later.pay, 1, amount=2),
        fingerprint(Loose.pay, 1, amount=2),
    } == {fingerprint(pay, 1, 2)}


def test_the_function_and_each_argument_change_the_fingerprint():
    def refund(txn, order, amount): ...

    calls = [
        fingerprint(pay, 1, 2),
        fingerprint(pay, 2, 1),
        fingerprint(pay, 1),
        fingerprint(refund, 1, 2),
        fingerprint(functools.partial(pay, 3)),
        fingerprint(functools.partial(pay, 4)),
        fingerprint(lambda txn, *rest: None, 1, 2),
        fingerprint(lambda txn, *rest: None, 2, 1),
        fingerprint(lambda txn, a, /, **rest: None, 1, a=2),
        fingerprint(lambda txn, a, /, **rest: None, 3, a=2),
    ]
    assert len(set(calls)) == len(calls)


def model(**fields):
    return pydantic.create_model("Order", price=(object, ...), **fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, 2: 3}, {2: 3, "a": 1}),
        ({"a", "b", "c"}, frozenset("cba")),
        (Decimal("1.0"), Decimal("1.00")),
        (Decimal("-0.0"), Decimal("0E+3")),
        (Line(Decimal("10")), Line(Decimal("1E+1"))),
        (model()(price=1), model(tags=(list, pydantic.Field(default_factory=list)))(price=1)),
        (enum.Enum("Side", "DEBIT").DEBIT, enum.Enum("Side", "FEE DEBIT").DEBIT),
        (model()(price=Decimal("1.0")), model(tax=(int, 0))(price=Decimal("1.00"))),
        (
            datetime(2026, 7, 1, 13, tzinfo=LONDON),
            DatetimeWithNanoseconds(2026, 7, 1, 12, tzinfo=UTC),
        ),
    ],
)
def test_equal_values_have_one_fingerprint(one, other):
    assert of_value(one) == of_value(other)


def test_different_values_have_different_fingerprints():
    patch = model(keys=(object, None), url=(pydantic.HttpUrl | None, None), tags=(list, []))
    (changed := patch(price=1)).tags.append(1)
    with localcontext(prec=2):
        different = [
            *(patch(price=2), patch(price=2, keys=None), patch(price=2, url=None), changed),
            *(patch(price=2, url=f"http://127.0.0.1/{page}") for page in "ab"),
            *(collections.namedtuple(name, "a")(1) for name in ("Debit", "Credit")),
            *(datetime.max.replace(tzinfo=timezone(-timedelta(hours=1))), datetime.max),
            *(1, True, 1.0, "1", b"1", Decimal(1), Decimal(10), Decimal(-1), Colour.RED, None),
            *(Decimal("1.001"), Decimal("1.002"), [1], (1,), {1}, {1: 1}, {"1": 1}, ["int", "1"]),
            *(Line(1), Line(2), model()(price=1), date(2026, 1, 1), datetime(2026, 1, 1)),
        ]
        assert len(set(map(of_value, different))) == len(different)


@given(values, values)
def test_any_two_unequal_storable_values_have_different_fingerprints(one, other):
    assert one == other or of_value(one) != of_value(other)


def test_hidden_inputs_are_refused():
    amount = 5

    @functools.wraps(pay)
    def decorated(*args):
        return pay(*args)

    for fn in (
        Shop().pay,
        lambda txn: amount,
        lambda txn, amount=amount: 0,
        functools.partial(Shop.pay, 1),
    ):
        with pytest.raises(Unfit):
            fingerprint(fn)
    assert fingerprint(decorated) == fingerprint(pay)
    for argument in iter([1]), MultiDict([("i", 1), ("i", 2)]), pydantic.SecretStr("x"):
        with pytest.raises(Unfit):
            fingerprint(pay, argument)


@pytest.mark.parametrize(
    "item", [2**9999, Decimal("1" * 3000), b"x" * 3000, "x" * 3000, [1e-300] * 400, [None] * 600]
)
def test_a_huge_value_is_refused_after_about_a_mebibyte_of_it_is_read(item):
    with pytest.raises(Unfit) as caught:
        encode([*[item] * 500, object()], "result")  # Its last item would be another error.
    assert "over 1 MiB" in caught.value.problem


@given(values)
def test_a_value_that_just_fits_the_size_limit_is_stored(value):
    size = len(encode(value, "result").encode())
    encoder = encoding.Encoder("result", size)
    assert decode(encoder.text_of(encoder.encode(value, Expected(list)))) == value


def test_a_request_over_the_limit_is_refused_and_one_of_a_whole_commit_is_not():
    assert of_value(["x" * (1 << 20)] * 100)
    with pytest.raises(Unfit) as caught:
        of_value([b"x" * (fingerprints.MOST_BYTES + 1)])
    assert "over 256 MiB" in caught.value.problem
