"""Shallow copies of a function's data in one attempt, and who changed what.

Each object is copied as the callback begins and as it ends. What changes while the callback waits
for an RPC or an `await`, or between its end and the rerun, was changed by someone else.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from functools import partial
from typing import Any, NamedTuple

from .._core.children import Child
from .._core.client import Listener
from .._core.runtime.objects import MISSING, container_base, items_of
from .code.paths import SAMPLE, Path
from .services import is_looked_into
from .states import LENGTH, Keeper, changed_parts, is_a_number, is_same, keeper_of, size_of

MOST_OBJECTS = 1000  # Of what was given. What the function's code changes has no limit.
_ITEMS_LIKE_AN_OBJECT = 10
# Only the first few objects are copied around each wait, and of a long one only its length.
_MOST_IN_WAITS, _LONGEST_IN_WAITS = 32, 100
_WAITS_KEPT = 16  # Before they are compared, so that their copies do not pile up.


class Difference(NamedTuple):
    """The parts of one object that an attempt has changed."""

    value: Any
    keeper: Keeper
    before: Any
    after: Any
    parts: set[Any]
    name: str = ""  # Of the variable that leads to the object, once a verdict has found that.
    guessed: Set[Any] = frozenset()  # Of the undone parts, those that may be another thread's.

    @property
    def is_keyed(self) -> bool:
        return isinstance(self.before, dict) and isinstance(self.after, dict)

    @property
    def growth(self) -> int:
        return len(self.after) - len(self.before)

    def moves(self) -> dict[Any, tuple[Any, Any]]:
        """Return the old and the new value of each part. A list that kept its length has parts."""
        if self.is_keyed:
            before, after = self.before, self.after
            return {key: (before.get(key, MISSING), after.get(key, MISSING)) for key in self.parts}
        if self.growth:
            return {None: (self.before, self.after)}
        pairs = enumerate(zip(self.before, self.after, strict=True))
        return {index: pair for index, pair in pairs if not is_same(*pair)}

    def at(self, parts: Set[Any]) -> "Difference":
        return self._replace(parts=set(parts))

    def now(self) -> Any:
        return self.keeper.copy(self.value)

    def write(self, state: Any, parts: set[Any]) -> None:
        """Give some parts of the object the values that they have in a state."""
        if parts and self.keeper.restore:
            self.keeper.restore(self.value, state, parts)


def are_of_numbers(differences: Iterable[Difference]) -> bool:
    """Tell whether each changed part was a number and still is one."""
    moves = [move for each in differences for move in each.moves().values()]
    return all([is_a_number(old) and is_a_number(new) for old, new in moves])


class Copies(Listener):
    """The copies of one attempt. `children` is the list of the threads and tasks that it starts."""

    def __init__(self, children: list[Child]) -> None:
        self.before: dict[int, Any] = {}  # By id, as are all the others.
        self.paths: dict[int, Path] = {}  # To the roots through which `add_all` found each.
        self.looks_around_waits = True
        self._after: list[list[Any]] | None = None  # In the order of the groups.
        self._groups: list[tuple[Keeper, list[Any]]] = []
        self._before: list[list[Any]] = []
        self._room = MOST_OBJECTS
        self._children = children
        self._ended_children = 0
        self._watched: list[tuple[Keeper, Any]] = []
        self._copiers: list[Callable[[], Any]] = []  # One for each that is watched.
        self._as_the_wait_began: list[Any] | None = None
        self._waits: list[tuple[list[Any], list[Any]]] = []
        self._by_others: dict[int, Difference] = {}

    def add(self, kind: type, values: list[Any], *, is_limited: bool) -> None:
        """Copy objects of one class. With `is_limited`, keep only the length of a long one."""
        keeper = keeper_of(kind)
        if keeper is None:
            return
        new = dict(zip(map(id, values), values, strict=True))
        if is_limited and container_base(kind):
            self._add(LENGTH, {k: v for k, v in new.items() if size_of(v) > MOST_OBJECTS})
        self._add(keeper, new)

    def add_all(
        self, path: Path, roots: list[Any], is_opened: Callable[[Any], Any] = id
    ) -> set[int]:
        """Copy the roots and their contents, the nearest first, and return all their ids.

        `is_opened` is asked of each object whether to look at it.
        """
        level, opened = roots, set[int]()
        while level and len(opened) < MOST_OBJECTS:
            inner: list[Any] = []
            for kind, values in by_class(level, is_looked_into).items():
                values = self._fitting(list(filter(is_opened, values)), kind, opened)
                self.add(kind, values, is_limited=True)
                if len(opened) < MOST_OBJECTS:
                    inner += itertools.chain.from_iterable(map(self._held_by, values))
            level = inner
        self.paths |= dict.fromkeys(opened, path)
        return opened

    def is_watched(self, value: object) -> bool:
        """Tell whether any change that someone else made to an object during a wait was seen."""
        is_among_them = any([each is value for _, each in self._watched])
        return is_among_them and size_of(value) <= _LONGEST_IN_WAITS

    def wait_began(self) -> None:
        """Copy the first few objects, unless the callback has work of its own going on."""
        children, self._as_the_wait_began = self._children, None
        while self._ended_children < len(children) and children[self._ended_children].has_ended():
            self._ended_children += 1
        if self.looks_around_waits and self._ended_children == len(children):
            self._as_the_wait_began = self._copy_the_watched()

    def wait_ended(self) -> None:
        began, self._as_the_wait_began = self._as_the_wait_began, None
        if began is not None:
            self._waits.append((began, self._copy_the_watched()))
        if len(self._waits) > _WAITS_KEPT:
            self._compare_waits()

    def callback_ended(self) -> None:
        self._after = self._copy_everything()

    def differences(self) -> dict[int, Difference]:
        """Find every change that was made while the callback ran, by any thread."""
        return self._compare(self._before, self._after or self._copy_everything())

    def changed_by_others(self) -> dict[int, Difference]:
        """Find the changes that were made during the callback's waits or after its end."""
        self._compare_waits()
        now = self._copy_everything()
        for difference in self._compare(self._after or now, now).values():
            self._note_anothers(difference)
        return self._by_others

    def _fitting(self, values: list[Any], kind: type, opened: set[int]) -> list[Any]:
        """Choose the values to open: those with a copy, and as many more as there is room for."""
        found = dict(zip(map(id, values), values, strict=True))
        for key in opened & found.keys():
            del found[key]
        is_a_container = container_base(kind)
        for key in list(itertools.filterfalse(self.before.__contains__, found)):
            if self._room <= 0:
                del found[key]
            size = size_of(found.get(key)) if is_a_container else 0
            self._room -= 1 + (size if size <= MOST_OBJECTS else SAMPLE) // _ITEMS_LIKE_AN_OBJECT
        opened.update(found)
        return list(found.values())

    def _add(self, keeper: Keeper, by_id: dict[int, Any]) -> None:
        for key in by_id.keys() & self.before.keys():
            del by_id[key]
        if not by_id:
            return
        values = list(by_id.values())
        states = list(map(keeper.copy, values))
        self._groups.append((keeper, values))
        self._before.append(states)
        self.before.update(zip(by_id, states, strict=True))
        for value in values[: _MOST_IN_WAITS - len(self._watched)]:
            self._watched.append((keeper, value))
            copy = (
                partial(_copy_unless_long, keeper) if container_base(type(value)) else keeper.copy
            )
            self._copiers.append(partial(copy, value))

    def _held_by(self, value: Any) -> list[Any]:
        """List what an object held as the attempt began. Of a long one, that is a sample."""
        state = self.before.get(id(value))
        if isinstance(state, dict | list):
            return list(state.values()) if isinstance(state, dict) else state
        return items_of(value, SAMPLE) if container_base(type(value)) else []

    def _copy_everything(self) -> list[list[Any]]:
        return [list(map(keeper.copy, values)) for keeper, values in self._groups]

    def _copy_the_watched(self) -> list[Any]:
        return list(map(operator.call, self._copiers))

    def _compare(self, olds: list[list[Any]], news: list[list[Any]]) -> dict[int, Difference]:
        found = {}
        for (keeper, values), *states in zip(self._groups, olds, news, strict=False):
            for value, old, new in zip(values, *states, strict=True):
                parts = changed_parts(old, new)
                if parts:
                    found[id(value)] = Difference(value, keeper, old, new, parts)
        return found

    def _compare_waits(self) -> None:
        while self._waits:
            for (keeper, value), old, new in zip(self._watched, *self._waits.pop(), strict=False):
                parts = changed_parts(old, new)
                if parts:
                    self._note_anothers(Difference(value, keeper, old, new, parts))

    def _note_anothers(self, difference: Difference) -> None:
        known = self._by_others.setdefault(id(difference.value), difference)
        known.parts.update(difference.parts)


def _copy_unless_long(keeper: Keeper, container: Any) -> Any:
    return (keeper if size_of(container) <= _LONGEST_IN_WAITS else LENGTH).copy(container)


def by_class(values: list[Any], is_wanted: Callable[[type], object]) -> dict[type, list[Any]]:
    """Group the values by class, and leave out the classes that are not wanted."""
    present = set(map(type, values))
    kinds = set(filter(is_wanted, present))
    if len(present) == 1:
        return dict.fromkeys(kinds, values)
    groups = defaultdict(list)
    for each in itertools.compress(values, map(kinds.__contains__, map(type, values))):
        groups[type(each)].append(each)
    return groups
