"""Helpers that a function finds by `getattr` or imports for itself. Each call is aborted twice."""

import asyncio
import collections
import contextvars
import dataclasses
import importlib
import io
import json
import queue
import sys
import threading
import types

import pytest
from google.protobuf.duration_pb2 import Duration

from spanner_retry import run_with_retry_async
from spanner_retry.testing import FakeDatabase

from . import test_found_by_name as this_module
from .test_own_data import refused, run

SHARED = types.SimpleNamespace()


@pytest.fixture(autouse=True)
def _refill():
    SHARED.todo, SHARED.jobs, SHARED.rows = [1, 2, 3], queue.Queue(), (n for n in range(3))
    SHARED.file = io.StringIO("a")
    for job in range(3):
        SHARED.jobs.put(job)


def on_list(given):
    return SHARED.todo.pop()


def on_queue(given):
    return SHARED.jobs.get_nowait()


def on_iterator(given):
    return list(SHARED.rows)


def on_file(given):
    return SHARED.file.read()


def on_message(given):
    given.seconds += 5


def on_the_last_row(given):
    given[-1]["n"] += 1
    return given[-1]["n"]


def compiled(lines, deed):
    """Make a function that reaches `on_<deed>` in one way, and no other helper."""
    source = f"""
class Handler:
    name = "on_{deed}"

    def on_{deed}(self, given):
        return helpers.on_{deed}(given)

    def with_a_prefix(self, given, kind="{deed}"):
        return getattr(self, f"on_{{kind}}")(given)

    def chosen(self):
        return getattr(self, self.name)

HANDLER = Handler()

def fn(txn, given):
    {lines.replace("DEED", f"on_{deed}")}
"""
    exec(source, module := {"__name__": "app", "__package__": __package__, "helpers": this_module})
    return module["fn"]


BY_GETATTR = {
    "a prefix": "return HANDLER.with_a_prefix(given)",
    "a variable": "return getattr(HANDLER, HANDLER.name)(given)",
    "a constant": "return getattr(HANDLER, 'DEED')(given)",
    "a default": "hook = getattr(HANDLER, HANDLER.name, None); return hook and hook(given)",
    "a new object": "return getattr(Handler(), HANDLER.name)(given)",
    "a helper's result": "return HANDLER.chosen()(given)",
    "a module": "return getattr(helpers, 'DEED')(given)",
}
BY_AN_IMPORT = {
    "from": f"from {__name__} import DEED; return DEED(given)",
    "relative": "from .test_found_by_name import DEED as helper; return helper(given)",
    "of a module": "from . import test_found_by_name as found; return found.DEED(given)",
    "absolute": f"import {__name__}; return {__name__}.DEED(given)",
    "as": f"import {__name__} as found; return found.DEED(given)",
}
WAYS = BY_GETATTR | BY_AN_IMPORT


@pytest.mark.parametrize("deed", ["list", "queue", "iterator", "file"])
@pytest.mark.parametrize("way", WAYS)
def test_using_up_a_global_refuses_the_rerun(way, deed):
    refused("SHARED", compiled(WAYS[way], deed), None)


@pytest.mark.parametrize("way", WAYS)
def test_a_sum_in_a_protobuf_message_refuses_the_rerun(way):
    refused("given", compiled(WAYS[way], "message"), Duration())


@pytest.mark.parametrize("way", WAYS)
def test_a_change_far_into_a_large_argument_refuses_the_rerun(way):
    refused("given", compiled(WAYS[way], "the_last_row"), [{"n": 0} for _ in range(5000)])


class Worker:
    """Its other methods use up what is shared, and the function calls none of them."""

    def by_a_prefix(self, txn, job):
        return getattr(self, "do_" + job["kind"])(job)

    def by_a_name(self, txn, job):
        return getattr(self, f"{job['verb']}_{job['kind']}")(job)

    def by_a_missing_hook(self, txn, job):
        return getattr(self, "before_each", self.do_add)(job)

    def do_add(self, job):
        return job["amount"] + 1

    def serve(self):
        for row in SHARED.rows:
            self.do_add({"amount": row + SHARED.jobs.get()})


class Batcher(Worker):
    def take(self, count):
        return [next(SHARED.rows) for _ in range(count)], list(SHARED.rows)


