"""Keys that commit 88a72d4 stored, for many shapes of function and of argument.

The JSON file never changes. Its digests cover the names of this module, and of the functions,
classes and parameters in it, so rename none of them. Each row was written by `call(database, key,
10)`, with a retention of 100 years and with `paid` returning the key.
"""

import dataclasses
import enum
import functools
import json
from collections import OrderedDict, defaultdict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from uuid import UUID

import pydantic
import pytest

from spanner_retry import transactional
from spanner_retry.idempotency import KeyReused, run_once

from .test_stored_rows import load

FIXTURE = Path(__file__).with_name("fingerprints-88a72d4.json")


def paid():
    pytest.fail("it ran again")


# Shapes of function. Each is called with the transaction and an amount.


def pay(txn, amount):
    return paid()


def refund(txn, amount):
    return paid()


def pay_in(currency, txn, amount, memo=""):
    return paid()


def pay_all(txn, /, *amounts, **fields):
    return paid()


class Shop:
    def pay(self, txn, amount):
        return paid()

    @classmethod
    def pay_as_a_class(cls, txn, amount):
        return paid()

    @staticmethod
    def pay_statically(txn, amount):
        return paid()


class Branch(Shop):
    pass


class Till:
    def __call__(self, txn, amount):
        return paid()


def closure(log):
    def pay(txn, amount):
        log.append(amount)
        return paid()

    return pay


