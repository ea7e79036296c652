"""Results and arguments that are rebuilt by their annotations."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import ipaddress
import itertools
import pathlib
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    Self,
    TypedDict,
    TypeVar,
)
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from google.api_core.datetime_helpers import DatetimeWithNanoseconds
from google.cloud.spanner_v1 import JsonObject

from spanner_retry import TransactionUsageError, after_commit, run_with_retry, transactional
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
T = TypeVar("T")
LONDON_NOON = datetime(2026, 3, 28, 12, tzinfo=ZoneInfo("Europe/London"))
Lines = NewType("Lines", list[Line])


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass(slots=True)
class Box(Generic[T]):
    item: T


class LineBox(Box[Line]):
    pass


@dataclasses.dataclass
class Tree:
    children: list[Tree]


class Totals(TypedDict):
    currency: Currency
    lines: Lines


@attrs.frozen
class Tagged:
    currency: Currency = attrs.field(converter=lambda text: Currency(text.lower()))


class OrderId(str):
    pass


class Loose(pydantic.BaseModel, extra="allow", use_enum_values=True):
    currency: Currency
    url: pydantic.HttpUrl
    token: str = pydantic.Field("", exclude=True)
    _line: Line | None = None

    def model_post_init(self, context):
        self._line = Line(Decimal(next(COUNTER)))


class Access(enum.Flag):
    READ = 1
    WRITE = 2


COUNTER = itertools.count()
FITS = {
    "Page[Line]": Page(items=[Line(Decimal(1))]),
    "Page[Line] | None": Page[Line](items=[Line(Decimal(1))]),
    "Page[Point] | Page[Line]": Page[Line](items=[Line(Decimal(1))]),
    "Box[Currency]": Box(Currency.EUR),
    "LineBox": LineBox(Line(Decimal(1))),
    "Tree": Tree([Tree([]), Tree([Tree([])])]),
    "Totals": {"currency": Currency.EUR, "lines": [Line(Decimal(1))]},
    "Tagged": Tagged("EUR"),
    "OrderId": OrderId("a"),
    "Loose": Loose(currency="eur", url="http://127.0.0.1/a", more=Decimal(1)),
    "pydantic.RootModel[list[Line]]": pydantic.RootModel[list[Line]]([Line(Decimal(1))]),
    "Access": Access.READ | Access.WRITE,
    "Box[datetime]": Box(NANOSECONDS),
    "Box[int]": Box(None),
    "Box[Any]": Box([Decimal(1), pathlib.Path("a"), ipaddress.ip_network("127.0.0.0/8")]),
    "collections.deque[Point]": collections.deque([Point(1, Currency.EUR)], 3),
    "dict[str, list[Level]]": collections.defaultdict(list, a=[Level.HIGH]),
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
def test_only_a_value_that_needs_a_class_is_tagged_with_one(bank):
    got = []

    @durable("plain")
    def plain(receipt: Receipt | list[str]) -> None:
        got.append(receipt)

    @durable("ordered", order_key=lambda receipt, currency: "k")
    def ordered(receipt: Receipt | list[str], currency: Currency | None) -> None:
        got.append((receipt, currency))

    @decorated(
        bank,
        bank.database,
        idempotency_key=lambda key, value: key,
        idempotency_fingerprint=lambda *_: 1,
    )
    async def pay(txn: Transaction, key, value) -> Receipt | list[str]:
        after_commit(plain, value)
        after_commit(ordered, value, currency=Currency.EUR if value is RECEIPT else None)
        return value

    bank.faults.abort("commit")
    values = [("typed", RECEIPT), ("plain", ["r1"])] * 2
    assert [bank.finish(pay(*each)) for each in values] == [value for _, value in values]
    [plain_key], [typed_key] = bank.table("SELECT result FROM spanner_retry_keys ORDER BY result")
    assert plain_key == '["r1"]' and typed_key.startswith('{"$class":"Receipt","id":"r1",')
    assert stored(bank.direct, "format_version") == [6, 6]
    Relay(bank.direct).drain()
    assert got == [RECEIPT, ["r1"], (RECEIPT, Currency.EUR), (["r1"], None)]


@pytest.mark.with_tables
@pytest.mark.parametrize(
    ("annotation", "value", "said"),
    [
        (None, RECEIPT, "Annotate the function's result"),
        (Any, RECEIPT, "Annotate the function's result"),
        ("dict", {"a": RECEIPT}, r"result\['a'\] is a Receipt, which no annotation names"),
        ("Receipt", Special(receiptId="r"), "is a Special"),
        ("int", Level.HIGH, "is a Level"),
        ("list[int]", [1, Level.HIGH], r"result\[1\] is a Level"),
        ("Box[Any]", Box(OrderId("a")), "is a OrderId"),
        ("Loose", Loose(currency="eur", url="http://127.0.0.1", token="4242"), "excluded field"),
        ("Secret", Secret(card="4242"), "is a secret"),
        ("Line", Line(Decimal(1), ratio=float("nan")), "would not come back equal"),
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
        (
            list[define(kind, ("a", int), ("b", int))],
            "at 'b', a str that its annotation does not allow",
        ),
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
    assert (version, deliveries) == (5, 1) and error.endswith("AnnotationMismatch")


def test_annotations_are_found_for_methods_partials_and_local_classes():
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


def test_a_dataclass_and_an_enum_need_no_pydantic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    once(database := FakeDatabase(), Box(Currency.EUR), "Box[Currency]")
    assert once(database, ..., "Box[Currency]") == Box(Currency.EUR)


def back(value, annotation, later=None):
    """What a duplicate gets, perhaps after a deploy that changed the annotation."""
    once(database := FakeDatabase(), value, annotation)
    return once(database, ..., later or annotation)


def test_no_validator_or_constructor_runs_again():
    rates = iter([2, 3])

    @dataclasses.dataclass
    class Quote:
        units: int
        total: int = 0

        def __post_init__(self):
            self.total = self.hidden = self.units * next(rates)

    class Hold(pydantic.BaseModel):
        until: pydantic.FutureDatetime
        total: int

        @pydantic.field_validator("total")
        def priced(cls, units):
            return units * next(rates)

    hold = Hold(until=datetime.now(UTC) + timedelta(seconds=0.2), total=5)
    time.sleep(0.2)
    got = back((hold, Quote(5)), tuple[Hold, Quote])
    assert (got[0], got[0].total, got[1].total, got[1].hidden) == (hold, 10, 15, 15)


def alike(*names, kind=int):
    return [dataclasses.make_dataclass(name, [("n", kind)], frozen=True) for name in names]


@pytest.mark.parametrize("names", [("Charge", "Refund"), ("Item", "Item")])
def test_classes_that_look_alike_come_back_as_themselves(names):
    one, other = alike(*names)
    for annotation in list[one | other], list[other | one]:
        assert back([one(1), other(1)], annotation) == [one(1), other(1)]


def test_a_class_may_be_renamed_unless_that_leaves_a_doubt():
    charge, refund, payment, credit = alike("Charge", "Refund", "Payment", "Credit")
    assert back(charge(1), charge, payment) == payment(1)
    assert back(charge(1), charge, refund | charge) == charge(1)
    assert back(charge(1), charge | refund, refund | payment) == payment(1)
    for later, said in (refund, "no annotation"), (payment | credit, "any of several"):
        with pytest.raises(TransactionUsageError, match=f"did commit.*{said}"):
            back(charge(1), charge | refund, later)

    [one, new_one] = alike("A", "B", kind=Literal[1])
    [two, new_two] = alike("C", "D", kind=Literal[2])
    assert back(two(2), one | two, new_one | new_two) == new_two(2)


def test_an_enum_may_be_renumbered():
    old, new = enum.Enum("Side", "DEBIT CREDIT"), enum.Enum("Side", "FEE CREDIT2 DEBIT")
    assert back(old.DEBIT, old, new) is new.DEBIT
    with pytest.raises(TransactionUsageError, match="a member that Side lacks"):
        back(old.CREDIT, old, new)


def test_a_time_keeps_its_zone_inside_an_object():
    later = back(Box(LONDON_NOON), Box[datetime]).item + timedelta(days=7)
    assert later.isoformat() == "2026-04-04T12:00:00+01:00"


@pytest.mark.parametrize("cell", [[1, {"a": [2]}], {"a": 1}, {}, [], None])
@pytest.mark.parametrize("annotation", ["Box[Any]", "Box[dict]"])
def test_a_json_cell_is_kept(cell, annotation):
    got = back(Box(JsonObject(cell)), annotation).item
    assert (type(got), got.serialize()) == (JsonObject, JsonObject(cell).serialize())


def test_what_django_returns_is_accepted_as_the_type_that_it_extends():
    safestring = pytest.importorskip("django.utils.safestring")
    from django.utils.datastructures import MultiValueDict
    from rest_framework.utils.serializer_helpers import ReturnDict

    html = safestring.mark_safe("<p>")
    assert repr(back(html, str)) == "'<p>'"
    assert repr(back(ReturnDict({"html": html}, serializer=object()), dict)) == "{'html': '<p>'}"
    with pytest.raises(TransactionUsageError, match="would not come back equal"):
        back(MultiValueDict({"a": [1, 2]}), dict)


def test_a_table_of_sqlmodel_comes_back_as_a_new_object():
    sqlmodel = pytest.importorskip("sqlmodel")

    class Hero(sqlmodel.SQLModel, table=True):
        id: int = sqlmodel.Field(primary_key=True)
        name: str = "Ann"

    hero = back(Hero(id=1), Hero)
    hero.name += "a"
    assert hero.model_dump() == {"id": 1, "name": "Anna"}


@pytest.mark.long
def test_a_huge_value_is_refused_with_little_time_and_memory():
    script = """
