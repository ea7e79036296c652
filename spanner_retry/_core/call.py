"""One call from end to end: its session, its attempts and its hooks.

The host program can raise into a call at any line, so no cleanup hangs on a `finally` block.
Each resource is kept in a field of the `Call`, and `_wind_up` releases whatever it finds there.
Every step of `_wind_up` is safe to repeat, so after an interruption it is simply started again.
"""

import asyncio
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ..policy import RetryPolicy
from . import client, guard
from .children import check_children, note_a_write, watch_for_children
from .client.classes import forbid_plain_transactions
from .client.sessions import SessionLease
from .context import AttemptContext, current, nested_transaction, runs_on
from .deadlines import schedule_for
from .hooks import CommitHooks, Hooks, RollbackHooks, may_store_hooks
from .options import Callback, Options
from .overrides import OVERRIDES
from .participant import AttemptParticipant, Participant, Participants, Run
from .runtime import callables
from .runtime.drivers import Driver, discard
from .runtime.interruptions import Cancellation, ignoring, is_interruption, related
from .state import failures
from .state.attempt import Attempt, Stage
from .state.commit_state import CommitState
from .state.outcome import Outcome, add_notes, outcome_of
from .telemetry.report import Telemetry

# Winding up stops after this many errors. Near the recursion limit, it could fail forever.
_MOST_ERRORS = 20


