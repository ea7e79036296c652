"""The way between a process and the model: a stand-in for the client's `spanner_api`."""

import asyncio
import functools
import os
from collections import Counter
from unittest import mock

from google.api_core import exceptions as api
from google.cloud.spanner_v1 import AsyncClient, types

from spanner_retry._core.client.classes import skip_region_lookup

from .rpcs import Rpcs

FAULTS = "refused", "request lost", "request late", "reply lost", "reply broken", "slow"
_MESSAGES = {  # The types of each method's request and reply.
    "create_session": (types.CreateSessionRequest, types.Session),
    "get_session": (types.GetSessionRequest, types.Session),
    "delete_session": (types.DeleteSessionRequest, None),
    "begin_transaction": (types.BeginTransactionRequest, types.Transaction),
    "read": (types.ReadRequest, types.ResultSet),
    "execute_sql": (types.ExecuteSqlRequest, types.ResultSet),
    "commit": (types.CommitRequest, types.CommitResponse),
    "rollback": (types.RollbackRequest, None),
}
_CLIENTS_OWN_TIMEOUT = 30.0


class Network:
    def __init__(self, server, hop=0.001):
        self.world, self.server, self.hop = server.world, server, hop
        self.fault_rate = 0.0  # For each RPC. A Commit has three times that.
        self.cut_off_until = {}  # By process. Meanwhile, each of its RPCs meets a fault.
        self.counts = Counter()  # Of RPCs by method, and of faults by kind.
        self._rpcs = Rpcs(server)

    async def call(self, method, request, timeout):
        """The server goes on with a request whose caller has given up: gRPC promises no more."""
        sender, reply = self.world.process, asyncio.Future()
        timer = sender.call_later(
            timeout, _settle, reply, api.DeadlineExceeded("Deadline Exceeded")
        )
        if timeout > 0 and not sender.is_dead:
            self.counts[method] += 1
            self._send(method, request, sender, reply)
        try:
            if isinstance(answer := await reply, Exception):
                raise answer
            return answer
        finally:
            timer.cancel()

    def _send(self, method, request, sender, reply):
        world, fault = self.world, None
        is_cut_off = self.cut_off_until.get(sender, 0) > world.now
        if is_cut_off or world.chance(self.fault_rate * (3 if method == "commit" else 1)):
            self.counts[fault := world.rng.choice(FAULTS[: -1 if is_cut_off else None])] += 1

        def answer(value):
            delay = world.about(self.hop) + (world.rng.expovariate(3) if fault == "slow" else 0)
            sender.call_later(delay, _settle, reply, value)

        async def serve():
            delay = world.rng.expovariate(0.3) if fault == "request late" else 0
            await asyncio.sleep(world.about(self.hop) + delay)
            try:
                result = await getattr(self._rpcs, method)(request, sender)
            except api.GoogleAPICallError as error:
                result = type(error)(error.message, details=error.details)
            if fault == "reply broken":  # "Commit might return UNKNOWN": `Spanner.Commit`.
                kinds = [api.ServiceUnavailable, api.Unknown][: 1 + (method == "commit")]
                answer(world.rng.choice(kinds)("The connection broke"))
            elif fault in (None, "slow"):
                answer(result)

        if fault == "refused" or (fault == "request late" and world.chance(0.5)):
            answer(api.ServiceUnavailable("The connection broke"))
        if fault not in ("refused", "request lost"):
            self.server.process.start(serve())


def _settle(future, value):
    if not future.done():
        future.set_result(value)


class Api:
    def __init__(self, network):
        self._network = network
        for method in _MESSAGES:
            setattr(self, method, functools.partial(self._unary, method))
        self.streaming_read = functools.partial(self._stream, "read")
        self.execute_streaming_sql = functools.partial(self._stream, "execute_sql")

    async def _unary(self, method, request=None, metadata=(), retry=None, timeout=None, **fields):
        request_type, reply_type = _MESSAGES[method]
        if not isinstance(request, request_type):
            request = request_type(request, **fields)
        (sent := request_type.pb()()).CopyFrom(request_type.pb(request))
        seconds = timeout if isinstance(timeout, int | float) else _CLIENTS_OWN_TIMEOUT
        reply = await self._network.call(method, sent, seconds)
        return reply_type and reply_type.wrap(reply)

    async def _stream(self, method, request, **options):
        result = types.ResultSet.pb(await self._unary(method, request, **options))
        chunk = types.PartialResultSet.pb()(metadata=result.metadata)
        chunk.values.extend(value for row in result.rows for value in row.values)
        for field in "stats", "precommit_token":
            if result.HasField(field):
                getattr(chunk, field).CopyFrom(getattr(result, field))
        return _Stream(types.PartialResultSet.wrap(chunk))


class _Stream:
    def __init__(self, chunk):
        self._chunks = [chunk]

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.pop()

    def cancel(self):
        self._chunks = []


async def connect(network):
    """A database of the real `AsyncClient`, for the process that is running."""
    skip_region_lookup()
    with mock.patch.dict(os.environ, SPANNER_EMULATOR_HOST="127.0.0.1:0"):  # It is never dialled.
        client = AsyncClient("model", disable_builtin_metrics=True)
    database = await client.instance("model").database("model")
    database._spanner_api = Api(network)
    return database
