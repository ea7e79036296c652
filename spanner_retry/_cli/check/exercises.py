"""Trying what our promises assume of Spanner. This writes only markers and keys, which expire."""

import contextvars
import functools
import itertools
import statistics
import time
import timeit
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Any

from google.api_core import exceptions as api

from ..._api.run import run_with_retry
from ..._client import Sender, own_rows
from ..._core.inside import after_commit
from ..._core.seam import SEAM
from ..._once.tables import COMMITS, FENCE, MARKER, commit_row
from ..._rules import failures
from ...idempotency import run_once
from ...policy import RetryPolicy
from .findings import Failed, Finding, check, send

_TWINS = 4
_TIMED_CALLS = 5
_OPTIONS: dict[str, Any] = {"transaction_tag": "spanner_retry.check"}
_KEYED = {**_OPTIONS, "idempotency_retention": timedelta(hours=1)}
_REPORT = "Please report this to the maintainers of spanner-retry, with this output."


class _Again(Exception):
    pass


class Exercises:
    def __init__(self, database: Any, open_another: Callable[[], Any]) -> None:
        self._database = database
        self._open_another = open_another

    def findings(self) -> Iterator[Finding]:
        yield check("a resent Commit", send, self._database, _resend_a_commit)
        yield check("a fence", send, self._database, _commit_after_a_fence)
        yield check("concurrent duplicates", self._duplicates)
        yield check("a retry", self._retry)
        yield check("times", self._times)

    def _duplicates(self) -> str:
        key, committed = _new_key(), list[str]()

        def pay(txn: Any, request: str) -> str:
            time.sleep(0.05)  # So that they overlap.
            after_commit(committed.append, receipt := SEAM.new_id())
            return receipt

        def call() -> str:  # Each has a session of its own, as another process would.
            return run_once(self._open_another(), key, pay, key, **_KEYED)

        with ThreadPoolExecutor(_TWINS) as threads:
            calls = [threads.submit(contextvars.copy_context().run, call) for _ in range(_TWINS)]
        results = {each.result() for each in calls}
        if len(committed) != 1 or results != set(committed):
            problem = f"{len(committed)} of {_TWINS} committed, with {len(results)} result(s)"
            raise Failed(problem, f"Do not rely on idempotency keys here. {_REPORT}")
        return f"1 of {_TWINS} committed, and all got its result"

    def _retry(self) -> str:
        attempts = itertools.count(1)

        def fail_once(txn: Any) -> None:
            _read(txn)
            if next(attempts) == 1:
                raise _Again

        try:
            run_with_retry(
                self._database, fail_once, policy=RetryPolicy(retry_on=_Again), **_OPTIONS
            )
        except (api.InvalidArgument, api.FailedPrecondition) as error:
            fix = f"Set GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW=false. {_REPORT}"
            raise Failed(f"it was refused: {error.message}", fix) from None
        return "it may follow on from its predecessor"

    def _times(self) -> str:
        plain = functools.partial(run_with_retry, self._database, _read, **_OPTIONS)
        calls: dict[str, Callable[[], None]] = {
            "plain": plain,
            "settled": functools.partial(plain, policy=RetryPolicy(settle_commits=True)),
            "keyed": lambda: run_once(self._database, _new_key(), _read, **_KEYED),
        }
        return ", ".join(f"{kind} {_median_ms(call):.1f} ms" for kind, call in calls.items())


async def _resend_a_commit(sender: Sender, session: str, until: float) -> str:
    commit = await _begin_with_marker(sender, session, SEAM.new_id(), until)
    first, second = await commit(), await _answer_to(commit)
    if first != second:
        problem = f"it had committed at {first}, and then got the answer {second}"
        raise Failed(problem, f"Use RetryPolicy(settle_commits=True) everywhere. {_REPORT}")
    return "it got the same answer"


async def _commit_after_a_fence(sender: Sender, session: str, until: float) -> str:
    commit = await _begin_with_marker(sender, session, marker := SEAM.new_id(), until)
    fence = commit_row(marker, FENCE)
    await own_rows.insert(sender, session, COMMITS.name, COMMITS.column_names, fence, until)
    answer = await _answer_to(commit)
    if not isinstance(answer, datetime | api.AlreadyExists):  # The emulator has ended it already.
        answer = await _answer_to(await _begin_with_marker(sender, session, marker, until))
    if not isinstance(answer, api.AlreadyExists):
        problem = f"a Commit that came after it got the answer {answer}"
        raise Failed(problem, f"Do not rely on settled commits or resolve() here. {_REPORT}")
    return "it stopped a late Commit"


def _begin_with_marker(
    sender: Sender, session: str, marker: str, until: float
) -> Awaitable[Callable[[], Awaitable[datetime]]]:
    row = commit_row(marker, MARKER)
    return own_rows.begin_to_insert(sender, session, COMMITS.name, COMMITS.column_names, row, until)


async def _answer_to(commit: Callable[[], Awaitable[datetime]]) -> datetime | Exception:
    """An outage is no answer, and starts the exercise again."""
    try:
        return await commit()
    except api.GoogleAPICallError as error:
        if failures.is_transient(error) or failures.is_cut_short(error):
            raise
        return error


def _read(txn: Any) -> None:
    from google.cloud.spanner_v1 import KeySet

    list(txn.read(COMMITS.name, ["id"], KeySet([[SEAM.new_id()]])))


def _new_key() -> str:
    return f"spanner-retry check {SEAM.new_id()}"


def _median_ms(call: Callable[[], None]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=_TIMED_CALLS)) * 1000
