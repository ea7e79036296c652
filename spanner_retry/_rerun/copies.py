"""Shallow copies of a function's data in one attempt, and who changed what.

Each object is copied as the callback begins and as it ends. What changes while the callback waits
for an RPC or an `await`, or between its end and the rerun, was changed by someone else.
"""

import itertools
from typing import Any

from .._core.children import Child
from .._core.client import Listener
from .._core.runtime import objects as peek
from .._core.runtime.wrappers import Function
from .code.paths import SAMPLE, Path
from .services import is_looked_into
from .states import LENGTH, Difference, Keeper, Snapshots, States, keeper_of

MOST_OBJECTS = 1000  # Of what was given. What the function's code changes has no limit.
_ITEMS_LIKE_AN_OBJECT = 10
# Only the first few objects are copied around each wait, and of a long one only its length.
_MOST_IN_WAITS, _LONGEST_IN_WAITS = 32, 100
_WAITS_KEPT = 16  # Before they are compared, so that their copies do not pile up.


class Copies(Snapshots, Listener):
    """The copies of one attempt. `children` is the list of the threads and tasks that it starts."""

    def __init__(self, children: list[Child]) -> None:
        super().__init__()
        self.paths: dict[int, Path] = {}  # To the roots through which `add_all` found each.
        self.looks_around_waits = True
        self._room = MOST_OBJECTS
        self._children = children
        self._ended_children = 0
        self._watched: list[int] = []  # Those that are copied around a wait.
        self._as_the_wait_began: States | None = None
        self._waits: list[tuple[States, States]] = []
        self._by_others: dict[int, Difference] = {}

    def add(self, kind: type, values: list[Any], *, is_limited: bool) -> None:
        """Copy objects of one class. With `is_limited`, keep only the length of a long one."""
        if is_limited and peek.container_base(kind):
            self._add(LENGTH, [each for each in values if peek.size_of(each) > MOST_OBJECTS])
        if keeper := keeper_of(kind):
            self._add(keeper, values)

    def add_all(self, path: Path, roots: list[Any], is_opened: Function = id) -> set[int]:
        """Copy the roots and their contents, the nearest first, and return all their ids.

        `is_opened` is asked of each object whether to look at it.
        """
        level, opened = roots, set[int]()
        while level and len(opened) < MOST_OBJECTS:
            inner: list[Any] = []
            for kind, values in peek.by_class(level, is_looked_into).items():
                values = self._fitting(list(filter(is_opened, values)), opened)
                self.add(kind, values, is_limited=True)
                if len(opened) < MOST_OBJECTS:
                    inner += itertools.chain.from_iterable(map(self._held_by, values))
            level = inner
        self.paths |= dict.fromkeys(opened, path)
        return opened

    def is_watched(self, value: object) -> bool:
        """Tell whether any change that someone else made to an object during a wait was seen."""
        return id(value) in self._watched and peek.size_of(value) <= _LONGEST_IN_WAITS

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

    def changed_by_others(self) -> dict[int, Difference]:
        """Find the changes that were made during the callback's waits or after its end."""
        self._waits.append((self._after or {}, self._copy_everything()))
        self._compare_waits()
        return self._by_others

    def _fitting(self, values: list[Any], opened: set[int]) -> list[Any]:
        """Choose the values to open: those with a copy, and as many more as there is room for."""
        found = {key: each for each in values if (key := id(each)) not in opened}
        for key in list(itertools.filterfalse(self.before.__contains__, found)):
            if self._room <= 0:
                del found[key]
            size = peek.size_of(found.get(key))
            self._room -= 1 + (size if size <= MOST_OBJECTS else SAMPLE) // _ITEMS_LIKE_AN_OBJECT
        opened.update(found)
        return list(found.values())

    def _add(self, keeper: Keeper, values: list[Any]) -> None:
        new = {key: each for each in values if (key := id(each)) not in self.before}
        self._keepers |= dict.fromkeys(new, keeper)
        self._objects |= new
        self.before.update(zip(new, map(keeper.copy, new.values()), strict=True))
        self._watched += itertools.islice(new, _MOST_IN_WAITS - len(self._watched))

    def _held_by(self, value: Any) -> list[Any]:
        """List what an object held as the attempt began. Of a long one, that is a sample."""
        state = self.before.get(id(value))
        if isinstance(state, dict | list):
            return list(state.values()) if isinstance(state, dict) else state
        return peek.items_of(value, SAMPLE) if peek.container_base(type(value)) else []

    def _copy_the_watched(self) -> States:
        return {key: _copy_briefly(self._keepers[key], self._objects[key]) for key in self._watched}

    def _compare_waits(self) -> None:
        while self._waits:
            for key, difference in self._compare(*self._waits.pop()).items():
                self._by_others.setdefault(key, difference).parts.update(difference.parts)


def _copy_briefly(keeper: Keeper, value: Any) -> Any:
    """Copy an object, or only the length of a long container."""
    return (keeper if peek.size_of(value) <= _LONGEST_IN_WAITS else LENGTH).copy(value)
