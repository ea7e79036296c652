"""The tables for settled commits, idempotency keys and durable hooks. No call creates them."""

from ._api.ddl import DIALECTS, Dialect, statements_to_create
from ._runtime import checks

__all__ = ["ddl"]


def ddl(dialect: Dialect = "googlesql") -> list[str]:
    """The statements that create the tables, for `update_ddl`. They are safe to apply twice."""
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *DIALECTS)
    return statements_to_create(DIALECTS[name])
