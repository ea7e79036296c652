"""`@durable`, and what `after_commit` makes of it, with no database."""

import functools
import importlib
import pickle
import sys
from datetime import timedelta
from decimal import Decimal
from unittest import mock

import pytest

from spanner_retry import (
    SideEffectError,
    TransactionUsageError,
    after_commit,
    run_with_retry,
    side_effect,
)
from spanner_retry.outbox import Relay, current_delivery, durable
from spanner_retry.outbox import _registry as registry
from spanner_retry.testing import FakeDatabase

from .kit import Mail, refuse

MODULE = '''
from spanner_retry.outbox import durable

@durable("receipt")
def send(to: str) -> int:
    """Sends it."""
    return {}
'''


def test_a_durable_function_stays_what_it_was_and_can_be_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "own_hooks.py").write_text(MODULE.format(1))
    monkeypatch.setitem(sys.modules, "own_hooks", module := importlib.import_module("own_hooks"))
    assert (module.send("bob"), module.send.__doc__, current_delivery()) == (1, "Sends it.", None)
    assert pickle.loads(pickle.dumps(module.send)) is module.send

    path.write_text("\n\n" + MODULE.format(22))
    importlib.reload(module)
    assert registry.by_name["receipt"].fn("bob") == 22


def test_a_name_that_another_function_has_is_refused():
    first = durable("a")(lambda: 1)
    with pytest.raises(TransactionUsageError, match="'a' is taken"):
        durable(" a\n")(lambda: 2)
    assert registry.by_name["a"].fn is first.__wrapped__.__wrapped__

    one, another = Mail(), Mail()
    durable("b")(one.queue)
    with pytest.raises(TransactionUsageError, match="'b' is taken"):
        durable("b")(another.queue)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        *[({"name": name}, "name") for name in ("", " ", "a\x1b", "x" * 129, 7, None)],
        *[({"lease": lease}, "lease") for lease in (0, -1, "60", float("nan"), timedelta(400))],
        ({"max_deliveries": 0}, "max_deliveries"),
        ({"inline": "no"}, "inline"),
        ({"backoff": 5}, "backoff"),
    ],
)
def test_a_bad_setting_is_named(options, field):
    with pytest.raises((TypeError, ValueError), match=field):
        durable(**{"name": "a", **options})


def test_a_bad_use_of_durable_is_refused():
    with pytest.raises(TransactionUsageError, match="needs a name"):
        durable(print)
    with pytest.raises(TransactionUsageError, match="yield"):
        durable("a")(lambda: (yield))
    with pytest.raises(TransactionUsageError, match="marks a function"):
        durable("a")(dict)


def test_a_callback_may_not_call_a_durable_function(unit):
    mail = Mail()
    with pytest.raises(SideEffectError, match="send"):
        unit.run(lambda txn: mail.send("bob"))
    assert mail.sent == []


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((), {}, "missing a required argument: 'to'"),
        (("bob",), {"sum": 1}, "unexpected keyword argument 'sum'"),
        ((object(),), {}, r"\['args'\]\[0\] is a object"),
        (("bob",), {"amount": float("nan")}, r"\['amount'\] is a float"),
        (("x" * 2**20,), {}, "over 1 MiB"),
    ],
)
def test_a_bad_argument_fails_the_call_even_if_that_is_caught(unit, args, kwargs, words):
    mail = Mail()

    def callback(txn):
        unit.note()
        with pytest.raises(TransactionUsageError):
            after_commit(mail.send, *args, **kwargs)

    with pytest.raises(TransactionUsageError, match=words):
        unit.run(callback)
    assert unit.receipts == mail.sent == []


def test_a_method_is_refused_and_does_not_become_a_plain_hook(unit):
    class Mailer:
        @durable("a")
        def send(self): ...

    with pytest.raises(TransactionUsageError, match="is a Mailer"):
        unit.run(lambda txn: after_commit(Mailer().send))


def test_arguments_are_captured_when_a_hook_is_queued(unit):
    mail, lines = Mail(), [Decimal("1.50")]
    unit.run(lambda txn: (after_commit(mail.send, "bob", lines), lines.clear()))
    assert mail.sent == [("bob", [Decimal("1.50")])]


def test_a_partial_and_a_marked_function_are_durable_too(unit, caplog):
    mail = Mail()
    inner = functools.partial(mail.send, amount=1)
    inner.note = "With an attribute, Python does not flatten it."
    unit.run(lambda txn: after_commit(functools.partial(inner, "bob"), amount=2))
    unit.run(lambda txn: after_commit(side_effect(mail.send), "ann"))
    assert (mail.sent, mail.numbers, caplog.text) == ([("bob", 2), "ann"], [1, 1], "")


def test_one_durable_hook_may_call_another(unit):
    mail = Mail()
    outer = Mail("outer", then=mail.send)
    unit.run(lambda txn: after_commit(outer.send, "ann"))
    assert mail.deliveries == outer.deliveries != []


@pytest.mark.parametrize("inline", [True, False])
def test_a_fake_runs_a_durable_hook_once_after_the_last_attempt(unit, inline):
    unit.database, sent = FakeDatabase(aborts=2), []

    async def send_async(to):
        sent.append(to)

    mail = Mail(inline=inline, then=sent.append)
    later = durable("async", inline=unit.is_async and inline)(send_async)
    unit.run(lambda txn: (after_commit(mail.send, "bob"), after_commit(later, "ann")))
    assert sent == ["bob", "ann"]


def test_a_mock_runs_a_durable_hook_and_a_failure_is_only_logged(caplog):
    database, mail = mock.Mock(), Mail(then=refuse)
    database.run_in_transaction.side_effect = lambda fn: fn(mock.Mock())
    mail.queue(database, "bob")
    assert mail.sent == ["bob"] and "ConnectionError" in caplog.text


def test_the_sync_api_cannot_run_an_async_hook_inline():
    @durable("a")
    async def send(): ...

    with pytest.raises(TransactionUsageError, match="inline=False"):
        run_with_retry(FakeDatabase(), lambda txn: after_commit(send))


def test_a_relay_refuses_what_it_cannot_work_with(spanner_database, spanner_async_database):
    for database, words in (FakeDatabase(), "real"), (spanner_async_database, "synchronous"):
        with pytest.raises(TransactionUsageError, match=words):
            Relay(database).drain()
    for option in "concurrency", "poll_interval":
        with pytest.raises(ValueError, match=option):
            Relay(spanner_database, **{option: 0})
    with pytest.raises(TransactionUsageError, match="inside a transaction"):
        run_with_retry(FakeDatabase(), lambda txn: Relay(spanner_database).drain())
