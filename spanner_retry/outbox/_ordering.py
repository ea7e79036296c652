"""Messages that share an order key. This is a stored format: see docs/reference/tables.md.

The commit that queues one also inserts its *place*: its key, the commit timestamp and an ordinal.
It reads nothing. A relay that polls the message *admits* it: it links each new place of that key,
in order, to the end of the key's *line*. Only the head of a line can be claimed. The rest are
blocked, in a lane that is never polled.

Every change to a line is made in a transaction that reads its row, so those of one key take turns.
A message that commits just as the one before it finishes is either linked in time to be freed, or
finds the line empty. A line remembers the last place that it admitted, so no range of places is
read twice. That range ends in the past, where its locks are in no new commit's way.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from .._core.client import own_rows
from . import _rows as rows
from ._rows import IN_ORDER, LINES, PLACES, Entry
from ._store import PAGE, Edit, Store

_MOST_ADMITTED = 400  # The most places that one transaction admits.
_MOST_LINKS = 10_000
_MOST_SKIPPED = 400  # The most discarded messages that one read passes over.


class Place(NamedTuple):
    """A row of `PLACES`: where one message stands among those with its key."""

    id: str
    key_hash: str
    queued_at: datetime
    ordinal: str
    next_id: str | None
    format_version: int

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Place":
        id_, key_hash, queued_at, ordinal, next_id, version = row
        return cls(id_, key_hash, rows.moment(queued_at), ordinal, next_id, int(version))

    @property
    def order(self) -> tuple[datetime, str]:
        return self.queued_at, self.ordinal


def new_place(id_: str, key_hash: str, transaction: str, number: int) -> rows.Row:
    """Build the place of a new message.

    Commits can share a timestamp. The ordinal then keeps each one's messages together.
    """
    return {
        "id": id_,
        "format_version": PLACES.latest_format,
        "key_hash": key_hash,
        "queued_at": own_rows.COMMIT_TIMESTAMP,
        "ordinal": f"{transaction}{number:08x}",
    }


@dataclasses.dataclass
class _Line:
    """A row of `LINES`: the first and the last admitted message of one key."""

    key_hash: str
    head_id: str | None = None
    tail_id: str | None = None
    blocks: int = 0  # 1 if the line has blocked a message since it was last empty. Never read.
    last_queued_at: datetime = rows.EPOCH
    last_ordinal: str = ""
    format_version: int = LINES.latest_format

    def has_admitted(self, place: Place) -> bool:
        return place.order <= (self.last_queued_at, self.last_ordinal)

    def row(self) -> rows.Row:
        emptied_at = None if self.head_id else own_rows.COMMIT_TIMESTAMP
        return vars(self) | {"emptied_at": emptied_at}


_LINE_COLUMNS = [field.name for field in dataclasses.fields(_Line)]


class Moves(NamedTuple):
    """What one transaction did to the lines."""

    admitted: set[str]  # Ids that need no more admitting.
    freed: list[Entry]  # New heads. The caller must claim each one, or make it due.


class Links:
    """The places that a relay has seen linked, so that a busy key need not read each one again.

    No place can come between two that are linked. So if the next message still exists, and its
    line has not been started again, it is still the next.
    """

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}

    def remember(self, places: Iterable[Place]) -> None:
        if len(self.places) > _MOST_LINKS:
            self.places.clear()
        self.places |= {place.id: place for place in places if place.next_id is not None}

    def worth_reading_ahead(self, finished: list[str]) -> list[str]:
        """Return the ids of a lone finished message and its successor, for one request to read."""
        place = self.places.get(finished[0]) if len(finished) == 1 else None
        return [place.id, place.next_id] if place and place.next_id else []


async def move_lines(
    edit: Edit, new: Collection[str], gone: Collection[str], links: Links | None = None
) -> Moves:
    """Admit the `new` messages, and advance each line whose head is among `gone` and deleted."""
    lines = _Lines(edit)
    if links is not None and not new and len(gone) == 1:
        await lines.load_through(links, *gone)
    await lines.load([*new, *gone])
    admitted, heads = await lines.admit(new)
    await lines.advance({*gone, *heads})
    lines.write()
    return Moves(admitted, list(lines.freed.values()))


class _Lines:
    """The lines that one transaction moves.

    Its reads do not see its own mutations, so it keeps its changes here until `write`.
    """

    def __init__(self, edit: Edit) -> None:
        self.freed: dict[str, Entry] = {}
        self._edit = edit
        self._places: dict[str, Place] = {}
        self._lines: dict[str, _Line] = {}
        self._changed: dict[str, _Line] = {}
        self._too_new: set[str] = set()  # Keys with a row in a later format. They are left alone.
        self._links: dict[str, str | None] = {}
        self._blocked: dict[str, None] = {}
        self._removed: dict[str, None] = {}

    async def load(self, ids: Iterable[str]) -> None:
        """Read the places of some messages, and the lines of their keys."""
        await self._read_places(set(ids) - self._places.keys())
        keys = {place.key_hash for place in self._places.values()} - self._lines.keys()
        self._lines |= {key: _Line(key) for key in keys}
        for row in await self._edit.read_rows(LINES, _LINE_COLUMNS, sorted(keys)):
            self._lines[row[0]] = line = _Line(*row)
            line.last_queued_at = rows.moment(line.last_queued_at)
            if not LINES.can_read(line.format_version):
                self._too_new.add(line.key_hash)

    async def load_through(self, links: Links, id_: str) -> None:
        """Load a head from `links` if they still hold, or else read the head and its followers."""
        place = links.places.pop(id_, None)
        if place is not None and place.next_id is not None:
            self._places[id_] = place
            await self.load([])
            is_linked = self._lines[place.key_hash].tail_id != id_
            if is_linked and await self._edit.read([place.next_id]):
                return
            del self._places[id_]
        await self.load([id_])
        place, line = self._places.get(id_), self._line_of(id_)
        if place and line and line.head_id == id_ and line.tail_id not in (id_, place.next_id):
            links.remember(await self._places_after([place]))

    async def admit(self, ids: Collection[str]) -> tuple[set[str], set[str]]:
        """Link new messages into their lines, after any earlier messages with their keys.

        Returns the ids that are now admitted, and the heads that it found to be gone.
        """
        new = [self._places[id_] for id_ in ids if not self._is_admitted(id_)]
        await self._start_again_if_damaged({place.key_hash for place in new})
        places = await self._places_up_to(new)
        lines = [self._lines[place.key_hash] for place in new]
        heads = {line.head_id for line in lines if line.head_id}
        placeless = set(ids) - self._places.keys()
        found = await self._edit.read(sorted({*heads, *placeless, *[each.id for each in places]}))
        for place in places:
            if place.key_hash not in self._too_new:
                self._link(place, found.get(place.id))
        for entry in found.values():
            if entry.id in placeless and entry.is_in_line:  # It was copied here without its place.
                self.freed[entry.id] = entry
        return set(filter(self._is_admitted, ids)), heads - found.keys()

    async def advance(self, ids: Iterable[str]) -> None:
        """Advance each line whose head is among `ids` and no longer exists."""
        ids = sorted(ids)
        await self.load(ids)
        heads = list(filter(self._is_a_head, ids))
        existing = await self._edit.read(heads)
        new_heads = [self._remove(self._places[id_]) for id_ in heads if id_ not in existing]
        gone = await self._free_or_find_gone([id_ for id_ in new_heads if id_ is not None])
        while gone:
            gone = await self._skip_discarded(gone)

    async def _skip_discarded(self, heads: list[str]) -> list[str]:
        """Pass over deleted heads, and the discarded messages behind them, with a few reads.

        Returns the new heads that are gone too, and were past the end of those reads.
        """
        await self.load(heads)
        places = [self._places[id_] for id_ in heads if id_ in self._places]
        ahead = {place.id for place in await self._places_after(places)}
        existing = await self._edit.read(sorted(ahead))
        gone, unread = [place.id for place in places], []
        while gone:
            head = self._remove(self._places[gone.pop()])
            if head in existing:
                self.freed[head] = existing[head]
            elif head in ahead:
                gone.append(head)
            elif head is not None:
                unread.append(head)
        return await self._free_or_find_gone(unread)

    async def _free_or_find_gone(self, heads: list[str]) -> list[str]:
        """Free the new heads that exist, and return the ids of the others."""
        existing = await self._edit.read(heads)
        self.freed |= existing
        return [id_ for id_ in heads if id_ not in existing]

    async def _places_after(self, places: list[Place]) -> list[Place]:
        """Read the places that follow the given places in their lines."""
        ranges = []
        for place in sorted(places, key=lambda place: place.key_hash):
            key, end = place.key_hash, self._lines[place.key_hash].last_queued_at
            after = [key, rows.on_the_wire(place.queued_at), place.ordinal]
            ranges.append((after, [key, rows.on_the_wire(end)]))
        return await self._read_places([], index=IN_ORDER.name, ranges=ranges, limit=_MOST_SKIPPED)

    def write(self) -> None:
        """Buffer the mutations for every change that this transaction made to the lines."""
        edit, txn = self._edit, self._edit.txn
        edit.update([rows.blocked(id_) for id_ in self._blocked if id_ not in self.freed])
        links = [link for link in self._links.items() if link[0] not in self._removed]
        if links:
            txn.update(PLACES.name, ["id", "next_id"], links)
        own_rows.delete_in(txn, PLACES.name, list(self._removed))
        lines = [line.row() for line in self._changed.values()]
        if lines:
            txn.insert_or_update(LINES.name, list(lines[0]), [[*row.values()] for row in lines])

    def _link(self, place: Place, entry: Entry | None) -> None:
        """Add a place to the end of its line, or drop the place if its message is gone."""
        if place.next_id is not None:  # The link dates from before the line was rebuilt.
            self._links[place.id] = None
        self._changed[place.key_hash] = line = self._lines[place.key_hash]
        line.last_queued_at, line.last_ordinal = place.order
        if entry is None:
            self._removed[place.id] = None
        elif line.tail_id is None:
            line.head_id = line.tail_id = place.id
            if entry.is_in_line:
                self.freed[place.id] = entry
        else:
            self._links[line.tail_id] = place.id
            line.tail_id = place.id
            self._blocked[place.id], line.blocks = None, 1

    def _remove(self, head: Place) -> str | None:
        """Take the head off its line, and return the id of the next."""
        self._removed[head.id] = None
        self._changed[head.key_hash] = line = self._lines[head.key_hash]
        line.head_id = self._links.get(head.id, head.next_id)
        if line.head_id is None:
            line.tail_id, line.blocks = None, 0
        return line.head_id

    def _line_of(self, id_: str) -> _Line | None:
        place = self._places.get(id_)
        return None if not place or place.key_hash in self._too_new else self._lines[place.key_hash]

    def _is_a_head(self, id_: str) -> bool:
        line = self._line_of(id_)
        return line is not None and line.head_id == id_

    def _is_admitted(self, id_: str) -> bool:
        line = self._line_of(id_)
        return line is None or line.has_admitted(self._places[id_])

    async def _places_up_to(self, new: list[Place]) -> list[Place]:
        """Read, in order, the unadmitted places of the keys in `new`, up to the newest of `new`."""
        if not new:
            return []
        until = rows.on_the_wire(max(place.queued_at for place in new))
        lines = {place.key_hash: self._lines[place.key_hash] for place in new}
        ranges = [
            ([key, rows.on_the_wire(line.last_queued_at), line.last_ordinal], [key, until])
            for key, line in sorted(lines.items())
        ]
        return await self._read_places([], index=IN_ORDER.name, ranges=ranges, limit=_MOST_ADMITTED)

    async def _start_again_if_damaged(self, keys: set[str]) -> None:
        """Rebuild damaged lines.

        If someone has deleted a place that a line names, its places are all admitted anew.
        """
        lines = [self._lines[key] for key in keys]
        await self.load(id_ for line in lines for id_ in (line.head_id, line.tail_id) if id_)
        for line in lines:
            if line.head_id and not {line.head_id, line.tail_id} <= self._places.keys():
                self._lines[line.key_hash] = _Line(line.key_hash)

    async def _read_places(self, ids: Iterable[str], **where: Any) -> list[Place]:
        found = await self._edit.read_rows(PLACES, Place._fields, sorted(ids), **where)
        places = list(map(Place.of, found))
        self._places |= {place.id: place for place in places}
        self._too_new |= {p.key_hash for p in places if not PLACES.can_read(p.format_version)}
        return places


async def places_of(store: Store, key_hash: str) -> list[Place]:
    """Read all the places of one key, in order. Some may be those of discarded messages."""
    places: list[Place] = []
    after = [key_hash, rows.on_the_wire(rows.EPOCH)]
    while True:
        page, _ = await store.read_ranges(PLACES, Place._fields, [(after, [key_hash])], PAGE)
        places += map(Place.of, page)
        if len(page) < PAGE:
            return places
        after = [key_hash, rows.on_the_wire(places[-1].queued_at), places[-1].ordinal]


async def is_stuck(store: Store, key_hash: str, first: Entry) -> bool:
    """Return whether a line will never move on from its `first` message, as after a hand edit."""
    lines = await store.read(LINES, ["head_id", "format_version"], [key_hash])
    if lines and not LINES.can_read(lines[0][1]):
        return False
    if first.lane == rows.Lane.BLOCKED:
        return True
    return not first.is_in_line and [first.id] != [head for head, _ in lines]


async def blockers(store: Store, entries: Iterable[Entry]) -> dict[str, str]:
    """Map the id of each blocked entry to the id of the first entry with its order key."""
    ids = [entry.id for entry in entries if entry.is_ordered]
    places = list(map(Place.of, await store.read(PLACES, Place._fields, ids)))
    heads: dict[str, str] = {}
    for place in sorted(places, key=lambda place: place.order):
        heads.setdefault(place.key_hash, place.id)
    return {each.id: heads[each.key_hash] for each in places if heads[each.key_hash] != each.id}
