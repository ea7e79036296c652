"""Telling kinds of statement apart, by their first word."""

import re

_FIRST_WORD = re.compile(
    r"(?:[\s(]|(?:--|\#)[^\n]*+|/\*.*?\*/|@\s*\{[^}]*+\})*+"  # space, comments and hints
    r"(\w*)",
    re.DOTALL,
)
_QUERIES = {"select", "with", "from", "graph", "show", "table", "values"}
_LOCKING = re.compile(r"\bfor\s+update\b", re.IGNORECASE)


def first_word(sql: object) -> str:
    match = isinstance(sql, str) and _FIRST_WORD.match(sql)
    return match[1].lower() if match else ""


def may_write(sql: object) -> bool:
    """Errs towards yes, which is the careful answer wherever this is asked."""
    return first_word(sql) not in _QUERIES


def is_dml(sql: object) -> bool:
    """Errs towards no. It also knows the words of other databases."""
    return first_word(sql) in ("insert", "update", "delete", "merge", "replace")


def has_effect(sql: object) -> bool:
    """Whether the statement matters even if no one reads its rows."""
    return may_write(sql) or bool(_LOCKING.search(str(sql)))
