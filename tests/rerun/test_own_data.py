"""A rerun finds the function's own data as it was. Each call here is aborted twice."""

import collections
import dataclasses
import functools
import heapq
import io
import queue
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attrs
import pydantic
import pytest
from google.api_core.exceptions import Aborted
from google.cloud import spanner_v1
from google.cloud.spanner_v1 import JsonObject, RequestOptions
from google.protobuf.duration_pb2 import Duration
from sortedcontainers import SortedDict

from spanner_retry import (
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    after_rollback,
    allow_side_effects,
    current_attempt,
    read_with_retry,
    run_with_retry,
    side_effect,
    transactional,
)
from spanner_retry.testing import FakeDatabase

from ..harness import Fixed, done, eventually, set_balance


def run(fn, *args, **kwargs):
    return run_with_retry(FakeDatabase(aborts=2), fn, *args, **kwargs)


def refused(name, fn, *args):
    with pytest.raises(TransactionUsageError, match=f"`{name}`.*(after_rollback|Read it)"):
        run(fn, *args)


@dataclasses.dataclass
class Order:
    total: int = 100
    lines: list = dataclasses.field(default_factory=list)

    def add_fee(self):
        self.total += 3

    def add_line(self):
        self.lines.append(1)

    def with_tax(self):
        return self.total * 2

    @functools.cached_property
    def label(self):
        return "order"


@dataclasses.dataclass(slots=True)
class Slotted:
    total: int = 100


class Model(pydantic.BaseModel, validate_assignment=True):
    total: int = 100


@attrs.define
class Attrs:
    total: int = 100


class Plain:
    total = 100


class Guarded:
    def __init__(self):
        self._cents = {"total": 100}

    total = property(
        lambda self: self._cents["total"], lambda self, new: self._cents.update(total=new)
    )


@pytest.mark.parametrize("kind", [Order, Slotted, Model, Attrs, Plain, Guarded])
def test_an_attribute_on_the_emulator(bank, kind):
    async def discount(txn, order):
        order.total -= 3
        set_balance(txn, "bob", order.total)

    bank.faults.abort(times=2)
    bank.run(discount, order := kind())
    assert (order.total, bank.balances()["bob"]) == (97, 97)


def take_three(order):
    order.total -= 3


def first_line(orders):
    return orders[0]


def in_a_loop(txn, data):
    for number, (_, order) in enumerate(sorted(data["by name"].items())):
        order.total -= 3 + number


def through_locals(txn, data):
    picked = []
    picked.append(next(each for each in data["orders"] if each.total))
    (order,) = picked
    order.total -= 3


def by_an_inner_function(txn, data):
    def change(order):
        order.total -= 3

    list(map(change, data["orders"][:1]))


def down_a_chain(txn, data):
    node = data["chain"]
    while node.lines:
        node = node.lines[0]
    node.total -= 3


def by_a_result(txn, data):
    first_line(data["orders"]).total -= 3


def in_a_handler(txn, data):
    try:
        raise KeyError
    except KeyError:
        (data["orders"] if data else [])[0].total -= 3


WAYS = [
    in_a_loop,
    through_locals,
    by_an_inner_function,
    down_a_chain,
    by_a_result,
    in_a_handler,
    lambda txn, data: [take_three(order) for order in data["orders"]],
    lambda txn, data: take_three(order=data.get("by name")["a"]),
    lambda txn, data: take_three(*data["orders"]),
    lambda txn, data: setattr(data["orders"][0], "total", data["orders"][0].total - 3),
    lambda txn, data: [take_three(each) for each in data["mixed"] if isinstance(each, Order)],
]


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_put_back_however_the_code_reaches_the_object(way):
    order, chain = Order(), Order()
    chain.lines = [functools.reduce(lambda inner, _: Order(lines=[inner]), range(30), order)]
    mixed = [*range(5000), order]
    run(way, {"mixed": mixed, "orders": [order], "by name": {"a": order}, "chain": chain})
    assert order.total == 97


def drain(txn, rows):
    return [rows.pop() for _ in range(len(rows))]


def count(txn, groups):
    groups["a"].append(1)


def add(txn, values):
    values += values[:1]


def delete(txn, values):
    del values[0]


def increase(txn, values):
    values[0] += 1


def in_a_message(txn, message):
    message.seconds += 1


def in_a_wrapped_message(txn, options):
    options.request_tag += "x"


