"""`--spanner-replay`: aborting every transaction once, and comparing the work of its two attempts.

Both attempts get the same answers, so a callback that is safe to run again does the same work.
"""

import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

import pytest
from google.api_core.exceptions import Aborted
from google.protobuf.json_format import MessageToJson

from .._core.context import this_attempt
from .._core.options import Options
from .._core.overrides import OVERRIDES, PluginAbort
from .._core.participant import Run
from .._core.runtime.callables import name_of
from .._core.runtime.drivers import ASYNCIO, THREADED, Driver, run_to_end
from .._rerun.work import Work, without_noise


def replay_transactions(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Turn the replay on, and return a list that gets a message for each rerun that differs."""
    differences: list[str] = []
    monkeypatch.setattr(OVERRIDES, "rewrite_call", functools.partial(_replayed, differences))
    for module, asynchronous in ("session", False), ("_async.session", True):
        session = import_module(f"google.cloud.spanner_v1.{module}").Session
        replayed = _replaying(session.run_in_transaction, asynchronous, differences)
        monkeypatch.setattr(session, "run_in_transaction", replayed)
    return differences


def _replayed(
    differences: list[str], callback: Run, name: str, options: Options, asynchronous: bool
) -> tuple[Run, Options]:
    """Return the callback and the options with which one of our calls is replayed."""
    policy = options.policy
    if policy.max_attempts == 1:  # Such a callback is never run twice.
        return callback, options
    # The replay is ours, so it must use up none of the test's own limits.
    attempts = policy.max_attempts and policy.max_attempts + 1
    policy = dataclasses.replace(policy, max_attempts=attempts, budget=None)
    replay = _Replay(callback, name, differences, is_our_call=True)
    run = replay.run_async if asynchronous else replay.run
    return run, dataclasses.replace(options, policy=policy)


def _replaying(
    run_in_transaction: Callable[..., Any], asynchronous: bool, differences: list[str]
) -> Callable[..., Any]:
    """Wrap the client's own `run_in_transaction`, for code that has not migrated."""

    def run(session: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("timeout_secs") != 0:  # A timeout of 0 allows only one attempt.
            replay = _Replay(func, name_of(func), differences, is_our_call=False)
            func = replay.run_async if asynchronous else replay.run
            kwargs.setdefault("default_retry_delay", 0)
        return run_in_transaction(session, func, *args, **kwargs)

    return run


class _WorkAndReads(Work):
    """An attempt's work, and what it read before any DML, which only a rival's write changes."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[str, str] = {}
        self._has_written = False

    def answered(self, request: Any, answer: Any, *, writes: bool) -> None:
        super().answered(request, answer, writes=writes)
        self._has_written |= writes
        if not (self._has_written or isinstance(answer, Exception)):
            asked = [getattr(request, name, "") for name in ("sql", "params", "table", "key_set")]
            rows = answer.values if hasattr(answer, "values") else answer.rows
            question = without_noise(str(asked))
            text = without_noise(" ".join(map(MessageToJson, rows)))
            self.reads[question] = self.reads.get(question, "") + text

    def saw_a_rival(self, first: "_WorkAndReads") -> bool:
        """Tell whether a query got another answer than it did in the first run."""
        return any([first.reads.get(asked, text) != text for asked, text in self.reads.items()])


class _Replay:
    """Runs one callback, aborts its first run, and compares each later run with the first."""

    def __init__(
        self, callback: Callable[..., Any], name: str, differences: list[str], *, is_our_call: bool
    ) -> None:
        self._callback, self._name, self._differences = callback, name, differences
        self._is_our_call = is_our_call
        self._first: _WorkAndReads | None = None
        self._first_lines: list[str] = []

    def run(self, txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = self._listen()
        return run_to_end(self._end(THREADED, work, txn, self._callback(txn, *args, **kwargs)))

    async def run_async(self, txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        work, result = self._listen(), self._callback(txn, *args, **kwargs)
        result = await result if inspect.isawaitable(result) else result
        return await self._end(ASYNCIO, work, txn, result)

    def _listen(self) -> _WorkAndReads:
        work = _WorkAndReads()
        if self._is_our_call:
            this_attempt().transaction.add_listener(work)
        return work

    async def _end(self, driver: Driver, work: _WorkAndReads, txn: Any, result: object) -> object:
        """Record a run that has returned. Abort the first, and compare any other with that one."""
        work.returned(result)
        attempt = this_attempt().attempt if self._is_our_call else None
        if attempt is not None:
            work.hooks = attempt.hooks + attempt.stored_hooks
        else:
            for mutation in txn._mutations:
                work.buffered(mutation)
        if self._first is not None:
            if (attempt is None or attempt.may_commit) and not work.saw_a_rival(self._first):
                self._compare(self._first_lines, work.lines())
            return result
        self._first, self._first_lines = work, work.lines()
        if attempt is None:
            await driver.call(txn.rollback)
        # The client's own retry loops match the exact class, so they get no subclass.
        kind: Any = Aborted if attempt is None else PluginAbort
        raise kind("Aborted once, by spanner-replay", errors=[None])

    def _compare(self, first: list[str], second: list[str]) -> None:
        """Report the first difference. The order does not count, since tasks may take any."""
        only_first, only_second = Counter(first) - Counter(second), Counter(second) - Counter(first)
        if only_first or only_second:
            self._differences.append(
                f"{self._name} did other work when --spanner-replay ran it again, so it is not "
                "safe to run twice. It may change a global, `self` or a library's object.\n"
                f"  First attempt:  {next(iter(only_first), '(nothing like it)')}\n"
                f"  Second attempt: {next(iter(only_second), '(nothing like it)')}"
            )
