"""Giving every attempt the same items of an iterator that can be read only once.

Items are taken from the source only when an attempt asks for them, and kept until the call ends.
"""

import itertools
import threading
from collections.abc import AsyncGenerator, Generator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from .. import _client
from ..errors import TransactionUsageError

_BUILT_IN = ("builtins", "itertools", "collections", "_collections", "array")


def is_one_shot(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__next__") or hasattr(kind, "__anext__") or _client.is_result_set(value)


def can_record(value: object) -> bool:
    """Whether `next` is all that there is to it. The groups of `groupby` are one-shot too."""
    kind = type(value)
    return kind.__module__ in _BUILT_IN and kind is not itertools.groupby


class Recording:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.items: list[Any] = []
        self.error: BaseException | None = None  # How the source ended.
        self.lock = threading.RLock()

    def replay(self) -> object:
        return _AsyncReplay(self) if type(self.source) is AsyncGeneratorType else _Replay(self)

    def must_read(self, position: int) -> bool:
        """Whether that item is yet to be taken from the source. Raises if it ended before it."""
        if position < len(self.items):
            return False
        if isinstance(self.error, Exception):
            raise self.error
        if self.error is not None:  # Going on would make the input look shorter than it is.
            raise TransactionUsageError(
                "A generator that was passed to the callback was cancelled, and cannot give the "
                "rest of its items. Pass a list."
            )
        return True


class _Replay(Generator[Any, Any, Any]):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._position: int | None = 0  # `None` once closed. The source is kept for the next.

    def send(self, value: Any) -> Any:
        recording, source = self._recording, self._recording.source
        with recording.lock:
            if self._position is None:
                raise StopIteration
            if recording.must_read(self._position):
                try:
                    recording.items.append(next(source) if value is None else source.send(value))
                except BaseException as error:
                    if type(source) is GeneratorType:  # The others can go on after an error.
                        recording.error = error
                    raise
            self._position += 1
            return recording.items[self._position - 1]

    def throw(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
        self._position = None
        raise kind if value is None else value


class _AsyncReplay(AsyncGenerator[Any, Any]):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._position: int | None = 0

    async def asend(self, value: Any) -> Any:
        recording = self._recording
        if self._position is None:
            raise StopAsyncIteration
        if recording.must_read(self._position):
            try:
                recording.items.append(await recording.source.asend(value))
            except BaseException as error:
                recording.error = error
                raise
        self._position += 1
        return recording.items[self._position - 1]

    async def athrow(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
        self._position = None
        raise kind if value is None else value
