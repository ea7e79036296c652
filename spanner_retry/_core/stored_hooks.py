"""Functions that a feature stores with the commit, and finding them in what is queued as a hook."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from .._runtime.callables import innermost, name_of, package_of
from .._runtime.code.scopes import Arguments, enter, layers_of
from .context import AttemptContext

_DEEPEST = 2  # How many helpers may stand between a hook and the function that it calls.

# Takes the attempt, the hook as it was given, and the same as a direct call of the function.
Queue = Callable[[AttemptContext, partial[Any], partial[Any]], None]

# Each with its own way to be queued.
stored_functions: WeakKeyDictionary[Callable[..., Any], Queue] = WeakKeyDictionary()


def stored_hook(hook: Any) -> tuple[Queue, partial[Any]] | None:
    """If `hook` comes down to a call of one of `stored_functions`: its queue, and that call."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while isinstance(hook, partial | MethodType):
        if isinstance(hook, MethodType):
            hook, args = hook.__func__, (hook.__self__, *args)
        else:
            hook, args, kwargs = hook.func, hook.args + args, hook.keywords | kwargs
    queue = stored_functions.get(hook) if type(hook) is FunctionType else None
    return None if queue is None else (queue, partial(hook, *args, **kwargs))


def stored_function_behind(hook: Any) -> str | None:
    """The name of one of `stored_functions` that `hook` would call, as far as its code tells."""
    if not stored_functions:
        return None
    scopes = enter(hook, Arguments(), package=package_of(innermost(hook)))
    called = [hook]
    if not scopes and isinstance(hook, partial):  # As in `after_commit(pool.submit, fn)`.
        called += hook.args[:1]
    for scope in scopes:
        for number, call in scope.uses.calls.items():
            called += [target for target, _ in scope.targets(call)]
            if scope.depth < _DEEPEST:
                scopes += scope.callees(number)
    for layer in [layer for target in called for layer in layers_of(target)]:
        if type(layer) is FunctionType and layer in stored_functions:
            return name_of(layer)
    return None
