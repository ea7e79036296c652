"""What goes back before a rerun, and what is someone else's and stays."""

import asyncio
import contextlib
import contextvars
import dataclasses
import threading
import time
from typing import Annotated

import attrs
import pydantic
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.testclient import TestClient
from google.cloud.spanner_v1.types import KeySet as KeySetMessage
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.struct_pb2 import ListValue
from sortedcontainers import SortedDict
from starlette.concurrency import run_in_threadpool

from spanner_retry import (
    RetryPolicy,
    TransactionUsageError,
    after_rollback,
    allow_side_effects,
    current_attempt,
    run_with_retry,
    run_with_retry_async,
)
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, SELECT, Fixed, done, rows, set_balance

AT_ONCE = RetryPolicy(backoff=Fixed(0))


def run(fn, *args):
    return run_with_retry(FakeDatabase(aborts=1), fn, *args)


def run_async(fn, *args):
    return run_with_retry_async(FakeDatabase(aborts=1), fn, *args)


def elsewhere(action):
    """Gives a function that has a thread, which is already running, do `action` once."""
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait(20) and action(), daemon=True)
    thread.start()
    return lambda: (go.set(), thread.join(20))


class Debits:
    __slots__ = ()

    def debit(self, amount):
        self.balance -= amount
        return self.balance


class Wallet(Debits):
    def __init__(self):
        self.balance = 100


class SlottedWallet(Debits):
    __slots__ = ("balance",)

    def __init__(self):
        self.balance = 100


@dataclasses.dataclass
class DataclassWallet(Debits):
    balance: int = 100


@dataclasses.dataclass
class DataclassWalletWithALock(Debits):
    balance: int = 100
    lock: object = dataclasses.field(default_factory=threading.Lock)


@attrs.define
class AttrsWallet(Debits):
    balance: int = 100


class PydanticWallet(pydantic.BaseModel, Debits):
    balance: int = 100


RECORDS = [DataclassWallet, DataclassWalletWithALock, AttrsWallet, PydanticWallet]


class TestMethods:
    @pytest.mark.parametrize("kind", [Wallet, SlottedWallet, *RECORDS])
    def test_what_an_arguments_method_changes_goes_back(self, kind):
        assert run(lambda txn, wallet: wallet.debit(10), wallet := kind()) == 90
        assert wallet.balance == 90

    @pytest.mark.parametrize("kind", RECORDS)
    def test_what_the_method_of_a_record_in_the_closure_changes_goes_back(self, kind):
        wallet = kind()
        assert run(lambda txn: wallet.debit(10)) == 90

    def test_a_debit_through_a_method_is_committed_once(self, bank):
        async def pay(txn, wallet):
            wallet.debit(10)
            set_balance(txn, "alice", wallet.balance)

        bank.faults.abort(times=2)
        bank.run(pay, Wallet(), policy=AT_ONCE)
        assert bank.balances()["alice"] == 90

    def test_a_method_is_followed_into_the_objects_and_lists_that_it_holds(self):
        class Customer:
            def __init__(self):
                self.wallet, self.events = Wallet(), []

            def buy(self, price):
                self._record(self.wallet.debit(price))

            def _record(self, event):
                self.events.append(event)

        run(lambda txn, customers: [each.buy(10) for each in customers], [ann := Customer()])
        assert (ann.wallet.balance, ann.events) == (90, [90])

    @pytest.mark.parametrize("lock", [threading.Lock, threading.RLock])
    def test_an_ordinary_argument_that_holds_a_lock_is_a_service_and_stays_changed(self, lock):
        class Meter:
            def __init__(self):
                self._lock, self.count, self.names = lock(), 0, []

            def mark(self, name):
                with self._lock:
                    self.count += 1
                    self.names.append(name)

        run(lambda txn, meter: meter.mark("attempt"), meter := Meter())
        assert (meter.count, meter.names) == (2, ["attempt", "attempt"])


class PydanticJob(pydantic.BaseModel):
    progress: int = 0
    cancelled: bool = False


class ValidatedJob(PydanticJob, validate_assignment=True):
    pass


@dataclasses.dataclass(slots=True)
class SlottedJob:
    progress: int = 0
    cancelled: bool = False


