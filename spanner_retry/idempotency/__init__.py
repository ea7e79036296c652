"""Committing exactly once: idempotency keys, and finding out about an unknown commit.

Two things can make a sound transaction happen twice. A client can send its request again, and a
Commit can get no answer, so that nobody knows whether to repeat it. Both are solved by a row that
is written in the user's own commit, and so exists exactly if their work does.

For the first, that row holds a key, a fingerprint of the request and the result (`_keys.py`). For
the second, it is a marker with a random id (`_settling.py`). The endpoints are built on keys.
"""

# When mypy compares overloads, it misjudges both a ParamSpec and a TypeVarTuple. It checks calls
# rightly, as tests/api/typing_cases.py shows.
# mypy: disable-error-code="overload-cannot-match, misc"

from __future__ import annotations

import functools
from datetime import datetime
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from .._api import databases
from .._api.run import prepare, run_in_this_thread, runs_its_call, take_options
from .._api.typed import A, Later, P, Policy, R, Takes, TakesAny, TakesEach, TakesFirst, Ts, V
from .._core.call import Call
from .._core.options import Callback
from .._core.runtime.drivers import ASYNCIO, THREADED, Driver, run_to_end
from ..errors import KeyReused, TransactionUsageError
from . import _fingerprints as fingerprints
from . import _keys as keys
from ._settling import resolve_commit

if TYPE_CHECKING:
    from .._api.typed import AsyncDb, Db, Key, KeyOptions

__all__ = ["KeyReused", "resolve", "resolve_async", "run_once", "run_once_async"]


@overload
def run_once(
    database: Db, key: Key, fn: Takes[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> R: ...
@overload
def run_once(
    database: Db, key: Key, fn: TakesEach[*Ts, R], /, *args: *Ts, **options: Unpack[KeyOptions]
) -> R: ...
@overload
def run_once(database: Db, key: Key, fn: TakesAny[R], /, *, policy: Policy, **kwargs: Any) -> R: ...
@overload
def run_once(
    database: Db, key: Key, fn: TakesFirst[A, R], a: A, /, *args: Any, policy: Policy, **kwargs: Any
) -> R: ...
def run_once(database: Db, key: Key, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `fn` as `run_with_retry` does, or return the result of an earlier call with this key.

    Args:
        database: What `run_with_retry` takes. It needs the tables of `spanner_retry.schema`.
        key: What identifies the request, such as a client's `Idempotency-Key`.
        fn: The transaction's work. Its result is stored in the same commit.
        args: More arguments for `fn`.
        kwargs: The options of `run_with_retry`, and two more. `idempotency_retention` is for how
            long at least the key is kept, 7 days by default. `idempotency_fingerprint` is a value
            that stands for the request in place of `fn` and its arguments.

    Raises:
        KeyReused: The key was used for another request, which did commit.
        TransactionUsageError: The request cannot be compared, or the result cannot be stored.
        RetriesExhausted: The call ran out of time, attempts or budget. Nothing was committed.

    Example:
        receipt = run_once(database, request_id, pay, "alice", 10)
    """
    return run_in_this_thread(_prepare(THREADED, database, key, Callback(fn, args, kwargs)))


@overload
async def run_once_async(
    database: AsyncDb, key: Key, fn: Takes[P, Later[R]], /, *args: P.args, **kwargs: P.kwargs
) -> R: ...
@overload
async def run_once_async(
    database: AsyncDb,
    key: Key,
    fn: TakesEach[*Ts, Later[R]],
    /,
    *args: *Ts,
    **options: Unpack[KeyOptions],
) -> R: ...
@overload
async def run_once_async(
    database: AsyncDb, key: Key, fn: TakesAny[Later[R]], /, *, policy: Policy, **kwargs: Any
) -> R: ...
@overload
async def run_once_async(
    database: AsyncDb,
    key: Key,
    fn: TakesFirst[A, Later[R]],
    a: A,
    /,
    *args: Any,
    policy: Policy,
    **kwargs: Any,
) -> R: ...
@overload
async def run_once_async(
    database: AsyncDb, key: Key, fn: TakesEach[*Ts, V], /, *args: *Ts, **options: Unpack[KeyOptions]
) -> V: ...
@runs_its_call
async def run_once_async(database: AsyncDb, key: Key, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Await `fn` as `run_with_retry_async` does, or return the result of an earlier call.

    Args:
        database: A database of the client's `AsyncClient`.
        key: What identifies the request.
        fn: The transaction's work. Its result is stored in the same commit.
        args: More arguments for `fn`.
        kwargs: The options of `run_once`. Every other keyword goes to `fn`.

    Raises:
        KeyReused: The key was used for another request, which did commit.
        TransactionUsageError: The request cannot be compared, or the result cannot be stored.
        RetriesExhausted: The call ran out of time, attempts or budget. Nothing was committed.

    Example:
        receipt = await run_once_async(database, request_id, pay, "alice", 10)
    """
    return _prepare(ASYNCIO, database, key, Callback(fn, args, kwargs))


def resolve(database: Db, commit_id: str) -> datetime | None:
    """Find out whether a Commit that got no answer has committed. No hook runs.

    Args:
        database: The database of the call that raised `CommitOutcomeUnknown`.
        commit_id: That error's `commit_id`, which it has under `RetryPolicy(settle_commits=True)`.

    Returns:
        The commit's timestamp, or `None` if it has not committed and now never can.

    Raises:
        CommitOutcomeUnknown: The database is still out of reach. Ask again later.
        TransactionUsageError: The id is malformed, from another database, or expired.

    Example:
        has_committed = resolve(database, error.commit_id) is not None
    """
    found, _ = databases.resolve(database, THREADED)
    return cast(datetime | None, run_to_end(resolve_commit(THREADED, found, commit_id)))


async def resolve_async(database: AsyncDb, commit_id: str) -> datetime | None:
    """Find out whether a Commit that got no answer has committed, as `resolve` does.

    Args:
        database: A database of the client's `AsyncClient`.
        commit_id: The `commit_id` of a `CommitOutcomeUnknown`.

    Raises:
        CommitOutcomeUnknown: The database is still out of reach. Ask again later.
        TransactionUsageError: The id is malformed, from another database, or expired.

    Example:
        has_committed = await resolve_async(database, error.commit_id) is not None
    """
    found, _ = databases.resolve(database, ASYNCIO)
    return await resolve_commit(ASYNCIO, found, commit_id)


def _prepare(driver: Driver, database: Any, key: Key, call: Callback) -> Call:
    """Take out the options for a key, and put the call together with its claim."""
    ours = take_options(call, {"idempotency_fingerprint", "idempotency_retention"})
    given = ours.get("idempotency_fingerprint")
    if callable(given):
        raise TransactionUsageError(
            "idempotency_fingerprint can be a function only on @transactional. Pass the value."
        )

    def request() -> fingerprints.Request:  # By now, the options have been taken out of `call`.
        return fingerprints.of_call(call) if given is None else fingerprints.of_value(given)

    retention = keys.retention_of(ours.get("idempotency_retention"))
    claim = functools.partial(keys.Claim, key, request, retention, call.given)
    return prepare(driver, database, call, claim)
