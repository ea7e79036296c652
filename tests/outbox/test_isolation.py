"""One bad message stalls only itself."""

import asyncio
import subprocess
import sys
import time
from unittest import mock

import pytest
from google.api_core import exceptions as api

from spanner_retry import after_commit, run_with_retry, run_with_retry_async, schema
from spanner_retry._core.runtime.drivers import ASYNCIO
from spanner_retry.outbox import GiveUp, Relay, current_delivery, durable
from spanner_retry.outbox import _delivery as delivery
from spanner_retry.outbox import _ordering as ordering
from spanner_retry.outbox._inspection import Outbox
from spanner_retry.outbox._store import Store

from ..harness import Fixed, eventually
from ..model import Network, Spanner, World, connect
from ..wire_faults import inject
from .kit import Gate, Mail, stored
from .test_order import fails_on, id_of, ordered, series

pytestmark = pytest.mark.with_tables


class Model:
    """The model of Spanner, and hooks that note when they ran."""

    def __init__(self):
        self.world = World(1)
        self.server = Spanner(self.world, schema.TABLES)
        self.network = Network(self.server)
        self.sent = {}

    def hook(self, name, seconds=0, **options):
        @durable(name, inline=False, **options)
        async def hook(number):
            await asyncio.sleep(seconds)
            self.sent[name, number] = self.world.now

        return hook

    def numbers(self, name):
        return [number for each, number in self.sent if each == name]

    async def queue(self, hook, numbers):
        await run_with_retry_async(
            self.database, lambda txn: [after_commit(hook, number) for number in numbers]
        )

    def run(self, scenario):
        async def main():
            self.database = await connect(self.network)
            await scenario()

        with mock.patch("spanner_retry.outbox.around_deliveries", lambda _: lambda hook: hook()):
            self.world.run(main())


@pytest.fixture
def model():
    return Model()


@pytest.mark.parametrize("count", [12, 450])
def test_a_line_gets_past_discarded_messages_on_a_slow_network(model, count):
    sent, may_pass = [], asyncio.Event()

    @durable("ordered", lease=5, order_key=lambda number: "k")
    async def hook(number):
        if not may_pass.is_set():
            raise GiveUp("not yet")
        sent.append(number)

    async def scenario():
        await model.queue(hook, range(count + 4))
        async with Relay(model.database):
            await asyncio.sleep(5)
            operator = await Outbox.open(Store(model.database, ASYNCIO))
            rows = model.server.tables["spanner_retry_places"].all()
            ids = [row["id"] for row in sorted(rows, key=lambda row: row["ordinal"])]
            await operator.discard(ids[1 : count + 1])
            may_pass.set()
            model.network.hop = 0.03
            await operator.retry(ids[:1])
            await asyncio.sleep(10)

    model.run(scenario)
    assert sent == [0, count + 1, count + 2, count + 3]


@pytest.mark.parametrize(
    ("denial", "pending", "names"),
    [
        (("delete", "spanner_retry_places"), 1, None),
        (("read", "spanner_retry_places"), 250, ["mail"]),
        (("insert_or_update", "spanner_retry_lines"), 250, None),
    ],
)
def test_plain_messages_pass_those_that_the_role_may_not_move(
    model, caplog, denial, pending, names
):
    mail, event = model.hook("mail"), model.hook("event", order_key=lambda number: number % 50)

    async def scenario():
        await model.queue(event, range(pending))
        await model.queue(mail, range(20))
        model.server.denied.add((model.world.process, *denial))
        async with Relay(model.database, names=names) as relay:
            await asyncio.sleep(60)
            await model.queue(mail, [20])
            commits = model.network.counts["commit"] + model.network.counts["rollback"]
            await asyncio.sleep(3)
            assert sorted(model.numbers("mail")) == list(range(21)) and relay.is_healthy
            await asyncio.sleep(60)
            assert model.network.counts["commit"] + model.network.counts["rollback"] < commits + 60
        model.server.denied.clear()
        async with Relay(model.database):
            await asyncio.sleep(90)
        assert not model.server.tables["spanner_retry_outbox"].all()

    model.run(scenario)
    assert "grant its role SELECT, INSERT, UPDATE and DELETE on spanner_retry_places" in caplog.text


