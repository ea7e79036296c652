"""`spanner-retry relay`."""

import argparse
import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from ..._cli.common import Databases, Refusal, add_command, add_names, stay_local_on_the_emulator
from .. import Relay
from .. import _registry as registry

_SIGNALS = signal.SIGTERM, signal.SIGINT
_SETTINGS = "concurrency", "poll_interval", "names", "shutdown_timeout"  # Those of a `Relay`.
_replaced: dict[signal.Signals, Any] = {}  # The signal handlers that ours have replaced.
_before_fork = threading.local()


def add_to(commands: Any, databases: Databases) -> None:
    """Add the `relay` command to a parser's commands."""
    about = "deliver the messages of durable hooks, until SIGTERM or Ctrl-C"
    command = add_command(commands, databases, "relay", about, _run, "read the outbox of")
    add, is_required = command.add_argument, not databases.hooks_are_imported
    about = "a module that defines durable hooks; may be repeated"
    several: Any = {"action": "extend", "nargs": "+", "dest": "modules", "default": []}
    add("--import", metavar="MODULE", required=is_required, help=about, **several)
    add("--drain", action="store_true", help="deliver what is due, and exit")
    add("--concurrency", type=int, default=8, metavar="N", help="8 by default")
    add("--poll-interval", type=float, default=1.0, metavar="SECONDS", help="1 by default")
    add_names(command)
    about = "how long to wait for running hooks after SIGTERM; by default, until they end"
    add("--shutdown-timeout", type=float, metavar="SECONDS", help=about)
    about = "answer HTTP requests there with 200 while the relay is healthy, or else 503"
    add("--health-address", type=address, metavar="HOST:PORT", help=about)


def _run(given: argparse.Namespace) -> None:
    """Run the command, and put the signal handlers back afterwards."""
    # Nothing is held yet, so a signal may end the process at once.
    _replaced.update({each: signal.signal(each, lambda *_: sys.exit(0)) for each in _SIGNALS})
    try:
        _relay(given)
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _hold_signals() -> None:
    _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced)


def _release_signals(*, in_child: bool) -> None:
    if in_child:
        _restore_handlers()
    signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


# A hook's child process must die of SIGTERM, as `multiprocessing.Pool` expects. One that arrives
# before the child has its handlers back is held until then.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals,
        after_in_parent=lambda: _release_signals(in_child=False),
        after_in_child=lambda: _release_signals(in_child=True),
    )


def _relay(given: argparse.Namespace) -> None:
    """Import the hooks, and then relay until a signal, or drain."""
    stay_local_on_the_emulator()
    _import_hooks(" ".join(given.modules).replace(",", " ").split())
    # This does nothing if one of the imported modules has configured logging.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    database = given.databases.open(given.database, given.database_role)
    try:
        relay = Relay(database, **{name: getattr(given, name) for name in _SETTINGS})
    except ValueError as error:
        raise Refusal(f"{error}.") from None
    _stop_on_a_signal(relay)
    where = given.health_address
    with serving(where, lambda: relay.is_healthy) if where else nullcontext():
        if given.drain:
            print(f"Delivered {relay.drain()} message(s).")
        else:
            names = ", ".join(sorted(registry.by_name.keys() & (given.names or registry.by_name)))
            if names:
                print(f"Relaying {names}.", file=sys.stderr, flush=True)
            relay.run()


def _import_hooks(modules: list[str]) -> None:
    """Import the modules that define the hooks. A path to a file will do as a name."""
    sys.path.insert(0, os.getcwd())  # Modules are found as they are under `python -m`.
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        _set_up_django()
    for typed in modules:
        name = os.path.normpath(typed).removesuffix(".py").replace(os.sep, ".")
        try:
            importlib.import_module(name)
        except Exception as error:
            raise Refusal(
                f"could not import {typed}: {type(error).__name__}: {error}. Name a module that "
                "can be imported from this folder, as in --import myapp.hooks."
            ) from None
    if not registry.by_name:
        raise Refusal(
            f"there is no @durable function in {', '.join(modules) or 'the project'}. "
            "Give --import the module that defines your hooks."
        )


def _set_up_django() -> None:
    """Load Django's apps, which hooks need before they can import models."""
    try:
        if not importlib.import_module("django.apps").apps.ready:
            importlib.import_module("django").setup()
    except Exception as error:
        raise Refusal(
            f"could not set up Django: {type(error).__name__}: {error}. Correct "
            "DJANGO_SETTINGS_MODULE, or unset it if the hooks do not use Django."
        ) from None


def _stop_on_a_signal(relay: Relay) -> None:
    """Have SIGTERM and Ctrl-C stop the relay gracefully."""

    def stop(*_: object) -> None:
        for number in _SIGNALS:  # A second signal ends the process at once.
            signal.signal(number, signal.SIG_DFL)
        relay.stop()

    for number in _SIGNALS:
        signal.signal(number, stop)


# The relay's `--health-address`.


def address(text: str) -> tuple[str, int]:
    """Parse HOST:PORT. With no host, the server listens on every interface."""
    host, _, port = text.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form HOST:PORT")
    return host.strip("[]"), int(port)


@contextmanager
def serving(where: tuple[str, int], is_healthy: Callable[[], bool]) -> Iterator[None]:
    """Answer health checks on the address `where`, for the length of a block."""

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
        address_family = socket.AF_INET6 if ":" in where[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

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
