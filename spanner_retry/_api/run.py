"""The two entry points."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Set
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from .. import _client, _guard, _orm
from .._engine import databases, options
from .._engine.arguments import Callback
from .._engine.call import Call
from .._engine.context import current, nested_transaction, runs_on
from .._engine.seam import Fake
from .._engine.stand_ins import FakeCall, MockCall
from .._runtime import callables
from .._runtime.drivers import ASYNCIO, THREADED, Driver, discard
from ..errors import TransactionUsageError

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

    from .._keys.once import Claim

R = TypeVar("R")


def run_with_retry(
    database: Database | _orm.Orm | Fake, fn: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R:
    """Run `fn(txn, *args, **kwargs)` in a read-write transaction, and return its result.

    Replaces `database.run_in_transaction(fn, *args, **kwargs)`. It takes the client's options,
    plus `policy` and `contention_key`; every other argument goes to `fn`. Given a SQLAlchemy
    `sessionmaker` or `Engine`, or a Django connection, `fn` gets a session or a connection.

    Raises:
        RetriesExhausted: Out of time, attempts or budget. Nothing was committed.
        CommitOutcomeUnknown: A Commit got no definite answer.
        AfterCommitError: The transaction committed, and a hook raised.
    """
    return cast(R, run_in_this_thread(prepare(THREADED, database, fn, args, kwargs)))


@overload
async def run_with_retry_async(
    database: AsyncDatabase | Fake, fn: Callable[..., Awaitable[R]], /, *args: Any, **kwargs: Any
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDatabase | Fake, fn: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R: ...
async def run_with_retry_async(
    database: AsyncDatabase | Fake, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`run_with_retry` for a database of `AsyncClient`. Hooks may be sync or async."""
    call = prepare(ASYNCIO, database, fn, args, kwargs)
    try:
        await call.run()
    except BaseException as interruption:  # It arrived in this frame, outside `run`.
        await call.run(interruption)
    if call.outcome.error is not None:
        raise call.outcome.error
    return call.outcome.result


def run_in_this_thread(call: Call) -> Any:
    """No function is entered once the call has ended: an interruption there would get no note."""
    THREADED.expose(call.run())
    if call.outcome.error is not None:
        raise call.outcome.error
    return call.outcome.result


def new_call(
    driver: Driver,
    database: Any,
    binding: _orm.Binding | None,
    callback: Callback,
    settings: options.Options,
) -> Call:
    """`database` and `binding` are what `_orm.resolve` returned."""
    kind: type[Call] = Call
    if binding is not None:
        database, settings = binding.start_call(settings)
    if isinstance(database, Fake):
        kind = FakeCall
    elif isinstance(database, databases.Mocked):
        kind = MockCall
    if (current.get() and runs_on(database.name)) or (
        kind is Call and _client.in_plain_transaction(database)
    ):
        raise nested_transaction()
    _guard.check(_guard.OTHER_TRANSACTION)
    if binding is not None:
        callback.layers += (binding.around,)
    callback.layers += (_orm.CleanSlate(copy.copy(callback)).around,)
    return kind(driver, database, callback, settings)


def check_callback(fn: Callable[..., Any], driver: Driver) -> None:
    if not callable(fn):
        discard(fn)
        raise TransactionUsageError(
            f"The callback must be callable, not {type(fn).__name__}. "
            "Pass the function and then its arguments: run_with_retry(database, fn, x)."
        )
    if callables.is_plain_function(fn, may_await=driver.asynchronous):
        return
    if callables.is_generator_function(fn):
        raise TransactionUsageError(
            "A generator function cannot be a callback: its body would run after the commit. "
            "Return a list instead of yielding."
        )
    if not driver.asynchronous and callables.is_coroutine_function(fn):
        raise TransactionUsageError(
            "run_with_retry cannot await a coroutine function. "
            "Use run_with_retry_async, with a database of AsyncClient."
        )


def take_options(kwargs: dict[str, Any], names: Set[str], fn: Callable[..., Any]) -> dict[str, Any]:
    """Removes them from `kwargs`."""
    ours = {name: kwargs.pop(name) for name in names & kwargs.keys()}
    if ours and (clashes := ours.keys() & callables.keyword_parameters(fn)):
        raise TransactionUsageError(
            f"`{min(clashes)}` is both an option of the call and a parameter of "
            f"{callables.name_of(fn)}. Rename the parameter, or use @transactional, "
            "which keeps options and arguments apart."
        )
    return ours


def prepare(
    driver: Driver,
    database: Any,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    claim_key: Callable[[], Claim] | None = None,
) -> Call:
    check_callback(fn, driver)
    settings = options.parse(kwargs and take_options(kwargs, options.RESERVED, fn))
    layers = () if claim_key is None else (claim_key().around,)
    callback = Callback(fn, callables.name_of(fn), (), args, kwargs, layers)
    return new_call(driver, *_orm.resolve(database, driver), callback, settings)
