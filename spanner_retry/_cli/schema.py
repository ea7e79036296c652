"""`spanner-retry schema`: print the DDL of our tables, or add what a database lacks of them."""

import argparse
from typing import Any

from .. import schema
from .._core.client.own_rows import DIALECT_QUERY
from .._core.runtime.callables import printable
from .._stored.tables import DIALECTS, additions_for
from .common import Databases, Refusal, add_command, open_client, open_database

_TIMEOUT = 30
_SCHEMA_TIMEOUT = 1800


def add_to(commands: Any, databases: Databases) -> None:
    about = "print, or apply, the tables for settled commits, idempotency keys and durable hooks"
    purpose = "create the tables in"
    command = add_command(commands, databases, "schema", about, _run, purpose)
    add, about = command.add_argument, "googlesql by default; --apply uses the database's own"
    add("--dialect", type=lambda text: text.strip().lower(), choices=list(DIALECTS), help=about)
    add("--apply", action="store_true", help="add whatever --database lacks of them")


def _run(given: argparse.Namespace) -> None:
    if given.apply != (given.database is not None):
        given.usage_error("--apply and --database go together")
    if given.apply:
        _apply(given.database, given.database_role, given.dialect)
    else:
        print(*(f"{each};" for each in schema.ddl(given.dialect or "googlesql")), sep="\n\n")


def _apply(name: str, role: str | None, expected_dialect: str | None) -> None:
    """Add whatever the database lacks of our tables, in its own dialect."""
    client = open_client(name)
    admin = client.database_admin_api
    found = admin.get_database(name=name, retry=None, timeout=_TIMEOUT).database_dialect.name
    database = open_database(name, role, client)
    if found == "DATABASE_DIALECT_UNSPECIFIED":  # The emulator leaves it out.
        with database.snapshot() as snapshot:
            [[found]] = snapshot.execute_sql(DIALECT_QUERY, timeout=_TIMEOUT)
    dialect: Any = "postgresql" if found == "POSTGRESQL" else "googlesql"
    if expected_dialect not in (None, dialect):
        raise Refusal(f"this is a {dialect} database. Leave out --dialect.")
    additions = additions_for(database, schema.TABLES, DIALECTS[dialect])
    if additions:
        statements = [each.statement for each in additions]
        update = admin.update_database_ddl(database=name, statements=statements, timeout=_TIMEOUT)
        update.result(_SCHEMA_TIMEOUT)
    print(*[f"Added {each.what}." for each in additions] or ["Nothing was missing."], sep="\n")
    print(f"The tables are in place in {printable(name)} ({dialect}).")
