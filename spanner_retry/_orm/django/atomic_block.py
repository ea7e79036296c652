"""One attempt, as an outermost atomic block of Django's.

While a callback runs, the connection has another `__dict__`, in which that block is open on our
DB-API connection. One assignment then puts everything back as it was, however the callback ends.

The block is a real `Atomic`, because some packages patch that class to follow transactions. It is
entered with the attempt and exited once the outcome is known, with stand-ins for the methods by
which it would begin and end a transaction of its own.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

from django.db import OperationalError, connections, router, transaction
from django.db.backends.signals import connection_created
from django.db.models import QuerySet
from django.db.models.signals import pre_save

from ... import _guard
from ..._client.dbapi import AttemptConnection
from ..._core.context import AttemptContext, current
from ..._core.participant import AttemptParticipant
from ..._rules.attempt import Attempt
from ..._rules.commit_state import CommitState
from ..._rules.outcome import cause_of_rollback
from ..._runtime.interruptions import ignoring
from ..._runtime.patches import wrap_once
from .model_instances import SavedInstances
from .on_commit import OnCommit


class AtomicBlock(AttemptParticipant):
    def __init__(self, wrapper: Any, driver: AttemptConnection, context: AttemptContext) -> None:
        self.is_open = False  # Whether the `Atomic` has been entered, and not yet exited.
        self._wrapper = wrapper
        self._driver = driver
        self._context = context
        self._saved = context.participant(SavedInstances)
        self._atomic = transaction.atomic(wrapper.alias)
        self._on_commit = OnCommit(context.attempt)
        self._on_exit: list[Any] = []  # What a package passed to `on_commit` as the block began.
        self._own_state = self._swapped_state = vars(wrapper)
        # A `connection_created` handler may have set one.
        driver.isolation_level = getattr(wrapper.connection, "isolation_level", 0) or (
            driver.isolation_level
        )

    def enter(self) -> None:
        """Functions that join one after another each enter and leave."""
        wrapper, driver = self._wrapper, self._driver
        self._swap_state(
            connection=driver,
            health_check_done=True,
            execute_wrappers=list(wrapper.execute_wrappers),
            run_on_commit=self._on_commit,
            note_save=functools.partial(self._saved.note, context=self._context),
            # These shadow the methods of the same names.
            savepoint=self._savepoint,
            savepoint_rollback=self._refuse_savepoint,
            set_rollback=self._set_rollback,
            validate_no_atomic_block=self._refuse_to_end,
        )
        if self._own_state["connection"] is None:
            with _guard.Unwatched():
                connection_created.send(type(wrapper), connection=wrapper)
        driver.apply_settings()
        if not self.is_open:
            self._enter_atomic()
        self._saved.watch_for_reloads(True)

    def check_complete(self) -> None:
        if self._wrapper.needs_rollback:
            self._driver.was_rolled_back(self._driver.failure or self._wrapper.rollback_exc)
        self._driver.check_complete()
        self._on_commit.catch_up_with(self._wrapper.run_on_commit)

    def leave(self) -> None:
        if vars(self._wrapper) is self._swapped_state:
            self._wrapper.__dict__ = self._own_state

    def end_if_on_another_thread(self) -> None:
        """Packages keep their state by thread, and this one will not be there for the outcome."""
        if threading.get_ident() != self._context.thread:
            self._exit_as_unknown()

    def attempt_closed(self, attempt: Attempt) -> None:
        self.leave()  # In case an interruption cut that short.
        self._saved.watch_for_reloads(False)
        if attempt.commit_state is CommitState.COMMITTED:
            return
        self._saved.restore()
        if attempt.commit_is_open:
            self._exit_as_unknown()
        else:
            self._exit_atomic(cause_of_rollback(attempt), needs_rollback=True)

    def hooks_starting(self, attempt: Attempt) -> None:
        self._exit_atomic(on_exit=self._on_exit)

    def _swap_state(self, **changes: object) -> None:
        self._own_state = vars(self._wrapper)
        self._swapped_state = self._own_state | {
            "autocommit": False,
            "in_atomic_block": True,
            "atomic_blocks": [self._atomic],
            "savepoint_ids": [],
            "commit_on_exit": True,
            "needs_rollback": False,
            "rollback_exc": None,
            "closed_in_transaction": False,
            **changes,
        }
        self._wrapper.__dict__ = self._swapped_state

    def _enter_atomic(self) -> None:
        state = self._swapped_state
        state.update(autocommit=True, in_atomic_block=False, atomic_blocks=[])
        state.update(run_on_commit=self._on_exit, set_autocommit=_do_nothing)
        self.is_open = True
        self._atomic.__enter__()
        del state["set_autocommit"]
        state.update(autocommit=False, run_on_commit=self._on_commit)

    def _exit_as_unknown(self) -> None:
        """As Django does when its own commit fails, but a cache must drop what may have changed.

        So what a package has left to be done on a commit is done too. django-cacheops has then
        closed its record of the transaction, and fails to close it again for the error.
        """

        def commit() -> None:
            raise OperationalError("The outcome of the commit is not known")

        with ignoring(OperationalError, IndexError), _guard.Unwatched():
            self._exit_atomic(on_exit=self._on_exit, commit=commit)

    def _exit_atomic(
        self, error: BaseException | None = None, on_exit: Iterable[Any] = (), **changes: object
    ) -> None:
        def set_autocommit(_: bool) -> None:
            """The last step of `Atomic.__exit__`, in which Django runs such callbacks too."""
            self.leave()
            for _, callback, _ in on_exit:
                callback()

        self.leave()
        if not self.is_open:
            return
        methods = {"commit": _do_nothing, "rollback": _do_nothing, "set_autocommit": set_autocommit}
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        try:
            self._swap_state(**methods | changes)
            self.is_open = False
            self._atomic.__exit__(*details)
        finally:
            self.leave()

    def _savepoint(self) -> None:
        """A nested atomic block asks for one too, and does without."""
        caller: Any = inspect.currentframe()
        if caller.f_back.f_code is transaction.savepoint.__code__:
            self._refuse_savepoint()

    def _refuse_savepoint(self, *_: object) -> None:
        raise self._driver.no_savepoints()

    def _set_rollback(self, rollback: bool) -> None:
        """Only the outermost function can undo all that it did, so only it may ask."""
        wrapper, driver, context = self._wrapper, self._driver, current.get()
        attempt = driver.attempt
        is_outermost = context is not None and context.function is None
        may_ask = is_outermost and wrapper.atomic_blocks == [self._atomic] and not driver.failure
        is_broken = wrapper.needs_rollback and not attempt.wants_rollback
        if is_broken or (rollback and not may_ask):  # Clearing the flag would undo nothing.
            driver.was_rolled_back(driver.failure or wrapper.rollback_exc)
        attempt.ask_for_rollback(rollback and (may_ask or attempt.wants_rollback))
        wrapper.needs_rollback = rollback

    def _refuse_to_end(self) -> None:
        raise self._driver.ended_by_hand("called commit(), rollback() or set_autocommit()")


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _note_save(instance: Any, using: str, **_: object) -> None:
    if (note := vars(connections[using]).get("note_save")) is not None:
        note(instance)


def _noting_saves(save_in_bulk: Callable[..., Any]) -> Callable[..., Any]:
    """`bulk_create` and `bulk_update` send no signal."""

    @functools.wraps(save_in_bulk)
    def wrapper(queryset: Any, /, objs: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        if current.get() is not None:
            using = queryset._db or router.db_for_write(queryset.model)
            for instance in (objs := list(objs)):
                _note_save(instance, using)
        return save_in_bulk(queryset, objs, *args, **kwargs)

    return wrapper


wrap_once(QuerySet, "bulk_create", _noting_saves)
wrap_once(QuerySet, "bulk_update", _noting_saves)
pre_save.connect(_note_save)  # A listener for deletions would cost Django its fast deletes.
