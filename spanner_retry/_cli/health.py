"""The relay's `--health-address`."""

import argparse
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from .common import Refusal


def address(text: str) -> tuple[str, int]:
    """With no host, it listens on every interface."""
    host, _, port = text.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form HOST:PORT")
    return host.strip("[]"), int(port)


@contextmanager
def serving(where: tuple[str, int] | None, is_healthy: Callable[[], bool]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            self.send_response(200 if is_healthy() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):  # `HTTPServer` would look up its own name in DNS.
        address_family = socket.AF_INET6 if where and ":" in where[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    if where is None:
        yield
        return
    try:
        server = Server(where, Handler)
    except OSError as error:
        problem = f"could not listen on {where[0]}:{where[1]}: {error.strerror}"
        raise Refusal(f"{problem}. Give another --health-address.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
