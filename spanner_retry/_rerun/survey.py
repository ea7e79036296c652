"""What a callback's code may do to the objects that it was given, or that it shares.

Its own code includes the user's helpers that it hands those objects to. The result is a list of
paths, and no object is looked at that none of them leads to.
"""

import builtins
from collections import defaultdict
from typing import NamedTuple

from .._core.runtime.interruptions import ignoring
from .code.binding import Found, Lookup, Role
from .code.paths import ANY, EACH, EVERY_ATTRIBUTE, WHOLE, Attribute, Item, Path, Step
from .code.scanning import CHANGING_METHODS, TAKES_A_HOOK, TAKING_METHODS, CallSite, How, Store
from .code.scopes import Scope, Walk

# Functions of the standard library that change their first argument.
_ASSIGNS = frozenset(["setattr", "delattr", "__setattr__"])
_TAKES = {"heappop", "heapreplace", "heappushpop"}
_CHANGES = {"heappush", "heapify", "shuffle", "insort", "insort_left", "insort_right"}
_CHANGES |= _ASSIGNS | _TAKES
_ONLY_LOOKS = {"len", "isinstance", "type", "id", "repr", "str", "bool", *TAKES_A_HOOK}
# These have a thread or the loop run the function's own code, and make no `Child` of that.
_STARTS_UNSEEN_WORK = {"run_in_threadpool", "run_sync", "call_soon", "Task"}
_BUILT_IN_METHODS = {name for kind in (str, dict, list, set) for name in dir(kind)}
_DEEPEST_IN_GLOBALS = 2
_NEAREST_CALLS = 50

Order = tuple[int, ...]  # The numbers of the calls that lead to a step. It sorts as they would run.


class Change(NamedTuple):
    """`part` is the attribute or the item that is changed, of each object on the path."""

    path: Path
    part: Step
    how: How
    order: Order = ()
    takes: bool = False  # Whether it may take items out.
    clears: bool = False  # Whether it is sure to take them all out.
    is_read_first: bool = False  # Whether the code looks at that part before it changes it.
    only_overwrites: bool = False  # Whether it assigns that part and never looks into the object.

    @property
    def assigns(self) -> bool:
        """Whether this is a plain assignment to an attribute."""
        return type(self.part) is Attribute and self.how is How.ASSIGNS


class Touch(NamedTuple):
    """A call of a method of the object on a path, or else of a function that is handed it."""

    path: Path
    names: frozenset[str]
    method_call: CallSite | None
    order: Order


class Survey:
    """The paths that one callback may change, call or hand on. It serves many calls."""

    def __init__(self) -> None:
        self.given: list[Path] = []  # Its arguments, its `self`, and the values in its closure.
        self.cells: list[Path] = []  # Of the closures that are the function's own.
        self.changes: list[Change] = []  # Those of cells too.
        self.variables: list[Path] = []  # What it assigns of globals, and of shared closures.
        self.starts_unseen_work = False  # Then a change during a wait may be its own.
        self.loops: list[Path] = []
        self.touches: list[Touch] = []
        # What goes to code that we do not read. True if that may be the user's own code.
        self.exposed: dict[Path, bool] = defaultdict(bool)
        self.used: list[Path] = []  # Where a file that it reads may be.
        # Where a framework's object of its own may be. True if any of the items there may be one.
        self.reached: dict[Path, bool] = {}
        # A second reading, through `getattr` and local imports. It can only refuse a rerun.
        self.guessed: Survey | None = None


def way_of(path: Path, step: Step | None = None) -> object:
    """Return a key that is equal for two bound paths to one object, from any functions."""
    return path.root.source, ((step and path.then(step)) or path).steps


def survey_code(walk: Walk) -> Survey:
    """Survey a function, or assume the worst if its code is unreadable or too long."""
    walk.follows_constructors = True
    with ignoring(Exception):
        return _Surveyor(walk).read()
    # Only the nearest calls are looked up again, to tell when another reading may fare better.
    walk.shapes = dict(list(walk.shapes.items())[:_NEAREST_CALLS])
    return survey_without_code(walk)


def survey_without_code(walk: Walk) -> Survey:
    """Take all that a function was given to be in the hands of code that we have not read."""
    surveyor = _Surveyor(Walk(walk.objects))
    surveyor.hand_on(surveyor.survey.given, frozenset(), is_unknown=True)
    surveyor.survey.exposed |= dict.fromkeys(surveyor.survey.cells, True)
    return surveyor.finish()


