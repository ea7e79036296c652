import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from spanner_retry import RetriesExhausted, RetryPolicy, TransactionUsageError, transactional

from ..harness import MOVED_ONCE, decorated


def test_every_call_argument_goes_to_the_function(bank):
    bank.faults.abort()

    @decorated(bank, bank.database, transaction_tag="ours")
    async def pay(txn, first, *, policy, transaction_tag):
        """Pays."""
        await bank.transfer(txn)
        return first, policy, transaction_tag

    assert bank.finish(pay(1, policy=2, transaction_tag=3)) == (1, 2, 3)
    assert bank.wire("commit")[-1].request.request_options.transaction_tag == "ours"
    assert (bank.receipts, bank.balances()) == ([2], MOVED_ONCE)
    assert (pay.__name__, pay.__doc__) == ("pay", "Pays.")
    assert str(inspect.signature(pay)) == "(first, *, policy, transaction_tag)"
    assert inspect.iscoroutinefunction(pay) == bank.is_async


def test_methods_take_the_transaction_after_self(bank):
    class Service:
        database = bank.database

        @decorated(bank, lambda self: self.database)
        async def pay(self, txn, memo):
            return self, await bank.transfer(txn), memo

        @classmethod
        @decorated(bank, bank.database)
        async def count(cls, txn):
            return cls

    service = Service()
    assert bank.finish(service.pay("rent")) == (service, "moved", "rent")
    assert bank.finish(Service.count()) is Service


def test_a_callable_database_is_resolved_for_each_call(bank):
    asked = []

    def find():
        asked.append(True)
        return bank.database

    async def find_async():
        return find()

    pay = decorated(bank, find_async if bank.is_async else find)(bank.transfer)
    assert not asked
    bank.finish(pay())
    bank.finish(pay())
    assert len(asked) == 2


def test_options_apply_to_every_call(bank):
    bank.faults.abort(times=2)
    pay = decorated(bank, bank.database, policy=RetryPolicy(max_attempts=1))(bank.transfer)
    for _ in range(2):
        with pytest.raises(RetriesExhausted):
            bank.finish(pay())


def test_mistakes_show_at_decoration():
    with pytest.raises(TransactionUsageError, match="no option `deadline`"):
        transactional(None, deadline=5)
    with pytest.raises(TransactionUsageError, match="no parameter for the transaction"):
        transactional(None)(lambda: None)
    with pytest.raises(TransactionUsageError, match="needs a database"):
        transactional(lambda txn: None)
    with pytest.raises(TransactionUsageError, match="@classmethod above"):
        transactional(None)(classmethod(lambda cls, txn: None))
    with pytest.raises(TransactionUsageError, match="generator"):
        transactional(None)(lambda txn: (yield))


@pytest.mark.long
@pytest.mark.parametrize("checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]])
def test_type_checkers_accept_right_calls_and_reject_wrong_ones(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks PyPI for its version.
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", *checker, "tests/api/typing_cases.py"]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
