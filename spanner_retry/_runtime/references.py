"""Whether an object can be reached from others, without the cost of a garbage collection."""

import gc
from collections import deque
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType, TracebackType

_MOST_OBJECTS = 20_000
_DEAD_ENDS = (type, ModuleType, FrameType, TracebackType)  # These lead to the whole program.


def within_reach(
    roots: Iterable[object], targets: Iterable[object], stop_at: tuple[type, ...] = ()
) -> list[object]:
    """Those of `targets` that are. Looks near to `roots`, and not at global variables."""
    wanted, seen, pending = set(map(id, targets)), set[int](), deque(roots)
    found, dead_ends = [], _DEAD_ENDS + stop_at
    while wanted and pending and len(seen) < _MOST_OBJECTS:
        if id(each := pending.popleft()) in wanted:
            wanted.remove(id(each))
            found.append(each)
        if id(each) in seen or not gc.is_tracked(each) or issubclass(type(each), dead_ends):
            continue
        seen.add(id(each))
        if type(each) is FunctionType:
            pending += each.__closure__, each.__defaults__, each.__kwdefaults__
        else:
            pending += gc.get_referents(each)
    return found