class TestOnlyTheAssignedAttribute:
    @pytest.mark.parametrize("kind", [PydanticJob, ValidatedJob, SlottedJob])
    def test_a_cancellation_by_another_thread_survives(self, kind):
        def step(txn, job):
            job.progress += 10
            cancel()

        job = kind()
        cancel = elsewhere(lambda: setattr(job, "cancelled", True))
        run(step, job)
        assert (job.progress, job.cancelled) == (10, True)

    @pytest.mark.parametrize("kind", [PydanticJob, ValidatedJob])
    def test_a_pydantic_field_that_was_unset_is_unset_again(self, kind):
        def step(txn, job):
            if "progress" not in job.model_fields_set:
                job.progress = 30
            return job.model_dump(exclude_unset=True)

        assert run(step, kind()) == {"progress": 30}

    def test_a_pydantic_field_that_was_set_before_the_call_stays_set(self):
        def step(txn, job):
            was_set = set(job.model_fields_set)
            job.progress += 10
            return was_set

        assert run(step, PydanticJob(progress=5)) == {"progress"}

    def test_a_pydantic_field_that_another_thread_sets_stays_set(self):
        def step(txn, job):
            job.progress += 10
            cancel()

        job = PydanticJob()
        cancel = elsewhere(lambda: setattr(job, "cancelled", True))
        run(step, job)
        assert job.model_dump(exclude_unset=True) == {"progress": 10, "cancelled": True}


class TestWhatChangesDuringAWait:
    @pytest.mark.parametrize("place", ["query", "dml"])
    def test_an_item_that_is_appended_during_an_rpc_survives(self, bank, place):
        log = []

        async def pay(txn, log):
            log.append("mine")
            await rows(txn.execute_sql(SELECT))
            await done(txn.execute_update(DEBIT))

        async def call():
            return await done(bank.call(pay, log, policy=AT_ONCE))

        async def meanwhile():
            await bank.until(lambda: bank.wire(place))
            log.append("theirs")

        bank.faults.hang(place, seconds=0.25)
        bank.faults.abort()
        assert bank.together(call, meanwhile) == [None, None]
        assert (log.count("theirs"), bank.balances()["alice"]) == (1, 90)

    @pytest.mark.parametrize(
        ("theirs", "left"),
        [
            pytest.param(lambda jobs: jobs.append("new"), ["old", "new"], id="appends"),
            pytest.param(lambda jobs: jobs.remove("old"), [], id="removes"),
        ],
    )
    def test_what_another_task_does_during_an_await_survives(self, theirs, left):
        async def step(txn, jobs):
            jobs.append("mine")
            await asyncio.sleep(0)

        async def main():
            asyncio.get_running_loop().call_soon(theirs, jobs)
            await run_async(step, jobs)

        jobs = ["old"]
        asyncio.run(main())
        assert [each for each in jobs if each != "mine"] == left

    def test_what_the_function_has_fastapis_thread_pool_change_goes_back(self):
        def take_fee(payment):
            payment["amount"] -= 3

        async def pay(txn, payment):
            await run_in_threadpool(take_fee, payment)

        async def main():
            await run_in_threadpool(int)  # So that the function starts no thread.
            await run_async(pay, payment)

        payment = {"amount": 100}
        asyncio.run(main())
        assert payment == {"amount": 97}

    def test_a_wait_in_which_nothing_changes_does_not_make_data_shared(self, bank):
        async def pay(txn, wallet, lines):
            lines.append("before")
            wallet.debit(5)
            await rows(txn.execute_sql(SELECT))
            await bank.sleep(0)
            wallet.debit(5)
            lines.append("after")
            set_balance(txn, "alice", wallet.balance)

        bank.faults.abort()
        bank.run(pay, Wallet(), lines := [], policy=AT_ONCE)
        assert (lines, bank.balances()["alice"]) == (["before", "after"], 90)

    def test_what_the_functions_own_tasks_change_during_an_await_is_not_done_twice(self):
        async def debit(wallet):
            await asyncio.sleep(0)
            wallet.balance -= 5

        async def pay(txn, wallet):
            await asyncio.gather(debit(wallet), debit(wallet))
            return wallet.balance

        with contextlib.suppress(TransactionUsageError):
            assert asyncio.run(run_async(pay, Wallet())) == 90

    def test_a_producer_thread_beside_many_aborted_calls_loses_no_item(self, bank):
        items, produced, committed, stop = [], [], 0, threading.Event()

        def produce():
            while not stop.is_set():
                items.append(len(produced))
                produced.append(len(produced))
                time.sleep(0.01)

        async def pay(txn, items):
            items.append("mine")
            await done(txn.execute_update(DEBIT))

        (producer := threading.Thread(target=produce)).start()
        try:
            for _ in range(15):
                bank.faults.hang("dml", seconds=0.03)
                bank.faults.abort()
                with contextlib.suppress(TransactionUsageError):
                    bank.run(pay, items, policy=AT_ONCE)
                    committed += 1
        finally:
            stop.set()
            producer.join()
        assert sorted(each for each in items if each != "mine") == produced
        assert bank.balances()["alice"] == 100 - 10 * committed
        assert committed >= 10  # An item that comes between two waits may refuse a call.


