"""A database for unit tests, with no Spanner behind it."""

from collections.abc import Generator
from typing import Any, Self
from unittest.mock import MagicMock

from .._core.overrides import Fake
from .._core.runtime import checks


class _AwaitableMock(MagicMock):
    """What its methods return can be used as it is, or awaited, so it suits both APIs."""

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self


class FakeDatabase(Fake):
    """Takes the place of a database, in the sync and the async API. It runs no SQL.

    Each call runs its callback `aborts + 1` times, with the guard on and no sleeps, and then the
    last attempt's hooks. Idempotency keys are kept in memory, for as long as this object lives.

    Args:
        txn: What the callback gets, also kept as `.txn`. By default, a `MagicMock`.
        aborts: How many attempts of each call are aborted at their commit.
    """

    def __init__(self, txn: Any = None, *, aborts: int = 0) -> None:
        super().__init__(
            _AwaitableMock(name="txn") if txn is None else txn,
            checks.count("aborts", aborts, minimum=0),
        )
