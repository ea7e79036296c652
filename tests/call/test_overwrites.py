"""One function's mutation never wipes out the write of another that shares its transaction."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.cloud.spanner_v1 import KeyRange, KeySet

from spanner_retry import TransactionUsageError
from spanner_retry._call.overwrites import Overwrites

from ..harness import SELECT, UNTOUCHED, decorated, done, rows, set_balance


@pytest.fixture
def joined(bank):
    return decorated(bank, bank.database, join=True)


def lookups(bank):
    return [rpc for rpc in bank.wire() if "information_schema" in str(rpc.request)]


READS = {
    "a query": lambda txn, id_: txn.execute_sql(f"select balance from accounts where id = '{id_}'"),
    "a star": lambda txn, id_: txn.execute_sql(f"SELECT * FROM Accounts WHERE Id = '{id_}'"),
    "a read": lambda txn, id_: txn.read("Accounts", ["Balance"], KeySet([[id_]])),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("second", ["alice", "bob"])
def test_two_that_read_and_then_buffer(bank, joined, read, second):
    @joined
    async def debit(txn, account):
        [[*_, balance]] = await rows(read(txn, account))
        set_balance(txn, account, balance - 10)

    async def callback(txn):
        await done(debit("alice")), await done(debit(second))

    if second == "alice":
        with pytest.raises(TransactionUsageError, match="debit overwrote a row of Accounts"):
            bank.run(callback)
        assert bank.balances() == UNTOUCHED
    else:
        bank.run(callback), bank.run(callback)
        assert (bank.balances(), len(lookups(bank))) == ({"alice": 80, "bob": -20}, 1)


@pytest.mark.parametrize("reads", ["before", "after"])
def test_a_caller_that_overwrites_what_it_called(bank, joined, reads):
    async def callback(txn):
        if reads == "before":
            await rows(txn.execute_sql(SELECT))
        await done(joined(bank.blind_transfer)())
        if reads == "after":
            await rows(txn.execute_sql(SELECT))
        set_balance(txn, "alice", 95)

    with pytest.raises(TransactionUsageError, match="outermost function overwrote"):
        bank.run(callback)


def test_blind_writes_and_a_call_with_no_join_commit_and_look_nothing_up(bank, joined):
    async def alone(txn):
        set_balance(txn, "alice", 1)
        await rows(txn.execute_sql(SELECT))
        set_balance(txn, "alice", 2)

    async def blindly(txn):
        await done(joined(bank.blind_transfer)())
        await rows(txn.execute_sql("SELECT COUNT(*) FROM Accounts"))
        set_balance(txn, "alice", 3)

    bank.run(alone), bank.run(blindly)
    assert (bank.balances()["alice"], lookups(bank)) == (3, [])


ADD = "UPDATE Accounts SET Balance = Balance + 10 WHERE "
update = lambda txn: set_balance(txn, "alice", 90)  # noqa: E731
insert = lambda txn: txn.insert("Accounts", ["Id", "Balance"], [["cy", 0]])  # noqa: E731
delete = lambda txn: txn.delete("Accounts", KeySet(ranges=[KeyRange(None, ["c"], ["d"])]))  # noqa: E731
CASES = [
    (update, ADD + "Id = 'alice'", None, False),
    (update, ADD + "Accounts.`Id` = @id", {"id": "alice"}, False),
    (update, ADD + "Id IN UNNEST(@ids)", {"ids": ["bob", "alice"]}, False),
    (update, ADD + "Balance > 50", None, False),
    (update, ADD + "Id = 'bob' OR true", None, False),
    (update, ADD + "Id = 'al' || 'ice'", None, False),
    (update, "UPDATE Accounts SET Balance = 100 WHERE Id = 'alice'", None, False),
    (update, "INSERT OR UPDATE INTO Accounts (Id, Balance) VALUES ('alice', 5)", None, False),
    (insert, ADD + "Id = 'cy'", None, False),
    (insert, ADD + "true", None, False),
    (delete, "INSERT INTO Accounts (Id, Balance) VALUES ('cy', 5)", None, False),
    (update, ADD + "Id = 'bob' -- not 'alice'", None, True),
    (update, ADD + "Id = @id AND Balance >= 0", {"id": "bob"}, True),
    (update, ADD + "Balance < 50", None, True),
    (update, "INSERT INTO Accounts (Id, Balance) VALUES ('cy', 5)", None, True),
    (update, "INSERT INTO Ledger (Id) VALUES ('alice')", None, True),
    (insert, ADD + "Id IN ('alice', 'bob')", None, True),
    (delete, "INSERT INTO Accounts (Id, Balance) VALUES ('eve', 5)", None, True),
]


@pytest.mark.parametrize(("mutate", "dml", "params", "commits"), CASES)
def test_dml_after_anothers_mutation(bank, joined, mutate, dml, params, commits):
    @joined
    async def send(txn):
        if bank.is_async:  # One way of sending for each driver.
            return (await txn.batch_update([(dml, params or {}, {})]))[1][0]
        return txn.execute_update(dml, params)

    async def callback(txn):
        mutate(txn)
        return await done(send())

    if commits:
        assert bank.run(callback) >= 1
        assert len(bank.wire("commit")) == 1
    else:
        with pytest.raises(TransactionUsageError, match="the mutation would undo it"):
            bank.run(callback)
        assert bank.balances() == UNTOUCHED


@pytest.mark.parametrize("spanner_dialect", ["postgresql"])
@pytest.mark.parametrize("account", ["alice", "bob"])
def test_in_postgresql(bank, joined, account):
    @joined
    async def add(txn):
        await done(txn.execute_update(ADD + "id = $1", {"p1": account}))

    async def callback(txn):
        update(txn)
        await done(add())

    if account == "bob":
        bank.run(callback)
        assert bank.balances() == {"alice": 90, "bob": 10}
    else:
        with pytest.raises(TransactionUsageError, match="the mutation would undo it"):
            bank.run(callback)


def test_two_threads_that_are_both_the_first_to_join(threads_bank, monkeypatch):
    """Each would set up the check. The one that is kept must be the one that hears the writes."""
    bank, set_up = threads_bank, Overwrites.__init__
    delays = [0.2, 0.1]

    def slowly(self, context):
        time.sleep(delays.pop())
        set_up(self, context)

    @decorated(bank, bank.database, join=True)
    async def debit(txn):
        [[balance]] = await rows(txn.execute_sql(SELECT))
        await bank.sleep(0.2)
        set_balance(txn, "alice", balance - 10)

    def pay(txn):
        with ThreadPoolExecutor(2) as pool:
            for job in [pool.submit(debit), pool.submit(debit)]:
                job.result()

    monkeypatch.setattr(Overwrites, "__init__", slowly)
    with pytest.raises(TransactionUsageError, match="a write would be lost"):
        bank.run(pay)
    assert bank.balances() == UNTOUCHED
