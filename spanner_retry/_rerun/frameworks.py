"""Putting back the frameworks' objects: requests, forms, model instances and uploads.

Such an object belongs to one request, so it goes back whoever has changed it. `search` finds them,
`note_for` knows each kind by the name of its class, and a `Memory` holds the copies. An object of
any other kind is left alone.

This module holds only the mechanism. Each framework's folder says how its own objects are copied,
in a module that is imported when the first class of that framework is met.
"""

import io
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple

from .._core.runtime import objects as peek
from .._core.runtime.callables import cached_by_class, class_names
from .files import FilePosition
from .states import ITEMS, Keeper, Snapshots, keeper_of


class Memory(Snapshots):
    """Copies of objects, and of the containers that they own, to be put back in place."""

    def __init__(self) -> None:
        super().__init__()
        # Every object that is noted, by its id. `None` leaves its attributes to the usual rules.
        self.objects: dict[int, object] = {}
        self.files: dict[int, FilePosition] = {}  # By the id of the stream.
        self.before_restoring: list[Callable[[], object]] = []
        self.after_restoring: list[Callable[[], object]] = []
        self.users_own: set[int] = set()  # The ids of containers that others hold too.
        self.stored: set[int] = set()  # The ids of containers whose every item goes to a store.
        self.own_data_stays = False  # True before a rerun for which none of that goes back.
        self.like_own_data: list[object] = []  # What has changed in these then stays too.
        self._pending: list[tuple[object, bool]] = []

    def note(self, *values: object, skip: Callable[[object], bool] = lambda _: False) -> None:
        """Copy each value of a known kind, and everything that the value owns."""
        self._pending += [(value, False) for value in values if note_for(type(value))]
        while self._pending:
            value, is_stored = self._pending.pop()
            note = note_for(type(value))
            if note and id(value) not in self.objects and not skip(value):
                self.objects[id(value)] = value
                note.take(self, value)
            elif not note and (is_stored or id(value) not in self.users_own):
                self.own(*self.copy(value), is_stored=is_stored)
                self.stored.update([id(value)] if is_stored else [])

    def copy(self, container: object, keeper: Keeper | None = None) -> list[Any]:
        """Copy one container and return its items, or return none if there is a copy already."""
        if (key := id(container)) in self.before:
            return []
        keeper = keeper or (type(container) in (dict, list) and keeper_of(type(container))) or ITEMS
        self.before[key] = state = keeper.copy(container)
        self._keepers[key], self._objects[key] = keeper, container
        items = [*state, *state.values()] if type(state) is dict else state
        inside = peek.fields_of(container) if peek.keeps_items_inside(type(container)) else {}
        return [*items, *inside.values()]

    def holds(self, value: object) -> bool:
        return self.objects.get(id(value)) is not None or id(value) in self.before

    def own(self, *values: object, is_stored: bool = False) -> None:
        """Queue the containers and the frameworks' objects that a noted object holds.

        What `is_stored`, such as a JSON field's value, goes back even if the user holds it too.
        """
        owned = [v for v in values if peek.container_base(type(v)) or note_for(type(v))]
        self._pending += [(each, is_stored) for each in owned]

    def forget(self, ids: set[int]) -> None:
        """Leave these containers as they are from now on."""
        self.before = {key: state for key, state in self.before.items() if key not in ids}

    def restore(self) -> None:
        """Put every container back as it was copied, between the frameworks' own steps."""
        for step in self.before_restoring:
            step()
        # An unchanged container is not touched, in case another thread is reading it.
        for each in self._compare(self.before, self._copy_everything()).values():
            each.write(each.before, each.parts)
        for step in self.after_restoring:
            step()


# How each kind of object is noted.


class Note(NamedTuple):
    """How to copy the objects of one class of a framework, and of its subclasses."""

    take: Callable[[Memory, Any], None]
    is_stored: bool = False  # True for a model instance or a session.
    stream_names: tuple[str, ...] = ()  # The attributes in which an upload may keep its stream.


MAPPED_CLASS = "sqlalchemy.<mapped>"  # The name for mapped classes, which share no base class.

# For each framework's package, our module whose `NOTES` has a `Note` by the name of each class.
_MODULES = {"sqlalchemy": "_sqlalchemy.notes", "starlette": "_web.starlette"}
_MODULES |= dict.fromkeys(["django", "rest_framework"], "django._notes")
_MODULES |= dict.fromkeys(["flask", "werkzeug"], "_web.flask")


@cached_by_class
def note_for(kind: type) -> Note | None:
    """Return the `Note` for a framework's class, or `None` for any other class."""
    for name in [MAPPED_CLASS] if hasattr(kind, "_sa_class_manager") else class_names(kind):
        module = _MODULES.get(name.partition(".")[0])
        notes: dict[str, Note] = import_module(f"..{module}", __package__).NOTES if module else {}
        if name in notes:
            return notes[name]
    return None


@cached_by_class
def is_stream(kind: type) -> bool:
    return issubclass(kind, io.IOBase) or "tempfile._TemporaryFileWrapper" in class_names(kind)


def is_a_file(kind: type) -> bool:
    """Tell whether a class is a stream's or an upload's."""
    return is_stream(kind) or bool((note_for(kind) or PLAIN).stream_names)


def is_an_instance(value: object) -> bool:
    """Tell whether a value is a session, or an instance of a Django or a SQLAlchemy model."""
    return (note_for(type(value)) or PLAIN).is_stored


def stream_of(value: object) -> object:
    """Return the stream of a file or of an upload, or else `None`."""
    while names := (note_for(type(value)) or PLAIN).stream_names:  # An upload may wrap another.
        value = next(iter([vars(value)[name] for name in names if name in vars(value)]), None)
    return value if is_stream(type(value)) else None


def note_attributes(memory: Memory, value: object) -> None:
    """Note an object's attributes and items, and the containers and the objects among them."""
    for each in [vars(value), value] if peek.container_base(type(value)) else [vars(value)]:
        memory.own(*memory.copy(each), is_stored=is_an_instance(value))


def note_upload(memory: Memory, upload: object) -> None:
    """Note an upload's attributes, and the position of its stream."""
    note_attributes(memory, upload)
    if (stream := stream_of(upload)) is not None:
        memory.files[id(stream)] = FilePosition(stream)


PLAIN = Note(note_attributes)
STORED = Note(note_attributes, is_stored=True)


# Finding the values that a call was given, without running any code of theirs.


# What the function's own code leads to is found in any case. This look is for what a library
# may change, and it must be quick however large an argument is.
FIRST_LOOK = 1000  # If so many values at each depth hold nothing of interest, the rest is skipped.


def search(roots: Iterable[object], is_wanted: Callable[[type], object]) -> list[object]:
    """List the roots, what functions among them carry, and the contents of the containers."""
    found = peek.with_what_they_carry(roots)
    for container in [each for each in found if peek.container_base(type(each))]:
        values = peek.everything_in([container], peek.container_base, FIRST_LOOK)
        is_of_interest = any(map(is_wanted, set(map(type, values))))
        found += peek.everything_in([container], peek.container_base) if is_of_interest else values
    return found
