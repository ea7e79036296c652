"""An attempt's work, which is its writes, its hooks and its result, and the answers that it got.

Recording it is cheap. It is turned into text only when two attempts have to be compared, and that
text leaves out the ids and the times, which differ in each attempt.
"""

import enum
import re
import time
from collections import Counter, defaultdict
from collections.abc import Container
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToJson

from .._core.client import Listener
from .._core.runtime.callables import name_of
from .._core.runtime.objects import SCALARS, carried_by, container_base, everything_in, is_record

_MOST_VALUES = 100_000  # Of one hook's arguments, or of the result.
_TOKEN = re.compile(
    r"(?P<noise>(\d{4}-?\d\d-?\d\d[T ]\d\d:?\d\d:?\d\d|\d\d:\d\d:\d\d)(\.\d+)?"  # A time.
    r"|\b[0-9a-f]{12,}\b(?!\.\d)"  # A long id in hex or in decimal.
    # A UUID or a long random token. Trying it at every letter would take quadratic time.
    r"|(?<![\w+/-])(?=[\w+/-]{20})(?=[\w+/-]*?(\d|([A-Z][a-z_+/-]*){5}))[\w+/-]+)"
    r"|(?<![\w.])(?P<number>-?\d+(\.\d+)?(e-\d+)?)(?!\w)"
)
_YEAR = 365 * 86_400
_as_text = partial(MessageToJson, indent=None, sort_keys=True, ensure_ascii=False)


class Work(Listener):
    """Listens to one attempt's transaction."""

    def __init__(self) -> None:
        self.has_returned = False
        self.hooks: list[partial[Any]] = []
        self.answers: dict[str, list[object]] = defaultdict(list)  # By the query or the table.
        self._result: object = None
        self._mutations: list[Any] = []
        self._dml: dict[int, Any] = {}  # Requests, by id.

    def buffered(self, mutation: Any) -> None:
        self._mutations.append(type(mutation).pb(mutation))

    def answered(self, request: Any, answer: Any, *, writes: bool) -> None:
        """Keep a digest of an answer, which is a result, a part of one, or an error."""
        if isinstance(answer, Exception):
            digest: object = type(answer)
        else:
            rows = "values" if hasattr(answer, "values") else "rows"
            bare = type(answer)(**{rows: getattr(answer, rows)}).SerializeToString()
            digest = hash(bare), answer.stats.row_count_exact
        if writes:
            self._dml[id(request)] = request
        question = "" if writes else getattr(request, "sql", "") or getattr(request, "table", "")
        self.answers[question].append(digest)

    def returned(self, result: object) -> object:
        """Keep the callback's result, and pass it on."""
        self.has_returned, self._result = True, result
        return result

    def got_the_same(self, earlier: dict[str, list[object]]) -> bool:
        """Tell whether each answer is one that an earlier attempt got. A memo may save a read."""
        pairs = [(new, earlier[question]) for question, new in self.answers.items()]
        return all([new[: len(old)] == old[: len(new)] and {*new} <= {*old} for new, old in pairs])

    def size(self) -> int:
        """Count the attempt's written rows, statements of DML and hooks."""
        return len(self._writes()) + len(self.hooks)

    def numbers(self, but_not_in: Container[int]) -> Counter[str]:
        """Count each number in the work, apart from any in an object with a given id."""
        return Counter([m["number"] for m in _TOKEN.finditer("\n".join(self.lines(but_not_in)))])

    def lines(self, but_not_in: Container[int] = ()) -> list[str]:
        """Describe each write, each hook and the result."""
        lines = [f"{action} {_as_text(values)}" for action, values in self._writes()]
        held = [(f"the hook {name_of(hook)}", _given_to(hook)) for hook in self.hooks]
        for name, values in [*held, ("the result", [self._result])]:
            lines.append(f"{name}: {_text_of([v for v in values if id(v) not in but_not_in])}")
        return list(map(without_noise, lines))

    def _writes(self) -> list[tuple[str, Any]]:
        """List what is done to each row, and each statement of DML, with a message of values."""
        rows = [row for mutation in self._mutations for row in _rows_of(mutation)]
        dml = [each for sent in self._dml.values() for each in getattr(sent, "statements", [sent])]
        return rows + [(each.sql, each.params) for each in dml]


def _text_of(values: list[Any]) -> str:
    """Join the plain values into a text, with the contents of containers and records."""
    texts = []
    for value in everything_in(values, most=_MOST_VALUES):
        if (kind := type(value)) in SCALARS or kind in (Decimal, date):
            texts.append(repr(value) if kind in SCALARS else str(value))
        elif issubclass(kind, enum.Enum):
            texts.append(str(value.name))
        elif not (container_base(kind) or is_record(kind)):
            texts.append("<time>" if issubclass(kind, datetime) else f"<{kind.__name__}>")
    return ", ".join(texts)


def without_noise(text: str) -> str:
    return _TOKEN.sub(lambda m: "<id or time>" if m["noise"] or _is_a_time(m[0]) else m[0], text)


def _is_a_time(number: str) -> bool:
    """Tell whether a number looks like a reading of a clock, or like a measured duration."""
    value = float(number)
    is_measured = len(number.partition(".")[2]) > 6 and abs(value - round(value, 6)) > 1e-13
    is_of_a_timer = is_measured and (abs(value) < 1 or abs(value - time.monotonic()) < 86_400)
    return is_of_a_timer or -_YEAR < value - time.time() < 10 * _YEAR


def _given_to(hook: partial[Any]) -> list[Any]:
    """List a hook's arguments, and the plain values in the closure of a lambda."""
    captured = [each for each in carried_by(hook.func) if type(each) in SCALARS]
    return [*hook.args, *hook.keywords.values(), *captured]


def _rows_of(mutation: Any) -> list[tuple[str, Any]]:
    """List the rows or the keys of a mutation. One that has neither counts as one row."""
    [(operation, change)] = mutation.ListFields()
    action = f"{operation.name} {getattr(change, 'table', '')}"
    keys = change.key_set.keys if hasattr(change, "key_set") else ()
    return [(action, row) for row in getattr(change, "values", ()) or keys or [change]]
