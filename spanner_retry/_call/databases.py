"""What was passed as a database: a real one, a stand-in for tests, or a proxy for either."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _client
from .._runtime import callables
from .._runtime.drivers import Driver
from ..errors import TransactionUsageError
from .options import READ_OPTIONS
from .seam import Fake


@dataclass(frozen=True)
class Mocked:
    """A database with a mock for `run_in_transaction`, or for `snapshot` in a read-only call."""

    name: str
    run_in_transaction: Any
    observability_options = None


def resolve(value: Any, driver: Driver, *, to_read: bool = False) -> Any:
    """A database of the client that suits `driver`, a `Fake`, or a `Mocked`."""
    run = getattr(value, "run_in_transaction", None)
    method = getattr(value, "snapshot", None) if to_read else run
    if callables.is_mock(method):
        name = getattr(value, "name", None)
        name = name if isinstance(name, str) else f"mock-{id(method if run is None else run):x}"
        return Mocked(name, _in_a_snapshot(method, driver) if to_read else run)
    if run is None and isinstance(fake := getattr(value, "_fake_database", None), Fake):
        return fake
    database = _client.database_behind(value, asynchronous=driver.asynchronous)
    if database is not None:
        name = "snapshot" if to_read else "run_in_transaction"
        if _client.is_patched(database, name):
            raise TransactionUsageError(
                f"A plain function has been patched over {name}. We do not call that method, so "
                "the real database would be used. Nothing was sent. In a test, patch it with "
                "mock.Mock(side_effect=fn), or pass a FakeDatabase. Give an instrumentation's "
                "wrapper functools.wraps."
            )
        return database
    if _client.database_behind(value, asynchronous=not driver.asynchronous) is None:
        raise TransactionUsageError(
            f"Expected a Spanner Database, not {type(value).__name__}. Pass the result of "
            "instance.database(...), which must be awaited on an AsyncClient, or a SQLAlchemy "
            "sessionmaker or Engine, or a Django connection. In a unit test, pass "
            "spanner_retry.testing.FakeDatabase() or a mock."
        )
    raise TransactionUsageError(
        "This database is of the synchronous Client, and would block the event loop. "
        "Use a database of AsyncClient, or run_with_retry or read_with_retry with a plain function."
        if driver.asynchronous
        else "This database is of AsyncClient. Use run_with_retry_async or read_with_retry_async, "
        "with an async def."
    )


def _in_a_snapshot(snapshot: Any, driver: Driver) -> Callable[..., Any]:
    """Like `run_in_transaction`, over the `with` block that a user would have written."""

    def enter(options: dict[str, Any]) -> Any:
        return snapshot(multi_use=True, **{k: v for k, v in options.items() if k in READ_OPTIONS})

    def run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with enter(kwargs) as entered:
            return fn(entered, *args, **kwargs)

    async def run_async(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        block = enter(kwargs)
        async with await block if inspect.iscoroutine(block) else block as entered:
            result = fn(entered, *args, **kwargs)
            return await result if inspect.iscoroutine(result) else result

    return run_async if driver.asynchronous else run


def is_factory(value: Any) -> bool:
    """Whether `value` is to be called for a database. Mocks and proxies are callable too."""
    if not callable(value):
        return False
    if callables.is_mock_object(value):
        return value.side_effect is not None or not callables.is_mock_object(value.return_value)
    return not (hasattr(value, "run_in_transaction") or hasattr(value, "_fake_database"))
