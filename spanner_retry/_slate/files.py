"""Putting a file back at the position that it had, if its content is still the same."""

import io
import os
import tempfile
from typing import Any

from .._runtime.interruptions import ignoring

_CANNOT = OSError, ValueError  # What a pipe, a closed file and the like raise.


class FilePosition:
    def __init__(self, stream: Any, *, is_upload: bool) -> None:
        self.stream = stream
        self._position: int | None = None  # Unless it may not be rewound.
        self._start = self.position_now()
        with ignoring(*_CANNOT, AttributeError):
            is_in_memory = isinstance(_innermost(stream), io.BytesIO | io.StringIO)
            is_temporary = type(stream).__module__ == tempfile.__name__
            if is_upload or is_in_memory or is_temporary or not stream.writable():
                self._content = _content_mark(stream)
                self._position = stream.tell() if stream.seekable() else None

    def position_now(self) -> int | None:
        """`None` if it does not tell, as a pipe never does, and nor a text file in a loop."""
        with ignoring(*_CANNOT, AttributeError):
            return int(self.stream.tell())
        return None

    def is_where_it_was(self) -> bool:
        return self._start is not None and self.position_now() == self._start

    def rewind(self) -> bool:
        """Whether that could be done."""
        with ignoring(*_CANNOT):
            if self._position is not None and _content_mark(self.stream) == self._content:
                self.stream.seek(self._position)
                return True
        return False


def _innermost(stream: Any) -> Any:
    if isinstance(stream, tempfile.SpooledTemporaryFile):
        stream = stream._file  # Its fileno() would move it to the disk.
    return stream.buffer if isinstance(stream, io.TextIOWrapper) else stream


def _content_mark(stream: Any) -> object:
    """A value that changes when the content does. No file is read for it."""
    if stream.writable():
        stream.flush()
    if isinstance(inner := _innermost(stream), io.BytesIO):
        return inner.getvalue()  # It shares the buffer until someone writes.
    if isinstance(inner, io.StringIO):
        return hash(inner.getvalue())
    with ignoring(io.UnsupportedOperation):  # As for a member of an archive.
        status = os.fstat(inner.fileno())
        return status.st_size, status.st_mtime_ns
    return None
