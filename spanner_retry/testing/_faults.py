"""A gRPC proxy between the real client and the real emulator, that fails on request."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import grpc

from .._runtime import checks
from ._relay import TcpBridge
from ._rpc import PLACES, Rpc, Upstream

_Action = Callable[[Rpc], Iterable[bytes]]
_ABORTED = "Transaction was aborted."
_LOGGED = 2_000


@dataclass
class _Fault:
    label: str
    at: str
    action: _Action
    times: int | None
    when: Callable[[Rpc], bool]
    fired: int = 0
    cleared: bool = False

    def takes(self, rpc: Rpc) -> bool:
        is_live = not self.cleared and self.fired != self.times
        return is_live and self.at in rpc.places and self.when(rpc)


class FaultProxy:
    """A context manager. Point a client at `.host`, then ask for faults.

    `at` is one of any, session, begin, query, read, dml, commit, rollback. `times=None` means
    every time. Each RPC gets the earliest fault that is left for it.
    """

    host: str

    def __init__(self, emulator_host: str) -> None:
        self._emulator_host = emulator_host
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()
        self._log: deque[Rpc] = deque(maxlen=_LOGGED)

    def __enter__(self) -> Self:
        self._upstream = Upstream(self._emulator_host)
        workers = ThreadPoolExecutor(max_workers=256, thread_name_prefix="fault-proxy")
        options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
        server = grpc.server(workers, [_EveryMethod(self._handle)], options=options)
        self._relay = TcpBridge(server.add_insecure_port("127.0.0.1:0"))
        self.host = f"127.0.0.1:{self._relay.port}"
        server.start()
        self._cleanup = ExitStack()
        self._cleanup.callback(workers.shutdown)
        self._cleanup.callback(self._upstream.channel.close)
        self._cleanup.callback(lambda: server.stop(0).wait())
        self._cleanup.callback(self._relay.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def abort(
        self,
        at: str = "commit",
        *,
        times: int | None = 1,
        retry_delay: checks.Duration | None = None,
        message: str = "",
    ) -> None:
        """Abort a read-write transaction. `retry_delay` is sent as the server's RetryInfo."""
        checks.choice("at", at, "any", "begin", "query", "read", "dml", "commit")
        checks.instance("message", message, str)
        delay = _optional_seconds("retry_delay", retry_delay)

        def action(rpc: Rpc) -> NoReturn:
            rpc.roll_back()
            rpc.fail("ABORTED", message or _ABORTED, delay)

        self._inject(at, action, times=times, when=lambda rpc: rpc.can_abort, label="abort")

    def lose_commit_reply(self, *, times: int | None = 1) -> None:
        """Let a Commit through, and answer UNAVAILABLE in place of its reply."""

        def action(rpc: Rpc) -> NoReturn:
            _discard_replies(rpc)
            rpc.fail("UNAVAILABLE")

        self._inject("commit", action, times=times, label="lose_commit_reply")

    def outage(self, at: str = "any", *, seconds: checks.Duration | None = None) -> None:
        """Answer UNAVAILABLE for `seconds` from the first such RPC, or else until `clear()`."""
        length, started = _optional_seconds("seconds", seconds), None

        def is_on(_: Rpc) -> bool:
            nonlocal started
            started = started or time.monotonic()
            return length is None or time.monotonic() - started <= length

        self._inject(
            at, lambda rpc: rpc.fail("UNAVAILABLE"), times=None, when=is_on, label="outage"
        )

    def hang(
        self, at: str = "any", *, times: int | None = 1, seconds: checks.Duration | None = None
    ) -> None:
        """Hold an RPC for `seconds` and then pass it on, or else until the client gives up."""
        length = _optional_seconds("seconds", seconds)
        self._inject(
            at, lambda rpc: rpc.forward() if rpc.wait(length) else (), times=times, label="hang"
        )

    def fail(self, code: str, at: str = "any", *, times: int | None = 1, message: str = "") -> None:
        """Answer with a gRPC status, such as "PERMISSION_DENIED". The emulator sees nothing."""
        errors = (status.name for status in grpc.StatusCode if status.name not in ("OK", "ABORTED"))
        checks.choice("code", code, *errors)
        self._inject(
            at, lambda rpc: rpc.fail(code, message or "Injected fault"), times=times, label=code
        )

    def drop_connection(self, at: str = "any", *, times: int | None = 1) -> None:
        """Let an RPC through, and cut every client's connection before the reply."""

        def action(rpc: Rpc) -> Iterable[bytes]:
            _discard_replies(rpc)
            self._relay.cut()
            rpc.wait()
            return ()

        self._inject(at, action, times=times, label="drop_connection")

    def clear(self) -> None:
        """End every fault asked for so far."""
        with self._lock:
            for fault in self._faults:
                fault.cleared = True

    def assert_all_fired(self) -> None:
        """Raise `AssertionError` if a fault fired less often than was asked for."""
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
        when: Callable[[Rpc], bool] = lambda _: True,
        label: str = "fault",
    ) -> None:
        checks.choice("at", at, *PLACES)
        if times is not None:
            checks.count("times", times, minimum=1)
        with self._lock:
            self._faults.append(_Fault(label, at, action, times, when))

    def _handle(self, path: str, payload: bytes, context: Any) -> Iterator[bytes]:
        rpc = Rpc(path, payload, context, self._upstream)
        with self._lock:
            self._log.append(rpc)
            if fault := next((fault for fault in self._faults if fault.takes(rpc)), None):
                fault.fired += 1
        if fault is None and rpc.fate == "aborted" and rpc.method != "Rollback":
            rpc.fail("ABORTED", _ABORTED)  # The emulator knows it only as rolled back.
        yield from fault.action(rpc) if fault else rpc.forward()


class _EveryMethod(grpc.GenericRpcHandler):
    """On the wire, a unary reply is a stream of one message."""

    def __init__(self, handle: Callable[[str, bytes, Any], Iterator[bytes]]) -> None:
        self._handle = handle

    def service(self, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        return grpc.unary_stream_rpc_method_handler(
            lambda payload, context: self._handle(path, payload, context)
        )


def _discard_replies(rpc: Rpc) -> None:
    with suppress(Exception):  # The emulator's refusal is lost like any other reply.
        list(rpc.forward())


def _optional_seconds(field: str, value: object) -> float | None:
    return None if value is None else checks.seconds(field, value, allow_zero=True)
