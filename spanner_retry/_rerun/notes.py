"""Noting the function's own data as an attempt begins: what may change, and what to do if it does.

Each change that the survey found in the code becomes a `Rule`, on the objects that its path now
leads to. Those are copied, and so is a part of whatever else the function was given.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import CellType, ModuleType
from typing import Any, NamedTuple

from .._core.runtime import objects as peek
from . import services
from .code.binding import Objects, Role
from .code.paths import ANY, EVERY_ATTRIBUTE, Attribute, Item, Path
from .code.scanning import How
from .copies import MOST_OBJECTS, Copies
from .frameworks import Memory, note_for
from .states import BUFFER, EVERYTHING, ITEMS, QUEUE, Difference, holds_items, keeper_of
from .survey import Change, Survey


class Treatment(enum.Enum):
    PUT_BACK = enum.auto()
    REFUSE = enum.auto()  # If it has changed, since we cannot put it back or must not.
    LEAVE = enum.auto()


class Rule(NamedTuple):
    """What to do about one change in the code, on the objects that its path led to."""

    change: Change
    values: list[Any]  # All of one class.
    part: object  # A key, the name of an attribute, or `EVERYTHING`.
    treatment: Treatment
    top: int  # The id of the variable's value.

    def covers(self, part: object) -> bool:
        return self.part is EVERYTHING or part is EVERYTHING or self.part == part

    @property
    def names_its_part(self) -> bool:
        """Tell whether the code spells out the attribute or the key."""
        return self.change.part != EVERY_ATTRIBUTE and self.change.part[0] is not peek.MISSING


@dataclass(eq=False, repr=False)
class Notes:
    """The rules and the copies of one attempt."""

    survey: Survey
    objects: Objects
    copies: Copies
    belongings: Memory  # What that holds goes back with its request, and needs no rule.
    # The values of the shared variables that the code assigns, and of such attributes of a class or
    # a module. No copy holds these, but one that stays changed may make a rerun skip a step.
    flags: dict[Path, list[Any]]
    rules: list[Rule] = field(default_factory=list)
    guesses: list[Rule] = field(default_factory=list)  # These put nothing back, and excuse nothing.
    # The ids of its own objects that code which we do not read has got. A change to one refuses the
    # rerun. Of a library, only a change to the public part of a record counts.
    exposed: set[int] = field(default_factory=set)
    exposed_to_the_user: set[int] = field(default_factory=set)  # Shared data too.
    _assigned: set[int] = field(default_factory=set)  # What the function assigns attributes of.

    def note_everything(self) -> None:
        """Copy what the function may change, and then the rest of its data."""
        self.copies.looks_around_waits = not self.survey.starts_unseen_work
        self._note(self.objects, lambda _: True)
        for path in self.survey.cells + self.survey.given:
            self.copies.add_all(path, self.objects.at(path))

    def flags_now(self, kind: type | None = None) -> list[Difference]:
        """Compare the flags with what they were. With `kind`, only those that are or were one."""
        now = self.objects.with_value([], None)  # It remembers no answer yet.
        flags = [Difference(None, ITEMS, old, now.at(p), set()) for p, old in self.flags.items()]
        return [each for each in flags if kind in (None, *map(type, each.before + each.after))]

    def note_guesses(self, changes: list[Change]) -> None:
        """Copy what the guessed changes lead to, and take it to be in the hands of unread code."""
        apart = replace(self, rules=self.guesses, _assigned=set())
        for change in changes:
            apart._note_change(change, self.objects)
        own = [rule for rule in self.guesses if rule.treatment is not Treatment.LEAVE]
        for exposed in self.exposed, self.exposed_to_the_user:
            exposed.update([id(value) for rule in own for value in rule.values])

    def note_items(self, iterator: object, items: list[Any]) -> None:
        """Note an iterator's items, as if the function had been given a list."""
        variables = [path for path in self.survey.given if self.objects.top(path) is iterator]
        objects = self.objects.with_value(variables, items)
        self._note(objects, lambda path: bool(path.steps) and objects.top(path) is items)

    def _note(self, objects: Objects, is_wanted: Callable[[Path], bool]) -> None:
        # Attributes go first, since they tell which objects are data and not services.
        for change in sorted(self.survey.changes, key=lambda each: type(each.part) is Item):
            if is_wanted(change.path):
                self._note_change(change, objects)
        # The function's own data comes first, since what is shared may use up the room for copies.
        for path in sorted(self.survey.exposed, key=lambda each: each.root.role is Role.SHARED):
            if is_wanted(path) and (self.survey.exposed[path] or not path.root.is_global):
                self._note_exposed(path, objects)

    def _note_exposed(self, path: Path, objects: Objects) -> None:
        """Copy what is handed to code that we do not read."""
        values = objects.at(path, "sample")[:MOST_OBJECTS]
        add_all, is_unknown = partial(self.copies.add_all, path), self.survey.exposed[path]
        buffers = [each for each in values if keeper_of(type(each)) is BUFFER]
        queues = [each for each in values if is_unknown and keeper_of(type(each)) is QUEUE]
        self._add_rules(Change(path, Item(""), How.CALLS), buffers + queues, objects)
        self.exposed_to_the_user |= add_all(values if is_unknown else []) | set(map(id, queues))
        if path.root.role is Role.SHARED or services.is_behind_a_service(path, objects):
            return
        if is_unknown:
            self.exposed |= add_all(values, lambda each: not services.is_a_service(each, path))
        else:
            records = [each for each in values if peek.is_record(type(each))]
            self.exposed |= add_all(records, lambda each: peek.is_data(type(each)))

    def _note_change(self, change: Change, objects: Objects) -> None:
        path, values = change.path, objects.at(change.path)
        owners = objects.at(path.first(-1)) if type(change.part) is Item and path.steps else []
        # An ORM puts back its own collections.
        if owners and self.belongings.holds(owners[0]):
            values = [each for each in values if type(each) is peek.container_base(type(each))]
        self._add_rules(change, values, objects)
        for length, step in enumerate(path.steps):
            # A message may stay overwritten, and `n = message.count; n += 1` does not change it.
            if type(step) is Item or not (change.only_overwrites or change.how is How.IN_PLACE):
                outer = Change(path.first(length), step, How.CALLS)
                self._add_rules(outer, objects.at(outer.path), objects, services.changes_with_parts)

    def _add_rules(self, change: Change, values: list[Any], objects: Objects, of: Any = id) -> None:
        """Copy the objects on which one change may be made, and add a rule for each class.

        `of` is asked of each class whether the change applies to it.
        """
        step = objects.with_its_key(change.part)
        is_an_attribute, part = type(step) is Attribute, step[0]  # Its name, or its key.
        part = EVERYTHING if part is peek.MISSING or step == EVERY_ATTRIBUTE else part
        is_a_store = change.how not in (How.CALLS, How.IN_PLACE)
        for kind, alike in peek.by_class(values, of).items():
            if self.belongings.objects:
                alike = [each for each in alike if not self.belongings.holds(each)]
            if not is_an_attribute and peek.keeps_items_inside(kind):
                inside = [inner for each in alike for inner in peek.fields_of(each).values()]
                self._add_rules(change._replace(part=ANY, how=How.CALLS), inside, objects)
            is_visible = is_an_attribute or holds_items(kind)
            if not alike or not (is_visible or (is_a_store and hasattr(kind, "__setitem__"))):
                continue
            treatment = self._treatment_of(change, kind, objects)
            if is_an_attribute and treatment is Treatment.PUT_BACK:
                self._assigned.update(map(id, alike))
            if is_an_attribute and issubclass(kind, type | ModuleType):
                flag = Path(change.path.root, (*change.path.steps, step))
                self.flags[flag] = objects.at(flag)
            if is_an_attribute and peek.container_base(kind):
                kind, alike = dict, list(map(peek.namespace_of, alike))
            if is_visible:
                self.copies.add(kind, alike, is_limited=treatment is Treatment.LEAVE)
            self.rules.append(Rule(change, alike, part, treatment, id(objects.top(change.path))))

    def _treatment_of(self, change: Change, kind: type, objects: Objects) -> Treatment:
        """Choose a treatment by who owns the data, and by whether we can write the class."""
        path, keeper = change.path, keeper_of(kind)
        if path.root.role is Role.SHARED or keeper is QUEUE:
            return Treatment.LEAVE
        if kind is CellType:  # A flag that is tested first may stand for something that was done.
            return Treatment.REFUSE if change.is_read_first else Treatment.PUT_BACK
        if type(change.part) is Attribute:
            is_shared = _is_a_shared_attribute(change, kind, objects)
            return Treatment.LEAVE if is_shared else Treatment.PUT_BACK
        known_as_data = set() if path.root.role is Role.RECEIVER else self._assigned
        if services.is_behind_a_service(path, objects, known_as_data):
            return Treatment.LEAVE
        if holds_items(kind) and keeper and keeper.restore:
            return Treatment.PUT_BACK
        is_a_cache = path.root.is_enclosed and not holds_items(kind)
        may_stay = is_a_cache or peek.keeps_items_inside(kind) or change.only_overwrites
        return Treatment.LEAVE if may_stay else Treatment.REFUSE


def _is_a_shared_attribute(change: Change, kind: type, objects: Objects) -> bool:
    """Tell whether an assignment is to a service's state.

    If the function makes it itself, and not through a method, that shows the object to be data.
    """
    path = change.path
    if path.root.role is Role.RECEIVER:
        return services.is_behind_a_service(Path(path.root, (*path.steps, change.part)), objects)
    owners = services.ordinary_owners(path, objects)
    # The binding of an ORM refuses to save such an instance twice changed.
    return bool(owners and note_for(kind)) or any(map(services.is_built_to_share, owners))