def in_the_options(file):
    file.options.java_package += "a"


class TestObjectsThatWeCannotWriteTo:
    def test_an_unset_protobuf_field_is_never_committed_as_zero(self):
        def fill(txn, message):
            if not message.HasField("number"):
                message.number = 30
            return message.number

        with contextlib.suppress(TransactionUsageError):
            assert run(fill, FieldDescriptorProto()) == 30

    def test_a_protobuf_field_that_is_only_overwritten_is_left_alone(self):
        def fill(txn, message):
            message.number = 30

        run(fill, message := FieldDescriptorProto())
        assert message == FieldDescriptorProto(number=30)

    def test_adding_to_a_protobuf_field_is_refused(self):
        def increase(txn, message):
            message.number += 30

        with pytest.raises(TransactionUsageError, match="`message`"):
            run(increase, FieldDescriptorProto())

    @pytest.mark.parametrize(
        "change",
        [
            lambda txn, file: file.dependency.append("a"),
            lambda txn, file: file.message_type.add(name="a"),
            lambda txn, file: file.options.uninterpreted_option.add(),
            lambda txn, file: in_the_options(file),
        ],
    )
    def test_a_change_below_the_top_of_a_protobuf_message_is_refused(self, change):
        with pytest.raises(TransactionUsageError, match="`file`"):
            run(change, FileDescriptorProto())

    def test_adding_to_a_list_in_a_wrapped_protobuf_message_is_refused(self):
        with pytest.raises(TransactionUsageError, match="`keys`"):
            run(lambda txn, keys: keys.keys.append(ListValue()), KeySetMessage())

    def test_a_field_below_the_top_that_is_only_overwritten_is_left_alone(self):
        def name(txn, file):
            file.options.java_package = "app"
            path, needs = file.package, list(file.dependency)
            path += ".proto"
            needs.append(path)
            return needs

        assert run(name, file := FileDescriptorProto(dependency=["a"])) == ["a", ".proto"]
        assert file.options.java_package == "app"

    def test_grouping_the_parts_of_a_protobuf_message_is_no_change_to_it(self):
        def group(txn, file):
            by_name = {}
            for each in file.message_type:
                by_name.setdefault(each.name, []).append(each)
            return list(by_name)

        assert run(group, FileDescriptorProto(message_type=[{"name": "a"}])) == ["a"]

    def test_a_store_into_a_sorted_dict_is_left_alone(self):
        def store(txn, prices, key):
            prices[key] = 5

        run(store, prices := SortedDict(b=1), "a")
        assert list(prices.items()) == [("a", 5), ("b", 1)]

    def test_adding_to_a_value_of_a_sorted_dict_is_refused(self):
        def increase(txn, prices):
            prices["b"] += 5

        with pytest.raises(TransactionUsageError, match="`prices`"):
            run(increase, SortedDict(b=1))

    def test_a_descriptors_lock_is_not_waited_for_between_attempts(self):
        lock = threading.Lock()

        class Locked:
            value, waited_in_vain = 0, False

            def __get__(self, owner, kind=None):
                return self.value

            def __set__(self, owner, value):
                if lock.acquire(timeout=1):
                    self.value = value
                    lock.release()
                else:
                    Locked.waited_in_vain = True

        class Gauge:
            level = Locked()

        def measure(txn, gauge):
            if lock.locked():
                lock.release()
            gauge.level = 5
            after_rollback(lock.acquire)

        run(measure, gauge := Gauge())
        assert (gauge.level, Locked.waited_in_vain) == (5, False)

    @pytest.mark.parametrize("through", ["a descriptor", "a property", "__setattr__"])
    def test_no_accessor_of_the_users_runs_except_when_the_function_runs_it(self, through, capsys):
        class Noisy:
            def __get__(self, owner, kind=None):
                print("get")

            def __set__(self, owner, value):
                print("set", value)

        namespace = {
            "a descriptor": {"level": Noisy()},
            "a property": {"level": property(lambda _: print("get"), lambda _, v: print("set", v))},
            "__setattr__": {
                "__getattr__": lambda _, name: print("get"),
                "__setattr__": lambda _, name, value: print("set", value),
            },
        }[through]

        def measure(txn, gauge):
            gauge.level = 5

        run(measure, type("Gauge", (), namespace)())
        assert capsys.readouterr().out == "set 5\nset 5\n"