def test_a_row_that_cannot_be_written_ends_up_alone(model):
    mail, failures = model.hook("mail"), []

    async def scenario():
        await model.queue(mail, range(60))
        commit = model.network._rpcs.commit
        bad = model.server.tables["spanner_retry_outbox"].all()[0]["id"]

        async def unless_it_has_the_row(request, sender):
            if bad in str(request):
                failures.append(model.world.now)
                raise api.FailedPrecondition("A constraint that someone added")
            return await commit(request, sender)

        model.network._rpcs.commit = unless_it_has_the_row
        async with Relay(model.database):
            await asyncio.sleep(10)
            assert len(model.sent) == 59
            await asyncio.sleep(300)
            assert len(failures) < 30
            model.network._rpcs.commit = commit
            await asyncio.sleep(31)

    model.run(scenario)
    assert len(model.sent) == 60


def test_an_ordered_name_gets_its_share_of_the_workers(model):
    slow, event = model.hook("slow", 10), model.hook("event", 0.1, order_key=lambda number: "k")

    async def scenario():
        await model.queue(slow, range(200))
        await model.queue(event, range(50))
        async with Relay(model.database):
            await asyncio.sleep(40)

    model.run(scenario)
    assert model.numbers("event") == list(range(50))
    assert model.sent["event", 49] - model.sent["event", 0] < 8
    assert len(model.numbers("slow")) >= 28


def test_a_drain_leaves_what_it_may_not_move_and_delivers_the_rest(threads_bank, caplog):
    bank, plain, mail = threads_bank, Mail("plain", inline=False), ordered()
    mail.queue(bank.direct, *series("a", 250)), plain.queue(bank.direct, "x")

    def reads_places(rpc):
        return rpc.request.table == "spanner_retry_places"

    inject(
        bank.faults, "read", lambda r: r.fail("PERMISSION_DENIED"), times=None, when=reads_places
    )
    assert Relay(bank.database, names=["plain"]).drain() == 1
    assert "ordered messages wait" in caplog.text


class Unreadable(GiveUp):
    def __init__(self):
        pass


@pytest.mark.parametrize("broken", ["the error", "our code"])
def test_an_error_in_handling_an_error_is_a_failed_delivery(direct, monkeypatch, broken):
    if broken == "our code":
        monkeypatch.setattr(delivery, "_release_after", lambda *_: 1 / 0)
    mail = Mail(then=fails_on("a", "b", error=Unreadable()), inline=False, backoff=Fixed(60))
    mail.queue(direct, "a", "b"), mail.queue(direct, "c")
    assert Relay(direct, concurrency=1).drain() == 1
    assert stored(direct, "deliveries, holder") == [[1, None]] * 2


def test_stop_iteration_from_a_sync_hook_is_a_failed_delivery(bank):
    mail = Mail(then=lambda to: next(iter([])))
    bank.run(lambda txn: after_commit(mail.send, "a"))
    assert stored(bank.direct, "deliveries, holder") == [[1, None]]


@pytest.mark.parametrize("options", [{}, {"order_key": lambda to, amount=None: to}])
def test_a_drain_returns_although_its_hooks_hang(direct, options):
    mail = Mail(then=(gate := Gate()), inline=False, timeout=0.2, **options)
    mail.queue(direct, *series("a", 40))
    try:
        assert Relay(direct).drain() == 0
        assert len(stored(direct)) == 40
    finally:
        gate.open()
        eventually(lambda: "relay-" not in str(stored(direct, "id, holder")))


