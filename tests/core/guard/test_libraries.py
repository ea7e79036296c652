"""The guard beside real libraries. Every server and file here is the test's own."""

import importlib
import inspect
import os
import re
import smtplib
import socket
import subprocess
import sys
import tempfile
import textwrap
import types
import urllib.request
import uuid
from unittest import mock

import aiohttp
import celery
import datadog
import httpx
import prometheus_client
import pytest
import redis.asyncio
import requests
import responses
import respx
import sqlalchemy.orm
import statsd
import vcr
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

from spanner_retry import RetryPolicy, SideEffectError, after_commit, run_with_retry, side_effect
from spanner_retry.testing import FakeDatabase

from ... import servers
from ...harness import DEBIT, Bank, done

only_threads = pytest.mark.parametrize("driver", ["threads"])


def run(bank, effect, **settings):
    async def callback(txn):
        return await done(effect())

    return bank.run(callback, policy=RetryPolicy(**settings))


def stopped(bank, effect, **settings):
    with pytest.raises(SideEffectError) as caught:
        run(bank, effect, **settings)
    return caught.value


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    with servers.serve(servers.Http) as server:
        yield server


@pytest.fixture
def udp():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(5)
        yield server


def in_a_fresh_process(script, *arguments, **environment):
    prelude = """
import asyncio, sys
import pytest
from spanner_retry import *
from spanner_retry.testing import FakeDatabase
def guarded(effect):
    run_with_retry(FakeDatabase(), lambda txn: effect())
    asyncio.run(run_with_retry_async(FakeDatabase(), lambda txn: effect()))
"""
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# Observability


def statsd_client(library, address):
    if library == "statsd":
        client = statsd.StatsClient(*address)
        return client.incr, client.timer
    client = datadog.DogStatsd(*address, disable_telemetry=True, origin_detection_enabled=False)
    return client.increment, client.timed


@pytest.mark.parametrize("library", ["statsd", "datadog"])
def test_metrics_are_let_through(bank, udp, library):
    count, timed = statsd_client(library, udp.getsockname())
    run(bank, timed("time")(lambda: count("payments")))
    assert [udp.recv(99).split(b":")[0] for _ in range(2)] == [b"payments", b"time"]


@pytest.mark.parametrize("library", ["statsd", "datadog", "prometheus"])
@pytest.mark.parametrize("timed_function", ["the user's", "another library's"])
def test_an_effect_in_a_function_that_a_metrics_library_calls_is_stopped(
    unit, udp, web, library, timed_function
):
    if library == "prometheus":
        timer = prometheus_client.Summary("time", "", registry=None).time()
    else:
        timer = statsd_client(library, udp.getsockname())[1]("time")
    function = requests.post if timed_function != "the user's" else lambda url: requests.post(url)
    stopped(unit, lambda: timer(function)(web.url))
    assert web.received == []


def test_an_effect_in_a_gauges_function_is_stopped(unit, tmp_path):
    gauge = prometheus_client.Gauge("size", "", registry=None)
    gauge.set_function(lambda: (tmp_path / "file").touch() or 1)
    stopped(unit, gauge.collect)


def test_prometheus_may_create_its_files_in_a_cold_worker(tmp_path):
    in_a_fresh_process(
        """
        from prometheus_client import Counter
        guarded(lambda: Counter("payments", "", ["kind"], registry=None).labels("card").inc())
        """,
        PROMETHEUS_MULTIPROC_DIR=str(tmp_path),
    )
    assert [path.name.split("_")[0] for path in tmp_path.iterdir()] == ["counter"]


@pytest.mark.long
def test_sentry_reports_but_its_instrumentation_hides_nothing(web, tmp_path):
    in_a_fresh_process(
        """
        import os, subprocess, urllib.request, httpx, sentry_sdk
        from sentry_sdk.transport import HttpTransport
        url, path = sys.argv[1:]

        def before_send(event, hint):
            if event.get("message") == "writes":
                open(path, "w")
            return event

        sentry_sdk.init(url.replace("://", "://key@") + "/1", before_send=before_send)
        transport = sentry_sdk.get_client().transport
        transport._worker.submit = lambda send: send() or True  # As when there is no thread.
        guarded(lambda: sentry_sdk.capture_message("reported"))
        for effect in [
            lambda: urllib.request.urlopen(url + "/charge", b""),
            lambda: httpx.post(url + "/charge"),
            lambda: subprocess.run(["touch", path]),
            lambda: sentry_sdk.trace(os.system)("touch " + path),
            lambda: sentry_sdk.capture_message("writes"),
        ]:
            with pytest.raises(SideEffectError):
                guarded(effect)
        """,
        web.url,
        str(tmp_path / "file"),
    )
    assert {path for path, _ in web.received} == {"/api/1/envelope/"}
    assert not list(tmp_path.iterdir())


