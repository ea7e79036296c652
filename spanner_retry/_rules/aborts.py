"""What the message of an abort says. Spanner gives the reason in no other way."""

import re
from typing import NamedTuple

from google.api_core.exceptions import Aborted

# A row key is the user's text, and can imitate the server's. It comes after the reason and before
# the table, so the first reason and the last table are the server's own.
_KIND = re.compile(
    r"(?P<deadlock>deadlock)|(?P<transient>transient)|(?P<schema_change>schema)"
    r"|(?P<conflict>conflict|wounded(?![^.]*due to deadlock)"
    r"|due to (?:active |another )?transaction)",  # As the emulator puts it.
    re.IGNORECASE,
)
_PLACE = re.compile(
    r"(?:\bcolumn `?(PRIMARY KEY|\w{1,128})`? )?\bin table `?(\w{1,128}(?:\.\w{1,128})?)`?"
    r"(?=\.?(?:$|,|\s))"
)


class Abort(NamedTuple):
    kind: str
    table: str | None = None  # Or an index.
    column: str | None = None


def abort_of(error: BaseException | None) -> Abort | None:
    if not isinstance(error, Aborted):
        return None
    text = str(error.message)
    kind = match.lastgroup if (match := _KIND.search(text)) else None
    column, table = (_PLACE.findall(text) or [("", "")])[-1]
    return Abort(kind or ("conflict" if table else "other"), table or None, column or None)
