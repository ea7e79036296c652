"""Running a call through one of Django's connections, each attempt as an outermost atomic block.

While a callback runs, the connection has another `__dict__`, in which that block is open on our
DB-API connection. One assignment then puts everything back as it was, however the callback ends.

The block is a real `Atomic`, because some packages patch that class to follow transactions. It is
entered with the attempt and exited once the outcome is known, with stand-ins for the methods by
which it would begin and end a transaction of its own.
"""

import copy
import dataclasses
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any
from weakref import WeakKeyDictionary, ref

from django.db import OperationalError, connections, router, transaction
from django.db.backends.signals import connection_created
from django.db.models import QuerySet
from django.db.models.base import ModelState
from django.db.models.signals import pre_save

from .._core import guard
from .._core.client.dbapi import AttemptConnection, has_begun, open_transaction
from .._core.context import AttemptContext, current
from .._core.hooks import after_commit, stored_hook
from .._core.options import Options
from .._core.overrides import OVERRIDES, Fake
from .._core.participant import AttemptParticipant, Participant, Run
from .._core.runtime.callables import name_of
from .._core.runtime.fork import clear_after_fork
from .._core.runtime.interruptions import ignoring
from .._core.runtime.patches import wrap_once
from .._core.runtime.wrappers import around
from .._core.state.attempt import Attempt
from .._core.state.commit_state import CommitState
from .._core.state.outcome import Ending, cause_of_rollback, outcome_of
from .._orm import Binding
from .._rerun import puts_back
from ..errors import TransactionUsageError

# By alias: the settings that a connection was made with, and that connection.
_models: dict[str, tuple[object, Any]] = clear_after_fork({})


def bind(source: Any) -> Binding:
    """Make the binding for one of Django's connections."""
    wrapper = connections[source.alias]  # The models use the current thread's connection.
    if wrapper.vendor != "spanner":
        raise TransactionUsageError(
            f"The Django database {wrapper.alias!r} is {wrapper.display_name}, not Spanner. Name "
            "the one whose ENGINE is django_spanner, with connections[alias] or using=."
        )
    settings = wrapper.get_connection_params(), wrapper.instance._client
    known = _models.get(wrapper.alias)
    if known is None or known[0] != settings:
        known = _models[wrapper.alias] = settings, wrapper.get_new_connection(dict(settings[0]))
    return _DjangoBinding(known[1], wrapper)


def _without_writing(run: Run, wrapper: Any) -> Any:
    with wrapper.connection.refusing_writes():
        return run(wrapper)


class _DjangoBinding(Binding):
    """Runs each attempt of one call inside an `AtomicBlock`."""

    def __init__(self, model: Any, wrapper: Any) -> None:
        super().__init__(model)
        self._wrapper = wrapper
        self._block_class = AtomicBlock

    def check(self) -> None:
        """Refuse a call inside a transaction of Django's own."""
        wrapper = self._wrapper
        is_manual = wrapper.connection is not None and not wrapper.autocommit
        is_open = wrapper.in_atomic_block or (
            is_manual and (wrapper.settings_dict["AUTOCOMMIT"] or has_begun(wrapper.connection))
        )
        if is_open and not isinstance(wrapper.connection, AttemptConnection):
            raise TransactionUsageError(
                "This call is inside an open Django transaction, which it could not run again. "
                "Nothing was sent. Replace the enclosing transaction.atomic with "
                "spanner_retry.django.atomic. If ATOMIC_REQUESTS opened it, add "
                '"spanner_retry.django.AtomicRequestsMiddleware" to MIDDLEWARE.'
            )

    def start_call(self, options: Options) -> tuple[Any, Options]:
        stand_in = database_of_the_test(self._wrapper, self.database)
        if stand_in is None:
            return super().start_call(options)
        self._block_class = BlockInATest
        # Without savepoints, a rerun would find the writes of the attempt before.
        policy = dataclasses.replace(options.policy, max_attempts=1)
        return stand_in, dataclasses.replace(options, policy=policy)

    def _run(self, run: Run, context: AttemptContext) -> Any:
        """Run a function in the attempt's block, and open that block if it is not open yet."""
        wrapper = self._wrapper
        if context.function and context.function.is_read_only:
            run = functools.partial(_without_writing, run)
        if isinstance(wrapper.connection, AttemptConnection):  # The function joins an open block.
            return run(wrapper)
        block = context.participants.find(AtomicBlock, wrapper)
        if block is None or not block.is_open:
            block = self._block_class(wrapper, self._connect(context), context)
            context.participants.replace(block, wrapper)
        try:
            block.enter()
            result = run(wrapper)
            block.check_complete()
            return result
        finally:
            block.leave()
            block.end_if_on_another_thread()


