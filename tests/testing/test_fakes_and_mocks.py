"""Mocks, proxies and the fake, in place of a database."""

import asyncio
import contextlib
import functools
from contextvars import ContextVar
from unittest import mock

import pytest
import wrapt
from google.api_core import exceptions as api
from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
from google.cloud.spanner_v1.database import Database
from werkzeug.local import LocalProxy

from spanner_retry import (
    AfterCommitError,
    RetriesExhausted,
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    deadline,
    run_with_retry,
    run_with_retry_async,
    side_effect,
    transactional,
)
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, MOVED_ONCE, UNTOUCHED, Fixed, decorated, done

MOCKS = {
    "MagicMock": lambda kind: mock.MagicMock(),
    "spec": lambda kind: mock.Mock(spec=kind),
    "autospec": mock.create_autospec,
    "autospec instance": lambda kind: mock.create_autospec(kind, instance=True),
}


@pytest.fixture(params=MOCKS)
def mocked(request, unit):
    unit.database = MOCKS[request.param](AsyncDatabase if unit.is_async else Database)
    return unit.database.run_in_transaction


def runs_the_callback(times=1, then=lambda result: result):
    txn = FakeDatabase().txn

    def run(fn, *args, **kwargs):
        results = [fn(txn, *args, **kwargs) for _ in range(times)]
        return finish(results) if asyncio.iscoroutine(results[0]) else then(results[-1])

    async def finish(results):
        return then([await result for result in results][-1])

    return run


def pay(txn, amount, memo=None):
    return amount


def test_a_mock_is_called_as_before_and_its_answer_returned(unit, mocked):
    mocked.return_value = "its answer"

    ours = {"policy": RetryPolicy(), "contention_key": "k"}
    assert (
        unit.run(pay, 10, memo="rent", transaction_tag="t", timeout_secs=5, **ours) == "its answer"
    )

    mocked.assert_called_once_with(pay, 10, memo="rent", transaction_tag="t", timeout_secs=5)
    assert mocked.call_args.args[0](mock.Mock(), 7) == 7


@pytest.mark.parametrize("through", ["the function", "the decorator", "a lambda"])
def test_a_mock_that_runs_the_callback_gets_the_last_runs_hooks_run(unit, mocked, through):
    mocked.side_effect = runs_the_callback(times=2)
    if through == "the decorator":
        result = unit.finish(decorated(unit, unit.database, transaction_tag="t")(unit.transfer)())
    elif through == "a lambda" and unit.is_async:
        result = unit.run(lambda txn: unit.transfer(txn))
    else:
        result = unit.run(unit.transfer)
    assert (result, unit.attempts, unit.receipts) == ("moved", [1, 2], [2])


def test_the_guard_is_on_when_a_mock_runs_the_callback(unit, mocked):
    mocked.side_effect = runs_the_callback()

    async def callback(txn):
        unit.note()
        with contextlib.suppress(SideEffectError):
            side_effect(print)()

    with pytest.raises(SideEffectError):
        unit.run(callback)
    assert unit.receipts == []


def test_no_hook_runs_if_the_mock_raises_or_the_callback_did(unit, mocked):
    def fail(_):
        raise api.Aborted("at the commit")

    def swallow(fn):
        with contextlib.suppress(ZeroDivisionError):
            fn(None)

    mocked.side_effect = runs_the_callback(then=fail)
    with pytest.raises(api.Aborted):
        unit.run(unit.transfer)
    mocked.side_effect = swallow
    unit.run(lambda txn: unit.note() or 1 / 0)
    assert (unit.attempts, unit.receipts) == ([1, 1], [])


def test_a_failing_hook_holds_the_mocks_answer(unit, mocked):
    mocked.side_effect = runs_the_callback(then=lambda _: "its answer")
    with pytest.raises(AfterCommitError) as caught:
        unit.run(lambda txn: after_commit(int, "not a number"))
    assert caught.value.result == "its answer"


@pytest.mark.parametrize("where", ["instance", "class"])
@pytest.mark.parametrize("autospec", [None, True])
def test_a_patch_on_a_real_database_is_honoured(bank, where, autospec):
    owner = bank.database if where == "instance" else type(bank.database)
    with mock.patch.object(owner, "run_in_transaction", autospec=autospec) as patched:
        patched.return_value = "its answer"
        assert bank.run(bank.transfer) == "its answer"
    assert (bank.wire(), bank.balances()) == ([], UNTOUCHED)


