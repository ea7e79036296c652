"""Giving a rerun the context variables that the function found at first."""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any

from .._core.runtime.objects import MISSING


class ContextVariables:
    """The context variables that the function's code sets, with the values that they had."""

    def __init__(self) -> None:
        self._before: dict[ContextVar[Any], object] = {}
        self._undone: dict[ContextVar[Any], object] = {}  # The values that we took away.
        self._context: Context | None = None

    def add(self, values: list[Any]) -> None:
        """Watch the context variables among the values, if they are new."""
        self._before = {v: v.get(MISSING) for v in values if type(v) is ContextVar} | self._before

    def start_an_attempt(self, *, go_back: bool) -> None:
        """Give the variables their earlier values if they are to `go_back`, and note them.

        Python cannot unset a variable, so that takes another context.
        """
        before, self._context = self._before if go_back else {}, None
        self._undone |= {v: v.get() for v, old in before.items() if v.get(old) is not old}
        unset = {each for each, value in before.items() if value is MISSING}
        for variable in before.keys() - unset:
            variable.set(before[variable])
        if unset and not unset.isdisjoint(now := copy_context()):
            self._context = Context()
            for variable in set(now) - unset:
                self._context.run(variable.set, now[variable])
        self._before = {each: self.run(each.get, MISSING) for each in self._before}

    def give_back(self) -> list[str]:
        """Give back each value that we took away and the rerun has not set, and name them."""
        due = [each for each in self._undone if self.run(each.get, MISSING) is self._before[each]]
        return [f"the context variable {each.set(self._undone[each]).var.name!r}" for each in due]

    def run(self, fn: Callable[..., Any], *arguments: object) -> Any:
        """Call `fn` in the attempt's context, and give the caller whatever is set there."""
        if self._context is None:
            return fn(*arguments)
        try:
            return self._context.run(fn, *arguments)
        finally:
            for variable, value in self._context.items():
                variable.set(value)
