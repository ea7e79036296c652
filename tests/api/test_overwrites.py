"""One function's mutation never wipes out the write of another that shares its transaction."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.cloud.spanner_v1 import KeyRange, KeySet

from spanner_retry import TransactionUsageError, transactional
from spanner_retry._api.overwrites import Overwrites

from ..harness import DDL, SELECT, UNTOUCHED, decorated, done, rows, set_balance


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
        set_balance(txn, "alice", 3)

    bank.run(alone), bank.run(blindly)
    assert (bank.balances()["alice"], lookups(bank)) == (3, [])


ADD = "UPDATE Accounts SET Balance = Balance + 10 WHERE "
update = lambda txn: set_balance(txn, "alice", 90)  # noqa: E731
insert = lambda txn: txn.insert("Accounts", ["Id", "Balance"], [["cy", 0]])  # noqa: E731
delete = lambda txn: txn.delete("Accounts", KeySet(ranges=[KeyRange(None, ["c"], ["d"])]))  # noqa: E731
replace = lambda txn: txn.replace("Ledger", ["Id"], [["old"]])  # noqa: E731
delete_all = lambda txn: txn.delete("Accounts", KeySet(all_=True))  # noqa: E731
CASES = [
    (update, ADD + "Id = 'alice'", None, False),
    (update, ADD + "Accounts.`Id` = @id", {"id": "alice"}, False),
    (update, ADD + "Id IN UNNEST(@ids)", {"ids": ["bob", "alice"]}, False),
    (update, ADD + "Balance > 50", None, False),
    (update, ADD + "Id = 'bob' OR true", None, False),
    (update, ADD + "Id = 'al' || 'ice'", None, False),
    (update, "INSERT OR UPDATE INTO Accounts (Id, Balance) VALUES ('alice', 5)", None, False),
    (insert, ADD + "Id = 'cy'", None, False),
    (replace, "UPDATE Ledger SET Amount = 6 WHERE Id = 'old'", None, False),
    (delete_all, "INSERT INTO Accounts (Id, Balance) VALUES ('cy', 5)", None, False),
    (delete_all, ADD + "true", None, True),
    (replace, ADD + "true", None, True),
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

    with bank.direct.batch() as batch:
        batch.insert("Ledger", ["Id", "Amount"], [["old", 5]])
    if commits:
        assert bank.run(callback) >= 1
        assert len(bank.wire("commit")) == 1
    else:
        with pytest.raises(TransactionUsageError, match="the mutation would undo it"):
            bank.run(callback)
        assert bank.balances() == UNTOUCHED


@pytest.mark.parametrize("spanner_dialect", ["postgresql"])
@pytest.mark.parametrize("account", ["alice", "bob"])
@pytest.mark.parametrize("assign", ["balance = balance + 10", "(balance) = ROW(balance + 10)"])
def test_dml_after_anothers_mutation_in_postgresql(bank, joined, account, assign):
    @joined
    async def add(txn):
        await done(
            txn.execute_update(f"UPDATE accounts SET {assign} WHERE id = $1", {"p1": account})
        )

    async def callback(txn):
        update(txn)
        await done(add())

    if account == "bob":
        bank.run(callback)
        assert bank.balances() == {"alice": 90, "bob": 10}
    else:
        with pytest.raises(TransactionUsageError, match="the mutation would undo it"):
            bank.run(callback)


SCHEMA = [
    *DDL,
    "CREATE TABLE Wallets (Id INT64, Cents INT64, Note STRING(9), SYNONYM(Purses)) "
    "PRIMARY KEY (Id)",
    "CREATE TABLE Cards (Id INT64, Card INT64) PRIMARY KEY (Id, Card), "
    "INTERLEAVE IN PARENT Wallets ON DELETE CASCADE",
    "CREATE VIEW Funds SQL SECURITY INVOKER AS SELECT w.Id AS Who, w.Cents AS Much FROM Wallets w",
]


@pytest.mark.parametrize("spanner_ddl", [SCHEMA], ids=["wallets"])
@pytest.mark.parametrize("row", [7, 8], ids=["the same row", "another row"])
class TestWhatTheTextOfSqlHides:
    @pytest.fixture
    def check(self, threads_bank, row):
        """Runs two joined functions, the first on row 7 and the second on `row`."""
        bank = threads_bank
        with bank.direct.batch() as batch:
            batch.insert("Wallets", ["Id", "Cents"], [[7, 100], [8, 100]])

        def check(first, second):
            steps = [transactional(bank.database, join=True)(each) for each in (first, second)]
            if row == 7:
                with pytest.raises(TransactionUsageError, match="Write with DML"):
                    bank.run(lambda txn: (steps[0](7), steps[1](row)))
            else:
                bank.run(lambda txn: (steps[0](7), steps[1](row)))
            assert bank.table("SELECT Cents FROM Wallets WHERE Id = 7") == [
                [100 if row == 7 else 90]
            ]

        return check

    @staticmethod
    def debit(txn, row):
        [[cents]] = txn.execute_sql(f"SELECT Much FROM Funds WHERE Who = {row}")
        txn.update("Wallets", ["Id", "Cents"], [[row, cents - 10]])

    @staticmethod
    def replace(txn, row):
        txn.replace("Wallets", ["Id", "Cents"], [[row, 90]])

    def test_a_read_through_a_view(self, check):
        check(self.debit, self.debit)

    def test_a_replace_that_wipes_a_column_which_it_does_not_name(self, check):
        def annotate(txn, row):
            list(txn.execute_sql("SELECT * FROM Funds"))
            txn.replace("Wallets", ["Id", "Note"], [[row, "gift"]])

        check(self.debit, annotate)

    @pytest.mark.parametrize(
        "dml",
        [
            "UPDATE Purses SET Cents = Cents + 1 WHERE Id = {}",
            "UPDATE Wallets SET Cents = Cents + 1 WHERE Id = CAST('00{}' AS INT64)",
        ],
    )
    def test_dml_that_names_a_row_in_another_way(self, check, dml):
        check(self.debit, lambda txn, row: txn.execute_update(dml.format(row)))

    def test_dml_that_follows_harmless_dml(self, check):
        def twice(txn, row):
            txn.execute_update(ADD + "Id = 'bob'")
            txn.execute_update(f"UPDATE Purses SET Cents = 1 WHERE Id = {row}")

        check(self.debit, twice)

    def test_dml_after_a_mutation_that_followed_earlier_dml(self, check, threads_bank):
        add = transactional(threads_bank.database, join=True)(
            lambda txn, row: txn.execute_update(f"UPDATE Purses SET Note = 'a' WHERE Id = {row}")
        )

        def first(txn, row):
            update(txn), add(8), self.replace(txn, row)

        check(first, lambda txn, row: add(row))

    def test_dml_that_inserts_a_child_of_a_replaced_row(self, check):
        insert = "INSERT INTO Cards (Id, Card) VALUES ({}, 1)"
        check(self.replace, lambda txn, row: txn.execute_update(insert.format(row)))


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
