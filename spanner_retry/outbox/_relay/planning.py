"""What a relay does with the rows that it has polled.

`make_plan` chooses which to claim, to put off or to give up on, with no I/O. `carry_out` then does
that in a transaction, for each row that is still as it was polled.
"""

import copy
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from .. import _ordering as ordering
from .. import _rows as rows
from .._messages import Durable, Message
from .._rows import OUTBOX, Entry
from .._store import Edit, parts_by_size

Known = Mapping[str, Durable]  # The durable functions that a relay delivers, by name.


@dataclass
class Capacity:
    """How much more the relay can take on."""

    workers: int  # How many workers are free.
    ahead: Counter[str]  # By name, how many messages may wait for a worker.
    characters: int  # How many more characters of arguments fit. The last message may go over.
    suspect: bool  # Whether a suspect may start. See `is_suspect`.
    suspect_alone: bool  # Whether no other suspect is running.
    # Which names go first: those with the fewest messages held, and then those served longest ago.
    held: Counter[str] = field(default_factory=Counter)
    served_at: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Plan:
    """What one transaction is to do with polled rows, each by its id."""

    to_claim: dict[str, Entry] = field(default_factory=dict)
    to_reindex: dict[str, Entry] = field(default_factory=dict)
    to_mark_dead: dict[str, Entry] = field(default_factory=dict)
    to_skip: dict[str, Entry] = field(default_factory=dict)
    # For messages with an order key.
    to_admit: dict[str, Entry] = field(default_factory=dict)
    capacity_left: Capacity | None = None  # It serves the heads that this transaction frees.

    @property
    def to_write(self) -> dict[str, Entry]:
        return self.to_claim | self.to_reindex | self.to_mark_dead

    @property
    def needs_a_transaction(self) -> bool:
        return bool(self.to_write or self.to_admit)


def make_plan(
    entries: Iterable[Entry], now: datetime, known: Known, held: Container[str], capacity: Capacity
) -> Plan:
    """Sort the polled rows into a plan. A row that the plan leaves out has to wait."""
    chosen, due = Plan(capacity_left=capacity), list[Entry]()
    for entry in entries:
        durable, is_readable = known.get(entry.name), OUTBOX.can_read(entry.format_version)
        if entry.is_in_line:  # Even an unknown name is admitted, so that it can be blocked.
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
    if capacity.workers > 0 or capacity.ahead:
        for entry in _in_turns(due, capacity):
            if _take_capacity(entry, known[entry.name], capacity):
                chosen.to_claim[entry.id] = entry
    return chosen


def is_suspect(entry: Entry, durable: Durable) -> bool:
    """Return whether a message may be killing its relays, and could take other messages along.

    A crash costs each message that the relay held one delivery. So suspects start one at a time,
    and a suspect's last delivery runs beside no other suspect. Only the culprit then dies.
    """
    return entry.holder is not None and (entry.deliveries >= 2 or _is_last(entry, durable))


def _in_turns(entries: list[Entry], capacity: Capacity) -> list[Entry]:
    """Sort the rows so that their names take turns. Within a name, the order stays."""
    turns = capacity.held.copy()

    def turn_of(entry: Entry) -> tuple[int, float]:
        turns[entry.name] += 1
        return turns[entry.name], capacity.served_at.get(entry.name, -1.0)

    return sorted(entries, key=turn_of)


def _is_out_of_deliveries(entry: Entry, durable: Durable) -> bool:
    # A call may never have learned that it committed, so a relay always gets a try after it.
    killed_a_relay = (entry.holder or "").startswith(rows.RELAY)
    return killed_a_relay and entry.deliveries >= durable.max_deliveries


def _is_last(entry: Entry, durable: Durable) -> bool:
    return entry.deliveries + 1 >= durable.max_deliveries


