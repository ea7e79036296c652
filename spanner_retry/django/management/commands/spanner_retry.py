"""`manage.py spanner_retry`: the `relay` and `outbox` commands, on a database of the project."""

import argparse
import contextlib
import sys
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError
from django.db import DEFAULT_DB_ALIAS, connections
from django.urls import get_resolver

from ...._api import databases
from ...._cli.common import Databases, OnlyOnce, Refusal, run_command
from ...._core.runtime.drivers import THREADED
from ....outbox import _commands as outbox
from ....outbox._relay import command as relay


class _Aliases(Databases):
    """Names a database by its alias in the project's settings."""

    hooks_are_imported = True

    def add_arguments(self, command: argparse.ArgumentParser, *, required: bool) -> None:
        about = f'the alias of a Spanner database; "{DEFAULT_DB_ALIAS}" by default'
        alias: Any = {"type": str.strip, "choices": [*connections], "default": DEFAULT_DB_ALIAS}
        command.add_argument("--database", action=OnlyOnce, help=about, **alias)
        for name in "--settings", "--pythonpath":  # Django reads these at any position.
            command.add_argument(name, help=argparse.SUPPRESS)

    def open(self, name: str, role: str | None) -> Any:
        connection = connections[name]
        database = databases.resolve(connection, THREADED)[0]
        if role:
            return connection.instance.database(database.database_id, database_role=role)
        return database


class Command(BaseCommand):  # type: ignore[misc]
    help = "Deliver the messages of durable hooks, or look at them and retry or discard them."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        commands = parser.add_subparsers(dest="command", required=True)
        for command in relay, outbox:
            command.add_to(commands, _Aliases())

    def handle(self, **options: Any) -> None:
        if options["command"] == "relay" and getattr(settings, "ROOT_URLCONF", None):
            _ = get_resolver().url_patterns  # Imports the views, and so the hooks that they queue.
        try:
            with contextlib.redirect_stdout(options.get("stdout") or sys.stdout):
                run_command(argparse.Namespace(**options))
        except Refusal as refusal:
            raise CommandError(refusal) from None
