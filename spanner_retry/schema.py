"""The tables for settled commits, idempotency keys and durable hooks. No call creates them."""

from ._once.keys import KEYS
from ._once.settling import COMMITS
from ._outbox.rows import FLOORS, LINES, OUTBOX, PLACES
from ._runtime import checks
from ._storage.tables import DIALECTS, Dialect, statements_to_create

__all__ = ["ddl"]

TABLES = COMMITS, KEYS, OUTBOX, FLOORS, LINES, PLACES  # No order key works until the last exists.


def ddl(dialect: Dialect = "googlesql") -> list[str]:
    """The statements that create the tables, for `update_ddl`. They are safe to apply twice."""
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *DIALECTS)
    return statements_to_create(TABLES, DIALECTS[name])
