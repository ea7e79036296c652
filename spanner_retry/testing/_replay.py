"""Aborting every transaction once, just before its commit, on any database."""

import dataclasses
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import pytest
from google.api_core.exceptions import Aborted

from .._core.options import Options
from .._core.participant import Run
from .._core.seam import SEAM, Replay


def replay_transactions(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(SEAM, "rewrite_call", _replayed)
    for module, asynchronous in ("session", False), ("_async.session", True):
        session = import_module(f"google.cloud.spanner_v1.{module}").Session
        replayed = _replaying(session.run_in_transaction, asynchronous)
        monkeypatch.setattr(session, "run_in_transaction", replayed)


def _replayed(callback: Run, options: Options, asynchronous: bool) -> tuple[Run, Options]:
    policy = options.policy
    if policy.max_attempts == 1:  # Such a callback is never run twice.
        return callback, options
    # The replay is ours, so it must use up none of the test's own limits.
    attempts = policy.max_attempts and policy.max_attempts + 1
    policy = dataclasses.replace(policy, max_attempts=attempts, budget=None)
    callback = _aborted_once(callback, asynchronous, roll_back=False)
    return callback, dataclasses.replace(options, policy=policy)


def _replaying(run_in_transaction: Callable[..., Any], asynchronous: bool) -> Callable[..., Any]:
    """For code that still calls the client's own `run_in_transaction`."""

    def run(session: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("timeout_secs") != 0:  # That means one attempt.
            func = _aborted_once(func, asynchronous, roll_back=True)
            kwargs.setdefault("default_retry_delay", 0)
        return run_in_transaction(session, func, *args, **kwargs)

    return run


def _aborted_once(
    callback: Callable[..., Any], asynchronous: bool, *, roll_back: bool
) -> Callable[..., Any]:
    kind: Any = Aborted if roll_back else Replay  # The client's own loops match the exact class.
    aborts = [kind("Aborted once, by spanner-replay", errors=[None])]

    def run(txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = callback(txn, *args, **kwargs)
        if aborts:
            if roll_back:
                txn.rollback()
            raise aborts.pop()
        return result

    async def run_async(txn: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = callback(txn, *args, **kwargs)
        if inspect.isawaitable(result):
            result = await result
        if aborts:
            if roll_back:
                await txn.rollback()
            raise aborts.pop()
        return result

    return run_async if asynchronous else run
