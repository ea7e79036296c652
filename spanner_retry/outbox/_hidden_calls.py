"""Finding a durable function behind a plain hook, which would run it and store nothing."""

from functools import partial
from types import FunctionType
from typing import Any

from .._core.hooks import stored_functions
from .._core.runtime.callables import innermost, name_of, package_of
from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import layers_of
from .._core.state.attempt import Attempt
from .._rerun.code.binding import Objects
from .._rerun.code.scopes import Arguments, Walk, read

_DEEPEST = 2  # How many helpers may stand between a hook and the function that it calls.


def refuse_a_hidden_call(hook: Any, attempt: Attempt) -> None:
    """Refuse a plain hook that would call a durable function, as far as its code tells."""
    name = stored_function_behind(hook)
    if name is not None:
        raise attempt.misuse(
            f"A plain hook would call the durable function {name}, so nothing would be stored and "
            "a crash would lose it",
            "Pass that function itself, as in after_commit(fn, x) or on_commit(partial(fn, x)), "
            "and put @durable above any other decorator",
        )


def stored_function_behind(hook: Any) -> str | None:
    """Name a durable function that `hook` would call."""
    if not stored_functions:
        return None
    objects = Objects(hook, package_of(innermost(hook)))
    layers = layers_of(hook)
    if not read(_look_up_what_it_calls, objects) and isinstance(hook, partial) and hook.args:
        layers += layers_of(hook.args[0])  # As in `after_commit(pool.submit, fn)`.
    for found in objects.found.values():
        layers += [layer for target in found.users + found.others for layer in target.layers]
    for layer in layers:
        if type(layer) is FunctionType and layer in stored_functions:
            return name_of(layer)
    return None


def _look_up_what_it_calls(walk: Walk) -> bool:
    """Look up each call in a hook and in its helpers, and say whether it is the user's code."""
    scopes = walk.outermost(Arguments())
    with ignoring(Exception):  # What cannot be read is taken for a plain hook.
        for scope in scopes:
            for number, call in scope.uses.calls.items():
                scope.lookups(call)
                if len(scope.line) <= _DEEPEST:
                    scopes += [each for each in scope.callees(number) if each not in scopes]
    return bool(scopes)
