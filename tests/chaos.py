"""Moves money under random faults, and checks every call's report against the database.

    python -m tests.chaos [calls] [settle]

The seed fixes the transfers and the sequence of faults. Which call meets which fault also
depends on scheduling.
"""

import asyncio
import dataclasses
import gc
import logging
import os
import sys
import threading
import time
import tracemalloc
from collections import Counter
from random import Random

from google.cloud.spanner_v1 import KeySet

from spanner_retry import CommitOutcomeUnknown, RetriesExhausted, RetryPolicy, after_commit, schema
from spanner_retry.testing import Emulator, FaultProxy

from .harness import DDL, MULTIPLEXED, SLACK, Bank, done, rows
from .wire_faults import cut_connections, forget_rpcs, inject

ACCOUNTS = [f"account-{number}" for number in range(5)]
OPENING = 1_000_000
MANNERS = ["plain"] * 18 + ["swallows errors", "declines"]
POLICY = RetryPolicy(deadline=1.0, grace=0.3)


class Declined(Exception):
    pass


def unleash(faults, rng):
    """Returns a counter of the faults that fire."""
    fired = Counter()

    def reply_lost(rpc):
        list(rpc.forward())
        rpc.fail("UNAVAILABLE")

    def reply_unknown(rpc):
        list(rpc.forward())
        rpc.fail("UNKNOWN")

    def abort(rpc):
        if not rpc.can_abort:
            return rpc.forward()
        rpc.roll_back()
        return rpc.fail("ABORTED")

    def hang_before(rpc):
        rpc.wait()
        return ()

    def hang_after(rpc):
        list(rpc.forward())
        return hang_before(rpc)

    def connection_dropped(rpc):
        list(rpc.forward())
        cut_connections(faults)
        return hang_before(rpc)

    def unavailable(rpc):
        rpc.fail("UNAVAILABLE")

    odds = {
        abort: 0.03,
        unavailable: 0.02,
        reply_lost: 0.02,
        reply_unknown: 0.002,
        connection_dropped: 0.002,
        hang_before: 0.001,
        hang_after: 0.001,
    }

    def act(rpc):
        [fault] = rng.choices(list(odds), list(odds.values()))
        if fault is reply_unknown and rpc.method != "Commit":
            fault = reply_lost
        fired[fault.__name__] += 1
        return fault(rpc)

    def strikes(rpc):
        return "session" not in rpc.kinds and rng.random() < sum(odds.values())

    inject(faults, "any", act, times=None, when=strikes)
    return fired


def run_round(bank, rng, calls, workers, settle=False):
    """One batch of transfers on emptied tables. Returns how each kind of ending counted."""
    with bank.direct.batch() as batch:
        batch.delete("Accounts", KeySet(all_=True))
        batch.delete("Ledger", KeySet(all_=True))
        if settle:
            batch.delete("spanner_retry_commits", KeySet(all_=True))
        batch.insert("Accounts", ["Id", "Balance"], [[name, OPENING] for name in ACCOUNTS])
    plans = [
        (f"{call}", *rng.sample(ACCOUNTS, 2), rng.randint(1, 99), rng.choice(MANNERS))
        for call in range(calls)
    ]
    policy, commit_ids = dataclasses.replace(POLICY, settle_commits=settle), {}
    todo, reports, hooks, overruns = iter(plans), {}, Counter(), []

    async def transfer(txn, call, source, target, amount, manner):
        after_commit(hooks.update, [call])
        try:
            await done(
                txn.execute_update(
                    f"UPDATE Accounts SET Balance = Balance - {amount} WHERE Id = '{source}'"
                )
            )
        except Exception:
            if manner != "swallows errors":
                raise
        if manner == "declines":
            raise Declined
        [[balance]] = await rows(
            txn.execute_sql(f"SELECT Balance FROM Accounts WHERE Id = '{target}'")
        )
        txn.update("Accounts", ["Id", "Balance"], [[target, balance + amount]])
        # A new key for each attempt, so that a second commit would show as a second row.
        txn.insert("Ledger", ["Id", "Amount"], [[f"{call}/{os.urandom(8).hex()}", amount]])

    async def worker():
        for plan in todo:
            started = time.monotonic()
            try:
                await done(bank.call(transfer, *plan, policy=policy))
                reports[plan[0]] = "committed"
            except CommitOutcomeUnknown as error:
                reports[plan[0]], commit_ids[plan[0]] = "unknown", error.commit_id
            except (RetriesExhausted, Declined) as error:
                reports[plan[0]] = type(error).__name__
            overruns.append(time.monotonic() - started - POLICY.deadline - POLICY.grace)

    assert bank.together(*[worker] * workers) == [None] * workers

    resolved = {call: bank.resolve(text) for call, text in commit_ids.items() if settle}
    ledger = Counter(key.split("/")[0] for (key,) in bank.table("SELECT Id FROM Ledger"))
    expected, endings = dict.fromkeys(ACCOUNTS, OPENING), Counter()
    for call, source, target, amount, _ in plans:
        report = reports[call]
        assert ledger[call] <= 1, f"call {call} committed twice"
        assert hooks[call] == (report == "committed"), f"call {call}: {report}, {hooks[call]} hooks"
        if report == "unknown":
            assert not settle or ledger[call] == bool(resolved[call]), f"{call} resolved wrongly"
            report += ", applied" if ledger[call] else ", not applied"
        else:
            assert ledger[call] == (report == "committed"), f"call {call} was reported {report}"
        expected[source] -= amount * ledger[call]
        expected[target] += amount * ledger[call]
        endings[report] += 1
    assert bank.balances() == expected, "a transfer committed in part"
    assert max(overruns) < SLACK
    return endings, max(overruns)


def soak(calls, settle, per_round=1000):
    """Four clients take turns, and live through the whole run, so that a leak would show."""
    logging.getLogger("spanner_retry").setLevel(logging.CRITICAL)
    rng, endings, worst = Random(1), Counter(), 0.0
    with Emulator() as emulator, asyncio.Runner() as loop, FaultProxy(emulator.host) as faults:
        fired, banks = unleash(faults, Random(2)), []
        for multiplexed in False, True:
            for connect, runner in (emulator.connect, None), (emulator.connect_async, loop):
                direct = emulator.create_database([*DDL, *schema.ddl()])
                bank = Bank(connect(direct, via=faults.host), direct, faults, runner)
                banks.append((bank, multiplexed))
        tracemalloc.start()
        for number in range(calls // per_round):
            bank, multiplexed = banks[number % len(banks)]
            os.environ.update(dict.fromkeys(MULTIPLEXED, str(multiplexed)))
            ended, overrun = run_round(bank, rng, per_round, 1 if multiplexed else 4, settle)
            endings, worst = endings + ended, max(worst, overrun)
            forget_rpcs(faults)
            gc.collect()
            threads = [t for t in threading.enumerate() if not t.name.startswith("fault-proxy")]
            print(
                f"{endings.total():>6} calls, {len(threads)} threads, "
                f"{tracemalloc.get_traced_memory()[0] / 1e6:.2f} MB of Python heap",
                flush=True,
            )
    print(f"endings: {dict(endings)}\nfaults: {dict(fired)}")
    print(f"latest return: {worst * 1000:.0f} ms after deadline + grace")


if __name__ == "__main__":
    soak(int(sys.argv[1]) if sys.argv[1:] else 20_000, "settle" in sys.argv)
