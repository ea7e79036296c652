"""A hook finds under a relay what it finds in its call. And starting and testing a relay."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from uuid import UUID

import pytest
from opentelemetry import baggage, context

from spanner_retry import TransactionUsageError, after_commit, run_with_retry
from spanner_retry.outbox import Relay, RetryLater, durable

from ..harness import UNTOUCHED, Fixed, eventually, set_balance
from .kit import Mail, edit, refuse, stored
from .test_order import fails_on

pytestmark = pytest.mark.with_tables


def test_a_definition_that_was_replaced_for_another_tenant_is_refused(threads_bank):
    sent = threads_bank.seen

    def hand_over_to(topic):
        @durable("paid", inline=False)
        def paid(order):
            sent.append((topic, order))

        return paid

    anns, bobs, bobs_again = hand_over_to("ann"), hand_over_to("bob"), hand_over_to("bob")

    def pay(txn, hook):
        set_balance(txn, "alice", 0)
        after_commit(hook, 1)

    with pytest.raises(TransactionUsageError, match="defined again with other values"):
        threads_bank.run(pay, anns)
    assert threads_bank.balances() == UNTOUCHED
    threads_bank.run(pay, bobs), threads_bank.run(pay, bobs_again)
    Relay(threads_bank.direct).drain()
    assert sent == [("bob", 1)] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_baggage_is_stored_and_restored(direct, is_async):
    seen = []

    def hook(number):
        seen.append((number, dict(baggage.get_all())))

    async def async_hook(number):
        hook(number)

    marked = durable("hook", order_key=lambda number: "k")(async_hook if is_async else hook)

    def queue(number, value):
        token = context.attach(baggage.set_baggage("tenant", value))
        try:
            run_with_retry(direct, lambda txn: after_commit(marked, number))
        finally:
            context.detach(token)

    queue(1, "añn")
    run_with_retry(direct, lambda txn: after_commit(marked, 2))
    with pytest.raises(TransactionUsageError, match="baggage is over 8 KiB"):
        queue(3, "x" * 8192)
    assert stored(direct, "format_version") == [6, 6]
    Relay(direct, concurrency=1).drain()
    assert seen == [(1, {"tenant": "añn"}), (2, {})]


def test_retry_later_takes_an_http_date():
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=120), usegmt=True)
    assert 110 < RetryLater(soon).seconds <= 120
    assert RetryLater("Sun Nov  6 08:49:37 1994").seconds == 1


def test_the_messages_of_one_transaction_share_a_shard(direct):
    Mail(inline=False).queue(direct, *map(str, range(20)))
    rows = stored(direct, "shard, id")
    assert len({(shard, int(id_, 16) % 16) for shard, id_ in rows}) == 1
    assert rows[0][0] == int(rows[0][1], 16) % 16 and len(rows) == 20


def test_our_own_commits_ask_to_be_left_out_of_change_streams(threads_bank):
    Mail(inline=False).queue(threads_bank.direct, "a")
    Relay(threads_bank.database).drain()
    options = [rpc.request.transaction.begin for rpc in threads_bank.wire("read")]
    options += [rpc.request.single_use_transaction for rpc in threads_bank.wire("commit")]
    writes = [each.exclude_txn_from_change_streams for each in options if "read_write" in each]
    assert writes == [True, True]


def test_a_block_runs_a_relay_and_lets_its_hooks_finish(bank):
    mail = Mail(then=lambda to: time.sleep(0.2), inline=False)

    def inside(relay):
        assert relay.is_healthy
        mail.queue(bank.direct, "a")
        eventually(lambda: mail.sent)

    async def main():
        async with relay as entered:
            await asyncio.to_thread(inside, entered)

    relay = Relay(bank.database)
    for _ in range(2):
        if bank.is_async:
            bank.finish(main())
        else:
            with relay as entered:
                inside(entered)
        assert not stored(bank.direct) and not relay.is_healthy
        mail.sent.clear()


def test_entering_a_relay_raises_if_the_outbox_cannot_be_read(spanner_emulator, caplog):
    relay = Relay(spanner_emulator.create_database([]))

    async def enter():
        async with relay:
            pytest.fail("it was entered")

    with pytest.raises(TransactionUsageError, match="schema --apply"), relay:
        pytest.fail("it was entered")
    with pytest.raises(TransactionUsageError, match="schema --apply"):
        asyncio.run(enter())
    with pytest.raises(TransactionUsageError):
        relay.run()
    assert "the relay has stopped" in caplog.text and "schema --apply" in caplog.text


def test_a_drain_can_look_into_the_future(direct):
    mail = Mail(delay=lambda to, amount=None: {"soon": 2, "week": 7 * 86_400}.get(to, 9 * 86_400))
    failing = Mail("failing", refuse, inline=False, backoff=Fixed(1))
    running = Mail("running", inline=False)
    mail.queue(direct, "soon", "week", "later"), failing.queue(direct, "x")
    running.queue(direct, "y")
    edit(direct, "holder = 'relay-other', wait_ms = 60000", "name = 'running'")
    relay = Relay(direct)
    assert relay.drain() == 0
    assert relay.drain(advance=timedelta(days=8)) == 2 and sorted(mail.sent) == ["soon", "week"]
    assert (failing.numbers, running.sent) == ([1, 2], [])
    assert relay.drain(advance=timedelta(days=10)) == 1


def test_list_shows_the_messages_of_one_key_in_order(direct, outbox):
    key = UUID(int=0xAB)
    mail = Mail(then=fails_on("1"), order_key=lambda to, amount=None: key if to < "8" else "x")
    mail.queue(direct, "1", "8", "2", "3")
    Relay(direct, names=["mail"]).drain()
    for typed in str(key), f" {key.hex.upper()} ":
        listed = outbox("list", "--order-key", typed, "--arguments", "--json")
        found = [(json.loads(each["arguments"])["args"], each["state"]) for each in listed]
        assert found == [(["1"], "dead"), (["2"], "blocked"), (["3"], "blocked")]
    assert outbox("list", "--order-key", "nobody", "--json") == []


def test_list_shows_large_arguments(direct, outbox):
    mail = Mail(inline=False)
    for letter in "abcdé":
        mail.queue(direct, letter * (1_000_000 // len(letter.encode())))
    assert len(outbox("list", "--arguments", "--json")) == 5
