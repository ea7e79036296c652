"""What an operator can see of the outbox, and do to it."""

from collections.abc import Awaitable, Callable, Container, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal

from .._core.client import own_rows
from . import _ordering as ordering
from . import _rows as rows
from ._rows import LINES, OUTBOX, PLACES, Entry, Lane
from ._store import Edit, Scan, Store, pages_of, parts_by_size

State = Literal["due", "running", "waiting", "dead", "blocked"]
Names = Container[str] | None  # `None` stands for all.
STATES: tuple[State, ...] = "due", "running", "waiting", "dead", "blocked"

_SHOWN = "id", "name", "deliveries", "format_version"
_LONGEST_READ = 300.0


class CannotChange(Exception):
    """Nothing was changed. The text says why."""


class Outbox:
    """The outbox of one database, as of the moment at which it was opened."""

    def __init__(self, store: Store, floor: datetime, now: datetime) -> None:
        self._store, self._floor, self.now = store, floor, now
        self._blockers: dict[str, str] = {}

    @classmethod
    async def open(cls, store: Store) -> "Outbox":
        """Read the floor and the server's time, and return the outbox as of that time."""
        outbox = cls(store, *await store.floor_and_time())
        store.request_timeout = _LONGEST_READ  # Spanner is up, so a slow read is a long scan.
        return outbox

    def state_of(self, entry: Entry) -> State:
        """Return the state that the commands show for a message."""
        if entry.lane == Lane.DEAD:
            return "dead"
        if entry.id in self._blockers or entry.lane == Lane.BLOCKED:
            return "blocked"
        if entry.due <= self.now or entry.is_in_line:
            return "due"
        return "waiting" if entry.holder is None else "running"

    async def entries(self, *, only_dead: bool = False, names: Names = None) -> list[Entry]:
        """List the messages, by reading each lane of the index from the floor on."""
        scans = [Scan(rows.EPOCH, self.now, (Lane.DEAD,))]
        if not only_dead:
            scans.append(Scan(self._floor, self.now + timedelta(seconds=2 * rows.LONGEST_WAIT)))
            scans.append(Scan(rows.EPOCH, self.now, (Lane.BLOCKED,)))
        found: dict[str, Entry] = {}  # A relay may move a row between two pages.
        for scan in scans:
            while not scan.is_done:
                for entry in await scan.page(self._store):
                    found.setdefault(entry.id, entry)
        if not only_dead:
            self._blockers = await ordering.blockers(self._store, found.values())
        return [entry for entry in found.values() if names is None or entry.name in names]

    async def entries_of(self, key_hash: str) -> list[Entry]:
        """List the messages with one order key, in order."""
        ids = [place.id for place in await ordering.places_of(self._store, key_hash)]
        entries = map(Entry.of, await self._store.read(OUTBOX, rows.INDEXED, ids))
        found = {entry.id: entry for entry in entries}
        in_order = [found[id_] for id_ in ids if id_ in found]
        self._blockers |= {entry.id: in_order[0].id for entry in in_order[1:]}
        return in_order

    async def describe(self, entries: Sequence[Entry], *, arguments: bool) -> list[dict[str, Any]]:
        """Return the fields that `outbox list` shows, for each message that still exists."""
        details: dict[str, dict[str, Any]] = {}
        columns = ["id", "created_at", "last_error", *(["arguments"] if arguments else [])]
        for part in parts_by_size(entries) if arguments else [entries]:
            found = await self._store.read(OUTBOX, columns, [entry.id for entry in part])
            details |= {row[0]: dict(zip(columns, row, strict=True)) for row in found}
        return [self._summary(each) | details[each.id] for each in entries if each.id in details]

    async def retry(self, ids: Sequence[str]) -> None:
        """Make messages due now, and mend any stuck line that holds one of them."""
        entries, _ = await self._store.entries_and_time(ids)
        stuck, behind_the_stuck = await self._stuck_lines(entries)

        async def work(edit: Edit) -> None:
            found = await _existing(edit, ids)
            for entry in found:
                if not OUTBOX.can_read(entry.format_version):
                    raise CannotChange(f"message {entry.id} needs a newer spanner-retry")
                if self.state_of(entry) == "running":
                    raise CannotChange(f"message {entry.id} is being delivered right now")
                if self.state_of(entry) == "blocked" and entry.id not in behind_the_stuck:
                    raise CannotChange(
                        f"message {entry.id} is blocked; retry or discard the one that blocks it"
                    )
            edit.update([_due_again(entry) for entry in found if not entry.is_in_line])
            own_rows.delete_in(edit.txn, LINES.name, stuck)  # Their places are admitted anew.

        await self._store.transact(work)
        for key_hash in stuck:
            await self._admit_all(key_hash)

    async def _stuck_lines(self, entries: list[Entry]) -> tuple[list[str], set[str]]:
        """Return the key hashes of the messages' stuck lines, and the ids that mending frees."""
        ordered = [entry.id for entry in entries if entry.is_ordered]
        places = await self._store.read(PLACES, ["key_hash"], ordered)
        keys, ids = [], set[str]()
        for key_hash in sorted({key_hash for [key_hash] in places}):
            line = await self.entries_of(key_hash)
            if line and await ordering.is_stuck(self._store, key_hash, line[0]):
                keys.append(key_hash)
                if line[0].lane == Lane.BLOCKED:  # Any other first message still blocks the rest.
                    ids.update([entry.id for entry in line])
        return keys, ids

    async def _admit_all(self, key_hash: str) -> None:
        """Admit every place of one order key, in as many transactions as needed."""
        last = [place.id for place in await ordering.places_of(self._store, key_hash)][-1:]
        while last:
            moves = await self._store.transact(partial(_move_on, last, set()))
            last = [id_ for id_ in last if id_ not in moves.admitted]

    async def retry_the_dead(self, names: Names) -> int:
        """Make the dead messages due again, and return their number."""
        parts = await self._dead(names)
        return sum([await self._store.transact(partial(_revive, part)) for part in parts])

    async def discard_the_dead(self, names: Names) -> int:
        """Delete the dead messages, and return their number."""
        return sum([await self._discard(part, _still_dead) for part in await self._dead(names)])

    async def discard(self, ids: Sequence[str]) -> None:
        await self._discard(ids, _existing)

    async def _dead(self, names: Names) -> list[Sequence[str]]:
        return pages_of([entry.id for entry in await self.entries(only_dead=True, names=names)])

    async def _discard(
        self, ids: Sequence[str], choose: Callable[[Edit, Sequence[str]], Awaitable[list[Entry]]]
    ) -> int:
        """Delete the messages that `choose` picks in the transaction, and move their lines on."""

        async def work(edit: Edit) -> int:
            found = await choose(edit, ids)
            ordered = [entry for entry in found if entry.is_ordered]
            for entry in ordered:
                if self.state_of(entry) == "running":  # The next one would overtake it.
                    raise CannotChange(f"message {entry.id} is being delivered right now")
            edit.delete([entry.id for entry in found])
            new = [each.id for each in ordered if each.is_in_line]  # Admitting drops their places.
            await _move_on(new, {entry.id for entry in ordered}, edit)
            return len(found)

        return await self._store.transact(work)

    def _summary(self, entry: Entry) -> dict[str, Any]:
        state, blocker = self.state_of(entry), self._blockers.get(entry.id)
        due = None if state in ("dead", "blocked") else rows.on_the_wire(entry.due)
        stored = {name: getattr(entry, name) for name in _SHOWN}
        return stored | {"state": state, "due_at": due, "blocked_by": blocker}


