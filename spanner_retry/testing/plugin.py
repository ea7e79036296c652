"""The pytest plugin. It does nothing until one of its fixtures or flags is used."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import pytest
from google.api_core.exceptions import Aborted

from .._call.options import Options
from .._call.participant import Run
from .._call.seam import SEAM, PluginAbort
from ._emulator import HOST_VARIABLE, Emulator
from ._faults import FaultProxy

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database


_PROXY = pytest.StashKey[FaultProxy]()
_REPLAY_HELP = "abort every Spanner transaction once, just before its commit"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("spanner").addoption("--spanner-replay", action="store_true", help=_REPLAY_HELP)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"spanner_replay(enabled=True): {_REPLAY_HELP}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Run a test, with replay if that is on, and fail it if a fault has never fired."""
    __tracebackhide__ = True
    marker = item.get_closest_marker("spanner_replay")
    replay = item.config.getoption("--spanner-replay")
    if marker is not None:
        replay = marker.args[0] if marker.args else marker.kwargs.get("enabled", True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if replay:
            replay_transactions(monkeypatch)
        yield
    if _PROXY in item.stash:
        item.stash[_PROXY].assert_all_fired()


@pytest.fixture(scope="session")
def spanner_emulator() -> Iterator[Emulator]:
    """The emulator of this run, or of this xdist worker."""
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def spanner_ddl() -> str | Sequence[str]:
    """Override this with your schema: a list of statements, or a script."""
    return ()


@pytest.fixture
def spanner_dialect() -> Literal["googlesql", "postgresql"]:
    """Override this with "postgresql" if your schema is in that dialect."""
    return "googlesql"


@pytest.fixture
def spanner_faults(
    spanner_emulator: Emulator, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[FaultProxy]:
    """Injects faults between the emulator and this test's clients."""
    with FaultProxy(spanner_emulator.host) as proxy:
        monkeypatch.setenv(HOST_VARIABLE, proxy.host)  # For clients that your own code builds.
        request.node.stash[_PROXY] = proxy
        yield proxy
        del request.node.stash[_PROXY]


@pytest.fixture
def _spanner_fresh_database(
    spanner_emulator: Emulator,
    spanner_ddl: str | Sequence[str],
    spanner_dialect: Literal["googlesql", "postgresql"],
) -> Iterator[Database]:
    database = spanner_emulator.create_database(spanner_ddl, dialect=spanner_dialect)
    yield database
    database.drop()


@pytest.fixture
def spanner_database(
    spanner_emulator: Emulator, _spanner_fresh_database: Database, spanner_faults: FaultProxy
) -> Iterator[Database]:
    """A new database with the schema of `spanner_ddl`."""
    database = spanner_emulator.connect(_spanner_fresh_database, via=spanner_faults.host)
    yield database
    database.spanner_api.transport.close()


@pytest.fixture
def spanner_async_database(
    spanner_emulator: Emulator, _spanner_fresh_database: Database, spanner_faults: FaultProxy
) -> AsyncDatabase:
    """The database of `spanner_database`, on an `AsyncClient`."""
    return spanner_emulator.connect_async(_spanner_fresh_database, via=spanner_faults.host)


@pytest.fixture
def spanner_no_backoff(monkeypatch: pytest.MonkeyPatch) -> None:
    """Skips the sleeps between attempts. Resends still back off, or an outage would spin."""
    monkeypatch.setattr(SEAM, "skip_backoff", True)


@pytest.fixture
def spanner_hooks(monkeypatch: pytest.MonkeyPatch) -> list[functools.partial[Any]]:
    """Collects the hooks of committed attempts, as `functools.partial`s, and does not run them."""
    captured: list[functools.partial[Any]] = []
    monkeypatch.setattr(SEAM, "collect_hooks", captured.extend)
    return captured


# Aborting every transaction once, just before its commit, on any database.


def replay_transactions(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(SEAM, "rewrite_call", _replayed)
    for module, asynchronous in ("session", False), ("_async.session", True):
        session = import_module(f"google.cloud.spanner_v1.{module}").Session
        replayed = _replaying(session.run_in_transaction, asynchronous)
        monkeypatch.setattr(session, "run_in_transaction", replayed)


def _replayed(callback: Run, options: Options, asynchronous: bool) -> tuple[Run, Options]:
    policy = options.policy
    if policy.max_attempts == 1:  # Such a callback is never run twice.
        return callback, options
    # The replay is ours, so it must use up none of the test's own limits.
    attempts = policy.max_attempts and policy.max_attempts + 1
    policy = dataclasses.replace(policy, max_attempts=attempts, budget=None)
    callback = _aborted_once(callback, asynchronous, roll_back=False)
    return callback, dataclasses.replace(options, policy=policy)


def _replaying(run_in_transaction: Callable[..., Any], asynchronous: bool) -> Callable[..., Any]:
    """Wrap the client's own `run_in_transaction`, for code that still calls it."""

    def run(session: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("timeout_secs") != 0:  # That means one attempt.
            func = _aborted_once(func, asynchronous, roll_back=True)
            kwargs.setdefault("default_retry_delay", 0)
        return run_in_transaction(session, func, *args, **kwargs)

    return run


def _aborted_once(
    callback: Callable[..., Any], asynchronous: bool, *, roll_back: bool
) -> Callable[..., Any]:
    """Wrap a callback, so that its first run ends with an abort."""
    kind: Any = (
        Aborted if roll_back else PluginAbort
    )  # The client's own loops match the exact class.
    aborts = [kind("Aborted once, by spanner-replay", errors=[None])]

    def run(txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = callback(txn, *args, **kwargs)
        if aborts:
            if roll_back:
                txn.rollback()
            raise aborts.pop()
        return result

    async def run_async(txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = callback(txn, *args, **kwargs)
        if inspect.isawaitable(result):
            result = await result
        if aborts:
            if roll_back:
                await txn.rollback()
            raise aborts.pop()
        return result

    return run_async if asynchronous else run
