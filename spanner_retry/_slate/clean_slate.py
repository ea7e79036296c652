"""One call's clean slate: noted before an attempt, and put back before its rerun."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

from .. import _guard
from .._call.context import AttemptContext, current, this_attempt
from .._call.options import Callback
from .._call.participant import Participant, Run
from .._call.seam import PluginAbort
from .._runtime import callables
from .._runtime.code.paths import SAMPLE, Path, container_base, follow
from .._runtime.code.scopes import SCALARS, Origin, Role
from .._runtime.drivers import Driver
from .._state.attempt import Attempt, work_listeners
from .files import FilePosition
from .frameworks import (
    Memory,
    current_requests,
    is_an_instance,
    is_stream,
    note_for,
    search,
    services_on,
    stream_of,
    with_what_functions_carry,
)
from .iterators import Recording, Recordings
from .own_data import CannotRerun, Holdings, OwnData, live
from .spent import check_nothing_is_spent, files_behind_a_memo, files_it_uses
from .survey import Survey

_FEW = 3


class CleanSlate(Participant):
    """Notes the function's data before each attempt, and puts it back before the next."""

    serves_mocks = True

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._holdings = Holdings(_holdings_of(current.get()))
        self._recordings = Recordings(callback, self._noting_the_next)
        self._memory: Memory | None = None  # It stays so if no framework's object is found.
        self._containers: list[object] = []  # The user's own, which a request does not own.
        self._iterator_used_the_transaction = False
        self._globals: set[int] = set()  # Their ids. One that a request refers to stays shared.
        self._not_to_rewind: set[int] = set()  # The ids of files that others read too.
        self._held_files: list[FilePosition] = []  # Those that others can reach, as in `self`.

        # Of the latest attempt.
        self._attempt: Attempt | None = None
        self._let_through = _guard.LetThrough()
        self._survey: Survey | None = None
        self._own_data = OwnData(self.is_put_back)
        self._rollback_hooks: list[partial[Any]] = []

    def around(self, run: Run, driver: Driver) -> Run:
        def run_on_a_clean_slate(txn: Any) -> Any:
            context = this_attempt()
            with _guard.Unwatched():
                if self._attempt is not None:
                    self._put_back(self._attempt, context)
                self._note(is_first=self._attempt is None)
            self._attempt, self._let_through = context.attempt, context.let_through
            return run(txn)

        return run_on_a_clean_slate

    def callback_ended(self, attempt: Attempt) -> None:
        self._own_data.callback_ended()
        for file in self._held_files:
            file.callback_ended()
        self._rollback_hooks = list(attempt.rollback_hooks)

    async def call_ended(self) -> None:
        self._holdings.let_go()
        self._survey, self._own_data = None, OwnData(bool)
        await self._recordings.close()

    def is_put_back(self, value: object) -> bool:
        """Whether it belongs to a framework's object that each rerun finds as it was."""
        return self._memory is not None and self._memory.holds(value)

    def _note(self, *, is_first: bool) -> None:
        """Copy all that the coming attempt may change, and hand it its replayed iterators."""
        survey = self._survey = Survey(self._callback)
        given = [*self._callback.arguments(), *survey.cells, *_contents(survey.cells)]
        given = [each for each in given if type(each) not in SCALARS]
        if not (given or survey.changes or survey.handed_on or self._may_hold_more()):
            return
        if is_first:
            self._note_the_frameworks_objects(survey)
            self._note_files(survey)
            self._recordings.start(survey)
        self._holdings.hold(given, to_change=False)
        own = self._own_data = OwnData(self.is_put_back)
        for variable in survey.variables:
            own.note_variable(variable)
        own.note_changes(survey.changes)
        for path in survey.within_others_reach:
            own.watch(path.root, path.root.some_at(path.steps))
        for recording in self._recordings:
            self._note_items(recording, recording.items)
        changed = own.to_put_back()
        if changed:
            self._holdings.hold(changed, to_change=True)
        self._recordings.replay()

    def _may_hold_more(self) -> bool:
        """Whether anything but its arguments can lead the function to something of its own."""
        fn = self._callback.given
        is_plain = type(fn) is FunctionType and not (fn.__closure__ or vars(fn))
        return not is_plain or bool(fn.__defaults__ or fn.__kwdefaults__ or current_requests())

    def _note_the_frameworks_objects(self, survey: Survey) -> None:
        """Note those that a quick look finds, and all that the function's code leads to."""
        roots = [self._callback.given, *self._callback.arguments(), *current_requests()]
        found = search(roots, _is_wanted)
        kinds = set(filter(container_base, set(map(type, found))))
        self._containers = [each for each in found if type(each) in kinds]
        samples = {path: path.root.some_at for path in survey.handed_on}
        samples |= {path: path.root.sample for path in survey.receivers}
        for origin, steps in [(each.path.root, each.path.steps) for each in survey.changes]:
            samples |= {Path(origin, steps[: end + 1]): origin.at for end in range(len(steps))}
        for path, sample in samples.items():
            if path.steps and path.root.role is not Role.SHARED:
                found += _wanted_at(path, sample(path.steps))
        if not any(map(_is_wanted, set(map(type, found)))):
            return
        memory = self._started_memory()
        memory.note(*found)
        for each in found:
            if is_stream(type(each)) and id(each) not in memory.files:
                memory.files[id(each)] = FilePosition(each)

    def _note_files(self, survey: Survey) -> None:
        """Note each file that the function's code uses, also if `self` or a global holds it."""
        for path, file in files_it_uses(survey):
            stream, noted = stream_of(file), self._started_memory().files
            if id(stream) not in noted:
                noted[id(stream)] = FilePosition(stream)
                self._held_files.append(noted[id(stream)])
                if path.root.is_global:
                    self._not_to_rewind.add(id(stream))
            self._holdings.hold([stream], to_change=True)

    def _rewind_files(self, memory: Memory, survey: Survey) -> set[int]:
        """Rewind those on whose position nothing else depends, and return their ids."""
        behind_a_memo = files_behind_a_memo(survey) if self._held_files else set()
        but_not = set(self._not_to_rewind)
        for file in self._held_files:
            if file.has_moved_since() or id(file.stream) in behind_a_memo:
                but_not.add(id(file.stream))
        with live.lock:
            return memory.rewind_files(but_not | self._holdings.shared)

    def _started_memory(self) -> Memory:
        if self._memory is None:
            shared = getattr(callables.innermost(self._callback.given), "__globals__", {})
            held = *self._containers, *list(shared.values())
            given = set(map(id, self._callback.arguments()))
            self._globals = set(map(id, list(shared.values()))) - given
            self._memory = Memory(note_for, {id(v) for v in held if container_base(type(v))})
        return self._memory

    @contextmanager
    def _noting_the_next(self, recording: Recording) -> Iterator[None]:
        """Watch an iterator as it produces an item, and then note that item."""
        files = list(self._memory.files.values()) if self._memory is not None else []
        positions = [file.position_now() for file in files]
        token = work_listeners.set((*work_listeners.get(), self._note_an_iterators_work))
        try:
            yield
        finally:
            with suppress(ValueError):  # An abandoned task is closed in someone else's context.
                work_listeners.reset(token)
            for file, position in zip(files, positions, strict=True):
                if file.position_now() != position:
                    self._not_to_rewind.add(id(file.stream))
        item = recording.items[-1:]
        if type(item[0]) in SCALARS:
            return
        own = {id(each): each for each in search(item, note_for) if note_for(type(each))}
        if own:
            # The iterator may go on to change a related instance, and would not do that again.
            self._started_memory().note(
                *own.values(), skip=lambda each: is_an_instance(each) and id(each) not in own
            )
        self._note_items(recording, item)

    def _note_an_iterators_work(self, attempt: Attempt) -> None:
        """Rule out a rerun, whose replay would leave out what was done to produce the items."""
        if attempt is self._attempt:
            self._iterator_used_the_transaction = True

    def _note_items(self, recording: Recording, items: list[Any]) -> None:
        """Survey an iterator's items, as if the function had been given a list of them."""
        survey, own = self._survey, self._own_data
        if survey is None or not items:
            return

        def moved(path: Path) -> Path:
            return Path(Origin(path.root.name, [items], path.root.role), path.steps, path.wraps)

        changes = [each for each in survey.changes if each.path.root.top is recording.source]
        own.note_changes(
            [each._replace(path=moved(each.path)) for each in changes if each.path.steps]
        )
        for path in [*survey.within_others_reach, *survey.receivers]:
            if path.steps and path.root.top is recording.source:
                for item in items:
                    values = [[item]]
                    for step in path.steps:
                        values = follow(values, step, SAMPLE)
                    own.watch(path.root, values)

    def _put_back(self, previous: Attempt, context: AttemptContext) -> None:
        """Undo what the previous attempt did in memory, or refuse the rerun."""
        assert self._survey is not None
        asked_for_it = _asked_for_its_retry(previous)
        is_lifted = self._let_through.was_lifted or context.options.policy.side_effects == "off"
        try:
            if self._iterator_used_the_transaction:
                raise CannotRerun(
                    "An iterator that was passed in used the database, or queued a hook, in an "
                    "attempt that was aborted, and cannot be run again",
                    "Create the iterator inside the function. Pass the QuerySet, the query or the "
                    "list itself",
                )
            if not (asked_for_it or is_lifted):
                left_to_a_hook = set(map(id, with_what_functions_carry(self._rollback_hooks)))
                with live.lock:
                    self._own_data.put_back(self._holdings.shared | self._globals, left_to_a_hook)
            rewound = set[int]()
            if self._memory is not None:
                self._memory.restore()
                rewound = self._rewind_files(self._memory, self._survey)
            if asked_for_it:
                self._recordings.go_on_in_the_closure()
            else:
                files = self._memory.files if self._memory is not None else {}
                check_nothing_is_spent(self._survey, self._recordings, files, rewound)
        except CannotRerun as refusal:
            error = context.attempt.misuse(*refusal.args)
            raise error from (previous.retry_reason.error if previous.retry_reason else None)


