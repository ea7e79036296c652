"""Putting a file back at the position that it had, if its content is still the same."""

import io
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from .._core.context import current
from .._core.runtime.interruptions import ignoring
from .._core.state.attempt import Stage

_CANNOT = OSError, ValueError, AttributeError  # What a pipe, a closed file and the like raise.


class FilePosition:
    """Where a file stood before the first attempt, and a mark of what it held."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.was_readable = is_readable(stream)
        self.is_a_text_wrapper = isinstance(stream, io.TextIOWrapper)
        self.is_behind_a_memo = False  # True once its holder has remembered a part of it.
        self._start = self._end = self.position_now()
        self._content = self._content_now()

    def position_now(self) -> int | None:
        """Ask for the position. A pipe gives `None`, and so does a text file in a loop."""
        with ignoring(*_CANNOT):
            return int(self.stream.tell())
        return None

    def is_where_it_was(self) -> bool:
        return self._start is not None and self.position_now() == self._start

    def was_written(self) -> bool:
        return is_readable(self.stream) and self._content_now() != self._content

    def callback_ended(self) -> None:
        self._end = self.position_now()

    def has_moved_since(self) -> bool:
        """Tell whether someone else has moved the file since the callback ended."""
        return self.position_now() != self._end

    def rewind(self) -> bool:
        """Seek to the noted position, and return whether the file is as before."""
        with ignoring(*_CANNOT):
            can_seek = self._start is not None and self.stream.seekable()
            if can_seek and self.was_readable and not self.was_written():
                self.stream.seek(self._start)
                return True
        return False

    def _content_now(self) -> object:
        with ignoring(*_CANNOT):
            if self.was_readable and self.stream.seekable():
                return _content_mark(self.stream)
        return None


def is_readable(stream: Any) -> bool:
    """Tell whether a stream is open for reading. Captured standard output does not count."""
    if stream not in (None, sys.stdout, sys.stderr):
        with ignoring(*_CANNOT):
            return bool(stream.readable())
    return False


def _innermost(stream: Any) -> Any:
    if isinstance(stream, tempfile.SpooledTemporaryFile):
        stream = stream._file  # Its fileno() would move it to the disk.
    return stream.buffer if isinstance(stream, io.TextIOWrapper) else stream


def _content_mark(stream: Any) -> object:
    """Return a value that changes with a stream's content, without reading any file."""
    if stream.writable():
        stream.flush()
    inner = _innermost(stream)
    if isinstance(inner, io.BytesIO):
        return inner.getvalue()  # It shares the buffer until someone writes.
    if isinstance(inner, io.StringIO):
        return hash(inner.getvalue())
    with ignoring(io.UnsupportedOperation):  # As for a member of an archive.
        status = os.fstat(inner.fileno())
        return status.st_size, status.st_mtime_ns
    return None


# The body of a web request, which a server hands over only once.


MOST_BYTES = 100 << 20
_MOST_IN_MEMORY = 1 << 20


class Body(io.BufferedIOBase):
    """Takes the place of the server's stream, and keeps a copy of what a callback reads from it.

    It reads nothing by itself, so a view may still stream its body or choose its upload handlers.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_seekable = isinstance(source, io.IOBase) and source.seekable()
        self._copy: Any = source
        self._bytes_missed = 0  # Those that were read from the source and are not in the copy.
        if not self._is_seekable:
            self._copy = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)

    def mark(self) -> Callable[[], None]:
        """Return a function that seeks to the current position, or else fails the attempt."""
        position, bytes_missed = self._copy.tell(), self._bytes_missed

        def go_back() -> None:
            context = current.get()
            if self._bytes_missed != bytes_missed and context is not None:
                raise context.attempt.misuse(
                    "An aborted attempt has streamed the body of the request, which cannot be read "
                    f"again: we keep at most {MOST_BYTES >> 20} MiB, of what the callback reads",
                    "Read the body, or the request's uploads, before the call",
                )
            self._copy.seek(position)

        return go_back

    def read(self, size: int | None = -1, /) -> bytes:
        return self._read("read", size)

    def read1(self, size: int = -1, /) -> bytes:
        return self._read("read", size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._read("readline", size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if not self._is_seekable:
            raise io.UnsupportedOperation("seek")
        return int(self._copy.seek(offset, whence))

    def close(self) -> None:
        """Do nothing. Django closes the body after reading, and the server closes its own."""

    def _read(self, method: str, size: int | None) -> bytes:
        """Read from the copy up to its end, and then from the server's stream."""
        limit = [] if size is None or size < 0 else [size]
        data: bytes = getattr(self._copy, method)(*limit)
        is_whole = len(data) in limit or (method == "readline" and data.endswith(b"\n"))
        if self._is_seekable or is_whole:
            return data
        more: bytes = getattr(self._source, method)(*[most - len(data) for most in limit])
        context = current.get()
        in_a_callback = context is not None and context.attempt.stage is Stage.CALLBACK
        self._bytes_missed += len(more)  # First, in case the write fails.
        if in_a_callback and self._copy.tell() + len(more) <= MOST_BYTES:
            self._bytes_missed -= self._copy.write(more)
        return data + more
