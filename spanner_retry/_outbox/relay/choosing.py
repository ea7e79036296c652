"""What a relay does next with the rows that it has polled. There is no I/O here."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from .. import rows
from ..messages import Durable
from ..rows import Entry
from ..tables import OUTBOX


@dataclass
class Room:
    """How much more the relay can take on."""

    messages: int  # To run now, or to wait their turn.
    workers: int
    characters: int  # Of arguments. The last message may go over.
    suspect: bool


@dataclass
class Plan:
    to_claim: dict[str, Entry] = field(default_factory=dict)
    to_reindex: dict[str, Entry] = field(default_factory=dict)
    to_mark_dead: dict[str, Entry] = field(default_factory=dict)
    to_skip: dict[str, Entry] = field(default_factory=dict)

    @property
    def to_write(self) -> dict[str, Entry]:
        return self.to_claim | self.to_reindex | self.to_mark_dead


def plan(
    entries: Iterable[Entry],
    now: datetime,
    known: Mapping[str, Durable],
    held: Container[str],
    room: Room,
) -> Plan:
    """An entry that is in no part of the plan has to wait."""
    chosen = Plan()
    for entry in entries:
        durable = known.get(entry.name)
        if OUTBOX.can_read(entry.format_version) and entry.due > now:
            chosen.to_reindex[entry.id] = entry
        elif not OUTBOX.can_read(entry.format_version) or durable is None:
            chosen.to_skip[entry.id] = entry
        elif entry.id in held:
            pass  # Our own hook is still running, although its lease is not.
        elif _is_out_of_deliveries(entry, durable):
            chosen.to_mark_dead[entry.id] = entry
        elif _take_room(entry, durable, room):
            chosen.to_claim[entry.id] = entry
    return chosen


def is_suspect(entry: Entry, durable: Durable) -> bool:
    """Whether it may be what kills its relays, and could take other messages down with it.

    A crash costs each message that the relay held one delivery. A relay runs one suspect at a
    time, so that only the culprit goes on paying.
    """
    return entry.holder is not None and (entry.deliveries >= 2 or _is_last(entry, durable))


def _is_out_of_deliveries(entry: Entry, durable: Durable) -> bool:
    # A call may never have learned that it committed, so a relay always gets a try after it.
    killed_a_relay = (entry.holder or "").startswith(rows.RELAY)
    return killed_a_relay and entry.deliveries >= durable.max_deliveries


def _is_last(entry: Entry, durable: Durable) -> bool:
    return entry.deliveries + 1 >= durable.max_deliveries


def _take_room(entry: Entry, durable: Durable, room: Room) -> bool:
    suspect = is_suspect(entry, durable)
    if room.messages <= 0 or room.characters <= 0 or (suspect and not room.suspect):
        return False
    if _is_last(entry, durable) and room.workers <= 0:
        # A crash must not use up a last delivery that never began. Nothing may pass it, either,
        # or no worker would ever be free.
        room.messages = 0
        return False
    room.messages -= 1
    room.workers -= 1
    room.characters -= entry.arguments_size
    room.suspect &= not suspect
    return True
