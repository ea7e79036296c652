"""Giving every attempt the same items of an iterator that can be read only once.

Items are taken from the source only when an attempt asks for them, and kept until the call ends.
The function gets a stand-in. For one in its closure, a copy of the function is run that has a cell
of its own, since other threads may be using the original.
"""

import gc
import itertools
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import AsyncGeneratorType, CellType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

from google.api_core.exceptions import Aborted

from .._core import client
from .._core.options import Callback
from .._core.runtime.callables import cached_by_class, is_mock_object
from .._core.runtime.interruptions import is_interruption
from ..errors import TransactionUsageError
from .code.binding import Objects
from .survey import Survey

ENDLESS = itertools.count, itertools.cycle, itertools.repeat
_BUILT_IN = ("builtins", "itertools", "collections", "_collections", "array")
_SELF_CONTAINED = set(map(type, map(iter, [[0], (0,), {0: 0}, {0}, range(1), itertools.count()])))
Watch = Callable[["Recording"], AbstractContextManager[object]]


def is_one_shot(value: object) -> bool:
    return (_has_a_next(type(value)) and not is_mock_object(value)) or client.is_result_set(value)


def _has_a_next(kind: type) -> bool:
    is_a_proxy = hasattr(kind, "__setitem__")  # One such as `flask.session` has every method.
    return (hasattr(kind, "__next__") or hasattr(kind, "__anext__")) and not is_a_proxy


@cached_by_class
def _can_record(kind: type) -> bool:
    """Tell whether a class offers only `next`. The groups of `groupby` are one-shot too."""
    return _has_a_next(kind) and kind.__module__ in _BUILT_IN and kind is not itertools.groupby


class Recordings:
    """The recordings of one call."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self.by_source: dict[int, Recording] = {}
        self._cells: dict[int, Any] = {}  # The sources in the closure, by the id of their cell.
        self._replaced: set[int] = set()  # The ids of the sources for which a stand-in got through.

    def start(self, survey: Survey, objects: Objects, watch: Watch) -> None:
        """Begin to record the iterators among the arguments and in the closure.

        `watch` is entered to read each item from a source.
        """
        assigned = {id(objects.top(change.path)) for change in survey.changes}
        cells = [cell for cell in map(objects.top, survey.cells) if id(cell) not in assigned]
        self._cells = {id(c): v for c in cells for v in gc.get_referents(c) if _can_record(type(v))}
        values = *self._callback.arguments(), *self._cells.values()
        self.by_source = {id(v): Recording(v, watch) for v in values if _can_record(type(v))}

    def replay(self) -> None:
        """Give the callback new stand-ins, for its next run."""
        if not self.by_source:
            return
        stand_ins = {key: recording.replay() for key, recording in self.by_source.items()}
        self._replaced = stand_ins.keys() & set(map(id, self._callback.arguments()))
        for each in self._callback.function, *self._callback.arguments():
            stand_ins[id(each)] = self._with_stand_ins(each, stand_ins)
        self._callback.stand_ins.update(stand_ins)

    def can_replay(self, value: object, top: object) -> bool:
        """Tell whether an iterator gives the same items again. `top` is its variable's value."""
        is_replaced = id(value) in self._replaced and top is value
        return is_replaced and not self.by_source[id(value)].may_differ()

    def go_on_in_the_closure(self) -> None:
        """Let the closure's iterators go on where the latest attempt stopped."""
        for key in self.by_source.keys() - set(map(id, self._callback.arguments())):
            del self.by_source[key].items[: self.by_source[key].position]

    async def close(self) -> None:
        """Close the sources that the latest attempt has closed."""
        for recording in self.by_source.values():
            recording.watch = nullcontext  # It leads back here, and a cycle keeps the items alive.
            if recording.is_to_close and type(recording.source) is AsyncGeneratorType:
                await recording.source.aclose()
            elif recording.is_to_close and type(recording.source) is GeneratorType:
                recording.source.close()

    def _with_stand_ins(self, value: Any, made: dict[int, Any]) -> Any:
        """Copy a function whose closure leads to a source. Return any other value as is."""
        if type(value) is MethodType:
            function = self._with_stand_ins(value.__func__, made)
            return value if function is value.__func__ else MethodType(function, value.__self__)
        if id(value) in made or type(value) is not FunctionType or not value.__closure__:
            return made.get(id(value), value)
        made[id(value)] = value  # In case it leads back to itself.
        cells = list(value.__closure__)
        for index, cell in enumerate(value.__closure__):
            for held in gc.get_referents(cell):
                if id(cell) in self._cells:
                    self._replaced.add(id(held))
                elif id(held) in self.by_source:
                    continue
                new = self._with_stand_ins(held, made)
                if new is not held:
                    cells[index] = CellType(new)
        if list(map(id, cells)) != list(map(id, value.__closure__)):
            copy = FunctionType(value.__code__, value.__globals__, closure=tuple(cells))
            copy.__name__, copy.__defaults__ = value.__name__, value.__defaults__
            copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
            made[id(value)] = copy
        return made[id(value)]


