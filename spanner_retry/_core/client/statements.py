"""The statements of one attempt on the wire: bounded, resent, and remembered when they fail."""

from __future__ import annotations

import copy
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from google.api_core import exceptions as api

from ...errors import RetriesExhausted
from ..runtime.drivers import Event, run_to_end
from ..runtime.interruptions import is_interruption, raise_if_interruption
from ..state import failures, sql
from ..state.attempt import Attempt
from .sender import Rpc, Sender

# gRPC's clock is not ours, so its timeout can fire a little before our deadline.
_CLOCK_SLACK = 0.05


class Listener:
    """Is told what a callback does with its transaction. A feature overrides what it needs."""

    def buffered(self, mutation: Any) -> None:
        """React to a mutation, which will be sent with the Commit."""

    def read(self, text: str, columns: Sequence[str] | None) -> None:
        """React to a read. `text` is a table if there are `columns`, and otherwise a query."""

    async def sending_dml(self, text: str, params: Mapping[str, Any]) -> None:
        """React to DML before it is sent. This may run statements first, or raise."""

    def wait_began(self) -> None:
        """React to a statement that is about to wait for Spanner."""

    def wait_ended(self) -> None:
        """React to the end of a statement's wait, however the wait ended."""

    def answered(self, request: Any, answer: Any, *, writes: bool) -> None:
        """React to the answer to a request: a result, a part of one, or Spanner's refusal."""


class Statements:
    """What the statements of one attempt share: the transaction's id, and its precommit token.

    Exactly one request begins the transaction, and the others are held until the id arrives.

    A multiplexed Commit must carry the newest token. The client misses the tokens of a stream that
    it did not read to the end, and of a batch of DML.
    """

    def __init__(self, attempt: Attempt, sender: Sender) -> None:
        self.attempt = attempt
        self.sender = sender
        self.listeners: list[Listener] = []
        self.opener: object = None  # The key of the request that begins the transaction.
        self.opening_ended = Event()  # Set once the opener has brought the id, or never will.
        self.token_was_due = False  # True after a reply of a kind that carries a token.
        self._tokens: list[Any] = []
        self._lock = threading.Lock()

    async def take_turn(self, key: object) -> bool:
        """Return `True` if the request with `key` is to begin, or else wait for the id."""
        while self.attempt.transaction_id is None:
            self.attempt.check_may_send()
            with self._lock:
                self.opener = self.opener or key
            if self.opener is key:
                return True
            await self.sender.driver.wait(self.opening_ended, self.sender.schedule.remaining)
        return False

    def keep_token(self, reply: Any, *, was_due: bool = False) -> None:
        """Keep the token of a reply, if the reply has one."""
        self.token_was_due |= was_due
        if reply.HasField("precommit_token"):  # Uncopied, it would keep the whole reply alive.
            self._tokens.append(copy.deepcopy(reply.precommit_token))

    def put_token_on(self, commit_request: Any) -> None:
        """Give a Commit the token with the highest sequence number."""
        fields = type(commit_request).pb(commit_request)
        own = [fields.precommit_token] if fields.HasField("precommit_token") else []
        if self._tokens:
            fields.precommit_token.CopyFrom(max(own + self._tokens, key=lambda each: each.seq_num))


