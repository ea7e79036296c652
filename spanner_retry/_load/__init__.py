"""Keeping load off a database: the health monitor's gate, and what is done about hot rows."""

from .._core.context import EachAttempt, running_callbacks
from .._core.options import Options
from .._core.participant import Participant
from .admission import BudgetDeposit, HealthGate
from .contention import QueueEntry
from .learned_queue import Turn


def participants_for(options: Options, function_name: str) -> list[Participant]:
    """In the order in which a call has to pass them."""
    policy, participants = options.policy, list[Participant]()
    if policy.health is not None:
        participants.append(HealthGate(policy.health, essential=policy.essential))
    if policy.budget is not None:
        participants.append(BudgetDeposit())
    if options.keys:
        participants.append(QueueEntry(options.keys))
    if policy.learn_contention and not (options.is_read_only or running_callbacks()):
        participants.append(EachAttempt(Turn, function_name))
    return participants
