"""A durable hook in its own call."""

import asyncio
import time

import freezegun
import pytest

from spanner_retry import (
    CommitOutcomeUnknown,
    RetryPolicy,
    TransactionUsageError,
    after_commit,
    deadline,
)
from spanner_retry.outbox import Relay, current_delivery, durable

from .. import wire_faults as wire
from ..harness import MOVED_ONCE, SLACK, UNTOUCHED, Fixed, decorated, eventually, said, time_limit
from ..wire_faults import forget_rpcs, inject
from .kit import Gate, Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables
each_kind_of_hook = pytest.mark.parametrize(
    ("driver", "is_async"), [("threads", False), ("asyncio", False), ("asyncio", True)]
)


def paying(bank, mail, *recipients):
    async def pay(txn):
        for to in recipients or ["bob"]:
            after_commit(mail.send, to)
        return await bank.transfer(txn)

    return pay


def is_removal(rpc):
    return not rpc.transaction_id


@both_dialects
def test_an_inline_hook_runs_once_in_order_and_costs_one_rpc_after_the_commit(bank, sessions):
    mail = Mail(then=bank.receipts.append)

    @durable("async or not")
    def second(to):
        async def send():
            await asyncio.sleep(0)
            bank.receipts.append((to, current_delivery().number))

        return send() if bank.is_async else bank.receipts.append((to, 1))

    async def pay(txn):
        after_commit(mail.send, "bob")
        await bank.transfer(txn)
        after_commit(second, to="ann")

    bank.run(lambda txn: None)
    forget_rpcs(bank.faults)
    bank.run(bank.transfer)
    plain = [rpc.method for rpc in bank.wire()]
    forget_rpcs(bank.faults), bank.receipts.clear()
    bank.run(pay)

    assert bank.receipts == ["bob", 1, ("ann", 1)]
    assert [rpc.method for rpc in bank.wire()] == [*plain, "Commit"]
    assert stored(bank.direct) == []


def test_only_the_attempt_that_commits_stores_its_message(bank):
    mail = Mail(inline=False)
    bank.faults.abort("commit", times=2)
    bank.run(paying(bank, mail))

    def declined(txn):
        after_commit(mail.send, "ann")
        raise LookupError

    with pytest.raises(LookupError):
        bank.run(declined)
    assert (mail.sent, stored(bank.direct, "deliveries")) == ([], [0])
    assert (Relay(bank.direct).drain(), mail.sent, mail.numbers) == (1, ["bob"], [1])


def test_a_callback_that_only_queues_a_message_still_commits(bank, sessions):
    bank.run(lambda txn: after_commit(Mail(inline=False).send, "bob"))
    assert stored(bank.direct) == ["mail"]


def test_a_durable_hook_composes_with_a_key_and_with_joining(bank):
    mail = Mail()

    @decorated(bank, bank.database, join=True)
    async def notify(txn, order):
        after_commit(mail.send, order)

    @decorated(bank, bank.database, idempotency_key=lambda order: f"pay:{order}")
    async def pay(txn, order):
        await bank.transfer(txn)
        if waiting := notify(order):
            await waiting

    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    bank.finish(pay(7)), bank.finish(pay(7))
    assert (mail.sent, bank.balances(), stored(bank.direct)) == ([7], MOVED_ONCE, [])


@pytest.mark.parametrize("applied", [True, False])
def test_an_unknown_commit_that_was_applied_leaves_its_message_to_a_relay(bank, applied):
    mail = Mail(lease=0.2, max_deliveries=1)
    if applied:
        wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    else:
        bank.faults.fail("UNKNOWN", "commit")
    with pytest.raises(CommitOutcomeUnknown):
        bank.run(paying(bank, mail))
    assert mail.sent == []
    time.sleep(0.2)
    assert (Relay(bank.direct).drain(), mail.sent) == (applied, ["bob"] * applied)


