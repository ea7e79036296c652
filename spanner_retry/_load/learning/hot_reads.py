"""Learning which reads should take their locks exclusively. No I/O.

Transactions that share the lock on a row and then all write it abort each other. If the read locks
it exclusively, they wait in Spanner instead, whichever process they are in. But that also holds up
those who would only have read it. So a read is marked only while it is contended *and* its rows
are nearly always written afterwards.

`benchmarks/locks.py` is where the numbers below come from.
"""

import math

_CONTENDED, _HIGHEST_SCORE = 3, 10  # An abort adds 1 to the score, as does a marked read's wait.
_DECAY = 0.1  # Any other attempt lowers the score by this much. Marking stops at 0.
_NEARLY_ALWAYS = 0.85
_REMEMBERED = 32  # The share written is a running mean over about so many attempts.
# A marked attempt's abort adds 1 to the failures, and any other ending takes away half.
_FAILURES_TO_DOUBT, _FAILURES_TO_REST = 2, 12
_JITTER = 2  # A read may take this many times its best time longer, without having waited.
_LONGEST_CALM = 1000  # Attempts with no abort, after which slow reads no longer keep a mark.
_REST = 500  # Attempts for which a read is left unmarked, after marking did not help.


class HotRead:
    """One place in a callback that reads, from the first time that an attempt was aborted there."""

    def __init__(self) -> None:
        self.refusals = 0  # How often Spanner has turned down its mark.
        self._is_contended = False
        self._score = 0.0
        self._written = 0.0  # The share of attempts that wrote its rows.
        self._samples = 0
        self._fastest = math.inf
        self._failures = 0.0
        self._rest = 0
        self._calm = 0

    @property
    def should_be_marked(self) -> bool:
        return self._is_contended and self._written >= _NEARLY_ALWAYS and self._rest <= 0

    @property
    def marks_may_help(self) -> bool:
        is_failing = self.refusals or self._rest > 0 or self._failures >= _FAILURES_TO_DOUBT
        return self._written >= _NEARLY_ALWAYS and not is_failing

    def saw_answer(self, seconds: float | None) -> float:
        """Returns how much of that time seems to have been a wait for a lock."""
        if seconds is None:
            return 0
        self._fastest = min(self._fastest, seconds)
        return seconds - self._fastest

    def is_a_wait(self, delay: float, commit_seconds: float) -> bool:
        """A rival holds its locks for longer than a Commit takes, and we would come midway."""
        return delay > max(commit_seconds / 2, _JITTER * self._fastest)

    def saw_abort(self, *, was_written: bool, was_marked: bool) -> None:
        """Writers are aborted more than readers, so this is only a first guess at their share."""
        if not self._samples:
            self._written = max(self._written, was_written)
        self._add_to_score(1)
        self._calm = 0
        self._failures += was_marked
        if self._failures >= _FAILURES_TO_REST:
            self._failures, self._rest = 0, _REST

    def saw_no_abort(self, *, was_written: bool, waited: bool) -> None:
        self._samples = min(self._samples + 1, _REMEMBERED)
        self._written += (was_written - self._written) / self._samples
        self._failures = max(0, self._failures - 0.5)
        self._calm += 1
        self._add_to_score(1 if waited and self._calm <= _LONGEST_CALM else -_DECAY)

    def _add_to_score(self, amount: float) -> None:
        self._rest -= 1
        self._score = min(max(0, self._score + amount), _HIGHEST_SCORE)
        self._is_contended = self._score >= _CONTENDED or (self._is_contended and self._score > 0)
