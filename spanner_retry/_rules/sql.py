"""Telling a query from DML, by its first word."""

import re

_QUERY = re.compile(
    r"(?:[\s(]|(?:--|\#)[^\n]*+|/\*.*?\*/|@\s*\{[^}]*+\})*+"  # space, comments and hints
    r"(?:select|with|from|graph|show|table|values)\b",
    re.IGNORECASE | re.DOTALL,
)
_LOCKING = re.compile(r"\bfor\s+update\b", re.IGNORECASE)


def may_write(sql: object) -> bool:
    """Errs towards yes, which is the careful answer wherever this is asked."""
    return not (isinstance(sql, str) and _QUERY.match(sql))


def has_effect(sql: object) -> bool:
    """Whether the statement matters even if no one reads its rows."""
    return may_write(sql) or bool(_LOCKING.search(str(sql)))
