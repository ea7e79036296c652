"""`spanner-retry relay`."""

import argparse
import importlib
import logging
import os
import signal
import sys
from typing import Any

from .._outbox import registry
from ..outbox import Relay
from .common import Refusal, add_command, open_database, stay_local_on_the_emulator

_SIGNALS = signal.SIGTERM, signal.SIGINT


def add_to(commands: Any) -> None:
    about = "deliver the messages of durable hooks, until SIGTERM or Ctrl-C"
    command = add_command(commands, "relay", about, _run, "read the outbox of")
    command.add_argument(
        "--import",
        dest="modules",
        action="extend",
        nargs="+",
        required=True,
        metavar="MODULE",
        help="a module that defines durable hooks; may be repeated",
    )
    command.add_argument("--drain", action="store_true", help="deliver what is due, and exit")
    command.add_argument("--concurrency", type=int, default=8, metavar="N", help="8 by default")
    command.add_argument(
        "--poll-interval", type=float, default=1.0, metavar="SECONDS", help="1 by default"
    )


def _run(given: argparse.Namespace) -> None:
    for number in _SIGNALS:  # Nothing is held yet.
        signal.signal(number, lambda *_: sys.exit(0))
    stay_local_on_the_emulator()
    _import_hooks(" ".join(given.modules).replace(",", " ").split())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")  # Unless a module has.
    database = open_database(given.database)
    try:
        relay = Relay(database, concurrency=given.concurrency, poll_interval=given.poll_interval)
    except ValueError as error:
        raise Refusal(f"{error}.") from None
    _stop_on_a_signal(relay)
    if given.drain:
        print(f"Delivered {relay.drain()} message(s).")
    else:
        print(f"Relaying {', '.join(sorted(registry.by_name))}.", file=sys.stderr, flush=True)
        relay.run()


def _import_hooks(modules: list[str]) -> None:
    sys.path.insert(0, os.getcwd())  # As under `python -m`.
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
            f"there is no @durable function in {', '.join(modules)}. "
            "Give --import the module that defines your hooks."
        )


def _stop_on_a_signal(relay: Relay) -> None:
    def stop(*_: object) -> None:
        for number in _SIGNALS:  # A second one ends the process at once.
            signal.signal(number, signal.SIG_DFL)
        relay.stop()

    for number in _SIGNALS:
        signal.signal(number, stop)
