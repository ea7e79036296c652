"""Raises a host's exception at each function entry of the package in turn, from a signal handler.

    python -m tests.sweep

runs every path, with every kind of exception, on both drivers. `make test` runs a part of that.
"""

import asyncio
import functools
import gc
import itertools
import logging
import os
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from google.api_core.exceptions import Aborted
from google.cloud.spanner_v1 import PingingPool
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

import spanner_retry
from spanner_retry import (
    Health,
    HealthMonitor,
    RetryBudget,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    after_rollback,
    current_attempt,
    schema,
)
from spanner_retry._core.runtime.drivers import _tasks
from spanner_retry.outbox import Relay, durable
from spanner_retry.testing import Emulator, FaultProxy

from . import wire_faults as wire
from .harness import DDL, MULTIPLEXED, Bank, Fixed, done, rows, said
from .wire_faults import forget_rpcs

PACKAGE = str(Path(spanner_retry.__file__).parent)
LEASE = 1
_trap = ContextVar("trap")


class TimeLimit(TimeoutError, RuntimeError, ValueError):
    """An ordinary exception, of classes that the package has reasons to catch."""


class LooksAborted(Aborted):
    def __init__(self):
        super().__init__("Raised by a signal handler")


class Declined(Exception):
    pass


KINDS = [TimeLimit, KeyboardInterrupt, LooksAborted]


def halt(run):
    states = run.monitor._states
    run.monitor._update(lambda states: states._enter(Health.HALTED))
    states._last_probe -= 10


@dataclass
class Route:
    prepare: object = lambda run: None
    declines: bool = False
    blind: bool = False
    keyed: bool = False
    durable: bool = False
    reads: bool = False


# These run for each object and each instruction, so only the first two entries of each count.
ONLY_IN_MEMORY = "/_rerun/", "/objects.py"
PATHS = {
    "commit": Route(),
    "abort": Route(lambda run: (run.faults.abort("query"), run.faults.abort("commit"))),
    "fail": Route(declines=True),
    "abort, then fail": Route(lambda run: run.faults.abort("commit"), declines=True),
    "refused": Route(lambda run: run.faults.fail("FAILED_PRECONDITION", "commit"), blind=True),
    "lost reply": Route(lambda run: run.faults.lose_commit_reply(), blind=True),
    "unknown": Route(lambda run: run.faults.fail("UNKNOWN", "commit"), blind=True),
    "resend": Route(lambda run: run.faults.fail("UNAVAILABLE", "query")),
    "lost session": Route(lambda run: wire.lose_session(run.faults, "commit"), blind=True),
    "settled": Route(
        lambda run: wire.fail_after_effect(run.faults, "commit", "UNKNOWN"), blind=True, keyed=True
    ),
    "fenced": Route(lambda run: run.faults.fail("UNKNOWN", "commit"), blind=True, keyed=True),
    "keyed, then fail": Route(declines=True, blind=True, keyed=True),
    "health probe": Route(halt, blind=True),
    "durable": Route(blind=True, durable=True),
    "read": Route(lambda run: run.faults.fail("UNAVAILABLE", "query"), reads=True),
    "read, lost session": Route(lambda run: wire.lose_session(run.faults, "query"), reads=True),
}


def background_jobs():
    threads = [thread for thread in threading.enumerate() if thread.name == "spanner_retry"]
    return {*threads, *_tasks}


def is_inside_grpcs_lock(frame):
    """gRPC starts a thread for each stream, and its channel survives no error meanwhile.

    That is as true of its own code there, and of `Thread.start`, as of our wrapper around that.
    """
    callers = [each.f_code.co_name for each, _ in itertools.islice(traceback.walk_stack(frame), 8)]
    return "_run_channel_spin_thread" in callers


