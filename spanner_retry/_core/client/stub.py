"""The `spanner_api` of one attempt: every RPC of its transaction passes here.

The client builds each request and calls the stub. A statement then becomes a `StatementRpc`. A
Commit is sent until it is answered, and its state is recorded around each send.
"""

import functools
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from google.api_core import exceptions as api

from ..runtime.drivers import Job
from ..runtime.interruptions import ignoring, is_interruption, raise_if_interruption
from ..state import failures
from ..state.attempt import Attempt, AttemptAborted, Stage
from .own_rows import TAG
from .sender import Metadata, Rpc, Sender, with_new_request_id
from .statements import StatementRpc, Statements, Stream, WholeResult

_ABORTED = 10  # google.rpc.Code
_LAST = {
    "execute_sql": "last_statement",
    "execute_streaming_sql": "last_statement",
    "execute_batch_dml": "last_statements",
}
_Send = Callable[[Any, Metadata], Awaitable[Any]]


class TransactionStub:
    """Stands in for `SpannerClient`, with the methods that a `Transaction` calls.

    The `retry` that the client passes is ignored, since we decide on every resend.
    """

    def __init__(self, attempt: Attempt, sender: Sender, *, multiplexed: bool) -> None:
        self.streams: dict[int, Stream] = {}  # The unfinished streams, by the id of their request.
        self.opened: list[str] = []  # The SQL or the table of each stream that was opened.
        self.committing = Commit(attempt, sender)
        self.statements = Statements(attempt, sender)
        self.rollback_limit: float | None = None  # Set when the call itself starts to roll back.
        self._attempt = attempt
        self._sender = sender
        self._multiplexed = multiplexed
        self._run = sender.driver.run_or_return_awaitable

    def _unary(
        self, method: str, request: Any, metadata: Metadata, retry: Any = None, timeout: Any = None
    ) -> Any:
        """Send a statement that has a single reply."""
        self._attempt.check_may_run_statement()
        return self._run(self._send(self._statement(method, request, metadata, timeout)))

    def _stream(
        self, method: str, request: Any, metadata: Metadata, retry: Any = None, timeout: Any = None
    ) -> Any:
        """Open a query or a read, or resume a stream that has broken."""
        self._attempt.check_may_run_statement()
        fields = type(request).pb(request)
        if method == "streaming_read" and fields.request_options.request_tag == TAG:
            self.opened.append(fields.table)
            statement = self._statement("read", request, metadata, timeout)
            return self._run(self._read_whole(statement))
        stream = self.streams.get(id(request))  # The client resumes with the same message.
        if stream is None:
            statement = self._statement(method, request, metadata, timeout)
            stream = self.streams[id(request)] = Stream(statement, self.streams)
            self.opened.append(fields.table if method == "streaming_read" else fields.sql)
        return self._run(stream.open())

    execute_sql = functools.partialmethod(_unary, "execute_sql")
    execute_batch_dml = functools.partialmethod(_unary, "execute_batch_dml")
    partition_query = functools.partialmethod(_unary, "partition_query")
    partition_read = functools.partialmethod(_unary, "partition_read")
    execute_streaming_sql = functools.partialmethod(_stream, "execute_streaming_sql")
    streaming_read = functools.partialmethod(_stream, "streaming_read")

    def begin_transaction(self, request: Any, metadata: Metadata, **_: Any) -> Any:
        return self._run(self._hiding_retry_reasons(self._begin, request, metadata))

    def commit(self, request: Any, metadata: Metadata, **_: Any) -> Any:
        if self._attempt.stage is not Stage.COMMIT:
            raise self.ended_by_hand("commit")
        return self._run(self._hiding_retry_reasons(self._commit, request, metadata))

    def rollback(self, session: str, transaction_id: bytes, metadata: Metadata, **_: Any) -> Any:
        if self.rollback_limit is None:
            raise self.ended_by_hand("rollback")
        request = {"session": session, "transaction_id": transaction_id}
        rpc = Rpc(self._sender, "rollback", request, metadata)
        return self._run(roll_back(rpc, self._sender, self.rollback_limit))

    def close(self) -> None:
        """Cancel the unfinished streams, and drop the listeners, which lead back here."""
        self.statements.listeners = []
        for stream in list(self.streams.values()):
            stream.close()

    def ended_by_hand(self, method: str) -> Exception:
        """Fail the attempt for calling `commit` or `rollback` itself, and return the error."""
        return self._attempt.misuse(
            f"The callback called txn.{method}()", "Return to commit, or raise to roll back"
        )

    def _statement(
        self, method: str, request: Any, metadata: Metadata, timeout: Any = None
    ) -> StatementRpc:
        """Wrap a request as a `StatementRpc`, dropping `last_statement` if need be."""
        flag, fields = _LAST.get(method), type(request).pb(request)
        if flag and getattr(fields, flag):
            setattr(fields, flag, self._attempt.may_send_last_statement())
        return StatementRpc(Rpc(self._sender, method, request, metadata), timeout, self.statements)

    async def _send(self, statement: StatementRpc) -> Any:
        """Send a statement with one reply, and turn the status of a failed batch into a failure."""
        reply = await statement.send()
        fields = type(reply).pb(reply)
        for result in getattr(fields, "result_sets", [fields]):
            if hasattr(result, "metadata"):
                statement.got_result(result)
        status = getattr(fields, "status", None)
        if status is None:
            return reply
        self.statements.keep_token(fields)
        if status.code:  # Batch DML fails inside an OK reply.
            code, details = status.code, list(status.details)
            error = api.from_grpc_status(code, status.message, details=details, response=reply)
            statement.abandon(error)
            if status.code == _ABORTED:
                await statement.recover(error)
            self._attempt.forbid_commit(
                "A batch of DML failed, in batch_update() or executemany(), which leaves its "
                "earlier statements in place, and the callback went on",
                "Raise when a batch fails. To survive the failure of one statement, send it alone",
                error,
            )
        return reply

    async def _read_whole(self, statement: StatementRpc) -> WholeResult:
        """Send one of our own reads by the unary RPC, which takes less CPU than a stream."""
        return WholeResult(await self._send(statement))

    async def _begin(self, request: Any, metadata: Metadata) -> Any:
        """Send BeginTransaction, unless a statement has begun the transaction meanwhile."""
        statement = self._statement("begin_transaction", request, metadata)
        reply = await statement.send()
        if reply is None:
            from google.cloud.spanner_v1.types import Transaction

            return Transaction(id=self._attempt.transaction_id)
        self.statements.token_was_due |= "mutation_key" in request
        statement.began(type(reply).pb(reply))
        return reply

    async def _commit(self, request: Any, metadata: Metadata) -> Any:
        """Send the Commit, with the newest precommit token if the session is multiplexed."""
        if self._multiplexed:
            if not self.statements.token_was_due:
                await self._ask_for_a_token(request, metadata)
            self.statements.put_token_on(request)
        return await self.committing.send(Rpc(self._sender, "commit", request, metadata))

    async def _ask_for_a_token(self, commit: Any, metadata: Metadata) -> None:
        """Send a trivial query, to get a precommit token.

        Any result brings a token, but an explicit begin and a failed statement do not.
        """
        from google.cloud.spanner_v1.types import ExecuteSqlRequest

        query = ExecuteSqlRequest(
            session=commit.session,
            transaction={"id": commit.transaction_id},
            sql="SELECT 1",
            request_options=commit.request_options,
        )
        headers = with_new_request_id(self._sender.database, metadata)
        await self._send(self._statement("execute_sql", query, headers))

    async def _hiding_retry_reasons(self, send: _Send, request: Any, metadata: Metadata) -> Any:
        """Send a Begin or a Commit, and keep from the client any error that calls for a rerun.

        On a plain `Aborted`, the client would sleep and retry by itself.
        """
        try:
            return await send(request, metadata)
        except api.GoogleAPICallError as error:
            if is_interruption(error):
                self._attempt.interrupt(error)
            elif self._attempt.retry_reason is None:
                raise
            if self._attempt.stage is Stage.CALLBACK:
                raise AttemptAborted(error.message) from error
            raise NotSettled(type(error).__name__) from None