CONTAINERS = [
    (drain, lambda: [1, 2, 3]),
    (drain, lambda: collections.deque([1, 2])),
    (drain, lambda: collections.UserList([1, 2])),
    (drain, lambda: bytearray(b"ab")),
    (count, lambda: collections.defaultdict(list)),
    (add, lambda: [1]),
    (delete, lambda: [1, 2, 3]),
    (delete, lambda: collections.OrderedDict.fromkeys(range(3))),
    (increase, lambda: collections.Counter()),
    pytest.param(
        lambda txn, cell: cell[0].append(1),
        lambda: JsonObject([[]]),
        marks=pytest.mark.skipif(spanner_v1.__version__ == "3.64.0", reason="it takes no index"),
    ),
    (lambda txn, seen: 1 in seen or seen.add(1), set),
    (lambda txn, heap: heapq.heappop(heap), lambda: [1, 2, 3]),
    (lambda txn, data: (data.pop("a"), list(data)), lambda: {"a": 1, "b": 2}),
]


@pytest.mark.parametrize(("change", "make"), CONTAINERS)
def test_two_aborts_leave_what_none_would(change, make):
    once, thrice = make(), make()
    assert run(change, thrice) == change(None, once)
    assert (repr(thrice), thrice) == (repr(once), once)


def test_variables_of_the_closure_are_put_back(unit):
    deleted, won, results, cart = 0, False, [], Order()

    async def callback(txn):
        nonlocal deleted, won
        deleted += 3
        results.append(1)
        cart.lines.append(1)
        if current_attempt().number == 1:
            won = True

    unit.database.aborts = 2
    unit.run(callback)
    assert (deleted, results, cart.lines, won) == (3, [1], [1], False)


def test_a_helper_that_gets_the_transaction_or_joins_is_its_own_code():
    database, total, order = FakeDatabase(aborts=2), 0, Order()

    def work(txn):
        nonlocal total
        total = total + 3

    @transactional(database, join=True)
    def discount(txn, order):
        order.total -= 3

    run_with_retry(database, lambda txn: (work(txn), discount(order)))
    assert (total, order.total) == (3, 97)


def test_an_out_parameter_and_a_buffer():
    def callback(txn, out, report):
        out["id"] = current_attempt().number
        print("one line", file=report)

    run(callback, out := {}, report := io.StringIO())
    assert (out, report.getvalue()) == ({"id": 3}, "one line\n")


def test_a_mock_that_runs_it_twice_and_the_replay_of_tests_put_back_too(monkeypatch):
    from spanner_retry.testing._replay import replay_transactions

    database = mock.MagicMock()
    database.run_in_transaction.side_effect = lambda fn, *a: [fn(None, *a), fn(None, *a)]
    assert run_with_retry(database, drain, [1]) == [[1], [1]]
    replay_transactions(monkeypatch)
    assert run_with_retry(FakeDatabase(), drain, [1]) == [1]


@pytest.mark.parametrize(
    "change",
    [
        lambda txn, order: order.add_fee(),
        lambda txn, order: order.add_line(),
        lambda txn, order: [each.add_fee() for each in [order]],
    ],
)
def test_what_a_records_own_method_changes_is_put_back(change):
    change(None, once := Order())
    run(change, thrice := Order())
    assert thrice == once


def test_a_method_is_followed_far_into_a_large_argument():
    def callback(txn, orders):
        for order in orders:
            if order.total < 10:
                order.add_fee()

    run(callback, orders := [*(Order() for _ in range(5000)), Order(0)])
    assert orders[-1].total == 3


def test_a_variable_that_had_no_value_has_none_again():
    def callback(txn):
        nonlocal total
        try:
            total += 10
        except NameError:
            total = 1
        return total

    total: int
    assert run(callback) == 1


def test_a_function_inside_a_hook_is_no_part_of_the_callback():
    def callback(txn, wait):
        def hook():
            def extend():
                wait.seconds += 5

            extend()

        after_commit(hook)

    run(callback, wait := Duration())
    assert wait.seconds == 5


