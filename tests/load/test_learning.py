import pytest
from google.cloud.spanner_v1 import KeySet

from spanner_retry import HealthMonitor, RetriesExhausted, RetryPolicy
from spanner_retry._load import learned_queue as hot_statements
from spanner_retry._load.learned_queue import _shared

from ..harness import SELECT, Fixed, done, rows, set_balance
from ..wire_faults import forget_rpcs

LEARNS = RetryPolicy(learn_contention=True)
FIRST_STATEMENTS = {
    "query": lambda txn, id: rows(
        txn.execute_sql("SELECT Id FROM Ledger WHERE Id = @id", {"id": id})
    ),
    "read": lambda txn, id: rows(txn.read("Accounts", ["Balance"], KeySet([[id]]))),
    "dml": lambda txn, id: done(txn.execute_update("DELETE Ledger WHERE Id = @id", {"id": id})),
    "batch": lambda txn, id: done(txn.batch_update([f"DELETE Ledger WHERE Id = '{id}'"])),
}


@pytest.fixture(autouse=True)
def lines():
    _shared.hot.lines.clear()
    yield _shared.hot.lines
    assert not [line for line in _shared.hot.lines.values() if line.waiting or line.running]


@pytest.fixture
def block(bank, lines, monkeypatch):
    """Makes a callback's first statement hot, and takes the only turn at it."""
    monkeypatch.setattr(hot_statements, "_LONGEST_TURN", 60)

    def block(call):
        bank.faults.abort("commit")
        call()
        [line] = lines.values()
        line.width, line.running[hot_statements.Ticket(None, 0)] = 1, float("inf")
        return line

    yield block
    for line in lines.values():
        line.running.clear()


@pytest.mark.parametrize("kind", FIRST_STATEMENTS)
def test_only_the_same_statement_and_values_wait_and_only_until_the_deadline(bank, block, kind):
    async def callback(txn, id):
        await FIRST_STATEMENTS[kind](txn, id)

    block(lambda: bank.run(callback, "hot", policy=LEARNS))
    bank.run(callback, "cold", policy=LEARNS)
    bank.run(callback, "hot")
    forget_rpcs(bank.faults)
    health = HealthMonitor(window=1)
    policy = RetryPolicy(learn_contention=True, deadline=0.3, health=health)
    with pytest.raises(RetriesExhausted):
        bank.run(callback, "hot", policy=policy)
    assert (bank.wire(), health.state.name) == ([], "NORMAL")


@pytest.mark.with_tables
def test_calls_with_different_idempotency_keys_share_a_line(bank, block):
    async def pay(txn, amount):
        await bank.transfer(txn)

    block(lambda: bank.once("a", pay, 1, policy=LEARNS))
    with pytest.raises(RetriesExhausted):
        bank.once("b", pay, 2, policy=RetryPolicy(learn_contention=True, deadline=0.3))


def test_the_wait_is_no_part_of_a_statements_timeout_or_of_the_backoffs_unit(bank, block):
    lengths = []

    class Noting(Fixed):
        def delay(self, *, attempt_duration, **_):
            lengths.append(attempt_duration)
            return 0

    async def callback(txn):
        await rows(txn.execute_sql(SELECT, timeout=0.8))

    async def call():
        policy = RetryPolicy(learn_contention=True, backoff=Noting(0))
        return await done(bank.call(callback, policy=policy))

    async def release():
        await bank.sleep(1)
        line.running.clear()

    line = block(lambda: bank.run(callback, policy=LEARNS))
    bank.faults.abort("commit")
    assert bank.together(call, release) == [None, None]
    assert len(lengths) == 1 and lengths[0] < 0.8


def test_a_queue_goes_away_when_calls_only_roll_back(bank, block):
    async def sell(txn, sold_out):
        await rows(txn.execute_sql(SELECT))
        if sold_out:
            raise LookupError

    (line := block(lambda: bank.run(sell, False, policy=LEARNS))).running.clear()
    for _ in range(30):
        with pytest.raises(LookupError):
            bank.run(sell, True, policy=LEARNS)
    assert line.width == float("inf")


@pytest.mark.long
def test_a_hot_row_gets_a_queue_that_works_beside_explicit_keys(bank):
    async def increment(txn):
        bank.note()
        [[balance]] = await rows(txn.execute_sql(SELECT))
        await bank.sleep(0.005)
        set_balance(txn, "alice", balance + 1)

    def worker(key):
        async def work():
            for _ in range(20):
                await done(bank.call(increment, policy=LEARNS, contention_key=key))

        return work

    keys = [None, None, None, "a", "b", {"a", "c"}, {"b", "d"}, None]
    assert bank.together(*map(worker, keys)) == [None] * 8
    assert bank.balances()["alice"] == 260
    assert bank.attempts[-80:].count(1) >= 70
