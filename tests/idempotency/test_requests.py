"""A key answers only the request that it was first used for."""

import dataclasses
import enum
import functools
import hashlib
import logging
import operator
import subprocess
import sys
import threading
import types
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

from spanner_retry import TransactionUsageError, after_commit, transactional
from spanner_retry.idempotency import KeyReused, run_once
from spanner_retry.testing import FakeDatabase

from ..harness import UNTOUCHED, set_balance


def handler_in(module):
    names = {"__name__": module}
    exec("def handle(txn, event): return __name__", names)
    return names["handle"]


class Command:
    def execute(self, txn, order):
        return type(self).__name__

    __call__ = execute

    @classmethod
    def run(cls, txn, order):
        return cls.__name__


class Charge(Command):
    pass


class Refund(Command):
    pass


def timed(fn):
    """A decorator that forgot `functools.wraps`."""
    return lambda *args: fn(*args)


def subscriber(handle):
    def on_event(txn, event):
        return handle(txn, event)

    return on_event


class UseCase:
    def __init__(self, operation):
        self.operation = operation

    def run(self, txn, event):
        return self.operation(txn, event)


def wrapping(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


PAIRS = {
    "captured handlers": lambda: [
        (lambda h: lambda t, e: h.execute(t, e))(k()) for k in (Charge, Refund)
    ],
    "held by self": lambda: [UseCase(handler_in(name)).run for name in ("charges", "emails")],
    "wrapped methods": lambda: (wrapping(Charge().execute), wrapping(Refund().execute)),
    "modules": lambda: (handler_in("charges"), handler_in("emails")),
    "classes": lambda: (Charge().execute, Refund().execute),
    "class methods": lambda: (Charge.run, Refund.run),
    "instances": lambda: (Charge(), Refund()),
    "partials": lambda: [functools.partial(Command.execute, k()) for k in (Charge, Refund)],
    "decorators": lambda: (timed(handler_in("charges")), timed(handler_in("emails"))),
    "wrappers": lambda: (subscriber(Charge().execute), subscriber(Refund().execute)),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_another_function_of_the_same_name_is_another_request(unit, pair):
    first = unit.once("event-1", pair()[0], 1)
    assert unit.once("event-1", pair()[0], 1) == first
    with pytest.raises(KeyReused):
        unit.once("event-1", pair()[1], 1)


def test_a_decorated_method_inherited_by_another_class_is_another_request():
    class Base:
        @transactional(FakeDatabase(), idempotency_key=lambda self, order: order)
        def execute(self, txn, order):
            return "done"

    one, other = type("One", (Base,), {}), type("Other", (Base,), {})
    assert one().execute(1) == one().execute(1) == "done"
    with pytest.raises(KeyReused):
        other().execute(1)


def test_a_script_has_the_name_that_it_has_when_imported(tmp_path):
    (tmp_path / "job.py").write_text(
        "from spanner_retry.idempotency import _fingerprints as fingerprints\n"
        "def pay(txn, n): ...\n"
        "print(fingerprints.of_call(fingerprints.Callback(pay, (1,), {})).full_name)\n"
    )
    script = "import runpy, job; runpy.run_module('job', run_name='__main__', alter_sys=True);"
    script += "runpy.run_path('job.py', run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["job:pay"] * 3


@dataclasses.dataclass
class User:
    name: str


class Model(pydantic.BaseModel):
    name: str
    note: str | None = None


class Role(enum.Enum):
    ADMIN = 1


PLAIN = ["ann", 7, 0, True, 1.5, b"a", Decimal(1), UUID(int=1), Role.ADMIN, ("ann", 1)]
PLAIN += [{"id": "ann"}, User("ann"), Model(name="ann")]


class Payments:
    TABLE = "Accounts"

    def __init__(self, user):
        self.user = user

    def directly(self, txn, amount):
        return f"{self.user} paid"

    def through_a_method(self, txn, amount):
        return self._receipt()

    def _receipt(self):
        return str(self.user)

    def through_a_helper(self, txn, amount):
        return receipt_of(self)

    @property
    def payer(self):
        return self.user

    def through_a_property(self, txn, amount):
        return str(self.payer)

    def in_a_hook(self, txn, amount):
        after_commit(lambda: print(self.user))

    def in_a_closure(self):
        return lambda txn, amount: str(self.user)


def receipt_of(service):
    return str(service.user)


def with_a_local_helper(user):
    def who():
        return str(user)

    return lambda txn, amount: who()


class Checked(Payments):
    def directly(self, txn, amount):
        return super().directly(txn, amount)

    @functools.cached_property
    def label(self):
        return f"<{self.user}>"

    def through_a_cached_property(self, txn, amount):
        return self.label

    def through_a_collaborator(self, txn, amount):
        return REPOSITORY.receipt_for(txn, self)


class Receipts:
    def receipt_for(self, txn, service):
        return str(service.user)


REPOSITORY = Receipts()


def in_a_row(user):
    row = {"user": user}

    def pay(txn, amount):
        row["amount"] = amount
        return str(row)

    return pay


def beside_a_lock(user):
    context = {"user": user, "lock": threading.Lock()}
    return lambda txn, amount: str(context["user"])


def in_a_partial(user):
    who = functools.partial(str, user)
    return lambda txn, amount: who()


def injected(user):
    def pay(txn, amount, who):
        return str(who)

    return functools.wraps(pay)(lambda *args: pay(*args, user))


HIDDEN = {
    "super": (lambda user: Checked(user).directly, "self.user"),
    "collaborator": (lambda user: Checked(user).through_a_collaborator, "self.user"),
    "cached": (lambda user: Checked(user).through_a_cached_property, "self.user"),
    "row": (in_a_row, "row"),
    "item": (beside_a_lock, "context"),
    "partial": (in_a_partial, "who"),
    "decorator": (injected, "user"),
    "closure": (lambda user: lambda txn, amount: str(user), "user"),
    "default": (lambda user: lambda txn, amount, who=user: str(who), "who"),
    "local helper": (with_a_local_helper, "user"),
    "self": (lambda user: Payments(user).directly, "self.user"),
    "method": (lambda user: Payments(user).through_a_method, "self.user"),
    "helper": (lambda user: Payments(user).through_a_helper, "self.user"),
    "property": (lambda user: Payments(user).through_a_property, "self.payer"),
    "hook": (lambda user: Payments(user).in_a_hook, "self.user"),
    "kept by a new object": (lambda user: lambda txn, amount: bool(Payments(user)), "user"),
    "captured self": (lambda user: Payments(user).in_a_closure(), "self.user"),
}


@pytest.mark.parametrize(("make", "name"), HIDDEN.values(), ids=HIDDEN)
def test_a_plain_value_outside_the_arguments_is_refused_by_name(make, name):
    for user in PLAIN:
        with pytest.raises(TransactionUsageError, match=rf"reads `{name}`.*Nothing was sent"):
            run_once(FakeDatabase(), "k", make(user), 10)
        run_once(FakeDatabase(), "k", make(user), 10, idempotency_fingerprint=(str(user), 10))


def test_a_hidden_input_inside_an_ordinary_object_is_refused():
    request = types.SimpleNamespace(session=Payments("ann"))
    with pytest.raises(TransactionUsageError, match=r"reads `request\.session\.user`"):
        run_once(FakeDatabase(), "k", lambda txn, n: request.session.user, 10)


@pytest.mark.with_tables
def test_the_refusal_comes_before_any_request(bank):
    user = "alice"
    with pytest.raises(TransactionUsageError, match="reads `user`"):
        bank.once("k", lambda txn, amount: set_balance(txn, user, amount), 10)
    assert bank.balances() == UNTOUCHED and not bank.wire("read") + bank.wire("commit")


class Repository:
    def __init__(self):
        self.table = "Accounts"

    def save(self, txn):
        return self.table


class Service:
    FEE = 3

    def __init__(self, database):
        self.database, self.lock, self.log = database, threading.Lock(), logging.getLogger("x")
        self.repository, self.name, self.nothing = Repository(), "never read", None
        self.requests, self.memo, self.sent = 0, {}, []

    @functools.cached_property
    def limit(self):
        return 100

    def pay(self, txn, amount):
        with self.lock:
            self.requests += 1
        self.log.debug(self.log.name)
        self.memo[amount] = self.memo.get(amount, self.limit)
        after_commit(self.sent.append, amount)
        return self.repository.save(txn), amount + self.FEE, self.nothing


def test_a_services_own_things_are_no_inputs():
    service, results, count = Service(database := FakeDatabase()), [], 0

    def retrying(fn, times=3):
        return functools.wraps(fn)(lambda *args: times and fn(*args))

    @retrying
    def pay(txn, amount):
        nonlocal count
        count += 1
        after_commit(lambda: results.append(amount))
        return service.pay(txn, amount)

    for number in range(3):
        assert run_once(database, number, service.pay, 1) == ("Accounts", 4, None)
        assert run_once(database, f"{number}!", pay, 1) == ("Accounts", 4, None)
    assert (results, count) == ([1, 1, 1], 3)


def test_a_collaborator_or_a_missing_callback_is_no_part_of_a_request():
    def pay_with(repository, audit=None):
        return lambda txn, amount: (audit and audit(txn, amount)) or repository.save(txn)

    database, cached = FakeDatabase(), type("Cached", (Repository,), {})
    for repository in Repository(), cached():
        assert run_once(database, "k", pay_with(repository), 1) == "Accounts"


class Region(str, enum.Enum):  # noqa: UP042
    EU = "eu"


@pytest.mark.parametrize("key", [Region.EU, enum.Enum("Number", "ONE", type=int).ONE])
def test_a_key_whose_text_is_not_its_value_is_refused(unit, key):
    with pytest.raises(TransactionUsageError, match=r"is not its value.*\.value"):
        unit.once(key, Charge().execute, 1)


def test_an_enum_member_whose_text_is_its_value_is_the_same_key_as_that_text(unit):
    unit.once(enum.StrEnum("Region", "EU").EU, Charge().execute, 1)
    with pytest.raises(KeyReused):
        unit.once("eu", Charge().execute, 2)


class Session(pydantic.BaseModel):
    amount: int = 1
    _user: object = None

    @functools.cached_property
    def client(self):
        return threading.Lock()

    @classmethod
    def of(cls, user):
        session = cls()
        session._user = user
        return session


@dataclasses.dataclass
class Ticket:
    user: dataclasses.InitVar[str]

    def __post_init__(self, user):
        self.owner = user


class Tagged(str):
    @classmethod
    def of(cls, user):
        text = cls("the same")
        text.user = user
        return text


def take(txn, value):
    return "done"


@pytest.mark.parametrize(
    "make", [Session.of, Ticket, Tagged.of, lambda user: [{"a": Ticket(user)}]]
)
def test_an_attribute_that_is_no_field_is_a_part_of_the_request(make):
    database = FakeDatabase()
    assert [run_once(database, "k", take, make("ann")) for _ in range(2)] == ["done"] * 2
    with pytest.raises(KeyReused):
        run_once(database, "k", take, make("bob"))


def test_a_cached_property_is_no_part_of_the_request():
    database, used = FakeDatabase(), Session.of("ann")
    assert used.client
    assert [run_once(database, "k", take, each) for each in (used, Session.of("ann"))] == [
        "done"
    ] * 2


def test_an_attribute_with_no_fingerprint_refuses_a_new_key_and_still_matches_an_old_one():
    database = FakeDatabase()
    with pytest.raises(TransactionUsageError, match=r"_user.* cannot be fingerprinted"):
        run_once(database, "k", take, Session.of(threading.Lock()))
    run_once(database, "k", take, Ticket("ann"))
    rows = database._tables["spanner_retry_keys"]
    form = f'["call","{__name__}:take",{{"value":["object","Ticket",{{}}]}}]'
    for key, row in rows.items():
        digest = hashlib.sha256(form.encode()).hexdigest()
        rows[key] = row._replace(format_version=3, fingerprint=digest, result='"stored"')
    assert run_once(database, "k", take, Ticket(threading.Lock())) == "stored"


class Reflective:
    def __init__(self, user):
        self.user, self.client = user, threading.Lock()

    def __str__(self):
        return self.user

    def by_getattr(self, txn, amount):
        return getattr(self, "user")  # noqa: B009

    def by_a_name_in_a_variable(self, txn, amount, name="user"):
        return getattr(self, name)

    def by_vars(self, txn, amount):
        return vars(self)["user"]

    def by_its_namespace(self, txn, amount):
        return self.__dict__["user"]

    def by_an_f_string(self, txn, amount):
        return f"{self}"

    def by_a_conversion(self, txn, amount):
        return f"{self!s:>9}"

    def by_percent(self, txn, amount):
        return "%s" % self  # noqa: UP031

    def by_a_library(self, txn, amount):
        return operator.attrgetter("user")(self)

    def only_its_client(self, txn, amount):
        return getattr(self, "client", None) is not None and isinstance(self, Reflective)

    def logs_itself(self, txn, amount):
        logging.getLogger("app").debug("%s", self)
        return True


@pytest.mark.parametrize("way", [name for name in vars(Reflective) if name.startswith("by_")])
def test_a_keyed_method_that_reads_self_as_a_whole_is_refused(way):
    with pytest.raises(TransactionUsageError, match=r"reads `self\.user`"):
        run_once(FakeDatabase(), "k", getattr(Reflective("ann"), way), 10)


@pytest.mark.parametrize("way", ["only_its_client", "logs_itself"])
def test_a_keyed_method_may_use_self_in_ways_that_show_no_plain_value(way):
    quiet = type("Quiet", (Reflective,), {"__str__": object.__str__})
    assert run_once(FakeDatabase(), "k", getattr(quiet("ann"), way), 10)
