"""A user's function, with the arguments that every attempt passes to it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from .._runtime import callables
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
        self.given, self.before, self.after, self.kwargs = fn, before, after, kwargs
        self.name = name
        self.function = fn  # Without a partial, whose arguments are passed again too.
        self.stand_ins: dict[int, Any] = {}  # By the id of the function or the argument it is for.
        self._bound: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}
        if type(fn) is functools.partial:
            self.function, self._bound, self._keywords = fn.func, fn.args, fn.keywords
        self.package = callables.package_of(self.function)

    def __call__(self, txn: Any) -> Any:
        args = *self._bound, *self.before, txn, *self.after
        kwargs = self._keywords | self.kwargs
        if not self.stand_ins:
            return self.function(*args, **kwargs)
        fn, *others = [self.stand_ins.get(id(each), each) for each in (self.function, *args)]
        kwargs = {name: self.stand_ins.get(id(each), each) for name, each in kwargs.items()}
        return fn(*others, **kwargs)

    def with_arguments(self, after: tuple[Any, ...], kwargs: dict[str, Any]) -> "Callback":
        other = copy.copy(self)
        other.after, other.kwargs = after, kwargs
        return other

    def explain(self, error: BaseException) -> None:
        """If the function refused a keyword that was meant for us, say where that belongs."""
        for name in self.kwargs if type(error) is TypeError else ():
            advice = right_place_for(name)
            if advice and f"unexpected keyword argument '{name}'" in str(error):
                error.add_note(f"spanner_retry: {advice} Other keywords go to the function.")

    def arguments(self) -> list[Any]:
        keywords = self._keywords | self.kwargs
        return [*self._bound, *self.before, *self.after, *keywords.values()]
