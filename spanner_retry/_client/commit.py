"""Ending a transaction on the wire: Commit until it is settled, or Rollback."""

from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import GoogleAPICallError

from .._rules import failures
from .._rules.attempt import Attempt
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._runtime.jobs import Job
from .sender import Rpc, Sender

_ROLLBACK_SENDS = 3


class NotSettled(Exception):
    """Leaves the client's commit, whose own loops would resend on the original error."""


class Commit:
    def __init__(self, attempt: Attempt, sender: Sender) -> None:
        self._attempt = attempt
        self._sender = sender
        self._schedule = sender.schedule
        self._job: Job | None = None
        self._reply: Any = None

    async def send(self, rpc: Rpc) -> Any:
        """The reply. If this is interrupted, `await_interrupted_commit` takes over."""
        self._job = self._sender.driver.protected_job(lambda: self._send_until_answered(rpc))
        await self._job.finish(insist=True)
        self._job = None
        return self._reply

    async def await_interrupted_commit(self) -> None:
        """After an interruption, spend up to the grace on learning what became of the Commit."""
        if self._job is None or self._attempt.interruption is None:
            return
        time_left = self._attempt.resend_limit - self._schedule.now()
        with ignoring(Exception):  # The attempt has been told.
            if not await self._job.finish(time_left, insist=True):
                self._job.cancel()
        self._job = None

    async def _send_until_answered(self, rpc: Rpc) -> None:
        attempt, schedule = self._attempt, self._schedule
        while attempt.commit_timestamp is None:
            if (sent := schedule.now()) >= attempt.resend_limit:
                raise self._out_of_time()
            attempt.sending_commit(datetime.now(UTC))
            try:
                self._reply = reply = await rpc.send(attempt.resend_limit)
            except GoogleAPICallError as error:
                raise_if_interruption(error)
                await self._recover(error, rpc, sent)
                continue
            self._sender.availability.saw_answer()
            if "precommit_token" in reply:
                attempt.commit_deferred()  # The client sends the next one.
            else:
                attempt.commit_succeeded(reply.commit_timestamp)
            return

    async def _recover(self, error: GoogleAPICallError, rpc: Rpc, sent: float) -> None:
        """Return when it is time to send again."""
        attempt, sender = self._attempt, self._sender
        error = failures.broken_credentials(error, rpc.sends) or error
        attempt.commit_failed(error)
        if failures.is_cut_short(error):
            sender.availability.saw_silence(error, sent)
        elif failures.is_transient(error) or (
            attempt.commit_is_open and not failures.lacked_credentials(error)
        ):
            sender.availability.saw_outage(error)
        else:
            sender.availability.saw_refusal(error)
        if not (failures.is_transient(error) or failures.is_cut_short(error)):
            if attempt.commit_is_open:
                raise NotSettled("The Commit got no definite answer")
            raise error
        # One that was turned away leaves nothing in doubt, so it is an ordinary resend.
        is_open = attempt.commit_is_open
        until = attempt.resend_limit if is_open else self._schedule.deadline
        if not await sender.pause_to_resend(error, "commit", rpc.sends, until, free=is_open):
            raise self._out_of_time()

    def _out_of_time(self) -> Exception:
        if self._attempt.commit_is_open:
            return NotSettled("The Commit got no definite answer in time")
        return self._attempt.fail(self._schedule.exhausted("deadline"))


async def roll_back(rpc: Rpc, sender: Sender, limit: float) -> None:
    """Free the locks sooner than the server would. The outcome never depends on it."""
    while True:
        try:
            await rpc.send(limit)
            return
        except GoogleAPICallError as error:
            raise_if_interruption(error)
            if not (
                failures.is_transient(error)
                and rpc.sends < _ROLLBACK_SENDS
                and await sender.pause_to_resend(error, "rollback", rpc.sends, limit, free=True)
            ):
                raise
