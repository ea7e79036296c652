"""What the guard stops. Every server and file here is the test's own."""

import asyncio
import contextlib
import inspect
import os
import shutil
import smtplib
import socket
import ssl
import subprocess
import sys
import tarfile
from functools import partial

import aiohttp
import grpc
import httpx
import pytest
import requests
import trustme
import uvloop
from google.cloud import pubsub_v1
from google.cloud.spanner_v1 import KeySet
from google.cloud.spanner_v1.transaction import Transaction

from spanner_retry import (
    RetryPolicy,
    SideEffectError,
    after_commit,
    allow_side_effects,
    run_with_retry,
    side_effect,
)

from ... import servers
from ...harness import DDL, DEBIT, MOVED_ONCE, UNTOUCHED, done


def stopped(bank, effect, what):
    async def callback(txn):
        await bank.transfer(txn)
        await done(effect())

    with pytest.raises(SideEffectError, match=what) as caught:
        bank.run(callback)

    assert (bank.attempts, bank.receipts, bank.balances()) == ([1], [], UNTOUCHED)
    return caught.value


@pytest.fixture(params=["plain", "tls"])
def web(request, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with servers.serve(servers.Http, tls if request.param == "tls" else None) as server:
        server.ca_file = str(tmp_path / "ca.pem")
        authority.cert_pem.write_to_path(server.ca_file)
        server.trust = ssl.create_default_context(cafile=server.ca_file)
        yield server


@pytest.fixture(params=[False, True], ids=["new", "kept alive"])
def kept_alive(request):
    return request.param


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_the_guard_stops_http(threads_bank, web, kept_alive, library):
    if library == "requests":
        client, options = requests.Session(), {"verify": web.ca_file}
        client.trust_env = False
    else:
        client, options = httpx.Client(verify=web.trust, trust_env=False), {}
    with client:
        if kept_alive:
            client.post(web.url, **options)
        error = stopped(threads_bank, lambda: client.post(web.url, **options), "network traffic")
        assert len(web.received) == kept_alive
        assert client.post(web.url, **options).status_code == 200
    assert error.filename == __file__


on_both_loops = pytest.mark.parametrize(
    "loop_factory", [None, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)


@on_both_loops
@pytest.mark.parametrize("library", ["httpx", "aiohttp"])
def test_the_guard_stops_async_http(asyncio_bank, web, kept_alive, library):
    bank = asyncio_bank

    async def connect():
        if library == "httpx":
            return httpx.AsyncClient(verify=web.trust, trust_env=False)
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=web.trust))

    async def post():
        await client.post(web.url)

    client = bank.finish(connect())
    if kept_alive:
        bank.finish(post())
    stopped(bank, post, "network traffic")
    bank.finish(post())
    bank.finish(client.aclose() if library == "httpx" else client.close())

    assert len(web.received) == kept_alive + 1


def test_the_guard_stops_smtplib(threads_bank, kept_alive):
    with servers.serve(servers.Smtp) as server:
        mail = smtplib.SMTP(local_hostname="localhost")
        if kept_alive:
            mail.connect(*server.server_address)
        effect = mail.noop if kept_alive else lambda: mail.connect(*server.server_address)
        stopped(threads_bank, effect, "network traffic")
        mail.close()
    assert server.received == []


@pytest.mark.parametrize("method", ["send", "sendall", "sendto", "sendmsg", "connect"])
def test_the_guard_stops_a_raw_socket(bank, method):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer,
        socket.socket(type=socket.SOCK_DGRAM) as raw,
    ):
        peer.bind(("127.0.0.1", 0))
        raw.connect(address := peer.getsockname())
        args = {"sendto": (b"x", address), "sendmsg": ([b"x"],), "connect": (address,)}
        stopped(bank, lambda: getattr(raw, method)(*args.get(method, (b"x",))), "network")
        raw.send(b"first")
        assert peer.recv(16) == b"first"


FILE_EFFECTS = {
    "open w": (lambda old, new: open(new, "w"), "opening a file"),  # noqa: SIM115
    "open r+": (lambda old, new: open(file=old, mode="r+"), "opening a file"),  # noqa: SIM115
    "write_text": (lambda old, new: old.write_text("changed"), "opening a file"),
    "touch": (lambda old, new: new.touch(), "opening a file"),
    "exclusive": (lambda old, new: os.open(new, os.O_CREAT | os.O_EXCL), "opening a file"),
    "tarfile": (lambda old, new: tarfile.TarFile(new, "w"), "opening a file"),
    "copy": (shutil.copy, "opening a file"),
    "remove": (lambda old, new: os.remove(old), "removing a file"),
    "unlink": (lambda old, new: old.unlink(), "removing a file"),
    "rename": (lambda old, new: old.rename(new), "renaming a file"),
    "replace": (lambda old, new: os.replace(old, new), "renaming a file"),
    "subprocess": (lambda old, new: subprocess.run(["touch", new]), "starting a process"),
    "system": (lambda old, new: os.system(f"touch {new}"), "starting a process"),
}


@pytest.mark.parametrize("name", FILE_EFFECTS)
def test_the_guard_stops_files_and_processes(bank, tmp_path, name):
    effect, what = FILE_EFFECTS[name]
    (old := tmp_path / "old").write_text("kept")

    stopped(bank, lambda: effect(old, tmp_path / "new"), what)

    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(old, "kept")]


@on_both_loops
def test_the_guard_stops_an_asyncio_subprocess(asyncio_bank):
    stopped(asyncio_bank, lambda: asyncio.create_subprocess_exec(sys.executable, "-V"), "process")


