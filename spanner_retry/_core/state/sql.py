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
    match = isinstance(sql, str) and _FIRST_WORD.match(sql)
    return match[1].lower() if match else ""


def may_write(sql: object) -> bool:
    """Tell whether it may be more than a query. It errs towards yes, the careful answer."""
    return first_word(sql) not in _QUERIES


def is_dml(sql: object) -> bool:
    """Tell whether it is surely DML, of Spanner or of another database. It errs towards no."""
    return first_word(sql) in ("insert", "update", "delete", "merge", "replace")


def has_effect(sql: object) -> bool:
    """Whether the statement matters even if no one reads its rows."""
    return may_write(sql) or bool(_LOCKING.search(str(sql)))
