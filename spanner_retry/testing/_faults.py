"""A gRPC proxy between the real client and the real emulator, that fails on request."""

from __future__ import annotations

import functools
import socket
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import grpc
from google.rpc.error_details_pb2 import RetryInfo

from .._core.runtime import checks
from .._core.state import sql
from .._core.state.failures import RETRY_INFO_TRAILER

_Action = Callable[["ProxiedRpc"], Iterable[bytes]]
_ABORTED = "Transaction was aborted."
_LOGGED = 2_000  # How many of the latest RPCs are kept, for our own tests to look at.


@dataclass
class _Fault:
    """One fault that was asked for, and how often it has fired."""

    label: str
    at: str
    action: _Action
    times: int | None
    when: Callable[[ProxiedRpc], bool]
    fired: int = 0
    cleared: bool = False

    def takes(self, rpc: ProxiedRpc) -> bool:
        is_live = not self.cleared and self.fired != self.times
        return is_live and self.at in rpc.kinds and self.when(rpc)


class FaultProxy:
    """A context manager that runs a proxy to an emulator. Point a client at `.host`.

    A fault's `at` is the kind of request that gets it: any, session, begin, query, read, dml,
    commit or rollback. `begin` includes a first statement that begins its transaction, and `query`
    includes reads. Each request gets the earliest fault that is left for its kind.

    Args:
        emulator_host: The emulator's host:port.

    Example:
        with FaultProxy(emulator.host) as faults:
            faults.abort("commit", times=2)
            run_with_retry(emulator.connect(database, via=faults.host), transfer)
            faults.assert_all_fired()
    """

    host: str

    def __init__(self, emulator_host: str) -> None:
        self._emulator_host = emulator_host
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()
        self._log: deque[ProxiedRpc] = deque(maxlen=_LOGGED)

    def __enter__(self) -> Self:
        self._upstream = Upstream(self._emulator_host)
        self._workers = ThreadPoolExecutor(max_workers=256, thread_name_prefix="fault-proxy")
        options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(self._workers, [_EveryMethod(self._handle)], options=options)
        self._bridge = TcpBridge(self._server.add_insecure_port("127.0.0.1:0"))
        self.host = f"127.0.0.1:{self._bridge.port}"
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bridge.close()
        self._server.stop(0).wait()
        self._upstream.channel.close()
        self._workers.shutdown()

    def abort(
        self,
        at: str = "commit",
        *,
        times: int | None = 1,
        retry_delay: checks.Duration | None = None,
        message: str = "",
    ) -> None:
        """Abort a read-write transaction, and roll it back on the emulator.

        Args:
            at: The kind of request, which cannot be session or rollback.
            times: How many requests get the fault, or `None` for all of them.
            retry_delay: The delay to send as the server's RetryInfo.
            message: The error's message, in place of the usual one.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.abort("dml", times=2, retry_delay=0.01)
        """
        checks.choice("at", at, "any", "begin", "query", "read", "dml", "commit")
        checks.instance("message", message, str)
        delay = checks.seconds_or("retry_delay", retry_delay, None)

        def action(rpc: ProxiedRpc) -> NoReturn:
            rpc.roll_back()
            rpc.fail("ABORTED", message or _ABORTED, delay)

        self._inject(at, action, times=times, when=lambda rpc: rpc.can_abort, label="abort")

    def lose_commit_reply(self, *, times: int | None = 1) -> None:
        """Let a Commit through, and answer UNAVAILABLE in place of its reply.

        Args:
            times: How many requests get the fault, or `None` for all of them.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.lose_commit_reply(times=None)  # The outcome stays unknown.
        """

        def action(rpc: ProxiedRpc) -> NoReturn:
            _discard_replies(rpc)
            rpc.fail("UNAVAILABLE")

        self._inject("commit", action, times=times, label="lose_commit_reply")

    def outage(self, at: str = "any", *, seconds: checks.Duration | None = None) -> None:
        """Answer UNAVAILABLE for a while.

        Args:
            at: The kind of request, as the class lists them.
            seconds: How long from the first such request. By default, until `clear()`.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.outage(seconds=0.5)
        """
        length, started = checks.seconds_or("seconds", seconds, None), None

        def is_on(_: ProxiedRpc) -> bool:
            nonlocal started
            started = started or time.monotonic()
            return length is None or time.monotonic() - started <= length

        action = functools.partial(ProxiedRpc.fail, code="UNAVAILABLE")
        self._inject(at, action, times=None, when=is_on, label="outage")

    def hang(
        self, at: str = "any", *, times: int | None = 1, seconds: checks.Duration | None = None
    ) -> None:
        """Hold a request without an answer.

        Args:
            at: The kind of request, as the class lists them.
            times: How many requests get the fault, or `None` for all of them.
            seconds: When to pass the request on. By default it is held until the client gives up.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.hang("commit")
        """
        length = checks.seconds_or("seconds", seconds, None)
        self._inject(
            at, lambda rpc: rpc.forward() if rpc.wait(length) else (), times=times, label="hang"
        )

    def fail(self, code: str, at: str = "any", *, times: int | None = 1, message: str = "") -> None:
        """Answer a request with an error, without passing the request to the emulator.

        Args:
            code: The name of any gRPC status but OK and ABORTED.
            at: The kind of request, as the class lists them.
            times: How many requests get the fault, or `None` for all of them.
            message: The error's message.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.fail("PERMISSION_DENIED", "dml")
        """
        errors = (status.name for status in grpc.StatusCode if status.name not in ("OK", "ABORTED"))
        checks.choice("code", code, *errors)
        self._inject(at, lambda rpc: rpc.fail(code, message), times=times, label=code)

    def drop_connection(self, at: str = "any", *, times: int | None = 1) -> None:
        """Let a request through, and cut every client's connection before the reply.

        Args:
            at: The kind of request, as the class lists them.
            times: How many requests get the fault, or `None` for all of them.

        Raises:
            ValueError: An argument is not one of its choices, or is out of range.

        Example:
            faults.drop_connection("commit")
        """

        def action(rpc: ProxiedRpc) -> Iterable[bytes]:
            _discard_replies(rpc)
            self._bridge.cut()
            rpc.wait()
            return ()

        self._inject(at, action, times=times, label="drop_connection")

    def clear(self) -> None:
        """End every fault that was asked for so far.

        Example:
            faults.outage()
            ...
            faults.clear()
        """
        with self._lock:
            for fault in self._faults:
                fault.cleared = True

    def assert_all_fired(self) -> None:
        """Check that every fault fired. The `spanner_faults` fixture does this after each test.

        Raises:
            AssertionError: A fault fired less often than was asked for.

        Example:
            faults.abort()
            run_with_retry(database, transfer)
            faults.assert_all_fired()
        """
        __tracebackhide__ = True
        unfired = [
            f"{fault.label} at {fault.at} fired {fault.fired} of {fault.times or 1} time(s)"
            for fault in self._faults
            if fault.fired < (fault.times or 1)
        ]
        if unfired:
            raise AssertionError(f"A fault was asked for and never fired: {'; '.join(unfired)}")

    def _inject(
        self,
        at: str,
        action: _Action,
        *,
        times: int | None = 1,
        when: Callable[[ProxiedRpc], bool] = lambda _: True,
        label: str = "fault",
    ) -> None:
        """Have `action` answer the RPCs of the kind `at` for which `when` is true."""
        checks.choice("at", at, "any", *_KINDS)
        if times is not None:
            checks.count("times", times, minimum=1)
        with self._lock:
            self._faults.append(_Fault(label, at, action, times, when))

    def _handle(self, path: str, payload: bytes, context: Any) -> Iterator[bytes]:
        rpc = ProxiedRpc(path, payload, context, self._upstream)
        with self._lock:
            self._log.append(rpc)
            fault = next((fault for fault in self._faults if fault.takes(rpc)), None)
            if fault:
                fault.fired += 1
        if fault is None and rpc.fate == "aborted" and rpc.method != "Rollback":
            rpc.fail("ABORTED", _ABORTED)  # The emulator knows it only as rolled back.
        yield from fault.action(rpc) if fault else rpc.forward()


