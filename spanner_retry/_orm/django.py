"""Django: for the length of a callback, this thread's connection is inside the attempt.

The connection is given another `__dict__`, in which an atomic block is open on our DB-API
connection. One assignment then puts everything back as it was, however the callback ends.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_save

from .. import _guard
from .._client.dbapi import AttemptConnection, has_begun
from .._engine.context import AttemptContext, Companion
from .._engine.seam import Run
from .._inside import after_commit
from .._outbox.registry import durable_call
from .._rules import sql
from .._rules.attempt import Attempt
from .._rules.commit_state import CommitState
from .._runtime.callables import name_of, printable
from .._runtime.fork import clear_after_fork
from .._runtime.interruptions import raise_if_interruption
from ..errors import TransactionUsageError
from .binding import Binding
from .model_instances import SavedInstances

# By alias: the settings that a connection was made with, and that connection.
_models: dict[str, tuple[object, Any]] = clear_after_fork({})
_djangos_logger = logging.getLogger("django.db.backends.base")


def bind(source: Any) -> Binding:
    wrapper = connections[source.alias]  # This thread's, which is the one that the models use.
    if wrapper.vendor != "spanner":
        raise TransactionUsageError(
            f"The Django database {wrapper.alias!r} is {wrapper.display_name}, not Spanner. Name "
            "the one whose ENGINE is django_spanner, with connections[alias] or using=."
        )
    settings = wrapper.get_connection_params(), wrapper.instance._client
    if (known := _models.get(wrapper.alias)) is None or known[0] != settings:
        known = _models[wrapper.alias] = settings, wrapper.get_new_connection(dict(settings[0]))
    return _Binding(known[1], wrapper)


class _Binding(Binding):
    def __init__(self, model: Any, wrapper: Any) -> None:
        super().__init__(model)
        self._wrapper = wrapper

    def check(self) -> None:
        wrapper = self._wrapper
        is_manual = wrapper.connection is not None and not wrapper.autocommit
        is_open = wrapper.in_atomic_block or (
            is_manual and (wrapper.settings_dict["AUTOCOMMIT"] or has_begun(wrapper.connection))
        )
        if is_open and not isinstance(wrapper.connection, AttemptConnection):
            raise TransactionUsageError(
                "This call is inside an open Django transaction, which it could not run again. "
                "Nothing was sent. Replace the enclosing transaction.atomic with "
                "spanner_retry.django.atomic. If ATOMIC_REQUESTS opened it, turn that off, or mark "
                "the view @transaction.non_atomic_requests. In tests, use TransactionTestCase."
            )

    def _run(self, run: Run, context: AttemptContext) -> Any:
        wrapper = self._wrapper
        if isinstance(wrapper.connection, AttemptConnection):  # A function that joins.
            return run(wrapper)
        driver = self._connect(context)
        # A `connection_created` handler may have set one.
        driver.isolation_level = getattr(wrapper.connection, "isolation_level", 0) or (
            driver.isolation_level
        )
        saved = context.call_state.setdefault(SavedInstances, SavedInstances())
        block = _AtomicBlock(wrapper, driver, saved)
        context.companions[block] = block
        try:
            block.enter()
            result = run(wrapper)
            block.check_complete()
            return result
        finally:
            block.leave()


class _AtomicBlock(Companion):
    def __init__(self, wrapper: Any, driver: AttemptConnection, saved: SavedInstances) -> None:
        self._saved = saved
        self._wrapper = wrapper
        self._driver = driver
        self._before = vars(wrapper)
        self._others = [each for each in connections.all() if each is not wrapper]

    def enter(self) -> None:
        driver = self._driver
        self._wrapper.__dict__ = self._before | {
            "connection": driver,
            "autocommit": False,
            "in_atomic_block": True,
            "atomic_blocks": [transaction.atomic(self._wrapper.alias)],
            "savepoint_ids": [],
            "commit_on_exit": True,
            "needs_rollback": False,
            "rollback_exc": None,
            "closed_in_transaction": False,
            "health_check_done": True,
            "execute_wrappers": list(self._wrapper.execute_wrappers),
            "run_on_commit": _OnCommit(),
            "note_save": functools.partial(self._saved.note, attempt=driver.attempt),
            # These shadow the methods of the same names.
            "savepoint": self._savepoint,
            "savepoint_rollback": self._refuse_savepoint,
            "set_rollback": self._set_rollback,
            "validate_no_atomic_block": self._refuse_to_end,
        }
        if self._before["connection"] is None:
            with _guard.allow_side_effects():
                connection_created.send(type(self._wrapper), connection=self._wrapper)
        driver.apply_settings()
        self._saved.watch_for_reloads(True)
        for other in self._others:
            other.execute_wrappers.insert(0, self._guard_other_database)

    def check_complete(self) -> None:
        if self._wrapper.needs_rollback:
            self._driver.was_rolled_back(self._wrapper.rollback_exc)
        self._driver.check_complete()

    def leave(self) -> None:
        if self._wrapper.connection is self._driver:
            self._wrapper.__dict__ = self._before
        for other in self._others:
            if self._guard_other_database in other.execute_wrappers:
                other.execute_wrappers.remove(self._guard_other_database)

    def attempt_closed(self, attempt: Attempt) -> None:
        self.leave()  # In case an interruption cut that short.
        self._saved.watch_for_reloads(False)
        if attempt.commit_state is not CommitState.COMMITTED:
            self._saved.restore()

    def _savepoint(self) -> None:
        """A nested atomic block asks for one too, and does without."""
        caller: Any = inspect.currentframe()
        if caller.f_back.f_code is transaction.savepoint.__code__:
            self._refuse_savepoint()

    def _refuse_savepoint(self, *_: object) -> None:
        raise self._driver.no_savepoints()

    def _set_rollback(self, rollback: bool) -> None:
        if rollback or self._wrapper.needs_rollback:  # Clearing the flag would undo nothing.
            self._driver.was_rolled_back(self._wrapper.rollback_exc)
        self._wrapper.needs_rollback = rollback

    def _refuse_to_end(self) -> None:
        raise self._driver.ended_by_hand("called commit(), rollback() or set_autocommit()")

    def _guard_other_database(
        self, execute: Callable[..., Any], text: str, params: Any, many: bool, context: Any
    ) -> Any:
        other = context["connection"]
        if sql.is_dml(text) and not isinstance(other.connection, AttemptConnection):
            _guard.check(_guard.Effect(f"a write to the Django database {printable(other.alias)}"))
        return execute(text, params, many, context)


def _note_save(instance: Any, using: str, **_: object) -> None:
    if (note := vars(connections[using]).get("note_save")) is not None:
        note(instance)


pre_save.connect(_note_save)  # A listener for deletions would cost Django its fast deletes.


class _OnCommit(list[Any]):
    """What Django adds to this list becomes one of our hooks."""

    def append(self, entry: Any) -> None:
        _, fn, robust = entry
        after_commit(_robust(fn) if robust and durable_call(fn) is None else fn)


def _robust(fn: Callable[[], object]) -> Callable[[], object]:
    @functools.wraps(fn, updated=())
    def run() -> object:
        try:
            return fn()
        except Exception as error:
            raise_if_interruption(error)
            _djangos_logger.exception("Error calling %s in on_commit() (%s).", name_of(fn), error)
            return None

    return run
