"""Standing in front of a function, or of each step of a coroutine."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any

from .callables import is_coroutine_function

Function = Callable[..., Any]


def in_place_of(fn: Function, call: Function) -> Function:
    """Make a function that looks like `fn` and runs `call`. It is async if `fn` is."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return functools.wraps(fn)(async_wrapper if is_coroutine_function(fn) else wrapper)


def around(call: Function) -> Callable[[Function], Function]:
    """Turn `call(original, *args, **kwargs)` into a function that wraps an original."""
    return lambda original: in_place_of(original, functools.partial(call, original))


class InSteps(Coroutine[Any, Any, Any]):
    """A coroutine whose every step, from one `await` to the next, is `take_step(resume, ...)`.

    Tasks share a thread, so this is how one of them gets surroundings of its own.
    """

    def __init__(self, coroutine: Any, take_step: Function) -> None:
        self._coroutine, self._take_step = coroutine, take_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Any:
        return self

    def send(self, value: Any = None) -> Any:
        return self._take_step(self._coroutine.send, value)

    __next__ = send

    def throw(self, *error: Any) -> Any:
        return self._take_step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()
