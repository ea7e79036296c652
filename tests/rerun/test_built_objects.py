"""What a function changes through an object that it builds, or through code that is not read.

Each call here is aborted twice.
"""

import argparse
import asyncio
import contextvars
import dataclasses
import io
import queue
import types

import pydantic
import pytest
from google.cloud.spanner_v1 import ReadRequest
from google.protobuf.duration_pb2 import Duration

from spanner_retry import allow_side_effects, run_with_retry_async
from spanner_retry.testing import FakeDatabase

from .test_own_data import refused, run

JOBS = []
TENANT = contextvars.ContextVar("tenant", default=0)


def add_five(message):
    message.seconds += 5
    return message.seconds


def take(jobs):
    return jobs.pop()


class Command:
    """Keeps its argument under another name."""

    def __init__(self, given):
        self.subject = given

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __call__(self):
        return self.add()

    def add(self):
        return add_five(self.subject)

    def overwrite(self):
        self.subject.seconds = 7

    def look(self):
        return self.subject.seconds

    def raise_the_limit(self):
        self.subject.limit += 5
        return self.subject.limit

    def copy_in(self):
        self.subject.CopyFrom(Duration(seconds=7))

    def pop(self):
        return self.subject.pop()

    def receive(self):
        return self.subject.get_nowait()

    def count_the_last(self):
        self.subject[-1]["n"] += 1
        return self.subject[-1]["n"]


class Outer:
    def __init__(self, rows):
        self.inner = Command(rows)

    def run(self):
        return self.inner.count_the_last()


@dataclasses.dataclass(frozen=True)
class Frozen:
    message: Duration

    def add(self):
        return add_five(self.message)


def in_a_block(txn, message):
    with Command(message) as command:
        return command.add()


def by_a_local_import(txn, message):
    from .test_built_objects import add_five as imported

    return imported(message)


WAYS_TO_A_MESSAGE = {
    "a method": lambda txn, message: Command(message).add(),
    "a call of the object": lambda txn, message: Command(message)(),
    "a frozen dataclass": lambda txn, message: Frozen(message).add(),
    "getattr": lambda txn, message: getattr(Command(message), "ad" + "d")(),
    "with": in_a_block,
    "a local import": by_a_local_import,
}


@pytest.mark.parametrize("way", WAYS_TO_A_MESSAGE)
def test_a_sum_in_a_protobuf_message_refuses_the_rerun(way):
    refused("message", WAYS_TO_A_MESSAGE[way], Duration(seconds=1))


def test_a_sum_in_a_wrapped_message_refuses_the_rerun():
    def by_its_name(txn, request):
        return getattr(Command(request), "raise_the_" + "limit")()

    refused("request", by_its_name, ReadRequest())


def test_a_new_object_may_read_a_message_or_overwrite_its_field():
    message = Duration(seconds=1)
    assert run(lambda txn, message: Command(message).look(), message) == 1
    run(lambda txn, message: Command(message).overwrite(), message)
    assert message.seconds == 7


def test_a_new_object_may_fill_a_message():
    run(lambda txn, message: Command(message).copy_in(), message := Duration())
    assert message.seconds == 7


def test_a_message_may_be_filled_by_its_own_method():
    message = Duration()
    run(lambda txn, message: message.CopyFrom(Duration(seconds=3)), message)
    assert message.seconds == 3


@pytest.mark.parametrize(
    "fn",
    [lambda txn, rows: Command(rows).count_the_last(), lambda txn, rows: Outer(rows).run()],
    ids=["directly", "through another"],
)
def test_what_a_new_object_changes_far_into_a_large_argument_is_put_back(fn):
    assert run(fn, [{"n": 0} for _ in range(5000)]) == 1


class Worker:
    def pop(self):
        return JOBS.pop()

    def next_tenant(self):
        TENANT.set(TENANT.get() + 1)
        return TENANT.get()


def hands_it_to_a_local_import(txn):
    from .test_built_objects import take as imported

    return imported(JOBS)


@pytest.mark.parametrize(
    "fn",
    [lambda txn: Worker().pop(), lambda txn: Command(JOBS).pop(), hands_it_to_a_local_import],
    ids=["in a method", "handed to a constructor", "handed to a local import"],
)
def test_taking_from_a_global_list_refuses_the_rerun(fn):
    JOBS[:] = 1, 2, 3
    refused("JOBS", fn)


def test_a_new_object_that_takes_from_a_queue_refuses_the_rerun():
    jobs = queue.Queue()
    for job in range(3):
        jobs.put(job)
    refused("jobs", lambda txn, jobs: Command(jobs).receive(), jobs)


def test_a_context_variable_that_a_new_object_sets_is_put_back():
    assert contextvars.Context().run(run, lambda txn: Worker().next_tenant()) == 1


