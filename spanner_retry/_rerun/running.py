"""Running one attempt's callback: noticing its waits, and giving it its context variables back."""

import types
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, ContextVar, copy_context
from typing import Any

from .._core.runtime.objects import MISSING
from .copies import Copies


class ContextVariables:
    """The context variables that the function's code sets, with the values that they had."""

    def __init__(self) -> None:
        self._before: dict[ContextVar[Any], object] = {}
        self._unset: set[ContextVar[Any]] = set()
        self._context: Context | None = None

    def note(self, values: list[Any]) -> None:
        variables = [each for each in values if type(each) is ContextVar]
        self._before |= {each: each.get(MISSING) for each in variables if each not in self._unset}

    def put_back(self) -> None:
        for variable, value in self._before.items():
            if value is not MISSING:
                variable.set(value)
            elif variable.get(MISSING) is not MISSING:
                self._unset.add(variable)

    def keep(self) -> None:
        self._unset = set()

    def run(self, fn: Callable[[Any], Any], argument: object) -> Any:
        """Call `fn(argument)`. Python cannot unset a variable, so that takes another context."""
        return fn(argument) if self._context is None else self._context.run(fn, argument)

    def callback_starting(self) -> None:
        self._context = Context() if self._unset else None
        for variable, value in copy_context().items() if self._unset else ():
            if variable not in self._unset:
                self.run(variable.set, value)

    def pass_on(self) -> None:
        """Give the caller whatever the function has set in a context of its own."""
        for variable, value in () if self._context is None else self._context.items():
            if variable.get(MISSING) is not value:
                variable.set(value)


@types.coroutine
def awaited_in_steps(
    awaitable: Awaitable[Any], variables: ContextVariables, copies: Copies
) -> Generator[Any, Any, Any]:
    """Do as `await` does, and tell the copies each time that the callback is suspended."""
    steps: Any = _awaited(awaitable)
    step, value = steps.send, None
    try:
        while True:
            future = variables.run(step, value)
            try:
                copies.wait_began()
                step, value = steps.send, (yield future)
                copies.wait_ended()
            except BaseException as error:
                step, value = steps.throw, error
    except StopIteration as end:
        return end.value
    finally:
        variables.pass_on()
        del value  # An error leads back to this frame.


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
