import contextlib
import dataclasses
import threading

import pytest
from google.api_core import exceptions as api

from spanner_retry import (
    DatabaseUnhealthy,
    Health,
    HealthMonitor,
    RetriesExhausted,
    RetryPolicy,
    SpannerRetryError,
)

from ..harness import DUPLICATE, Clock, as_plain_function, done, eventually


class Service:
    """A bank behind a monitor whose clock the test moves."""

    def __init__(self, bank, **settings):
        self.bank, self._events, self.clock = bank, [], Clock()
        settings.setdefault("on_change", self._events.append)
        self.monitor = HealthMonitor(window=4, degraded_ratio=0.5, **settings)
        self.monitor._states._clock = self.clock
        self.policy = RetryPolicy(health=self.monitor)

    @property
    def events(self):
        eventually(lambda: len(self._events) == self.monitor._states.epoch)
        return self._events

    def call(self, callback=None, after=0, **changes):
        self.clock.now += after
        policy = dataclasses.replace(self.policy, **changes)
        return self.bank.run(callback or self.bank.transfer, policy=policy)

    def fail(self, times, callback=None, after=0, **changes):
        for _ in range(times):
            with pytest.raises(RetriesExhausted):
                self.call(callback, after, **{"deadline": 0.3, **changes})

    def degrade(self):
        self.call()
        self.bank.faults.outage()
        self.fail(2)

    def halt(self):
        self.degrade()
        self.clock.now += 300
        assert self.monitor.state is Health.HALTED
        self.bank.attempts.clear()


def test_an_outage_degrades_and_good_probes_recover(bank):
    service = Service(bank)
    service.degrade()
    rpcs = len(bank.wire())

    with pytest.raises(DatabaseUnhealthy) as caught:
        service.call()
    assert len(bank.wire()) == rpcs

    bank.faults.clear()
    assert service.call(essential=True) == "moved"
    for _ in range(4):
        service.call(after=1)

    degraded, normal = service.events
    assert (caught.value.state, caught.value.since) == (Health.DEGRADED, degraded.since)
    assert (degraded.failures, type(degraded.last_error)) == (2, api.ServiceUnavailable)
    assert degraded.last_success < degraded.since < normal.last_success
    assert normal.state is service.monitor.state is Health.NORMAL


@pytest.mark.parametrize("at", ["session", "query", "commit"])
@pytest.mark.long
def test_a_hung_server_degrades(bank, at):
    service = Service(bank)
    bank.faults.hang(at, times=None)
    for _ in range(2):
        with pytest.raises(SpannerRetryError):
            service.call(deadline=0.6, grace=0.1)
    assert service.monitor.state is Health.DEGRADED


def test_application_errors_and_slow_callbacks_never_count(bank):
    service = Service(bank)

    def foreign_outage(txn):
        raise api.ServiceUnavailable("some other service")

    async def slow(txn):
        await bank.sleep(0.35)
        await bank.transfer(txn)

    for callback in [lambda txn: txn.execute_update(DUPLICATE), foreign_outage] * 3:
        with pytest.raises(api.GoogleAPICallError):
            service.call(callback)
    service.fail(3, slow)
    bank.faults.fail("RESOURCE_EXHAUSTED", "read", times=3, message="The query is too big")
    for _ in range(3):
        with pytest.raises(api.ResourceExhausted):
            service.call()

    assert service.events == []


@pytest.mark.long
def test_a_request_that_was_left_little_time_does_not_count(bank):
    service = Service(bank)
    service.call()
    bank.faults.hang("query", times=2)

    async def slow(txn):
        await bank.sleep(1.1)
        await bank.transfer(txn)

    service.fail(2, slow, deadline=1.8)
    assert service.events == []


@pytest.mark.long
def test_a_hot_row_never_halts(bank):
    service = Service(bank)
    bank.faults.abort(times=None)
    service.fail(4, max_attempts=2, deadline=30)
    assert service.events == []

    bank.faults.clear()
    bank.faults.hang("dml", times=None)  # A lock that never comes.
    service.fail(2, deadline=0.8)
    service.fail(2, after=301, deadline=0.8)
    assert [event.state for event in service.events] == [Health.DEGRADED]


def test_halted_runs_no_callback_until_reconcile_succeeds(bank):
    outcomes = [ValueError("books differ"), False, None]

    async def reconcile():
        await done(bank.call(bank.blind_transfer, policy=service.policy))
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    service = Service(bank, reconcile=reconcile if bank.is_async else as_plain_function(reconcile))
    service.halt()

    def refused():
        with pytest.raises(DatabaseUnhealthy, match="HALTED"):
            service.call(lambda txn: pytest.fail("a callback ran"), after=1, essential=True)

    refused()
    assert len(outcomes) == 3
    bank.faults.clear()
    refused()
    refused()
    assert service.call(after=1) == "moved"

    assert outcomes == []
    with pytest.raises(DatabaseUnhealthy, match="DEGRADED"):
        service.call()
    assert [event.state.name for event in service.events] == ["DEGRADED", "HALTED", "DEGRADED"]


def test_reconcile_runs_in_one_caller_only(bank):
    runs, refusals = [], []

    def reconcile():  # Blocks, so under asyncio it must be given a thread.
        runs.append(True)
        service.clock.now += 10
        eventually(lambda: len(refusals) == 4)

    service = Service(bank, reconcile=reconcile)
    service.halt()
    bank.faults.clear()
    service.clock.now += 1

    async def first():
        return await done(bank.call(bank.transfer, policy=service.policy))

    async def other():
        await bank.until(lambda: runs)
        with contextlib.suppress(DatabaseUnhealthy):
            return await first()
        refusals.append(True)
        return None

    assert bank.together(first, *[other] * 4) == ["moved", *[None] * 4]
    assert len(runs) == 1


def test_an_operator_can_resume(bank):
    service = Service(bank, reconcile=lambda: False)
    service.halt()
    bank.faults.clear()

    service.monitor.resume()

    assert service.call() == "moved"
    assert service.events[-1].state is Health.NORMAL


@pytest.mark.parametrize("pager", ["sync", "async"])
def test_a_failing_on_change_breaks_nothing(bank, caplog, pager):
    def page(event):
        raise OSError("the pager is down")

    async def page_async(event):
        page(event)

    service = Service(bank, on_change=page if pager == "sync" else page_async)
    service.degrade()
    bank.faults.clear()

    assert service.call(after=1) == "moved"
    eventually(lambda: caplog.messages.count("on_change raised OSError") == 1)


def test_a_slow_pager_and_a_slow_reconcile_hold_up_no_call(bank):
    go, paged, reconciled = threading.Event(), [], []
    service = Service(
        bank,
        on_change=lambda event: go.wait(20) and paged.append(event.state.name),
        reconcile=lambda: reconciled.append(True) or go.wait(20),
    )
    service.halt()
    bank.faults.clear()

    for _ in range(3):
        with pytest.raises(DatabaseUnhealthy):
            service.call(after=1, deadline=0.5)
    assert (paged, reconciled) == ([], [True])

    go.set()
    bank.together(lambda: bank.until(lambda: len(paged) == 3))
    assert paged == ["DEGRADED", "HALTED", "DEGRADED"]