class TestWhenWeCannotTell:
    def test_a_method_that_is_found_by_its_name_refuses_the_rerun(self):
        refused("order", lambda txn, order: getattr(order, "add_" + "fee")(), Order())

    @pytest.mark.parametrize(
        ("change", "make"), [(in_a_message, Duration), (in_a_wrapped_message, RequestOptions)]
    )
    def test_adding_to_a_field_of_a_protobuf_refuses_the_rerun(self, change, make):
        refused("(message|options)", change, make())

    def test_a_variable_that_is_tested_first(self):
        created = None

        def callback(txn):
            nonlocal created
            if created is None:
                created = txn.insert()

        refused("created", callback)

    def test_a_container_with_an_index_of_its_own(self):
        refused("values", increase, SortedDict({0: 0}))

    def test_state_that_cannot_go_back_refuses_no_rerun_if_it_has_not_changed(self):
        order = Order()
        assert run(lambda txn: (order.with_tax(), order.label, take_three(order)))[0] == 200


PENDING = []


class Service:
    def __init__(self):
        self.requests, self.memo, self.pending, self.queue = 0, {}, [1, 2], queue.Queue()
        self.queue.put(1)

    def count(self, txn):
        self.requests += 1
        self.memo.setdefault("rate", current_attempt().number)

    def drain(self, txn):
        while self.pending:
            txn.insert(self.pending.pop())

    def swap(self, txn):
        batch, self.pending = self.pending, []
        return batch

    def cut(self, txn):
        self.pending[:1] = []

    def through_a_helper(self, txn):
        self.drain(txn)

    def from_a_queue(self, txn):
        return self.queue.empty() or self.queue.get_nowait()

    def drain_and_give_back(self, txn):
        after_rollback(self.pending.append, item := self.pending.pop())
        return item


class TestWhatIsShared:
    @pytest.mark.parametrize("how", ["a method", "a decorated method", "the closure"])
    def test_a_services_counter_and_memo(self, how):
        class Decorated(Service):
            count = transactional(FakeDatabase(aborts=2))(Service.count)

        service = Decorated() if how == "a decorated method" else Service()
        if how == "the closure":
            run(lambda txn: (service.count(txn), service.memo.setdefault("n", []).append(1)))
        else:
            run(service.count) if how == "a method" else service.count()
        assert (service.requests, service.memo["rate"]) == (3, 1)

    @pytest.mark.parametrize("name", ["drain", "swap", "cut", "through_a_helper", "from_a_queue"])
    def test_taking_from_a_shared_container_refuses_the_rerun(self, name):
        refused("self", getattr(Service(), name))

    def test_taking_from_a_global_list_refuses_the_rerun(self):
        PENDING[:] = [1]
        refused("PENDING", lambda txn: PENDING and PENDING.pop())
        run(lambda txn: PENDING.append(1))
        assert PENDING == [1, 1, 1]

    def test_a_service_may_be_drained_if_a_rollback_hook_refills_it(self):
        assert run(Service().drain_and_give_back) == 2

    def test_what_a_rollback_hook_was_given_is_left_to_it(self):
        log = []
        run(lambda txn: (log.append("try"), after_rollback(len, log)))
        assert log == ["try"] * 3

    def test_a_dict_that_it_only_reads_while_a_thread_fills_it(self):
        state = {"rates": {}, "seen": [], "n": 0}

        def callback(txn, state):
            local = dict(state["rates"])
            local["mine"] = state["n"] = state["n"] + 1
            state["seen"].append(1)
            requests.put(True), requests.join()

        def fill():
            for number, _ in enumerate(iter(requests.get, None)):
                state["rates"][number] = state[number] = True
                requests.task_done()

        requests = queue.Queue()
        with ThreadPoolExecutor() as pool:
            pool.submit(fill)
            try:
                run(callback, state)
            finally:
                requests.put(None)
        assert (list(state["rates"]), state["seen"], state["n"]) == ([0, 1, 2], [1], 1)
        assert state.keys() >= {0, 1, 2}

    @pytest.mark.parametrize("how", ["directly", "by a hook", "by a lambda"])
    def test_a_list_that_overlapping_calls_append_to(self, how):
        log, all_running = [], threading.Barrier(4, timeout=20)

        def directly(txn, number):
            log.append(number)
            all_running.wait()

        callback = {
            "directly": directly,
            "by a hook": lambda txn, number: after_commit(log.append, number),
            "by a lambda": lambda txn, number: after_commit(lambda: log.append(number)),
        }[how]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(functools.partial(run, callback), range(4)))
        assert sorted(log) == sorted([0, 1, 2, 3] * (3 if how == "directly" else 1))

    def test_a_list_that_changes_while_the_call_waits_is_shared(self, threads_bank):
        log = []

        def meanwhile():
            eventually(lambda: threads_bank.wire("commit"))
            log.append("another's")

        def callback(txn):
            log.append("mine")
            set_balance(txn, "bob", 1)

        threads_bank.faults.abort(retry_delay=0.3)
        with ThreadPoolExecutor() as pool:
            pool.submit(meanwhile)
            threads_bank.run(callback, policy=RetryPolicy(backoff=Fixed(0)))
        assert log == ["mine", "another's", "mine"]

    def test_an_argument_is_not_shared_with_an_inner_call_or_one_that_has_ended(self):
        def callback(txn, order):
            order.total -= 3
            read_with_retry(FakeDatabase(), lambda snapshot, order: order.total, order)

        order = Order()
        run(callback, order), run(callback, order)
        assert order.total == 94


