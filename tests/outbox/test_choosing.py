from collections import Counter
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from spanner_retry.outbox._relay.planning import Capacity, is_suspect, make_plan
from spanner_retry.outbox._rows import Entry

NOW = datetime(2026, 1, 1, tzinfo=UTC)
KNOWN = {"a": SimpleNamespace(max_deliveries=4), "once": SimpleNamespace(max_deliveries=1)}

entries = st.builds(
    Entry,
    lane=st.just(0),
    shard=st.just(0),
    due_at=st.none(),
    written_at=st.just(NOW - timedelta(seconds=1)),
    id=st.uuids().map(str),
    format_version=st.sampled_from([1, 1, 1, 9]),
    name=st.sampled_from(["a", "a", "once", "unknown"]),
    arguments_size=st.integers(0, 60),
    wait_ms=st.sampled_from([0, 1000, 1001]),
    deliveries=st.integers(0, 5),
    holder=st.sampled_from([None, "call-1", "relay-1"]),
)


@given(
    st.lists(entries, max_size=30),
    st.integers(0, 9),
    st.integers(-2, 4),
    st.booleans(),
    st.booleans(),
)
def test_a_plan_keeps_every_limit(polled, ahead, workers, suspect, alone):
    held = [entry.id for entry in polled[::5]]
    chosen = make_plan(
        polled, NOW, KNOWN, held, Capacity(workers, Counter(a=ahead), 100, suspect, alone)
    )
    claimed = list(chosen.to_claim.values())

    assert (
        len(claimed) <= max(0, workers) + ahead
        and sum(each.arguments_size for each in claimed[:-1]) < 100
    )
    assert sum(is_suspect(each, KNOWN[each.name]) for each in claimed) <= suspect
    for turn, each in enumerate(claimed):
        assert each.format_version == 1 and each.wait_ms <= 1000 and each.id not in held
        assert turn < workers or each.deliveries + 1 < KNOWN[each.name].max_deliveries
        if is_suspect(each, KNOWN[each.name]):
            assert turn < workers
            assert alone or each.deliveries + 1 < KNOWN[each.name].max_deliveries
    for each in chosen.to_mark_dead.values():
        assert each.holder == "relay-1" and each.deliveries >= KNOWN[each.name].max_deliveries
    for each in polled:
        assert (each.id in chosen.to_reindex) == (each.format_version == 1 and each.wait_ms > 1000)


@given(entries)
def test_an_idle_relay_leaves_nothing_waiting(entry):
    chosen = make_plan(
        [entry], NOW, KNOWN, [], Capacity(1, Counter(), 1, suspect=True, suspect_alone=True)
    )
    assert list(chosen.to_write | chosen.to_skip) == [entry.id]
