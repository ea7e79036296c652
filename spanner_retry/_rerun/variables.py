"""Giving a rerun the context variables that the function found at first."""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any

from .._core.runtime.objects import MISSING


class ContextVariables:
    """The context variables that the function's code sets, with the values that they had."""

    def __init__(self) -> None:
        self._before: dict[ContextVar[Any], object] = {}
        self._undone: dict[ContextVar[Any], tuple[object, object]] = {}  # Old and new values.
        self._context: Context | None = None
        self._inherited: dict[ContextVar[Any], object] = {}  # What that context began with.

    def add(self, values: list[Any]) -> None:
        """Watch the context variables among the values, if they are new."""
        self._before = {v: v.get(MISSING) for v in values if type(v) is ContextVar} | self._before

    def start_an_attempt(self, *, go_back: bool) -> None:
        """Give the variables their earlier values if they are to `go_back`, and note them.

        Python cannot unset a variable, so that takes another context.
        """
        before, self._context = self._before if go_back else {}, None
        self._undone |= {v: (old, v.get()) for v, old in before.items() if v.get(old) is not old}
        unset = {each for each, value in before.items() if value is MISSING}
        for variable in before.keys() - unset:
            variable.set(before[variable])
        if unset and not unset.isdisjoint(now := copy_context()):
            self._context, self._inherited = Context(), {v: now[v] for v in now if v not in unset}
            for variable, value in self._inherited.items():
                self._context.run(variable.set, value)
        self._before = {each: self.run(each.get, MISSING) for each in self._before}

    def run(self, fn: Callable[..., Any], *arguments: object) -> Any:
        """Call `fn` in the attempt's context."""
        return fn(*arguments) if self._context is None else self._context.run(fn, *arguments)

    def end_an_attempt(self) -> None:
        """Give the caller whatever was set in the attempt's context."""
        for variable, value in (self._context or {}).items():
            if value is not self._inherited.get(variable, MISSING):
                variable.set(value)

    def give_back(self) -> list[str]:
        """Give back each value that we took away and the rerun has not set, and name them."""
        due = {v: new for v, (old, new) in self._undone.items() if self.run(v.get, MISSING) is old}
        return [f"the context variable {v.set(new).var.name!r}" for v, new in due.items()]
