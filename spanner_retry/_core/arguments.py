"""A user's function, with the arguments that every attempt passes to it."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._runtime import callables
from . import iterators
from .options import right_place_for


class Callback:
    """Calls `fn(*before, txn, *after, **kwargs)`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        before: tuple[Any, ...],
        after: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.given, self.after, self.kwargs = fn, after, kwargs
        self._keywords: dict[str, Any] = {}
        if type(fn) is functools.partial:  # Its arguments are passed again too.
            bound: Any = fn
            fn, before, self._keywords = bound.func, (*bound.args, *before), bound.keywords
        self.name = name
        self._fn = fn
        self._before = before
        self.package = callables.package_of(fn)
        self.recordings = {
            id(value): iterators.Recording(value)
            for value in (*before, *after, *self._keywords.values(), *kwargs.values())
            if iterators.is_one_shot(value) and iterators.can_record(value)
        }

    def __call__(self, txn: Any) -> Any:
        kwargs = self._keywords | self.kwargs
        if not self.recordings:
            return self._fn(*self._before, txn, *self.after, **kwargs)
        replays = {key: recording.replay() for key, recording in self.recordings.items()}
        args = [replays.get(id(value), value) for value in (*self._before, txn, *self.after)]
        kwargs = {name: replays.get(id(value), value) for name, value in kwargs.items()}
        return self._fn(*args, **kwargs)

    def with_arguments(self, after: tuple[Any, ...], kwargs: dict[str, Any]) -> "Callback":
        other = copy.copy(self)
        other.after, other.kwargs = after, kwargs
        return other

    async def close(self) -> None:
        for recording in self.recordings.values():
            await recording.close()

    def explain(self, error: BaseException) -> None:
        """If the function refused a keyword that was meant for us, say where that belongs."""
        for name in self.kwargs if type(error) is TypeError else ():
            advice = right_place_for(name)
            if advice and f"unexpected keyword argument '{name}'" in str(error):
                error.add_note(f"spanner_retry: {advice} Other keywords go to the function.")

    def arguments(self) -> dict[str, Any]:
        """By position or by keyword, as a message names them."""
        positional = enumerate((*self._before, *self.after), start=1)
        return {f"{label}": value for label, value in positional} | self._keywords | self.kwargs

    def by_name(self) -> dict[str, Any]:
        """By the names of the function's parameters. Raises `TypeError` if they do not fit."""
        args, kwargs = (*self._before, None, *self.after), self._keywords | self.kwargs
        return inspect.signature(self._fn).bind(*args, **kwargs).arguments

    def is_spent(self, argument: object) -> bool:
        """Whether a second attempt may find it empty."""
        recording = self.recordings.get(id(argument))
        return iterators.is_one_shot(argument) if recording is None else recording.may_differ()
