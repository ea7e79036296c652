"""Asking Spanner for exclusive locks on the reads that are fought over."""

from __future__ import annotations

import functools
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

from ..._core.context import AttemptContext
from ..._rules import aborts, tables
from ..._rules.attempt import Attempt
from ..._rules.commit_state import CommitState
from ..._runtime.fork import reset_now_and_after_fork
from . import requests
from .hot_reads import HotRead

_MOST_HOT_READS = 1024
_MOST_REQUESTS = 64  # Only an attempt's first so many reads count, and its last so many writes.
_EXCLUSIVE, _REPEATABLE_READ, _OPTIMISTIC = 2, 2, 2  # From three enums of Spanner's protos.


class Read:
    """One read or query of an attempt."""

    def __init__(self, request: Any, place: Hashable, now: Callable[[], float]) -> None:
        self.place = place
        self.hot = _shared.hot.get(place)
        self.is_marked = False
        self.first_row: list[str] = []
        self.seconds: float | None = None  # Until its first answer.
        self._refusals = self.hot.refusals if self.hot else 0  # How many hints to pass over.
        self._request = request
        self._sql = getattr(request, "sql", None)
        self._now, self._sent = now, now()

    @functools.cached_property
    def rows(self) -> requests.Rows | None:
        """This takes time, so nothing asks for it until there has been an abort."""
        return requests.read_by(self._request)

    def mark_if_hot(self) -> None:
        if self.hot is None or not self.hot.should_be_marked or self.rows is None:
            return
        if self._sql is None and not self._refusals:
            self.is_marked, self._request.lock_hint = True, _EXCLUSIVE
        elif self._sql is not None and (hints := requests.hints_for(self._sql)[self._refusals :]):
            self.is_marked, self._request.sql = True, hints[0] + self._sql

    def answered(self, result: Any) -> None:
        if self.seconds is None:
            self.seconds = self._now() - self._sent
            if self.hot is not None:
                # A refusal counts only now, since the statement itself might have been at fault.
                self.hot.refusals = max(self.hot.refusals, self._refusals)
                width = len(result.metadata.row_type.fields)
                self.first_row = requests.texts(result.values[:width])

    def take_back_mark(self) -> bool:
        """Spanner has refused the request. Returns whether the mark may be why."""
        if self.hot is None or not self.is_marked or self.seconds is not None:
            return False
        self.is_marked, self._refusals = False, self._refusals + 1
        if self._sql is None:
            self._request.ClearField("lock_hint")
        else:
            self._request.sql = self._sql
        return True


class Marking:
    """The reads and writes of one attempt."""

    def __init__(self, context: AttemptContext, function_name: str) -> None:
        self._function = context.attempt.database, function_name
        self._telemetry = context.telemetry
        self._now = context.attempt.schedule.now
        self._reads: list[Read] = []
        self._writes: deque[Any] = deque(maxlen=_MOST_REQUESTS)
        self._times_sent = Counter[Hashable]()
        self._takes_locks = True
        self.may_help = False  # Whether marks may prevent aborts such as this attempt's.

    def beginning(self, options: Any) -> None:
        """With these options a mark would make no one wait, or would add a reason to abort."""
        is_optimistic = options.read_write.read_lock_mode == _OPTIMISTIC
        if is_optimistic or options.isolation_level == _REPEATABLE_READ:
            self._takes_locks = False

    def reading(self, request: Any) -> Read | None:
        is_query = hasattr(request, "sql")
        statement = (request.sql,) if is_query else (request.table, request.index, *request.columns)
        is_ours = statement[0].startswith(tables.PREFIX)
        if is_ours or not self._takes_locks or len(self._reads) >= _MOST_REQUESTS:
            return None
        # One statement may serve both for a row that is then written and for one that is not.
        self._times_sent[statement] += 1
        place = hash((self._function, statement, self._times_sent[statement]))
        self._reads.append(read := Read(request, place, self._now))
        read.mark_if_hot()
        return read

    def writing(self, request: Any) -> None:
        self._writes.append(request)

    def end(self, attempt: Attempt) -> None:
        """Safe to call again."""
        reads, self._reads = self._reads, []
        if marked := sum(read.is_marked for read in reads):
            self._telemetry.reads_marked(marked)
        if (reason := attempt.retry_reason) is None:
            if any(read.hot for read in reads):
                self._learn_from_no_abort(attempt, reads)
        elif reason.cause == "aborted" and (abort := aborts.abort_of(reason.error)):
            self._learn_from_abort(attempt, reads, abort)
        self._writes.clear()

    def _learn_from_abort(self, attempt: Attempt, reads: list[Read], abort: aborts.Abort) -> None:
        if abort.kind in ("transient", "schema_change"):
            return
        for read, rows, was_written in self._explained(reads):
            if abort.table is None or abort.table.lower() == rows.table:
                with _shared.lock:
                    hot = _shared.use(read.place)
                    hot.saw_abort(was_written=was_written, was_marked=read.is_marked)
                    waited = hot.saw_answer(read.seconds)
                if hot.marks_may_help:  # The rerun will queue in Spanner, so need not sleep long.
                    self.may_help = True
                    attempt.queued_for(attempt.seconds_queued + waited)

    def _learn_from_no_abort(self, attempt: Attempt, reads: list[Read]) -> None:
        commit_seconds = self._now() - attempt.commit_began
        is_committed = attempt.commit_state is CommitState.COMMITTED
        for read, _, was_written in self._explained(reads):
            if read.hot is not None:
                with _shared.lock:
                    hot = _shared.use(read.place)
                    delay = hot.saw_answer(read.seconds)
                    waited = read.is_marked and hot.is_a_wait(delay, commit_seconds)
                    hot.saw_no_abort(was_written=was_written and is_committed, waited=waited)

    def _explained(self, reads: list[Read]) -> list[tuple[Read, requests.Rows, bool]]:
        """The reads whose rows are known, each with those and with whether they were written."""
        writes = [rows for request in self._writes for rows in requests.written_by(request)]
        known = {read: rows for read in reads if (rows := read.rows)}
        return [
            (read, rows, requests.writes_back(writes, rows, read.first_row, known.values()))
            for read, rows in known.items()
        ]


class _Shared:
    def __init__(self) -> None:
        reset_now_and_after_fork(self, _Shared._empty)

    def _empty(self) -> None:
        self.lock = threading.Lock()
        self.hot: OrderedDict[Hashable, HotRead] = OrderedDict()

    def use(self, place: Hashable) -> HotRead:
        hot = self.hot.setdefault(place, HotRead())
        self.hot.move_to_end(place)
        while len(self.hot) > _MOST_HOT_READS:
            self.hot.popitem(last=False)
        return hot


_shared = _Shared()
