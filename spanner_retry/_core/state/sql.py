"""What can be told of a statement from its text, without a grammar of SQL."""

import re

_FIRST_WORD = re.compile(
    r"(?:[\s(]|(?:--|\#)[^\n]*+|/\*.*?\*/|@\s*\{[^}]*+\})*+"  # space, comments and hints
    r"(\w*)",
    re.DOTALL,
)
_QUERIES = {"select", "with", "from", "graph", "show", "table", "values"}
_LOCKING = re.compile(r"\bfor\s+update\b", re.IGNORECASE)


def first_word(sql: object) -> str:
    """Return a statement's first keyword in lower case, skipping comments and hints."""
    match = isinstance(sql, str) and _FIRST_WORD.match(sql)
    return match[1].lower() if match else ""


def may_write(sql: object) -> bool:
    """Return whether a statement may be more than a query. In doubt, the answer is yes."""
    return first_word(sql) not in _QUERIES


def is_dml(sql: object) -> bool:
    """Return whether a statement is surely DML, of any database. In doubt, the answer is no."""
    return first_word(sql) in ("insert", "update", "delete", "merge", "replace")


def has_effect(sql: object) -> bool:
    """Return whether a statement writes or locks, and so matters even if no one reads its rows."""
    return may_write(sql) or bool(_LOCKING.search(str(sql)))
