"""Carrying out a plan, in a transaction."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from .. import ordering, rows
from ..messages import Durable, Message
from ..rows import Entry
from ..store import Edit, parts_by_size
from . import choosing
from .choosing import Plan

_NO_REPORT = "LeaseExpired"
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


@dataclass
class Done:
    claimed: list[Message] = field(default_factory=list)
    marked_dead: list[Entry] = field(default_factory=list)
    admitted: set[str] = field(default_factory=set)
    made_due: set[str] = field(default_factory=set)  # Their turn came, and there was no room.


async def carry_out(
    plan: Plan,
    known: Mapping[str, Durable],
    holder: str,
    in_doubt: set[str],
    links: ordering.Links,
    edit: Edit,
    finished: list[str],
) -> Done:
    """A row that has been written since it was polled is left alone. It will be polled again.

    No poll has seen a message whose turn comes here. So it is added to `in_doubt`, in case this
    Commit is applied and its answer never comes.
    """
    moves = await ordering.move_lines(edit, plan.to_admit, finished, links)
    done = Done(admitted=moves.admitted)
    freed = {entry.id: entry for entry in moves.freed}
    doubted = await edit.read(sorted(in_doubt - freed.keys() - plan.to_claim.keys()))
    freed |= {id_: entry for id_, (entry, _) in doubted.items() if entry.holder == holder}
    in_doubt.update(freed)

    heads = [entry._replace(holder=None, deliveries=0, wait_ms=0) for entry in freed.values()]
    to_claim = dict(plan.to_claim)
    if heads and (room := copy.deepcopy(plan.room_left)):
        to_claim |= choosing.make_plan(heads, _END_OF_TIME, known, (), room).to_claim
    unclaimed = [id_ for id_ in freed if id_ not in to_claim]
    edit.update([rows.changed(id_, 0, 0, None, None) for id_ in unclaimed])
    done.made_due = {*unclaimed, *(doubted.keys() - freed.keys())}

    done.claimed = await _claim(to_claim, known, holder, edit)
    dying, moving = [await _unchanged(each, edit) for each in (plan.to_mark_dead, plan.to_reindex)]
    done.marked_dead = dying = [each for each in dying if each.id not in freed]
    edit.update([rows.changed(each.id, None, each.deliveries, None, _NO_REPORT) for each in dying])
    moving = [each for each in moving if each.due_at != each.due and each.id not in freed]
    edit.update(list(map(rows.reindexed, moving)))
    return done


async def _unchanged(polled: Mapping[str, Entry], edit: Edit) -> list[Entry]:
    found = [entry for entry, _ in (await edit.read(polled)).values()]
    return [entry for entry in found if entry.written_at == polled[entry.id].written_at]


async def _claim(
    wanted: Mapping[str, Entry], known: Mapping[str, Durable], holder: str, edit: Edit
) -> list[Message]:
    claimed, changes = [], []
    found: dict[str, tuple[Entry, list[Any]]] = {}
    for part in parts_by_size(wanted.values()):
        ids = [entry.id for entry in part]
        found |= await edit.read(ids, "last_error", "arguments", "traceparent")
    for id_, polled in wanted.items():
        if id_ not in found:
            continue
        entry, [last_error, arguments, traceparent] = found[id_]
        is_ours_already = entry.holder == holder  # By a Commit whose answer never came.
        if entry.written_at == polled.written_at or is_ours_already:
            durable, number = known[polled.name], polled.deliveries + 1
            message = Message(id_, durable, arguments, traceparent, number)
            message.previous_delay = polled.wait if polled.deliveries and not polled.holder else 0
            message.is_ordered = polled.is_ordered
            message.is_suspect = choosing.is_suspect(polled, durable)
            claimed.append(message)
            changes.append(rows.changed(id_, durable.lease, number, holder, last_error))
    edit.update(changes)
    return claimed