def puts_back(context: AttemptContext, value: object) -> bool:
    """Whether each rerun of this call finds a framework's object as the first attempt did."""
    slate = _slate_of(context)
    return slate is not None and slate.is_put_back(value)


def _slate_of(context: AttemptContext) -> CleanSlate | None:
    slates = context.participants.of_class(CleanSlate)
    return slates[0] if slates else None


def _holdings_of(context: AttemptContext | None) -> Holdings | None:
    slate = None if context is None else _slate_of(context)
    return None if slate is None else slate._holdings


def _wanted_at(path: Path, sample: list[object]) -> list[object]:
    """The frameworks' objects and the files on a path. Of a service's, only the files."""
    kinds = set(map(type, sample))
    if any(map(container_base, kinds)):
        kinds.update(map(type, search(sample[:_FEW], _is_wanted)))
    if not any(map(_is_wanted, kinds)):
        return []
    found = search(path.root.at(path.steps), _is_wanted)
    return [each for each in found if stream_of(each)] if services_on(path) else found


def _contents(cells: list[Any]) -> list[object]:
    return gc.get_referents(*cells)  # A cell may be empty.


def _asked_for_its_retry(attempt: Attempt) -> bool:
    reason = attempt.retry_reason
    if reason is None or isinstance(reason.error, PluginAbort):
        return False
    return reason.cause in ("forced", "retry_on")


def _is_wanted(kind: type) -> bool:
    return note_for(kind) is not None or is_stream(kind)
