"""A result stream on the wire.

The client knows which rows it has handed out, so it does the resuming. We decide whether and
when: we back off, and then raise the one error on which it opens the stream again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from google.api_core import exceptions as api

from .._rules.attempt import Attempt
from .._runtime.drivers import Driver
from .statement_rpc import StatementRpc


class Stream:
    # The client calls this when the callback stops reading a query; DML is left for `drain`. It
    # swallows any error meanwhile, an interruption too, so none of our Python code may run there.
    cancel: Callable[[], object]

    def __init__(
        self,
        statement: StatementRpc,
        attempt: Attempt,
        driver: Driver,
        unfinished: dict[int, Stream],
    ) -> None:
        self.statement = statement
        self.reading = False
        self._attempt = attempt
        self._driver = driver
        self._unfinished = unfinished
        self._closers = [partial(unfinished.pop, id(statement.message), None)]
        self._chunks: Any = None
        self._complete = False
        self._resume_token = b""
        if not statement.writes:
            self.cancel = partial(list, map(operator.call, self._closers))  # `close`, all in C.

    async def open(self) -> Stream:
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

    def __iter__(self) -> Stream:
        return self

    def __aiter__(self) -> Stream:
        return self

    def __next__(self) -> Any:
        if (chunk := self._driver.run_or_return_awaitable(self._next())) is None:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Any:
        if (chunk := await self._next()) is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        for close in self._closers:
            close()

    async def drain(self) -> None:
        """Read to the end, to learn that the statement did not fail after its first rows."""
        while not self._complete:
            await self._read()

    async def _next(self) -> Any:
        if self._complete:  # The client reads on to the trailers, perhaps in the background.
            return await self._driver.next(self._chunks)
        self._attempt.check_may_run_statement()
        return await self._read()

    async def _read(self) -> Any:
        statement = self.statement
        statement.waiting_since = self._attempt.schedule.now()
        self.reading = True
        try:
            try:
                return self._note(await self._driver.next(self._chunks))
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


class WholeResult:
    """The reply to a unary `Read`, as the stream of one part that the client expects."""

    def __init__(self, reply: Any) -> None:
        from google.cloud.spanner_v1 import PartialResultSet

        result = type(reply).pb(reply)
        part = PartialResultSet.pb()(metadata=result.metadata)
        for row in result.rows:
            part.values.extend(row.values)
        self._parts = [PartialResultSet.wrap(part)]
        self.cancel = self._parts.clear  # In C, like that of a `Stream`.

    def __iter__(self) -> WholeResult:
        return self

    def __aiter__(self) -> WholeResult:
        return self

    def __next__(self) -> Any:
        if not self._parts:
            raise StopIteration
        return self._parts.pop()

    async def __anext__(self) -> Any:
        if not self._parts:
            raise StopAsyncIteration
        return self._parts.pop()
