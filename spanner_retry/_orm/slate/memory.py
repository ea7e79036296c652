"""Noting objects and the containers that they own, and putting them back in place."""

import operator
from collections.abc import Callable
from typing import Any

from .files import FilePosition
from .search import container_base, items_of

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
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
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
        self._containers[id(container)] = container, (items := list(items_of(container)))
        return items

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
        for container, items in self._containers.values():
            _refill(container, items)
        for step in self.after_restoring:
            step()


def _refill(container: Any, items: list[Any]) -> None:
    """One that has not changed is not touched, in case another thread is reading it."""
    now = list(items_of(container))
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    base = container_base(type(container))
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
        return
    noted = dict(zip(items[::2], items[1::2], strict=True))
    for key in base.keys(container) - noted.keys():
        base.__delitem__(container, key)
    if list(base.keys(container)) != list(noted):  # A key that was removed has lost its place.
        base.clear(container)
    for key, value in noted.items():
        base.__setitem__(container, key, value)
