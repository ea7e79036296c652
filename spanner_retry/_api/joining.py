"""Running a `@transactional(join=True)` function in the attempt that its caller is in.

Such a function has no transaction of its own, so it cannot be undone by itself. If it raises, or
never returns, the attempt cannot commit. `overwrites.py` refuses the writes that two such functions
would lose to each other.
"""

import inspect
from contextlib import suppress
from typing import Any

from .._core import client
from .._core.children import is_apart
from .._core.context import AttemptContext, JoinedFunction, current
from .._core.participant import AttemptParticipant, Run
from .._core.runtime.drivers import Driver, Event
from .._core.runtime.interruptions import is_interruption
from .._core.state import failures
from .._core.state.attempt import Attempt, Stage, cannot_write
from .._core.state.commit_state import CommitState
from .._core.state.sql import is_dml
from .._orm import joining
from .databases import Target
from .overwrites import Overwrites


def attempt_to_join(database: Any) -> AttemptContext | None:
    """Find the attempt on that database which the running code is a part of, if any."""
    innermost = current.get()
    if innermost is None:
        return None
    for context in innermost, *innermost.enclosing:
        attempt = context.attempt
        is_a_hook = attempt.commit_state is CommitState.COMMITTED or context.is_rolled_back
        if attempt.database == database.name and not is_a_hook:
            if attempt.stage is not Stage.CALLBACK and is_apart():
                return None
            if attempt.stage is not Stage.CALLBACK:
                # Work that its attempt left behind. On its own, it would commit a part of that.
                raise attempt.too_late()
            return context
    return None


async def run_joined(
    outer: AttemptContext, function: JoinedFunction, run: Run, target: Target, driver: Driver
) -> tuple[Any, Exception | None]:
    """Run a function as a part of `outer`, and return its result and its error.

    The error is raised, unless it is a StopIteration, which cannot leave a coroutine unchanged.
    """
    attempt, transaction = outer.attempt, outer.transaction
    database, binding = target
    run = joining(run, outer, binding, driver)
    _check_compatible(outer, function, database, driver)
    attempt.note_work()
    context = outer.joined_by(function)
    outer.participant(Overwrites, outer)
    turn = Event()
    unfinished = outer.participant(_Unfinished)
    unfinished.names[context] = function.name
    token = current.set(context)
    try:
        if binding is not None or not function.is_read_only:  # An ORM's session is shared.
            await _wait_for(turn, outer, driver)
        is_guest = function.is_read_only and not attempt.is_read_only
        result = run(ReadsOnly(transaction.txn, attempt) if is_guest else transaction.txn)
        if driver.asynchronous and inspect.isawaitable(result):
            result = await result
    except BaseException as error:
        _note_failure(attempt, function, error)
        del unfinished.names[context]
        if isinstance(error, StopIteration):
            return None, error
        raise
    finally:
        turn.set()
        if turn in outer.turns:
            outer.turns.remove(turn)
        with suppress(ValueError):  # An abandoned task is closed in someone else's context.
            current.reset(token)
    del unfinished.names[context]
    return result, None


class _Unfinished(AttemptParticipant):
    """The functions that have joined an attempt, and have not returned."""

    def __init__(self) -> None:
        self.names: dict[AttemptContext, str] = {}

    def callback_ended(self, attempt: Attempt) -> None:
        if attempt.error is None and attempt.retry_reason is None:
            for name in list(self.names.values()):
                attempt.misuse(f"{name} joined this transaction, and has not returned", "Await it")


def _note_failure(attempt: Attempt, function: JoinedFunction, error: BaseException) -> None:
    if failures.is_forced_retry(error) and not is_interruption(error):
        attempt.retry_because("forced", "callback", error)
        return
    attempt.forbid_commit(
        f"{function.name} joined this transaction and raised {type(error).__name__}, "
        "and its caller went on",
        "Let the error end the transaction, or return a value instead",
        error,
    )


async def _wait_for(turn: Event, outer: AttemptContext, driver: Driver) -> None:
    """Wait for the functions that joined the same caller earlier, from other threads or tasks.

    Each was written as a transaction, and locks do not keep apart the parts of a single one.
    """
    schedule = outer.attempt.schedule
    outer.turns.append(turn)
    turns = outer.turns.copy()
    for earlier in turns[: turns.index(turn)]:
        if not earlier.is_set and not await driver.wait(earlier, schedule.remaining):
            raise outer.attempt.fail(schedule.exhausted("deadline"))


class ReadsOnly:
    """A read-write transaction, as a read-only function that has joined it sees it."""

    def __init__(self, txn: Any, attempt: Attempt) -> None:
        vars(self).update(client.refusals_to_write(attempt))
        self._txn, self._attempt = txn, attempt

    def execute_sql(self, sql: str, *args: Any, **kwargs: Any) -> Any:
        if is_dml(sql):
            raise cannot_write(self._attempt, "sent DML")
        return self._txn.execute_sql(sql, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._txn, name)


def _check_compatible(
    outer: AttemptContext, function: JoinedFunction, database: Any, driver: Driver
) -> None:
    """Refuse a function that asks for another kind of transaction than `outer` is."""
    if driver.asynchronous != outer.asynchronous:
        raise outer.attempt.misuse(
            f"{function.name} cannot join a transaction of the "
            f"{'async' if outer.asynchronous else 'synchronous'} API",
            "Make both functions async, or neither",
        )
    if outer.is_read_only and not function.is_read_only:
        raise outer.attempt.misuse(
            f"{function.name} may write, and cannot join a read-only function",
            "Give it read_only=True if it only reads, or else take that off its caller",
        )
    if function.staleness and function.staleness != outer.options.for_the_client:
        raise outer.attempt.misuse(
            f"{function.name} asks for a stale read, and cannot join a call that reads another "
            "moment",
            f"Call it before that one, or leave out {min(function.staleness)}",
        )
    if function.isolation_level is None:
        return
    outer_level = outer.options.for_the_client.get("isolation_level")
    if outer_level is None:  # An ORM may have set it. A mock would make one up for `getattr`.
        outer_level = getattr(outer.transaction.txn, "__dict__", {}).get("isolation_level")
    wanted = client.isolation(function.isolation_level, database)
    begun = client.isolation(outer_level, database)
    if wanted != begun:
        raise outer.attempt.misuse(
            f"{function.name} has isolation_level {wanted}, and cannot join a transaction "
            f"that is {begun}",
            "Give both the same isolation_level",
        )