# One attempt, as an outermost atomic block of Django's.


class AtomicBlock(AttemptParticipant):
    """Makes one of Django's connections a part of one attempt."""

    def __init__(self, wrapper: Any, driver: AttemptConnection, context: AttemptContext) -> None:
        self.is_open = False  # Whether the `Atomic` has been entered, and not yet exited.
        self._wrapper, self._driver, self._context = wrapper, driver, context
        self._saved = context.participant(SavedInstances)
        self._atomic = transaction.atomic(wrapper.alias)
        self._on_commit = OnCommit(context.attempt)
        self._on_exit: list[Any] = []  # What a package passed to `on_commit` as the block began.
        self._own_state = self._swapped_state = vars(wrapper)
        # A `connection_created` handler may have set an isolation level.
        if getattr(wrapper.connection, "isolation_level", None):
            driver.isolation_level = wrapper.connection.isolation_level

    def enter(self) -> None:
        """Point the connection at the attempt, for the callback or for a function that joins."""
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
            with guard.Unwatched():
                connection_created.send(type(wrapper), connection=wrapper)
        driver.apply_settings()
        if not self.is_open:
            self._enter_atomic()
        self._saved.watch_for_reloads(True)

    def check_complete(self) -> None:
        """Forbid the commit if Django has marked the block as failed, and collect its hooks."""
        if self._wrapper.needs_rollback:
            self._driver.was_rolled_back(self._driver.failure or self._wrapper.rollback_exc)
        self._driver.check_complete()
        self._on_commit.catch_up_with(self._wrapper.run_on_commit)

    def leave(self) -> None:
        """Give the connection its own `__dict__` back. A second call does nothing."""
        if vars(self._wrapper) is self._swapped_state:
            self._wrapper.__dict__ = self._own_state

    def end_if_on_another_thread(self) -> None:
        """End the block early, if the current thread is not the call's.

        Packages keep their state by thread, and the current thread will not see the outcome.
        """
        if threading.get_ident() != self._context.thread:
            self._exit_as_unknown()

    def attempt_closed(self, attempt: Attempt) -> None:
        self.leave()  # An interruption may have kept the function from leaving.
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
        """Give the connection a copy of its `__dict__`, in which a block is open."""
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
        """Enter the real `Atomic` as an outermost block, without letting it begin a transaction."""
        state = self._swapped_state
        state.update(autocommit=True, in_atomic_block=False, atomic_blocks=[])
        state.update(run_on_commit=self._on_exit, set_autocommit=_do_nothing)
        self.is_open = True
        self._atomic.__enter__()
        del state["set_autocommit"]
        state.update(autocommit=False, run_on_commit=self._on_commit)

    def _exit_as_unknown(self) -> None:
        """Leave the block after a Commit whose outcome is unknown.

        Django does the same when its own commit fails. But a cache must drop what may have changed,
        so what a package has left to be done on a commit is done too. django-cacheops has then
        closed its record of the transaction, and fails to close it again for the error.
        """

        def commit() -> None:
            raise OperationalError("The outcome of the commit is not known")

        with ignoring(OperationalError, IndexError), guard.Unwatched():
            self._exit_atomic(on_exit=self._on_exit, commit=commit)

    def _exit_atomic(
        self, error: BaseException | None = None, on_exit: Iterable[Any] = (), **changes: object
    ) -> None:
        """Exit the real `Atomic`, with stand-ins for its commit and its rollback."""

        def set_autocommit(_: bool) -> None:
            """Run the packages' callbacks, as Django does in the last step of `Atomic.__exit__`."""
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
        """Refuse a savepoint that the user asks for. A nested atomic block does without one."""
        caller: Any = inspect.currentframe()
        if caller.f_back.f_code is transaction.savepoint.__code__:
            self._refuse_savepoint()

    def _refuse_savepoint(self, *_: object) -> None:
        raise self._driver.no_savepoints()

    def _set_rollback(self, rollback: bool) -> None:
        """Ask for a rollback or withdraw that request, in place of Django's `set_rollback`.

        Only the outermost function can undo all of its work, so no other function may ask.
        """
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
    """Note an instance that is about to be saved, if its connection is in an attempt."""
    if (note := vars(connections[using]).get("note_save")) is not None:
        note(instance)