def post(handler, **options):
    """Serve one request, in an app whose lifespan state has a dict that all requests share."""

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"rates": {"eur": 2}}

    app = FastAPI(lifespan=lifespan)
    app.state.rates = {"eur": 2}
    app.post("/")(handler)
    with TestClient(app) as client:
        return client.post("/", **options).json()


class TestFastAPI:
    def test_request_state_goes_back_in_a_threaded_handler(self):
        def add(txn, request):
            request.state.total += 5
            return request.state.total

        def handler(request: Request):
            request.state.total = 0
            return run(add, request)

        assert post(handler) == 5

    def test_request_state_goes_back_in_the_closure_of_an_async_handler(self):
        async def handler(request: Request):
            async def add(txn):
                request.state.total += 5
                request.state.lines.append("fee")

            request.state.total, request.state.lines = 0, []
            await run_async(add)
            return request.state.total, request.state.lines

        assert post(handler) == [5, ["fee"]]

    def test_request_state_that_the_aborted_attempt_created_is_gone(self):
        def add(txn, request):
            request.state.total = getattr(request.state, "total", 0) + 5
            return request.state.total

        def handler(request: Request):
            return run(add, request)

        assert post(handler) == 5

    @pytest.mark.parametrize("first_read", ["inside", "outside"])
    def test_the_json_body_goes_back(self, first_read):
        async def discount(txn, request):
            body = await request.json()
            body["total"] -= 3
            body["lines"].append(body.pop("tip"))
            return body

        async def handler(request: Request):
            if first_read == "outside":
                await request.json()
            return await run_async(discount, request)

        assert post(handler, json={"total": 30, "lines": [], "tip": 7}) == {
            "total": 27,
            "lines": [7],
        }

    @pytest.mark.parametrize("given", ["as an argument", "in the closure"])
    def test_each_background_task_runs_once(self, given, capsys):
        def handler(tasks: BackgroundTasks):
            tasks.add_task(print, "before")
            if given == "as an argument":
                run(lambda txn, tasks: tasks.add_task(print, "mail"), tasks)
            else:
                run(lambda txn: tasks.add_task(print, "mail"))

        post(handler)
        assert capsys.readouterr().out == "before\nmail\n"

    def test_a_background_task_that_a_dependency_adds_only_once_is_not_lost(self, capsys):
        class Orders:
            def __init__(self, tasks: BackgroundTasks):
                self.tasks, self.is_queued = tasks, False

            def place(self, txn):
                if not self.is_queued:
                    self.tasks.add_task(print, "mail")
                    self.is_queued = True

        def handler(orders: Annotated[Orders, Depends()]):
            run(orders.place)

        post(handler)
        assert capsys.readouterr().out == "mail\n"

    @pytest.mark.parametrize("home", ["lifespan state", "app.state"])
    def test_a_dict_that_requests_share_is_not_rolled_back(self, home):
        def handler(request: Request):
            def add(txn, request):
                request.state.total += request.state.rates["eur"] + request.app.state.rates["eur"]
                another_request()

            rates = (request if home == "lifespan state" else request.app).state.rates
            another_request = elsewhere(lambda: rates.update(usd=3))
            request.state.total = 0
            run(add, request)
            return request.state.total, rates

        assert post(handler) == [4, {"eur": 2, "usd": 3}]


