"""A relay's decisions, on a clock that the test moves. Each request takes 10 ms."""

import itertools
import math
from collections import Counter
from datetime import UTC, datetime
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanner_retry.outbox._holder import next_renewal
from spanner_retry.outbox._messages import Message
from spanner_retry.outbox._relay import deciding
from spanner_retry.outbox._relay.deciding import Chore, HandBack, LookAhead, Sleep, Write, kind_of
from spanner_retry.outbox._relay.planning import Done, is_suspect
from spanner_retry.outbox._relay.state import Settings, State
from spanner_retry.outbox._rows import Entry
from spanner_retry.outbox._store import PAGE

START = datetime(2026, 1, 1, tzinfo=UTC)


def hook(name, lease=60, max_deliveries=20, timeout=None):
    return SimpleNamespace(name=name, lease=lease, max_deliveries=max_deliveries, timeout=timeout)


class Run:
    """Takes the steps against a list that stands for the index, with workers that only wait."""

    def __init__(self, *hooks, concurrency=8, **options):
        known = {each.name: each for each in hooks}
        self.state = State(Settings(concurrency, 1.0, **options), known, {}, server_time=START)
        self.now, self.index, self.gone, self.seconds = 0.0, [], set(), {}
        self.cursor = self.cursor_ahead = 0
        self.started, self.handed_back, self.renewed = [], [], []
        self.steps, self.is_down, self.finished_at = Counter(), False, None

    def add(self, name, seconds, count=1, deliveries=0, holder=None):
        for _ in range(count):
            self.seconds[id_ := str(len(self.index))] = seconds
            self.index.append(Entry(0, 0, None, START, id_, 1, name, 10, 0, deliveries, holder))

    def starts(self, name):
        return [each.started_at for each in self.started if each.durable.name == name]

    def until(self, end):
        state = self.state
        while self.now < end and self.finished_at is None:
            next_ending = self._work()
            match step := deciding.next_step(state, self.now):
                case Chore.FINISH:
                    self.finished_at = self.now
                case Sleep(until):
                    assert until > self.now
                    state.went_idle(self.now)
                    self.now = min(until, next_ending, end)
                case HandBack(messages):
                    self.handed_back += [(each, self.now) for each in messages]
                    for each in messages:
                        each.hand_back(self.now)
                case _:
                    state.last_taken[kind_of(step)] = began = self.now
                    self.steps[kind_of(step)] += 1
                    self.now += 0.01
                    if self.is_down:
                        state.failed(kind_of(step), self.now, 5, Random(1))
                    else:
                        self._take(step, began)
                        state.succeeded(kind_of(step), self.now)
        return self

    def _work(self):
        state, running = self.state, []
        for each in state.held.values():
            if each.started_at is not None and not each.has_ended:
                if each.started_at + self.seconds[each.id] > self.now:
                    running.append(each)
                    continue
                each.end(self.now)
                state.finishes.append((self.now, each.durable.name))
        waiting = [m for m in state.held.values() if m.started_at is None and not m.has_ended]
        while waiting and len(running) < state.settings.concurrency and state.stop_by is None:
            busy = Counter(each.durable.name for each in running)  # As `Workers` chooses.
            waiting.remove(each := min(waiting, key=lambda m: busy[m.durable.name]))
            each.started_at = self.now
            running.append(each), self.started.append(each)
        return min([each.started_at + self.seconds[each.id] for each in running], default=math.inf)

    def _page(self, cursor, size):
        self.state.was_woken = False
        left = [entry for entry in self.index[cursor:] if entry.id not in self.gone]
        is_last = len(left) <= size
        return left[:size], len(self.index) if is_last else int(left[size].id), is_last

    def _take(self, step, began):
        state = self.state
        match step:
            case Chore.POLL:
                page, self.cursor, is_last = self._page(self.cursor, PAGE)
                state.polled(page, is_last, began, self.now, Random(1))
            case LookAhead(from_the_cursor):
                if from_the_cursor:
                    self.cursor_ahead = self.cursor
                    state.backlog.passed_over.clear()
                page, self.cursor_ahead, is_last = self._page(self.cursor_ahead, 1000)
                state.looked_ahead(page, is_last)
            case Chore.REFRESH:
                entries = state.backlog.entries()
                state.refreshed({entry.id for entry in entries}, entries)
            case Write(plan):
                renews = began >= next_renewal(state.held.values())
                ended = [state.held.pop(m.id) for m in list(state.held.values()) if m.has_ended]
                for each in state.held.values() if renews else ():
                    each.leased_at = began
                    self.renewed.append((each, began))
                self.gone.update(plan.to_write)
                done = Done(list(map(self._claim, plan.to_claim.values())))
                state.wrote(plan, done, ended, began)

    def _claim(self, entry):
        durable = self.state.known[entry.name]
        number, suspect = entry.deliveries + 1, is_suspect(entry, durable)
        return Message(entry.id, durable, "", None, number, is_suspect=suspect)


def test_an_idle_relay_polls_at_its_interval_and_at_once_when_it_is_woken():
    run = Run(hook("a")).until(10)
    assert 10 <= run.steps[Chore.POLL] <= 13 and not run.steps[Write] + run.steps[Chore.REFRESH]
    run.add("a", 0)
    run.state.was_woken = True
    assert run.until(11).starts("a")[0] < 10.05


