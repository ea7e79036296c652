"""Noting objects and the containers that they own, and putting them back in place."""

import io
from collections.abc import Callable
from typing import Any

from .._runtime.code.paths import container_base, fields_of
from .files import FilePosition
from .states import ITEMS, keeps_items_inside

Note = Callable[["Memory", Any], None]  # Notes one object, of a kind that it knows.


class Memory:
    """`note_for` says how to note an instance of a class, or gives `None` to leave it alone."""

    def __init__(self, note_for: Callable[[type], Note | None], users_own: set[int]) -> None:
        self.note_for = note_for
        self.objects: dict[int, object] = {}  # All that are noted, by id.
        self.files: dict[int, FilePosition] = {}  # By the id of the stream.
        self.before_restoring: list[Callable[[], object]] = []
        self.after_restoring: list[Callable[[], object]] = []
        self._users_own = users_own  # The ids of containers that others hold too.
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._pending: list[tuple[object, bool]] = []

    def note(self, *values: object, skip: Callable[[object], bool] = lambda _: False) -> None:
        """Those that are of a known kind, and all that they own."""
        self._pending += [(value, False) for value in values if self.note_for(type(value))]
        while self._pending:
            value, is_stored = self._pending.pop()
            if (note := self.note_for(type(value))) is not None:
                if id(value) not in self.objects and not skip(value):
                    self.objects[id(value)] = value
                    note(self, value)
            elif is_stored or id(value) not in self._users_own:
                self.own(*self.copy(value), is_stored=is_stored)

    def copy(self, container: object) -> list[Any]:
        """Notes that container alone. Returns its items, unless it had been noted already."""
        if id(container) in self._containers:
            return []
        state = ITEMS.copy(container)
        self._containers[id(container)] = container, state
        items = [*state, *state.values()] if type(state) is dict else state
        if keeps_items_inside(type(container)):
            return [*items, *fields_of(container).values()]
        return items

    def holds(self, value: object) -> bool:
        return id(value) in self.objects or id(value) in self._containers

    def own(self, *values: object, is_stored: bool = False) -> None:
        """Notes what a noted object holds.

        What `is_stored`, such as a JSON field's value, goes back even if the user holds it too.
        """
        self._pending += [
            (value, is_stored)
            for value in values
            if container_base(type(value)) or self.note_for(type(value))
        ]

    def restore(self) -> None:
        for step in self.before_restoring:
            step()
        for container, state in self._containers.values():
            # One that has not changed is not touched, in case another thread is reading it.
            if ITEMS.restore and not ITEMS.is_same(state, ITEMS.copy(container), None):
                ITEMS.restore(container, state, None)
        for step in self.after_restoring:
            step()

    def rewind_files(self, but_not: set[int]) -> set[int]:
        """Returns the ids of those streams for which that could be done."""
        files = [file for key, file in self.files.items() if key not in but_not]
        # A text wrapper moves the file that it wraps, and has to have the last word.
        files.sort(key=lambda file: isinstance(file.stream, io.TextIOWrapper))
        return {id(file.stream) for file in files if file.rewind()}
