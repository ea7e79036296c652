"""What a callback's code may do to the objects that it was given, or that it shares.

Its own code includes the user's helpers that it hands those objects to. The result is a list of
paths, and no object is looked at that none of them leads to.
"""

from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from .._call.options import Callback
from .._runtime.code.paths import ANY, Attribute, Path, Result, Step
from .._runtime.code.scanning import CHANGING_METHODS, TAKES_A_HOOK, TAKING_METHODS, CallSite
from .._runtime.code.scopes import Arguments, Origin, Role, Scope, Walk, enter, given

EVERY_ATTRIBUTE = Attribute("*")

# Functions of the standard library that change their first argument.
_ASSIGNS = {"setattr", "delattr", "__setattr__"}
_TAKES = {"heappop", "heapreplace", "heappushpop"}
_CHANGES = {"heappush", "heapify", "shuffle", "insort", "insort_left", "insort_right", *_TAKES}
_TAKES_FROM_A_QUEUE = {"get", "get_nowait"}
_ONLY_LOOKS = {"len", "isinstance", "type", "id", "repr", "str", "bool", *TAKES_A_HOOK}
_FUNCTIONS = {FunctionType, MethodType, partial}
_CONSTRUCTOR = frozenset(["__init__"])
_DEEPEST_IN_GLOBALS = 2


Order = tuple[int, ...]  # The numbers of the calls that lead to a call. It sorts as they would run.


class Change(NamedTuple):
    """`part` is the attribute or the item that is changed, of each object on the path."""

    path: Path
    part: Step
    takes: bool = False  # Whether it takes items out, or replaces a value that it has read.


class Touch(NamedTuple):
    """A call of a method of the object on a path, or else of a function that is handed it."""

    path: Path
    names: frozenset[str]
    method_call: CallSite | None
    order: Order


class AssignedVariable(NamedTuple):
    """One of the closure that the function assigns."""

    name: str
    cell: Any
    is_tested_first: bool


