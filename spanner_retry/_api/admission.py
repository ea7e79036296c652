"""One call's dealings with its health monitor and its retry budget."""

from contextvars import ContextVar

from google.api_core.exceptions import DeadlineExceeded, GoogleAPICallError

from .._core.client import Sender, own_rows
from .._core.client.sessions import SessionLease
from .._core.deadlines import leave_shared_deadline
from .._core.participant import Participant
from .._core.runtime.drivers import Job
from .._core.runtime.interruptions import raise_if_interruption
from .._core.state import failures
from .._core.state.attempt import Attempt
from .._core.state.outcome import outcome_of
from .._core.state.schedule import Verdict
from .._core.telemetry import logs
from .._core.telemetry.report import Telemetry
from ..errors import CommitOutcomeUnknown, DatabaseUnhealthy, RetriesExhausted
from ..health import Admission, Health, HealthMonitor, HealthStates

_LONGEST_PING = 2.0
_BY_THE_DATABASE = RetriesExhausted, CommitOutcomeUnknown, DeadlineExceeded  # Ways to end a call.

# The gate of the caller whose `reconcile` is running in this context.
_reconciling = ContextVar["HealthGate | None"]("spanner_retry.reconciling", default=None)


class BudgetDeposit(Participant):
    """Each call that the health monitor lets through adds to the retry budget."""

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        sender.schedule.count_call()


class HealthGate(Participant):
    """Asks the monitor whether its call may run, and tells it afterwards how that went."""

    def __init__(self, monitor: HealthMonitor, *, essential: bool) -> None:
        self._monitor = monitor
        self._essential = essential
        self._epoch: int | None = None
        self._ping: Job | None = None
        self._ping_lease: SessionLease | None = None
        self._is_starting_ping = True
        self._is_reconciling = False
        outer = _reconciling.get()
        self._exempt = outer is not None and outer._monitor is monitor and outer._is_reconciling

    def _ping_is_over(self) -> bool:
        return not (self._is_starting_ping or (self._ping is not None and self._ping.is_running))

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        """Let the call through, refuse it, or have it ping the database first."""
        self._sender, self._schedule = sender, sender.schedule
        if self._exempt:
            return
        self._monitor._report_for(self._sender.database.name)

        def admit(states: HealthStates) -> tuple[Admission, Health, int]:
            admission = states.admit(self._ping_is_over, essential=self._essential)
            return admission, states.state, states.epoch

        try:
            admission, state, epoch = self._monitor._update(admit)
            if admission is Admission.REFUSE:
                raise DatabaseUnhealthy(state, self._monitor._states.since)
            if admission is Admission.PING:
                # In the background, so that it is finished even if this caller cannot wait for it.
                self._ping = self._sender.driver.background_job(
                    lambda: self._try_to_reopen(epoch, halted=state is Health.HALTED)
                )
                self._ping.start()
        finally:
            self._is_starting_ping = False
        if self._ping is not None:
            await self._ping.wait(self._schedule.remaining)
            self.attempt_starting()
            self._schedule.check_deadline()
        self._epoch = epoch if self._ping is None else self._monitor._states.epoch

    def attempt_starting(self) -> None:
        if not self._exempt and self._monitor.state is Health.HALTED:
            raise DatabaseUnhealthy(Health.HALTED, self._monitor._states.since)

    async def attempts_ended(self, attempt: Attempt) -> None:
        """Report how the call went."""
        if self._ping_lease is not None and self._ping_is_over():
            await self._ping_lease.release()  # In case the ping was interrupted as it did so.
        error = outcome_of(attempt).error
        epoch, self._epoch = self._epoch, None
        if epoch is None or (verdict := self._sender.availability.verdict) is None:
            return
        last_error = self._schedule.last_error
        if verdict is Verdict.ANSWERED or isinstance(error, _BY_THE_DATABASE):
            self._monitor._update(lambda states: states.record(epoch, verdict, last_error))

    async def _try_to_reopen(self, epoch: int, *, halted: bool) -> None:
        passed = await self._is_answered() and (not halted or await self._reconcile())
        self._monitor._update(lambda states: states.end_ping(epoch, passed))

    async def _is_answered(self) -> bool:
        """Ping the database with a read that takes no lock, and tell whether it answered."""
        lease = self._ping_lease = SessionLease(self._sender)
        try:
            session = await lease.session()
            until = min(self._schedule.now() + _LONGEST_PING, self._schedule.deadline)
            await own_rows.Outside(self._sender, session.name, until).query("SELECT 1")
        except (GoogleAPICallError, RetriesExhausted) as error:
            raise_if_interruption(error)
            if not failures.is_lost_session(error):
                return False
            lease.discard()  # That is an answer too.
        finally:
            await lease.release()
        return True

    async def _reconcile(self) -> bool:
        """Run the user's `reconcile`, whose own calls pass the gate, and say if it succeeded."""
        reconcile = self._monitor._reconcile
        if reconcile is None:
            return True
        _reconciling.set(self)  # The context is the job's own.
        leave_shared_deadline()
        self._is_reconciling = True
        try:
            with logs.logging_failure("reconcile"):
                return await self._sender.driver.call_blocking(reconcile) is not False
            return False
        finally:
            self._is_reconciling = False
