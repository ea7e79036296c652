"""Keeping load off a database.

Each of these is a participant that may hold a call back before it sends anything. The health gate
refuses calls during an outage, and lets one at a time probe. A contention key queues the calls that
name it. The learned queue does the same without a key, for attempts that keep aborting each other.
All of them work within one process, and none changes a statement.
"""

from .._call.context import EachAttempt, running_callbacks
from .._call.options import Options
from .._call.participant import Participant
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
