"""What the commands share: naming a database, opening it, and saying why that failed."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any

from .._core.client.classes import skip_region_lookup
from .._core.runtime.callables import printable
from ..errors import CommitOutcomeUnknown, RetriesExhausted, TransactionUsageError
from ..outbox._store import FAILURES

_DATABASE = re.compile(
    r"(?://spanner\.googleapis\.com)?/?(projects/[^/\s]+/instances/[^/\s]+/databases/[^/\s]+)/?"
)
CHECK_THE_CONNECTION = "Check the name, your credentials and the connection, and run this again."
_Run = Callable[[argparse.Namespace], None]
_FORM = "projects/P/instances/I/databases/D"


class Refusal(Exception):
    """Ends the command with a failure. Its message is printed as one line."""


class OnlyOnce(argparse.Action):
    """Stores an option's value, and refuses a second value that would silently replace it."""

    def __call__(self, parser: Any, given: Any, value: Any, option: str | None = None) -> None:
        if vars(given).setdefault(f"{self.dest}_was_given", False):
            parser.error(f"{option} can be given only once. Run one command for each.")
        vars(given).update({self.dest: value, f"{self.dest}_was_given": True})


class Databases:
    """How a command line names a database. Django's `manage.py` has a way of its own."""

    hooks_are_imported = False  # Whether a relay can do without `--import`.

    def add_arguments(self, command: argparse.ArgumentParser, *, required: bool) -> None:
        add = command.add_argument
        add("--database", action=OnlyOnce, type=_database, metavar=_FORM, required=required)

    def open(self, name: str, role: str | None) -> Any:
        return open_database(name, role)


def run_command(given: argparse.Namespace) -> None:
    """Run the chosen command. If it fails, raise a `Refusal` that is fit to print."""
    try:
        given.run(given)
    except Refusal as refusal:
        raise Refusal(printable(str(refusal))) from None
    except (*FAILURES, TimeoutError) as error:
        problem = f"could not {given.purpose} {given.database}: {_reason_for(error)}"
        raise Refusal(printable(problem)) from None


def add_command(
    commands: Any, databases: Databases, name: str, about: str, run: _Run, purpose: str
) -> argparse.ArgumentParser:
    """Add a subcommand, with the arguments that name a database.

    `purpose` completes the sentence "could not ... DATABASE". Only `schema` can do without one.
    """
    command: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about)
    databases.add_arguments(command, required=name != "schema")
    add, about = command.add_argument, "the role to act as, under fine-grained access control"
    add("--database-role", action=OnlyOnce, type=str.strip, metavar="ROLE", help=about)
    command.set_defaults(run=run, purpose=purpose, usage_error=command.error, databases=databases)
    return command


def add_names(command: argparse.ArgumentParser) -> None:
    about = "only the messages with this durable name; may be repeated"
    command.add_argument("--name", dest="names", action="append", type=str.strip, help=about)


def stay_local_on_the_emulator() -> None:
    if os.environ.get("SPANNER_EMULATOR_HOST"):
        skip_region_lookup()


def open_client(name: str) -> Any:
    from google.cloud.spanner_v1 import Client

    stay_local_on_the_emulator()
    return Client(name.split("/")[1], disable_builtin_metrics=True)


def open_database(name: str, role: str | None = None, client: Any = None) -> Any:
    _, instance_id, database_id = name.split("/")[1::2]
    instance = (client or open_client(name)).instance(instance_id)
    return instance.database(database_id, database_role=role or None)


def _reason_for(error: BaseException) -> str:
    if isinstance(error, TransactionUsageError):
        return str(error)
    if isinstance(error, CommitOutcomeUnknown):
        return "the change got no answer, and may have been made. It is safe to run this again."
    return f"{cause_of(error)}. {CHECK_THE_CONNECTION}"


def cause_of(error: BaseException) -> str:
    """Return the server's message behind an error, without its request id."""
    if isinstance(error, RetriesExhausted):
        error = error.__cause__ or TimeoutError("it did not answer in time")
    return str(getattr(error, "message", error)).partition(", request_id = ")[0].rstrip(".")


def _database(text: str) -> str:
    match = _DATABASE.fullmatch(text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {_FORM}")
    return match[1]
