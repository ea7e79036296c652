"""What a relay does with the messages that it finds."""

import asyncio
import signal
import sys
import threading
import time
from collections import Counter

import pytest
from google.api_core.exceptions import GoogleAPIError

from spanner_retry import after_commit, run_with_retry
from spanner_retry._outbox.relay import run as shift
from spanner_retry.outbox import Relay, current_delivery, durable

from .. import wire_faults as wire
from ..harness import Fixed, eventually
from .kit import Gate, Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables


@both_dialects
def test_a_drain_delivers_each_once_in_few_rpcs(threads_bank, sessions):
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, *range(1200))
    relay = Relay(bank.database)
    assert (relay.drain(), relay.drain()) == (1200, 0)
    assert (sorted(mail.sent), stored(bank.direct)) == (list(range(1200)), [])
    assert len(bank.wire()) < 0.2 * 1200


def test_relays_share_the_work(direct, spanner_emulator):
    gate = Gate()
    mail = Mail(inline=False, then=gate)
    one, other = (relaying(spanner_emulator.connect(direct), concurrency=4) for _ in range(2))
    with one, other:
        for first in range(0, 300, 30):
            mail.queue(direct, *range(first, first + 30))
        eventually(lambda: len(mail.sent) == 8, 30)
        holders = {holder for _, holder in stored(direct, "id, holder")} - {None}
        gate.open()
        eventually(lambda: not stored(direct), 30)
    assert (len(holders), Counter(mail.sent)) == (2, Counter(range(300)))


def test_async_hooks_share_one_loop_and_know_their_delivery(direct):
    seen = []

    @durable("async", inline=False)
    async def send(to):
        await asyncio.sleep(0)
        seen.append((asyncio.get_running_loop(), current_delivery().number))
        if to == "exit":
            await asyncio.gather(leave())

    async def leave():
        sys.exit(1)

    run_with_retry(direct, lambda txn: [after_commit(send, to) for to in ("exit", 1)])
    assert (relay := Relay(direct, concurrency=2)).drain() == 1
    run_with_retry(direct, lambda txn: after_commit(send, 2))
    assert relay.drain() == 1
    assert seen == [(seen[0][0], 1)] * 3
    assert stored(direct, "last_error") == ["SystemExit"]


def test_hooks_run_together_up_to_the_limit_and_a_slow_one_holds_up_no_other(direct):
    gate = Gate()
    slow, quick = Mail("slow", gate, inline=False), Mail("quick", inline=False)
    with relaying(direct, concurrency=3):
        slow.queue(direct, 1, 2)
        quick.queue(direct, *range(20))
        eventually(lambda: stored(direct) == ["slow"] * 2)
        slow.queue(direct, 3, 4)
        eventually(lambda: len(slow.sent) == 3)
        time.sleep(0.3)
        assert len(slow.sent) == 3
        gate.open()
        eventually(lambda: not stored(direct))
    assert sorted(slow.sent) == [1, 2, 3, 4]


def fill_the_queue(direct, slow):
    """With one worker. Quick hooks make the relay claim ahead, and then a slow one blocks it."""
    quick = Mail("quick", inline=False)
    quick.queue(direct, *range(30))
    eventually(lambda: len(quick.sent) == 30)
    slow.queue(direct, 1, 2, 3)
    eventually(lambda: stored(direct, "name, deliveries") == [["slow", 1]] * 3)


@pytest.fixture
def claims_ahead(monkeypatch):
    monkeypatch.setattr("spanner_retry._outbox.relay.workers._SECONDS_AHEAD", 30)


@pytest.mark.usefixtures("claims_ahead")
def test_running_and_waiting_messages_keep_their_leases(direct):
    slow = Mail("slow", gate := Gate(), inline=False, lease=1.2)
    with relaying(direct, concurrency=1):
        fill_the_queue(direct, slow)
        with relaying(direct):
            time.sleep(2)
        assert len(slow.sent) == 1
        gate.open()
        eventually(lambda: not stored(direct))
    assert slow.numbers == [1, 1, 1]


@pytest.mark.usefixtures("claims_ahead")
def test_one_that_waits_too_long_goes_to_another_relay(direct, monkeypatch):
    slow = Mail("slow", gate := Gate(), inline=False)
    with relaying(direct, concurrency=1):
        fill_the_queue(direct, slow)
        monkeypatch.setattr(shift, "_LONGEST_TURN_WAIT", 0.2)
        monkeypatch.setattr("spanner_retry._outbox.relay.workers._SECONDS_AHEAD", 0.1)
        with relaying(direct):
            eventually(lambda: len(slow.sent) == 3)
            gate.open()
    assert slow.numbers == [1, 1, 1]


