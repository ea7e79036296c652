"""One call's clean slate: noted before its first attempt, and put back before each rerun."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import _guard
from ..._core import iterators
from ..._core.arguments import Callback
from ..._core.context import AttemptContext, this_attempt
from ..._core.participant import Participant, Run
from ..._rules.attempt import Attempt
from ..._runtime import callables
from ..._runtime.drivers import Driver
from .files import FilePosition
from .kinds import (
    current_requests,
    is_an_instance,
    is_stream,
    note_for,
    stream_of,
    validated_data_of,
)
from .memory import Memory
from .search import container_base, search


class CleanSlate(Participant):
    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._memory: Memory | None = None  # It stays so if there is nothing to note.
        self._attempt: Attempt | None = None  # The latest.
        self._given: list[object] = []
        self._iterator_used_the_database = False
        self._warned: set[str] = set()

    def around(self, run: Run, driver: Driver) -> Run:
        def run_on_a_clean_slate(txn: Any) -> Any:
            context = this_attempt()
            if self._attempt is None:
                self._note_what_is_given()
            else:
                self._put_back(context)
            self._attempt = context.attempt
            return run(txn)

        return run_on_a_clean_slate

    def _note_what_is_given(self) -> None:
        fn, arguments = self._callback.given, self._callback.arguments().values()
        self._given = given = search([fn, *arguments, *current_requests()], _is_wanted)
        for recording in self._callback.recordings.values():
            recording.watch = self._noting_the_next
        data = validated_data_of(self._callback)
        if not data and not any(map(_is_wanted, set(map(type, given)))):
            return
        memory = self._started_memory()
        memory.own(*data, is_stored=True)
        memory.note(*given)
        for each in given:
            if is_stream(type(each)) and id(each) not in memory.files:
                memory.files[id(each)] = FilePosition(each, is_upload=False)

    @contextmanager
    def _noting_the_next(self, items: list[object]) -> Iterator[None]:
        """An iterator's item is noted when it is first read."""
        attempt: Any = self._attempt
        statements = attempt.dbapi_statements
        try:
            yield
        finally:
            self._iterator_used_the_database |= attempt.dbapi_statements != statements
        if own := {id(each): each for each in search(items[-1:], note_for) if note_for(type(each))}:
            # The iterator may go on to change a related instance, and would not do that again.
            self._started_memory().note(
                *own.values(), skip=lambda each: is_an_instance(each) and id(each) not in own
            )

    def _started_memory(self) -> Memory:
        if self._memory is None:
            shared = getattr(callables.innermost(self._callback.given), "__globals__", {})
            held = *self._given, *list(shared.values())
            self._memory = Memory(note_for, {id(v) for v in held if container_base(type(v))})
        return self._memory

    def _put_back(self, context: AttemptContext) -> None:
        if self._iterator_used_the_database:
            raise context.attempt.misuse(
                "An iterator that was passed in used the database in an attempt that was aborted, "
                "and cannot be run again",
                "Pass the QuerySet or the query itself, and iterate over it inside the function",
            )
        arguments, files, rewound = self._callback.arguments(), list[FilePosition](), set[int]()
        if self._memory is not None:
            # A text wrapper moves the file that it wraps, and has to have the last word.
            files += self._memory.files.values()
            files.sort(key=lambda file: isinstance(file.stream, io.TextIOWrapper))
            with _guard.Unwatched():
                self._memory.restore()
                if not any(map(_may_read_a_file, arguments.values())):
                    rewound = {id(file.stream) for file in files if file.rewind()}
        for label, value in arguments.items():
            stream = stream_of(value)
            is_spent = (
                self._callback.is_spent(value) if stream is None else id(stream) not in rewound
            )
            if is_spent and label not in self._warned:
                self._warned.add(label)
                context.telemetry.log_one_shot_argument(label, callables.name_of(type(value)))


def puts_back(context: AttemptContext, value: object) -> bool:
    """Whether each rerun of this call finds `value` as the first attempt did."""
    slates = [each for each in list(context.participants.values()) if isinstance(each, CleanSlate)]
    return any(each._memory is not None and id(value) in each._memory.objects for each in slates)


def _is_wanted(kind: type) -> bool:
    return note_for(kind) is not None or is_stream(kind)


def _may_read_a_file(value: object) -> bool:
    """It would go on from where it stopped, and so give some of a rewound file's lines twice."""
    return stream_of(value) is None and iterators.may_read_elsewhere(value)
