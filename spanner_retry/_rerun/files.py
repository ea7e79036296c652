"""Putting a file back at the position that it had, if its content is still the same."""

import io
import os
import sys
import tempfile
from typing import Any

from .._core.runtime.interruptions import ignoring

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