class _EveryMethod(grpc.GenericRpcHandler):
    """Takes every method as a stream. On the wire, a unary reply is a stream of one message."""

    def __init__(self, handle: Callable[[str, bytes, Any], Iterator[bytes]]) -> None:
        self._handle = handle

    def service(self, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        return grpc.unary_stream_rpc_method_handler(functools.partial(self._handle, path))


def _discard_replies(rpc: ProxiedRpc) -> None:
    with suppress(Exception):  # The emulator's refusal is lost like any other reply.
        list(rpc.forward())


# One RPC as the proxy sees it, and what can be done with it.


SERVICE = "/google.spanner.v1.Spanner/"
# The methods that count as each kind of request.
_KINDS = {
    "session": ["CreateSession", "BatchCreateSessions", "GetSession", "DeleteSession"],
    "begin": ["BeginTransaction"],
    "query": ["ExecuteSql", "ExecuteStreamingSql", "Read", "StreamingRead"],
    "read": ["Read", "StreamingRead"],
    "dml": ["ExecuteBatchDml"],
    "commit": ["Commit"],
    "rollback": ["Rollback"],
}
_REMEMBERED = 2_000  # How many of the latest transactions have their fate kept.
_LONGEST = 3_600.0  # Seconds for which the proxy waits for the emulator.


class Upstream:
    """The emulator, and what the proxy has to remember about its latest transactions."""

    def __init__(self, host: str) -> None:
        self.channel: Any = grpc.insecure_channel(host, [("grpc.max_receive_message_length", -1)])
        self.fates: OrderedDict[tuple[str, bytes], str] = OrderedDict()

    def remember(self, session: str, transaction_id: bytes, fate: str) -> None:
        self.fates[session, transaction_id] = fate
        if len(self.fates) > _REMEMBERED:
            self.fates.popitem(last=False)


class ProxiedRpc:
    """One RPC. `request` is the client's message, or `None` outside Spanner's data API."""

    def __init__(self, path: str, payload: bytes, context: Any, upstream: Upstream) -> None:
        from google.cloud.spanner_v1 import types

        self.method = path.removeprefix(SERVICE)
        self.kinds = {"any"} if path.startswith(SERVICE) else set()
        self.metadata = dict(context.invocation_metadata())
        self.request: Any = None
        self.transaction_id = b""
        self.begins: Any = None  # The options of the transaction that this request begins.
        self._path, self._payload, self._context, self._upstream = path, payload, context, upstream
        if kinds := {kind for kind, methods in _KINDS.items() if self.method in methods}:
            request_type = f"{self.method.replace('Streaming', '')}Request"
            self.request = getattr(types, request_type).deserialize(payload)
            self._classify(type(self.request).pb(self.request), kinds)

    def _classify(self, fields: Any, kinds: set[str]) -> None:
        """Find the request's kinds, its transaction, and whether it begins a transaction."""
        is_dml = hasattr(fields, "sql") and sql.may_write(fields.sql)
        self.kinds |= {"dml"} if is_dml else kinds
        self.transaction_id = getattr(fields, "transaction_id", b"")
        if self.method == "BeginTransaction":
            self.begins = fields.options
        elif hasattr(fields, "transaction"):
            self.transaction_id = fields.transaction.id
            if fields.transaction.HasField("begin"):
                self.begins = fields.transaction.begin
                self.kinds.add("begin")

    @property
    def fate(self) -> str | None:
        """What the proxy knows of the transaction: "aborted", "commit sent" or "read-only"."""
        session = getattr(self.request, "session", "") if self.transaction_id else ""
        return self._upstream.fates.get((session, self.transaction_id))

    @property
    def can_abort(self) -> bool:
        """Tell whether Spanner could abort this request.

        Spanner aborts only read-write transactions, and never one that it has committed.
        """
        if self.begins is not None:
            return bool(self.begins.HasField("read_write"))
        in_transaction = self.transaction_id or self.method == "Commit"
        return bool(in_transaction) and self.method != "Rollback" and self.fate is None

    def forward(self, request: Any = None) -> Iterator[bytes]:
        """Send the request to the emulator and yield the replies, even if the client has left."""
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

    def fail(self, code: str, message: str = "", retry_delay: float | None = None) -> NoReturn:
        """Answer with the status `code`, and with RetryInfo if there is a `retry_delay`."""
        if retry_delay is not None:
            advice = RetryInfo()
            advice.retry_delay.FromNanoseconds(round(retry_delay * 1e9))
            self._context.set_trailing_metadata([(RETRY_INFO_TRAILER, advice.SerializeToString())])
        self._context.abort(grpc.StatusCode[code], message or "Injected fault")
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
        """Hold the RPC for `seconds` or until the client leaves, and tell whether it stayed."""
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


# A TCP bridge whose connections can be cut. A gRPC server can only close them politely.


class TcpBridge:
    """Forwards connections from a free port of loopback to `target_port`."""

    def __init__(self, target_port: int) -> None:
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open: set[socket.socket] = {self._listener}
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        for connection in self._open - {self._listener}:
            _shut(connection)

    def close(self) -> None:
        self.cut()
        _shut(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        self._open.add(client)
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            replies = threading.Thread(target=_pump, args=(server, client), daemon=True)
            replies.start()
            _pump(client, server)
            replies.join()
        self._open.discard(client)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    """Copy bytes from one socket to another until either ends, and then shut both."""
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _shut(source)
    _shut(sink)


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