class Call:
    """One run of `run_with_retry`, or of any other entry point.

    After `run`, the caller gets `outcome.error` if there is one, or else `outcome.result`.
    """

    outcome: Outcome

    def __init__(
        self,
        driver: Driver,
        database: Any,
        callback: Callback,
        options: Options,
        participants: Sequence[Participant] = (),
        telemetry_class: type[Telemetry] = Telemetry,
    ) -> None:
        self._callback = callback
        self._run_callback: Run = callback
        self._participants = Participants(participants)
        for participant in participants:
            self._run_callback = participant.around(self._run_callback, driver)
        if OVERRIDES.rewrite_call is not None:
            self._run_callback, options = OVERRIDES.rewrite_call(
                self._run_callback, callback.name, options, driver.asynchronous
            )
        self._driver = driver
        self._options = options
        self._schedule = schedule = schedule_for(options)
        tag = options.for_the_client.get("transaction_tag")
        name = callables.short_name(tag) if tag else callback.name
        self._attempt = Attempt(schedule, database.name, tag, options.is_read_only)
        policy, is_read_only = options.policy, options.is_read_only
        self._telemetry = telemetry_class(database, name, schedule, policy, is_read_only)
        self._logging_errors = ignoring(Exception, then=self._telemetry.log_failure)
        self._sender = client.Sender(database, driver, schedule, self._telemetry.backoff)
        self._started = False
        self._handled_before = sys.exception()

        # These are the resources that the call holds, and that `_wind_up` deals with.
        self._lease: SessionLease | None = None
        self._transaction: client.BaseTransaction | None = None
        self._context: AttemptContext | None = None
        self._hooks: Hooks | None = None

    async def run(self, error: BaseException | None = None) -> None:
        """Run the attempts and then wind up, leaving the ending in `outcome`.

        A failure of the call is stored in `outcome`, and is not raised. If an interruption does
        escape from this method, pass it back as `error`, and the call goes on winding up.
        """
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
                error = caught
                if isinstance(caught, Exception):
                    errors += 1
                if errors > _MOST_ERRORS:
                    raise

    async def _transact(self) -> None:
        """Run attempts, with a backoff between them, until one ends the call."""
        schedule, telemetry = self._schedule, self._telemetry
        await self._start()
        while True:
            session = await self._session()
            schedule.check_deadline()
            for participant in self._participants.all():
                participant.attempt_starting()
            started = schedule.now()
            await self._run_attempt(session)
            if self._attempt.retry_reason is None:
                return
            outcome = outcome_of(self._attempt)
            reason = outcome.retry_reason
            if reason is None or outcome.error is not None:
                return
            delay = schedule.retry_delay(reason.error, schedule.now() - started)
            telemetry.attempt_ended(outcome, delay)
            await self._run_hooks()
            if self._attempt.rollback_failures:
                return
            with telemetry.backoff(reason.cause, reason.phase, reason.error, delay):
                seconds = 0 if OVERRIDES.skip_backoff else min(delay, schedule.remaining)
                await self._driver.sleep(seconds)

    async def _start(self) -> None:
        """Open the call's span, and let each participant delay or refuse the call."""
        self._telemetry.call_started()
        self._schedule.check_deadline()
        for participant in self._participants.all():
            await participant.call_starting(self._sender, self._telemetry)

    async def _session(self) -> Any:
        self._lease = self._lease or SessionLease(self._sender)
        return await self._lease.session()

    def _open_transaction(self, session: Any) -> client.BaseTransaction:
        """Build the attempt's transaction. No request is sent yet."""
        attempt, options = self._attempt, self._options.for_the_client
        forbid_plain_transactions(self._sender.database, _nesting_check(attempt))
        kind = client.Snapshot if attempt.is_read_only else client.Transaction
        observability = self._telemetry.client.options
        return kind(attempt, self._sender, session, options, note_a_write, observability)

    def _context_of(self, attempt: Attempt, transaction: client.BaseTransaction) -> AttemptContext:
        """Build the context that the callback and its children will find in `current`."""
        self._participants = self._participants.for_the_next_attempt()
        return AttemptContext(
            attempt,
            transaction,
            self._options,
            self._telemetry,
            self._sender,
            self._lease,
            self._callback.package,
            self._participants,
        )

    async def _run_attempt(self, session: Any) -> None:
        """Run the callback once, commit if nothing forbids that, and close the transaction.

        Whatever goes wrong is recorded on the attempt. Only an interruption is raised.
        """
        previous = self._attempt
        attempt = self._attempt = previous.successor(session.name)
        self._hooks = None
        if may_store_hooks():  # The callback may queue a durable hook after its last statement.
            attempt.expect_own_rows()
        self._telemetry.attempt_started()
        with ignoring(Exception, then=attempt.raised):
            transaction = self._open_transaction(session)
            self._context = self._context_of(attempt, transaction)
            self._transaction = transaction
            if previous.number:
                previous.forget_tracebacks(keep=self._handled_before)
            await run_callback(self._run_callback, self._context, self._driver)
            transaction.callback_ended()
            if self._context.children:
                await check_children(self._context, self._driver)
            if attempt.error is not None:
                self._callback.explain(attempt.error)
            elif not (attempt.is_duplicate or attempt.wants_rollback):
                participants = self._participants.all()
                inserts = [rows for each in participants for rows in each.rows_to_commit(attempt)]
                await transaction.commit(inserts, [attempt.result, attempt.hooks, self._callback])
        await self._close_attempt()
        if attempt.was_declined:
            for participant in self._participants.all():
                await participant.attempt_declined(attempt)

    async def _close_attempt(self) -> None:
        """Learn the fate of an open Commit, roll back if need be, and tell the participants."""
        if self._transaction is None:
            return
        attempt, participants = self._attempt, self._participants.all()
        attempt.enter(Stage.OVER)
        await self._transaction.stop_committing()
        for participant in participants:
            if attempt.commit_is_open:
                await participant.commit_left_open(attempt)
        await self._transaction.close()
        if attempt.lost_its_session and self._lease is not None:
            self._lease.discard()
        for participant in participants:
            with self._logging_errors:
                participant.attempt_closed(attempt)
        self._transaction = None

    async def _wind_up(self) -> None:
        """Release all that the call holds, run its hooks, and decide its outcome."""
        steps = self._close_attempt, self._release, self._do_what_was_held_back
        for step in *steps, self._run_hooks, self._tell_of_the_end:
            with self._logging_errors:
                await step()
        self.outcome = outcome = outcome_of(self._attempt, is_last=True)
        self._telemetry.call_ended(outcome)
        # Adding notes is not safe to repeat, so it comes last.
        add_notes(self._attempt, outcome, self._handled_before, sys.exception())

    async def _tell_of_the_end(self) -> None:
        """Tell the schedule and the participants that the hooks have run."""
        self._schedule.call_ended()
        for participant in self._participants.all():
            await participant.call_ended()

    async def _release(self) -> None:
        """End the attempt's span, return the session, and tell the participants to release too."""
        if self._telemetry.in_attempt:
            self._telemetry.attempt_ended(outcome_of(self._attempt))
        if self._lease is not None:
            await self._lease.release()
        for participant in reversed(self._participants.all()):
            await participant.attempts_ended(self._attempt)

    async def _do_what_was_held_back(self) -> None:
        """Carry out the effects that the guard put off in the last attempt, before any hook."""
        held_back = {} if self._context is None else self._context.let_through.held_back
        for key in list(held_back):
            with self._logging_errors:
                held_back.pop(key)()

    async def _run_hooks(self) -> None:
        """Run the commit hooks or the rollback hooks of the latest attempt, if any are left."""
        attempt, context = self._attempt, self._context
        if context is None or context.attempt is not attempt:
            return
        if attempt.commit_state is CommitState.COMMITTED:
            if attempt.hooks or context.participants.of_class(AttemptParticipant):
                self._hooks = self._hooks or CommitHooks(context, self._driver)
        elif attempt.rollback_hooks and not attempt.commit_is_open:
            self._hooks = self._hooks or RollbackHooks(context, self._driver)
        if self._hooks is not None:
            await self._hooks.run()


