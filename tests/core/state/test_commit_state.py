"""Every move of a Commit's state, written out."""

import pytest
from google.api_core import exceptions as api

from spanner_retry._core.state.commit_state import CommitEvent, CommitState, after, event_of

TABLE = """
            SEND       OK         ABORTED    REFUSED    NO_ANSWER  FENCED
NOT_SENT    IN_FLIGHT  NOT_SENT   NOT_SENT   NOT_SENT   NOT_SENT   NOT_SENT
IN_FLIGHT   IN_DOUBT   COMMITTED  REJECTED   REJECTED   IN_DOUBT   REJECTED
IN_DOUBT    IN_DOUBT   COMMITTED  REJECTED   IN_DOUBT   IN_DOUBT   REJECTED
COMMITTED   COMMITTED  COMMITTED  COMMITTED  COMMITTED  COMMITTED  COMMITTED
REJECTED    IN_FLIGHT  REJECTED   REJECTED   REJECTED   IN_DOUBT   REJECTED
"""


def test_each_event_moves_each_commit_state_as_listed():
    events, *rows = [line.split() for line in TABLE.strip().splitlines()]
    assert rows == [
        [state.name, *[after(state, CommitEvent[event]).name for event in events]]
        for state in CommitState
    ]
    assert set(events) == set(CommitEvent.__members__)


@pytest.mark.parametrize(
    ("error", "event"),
    [
        (api.Aborted(""), CommitEvent.ABORTED),
        (api.FailedPrecondition(""), CommitEvent.REFUSED),
        (api.Unknown(""), CommitEvent.NO_ANSWER),
        (api.DeadlineExceeded(""), CommitEvent.NO_ANSWER),
        (OSError(), CommitEvent.NO_ANSWER),
    ],
)
def test_only_a_definite_answer_counts_as_one(error, event):
    assert event_of(error) is event