@pytest.mark.usefixtures("claims_ahead")
def test_stopping_finishes_the_running_hook_and_hands_back_the_rest(direct):
    slow = Mail("slow", gate := Gate(), inline=False)
    with relaying(direct, concurrency=1) as relay:
        fill_the_queue(direct, slow)
        relay.stop()
        eventually(lambda: stored(direct, "deliveries") == [0, 0, 1])
        gate.open()
    assert (len(slow.sent), Relay(direct).drain(), slow.numbers) == (1, 2, [1, 1, 1])


def test_a_stop_that_comes_first_ends_the_next_run_only(direct):
    mail = Mail(inline=False, then=lambda to: relay.stop())
    mail.queue(direct, "bob")
    (relay := Relay(direct)).stop()
    relay.run()
    assert mail.sent == []
    relay.run()
    assert (mail.sent, stored(direct)) == (["bob"], [])


def test_failures_back_off_and_end_in_a_dead_message_that_is_kept(direct, caplog):
    calls = []

    class Recording:
        def delay(self, *, attempt, previous_delay, **_):
            calls.append((attempt, previous_delay))
            return 0.1 * attempt

    mail = Mail(then=refuse, inline=False, max_deliveries=3, backoff=Recording())
    mail.queue(direct, "bob")
    with relaying(direct):
        eventually(lambda: stored(direct, "lane") == [3])
    assert (Relay(direct).drain(), mail.numbers, calls) == (0, [1, 2, 3], [(1, 0), (2, 0.1)])
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "ERROR"]
    assert "is dead" in caplog.messages[-1] and mail.deliveries[0].id in caplog.messages[-1]


def test_a_drain_tries_each_message_once(direct):
    mail = Mail(then=refuse, inline=False, backoff=Fixed(0))
    mail.queue(direct, "bob")
    assert (Relay(direct).drain(), mail.numbers) == (0, [1])


@pytest.mark.parametrize("error", [None, ConnectionError()])
def test_a_relay_that_lost_its_lease_leaves_the_new_holders_record(direct, error):
    mail = Mail(then=(gate := Gate(error)), inline=False, lease=0.6)
    mail.queue(direct, "bob")
    with relaying(direct):
        eventually(lambda: mail.sent)
        edit(direct, "holder = 'relay-other', deliveries = 2, wait_ms = 60000")
        time.sleep(0.5)  # It tries to renew.
        gate.open()
    record = [["relay-other", 2, 60000]] if error else []  # A delivery is a delivery.
    assert stored(direct, "holder, deliveries, wait_ms") == record


def test_two_relays_that_polled_the_same_message_do_not_both_claim_it(threads_bank):
    bank, mail = threads_bank, Mail(then=refuse, inline=False, backoff=Fixed(60))
    mail.queue(bank.direct, "bob")

    def let_a_rival_in(rpc):
        Relay(bank.direct).drain()
        return rpc.forward()

    bank.faults._inject("begin", let_a_rival_in)
    Relay(bank.database).drain()
    assert mail.numbers == [1]


@pytest.mark.parametrize("change", ["name = 'other'", "format_version = 2"])
def test_what_it_does_not_know_is_left_untouched(direct, change, caplog):
    mail = Mail(inline=False)
    mail.queue(direct, "left")
    edit(direct, change)
    before = stored(direct, "holder, deliveries, written_at")
    mail.queue(direct, "bob")
    assert (Relay(direct).drain(), mail.sent) == (1, ["bob"])
    assert stored(direct, "holder, deliveries, written_at") == before
    assert "leaves them for one that does" in caplog.text


def test_a_name_that_is_registered_later_is_delivered(direct, caplog):
    Mail(inline=False).queue(direct, "bob")
    edit(direct, "name = 'os.system'")
    with relaying(direct):
        eventually(lambda: "os.system" in caplog.text)
        late = Mail("os.system")
        eventually(lambda: late.sent == ["bob"])


@pytest.mark.parametrize(
    "damage",
    [
        "arguments = '{'",
        "arguments = '[]'",
        """arguments = '{"args":[{"$os.system":"id"}],"kwargs":{}}'""",
        """arguments = '{"args":[1,2,3],"kwargs":{}}', traceparent = 'junk'""",
        f"wait_ms = {2**63 - 1}",
    ],
)
def test_a_damaged_row_stops_nothing_else(direct, damage):
    mail = Mail(inline=False)
    mail.queue(direct, "damaged")
    edit(direct, damage)
    mail.queue(direct, "bob")
    assert (Relay(direct).drain(), mail.sent, stored(direct)) == (1, ["bob"], ["mail"])


