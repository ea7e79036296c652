"""The rows that are behind a relay's cursor, and that it has yet to deal with."""

from collections.abc import Iterable
from datetime import datetime

from .. import registry
from ..rows import Entry
from ..scan import PAGE
from ..store import Store
from .choosing import is_suspect


class Backlog:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.is_full = False
        self.is_stale = False  # Whether other relays have been seen to work on the same rows.

    def add(self, entries: Iterable[Entry]) -> None:
        self.entries |= {entry.id: entry for entry in entries}
        self._count()

    def remove(self, ids: list[str]) -> None:
        for id_ in ids:
            del self.entries[id_]
        if ids:
            self._count()

    async def refresh(self, store: Store) -> None:
        """Drop what others have taken, with a read that takes no locks."""
        if self.entries:
            now = map(Entry.of, await store.read(Entry._fields, self.entries))
            same = {each.id for each in now if each.written_at == self.entries[each.id].written_at}
            self.remove([id_ for id_ in self.entries if id_ not in same])
        self.is_stale = False

    def longest_due(self, now: datetime) -> float:
        return max([0.0, *((now - entry.due).total_seconds() for entry in self.entries.values())])

    def _count(self) -> None:
        """Suspects go through slowly, and must not keep other messages from being polled."""
        known = registry.by_name
        suspects = sum(
            entry.name in known and is_suspect(entry, known[entry.name])
            for entry in self.entries.values()
        )
        self.is_full = len(self.entries) - suspects >= PAGE
