"""The entry points, and putting a call together."""

# When mypy compares overloads, it misjudges both a ParamSpec and a TypeVarTuple. It checks calls
# rightly, as tests/api/typing_cases.py shows.
# mypy: disable-error-code="overload-cannot-match, misc"

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, overload

from .._core import guard, options
from .._core.call import Call
from .._core.children import is_apart
from .._core.client.classes import in_plain_transaction
from .._core.context import current, nested_transaction, runs_on
from .._core.options import Callback, Options
from .._core.overrides import Fake, Mocked
from .._core.participant import Participant
from .._core.runtime import callables
from .._core.runtime.drivers import ASYNCIO, THREADED, Driver, discard
from .._core.telemetry.report import SilentTelemetry, Telemetry
from .._rerun import Reruns
from ..errors import TransactionUsageError
from .admission import BudgetDeposit, HealthGate
from .contention import QueueEntry
from .databases import Target, resolve
from .typed import A, HotKey, Later, P, Policy, R, Takes, TakesAny, TakesEach, TakesFirst, Ts, V

if TYPE_CHECKING:
    from ..idempotency._keys import Claim
    from .typed import AsyncDb, Db, ReadOptions, WriteOptions


class Joined(NamedTuple):
    """What a function returned that ran as a part of its caller's transaction."""

    result: Any


