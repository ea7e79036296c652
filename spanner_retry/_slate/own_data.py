"""The function's own data in one attempt: noting it, and then putting it back or refusing to.

Each object is copied twice, as the callback begins and as it ends. If it has changed again by the
time of the rerun, someone else did that, so it is shared. What is shared is never put back.
"""

import enum
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from .._runtime.callables import cached_by_class, class_names, printable
from .._runtime.code.paths import (
    MISSING,
    Attribute,
    Item,
    Path,
    Step,
    container_base,
    contents,
    fields_of,
    has_a_namespace,
    is_record,
    slots_of,
)
from .._runtime.code.scopes import Origin, Role
from .._runtime.fork import reset_now_and_after_fork
from . import states
from .frameworks import note_for, services_on
from .states import Keeper, Parts
from .survey import EVERY_ATTRIBUTE, AssignedVariable, Change

# How much we watch of what is handed to a library. What the user's code changes has no limit.
_MOST_WATCHED = 25
_LARGEST_WATCHED = 1000


class Treatment(enum.Enum):
    PUT_BACK = enum.auto()
    REFUSE = enum.auto()  # If it has changed, since we cannot tell whose change that is.
    LEAVE = enum.auto()  # It is shared, so all that matters is whether items were taken.


class CannotRerun(Exception):
    """The problem, and the fix."""


_RETURN_IT = (
    "Return the new value from the function instead, or undo the change in after_rollback()"
)


@dataclass
class _Group:
    """Objects of one class that are changed in one way."""

    origin: Origin
    values: list[Any]
    keeper: Keeper
    treatment: Treatment
    parts: Parts = None
    takes: bool = False
    before: list[Any] = field(init=False)
    after: list[Any] | None = None

    def __post_init__(self) -> None:
        self.before = self.copy()

    def copy(self) -> list[Any]:
        return list(map(self.keeper.copy, self.values))


