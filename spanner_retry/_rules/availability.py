"""What the RPCs of one call say about the database being up, and which error to name for it."""

import enum

from google.api_core.exceptions import Aborted

from . import failures
from .schedule import Schedule


class Verdict(enum.Enum):
    ANSWERED = enum.auto()
    UNAVAILABLE = enum.auto()
    SILENT = enum.auto()  # A timeout: an outage, or only a long wait for a lock.


class Availability:
    def __init__(self, schedule: Schedule) -> None:
        self.verdict: Verdict | None = None  # Of the latest RPC.
        self._schedule = schedule
        self._contended = False

    def saw_answer(self) -> None:
        self.verdict = Verdict.ANSWERED

    def saw_refusal(self, error: BaseException) -> None:
        self._contended |= isinstance(error, Aborted)
        self.verdict = None if failures.lacked_credentials(error) else Verdict.ANSWERED
        self._schedule.last_error = error

    def saw_outage(self, error: BaseException) -> None:
        self.verdict, self._schedule.last_error = Verdict.UNAVAILABLE, error

    def saw_silence(self, error: BaseException, since: float) -> None:
        """A timeout. A short one, or one that follows an abort, proves no outage."""
        schedule = self._schedule
        long_enough = schedule.now() - since >= min(1.0, schedule.seconds / 2)
        if long_enough or schedule.last_error is None:
            schedule.last_error = error
        if self.verdict is not Verdict.UNAVAILABLE:
            self.verdict = Verdict.SILENT if long_enough and not self._contended else None