def test_a_failure_is_logged_and_tried_again_after_the_backoff(bank, caplog):
    failing = ["bob"]
    mail = Mail(then=lambda to: to in failing and refuse(failing.pop()), backoff=Fixed(1.0))
    assert bank.run(paying(bank, mail, "bob", "ann")) == "moved"

    assert stored(bank.direct, "wait_ms, holder, last_error") == [[1000, None, "ConnectionError"]]
    assert (
        "delivery 1 raised ConnectionError" in caplog.text and "secret about bob" not in caplog.text
    )
    eventually(Relay(bank.direct).drain)
    assert (mail.sent, mail.numbers) == (["bob", "ann", "bob"], [1, 1, 2])
    first, other, again = [delivery.id for delivery in mail.deliveries]
    assert first == again != other


@pytest.mark.parametrize("fault", ["refused", "hangs"])
def test_a_row_that_cannot_be_removed_does_not_fail_or_hold_up_the_call(bank, caplog, fault):
    mail = Mail(lease=1)
    action = {
        "refused": lambda rpc: rpc.fail("PERMISSION_DENIED"),
        "hangs": lambda r: r.wait() or (),
    }
    inject(bank.faults, "commit", action[fault], times=None, when=is_removal)
    assert bank.run(paying(bank, mail), policy=RetryPolicy(deadline=0.6, grace=0.1)) == "moved"
    assert bank.elapsed < 0.7 + SLACK

    async def it_is_logged():
        await bank.until(lambda: "could not be read or updated" in caplog.text)

    assert bank.together(it_is_logged) == [None]
    eventually(Relay(bank.direct).drain)
    assert mail.numbers == [1, 2]


def test_an_aborted_removal_is_sent_again_whatever_the_callers_deadline(bank, clock):
    def pass_the_deadline(to):
        clock.now += 10

    inject(bank.faults, "commit", lambda rpc: rpc.fail("ABORTED"), when=is_removal)
    with deadline(5):
        bank.run(paying(bank, Mail(then=pass_the_deadline)))
    assert stored(bank.direct) == []


def test_a_slow_hook_and_one_that_waits_behind_it_keep_their_leases(bank):
    mail = Mail(then=lambda to: time.sleep(2 if to == "slow" else 0), lease=1.2)
    with relaying(bank.direct):
        bank.run(paying(bank, mail, "slow", "next"))
    assert (mail.sent, mail.numbers, stored(bank.direct)) == (["slow", "next"], [1, 1], [])


def test_an_inline_hook_whose_lease_was_taken_while_it_waited_is_not_run(bank, caplog):
    mail = Mail(lease=0.3)

    def take_over():
        edit(bank.direct, "holder = 'relay-other'")
        time.sleep(0.3)

    bank.run(lambda txn: (after_commit(take_over), after_commit(mail.send, "bob")))
    assert (mail.sent, stored(bank.direct, "holder")) == ([], ["relay-other"])
    assert "no longer leased" in caplog.text


@pytest.mark.parametrize("host_time", ["2001-01-01", "2101-01-01"])
def test_the_hosts_clock_has_no_say_in_when_a_message_is_due(threads_bank, host_time):
    bank, held, due = threads_bank, Mail("held"), Mail("due", inline=False)
    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    with freezegun.freeze_time(host_time, tick=True, ignore=["grpc", "google"]):
        with pytest.raises(CommitOutcomeUnknown):
            bank.run(lambda txn: (after_commit(held.send, 1), after_commit(due.send, 2)))
        assert Relay(bank.direct).drain() == 1
    assert (held.sent, due.sent) == ([], [2])


def test_an_interrupted_hook_is_left_to_a_relay_and_the_others_run(threads_bank):
    def interrupt_once(to):
        if len(mail.sent) == 1:
            raise KeyboardInterrupt

    bank, mail = threads_bank, Mail(then=interrupt_once, lease=1, max_deliveries=1)
    with pytest.raises(KeyboardInterrupt) as caught:
        bank.run(paying(bank, mail, "bob", "ann"))
    assert said(caught.value) == ["committed"]
    eventually(Relay(bank.direct).drain)
    assert mail.sent == ["bob", "ann", "bob"]