class _Raised(NamedTuple):
    error: BaseException


class Recording:
    """The items that one source has given so far."""

    def __init__(self, source: Any, watch: Watch) -> None:
        self.source, self.watch = source, watch
        self.items: list[Any] = []
        self.lock = threading.RLock()
        self.is_to_close = False  # Whether the latest attempt closed its replay.
        self.position = 0  # How many items the latest attempt has read.
        self._was_cut_off = False

    def replay(self) -> object:
        self.is_to_close, self.position = False, 0
        return (_AsyncReplay if type(self.source) is AsyncGeneratorType else _SyncReplay)(self)

    def may_differ(self) -> bool:
        """Tell whether an item is itself one-shot, or is a buffer that the source reused."""
        buffers = [id(item) for item in self.items if type(item) in (list, dict, set, bytearray)]
        parts = [part for item in self.items for part in (item if type(item) is tuple else [item])]
        is_reused = len(set(buffers)) < len(buffers) and type(self.source) not in _SELF_CONTAINED
        return is_reused or any(map(is_one_shot, parts))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Watch the source give an item. An error of its own is kept in the place of one."""
        if self._was_cut_off:  # Going on would make the input look shorter than it is.
            raise TransactionUsageError(
                "A generator that was passed to the callback was cut off in an earlier attempt, "
                "and cannot give the rest of its items. Nothing was committed. Pass a list."
            )
        try:
            with self.watch(self):
                yield
        except (StopIteration, StopAsyncIteration):
            raise
        except BaseException as error:
            if isinstance(error, Aborted) or is_interruption(error):
                self._was_cut_off = True
                raise
            self.items.append(_Raised(error))


class _Replay:
    """What an attempt gets in place of an iterator: the recorded items, and then new ones."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._position = recording, 0

    def throw(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
        self._recording.is_to_close = True
        raise kind if value is None else value

    def _next_item(self) -> Any:
        item = self._recording.items[self._position]
        self._position = self._recording.position = self._position + 1
        if type(item) is _Raised:
            raise item.error
        return item


class _SyncReplay(_Replay, Generator[Any, Any, Any]):
    def send(self, value: Any) -> Any:
        recording, source = self._recording, self._recording.source
        with recording.lock:
            if recording.is_to_close:
                raise StopIteration
            if self._position >= len(recording.items):
                with recording.reading():
                    recording.items.append(next(source) if value is None else source.send(value))
            return self._next_item()


class _AsyncReplay(_Replay, AsyncGenerator[Any, Any]):
    async def asend(self, value: Any) -> Any:
        recording = self._recording
        if recording.is_to_close:
            raise StopAsyncIteration
        if self._position >= len(recording.items):
            with recording.reading():
                recording.items.append(await recording.source.asend(value))
        return self._next_item()

    async def athrow(self, *error: Any) -> Any:
        self.throw(*error)