def is_in_a_task_of_grpcs(frame):
    """Ctrl-C in any task ends the whole loop. Only in our own can we do anything about that."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    in_the_task = list(itertools.takewhile(lambda file: file != asyncio.events.__file__, files))
    return "grpc/aio" in in_the_task[-1]


class Trap:
    """Raises `error` at the `point`th function entry of the package.

    A coroutine that resumes counts as entered, though no real signal lands there. The coroutines
    below it are then dropped, and they must not spring a later trap as they are collected.
    """

    def __init__(self, point, error):
        self.error, self.where = error, None
        self._entries_left, self._times = point, Counter()

    def __enter__(self):
        gc.disable()
        _trap.set(self)
        self._handler = signal.signal(signal.SIGUSR1, self._raise)
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, self._handler)
        _trap.set(None)
        gc.enable()

    def _raise(self, number, frame):
        raise self.error

    def _trace(self, frame, event, argument):
        code = frame.f_code
        if self.where or not code.co_filename.startswith(PACKAGE) or _trap.get(None) is not self:
            return
        self._times[id(code)] += 1
        if self._times[id(code)] > 2 and any(part in code.co_filename for part in ONLY_IN_MEMORY):
            return
        self._entries_left -= 1
        is_ctrl_c = isinstance(self.error, KeyboardInterrupt)
        if self._entries_left >= 0 or is_inside_grpcs_lock(frame):
            return
        if not (is_ctrl_c and is_in_a_task_of_grpcs(frame)):
            self.where = f"{code.co_qualname}:{frame.f_lineno}"
            signal.raise_signal(signal.SIGUSR1)


class Sweep:
    def __init__(self, bank, path, kind):
        self.bank, self.faults, self.route, self.kind = bank, bank.faults, PATHS[path], kind
        self.path = path
        self.monitor = HealthMonitor(reconcile=lambda: True)
        self.policy = RetryPolicy(
            deadline=5,
            backoff=Fixed(0),
            budget=RetryBudget(reserve=10**6),
            health=self.monitor,
        )
        self.other_jobs = background_jobs()
        self.hooks, self.claims, self.problems = Counter(), {}, []
        self.queued, self.undone = {}, Counter()  # The attempts that have a rollback hook.
        self.count_durably = durable("sweep", lease=LEASE)(lambda keys: self.hooks.update(keys))

    async def write(self, txn, key):
        after_commit(self.count_durably if self.route.durable else self.hooks.update, [key])
        after_rollback(self.undone.update, [(key, number := current_attempt().number)])
        self.queued[key] = number
        if not self.route.blind:
            await rows(txn.execute_sql("SELECT 1"))
            await done(txn.execute_update(f"INSERT INTO Ledger (Id) VALUES ('{key}/dml')"))
        txn.insert("Ledger", ["Id"], [[f"{key}/{uuid.uuid4()}"]])
        if self.route.declines and not wire.is_yet_to_fire(self.faults):
            raise Declined

    async def read(self, snapshot):
        return await rows(snapshot.execute_sql("SELECT 1"))

    async def interrupt_at(self, point):
        """Whether the call had that many points."""
        bank, key, caught = self.bank, uuid.uuid4().hex[:16], None
        wire.forget_faults(self.faults)
        forget_rpcs(self.faults)
        self.route.prepare(self)
        trap = Trap(point, self.kind())
        try:
            keyed = functools.partial(bank.call_once, key, idempotency_fingerprint=key)
            call = keyed if self.route.keyed else bank.call
            with trap:
                if self.route.reads:
                    await done(bank.read(self.read, policy=self.policy))
                else:
                    await done(call(self.write, key, policy=self.policy, contention_key="k"))
        except BaseException as error:
            caught = error
        self.faults.clear()
        if trap.where is None:
            assert not isinstance(caught, TransactionUsageError), "the path was never taken"
            return False

        self.claims[key] = trap.where, (answers := said(caught))
        # The Commit of an earlier, interrupted call may reach the proxy only now.
        was_sent = any(key in str(rpc.request) for rpc in bank.wire("commit"))
        if caught is not trap.error:
            self.problems.append(f"{trap.where}: came out as {caught!r}")
        elif len(answers) > (not self.route.reads) or (was_sent and not answers):
            self.problems.append(f"{trap.where}: its notes say {answers}")
        if current_attempt() or trace.get_current_span().is_recording():
            self.problems.append(f"{trap.where}: the caller's context was left changed")
        try:
            await self.check_nothing_is_held()
        except Exception as error:
            self.problems.append(f"{trap.where}: the next call raised {error!r}")
        return True

    async def check_nothing_is_held(self):
        bank = self.bank
        await bank.until(lambda: background_jobs() <= self.other_jobs)
        if self.monitor.state is not Health.NORMAL:  # The next caller must get to probe.
            halt(self)
        await done(bank.call(lambda txn: None, policy=self.policy, contention_key="k"))
        self.monitor.resume()
        if os.environ[MULTIPLEXED[1]].lower() == "false":
            await bank.until(bank.database._pool._sessions.qsize)
            created = [rpc for rpc in bank.wire("session") if rpc.method == "CreateSession"]
            # Under asyncio, a trap can also drop the reply that brings the replacement.
            replacements = (1 + bank.is_async) * ("lost session" in self.path)
            assert len(created) <= replacements, "a session was lost"

    def run(self, points):
        """Returns how many points were tried, and what went wrong."""

        async def sweep():
            await done(self.bank.call(lambda txn: None))
            for point in points:
                if not await self.interrupt_at(point):
                    return

        coroutine = sweep()
        meters = MeterProvider(shutdown_on_exit=False)
        with mock.patch.object(metrics, "get_meter_provider", lambda: meters):
            self.bank.finish(coroutine) if self.bank.is_async else next(coroutine.__await__(), None)
        if self.route.durable:
            time.sleep(LEASE)
            Relay(self.bank.direct).drain()
        written = Counter(key.split("/")[0] for (key,) in self.bank.table("SELECT Id FROM Ledger"))
        whole = 1 if self.route.blind else 2
        for key, (where, answers) in self.claims.items():
            allowed = {"committed": [(whole, 1)], "unknown": [(0, 0), (whole, 0)]}
            if self.route.durable:  # At least once, even if the call could not tell.
                allowed = {"committed": [(1, 1), (1, 2)], "unknown": [(0, 0), (1, 1)]}
            if (written[key], self.hooks[key]) not in allowed.get("".join(answers), [(0, 0)]):
                self.problems.append(
                    f"{where}: {answers}, {written[key]} rows, {self.hooks[key]} hooks"
                )
            last = self.queued.get(key, 0) - (answers in (["committed"], ["unknown"]))
            undone = sorted(number for each, number in self.undone.elements() if each == key)
            if undone != list(range(1, last + 1)):
                self.problems.append(f"{where}: {answers}, and attempts {undone} were undone")
        return len(self.claims), self.problems


def main(paths):
    logging.disable()
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    traced = {"observability_options": {"tracer_provider": TracerProvider()}}
    setups = {
        "threads": (TimeLimit, "pooled", {}),
        "threads, traced": (KeyboardInterrupt, "multiplexed", traced),
        "threads, fixed pool": (LooksAborted, "fixed", {}),
        "asyncio": (KeyboardInterrupt, "pooled", {}),
        "asyncio, traced": (TimeLimit, "multiplexed", traced),
    }
    total = failed = 0
    with Emulator() as emulator, asyncio.Runner() as loop, FaultProxy(emulator.host) as faults:
        for path, (name, (kind, sessions, options)) in itertools.product(paths, setups.items()):
            os.environ.update(dict.fromkeys(MULTIPLEXED, str(sessions == "multiplexed")))
            faults.clear()
            direct, is_async = (
                emulator.create_database([*DDL, *schema.ddl()]),
                name.startswith("asyncio"),
            )
            if is_async and PATHS[path].durable:
                kind = TimeLimit  # Ctrl-C in the task that keeps the leases would end this loop.
            options = {"pool": PingingPool(size=1)} if sessions == "fixed" else options
            connect = emulator.connect_async if is_async else emulator.connect
            database = connect(direct, via=faults.host, **options)
            bank = Bank(database, direct, faults, loop if is_async else None)
            points, problems = Sweep(bank, path, kind).run(itertools.count())
            print(f"{path}; {name}: {points} points", *problems, sep="\n  ", flush=True)
            total, failed = total + points, failed + len(problems)
    print(f"{total} points, {failed} problems")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or PATHS))
