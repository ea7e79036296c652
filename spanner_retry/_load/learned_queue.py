"""`learn_contention`: a queue for a hot row, which changes no statement.

An attempt waits before its first statement, while it holds no locks.
It has its contention keys by then, and never asks for one later. A call inside another one's
callback does not wait here. So no cycle of waiters can form, unless statements that run side by
side after an explicit begin take locks meanwhile. That ends with the longest turn.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

from .._core.context import AttemptContext
from .._core.participant import AttemptParticipant
from .._rules import sql, tables
from .._rules.attempt import Attempt
from .._rules.commit_state import CommitState
from .._runtime.fork import reset_now_and_after_fork
from .._runtime.jobs import Event
from .hot_statements import HotStatements, Ticket


class Turn(AttemptParticipant):
    """One attempt's turn at a hot row. It gets a place once its first statement is known."""

    def __init__(self, context: AttemptContext, name: str) -> None:
        self._attempt = context.attempt
        self._name = name
        self._driver = context.sender.driver
        self._telemetry = context.telemetry
        self._now = context.attempt.schedule.now
        self._place: Ticket | None = None
        self._has_written = False
        context.transaction.watch(self)

    async def sending(self, method: str, request: Any) -> None:
        if method == "begin_transaction":  # It takes no locks, so it need not wait.
            return
        await self._wait_if_first(request)
        is_dml = hasattr(request, "sql") and sql.may_write(request.sql)
        self._has_written |= is_dml or method == "execute_batch_dml"

    async def _wait_if_first(self, request: Any) -> None:
        if self._place is not None:
            return
        statement = _fingerprint(request)
        attempt, schedule = self._attempt, self._attempt.schedule
        if str(table := statement[0]).startswith(tables.PREFIX):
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
        if (place := self._place) is not None and place.line is not None:
            with _shared.lock:
                _shared.hot.committing(place, self._now())
            _wake_those_behind(place)

    def attempt_closed(self, attempt: Attempt) -> None:
        if (place := self._place) is None:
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


class _Shared:
    def __init__(self) -> None:
        reset_now_and_after_fork(self, _Shared._empty)

    def _empty(self) -> None:
        self.lock = threading.Lock()
        self.hot = HotStatements()


_shared = _Shared()
