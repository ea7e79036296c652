"""Reading the body of a web request again in a rerun, although a server hands it over only once."""

import io
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from .._core.context import current
from .._core.state.attempt import Stage
from .._rerun.frameworks import Memory

MOST_BYTES = 100 << 20
_MOST_IN_MEMORY = 1 << 20


def note_body(memory: Memory, holder: dict[str, Any], name: str) -> None:
    """Wrap the stream at `holder[name]` in a `Body`, and have each rerun start at its position."""
    stream = holder.get(name)
    if stream is not None and not getattr(stream, "closed", False):
        holder[name] = body = stream if type(stream) is Body else Body(stream)
        memory.before_restoring.append(body.mark())


class Body(io.BufferedIOBase):
    """Replaces the server's stream, and keeps a copy of what a callback reads from that stream.

    It reads nothing by itself, so a view may still stream its body or choose its upload handlers.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_seekable = isinstance(source, io.IOBase) and source.seekable()
        self._copy: Any = source
        self._bytes_missed = 0  # How many were read from the source and are not in the copy.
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
        self._bytes_missed += len(more)  # They count as missed until the write succeeds.
        if in_a_callback and self._copy.tell() + len(more) <= MOST_BYTES:
            self._bytes_missed -= self._copy.write(more)
        return data + more