def _take_capacity(entry: Entry, durable: Durable, capacity: Capacity) -> bool:
    """Reserve a worker or room in the queue for a message, and return whether there was any."""
    suspect, is_last = is_suspect(entry, durable), _is_last(entry, durable)
    if suspect and is_last and not capacity.suspect_alone:
        capacity.suspect = False  # If other suspects passed it, it might never be alone.
    if capacity.characters <= 0 or (suspect and not capacity.suspect):
        return False
    if capacity.workers > 0:
        capacity.workers -= 1
    elif suspect or is_last:
        # A crash must not use up such a delivery before it began, so it needs a free worker.
        # Nothing may pass it, either, or no worker would ever be free.
        capacity.ahead.clear()
        return False
    elif capacity.ahead[entry.name] > 0:
        capacity.ahead[entry.name] -= 1
    else:
        return False
    capacity.characters -= entry.arguments_size
    capacity.suspect &= not suspect
    return True


# Carrying out a plan, in a transaction.


_NO_REPORT = "LeaseExpired"
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


@dataclass
class Done:
    claimed: list[Message] = field(default_factory=list)
    marked_dead: list[Entry] = field(default_factory=list)
    admitted: set[str] = field(default_factory=set)
    made_due: set[str] = field(default_factory=set)  # New heads that there was no room to claim.


async def carry_out(
    plan: Plan,
    known: Known,
    holder: str,
    in_doubt: set[str],
    links: ordering.Links,
    edit: Edit,
    finished: list[str],
) -> Done:
    """Carry out a plan, and move on the lines of the messages that have `finished`.

    A row that has been written since it was polled is left alone. It will be polled again.

    No poll has seen a message whose turn comes here. So it is added to `in_doubt`, in case this
    Commit is applied and its answer never comes.
    """
    moves = await ordering.move_lines(edit, plan.to_admit, finished, links)
    done = Done(admitted=moves.admitted)
    freed = {entry.id: entry for entry in moves.freed}
    doubted = await edit.read(sorted(in_doubt - freed.keys() - plan.to_claim.keys()))
    freed |= {id_: entry for id_, entry in doubted.items() if entry.holder == holder}
    in_doubt.update(freed)

    heads = [entry._replace(holder=None, deliveries=0, wait_ms=0) for entry in freed.values()]
    to_claim = dict(plan.to_claim)
    if heads and plan.capacity_left is not None:
        capacity = copy.deepcopy(plan.capacity_left)  # This transaction may be run again.
        to_claim |= make_plan(heads, _END_OF_TIME, known, (), capacity).to_claim
    unclaimed = [id_ for id_ in freed if id_ not in to_claim]
    edit.update([rows.due_now(id_) for id_ in unclaimed])
    done.made_due = {*unclaimed, *(doubted.keys() - freed.keys())}

    done.claimed = await _claim(to_claim, known, holder, edit)
    dying = await _unchanged(plan.to_mark_dead, edit)
    moving = await _unchanged(plan.to_reindex, edit)
    done.marked_dead = dying = [each for each in dying if each.id not in freed]
    edit.update([rows.changed(each.id, None, each.deliveries, None, _NO_REPORT) for each in dying])
    moving = [each for each in moving if each.due_at != each.due and each.id not in freed]
    edit.update(list(map(rows.reindexed, moving)))
    return done


async def _unchanged(polled: Mapping[str, Entry], edit: Edit) -> list[Entry]:
    """Read the polled rows again, and return each that has not been written since."""
    found = await edit.read(polled)
    return [entry for entry in found.values() if entry.written_at == polled[entry.id].written_at]


async def _claim(
    wanted: Mapping[str, Entry], known: Known, holder: str, edit: Edit
) -> list[Message]:
    """Lease each wanted row that is unchanged since the poll, and return the messages."""
    claimed, changes = [], []
    found: dict[str, Entry] = {}
    for part in parts_by_size(wanted.values()):
        found |= await edit.read([entry.id for entry in part], rows.ALL_COLUMNS)
    for id_, polled in wanted.items():
        # If it is ours already, a Commit whose answer was lost has claimed it.
        entry = found.get(id_)
        if entry and (entry.written_at == polled.written_at or entry.holder == holder):
            durable, number = known[polled.name], polled.deliveries + 1
            message = Message(id_, durable, entry.arguments, entry.traceparent, number)
            message.previous_delay = polled.wait if polled.deliveries and not polled.holder else 0
            message.is_ordered = polled.is_ordered
            message.is_suspect = is_suspect(polled, durable)
            claimed.append(message)
            changes.append(rows.changed(id_, durable.lease, number, holder, entry.last_error))
    edit.update(changes)
    return claimed
