"""Stopping DML through any engine that is not Spanner's. Importing this module starts the check.

A driver that is written in C, as SQLite's is, can be seen only from above.
"""

from typing import Any

from sqlalchemy import Engine, event

from .._core.guard.watch import Effect, check, watched
from .._core.state import sql as statements


@event.listens_for(Engine, "before_cursor_execute")
def check_statement(
    connection: Any, _cursor: Any, sql: str, _parameters: Any, context: Any, _many: bool
) -> None:
    """Report a statement to the guard, if it writes to a database other than Spanner."""
    dialect = connection.dialect.name
    if watched.get() is None or dialect.startswith("spanner"):
        return
    if statements.is_dml(sql) or getattr(context, "is_crud", False):
        check(Effect(f"a write through a second SQLAlchemy engine ({dialect})"), "sqlalchemy")