def _nesting_check(attempt: Attempt) -> Callable[[], None]:
    """Build the check that refuses the client's own `run_in_transaction` in the callback."""
    reference = weakref.ref(attempt)  # The client keeps the check after the call has ended.

    def check() -> None:
        alive = reference()
        if alive is not None and alive.stage is Stage.CALLBACK:
            raise nested_transaction()

    return check


# Running the user's callback as part of one attempt.


_LAZY = CoroutineType, GeneratorType, AsyncGeneratorType


@guard.boundary
async def run_callback(callback: Run, context: AttemptContext, driver: Driver) -> None:
    """Run the callback under the guard, and tell the attempt how the callback ended.

    Only an interruption is raised. The callback's own error is stored on the attempt, since Python
    would turn a StopIteration into a RuntimeError on its way out of this coroutine.
    """
    attempt, policy = context.attempt, context.options.policy
    schedule, watch = attempt.schedule, None
    watch_for_children()
    if policy.side_effects != "off":
        guard.install()
        rules = policy.side_effects, policy.allow_modules, context.package
        watch = guard.Watch(attempt, *rules, context.telemetry, context.let_through, runs_on)
    cancellation = Cancellation() if driver.asynchronous else None
    already_handling = sys.exception()
    result = error = timer = alarm = None
    attempt.enter(Stage.CALLBACK)
    tokens = current.set(context), guard.watched.set(watch)
    try:
        async with driver.time_limit() as timer:
            if timer is not None:
                alarm = asyncio.get_running_loop().call_later(
                    schedule.remaining, _cancel_at_deadline, timer, attempt
                )
            result = callback(context.transaction.txn)
            if driver.asynchronous and inspect.isawaitable(result):
                result = await result
            told = 0
            while told < len(context.participants):  # One participant may add another meanwhile.
                await context.participants.all()[told].callback_returned(result, attempt)
                told += 1
    except Exception as raised:
        if is_interruption(raised):
            raise
        error = raised
    finally:
        if alarm is not None:
            alarm.cancel()
        # `reset` fails if an abandoned task is closed in another context.
        with suppress(ValueError):
            current.reset(tokens[0])
            guard.watched.reset(tokens[1])
    attempt.callback_ended(result, error)
    for participant in context.participants.all():
        participant.callback_ended(attempt)
    if timer is not None and timer.expired():
        schedule.last_error = schedule.last_error or error
        attempt.fail(schedule.exhausted("deadline"))
    if error is None:
        if isinstance(result, _LAZY):
            _refuse_lazy_result(result, attempt)
    elif policy.retry_on and attempt.retry_reason is None and attempt.fatal is None:
        _consult_retry_on(error, attempt, policy)
    if attempt.retry_reason is not None or attempt.fatal is not None:
        _raise_buried_interruption(related(error, stop_at=already_handling), cancellation)


def _cancel_at_deadline(timer: asyncio.Timeout, attempt: Attempt) -> None:
    """Cancel an async callback at its deadline.

    If the transaction's id is on its way, wait a little longer, since a Rollback needs the id.
    """
    schedule = attempt.schedule
    more = schedule.begin_limit - schedule.now() if attempt.is_beginning else 0
    with ignoring(RuntimeError):  # `reschedule` fails if the callback has just ended.
        timer.reschedule(asyncio.get_running_loop().time() + more)


def _refuse_lazy_result(result: object, attempt: Attempt) -> None:
    """Fail an attempt whose callback returned a coroutine or a generator, which has not run."""
    if inspect.iscoroutine(result):
        discard(result)
        attempt.misuse(
            "The callback returned a coroutine that was never awaited",
            "Await it in an async callback, under run_with_retry_async",
        )
    else:
        attempt.misuse(
            "The callback returned a generator, which would run after the commit", "Return a list"
        )


def _consult_retry_on(error: Exception, attempt: Attempt, policy: RetryPolicy) -> None:
    """Have the attempt run again if the policy's `retry_on` matches the callback's error."""
    wanted = policy.retry_on
    if failures.is_ours(error):
        return
    try:
        if isinstance(error, wanted) if isinstance(wanted, tuple) else wanted(error):
            attempt.retry_because("retry_on", "callback", error)
    except Exception as broken:
        if is_interruption(broken):
            raise
        broken.__context__ = broken.__context__ or error
        attempt.fail(broken)


def _raise_buried_interruption(
    errors: list[BaseException], cancellation: Cancellation | None
) -> None:
    """Raise an interruption that a later error has replaced, as in a `finally` block."""
    for error in errors:
        # A cancellation is judged below, since it may come from the callback's own timeout.
        if not isinstance(error, asyncio.CancelledError | GeneratorExit) and is_interruption(error):
            raise error
    cancelled = None if cancellation is None else cancellation.hidden_in(errors)
    if cancelled is not None:
        raise cancelled
