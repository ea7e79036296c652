"""Which attempt the running code belongs to."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .._client import Sender
from .._rules.attempt import Attempt, Stage
from .._rules.tables import KeyRow
from .._runtime.jobs import Event
from .._telemetry import Telemetry
from ..errors import TransactionUsageError
from .options import Options


class Transaction(Protocol):
    """`_client.Transaction`, or what stands in for it in a unit test."""

    txn: Any

    @property
    def buffered(self) -> int: ...
    def callback_ended(self) -> None: ...
    async def commit(self, escape_routes: Iterable[object]) -> None: ...
    async def read_key(self, key_hash: str) -> KeyRow | None: ...
    async def stop_committing(self) -> None: ...
    async def close(self) -> None: ...


class Companion:
    """A feature's own part in one attempt. After an interruption, a step may be taken again."""

    def callback_returned(self, result: object, attempt: Attempt) -> None:
        """It counts as the end of the callback: it may run statements, and may raise."""

    def write_pending(self) -> None:
        """Other code is about to use the transaction."""

    def forget_reads(self) -> None:
        """Other code has used the transaction."""

    def attempt_closed(self, attempt: Attempt) -> None:
        """However it ended."""

    def hooks_starting(self, attempt: Attempt) -> None:
        """Only after a commit. An error counts as that of a hook."""

    async def hooks_ended(self) -> None:
        pass


@dataclass
class JoinedFunction:
    name: str
    isolation_level: object
    was_warned: bool = False


def running_callbacks() -> list[AttemptContext]:
    """Those that this code is inside of, innermost first."""
    if (innermost := current.get()) is None:
        return []
    contexts = innermost, *innermost.enclosing
    return [context for context in contexts if context.attempt.stage is Stage.CALLBACK]


@dataclass(eq=False)
class AttemptContext:
    attempt: Attempt
    transaction: Transaction
    options: Options
    telemetry: Telemetry
    sender: Sender
    package: str  # The one that the callback is defined in.
    call_state: dict[type, Any]  # What features keep from one attempt to the next.
    enclosing: list[AttemptContext] = field(default_factory=running_callbacks)
    function: JoinedFunction | None = None
    follows_mutations: bool = False  # Whether code other than `function` has buffered any.
    # By the hash of an idempotency key. The two dicts are shared with the functions that join.
    keys_in_use: dict[str, Event] = field(default_factory=dict)  # Set once the first use has ended.
    keys_found: dict[str, KeyRow] = field(default_factory=dict)
    keys_held: tuple[str, ...] = ()  # By this function and those that it was called from.
    companions: dict[object, Companion] = field(default_factory=dict)  # Shared too.
    is_rolled_back: bool = False  # Whether this is the context of `after_rollback` hooks.
    thread: int = field(default_factory=threading.get_ident)  # On which the call was made.
    session_key: object = None  # That of the companion through which this function writes.

    @property
    def asynchronous(self) -> bool:
        return self.sender.driver.asynchronous

    def joined_by(self, function: JoinedFunction) -> AttemptContext:
        return replace(self, function=function, session_key=None, enclosing=running_callbacks())


current: ContextVar[AttemptContext | None] = ContextVar("spanner_retry.attempt", default=None)


def runs_on(database_name: str) -> bool:
    return database_name in [context.attempt.database for context in running_callbacks()]


def nested_transaction() -> TransactionUsageError:
    return TransactionUsageError(
        "A nested transaction was started on the same database, and nothing was sent. Pass `txn` "
        "to the inner function, decorate it with @transactional(database, join=True), or start "
        "the second transaction from after_commit()."
    )
