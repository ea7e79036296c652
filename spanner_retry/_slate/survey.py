"""What a callback's code may do to the objects that it was given, or that it shares.

Its own code includes the user's helpers that it hands those objects to. The result is a list of
paths, and no object is looked at that none of them leads to.
"""

from typing import Any, NamedTuple

from .._call.options import Callback
from .._runtime.code.paths import ANY, Attribute, Path, Result, Step
from .._runtime.code.scanning import CHANGING_METHODS, TAKES_A_HOOK, TAKING_METHODS, CallSite
from .._runtime.code.scopes import Arguments, Origin, Role, Scope, enter, given

EVERY_ATTRIBUTE = Attribute("*")

# Functions of the standard library that change their first argument.
_ASSIGNS = {"setattr", "delattr", "__setattr__"}
_TAKES = {"heappop", "heapreplace", "heappushpop"}
_CHANGES = {"heappush", "heapify", "shuffle", "insort", "insort_left", "insort_right", *_TAKES}
_TAKES_FROM_A_QUEUE = {"get", "get_nowait"}
_ONLY_LOOKS = {"len", "isinstance", "type", "id", "repr", "str", "bool", *TAKES_A_HOOK}


class Change(NamedTuple):
    """`part` is the attribute or the item that is changed, of each object on the path."""

    path: Path
    part: Step
    takes: bool = False  # Whether it takes items out, or replaces a value that it has read.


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
        self.receivers: list[tuple[Path, str]] = []  # Each with the name of the method called.
        self._unread_receivers: list[Path] = []
        self.cells: list[Any] = []  # Of the closures that are the function's own.
        self.scopes = enter(callback.given, _arguments_of(callback), package=callback.package)
        if not self.scopes:  # The callback itself is a library's.
            self.handed_on += _arguments_of(callback).paths()
        for scope in self.scopes:  # It grows meanwhile.
            self._read(scope)
        # What was given, and goes to code that we do not read, as an argument or as its `self`.
        paths = dict.fromkeys([*self.handed_on, *self._unread_receivers])
        self.within_others_reach = [path for path in paths if path.root.role is not Role.SHARED]

    def loops(self) -> list[Path]:
        return [path for scope in self.scopes for path in scope.bound(scope.uses.loops)]

    def _read(self, scope: Scope) -> None:
        """Add what one function does, and queue the user's functions that it calls."""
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
        inert = scope.inert_parameters()
        for number, call in uses.calls.items():
            if _can_change_nothing(call, scope, inert):
                inert.add(Result(number))
            else:
                self._read_call(scope, number, call)

    def _read_call(self, scope: Scope, number: int, call: CallSite) -> None:
        """Add what one call may change, and follow it or else note what it is handed."""
        names = call.names
        passed = [path for path in scope.bound(call.passed) if path.root.role is not Role.NOTHING]
        is_worth_following = bool(call.passed)  # It may be the transaction.
        receivers = scope.receivers(call)
        if {path.root.role for path, _ in receivers} == {Role.NOTHING}:
            self._hand_on(passed, names)
            return
        for path, method in receivers:
            is_worth_following |= not path.root.is_global
            if method in CHANGING_METHODS:
                self.changes.append(Change(path, ANY, method in TAKING_METHODS))
            elif method in _TAKES_FROM_A_QUEUE and not (method == "get" and call.args):
                self.changes.append(Change(path, ANY, takes=True))
            if method:
                self.receivers.append((path, method))
        if call.args and not names.isdisjoint(_ASSIGNS | _CHANGES):
            part = EVERY_ATTRIBUTE if names & _ASSIGNS else ANY
            for path in scope.bound(call.args[0]):
                self.changes.append(Change(path, part, bool(names & _TAKES)))
        if is_worth_following:
            self.scopes += scope.callees(number)
        if number not in scope.followed:
            self._unread_receivers += [path for path, method in receivers if method]
            self._hand_on(passed, names)

    def _hand_on(self, passed: list[Path], names: frozenset[str]) -> None:
        if names.isdisjoint(_ONLY_LOOKS):
            self.handed_on += [Path(path.root, path.steps) for path in passed]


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