@around
def _noting_saves(save: Any, queryset: Any, /, objs: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `bulk_create` or `bulk_update` to note its objects, since it sends no signal."""
    if current.get() is not None:
        objs, using = list(objs), queryset._db or router.db_for_write(queryset.model)
        for instance in objs:
            _note_save(instance, using)
    return save(queryset, objs, *args, **kwargs)


wrap_once(QuerySet, "bulk_create", _noting_saves)
wrap_once(QuerySet, "bulk_update", _noting_saves)
pre_save.connect(_note_save)  # A listener for deletions would cost Django its fast deletes.


# `connection.run_on_commit` during an attempt: what Django adds to it becomes one of our hooks.


_djangos_logger = logging.getLogger("django.db.backends.base")


class OnCommit(list[Any]):
    """Django's list of `on_commit` callbacks, which queues each new entry as one of our hooks.

    An entry is a tuple of savepoints, a function, and whether that function is robust.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.hooks: list[tuple[Any, object]] = []  # Each entry, with its hook unless it is durable.
        self._attempt = attempt

    def append(self, entry: Any) -> None:
        _, fn, robust = entry
        is_durable = stored_hook(fn) is not None
        after_commit(_robust(fn) if robust and not is_durable else fn)
        self.hooks.append((entry, None if is_durable else self._attempt.hooks[-1]))
        super().append(entry)

    def catch_up_with(self, entries: list[Any]) -> None:
        """Make the hooks match `entries`, since a package may have edited or replaced the list."""
        wanted = {id(entry): entry for entry in entries}
        dropped = {id(hook) for entry, hook in self.hooks if id(entry) not in wanted}
        self._attempt.drop_hooks(dropped)
        known = {id(entry) for entry, _ in self.hooks}
        self[:] = [entry for key, entry in wanted.items() if key in known]
        for key, entry in wanted.items():
            if key not in known:
                self.append(entry)


def _robust(fn: Callable[[], object]) -> Callable[[], object]:
    """Wrap a callback so that its error is logged, as Django does for `robust=True`."""

    @functools.wraps(fn, updated=())
    def run() -> object:
        log = functools.partial(_djangos_logger.exception, "Error calling %s in on_commit() (%s).")
        with ignoring(Exception, then=functools.partial(log, name_of(fn))):
            return fn()
        return None

    return run


# Django's model instances that a call saves, and that outlive its attempts.


class _NotReloaded(ModelState):  # type: ignore[misc]
    """An instance's `_state` in a retry, until `refresh_from_db()` assigns to it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        super().__setattr__("__class__", ModelState)


class SavedInstances(Participant):
    """The instances that one call has saved, each as it was just before its first save.

    Django does not take a save back, so after an attempt that did not commit, a new instance would
    no longer be `adding`. For an instance that `_rerun` does not put back, such as a global, we
    cannot undo what the callback did before the save, and can only notice it done twice.
    """

    def __init__(self) -> None:
        # Both are keyed by `id(instance)`, since an instance hashes by its primary key.
        self._snapshots: dict[int, _InstanceState] = {}
        self._restored: dict[int, _InstanceState] = {}

    def note(self, instance: Any, context: AttemptContext) -> None:
        """Note an instance that is about to be saved, and refuse one that was changed twice."""
        known = self._restored.get(id(instance))
        name = known.changed_again() if known and known.instance() is instance else None
        if name is not None:
            raise context.attempt.misuse(
                f"A retry saved an instance of {type(instance).__name__} from outside the callback "
                f"again, and an aborted attempt has changed its `{name}`",
                "Pass it as an argument, load it inside the callback, or call its "
                "refresh_from_db() there first",
            )
        known = self._snapshots.get(id(instance))
        if known is None or known.instance() is not instance:
            self._snapshots[id(instance)] = _InstanceState(instance, puts_back(context, instance))

    def restore(self) -> None:
        """Put back each saved instance, after an attempt that did not commit."""
        for key, snapshot in self._snapshots.items():
            snapshot.restore()
            if not snapshot.is_put_back:
                self._restored[key] = snapshot
        self._snapshots = {}

    def watch_for_reloads(self, is_watching: bool) -> None:
        """Start or stop noticing which restored instances get a `refresh_from_db()`."""
        for snapshot in self._restored.values():
            if (instance := snapshot.instance()) is not None:
                kind = _NotReloaded if is_watching else ModelState
                object.__setattr__(instance._state, "__class__", kind)


class _InstanceState:
    """The fields of one instance, as they were before its first save."""

    def __init__(self, instance: Any, is_put_back: bool) -> None:
        self.is_put_back = is_put_back  # True if `_rerun` puts it back before each rerun.
        self.instance = ref(instance)
        names = {field.attname for field in instance._meta.concrete_fields} & vars(instance).keys()
        self._values: dict[str, Any] = {name: _copy(vars(instance)[name]) for name in sorted(names)}
        self._state = instance._state.adding, instance._state.db

    def restore(self) -> None:
        if (instance := self.instance()) is not None:
            vars(instance).update({name: _copy(value) for name, value in self._values.items()})
            instance._state.adding, instance._state.db = self._state

    def changed_again(self) -> str | None:
        """Name a field whose value may build on what an aborted attempt left, if there is one."""
        instance: Any = self.instance()
        if not isinstance(instance._state, _NotReloaded):
            return None
        for name, before in self._values.items():
            now = vars(instance).get(name)
            if name != instance._meta.pk.attname and _may_build_on(before, now):
                return name
        return None


def _copy(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict | list) else value


def _may_build_on(before: object, now: object) -> bool:
    """Tell whether a field's value may have been worked out from its earlier one.

    A new time, token or password hash differs on each attempt too, and does no harm.
    """
    if isinstance(before, str) and isinstance(now, str):
        return before != now and before in now
    return isinstance(before, Number | dict | list) and before != now


# A call inside `django.test.TestCase`, whose transaction is open already and never commits.
#
# The call is one on a fake database, whose `txn` is the test's real transaction.


_databases: WeakKeyDictionary[object, Fake] = WeakKeyDictionary()  # By the test's atomic block.


def database_of_the_test(wrapper: Any, real: Any) -> Fake | None:
    """Return the fake that keeps a test's keys, if a test case opened every open block."""
    blocks = wrapper.atomic_blocks
    if not blocks or not all(getattr(block, "_from_testcase", False) for block in blocks):
        return None
    wrapper.validate_no_broken_transaction()
    txn = open_transaction(wrapper.connection)
    if txn is None:
        return None
    database = _databases.setdefault(blocks[-1], Fake(txn, aborts=0))
    database.txn, database.name = txn, real.name
    return database


class BlockInATest(AtomicBlock):
    """An attempt's block in a `TestCase`, whose transaction takes over the ending and the hooks."""

    def attempt_closed(self, attempt: Attempt) -> None:
        super().attempt_closed(attempt)
        outcome = outcome_of(attempt)
        if outcome.ending is Ending.NOT_COMMITTED and not attempt.is_read_only:
            goes_on = [each for each in self._context.participants.all() if each.handles_rollback]
            if attempt.has_written or not goes_on:
                self._wrapper.set_rollback(True)
                self._wrapper.rollback_exc = outcome.error
        elif OVERRIDES.collect_hooks is None:
            entries = {id(hook): entry for entry, hook in self._on_commit.hooks}
            for hook in attempt.hooks:
                _, fn, robust = entries.get(id(hook), (None, hook, False))
                self._wrapper.on_commit(fn, robust)
            attempt.drop_hooks(set(map(id, attempt.hooks)))