async def _existing(edit: Edit, ids: Sequence[str]) -> list[Entry]:
    """Read messages, and raise `CannotChange` if one is missing."""
    found = await edit.read(ids, rows.WITH_ERROR)
    for id_ in ids:
        if id_ not in found:
            raise CannotChange(f"there is no message {id_}; it may have been delivered")
    return list(found.values())


async def _still_dead(edit: Edit, ids: Sequence[str]) -> list[Entry]:
    """Read the messages that are still dead. Someone may have retried one since it was listed."""
    found = await edit.read(ids, rows.WITH_ERROR)
    return [entry for entry in found.values() if entry.lane == Lane.DEAD]


async def _revive(ids: Sequence[str], edit: Edit) -> int:
    """Make the dead messages among `ids` due, and return their number."""
    dead = [each for each in await _still_dead(edit, ids) if OUTBOX.can_read(each.format_version)]
    edit.update(list(map(_due_again, dead)))
    return len(dead)


async def _move_on(new: list[str], gone: set[str], edit: Edit) -> ordering.Moves:
    """Move the lines, and make each new head due."""
    moves = await ordering.move_lines(edit, new, gone)
    edit.update([rows.due_now(entry.id) for entry in moves.freed])
    return moves


def _due_again(entry: Entry) -> rows.Row:
    """Build the update that makes a message due. A dead one gets all its deliveries again."""
    deliveries = 0 if entry.lane == Lane.DEAD else entry.deliveries
    return rows.changed(entry.id, 0, deliveries, holder=None, last_error=entry.last_error)
