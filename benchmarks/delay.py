"""A TCP proxy that delays all data in both directions, in a process of its own."""

import contextlib
import queue
import socket
import subprocess
import sys
import threading
import time


@contextlib.contextmanager
def delayed(host, seconds):
    """Yields the host that leads to `host`."""
    command = [sys.executable, __file__, host.rpartition(":")[2], str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            yield f"127.0.0.1:{int(proxy.stdout.readline())}"
        finally:
            proxy.terminate()


def pump(source, sink, seconds):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    under_way = queue.SimpleQueue()

    def receive():
        while data := source.recv(1 << 16):
            under_way.put((time.monotonic() + seconds, data))

    def send():
        for due, data in iter(under_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)

    for work in receive, send:
        threading.Thread(target=work, daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        pump(client, server, float(sys.argv[2]))
        pump(server, client, float(sys.argv[2]))
