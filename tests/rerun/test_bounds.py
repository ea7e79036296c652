"""Reading a function's code is bounded and cached, and never makes a call crash or wait."""

import contextlib
import dataclasses
import dis
import importlib.util
import io
import itertools
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import wrapt

from spanner_retry import TransactionUsageError, run_with_retry
from spanner_retry._rerun.code import scanning, scopes
from spanner_retry.testing import FakeDatabase

from ..harness import ROOT

_numbers = itertools.count(1)


def run(fn, *args):
    return run_with_retry(FakeDatabase(aborts=1), fn, *args)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports source as a module of the user's, whose code equals none that was read before."""

    def load(source):
        name = f"users_module_{(number := next(_numbers))}"
        (path := tmp_path / f"{name}.py").write_text("\n" * 100 * number + source)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def disassembled(monkeypatch):
    codes, original = [], dis.get_instructions
    monkeypatch.setattr(
        dis, "get_instructions", lambda code, **kw: codes.append(code) or original(code, **kw)
    )
    return codes


def eight_helpers(last):
    """Each hands four sub-keys to the next."""
    lines = ["def callback(txn, data):", "    return helper_0(data)"]
    for level in range(8):
        lines.append(f"def helper_{level}(data):")
        for key in "abcd":
            lines.append(f"    if {key!r} in data: return helper_{level + 1}(data[{key!r}])")
    return "\n".join([*lines, "def helper_8(data):", f"    {last}", "    return data['n']"])


def nested():
    data = {"n": 100}
    for _ in range(8):
        data = dict.fromkeys("abcd", data)
    return data


def a_large_library(last):
    """A thousand functions, of which a call runs ten."""
    lines = ["def callback(txn, data):", "    return helper_1(data)"]
    for number in range(1, 512):
        lines.append(f"def helper_{number}(data):")
        lines.append(f"    if 'never' in data: return helper_{2 * number}(data)")
        lines.append(f"    return helper_{2 * number + 1}(data)")
    lines += [f"def helper_{number}(data): return data['n']" for number in range(512, 1023)]
    return "\n".join([*lines, "def helper_1023(data):", f"    {last}", "    return data['n']"])


@pytest.mark.parametrize(
    ("source", "make"),
    [
        pytest.param(eight_helpers, nested, id="eight helpers"),
        pytest.param(a_large_library, lambda: {"n": 100}, id="a large library"),
    ],
)
class TestMuchCode:
    def test_an_unchanged_argument_reruns_and_the_code_is_read_once(
        self, load, source, make, disassembled
    ):
        module = load(source("pass"))
        assert run(module.callback, make()) == 100
        disassembled.clear()
        assert (run(module.callback, make()), disassembled) == (100, [])

    def test_a_changed_argument_is_put_back_or_refused(self, load, source, make):
        module = load(source("data['n'] -= 3"))
        with contextlib.suppress(TransactionUsageError):
            assert run(module.callback, make()) == 97


@dataclasses.dataclass
class Order:
    total: int = 100
    fee: int = 0

    def price(self):
        return self.total


class Discounted(Order):
    def price(self):
        self.total -= 3
        return self.total


class WithAFee(Order):
    def price(self):
        self.fee += 5
        return self.total + self.fee


def look(order):
    return order.total


def discount(order):
    order.total -= 3
    return order.total


HELPERS = """
def helper(order):
    return order.total

def callback(txn, order):
    return helper(order)
"""


def test_the_reading_stops_at_its_budget(load, disassembled):
    assert run(load(a_large_library("pass")).callback, {"n": 100}) == 100
    assert len(disassembled) < 500


class TestTheCache:
    def test_a_second_call_disassembles_nothing(self, load, disassembled):
        module = load(HELPERS)
        module.helper = discount
        assert run(module.callback, Order()) == 97
        assert disassembled
        disassembled.clear()
        assert (run(module.callback, Order()), disassembled) == (97, [])

    def test_a_second_call_follows_no_helper_again(self, load, monkeypatch):
        module, scanned = load(eight_helpers("pass")), []
        run(module.callback, nested())
        monkeypatch.setattr(scopes.Walk, "scan", lambda _, code: scanned.append(code))
        assert (run(module.callback, nested()), scanned) == (100, [])

    def test_a_new_closure_of_the_same_code_disassembles_nothing(self, disassembled):
        def handler(order):
            return run(lambda txn: discount(order))

        handler(Order())
        disassembled.clear()
        assert (handler(Order(50)), disassembled) == (47, [])

    def test_an_argument_of_another_class_has_its_own_method_read(self):
        def callback(txn, order):
            return order.price()

        kinds = [Order, Discounted, WithAFee, Order]
        assert [run(callback, kind()) for kind in kinds] == [100, 97, 105, 100]

    def test_an_item_of_another_class_has_its_own_method_read(self):
        def callback(txn, data):
            return [order.price() for order in data["orders"]]

        lists = [[], [Order()], [Order(), Discounted()], [WithAFee()]]
        assert [run(callback, {"orders": each}) for each in lists] == [[], [100], [100, 97], [105]]

    def test_another_function_in_the_closure_is_read(self):
        def calling(helper):
            return lambda txn, order: helper(order)

        assert [run(calling(each), Order()) for each in [look, discount, look]] == [100, 97, 100]

    def test_another_closures_data_is_put_back_and_the_first_is_left_alone(self):
        def paying(order):
            return lambda txn: discount(order)

        first, second = Order(), Order(50)
        run(paying(first)), run(paying(second))
        assert (first.total, second.total) == (97, 47)

    def test_a_helper_that_was_patched_is_read(self, load):
        module = load(HELPERS)
        assert run(module.callback, Order()) == 100
        module.helper = discount
        assert run(module.callback, Order()) == 97

    def test_a_method_that_was_patched_is_read(self):
        class Patched(Order):
            pass

        def callback(txn, order):
            return order.price()

        assert run(callback, Patched()) == 100
        Patched.price = discount
        assert run(callback, Patched()) == 97


