"""What a relay reads: bounded spans, each once, with no locks, and skipping nothing."""

import time
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from google.cloud.spanner_v1 import ResultSet

from spanner_retry import CommitOutcomeUnknown, after_commit
from spanner_retry._core.runtime.drivers import THREADED, run_to_end
from spanner_retry.outbox import Relay
from spanner_retry.outbox import _rows as rows
from spanner_retry.outbox._relay import deciding, run
from spanner_retry.outbox._store import TICK, Scan, Store, oldest

from .. import wire_faults as wire
from ..harness import Fixed, eventually
from ..wire_faults import inject
from .kit import Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables


def is_poll(rpc):
    return rpc.method == "Read" and rpc.request.index and rpc.request.limit > 1


def spans(bank):
    """Of the first range of each poll."""
    firsts = [rpc.request.key_set.ranges[0] for rpc in bank.wire("read") if is_poll(rpc)]
    return [(rows.moment(r.start_open[-1]), rows.moment(r.end_closed[-1])) for r in firsts]


def count_polled_rows(faults):
    counts = []

    def action(rpc):
        [reply] = rpc.forward()
        counts.append(len(ResultSet.deserialize(reply).rows))
        return [reply]

    inject(faults, "read", action, times=None, when=is_poll)
    return counts


def test_an_idle_relay_only_reads_and_never_the_same_span_twice(threads_bank):
    bank = threads_bank
    with relaying(bank.database):
        eventually(lambda: len(spans(bank)) > 8)
    sent = [rpc for rpc in bank.wire() if "session" not in rpc.kinds]
    assert all(rpc.request.transaction.single_use.read_only.strong for rpc in sent)
    starts, ends = zip(*spans(bank), strict=True)
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))


def test_waiting_and_dead_messages_are_in_no_later_poll(threads_bank):
    bank, options = threads_bank, {"then": refuse, "inline": False}
    Mail("dead", max_deliveries=1, **options).queue(bank.direct, *range(20))
    Mail("waiting", backoff=Fixed(4.9), **options).queue(bank.direct, *range(20))
    Relay(bank.direct).drain(), Relay(bank.direct).drain()

    counts = count_polled_rows(bank.faults)
    Relay(bank.database).drain()
    assert (counts, len(stored(bank.direct))) == ([0], 40)


def test_messages_are_spread_over_the_shards(direct):
    mail = Mail(inline=False)
    for number in range(60):
        mail.queue(direct, number)
    assert len(set(stored(direct, "shard"))) > 8


@pytest.mark.parametrize("writer", ["a call", "a failure"])
def test_a_commit_that_stalls_while_the_cursor_moves_on_is_not_skipped(threads_bank, writer):
    def fail_once(to):
        if writer == "a failure" and len(mail.sent) == 1:
            bank.faults.hang("commit", seconds=0.6)
            refuse(to)

    bank, mail = threads_bank, Mail(then=fail_once, inline=writer != "a call", backoff=Fixed(0.01))
    if writer == "a call":
        bank.faults.hang("commit", seconds=0.6)
    with relaying(bank.direct):
        mail.queue(bank.database, "bob")
        eventually(lambda: not stored(bank.direct))


def test_a_long_lease_is_polled_late_and_then_reindexed_until_it_ends(threads_bank, monkeypatch):
    monkeypatch.setattr(rows, "DELAY", timedelta(seconds=0.5))
    bank, mail = threads_bank, Mail(lease=1.5)
    wire.fail_after_effect(bank.faults, "commit", "UNKNOWN")
    with relaying(bank.direct):
        began = time.monotonic()
        with pytest.raises(CommitOutcomeUnknown):
            bank.run(lambda txn: after_commit(mail.send, "bob"))
        eventually(lambda: stored(bank.direct, "lane") == [2])
        assert time.monotonic() - began > 0.5
        eventually(lambda: mail.sent)
        assert time.monotonic() - began > 1.5


