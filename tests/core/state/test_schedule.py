"""Backoff, the schedule and the budget, with a passed-in clock and seeded randomness."""

import subprocess
import sys
from random import Random

import pytest
from google.api_core import exceptions as api
from google.rpc.error_details_pb2 import RetryInfo
from hypothesis import given
from hypothesis import strategies as st

from spanner_retry import RetriesExhausted, RetryBudget, RetryPolicy
from spanner_retry._core.overrides import OVERRIDES
from spanner_retry._core.state.schedule import Schedule
from spanner_retry.backoff import DecorrelatedJitter, EqualJitter, FullJitter, ScaledJitter

from ...harness import ROOT, Clock, Fixed

KINDS = [ScaledJitter(), FullJitter(), EqualJitter(), DecorrelatedJitter()]
rngs = st.integers().map(Random)


def schedule_of(policy, clock=None, rng=OVERRIDES.rng, **more):
    return Schedule(
        seconds=policy.deadline,
        grace=policy.grace,
        max_attempts=policy.max_attempts,
        backoff=policy.backoff,
        budget=policy.budget,
        default_retry_delay=0,
        now=clock or Clock(),
        rng=rng,
        **more,
    )


def spread(backoff, attempt, duration=0.0, previous=0.0):
    rng = Random(1)
    delays = [
        backoff.delay(attempt=attempt, attempt_duration=duration, previous_delay=previous, rng=rng)
        for _ in range(3000)
    ]
    return pytest.approx((min(delays), max(delays)), abs=max(delays) / 100)


@given(st.sampled_from(KINDS), st.integers(1, 10**400), st.floats(0, 1e6), st.floats(0, 1e6), rngs)
def test_a_delay_is_within_its_cap_for_any_attempt(backoff, attempt, duration, previous, rng):
    delay = backoff.delay(
        attempt=attempt, attempt_duration=duration, previous_delay=previous, rng=rng
    )
    assert 0 <= delay <= backoff.max_delay


def test_the_classic_kinds_fill_their_windows():
    assert spread(FullJitter(0.1, 3, 2), 1) == (0, 0.1)
    assert spread(FullJitter(0.1, 3, 2), 3) == (0, 0.9)
    assert spread(FullJitter(0.1, 3, 2), 9) == (0, 2)
    assert spread(EqualJitter(0.1), 2) == (0.1, 0.2)
    assert spread(DecorrelatedJitter(0.1), 1) == (0.1, 0.3)
    assert spread(DecorrelatedJitter(0.1), 2, previous=0.5) == (0.1, 1.5)


def test_scaled_jitter_follows_the_failed_attempt_between_a_floor_and_a_cap():
    backoff = ScaledJitter()
    assert spread(backoff, 1, duration=0.01) == (0, 0.04)
    assert spread(backoff, 1, duration=0.2) == (0, 0.8)
    assert spread(backoff, 2, duration=0.01) == (0, 0.08)
    assert spread(backoff, 50, duration=0.01) == (0, 0.32)
    assert spread(backoff, 1, duration=0) == (0, 0.02)
    assert spread(backoff, 1, duration=10) == (0, 5)


def aborted(server_delay):
    advice = RetryInfo()
    advice.retry_delay.FromNanoseconds(round((server_delay or 0) * 1e9))
    return api.Aborted("x", details=[] if server_delay is None else [advice])


@given(
    st.sampled_from(KINDS),
    st.floats(0.01, 60),
    st.none() | st.integers(1, 20),
    st.none() | st.floats(0, 3),
    st.floats(0.001, 2),
    rngs,
)
def test_retries_end_and_never_sleep_past_the_deadline(
    backoff, deadline, max_attempts, server_delay, duration, rng
):
    clock, error = Clock(), aborted(server_delay)
    policy = RetryPolicy(deadline=deadline, max_attempts=max_attempts, backoff=backoff)
    schedule = schedule_of(policy, clock=clock, rng=rng)

    with pytest.raises(RetriesExhausted) as caught:
        while True:
            schedule.attempts += 1
            clock.now += duration
            delay = schedule.retry_delay(error, duration)
            clock.now += delay
            assert delay >= (server_delay or 0) - 1e-9
            assert clock.now <= Clock.now + deadline

    assert caught.value.__cause__ is error
    assert caught.value.attempts <= (max_attempts or caught.value.attempts)
    assert (caught.value.reason == "attempts") == (caught.value.attempts == max_attempts)


