"""The health rules, on a passed-in clock."""

import pytest

from spanner_retry import Health
from spanner_retry._core.state.schedule import Verdict
from spanner_retry.health import Admission, HealthStates

from ..harness import Clock

GOOD, DOWN, SILENT = Verdict.ANSWERED, Verdict.UNAVAILABLE, Verdict.SILENT


class States(HealthStates):
    has_left = False  # It stands in for the caller too.

    def __init__(self):
        self.clock = Clock()
        super().__init__(window=10, degraded_ratio=0.4, halt_after=300, clock=self.clock)

    def see(self, *verdicts):
        for verdict in verdicts:
            self.record(self.epoch, verdict, OSError())
        return self

    def after(self, seconds, essential=False):
        self.clock.now += seconds
        return self.admit(lambda: self.has_left, essential=essential)


def test_the_failing_share_of_the_last_calls_degrades():
    states = States().see(DOWN, DOWN, DOWN, *[GOOD] * 7, DOWN, DOWN, DOWN)
    assert states.state is Health.NORMAL
    assert states.see(DOWN).state is Health.DEGRADED
    assert [(event.state, event.failures) for event in states.events] == [(Health.DEGRADED, 4)]


def test_degraded_admits_a_trickle_and_essential_calls():
    states = States().see(*[DOWN] * 4)
    assert sum(states.after(0.125) is Admission.RUN for _ in range(80)) == 10
    assert states.after(0, essential=True) is Admission.RUN


def test_good_probes_widen_the_trickle_and_then_recover():
    states, gaps = States().see(*[DOWN] * 4), []
    while states.state is Health.DEGRADED:
        gaps.append(next(n for n in range(1, 99) if states.after(1 / 16) is Admission.RUN))
        states.see(GOOD)
    assert (gaps, states.state) == ([16, 8, 4, 2, 1], Health.NORMAL)


def test_a_bad_probe_starts_the_count_again():
    assert States().see(*[DOWN] * 4, *[GOOD] * 4, DOWN, *[GOOD] * 4).state is Health.DEGRADED


def test_calls_admitted_before_a_change_do_not_count_after_it():
    states = States()
    before = states.epoch
    states.see(*[DOWN] * 4)
    for _ in range(20):
        states.record(before, GOOD, None)
    assert states.state is Health.DEGRADED


def test_halted_admits_one_ping_at_a_time_and_nothing_else():
    states = States().see(*[DOWN] * 4)
    assert states.after(299) is Admission.RUN
    assert (states.after(1, essential=True), states.state) == (Admission.REFUSE, Health.HALTED)
    assert [states.after(1), states.after(60)] == [Admission.PING, Admission.REFUSE]

    states.end_ping(states.epoch, passed=False)
    assert (states.after(1), states.state) == (Admission.PING, Health.HALTED)
    states.end_ping(states.epoch, passed=True)
    assert (states.after(0), states.state) == (Admission.REFUSE, Health.DEGRADED)


@pytest.mark.parametrize(("passed", "state"), [(True, Health.DEGRADED), (False, Health.HALTED)])
def test_timeouts_alone_halt_only_if_a_ping_fails_too(passed, state):
    states = States().see(*[SILENT] * 4)
    assert (states.after(301), states.state) == (Admission.PING, Health.DEGRADED)
    states.end_ping(states.epoch, passed)
    assert states.state is state


def test_a_ping_whose_caller_has_left_holds_up_no_other():
    states = States().see(*[DOWN] * 4)
    assert [states.after(301), states.after(1)] == [Admission.REFUSE, Admission.PING]
    states.has_left = True
    assert states.after(1) is Admission.PING


def test_a_quiet_service_whose_last_probe_was_good_does_not_halt():
    states = States().see(*[DOWN] * 4, GOOD)
    assert (states.after(1000), states.state) == (Admission.RUN, Health.DEGRADED)
