"""Where a transaction's Commit stands, and every event that changes its state.

"Not committed" may be said only in NOT_SENT and REJECTED, so any doubt leads away from those two:

- The state is IN_FLIGHT before the RPC starts. An interruption at any later point thus leaves the
  outcome open. Sending again without having recorded an answer makes the state IN_DOUBT.
- A resend can be refused just because an earlier send went through, so a refusal settles only a
  Commit that is not in doubt. ABORTED settles any Commit, since it means that nothing was written.
- A Commit that was turned away, under load or for a newer precommit token, may be sent again.
- With `settle_commits`, a Commit carries a *marker* row. Finding that row counts as OK. Otherwise
  we write a *fence*, a row with the marker's key, after which the Commit can never be applied.
  While such a Commit is in doubt, `Attempt` passes on no error, and waits for a marker or a fence.
"""

import enum

from google.api_core.exceptions import Aborted

from . import failures


class CommitState(enum.StrEnum):
    """What is known about a Commit."""

    NOT_SENT = enum.auto()
    IN_FLIGHT = enum.auto()  # One send awaits its answer, and no earlier send can be applied.
    IN_DOUBT = enum.auto()  # Some send got no definite answer, and may have been applied.
    COMMITTED = enum.auto()
    REJECTED = enum.auto()  # No send so far was applied, or can still be.


class CommitEvent(enum.StrEnum):
    """What can happen to a Commit."""

    SEND = enum.auto()
    OK = enum.auto()
    ABORTED = enum.auto()
    REFUSED = enum.auto()
    NO_ANSWER = enum.auto()
    FENCED = enum.auto()


# An event that is not listed leaves the state as it is.
_MOVES = {
    CommitState.NOT_SENT: {CommitEvent.SEND: CommitState.IN_FLIGHT},
    CommitState.IN_FLIGHT: {
        CommitEvent.SEND: CommitState.IN_DOUBT,
        CommitEvent.OK: CommitState.COMMITTED,
        CommitEvent.ABORTED: CommitState.REJECTED,
        CommitEvent.REFUSED: CommitState.REJECTED,
        CommitEvent.FENCED: CommitState.REJECTED,
        CommitEvent.NO_ANSWER: CommitState.IN_DOUBT,
    },
    CommitState.IN_DOUBT: {
        CommitEvent.OK: CommitState.COMMITTED,
        CommitEvent.ABORTED: CommitState.REJECTED,
        CommitEvent.FENCED: CommitState.REJECTED,
    },
    CommitState.COMMITTED: {},
    CommitState.REJECTED: {
        CommitEvent.SEND: CommitState.IN_FLIGHT,
        CommitEvent.NO_ANSWER: CommitState.IN_DOUBT,
    },
}


def after(state: CommitState, event: CommitEvent) -> CommitState:
    """Return the state that follows `state` when `event` happens."""
    return _MOVES[state].get(event, state)


def event_of(error: BaseException) -> CommitEvent:
    """Return the event that an error in answer to a Commit stands for."""
    if isinstance(error, Aborted):
        return CommitEvent.ABORTED
    return CommitEvent.REFUSED if failures.is_refusal(error) else CommitEvent.NO_ANSWER