def runs_its_call(
    prepare_call: Callable[P, Awaitable[Call | Joined]],
) -> Callable[P, Coroutine[Any, Any, Any]]:
    """Turn a function that prepares a `Call` into an async entry point, which also runs it.

    It is a decorator so that no frame of ours stands between the `try` and the caller.
    """

    @functools.wraps(prepare_call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        call = await prepare_call(*args, **kwargs)
        if isinstance(call, Joined):
            return call.result
        try:
            await call.run()
        except BaseException as interruption:  # It arrived in this frame, outside `Call.run`.
            await call.run(interruption)
        if call.outcome.error is not None:
            raise call.outcome.error
        return call.outcome.result

    return run


@overload
def run_with_retry(database: Db, fn: Takes[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
def run_with_retry(
    database: Db, fn: TakesEach[*Ts, R], /, *args: *Ts, **options: Unpack[WriteOptions]
) -> R: ...
@overload
def run_with_retry(database: Db, fn: TakesAny[R], /, *, policy: Policy, **kwargs: Any) -> R: ...
@overload
def run_with_retry(
    database: Db, fn: TakesFirst[A, R], a: A, /, *args: Any, policy: Policy, **kwargs: Any
) -> R: ...
@overload
def run_with_retry(
    database: Db, fn: TakesAny[R], /, *args: Any, contention_key: HotKey, **kwargs: Any
) -> R: ...
@overload
def run_with_retry(
    database: Db, fn: TakesAny[R], /, *args: Any, transaction_tag: str, **kwargs: Any
) -> R: ...
def run_with_retry(database: Db, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `fn(txn, *args, **kwargs)` in a read-write transaction, and again if Spanner aborts it.

    It replaces `database.run_in_transaction(fn, *args, **kwargs)`.

    Args:
        database: A Spanner `Database`. Given a SQLAlchemy `sessionmaker` or `Engine`, or a Django
            connection, `fn` gets a session or a connection in place of `txn`.
        fn: The transaction's work. It may run several times, so it should leave side effects to
            `after_commit`.
        args: More arguments for `fn`.
        kwargs: `policy` is a `RetryPolicy`. Calls with an equal `contention_key` take turns in this
            process. The client's options, such as `transaction_tag` and `timeout_secs`, work as
            they do there. Every other keyword goes to `fn`.

    Returns:
        What `fn` returned in the attempt that committed.

    Raises:
        RetriesExhausted: The call ran out of time, attempts or budget. Nothing was committed.
        CommitOutcomeUnknown: A Commit got no definite answer.
        AfterCommitError: The transaction committed, and a hook raised.
        TransactionUsageError: The call cannot be run safely as it is written.

    Example:
        def rename(txn, account, name):
            txn.update("accounts", ["id", "name"], [[account, name]])
            after_commit(print, "renamed")

        run_with_retry(database, rename, "alice", "Alice")
    """
    return run_in_this_thread(prepare(THREADED, database, Callback(fn, args, kwargs)))


@overload
async def run_with_retry_async(
    database: AsyncDb, fn: Takes[P, Later[R]], /, *args: P.args, **kwargs: P.kwargs
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb, fn: TakesEach[*Ts, Later[R]], /, *args: *Ts, **options: Unpack[WriteOptions]
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb, fn: TakesAny[Later[R]], /, *, policy: Policy, **kwargs: Any
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb,
    fn: TakesFirst[A, Later[R]],
    a: A,
    /,
    *args: Any,
    policy: Policy,
    **kwargs: Any,
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb, fn: TakesAny[Later[R]], /, *args: Any, contention_key: HotKey, **kwargs: Any
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb, fn: TakesAny[Later[R]], /, *args: Any, transaction_tag: str, **kwargs: Any
) -> R: ...
@overload
async def run_with_retry_async(
    database: AsyncDb, fn: TakesEach[*Ts, V], /, *args: *Ts, **options: Unpack[WriteOptions]
) -> V: ...
@runs_its_call
async def run_with_retry_async(database: AsyncDb, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Await `fn(txn, *args, **kwargs)` in a read-write transaction, and again if it is aborted.

    Args:
        database: A database of the client's `AsyncClient`.
        fn: The transaction's work, usually a coroutine function. Its hooks may be sync or async.
        args: More arguments for `fn`.
        kwargs: The options of `run_with_retry`. Every other keyword goes to `fn`.

    Raises:
        RetriesExhausted: The call ran out of time, attempts or budget. Nothing was committed.
        CommitOutcomeUnknown: A Commit got no definite answer.
        AfterCommitError: The transaction committed, and a hook raised.
        TransactionUsageError: The call cannot be run safely as it is written.

    Example:
        async def close_all(txn):
            return await txn.execute_update("UPDATE accounts SET open = FALSE WHERE TRUE")

        closed = await run_with_retry_async(database, close_all)
    """
    return prepare(ASYNCIO, database, Callback(fn, args, kwargs))


@overload
def read_with_retry(database: Db, fn: Takes[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
def read_with_retry(
    database: Db, fn: TakesEach[*Ts, R], /, *args: *Ts, **options: Unpack[ReadOptions]
) -> R: ...
@overload
def read_with_retry(database: Db, fn: TakesAny[R], /, *, policy: Policy, **kwargs: Any) -> R: ...
@overload
def read_with_retry(
    database: Db, fn: TakesFirst[A, R], a: A, /, *args: Any, policy: Policy, **kwargs: Any
) -> R: ...
def read_with_retry(database: Db, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `fn(snapshot, *args, **kwargs)`, whose reads see one moment and take no locks.

    Args:
        database: What `run_with_retry` takes.
        fn: The reads. It runs again after a passing fault, within the policy's deadline.
        args: More arguments for `fn`.
        kwargs: `policy`, and the client's `exact_staleness` or `read_timestamp`. Every other
            keyword goes to `fn`.

    Raises:
        RetriesExhausted: The call ran out of time, attempts or budget.
        TransactionUsageError: `fn` tried to write, or an option does not fit a read.

    Example:
        def total(snapshot):
            return snapshot.execute_sql("SELECT SUM(balance) FROM accounts").one()[0]

        read_with_retry(database, total, exact_staleness=10)
    """
    return run_in_this_thread(_prepare_to_read(THREADED, database, Callback(fn, args, kwargs)))


@overload
async def read_with_retry_async(
    database: AsyncDb, fn: Takes[P, Later[R]], /, *args: P.args, **kwargs: P.kwargs
) -> R: ...
@overload
async def read_with_retry_async(
    database: AsyncDb, fn: TakesEach[*Ts, Later[R]], /, *args: *Ts, **options: Unpack[ReadOptions]
) -> R: ...
@overload
async def read_with_retry_async(
    database: AsyncDb, fn: TakesAny[Later[R]], /, *, policy: Policy, **kwargs: Any
) -> R: ...
@overload
async def read_with_retry_async(
    database: AsyncDb,
    fn: TakesFirst[A, Later[R]],
    a: A,
    /,
    *args: Any,
    policy: Policy,
    **kwargs: Any,
) -> R: ...
@runs_its_call
async def read_with_retry_async(database: AsyncDb, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Await `fn(snapshot, *args, **kwargs)`, whose reads see one moment and take no locks.

    Args:
        database: A database of the client's `AsyncClient`.
        fn: A coroutine function that reads.
        args: More arguments for `fn`.
        kwargs: The options of `read_with_retry`. Every other keyword goes to `fn`.

    Raises:
        RetriesExhausted: The call ran out of time, attempts or budget.
        TransactionUsageError: `fn` tried to write, or an option does not fit a read.

    Example:
        async def names(snapshot):
            return [row[0] async for row in await snapshot.execute_sql("SELECT name FROM accounts")]

        await read_with_retry_async(database, names)
    """
    return _prepare_to_read(ASYNCIO, database, Callback(fn, args, kwargs))


def run_in_this_thread(call: Call) -> Any:
    """Run a call to its end, and return its result or raise its error.

    No function is entered once the call has ended: an interruption there would get no note.
    """
    THREADED.run_or_return_awaitable(call.run())
    if call.outcome.error is not None:
        raise call.outcome.error
    return call.outcome.result


def new_call(
    driver: Driver, target: Target, callback: Callback, settings: Options, claim: Claim | None
) -> Call:
    """Build the kind of call that the database needs."""
    kind: type[Call] = Call
    database, binding = target
    if binding is not None:
        database, settings = binding.start_call(settings)
    if isinstance(database, Fake | Mocked):
        from ..testing._calls import call_for

        kind, settings = call_for(database, settings)
    is_in_one_of_ours = current.get() is not None and runs_on(database.name) and not is_apart()
    if is_in_one_of_ours or (kind is Call and in_plain_transaction(database)):
        raise nested_transaction()
    if not settings.is_read_only:
        guard.check(guard.OTHER_TRANSACTION)
    participants: list[Participant] = [each for each in (claim, binding) if each is not None]
    participants.append(Reruns(callback, is_through_an_orm=binding is not None))
    if settings.policy.settle_commits and not settings.is_read_only:
        from ..idempotency._settling import SettlingCommits

        participants.append(SettlingCommits())
    if not isinstance(database, Mocked):
        participants += _gates_for(settings)
    telemetry = Telemetry if claim is None or claim.is_reported else SilentTelemetry
    return kind(driver, database, callback, settings, participants, telemetry)


def _gates_for(settings: Options) -> list[Participant]:
    """List the features that may hold a call back, in the order in which it has to pass them."""
    policy, participants = settings.policy, list[Participant]()
    if policy.health is not None:
        participants.append(HealthGate(policy.health, essential=policy.essential))
    if policy.budget is not None:
        participants.append(BudgetDeposit())
    if settings.keys:
        participants.append(QueueEntry(settings.keys))
    return participants


def check_callback(fn: Callable[..., Any], driver: Driver) -> None:
    """Refuse a callback whose body would not run inside the attempt."""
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
            "Use run_with_retry_async, or read_with_retry_async, with a database of AsyncClient."
        )


def take_options(call: Callback, names: Set[str]) -> dict[str, Any]:
    """Take our options out of a call's keywords, and refuse one that its function has too."""
    ours = {name: call.kwargs.pop(name) for name in names & call.kwargs.keys()}
    clashes = ours.keys() & callables.keyword_parameters(call.given) if ours else set()
    if clashes:
        raise TransactionUsageError(
            f"`{min(clashes)}` is both an option of the call and a parameter of "
            f"{call.name}. Rename the parameter, or use @transactional, "
            "which keeps options and arguments apart."
        )
    return ours


def prepare(
    driver: Driver, database: Any, call: Callback, claim_key: Callable[[], Claim] | None = None
) -> Call:
    """Check the arguments of a read-write entry point, and put its call together."""
    check_callback(call.given, driver)
    settings = options.parse(call.kwargs and take_options(call, options.RESERVED))
    claim = None if claim_key is None else claim_key()
    return new_call(driver, resolve(database, driver), call, settings, claim)


def _prepare_to_read(driver: Driver, database: Any, call: Callback) -> Call:
    """Check the arguments of a read-only entry point, and put its call together."""
    check_callback(call.given, driver)
    not_for_reads = options.RESERVED | options.KEY_OPTIONS | options.SINGLE_READ_BOUNDS
    misplaced = not_for_reads & call.kwargs.keys()
    if misplaced:  # They are refused, unless the function has a parameter of that name.
        misplaced -= callables.keyword_parameters(call.given)
    settings = options.parse_for_a_read(take_options(call, options.READ_OPTIONS | misplaced))
    return new_call(driver, resolve(database, driver, to_read=True), call, settings, None)