# Ending a transaction on the wire: Commit until it is settled, or Rollback.


_ROLLBACK_SENDS = 3


class NotSettled(Exception):
    """Raised through the client's `commit` instead of an error on which it would resend.

    The caller never sees this error, since the attempt's record decides the outcome.
    """


class Commit:
    """Sends one attempt's Commit, as a job that a cancellation cannot cut short."""

    def __init__(self, attempt: Attempt, sender: Sender) -> None:
        self._attempt = attempt
        self._sender = sender
        self._schedule = sender.schedule
        self._job: Job | None = None
        self._reply: Any = None

    async def send(self, rpc: Rpc) -> Any:
        """Send the Commit, and return the reply.

        If the wait is interrupted, `await_interrupted_commit` takes over.
        """
        self._job = self._sender.driver.protected_job(lambda: self._send_until_answered(rpc))
        await self._job.finish(despite_cancellations=True)
        self._job = None
        return self._reply

    async def await_interrupted_commit(self) -> None:
        """After an interruption, spend up to the grace on learning what became of the Commit."""
        if self._job is None or self._attempt.interruption is None:
            return
        time_left = self._attempt.resend_limit - self._schedule.now()
        with ignoring(Exception):  # The job has already recorded any error on the attempt.
            if not await self._job.finish(time_left, despite_cancellations=True):
                self._job.cancel()
        self._job = None

    async def _send_until_answered(self, rpc: Rpc) -> None:
        """Send the same Commit again and again, until it has an answer or the time is up."""
        attempt, schedule = self._attempt, self._schedule
        while attempt.commit_timestamp is None:
            sent = schedule.now()
            if sent >= attempt.resend_limit:
                raise self._out_of_time()
            attempt.sending_commit(datetime.now(UTC))
            try:
                self._reply = reply = await rpc.send(attempt.resend_limit)
            except api.GoogleAPICallError as error:
                raise_if_interruption(error)
                await self._recover(error, rpc, sent)
                continue
            self._sender.availability.saw_answer()
            if "precommit_token" in reply:
                attempt.commit_deferred()  # The client sends the Commit again, with the new token.
            else:
                attempt.commit_succeeded(reply.commit_timestamp)
            return

    async def _recover(self, error: api.GoogleAPICallError, rpc: Rpc, sent: float) -> None:
        """Record the error of one send. Sleep before the next send, or raise if there is none."""
        attempt, sender = self._attempt, self._sender
        error = failures.broken_credentials(error, rpc.sends) or error
        attempt.commit_failed(error)
        leaves_it_open = attempt.commit_is_open and not failures.lacked_credentials(error)
        if failures.is_cut_short(error):
            sender.availability.saw_silence(error, sent)
        elif failures.is_transient(error) or leaves_it_open:
            sender.availability.saw_outage(error)
        else:
            sender.availability.saw_refusal(error)
        if not (failures.is_transient(error) or failures.is_cut_short(error)):
            if attempt.commit_is_open:
                raise NotSettled("The Commit got no definite answer")
            raise error
        # An open Commit is resent into the grace, outside the budget. A Commit that was turned
        # away leaves nothing in doubt, so its resend is an ordinary one.
        is_open = attempt.commit_is_open
        until = attempt.resend_limit if is_open else self._schedule.deadline
        if not await sender.pause_to_resend(error, "commit", rpc.sends, until, free=is_open):
            raise self._out_of_time()

    def _out_of_time(self) -> Exception:
        """Return the error for a Commit that there is no time to send again."""
        if self._attempt.commit_is_open:
            return NotSettled("The Commit got no definite answer in time")
        return self._attempt.fail(self._schedule.exhausted("deadline"))


async def roll_back(rpc: Rpc, sender: Sender, limit: float) -> None:
    """Send a Rollback, to free the locks early. The call's outcome never depends on it."""
    while True:
        try:
            await rpc.send(limit)
            return
        except api.GoogleAPICallError as error:
            raise_if_interruption(error)
            if not failures.is_transient(error) or rpc.sends >= _ROLLBACK_SENDS:
                raise
            if not await sender.pause_to_resend(error, "rollback", rpc.sends, limit, free=True):
                raise
