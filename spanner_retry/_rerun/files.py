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

    def __init__(self, stream: Any, holders: Any = (), must_stay: bool = False) -> None:
        self.stream = stream
        self.holders = set(map(id, holders))  # Through these, such as `self`, others can reach it.
        self.was_readable = is_readable(stream)
        self.must_stay = must_stay  # True if someone else may depend on its position.
        self.is_behind_a_memo = False  # True if its holder may have remembered a part of it.
        self.start = self.end = self.position_now()  # `end` is where the callback left it.
        self._content = self._content_now()

    def position_now(self) -> int | None:
        """Ask for the position. A pipe gives `None`, and so does a text file in a loop."""
        with ignoring(*_CANNOT):
            return int(self.stream.tell())
        return None

    def is_where_it_was(self) -> bool:
        return self.start is not None and self.position_now() == self.start

    def was_written(self) -> bool:
        return is_readable(self.stream) and self._content_now() != self._content

    def rewind(self) -> None:
        """Seek to the noted position, if the file is as before and nothing depends on it."""
        with ignoring(*_CANNOT):
            can_seek = self.start is not None and self.stream.seekable() and self.was_readable
            if can_seek and not (self.must_stay or self.is_behind_a_memo or self.was_written()):
                self.stream.seek(self.start)

    def _content_now(self) -> object:
        with ignoring(*_CANNOT):
            return self.was_readable and self.stream.seekable() and _content_mark(self.stream)
        return None


def is_readable(stream: Any) -> bool:
    """Tell whether a stream is open for reading. Captured standard output does not count."""
    with ignoring(*_CANNOT):
        return stream not in (None, sys.stdout, sys.stderr) and bool(stream.readable())
    return False


def _content_mark(stream: Any) -> object:
    """Return a value that changes with a stream's content, without reading any file."""
    if stream.writable():
        stream.flush()
    if isinstance(stream, tempfile.SpooledTemporaryFile):
        stream = stream._file  # Its fileno() would move it to the disk.
    inner = stream.buffer if isinstance(stream, io.TextIOWrapper) else stream
    if isinstance(inner, io.BytesIO | io.StringIO):
        return inner.getvalue()  # A `BytesIO` shares its buffer until someone writes.
    status = os.fstat(inner.fileno())  # This raises for a member of an archive.
    return status.st_size, status.st_mtime_ns