class OwnData:
    """The copies that were made for one attempt.

    `is_a_frameworks` says which objects are put back in any case, with a request's.
    """

    def __init__(self, is_a_frameworks: Callable[[object], bool]) -> None:
        self._groups: list[_Group] = []
        self._assigned: set[int] = set()  # The objects that the function assigns attributes of.
        self._watched: set[int] = set()
        self._is_a_frameworks = is_a_frameworks

    def to_put_back(self) -> list[object]:
        groups = [group for group in self._groups if group.treatment is not Treatment.LEAVE]
        return [value for group in groups for value in group.values]

    def note_variable(self, variable: AssignedVariable) -> None:
        treatment = Treatment.REFUSE if variable.is_tested_first else Treatment.PUT_BACK
        origin = Origin(variable.name, [variable.cell])
        self._groups.append(_Group(origin, origin.values, states.CELL, treatment))

    def note_changes(self, changes: Iterable[Change]) -> None:
        """Copy the part of each object that the function may change.

        Attributes go first, since they tell which objects are data and not services.
        """
        for change in sorted(changes, key=lambda each: type(each.part) is Item):
            origin = change.path.root
            if change.path.wraps or (origin.role is Role.SHARED and not _may_take(change)):
                continue
            if type(change.part) is Attribute:
                self._note_attribute(change, change.part.name)
            else:
                self._note_items(change, origin.at(change.path.steps))
            for length, step in enumerate(change.path.steps):  # Such a dict adds what is asked for.
                if type(step) is Item and origin.role is not Role.SHARED:
                    path = Path(origin, change.path.steps[:length])
                    parents = _by_class(origin.at(path.steps))
                    for kind in [kind for kind in parents if issubclass(kind, defaultdict)]:
                        self._note_items(Change(path, step), parents[kind])

    def watch(self, origin: Origin, values: list[Any]) -> None:
        """Note objects that go to code which we do not read."""
        pending = deque([each for each in values[:_MOST_WATCHED] if is_record(type(each))])
        most = len(self._watched) + _MOST_WATCHED
        for each in values:
            if states.is_a_buffer(type(each)):
                self._groups.append(_Group(origin, [each], states.BUFFER, Treatment.PUT_BACK))
        while pending and len(self._watched) < most:
            value = pending.popleft()
            if id(value) in self._watched or self._is_a_frameworks(value):
                continue
            self._watched.add(id(value))
            if is_record(type(value)):  # A cached property may add an attribute.
                group = _Group(origin, [value], states.FIELDS, Treatment.REFUSE)
                group.parts = [name for name in group.before[0] if not name.startswith("_")]
                self._groups.append(group)
                inner = [group.before[0][name] for name in group.parts]
            elif container_base(type(value)).__len__(value) <= _LARGEST_WATCHED:
                self._groups.append(_Group(origin, [value], states.ITEMS, Treatment.REFUSE))
                inner = contents(value, _MOST_WATCHED)
            else:
                continue
            pending += [each for each in inner if _has_contents(type(each))]

    def callback_ended(self) -> None:
        for group in self._groups:
            group.after = group.copy()

    def put_back(self, shared: set[int], left_to_a_hook: set[int]) -> None:
        """Undo the function's own changes, or refuse the rerun.

        Both sets hold ids. Nothing is changed if this raises `CannotRerun`.
        """
        to_restore: list[tuple[_Group, Any, Any]] = []
        to_refuse: list[tuple[_Group, Any, Any, Any]] = []
        explained: dict[int, list[Parts]] = defaultdict(list)  # The function's own changes.
        for group in self._groups:
            is_same, top = group.keeper.is_same, id(group.origin.top)
            now = group.copy()
            each_state = zip(group.values, group.before, group.after or now, now, strict=True)
            for value, before, after, current in each_state:
                if is_same(before, after, group.parts) or {id(value), top} & left_to_a_hook:
                    continue
                is_shared = bool({id(value), top} & shared) or not is_same(after, current, None)
                if is_shared or group.treatment is Treatment.LEAVE:
                    _check_nothing_was_taken(group, before, after, current)
                elif group.treatment is Treatment.PUT_BACK and group.keeper.restore is not None:
                    to_restore.append((group, value, before))
                    explained[id(value)].append(group.parts)
                else:
                    to_refuse.append((group, value, before, after))
        for group, value, before, after in to_refuse:
            if not _is_explained(group, before, after, explained[id(value)]):
                raise _cannot_tell(group)
        for group, value, before in reversed(to_restore):  # The earliest note has the last word.
            assert group.keeper.restore is not None
            group.keeper.restore(value, before, group.parts)

    def _note_attribute(self, change: Change, name: str) -> None:
        """Copy one attribute of each object on a path, or all of them if a setter may run."""
        origin = change.path.root
        treatment = _treatment_of(origin, (*change.path.steps, change.part))
        for kind, values in _by_class(origin.at(change.path.steps)).items():
            if treatment is Treatment.LEAVE:
                self._note_a_shared_attribute(origin, values, name)
                continue
            if note_for(kind) is not None and services_on(change.path):
                continue  # It is shared. Its ORM's binding refuses to save it twice changed.
            if note_for(kind) is not None:
                # An object of another live session, which would fetch a value that it lacks.
                values = [v for v in values if not self._is_a_frameworks(v) and name in vars(v)]
            if issubclass(kind, type | ModuleType) or not values:
                continue
            self._assigned.update(map(id, values))
            keeper, parts = _way_to_keep(kind, name, name in fields_of(values[0]))
            self._groups.append(_Group(origin, values, keeper, treatment, parts))
            if keeper is states.FIELDS and parts is None:  # Its setter may write somewhere else.
                fields = [pair for each in values for pair in fields_of(each).items()]
                private = [value for name, value in fields if name.startswith("_")]
                self._add_containers(origin, private, treatment)

    def _note_a_shared_attribute(self, origin: Origin, owners: list[Any], name: str) -> None:
        """Notice items that leave a shared list when its attribute is assigned.

        As in `batch, self.pending = self.pending, []`, which takes the items too.
        """

        def items(owner: object) -> list[Any]:
            value: Any = fields_of(owner).get(name)
            return list(value) if type(value) in (list, deque) else [MISSING]

        keeper = states.ITEMS._replace(copy=items, restore=None)
        self._groups.append(_Group(origin, owners, keeper, Treatment.LEAVE))

    def _note_items(self, change: Change, values: list[Any]) -> None:
        """Copy the containers on a path, or only the key that the function stores under."""
        origin, part = change.path.root, change.part
        treatment = _treatment_of(origin, change.path.steps)
        if origin.is_enclosed and set(map(id, services_on(change.path))) - self._assigned:
            treatment = Treatment.LEAVE
        owners = origin.at(change.path.steps[:-1])
        if change.path.steps and owners and self._is_a_frameworks(owners[0]):
            # An ORM's own collection goes back with its owner.
            values = [each for each in values if type(each) is container_base(type(each))]
        if treatment is not Treatment.LEAVE or _may_take(change):
            keys = None if type(part) is not Item or part.key is MISSING else [part.key]
            self._add_containers(origin, values, treatment, keys, takes=change.takes)

    def _add_containers(
        self,
        origin: Origin,
        values: list[Any],
        treatment: Treatment,
        keys: Parts = None,
        *,
        takes: bool = False,
    ) -> None:
        """Add a group for each class of container among `values`."""
        for kind, alike in _by_class(values).items():
            if states.keeps_items_inside(kind):
                inside = [inner for each in alike for inner in fields_of(each).values()]
                self._add_containers(origin, inside, treatment, takes=takes)
            keeper = states.keeper_of_items(kind)
            if keeper is None or (treatment is Treatment.LEAVE and issubclass(kind, dict)):
                continue
            alike = list(itertools.filterfalse(self._is_a_frameworks, alike))
            if keeper is not states.QUEUE:
                self._groups.append(_Group(origin, alike, keeper, treatment, keys, takes))
            elif takes:  # A queue is there to be shared.
                self._groups.append(_Group(origin, alike, keeper, Treatment.LEAVE, takes=True))