def test_large_arguments_arrive_whole(direct):
    mail = Mail(inline=False)
    mail.queue(direct, *[f"{n:02}" + "é" * 500_000 for n in range(3)], "\0'\"\udc80")
    assert Relay(direct).drain() == 4
    assert sorted(map(len, mail.sent)) == [4, *[500_002] * 3]


def test_it_rides_out_an_outage_without_spinning(threads_bank):
    bank, mail = threads_bank, Mail(inline=False)
    with relaying(bank.database):
        eventually(lambda: bank.wire("read"))
        bank.faults._log.clear()
        bank.faults.outage(seconds=1.5)
        mail.queue(bank.direct, "bob")
        time.sleep(1.4)
        assert len(bank.wire()) < 15
        eventually(lambda: mail.sent)


def test_it_stops_during_an_outage_too(threads_bank):
    bank = threads_bank
    mail = Mail(then=lambda to: bank.faults.outage(), inline=False, lease=2)
    mail.queue(bank.direct, "bob")
    with relaying(bank.database):
        eventually(lambda: mail.sent)
    assert stored(bank.direct) == ["mail"]


def test_a_drain_gives_up_on_a_long_outage(threads_bank, monkeypatch):
    monkeypatch.setattr(shift, "_LONGEST_OUTAGE_OF_A_DRAIN", 0.1)
    threads_bank.faults.fail("PERMISSION_DENIED", "begin", times=None)
    Mail(inline=False).queue(threads_bank.direct, "bob")
    with pytest.raises(GoogleAPIError):
        Relay(threads_bank.database).drain()


def test_a_claim_whose_answer_is_lost_is_taken_up_and_counted_once(threads_bank, caplog):
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, "bob")
    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    assert (Relay(bank.database).drain(), mail.numbers) == (1, [1])
    assert "ERROR" not in caplog.text


def test_ctrl_c_lets_the_running_hook_finish(direct):
    def interrupt(to):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)

    Mail(then=lambda to: (time.sleep(0.3), interrupt(to)), inline=False).queue(direct, "bob")
    with pytest.raises(KeyboardInterrupt):
        Relay(direct, poll_interval=10).run()
    assert stored(direct) == []


def test_slow_messages_that_were_abandoned_hold_up_no_other(direct, monkeypatch):
    monkeypatch.setattr(shift, "_SUSPECT_ALONE", 0.5)
    suspects, fresh = Mail("suspect", gate := Gate(), inline=False), Mail(inline=False)
    suspects.queue(direct, *range(110))
    edit(direct, "holder = 'relay-gone', deliveries = 2")
    with relaying(direct, concurrency=50):
        eventually(lambda: suspects.sent)
        fresh.queue(direct, "bob")
        eventually(lambda: fresh.sent and len(suspects.sent) > 1)
        assert len(suspects.sent) < 20
        gate.open()


def test_rows_that_a_rival_took_are_dropped_without_locks(threads_bank):
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, *range(100))
    bank.faults._inject("begin", lambda rpc: Relay(bank.direct).drain() and rpc.forward())
    assert (Relay(bank.database).drain(), len(bank.wire("begin"))) == (0, 1)


@pytest.mark.parametrize("state", ["wait_ms = 60000", "holder = 'relay-gone', deliveries = 20"])
def test_a_row_that_changed_since_the_poll_is_neither_reindexed_nor_marked_dead(
    threads_bank, state
):
    bank = threads_bank
    Mail(inline=False).queue(bank.direct, "bob")
    edit(bank.direct, state)

    def let_a_rival_in(rpc):
        claim = "holder = 'relay-other', wait_ms = 70000, written_at = PENDING_COMMIT_TIMESTAMP()"
        edit(bank.direct, claim)
        return rpc.forward()

    bank.faults._inject("begin", let_a_rival_in)
    Relay(bank.database).drain()
    assert stored(bank.direct, "lane, holder") == [[0, "relay-other"]]


def test_a_message_whose_claim_was_answered_too_late_is_not_started(threads_bank):
    bank, mail = threads_bank, Mail(inline=False, lease=0.3)
    mail.queue(bank.direct, "bob")

    def reply_late(rpc):
        reply = list(rpc.forward())
        eventually(Relay(bank.direct).drain)
        return reply

    bank.faults._inject("commit", reply_late)
    assert (Relay(bank.database).drain(), mail.numbers) == (0, [2])
