"""Which rows a request reads or writes, as far as its text and its values show.

We know no schema, so a row is known only by the values that pick it out. Anything but a plain
look-up in one table is left unexplained, and so is never marked.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_MOST_VALUES = 256  # Of one list, such as the rows of a mutation. The rest are not looked at.
_LONGEST_SQL = 20_000
_GOOGLE_SQL, _POSTGRESQL = (
    "@{LOCK_SCANNED_RANGES=exclusive} ",
    "/*@ lock_scanned_ranges=exclusive */ ",
)
_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*+|/\*(?!@).*?(?:\*/|$))
    | (?P<value>[@$]\w+|\d+\b|'[^'\\]*+')
    | (?P<name>(?:(?:\w+|`\w+`|"[^"\\]*+")\.?)++)
    | (?P<other>\S)""",
    re.VERBOSE | re.DOTALL,
)
# A second query, or a kind of comment or string that `_TOKEN` might misread.
_UNSURE = re.compile(r"\bselect\b.*\bselect\b|#|\$\w*\$|\r(?!\n)", re.IGNORECASE | re.DOTALL)
_KEYWORDS = {"select", "from", "where", "and", "in", "unnest", "as", "limit", "for", "order", "by"}
_KEYWORDS |= {"update", "set", "delete"}
# These match a statement's outline, in which each name is N and each value is V.
_CONDITION = r"(?:\( )*N (?:= [VN]|in (?:unnest )?\( V(?: , V)* \))(?: \))*"
_WHERE = rf"where (?P<conditions>{_CONDITION}(?: and {_CONDITION})*)"
_TABLE = r"(?P<table>N)(?: (?:as )?N)?"
_QUERY = re.compile(
    rf"select (?:(?!select|from|@)\S+ )+from {_TABLE} {_WHERE}(?: order by[ N,]+?)?(?: limit V)?"
)
_DML = re.compile(rf"(?:update|delete(?: from)?) {_TABLE} (?:set (?:(?!where)\S+ )+)?{_WHERE}.*")


class Rows(NamedTuple):
    table: str  # In lower case.
    values: list[str]
    width: int = 0  # How many of the values it takes to pick out one row. 0 for a mutation's row.


def read_by(request: Any) -> Rows | None:
    """`None` unless it is a look-up with no hint or lock of its own."""
    if hasattr(request, "sql"):
        return _parse(_QUERY, request)
    keys = request.key_set
    if request.lock_hint or keys.all_ or keys.ranges or not keys.keys:
        return None
    values = [text for key in _some(keys.keys) for text in texts(key.values)]
    return Rows(request.table.lower(), values, len(keys.keys[0].values))


def written_by(request: Any) -> Iterator[Rows]:
    """Plain inserts are left out, since a row can be fought over that way only once."""
    for statement in _some(getattr(request, "statements", [request])):
        if hasattr(statement, "sql") and (rows := _parse(_DML, statement)):
            yield rows
    for mutation in _some(getattr(request, "mutations", ())):
        kind = mutation.WhichOneof("operation")
        if kind in ("update", "insert_or_update", "replace", "delete"):
            write = getattr(mutation, kind)
            for row in _some(write.key_set.keys if kind == "delete" else write.values):
                yield Rows(write.table.lower(), texts(row.values))


def writes_back(
    writes: Sequence[Rows], read: Rows, first_row: Iterable[str], all_reads: Iterable[Rows]
) -> bool:
    """Whether the rows that `read` locked were then written."""
    asked_for = {value for each in all_reads if each.table == read.table for value in each.values}
    written: set[str] = set()
    for write in writes:
        if write.table != read.table:
            continue
        if not write.width:
            # A mutation does not say which columns are its key. They usually come first, and an
            # amount further on may equal some other row's key by chance.
            written.update([value for value in write.values if value in asked_for][: read.width])
        elif len(read.values) == read.width and set(write.values) <= {*read.values, *first_row}:
            return True  # It may have been found by one column, and then written by another.
        else:
            written.update(write.values)
    return set(read.values) <= written


def hints_for(sql: str) -> list[str]:
    """The ways to ask for exclusive locks. Only its parameters show a query's dialect."""
    signs = {text[0] for _, text in _tokens(sql)}
    hints = [hint for sign, hint in (("@", _GOOGLE_SQL), ("$", _POSTGRESQL)) if sign in signs]
    return hints or [_GOOGLE_SQL, _POSTGRESQL]


def texts(values: Iterable[Any]) -> list[str]:
    """Spanner sends nearly every type that a key can have as text, even an integer."""
    return [value.string_value or str(value) for value in _some(values)]


def _parse(pattern: re.Pattern[str], statement: Any) -> Rows | None:
    if len(statement.sql) > _LONGEST_SQL or _UNSURE.search(statement.sql):
        return None
    tokens = _tokens(statement.sql)
    outline = " ".join(symbol for symbol, _ in tokens)
    if not (match := pattern.fullmatch(outline)):
        return None

    def tokens_of(group: str) -> list[tuple[str, str]]:
        start, end = match.span(group)
        return tokens[outline.count(" ", 0, start) : outline.count(" ", 0, end) + 1]

    conditions, values = tokens_of("conditions"), []
    for (before, _), (symbol, text) in itertools.pairwise(conditions):
        if symbol == "V" or (before == "=" and text.startswith('"')):
            values += _values_of(text, statement.params.fields)
    table = re.sub('[`"]', "", tokens_of("table")[0][1]).lower()
    return Rows(table, values, match["conditions"].count("and") + 1) if values else None


def _tokens(sql: str) -> list[tuple[str, str]]:
    """Each one's symbol in the outline, and its text."""
    tokens = []
    for match in _TOKEN.finditer(sql.rstrip("; \t\r\n")):
        kind, text = match.lastgroup, match[0]
        if kind == "other" or text.lower() in _KEYWORDS:
            tokens.append((text.lower(), text))
        elif kind != "comment":
            tokens.append(("V" if kind == "value" else "N", text))
    return tokens


def _values_of(text: str, params: Any) -> list[str]:
    if text[0] not in "@$":
        return [text.strip("'\"")]
    value = params.get(text[1:] if text[0] == "@" else f"p{text[1:]}")
    return [] if value is None else texts(value.list_value.values or [value])


def _some(items: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(items, _MOST_VALUES)
