"""Finding the values that a call was given, without running any code of theirs."""

import functools
import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from types import FunctionType, MethodType
from typing import Any

from ..._runtime.callables import cached_by_class

DEEPEST = 5  # How many containers may be around a value.
FIRST_LOOK = 1000  # If so many values at each depth hold nothing of interest, the rest is skipped.

_CONTAINERS = OrderedDict, dict, list, tuple, set, frozenset, deque
_DICT_VIEWS = tuple(map(type, [{}.keys(), {}.values(), {}.items()]))


@cached_by_class
def container_base(kind: type) -> Any:
    """The built-in container that `kind` is, or `None`. Its methods bypass those of a subclass."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def items_of(container: Any) -> Iterator[Any]:
    """Of a dict, both its keys and its values."""
    base = container_base(type(container))
    if issubclass(base, dict):
        return chain.from_iterable(base.items(container))
    items: Iterator[Any] = base.__iter__(container)
    return items


def search(roots: Iterable[object], is_wanted: Callable[[type], object]) -> list[object]:
    """The roots, what the functions among them carry, and what is in the containers among those."""
    found: list[object] = []
    for value in _with_what_functions_carry(roots):
        if (base := container_base(type(value))) is None or not base.__len__(value):
            found.append(value)
            continue
        values = _with_contents(value, FIRST_LOOK)
        if len(values) > FIRST_LOOK and any(map(is_wanted, set(map(type, values)))):
            values = _with_contents(value, None)
        found += values
    return found


def _with_what_functions_carry(roots: Iterable[object]) -> Iterable[object]:
    found: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        if id(value := pending.pop()) in found:
            continue
        found[id(value)] = value
        if type(value) is FunctionType:
            pending += gc.get_referents(*value.__closure__ or ())  # A cell may be empty.
            pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            pending.append(vars(value).get("__wrapped__"))
        elif type(value) is MethodType:
            pending += value.__self__, value.__func__
        elif issubclass(type(value), functools.partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif issubclass(type(value), _DICT_VIEWS):
            pending += gc.get_referents(value)  # Its dict.
    return found.values()


def _with_contents(root: object, most_at_a_depth: int | None) -> list[object]:
    found, level, opened = [root], [root], set[int]()
    for _ in range(DEEPEST):
        containers = {id(each): each for each in level if container_base(type(each))}
        if not (unopened := [each for key, each in containers.items() if key not in opened]):
            break
        opened.update(containers)
        level = list(islice(chain.from_iterable(map(items_of, unopened)), most_at_a_depth))
        found += level
    return found
