"""Which objects a call shares with other calls that overlap it in time."""

import threading

from .._runtime.fork import reset_now_and_after_fork


class _LiveCalls:
    def __init__(self) -> None:
        reset_now_and_after_fork(self, _LiveCalls._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()  # Also held while a call puts its data back.
        self.all: set[Holdings] = set()
        self.with_changes: set[Holdings] = set()


live = _LiveCalls()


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
        new = dict(zip(map(id, values), values, strict=True))
        with live.lock:
            self._held |= new
            live.all.add(self)
            if to_change:
                live.with_changes.add(self)
            for other in live.all if self in live.with_changes else live.with_changes:
                if other is self or other in self._callers or self in other._callers:
                    continue
                common = self._held.keys() & other._held.keys()
                self.shared |= common
                other.shared |= common

    def let_go(self) -> None:
        with live.lock:
            live.all.discard(self)
            live.with_changes.discard(self)
        self._held = {}
