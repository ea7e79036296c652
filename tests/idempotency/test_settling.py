"""`settle_commits=True`, and `resolve`."""

import dataclasses
from datetime import UTC, datetime, timedelta

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import CommitResponse

from spanner_retry import (
    CommitOutcomeUnknown,
    Health,
    HealthMonitor,
    RetriesExhausted,
    RetryBudget,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    current_attempt,
    deadline,
)
from spanner_retry._core.overrides import OVERRIDES
from spanner_retry.idempotency._settling import CommitId

from .. import wire_faults as wire
from ..harness import MOVED_ONCE, SELECT, SLACK, UNTOUCHED, said, time_limit
from ..wire_faults import forget_rpcs, inject

pytestmark = pytest.mark.with_tables
SETTLING = RetryPolicy(settle_commits=True, deadline=3, grace=1)
TIGHT = dataclasses.replace(SETTLING, deadline=0.5)


def markers(bank):
    return bank.table("SELECT kind, written_at FROM spanner_retry_commits ORDER BY written_at")


def is_fence(rpc):
    return not rpc.transaction_id


def unknown_after_effect(faults):
    wire.fail_after_effect(faults, "commit", "UNKNOWN")


def unknown_before_effect(faults):
    faults.fail("UNKNOWN", "commit")


@pytest.mark.parametrize("callback", ["transfer", "blind_transfer"])
def test_a_call_that_meets_no_fault_sends_no_extra_rpc(bank, sessions, callback):
    bank.run(lambda txn: None, policy=SETTLING)
    sent = []
    for policy in None, SETTLING:
        forget_rpcs(bank.faults)
        bank.run(getattr(bank, callback), policy=policy)
        sent.append([rpc.method for rpc in bank.wire()])
    assert sent[0] == sent[1]
    assert [kind for kind, _ in markers(bank)] == ["marker"]


APPLIED = {
    "UNKNOWN": unknown_after_effect,
    "no reply": lambda f: wire.swallow_reply(f, "commit"),
    "lost, then refused": lambda f: (
        f.lose_commit_reply(),
        f.fail("FAILED_PRECONDITION", "commit"),
    ),
    "lost, then not found": lambda f: (
        f.lose_commit_reply(),
        inject(f, "commit", lambda rpc: rpc.fail("ABORTED", "Transaction not found")),
    ),
    "lost with its session": lambda f: (f.lose_commit_reply(), wire.lose_session(f, "commit")),
    "the read hangs once": lambda f: (
        unknown_after_effect(f),
        inject(f, "read", lambda rpc: rpc.wait() or (), when=lambda rpc: rpc.method == "Read"),
    ),
}


@pytest.mark.parametrize("fault", APPLIED)
def test_a_marker_that_is_found_settles_the_call_as_committed(bank, sessions, fault):
    APPLIED[fault](bank.faults)
    stamps = []

    async def callback(txn):
        after_commit(lambda: stamps.append(current_attempt().commit_timestamp))
        return await bank.transfer(txn), txn

    result, txn = bank.run(callback, policy=TIGHT)

    assert (result, bank.receipts, bank.balances()) == ("moved", [1], MOVED_ONCE)
    assert markers(bank) == [["marker", stamps[0]]] == [["marker", txn.committed]]
    assert bank.elapsed < 1.5 + SLACK


def lose_the_fences_reply(faults):
    def action(rpc):
        list(rpc.forward())
        rpc.fail("UNAVAILABLE")

    inject(faults, "commit", action, when=is_fence)


@pytest.mark.parametrize(
    "more",
    [
        lambda f: None,
        lambda f: f.hang("rollback"),
        lambda f: f.abort("commit"),
        lose_the_fences_reply,
    ],
    ids=["alone", "the rollback hangs", "the fence is aborted", "the fence's reply is lost"],
)
def test_a_commit_with_no_marker_is_fenced_and_rerun(bank, sessions, spanner_no_backoff, more):
    unknown_before_effect(bank.faults)
    more(bank.faults)

    assert bank.run(bank.transfer, policy=dataclasses.replace(SETTLING, deadline=10)) == "moved"

    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert [kind for kind, _ in markers(bank)] == ["fence", "marker"]
    methods = [rpc.method for rpc in bank.wire()]
    assert methods[methods.index("Commit") :][:4] == ["Commit", "Read", "Rollback", "Commit"]


def test_a_commit_that_hangs_ends_as_not_committed_in_time(bank, sessions):
    bank.faults.hang("commit")
    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, policy=TIGHT)
    assert (bank.receipts, bank.balances()) == ([], UNTOUCHED)
    assert bank.elapsed < 1.5


def test_a_fenced_commit_that_is_delivered_late_fails(bank):
    bank.faults.hang("commit")
    with pytest.raises(RetriesExhausted):
        bank.run(bank.blind_transfer, policy=TIGHT)
    late = bank.wire("commit")[0].request

    with pytest.raises(api.GoogleAPICallError):
        bank.direct.spanner_api.commit(late)
    # Even in a transaction that is alive, as if the Rollback had never arrived.
    late.single_use_transaction = {"read_write": {}}
    with pytest.raises(api.AlreadyExists, match="spanner_retry_commits"):
        bank.direct.spanner_api.commit(late)
    assert bank.balances() == UNTOUCHED


def test_a_commit_that_arrives_between_the_read_and_the_fence_wins(bank):
    def deliver_it(rpc):
        bank.direct.spanner_api.commit(bank.wire("commit")[0].request)
        rpc.fail("UNAVAILABLE")

    unknown_before_effect(bank.faults)
    inject(bank.faults, "rollback", deliver_it)

    assert bank.run(bank.transfer, policy=SETTLING) == "moved"
    assert (bank.receipts, bank.balances(), len(bank.wire("commit"))) == ([1], MOVED_ONCE, 2)


