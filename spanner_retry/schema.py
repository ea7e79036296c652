"""The tables for settled commits, idempotency keys and durable hooks. No call creates them."""

from ._core.runtime import checks
from ._stored.tables import DIALECTS, Dialect, statements_to_create
from .idempotency._keys import KEYS
from .idempotency._settling import COMMITS
from .outbox._rows import FLOORS, LINES, OUTBOX, PLACES

__all__ = ["ddl"]

TABLES = COMMITS, KEYS, OUTBOX, FLOORS, LINES, PLACES  # No order key works until the last exists.


def ddl(dialect: Dialect = "googlesql") -> list[str]:
    """Return the statements that create our tables and indexes. They are safe to apply twice.

    Args:
        dialect: The database's dialect, "googlesql" or "postgresql".

    Raises:
        ValueError: The dialect is neither of the two.

    Example:
        database.update_ddl(schema.ddl()).result()
    """
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *DIALECTS)
    return statements_to_create(TABLES, DIALECTS[name])