class StatementRpc:
    """One statement, or one BeginTransaction, over all of its sends."""

    def __init__(self, rpc: Rpc, timeout: object, shared: Statements) -> None:
        self.attempt, self.sender, self._shared = shared.attempt, shared.sender, shared
        self.message = rpc.message
        self.key = object()  # Others hold this key, since holding `self` would make a cycle.
        self.fruitless_sends = 0  # The sends since the statement last made progress.
        self.waiting_since = self.sender.schedule.now()
        self._rpc = rpc
        self._until = min(self.sender.schedule.deadline, self.waiting_since + _seconds(timeout))

    @property
    def writes(self) -> bool:
        if self._rpc.method == "execute_streaming_sql":
            return sql.may_write(self.message.sql)
        return self._rpc.method in ("execute_sql", "execute_batch_dml")

    @property
    def phase(self) -> str:
        if self._rpc.method == "begin_transaction":
            return "begin"
        if self.writes:
            return "dml"
        return "read" if "read" in self._rpc.method else "query"

    @property
    def _was_to_begin(self) -> bool:
        """Whether this request was chosen to begin the transaction, and has brought no id yet."""
        return self._shared.opener is self.key and self.attempt.transaction_id is None

    async def send(self) -> Any:
        """Send the request until it is answered, and return the reply or the open stream.

        A BeginTransaction that has become needless is not sent, and gives `None`.
        """
        try:
            if not await self._join():
                return None
            while True:
                self.attempt.check_may_send()
                self.fruitless_sends += 1
                self.waiting_since = self.sender.schedule.now()
                try:
                    return await self.wait_for(self._rpc.send(self._limit_of_a_send()))
                except api.GoogleAPICallError as error:
                    await self.recover(error)
        except BaseException as error:
            self.abandon(error)
            raise

    async def wait_for(self, reply: Awaitable[Any]) -> Any:
        """Wait for a reply or for a part of one, and tell the listeners of that wait."""
        try:
            for listener in self._shared.listeners:
                listener.wait_began()
            return await reply
        finally:
            for listener in self._shared.listeners:
                listener.wait_ended()

    def began(self, transaction: Any) -> None:
        """Note a reply, whose `transaction` may name a newly begun transaction."""
        self.sender.availability.saw_answer()
        self._shared.keep_token(transaction)
        if self.attempt.transaction_id is None and transaction.id:
            self.attempt.began(transaction.id)
            self._shared.opening_ended.set()
            if not self.attempt.schedule.remaining:
                self.attempt.check_may_send()

    def got_result(self, result: Any) -> None:
        """Note a result set, or a part of one."""
        self.began(result.metadata.transaction)
        self._shared.keep_token(result, was_due=True)
        self._show_answer(result)

    async def recover(self, error: api.GoogleAPICallError) -> None:
        """Sleep before a resend after `error`, or raise the error that the callback is to get."""
        raise_if_interruption(error)
        attempt, sender, schedule = self.attempt, self.sender, self.sender.schedule
        error = failures.broken_credentials(error, self.fruitless_sends) or error
        if failures.is_invalidated_begin(error) and self._was_to_begin:
            sender.availability.saw_refusal(error)
            attempt.retry_because("statement_failed", self.phase, error)
            raise error
        if failures.is_cut_short(error):
            self._note_silence(error)
            if schedule.remaining < _CLOCK_SLACK:
                raise attempt.fail(schedule.exhausted("deadline"))
            raise error
        if not self._is_worth_resending(error):
            sender.availability.saw_refusal(error)
            attempt.refused(self.phase, error)
            self._show_answer(error)
            raise error
        sender.availability.saw_outage(error)
        try:
            if await sender.pause_to_resend(error, self.phase, self.fruitless_sends, self._until):
                return
        except RetriesExhausted as refusal:
            attempt.fail(refusal)
            raise
        if self._until < schedule.deadline:
            raise api.DeadlineExceeded("The statement's own timeout has passed") from error
        raise attempt.fail(schedule.exhausted("deadline"))

    def abandon(self, error: BaseException) -> None:
        """Record that this request will not be sent again, and release any that wait for it."""
        if not isinstance(error, Exception) and self.sender.schedule.remaining < _CLOCK_SLACK:
            self._note_silence(api.DeadlineExceeded("No reply came before the deadline"))
        # Without the id, a later statement would begin a second transaction. And DML that
        # got no answer may or may not be part of this one.
        if self._was_to_begin or (self.writes and not failures.is_refusal(error)):
            self.attempt.left_unresolved(self.phase, error)
        elif isinstance(error, api.GoogleAPICallError) and is_interruption(error):
            # The client could mistake the error for a broken stream.
            self.attempt.interrupt(error)
        if self._shared.opener is self.key:
            self.attempt.beginning(False)
            self._shared.opening_ended.set()

    async def _join(self) -> bool:
        """Give the request the transaction's id, or let the request begin the transaction.

        Return `False` for a BeginTransaction that another request has made needless.
        """
        if self._rpc.method == "begin_transaction":
            return await self._shared.take_turn(self.key)
        selector = type(self.message).pb(self.message).transaction
        if not selector.id and not await self._shared.take_turn(self.key):
            selector.id = self.attempt.transaction_id
        return True

    def _limit_of_a_send(self) -> float:
        """Return when to stop waiting for a reply. The reply with the id gets a little longer."""
        attempt, schedule = self.attempt, self.sender.schedule
        if self._was_to_begin and self._rpc.method != "begin_transaction":
            attempt.beginning(True)
            if attempt.is_beginning and self._until == schedule.deadline:
                return schedule.begin_limit
        return self._until

    def _note_silence(self, error: BaseException) -> None:
        """Report a timeout. The extra wait for a transaction's id does not make it a longer one."""
        schedule = self.sender.schedule
        overtime = max(0.0, schedule.now() - schedule.deadline)
        self.sender.availability.saw_silence(error, self.waiting_since + overtime)

    def _show_answer(self, answer: Any) -> None:
        for listener in self._shared.listeners:
            listener.answered(type(self.message).pb(self.message), answer, writes=self.writes)

    def _is_worth_resending(self, error: BaseException) -> bool:
        is_query = "streaming" in self._rpc.method and not self.writes
        if is_query and isinstance(error, api.ResourceExhausted):
            # Without RetryInfo, this tends to mean a query that is too big. The client agrees.
            return failures.server_delay(error) is not None
        return failures.is_transient(error)


