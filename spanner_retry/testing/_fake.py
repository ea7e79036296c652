"""A database for unit tests, with no Spanner behind it."""

from collections.abc import Generator
from typing import Any, Self
from unittest.mock import MagicMock

from .._core.overrides import Fake
from .._core.runtime import checks


class _AwaitableMock(MagicMock):
    """A mock whose methods' results can also be awaited, so that it suits both APIs."""

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self


class FakeDatabase(Fake):
    """Stands in for a database, in the sync and the async API. It runs no SQL.

    Each call runs its callback `aborts + 1` times, with the guard on and no sleeps, and then the
    last attempt's hooks. Idempotency keys are kept in memory, for as long as this object lives.

    Args:
        txn: What the callback gets, also kept as `.txn`. By default, a `MagicMock`.
        aborts: How many attempts of each call are aborted at their commit.

    Raises:
        TypeError: `aborts` is not an integer.
        ValueError: `aborts` is negative.

    Example:
        database = FakeDatabase(aborts=1)
        run_with_retry(database, transfer, amount=10)
        database.txn.execute_update.assert_called()
    """

    def __init__(self, txn: Any = None, *, aborts: int = 0) -> None:
        checks.count("aborts", aborts, minimum=0)
        super().__init__(_AwaitableMock(name="txn") if txn is None else txn, aborts)
