"""One RPC as the proxy sees it, and what can be done with it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from google.rpc.error_details_pb2 import RetryInfo

from .._rules import sql
from .._rules.failures import RETRY_INFO_TRAILER

SERVICE = "/google.spanner.v1.Spanner/"
PLACES = ("any", "session", "begin", "query", "read", "dml", "commit", "rollback")

# Method: the type of its request, and the places that it counts as.
_METHODS = {
    "CreateSession": ("CreateSessionRequest", {"session"}),
    "BatchCreateSessions": ("BatchCreateSessionsRequest", {"session"}),
    "GetSession": ("GetSessionRequest", {"session"}),
    "DeleteSession": ("DeleteSessionRequest", {"session"}),
    "BeginTransaction": ("BeginTransactionRequest", {"begin"}),
    "ExecuteSql": ("ExecuteSqlRequest", {"query"}),
    "ExecuteStreamingSql": ("ExecuteSqlRequest", {"query"}),
    "Read": ("ReadRequest", {"query", "read"}),
    "StreamingRead": ("ReadRequest", {"query", "read"}),
    "ExecuteBatchDml": ("ExecuteBatchDmlRequest", {"dml"}),
    "Commit": ("CommitRequest", {"commit"}),
    "Rollback": ("RollbackRequest", {"rollback"}),
}
_REMEMBERED = 2_000
_LONGEST = 3_600.0


class Upstream:
    """The emulator, and what the proxy has to remember about its latest transactions."""

    def __init__(self, host: str) -> None:
        self.channel: Any = grpc.insecure_channel(host, [("grpc.max_receive_message_length", -1)])
        self.fates: OrderedDict[tuple[str, bytes], str] = OrderedDict()

    def remember(self, session: str, transaction_id: bytes, fate: str) -> None:
        self.fates[session, transaction_id] = fate
        if len(self.fates) > _REMEMBERED:
            self.fates.popitem(last=False)


class Rpc:
    """`request` is the client's message, or `None` outside Spanner's data API."""

    def __init__(self, path: str, payload: bytes, context: Any, upstream: Upstream) -> None:
        from google.cloud.spanner_v1 import types

        self.method = path.removeprefix(SERVICE)
        self.places = {"any"} if path.startswith(SERVICE) else set()
        self.metadata = dict(context.invocation_metadata())
        self.request: Any = None
        self.transaction_id = b""
        self.begins: Any = None  # The options of the transaction that this request begins.
        self._path, self._payload, self._context, self._upstream = path, payload, context, upstream
        if self.method in _METHODS:
            request_type, places = _METHODS[self.method]
            self.request = getattr(types, request_type).deserialize(payload)
            self._classify(type(self.request).pb(self.request), places)

    def _classify(self, fields: Any, places: set[str]) -> None:
        is_dml = hasattr(fields, "sql") and sql.may_write(fields.sql)
        self.places |= {"dml"} if is_dml else places
        self.transaction_id = getattr(fields, "transaction_id", b"")
        if self.method == "BeginTransaction":
            self.begins = fields.options
        elif hasattr(fields, "transaction"):
            self.transaction_id = fields.transaction.id
            if fields.transaction.HasField("begin"):
                self.begins = fields.transaction.begin
                self.places.add("begin")

    @property
    def fate(self) -> str | None:
        session = getattr(self.request, "session", "") if self.transaction_id else ""
        return self._upstream.fates.get((session, self.transaction_id))

    @property
    def can_abort(self) -> bool:
        """Spanner aborts only read-write transactions, and never one that it has committed."""
        if self.begins is not None:
            return bool(self.begins.HasField("read_write"))
        in_transaction = self.transaction_id or self.method == "Commit"
        return bool(in_transaction) and self.method != "Rollback" and self.fate is None

    def forward(self, request: Any = None) -> Iterator[bytes]:
        """The emulator's replies. Once begun, this goes on even if the client has left."""
        payload = self._payload if request is None else type(request).serialize(request)
        if self.method == "Commit" and self.transaction_id:
            self._upstream.remember(self.request.session, self.transaction_id, "commit sent")
        call = self._upstream.channel.unary_stream(self._path)(payload, timeout=_LONGEST)
        try:
            for reply in call:
                if self.begins is not None and not self.begins.HasField("read_write"):
                    self._note_read_only(reply)
                yield reply
        except grpc.RpcError:
            self._context.set_trailing_metadata(call.trailing_metadata() or ())
            self._context.abort(call.code(), call.details())

    def fail(
        self,
        code: str,
        message: str = "Injected fault",
        retry_delay: float | None = None,
        trailers: tuple[tuple[str, bytes], ...] = (),
    ) -> NoReturn:
        if retry_delay is not None:
            advice = RetryInfo()
            advice.retry_delay.FromNanoseconds(round(retry_delay * 1e9))
            trailers += ((RETRY_INFO_TRAILER, advice.SerializeToString()),)
        self._context.set_trailing_metadata(trailers)
        self._context.abort(grpc.StatusCode[code], message)
        raise AssertionError("abort() always raises")

    def roll_back(self) -> None:
        """End the real transaction, as an abort does. Left open, it would block all others."""
        from google.cloud.spanner_v1.types import RollbackRequest

        if self.transaction_id:
            session, transaction_id = self.request.session, self.transaction_id
            self._upstream.remember(session, transaction_id, "aborted")
            request = RollbackRequest(session=session, transaction_id=transaction_id)
            with suppress(grpc.RpcError):
                rollback = self._upstream.channel.unary_unary(f"{SERVICE}Rollback")
                rollback(RollbackRequest.serialize(request), timeout=10)

    def wait(self, seconds: float | None = None) -> bool:
        """Hold the RPC for `seconds`, or until the client leaves. Whether it is still there."""
        left = threading.Event()
        return bool(self._context.add_callback(left.set)) and not left.wait(seconds)

    def _note_read_only(self, reply: bytes) -> None:
        from google.cloud.spanner_v1.types import PartialResultSet, Transaction

        if self.method == "BeginTransaction":
            transaction = Transaction.deserialize(reply)
        else:
            transaction = PartialResultSet.deserialize(reply).metadata.transaction
        if transaction.id:
            self._upstream.remember(self.request.session, transaction.id, "read-only")
