"""The tables for settled commits, idempotency keys and durable hooks. No call creates them."""

from ._core.runtime import checks
from ._stored.tables import DIALECTS, Dialect, statements_to_create
from .idempotency._keys import KEYS
from .idempotency._settling import COMMITS
from .outbox._rows import FLOORS, LINES, OUTBOX, PLACES

__all__ = ["ddl"]

TABLES = COMMITS, KEYS, OUTBOX, FLOORS, LINES, PLACES  # No order key works until the last exists.


def ddl(dialect: Dialect = "googlesql") -> list[str]:
    """The statements that create the tables, for `update_ddl`. They are safe to apply twice."""
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *DIALECTS)
    return statements_to_create(TABLES, DIALECTS[name])
