"""One call from end to end: admission, queue, session, attempts, hooks.

The host program can raise into a call at any line, so no cleanup hangs on a `finally` block.
What the call holds is kept on it, and `_wind_up` lets go of whatever it finds there. Each step of
that is safe to repeat, so after an interruption it is simply started again.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import _client
from .._rules.attempt import Attempt, Stage
from .._rules.commit_state import CommitState
from .._rules.outcome import Outcome, add_notes, outcome_of
from .._runtime import callables
from .._runtime.drivers import Driver
from .._runtime.interruptions import is_interruption, raise_if_interruption
from .._runtime.jobs import Job
from .._telemetry import Telemetry
from .admission import HealthGate
from .arguments import Callback
from .callback import run_callback
from .contention import QueueEntry
from .context import AttemptContext, Transaction, nested_transaction, running_callbacks
from .deadlines import schedule_for
from .hooks import CommitHooks, Hooks, RollbackHooks
from .joining import warn_of_a_stale_read
from .learning import Turn
from .options import Options
from .seam import SEAM, Run
from .sessions import SessionLease
from .settling import retry_if_a_key_collided, settle_attempt

_MOST_ERRORS = 20  # Near the recursion limit, even the way out can keep failing.


class Call:
    """After `run`, the caller gets `outcome.error` if there is one, or else `outcome.result`."""

    outcome: Outcome
    _telemetry_class = Telemetry

    def __init__(self, driver: Driver, database: Any, callback: Callback, options: Options) -> None:
        self._callback = callback
        self._run_callback: Run = callback
        for layer in callback.layers:
            self._run_callback = layer(self._run_callback, driver)
        if SEAM.rewrite_call is not None:
            self._run_callback, options = SEAM.rewrite_call(
                self._run_callback, options, driver.asynchronous
            )
        self._driver = driver
        self._options = options
        self._schedule = schedule = schedule_for(options)
        tag = options.for_the_client.get("transaction_tag")
        name = callables.short_name(tag) if tag else callback.name
        self._attempt = Attempt(schedule, database.name, tag)
        self._observability = _client.Observability(database)
        self._telemetry = self._telemetry_class(
            self._observability,
            self._attempt.database,
            name,
            schedule,
            error_messages=options.policy.error_messages,
        )
        self._sender = _client.Sender(database, driver, schedule, self._telemetry.backoff)
        self._state: dict[type, Any] = {}
        self._started = False
        self._handled_before = sys.exception()

        # What the call holds.
        self._gate: HealthGate | None = None
        self._entry: QueueEntry | None = None
        self._lease: SessionLease | None = None
        self._turn: Turn | None = None
        self._transaction: Transaction | None = None
        self._context: AttemptContext | None = None
        self._settling: Job | None = None
        self._hooks: Hooks | None = None

    async def run(self, error: BaseException | None = None) -> None:
        """Raises nothing of its own accord. What does get out can be passed to it, to go on."""
        errors = 0
        while True:
            if isinstance(error, GeneratorExit) and self._driver.asynchronous:
                raise error  # The task was abandoned, and can wait for nothing.
            try:
                if error is not None and is_interruption(error):
                    self._attempt.interrupt(error)
                elif error is not None:
                    self._attempt.give_up(error)
                if not self._started:
                    self._started = True
                    if error is None:
                        await self._transact()
                await self._wind_up()
                return
            except BaseException as caught:
                error, errors = caught, errors + isinstance(caught, Exception)
                if errors > _MOST_ERRORS:
                    raise

    async def _transact(self) -> None:
        policy, schedule, telemetry = self._options.policy, self._schedule, self._telemetry
        telemetry.call_started()
        schedule.check_deadline()
        if policy.health is not None:
            self._gate = HealthGate(policy.health, self._sender, essential=policy.essential)
            await self._gate.enter()
        schedule.count_call()
        if keys := self._options.keys:
            self._entry = QueueEntry(self._attempt.database, keys, self._driver, schedule)
            with telemetry.queue():
                await self._entry.wait()
        while True:
            session = await self._session()
            schedule.check_deadline()
            if self._gate is not None:
                self._gate.check_not_halted()
            started = schedule.now()
            await self._run_attempt(session)
            if self._attempt.retry_reason is None:
                return
            outcome = outcome_of(self._attempt)
            if (reason := outcome.retry_reason) is None or outcome.error is not None:
                return
            queued = 0.0 if self._turn is None else self._turn.waited
            delay = schedule.retry_delay(reason.error, schedule.now() - started - queued)
            telemetry.attempt_ended(outcome, delay)
            await self._run_hooks()
            if self._attempt.rollback_failures:
                return
            with telemetry.backoff(reason.cause, reason.phase, reason.error, delay):
                await self._driver.sleep(0 if SEAM.skip_backoff else min(delay, schedule.remaining))

    async def _session(self) -> Any:
        self._lease = self._lease or SessionLease(self._sender)
        return await self._lease.session()

    def _open_transaction(self, session: Any) -> Transaction:
        attempt, options = self._attempt, self._options.for_the_client
        _client.forbid_plain_transactions(self._sender.database, _nesting_check(attempt))
        if self._options.policy.learn_contention and not running_callbacks():
            self._turn = Turn(attempt, self._callback.name, self._driver, self._telemetry)
            self._sender.turn = self._turn
        return _client.Transaction(
            attempt,
            self._sender,
            session,
            options,
            warn_of_a_stale_read,
            observability_options=self._observability.options,
            settles=self._options.policy.settle_commits,
        )

    def _context_of(self, attempt: Attempt, transaction: Transaction) -> AttemptContext:
        package = self._callback.package
        return AttemptContext(
            attempt, transaction, self._options, self._telemetry, self._sender, package, self._state
        )

    async def _run_attempt(self, session: Any) -> None:
        previous = self._attempt
        attempt = self._attempt = previous.successor(session.name)
        self._hooks = None
        self._telemetry.attempt_started()
        try:
            self._transaction = transaction = self._open_transaction(session)
            self._context = self._context_of(attempt, transaction)
            if previous.number:
                previous.forget_tracebacks(keep=self._handled_before)
            await run_callback(self._run_callback, self._context, self._driver)
            transaction.callback_ended()
            if attempt.error is not None:
                self._callback.explain(attempt.error)
            elif not (attempt.is_duplicate or attempt.wants_rollback):
                await transaction.commit([attempt.result, attempt.hooks, self._callback])
        except Exception as error:
            raise_if_interruption(error)
            attempt.raised(error)
        await self._close_attempt()
        if attempt.key_rows and self._lease is not None:
            await retry_if_a_key_collided(attempt, self._sender, self._lease)

    async def _close_attempt(self) -> None:
        if self._transaction is not None:
            self._attempt.enter(Stage.OVER)
            await self._transaction.stop_committing()
            await self._settle()
            await self._transaction.close()
            if self._turn is not None:
                self._turn.end()
            if self._attempt.lost_its_session and self._lease is not None:
                self._lease.discard()
            self._tell_companions()
            self._transaction = None

    def _tell_companions(self) -> None:
        if self._context is not None:
            for companion in self._context.companions.values():
                try:
                    companion.attempt_closed(self._context.attempt)
                except Exception as error:
                    raise_if_interruption(error)
                    self._telemetry.log_cleanup_failure(error)

    async def _settle(self) -> None:
        attempt, lease = self._attempt, self._lease
        if attempt.commit_is_open and attempt.commit_id is not None and lease is not None:
            self._settling = self._settling or self._driver.protected_job(
                lambda: settle_attempt(attempt, self._sender, lease, self._telemetry)
            )
            # Its RPCs end in time by themselves, unless an interruption has shortened that time.
            time_left = attempt.commit_limit - self._schedule.now()
            if not await self._settling.finish(time_left, insist=True):
                self._settling.cancel()
        self._settling = None

    async def _wind_up(self) -> None:
        for step in self._close_attempt, self._release, self._run_hooks, self._callback.close:
            try:
                await step()
            except Exception as error:
                raise_if_interruption(error)
                self._telemetry.log_cleanup_failure(error)
        self.outcome = outcome = outcome_of(self._attempt, is_last=True)
        self._telemetry.call_ended(outcome, len(self._attempt.outbox_rows))
        # Last, so that it is done once.
        add_notes(self._attempt, outcome, self._handled_before, sys.exception())

    async def _release(self) -> None:
        if self._telemetry.in_attempt:
            self._telemetry.attempt_ended(outcome_of(self._attempt))
        if self._lease is not None:
            await self._lease.release()
        if self._entry is not None:
            self._entry.leave()
        if self._gate is not None:
            await self._gate.leave(outcome_of(self._attempt).error)

    async def _run_hooks(self) -> None:
        attempt, context = self._attempt, self._context
        if context is None or context.attempt is not attempt:
            return
        if attempt.commit_state is CommitState.COMMITTED:
            if attempt.hooks or context.companions:
                self._hooks = self._hooks or CommitHooks(context, self._driver)
        elif attempt.rollback_hooks and not attempt.commit_is_open:
            self._hooks = self._hooks or RollbackHooks(context, self._driver)
        if self._hooks is not None:
            await self._hooks.run()


def _nesting_check(attempt: Attempt) -> Callable[[], None]:
    reference = weakref.ref(attempt)  # The client keeps the check after the call has ended.

    def check() -> None:
        if (alive := reference()) is not None and alive.stage is Stage.CALLBACK:
            raise nested_transaction()

    return check