def test_the_next_relay_starts_at_the_oldest_message_that_is_left(threads_bank, monkeypatch):
    monkeypatch.setattr(run, "_SAVE_FLOOR_OF_A_DRAIN_AFTER", 0)
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, "first")
    Mail("unknown", inline=False).queue(bank.direct, "left")
    edit(bank.direct, "name = 'late'", "name = 'unknown'")
    mail.queue(bank.direct, "last")
    assert Relay(bank.direct).drain() == 2
    [written_at] = stored(bank.direct, "written_at")

    Mail("late")
    assert Relay(bank.database).drain() == 1
    assert Relay(bank.database).drain() == 0
    first, second = [start for start, _ in spans(bank)]
    assert first == written_at - TICK and second > written_at


@pytest.fixture
def impatient(monkeypatch):
    for module in "holder", "store":
        monkeypatch.setattr(f"spanner_retry.outbox._{module}.LONGEST_REQUEST", 0.3)


@pytest.mark.usefixtures("impatient")
def test_a_span_that_takes_too_long_to_read_is_split(threads_bank):
    bank, mail = threads_bank, Mail(inline=False)
    mail.queue(bank.direct, "bob")

    def is_too_long(rpc):
        return is_poll(rpc) and spans(bank)[-1][1] - spans(bank)[-1][0] > timedelta(days=15_000)

    def time_out(rpc):
        rpc.fail("DEADLINE_EXCEEDED")

    inject(bank.faults, "read", time_out, times=None, when=is_too_long)
    assert Relay(bank.database).drain() == 1


@pytest.mark.usefixtures("impatient")
@pytest.mark.long
def test_a_slow_span_above_an_old_floor_is_split(threads_bank):
    bank, began = threads_bank, datetime.now(UTC)

    def is_too_long(rpc):
        if not (rpc.method == "Read" and rpc.request.limit == 1):
            return False
        [first, *_] = rpc.request.key_set.ranges
        span = rows.moment(first.end_closed[-1]) - rows.moment(first.start_open[-1])
        return span > timedelta(days=4000)

    def floor():
        return run_to_end(Store(bank.direct, THREADED).floor_and_time())[0]

    inject(bank.faults, "read", lambda r: r.fail("DEADLINE_EXCEEDED"), times=None, when=is_too_long)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deciding, "_SAVE_FLOOR_EVERY", 0.05)
        with relaying(bank.database, poll_interval=0.01):
            eventually(lambda: floor() > began, 30)


@both_dialects
def test_a_scan_finds_exactly_the_rows_of_its_span(direct, monkeypatch):
    rng, store, start = Random(5), Store(direct, THREADED), datetime(2020, 1, 1, tzinfo=UTC)

    def moment():
        return start + timedelta(seconds=rng.randrange(20))

    entries = []
    for number in range(400):
        lane = rng.randrange(4)
        key = lane, rng.choice([0, 1, 9, 15]), moment() if lane == 2 else None, moment()
        entries.append(rows.Entry(*key, f"{number:032x}", 1, "a", 0, 0, 0, None))
    with direct.batch() as batch:
        columns = *rows.INDEXED, "arguments", "created_at"
        batch.insert(
            "spanner_retry_outbox",
            columns,
            [[*each[: len(rows.INDEXED)], "", start] for each in entries],
        )

    for _ in range(8):
        after, until = sorted([moment(), moment()])
        wanted = [each for each in entries if each.lane != 3 and after < each.polled_at <= until]
        reading, found = Scan(after, until), []
        while not reading.is_done:
            found += run_to_end(reading.page(store, 7))
        assert sorted(found, key=lambda each: each.id) == wanted
        first, _ = run_to_end(oldest(store, after, until))
        assert (first and first.polled_at) == min([e.polled_at for e in wanted], default=None)


def test_a_cursor_moves_only_as_far_as_its_read_has_seen(threads_bank):
    """A strong read may have an earlier timestamp than the one before it."""
    bank, seen_until = threads_bank, datetime.now(UTC) - timedelta(seconds=30)

    def as_of_earlier(rpc):
        [reply] = map(ResultSet.deserialize, rpc.forward())
        reply.metadata.transaction.read_timestamp = seen_until
        return [ResultSet.serialize(reply)]

    inject(bank.faults, "read", as_of_earlier, when=is_poll)
    with relaying(bank.database):
        eventually(lambda: len(spans(bank)) > 1)
    assert spans(bank)[1][0] == seen_until
