"""Checking a rerun, before its Commit, against every earlier attempt.

Putting data back is a guess, and so is leaving it changed. The rerun shows whether each was right:

1. What we undid must be done again. If it is not, the change may have been another thread's, or a
   memo that stayed may have made the rerun skip a step. We then give the change back.
2. What stayed changed must not show in the rerun's work.
3. Where nothing could be put back, the rerun must not repeat a `+=` on an argument.
"""

import copy
import itertools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from .._core.runtime.objects import MISSING
from .notes import Notes
from .states import Difference, are_of_numbers, is_a_number, is_same, replace_items
from .variables import ContextVariables
from .verdict import TAKE_THEM_BEFORE, CannotRerun, Ids, Verdict
from .work import Work


class NotDoneAgain(CannotRerun):
    """The rerun ran on data that we should not have put back."""


class _Earlier(NamedTuple):
    """What is kept of an aborted attempt. Its `Work` is not, since that holds its locals."""

    verdict: Verdict
    answers: dict[str, list[object]] | None  # `None` if it was aborted before it returned.
    size: int
    numbers: Counter[str] | None  # `None` if no number stayed changed.


class Checks:
    """What the aborted attempts of one call have left to be checked."""

    def __init__(self) -> None:
        self.earlier: list[_Earlier] = []
        self._may_have_a_memo = False  # True once anything but a number has stayed changed.
        self.undone: list[Difference] = []

    def put_back(self, verdict: Verdict, work: Work) -> None:
        """Undo what the verdict says, and remember the verdict and the attempt's work."""
        moves = [new for each in verdict.own_that_stayed for _, new in each.moves().values()]
        has_numbers = work.has_returned and any(map(is_a_number, moves))
        numbers = work.numbers(verdict.notes.copies.before) if has_numbers else None
        answers = work.answers if work.has_returned else None
        self.earlier.append(_Earlier(verdict, answers, work.size(), numbers))
        for undo in verdict.undos:
            self.undone.append(undo)
            undo.write(undo.before, undo.parts)
        # A global that is no `bool` is mostly a singleton, made on first use, and guards no data.
        self._may_have_a_memo |= not are_of_numbers(verdict.stayed + verdict.notes.flags_now(bool))

    def check(self, notes: Notes, work: Work, shared: Ids, variables: ContextVariables) -> None:
        """Raise `CannotRerun` unless the rerun that has just returned may commit."""
        again, by_others = notes.copies.differences(), notes.copies.changed_by_others()
        # What turns out to be shared, or is no longer the function's, goes on as if untouched.
        held = notes.copies.before.keys() | notes.belongings.before.keys()
        shared = shared | {id(u.value) for u in self.undone} - held
        self._give_back([u for u in self.undone if _is_shared(u, shared, by_others)])
        flags = [flag for each in self.earlier for flag in each.verdict.notes.flags_now()]
        unset = [] if are_of_numbers(flags) and not self._may_have_a_memo else variables.give_back()
        self._give_back(not_done := self.not_done_again(notes))
        notes.belongings.forget({id(undo.value) for undo in not_done})  # The call may go on.
        for name in [undo.name for undo in not_done] + unset:
            problem = f"We undid an aborted change to {name}, and the rerun did not make it again"
            raise NotDoneAgain(f"{problem}, so it may have been needed, or been another thread's")
        own = {key: each for key, each in again.items() if key not in shared | by_others.keys()}
        for earlier in self.earlier:
            _check_sums(earlier.verdict, own)
            _check_dicts(earlier, work)
            if are_of_numbers(by_others.values()) and not earlier.verdict.had_company:
                _check_work(earlier, work, own)

    def give_back(self, notes: Notes | None) -> None:
        """Give back what we undid and the latest attempt has not done again. Safe to repeat.

        What it may have reset stays so, as with `order.paid = False` before an error.
        """
        if self.undone and notes is not None:
            self.undone = [undo._replace(parts=undo.parts - undo.resets) for undo in self.undone]
            self._give_back(self.not_done_again(notes))
            self.undone = []

    def not_done_again(self, notes: Notes) -> list[Difference]:
        """List the undone changes of each object that the rerun has not changed as before."""
        again = notes.copies.differences() | notes.belongings.differences()
        due = [u if self._may_have_a_memo else u._replace(parts={*u.guessed}) for u in self.undone]
        failed = {id(u.value) for u in due if u.parts and not _is_done_again(u, again)}
        return [undo for undo in due if undo.parts and id(undo.value) in failed]

    def _give_back(self, undos: list[Difference]) -> None:
        given = {id(undo.value) for undo in undos}
        self.undone = [each for each in self.undone if id(each.value) not in given]
        for undo in reversed(undos):
            _redo(undo)