def test_the_fixture_collects_a_durable_hook_and_stores_nothing(bank, spanner_hooks):
    mail = Mail(inline=False)
    bank.run(lambda txn: after_commit(mail.send, "bob", amount=1))
    [hook] = spanner_hooks
    assert (hook.func, hook.args, hook.keywords) == (mail.send, ("bob",), {"amount": 1})
    assert (mail.sent, stored(bank.direct)) == ([], [])


def test_a_missing_table_names_the_command(bank):
    drops = "DROP INDEX spanner_retry_outbox_by_time", "DROP TABLE spanner_retry_outbox"
    bank.direct.update_ddl(drops).result(30)
    mail = Mail()
    for use in lambda: bank.run(paying(bank, mail)), Relay(bank.direct).run:
        with pytest.raises(TransactionUsageError, match="schema --apply"):
            use()
    assert (mail.sent, bank.balances()) == ([], UNTOUCHED)


def test_a_cancelled_call_keeps_the_lease_of_a_hook_that_is_still_running(asyncio_bank):
    bank, mail = asyncio_bank, Mail(then=lambda to: time.sleep(1.8), lease=1.2)

    async def request():
        call = asyncio.ensure_future(bank.call(paying(bank, mail)))
        await bank.until(lambda: mail.sent)
        call.cancel()
        await asyncio.wait([call])
        await bank.until(lambda: not stored(bank.direct))

    with relaying(bank.direct):
        bank.finish(request())
    assert mail.numbers == [1]


def test_a_hook_that_returns_a_generator_has_not_been_delivered(bank):
    bank.run(paying(bank, Mail(then=lambda to: (each for each in to))))
    assert stored(bank.direct, "last_error") == ["spanner_retry.errors.TransactionUsageError"]


def test_a_lease_counts_from_when_the_commit_was_sent(bank, caplog):
    """The Commit is applied at once, and its reply comes after a relay has taken the message."""
    mail = Mail(lease=0.3)

    def reply_late(rpc):
        reply = list(rpc.forward())
        eventually(Relay(bank.direct).drain)
        return reply

    inject(bank.faults, "commit", reply_late)
    bank.run(paying(bank, mail))
    assert mail.numbers == [2]


def test_a_hooks_own_alarm_is_an_interruption_and_a_relay_tries_again(threads_bank):
    def time_out(to):
        if len(mail.sent) == 1:
            with time_limit(TimeoutError()) as expire:
                expire()

    bank, mail = threads_bank, Mail(then=time_out, lease=0.5)
    with pytest.raises(TimeoutError) as caught:
        bank.run(paying(bank, mail))
    assert (said(caught.value), bank.balances()) == (["committed"], MOVED_ONCE)
    eventually(Relay(bank.direct).drain)
    assert mail.numbers == [1, 2]


@each_kind_of_hook
def test_a_hooks_own_timeout_error_leaves_the_later_hooks_in_the_call(bank, is_async):
    def notify():
        raise TimeoutError("The mail server is slow.")

    async def notify_async():
        notify()

    hook, mail = durable("notify", timeout=30)(notify_async if is_async else notify), Mail()
    bank.run(lambda txn: [after_commit(hook), after_commit(mail.send, "bob")])
    assert mail.sent == ["bob"]
    eventually(lambda: stored(bank.direct) == ["notify"])


@each_kind_of_hook
def test_a_hook_that_outlasts_its_timeout_leaves_the_later_hooks_to_a_relay(bank, is_async):
    async def hang():
        await asyncio.sleep(30)

    gate = Gate()
    hook, mail = durable("hang", timeout=0.02)(hang if is_async else lambda: gate()), Mail()
    bank.run(lambda txn: [after_commit(hook), after_commit(mail.send, "bob")])
    gate.open()
    assert mail.sent == []
    assert stored(bank.direct) == ["hang", "mail"]
