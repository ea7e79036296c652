"""Finding the frameworks' objects and the files that belong to one call, and putting them back."""

import sys
from collections.abc import Iterator
from io import TextIOBase
from typing import Any

from .._core.options import Callback
from .._core.runtime import callables
from .._core.runtime.objects import container_base, everything_in, namespace_of
from .code.binding import Objects
from .files import FilePosition, is_readable
from .frameworks import Memory, is_an_instance, is_stream, note_for, search, stream_of
from .holdings import Holdings
from .services import ordinary_owners
from .spent import files_on
from .states import Difference, is_same
from .survey import Survey

_FEW = 3


class Belongings(Memory):
    """The objects that go back before each rerun, whoever has changed them."""

    def __init__(self, callback: Callback, holdings: Holdings) -> None:
        super().__init__()
        self.globals: set[int] = set()  # Their ids. One that a request refers to stays shared.
        self._callback, self._holdings = callback, holdings
        self._given: list[object] = []  # A request does not own the containers among these.

    def note_what_was_given(self) -> None:
        """Note the objects that a quick look at the function and its arguments finds."""
        roots = [self._callback.given, *self._callback.arguments(), *_current_requests()]
        self._given = search(roots, _is_wanted)
        self._note_any_among(self._given)

    def note_what_the_code_uses(self, survey: Survey, objects: Objects) -> None:
        """Note the objects that the function's code leads to, and even a file in `self`."""
        for path, is_all_of_them in survey.reached.items():
            if _leads_to_one(objects.at(path, "sample" if is_all_of_them else "some")):
                found = search(objects.at(path), _is_wanted)
                is_a_services = ordinary_owners(path, objects)
                self._note_any_among([v for v in found if stream_of(v) or not is_a_services])
        for path in survey.used:
            for stream in filter(is_readable, map(stream_of, files_on(path, objects))):
                if id(stream) not in self.files:
                    holders = objects.at(path.first(-1), "some")
                    self.files[id(stream)] = FilePosition(stream, holders, path.root.is_global)
                self._holdings.hold([stream], to_change=True)

    def note_an_item(self, item: list[Any]) -> None:
        """Note what an iterator has just given."""
        own = {id(each): each for each in search(item, note_for) if note_for(type(each))}
        if own:
            self._find_what_is_shared()
            # The iterator may go on to change a related instance, and would not do that again.
            self.note(*own.values(), skip=lambda v: is_an_instance(v) and id(v) not in own)

    def callback_ended(self) -> None:
        super().callback_ended()
        for file in self.files.values():
            file.end = file.position_now()

    def undone(self, survey: Survey, objects: Objects) -> Iterator[Difference]:
        """Give what the callback changed, apart from the caches that it made a framework fill.

        Outside a stored value, an attribute or a key counts only if the code assigns it, or the
        relation whose id it is, or if it is public and has another value of the same class. None
        counts in an instance that the code first reloads, since that undoes its changes anyway.
        After an error, only a list that is not stored gets its items back.
        """
        ours = [each for each in survey.changes if any(map(self.holds, objects.at(each.path)))]
        named = {f"{each.part[0]}{end}" for each in ours for end in ("", "_id")}
        reloads = [each for each in survey.touches if each.names & {"refresh", "refresh_from_db"}]
        early = [each.path for each in reloads if not ours or each.order < ours[-1].order]
        reloaded = {id(namespace_of(value)) for path in early for value in objects.at(path)}
        for key, each in self.differences().items():
            if each.is_keyed and key not in self.stored and key not in self.objects:
                moved = {name for name, move in each.moves().items() if _is_a_step(name, *move)}
                meant = moved | named & each.after.keys()
                each.parts.intersection_update(() if key in reloaded else meant)
            resets = each.parts if each.is_keyed or key in self.stored else set()
            yield each._replace(name="a request, a model instance or the like", resets=resets)

    def put_back(self, memo_holders: set[int]) -> None:
        """Put back the objects, and rewind the files that nothing depends on.

        After `if self.header is None: self.header = ...`, a rerun would take the header for a row.
        So a file stays where it is if its holder is among `memo_holders`, which are ids.
        """
        for key, file in self.files.items():
            file.is_behind_a_memo |= not memo_holders.isdisjoint(file.holders)
            was_moved = bool(file.holders) and file.position_now() != file.end
            file.must_stay |= was_moved or key in self._holdings.shared
        if self.own_data_stays:
            inside = map(id, everything_in(self.like_own_data, container_base))
            self.forget(self.differences().keys() & inside)
        self.restore()
        # A text wrapper moves the file that it wraps, and has to have the last word.
        for file in sorted(self.files.values(), key=lambda f: isinstance(f.stream, TextIOBase)):
            file.rewind()

    def _note_any_among(self, values: list[object]) -> None:
        if any(map(_is_wanted, set(map(type, values)))):
            self._find_what_is_shared()
            self.note(*values)
            streams = [v for v in values if is_stream(type(v)) and id(v) not in self.files]
            self.files |= {id(stream): FilePosition(stream) for stream in streams}

    def _find_what_is_shared(self) -> None:
        """Find the globals, and the user's own containers, before the first object is noted."""
        if not self.globals:
            function = callables.innermost(self._callback.given)
            shared = list(getattr(function, "__globals__", {}).values())
            given = *self._callback.arguments(), getattr(self._callback.function, "__self__", None)
            self.globals = set(map(id, shared)) - set(map(id, given))
            self.users_own = {id(v) for v in self._given + shared if container_base(type(v))}


def _is_a_step(name: object, old: object, new: object) -> bool:
    """Tell a change that was meant from one that a framework makes on a read or a save."""
    is_public = type(name) is str and not name.startswith(("_", "accessed"))
    return is_public and type(old) is type(new) and not is_same(old, new)


def _current_requests() -> list[object]:
    """List Flask's current request, which no one passes as an argument."""
    flask: Any = sys.modules.get("flask")
    is_serving = hasattr(flask, "has_request_context") and flask.has_request_context()
    return [flask.globals.request_ctx._get_current_object()] if is_serving else []


def _leads_to_one(sample: list[object]) -> bool:
    """Tell whether a sample has a framework's object or a file, or its first containers do."""
    return any(map(_is_wanted, set(map(type, sample + search(sample[:_FEW], _is_wanted)))))


def _is_wanted(kind: type) -> bool:
    return note_for(kind) is not None or is_stream(kind)