_TREATMENTS = {
    Role.GIVEN: Treatment.PUT_BACK,
    Role.RECEIVER: Treatment.REFUSE,
    Role.SHARED: Treatment.LEAVE,
    Role.NOTHING: Treatment.LEAVE,
}


def _treatment_of(origin: Origin, steps: tuple[Step, ...]) -> Treatment:
    """Decide by whose data it is. What a record keeps private, such as a memo, is its own."""
    private = [step for step in steps if type(step) is Attribute and step.name.startswith("_")]
    if origin.role is Role.RECEIVER and private:
        return Treatment.PUT_BACK
    return _TREATMENTS[origin.role]


def _may_take(change: Change) -> bool:
    """Tell whether a change may take items out, as a store into a slice can."""
    return change.takes or (type(change.part) is Item and change.part.is_a_slice)


def _by_class(values: list[Any]) -> dict[type, list[Any]]:
    kinds = set(map(type, values))
    if len(kinds) == 1:
        return {kinds.pop(): values}
    return {kind: [each for each in values if type(each) is kind] for kind in kinds}


@cached_by_class
def _has_contents(kind: type) -> bool:
    return is_record(kind) or container_base(kind) is not None


def _way_to_keep(kind: type, name: str, is_a_field: bool) -> tuple[Keeper, Parts]:
    """How to note one attribute, and which fields then go back."""
    descriptor = next(iter([vars(base)[name] for base in kind.__mro__ if name in vars(base)]), None)
    is_a_model = "pydantic.BaseModel" in class_names(kind)
    if name == EVERY_ATTRIBUTE.name or is_a_model or isinstance(descriptor, property):
        return states.FIELDS, None
    has_a_setter = name not in slots_of(kind) and hasattr(type(descriptor), "__set__")
    has_fields = kind.__dictoffset__ or slots_of(kind)
    is_intercepted = not has_fields or "__getattr__" in type.__dir__(kind)
    if has_a_setter or (is_intercepted and not is_a_field):
        return states.through_its_accessors(name), None
    keeper = states.NAMESPACE if has_a_namespace(kind) and not slots_of(kind) else states.FIELDS
    return keeper, [name]


