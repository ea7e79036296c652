"""Committing exactly once: idempotency keys, and finding out about an unknown commit.

Two things can make a sound transaction happen twice. A client can send its request again, and a
Commit can get no answer, so that nobody knows whether to repeat it. Both are solved by a row that
is written in the user's own commit, and so exists exactly if their work does.

For the first, that row holds a key, a fingerprint of the request and the result (`keys.py`). For
the second, it is a marker with a random id (`settling.py`). `http.py` builds an endpoint on top of
keys.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload
from uuid import UUID

from .._api import databases
from .._api.run import prepare, run_in_this_thread, runs_its_call, take_options
from .._core.call import Call
from .._core.overrides import Fake
from .._core.runtime.drivers import ASYNCIO, THREADED, Driver
from .._orm import Orm
from ..errors import KeyReused, TransactionUsageError
from . import _fingerprints as fingerprints
from . import _keys as keys
from ._settling import resolve_commit

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

__all__ = ["KeyReused", "resolve", "resolve_async", "run_once", "run_once_async"]

R = TypeVar("R")
Key = str | UUID | int


def run_once(
    database: Database | Orm | Fake,
    key: Key,
    fn: Callable[..., R],
    /,
    *args: Any,
    **kwargs: Any,
) -> R:
    """`run_with_retry`, unless a call with this key has committed: then return that one's result.

    It also takes `idempotency_retention`, for how long at least the key is kept (7 days), and
    `idempotency_fingerprint`, a value that stands for the request in place of `fn` and its
    arguments.

    Raises:
        KeyReused: The key was used for another request, which did commit.
    """
    return cast(R, run_in_this_thread(_prepare(THREADED, database, key, fn, args, kwargs)))


@overload
async def run_once_async(
    database: AsyncDatabase | Fake,
    key: Key,
    fn: Callable[..., Awaitable[R]],
    /,
    *args: Any,
    **kwargs: Any,
) -> R: ...
@overload
async def run_once_async(
    database: AsyncDatabase | Fake, key: Key, fn: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R: ...
@runs_its_call
async def run_once_async(
    database: AsyncDatabase | Fake, key: Key, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`run_once` for a database of `AsyncClient`."""
    return _prepare(ASYNCIO, database, key, fn, args, kwargs)


def resolve(database: Database | Orm, commit_id: str) -> datetime | None:
    """The timestamp of an unknown commit, or `None` once it can never commit. No hook runs.

    Raises:
        CommitOutcomeUnknown: The database is still out of reach. Ask again later.
        TransactionUsageError: The id is malformed, from another database, or expired.
    """
    found, _ = databases.resolve(database, THREADED)
    return cast(
        datetime | None,
        THREADED.run_or_return_awaitable(resolve_commit(THREADED, found, commit_id)),
    )


async def resolve_async(database: AsyncDatabase, commit_id: str) -> datetime | None:
    """`resolve` for a database of `AsyncClient`."""
    found, _ = databases.resolve(database, ASYNCIO)
    return await resolve_commit(ASYNCIO, found, commit_id)


def _prepare(
    driver: Driver,
    database: Any,
    key: Key,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Call:
    """Take out the options for a key, and put the call together with its claim."""
    ours = take_options(kwargs, {"idempotency_fingerprint", "idempotency_retention"}, fn)
    given = ours.get("idempotency_fingerprint")
    if callable(given):
        raise TransactionUsageError(
            "idempotency_fingerprint can be a function only on @transactional. Pass the value."
        )

    def request() -> fingerprints.Request:  # By now, the options have been taken out of `kwargs`.
        if given is not None:
            return fingerprints.of_value(given)
        return fingerprints.of_call(fn, (), args, kwargs)

    retention = keys.retention_of(ours.get("idempotency_retention"))
    claim = functools.partial(keys.Claim, key, request, retention, fn)
    return prepare(driver, database, fn, args, kwargs, claim)
