"""Finding the frameworks' objects and the files that belong to one call, and putting them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._core.options import Callback
from .._core.runtime import callables
from .._core.runtime.objects import container_base
from .code.binding import Objects
from .files import FilePosition
from .frameworks import (
    Memory,
    current_requests,
    is_an_instance,
    is_stream,
    note_for,
    search,
    stream_of,
)
from .holdings import Holdings
from .notes import Notes
from .services import ordinary_owners
from .spent import files_behind_a_memo, files_it_uses
from .survey import Survey

_FEW = 3


class Belongings:
    """The objects that go back before each rerun, whoever has changed them."""

    def __init__(self, callback: Callback, holdings: Holdings) -> None:
        self.files: dict[int, FilePosition] = {}  # By the id of the stream.
        self.globals: set[int] = set()  # Their ids. One that a request refers to stays shared.
        self._callback = callback
        self._holdings = holdings
        self._memory: Memory | None = None  # It stays so if no framework's object is found.
        self._given: list[object] = []  # A request does not own the containers among these.
        self._not_to_rewind: set[int] = set()  # The ids of files that others read too.
        self._held_files: list[FilePosition] = []  # Those that others can reach, as in `self`.

    def holds(self, value: object) -> bool:
        return self._memory is not None and self._memory.holds(value)

    def not_held(self, values: list[Any]) -> list[Any]:
        return values if self._memory is None else [v for v in values if not self.holds(v)]

    def note_what_was_given(self) -> None:
        """Note the objects that a quick look at the function and its arguments finds."""
        roots = [self._callback.given, *self._callback.arguments(), *current_requests()]
        self._given = search(roots, _is_wanted)
        self._note(self._given)

    def note_what_the_code_uses(self, survey: Survey, objects: Objects) -> None:
        """Note the objects that the function's code leads to, and even a file in `self`."""
        for path, is_all_of_them in survey.reached.items():
            sample = objects.sample(path) if is_all_of_them else objects.some_at(path)
            if _leads_to_one(sample):
                found = search(objects.at(path), _is_wanted)
                is_a_services = ordinary_owners(path, objects)
                self._note([each for each in found if stream_of(each) or not is_a_services])
        for path, stream in files_it_uses(survey, objects):
            if id(stream) not in self.files:
                self.files[id(stream)] = FilePosition(stream)
                self._held_files.append(self.files[id(stream)])
                if path.root.is_global:
                    self._not_to_rewind.add(id(stream))
            self._holdings.hold([stream], to_change=True)

    def note_an_item(self, item: list[Any]) -> None:
        """Note what an iterator has just given."""
        own = {id(each): each for each in search(item, note_for) if note_for(type(each))}
        if own:
            # The iterator may go on to change a related instance, and would not do that again.
            memory = self._started_memory()
            memory.note(
                *own.values(), skip=lambda each: is_an_instance(each) and id(each) not in own
            )

    @contextmanager
    def leaving_files_to_an_iterator(self) -> Iterator[None]:
        """Exempt each file that moves in the block, since a replayed iterator reads there."""
        positions = [(file, file.position_now()) for file in self.files.values()]
        try:
            yield
        finally:
            moved = [file for file, position in positions if file.position_now() != position]
            self._not_to_rewind.update(id(file.stream) for file in moved)

    def callback_ended(self) -> None:
        for file in self._held_files:
            file.callback_ended()

    def put_back(self, notes: Notes) -> set[int]:
        """Put back the objects, rewind the files that nothing depends on, and return their ids."""
        if self._memory is not None:
            self._memory.restore()
        but_not = self._not_to_rewind | self._holdings.shared
        behind_a_memo = files_behind_a_memo(notes) if self._held_files else set()
        for file in self._held_files:
            file.is_behind_a_memo |= id(file.stream) in behind_a_memo
            if file.has_moved_since() or file.is_behind_a_memo:
                but_not.add(id(file.stream))
        files = [file for key, file in self.files.items() if key not in but_not]
        # A text wrapper moves the file that it wraps, and has to have the last word.
        files.sort(key=lambda file: file.is_a_text_wrapper)
        return {id(file.stream) for file in files if file.rewind()}

    def _note(self, values: list[object]) -> None:
        if any(map(_is_wanted, set(map(type, values)))):
            self._started_memory().note(*values)
            for each in values:
                if is_stream(type(each)) and id(each) not in self.files:
                    self.files[id(each)] = FilePosition(each)

    def _started_memory(self) -> Memory:
        if self._memory is None:
            shared = getattr(callables.innermost(self._callback.given), "__globals__", {})
            held = *self._given, *list(shared.values())
            given = set(map(id, self._callback.arguments()))
            self.globals = set(map(id, list(shared.values()))) - given
            users_own = {id(each) for each in held if container_base(type(each))}
            self._memory = Memory(self.files, users_own)
        return self._memory


def _leads_to_one(sample: list[object]) -> bool:
    """Tell whether a sample has a framework's object or a file, or its first containers do."""
    kinds = set(map(type, sample))
    if any(map(container_base, kinds)):
        kinds.update(map(type, search(sample[:_FEW], _is_wanted)))
    return any(map(_is_wanted, kinds))


def _is_wanted(kind: type) -> bool:
    return note_for(kind) is not None or is_stream(kind)
