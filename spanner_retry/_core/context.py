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
from .participant import Participant, Participants
from .runtime.drivers import Event
from .state.attempt import Attempt, Stage
from .telemetry.report import Telemetry

P = TypeVar("P", bound=Participant)


@dataclass
class JoinedFunction:
    """What a function with `join=True` asks of the attempt that it joins."""

    name: str
    isolation_level: object
    is_read_only: bool = False
    staleness: dict[str, Any] = field(default_factory=dict)  # The function's snapshot options.


def running_callbacks() -> list[AttemptContext]:
    """List the callbacks that the running code is inside of, innermost first."""
    innermost = current.get()
    if innermost is None:
        return []
    contexts = innermost, *innermost.enclosing
    return [context for context in contexts if context.attempt.stage is Stage.CALLBACK]


@dataclass(eq=False)
class AttemptContext:
    """Everything about an attempt that a feature, or code in the callback, can reach.

    A function that joins gets a copy, which shares all but `function`, `enclosing` and `turns`.
    """

    attempt: Attempt
    transaction: BaseTransaction
    options: Options
    telemetry: Telemetry
    sender: Sender
    lease: SessionLease | None  # `None` for a fake or a mock of a database, which has no sessions.
    package: str  # The top-level package in which the callback is defined.
    participants: Participants  # Shared with the functions that join.
    enclosing: list[AttemptContext] = field(default_factory=running_callbacks)
    function: JoinedFunction | None = None
    children: list[Any] = field(default_factory=list)  # A `Child` for each thread or task started.
    # Functions that join at the same time take turns. Each has an event here.
    turns: list[Event] = field(default_factory=list)
    let_through: LetThrough = field(default_factory=LetThrough)  # What the guard has allowed.
    is_rolled_back: bool = False  # Whether this is the context of `after_rollback` hooks.
    thread: int = field(default_factory=threading.get_ident)  # The thread that made the call.

    @property
    def asynchronous(self) -> bool:
        return self.sender.driver.asynchronous

    @property
    def is_read_only(self) -> bool:
        """Whether the call, or the function that has joined the call, is read-only."""
        return self.attempt.is_read_only or bool(self.function and self.function.is_read_only)

    def participant(self, kind: type[P], *arguments: object) -> P:
        """Return the participant of class `kind`. If there is none, add `kind(*arguments)`."""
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
        """Return the context for a function that joins this attempt."""
        return replace(self, function=function, enclosing=running_callbacks(), turns=[])


current: ContextVar[AttemptContext | None] = ContextVar("spanner_retry.attempt", default=None)


def this_attempt() -> AttemptContext:
    """Return the current attempt, for code that only ever runs as a part of a callback."""
    context = current.get()
    assert context is not None
    return context


def runs_on(database_name: str) -> bool:
    """Return whether the running code is inside a callback on the named database."""
    return database_name in [context.attempt.database for context in running_callbacks()]


def nested_transaction() -> TransactionUsageError:
    """Build the error for a transaction that is started inside another on one database."""
    return TransactionUsageError(
        "A nested transaction was started on the same database, and nothing was sent. Pass `txn` "
        "to the inner function, decorate it with @transactional(database, join=True), or start "
        "the second transaction from after_commit(). Only a read can join a read-only call."
    )
