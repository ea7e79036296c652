"""What a call needs of an ORM, and how a type checker knows one without importing it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

from .._core.context import AttemptContext, this_attempt
from .._core.options import Options
from .._core.participant import AttemptParticipant, Participant, Run
from .._rules.attempt import Attempt
from .._runtime.drivers import Driver
from .unread import refuse_unread_queries

if TYPE_CHECKING:
    from .._client.dbapi import AttemptConnection


class _SessionMaker(Protocol):
    kw: dict[str, Any]

    def configure(self, **new_kw: Any) -> None: ...


class _ScopedSession(Protocol):
    session_factory: Any


class _Engine(Protocol):
    def raw_connection(self) -> Any: ...


class _DjangoConnection(Protocol):
    def get_autocommit(self) -> Any: ...


class _SessionOrConnection(Protocol):
    def in_nested_transaction(self) -> bool: ...


Orm = _SessionMaker | _ScopedSession | _Engine | _DjangoConnection
Handle = _SessionOrConnection | _DjangoConnection  # What a callback gets.


class Session(AttemptParticipant):
    """An ORM's object that holds back writes and remembers reads, for one attempt."""

    def write_pending(self) -> None:
        """Other code is about to use the transaction."""

    def forget_reads(self) -> None:
        """Other code has used the transaction."""


# For a callback or a joined function, the key of the `Session` through which it writes.
session_keys: WeakKeyDictionary[AttemptContext, object] = WeakKeyDictionary()


class Binding(Participant, ABC):
    """An ORM's side of one call."""

    session_key: object = None  # Of its `Session` among the participants, if it has one.

    def __init__(self, model: Any) -> None:
        self.database = model.database
        self._model = model  # A DB-API connection with the ORM's settings. It is never used.

    def check(self) -> None:
        """Raise if the ORM is in no state to start a call."""

    def start_call(self, options: Options) -> tuple[Any, Options]:
        """The database on which a new call is to run, and its options."""
        self.check()
        return self.database, options

    def around(self, run: Run, driver: Driver) -> Run:
        """`run` gets the ORM's object in place of the client's transaction."""

        def run_through_the_orm(_txn: Any) -> Any:
            context = this_attempt()
            result = self._run(run, context)
            if context.attempt.is_read_only and context.function is None:
                refuse_unread_queries(result, context)
            return result

        return run_through_the_orm

    def attempt_closed(self, attempt: Attempt) -> None:
        """The ORM's own driver never reruns a function, so "warn" must not repeat an effect."""
        if attempt.retry_reason is not None and attempt.warned_effect is not None:
            attempt.warned_effect.__cause__ = attempt.retry_reason.error
            attempt.give_up(attempt.warned_effect)

    @abstractmethod
    def _run(self, run: Run, context: AttemptContext) -> Any: ...

    def _connect(self, context: AttemptContext) -> AttemptConnection:
        from .._client.dbapi import AttemptConnection

        options = context.options.for_the_client
        fixed = frozenset(name for name, value in options.items() if value is not None)
        return AttemptConnection(self._model, context.attempt, context.transaction.txn, fixed)


def joining(run: Run, outer: AttemptContext, binding: Binding | None, driver: Driver) -> Run:
    """`run`, as a function that joins `outer`.

    If the two write through different objects, each must see what the other did. A late flush
    would otherwise overwrite it.
    """
    ours, theirs = None, session_keys.get(outer)
    if binding is not None:
        binding.check()
        run, ours = binding.around(run, driver), binding.session_key
    if ours is theirs:
        return run

    def hand_over(left: object, entered: object) -> None:
        session = outer.participants.find(Session, left)
        if session is not None:
            session.write_pending()
        session = outer.participants.find(Session, entered)
        if session is not None:
            session.forget_reads()

    def run_in_turn(txn: Any) -> Any:
        hand_over(theirs, ours)
        result = run(txn)
        hand_over(ours, theirs)
        return result

    return run_in_turn
