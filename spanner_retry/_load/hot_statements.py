"""Learning which first statements lead to a hot row, and whose turn it is to send one. No I/O.

Aborts alone prove little. Many transactions start with the same harmless read and then go their
own ways, and a queue for them would waste the database. So a queue forms only if attempts are being
aborted *and* hardly ever commit side by side: they already go one at a time, only wastefully. Now
and then it lets two through as a trial, and it widens for as long as that goes well.

`benchmarks/locks.py` is where the numbers below come from.
"""

import bisect
import math
from collections import OrderedDict
from collections.abc import Hashable

from .._runtime.jobs import Event

_MOST_LINES = 1024
_ABORTS_TO_QUEUE = 3  # The abort score at which a queue forms. Each abort adds 1.
_ABORT_DECAY = 0.1  # Each attempt that is not aborted lowers the abort score by this much.
_PARALLEL = 0.25  # If a commit overlaps this many others on average, a queue would slow them.
_WRITERS_IN_A_ROW = 16  # Calls that only read can commit side by side, whether or not they have.
_WEIGHT = 0.2  # How much the latest value counts in a running mean.
_FIRST_TRIAL, _RAREST_TRIAL = 16, 64  # Commits between two trials of letting two through.
_LONGEST_TURN = 1.0  # A slow or abandoned attempt holds up the others for no longer.
_LOOK_AGAIN = 0.25  # Waiters also wake by themselves, in case an interruption lost their wake-up.


class Ticket:
    """One attempt's place in a line. Those of older calls go first."""

    def __init__(self, fingerprint: Hashable, call_started: float) -> None:
        self.fingerprint = fingerprint
        self.call_started = call_started
        self.line: _Queue | None = None
        self.woken = Event()
        self.last_seen = math.inf  # When it last asked to start.
        self.had_rival = False
        self.commit_sent_at: float | None = None
        self.beside: list[Ticket] = []  # The attempts that were running when its Commit was sent.
        self.commits_beside = 0  # How many other attempts committed while this one ran.


class _Queue:
    def __init__(self) -> None:
        self.width = math.inf
        self.waiting: list[Ticket] = []
        self.running: dict[Ticket, float] = {}  # With the time at which each one's turn ends.
        self.commit_seconds: float | None = None
        self.commits_until_overlap = 0  # Until attempts may again start during a Commit.
        self._aborts = 0.0
        self._parallel = 1.2 * _PARALLEL  # No queue forms until a commit has run alone.
        self._writers_in_a_row = math.inf
        self._commits_to_trial = self._trial_interval = _FIRST_TRIAL

    def next_up(self) -> list[Ticket]:
        room = max(1, self.width - len(self.running))
        return self.waiting[: int(min(room, len(self.waiting)))]

    def saw_abort(self) -> None:
        self._aborts = min(self._aborts + 1, _ABORTS_TO_QUEUE)
        is_serial = self._parallel < _PARALLEL and self._writers_in_a_row >= _WRITERS_IN_A_ROW
        if self._aborts == _ABORTS_TO_QUEUE and is_serial and self.width > 1:
            interval = _FIRST_TRIAL if self.width == math.inf else 2 * self._trial_interval
            self._commits_to_trial = self._trial_interval = min(interval, _RAREST_TRIAL)
            self.width = 1

    def saw_lone_abort(self) -> None:
        """On an abort with no local rival, stop overlapping reads with commits for a while.

        Not every server makes such an early read wait.
        """
        if self.width != math.inf:
            self.commits_until_overlap = _RAREST_TRIAL

    def saw_commit(self, beside: int, seconds: float, has_written: bool) -> None:
        self._writers_in_a_row = self._writers_in_a_row + 1 if has_written else 0
        self.commit_seconds = _mean(self.commit_seconds or seconds, seconds)
        self.commits_until_overlap -= 1
        if self.width > 1:
            self._parallel = _mean(self._parallel, beside)
        self.saw_no_abort()

    def saw_no_abort(self) -> None:
        if self.width == 1:
            self._commits_to_trial -= 1
            self.width = 1 if self._commits_to_trial > 0 else 2
            return
        self._aborts = max(0.0, self._aborts - _ABORT_DECAY)
        if self._parallel >= _PARALLEL or not self._aborts:
            self.width = self.width + 1 if self.waiting else math.inf


def _mean(so_far: float, latest: float) -> float:
    return so_far + _WEIGHT * (latest - so_far)


class HotStatements:
    """The caller holds a lock. A statement gets a line only once it has been aborted."""

    def __init__(self) -> None:
        self.lines: OrderedDict[Hashable, _Queue] = OrderedDict()

    def join(self, place: Ticket) -> None:
        if (line := self.lines.get(place.fingerprint)) is not None:
            self.lines.move_to_end(place.fingerprint)
            place.line = line
            bisect.insort(line.waiting, place, key=lambda each: each.call_started)

    def try_to_start(self, place: Ticket, now: float) -> float:
        """0 if it has started, or else the longest that it may wait before it asks again."""
        if (line := place.line) is None:
            return 0
        place.last_seen = now
        while line.waiting and now - line.waiting[0].last_seen > _LONGEST_TURN:
            del line.waiting[0]  # A task cannot leave if its loop is closed.
        line.running = {each: ends for each, ends in line.running.items() if ends > now}
        if place in line.waiting:
            if place not in line.next_up():
                return _LOOK_AGAIN
            if len(line.running) >= line.width:
                return min(_LOOK_AGAIN, min(line.running.values()) - now)
        for rival in line.running:
            place.had_rival = rival.had_rival = True
        self.leave(place)
        line.running[place] = now + _LONGEST_TURN
        return 0

    def committing(self, place: Ticket, now: float) -> None:
        """Halfway through, a Commit has its locks, and the next read can set off to wait there."""
        if (line := place.line) is not None and place.commit_sent_at is None:
            place.commit_sent_at = now
            place.beside = [each for each in line.running if each.commit_sent_at is None]
            if place in line.running and line.commit_seconds and line.commits_until_overlap <= 0:
                line.running[place] = min(line.running[place], now + line.commit_seconds / 2)

    def committed(self, place: Ticket, now: float, has_written: bool) -> None:
        if place.line is not None and place.commit_sent_at is not None:
            for each in place.beside:
                each.commits_beside += 1
            place.line.saw_commit(place.commits_beside, now - place.commit_sent_at, has_written)

    def rolled_back(self, place: Ticket) -> None:
        """This counts as a clean attempt, so that a queue ends when every call is declined."""
        if place.line is not None and place not in place.line.waiting:
            place.line.saw_no_abort()

    def aborted(self, place: Ticket) -> None:
        line = place.line or self.lines.setdefault(place.fingerprint, _Queue())
        while len(self.lines) > _MOST_LINES:
            self.lines.popitem(last=False)
        if place.had_rival or place.line is None:
            line.saw_abort()
        else:
            line.saw_lone_abort()

    def leave(self, place: Ticket) -> None:
        """Safe to call again."""
        place.beside = []
        if (line := place.line) is not None:
            line.running.pop(place, None)
            if place in line.waiting:
                line.waiting.remove(place)

    def to_wake(self, place: Ticket) -> list[Ticket]:
        """The waiters that may be able to start, now that `place` has moved on."""
        return [] if place.line is None else place.line.next_up()