def with_wraps(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def without_wraps(fn):
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def by_position(fn):
    def wrapper(txn, amount):
        return fn(txn, amount)

    return wrapper


def by_keyword(fn):
    return lambda txn, amount: fn(txn=txn, amount=amount)


def to_both(first, second):
    def wrapper(txn, amount):
        first(txn, amount)
        return second(txn, amount)

    return wrapper


def to_a_method_of(shop):
    def wrapper(txn, amount):
        return shop.pay(txn, amount)

    return wrapper


def with_only_the_transaction(fn):
    def wrapper(txn, amount):
        return fn(txn)

    return wrapper


def without_the_transaction(fn):
    def wrapper(txn, amount):
        return fn(None, amount)

    return wrapper


def through_a_global_helper(fn):
    def wrapper(txn, amount):
        return call_it(fn, txn, amount)

    return wrapper


def call_it(fn, txn, amount):
    return fn(txn, amount)


def through_an_alias(fn):
    def wrapper(txn, amount):
        handler, transaction = fn, txn
        return handler(transaction, amount)

    return wrapper


def through_an_inner_function(fn):
    def wrapper(txn, amount):
        def inner():
            return fn(txn, amount)

        return inner()

    return wrapper


def through_a_list(handlers):
    def wrapper(txn, amount):
        return handlers[0](txn, amount)

    return wrapper


class Holder:
    def __init__(self, handler):
        self.handler = handler

    def __call__(self, *args, **kwargs):
        return self.handler(*args, **kwargs)

    def run(self, txn, amount):
        return self.handler(txn, amount)

    def to_a_collaborator(self, txn, amount):
        return self.handler.pay(txn, amount)

    def through_a_property(self, txn, amount):
        return self.current(txn, amount)

    @property
    def current(self):
        return self.handler

    def through_getattr(self, txn, amount):
        return getattr(self, "run")(txn, amount)  # noqa: B009

    def through_a_constructor(self, txn, amount):
        return Holder(self.handler).run(txn, amount)

    def one_away(self, txn, amount):
        return self.run(txn, amount)

    def two_away(self, txn, amount):
        return self.one_away(txn, amount)

    def three_away(self, txn, amount):
        return self.two_away(txn, amount)

    def four_away(self, txn, amount):
        return self.three_away(txn, amount)

    def five_away(self, txn, amount):
        return self.four_away(txn, amount)


class Heir(Holder):
    def run(self, txn, amount):
        return super().run(txn, amount)


class UpdatedHolder(Holder):
    def __init__(self, handler):
        super().__init__(handler)
        functools.update_wrapper(self, handler)


def layers(count):
    """Wrappers of different code, each holding the next, around `pay`."""
    wrappers = [by_position, by_keyword, without_wraps, through_an_alias, Holder, by_position]
    return functools.reduce(lambda fn, wrap: wrap(fn), reversed(wrappers[:count]), pay)


FUNCTIONS = {
    "plain": pay,
    "variadic": pay_all,
    "partial": functools.partial(pay_in, "eur", memo="rent"),
    "partial_of_an_unbound_method": functools.partial(Shop.pay, Branch()),
    "bound_method": Shop().pay,
    "inherited_method": Branch().pay,
    "class_method": Branch.pay_as_a_class,
    "static_method": Branch.pay_statically,
    "callable_instance": Till(),
    "closure": closure([]),
    "lambda": lambda txn, amount: pay(txn, amount),
    "decorated_with_wraps": with_wraps(pay),
    "decorated_with_update_wrapper": UpdatedHolder(pay),
    "decorated_without_wraps": without_wraps(pay),
    "method_decorated_with_wraps": with_wraps(Branch().pay),
    "wraps_over_no_wraps": with_wraps(without_wraps(pay)),
    "no_wraps_over_wraps": without_wraps(with_wraps(pay)),
    "closure_passes_on_by_position": by_position(pay),
    "closure_passes_on_by_keyword": by_keyword(pay),
    "closure_passes_on_to_two": to_both(refund, pay),
    "closure_passes_on_to_a_partial": by_position(functools.partial(Shop.pay, Shop())),
    "closure_passes_on_to_a_bound_method": by_position(Branch().pay),
    "closure_passes_on_to_a_method_of_its_object": to_a_method_of(Branch()),
    "closure_passes_on_to_a_callable_instance": by_position(Till()),
    "closure_passes_on_only_the_transaction": with_only_the_transaction(pay_all),
    "closure_passes_on_all_but_the_transaction": without_the_transaction(pay),
    "closure_passes_on_through_a_global_helper": through_a_global_helper(pay),
    "closure_passes_on_through_an_alias": through_an_alias(pay),
    "closure_passes_on_through_an_inner_function": through_an_inner_function(pay),
    "closure_passes_on_through_a_list": through_a_list([pay]),
    "self_passes_on_when_called": Holder(pay),
    "self_passes_on_in_a_method": Holder(pay).run,
    "self_passes_on_to_a_closure": Holder(by_position(pay)).run,
    "self_passes_on_to_a_collaborator": Holder(Shop()).to_a_collaborator,
    "self_passes_on_through_a_property": Holder(pay).through_a_property,
    "self_passes_on_through_getattr": Holder(pay).through_getattr,
    "self_passes_on_through_a_constructor": Holder(pay).through_a_constructor,
    "self_passes_on_through_super": Heir(pay).run,
    "self_passes_on_one_helper_away": Holder(pay).one_away,
    "self_passes_on_at_the_depth_limit": Holder(pay).four_away,
    "self_passes_on_past_the_depth_limit": Holder(pay).five_away,
    "one_wrapper_three_times": without_wraps(without_wraps(without_wraps(pay))),
    **{f"{count}_layers_of_wrappers": layers(count) for count in (2, 4, 5, 6)},
}


# Shapes of argument. Each is made from an amount.


@dataclasses.dataclass
class Line:
    price: Decimal
    count: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Price:
    cents: int


@dataclasses.dataclass
class Converted:
    amount: int
    rate: dataclasses.InitVar[int]

    def __post_init__(self, rate):
        self.converted = self.amount * rate


class Order(pydantic.BaseModel):
    lines: list[Line]
    memo: str = ""
    tags: list[str] = pydantic.Field(default_factory=list)


class Signed(pydantic.BaseModel):
    amount: int
    _user: str = "nobody"


class Open(pydantic.BaseModel, extra="allow"):
    pass


class Point(NamedTuple):
    x: float


Coin = enum.Enum("Coin", {"TEN": 10, "ELEVEN": 11})
Access = enum.IntFlag("Access", "READ WRITE LIST DELETE")


def having(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


ARGUMENTS = {
    "dataclass": lambda n: Line(Decimal(f"{n}.50")),
    "dataclass_with_slots": Price,
    "dataclass_with_an_init_var": lambda n: Converted(n, rate=2),
    "dataclass_with_an_extra_attribute": lambda n: having(Line(Decimal(n)), user="ann"),
    "model": lambda n: Order(lines=[Line(Decimal(n))]),
    "model_given_its_defaults": lambda n: Order(lines=[Line(Decimal(n))], memo="", tags=[]),
    "model_with_a_default_private_attribute": lambda n: Signed(amount=n),
    "model_with_a_private_attribute": lambda n: having(Signed(amount=n), _user="ann"),
    "model_with_extra_fields": lambda n: Open(amount=n),
    "named_tuple": lambda n: Point(n / 4),
    "enum": Coin,
    "flag": Access,
    "sets": lambda n: [{n, "a", None}, frozenset([Price(n), (1, 2)])],
    "dicts": lambda n: {"b": OrderedDict(z=n, a=1), 1: defaultdict(list, a=[n])},
    "scalars": lambda n: (n, True, -(2**70), -0.0, "é\0", b"\xff", UUID(int=n)),
    "times": lambda n: [
        *(datetime(2026, 7, n), datetime(2026, 7, n, tzinfo=UTC)),
        *(date(2026, 7, n), time(n), timedelta(n)),
    ],
    "paths_and_addresses": lambda n: [PurePosixPath(f"a/{n}"), ip_address(f"127.0.0.{n}")],
}


# Ways to call. Each takes the database, the key, the amount and further options.


def calling(fn, make=int):
    return lambda database, key, n, **options: run_once(database, key, fn, make(n), **options)


def keyword_argument(database, key, n, **options):
    return run_once(database, key, pay_all, amount=n, txn="a keyword", **options)


def explicit_fingerprint(database, key, n, **options):
    return run_once(database, key, pay, object(), idempotency_fingerprint={"n": n}, **options)


def transactional_function(database, key, n, **options):
    @transactional(database, idempotency_key=lambda key, amount: key, **options)
    def pay(txn, key, amount):
        return paid()

    return pay(key, n)


def transactional_over_no_wraps(database, key, n, **options):
    decorate = transactional(database, idempotency_key=lambda *_: key, **options)
    return decorate(without_wraps(pay))(n)


def transactional_method(database, key, n, **options):
    class Service(Holder):
        @transactional(database, idempotency_key=lambda self, amount: key, **options)
        def pay(self, txn, amount):
            return self.handler(txn, amount)

    class Regional(Service):
        pass

    return Regional(pay).pay(n)


CALLS = {
    **{name: calling(fn) for name, fn in FUNCTIONS.items()},
    **{f"argument_{name}": calling(pay, make) for name, make in ARGUMENTS.items()},
    "keyword_argument": keyword_argument,
    "explicit_fingerprint": explicit_fingerprint,
    "transactional_function": transactional_function,
    "transactional_over_no_wraps": transactional_over_no_wraps,
    "transactional_method": transactional_method,
}


@pytest.fixture(scope="module")
def database(spanner_emulator):
    database = load(spanner_emulator, FIXTURE, "googlesql")
    yield database
    database.drop()


def test_each_released_key_still_has_its_call():
    rows = json.loads(FIXTURE.read_text())["rows"]["spanner_retry_keys"]
    assert {json.loads(row["result"]) for row in rows} == CALLS.keys()


@pytest.mark.parametrize("key", CALLS)
def test_a_repeat_of_a_released_key_gets_its_result_without_running(database, key):
    assert CALLS[key](database, key, 10) == key


@pytest.mark.parametrize("key", CALLS)
def test_a_released_key_with_another_argument_raises_key_reused(database, key):
    with pytest.raises(KeyReused):
        CALLS[key](database, key, 11)