def test_neither_an_empty_budget_nor_a_halted_monitor_stops_settling(bank):
    monitor = HealthMonitor()
    policy = dataclasses.replace(SETTLING, budget=RetryBudget(0, 0), health=monitor)

    async def callback(txn):
        await bank.transfer(txn)
        monitor._update(lambda states: states._enter(Health.HALTED))
        unknown_after_effect(bank.faults)
        bank.faults.fail("UNAVAILABLE", "read", times=3)

    bank.run(callback, policy=policy)
    assert bank.receipts == [1]


@pytest.mark.parametrize("applied", [True, False])
def test_an_interrupted_commit_is_settled_too(threads_bank, applied):
    bank = threads_bank

    def action(rpc):
        list(rpc.forward() if applied else ())
        rpc.wait(0.3)
        expire()
        return rpc.wait() or ()

    with time_limit(KeyboardInterrupt) as expire, pytest.raises(KeyboardInterrupt) as caught:
        inject(bank.faults, "commit", action)
        bank.faults.hang("commit")
        bank.run(bank.transfer, policy=SETTLING)

    assert said(caught.value) == ["committed" if applied else "not committed"]
    assert bank.receipts == ([1] if applied else [])


def leave_unknown(bank, *, applied):
    bank.table(SELECT)  # The emulator's first query in PostgreSQL is slow.

    async def callback(txn):
        await bank.transfer(txn)
        (unknown_after_effect if applied else unknown_before_effect)(bank.faults)
        bank.faults.outage()

    with pytest.raises(CommitOutcomeUnknown, match=r"idempotency\.resolve") as caught:
        bank.run(callback, policy=dataclasses.replace(SETTLING, deadline=0.7, grace=0.1))
    assert bank.elapsed < 0.8 + SLACK
    return caught.value.commit_id


class TestResolve:
    @pytest.mark.parametrize("applied", [True, False])
    @pytest.mark.parametrize("spanner_dialect", ["googlesql", "postgresql"])
    def test_resolve_gives_the_same_answer_each_time(self, bank, spanner_emulator, applied, caplog):
        commit_id = leave_unknown(bank, applied=applied)
        with deadline(0.2), pytest.raises(CommitOutcomeUnknown) as still:
            bank.resolve(commit_id)
        assert still.value.commit_id == commit_id

        connect = spanner_emulator.connect_async if bank.is_async else spanner_emulator.connect
        bank.database = connect(bank.direct)
        answers = [bank.resolve(text) for text in (commit_id, f" '{commit_id.upper()}'\n")]

        [[kind, written_at]] = markers(bank)
        assert (kind, answers) == (
            ("marker", [written_at] * 2) if applied else ("fence", [None] * 2)
        )
        assert (bank.receipts, bank.balances()) == ([], MOVED_ONCE if applied else UNTOUCHED)
        assert caplog.messages[-1].endswith("as committed" if applied else "as fenced")

    def test_resolve_refuses_an_id_that_it_cannot_answer_for(self, bank):
        now = datetime.now(UTC)
        good = CommitId(bank.database.name, "a" * 32, now + timedelta(hours=1))
        for text, problem in [
            *[(bad, "well-formed") for bad in (None, "", 7, "nonsense", str(good)[:-1])],
            *[(str(good).replace("a" * 32, f"{n:032x}"), "well-formed") for n in range(20)],
            *[(str(good._replace(database=f"d{n}")), "another database") for n in range(20)],
            (str(good._replace(expires=now)), "expired"),
        ]:
            with pytest.raises(TransactionUsageError, match=problem):
                bank.resolve(text)
        assert bank.wire() == []

    def test_a_commit_id_also_expires_by_the_servers_clock(self, bank, monkeypatch):
        stale = CommitId(bank.database.name, "a" * 32, datetime.now(UTC))
        monkeypatch.setattr(OVERRIDES, "utc_now", lambda: stale.expires - timedelta(days=1))
        with pytest.raises(TransactionUsageError, match="expired"):
            bank.resolve(str(stale))
        assert bank.wire("read") and markers(bank) == []

    def test_a_row_of_a_newer_format_decides_nothing(self, bank):
        with bank.direct.batch() as batch:
            columns = "id", "format_version", "kind", "written_at"
            batch.insert(
                "spanner_retry_commits", columns, [["a" * 32, 2, "fence", datetime(2020, 1, 1)]]
            )
        commit_id = CommitId(bank.database.name, "a" * 32, datetime.now(UTC) + timedelta(1))
        with pytest.raises(TransactionUsageError, match="Upgrade"):
            bank.resolve(str(commit_id))


def test_without_a_marker_there_is_no_commit_id(bank):
    unknown_before_effect(bank.faults)
    with pytest.raises(CommitOutcomeUnknown) as caught:
        bank.run(bank.transfer)
    assert caught.value.commit_id is None


def test_a_fence_that_is_asked_to_commit_again_has_not_committed(bank):
    def ask_again(rpc):
        yield CommitResponse.serialize(CommitResponse(precommit_token={"precommit_token": b"t"}))

    unknown_before_effect(bank.faults)
    inject(bank.faults, "commit", ask_again, when=is_fence)
    bank.run(bank.transfer, policy=SETTLING)
    assert [kind for kind, _ in markers(bank)] == ["fence", "marker"]
