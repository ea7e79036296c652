"""One call's reruns: its data is copied before an attempt, put back for a rerun, and checked."""

import inspect
from collections.abc import Callable, Iterator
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
from .._core.runtime.objects import SCALARS, with_what_they_carry
from .._core.runtime.wrappers import InSteps
from .._core.state.attempt import Attempt, AttemptAborted, work_listeners
from .belongings import Belongings
from .checks import Checks, NotDoneAgain
from .code.binding import Objects
from .code.scopes import read
from .copies import Copies
from .holdings import Holdings
from .iterators import Recording, Recordings
from .notes import Notes
from .spent import refuse_spent
from .survey import Survey, survey_code, survey_without_code
from .variables import ContextVariables
from .verdict import CannotRerun, Verdict
from .work import Work

_ITERATOR_DID_WORK = (
    "An iterator that was passed in used the database, or queued a hook, in an aborted attempt",
    "Create the iterator inside the function. Pass the QuerySet, the query or the list itself",
)
_GOING_ON = "%(problem)s; going on as the plain client would. %(fix)s"
_NO_COPIES = "We could not copy the function's data, so it cannot be run again", "Pass plain values"


class Reruns(Participant):
    """Notes the function's data before each attempt, and puts it back before the next.

    `is_through_an_orm` says that no rerun may go on after a refusal, since the ORM's own driver
    never reruns a function.
    """

    serves_mocks = True

    def __init__(self, callback: Callback, *, is_through_an_orm: bool) -> None:
        self._callback, self._is_through_an_orm = callback, is_through_an_orm
        caller = _reruns_of(current.get())
        self._holdings: Holdings = Holdings(None if caller is None else caller._holdings)
        self._belongings = Belongings(callback, self._holdings)
        self._recordings = Recordings(callback)
        self._variables = ContextVariables()
        self._checks = Checks()
        self._iterator_did_work = False
        self._has_given_up = False  # After a refusal that was only logged.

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
                go_back = previous is not None and self._put_back(previous, context)
                self._context, self._work = context, Work()
                copies = self._note(context, is_first=previous is None)
            self._variables.start_an_attempt(go_back=go_back)
            result = self._variables.run(run, txn)
            if driver.asynchronous and inspect.isawaitable(result):
                return InSteps(finish(result), partial(self._take_step, copies))
            return self._work.returned(result)

        async def finish(awaitable: Any) -> Any:
            return self._work.returned(await awaitable)

        return run_afresh

    def callback_ended(self, attempt: Attempt) -> None:
        """Copy the data again, and check a rerun that is about to commit."""
        context, notes = self._context, self._notes
        self._variables.end_an_attempt()
        if context is None or context.attempt is not attempt or notes is None:
            return
        notes.copies.callback_ended()
        self._belongings.callback_ended()
        self._work.hooks = attempt.hooks + attempt.stored_hooks
        self._rollback_hooks = list(attempt.rollback_hooks)
        is_to_commit = self._work.has_returned and attempt.error is None and attempt.may_commit
        if self._checks.earlier and is_to_commit and not self._has_given_up:
            with ignoring(CannotRerun, then=partial(self._refuse, context, None)):
                self._checks.check(notes, self._work, self._holdings.shared, self._variables)

    async def attempts_ended(self, attempt: Attempt) -> None:
        self._checks.give_back(self._notes)

    async def call_ended(self) -> None:
        self._holdings.let_go()
        self._context, self._notes, self._work, self._checks = None, None, Work(), Checks()
        await self._recordings.close()

    def _note(self, context: AttemptContext, *, is_first: bool) -> Copies:
        """Copy what the coming attempt may change, and replay the function's iterators."""
        call, self._notes = self._callback, None
        is_off = context.options.policy.side_effects == "off"
        for reader in [None] if is_off else [survey_code, survey_without_code]:
            copies = Copies(context.children)
            with ignoring(Exception):  # No fault of ours may stop an attempt. It only bars a rerun.
                if is_first:
                    self._belongings.note_what_was_given()
                objects = Objects(call.given, call.package, call.args, call.kwargs, call.before)
                survey = Survey() if reader is None else read(reader, objects)
                self._notes = self._notes_of(survey, objects, copies, is_first)
                break
        if copies.before:
            context.transaction.add_listener(copies)
        if copies.before or self._checks.earlier:
            context.transaction.add_listener(self._work)
        self._recordings.replay()
        return copies

    def _notes_of(self, survey: Survey, objects: Objects, copies: Copies, is_first: bool) -> Notes:
        flags = {path: objects.at(path) for path in survey.variables}
        notes = Notes(survey, objects, copies, self._belongings, flags)
        if is_first:
            self._belongings.note_what_the_code_uses(survey, objects)
            self._recordings.start(survey, objects, self._noting_the_next)
        sets = [each for each in survey.touches if each.method_call and "set" in each.names]
        self._variables.add([value for each in sets for value in objects.at(each.path)])
        paths = survey.cells + survey.given
        given = [v for path in paths for v in objects.at(path) if type(v) not in SCALARS]
        if given or survey.changes or any(survey.exposed.values()):
            self._holdings.hold(given, to_change=False)
            notes.note_everything()
            for recording in self._recordings.by_source.values():
                notes.note_items(recording.source, recording.items)
            changed = [value for rule in notes.rules for value in rule.values]
            self._holdings.hold(changed, to_change=bool(changed))
        if survey.guessed:
            notes.note_guesses(survey.guessed.changes)
        return notes

    def _take_step(self, copies: Copies, resume: Callable[..., Any], *arguments: object) -> Any:
        """Run an async callback up to its next `await`, and tell the copies of the waits."""
        copies.wait_ended()
        future = self._variables.run(resume, *arguments)
        copies.wait_began()
        return future

    @contextmanager
    def _noting_the_next(self, recording: Recording) -> Iterator[None]:
        """Watch an iterator produce an item, and then copy the item."""
        token = work_listeners.set((*work_listeners.get(), self._note_an_iterators_work))
        positions = {file: file.position_now() for file in self._belongings.files.values()}
        try:
            yield
        finally:
            for file, position in positions.items():  # A replay goes on reading where it stopped.
                file.must_stay |= file.position_now() != position
            with ignoring(ValueError):  # An abandoned task is closed in someone else's context.
                work_listeners.reset(token)
        item = recording.items[-1:]
        if type(item[0]) not in SCALARS:
            self._belongings.note_an_item(item)
            if self._notes is not None:
                self._notes.note_items(recording.source, item)

    def _note_an_iterators_work(self, attempt: Attempt) -> None:
        """Rule out a rerun, whose replay would leave out what was done to produce the items."""
        self._iterator_did_work |= self._context is not None and attempt is self._context.attempt

    def _put_back(self, previous: AttemptContext, context: AttemptContext) -> bool:
        """Undo what the previous attempt did in memory, or refuse the rerun.

        Returns whether the function's own data has gone back.
        """
        notes, reason = self._notes, previous.attempt.retry_reason
        cause = None if reason is None else reason.error
        asked_for_it = reason is not None and reason.cause in ("forced", "retry_on")
        asked_for_it &= not isinstance(cause, PluginAbort)
        was_lifted = previous.let_through.was_lifted or context.options.policy.side_effects == "off"
        may_undo = not (asked_for_it or was_lifted or self._has_given_up)
        refusing, verdict = ignoring(CannotRerun, then=partial(self._refuse, context, cause)), None
        with refusing:
            if self._iterator_did_work or notes is None:
                raise CannotRerun(*(_ITERATOR_DID_WORK if self._iterator_did_work else _NO_COPIES))
            left_to_a_hook = set(map(id, with_what_they_carry(self._rollback_hooks)))
            shared = self._holdings.shared | self._belongings.globals
            verdict = Verdict(notes, shared, left_to_a_hook, may_undo=may_undo)
            if not asked_for_it:
                self._checks.put_back(verdict, self._work)
        context.attempt.raise_if_cannot_commit()
        if notes is not None and not may_undo:  # What it has done again is not undone this time.
            self._checks.undone = self._checks.not_done_again(notes)
        self._belongings.own_data_stays = not may_undo
        self._belongings.put_back(set() if verdict is None else verdict.memo_holders())
        if asked_for_it:
            self._recordings.go_on_in_the_closure()
        elif notes is not None:
            self._checks.undone += self._belongings.undone(notes.survey, notes.objects)
            with refusing:
                refuse_spent(notes.survey, notes.objects, self._recordings, self._belongings.files)
        context.attempt.raise_if_cannot_commit()
        return may_undo and not self._has_given_up

    def _refuse(self, context: AttemptContext, cause: Any, refusal: CannotRerun) -> None:
        """Fail the attempt. Under `side_effects="warn"`, go on as the plain client would."""
        if context.options.policy.side_effects != "warn" or self._is_through_an_orm:
            context.attempt.misuse(*refusal.args).__cause__ = cause
            return
        problem, fix = refusal.args
        context.telemetry.warn(_GOING_ON, problem=problem, fix=fix)
        self._has_given_up = True
        self._checks.give_back(self._notes)
        if isinstance(refusal, NotDoneAgain):  # Its work may be wrong by our doing.
            context.attempt.retry_because("given_back", "callback", AttemptAborted(problem))


def puts_back(context: AttemptContext, value: object) -> bool:
    """Tell whether each rerun of this call finds a framework's object as the first attempt did."""
    reruns = _reruns_of(context)
    return reruns is not None and reruns._belongings.holds(value)


def _reruns_of(context: AttemptContext | None) -> Reruns | None:
    return None if context is None else next(iter(context.participants.of_class(Reruns)), None)
