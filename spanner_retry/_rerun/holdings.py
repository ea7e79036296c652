"""Which objects a call shares with other calls that overlap it in time."""

import threading

from .._core.runtime.fork import reset_now_and_after_fork


class _LiveCalls:
    """The holdings of every call that is under way in this process."""

    def __init__(self) -> None:
        reset_now_and_after_fork(self, _LiveCalls._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()  # Held only to compare ids.
        self.all: set[Holdings] = set()
        self.with_changes: set[Holdings] = set()


_live = _LiveCalls()


class Holdings:
    """The objects that one call was given or may change, by their ids.

    `caller` belongs to the call whose callback or hook has made this one. Those two are one thread
    of work, and cannot get in each other's way.
    """

    def __init__(self, caller: "Holdings | None") -> None:
        self.shared: set[int] = set()
        self._held: dict[int, object] = {}  # It keeps each alive, so that its id stays its own.
        self._callers: list[Holdings] = [] if caller is None else [caller, *caller._callers]

    def hold(self, values: list[object], *, to_change: bool) -> None:
        """Add the objects, and mark as shared each one that another call holds too."""
        new = dict(zip(map(id, values), values, strict=True))
        with _live.lock:
            self._held |= new
            _live.all.add(self)
            if to_change:
                _live.with_changes.add(self)
            # Two calls that both change nothing cannot get in each other's way.
            others = _live.all if self in _live.with_changes else _live.with_changes
            for other in others:
                if other is self or other in self._callers or self in other._callers:
                    continue
                common = self._held.keys() & other._held.keys()
                self.shared |= common
                other.shared |= common

    def let_go(self) -> None:
        with _live.lock:
            _live.all.discard(self)
            _live.with_changes.discard(self)
        self._held = {}
