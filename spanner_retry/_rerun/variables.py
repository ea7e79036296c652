"""Giving a rerun the context variables that the function found at first."""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any

from .._core.runtime.objects import MISSING


class ContextVariables:
    """The context variables that the function's code sets, with the values that they had."""

    def __init__(self) -> None:
        self.go_back = False  # Whether the coming attempt is to find the earlier values.
        self._before: dict[ContextVar[Any], object] = {}
        self._context: Context | None = None

    def start_an_attempt(self, values: list[Any]) -> None:
        """Put the variables back if they are to go back, and note each one among `values`.

        Python cannot unset a variable, so that takes another context.
        """
        before, self._context = self._before if self.go_back else {}, None
        unset = {each for each, value in before.items() if value is MISSING}
        for variable in before.keys() - unset:
            variable.set(before[variable])
        if unset and not unset.isdisjoint(now := copy_context()):
            self._context = Context()
            for variable in set(now) - unset:
                self._context.run(variable.set, now[variable])
        variables = [each for each in values if type(each) is ContextVar]
        self._before |= {each: self.run(each.get, MISSING) for each in variables}

    def run(self, fn: Callable[..., Any], *arguments: object) -> Any:
        """Call `fn` in the attempt's context, and give the caller whatever is set there."""
        if self._context is None:
            return fn(*arguments)
        try:
            return self._context.run(fn, *arguments)
        finally:
            for variable, value in self._context.items():
                if variable.get(MISSING) is not value:
                    variable.set(value)
