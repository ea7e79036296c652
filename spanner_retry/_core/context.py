"""Which attempt the running code belongs to."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..errors import TransactionUsageError
from .client import BaseTransaction, Listener, Sender
from .client.sessions import SessionLease
from .guard import LetThrough
from .options import Options
from .participant import Participant, Participants, Run
from .runtime.drivers import Driver, Event
from .state.attempt import Attempt, Stage
from .telemetry.report import Telemetry

P = TypeVar("P", bound=Participant)


@dataclass
class JoinedFunction:
    """What a function with `join=True` asks of the attempt that it joins."""

    name: str
    isolation_level: object
    is_read_only: bool = False
    staleness: dict[str, Any] = field(default_factory=dict)  # Its options for a snapshot.


def running_callbacks() -> list[AttemptContext]:
    """List the callbacks that this code is inside of, innermost first."""
    innermost = current.get()
    if innermost is None:
        return []
    contexts = innermost, *innermost.enclosing
    return [context for context in contexts if context.attempt.stage is Stage.CALLBACK]


@dataclass(eq=False)
class AttemptContext:
    """All that code inside a callback, or a feature, can reach of its attempt.

    A function that joins gets a copy, which shares all but its `function` and its `turns`.
    """

    attempt: Attempt
    transaction: BaseTransaction
    options: Options
    telemetry: Telemetry
    sender: Sender
    lease: SessionLease | None  # A stand-in for a database has no sessions.
    package: str  # The one that the callback is defined in.
    participants: Participants  # Shared with the functions that join.
    enclosing: list[AttemptContext] = field(default_factory=running_callbacks)
    function: JoinedFunction | None = None
    children: list[Any] = field(default_factory=list)  # Of `Child`, and shared likewise.
    turns: list[Event] = field(default_factory=list)  # Of the functions that are joining this one.
    let_through: LetThrough = field(default_factory=LetThrough)  # By the guard.
    is_rolled_back: bool = False  # Whether this is the context of `after_rollback` hooks.
    thread: int = field(default_factory=threading.get_ident)  # On which the call was made.

    @property
    def asynchronous(self) -> bool:
        return self.sender.driver.asynchronous

    @property
    def is_read_only(self) -> bool:
        """Whether the call is, or the function that has joined it."""
        return self.attempt.is_read_only or bool(self.function and self.function.is_read_only)

    def participant(self, kind: type[P], *arguments: object) -> P:
        """Return the participant of that class. If there is none, `kind(*arguments)` joins now."""
        found = self.participants.find(kind)
        if found is not None:
            return found
        with self.participants.lock:  # Two threads of one callback may both be the first to ask.
            found = self.participants.find(kind)
            if found is None:
                found = kind(*arguments)
                if isinstance(found, Listener):
                    self.transaction.add_listener(found)
                self.participants.add(found)
            return found

    def joined_by(self, function: JoinedFunction) -> AttemptContext:
        return replace(self, function=function, enclosing=running_callbacks(), turns=[])


current: ContextVar[AttemptContext | None] = ContextVar("spanner_retry.attempt", default=None)


def this_attempt() -> AttemptContext:
    """Return the current attempt, for code that only ever runs as a part of a callback."""
    context = current.get()
    assert context is not None
    return context


class EachAttempt(Participant):
    """Has a new `kind(context, *arguments)` join each attempt of a call."""

    def __init__(self, kind: type[Participant], *arguments: object) -> None:
        self._kind = kind
        self._arguments = arguments

    def around(self, run: Run, driver: Driver) -> Run:
        def join_and_run(txn: Any) -> Any:
            context = this_attempt()
            context.participant(self._kind, context, *self._arguments)
            return run(txn)

        return join_and_run


def runs_on(database_name: str) -> bool:
    return database_name in [context.attempt.database for context in running_callbacks()]


def nested_transaction() -> TransactionUsageError:
    return TransactionUsageError(
        "A nested transaction was started on the same database, and nothing was sent. Pass `txn` "
        "to the inner function, decorate it with @transactional(database, join=True), or start "
        "the second transaction from after_commit(). Only a read can join a read-only call."
    )