def test_one_long_draw_does_not_end_a_call_that_has_time_left():
    for seed in range(200):
        clock = Clock()
        schedule = schedule_of(RetryPolicy(deadline=2), clock=clock, rng=Random(seed))
        schedule.attempts, clock.now = 1, clock.now + 0.6
        assert schedule.retry_delay(aborted(None), attempt_duration=0.6) < 1.4


@given(st.floats(0.001, 60), rngs)
def test_resends_stay_under_40_a_second_and_within_their_time(seconds, rng):
    clock = Clock()
    schedule = schedule_of(RetryPolicy(backoff=Fixed(0)), clock=clock, rng=rng)
    until, sends = clock.now + seconds, [clock.now]

    while (
        delay := schedule.resend_delay(api.ServiceUnavailable(""), len(sends), until)
    ) is not None:
        clock.now += delay
        sends.append(clock.now)

    assert sends[-1] < until
    assert all(later - earlier > 1 for earlier, later in zip(sends, sends[39:], strict=False))


def test_a_backoff_is_told_the_attempt_its_length_and_its_own_last_delay():
    told = []

    class Spy:
        def delay(self, *, rng, **facts):
            told.append(facts)
            return 0.5

    schedule = schedule_of(RetryPolicy(backoff=Spy()), clock=Clock())
    for schedule.attempts in 1, 2:
        schedule.retry_delay(aborted(2), attempt_duration=0.25)

    assert told == [
        {"attempt": 1, "attempt_duration": 0.25, "previous_delay": 0},
        {"attempt": 2, "attempt_duration": 0.25, "previous_delay": 0.5},
    ]


@pytest.mark.parametrize("delay", [-1, float("nan"), None])
def test_a_backoff_that_returns_nonsense_is_named(delay):
    with pytest.raises((TypeError, ValueError), match=r"backoff\.delay"):
        schedule_of(RetryPolicy(backoff=Fixed(delay))).retry_delay(aborted(None), 0)


@pytest.mark.long
def test_forked_workers_do_not_share_a_random_sequence():
    script = """
import os, random
from spanner_retry import RetryPolicy
from tests.core.state.test_schedule import schedule_of
if os.fork():
    os.wait()
random.seed(0)
print(schedule_of(RetryPolicy()).retry_delay(Exception(), 0.1))
"""
    output = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True
    )
    assert len(set(output.stdout.split())) == 2


@given(
    st.floats(0, 2),
    st.integers(0, 5),
    st.lists(st.tuples(st.floats(0, 4), st.booleans()), max_size=200),
)
def test_no_retry_is_granted_beyond_the_budget_of_its_window(ratio, reserve, events):
    budget, now, calls, retries = RetryBudget(ratio, reserve, window=10), 0.0, [], []
    for pause, is_call in events:
        now += pause
        if is_call:
            budget._count_call(now)
            calls.append(now)
        elif budget._try_retry(now):
            retries.append(now)
            recent_calls, recent = (sum(t > now - 10 for t in ts) for ts in (calls, retries))
            assert recent <= ratio * recent_calls + reserve


def test_a_budget_grants_all_of_its_allowance_and_refills():
    budget = RetryBudget(ratio=0.5, reserve=2, window=10)
    for _ in range(10):
        budget._count_call(0)

    assert sum(budget._try_retry(1) for _ in range(20)) == 7
    assert sum(budget._try_retry(9) for _ in range(20)) == 0
    assert sum(budget._try_retry(12) for _ in range(20)) == 2
