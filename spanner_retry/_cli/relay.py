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
from .common import Databases, Refusal, add_command, stay_local_on_the_emulator

_SIGNALS = signal.SIGTERM, signal.SIGINT


def add_to(commands: Any, databases: Databases) -> None:
    about = "deliver the messages of durable hooks, until SIGTERM or Ctrl-C"
    command = add_command(commands, databases, "relay", about, _run, "read the outbox of")
    command.add_argument(
        "--import",
        dest="modules",
        action="extend",
        nargs="+",
        required=not databases.hooks_are_imported,
        default=[],
        metavar="MODULE",
        help="a module that defines durable hooks; may be repeated",
    )
    command.add_argument("--drain", action="store_true", help="deliver what is due, and exit")
    command.add_argument("--concurrency", type=int, default=8, metavar="N", help="8 by default")
    command.add_argument(
        "--poll-interval", type=float, default=1.0, metavar="SECONDS", help="1 by default"
    )


def _run(given: argparse.Namespace) -> None:
    # Nothing is held yet, so a signal may end the process at once.
    handlers = {number: signal.signal(number, lambda *_: sys.exit(0)) for number in _SIGNALS}
    try:
        _relay(given)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _relay(given: argparse.Namespace) -> None:
    stay_local_on_the_emulator()
    _import_hooks(" ".join(given.modules).replace(",", " ").split())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")  # Unless a module has.
    database = given.databases.open(given.database)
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
    try:
        import django
        from django.apps import apps

        if not apps.ready:
            django.setup()
    except Exception as error:
        raise Refusal(
            f"could not set up Django: {type(error).__name__}: {error}. Correct "
            "DJANGO_SETTINGS_MODULE, or unset it if the hooks do not use Django."
        ) from None


def _stop_on_a_signal(relay: Relay) -> None:
    def stop(*_: object) -> None:
        for number in _SIGNALS:  # A second one ends the process at once.
            signal.signal(number, signal.SIG_DFL)
        relay.stop()

    for number in _SIGNALS:
        signal.signal(number, stop)
