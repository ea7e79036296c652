"""Giving every attempt the same items of an iterator that can be read only once.

Items are taken from the source only when an attempt asks for them, and kept until the call ends.
"""

import itertools
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from google.api_core.exceptions import Aborted

from .. import _client
from .._runtime.interruptions import is_interruption
from ..errors import TransactionUsageError

_BUILT_IN = ("builtins", "itertools", "collections", "_collections", "array")
_SELF_CONTAINED = {
    type(iter(each)) for each in ([0], (0,), {0: 0}, {0}, range(1), itertools.count())
}


def is_one_shot(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__next__") or hasattr(kind, "__anext__") or _client.is_result_set(value)


def may_read_elsewhere(value: object) -> bool:
    """Whether it is an iterator whose items may come from something else, such as a file."""
    return is_one_shot(value) and type(value) not in _SELF_CONTAINED


def can_record(value: object) -> bool:
    """Whether `next` is all that there is to it. The groups of `groupby` are one-shot too."""
    kind = type(value)
    return kind.__module__ in _BUILT_IN and kind is not itertools.groupby


@dataclass(frozen=True)
class _Raised:
    error: Exception


class Recording:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.items: list[Any] = []
        self.lock = threading.RLock()
        self.is_to_close = False  # Whether the latest attempt closed its replay.
        # It is entered to read each item from the source, and given `items`.
        self.watch: Callable[[list[Any]], AbstractContextManager[object]] = nullcontext
        self._was_cut_off = False

    def replay(self) -> object:
        self.is_to_close = False
        return _AsyncReplay(self) if type(self.source) is AsyncGeneratorType else _Replay(self)

    def may_differ(self) -> bool:
        """Whether an item is itself one-shot, or is a buffer that the source has reused."""
        buffers = [id(item) for item in self.items if type(item) in (list, dict, set, bytearray)]
        parts = [part for item in self.items for part in (item if type(item) is tuple else [item])]
        return len(set(buffers)) < len(buffers) or any(map(is_one_shot, parts))

    def must_read(self, position: int) -> bool:
        if position >= len(self.items) and self._was_cut_off:
            # Going on would make the input look shorter than it is.
            raise TransactionUsageError(
                "A generator that was passed to the callback was cut off in an earlier attempt, "
                "and cannot give the rest of its items. Nothing was committed. Pass a list."
            )
        return position >= len(self.items)

    def source_raised(self, error: BaseException) -> None:
        """An error of the source's own takes the place of an item. Any other is raised now."""
        if isinstance(error, StopIteration | StopAsyncIteration):
            raise error
        if not isinstance(error, Exception) or isinstance(error, Aborted) or is_interruption(error):
            self._was_cut_off = True
            raise error
        self.items.append(_Raised(error))

    def item(self, position: int) -> Any:
        if type(item := self.items[position]) is _Raised:
            raise item.error
        return item

    async def close(self) -> None:
        self.watch = nullcontext  # It leads back here, and a cycle would keep the items alive.
        if self.is_to_close and type(self.source) is AsyncGeneratorType:
            await self.source.aclose()
        elif self.is_to_close and type(self.source) is GeneratorType:
            self.source.close()


class _Replay(Generator[Any, Any, Any]):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._position = 0

    def send(self, value: Any) -> Any:
        recording, source = self._recording, self._recording.source
        with recording.lock:
            if recording.is_to_close:
                raise StopIteration
            if recording.must_read(self._position):
                try:
                    with recording.watch(items := recording.items):
                        items.append(next(source) if value is None else source.send(value))
                except BaseException as error:
                    recording.source_raised(error)
            self._position += 1
            return recording.item(self._position - 1)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
        self._recording.is_to_close = True
        raise kind if value is None else value


class _AsyncReplay(AsyncGenerator[Any, Any]):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._position = 0

    async def asend(self, value: Any) -> Any:
        recording = self._recording
        if recording.is_to_close:
            raise StopAsyncIteration
        if recording.must_read(self._position):
            try:
                with recording.watch(items := recording.items):
                    items.append(await recording.source.asend(value))
            except BaseException as error:
                recording.source_raised(error)
        self._position += 1
        return recording.item(self._position - 1)

    async def athrow(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
        self._recording.is_to_close = True
        raise kind if value is None else value
