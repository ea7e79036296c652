"""The pytest plugin. It does nothing until one of its fixtures or flags is used."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from .._core.overrides import OVERRIDES
from ._emulator import Emulator
from ._faults import FaultProxy
from ._launch import HOST_VARIABLE
from ._replay import replay_transactions

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

    from .._stored.tables import Dialect

_PROXY = pytest.StashKey[FaultProxy]()
_REPLAY_HELP = "abort every Spanner transaction once, just before its commit"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("spanner").addoption("--spanner-replay", action="store_true", help=_REPLAY_HELP)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"spanner_replay(enabled=True): {_REPLAY_HELP}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Run a test, and fail it if a replay differed or a fault never fired."""
    __tracebackhide__ = True
    marker = item.get_closest_marker("spanner_replay")
    replay = item.config.getoption("--spanner-replay")
    if marker is not None:
        replay = marker.args[0] if marker.args else marker.kwargs.get("enabled", True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        differences = replay_transactions(monkeypatch) if replay else []
        try:
            yield
        finally:
            if differences:
                pytest.fail(differences[0], pytrace=False)
    if _PROXY in item.stash:
        item.stash[_PROXY].assert_all_fired()


@pytest.fixture(scope="session")
def spanner_emulator() -> Iterator[Emulator]:
    """Give the `Emulator` of this run, or of this xdist worker."""
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def spanner_ddl() -> str | Sequence[str]:
    """Give the schema of `spanner_database`. Override it with a list of statements, or a script.

    Example:
        @pytest.fixture
        def spanner_ddl():
            return Path("schema.sql").read_text()
    """
    return ()


@pytest.fixture
def spanner_dialect() -> Dialect:
    """Give the dialect of `spanner_database`. Override it with "postgresql" if you use that."""
    return "googlesql"


@pytest.fixture
def spanner_faults(
    spanner_emulator: Emulator, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[FaultProxy]:
    """Give the `FaultProxy` between the emulator and this test's clients.

    The test fails if it asks for a fault that never fires.

    Example:
        def test_a_retry(spanner_database, spanner_faults):
            spanner_faults.abort("commit")
            run_with_retry(spanner_database, transfer, amount=10)
    """
    with FaultProxy(spanner_emulator.host) as proxy:
        monkeypatch.setenv(HOST_VARIABLE, proxy.host)  # The test may build clients of its own.
        request.node.stash[_PROXY] = proxy
        yield proxy
        del request.node.stash[_PROXY]


@pytest.fixture
def _spanner_fresh_database(
    spanner_emulator: Emulator, spanner_ddl: str | Sequence[str], spanner_dialect: Dialect
) -> Iterator[Database]:
    database = spanner_emulator.create_database(spanner_ddl, dialect=spanner_dialect)
    yield database
    database.drop()


@pytest.fixture
def spanner_database(
    spanner_emulator: Emulator, _spanner_fresh_database: Database, spanner_faults: FaultProxy
) -> Iterator[Database]:
    """Give a new database with the schema of `spanner_ddl`, behind `spanner_faults`.

    Example:
        def test_transfer(spanner_database):
            run_with_retry(spanner_database, transfer, amount=10)
    """
    database = spanner_emulator.connect(_spanner_fresh_database, via=spanner_faults.host)
    yield database
    database.spanner_api.transport.close()


@pytest.fixture
def spanner_async_database(
    spanner_emulator: Emulator, _spanner_fresh_database: Database, spanner_faults: FaultProxy
) -> AsyncDatabase:
    """Give the database of `spanner_database`, on an `AsyncClient`."""
    return spanner_emulator.connect_async(_spanner_fresh_database, via=spanner_faults.host)


@pytest.fixture
def spanner_no_backoff(monkeypatch: pytest.MonkeyPatch) -> None:
    """Skip the sleeps between attempts. Resends still back off, or an outage would spin."""
    monkeypatch.setattr(OVERRIDES, "skip_backoff", True)


@pytest.fixture
def spanner_hooks(monkeypatch: pytest.MonkeyPatch) -> list[functools.partial[Any]]:
    """Collect the hooks of committed attempts, as `functools.partial`s, and do not run them.

    Example:
        def test_a_receipt_is_queued(spanner_database, spanner_hooks):
            run_with_retry(spanner_database, transfer, amount=10)
            assert [hook.func for hook in spanner_hooks] == [send_receipt]
    """
    captured: list[functools.partial[Any]] = []
    monkeypatch.setattr(OVERRIDES, "collect_hooks", captured.extend)
    return captured
