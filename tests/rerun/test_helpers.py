"""The ways in which a function reaches its helpers. Each call here is aborted twice."""

import asyncio
import dataclasses
import functools
import io
import itertools
import queue
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanner_retry import after_commit, run_with_retry_async
from spanner_retry.testing import FakeDatabase

from .test_own_data import Order, refused, run


def take_fee(payment):
    payment["amount"] -= 3
    return payment["amount"]


class Base:
    def save(self, txn, payment):
        return take_fee(payment)

    @classmethod
    def of(cls, payment):
        return take_fee(payment)


class Handler(Base):
    def save(self, txn, payment):
        return super().save(txn, payment)

    @classmethod
    def of(cls, payment):
        return super(Handler, cls).of(payment)  # noqa: UP008

    def by_kind(self, txn, payment):
        return getattr(self, f"on_{payment['kind']}")(payment)

    def by_name(self, txn, payment):
        return getattr(self, self.action)(payment)

    action = "on_card"

    def helper(self):
        return Handler()

    def on_card(self, payment):
        return take_fee(payment)


class Row:
    def __init__(self, payment):
        self.amount = take_fee(payment)


class Command:
    def __init__(self, payment):
        self.payment = payment

    def run(self, txn):
        return take_fee(self.payment)


class Derived(Command):
    def __init__(self, payment):
        super().__init__(payment)


@dataclasses.dataclass
class Job:
    payment: dict
    run = Command.run


def imports_a_name(txn, payment):
    from .test_helpers import take_fee as imported

    return imported(payment)


def imports_a_module(txn, payment):
    import tests.rerun.test_helpers

    return tests.rerun.test_helpers.take_fee(payment)


def in_a_pool(txn, payment):
    with ThreadPoolExecutor() as pool:
        return pool.submit(Handler().on_card, payment).result()


def in_groups(txn, payment):
    for _, group in itertools.groupby([payment], bool):
        for each in group:
            each["amount"] -= 3
    return payment["amount"]


WAYS = {
    "super": Handler().save,
    "super in a class method": lambda txn, payment: Handler.of(payment),
    "a constructor": lambda txn, payment: Row(payment).amount,
    "a new service": lambda txn, payment: Handler().on_card(payment),
    "a new object that keeps it": lambda txn, payment: Command(payment).run(txn),
    "whose base keeps it": lambda txn, payment: Derived(payment).run(txn),
    "what a new object returns": lambda txn, payment: Handler().helper().on_card(payment),
    "a new dataclass": lambda txn, payment: Job(payment).run(txn),
    "map": lambda txn, payment: sum(map(take_fee, [payment])),
    "partial": lambda txn, payment: functools.partial(take_fee, payment)(),
    "an executor": in_a_pool,
    "groupby": in_groups,
}


@pytest.mark.parametrize("way", WAYS)
def test_what_a_helper_changes_is_put_back(way):
    payment = {"kind": "card", "amount": 100}
    assert (run(WAYS[way], payment), payment["amount"]) == (97, 97)


def keeps_it_under_another_name(txn, payment):
    class Task:
        def __init__(self, given):
            self.payment = given

    return take_fee(Task(payment).payment)


UNREAD_WAYS = {
    "getattr with a prefix": Handler().by_kind,
    "getattr": Handler().by_name,
    "from import": imports_a_name,
    "import": imports_a_module,
    "a new object that renames it": keeps_it_under_another_name,
}


@pytest.mark.parametrize("way", UNREAD_WAYS)
def test_what_a_helper_changes_that_is_not_read_refuses_the_rerun(way):
    refused("payment", UNREAD_WAYS[way], {"kind": "card", "amount": 100})


def test_a_helper_that_is_not_read_may_not_drain_a_list_in_self_and_finds_its_file_rewound():
    class Importer:
        def __init__(self, action):
            self.action, self.pending, self.file = action, [1, 2], io.StringIO("a")

        def run(self, txn):
            return getattr(self, self.action)()

        def drain(self):
            return self.pending.pop()

        def load(self):
            return self.file.read()

    refused("self", Importer("drain").run)
    assert run(Importer("load").run) == "a"


def test_a_change_made_through_to_thread_is_put_back():
    async def callback(txn, payment, rows):
        return await asyncio.to_thread(take_fee, payment), await asyncio.to_thread(rows.pop)

    call = run_with_retry_async(FakeDatabase(aborts=2), callback, {"amount": 100}, [1, 2, 3])
    assert asyncio.run(call) == (97, 3)


def test_a_change_made_by_a_records_method_called_as_a_function_is_put_back():
    run(lambda txn, order: functools.partial(Order.add_fee, order)(), order := Order(100))
    assert order.total == 103


