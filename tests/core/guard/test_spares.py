"""No false alarms, and good manners. Every server and file here is the test's own."""

import asyncio
import builtins
import gc
import importlib
import inspect
import io
import logging.handlers
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import textwrap
from unittest import mock

import google.auth.transport.requests
import google.oauth2.credentials
import grpc
import pytest
import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanner_retry import RetryPolicy, SideEffectError, after_commit, allow_side_effects

from ... import servers
from ...harness import MOVED_ONCE, SELECT, done, rows


def spared(bank, effect, **options):
    async def callback(txn):
        await bank.transfer(txn)
        return await done(effect())

    result = bank.run(callback, **options)
    assert bank.balances() == MOVED_ONCE
    return result


@pytest.fixture
def http():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def test_the_guard_spares_snapshot_reads(bank):
    async def read():
        if bank.is_async:
            async with bank.database.snapshot() as snapshot:
                return await rows(snapshot.execute_sql(SELECT))
        with bank.database.snapshot() as snapshot:
            return await rows(snapshot.execute_sql(SELECT))

    assert spared(bank, read) == [[100]]


def test_the_guard_spares_credential_refresh_but_not_the_request_that_it_signs(threads_bank, http):
    with servers.serve(servers.Http, reply=b'{"access_token": "fresh"}') as server:
        credentials = google.oauth2.credentials.Credentials(
            None, "refresh", token_uri=server.url, client_id="id", client_secret="secret"
        )
        transport = google.auth.transport.requests.Request(http)
        spared(threads_bank, lambda: credentials.refresh(transport))
        assert credentials.token == "fresh"

        signed = google.auth.transport.requests.AuthorizedSession(credentials)
        signed.trust_env = False
        with pytest.raises(SideEffectError):
            threads_bank.run(lambda txn: signed.post(server.url))
    assert len(server.received) == 1


def test_the_guard_spares_a_login_to_spanner_omni(unit):
    omni = pytest.importorskip("google.cloud.spanner_v1.omni.credentials")
    with servers.Grpc() as server:  # It is reached, and does not know how to log anyone in.
        credentials = omni.SpannerOmniCredentials(
            "user", "secret", server.host, use_plain_text=True
        )
        channel = grpc.intercept_channel(
            grpc.insecure_channel(server.host), credentials.create_auth_interceptor()
        )

        def callback(txn):
            with pytest.raises((grpc.RpcError, google.auth.exceptions.RefreshError)):
                channel.unary_unary("/google.spanner.v1.Spanner/ExecuteSql")(b"")

        unit.run(callback)
    assert ["Login" in method for method, _ in server.received] == [True]


def test_the_guard_spares_logging_with_rotation_and_syslog(bank, tmp_path):
    logger = logging.Logger("app")
    with socket.socket(type=socket.SOCK_DGRAM) as syslog:
        syslog.bind(("127.0.0.1", 0))
        logger.addHandler(logging.handlers.SysLogHandler(syslog.getsockname()))
        logger.addHandler(logging.handlers.RotatingFileHandler(tmp_path / "log", "a", 5, 2))
        spared(bank, lambda: [logger.error("a long line") for _ in range(3)])
        assert b"a long line" in syslog.recv(99)
    for handler in logger.handlers:
        handler.close()
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1", "log.2"]


def test_the_guard_spares_print_and_reading_files(bank, tmp_path, capsys):
    (tmp_path / "rate").write_text("7")
    spared(bank, lambda: print((tmp_path / "rate").read_text()))
    assert capsys.readouterr().out == "7\n"


def test_the_guard_spares_finalizers_of_unrelated_garbage(bank, tmp_path):
    garbage = [tempfile.TemporaryDirectory(dir=tmp_path)]
    garbage.append(garbage)  # So that only the collector frees it.
    gc.disable()
    del garbage
    try:
        with pytest.warns(ResourceWarning):
            spared(bank, gc.collect)
    finally:
        gc.enable()
    assert os.listdir(tmp_path) == []


