"""What a relay does with the messages that it finds."""

import asyncio
import signal
import sys
import threading
import time
from collections import Counter

import pytest
from google.api_core.exceptions import GoogleAPIError

from spanner_retry import TransactionUsageError, after_commit, run_with_retry
from spanner_retry.outbox import Relay, current_delivery, durable
from spanner_retry.outbox._relay import deciding, run

from .. import wire_faults as wire
from ..harness import Fixed, eventually
from ..wire_faults import forget_rpcs, inject
from .kit import Gate, Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables


@both_dialects
def test_a_drain_delivers_each_message_once_in_few_rpcs(threads_bank, sessions):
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

    @durable("async", inline=False, backoff=Fixed(60))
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
        assert stored(direct, "deliveries") in ([0, 1, 1, 1], [1, 1, 1, 1])
        assert len(slow.sent) == 3
        gate.open()
        eventually(lambda: not stored(direct))
    assert sorted(slow.sent) == [1, 2, 3, 4]


def test_stopping_finishes_the_running_hook_and_hands_back_the_rest(direct, monkeypatch):
    monkeypatch.setattr(deciding, "_SECONDS_AHEAD", 30)
    gate = Gate()
    mail = Mail(then=lambda to: to == "slow" and gate(), inline=False)
    with relaying(direct, concurrency=1) as relay:
        mail.queue(direct, *range(10))  # Quick ones make it claim ahead.
        eventually(lambda: not stored(direct))
        mail.queue(direct, *["slow"] * 3)
        eventually(lambda: stored(direct, "deliveries") == [1, 1, 1])
        relay.stop()
        eventually(lambda: stored(direct, "deliveries") == [0, 0, 1])
        gate.open()
    assert (len(mail.sent), Relay(direct).drain(), mail.numbers) == (11, 2, [1] * 13)


def test_a_drain_takes_up_again_what_it_had_to_hand_back(direct, monkeypatch):
    monkeypatch.setattr(deciding, "_LONGEST_WAIT_FOR_A_WORKER", 0.1)

    def be_slow_once(to):
        if len(mail.sent) == 6:
            eventually(lambda: stored(direct, "deliveries") == [0] * 6 + [1])

    mail = Mail(then=be_slow_once, inline=False)
    mail.queue(direct, *range(12))
    assert (Relay(direct, concurrency=1).drain(), mail.numbers) == (12, [1] * 12)


def test_a_running_hook_keeps_its_lease(direct):
    mail = Mail(then=(gate := Gate()), inline=False, lease=0.9)
    with relaying(direct):
        mail.queue(direct, "bob")
        eventually(lambda: mail.sent)
        [claimed_at] = stored(direct, "written_at")
        eventually(lambda: stored(direct, "written_at") > [claimed_at])
        assert stored(direct, "deliveries, wait_ms") == [[1, 900]]
        gate.open()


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

    inject(bank.faults, "begin", let_a_rival_in)
    Relay(bank.database).drain()
    assert mail.numbers == [1]


@pytest.mark.parametrize("change", ["name = 'other'", "format_version = 9"])
def test_a_relay_leaves_an_unknown_name_or_format_untouched(direct, change, caplog):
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


@pytest.mark.long
def test_a_relay_rides_out_an_outage_without_spinning(threads_bank):
    bank, mail = threads_bank, Mail(inline=False)
    with relaying(bank.database):
        eventually(lambda: bank.wire("read"))
        forget_rpcs(bank.faults)
        bank.faults.outage(seconds=1.5)
        mail.queue(bank.direct, "bob")
        time.sleep(1.4)
        assert len(bank.wire()) < 30  # Its loop and its measurements each back off.
        eventually(lambda: mail.sent)


def test_a_relay_can_be_stopped_during_an_outage(threads_bank):
    bank = threads_bank
    mail = Mail(then=lambda to: bank.faults.outage(), inline=False, lease=2)
    mail.queue(bank.direct, "bob")
    with relaying(bank.database):
        eventually(lambda: mail.sent)
    assert stored(bank.direct) == ["mail"]


def test_a_drain_gives_up_on_a_long_outage(threads_bank, monkeypatch):
    monkeypatch.setattr(run, "_LONGEST_OUTAGE_OF_A_DRAIN", 0.1)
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