class _Surveyor:
    """Fills in a `Survey`, one function after another."""

    def __init__(self, walk: Walk) -> None:
        self.survey, self._walk = Survey(), walk
        self._scopes: list[Scope] = []
        self._called_at: dict[Scope, Order] = {}
        self._order: Order = ()  # Of the step that is being read.
        self._read_first: set[object] = set()
        self._add(walk.outermost())
        own = [p for scope in self._scopes for paths in scope.parameters.values() for p in paths]
        self.survey.given += [path.first(0) for path in _from_outside(walk.arguments.paths() + own)]

    def read(self) -> Survey:
        """Read all that the function surely calls, and then guess at the rest."""
        for scope in self._scopes:  # It grows meanwhile.
            self._read(scope)
        if not self._scopes:  # The callback itself is a library's.
            self.hand_on(self.survey.given, frozenset(), is_unknown=False)
        sure = self.finish()
        sure.guessed = self._guess(sure) if self._walk.could_guess else None
        return sure

    def _guess(self, sure: Survey) -> Survey:
        """Read it all again, with what budget is left. Keep only new changes that can refuse."""
        self.survey, self._walk.guesses = Survey(), True
        with ignoring(Exception):
            for scope in self._scopes:
                self._read(scope)
        sure.variables += self.survey.variables
        known = {(c.path, c.part, c.takes) for c in sure.changes}
        new = [c for c in self.finish().changes if (c.path, c.part, c.takes) not in known]
        self.survey.changes = [c for c in new if c.takes or c.assigns or not c.path.root.is_global]
        return self.survey

    def finish(self) -> Survey:
        """Work out what can be told only once every function has been read."""
        survey = self.survey
        survey.changes = sorted(map(self._with_its_reads, survey.changes), key=lambda c: c.order)
        used = [*survey.loops, *[each.path for each in survey.touches]]
        for path in [path for path in survey.exposed if path.root.role is Role.SHARED]:
            is_open = survey.exposed[path] and not path.root.is_global
            used += filter(None, [path.then(EACH), path.then(EVERY_ATTRIBUTE) if is_open else None])
        survey.used = list(dict.fromkeys(used))
        reached = {each.path: False for each in survey.touches}
        reached |= {each.path: True for each in survey.touches if each.method_call}
        for path in [change.path for change in survey.changes]:
            reached |= {path.first(end + 1): True for end in range(len(path.steps))}
        survey.reached = {p: reached[p] for p in reached if p.steps and p.root.role is Role.GIVEN}
        survey.given = list(dict.fromkeys(survey.given))
        return survey

    def hand_on(self, passed: list[Path], names: frozenset[str], *, is_unknown: bool) -> None:
        """Record that code which we do not read gets the objects on the paths."""
        for path in [path._replace(wraps=0) for path in passed]:
            self.survey.exposed[path] |= is_unknown
            self.survey.touches.append(Touch(path, names, None, self._order))

    def _with_its_reads(self, change: Change) -> Change:
        path, part = change.path, ANY if type(change.part) is Item else change.part
        is_read = change.is_read_first or way_of(path, part) in self._read_first
        is_inspected = is_read or way_of(path, ANY) in self._read_first
        overwrites = change.how is How.ASSIGNS and not is_inspected
        return change._replace(is_read_first=is_read, only_overwrites=overwrites)

    def _add(self, scopes: list[Scope]) -> None:
        """Queue the functions that the current step calls."""
        for scope in [each for each in dict.fromkeys(scopes) if each not in self._called_at]:
            self._called_at[scope] = self._order
            self._scopes.append(scope)
            if scope.closure_role is Role.GIVEN:
                self.survey.given += scope.bound(map(Path, scope.cells))
                self.survey.cells += [cell for name, cell in scope.cells.items() if name != "self"]

    def _read(self, scope: Scope) -> None:
        """Add what one function does, and queue its callees among the user's functions."""
        survey, uses = self.survey, scope.uses
        self._read_first.update(map(way_of, scope.bound(uses.read_first)))
        own = scope.cells if scope.closure_role is Role.GIVEN else {}
        survey.variables += scope.bound(map(Path, uses.assigned - own.keys()))
        for name in sorted(uses.assigned & own.keys()):
            self._change(own[name], Item(""), How.ASSIGNS, is_read_first=name in uses.tested_first)
        for store in uses.stores:
            self._order = *self._called_at[scope], store.number
            self._read_store(scope, store)
        for number, call in uses.calls.items():
            self._order = *self._called_at[scope], number
            self._read_call(scope, number, call)
        for path in [path for path in scope.bound(uses.loops) if not path.wraps]:
            survey.loops += _from_outside([path])
            self._read_first.add(way_of(path, ANY))
            for method in "__iter__", "__aiter__":
                self._add(scope.enter(Lookup(path, method)))

    def _read_store(self, scope: Scope, store: Store) -> None:
        """Add one change, or else queue the setter of the property that is assigned."""
        part = scope.bound_step(store.part)
        takes = store.how is How.DELETES or (type(part) is Item and part.is_a_slice)
        clears = part == WHOLE and not store.is_conditional
        for path in scope.bound([store.path]):
            if path.root.role is Role.BUILT:  # Code that we do not read may get at what it keeps.
                kept = [p for p in _from_outside(scope.bound(store.value)) if not p.root.is_global]
                self.hand_on(kept, _ASSIGNS, is_unknown=True)
            setter = Lookup(path, part.name, None, "fset") if type(part) is Attribute else None
            if setter and (setters := scope.enter(setter)):
                self._add(setters)
            else:
                self._change(path, part, store.how, takes=takes, clears=clears)

    def _change(self, path: Path, part: Step, how: How, **flags: bool) -> None:
        if not path.wraps and path.root.role is not Role.BUILT:
            self.survey.changes.append(Change(path, part, how, self._order, **flags))

    def _read_call(self, scope: Scope, number: int, call: CallSite) -> None:
        """Add what one call may change. Queue the callee, or else expose the arguments."""
        names, receivers = call.names, scope.receivers(call)
        self.survey.starts_unseen_work |= not names.isdisjoint(_STARTS_UNSEEN_WORK)
        passed = _from_outside(scope.bound(call.passed))
        if {path.root.role for path, _ in receivers} == {Role.NOTHING}:
            used = [path._replace(wraps=0) for path in passed if not path.root.is_global]
            self.survey.touches += [Touch(path, names, None, self._order) for path in used]
            return
        methods = [(path, method) for path, method in receivers if method and _from_outside([path])]
        for path, method in methods:
            self._note_method(path, method, call)
        for path in scope.bound(call.args[0]) if call.args and names & _CHANGES else ():
            part = EVERY_ATTRIBUTE if names & _ASSIGNS else ANY
            self._change(path, part, How.CALLS, takes=bool(names & _TAKES))
        # A global that is passed nothing can lead only to what is shared. That is seldom far.
        is_worth_following = call.passed or len(scope.line) <= _DEEPEST_IN_GLOBALS
        if not is_worth_following and all([path.root.is_global for path, _ in receivers]):
            return
        self._add(scope.callees(number))
        answers = list(scope.lookups(call).values())
        if not (scope.callees(number) or any([answer.users for answer in answers])):
            is_kept = Role.BUILT in [path.root.role for path, _ in receivers]
            is_unknown = is_kept or _may_be_the_users(call, answers)
            for path, _ in methods:
                self.survey.exposed[path] |= is_unknown
            if names.isdisjoint(_ONLY_LOOKS):
                self.hand_on(passed, names, is_unknown=is_unknown)
                if not scope.uses.builds_a_hook(number):
                    self._read_functions_passed(scope, call)

    def _read_functions_passed(self, scope: Scope, call: CallSite) -> None:
        """Read the calls that a library such as `map` or `to_thread` makes of its arguments."""
        for path in call.passed:
            callback = call.callback(path)
            for receiver, method in scope.receivers(callback):
                if method in CHANGING_METHODS or method.startswith("read"):
                    self._note_method(receiver, method, callback)
            self._add(scope.callees_of(callback))

    def _note_method(self, path: Path, method: str, call: CallSite) -> None:
        is_of_a_queue = method == "get_nowait" or (method == "get" and not call.args)
        if method in CHANGING_METHODS or is_of_a_queue:
            takes = is_of_a_queue or method in TAKING_METHODS
            clears = method == "clear" and not call.is_conditional
            self._change(path, ANY, How.CALLS, takes=takes, clears=clears)
        self.survey.touches.append(Touch(path, frozenset([method]), call, self._order))


def _from_outside(paths: list[Path]) -> list[Path]:
    """Leave out the transaction, and the objects that the function builds."""
    return [path for path in paths if path.root.role not in (Role.NOTHING, Role.BUILT)]


def _may_be_the_users(call: CallSite, answers: list[Found]) -> bool:
    """Tell whether a call that was not followed may still run the user's code."""
    if call.method in _BUILT_IN_METHODS or any([answer.others for answer in answers]):
        return False
    is_a_builtin = not call.method and call.names <= vars(builtins).keys()
    return not (is_a_builtin and call.names) or not call.names.isdisjoint(["getattr", "vars"])
