"""Deciding, before a rerun, what goes back and what stays, or that there can be no rerun.

The rules say what the function's code may change, and the copies say what did change. A part goes
back only if the two agree, and nothing shows that someone else changed it.
"""

import inspect
import sys
from collections import Counter, defaultdict, deque
from typing import Any

from .._core.runtime.callables import package_of, printable
from .._core.runtime.objects import is_data, member_of
from .code.paths import Item, Path
from .code.scanning import How
from .frameworks import note_for
from .notes import Notes, Rule, Treatment
from .states import DIGEST, EVERYTHING, QUEUE, Difference, are_of_numbers, holds_items

Ids = set[int]
TAKE_THEM_BEFORE = "Take them out before the call and pass them in, or use after_rollback()"
_RETURN_IT = "Return the new value instead, or undo the change in after_rollback()"


class CannotRerun(Exception):
    """Raised with the problem and its fix, if a rerun may not start or may not commit."""

    def __init__(self, problem: str, fix: str = _RETURN_IT) -> None:
        super().__init__(problem, fix)


class Verdict:
    """What becomes of the changes that one attempt made. Making one changes nothing.

    With `may_undo`, it raises `CannotRerun` if the data cannot go back far enough.

    `shared` has the ids of what overlapping calls hold too, and `left_to_a_hook` those of what an
    `after_rollback` hook was given.
    """

    def __init__(self, notes: Notes, shared: Ids, left_to_a_hook: Ids, *, may_undo: bool) -> None:
        self.undos: list[Difference] = []
        self.stayed: list[Difference] = []  # Whoever changed it.
        self.own_that_stayed: list[Difference] = []
        self.notes = notes
        self._differences = notes.copies.differences()
        self._rules = _by_object(notes.rules)
        self._all_rules = _by_object(notes.rules + notes.guesses)  # The sure ones come first.
        by_others = notes.copies.changed_by_others()
        self.had_company = not are_of_numbers(by_others.values())
        for key, found in self._differences.items():
            rules, copied_on = self._rules[key], notes.copies.paths.get(key)
            path = copied_on if copied_on and not rules else self._all_rules[key][0].change.path
            difference = found._replace(name=_quoted(path))
            holders = {key, *([rule.top for rule in rules] or [id(notes.objects.top(path))])}
            if holders.isdisjoint(left_to_a_hook) and not notes.belongings.holds(found.value):
                anothers = by_others[key].parts if key in by_others else set()
                # The code may have changed it, or else nothing else can have.
                may_be_own = rules or key in notes.exposed or notes.copies.is_watched(found.value)
                is_shared = EVERYTHING in anothers or holders & shared or not may_be_own
                self._divide(difference, difference.parts if is_shared else anothers, may_undo)
        if may_undo:
            self._check(not_its_own=shared | left_to_a_hook)

    def _check(self, not_its_own: Ids) -> None:
        """Raise `CannotRerun` if something stayed changed that the rerun may well depend on."""
        for rule in self.notes.rules:
            if rule.treatment is not Treatment.LEAVE and rule.top not in not_its_own:
                self._check_is_visible(rule)
        for each in self.stayed:
            if self._was_swapped(each) if each.is_keyed else self._was_drained(each):
                raise _was_taken(each.name)
        for difference in self.own_that_stayed:
            self._check_may_stay(difference)

    def memo_holders(self) -> Ids:
        """Find the objects with an attribute that was read, then assigned, and stays so."""
        memos = [r for r in self.notes.rules if r.change.is_read_first and r.change.assigns]
        stayed = {(id(each.value), part) for each in self.stayed for part in each.parts}
        return {id(v) for rule in memos for v in rule.values if (id(v), rule.part) in stayed}

    def is_a_sum(self, value: object, part: object) -> bool:
        """Tell whether the code adds to a part of an argument, without assigning it first."""
        rules = [r for r in self._rules[id(value)] if not r.change.path.root.is_enclosed]
        hows = [r.change.how for r in rules if r.covers(part) and r.treatment != Treatment.LEAVE]
        return bool({How.AUGMENTS, How.IN_PLACE} & {*hows}) and hows[0] is not How.ASSIGNS

    def _divide(self, difference: Difference, anothers: set[Any], may_undo: bool) -> None:
        """Decide which changed parts of one object go back, and which stay."""
        key, own = id(difference.value), difference.parts - anothers
        undone, guessed, resets = set(), set(), set()
        # Once another thread has changed one key, a rule for any key may be about theirs.
        rules = [rule for rule in self._rules[key] if not (anothers and rule.part is EVERYTHING)]
        for part in own if may_undo and difference.keeper.restore else ():
            fitting = [rule for rule in rules if rule.covers(part)]
            treatments = [rule.treatment for rule in fitting]
            if Treatment.PUT_BACK in treatments and Treatment.REFUSE not in treatments:
                undone.add(part)
                named = (any if difference.is_keyed else all)([r.names_its_part for r in fitting])
                if not (named or fitting[0].change.clears):
                    guessed.add(part)
                elif fitting[0].part == "" or len({r.change.order[-1:] for r in fitting}) > 1:
                    resets.add(part)  # We do not count the statements that assign a cell.
        if undone:
            self.undos.append(difference._replace(parts=undone, guessed=guessed, resets=resets))
        if difference.parts - undone:
            self.stayed.append(difference._replace(parts=difference.parts - undone))
        if own - undone:
            self.own_that_stayed.append(difference._replace(parts=own - undone))

    def _check_is_visible(self, rule: Rule) -> None:
        """Refuse if the code reads and then changes a part that only its object can reach.

        A change further inside a message is only a guess, so it counts if a message has changed.
        """
        value, is_inside = rule.values[0], rule.change.how is How.CALLS and rule.names_its_part
        is_unfounded = is_inside and not any([DIGEST in d.parts for d in self.stayed])
        if holds_items(type(value)) or rule.change.only_overwrites or is_unfounded:
            return
        fields = [*self.notes.copies.before.get(id(value), ())]
        fields += self._differences[id(value)].after if id(value) in self._differences else ()
        is_hidden = rule.part not in fields and _may_hide(type(value), str(rule.part))
        if is_hidden or type(rule.change.part) is Item:
            raise _cannot_undo(_quoted(rule.change.path))

    def _was_drained(self, difference: Difference) -> bool:
        """Tell whether the attempt took items out of a shared list, and they are still out."""
        before, now = difference.before, difference.now()
        takes = [r.change.part for r in self._all_rules[id(difference.value)] if r.change.takes]
        if all([getattr(part, "is_a_slice", False) for part in takes]):  # It may only replace.
            return bool(takes and _lost(before, difference.after)) and _has_only_lost(before, now)
        return bool(_lost(before, difference.after) & _lost(before, now))

    def _was_swapped(self, difference: Difference) -> bool:
        """Tell whether the attempt took items, as `batch, self.todo = self.todo, []` does."""
        rules, now = self._all_rules[id(difference.value)], difference.now()
        for part in {rule.part for rule in rules if rule.change.is_read_first} & difference.parts:
            old, new = difference.before.get(part), now.get(part)
            items = self.notes.copies.before.get(id(old), old)
            if {type(old), type(new)} <= {list, deque} and _has_only_lost([*items], [*new]):
                return True
        return False

    def _check_may_stay(self, difference: Difference) -> None:
        """Refuse a change that a rule forbids, or that unread code may have made."""
        notes, key = self.notes, id(difference.value)
        rules, is_a_librarys = self._rules[key], key not in notes.exposed_to_the_user
        only_overwrites = all([rule.change.only_overwrites for rule in self._all_rules[key]])
        changed = difference.parts - {DIGEST} if only_overwrites else difference.parts
        parts = [p for p in changed if not any([r.covers(p) for r in rules])]
        parts = [part for part in parts if not _is_a_memo(difference, part, is_a_librarys)]
        if Treatment.REFUSE in [r.treatment for r in rules] or (parts and key in notes.exposed):
            raise _cannot_undo(difference.name)
        is_in_reach = (parts == [EVERYTHING] or difference.keeper is QUEUE) and not is_a_librarys
        if is_in_reach and _has_only_lost(difference.before, difference.after):
            raise _was_taken(difference.name)


