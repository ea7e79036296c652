import asyncio
import gc
import itertools
import signal

import pytest
from hypothesis import settings

from spanner_retry import schema
from spanner_retry._core.overrides import OVERRIDES
from spanner_retry.outbox import _registry as registry
from spanner_retry.testing import FakeDatabase

from .harness import DDL, MULTIPLEXED, POSTGRESQL_DDL, UNTOUCHED, Bank, Clock

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.

DRIVER_MATTERS = "tests/api/", "tests/core/client/", "tests/core/test_"

_tests_begun = itertools.count(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave asyncio to the long tests where a feature is written once for both drivers."""
    for item in items:
        is_second = hasattr(item, "callspec") and item.callspec.params.get("driver") == "asyncio"
        if is_second and not item.nodeid.startswith(DRIVER_MATTERS):
            item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    """A full collection stops every thread for half a second, which is all of a short deadline."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 10**9)


def pytest_runtest_logstart():
    if next(_tests_begun) % 25 == 0:
        gc.collect()


@pytest.fixture(autouse=True)
def _own_durable_names():
    yield
    registry.by_name.clear()


@pytest.fixture
def spanner_ddl(request, spanner_dialect):
    ours = schema.ddl(spanner_dialect) if request.node.get_closest_marker("with_tables") else []
    return [*(DDL if spanner_dialect == "googlesql" else POSTGRESQL_DDL), *ours]


@pytest.fixture(params=["threads", "asyncio"])
def driver(request):
    return request.param


@pytest.fixture(params=["multiplexed", pytest.param("pooled", marks=pytest.mark.long)])
def sessions(request, spanner_emulator, monkeypatch):
    for name in MULTIPLEXED:
        monkeypatch.setenv(name, str(request.param == "multiplexed"))
    return request.param


@pytest.fixture
def direct(spanner_emulator, spanner_database):
    database = spanner_emulator.connect(spanner_database)
    with database.batch() as batch:
        batch.insert("Accounts", ["Id", "Balance"], list(UNTOUCHED.items()))
    return database


@pytest.fixture
def threads_bank(spanner_database, direct, spanner_faults):
    return Bank(spanner_database, direct, spanner_faults, None)


@pytest.fixture
def loop_factory():
    return None


@pytest.fixture
def asyncio_bank(spanner_async_database, direct, spanner_faults, loop_factory):
    with asyncio.Runner(loop_factory=loop_factory) as loop:
        yield Bank(spanner_async_database, direct, spanner_faults, loop)


@pytest.fixture
def bank(driver, request, spanner_dialect):
    return request.getfixturevalue(f"{driver}_bank")


@pytest.fixture
def unit(driver):
    """A bank with no emulator behind it."""
    with asyncio.Runner() as loop:
        yield Bank(FakeDatabase(), None, None, loop if driver == "asyncio" else None)


@pytest.fixture
def clock(monkeypatch):
    """The engine's clock, which moves only when the test moves it."""
    monkeypatch.setattr(OVERRIDES, "clock", clock := Clock())
    return clock
