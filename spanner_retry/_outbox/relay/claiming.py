"""Carrying out a plan, in a transaction."""

from collections.abc import Mapping
from typing import NamedTuple

from .. import rows
from ..messages import Durable, Message
from ..rows import Entry
from ..store import Edit
from .choosing import Plan, is_suspect

_NO_REPORT = "LeaseExpired"


class Done(NamedTuple):
    claimed: list[Message]
    marked_dead: list[Entry]


async def carry_out(plan: Plan, known: Mapping[str, Durable], holder: str, edit: Edit) -> Done:
    """A row that has been written since it was polled is left alone. It will be polled again."""
    done, changes, moves = Done([], []), [], []
    found = await edit.read(plan.to_claim, "last_error", "arguments", "traceparent")
    for id_, polled in plan.to_claim.items():
        if id_ not in found:
            continue
        entry, [last_error, arguments, traceparent] = found[id_]
        is_ours_already = entry.holder == holder  # By a Commit whose answer never came.
        if entry.written_at == polled.written_at or is_ours_already:
            durable, number = known[polled.name], polled.deliveries + 1
            message = Message(id_, durable, arguments, traceparent, number)
            message.previous_delay = 0.0 if polled.holder else polled.wait
            message.is_suspect = is_suspect(polled, durable)
            done.claimed.append(message)
            changes.append(rows.changed(id_, durable.lease, number, holder, last_error))
    others = plan.to_reindex | plan.to_mark_dead
    for id_, (entry, _) in (await edit.read(others)).items():
        if entry.written_at != others[id_].written_at:
            continue
        if id_ in plan.to_mark_dead:
            done.marked_dead.append(entry)
            changes.append(rows.changed(id_, None, entry.deliveries, None, _NO_REPORT))
        elif entry.due_at != entry.due:
            moves.append(rows.reindexed(entry))
    edit.update(changes)
    edit.update(moves)
    return done