def test_an_ordered_hook_that_times_out_holds_its_key_until_it_ends(direct):
    landed, gate = [], Gate()

    def then(to):
        if to == "a-created" and current_delivery().number == 1:
            gate()
        landed.append(to)

    mail = ordered(then=then, timeout=0.1, lease=0.6, backoff=Fixed(0))
    mail.queue(direct, "a-created", "a-paid", "b")
    with Relay(direct, concurrency=1, poll_interval=0.05):
        eventually(lambda: landed)
        time.sleep(1)  # Longer than its lease.
        assert landed == ["b"]
        gate.open()
        eventually(lambda: len(landed) == 4)
    assert landed == ["b", "a-created", "a-created", "a-paid"]


def test_a_running_ordered_message_cannot_be_discarded(direct, outbox):
    (mail := ordered(then=(gate := Gate()))).queue(direct, "a0", "a1")
    with Relay(direct):
        eventually(lambda: mail.sent)
        with pytest.raises(SystemExit, match="being delivered right now"):
            outbox("discard", id_of(direct, "a0"))
        gate.open()
        eventually(lambda: mail.sent == ["a0", "a1"])


@pytest.mark.parametrize("to_retry", ["a1", "a3"])
@pytest.mark.parametrize("deleted", ["lines outbox", "outbox", "outbox places", "lines"])
def test_retry_mends_a_line_that_was_damaged_by_hand(
    direct,
    outbox,
    monkeypatch,
    deleted,
    to_retry,
):
    monkeypatch.setattr(ordering, "_MOST_ADMITTED", 2)
    (mail := ordered(then=(then := fails_on("a0")))).queue(direct, *series("a", 6))
    Relay(direct).drain()
    then.names.clear(), mail.sent.clear()
    head = id_of(direct, "a0")
    for name in deleted.split():
        sql = f"DELETE spanner_retry_{name} WHERE {'TRUE' if name == 'lines' else f'id = {head!r}'}"
        run_with_retry(direct, lambda txn, sql: txn.execute_update(sql), sql)
    assert "due" not in [message["state"] for message in outbox("list", "--json")]
    outbox("retry", head if deleted == "lines" else id_of(direct, to_retry))
    assert [message["state"] for message in outbox("list", "--json")].count("due") == 1
    Relay(direct).drain()
    assert mail.sent == series("a", 6)[deleted != "lines" :]


OPEN = """
from google.cloud import spanner
from spanner_retry import *
from spanner_retry._core.client.classes import skip_region_lookup
from spanner_retry.outbox import *
import asyncio, os, sys
skip_region_lookup()
client = spanner.Client("test-project", disable_builtin_metrics=True)
database = client.instance("test-instance").database(sys.argv[1])

@durable("async", inline=False, timeout=5)
async def hook():
    await asyncio.sleep(0.01)

run_with_retry(database, lambda txn: after_commit(hook))
relay = Relay(database)
assert relay.drain() == 1
"""
GEVENT = """
from gevent import monkey
monkey.patch_all()
import grpc.experimental.gevent
grpc.experimental.gevent.init_gevent()
"""


def run_script(script, database):
    command = [sys.executable, "-c", script, database.database_id]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
def test_an_async_hook_under_gevent_leaves_no_loop_running_in_other_greenlets(direct):
    after = """
import gevent
assert gevent.spawn(lambda: asyncio.run(asyncio.sleep(0, 7))).get() == 7
run_with_retry(database, lambda txn: after_commit(hook))
assert relay.drain() == 1
"""
    run_script(GEVENT + OPEN + after, direct)


@pytest.mark.long
def test_a_forked_child_runs_async_hooks(direct):
    """A gRPC channel does not survive a fork, so the child only calls the hook as a relay does."""
    after = """
from spanner_retry.outbox._registry import by_name
from spanner_retry._core.runtime.drivers import THREADED, run_to_end
from spanner_retry.outbox._messages import Message
if not os.fork():
    run_to_end(relay._caller.call(THREADED, hook, Message("id", by_name["async"], "", None)))
    os._exit(0)
assert os.wait()[1] == 0
"""
    run_script(OPEN + after, direct)