def test_rows_that_a_rival_took_are_dropped_without_locks(threads_bank):
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, *range(100))
    inject(bank.faults, "begin", lambda rpc: Relay(bank.direct).drain() and rpc.forward())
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

    inject(bank.faults, "begin", let_a_rival_in)
    Relay(bank.database).drain()
    assert stored(bank.direct, "lane, holder") == [[0, "relay-other"]]


def test_a_message_whose_claim_was_answered_too_late_is_not_started(threads_bank):
    bank, mail = threads_bank, Mail(inline=False, lease=0.3)
    mail.queue(bank.direct, "bob")

    def reply_late(rpc):
        reply = list(rpc.forward())
        eventually(Relay(bank.direct).drain)
        return reply

    inject(bank.faults, "commit", reply_late)
    assert (Relay(bank.database).drain(), mail.numbers) == (0, [2])


def test_a_name_is_not_held_up_by_the_backlog_of_another(direct):
    """The failing hook is slow for as long as the healthy message waits."""
    healthy = Mail("healthy", inline=False)
    failing = Mail("failing", lambda to: refuse(healthy.sent or time.sleep(0.2)), inline=False)
    failing.queue(direct, *range(1200))
    with relaying(direct, concurrency=2):
        eventually(lambda: failing.sent)
        healthy.queue(direct, "bob")
        eventually(lambda: healthy.sent, 30)
        assert len(failing.sent) < 400


def test_a_commit_in_this_process_wakes_a_relay(bank):
    mail = Mail(inline=False)
    with relaying(bank.direct, poll_interval=3600) as relay:
        for count in 1, 2:
            eventually(lambda: relay.is_healthy)
            bank.run(lambda txn: after_commit(mail.send, "bob"))
            eventually(lambda count=count: len(mail.sent) == count)


def test_a_relay_delivers_only_its_names_and_says_nothing_of_the_others(direct, caplog):
    mine, other = Mail("mine", inline=False), Mail("other", inline=False)
    mine.queue(direct, 1, 2), other.queue(direct, 3)
    assert [Relay(direct, names=names).drain() for names in (" mine ", ["mine"])] == [2, 0]
    assert (stored(direct, "name, deliveries"), caplog.text) == ([["other", 0]], "")
    with pytest.raises(TransactionUsageError, match="No @durable function is named 'mien'"):
        Relay(direct, names=["mien"]).drain()
    for names, error in ([], ValueError), ([mine.send], TypeError), (7, TypeError):
        with pytest.raises(error, match="names"):
            Relay(direct, names=names)


@pytest.mark.parametrize("inline", [True, False])
def test_a_delivery_knows_its_database(direct, inline):
    (mail := Mail(inline=inline)).queue(direct, "bob")
    Relay(direct).drain()
    assert [each.database for each in mail.deliveries] == [direct.name]


def test_a_relay_past_its_shutdown_timeout_leaves_a_running_hook_its_lease(direct):
    gate = Gate()
    mail = Mail(then=lambda to: to == "slow" and gate(), inline=False)
    mail.queue(direct, "slow", "quick")
    with relaying(direct, shutdown_timeout=0.1):
        eventually(lambda: len(mail.sent) == 2)
    [[holder, deliveries, wait_ms]] = stored(direct, "holder, deliveries, wait_ms")
    assert (holder[:6], deliveries, wait_ms) == ("relay-", 1, 60_000)
    gate.open()


def test_a_relay_without_a_thread_hands_the_message_back_and_raises(direct, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "spanner_retry.relay":
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    Mail(inline=False).queue(direct, "bob")
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(RuntimeError, match="new thread"):
        Relay(direct).run()
    assert stored(direct, "holder, deliveries") == [[None, 0]]


def test_with_no_backoff_a_failed_message_can_be_drained_at_once(direct, spanner_no_backoff):
    mail = Mail(then=lambda to: len(mail.sent) < 3 and refuse(to), backoff=Fixed(600))
    mail.queue(direct, "bob")
    assert ([Relay(direct).drain() for _ in range(2)], mail.numbers) == ([0, 1], [1, 2, 3])
