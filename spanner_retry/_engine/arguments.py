"""A user's function, with the arguments that every attempt passes to it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._runtime import callables
from . import iterators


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
        if type(fn) is functools.partial:  # Its arguments are passed again too.
            bound: Any = fn
            fn, before, kwargs = bound.func, (*bound.args, *before), {**bound.keywords, **kwargs}
        self.name = name
        self._fn = fn
        self._before, self._after, self._kwargs = before, after, kwargs
        self._recordings = {
            id(value): iterators.Recording(value)
            for value in (*before, *after, *kwargs.values())
            if iterators.is_one_shot(value) and iterators.can_record(value)
        }

    def __call__(self, txn: Any) -> Any:
        if not self._recordings:
            return self._fn(*self._before, txn, *self._after, **self._kwargs)
        replays = {key: recording.replay() for key, recording in self._recordings.items()}
        args = [replays.get(id(value), value) for value in (*self._before, txn, *self._after)]
        kwargs = {name: replays.get(id(value), value) for name, value in self._kwargs.items()}
        return self._fn(*args, **kwargs)

    def used_up_arguments(self) -> Iterator[tuple[str, str]]:
        """The position or keyword, and the type, of each that a second attempt may find empty."""
        positional = enumerate((*self._before, *self._after), start=1)
        for label, value in *positional, *self._kwargs.items():
            if iterators.is_one_shot(value) and id(value) not in self._recordings:
                yield callables.short_name(str(label)), callables.name_of(type(value))
