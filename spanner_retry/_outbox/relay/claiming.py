"""Carrying out a plan, in a transaction."""

from typing import NamedTuple

from .. import registry, rows
from ..messages import Message
from ..rows import Entry
from ..store import Edit
from .choosing import Plan

_NO_REPORT = "LeaseExpired"


class Done(NamedTuple):
    claimed: list[Message]
    buried: list[Entry]


async def carry_out(plan: Plan, holder: str, edit: Edit) -> Done:
    """A row that has been written since it was polled is left alone. It will be polled again."""
    done, changes, reindexed = Done([], []), [], []
    claimable = await edit.read(plan.to_claim, "last_error", "arguments", "traceparent")
    for id_, (entry, [last_error, arguments, traceparent]) in claimable.items():
        polled = plan.to_claim[id_]
        is_ours_already = entry.holder == holder  # By a Commit whose answer never came.
        if entry.written_at == polled.written_at or is_ours_already:
            durable, number = registry.by_name[polled.name], polled.deliveries + 1
            previous_delay = 0.0 if polled.holder else polled.wait
            done.claimed.append(
                Message(id_, durable, arguments, traceparent, number, previous_delay)
            )
            changes.append(rows.changed(id_, durable.lease, number, holder, last_error))
    others = plan.to_reindex | plan.to_mark_dead
    for id_, (entry, _) in (await edit.read(others)).items():
        if entry.written_at != others[id_].written_at:
            continue
        if id_ in plan.to_mark_dead:
            done.buried.append(entry)
            changes.append(rows.changed(id_, None, entry.deliveries, None, _NO_REPORT))
        elif entry.due_at != entry.due:
            reindexed.append(rows.Reindex(id_, entry.due))
    edit.update(changes)
    edit.update(reindexed)
    return done
