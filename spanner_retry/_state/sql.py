"""What can be told of a statement from its text, without a grammar of SQL."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

_FIRST_WORD = re.compile(
    r"(?:[\s(]|(?:--|\#)[^\n]*+|/\*.*?\*/|@\s*\{[^}]*+\})*+"  # space, comments and hints
    r"(\w*)",
    re.DOTALL,
)
_TOKEN = re.compile(
    r"(?:--|\#)[^\n]*+|/\*.*?\*/|@\s*\{[^}]*+\}"  # comments and hints
    r"""|(?P<kept>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*+`|[@$]?\w+|[<>!]=|\S)""",
    re.DOTALL,
)
_BEFORE_THE_TABLE = {"or", "ignore", "update", "into", "from", "only"}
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


class Dml(NamedTuple):
    """What the text of a statement of DML says for certain. Names are in lower case."""

    verb: str
    table: str
    assigned: frozenset[str]  # The columns that an UPDATE may set.
    equalities: dict[str, set[str]]  # Each row that it changes has one of these in that column.


def may_read(query: str, table: str, columns: set[str]) -> bool:
    """Whether a query may read one of those columns of that table. Errs towards yes."""
    tokens = _tokens(query)
    has_a_star = any(
        token == "*" and before in ("select", "distinct", "struct", "all", ",", ".")
        for before, token in itertools.pairwise(tokens)
    )
    return table.rpartition(".")[2] in tokens and (has_a_star or not columns.isdisjoint(tokens))


def parse_dml(text: str, params: Mapping[str, object]) -> Dml:
    """Read which table a statement changes, which columns, and the rows if it names them."""
    tokens = _tokens(text)
    verb = first_word(text)
    after_the_verb = tokens[tokens.index(verb) + 1 :] if verb in tokens else []
    rest = list(itertools.dropwhile(_BEFORE_THE_TABLE.__contains__, after_the_verb))
    table = "".join(rest[:3] if rest[1:2] == ["."] else rest[:1]).removeprefix("public.")
    assigned = frozenset(name for name, then in itertools.pairwise(tokens) if then == "=")
    # An INSERT's WHERE is about other rows, and so is that of a subquery.
    if verb == "insert" or "where" not in tokens or "select" in tokens:
        return Dml(verb, table, assigned, {})
    where = tokens.index("where")
    assigned = frozenset(name for name, then in itertools.pairwise(tokens[:where]) if then == "=")
    return Dml(verb, table, assigned, _equalities(tokens[where + 1 :], params))


def _equalities(condition: list[str], params: Mapping[str, object]) -> dict[str, set[str]]:
    """The terms `column = value` and `column IN (values)` of a chain of ANDs."""
    if not {"or", "not", "case", "between"}.isdisjoint(condition):
        return {}
    until_its_end = itertools.takewhile(lambda t: t not in ("then", "returning", ";"), condition)
    found: dict[str, set[str]] = {}
    for is_and, group in itertools.groupby(until_its_end, "and".__eq__):
        term = [] if is_and else [token for token in group if token not in ("(", ")", "unnest")]
        if term[1:2] == ["."]:  # The name of the table, or its alias.
            del term[:2]
        if len(term) < 3 or term[1] not in ("=", "in") or set(term[3::2]) - {","}:
            continue
        values = [value for token in term[2::2] for value in _values_of(token, params)]
        if all(type(value) in (str, int) for value in values):
            found[term[0]] = set(map(str, values))
    return found


def _values_of(token: str, params: Mapping[str, object]) -> list[object]:
    """What a literal or a parameter stands for. `None` is anything else."""
    if token[0] in "@$":
        value = params.get(token[1:] if token[0] == "@" else f"p{token[1:]}")
        return list(value) if isinstance(value, list | tuple) else [value]
    if token[0] == "'" and "\\" not in token:
        return [token[1:-1]]
    return [int(token) if token.isdecimal() else None]


@functools.lru_cache(maxsize=256)
def _tokens(sql: str) -> list[str]:
    """Without comments and hints. Names lose their quotes and their capitals."""
    tokens = [match["kept"] for match in _TOKEN.finditer(sql) if match["kept"]]
    return [token if token[0] in "'@" else token.strip('`"').lower() or "?" for token in tokens]