import dataclasses, resource, time, pytest
from spanner_retry import TransactionUsageError
from spanner_retry.idempotency import run_once
from spanner_retry.testing import FakeDatabase

@dataclasses.dataclass
class Node:
    children: list["Node"]

def returning(txn, value) -> list[Node]:
    return value

shared = []
for _ in range(31):
    shared = [Node(shared)] * 2
many = [Node([]) for _ in range(300_000)]
resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000, -1))
for value, fingerprint in (shared, 1), (many, 1), (shared, None):
    began = time.process_time()
    with pytest.raises(TransactionUsageError, match="over .* MiB"):
        run_once(FakeDatabase(), "k", returning, value, idempotency_fingerprint=fingerprint)
    print(time.process_time() - began)
"""
    seconds = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=50)
    print(seconds)
    assert len(seconds.split()) == 3


@pytest.mark.parametrize("how", ["nested", "in modules"])
def test_renaming_one_of_two_namesakes_never_gives_the_other(how):
    def named(owner, name):
        [kind] = alike(name)
        setattr(
            kind,
            *(("__qualname__", f"{owner}.{name}") if how == "nested" else ("__module__", owner)),
        )
        return kind

    charge, refund, made = named("Charge", "Done"), named("Refund", "Done"), named("Refund", "Made")
    assert back(refund(1), charge | refund, charge | made) == made(1)
    assert back(charge(1), charge | refund, charge | made) == charge(1)


def test_stored_flags_survive_a_renumbering():
    old, new = enum.IntFlag("Access", "READ WRITE"), enum.IntFlag("Access", "READ ADMIN WRITE")
    assert back(old.WRITE | old.READ | 64, old, new) == new.WRITE | new.READ | 64


def test_a_cached_property_is_kept_if_it_can_be():
    rates = iter([2, 3])

    @dataclasses.dataclass
    class Quote:
        following: Self | None
        total = functools.cached_property(lambda self: next(rates))
        client = functools.cached_property(lambda self: object())

    quote = Quote(Quote(None))
    assert quote.total == 2 and quote.client
    got = back(quote, Quote)
    assert (got, got.total, "client" in vars(got)) == (quote, 2, False)


def test_the_default_of_a_new_field_is_converted_as_its_class_would():
    old = pydantic.create_model("Item")
    new = pydantic.create_model(
        "Item", fee=(Decimal, pydantic.Field("0.10", validate_default=True))
    )
    assert back(old(), old, new).fee == Decimal("0.10")
