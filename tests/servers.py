"""Loopback servers for the guard to protect. Each counts what reaches it."""

import contextlib
import http.server
import os
import shutil
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from .harness import ROOT


class Http(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append((self.path, body))
        reply = self.server.reply
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class Smtp(socketserver.StreamRequestHandler):
    """Says 250 to every line, which also makes it a raw socket's peer."""

    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            self.server.received.append(line)
            self.wfile.write(b"250 ok\r\n")


class Redis(socketserver.StreamRequestHandler):
    """Says OK to every command."""

    def handle(self):
        for line in self.rfile:
            if line.startswith(b"*"):
                self.wfile.write(b"+OK\r\n")


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *_):
        pass  # A client that the guard stopped hangs up early.


@contextlib.contextmanager
def serve(handler, tls=None, reply=b""):
    with _Server(("127.0.0.1", 0), handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.received, server.reply = [], reply
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def real_redis():
    """Yields its URL."""
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/redis/bin")])
    if not (program := shutil.which("redis-server", path=path)):
        (pytest.fail if os.getenv("CI") else pytest.skip)("redis-server is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()


class Grpc(grpc.GenericRpcHandler):
    """Answers any unary call with `reply`."""

    def __init__(self, reply=b"", credentials=None):
        self.received, self._reply, self._credentials = [], reply, credentials

    def service(self, details):
        def handle(request, _):
            self.received.append((details.method, request))
            return self._reply

        return grpc.unary_unary_rpc_method_handler(handle)

    def __enter__(self):
        self._server = grpc.server(ThreadPoolExecutor(2), [self])
        if self._credentials is None:
            port = self._server.add_insecure_port("127.0.0.1:0")
        else:
            port = self._server.add_secure_port("127.0.0.1:0", self._credentials)
        self.host = f"127.0.0.1:{port}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
