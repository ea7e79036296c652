"""A durable function that would run as a plain hook is refused when that hook is queued."""

import functools
import types

import pytest

from spanner_retry import TransactionUsageError, after_commit, run_with_retry
from spanner_retry.testing import FakeDatabase

from .kit import Mail


def with_wraps(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


def call(fn, *args):
    return fn(*args)


class Decorator:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, *args):
        return self.fn(*args)


def through_a_module(send):
    hooks = types.ModuleType("hooks")
    hooks.send = send
    return lambda to: hooks.send(to)


WRAPPED = {
    "a lambda": lambda send: lambda to: send(to),
    "a default": lambda send: lambda to, fn=send: fn(to),
    "a module": through_a_module,
    "a comprehension": lambda send: lambda to: [send(each) for each in [to]],
    "a helper": lambda send: lambda to: call(send, to),
    "an argument": lambda send: functools.partial(call, send),
    "a decorator": with_wraps,
    "a class": Decorator,
    "a cache": functools.cache,
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapped_durable_hook_is_refused_before_anything_commits(unit, wrap):
    mail = Mail()
    with pytest.raises(TransactionUsageError, match="would call the durable function send"):
        unit.run(lambda txn: (unit.note(), after_commit(wrap(mail.send), "bob")))
    assert (mail.sent, unit.receipts) == ([], [])


def test_a_plain_hook_may_queue_a_durable_hook_in_a_transaction_of_its_own():
    mail, database = Mail(), FakeDatabase()

    def hook():
        run_with_retry(database, lambda txn: after_commit(mail.send, "bob"))

    run_with_retry(database, lambda txn: after_commit(hook))
    assert mail.sent == ["bob"]