def test_the_guard_spares_a_lazy_import(bank, tmp_path, monkeypatch):
    (tmp_path / "lazy_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)

    assert spared(bank, lambda: importlib.import_module("lazy_module").VALUE) == 7

    del sys.modules["lazy_module"]
    assert list(tmp_path.glob("__pycache__/*.pyc"))


def test_a_transaction_run_during_an_import_is_still_guarded(threads_bank, tmp_path, monkeypatch):
    (tmp_path / "eager_module.py").write_text("import sys; sys.start_transaction()")
    monkeypatch.syspath_prepend(tmp_path)
    start = lambda: threads_bank.run(lambda txn: (tmp_path / "file").touch())  # noqa: E731
    monkeypatch.setattr(sys, "start_transaction", start, raising=False)
    with pytest.raises(SideEffectError):
        importlib.import_module("eager_module")


def test_the_guard_spares_an_opentelemetry_exporter(bank, http):
    with servers.serve(servers.Http) as collector:
        provider = TracerProvider(shutdown_on_exit=False)
        exporter = OTLPSpanExporter(collector.url, session=http)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        spared(bank, lambda: provider.get_tracer("app").start_span("inside").end())
    assert len(collector.received) == 1


def test_the_guard_spares_the_event_loops_own_wake_ups(asyncio_bank):
    async def wake():
        loop = asyncio.get_running_loop()
        loop.call_soon_threadsafe(int)
        return await asyncio.to_thread(lambda: loop.call_soon_threadsafe(int) and "woken")

    assert spared(asyncio_bank, wake) == "woken"


def test_the_guard_spares_other_threads_and_tasks(bank, tmp_path):
    async def neighbour():
        await bank.until(lambda: bank.attempts)
        (tmp_path / "file").touch()

    async def callback(txn):
        await bank.transfer(txn)
        await bank.until((tmp_path / "file").exists)

    async def caller():
        await done(bank.call(callback))

    assert bank.together(caller, neighbour) == [None, None]


def test_the_guard_spares_hooks_allowed_blocks_and_off(bank, tmp_path):
    def callback(txn):
        after_commit((tmp_path / "hook").touch)
        with allow_side_effects():
            (tmp_path / "allowed").touch()

    bank.run(callback)
    bank.run(lambda txn: (tmp_path / "off").touch(), policy=RetryPolicy(side_effects="off"))
    assert sorted(os.listdir(tmp_path)) == ["allowed", "hook", "off"]


def test_the_guard_is_back_after_an_allowed_block(bank, tmp_path):
    def callback(txn):
        with allow_side_effects():
            pass
        (tmp_path / "file").touch()

    with pytest.raises(SideEffectError):
        bank.run(callback)


def test_wrapped_functions_behave_as_before(threads_bank, tmp_path):
    threads_bank.run(lambda txn: None)
    original = inspect.unwrap(os.unlink)

    class Holder:
        remove = os.unlink

    (tmp_path / "file").touch()
    Holder().remove(tmp_path / "file")

    assert os.unlink is not original
    assert os.unlink in os.supports_dir_fd
    assert builtins.open == io.open
    assert inspect.signature(os.unlink) == inspect.signature(original)
    assert pickle.loads(pickle.dumps(os.unlink)) == os.unlink
    with pytest.raises(FileNotFoundError):
        os.unlink(tmp_path / "file")
    with pytest.raises(TypeError, match="open"):
        threads_bank.run(lambda txn: open())  # noqa: SIM115


def test_the_guard_lives_beside_opentelemetrys_instrumentation(threads_bank, http):
    instrumentor = RequestsInstrumentor()
    instrumentor.instrument(tracer_provider=TracerProvider(shutdown_on_exit=False))
    try:
        with servers.serve(servers.Http) as server:
            with pytest.raises(SideEffectError):
                threads_bank.run(lambda txn: http.post(server.url))
            threads_bank.run(lambda txn: after_commit(http.post, server.url))
    finally:
        instrumentor.uninstrument()
    assert len(server.received) == 1


def test_the_guard_leaves_a_wrapper_above_its_own_in_place(threads_bank, tmp_path, monkeypatch):
    threads_bank.run(lambda txn: None)
    ours = os.rename

    def theirs(*args):
        return ours(*args)

    theirs.__wrapped__ = ours
    monkeypatch.setattr(os, "rename", theirs)
    with pytest.raises(SideEffectError):
        threads_bank.run(lambda txn: os.rename(tmp_path / "a", tmp_path / "b"))
    assert os.rename is theirs


def test_the_guard_comes_back_when_a_patch_has_undone_it(threads_bank, tmp_path):
    threads_bank.run(lambda txn: None)
    with mock.patch("os.rename", inspect.unwrap(os.rename)), pytest.raises(SideEffectError):
        threads_bank.run(lambda txn: os.rename(tmp_path / "a", tmp_path / "b"))


def test_a_mock_is_left_alone(threads_bank):
    with mock.patch("os.remove") as remove:
        threads_bank.run(lambda txn: os.remove("nothing real"))
    remove.assert_called_once()


def in_a_fresh_process(script):
    prelude = """
import builtins, os, socket, sys
hooks = []
sys.addaudithook(lambda event, args: event == "sys.addaudithook" and hooks.append(event))
before = builtins.open, os.remove, socket.socket.send
untouched = lambda: all(a is b for a, b in zip(before, (open, os.remove, socket.socket.send)))
from spanner_retry import *
from spanner_retry.testing import Emulator
emulator = Emulator().__enter__()
database = emulator.create_database()
select = lambda txn: list(txn.execute_sql("SELECT 1"))
"""
    code = prelude + textwrap.dedent(script) + "database.drop()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_nothing_is_installed_by_import_or_by_off_and_never_an_audit_hook(spanner_emulator):
    in_a_fresh_process(
        """
        run_with_retry(database, select, policy=RetryPolicy(side_effects="off"))
        assert untouched()
        run_with_retry(database, select)
        assert not untouched() and not hooks
        assert not {"httpx", "google.cloud.pubsub_v1", "pytest"} & set(sys.modules)
        """,
    )


def test_a_private_name_that_has_moved_costs_one_check_only(spanner_emulator):
    in_a_fresh_process(
        """
        import asyncio.sslproto, grpc._channel
        del grpc._channel._StreamStreamMultiCallable, asyncio.sslproto._SSLProtocolTransport.write
        assert run_with_retry(database, select) == [[1]]
        assert not untouched()
        """,
    )
