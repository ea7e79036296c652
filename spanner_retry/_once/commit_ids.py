"""The text that lets any process settle a commit later. Users store it, so it is a format too."""

import hashlib
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ..errors import TransactionUsageError
from .tables import MARKER_DAYS

# A marker outlives its id by half a day, in case the clock of the host that made it was ahead.
LIFETIME = timedelta(days=MARKER_DAYS, hours=-12)
_SHAPE = re.compile(r"(v1-([0-9a-f]{8})-([0-9]{1,11})-([0-9a-f]{32}))-([0-9a-f]{8})")


class CommitId(NamedTuple):
    database: str
    marker: str
    expires: datetime

    def __str__(self) -> str:
        body = f"v1-{_digest(self.database)}-{int(self.expires.timestamp())}-{self.marker}"
        return f"{body}-{_digest(body)}"

    def check_fresh(self, now: datetime) -> None:
        if now >= self.expires:
            raise TransactionUsageError(
                f"This commit_id expired at {self.expires.isoformat()}. Its marker may be gone, so "
                "it cannot be resolved. Look for what the transaction would have written."
            )


def parse_commit_id(text: object, database: str) -> CommitId:
    # Without the checksum, a mistyped id would be fenced and reported as not committed.
    match = _SHAPE.fullmatch(text.strip().strip("'\"").lower()) if isinstance(text, str) else None
    if match is None or match[5] != _digest(match[1]):
        raise TransactionUsageError(
            "This is not a well-formed commit_id. Pass all of CommitOutcomeUnknown.commit_id, "
            "which is None unless the call had RetryPolicy(settle_commits=True) or a key."
        )
    if match[2] != _digest(database):
        raise TransactionUsageError(
            f"This commit_id is from another database than {database}. "
            "Pass the one that CommitOutcomeUnknown.database names."
        )
    return CommitId(database, match[4], datetime.fromtimestamp(int(match[3]), UTC))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