def test_a_file_that_a_new_object_reads_is_rewound():
    assert run(lambda txn, file: Command(file).subject.read(), io.StringIO("abc")) == "abc"


class UnitOfWork:
    def __init__(self):
        self.pending = []

    def register(self, order):
        self.pending.append(order)

    def choose(self, order):
        self.chosen = order

    def charge_all(self):
        for order in self.pending:
            order["total"] += 1

    def charge_the_chosen(self):
        self.chosen["total"] += 1


def registers(txn, order):
    work = UnitOfWork()
    work.register(order)
    work.charge_all()


def chooses(txn, order):
    work = UnitOfWork()
    work.choose(order)
    work.charge_the_chosen()


@pytest.mark.parametrize("fn", [registers, chooses])
def test_a_change_to_what_a_new_object_was_given_later_refuses_the_rerun(fn):
    refused("order", fn, {"total": 0})


def test_a_new_object_may_keep_what_it_does_not_change():
    def keeps(txn, order):
        work = UnitOfWork()
        work.register(order)
        work.choose(order)
        order["total"] += 1
        return len(work.pending), order["total"]

    assert run(keeps, {"total": 0}) == (1, 1)


def test_a_large_global_does_not_crowd_out_the_copy_of_an_argument():
    def in_a_block(txn, order):
        from .test_built_objects import Command as Imported

        Imported(JOBS)
        with Command(order) as command:
            command.subject["total"] += 1

    JOBS[:] = [{"n": n} for n in range(999)]
    refused("order", in_a_block, {"total": 0})


def test_a_librarys_constructor_that_drains_a_shared_iterator_refuses_the_rerun():
    class Batch(pydantic.BaseModel):
        items: list[int]

    service = types.SimpleNamespace(rows=iter([1, 2, 3]))
    refused("service", lambda txn: Batch(items=service.rows).items)


def test_what_a_constructor_changes_that_a_library_calls_is_put_back():
    class Row:
        def __init__(self, fields):
            self.id = fields.pop("id", None)

    assert run(lambda txn, rows: [row.id for row in map(Row, rows)], [{"id": 7}]) == [7]


def test_the_setter_of_a_new_objects_property_is_read():
    class Switch:
        tenant = property(fset=lambda self, step: TENANT.set(TENANT.get() + step))

    def switches(txn):
        Switch().tenant = 1
        return TENANT.get()

    assert contextvars.Context().run(run, switches) == 1


def test_a_librarys_change_to_a_slot_of_a_record_refuses_the_rerun():
    @dataclasses.dataclass(slots=True)
    class Flags:
        verbose: int = 0

    parser = argparse.ArgumentParser()
    parser.add_argument("-v", dest="verbose", action="count")
    refused("flags", lambda txn, flags: parser.parse_args(["-v"], flags) and None, Flags())


def test_a_file_is_not_rewound_behind_a_memo_that_stayed_since_the_guard_was_lifted():
    class Sheet:
        def __init__(self):
            self.file, self.header = io.StringIO("name\nalice\n"), None

        def rows(self):
            if self.header is None:
                self.header = self.file.readline()
            return self.file.readlines()

    def imports(txn, sheet):
        with allow_side_effects():
            pass
        return sheet.rows()

    refused("sheet", imports, Sheet())


def test_what_is_assigned_to_an_attribute_of_an_argument_may_be_sorted():
    def attaches(txn, order, lines):
        order.lines = lines
        order.lines.sort()
        return order.lines

    assert run(attaches, types.SimpleNamespace(), [2, 1]) == [1, 2]


def test_unread_code_may_add_to_a_queue_but_not_take_from_it():
    def calls(txn, jobs, name, *args):
        from operator import methodcaller

        return methodcaller(name, *args)(jobs)

    jobs = queue.Queue()
    run(calls, jobs, "put", "job")
    assert jobs.qsize() == 3
    refused("jobs", calls, jobs, "get_nowait")


def test_a_queue_that_a_new_object_keeps_may_be_drained_while_the_call_waits():
    async def main():
        jobs = asyncio.Queue()
        for job in range(9):
            jobs.put_nowait(job)

        async def keeps(txn, jobs):
            Command(jobs)
            is_due.set()
            await asyncio.sleep(0.01)
            return "done"

        async def consume():
            while await is_due.wait():
                is_due.clear()
                jobs.get_nowait()

        is_due, consumer = asyncio.Event(), asyncio.create_task(consume())
        result = await run_with_retry_async(FakeDatabase(aborts=2), keeps, jobs)
        consumer.cancel()
        return result, jobs.qsize()

    assert asyncio.run(main()) == ("done", 6)
