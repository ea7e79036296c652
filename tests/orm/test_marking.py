from spanner_retry._load.learning import marking

from ..load.test_marking import is_marked, marks


def test_an_orms_look_up_is_marked_and_a_refusal_is_never_seen(orm):
    marking._shared.hot.clear()
    assert marks(orm, orm.debit) == [True]
    orm.faults._inject("query", lambda rpc: rpc.fail("INVALID_ARGUMENT"), when=is_marked)
    assert marks(orm, orm.debit, aborts=0) == [True, False]
    assert orm.balances()["alice"] == 70
