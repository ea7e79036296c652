"""The way from a variable to an object, and following it without running the user's code."""

from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import UUID

from ..._core.runtime import objects

_PLAIN_KEYS = str, int, bytes, UUID
_LONGEST = 8
SAMPLE = 50


class Attribute(NamedTuple):
    name: str


class Item(NamedTuple):
    """An item of a container. With no field set, it is any of them."""

    key: object = objects.MISSING
    variable: Any = None  # The variable that holds the key.
    is_each: bool = False  # Whether the code goes through all of them, and does not pick one.
    is_a_slice: bool = False


class Result(NamedTuple):
    """What the call with that number returns."""

    call: int


ANY = Item()
EACH = Item(is_each=True)
SLICE = Item(is_a_slice=True)
WHOLE = Item(is_each=True, is_a_slice=True)  # `a[:]`
EVERY_ATTRIBUTE = Attribute("*")
DEEP = Attribute("**")  # Any number of steps, as in a walk through a tree.

Step = Attribute | Item


def item_under(key: object) -> Item:
    """Return the step to the item with a key, or to any item if the key is not a plain value."""
    return Item(key) if type(key) in _PLAIN_KEYS else ANY


class Path(NamedTuple):
    """A variable, and the attributes and items by which code gets from it to an object."""

    root: Any  # The name of a variable or a `Result`, and an `Origin` once the path is bound.
    steps: tuple[Step, ...] = ()
    wraps: int = 0  # How many new containers are around it, as after `list(...)`.

    def then(self, step: Step) -> "Path | None":
        """Extend the path by a step.

        It returns `None` for an attribute of a new container, which is nothing that was given.
        """
        if self.wraps:
            return Path(self.root, self.steps, self.wraps - 1) if type(step) is Item else None
        if DEEP in self.steps:
            return self
        is_a_loop = step not in (ANY, EACH) and step in self.steps
        is_endless = is_a_loop or len(self.steps) >= _LONGEST
        return Path(self.root, (*self.steps, DEEP if is_endless else step))

    def wrapped(self, times: int = 1) -> "Path":
        return Path(self.root, self.steps, min(self.wraps + times, 3))

    def and_below(self) -> "Path":
        """Widen a step into a tree to all that is below it, as a recursion goes on down."""
        return (self.steps and self.then(DEEP)) or self

    def first(self, count: int) -> "Path":
        """Return the path of the first `count` steps. With -1, drop the last step."""
        return Path(self.root, self.steps[:count])


def follow(values: list[Any], step: Step, most: int | None = None) -> list[Any]:
    """List where a step leads from each of `values`. `most` limits the items of one container."""
    if step == DEEP:
        return objects.everything_in(values, partial(_is_akin, set(map(type, values))), most)
    if step == EVERY_ATTRIBUTE:
        return [field for each in values for field in objects.fields_of(each).values()]
    if isinstance(step, Attribute):
        found = [objects.attribute_of(each, step.name) for each in values]
        return [each for each in found if each is not objects.MISSING]
    items, key = list[Any](), step.key
    for each in values:
        kind = type(each)
        if key is not objects.MISSING and issubclass(kind, dict) and dict.__contains__(each, key):
            items.append(dict.__getitem__(each, key))
        elif key is not objects.MISSING and issubclass(kind, dict):
            items += objects.items_inside(each, most) if kind is not dict else []
        elif objects.container_base(kind):  # A list's items may move, so a position says nothing.
            items += objects.items_of(each, most)
        elif kind not in _PLAIN_KEYS and hasattr(kind, "__iter__"):
            items += objects.items_inside(each, most)
    return items


def _is_akin(kinds: set[type], kind: type) -> bool:
    """Tell whether a deep walk enters a class: a record, or one from a module of `kinds`."""
    if issubclass(kind, type | ModuleType | FunctionType):
        return False
    return objects.is_record(kind) or kind.__module__ in [each.__module__ for each in kinds]
