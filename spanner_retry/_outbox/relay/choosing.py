"""What a relay does with the rows that it has polled. There is no I/O here."""

from collections import Counter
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

    workers: int  # That are free.
    ahead: Counter[str]  # By name, how many messages may wait for a worker.
    characters: int  # Of arguments. The last message may go over.
    suspect: bool  # Whether one may start.
    suspect_alone: bool  # Whether it would then be the only one.
    # Which names go first: those with the fewest messages held, and then those served longest ago.
    held: Counter[str] = field(default_factory=Counter)
    served_at: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Plan:
    to_claim: dict[str, Entry] = field(default_factory=dict)
    to_reindex: dict[str, Entry] = field(default_factory=dict)
    to_mark_dead: dict[str, Entry] = field(default_factory=dict)
    to_skip: dict[str, Entry] = field(default_factory=dict)
    # For messages with an order key.
    to_admit: dict[str, Entry] = field(default_factory=dict)
    room_left: Room | None = None  # For those whose turn comes in this transaction.

    @property
    def to_write(self) -> dict[str, Entry]:
        return self.to_claim | self.to_reindex | self.to_mark_dead

    @property
    def needs_a_transaction(self) -> bool:
        return bool(self.to_write or self.to_admit)


def make_plan(
    entries: Iterable[Entry],
    now: datetime,
    known: Mapping[str, Durable],
    held: Container[str],
    room: Room,
) -> Plan:
    """An entry that is in no part of the plan has to wait."""
    chosen, due = Plan(room_left=room), list[Entry]()
    for entry in entries:
        durable, is_readable = known.get(entry.name), OUTBOX.can_read(entry.format_version)
        if entry.is_in_line:  # Whatever its name, so that it stops being polled if it is blocked.
            chosen.to_admit[entry.id] = entry
        elif is_readable and entry.due > now:
            chosen.to_reindex[entry.id] = entry
        elif not is_readable or durable is None:
            chosen.to_skip[entry.id] = entry
        elif entry.id in held:
            pass  # Our own hook is still running, although its lease is not.
        elif _is_out_of_deliveries(entry, durable):
            chosen.to_mark_dead[entry.id] = entry
        else:
            due.append(entry)
    if room.workers > 0 or room.ahead:
        for entry in _in_turns(due, room):
            if _take_room(entry, known[entry.name], room):
                chosen.to_claim[entry.id] = entry
    return chosen


def is_suspect(entry: Entry, durable: Durable) -> bool:
    """Whether it may be what kills its relays, and could take other messages down with it.

    A crash costs each message that the relay held one delivery. So suspects start one at a time,
    and a suspect's last delivery runs beside no other suspect. Only the culprit then dies.
    """
    return entry.holder is not None and (entry.deliveries >= 2 or _is_last(entry, durable))


def _in_turns(entries: list[Entry], room: Room) -> list[Entry]:
    """The names take turns. Within a name, the order stays."""
    turns = room.held.copy()

    def turn_of(entry: Entry) -> tuple[int, float]:
        turns[entry.name] += 1
        return turns[entry.name], room.served_at.get(entry.name, -1.0)

    return sorted(entries, key=turn_of)


def _is_out_of_deliveries(entry: Entry, durable: Durable) -> bool:
    # A call may never have learned that it committed, so a relay always gets a try after it.
    killed_a_relay = (entry.holder or "").startswith(rows.RELAY)
    return killed_a_relay and entry.deliveries >= durable.max_deliveries


def _is_last(entry: Entry, durable: Durable) -> bool:
    return entry.deliveries + 1 >= durable.max_deliveries


def _take_room(entry: Entry, durable: Durable, room: Room) -> bool:
    suspect, is_last = is_suspect(entry, durable), _is_last(entry, durable)
    if suspect and is_last and not room.suspect_alone:
        room.suspect = False  # If other suspects passed it, it might never be alone.
    if room.characters <= 0 or (suspect and not room.suspect):
        return False
    if room.workers > 0:
        room.workers -= 1
    elif suspect or is_last:
        # A crash must not use up such a delivery before it began, so it needs a free worker.
        # Nothing may pass it, either, or no worker would ever be free.
        room.ahead.clear()
        return False
    elif room.ahead[entry.name] > 0:
        room.ahead[entry.name] -= 1
    else:
        return False
    room.characters -= entry.arguments_size
    room.suspect &= not suspect
    return True
