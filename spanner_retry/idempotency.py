"""Committing exactly once: idempotency keys, and finding out about an unknown commit."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload
from uuid import UUID

from . import _orm
from ._api.run import prepare, run_in_this_thread, take_options
from ._engine.call import Call
from ._engine.resolving import resolve_commit
from ._engine.seam import Fake
from ._keys import fingerprints, once
from ._runtime.drivers import ASYNCIO, THREADED, Driver
from .errors import KeyReused, TransactionUsageError

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

__all__ = ["KeyReused", "resolve", "resolve_async", "run_once", "run_once_async"]

R = TypeVar("R")
Key = str | UUID | int


def run_once(
    database: Database | _orm.Orm | Fake,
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
async def run_once_async(
    database: AsyncDatabase | Fake, key: Key, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`run_once` for a database of `AsyncClient`."""
    call = _prepare(ASYNCIO, database, key, fn, args, kwargs)
    try:
        await call.run()
    except BaseException as interruption:  # It arrived in this frame, outside `run`.
        await call.run(interruption)
    if call.outcome.error is not None:
        raise call.outcome.error
    return call.outcome.result


def resolve(database: Database | _orm.Orm, commit_id: str) -> datetime | None:
    """The timestamp of an unknown commit, or `None` once it can never commit. No hook runs.

    Raises:
        CommitOutcomeUnknown: The database is still out of reach. Ask again later.
        TransactionUsageError: The id is malformed, from another database, or expired.
    """
    found, _ = _orm.resolve(database, THREADED)
    return cast(datetime | None, THREADED.expose(resolve_commit(THREADED, found, commit_id)))


async def resolve_async(database: AsyncDatabase, commit_id: str) -> datetime | None:
    """`resolve` for a database of `AsyncClient`."""
    found, _ = _orm.resolve(database, ASYNCIO)
    return await resolve_commit(ASYNCIO, found, commit_id)


def _prepare(
    driver: Driver,
    database: Any,
    key: Key,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Call:
    ours = take_options(kwargs, {"idempotency_fingerprint", "idempotency_retention"}, fn)
    if callable(given := ours.get("idempotency_fingerprint")):
        raise TransactionUsageError(
            "idempotency_fingerprint can be a function only on @transactional. Pass the value."
        )

    def fingerprint() -> str:  # By now, the options have been taken out of `kwargs`.
        if given is not None:
            return fingerprints.of_value(given)
        return fingerprints.of_call(fn, (), args, kwargs)

    retention = once.retention_of(ours.get("idempotency_retention"))
    return prepare(
        driver, database, fn, args, kwargs, lambda: once.claim(key, fingerprint, retention)
    )