@pytest.mark.parametrize(
    "fn",
    [Batcher().by_a_prefix, Worker().by_a_name, Batcher().by_a_missing_hook],
    ids=["another prefix", "too few parameters", "another constant"],
)
def test_a_method_that_getattr_cannot_have_found_is_not_held_against_the_function(fn):
    assert run(fn, {"verb": "do", "kind": "add", "amount": 1}) == 2


@pytest.mark.parametrize("key", ["state", "errors"])
def test_another_threads_change_is_not_undone_for_a_method_that_was_not_called(key):
    class Machine:
        def run(self, txn, job):
            asked.set(), done.wait()
            return getattr(self, "on_" + job["kind"])(job)

        def on_look(self, job):
            return job["amount"]

        def on_cancel(self, job):
            job["state"] = "cancelled"
            job["errors"].append("cancelled")

    def cancel():
        asked.wait()
        job[key] = "cancelled"
        done.set()

    job = collections.defaultdict(list, kind="look", amount=1, state="open")
    asked, done = threading.Event(), threading.Event()
    threading.Thread(target=cancel).start()
    refused("job", Machine().run, job)
    assert job[key] == "cancelled"


def test_a_method_that_was_not_called_hides_no_other_tasks_change_during_a_wait():
    class Handler:
        async def handle(self, txn, kind, stats):
            if kind == "bad":
                stats["errors"] += 1
            asked.set()
            await done.wait()
            return await getattr(self, "on_" + kind)()

        async def on_text(self):
            return 1

        async def on_pdf(self):
            asyncio.get_running_loop().call_soon(print)

    async def count_an_error():
        await asked.wait()
        stats["errors"] += 1
        done.set()

    async def both():
        call = run_with_retry_async(FakeDatabase(aborts=2), Handler().handle, "text", stats)
        await asyncio.gather(call, count_an_error())

    stats, asked, done = {"errors": 0}, asyncio.Event(), asyncio.Event()
    asyncio.run(both())
    assert stats == {"errors": 1}


def test_a_method_that_was_not_called_does_not_keep_a_message_from_being_read_or_overwritten():
    class Handler:
        def handle(self, txn, kind, message):
            return getattr(self, "on_" + kind)(message)

        def overwrite(self, txn, kind, message):
            message.nanos = 7
            return getattr(self, "on_" + kind)(message)

        def on_look(self, message):
            return message.seconds + message.nanos

    class Extender(Handler):
        def on_extend(self, message):
            message.seconds += 5

    assert run(Extender().handle, "look", Duration(seconds=3)) == 3
    assert run(Handler().overwrite, "look", Duration(seconds=3)) == 10


def test_a_context_variable_is_left_as_a_method_that_getattr_found_has_set_it():
    tenant, is_entered = contextvars.ContextVar("tenant"), threading.Event()

    class Handler:
        def on_enter(self):
            if not is_entered.is_set():
                tenant.set("ann"), is_entered.set()
            return tenant.get(None)

    def fn(txn, kind):
        return getattr(Handler(), "on_" + kind)()

    assert contextvars.Context().run(run, fn, "enter") == "ann"


@dataclasses.dataclass
class Job:
    tries: int = 0

    def reset(self):
        self.tries = 0


def test_a_method_that_was_not_called_does_not_make_another_calls_argument_shared():
    class Service:
        async def handle(self, txn, job, kind):
            job.tries += 1
            getattr(self, "on_" + kind)()
            await asyncio.sleep(0)
            return job.tries

        def on_run(self):
            pass

        def on_reset(self):
            for job in self.jobs:
                job.tries = 0

    async def both():
        calls = [(FakeDatabase(aborts=2), service.handle, job, "run") for job in service.jobs]
        return await asyncio.gather(*[run_with_retry_async(*call) for call in calls])

    service = Service()
    service.jobs = [Job(), Job()]
    assert asyncio.run(both()) == [1, 1]


def test_what_a_guess_leads_to_does_not_keep_other_data_from_being_watched_during_a_wait():
    async def fn(txn, jobs, status, name):
        if not [getattr(job, name)() for job in jobs]:
            status["cancelled"] = True
        asked.set()
        await done.wait()

    async def cancel():
        await asked.wait()
        status["cancelled"] = True
        done.set()

    async def both():
        jobs = [Job() for _ in range(40)]
        call = run_with_retry_async(FakeDatabase(aborts=2), fn, jobs, status, "reset")
        await asyncio.gather(call, cancel())

    status, asked, done = {"cancelled": False}, asyncio.Event(), asyncio.Event()
    asyncio.run(both())
    assert status == {"cancelled": True}


