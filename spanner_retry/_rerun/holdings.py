"""Which objects a call shares with other calls that overlap it in time.

There is no lock. A call lists its objects before it looks at the others', so of two calls that
list the same object, at least one finds it, and tells both.
"""

from .._core.runtime.fork import clear_after_fork

# The holdings of every call that is under way, and of those among them that change something.
_live: dict["Holdings", None] = clear_after_fork({})
_with_changes: dict["Holdings", None] = clear_after_fork({})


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
        self._held.update(zip(map(id, values), values, strict=True))
        _live[self] = None
        if to_change:
            _with_changes[self] = None
        # Two calls that both change nothing cannot get in each other's way.
        for other in list(_live if self in _with_changes else _with_changes):
            if not (self is other or other in self._callers or self in other._callers):
                common = self._held.keys() & other._held.keys()
                self.shared.update(common)
                other.shared.update(common)

    def let_go(self) -> None:
        _live.pop(self, None)
        _with_changes.pop(self, None)
        self._held = {}
