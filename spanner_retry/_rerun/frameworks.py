"""Putting back the frameworks' objects: requests, forms, model instances and uploads.

Such an object belongs to one request, so it goes back whoever has changed it. `search` finds them,
`note_for` knows each kind by the name of its class, and a `Memory` holds the copies. An object of
any other kind is left alone.

This module holds only the mechanism. Each framework's folder says how its own objects are copied,
in a module that is imported when the first class of that framework is met.
"""

import functools
import gc
import io
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple

from .._core.runtime.callables import cached_by_class, class_names
from .._core.runtime.objects import container_base, fields_of, items_of
from .files import FilePosition
from .states import ITEMS, changed_parts, keeps_items_inside


class Memory:
    """Copies of objects, and of the containers that they own, to be put back in place."""

    def __init__(self, files: dict[int, FilePosition], users_own: set[int]) -> None:
        self.objects: dict[int, object] = {}  # Every object that is noted, by its id.
        self.files = files  # The key is the id of a stream. Each upload adds its stream.
        self.before_restoring: list[Callable[[], object]] = []
        self.after_restoring: list[Callable[[], object]] = []
        self._users_own = users_own  # The ids of containers that others hold too.
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._pending: list[tuple[object, bool]] = []

    def note(self, *values: object, skip: Callable[[object], bool] = lambda _: False) -> None:
        """Copy each value of a known kind, and everything that the value owns."""
        self._pending += [(value, False) for value in values if note_for(type(value))]
        while self._pending:
            value, is_stored = self._pending.pop()
            note = note_for(type(value))
            if note is not None:
                if id(value) not in self.objects and not skip(value):
                    self.objects[id(value)] = value
                    note.take(self, value)
            elif is_stored or id(value) not in self._users_own:
                self.own(*self.copy(value), is_stored=is_stored)

    def copy(self, container: object) -> list[Any]:
        """Copy one container and return its items, or return none if there is a copy already."""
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
        """Queue the containers and the frameworks' objects that a noted object holds.

        What `is_stored`, such as a JSON field's value, goes back even if the user holds it too.
        """
        owned = [each for each in values if container_base(type(each)) or note_for(type(each))]
        self._pending += [(each, is_stored) for each in owned]

    def restore(self) -> None:
        """Put every container back as it was copied, between the frameworks' own steps."""
        for step in self.before_restoring:
            step()
        for container, state in self._containers.values():
            # An unchanged container is not touched, in case another thread is reading it.
            parts = changed_parts(state, ITEMS.copy(container))
            if parts and ITEMS.restore:
                ITEMS.restore(container, state, parts)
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
_MODULES = {
    "django": "django._notes",
    "rest_framework": "django._notes",
    "sqlalchemy": "_sqlalchemy.notes",
    "flask": "_web.flask",
    "werkzeug": "_web.flask",
    "starlette": "_web.starlette",
}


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
    return is_stream(kind) or bool(_stream_names(kind))


def is_an_instance(value: object) -> bool:
    """Tell whether a value is a session, or an instance of a Django or a SQLAlchemy model."""
    note = note_for(type(value))
    return note is not None and note.is_stored


def stream_of(value: object) -> object:
    """Return the stream of a file or of an upload, or else `None`."""
    while names := _stream_names(type(value)):  # An upload may wrap another.
        value = next(iter([vars(value)[name] for name in names if name in vars(value)]), None)
    return value if is_stream(type(value)) else None


def _stream_names(kind: type) -> tuple[str, ...]:
    note = note_for(kind)
    return () if note is None else note.stream_names


def current_requests() -> list[object]:
    """List Flask's current request, which no one passes as an argument."""
    flask: Any = sys.modules.get("flask")
    if not hasattr(flask, "has_request_context") or not flask.has_request_context():
        return []
    return [flask.globals.request_ctx._get_current_object()]


def note_attributes(memory: Memory, value: object) -> None:
    """Note an object's attributes, and the containers and the frameworks' objects among them."""
    memory.own(*memory.copy(vars(value)))


def note_stored(memory: Memory, value: object) -> None:
    """Note a model instance or a session, all of whose contents are written to a store."""
    memory.own(*memory.copy(vars(value)), is_stored=True)
    if container_base(type(value)):
        memory.own(*memory.copy(value), is_stored=True)


def note_upload(memory: Memory, upload: object) -> None:
    """Note an upload's attributes, and the position of its stream."""
    note_attributes(memory, upload)
    stream = stream_of(upload)
    if stream is not None:
        memory.files[id(stream)] = FilePosition(stream)


PLAIN = Note(note_attributes)
STORED = Note(note_stored, is_stored=True)


# Finding the values that a call was given, without running any code of theirs.


# What the function's own code leads to is found in any case. This look is for what a library
# may change, and it must be quick however large an argument is.
DEEPEST = 5  # How many containers may be around a value.
FIRST_LOOK = 1000  # If so many values at each depth hold nothing of interest, the rest is skipped.
_OF_EACH_CONTAINER = 10  # The least read of each, so a long container hides no other.

_DICT_VIEWS = tuple(map(type, [{}.keys(), {}.values(), {}.items()]))


def search(roots: Iterable[object], is_wanted: Callable[[type], object]) -> list[object]:
    """List the roots, what functions among them carry, and the contents of the containers."""
    found: list[object] = []
    for value in with_what_functions_carry(roots):
        if container_base(type(value)) is None:
            found.append(value)
            continue
        values = _with_contents(value, FIRST_LOOK)
        if any(map(is_wanted, set(map(type, values)))):
            values = _with_contents(value, None)
        found += values
    return found


def with_what_functions_carry(roots: Iterable[object]) -> Iterable[object]:
    """List the roots, with the closures, defaults and bound arguments of any callables."""
    found: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if type(value) is FunctionType:
            cells = value.__closure__ or ()
            pending += *cells, *gc.get_referents(*cells)  # A cell may be empty.
            pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            pending.append(vars(value).get("__wrapped__"))
        elif type(value) is MethodType:
            pending += value.__self__, value.__func__
        elif type(value) is BuiltinMethodType:
            pending.append(value.__self__)
        elif issubclass(type(value), functools.partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif issubclass(type(value), _DICT_VIEWS):
            pending += gc.get_referents(value)  # Its dict.
    return found.values()


def _with_contents(root: object, most_at_a_depth: int | None) -> list[object]:
    """List a container and its contents, level by level, with a limit on each level."""
    found, level, opened = [root], [root], set[int]()
    for _ in range(DEEPEST):
        kinds = set(filter(container_base, set(map(type, level))))
        containers = {id(each): each for each in level if type(each) in kinds}
        unopened = [each for key, each in containers.items() if key not in opened]
        if not unopened:
            break
        opened.update(containers)
        most = None
        if most_at_a_depth is not None:
            del unopened[most_at_a_depth // _OF_EACH_CONTAINER :]
            most = most_at_a_depth // len(unopened)
        level = [item for each in unopened for item in items_of(each, most)]
        found += level
    return found
