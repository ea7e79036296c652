import pytest

from ... import payments


@pytest.fixture
def spanner_ddl():
    return payments.DDL


def test_each_payment_is_made_once_through_aborts_lost_replies_and_a_kill(direct, spanner_faults):
    counts = payments.pay_through_faults(direct, spanner_faults, count=20, kill_every=15)
    assert counts["kills"] and counts["aborts"] and counts["lost replies"]
