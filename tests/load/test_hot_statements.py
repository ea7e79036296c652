import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanner_retry._load.learned_queue import HotStatements, Ticket


def started(hot, now, fingerprint="hot"):
    hot.join(place := Ticket(fingerprint, now))
    return place, not hot.try_to_start(place, now)


def make_hot(hot, fingerprint="hot"):
    """Attempts that never commit side by side, and then abort each other."""
    hot.aborted(Ticket(fingerprint, 0))
    for _ in range(4):
        place, _ = started(hot, 0, fingerprint)
        hot.committing(place, 0), hot.committed(place, 0.01, True), hot.leave(place)
    for _ in range(3):
        hot.aborted(Ticket(fingerprint, 0))


@pytest.fixture
def hot():
    make_hot(hot := HotStatements())
    return hot


def test_a_hot_statement_goes_one_at_a_time_and_the_oldest_call_first(hot):
    (first, a), (young, b), (_, other) = started(hot, 5), started(hot, 5), started(hot, 5, "cold")
    hot.join(retry := Ticket("hot", call_started=1))
    hot.leave(first)
    assert (a, b, other, hot.to_wake(first)) == (True, False, True, [retry])
    assert hot.try_to_start(young, 5) > 0 and hot.try_to_start(retry, 5) == 0


def test_the_queue_goes_once_the_aborts_have_stopped(hot):
    for _ in range(60):
        place, _ = started(hot, 0)
        hot.committing(place, 0), hot.committed(place, 0.01, True), hot.leave(place)
    assert [started(hot, 0)[1] for _ in range(20)] == [True] * 20


def test_neither_a_slow_attempt_nor_an_abandoned_one_holds_it_up_for_long(hot):
    started(hot, 0), started(hot, 0)
    place, has_started = started(hot, 0.9)
    assert not has_started and hot.try_to_start(place, 1.1) == 0


def test_memory_is_bounded_and_what_is_in_use_is_kept(hot):
    for number in range(20_000):
        hot.leave(started(hot, 0)[0])
        hot.aborted(started(hot, 0, number)[0])
        started(hot, 0, -number - 1)
    assert len(hot.lines) == 1024 and hot.lines["hot"].width == 1


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9), st.floats(0, 0.3)), max_size=80))
def test_whatever_happened_a_line_that_all_have_left_is_open(steps):
    make_hot(hot := HotStatements())
    now, places = 0, [started(hot, 0)[0]]
    for step, which, seconds in steps:
        now += seconds
        places.append(started(hot, now)[0])
        place = places[which % len(places)]
        if step < 2:
            (hot.try_to_start, hot.committing)[step](place, now)
        elif step == 2:
            hot.committed(place, now, bool(which))
        else:
            (hot.aborted, hot.leave)[step - 3](place)
    for place in places:
        hot.leave(place)
    assert started(hot, now)[1]


def test_no_queue_forms_where_some_calls_only_read():
    (hot := HotStatements()).aborted(Ticket("hot", 0))
    for number in range(20):
        place, _ = started(hot, 0)
        has_written = number != 10
        hot.committing(place, 0), hot.committed(place, 0.01, has_written), hot.leave(place)
    for _ in range(10):
        hot.aborted(Ticket("hot", 0))
    assert [started(hot, 0)[1] for _ in range(5)] == [True] * 5
