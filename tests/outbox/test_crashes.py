from random import Random

import pytest

from .. import chaos, crashes


@pytest.mark.with_tables
@pytest.mark.long
def test_every_committed_message_is_delivered_and_no_other(direct, spanner_faults):
    chaos.unleash(spanner_faults, Random(8))
    counts = crashes.run(direct, spanner_faults.host, 120, seconds_between_kills=0.7)
    assert counts["committed"] > 60 and counts["kills"] > 0
    assert counts["ordered"] > 5 and counts["delayed"] > 5