@pytest.mark.parametrize("style", ["functools", "wrapt"])
def test_an_instrumentation_is_no_mock(bank, monkeypatch, style):
    real = type(bank.database).run_in_transaction
    if style == "wrapt":
        wrapper = wrapt.FunctionWrapper(real, lambda fn, _, args, kwargs: fn(*args, **kwargs))
    else:
        wrapper = functools.wraps(real)(lambda *args, **kwargs: real(*args, **kwargs))
    monkeypatch.setattr(type(bank.database), "run_in_transaction", wrapper)
    bank.faults.fail("UNKNOWN", "commit")

    with pytest.raises(Exception, match="got no definite answer"):
        bank.run(bank.transfer)


class Forwarder:
    def __init__(self, find):
        self._find = find

    def __getattr__(self, name):
        return getattr(self._find(), name)


class CallableForwarder(Forwarder):
    def __call__(self):
        raise AssertionError("it was taken for a factory")

    def run_in_transaction(self, *args, **kwargs):
        raise AssertionError("the guarantees were switched off")


@pytest.mark.parametrize("proxy", [LocalProxy, Forwarder, CallableForwarder])
def test_a_proxy_is_resolved_at_each_call_and_not_before(bank, proxy):
    target, looks = ContextVar("target"), []
    database = proxy(lambda: looks.append(True) or target.get())
    transfer = decorated(bank, database)(bank.transfer)
    assert looks == []

    async def calls():
        target.set(real)
        await done(transfer())
        if proxy is not CallableForwarder:
            target.set(FakeDatabase(aborts=2))
            await done(transfer())
            await done(bank.call(bank.transfer))
            target.set(mock.Mock(**{"run_in_transaction.return_value": "its answer"}))
            assert await done(transfer()) == "its answer"

    real, bank.database = bank.database, database
    bank.faults.abort()
    assert bank.together(calls) == [None]
    assert bank.receipts == ([2] if proxy is CallableForwarder else [2, 3, 3])
    assert bank.balances() == MOVED_ONCE


@pytest.mark.parametrize(
    "factory",
    [
        lambda db: mock.Mock(return_value=db),
        lambda db: mock.Mock(side_effect=lambda: db),
        lambda db: functools.cache(lambda: db),
        lambda db: LocalProxy(lambda: lambda: db),
    ],
)
def test_a_factory_is_still_called_whatever_it_is(spanner_database, factory):
    assert transactional(factory(spanner_database))(pay)(7) == 7


class TestFakeDatabase:
    def test_a_fake_reruns_the_callback_and_runs_the_last_attempts_hooks(self, unit):
        unit.database = fake = FakeDatabase(aborts=2)
        slow = RetryPolicy(backoff=Fixed(1000))

        assert [unit.run(unit.transfer, policy=slow) for _ in range(2)] == ["moved"] * 2

        assert (unit.attempts, unit.receipts) == ([1, 2, 3] * 2, [3, 3])
        assert isinstance(fake.txn, mock.MagicMock)
        assert fake.txn.execute_update.call_args_list == [mock.call(DEBIT)] * 6

    def test_the_callback_gets_the_given_txn(self, unit):
        unit.database = FakeDatabase(txn := [])
        assert unit.run(lambda given: given) is txn

    def test_the_guard_is_on(self, unit, tmp_path):
        unit.database = FakeDatabase()
        with pytest.raises(SideEffectError):
            unit.run(lambda txn: unit.note() or (tmp_path / "file").touch())
        assert (unit.receipts, list(tmp_path.iterdir())) == ([], [])

    def test_the_policy_and_the_layers_apply(self, unit):
        unit.database = FakeDatabase(aborts=1)
        inner = decorated(unit, unit.database, join=True)(unit.transfer)
        assert (unit.run(lambda txn: inner()), unit.receipts) == ("moved", [2])
        with pytest.raises(TransactionUsageError, match="nested"):
            unit.run(lambda txn: unit.call(pay, 1))
        with pytest.raises(RetriesExhausted):
            unit.run(pay, 1, timeout_secs=0)
        with deadline(0), pytest.raises(RetriesExhausted):
            unit.run(pay, 1)

    def test_a_fakes_hooks_can_be_captured(self, spanner_hooks):
        run_with_retry(FakeDatabase(aborts=1), lambda txn: after_commit(print, "receipt"))
        assert [hook.args for hook in spanner_hooks] == [("receipt",)]

    def test_one_fake_serves_both_apis(self):
        fake = FakeDatabase()
        assert run_with_retry(fake, pay, 1) == asyncio.run(run_with_retry_async(fake, pay, 1))

    @pytest.mark.parametrize("aborts", [-1, 1.5, True, "2"])
    def test_bad_aborts_are_refused(self, aborts):
        with pytest.raises((TypeError, ValueError), match="aborts"):
            FakeDatabase(aborts=aborts)