def _by_object(rules: list[Rule]) -> dict[int, list[Rule]]:
    found = defaultdict(list)
    for rule in rules:
        for value in rule.values:
            found[id(value)].append(rule)
    return found


def _lost(before: Any, after: Any) -> set[int]:
    """Return the ids of the items that a sequence has lost. If only lengths are known, any id."""
    if type(before) is range:
        return {0} if len(after) < len(before) else set()
    return set(Counter(map(id, before)) - Counter(map(id, after)))


def _has_only_lost(before: Any, after: Any) -> bool:
    return bool(_lost(before, after)) and not _lost(after, before)


def _may_hide(kind: type, name: str) -> bool:
    """Tell whether an attribute may be kept elsewhere than among its object's fields."""
    if note_for(kind) or package_of(kind) in sys.stdlib_module_names:
        return False
    has_its_own_way = member_of(kind, "__setattr__") is not object.__setattr__ and not is_data(kind)
    return has_its_own_way or hasattr(type(member_of(kind, name)), "__set__")


def _is_a_memo(difference: Difference, part: Any, is_a_librarys: bool) -> bool:
    """Tell whether a private attribute, or a `cached_property`, has been filled in.

    What a library does to such an attribute is its own business, whatever the value was.
    """
    kind = type(difference.value)
    if holds_items(kind) or not (is_a_librarys or difference.before.get(part) is None):
        return False
    return str(part).startswith("_") or inspect.ismethoddescriptor(member_of(kind, part))


def _quoted(path: Path) -> str:
    return f"`{printable(path.root.name)}`" if path.root.name else "an argument"


def _cannot_undo(name: str) -> CannotRerun:
    return CannotRerun(f"An aborted attempt may have changed {name} in a way that we cannot undo")


def _was_taken(name: str) -> CannotRerun:
    problem = f"An aborted attempt took items out of a shared list or queue in {name}"
    return CannotRerun(f"{problem}, and they are gone", TAKE_THEM_BEFORE)
