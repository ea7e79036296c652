"""Rows that a release wrote, in the tables that it made. The JSON files never change."""

import dataclasses
import enum
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from google.api_core.datetime_helpers import DatetimeWithNanoseconds
from google.cloud.spanner_v1 import JsonObject
from opentelemetry import baggage

from spanner_retry import after_commit, run_with_retry, schema
from spanner_retry.idempotency import resolve, run_once
from spanner_retry.idempotency._settling import CommitId, parse_commit_id
from spanner_retry.outbox import Relay, current_delivery, durable

from ..outbox import kit

FIXTURE = Path(__file__).with_name("stored-v1.json")


class Currency(enum.Enum):
    EUR = "eur"


@dataclasses.dataclass
class Line:
    price: Decimal
    count: int = 1


class Order(pydantic.BaseModel):
    lines: list[Line]
    memo: str = ""


VALUES = [
    *(None, True, -(2**70), 0.1, float("inf"), "é\0\udc80", b"hi", Decimal("1.50")),
    datetime(2026, 7, 1, 13),
    datetime(2026, 10, 25, 1, 30, tzinfo=ZoneInfo("Europe/London"), fold=1),
    DatetimeWithNanoseconds(2026, 7, 1, 12, nanosecond=123456789, tzinfo=UTC),
    *(date(2026, 7, 1), UUID(int=7), (1, [2]), {"a": 1}, {1: "one", "$b": ()}),
]
ONLY_ARGUMENTS = [Currency.EUR, Order(lines=[Line(Decimal(2))]), {"b", "a"}, time(1), timedelta(1)]


Typed = tuple[Currency, Order, set[bytes], timedelta]
TYPED = Currency.EUR, Order(lines=[Line(Decimal("2.50"))]), {b"\xff"}, timedelta(1, 2, 3)


T = TypeVar("T")


class Page(pydantic.BaseModel, Generic[T], extra="allow"):
    items: list[T]
    _seen: int = 0


Access = enum.IntFlag("Access", "READ WRITE")


class Point(NamedTuple):
    x: float


Extended = tuple[Typed, Page[Line], list[Point | Line], Access, Line, list[object]]
EXTENDED = (
    TYPED,
    Page(items=[Line(Decimal(1))], cursor="a"),
    [Point(1), Line(Decimal(2))],
    Access.READ | 8,
    Line(None),
    [
        *(frozenset([1]), OrderedDict(a=1), Counter("a"), deque([1], 2), defaultdict(list, a=[1])),
        *(time(13), JsonObject([1]), ZoneInfo("UTC"), re.compile("a"), Path("a"), Fraction(1, 3)),
        *(1j, ip_address("127.0.0.1")),
    ],
)


class Shop:
    def pay(self, txn, order) -> Extended:
        pytest.fail("it ran again")


def pay(txn, order, *more, **fields):
    return VALUES


def calls(database, fn):
    return [
        run_once(database, "pay:é", fn, VALUES, *ONLY_ARGUMENTS, memo="rent"),
        run_once(database, 7, fn, object(), idempotency_fingerprint={"order": 7}),
        run_once(database, UUID(int=7), fn, 7),
    ]


def load(emulator, path, dialect):
    fixture = json.loads(path.read_text())
    database = emulator.create_database(fixture["ddl"][dialect], dialect=dialect)
    with database.batch() as batch:
        for table, rows in fixture["rows"].items():
            batch.insert(table, list(rows[0]), [list(row.values()) for row in rows])
    database.update_ddl(schema.ddl(dialect)).result(30)  # As an upgrade would.
    return database


@pytest.fixture(params=["googlesql", "postgresql"])
def released(request, spanner_emulator):
    return load(spanner_emulator, FIXTURE, request.param), json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("dialect", ["googlesql", "postgresql"])
def test_a_new_database_gets_the_tables_that_were_released(dialect):
    fixtures = [json.loads(path.read_text()) for path in FIXTURE.parent.glob("stored-*.json")]
    released = {each for fixture in fixtures for each in fixture["ddl"].get(dialect, [])}
    assert set(schema.ddl(dialect)) == released


def test_stored_keys_give_their_results(released):
    def pay(txn, order, *more, **fields):
        pytest.fail("it ran again")

    results = calls(released[0], pay)
    assert repr(results) == repr([VALUES] * 3)
    assert results[0][10].nanosecond == 123456789


def test_stored_markers_and_fences_give_their_answers(released):
    database, stored = released
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    answers = {
        row["kind"]: resolve(database, str(CommitId(database.name, row["id"], tomorrow)))
        for row in stored["rows"]["spanner_retry_commits"]
    }
    assert answers == {"marker": datetime(2026, 1, 2, 3, 4, 5, 678901, UTC), "fence": None}


def test_a_stored_commit_id_is_understood():
    stored = json.loads(FIXTURE.read_text())["commit_id"]
    parsed = parse_commit_id(stored["text"], stored["database"])
    assert (parsed.marker, parsed.expires.isoformat()) == (stored["id"], stored["expires"])


@pytest.mark.parametrize("dialect", ["googlesql", "postgresql"])
def test_stored_messages_are_delivered_or_kept(spanner_emulator, dialect):
    database = load(spanner_emulator, FIXTURE.with_name("stored-v1-outbox.json"), dialect)
    got = {}

    @durable("receipt")
    def receipt(lane, *, values):
        got[lane] = current_delivery().number, repr(values)

    assert Relay(database).drain() == 3
    assert got == {lane: (lane + 1, repr(VALUES)) for lane in range(3)}
    assert kit.stored(database, "lane") == [3]


@pytest.mark.parametrize("dialect", ["googlesql", "postgresql"])
def test_stored_lines_go_on_in_order(spanner_emulator, dialect):
    database = load(spanner_emulator, FIXTURE.with_name("stored-v2-outbox.json"), dialect)
    got = defaultdict(list)
    durable("remind", delay=1)(lambda: got["remind"].append(0))
    event = durable("event", order_key=lambda key, n: key)(lambda key, n: got[key].append(n))
    run_with_retry(database, lambda txn: [after_commit(event, key, 9) for key in ("dead", "7")])

    Relay(database).drain()
    assert got == {"failed": [0, 1, 2, 3, 4], "emptied": [1], 7: [0, 1], "7": [9], "remind": [0]}
    assert list(got).index(7) < list(got).index("7")
    assert kit.stored(database, "lane") == [3, 4, 4]


def test_stored_typed_values_are_rebuilt(spanner_emulator):
    database, got = load(spanner_emulator, FIXTURE.with_name("stored-typed.json"), "googlesql"), []

    def pay(txn) -> Typed:
        pytest.fail("it ran again")

    def hook(value: Typed):
        got.append(value)

    durable("typed")(hook), durable("ordered")(hook)
    got.append(run_once(database, "typed", pay, idempotency_fingerprint=1))
    Relay(database).drain()
    assert got == [TYPED] * 3 and got[0][1].model_fields_set == {"lines"}


def test_stored_objects_are_rebuilt(spanner_emulator):
    fixture = FIXTURE.with_name("stored-extended.json")
    database, got = load(spanner_emulator, fixture, "googlesql"), []

    def hook(value: Extended):
        assert baggage.get_all() == {"tenant": "ann"}
        got.append(value)

    durable("extended")(hook), durable("ordered")(hook)
    got.append(run_once(database, "extended", Shop().pay, 7))
    Relay(database).drain()
    assert list(map(repr, got)) == [repr(EXTENDED)] * 3