class Survey:
    """The paths that one callback may change, call or hand on, with real objects behind them."""

    def __init__(self, callback: Callback) -> None:
        self.changes: list[Change] = []
        self.variables: list[AssignedVariable] = []
        self.handed_on: list[Path] = []  # To code that we do not read.
        self.receivers: list[Path] = []  # What it calls a method of.
        self.touches: list[Touch] = []  # Both of those.
        self._unread_receivers: list[Path] = []
        self.cells: list[Any] = []  # Of the closures that are the function's own.
        self.scopes: list[Scope] = []
        self._order: Order = ()  # Of the call that is being read.
        self._called_at: dict[Scope, Order] = {}
        walk = Walk(callback.package, is_thorough=True)
        self._add(enter(callback.given, _arguments_of(callback), walk))
        for scope in self.scopes:  # It grows meanwhile.
            self._read(scope)
        if not self.scopes:  # The callback itself is a library's.
            self._hand_on(_arguments_of(callback).paths(), frozenset())
        # An object that the function builds is new in each attempt.
        self.changes = [each for each in self.changes if not is_a_stand_in(each.path)]
        # What was given, and goes to code that we do not read, as an argument or as its `self`.
        paths = dict.fromkeys([*self.handed_on, *self._unread_receivers])
        self.within_others_reach = [path for path in paths if path.root.role is not Role.SHARED]

    def loops(self) -> list[Path]:
        return [path for scope in self.scopes for path in scope.bound(scope.uses.loops)]

    def assigned_attributes(self) -> tuple[list[Path], list[Path]]:
        """Those that it sets anew each time, and those that it tests too, as it would a memo."""
        assigned: list[Path] = []
        tested = set[object]()
        for scope in self.scopes:
            for owner, step in scope.uses.stores:
                if type(step) is Attribute:
                    assigned += filter(None, [path.then(step) for path in scope.bound([owner])])
            tested.update(map(way_of, scope.bound(scope.uses.tests)))
        anew = [path for path in assigned if way_of(path) not in tested]
        return anew, [path for path in assigned if way_of(path) in tested]

    def _add(self, scopes: list[Scope]) -> None:
        """Queue those functions, which are called by the call that is being read."""
        for scope in scopes:
            if scope not in self._called_at:
                self._called_at[scope] = self._order
                self.scopes.append(scope)

    def _read(self, scope: Scope) -> None:
        """Add what one function does, and queue the user's functions that it calls."""
        self._read_assignments(scope)
        inert = scope.inert_parameters()
        for number, call in scope.uses.calls.items():
            if _can_change_nothing(call, scope, inert):
                inert.add(Result(number))
            else:
                self._order = *self._called_at[scope], number
                self._read_call(scope, number, call)
        for path in scope.uses.loops if scope.is_thorough else ():
            if path.root not in inert:
                for method in "__iter__", "__aiter__":
                    self._add(scope.callees_of(CallSite(frozenset([path]), method, [], {})))

    def _read_assignments(self, scope: Scope) -> None:
        uses = scope.uses
        if scope.closure_role is Role.GIVEN:
            self.cells += [cell for name, cell in scope.cells.items() if name != "self"]
            for name in sorted(uses.assigned):
                self.variables.append(
                    AssignedVariable(name, scope.cells[name], name in uses.tested_first)
                )
        for target, step in uses.stores | uses.deletions:
            takes = (target, step) in uses.deletions or target.then(step) in uses.loads
            for path in scope.bound([target]):
                self.changes.append(Change(path, scope.bound_step(step), takes))

    def _read_call(self, scope: Scope, number: int, call: CallSite) -> None:
        """Add what one call may change, and follow it or else note what it is handed."""
        names = call.names
        passed = [path for path in scope.bound(call.passed) if path.root.role is not Role.NOTHING]
        receivers = scope.receivers(call)
        if {path.root.role for path, _ in receivers} == {Role.NOTHING}:
            self._hand_on(passed, names)
            return
        self._note_methods(receivers, call)
        if call.args and not names.isdisjoint(_ASSIGNS | _CHANGES):
            part = EVERY_ATTRIBUTE if names & _ASSIGNS else ANY
            for path in scope.bound(call.args[0]):
                self.changes.append(Change(path, part, bool(names & _TAKES)))
        # A global that is passed nothing can lead only to what is shared. That is seldom far.
        is_worth_following = bool(call.passed) or (
            scope.is_thorough and scope.depth < _DEEPEST_IN_GLOBALS
        )
        if is_worth_following or [path for path, _ in receivers if not path.root.is_global]:
            self._add(scope.callees(number))
        if number not in scope.followed:
            self._unread_receivers += [path for path, method in receivers if method]
            self._hand_on(passed, _CONSTRUCTOR if number in scope.constructions else names)
            self._read_functions_passed(scope, number, call)

    def _read_functions_passed(self, scope: Scope, number: int, call: CallSite) -> None:
        """Read the calls that a library such as `map` or `to_thread` makes of its arguments."""
        for path in call.passed if scope.is_thorough else ():
            if any(map(_is_a_function, scope.bound([path]))) and not _queues_a_hook(scope, number):
                callback = call.callback(path)
                self._note_methods(scope.receivers(callback), callback)
                self._add(scope.callees_of(callback))

    def _note_methods(self, receivers: list[tuple[Path, str]], call: CallSite) -> None:
        for path, method in receivers:
            if method in CHANGING_METHODS:
                self.changes.append(Change(path, ANY, method in TAKING_METHODS))
            elif method in _TAKES_FROM_A_QUEUE and not (method == "get" and call.args):
                self.changes.append(Change(path, ANY, takes=True))
            if method:
                self.receivers.append(path)
                self.touches.append(Touch(path, frozenset([method]), call, self._order))

    def _hand_on(self, passed: list[Path], names: frozenset[str]) -> None:
        if names.isdisjoint(_ONLY_LOOKS):
            paths = [Path(path.root, path.steps) for path in passed]
            self.handed_on += paths
            self.touches += [Touch(path, names, None, self._order) for path in paths]


def is_a_stand_in(path: Path) -> bool:
    return path.root.is_built and not path.steps


def way_of(path: Path) -> tuple[int, tuple[Step, ...]]:
    """What is equal for two bound paths that go the same way, in whichever functions."""
    return id(path.root.top), path.steps


def _is_a_function(path: Path) -> bool:
    """Whether a bound path leads to a function, or to a method of a built-in type or a file."""
    if path.wraps:
        return False
    name = getattr(path.steps[-1], "name", "") if path.steps else ""
    if name in CHANGING_METHODS or name.startswith("read"):
        return True
    return not _FUNCTIONS.isdisjoint(map(type, path.root.some_at(path.steps)))


def _queues_a_hook(scope: Scope, number: int) -> bool:
    """Whether that call does, or builds the `partial` for one that does."""
    for each, call in scope.uses.calls.items():
        is_concerned = each == number or Result(number) in call.roots[1]
        if is_concerned and not TAKES_A_HOOK.isdisjoint(call.names):
            return True
    return False


def _can_change_nothing(call: CallSite, scope: Scope, inert: set[object]) -> bool:
    """Pass over most calls quickly: those of the transaction or a builtin, with plain values."""
    targets, passed = call.roots
    for root in targets - inert:
        if not scope.is_global(root) or root in scope.function.__globals__:
            return False
    others = passed - inert
    # A builtin such as `setattr` may change a global that it is given. The transaction does not.
    return not others or (targets <= inert and all(map(scope.is_global, others)))


def _arguments_of(callback: Callback) -> Arguments:
    return Arguments(
        [
            *[given("", each) for each in callback.before],
            [Path(Origin("txn", [], Role.NOTHING))],
            *[given("", each) for each in callback.after],
        ],
        {name: given(name, each) for name, each in callback.kwargs.items()},
    )