def test_a_field_that_getattr_only_reads_is_not_taken_for_a_call():
    class Export:
        def __init__(self):
            self.title, self.rows = "a", iter([1, 2])

        def save(self, txn, names):
            return [json.dumps(getattr(self, name)) for name in names]

        def stream(self):
            return list(self.rows)

    assert run(Export().save, ["title"]) == ['"a"']


class Files:
    def seeks_first(self, txn, kind):
        SHARED.file.seek(0)
        return getattr(self, "on_" + kind)()

    def reads_last(self, txn, kind):
        getattr(self, "do_" + kind)()
        return SHARED.file.read()

    def loops(self, txn, kind):
        getattr(self, "do_" + kind)()
        return [line.strip() for line in SHARED.file]

    def on_read(self):
        return SHARED.file.read()

    def do_nothing(self):
        pass

    def do_rewind(self):
        SHARED.file.seek(0)


@pytest.mark.parametrize("fn", [Files().reads_last, Files().loops], ids=["read", "loop"])
def test_a_seek_in_a_method_that_was_not_called_excuses_no_read(fn):
    refused("SHARED", fn, "nothing")


def test_a_seek_that_is_sure_excuses_a_read_in_a_method_that_getattr_finds():
    assert run(Files().seeks_first, "read") == "a"


def test_a_method_that_getattr_finds_may_fill_a_private_memo():
    class Cart:
        _total = None

    class Report:
        def on_total(self, cart):
            if cart._total is None:
                cart._total = 3
            return cart._total

    assert run(lambda txn, cart, kind: getattr(Report(), "on_" + kind)(cart), Cart(), "total") == 3


def test_more_methods_than_the_budget_allows_leave_the_rest_of_the_reading_as_it_is():
    body = "".join(f"        total = kind.field_{n} + len(kind.items_{n})\n" for n in range(40))
    methods = "".join(f"    def on_{n}(self, kind):\n{body}" for n in range(200))
    source = f"""
class Handler:
    def on_look(self, kind):
        return 1
{methods}
def fn(txn, payment, kind):
    payment["amount"] -= 3
    return getattr(Handler(), "on_" + kind)(kind)
"""
    exec(source, module := {"__name__": "app"})
    run(module["fn"], payment := {"amount": 100}, "look")
    assert payment == {"amount": 97}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Return a function that writes a package, with one function and its helper, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, helper):
        names.append(name)
        (folder := tmp_path / name).mkdir()
        source = "def fn(txn, given):\n    from .helper import act\n    return act(given)"
        (folder / "__init__.py").write_text(source)
        (folder / "helper.py").write_text(f"def act(given):\n    {helper}")
        importlib.invalidate_caches()
        return importlib.import_module(name).fn

    yield write
    for module in [module for module in sys.modules if module.partition(".")[0] in names]:
        del sys.modules[module]


def test_a_change_by_a_module_that_the_attempt_is_the_first_to_import_refuses_the_rerun(package):
    refused("given", package("lazy_app", "given['amount'] -= 3"), {"amount": 100})


def test_an_import_that_fails_leaves_the_rest_of_the_reading_as_it_is():
    source = """
def fn(txn, payment):
    try:
        from .speedups import extra
    except ImportError:
        extra = []
    extra.append(1)
    payment["amount"] -= 3
"""
    exec(source, module := {"__name__": "script", "__package__": ""})
    run(module["fn"], payment := {"amount": 100})
    assert payment == {"amount": 97}


def test_a_change_by_a_library_that_the_function_imports_refuses_the_rerun():
    def fn(txn, rows):
        from operator import iadd

        iadd(rows, [1])

    refused("rows", fn, [])


def test_the_same_relative_import_in_two_packages_finds_the_helper_of_each(package):
    looks = package("one_app", "return given['amount']")
    takes = package("other_app", "return TODO.pop()\nTODO = [1, 2, 3]")
    importlib.import_module("one_app.helper")
    importlib.import_module("other_app.helper")
    assert run(looks, {"amount": 100}) == 100
    refused("TODO", takes, {"amount": 100})
