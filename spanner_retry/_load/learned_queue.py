"""`learn_contention`: a queue for a hot row, which changes no statement.

An attempt waits before its first statement, while it holds no locks.
It has its contention keys by then, and never asks for one later. A call inside another one's
callback does not wait here. So no cycle of waiters can form, unless statements that run side by
side after an explicit begin take locks meanwhile. That ends with the longest turn.
"""

from __future__ import annotations

import bisect
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from .._call.context import AttemptContext
from .._call.participant import AttemptParticipant
from .._client import Listener
from .._client.own_rows import PREFIX
from .._runtime.drivers import Event
from .._runtime.fork import reset_now_and_after_fork
from .._state import sql
from .._state.attempt import Attempt
from .._state.commit_state import CommitState


class Turn(AttemptParticipant, Listener):
    """One attempt's turn at a hot row. It gets a place once its first statement is known."""

    def __init__(self, context: AttemptContext, name: str) -> None:
        self._attempt = context.attempt
        self._name = name
        self._driver = context.sender.driver
        self._telemetry = context.telemetry
        self._now = context.attempt.schedule.now
        self._place: Ticket | None = None
        self._has_written = False

    async def sending(self, method: str, request: Any) -> None:
        if method == "begin_transaction":  # It takes no locks, so it need not wait.
            return
        await self._wait_if_first(request)
        is_dml = hasattr(request, "sql") and sql.may_write(request.sql)
        self._has_written |= is_dml or method == "execute_batch_dml"

    async def _wait_if_first(self, request: Any) -> None:
        """Wait for a turn, if this is the attempt's first statement and that one has a line."""
        if self._place is not None:
            return
        statement = _fingerprint(request)
        attempt, schedule = self._attempt, self._attempt.schedule
        table = statement[0]
        if str(table).startswith(PREFIX):
            statement = table, self._name  # A look-up of our own, whose key differs for every call.
        self._place = place = Ticket(hash((attempt.database, statement)), schedule.started)
        with _shared.lock:
            _shared.hot.join(place)
        if place.line is None or not self._try_to_start(place):
            return
        started = self._now()
        with self._telemetry.queue():
            while seconds := self._try_to_start(place):
                await self._driver.wait(place.woken, min(seconds, schedule.remaining))
                attempt.queued_for(self._now() - started)
                attempt.check_may_send()

    def committing(self, request: Any) -> None:
        self._has_written |= bool(request.mutations)
        place = self._place
        if place is not None and place.line is not None:
            with _shared.lock:
                _shared.hot.committing(place, self._now())
            _wake_those_behind(place)

    def attempt_closed(self, attempt: Attempt) -> None:
        """Teach the line how the attempt ended, and let the next one in."""
        place = self._place
        if place is None:
            return
        reason = attempt.retry_reason
        with _shared.lock:
            if attempt.commit_state is CommitState.COMMITTED:
                _shared.hot.committed(place, self._now(), self._has_written)
            elif reason is not None and reason.cause == "aborted":
                _shared.hot.aborted(place)
            else:
                _shared.hot.rolled_back(place)
            _shared.hot.leave(place)
        _wake_those_behind(place)
        self._place = None

    def _try_to_start(self, place: Ticket) -> float:
        place.woken = Event()
        with _shared.lock:
            seconds = _shared.hot.try_to_start(place, self._now())
        if not seconds:
            _wake_those_behind(place)
        return seconds


def _fingerprint(request: Any) -> tuple[Hashable, ...]:
    """What a request reads or writes: a table and keys, or SQL and its parameters."""
    if hasattr(request, "key_set"):
        return request.table, request.index, request.key_set.SerializeToString()
    first = request.statements[0] if getattr(request, "statements", None) else request
    if not hasattr(first, "sql"):
        return ("",)
    return first.sql, first.params.SerializeToString(deterministic=True)


def _wake_those_behind(place: Ticket) -> None:
    with _shared.lock:
        behind = _shared.hot.to_wake(place)
    for each in behind:
        if not each.woken.is_set:
            each.woken.set()


# Learning which first statements lead to a hot row, and whose turn it is to send one. No I/O.
#
# Aborts alone prove little. Many transactions start with the same harmless read and then go their
# own ways, and a queue for them would waste the database. So a queue forms only if attempts are
# being aborted *and* hardly ever commit side by side: they already go one at a time, only
# wastefully. Now and then it lets two through as a trial, and it widens for as long as that goes
# well.
#
# `benchmarks/locks.py` is where the numbers below come from.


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
    """The line of one hot statement. Its `width` is how many attempts may run at once."""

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
    """The lines of all the statements that have been aborted.

    The caller holds a lock. A statement gets a line only once it has been aborted.
    """

    def __init__(self) -> None:
        self.lines: OrderedDict[Hashable, _Queue] = OrderedDict()

    def join(self, place: Ticket) -> None:
        line = self.lines.get(place.fingerprint)
        if line is not None:
            self.lines.move_to_end(place.fingerprint)
            place.line = line
            bisect.insort(line.waiting, place, key=lambda each: each.call_started)

    def try_to_start(self, place: Ticket, now: float) -> float:
        """Start the turn if it has come, and return 0. Otherwise, say how long to wait."""
        line = place.line
        if line is None:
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
        """Shorten the turn to half a Commit.

        By then the Commit has its locks, and the next read can set off to wait there.
        """
        line = place.line
        if line is not None and place.commit_sent_at is None:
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
        """Count a rollback as a clean attempt, so that a queue ends when every call is declined."""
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
        """Give up a place, whether it is running or waiting. Safe to repeat."""
        place.beside = []
        line = place.line
        if line is not None:
            line.running.pop(place, None)
            if place in line.waiting:
                line.waiting.remove(place)

    def to_wake(self, place: Ticket) -> list[Ticket]:
        """The waiters that may be able to start, now that `place` has moved on."""
        return [] if place.line is None else place.line.next_up()


class _Shared:
    """What this process has learned, and the lock for it."""

    def __init__(self) -> None:
        reset_now_and_after_fork(self, _Shared._empty)

    def _empty(self) -> None:
        self.lock = threading.Lock()
        self.hot = HotStatements()


_shared = _Shared()