def test_a_storm_of_commits_is_not_a_storm_of_polls():
    run = Run(hook("a"))
    for tick in range(1, 1001):
        run.state.was_woken = True
        run.until(tick / 1000)
    assert run.steps[Chore.POLL] <= 51


@pytest.mark.parametrize(("backlog", "arrives_at"), [(600, 0), (600, 3), (10_000, 0), (10_000, 3)])
def test_a_message_is_not_held_up_by_another_names_backlog(backlog, arrives_at):
    run = Run(hook("slow"), hook("healthy"))
    run.add("slow", 1, backlog)
    run.until(arrives_at).add("healthy", 0)
    assert run.until(arrives_at + 4).starts("healthy")
    assert len(run.state.backlog.entries()) < 1000


@pytest.mark.parametrize("concurrency", [1, 8])
def test_names_with_backlogs_share_the_workers(concurrency):
    run = Run(*map(hook, "abc"), concurrency=concurrency)
    for name in "abc":
        run.add(name, 0.1, 2000)
    counts = [len(run.until(30).starts(name)) for name in "abc"]
    assert sum(counts) > 0.7 * 300 * concurrency and min(counts) > 0.8 * max(counts)


def test_a_lease_is_renewed_only_for_a_hook_that_runs_or_is_about_to():
    run = Run(hook("a", lease=3), concurrency=1)
    run.add("a", 0.01, 30), run.add("a", math.inf, 50)
    run.until(100)
    [running] = run.state.held.values()
    renewals = [at for each, at in run.renewed if each is running]
    assert max(later - earlier for earlier, later in itertools.pairwise(renewals)) < 1.1
    assert run.handed_back and all(at - each.claimed_at <= 5.1 for each, at in run.handed_back)
    assert all(each.release == (0, 0, None) for each, _ in run.handed_back)
    assert all(each is running or at < 10 for each, at in run.renewed)


def test_slow_suspects_start_one_by_one_and_hold_up_no_other():
    run = Run(hook("a"), concurrency=50)
    run.add("a", math.inf, 2 * PAGE, deliveries=2, holder="relay-gone"), run.add("a", 0)
    run.until(12)
    assert [each.is_suspect for each in run.started] == [True, False, True, True]


@settings(max_examples=25)
@given(
    st.sampled_from([0.1, 3, 20]),
    st.lists(st.sampled_from([1, 6, 45]), min_size=1, max_size=5),
    st.integers(2, 8),
    st.integers(0, 5),
)
def test_only_the_hook_that_kills_its_relay_dies(kills_after, healthy, max_deliveries, position):
    names = [f"healthy {number}" for number in range(len(healthy))]
    seconds = dict(zip(names, healthy, strict=True))
    names.insert(position, "culprit")
    deliveries, dead = dict.fromkeys(names, 0), []
    while deliveries:
        run = Run(*[hook(name, max_deliveries=max_deliveries) for name in names])
        for name, count in deliveries.items():
            run.add(name, seconds.get(name, math.inf), 1, count, "relay-gone" if count else None)
        dead += [name for name, count in deliveries.items() if count >= max_deliveries]
        while run.now < min(run.starts("culprit"), default=300) + kills_after:
            run.until(run.now + 0.1)
        for each in run.started:
            deliveries[each.durable.name] += 1
        done = {each.durable.name for each in run.started if each.is_delivered}
        deliveries = {
            name: count for name, count in deliveries.items() if name not in {*done, *dead}
        }
    assert dead == ["culprit"]


@pytest.mark.parametrize(("timeout", "ends_at"), [(math.inf, 20), (3, 4)])
def test_a_stop_waits_for_running_hooks_up_to_its_timeout(timeout, ends_at):
    run = Run(hook("a"), shutdown_timeout=timeout)
    run.add("a", 20), run.add("a", 2.9)
    run.until(1).state.stop(1)
    assert run.until(100).finished_at == pytest.approx(ends_at, abs=0.1)
    assert (run.state.delivered, run.handed_back) == (2 if timeout > 20 else 1, [])


def test_a_relay_backs_off_in_an_outage_and_is_healthy_only_while_it_reaches_the_database():
    run = Run(hook("a"))
    assert not deciding.is_healthy(run.state, 0)
    assert deciding.is_healthy(run.until(5).state, 5)
    run.is_down, before = True, run.steps.total()
    assert deciding.is_healthy(run.until(10).state, 10)
    assert not deciding.is_healthy(run.until(20).state, 20)
    assert run.until(65).steps.total() - before < 30
    run.is_down = False
    assert deciding.is_healthy(run.until(75).state, 75)
    run.state.stop(75)
    assert not deciding.is_healthy(run.state, 75)


@pytest.mark.parametrize(
    ("seconds", "hung", "expected"), [(30, 0, True), (30, 1, True), (30, 2, False)]
)
def test_a_busy_relay_is_healthy_until_every_worker_is_stuck(seconds, hung, expected):
    run = Run(hook("a"), concurrency=2)
    run.add("a", math.inf, hung), run.add("a", seconds, 3 * PAGE)
    assert deciding.is_healthy(run.until(100).state, 100) == expected


def test_a_stop_in_an_outage_tries_once_more_to_record_what_has_finished():
    run = Run(hook("a"))
    run.add("a", 1)
    run.until(0.5).is_down = True
    writes = run.until(30).steps[Write]
    run.state.stop(run.now)
    assert (run.until(60).finished_at < 31, run.steps[Write]) == (True, writes + 1)
