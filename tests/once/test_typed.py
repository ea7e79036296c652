"""Results and arguments that are rebuilt by their annotations."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfo

import pydantic
import pytest
from google.api_core.datetime_helpers import DatetimeWithNanoseconds
from google.cloud.spanner_v1 import JsonObject

from spanner_retry import TransactionUsageError, after_commit, run_with_retry, transactional
from spanner_retry._rules import typed
from spanner_retry.idempotency import run_once
from spanner_retry.outbox import Relay, durable
from spanner_retry.testing import FakeDatabase

from ..harness import UNTOUCHED, decorated, set_balance
from ..outbox.kit import stored

if TYPE_CHECKING:
    from nowhere import Transaction


class Currency(enum.Enum):
    EUR = "eur"


class Level(enum.IntEnum):
    HIGH = 2


class Point(NamedTuple):
    x: int
    currency: Currency


@dataclasses.dataclass(frozen=True)
class Line:
    price: Decimal
    blob: bytes = b"\xff"
    ratio: float = float("inf")


class Receipt(pydantic.BaseModel):
    id: str = pydantic.Field(alias="receiptId")
    currency: Currency = Currency.EUR
    lines: list[Line] = []
    at: datetime = datetime(2026, 7, 1, tzinfo=UTC)
    notes: dict[str, str] = {"$tuple": "x"}

    @pydantic.computed_field
    def total(self) -> int:
        return len(self.lines)


class Secret(pydantic.BaseModel):
    card: pydantic.SecretStr


class Special(Receipt):
    pass


RECEIPT = Receipt(receiptId="r1", lines=[Line(Decimal("1.50"), b"x", 0.5)])
NANOSECONDS = DatetimeWithNanoseconds(2026, 1, 1, nanosecond=1, tzinfo=UTC)
FITS = {
    "Receipt": RECEIPT,
    "Receipt | None": RECEIPT,
    "Line": Line(Decimal(2)),
    "Currency": Currency.EUR,
    "Level": Level.HIGH,
    "Point": Point(1, Currency.EUR),
    "set[Line]": {Line(Decimal(1)), Line(Decimal(2))},
    "tuple[Currency, float, dict[str, int]]": (Currency.EUR, 1, JsonObject(a=1)),
    "frozenset[int]": frozenset({1, 2}),
    "timedelta": timedelta(days=-400, microseconds=1),
    "dict[Currency, list[tuple[Point, timedelta] | None]]": {
        Currency.EUR: [None, (Point(1, Currency.EUR), timedelta(1))]
    },
}


def returning(value, annotation):
    def pay(txn: Transaction):
        return pytest.fail("it ran again") if value is ... else value

    pay.__annotations__ |= {"return": annotation} if annotation else {}
    return pay


def once(database, value, annotation):
    return run_once(database, "k", returning(value, annotation), idempotency_fingerprint=1)


@pytest.mark.parametrize(("annotation", "value"), FITS.items(), ids=FITS)
def test_a_duplicate_and_a_hook_get_the_same_value(annotation, value):
    once(database := FakeDatabase(), value, annotation)
    got = [once(database, ..., annotation)]

    def hook(first, /, plain: Transaction, *more, **named):
        got.extend([first, *more, *named.values()])

    hook.__annotations__ |= dict.fromkeys(["first", "more", "named"], annotation)
    hook = durable("hook")(hook)
    run_with_retry(database, lambda txn: after_commit(hook, value, 1, value, first=value))
    assert [(type(each), each) for each in got] == [(type(value), value)] * 4


@pytest.mark.with_tables
def test_only_what_needs_it_is_tagged_and_in_a_later_format(bank):
    got = []

    @durable("plain")
    def plain(receipt: Receipt | list[str]) -> None:
        got.append(receipt)

    @durable("ordered", order_key=lambda receipt, currency: "k")
    def ordered(receipt: Receipt | list[str], currency: Currency | None) -> None:
        got.append((receipt, currency))

    @decorated(bank, bank.database, idempotency_key=lambda key, value: key)
    async def pay(txn: Transaction, key, value) -> Receipt | list[str]:
        after_commit(plain, value)
        after_commit(ordered, value, currency=Currency.EUR if value is RECEIPT else None)
        return value

    bank.faults.abort("commit")
    values = [("typed", RECEIPT), ("plain", ["r1"])] * 2
    assert [bank.finish(pay(*each)) for each in values] == [value for _, value in values]
    keys = dict(bank.table("SELECT format_version, result FROM spanner_retry_keys"))
    assert keys[1] == '["r1"]' and keys[2].startswith('{"$typed":{"value":{"id":"r1",')
    assert "Receipt" not in keys[2] and stored(bank.direct, "format_version") == [2, 4]
    Relay(bank.direct).drain()
    assert got == [RECEIPT, ["r1"], (RECEIPT, Currency.EUR), (["r1"], None)]


@pytest.mark.with_tables
@pytest.mark.parametrize(
    ("annotation", "value", "said"),
    [
        (None, RECEIPT, "Annotate the function's result"),
        (Any, RECEIPT, "Annotate the function's result"),
        ("dict", {"a": {1}}, "does not fit"),
        ("Receipt", Special(receiptId="r"), "does not fit"),
        ("int", Level.HIGH, "does not fit"),
        ("list[int]", [1, Level.HIGH], "the Level at '1' would come back as another int"),
        ("tuple[Currency, Any]", (Currency.EUR, Decimal(1)), "Decimal at '1'"),
        ("tuple[Currency, datetime]", (Currency.EUR, NANOSECONDS), "Nanoseconds at '1'"),
        ("Secret", Secret(card="4242"), "does not fit"),
        ("Line", Line(Decimal(1), ratio=float("nan")), "does not fit"),
        ("Transaction", RECEIPT, "NameError.*top of the module"),
        ("set[str]", {"x" * (1 << 20)}, "over 1 MiB"),
    ],
    ids=range(12),
)
def test_what_would_not_come_back_equal_is_refused(threads_bank, annotation, value, said):
    @functools.wraps(returns := returning(value, annotation))
    def pay(txn):
        set_balance(txn, "alice", 0)
        return returns(txn)

    with pytest.raises(TransactionUsageError, match=said) as caught:
        threads_bank.once("k", pay, idempotency_fingerprint=1)
    assert threads_bank.balances() == UNTOUCHED and "4242" not in str(caught.value)


def test_a_model_keeps_which_fields_were_set():
    value, annotation = (
        {"k": [RECEIPT, Receipt(receiptId="r", notes={})]},
        "dict[str, list[Receipt]]",
    )
    once(database := FakeDatabase(), value, annotation)
    got = once(database, ..., annotation)["k"]
    assert [each.model_fields_set for each in got] == [{"id", "lines"}, {"id", "notes"}]


@pytest.mark.parametrize(
    "at",
    [
        DatetimeWithNanoseconds(2026, 1, 1, nanosecond=123_456_000, tzinfo=UTC),
        datetime(2026, 11, 1, 1, 30, tzinfo=ZoneInfo("America/New_York"), fold=1),
    ],
)
def test_a_time_inside_a_model_comes_back_as_the_same_moment(at):
    once(database := FakeDatabase(), Receipt(receiptId="r", at=at), "Receipt")
    assert once(database, ..., "Receipt").at.isoformat() == at.isoformat()


@dataclasses.dataclass(frozen=True)
class Charge:
    amount: Decimal
    fee: Line = dataclasses.field(init=False)
    number: int = dataclasses.field(init=False, default_factory=itertools.count().__next__)

    def __post_init__(self):
        object.__setattr__(self, "fee", Line(self.amount * self.number))


def test_a_field_that_its_class_computes_is_not_computed_again():
    value = {"k": [Charge(Decimal(2)), Charge(Decimal(3))]}
    once(database := FakeDatabase(), value, "dict[str, list[Charge]]")
    assert once(database, ..., "dict[str, list[Charge]]") == value

    row = {"value": {"amount": "2"}, "derived": {".fee": {"price": "9"}, ".number": -1}}
    rebuilt = typed.Annotation(returning(..., Charge), typed.RETURN).rebuild(row)
    assert (rebuilt.fee, rebuilt.number) == (Line(Decimal(9)), -1)

    without = define("dataclass", ("amount", Decimal), ("number", int, 0))
    with pytest.raises(TransactionUsageError, match=r"did commit.*fee' that its annotation lacks"):
        once(database, ..., dict[str, list[without]])


def define(kind, *fields):
    if kind == "dataclass":
        inner = dataclasses.make_dataclass("Item", fields)
    else:
        types = {name: (kind_, *(default or [...])) for name, kind_, *default in fields}
        inner = pydantic.create_model("Item", **types)
    return inner


@pytest.mark.parametrize("kind", ["dataclass", "model"])
def test_a_class_may_gain_a_default_and_a_row_that_no_longer_fits_never_reruns(kind):
    old = define(kind, ("a", int), ("b", str))
    once(database := FakeDatabase(), [old(a=1, b="secret")], list[old])
    new = define(kind, ("a", int), ("b", str), ("c", int, 3))
    assert once(database, ..., list[new]) == [new(a=1, b="secret", c=3)]
    for annotation, said in [
        (list[define(kind, ("a", int))], "field 'b' that its annotation lacks"),
        (list[define(kind, ("a", int), ("b", int))], "int_parsing at '0.b'"),
        (list[define(kind, ("a", int), ("b", str), ("c", int))], "missing"),
        (None, "no annotation"),
    ]:
        with pytest.raises(TransactionUsageError, match=f"did commit.*{said}") as caught:
            once(database, ..., annotation)
        assert "secret" not in str(caught.value)


@pytest.mark.with_tables
def test_a_message_that_no_longer_fits_is_a_failed_delivery(direct):
    def hook_for(kind):
        def hook(item: kind):
            pytest.fail(f"{kind} ran")

        return durable("hook", inline=False)(hook)

    hook = hook_for(Line)
    run_with_retry(direct, lambda txn: after_commit(hook, Line(Decimal(1))))
    hook_for(Point)
    assert Relay(direct).drain() == 0
    [[version, deliveries, error]] = stored(direct, "format_version, deliveries, last_error")
    assert (version, deliveries) == (3, 1) and error.endswith("AnnotationMismatch")


def test_methods_partials_and_local_classes():
    @dataclasses.dataclass
    class Local:
        n: int

    class Service:
        @transactional(database := FakeDatabase(), idempotency_key=lambda self, n: n)
        def pay(self, txn, n) -> Local:
            return Local(n)

    def pay(txn, n) -> Local:
        return Local(n)

    for _ in range(2):
        assert Service().pay(1) == Local(1)
        assert run_once(Service.database, 2, functools.partial(pay, n=2)) == Local(2)


def test_without_pydantic_the_error_names_the_extra(monkeypatch):
    typed._cached_adapter_for.cache_clear()
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert once(FakeDatabase(), {"a": 1}, "dict") == {"a": 1}
    with pytest.raises(TransactionUsageError, match=r"spanner-retry\[typed\]"):
        once(FakeDatabase(), Currency.EUR, "Currency")