def _is_shared(undo: Difference, shared: Ids, by_others: dict[int, Difference]) -> bool:
    theirs = by_others.get(id(undo.value))
    return id(undo.value) in shared or bool(theirs and (undo.guessed or undo.parts & theirs.parts))


def _is_done_again(undone: Difference, differences: dict[int, Difference]) -> bool:
    """Tell whether a sequence grew or shrank as much again, or a dict changed at the same keys."""
    if (again := differences.get(id(undone.value))) is None:
        return False
    grew_as_much = again.growth * undone.growth >= undone.growth**2
    return undone.parts <= again.parts if undone.is_keyed else grew_as_much


def _redo(undone: Difference) -> None:
    """Make a change again, on top of whatever has happened to its object since."""
    now = undone.now()
    if not undone.is_keyed:
        replace_items(undone.value, now, _with_the_change(now, undone.before, undone.after))
        return
    state, due = copy.copy(undone.after), set()
    for part, (old, new) in undone.moves().items():
        current = now.get(part, MISSING)
        if type(old) is type(new) is type(current) is int:  # A counter.
            state[part] = current + new - old
        elif not is_same(current, old):
            continue
        due.add(part)
    undone.write(state, due)


def _with_the_change(items: list[Any], before: list[Any], after: list[Any]) -> list[Any]:
    """Take out of `items` what `before` lost, and put in what `after` gained."""
    lost = [before[at] for at in _places_beyond(before, after)]
    result = [items[at] for at in _places_beyond(items, lost)]
    for at in _places_beyond(after, before):
        result.insert(at, after[at])
    return result


def _places_beyond(items: list[Any], others: list[Any]) -> list[int]:
    """List the places of the items that are left once each of `others` has been taken out."""
    taken, seen = Counter(map(id, others)), defaultdict[int, Any](itertools.count)
    return [at for at, item in enumerate(items) if next(seen[id(item)]) >= taken[id(item)]]


def _check_sums(verdict: Verdict, again: dict[int, Difference]) -> None:
    for stayed in verdict.own_that_stayed:
        repeated = stayed.parts & again[id(stayed.value)].parts if id(stayed.value) in again else ()
        if any([verdict.is_a_sum(stayed.value, part) for part in repeated]):
            problem = "An attempt that lifted the guard has nothing put back, and its rerun"
            raise CannotRerun(f"{problem} repeated a `+=` or the like on {stayed.name}")


def _check_dicts(earlier: _Earlier, work: Work) -> None:
    """Refuse a rerun that writes less after keys have left a dict, which may have held its work."""
    for stayed in earlier.verdict.own_that_stayed:
        has_lost = stayed.parts - stayed.after.keys() if stayed.is_keyed else stayed.growth < 0
        if has_lost and issubclass(type(stayed.value), dict) and work.size() < earlier.size:
            problem = f"An aborted attempt took keys out of a dict in {stayed.name}"
            raise CannotRerun(f"{problem}, and the rerun wrote less", TAKE_THEM_BEFORE)


def _check_work(earlier: _Earlier, work: Work, again: dict[int, Difference]) -> None:
    """Refuse a rerun that got the same answers, and did other work than the earlier attempt."""
    given, stayed = earlier.verdict.notes.copies.before, earlier.verdict.own_that_stayed
    if not stayed or earlier.answers is None or not work.got_the_same(earlier.answers):
        return
    moved = [each for each in stayed if earlier.numbers and _has_moved_again(each, again)]
    if work.size() != earlier.size or (moved and work.numbers(given) != earlier.numbers):
        raise CannotRerun(
            f"An aborted attempt left {(moved or stayed)[0].name} changed, and the rerun did other "
            "work although it got the same answers",
            "Pass what the function changes as an argument, or undo the change in after_rollback()",
        )


def _has_moved_again(stayed: Difference, again: dict[int, Difference]) -> bool:
    """Tell whether a number has, and by more than one, as a source of ids would not."""
    moves = again[id(stayed.value)].moves() if id(stayed.value) in again else {}
    pairs = [moves[part] for part in stayed.moves().keys() & moves.keys()]
    numbers = [(old, new) for old, new in pairs if is_a_number(old) and is_a_number(new)]
    return any([new > old + 1 or new < old - 1 for old, new in numbers])
