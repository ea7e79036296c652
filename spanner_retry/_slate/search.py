"""Finding the values that a call was given, without running any code of theirs."""

import functools
import gc
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from .._runtime.code.paths import container_base, items_of

# What the function's own code leads to is found in any case. This look is for what a library
# may change, and it must be quick however large an argument is.
DEEPEST = 5  # How many containers may be around a value.
FIRST_LOOK = 1000  # If so many values at each depth hold nothing of interest, the rest is skipped.
_OF_EACH_CONTAINER = 10  # At least so many, so that a long one does not hide those beside it.

_DICT_VIEWS = tuple(map(type, [{}.keys(), {}.values(), {}.items()]))


def search(roots: Iterable[object], is_wanted: Callable[[type], object]) -> list[object]:
    """The roots, what the functions among them carry, and what is in the containers among those."""
    found: list[object] = []
    for value in with_what_functions_carry(roots):
        if container_base(type(value)) is None:
            found.append(value)
            continue
        values = _with_contents(value, FIRST_LOOK)
        if any(map(is_wanted, set(map(type, values)))):
            values = _with_contents(value, None)
        found += values
    return found


def with_what_functions_carry(roots: Iterable[object]) -> Iterable[object]:
    """The roots, and the closures, defaults and bound arguments of the callables among them."""
    found: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        if id(value := pending.pop()) in found:
            continue
        found[id(value)] = value
        if type(value) is FunctionType:
            cells = value.__closure__ or ()
            pending += *cells, *gc.get_referents(*cells)  # A cell may be empty.
            pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            pending.append(vars(value).get("__wrapped__"))
        elif type(value) is MethodType:
            pending += value.__self__, value.__func__
        elif type(value) is BuiltinMethodType:
            pending.append(value.__self__)
        elif issubclass(type(value), functools.partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif issubclass(type(value), _DICT_VIEWS):
            pending += gc.get_referents(value)  # Its dict.
    return found.values()


def _with_contents(root: object, most_at_a_depth: int | None) -> list[object]:
    found, level, opened = [root], [root], set[int]()
    for _ in range(DEEPEST):
        kinds = set(filter(container_base, set(map(type, level))))
        containers = {id(each): each for each in level if type(each) in kinds}
        if not (unopened := [each for key, each in containers.items() if key not in opened]):
            break
        opened.update(containers)
        most = None
        if most_at_a_depth is not None:
            del unopened[most_at_a_depth // _OF_EACH_CONTAINER :]
            most = most_at_a_depth // len(unopened)
        level = [item for each in unopened for item in items_of(each, most)]
        found += level
    return found
