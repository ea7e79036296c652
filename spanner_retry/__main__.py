"""The `spanner-retry` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from . import _client, schema
from ._runtime.callables import printable

_DATABASE = re.compile(
    r"(?://spanner\.googleapis\.com)?/?(projects/[^/\s]+/instances/[^/\s]+/databases/[^/\s]+)/?"
)
_DIALECT = (
    "SELECT option_value FROM information_schema.database_options "
    "WHERE option_name = 'database_dialect'"
)
_TIMEOUT = 30
_SCHEMA_TIMEOUT = 1800


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="spanner-retry")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "print, or apply, the tables for settled commits and idempotency keys"
    command = commands.add_parser("schema", help=about, description=about)
    command.add_argument(
        "--dialect",
        type=lambda text: text.strip().lower(),
        choices=["googlesql", "postgresql"],
        help="googlesql by default; --apply uses the database's own",
    )
    command.add_argument("--apply", action="store_true", help="create the tables in --database")
    command.add_argument("--database", type=_database, metavar="projects/P/instances/I/databases/D")
    given = parser.parse_args(arguments)
    if given.apply != (given.database is not None):
        command.error("--apply and --database go together")
    if not given.apply:
        print(*(f"{each};" for each in schema.ddl(given.dialect or "googlesql")), sep="\n\n")
        return
    try:
        _apply(given.database, given.dialect)
    except (GoogleAPIError, GoogleAuthError, TimeoutError) as error:
        reason = printable(str(getattr(error, "message", error)))
        sys.exit(
            f"spanner-retry: could not create the tables in {printable(given.database)}: "
            f"{reason}. Check the name, your credentials and the connection, and run this again."
        )


def _database(text: str) -> str:
    if (match := _DATABASE.fullmatch(text.strip())) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form projects/P/instances/I/databases/D"
        )
    return match[1]


def _apply(name: str, expected_dialect: str | None) -> None:
    from google.cloud.spanner_v1 import Client

    _client.skip_region_lookup()
    project, instance_id, database_id = name.split("/")[1::2]
    client = Client(project, disable_builtin_metrics=True)
    admin = client.database_admin_api
    found = admin.get_database(name=name, retry=None, timeout=_TIMEOUT).database_dialect.name
    if found == "DATABASE_DIALECT_UNSPECIFIED":  # The emulator leaves it out.
        with client.instance(instance_id).database(database_id).snapshot() as snapshot:
            [[found]] = snapshot.execute_sql(_DIALECT, timeout=_TIMEOUT)
    dialect: Any = "postgresql" if found == "POSTGRESQL" else "googlesql"
    if expected_dialect not in (None, dialect):
        sys.exit(f"spanner-retry: this is a {dialect} database. Leave out --dialect.")
    update = admin.update_database_ddl(
        database=name, statements=schema.ddl(dialect), timeout=_TIMEOUT
    )
    update.result(_SCHEMA_TIMEOUT)
    print(f"The tables are in place in {printable(name)} ({dialect}).")


if __name__ == "__main__":
    main()