def _seconds(timeout: Any) -> float:
    """Turn a statement's own `timeout`, a number or a decorator of api-core, into seconds."""
    if callable(timeout):
        timeout = timeout(lambda timeout=None: timeout)()
    return timeout if isinstance(timeout, (int, float)) else float("inf")


# A result stream on the wire.
#
# The client knows which rows it has handed out, so it does the resuming. We decide whether and
# when: we back off, and then raise the one error on which it opens the stream again.


class _Chunks(ABC):
    """The parts of a result, as an iterator for both the synchronous and the async client."""

    # The client calls `cancel` when the callback stops reading, and swallows any error from it,
    # even an interruption. So `cancel` must run no Python code. DML has none: `drain` reads it.
    cancel: Callable[[], object]

    @abstractmethod
    async def _next(self) -> Any:
        """Return the next chunk, or `None` at the end."""

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        chunk = run_to_end(self._next())
        if chunk is None:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Any:
        chunk = await self._next()
        if chunk is None:
            raise StopAsyncIteration
        return chunk


class Stream(_Chunks):
    """The iterator from which the client reads a query's chunks.

    Its `StatementRpc` decides what to do about each failure.
    """

    def __init__(self, statement: StatementRpc, unfinished: dict[int, Stream]) -> None:
        self.statement = statement
        self.reading = False
        self._attempt = statement.attempt
        self._driver = statement.sender.driver
        self._unfinished = unfinished
        self._closers = [partial(unfinished.pop, id(statement.message), None)]
        self._chunks: Any = None
        self._complete = False
        self._resume_token = b""
        if not statement.writes:
            # This does what `close` does, but all in C.
            self.cancel = partial(list, map(operator.call, self._closers))

    async def open(self) -> Stream:
        """Send the request, for the first time or to resume."""
        self.reading = True
        try:
            self._attempt.stream_resumed(self.statement.key)
            call = await self.statement.send()
            self._closers.append(call.cancel)
        except BaseException as error:
            self._failed(error)
            raise
        finally:
            self.reading = False
        self._chunks = aiter(call) if self._driver.asynchronous else iter(call)
        return self

    def close(self) -> None:
        for close in self._closers:
            close()

    async def drain(self) -> None:
        """Read to the end, to learn that the statement did not fail after its first rows."""
        while not self._complete:
            await self._read()

    async def _next(self) -> Any:
        """Return the next chunk, or `None` at the end, if the attempt may still read."""
        if self._complete:  # The client reads on to the trailers, perhaps in the background.
            return await self._driver.next(self._chunks)
        if self._attempt.schedule.remaining or not self._attempt.is_beginning:
            self._attempt.check_may_run_statement()
        return await self._read()

    async def _read(self) -> Any:
        """Read the next chunk. If the stream has broken, back off and make the client resume."""
        statement = self.statement
        statement.waiting_since = self._attempt.schedule.now()
        self.reading = True
        try:
            try:
                return self._note(await statement.wait_for(self._driver.next(self._chunks)))
            except api.GoogleAPICallError as error:
                await statement.recover(error)
                self._attempt.stream_broke(statement.key, statement.phase, error)
                broken_by = error
        except BaseException as error:
            self._failed(error)
            raise
        finally:
            self.reading = False
        raise api.ServiceUnavailable("The result stream broke") from broken_by

    def _note(self, chunk: Any) -> Any:
        """Record a chunk's result and resume token, and whether the stream is complete."""
        if chunk is not None:
            fields = type(chunk).pb(chunk)
            self.statement.got_result(fields)
            if fields.resume_token not in (b"", self._resume_token):
                self._resume_token, self.statement.fruitless_sends = fields.resume_token, 1
        if chunk is None or fields.last:
            self._complete = True
            self._unfinished.pop(id(self.statement.message), None)
        return chunk

    def _failed(self, error: BaseException) -> None:
        self.statement.abandon(error)
        self.close()


class WholeResult(_Chunks):
    """The reply to a unary `Read`, as the stream of one part that the client expects."""

    def __init__(self, reply: Any) -> None:
        from google.cloud.spanner_v1 import PartialResultSet

        result = type(reply).pb(reply)
        part = PartialResultSet.pb()(metadata=result.metadata)
        for row in result.rows:
            part.values.extend(row.values)
        self._parts = [PartialResultSet.wrap(part)]
        self.cancel = self._parts.clear  # Like `Stream.cancel`, this runs no Python code.

    async def _next(self) -> Any:
        return self._parts.pop() if self._parts else None