CALLBACKS = """
def reads(txn, order):
    return order.total

def subtracts(txn, order):
    order.total -= 3

def appending_to(lines):
    return lambda txn: lines.append("fee")

def counting(count):
    def add_one(txn):
        nonlocal count
        count += 1
    return add_one

def reads_a_file(txn, file):
    return file.read()
"""


class TestCodeThatCannotBeRead:
    @pytest.fixture(params=["dis fails", "unknown bytecode", "a newer Python"])
    def module(self, request, load, monkeypatch):
        module, original = load(CALLBACKS), dis.get_instructions
        if request.param == "a newer Python":
            monkeypatch.setattr(scanning, "_NEWEST_PYTHON", (3, 10))
            return module

        def get_instructions(code, **options):
            if getattr(code, "__code__", code).co_filename != module.__file__:
                return original(code, **options)
            if request.param == "dis fails":
                raise IndexError("tuple index out of range")
            return (each._replace(opname="NEW_OPCODE", opcode=255) for each in original(code))

        monkeypatch.setattr(dis, "get_instructions", get_instructions)
        return module

    def test_a_function_that_changes_nothing_reruns(self, module):
        assert run(module.reads, Order()) == 100

    def test_a_function_that_is_not_aborted_commits(self, module):
        run_with_retry(FakeDatabase(), module.subtracts, order := Order())
        assert order.total == 97

    def test_a_changed_argument_refuses_the_rerun(self, module):
        with pytest.raises(TransactionUsageError, match="`order`"):
            run(module.subtracts, order := Order())
        assert order.total == 97

    def test_a_changed_closure_refuses_the_rerun(self, module):
        with pytest.raises(TransactionUsageError, match="`lines`"):
            run(module.appending_to([]))

    def test_an_assigned_variable_of_the_closure_refuses_the_rerun(self, module):
        with pytest.raises(TransactionUsageError, match="`count`"):
            run(module.counting(0))

    def test_a_file_is_still_rewound(self, module):
        assert run(module.reads_a_file, io.BytesIO(b"scan")) == b"scan"


class TestProxies:
    @pytest.mark.parametrize(
        ("read", "wrapped"),
        [
            pytest.param(lambda txn, data: data["n"], {"n": 100}, id="a key"),
            pytest.param(lambda txn, data: data.get("n"), {"n": 100}, id="a method"),
            pytest.param(lambda txn, data: sum(each for each in data), [100], id="a loop"),
            pytest.param(lambda txn, data: data.total, Order(), id="a field"),
        ],
    )
    def test_an_object_proxy_that_is_only_read_reruns(self, read, wrapped):
        assert run(read, wrapt.ObjectProxy(wrapped)) == 100

    def test_an_object_proxy_that_is_only_overwritten_reruns(self):
        def store(txn, data):
            data["n"] = 5

        run(store, wrapt.ObjectProxy(data := {"n": 100}))
        assert data == {"n": 5}

    def test_subtracting_through_an_object_proxy_is_put_back_or_refused(self):
        def subtract(txn, data):
            data["n"] -= 3
            return data["n"]

        with contextlib.suppress(TransactionUsageError):
            assert run(subtract, wrapt.ObjectProxy({"n": 100})) == 97


def test_a_slow_seek_in_one_call_does_not_block_another_call():
    seeking, other_call_ended, gave_up = (threading.Event() for _ in range(3))

    class RemoteFile(io.RawIOBase):
        position = 0

        def readable(self):
            return True

        def seekable(self):
            return True

        def tell(self):
            return self.position

        def read(self, size=-1):
            data, self.position = b"scan"[self.position :], 4
            return data

        def seek(self, position, whence=0):
            seeking.set()
            if not other_call_ended.wait(5):
                gave_up.set()
            self.position = position
            return position

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(run, lambda txn, file: file.read(), RemoteFile())
        assert seeking.wait(5)
        assert run(lambda txn, order: discount(order), Order()) == 97
        other_call_ended.set()
    assert (slow.result(), gave_up.is_set()) == (b"scan", False)


def test_the_package_installs_on_any_later_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "<" not in project["requires-python"]