def test_the_standard_librarys_probing_is_let_through_in_a_cold_process():
    in_a_fresh_process(
        """
        import ctypes.util, platform, tempfile, uuid
        uuid._generate_time_safe, uuid._GETTERS = None, [uuid._ip_getnode]  # It runs `ip link`.
        for probe in tempfile.gettempdir, platform.platform, platform.architecture, uuid.uuid1:
            guarded(probe)
        guarded(lambda: ctypes.util.find_library("c"))
        """
    )


def test_temporary_files_that_have_no_name_are_let_through(unit, tmp_path):
    run(unit, lambda: tempfile.TemporaryFile(dir=tmp_path).close())
    with tempfile.SpooledTemporaryFile(1, dir=tmp_path) as spooled:
        run(unit, lambda: spooled.write(b"more than it holds in memory"))


# allow_modules


@pytest.fixture
def cache(unit):
    with servers.serve(servers.Redis) as server:
        kind = redis.asyncio.Redis if unit.is_async else redis.Redis
        host, port = server.server_address
        client = kind(host=host, port=port, socket_timeout=5, protocol=2)
        yield client
        unit.finish(client.aclose() if unit.is_async else client.close())


@pytest.fixture
def myapp(tmp_path, monkeypatch):
    (package := tmp_path / "myapp").mkdir()
    (package / "__init__.py").touch()
    (package / "files.py").write_text("def touch(path): path.touch()")
    (package / "cache.py").write_text(
        "from . import files\n"
        "def call(fn, *args): return fn(*args)\n"
        "async def wait(fn, *args): return await fn(*args)\n"
        "def touch(path): files.touch(path)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("myapp.cache")
    for name in "myapp", "myapp.cache", "myapp.files":
        del sys.modules[name]


@pytest.mark.long
def test_a_library_is_not_suggested_but_can_be_allowed(unit, cache):
    error = stopped(unit, lambda: cache.get("rate"))
    assert '"redis' not in str(error)
    stopped(unit, lambda: cache.get("rate"), allow_modules=("red", "redistribute", "redis.x"))
    for names in "redis", ("myapp", "redis"), [" redis "], {"redis.*"}:
        assert run(unit, lambda: cache.get("rate"), allow_modules=names) == b"OK"


def test_a_module_of_the_users_is_allowed_with_what_it_calls(unit, cache, myapp, tmp_path):
    through = myapp.wait if unit.is_async else myapp.call
    assert run(unit, lambda: through(cache.get, "k"), allow_modules="myapp.cache") == b"OK"
    run(unit, lambda: myapp.touch(tmp_path / "allowed"), allow_modules="myapp.cache")

    assert '"myapp.files"' in str(stopped(unit, lambda: myapp.touch(tmp_path / "file")))
    stopped(unit, lambda: myapp.touch(tmp_path / "file"), allow_modules="myapp.cach")
    calls_back = lambda: myapp.call(lambda: (tmp_path / "file").touch())  # noqa: E731
    stopped(unit, calls_back, allow_modules="myapp.cache")


def test_a_marked_function_or_a_spanner_write_is_stopped_in_an_allowed_module(bank, myapp):
    async def batch():
        checkout = bank.database.batch()
        (await done(checkout.__aenter__() if bank.is_async else checkout.__enter__())).insert(
            "Ledger", ["Id"], [["x"]]
        )
        await done((checkout.__aexit__ if bank.is_async else checkout.__exit__)(None, None, None))

    other = Bank(FakeDatabase(), None, None, bank.loop)
    for effect in [
        lambda: myapp.call(side_effect(print)),
        lambda: myapp.call(bank.database.execute_partitioned_dml, DEBIT),
        lambda: myapp.call(other.call, print),
        batch,
    ]:
        error = stopped(bank, effect, allow_modules=("myapp", "google", "grpc", "tests"))
        assert "after_commit" in str(error)
        assert "allow_" not in str(error)
    assert "through the callback's transaction" in str(error)


def test_the_blame_is_on_the_users_line_and_not_on_generated_code(unit, tmp_path):
    engine = sqlalchemy.create_engine("sqlite://", creator=(tmp_path / "file").touch)
    session = sqlalchemy.orm.Session(engine)
    line = inspect.currentframe().f_lineno + 1
    error = stopped(unit, lambda: session.connection())
    assert (error.filename, error.lineno) == (__file__, line)


# Test tools that use no socket


def test_a_request_is_stopped_under_responses(unit, web):
    with responses.RequestsMock() as mocked:
        mocked.post(web.url)
        stopped(unit, lambda: requests.post(web.url))
        assert len(mocked.calls) == 0
        run(unit, lambda: after_commit(requests.post, web.url))
        run(unit, lambda: requests.post(web.url), allow_modules="requests")
        assert len(mocked.calls) == 2
    assert requests.post(web.url).ok
    assert len(web.received) == 1


@pytest.mark.parametrize("using", ["httpcore", "httpx"])
def test_a_request_is_stopped_under_respx(unit, web, using):
    client = (httpx.AsyncClient if unit.is_async else httpx.Client)()
    with respx.mock(using=using) as mocked:
        route = mocked.post(web.url)
        stopped(unit, lambda: client.post(web.url))
        run(unit, lambda: after_commit(client.post, web.url))
    assert (route.call_count, web.received) == (1, [])


def test_httpx_transports_that_stay_in_the_process_are_let_through(unit):
    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return [b""]

    async def asgi(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    if unit.is_async:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(asgi))
    else:
        client = httpx.Client(transport=httpx.WSGITransport(wsgi))
    assert run(unit, lambda: client.get("http://127.0.0.1/")).status_code == 200


@only_threads
def test_an_instrumentation_of_httpx_can_still_be_removed(unit, web, monkeypatch):
    monkeypatch.setattr(
        httpx.HTTPTransport, "handle_request", inspect.unwrap(httpx.HTTPTransport.handle_request)
    )
    HTTPXClientInstrumentor().instrument()
    with respx.mock(assert_all_called=False) as mocked:
        mocked.post(web.url)
        stopped(unit, lambda: httpx.post(web.url))
    HTTPXClientInstrumentor().uninstrument()
    ours = vars(httpx.HTTPTransport)["handle_request"]
    assert type(ours) is type(ours.__wrapped__) is types.FunctionType


@pytest.mark.parametrize(
    ("driver", "library"), [("threads", "requests"), ("threads", "httpx"), ("asyncio", "aiohttp")]
)
def test_a_request_is_stopped_under_vcrpy(unit, web, tmp_path, library):
    async def post_async():
        async with aiohttp.ClientSession() as session, session.post(web.url):
            pass

    post = post_async if unit.is_async else lambda: sys.modules[library].post(web.url)
    for _ in "recording", "replaying":
        with vcr.use_cassette(str(tmp_path / "cassette.yaml")):
            stopped(unit, post)
            run(unit, lambda: after_commit(post))
    assert len(web.received) == 1


def test_smtplib_is_stopped_with_its_connection_mocked(unit):
    with mock.patch.multiple(smtplib.SMTP, connect=mock.DEFAULT, ehlo=mock.DEFAULT):
        mail = smtplib.SMTP(local_hostname="localhost")
        stopped(unit, lambda: mail.sendmail("a@example.test", "b@example.test", "Receipt"))


@pytest.mark.parametrize("eager", [False, True])
def test_sending_a_celery_task_is_stopped(unit, eager):
    app = celery.Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    app.conf.task_always_eager, ran = eager, []
    app.conf.task_default_queue = own = uuid.uuid4().hex  # The broker is the whole process's.

    @app.task(name="receipt", shared=False)
    def task(to):
        ran.append(to)

    for send in [
        lambda: task.delay("bob"),
        lambda: task.apply_async(["bob"]),
        lambda: task.s("bob").delay(),
        lambda: celery.group(task.s("bob"), task.s("ann"))(),
        lambda: (task.si("bob") | task.si("ann"))(),
        lambda: app.send_task("receipt", ["bob"]),
    ]:
        assert "Celery" in stopped(unit, send).what
    run(unit, lambda: after_commit(task.delay, "bob"))
    run(unit, lambda: task.apply_async(["ann"]), allow_modules="celery")

    with app.connection() as broker, broker.SimpleQueue(own) as queue:
        assert (ran, queue.clear()) == ((["bob", "ann"], 0) if eager else ([], 2))


def test_no_guarded_library_is_imported_and_the_fake_needs_no_extra():
    code = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "testcontainers"]))
from spanner_retry import run_with_retry
from spanner_retry.testing import FakeDatabase
before = set(sys.modules)
run_with_retry(FakeDatabase(), lambda txn: None)
assert not {"requests", "httpx", "aiohttp", "smtplib", "celery"} & (set(sys.modules) - before)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@only_threads
@pytest.mark.parametrize("post", [httpx.post, requests.post, urllib.request.urlopen])
def test_the_advice_for_a_request_names_the_users_helper_and_no_library(unit, web, myapp, post):
    with pytest.raises(SideEffectError) as caught:
        run_with_retry(FakeDatabase(), lambda txn: post(web.url))
    assert "allow_modules" not in str(caught.value)
    error = stopped(unit, lambda: myapp.call(post, web.url))
    assert re.findall(r'allow_modules=\("(.*)",', str(error)) == ["myapp.cache"]
    stopped(unit, lambda: post(web.url), allow_modules="myapp.cache")
    assert web.received == []


def test_the_advice_for_a_celery_task_is_only_to_queue_it(unit, myapp):
    app = celery.Celery(broker="memory://", set_as_current=False)

    @app.task
    def task():
        pass

    assert "allow_modules" not in str(stopped(unit, lambda: myapp.call(task.delay)))
