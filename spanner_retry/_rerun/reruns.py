"""One call's reruns: its data is copied before an attempt, put back for a rerun, and checked."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._core import guard
from .._core.context import AttemptContext, current, this_attempt
from .._core.options import Callback
from .._core.overrides import PluginAbort
from .._core.participant import Participant, Run
from .._core.runtime.drivers import Driver
from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import SCALARS
from .._core.state.attempt import Attempt, AttemptAborted, work_listeners
from .belongings import Belongings
from .checks import Checks, NotDoneAgain
from .code.binding import Objects
from .code.paths import Path
from .code.scopes import read
from .copies import Copies
from .frameworks import with_what_functions_carry
from .holdings import Holdings
from .iterators import Recording, Recordings
from .notes import Notes
from .running import ContextVariables, awaited_in_steps
from .spent import check_nothing_is_spent
from .survey import Survey, survey_code, survey_without_code
from .verdict import CannotRerun, Verdict
from .work import Work


class Reruns(Participant):
    """Notes the function's data before each attempt, and puts it back before the next.

    `is_through_an_orm` says that no rerun may go on after a refusal, since the ORM's own driver
    never reruns a function.
    """

    serves_mocks = True

    def __init__(self, callback: Callback, *, is_through_an_orm: bool) -> None:
        self._callback = callback
        self._is_through_an_orm = is_through_an_orm
        caller = _reruns_of(current.get())
        self._holdings: Holdings = Holdings(None if caller is None else caller._holdings)
        self._belongings = Belongings(callback, self._holdings)
        self._recordings = Recordings(callback)
        self._variables = ContextVariables()
        self._checks = Checks()
        self._iterator_did_work = False
        self._has_stopped_undoing = False  # After a refusal that was only logged.

        # Of the latest attempt.
        self._context: AttemptContext | None = None
        self._notes: Notes | None = None  # It stays so if they could not be taken.
        self._work = Work()
        self._rollback_hooks: list[partial[Any]] = []

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the callback, to put its data back before a rerun and to record its work."""

        def run_afresh(txn: Any) -> Any:
            context, previous = this_attempt(), self._context
            with guard.Unwatched():
                if previous is not None:
                    self._put_back(previous, context)
                self._context, self._work = context, Work()
                copies = self._note(context, is_first=previous is None)
            self._variables.callback_starting()
            try:
                result = self._variables.run(run, txn)
            finally:
                self._variables.pass_on()
            if driver.asynchronous and inspect.isawaitable(result):
                return finish(result, copies)
            self._work.returned(result)
            return result

        async def finish(awaitable: Any, copies: Copies) -> Any:
            result = await awaited_in_steps(awaitable, self._variables, copies)
            self._work.returned(result)
            return result

        return run_afresh

    def callback_ended(self, attempt: Attempt) -> None:
        """Copy the data again, and check a rerun that is about to commit."""
        context, notes = self._context, self._notes
        if context is None or context.attempt is not attempt or notes is None:
            return
        notes.copies.callback_ended()
        self._belongings.callback_ended()
        self._work.hooks = attempt.hooks + attempt.stored_hooks
        self._rollback_hooks = list(attempt.rollback_hooks)
        is_to_commit = self._work.has_returned and attempt.error is None and attempt.may_commit
        if self._checks and is_to_commit and not self._has_stopped_undoing:
            try:
                self._checks.check(notes.copies, self._work, self._holdings.shared)
            except CannotRerun as refusal:
                self._refuse(refusal, context, None)

    async def attempts_ended(self, attempt: Attempt) -> None:
        if self._notes is not None:
            self._checks.give_back(self._notes.copies)

    async def call_ended(self) -> None:
        self._holdings.let_go()
        self._context, self._notes, self._work, self._checks = None, None, Work(), Checks()
        await self._recordings.close()

    def _note(self, context: AttemptContext, *, is_first: bool) -> Copies:
        """Copy what the coming attempt may change, and replay the function's iterators."""
        callback, self._notes = self._callback, None
        is_off = context.options.policy.side_effects == "off"
        for reader in [None] if is_off else [survey_code, survey_without_code]:
            copies = Copies(context.children)
            with ignoring(Exception):  # No fault of ours may stop an attempt. It only bars a rerun.
                if is_first:
                    self._belongings.note_what_was_given()
                objects = Objects(
                    callback.given,
                    callback.package,
                    callback.before,
                    callback.after,
                    callback.kwargs,
                )
                survey = Survey() if reader is None else read(reader, objects)
                self._take_notes(
                    Notes(survey, objects, copies, self._belongings.not_held), is_first
                )
                break
        if copies.before:
            context.transaction.add_listener(copies)
        if copies.before or self._checks:
            context.transaction.add_listener(self._work)
        self._recordings.replay()
        return copies

    def _take_notes(self, notes: Notes, is_first: bool) -> None:
        survey, objects = notes.survey, notes.objects
        if is_first:
            self._belongings.note_what_the_code_uses(survey, objects)
            self._recordings.start(survey, objects, self._noting_the_next)
        self._variables.note(_values_at(survey.context_variables, objects))
        given = _values_at(survey.cells + survey.given, objects)
        given = [each for each in given if type(each) not in SCALARS]
        if given or survey.changes:
            self._holdings.hold(given, to_change=False)
            notes.note_everything()
            for recording in self._recordings:
                notes.note_items(recording.source, recording.items)
            changed = [value for rule in notes.rules for value in rule.values]
            self._holdings.hold(changed, to_change=bool(changed))
        self._notes = notes

    @contextmanager
    def _noting_the_next(self, recording: Recording) -> Iterator[None]:
        """Watch an iterator produce an item, and then copy the item."""
        token = work_listeners.set((*work_listeners.get(), self._note_an_iterators_work))
        try:
            with self._belongings.leaving_files_to_an_iterator():
                yield
        finally:
            with ignoring(ValueError):  # An abandoned task is closed in someone else's context.
                work_listeners.reset(token)
        item = recording.items[-1:]
        if type(item[0]) not in SCALARS:
            self._belongings.note_an_item(item)
            if self._notes is not None:
                self._notes.note_items(recording.source, item)

    def _note_an_iterators_work(self, attempt: Attempt) -> None:
        """Rule out a rerun, whose replay would leave out what was done to produce the items."""
        if self._context is not None and attempt is self._context.attempt:
            self._iterator_did_work = True

    def _put_back(self, previous: AttemptContext, context: AttemptContext) -> None:
        """Undo what the previous attempt did in memory, or refuse the rerun."""
        notes, reason = self._notes, previous.attempt.retry_reason
        cause = None if reason is None else reason.error
        asked_for_it = reason is not None and reason.cause in ("forced", "retry_on")
        asked_for_it &= not isinstance(cause, PluginAbort)
        is_to_stay = previous.let_through.was_lifted or self._has_stopped_undoing
        may_undo = not (asked_for_it or is_to_stay)
        try:
            self._check_can_rerun()
            assert notes is not None
            shared = self._holdings.shared | self._belongings.globals
            left_to_a_hook = set(map(id, with_what_functions_carry(self._rollback_hooks)))
            verdict = Verdict(notes, shared, left_to_a_hook, may_undo=may_undo)
            if may_undo:
                verdict.check()
            if not asked_for_it:
                self._checks.put_back(verdict, self._work)
        except CannotRerun as refusal:
            self._refuse(refusal, context, cause)
            context.attempt.raise_if_cannot_commit()
            may_undo = False
        (self._variables.put_back if may_undo else self._variables.keep)()
        if notes is None:
            return
        rewound = self._belongings.put_back(notes)
        if asked_for_it:
            self._recordings.go_on_in_the_closure()
            return
        try:
            check_nothing_is_spent(notes, self._recordings, self._belongings.files, rewound)
        except CannotRerun as refusal:
            self._refuse(refusal, context, cause)
            context.attempt.raise_if_cannot_commit()

    def _check_can_rerun(self) -> None:
        if self._iterator_did_work:
            raise CannotRerun(
                "An iterator that was passed in used the database, or queued a hook, in an "
                "attempt that was aborted, and cannot be run again",
                "Create the iterator inside the function. Pass the QuerySet, the query or the "
                "list itself",
            )
        if self._notes is None:
            raise CannotRerun(
                "We could not copy the function's data, so it cannot be run again after an abort",
                "Pass it plain values",
            )

    def _refuse(
        self, refusal: CannotRerun, context: AttemptContext, cause: BaseException | None
    ) -> None:
        """Fail the attempt. Under `side_effects="warn"`, go on as the plain client would."""
        if context.options.policy.side_effects != "warn" or self._is_through_an_orm:
            context.attempt.misuse(*refusal.args).__cause__ = cause
            return
        problem, fix = refusal.args
        message = "%(problem)s; going on as the plain client would. %(fix)s"
        context.telemetry.warn(message, problem=problem, fix=fix)
        self._has_stopped_undoing = True
        if self._notes is not None:
            self._checks.give_back(self._notes.copies)
        if isinstance(refusal, NotDoneAgain):  # Its work may be wrong by our doing.
            context.attempt.retry_because("given_back", "callback", AttemptAborted(refusal.args[0]))


def puts_back(context: AttemptContext, value: object) -> bool:
    """Tell whether each rerun of this call finds a framework's object as the first attempt did."""
    reruns = _reruns_of(context)
    return reruns is not None and reruns._belongings.holds(value)


def _reruns_of(context: AttemptContext | None) -> Reruns | None:
    found = [] if context is None else context.participants.of_class(Reruns)
    return found[0] if found else None


def _values_at(paths: list[Path], objects: Objects) -> list[Any]:
    return [value for path in paths for value in objects.at(path)]