TENANT = contextvars.ContextVar("tenant")
REGION = contextvars.ContextVar("region", default="home")


class TestContextVariables:
    @staticmethod
    def run(unit, callback, **values):
        def in_a_new_context():
            for variable in TENANT, REGION:
                if variable.name in values:
                    variable.set(values[variable.name])
            return unit.run(callback)

        unit.database.aborts = 2
        return contextvars.copy_context().run(in_a_new_context)

    def test_a_variable_that_was_set_before_gets_its_value_back(self, unit):
        async def switch(txn):
            tenant = TENANT.get()
            TENANT.set("admin")
            return tenant

        assert self.run(unit, switch, tenant="ann") == "ann"

    def test_a_variable_that_was_unset_has_its_default_again(self, unit):
        async def switch(txn):
            region = REGION.get()
            REGION.set("abroad")
            return region

        assert self.run(unit, switch) == "home"

    def test_a_variable_that_was_unset_and_has_no_default_is_unset_again(self, unit):
        async def switch(txn):
            try:
                tenant = TENANT.get()
            except LookupError:
                tenant = "unset"
            TENANT.set("admin")
            return tenant

        assert self.run(unit, switch) == "unset"

    def test_a_variable_that_a_helper_sets_gets_its_value_back(self, unit):
        def descend():
            REGION.set(REGION.get() + "/inner")

        async def switch(txn):
            descend()
            return REGION.get()

        assert self.run(unit, switch, region="eu") == "eu/inner"

    def test_what_the_committed_attempt_set_reaches_the_caller(self):
        def call():
            run(lambda txn: REGION.set(REGION.get() + "/inner") and None)
            return REGION.get()

        assert contextvars.copy_context().run(call) == "home/inner"

    class Entering:
        is_ready = False

        def run(self, txn):
            if not self.is_ready:
                REGION.set("abroad")
                self.is_ready = True
            return REGION.get()

    @pytest.mark.parametrize("is_set", [False, True])
    def test_a_rerun_that_a_flag_keeps_from_setting_it_again_is_refused(self, is_set):
        context = contextvars.Context()
        if is_set:
            context.run(REGION.set, "eu")
        with pytest.raises(TransactionUsageError, match=r"undid .* context variable 'region'"):
            context.run(run, self.Entering().run)
        assert context[REGION] == "abroad"

    def test_under_warn_such_a_call_ends_as_on_the_plain_client(self):
        context, policy = contextvars.Context(), RetryPolicy(side_effects="warn")
        context.run(REGION.set, "eu")
        fn = self.Entering().run
        assert context.run(run_with_retry, FakeDatabase(aborts=1), fn, policy=policy) == "abroad"

    def test_a_flag_does_not_refuse_a_rerun_that_sets_it_again(self, unit):
        class Switch:
            async def run(self, txn):
                self.has_run = True
                return REGION.set("abroad") and REGION.get()

        assert self.run(unit, Switch().run) == "abroad"

    def test_with_no_flag_a_rerun_need_not_set_it_again(self):
        def switch(txn):
            if current_attempt().number == 1:
                REGION.set("abroad")
            return REGION.get()

        assert contextvars.Context().run(run, switch) == "home"

    def test_a_variable_that_the_rerun_sets_and_resets_around_an_await_does_not_leak(self):
        async def switch(txn):
            REGION.set("abroad")
            token = TENANT.set("admin")
            await asyncio.sleep(0)
            TENANT.reset(token)

        async def call():
            await run_with_retry_async(FakeDatabase(aborts=2), switch)
            return REGION.get(), TENANT.get("unset")

        assert contextvars.Context().run(asyncio.run, call()) == ("abroad", "unset")

    def test_a_variable_that_was_put_back_once_and_then_left_may_be_set_to_the_same_value(self):
        class Switch:
            def run(self, txn):
                self.has_run = True
                REGION.set("abroad")
                if current_attempt().number == 2:
                    with allow_side_effects():
                        pass
                return REGION.get()

        call = run_with_retry, FakeDatabase(aborts=2), Switch().run
        assert contextvars.Context().run(*call) == "abroad"
