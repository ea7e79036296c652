"""Where a transaction's Commit stands, and what moves it.

"Not committed" may be said only in NOT_SENT and REJECTED, so every move errs away from those:

- The state is IN_FLIGHT before the RPC starts. An interruption at any later point thus leaves the
  outcome open, and whoever sends again without having recorded an answer makes it IN_DOUBT.
- A resend can be refused just because an earlier send went through, so a refusal settles only a
  Commit that is not in doubt. ABORTED settles any: it means that nothing was written. But a Commit
  that is in doubt and has a marker is told of no error, and waits for its marker or a fence.
- A Commit that was turned away, under load or for a newer precommit token, may be sent again.
- A marker row that is found counts as OK. A fence, like ABORTED, stops every send for good.
"""

import enum

from google.api_core.exceptions import Aborted

from . import failures


class CommitState(enum.StrEnum):
    NOT_SENT = enum.auto()
    IN_FLIGHT = enum.auto()
    IN_DOUBT = enum.auto()
    COMMITTED = enum.auto()
    REJECTED = enum.auto()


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
    return _MOVES[state].get(event, state)


def event_of(error: BaseException) -> CommitEvent:
    """Say what an error in answer to a Commit means for its state."""
    if isinstance(error, Aborted):
        return CommitEvent.ABORTED
    return CommitEvent.REFUSED if failures.is_refusal(error) else CommitEvent.NO_ANSWER
