"""How settling, and the search for a rival, spend the time that is left. That time is virtual."""

import asyncio
from datetime import timedelta

import pytest
from google.api_core import exceptions as api

from spanner_retry import (
    CommitOutcomeUnknown,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    idempotency,
    run_with_retry_async,
    schema,
)

from ..harness import said
from ..model import Network, Spanner, World, connect
from ..model.world import START

POLICY = RetryPolicy(settle_commits=True, deadline=60, grace=4)
BEGAN = 1000.0


class Script:
    """The model of Spanner, with a list of what becomes of each method's next requests."""

    def __init__(self):
        self.world = World(1)
        self.server = Spanner(self.world, schema.TABLES)
        self.network = Network(self.server)
        self._send, self.network.call = self.network.call, self._call
        self.fates = {}
        self.hung = []  # The method of each request that hung, and the seconds that it was given.
        self.methods = []
        self.receipts = []

    async def _call(self, method, request, timeout):
        self.methods.append(method)
        fate = self.fates[method].pop(0) if self.fates.get(method) else "answered"
        if fate == "hangs":
            self.hung.append((method, timeout))
            await asyncio.sleep(timeout)
            raise api.DeadlineExceeded("Deadline Exceeded")
        if fate == "denied":
            raise api.PermissionDenied("No grant")
        if fate == "slow":
            await asyncio.sleep(1)
        if fate == "dropped":
            raise api.Unknown("The connection broke")
        reply = await self._send(method, request, timeout)
        if fate == "applied":
            raise api.Unknown("The connection broke")
        return reply

    def write(self, txn):
        txn.insert_or_update(
            "spanner_retry_floors", ["id", "format_version", "empty_until"], [["a", 1, START]]
        )
        after_commit(self.receipts.append, "sent")

    def call(self, policy=POLICY):
        return run_with_retry_async(self.database, self.write, policy=policy)

    def run(self, scenario):
        async def main():
            self.database = await connect(self.network)
            await asyncio.sleep(BEGAN - self.world.now)
            return await scenario()

        return self.world.run(main())

    @property
    def elapsed(self):
        return self.world.now - BEGAN


@pytest.fixture
def script():
    return Script()


def about(seconds):
    return pytest.approx(seconds, abs=0.2)


def test_each_request_that_hangs_leaves_time_for_the_next(script):
    script.fates = {"commit": ["dropped", "hangs"], "read": ["hangs"], "rollback": ["hangs"]}
    script.run(script.call)
    assert script.hung == [("read", about(32)), ("rollback", about(1)), ("commit", about(15.5))]
    assert (script.methods.count("rollback"), script.receipts) == (1, ["sent"])


def test_with_little_time_left_the_rollback_takes_a_quarter_of_it(script):
    script.fates = {"commit": ["dropped"], "rollback": ["hangs"]}
    script.run(lambda: script.call(RetryPolicy(settle_commits=True, deadline=1.6, grace=0.4)))
    assert script.hung == [("rollback", pytest.approx(0.5, abs=0.02))]


@pytest.mark.parametrize(
    ("read", "ending", "seconds"), [("slow", "committed", 1), ("hangs", "unknown", 0.5 + 4)]
)
def test_cancellations_leave_settling_the_grace(script, read, ending, seconds):
    script.fates = {"commit": ["applied"], "read": [read]}

    async def scenario():
        for when in 0.5, 0.6, 0.7, 0.8, 0.9:
            asyncio.get_running_loop().call_later(when, asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError) as raised:
            await script.call()
        assert (said(raised.value), script.elapsed) == ([ending], about(seconds))

    script.run(scenario)


def test_a_marker_that_cannot_be_read_leaves_the_outcome_unknown_at_once(script, caplog):
    script.fates = {"commit": ["applied"], "read": ["denied"] * 9}

    async def scenario():
        with pytest.raises(CommitOutcomeUnknown) as raised:
            await script.call()
        assert (script.elapsed, script.receipts) == (about(0), [])
        assert "could not be settled: google.api_core.exceptions.PermissionDenied" in caplog.text
        with pytest.raises(api.PermissionDenied):
            await idempotency.resolve_async(script.database, raised.value.commit_id)

    script.run(scenario)


def test_a_commit_id_lasts_six_and_a_half_days_and_knows_when_it_was_sent(script):
    script.fates = {"commit": ["applied"], "read": ["denied"]}

    async def scenario():
        with pytest.raises(CommitOutcomeUnknown) as first:
            await script.call()
        commit_id = first.value.commit_id

        script.fates["read"] = ["hangs"] * 99
        with pytest.raises(CommitOutcomeUnknown) as second:
            await idempotency.resolve_async(script.database, commit_id)
        assert second.value.sent_at == START + timedelta(seconds=BEGAN)

        script.fates.clear()
        await asyncio.sleep(6.5 * 86_400 - script.elapsed - 2)
        assert await idempotency.resolve_async(script.database, commit_id) is not None
        await asyncio.sleep(4)
        with pytest.raises(TransactionUsageError, match="expired"):
            await idempotency.resolve_async(script.database, commit_id)

    script.run(scenario)


def test_a_search_for_a_rival_that_hangs_leaves_time_for_another(script):
    script.fates = {"read": ["answered", "hangs"]}

    def decline(txn, order):
        raise LookupError

    async def scenario():
        with pytest.raises(LookupError) as raised:
            await idempotency.run_once_async(script.database, "k", decline, 1, policy=POLICY)
        assert not hasattr(raised.value, "__notes__")

    script.run(scenario)
    assert script.hung == [("read", about(32))]
