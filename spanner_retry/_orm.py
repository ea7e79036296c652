"""What both ORMs share: how a call runs through one, and how a type checker knows their objects.

`django/_binding.py` and `_sqlalchemy/binding.py` each make a `Binding` of what the user passed as
the database. The binding wraps the callback, so that it gets the ORM's object in place of the
client's transaction. This module imports no ORM.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from types import GeneratorType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

from ._core.context import AttemptContext, this_attempt
from ._core.guard import LetThrough
from ._core.options import Options
from ._core.participant import AttemptParticipant, Participant, Run
from ._core.runtime.callables import cached_by_class, class_names
from ._core.runtime.drivers import Driver
from ._core.runtime.objects import everything_in, is_record, namespace_of
from ._core.state.attempt import Attempt

if TYPE_CHECKING:
    from ._core.client.dbapi import AttemptConnection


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
Handle = _SessionOrConnection | _DjangoConnection  # A callback gets one of these.


class UnitOfWork(AttemptParticipant):
    """An ORM's object that holds back writes and remembers reads, for one attempt."""

    def write_pending(self) -> None:
        """Send the writes that are held back, since other code is about to use the transaction."""

    def forget_reads(self) -> None:
        """Forget the rows that were read, since other code has used the transaction."""


# For a callback or a joined function, the key of the `UnitOfWork` through which it writes.
session_keys: WeakKeyDictionary[AttemptContext, object] = WeakKeyDictionary()


class Binding(Participant, ABC):
    """An ORM's side of one call."""

    session_key: object = None  # The key of the ORM's `UnitOfWork` among the participants, if any.

    def __init__(self, model: Any) -> None:
        self.database = model.database
        self._model = model  # A DB-API connection that only lends us the ORM's settings.
        self._let_through = LetThrough()  # What the guard let through in the latest attempt.

    def check(self) -> None:
        """Raise if the ORM is in no state to start a call."""

    def start_call(self, options: Options) -> tuple[Any, Options]:
        """Return the database on which a new call is to run, and the call's options."""
        self.check()
        return self.database, options

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the callback, to give it the ORM's object in place of the client's transaction."""

        def run_through_the_orm(_txn: Any) -> Any:
            context = this_attempt()
            self._let_through = context.let_through
            result = self._run(run, context)
            if context.attempt.is_read_only and context.function is None:
                refuse_unread_queries(result, context)
            return result

        return run_through_the_orm

    def attempt_closed(self, attempt: Attempt) -> None:
        """Refuse a rerun after a side effect that was only warned of.

        The ORM's own driver never reruns a function, so "warn" must not repeat an effect.
        """
        warning = self._let_through.first_warning
        if attempt.retry_reason is not None and warning is not None:
            warning.__cause__ = attempt.retry_reason.error
            attempt.give_up(warning)

    @abstractmethod
    def _run(self, run: Run, context: AttemptContext) -> Any: ...

    def _connect(self, context: AttemptContext) -> AttemptConnection:
        """Make a DB-API connection whose statements run in the attempt's transaction."""
        from ._core.client.dbapi import AttemptConnection

        options = context.options.for_the_client
        fixed = frozenset(name for name, value in options.items() if value is not None)
        return AttemptConnection(self._model, context.attempt, context.transaction.txn, fixed)


def joining(run: Run, outer: AttemptContext, binding: Binding | None, driver: Driver) -> Run:
    """Wrap `run` as a function that joins the attempt `outer`.

    If the function and its caller write through different sessions, each must see what the other
    did. A late flush would otherwise overwrite the other's writes.
    """
    ours, theirs = None, session_keys.get(outer)
    if binding is not None:
        binding.check()
        run, ours = binding.around(run, driver), binding.session_key
    if ours is theirs:
        return run

    def hand_over(left: object, entered: object) -> None:
        if (session := outer.participants.find(UnitOfWork, left)) is not None:
            session.write_pending()
        if (session := outer.participants.find(UnitOfWork, entered)) is not None:
            session.forget_reads()

    def run_in_turn(txn: Any) -> Any:
        hand_over(theirs, ours)
        result = run(txn)
        hand_over(ours, theirs)
        return result

    return run_in_turn


# Finding a query in a read-only call's result that would be read only after the call.


_OF_DJANGO = {"django.QuerySet", "django.RawQuerySet"}
_OF_SQLALCHEMY = {"sqlalchemy.Query", "sqlalchemy.Result", "sqlalchemy.FilterResult"}
_TEMPLATE_RESPONSE = "django.SimpleTemplateResponse"


def refuse_unread_queries(result: object, context: AttemptContext) -> None:
    """Refuse the result of a read-only call if the result holds an unread query.

    The search looks in containers, in records, and in objects of the user's own classes.
    """

    def is_opened(kind: type) -> bool:
        names = class_names(kind)
        if "django.Page" in names or kind is SimpleNamespace or is_record(kind):
            return True
        # A form or a serializer keeps queries that are only patterns for others.
        is_plain = all(name.startswith((f"{context.package}.", "builtins.")) for name in names)
        return is_plain and kind.__module__ != "builtins"

    if _TEMPLATE_RESPONSE in class_names(type(result)):
        attributes = namespace_of(result)
        result = None if attributes.get("_is_rendered") else attributes.get("context_data")
    found = list(everything_in([result], is_opened))
    lazy_kinds = set(filter(_may_be_lazy, set(map(type, found))))
    for each in itertools.compress(found, map(lazy_kinds.__contains__, map(type, found))):
        if _is_unread(each):
            raise context.attempt.misuse(
                f"An unread {type(each).__name__} was returned, and would be read after the call",
                "Read it inside the function, with list(rows)",
            )


@cached_by_class
def _may_be_lazy(kind: type) -> bool:
    return kind is GeneratorType or not (_OF_DJANGO | _OF_SQLALCHEMY).isdisjoint(class_names(kind))


def _is_unread(value: Any) -> bool:
    """Tell whether a lazy query or a generator still has rows to fetch from the database."""
    if type(value) is GeneratorType:  # `QuerySet.iterator()` returns a generator.
        return value.gi_frame is not None and value.gi_code.co_qualname.startswith("QuerySet.")
    return namespace_of(value).get("_result_cache") is None