def test_the_guard_stops_another_grpc_client(bank):
    async def call():
        module = grpc.aio if bank.is_async else grpc
        await done(module.insecure_channel(server.host).unary_unary("/shop.Pay/Charge")(b""))

    with servers.Grpc() as server:
        stopped(bank, call, "/shop.Pay/Charge")
        assert bank.together(call) == [None]
    assert len(server.received) == 1


def test_the_guard_stops_pubsub(threads_bank, monkeypatch):
    reply = pubsub_v1.types.PublishResponse(message_ids=["1"])
    with servers.Grpc(type(reply).serialize(reply)) as server:
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", server.host)
        publisher, topic = pubsub_v1.PublisherClient(), "projects/p/topics/t"
        stopped(threads_bank, lambda: publisher.publish(topic, b"stopped"), "Pub/Sub")
        publisher.publish(topic, b"sent").result(10)
    assert [b"stopped" in request for _, request in server.received] == [False]


def test_the_guard_stops_a_batch(bank):
    async def write():
        if bank.is_async:
            async with bank.database.batch() as batch:
                batch.insert("Accounts", ["Id", "Balance"], [["carol", 1]])
        else:
            with bank.database.batch() as batch:
                batch.insert("Accounts", ["Id", "Balance"], [["carol", 1]])

    stopped(bank, write, "independent Spanner write")


ROW = "Ledger", ["Id"], [["x"]]
MUTATIONS = {
    **dict.fromkeys(["insert", "update", "insert_or_update", "replace"], ROW),
    "delete": ("Ledger", KeySet(all_=True)),
    **dict.fromkeys(["send", "ack"], ("Queue", ["x"])),
}


@pytest.mark.parametrize("kind", ["batch", "mutation_groups"])
def test_a_mutation_on_a_batch_from_outside_the_callback_is_stopped(bank, kind):
    checkout = getattr(bank.database, kind)()
    opened = bank.finish(checkout.__aenter__()) if bank.is_async else checkout.__enter__()
    batch = opened if kind == "batch" else opened.group()
    effects = [partial(getattr(batch, n), *a) for n, a in MUTATIONS.items() if hasattr(batch, n)]

    for effect in effects if kind == "batch" else [*effects, opened.group]:
        with pytest.raises(SideEffectError, match="a batch from outside"):
            bank.run(lambda txn, effect=effect: effect())

    assert not batch._mutations
    bank.run(lambda txn: after_commit(batch.insert, *ROW))
    assert len(batch._mutations) == 1


def test_a_batch_that_an_attempt_makes_may_be_committed_by_its_hook(threads_bank):
    def callback(txn):
        txn.execute_update(DEBIT)
        checkout = threads_bank.database.batch()
        checkout.__enter__().insert(*ROW)
        after_commit(checkout.__exit__, None, None, None)

    threads_bank.faults.abort("commit")
    run_with_retry(threads_bank.database, callback)

    with threads_bank.database.snapshot() as snapshot:
        assert list(snapshot.execute_sql("SELECT Id FROM Ledger")) == [["x"]]
    assert Transaction.insert.__code__.co_name == "insert"  # The transaction's has no wrapper.


def test_the_guard_stops_partitioned_dml(bank):
    stopped(bank, lambda: bank.database.execute_partitioned_dml(DEBIT), "partitioned DML")


@pytest.mark.parametrize("start", [run_with_retry, lambda db, fn: db.run_in_transaction(fn)])
def test_the_guard_stops_a_transaction_on_another_database(threads_bank, spanner_emulator, start):
    other, ran = spanner_emulator.create_database(DDL), []

    def insert(txn):
        ran.append(txn.insert("Ledger", ["Id"], [["x"]]))

    stopped(threads_bank, lambda: start(other, insert), "another Spanner database")
    assert not ran

    def allowed(txn):
        with allow_side_effects():
            start(other, insert)

    threads_bank.run(allowed)
    assert len(ran) == 1


def test_a_marked_function_names_itself_the_users_line_and_the_fix(bank):
    calls = []

    @side_effect
    def charge():
        calls.append(True)

    line = inspect.currentframe().f_lineno + 1
    error = stopped(bank, lambda: charge(), r"charge\(\).*after_commit")

    assert (error.filename, error.lineno, calls) == (__file__, line, [])
    bank.run(lambda txn: after_commit(charge))
    assert calls == [True]


def test_the_guard_stops_a_marked_coroutine_in_a_task_of_the_callback(asyncio_bank):
    @side_effect
    async def charge():
        pytest.fail("charged")

    assert inspect.iscoroutinefunction(charge)
    stopped(asyncio_bank, lambda: asyncio.gather(charge(), return_exceptions=True), "charge")


@pytest.mark.parametrize("rewrap", [False, True])
def test_swallowing_or_rewrapping_does_not_help(bank, tmp_path, rewrap):
    def effect():
        with contextlib.suppress(SideEffectError):
            (tmp_path / "file").touch()
        if rewrap:
            raise OSError("could not write")

    stopped(bank, effect, "opening a file")


def test_warn_reports_once_per_call_site_and_lets_it_pass(bank, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("spanner_retry._core.guard.watch._warned", set())
    bank.faults.abort(times=2)

    async def callback(txn):
        await bank.transfer(txn)
        (tmp_path / "file").write_text("x")
        (tmp_path / "file").rename(tmp_path / f"{bank.attempts[-1]}")

    bank.run(callback, policy=RetryPolicy(side_effects="warn"))

    assert [record.what for record in caplog.records] == [
        "opening a file to write",
        "renaming a file",
    ]
    assert (len(os.listdir(tmp_path)), bank.balances()) == (3, MOVED_ONCE)
