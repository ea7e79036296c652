"""Hot rows under Spanner's locks. The time is virtual, so the figures repeat."""

import pytest

from benchmarks import locks

pytestmark = pytest.mark.long


def test_the_users_own_exclusive_read_queues_processes_and_spares_other_columns():
    default, exclusive = (locks.beside_bystanders(way, seconds=1) for way in ("default", "hint"))
    assert exclusive.attempts <= 1.2 < default.attempts
    assert exclusive.others >= 0.95 * default.others


def test_a_short_deadline_under_overload_keeps_the_rate_and_leaves_no_commit_unknown():
    (long, _), (short, unknown) = (locks.under_overload(each, seconds=3) for each in (30, 0.3))
    assert short >= 0.9 * long and not unknown
