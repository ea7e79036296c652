"""Whether an object can be reached from others, without the cost of a garbage collection."""

import gc
from collections import deque
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType, TracebackType

_MOST_OBJECTS = 20_000
_DEAD_ENDS = (type, ModuleType, FrameType, TracebackType)  # These lead to the whole program.


def reaches(roots: Iterable[object], targets: Iterable[object]) -> bool:
    """Looks at the objects nearest to `roots`, and not at global variables."""
    wanted, seen, pending = set(map(id, targets)), set[int](), deque(roots)
    while wanted and pending and len(seen) < _MOST_OBJECTS:
        if id(each := pending.popleft()) in wanted:
            return True
        if id(each) in seen or not gc.is_tracked(each) or issubclass(type(each), _DEAD_ENDS):
            continue
        seen.add(id(each))
        if type(each) is FunctionType:
            pending += each.__closure__, each.__defaults__, each.__kwdefaults__
        else:
            pending += gc.get_referents(each)
    return False