class TestWhatCarriesOver:
    @pytest.mark.parametrize("error", [Aborted("again"), KeyError()])
    def test_changes_carry_over_if_the_callback_asked_for_the_retry(self, unit, error):
        tries, script = 0, iter([error, error, None])

        async def callback(txn):
            nonlocal tries
            tries += 1
            if raised := next(script):
                raise raised
            await done(None)

        unit.run(callback, policy=RetryPolicy(retry_on=KeyError))
        assert tries == 3

    @pytest.mark.parametrize("by", ["a block", "warn", "off", "a module"])
    def test_a_flag_that_was_set_with_the_guard_lifted(self, by, tmp_path):
        state = {"charged": False}

        def charge():
            with (tmp_path / "charges").open("a") as file:
                file.write("x")

        def callback(txn):
            if not state["charged"]:
                if by == "a block":
                    with allow_side_effects():
                        charge()
                else:
                    charge()
                state["charged"] = True

        options = {"a block": {}, "a module": {"allow_modules": "pathlib"}}
        run(callback, policy=RetryPolicy(**options.get(by, {"side_effects": by})))
        assert (tmp_path / "charges").read_text() == "x"

    def test_data_goes_back_under_a_lenient_policy_that_let_nothing_through(self):
        policy = RetryPolicy(side_effects="warn", allow_modules="redis")
        assert run(lambda txn, rows: side_effect and drain(txn, rows), [1], policy=policy) == [1]


class TestIterators:
    def test_an_iterator_in_the_closure_is_replayed(self):
        ids = map(int, "123")
        inner = lambda txn: list(ids)  # noqa: E731
        assert run(functools.wraps(inner)(lambda txn: inner(txn))) == [1, 2, 3]
        assert type(ids) is map

    def test_an_iterators_items_are_put_back(self):
        def callback(txn, orders):
            return [take_three(order) or order.total for order in orders]

        assert run(callback, (Order() for _ in range(2))) == [97, 97]
        refused("orders", lambda txn, orders: [o.add_fee() for o in orders], iter([Order()]))

    @pytest.mark.parametrize(
        "read",
        [
            lambda txn, data: list(data["ids"]),
            lambda txn, data: [each for each in data["ids"]],  # noqa: C416
            lambda txn, data: next(data["ids"], None),
            lambda txn, data: txn.insert(**data),
        ],
    )
    def test_an_iterator_that_is_read_inside_a_dict_is_refused(self, read):
        refused("data", read, {"ids": iter([1])})

    def test_an_iterator_in_a_dict_is_allowed_if_it_is_not_read(self):
        assert run(lambda txn, data: data["n"], {"ids": iter([1]), "n": 7}) == 7

    def test_a_service_may_draw_ids_from_an_iterator_but_not_drain_it(self):
        service = types.SimpleNamespace(ids=iter(range(9)))
        assert run(lambda txn: next(service.ids)) == 2
        refused("service", lambda txn: list(service.ids))

    def test_an_iterator_does_not_keep_a_file_from_being_rewound(self):
        def save(txn, upload, ids):
            return upload.read(), list(ids)

        assert run(save, io.BytesIO(b"scan"), map(int, "12")) == (b"scan", [1, 2])


@pytest.mark.parametrize(
    "read",
    [
        lambda txn, graph: graph["orders"][7].total,
        lambda txn, graph: graph["orders"][len(graph)].with_tax(),
        lambda txn, graph: txn.insert(graph),
    ],
)
def test_a_large_graph_that_is_only_read_is_not_copied(read):
    import tracemalloc

    graph = {"orders": {number: Order(lines=[number]) for number in range(100_000)}}
    run_with_retry(FakeDatabase(), read, graph)
    tracemalloc.start()
    run_with_retry(FakeDatabase(), read, graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