def test_what_only_a_hook_changes_is_not_taken_from_another_thread():
    payment = {"amount": 100}

    def callback(txn):
        after_commit(functools.partial(take_fee, payment))
        requests.put(True), requests.join()

    def add_interest():
        for _ in iter(requests.get, None):
            payment["amount"] += 10
            requests.task_done()

    requests = queue.Queue()
    with ThreadPoolExecutor() as pool:
        pool.submit(add_interest)
        try:
            run(callback)
        finally:
            requests.put(None)
    assert payment == {"amount": 127}


def test_an_object_that_the_function_builds_is_new_in_each_attempt():
    class Countdown:
        def __init__(self, start):
            self.left = list(range(start))

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    assert run(lambda txn, start: list(Countdown(start)), 3) == [2, 1, 0]


def test_no_code_of_a_class_runs_to_survey_it():
    class Counted:
        made = dropped = 0

        def __new__(cls, payment):
            cls.made += 1
            return super().__new__(cls)

    class Finalized:
        def __del__(self):
            Counted.dropped += 1

    run(lambda txn, payment: len([Counted(payment), Finalized()]), {})
    assert (Counted.made, Counted.dropped) == (3, 3)


PENDING = []


def take_one():
    return PENDING.pop()


def test_a_helper_that_is_passed_nothing_may_not_take_from_a_global():
    PENDING[:] = [1, 2, 3]
    refused("PENDING", lambda txn: take_one())


def test_a_shared_iterator_may_not_be_handed_to_what_drains_it():
    service = types.SimpleNamespace(rows=(each for each in range(3)))
    refused("service", lambda txn: txn.insert("Ledger", ["Id"], service.rows))


def test_an_iterator_in_self_is_allowed_if_each_attempt_makes_it_anew():
    class Report:
        def run(self, txn):
            self.rows = iter([1, 2])
            return list(self.rows), sum(self.rows)

    assert run(Report().run) == ([1, 2], 0)


def test_helpers_that_all_call_each_other_are_each_read_once():
    """There are over 10 ** 17 ways through these twenty."""
    calls = "".join(f"        step_{number}(payment)\n" for number in range(20))
    source = "".join(
        f"def step_{number}(payment):\n    if payment is None:\n{calls}    payment['amount'] -= 3\n"
        for number in range(20)
    )
    exec(source, steps := {"__name__": "steps"})
    run(lambda txn, payment: steps["step_0"](payment), payment := {"amount": 100})
    assert payment == {"amount": 97}


def test_a_builder_is_not_followed_once_for_each_way_through_the_function():
    @dataclasses.dataclass
    class Query:
        conditions: tuple = ()

        def where(self, value):
            return Query((*self.conditions, value))

    lines = "".join(f"    if {n} in given: query = query.where(given[{n}])\n" for n in range(30))
    source = f"def search(txn, given):\n    query = Query()\n{lines}    return query.conditions"
    exec(source, module := {"__name__": "search", "Query": Query})
    assert run(module["search"], {3: "a"}) == ("a",)


def test_an_object_that_keeps_a_shared_iterator_may_draw_from_it_but_not_drain_it():
    class Batch:
        def __init__(self, source):
            self.source = source

    service = types.SimpleNamespace(ids=iter(range(9)))
    assert run(lambda txn: next(Batch(service.ids).source)) == 2
    refused("service", lambda txn: list(Batch(service.ids).source))


def test_a_records_private_memo_is_put_back():
    @dataclasses.dataclass
    class Cart:
        prices: list
        _total: int | None = None

        def total(self):
            if self._total is None:
                self._total = sum(self.prices)
            return self._total

    def callback(txn, cart):
        before = cart.total()
        cart.prices.append(before)
        return before

    assert run(callback, cart := Cart([1, 2])) == 3 and cart.prices == [1, 2, 3]


def test_unusual_classes_can_be_built():
    class Work(queue.Queue):
        pass

    class Comparable(type):
        def __eq__(cls, other):
            return cls is other

        __hash__ = None

    class Unhashable(metaclass=Comparable):
        pass

    def callback(txn):
        work = Work()
        work.put(Unhashable() is not None)
        return work.get()

    assert run(callback)


class Node:
    def __init__(self, *children):
        self.children, self.visits = list(children), 0


def visit(txn, node):
    node.visits += 1
    for child in node.children:
        visit(txn, node=child)


def test_what_a_recursion_changes_deep_in_a_tree_is_put_back():
    tree = leaf = Node()
    for _ in range(5):
        tree = Node(Node(), tree)
    run(visit, tree)
    assert (tree.visits, leaf.visits) == (1, 1)
