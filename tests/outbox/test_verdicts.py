"""`GiveUp`, `RetryLater` and `timeout`, in a call and in a relay."""

import asyncio
import pickle
import threading
from datetime import timedelta

import pytest

from spanner_retry import AfterCommitError, after_commit
from spanner_retry.outbox import GiveUp, Relay, RetryLater, current_delivery, durable
from spanner_retry.outbox import _inline as inline_module
from spanner_retry.outbox._delivery import MOST_OVERDUE_THREADS

from ..harness import Fixed, eventually
from .kit import Gate, Mail, edit, relaying, stored

pytestmark = pytest.mark.with_tables
both_ways = pytest.mark.parametrize("inline", [True, False])


def raising(error):
    def then(to):
        raise error

    return then


@both_ways
@pytest.mark.parametrize("wrap", [lambda error: error, lambda error: ExceptionGroup("", [error])])
def test_giving_up_makes_a_message_dead_at_once_and_keeps_the_reason(direct, inline, wrap, caplog):
    Mail(then=raising(wrap(GiveUp("410\nfor bob"))), inline=inline).queue(direct, "bob")
    assert Relay(direct).drain() == 0
    assert stored(direct, "lane, deliveries, last_error") == [[3, 1, r"GiveUp: 410\nfor bob"]]
    assert "is dead" in caplog.messages[0] and "for bob" not in caplog.text


@both_ways
def test_retrying_later_uses_up_no_delivery_and_logs_nothing(direct, inline, caplog):
    mail = Mail(then=raising(RetryLater(90)), inline=inline, max_deliveries=1)
    mail.queue(direct, "bob")
    for _ in range(2):
        Relay(direct).drain()
        assert stored(direct, "wait_ms, deliveries, holder") == [[90_000, 0, None]]
        edit(direct, "wait_ms = 0, lane = 0, due_at = NULL")
    assert (mail.numbers, caplog.text) == ([1, 1], "")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(" 120 ", 120), (timedelta(hours=1), 3600), (0, 1), (-5, 1), (float("inf"), 365 * 86_400)],
)
def test_the_delay_of_retry_later_is_kept_within_bounds(given, seconds):
    assert pickle.loads(pickle.dumps(RetryLater(given))).seconds == seconds


@pytest.mark.parametrize("given", [None, "soon", float("nan")])
def test_the_delay_of_retry_later_must_be_a_number(given):
    with pytest.raises(ValueError, match="number of seconds"):
        RetryLater(given)


@pytest.mark.parametrize("error", [GiveUp("gone"), RetryLater(5)])
def test_give_up_and_retry_later_are_ordinary_errors_in_a_plain_hook(unit, error):
    with pytest.raises(AfterCommitError) as caught:
        unit.run(lambda txn: after_commit(raising(error), "bob"))
    assert caught.value.__cause__ is error


@pytest.mark.parametrize("late_error", [None, GiveUp("too late")])
def test_a_sync_hook_past_its_timeout_has_failed_and_frees_its_worker(direct, late_error):
    hung = Mail("hung", gate := Gate(late_error), inline=False, timeout=0.1, backoff=Fixed(60))
    quick = Mail("quick", inline=False, timeout=30)
    with relaying(direct, concurrency=1):
        hung.queue(direct, 1)
        eventually(lambda: hung.sent)
        quick.queue(direct, 2)
        eventually(lambda: quick.sent)
        gate.open()
        eventually(
            lambda: "spanner_retry.hook" not in [each.name for each in threading.enumerate()]
        )
    assert stored(direct, "wait_ms, deliveries, last_error") == [[60_000, 1, "TimeoutError"]]


def test_only_so_many_threads_of_timed_out_hooks_are_left_running(direct):
    hung = Mail(then=(gate := Gate()), inline=False, timeout=0.02, backoff=Fixed(60))
    hung.queue(direct, *range(30))
    with relaying(direct, concurrency=2) as relay:
        eventually(lambda: len(hung.sent) > MOST_OVERDUE_THREADS and not relay.is_healthy)
        assert len(hung.sent) == MOST_OVERDUE_THREADS + 2
        gate.open()
        eventually(lambda: set(hung.sent) == set(range(30)) and relay.is_healthy)


@pytest.mark.parametrize("where", ["call", "run", "run_async"])
@pytest.mark.parametrize("is_stubborn", [False, True])
def test_an_async_hook_past_its_timeout_is_cancelled(asyncio_bank, where, is_stubborn):
    bank, cancelled = asyncio_bank, []

    @durable("hung", inline=where == "call", timeout=0.05, backoff=Fixed(60))
    async def hang():
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.append(current_delivery().number)
            if not is_stubborn:
                raise

    async def serve():
        relaying = asyncio.create_task((relay := Relay(bank.database)).run_async())
        await bank.until(lambda: cancelled)
        relay.stop()
        await relaying

    bank.run(lambda txn: after_commit(hang))
    bank.finish(serve()) if where == "run_async" else Relay(bank.direct).drain()
    eventually(lambda: cancelled == [1])
    assert stored(bank.direct, "last_error") == ["TimeoutError"]


def test_inline_hooks_behind_a_timed_out_hook_are_handed_to_a_relay(bank):
    hung = Mail("hung", gate := Gate(), timeout=0.1, backoff=Fixed(60))
    before, behind = Mail("before", timeout=30), Mail("behind")

    def look():
        eventually(lambda: ["behind", 0] in stored(bank.direct, "name, deliveries"))

    def queue(txn):
        for mail in before, hung, behind:
            after_commit(mail.send, "bob")
        after_commit((lambda: asyncio.to_thread(look)) if bank.is_async else look)

    bank.run(queue)
    assert (before.sent, behind.sent) == (["bob"], [])
    assert (Relay(bank.direct).drain(), behind.numbers) == (1, [1])
    gate.open()
    assert stored(bank.direct, "name, last_error") == [["hung", "TimeoutError"]]


def test_with_too_many_threads_left_running_a_call_starts_no_more(direct, monkeypatch):
    eventually(lambda: not inline_module._caller.overdue_threads())
    monkeypatch.setattr(inline_module, "MOST_OVERDUE_THREADS", 2)
    hung = Mail(then=(gate := Gate()), timeout=0.02)
    for number in range(4):
        hung.queue(direct, number)
    assert (hung.sent, stored(direct, "deliveries")) == ([0, 1], [0, 0, 1, 1])
    gate.open()


def test_a_long_chain_of_inline_hooks_is_left_to_a_relay(direct, caplog):
    mail = Mail(then=lambda number: number < 60 and mail.queue(direct, number + 1))
    mail.queue(direct, 1)
    assert mail.sent == list(range(1, 11))
    while Relay(direct).drain():
        pass
    assert (mail.sent, stored(direct), caplog.text) == (list(range(1, 61)), [], "")