def _check_nothing_was_taken(group: _Group, before: Any, after: Any, now: Any) -> None:
    """Refuse the rerun if the attempt took items out of a shared list, and they are still out."""
    if type(before) is not list or group.keeper is states.CELL:
        return
    had, has = Counter(map(id, before)), Counter(map(id, after))
    is_gone = (had - has).keys() & (had - Counter(map(id, now))).keys()
    has_only_shrunk = group.treatment is Treatment.LEAVE and not has - had
    if is_gone and (group.takes or has_only_shrunk):
        raise CannotRerun(
            f"An aborted attempt took items out of a list or a queue in {_name(group)}, which is "
            "shared, so a rerun would not find them",
            "Take them out before the call, and pass them as an argument. Or put them back in "
            "after_rollback()",
        )


def _is_explained(group: _Group, before: Any, after: Any, by: list[Parts]) -> bool:
    """Whether all that has changed in a watched object is going to be put back anyway."""
    if not by:
        return False
    if None in by or type(before) is not dict:  # All of it goes back.
        return True
    parts = before.keys() | after.keys() if group.parts is None else set(group.parts)
    return group.keeper.is_same(before, after, parts.difference(*filter(None, by)))


def _cannot_tell(group: _Group) -> CannotRerun:
    if group.keeper is states.CELL:
        problem = (
            f"tested {_name(group)} and then assigned it, and may or may not mean to keep that"
        )
    else:
        problem = f"changed {_name(group)} in a way that we cannot undo, as through its own method"
    return CannotRerun(f"An aborted attempt {problem}, so it cannot be run again", _RETURN_IT)


def _name(group: _Group) -> str:
    return f"`{printable(group.origin.name)}`" if group.origin.name else "an argument"


# Which objects a call shares with other calls that overlap it in time.


class _LiveCalls:
    """The holdings of every call that is under way in this process."""

    def __init__(self) -> None:
        reset_now_and_after_fork(self, _LiveCalls._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()  # Also held while a call puts its data back.
        self.all: set[Holdings] = set()
        self.with_changes: set[Holdings] = set()


live = _LiveCalls()


class Holdings:
    """The objects that one call was given or may change, by their ids.

    `caller` belongs to the call whose callback or hook has made this one. Those two are one thread
    of work, and cannot get in each other's way.
    """

    def __init__(self, caller: "Holdings | None") -> None:
        self.shared: set[int] = set()
        self._held: dict[int, object] = {}  # It keeps each alive, so that its id stays its own.
        self._callers: list[Holdings] = [] if caller is None else [caller, *caller._callers]

    def hold(self, values: list[object], *, to_change: bool) -> None:
        """Add those objects, and mark as shared any that another call holds too."""
        new = dict(zip(map(id, values), values, strict=True))
        with live.lock:
            self._held |= new
            live.all.add(self)
            if to_change:
                live.with_changes.add(self)
            # Two calls that both change nothing cannot get in each other's way.
            others = live.all if self in live.with_changes else live.with_changes
            for other in others:
                if other is self or other in self._callers or self in other._callers:
                    continue
                common = self._held.keys() & other._held.keys()
                self.shared |= common
                other.shared |= common

    def let_go(self) -> None:
        with live.lock:
            live.all.discard(self)
            live.with_changes.discard(self)
        self._held = {}
