import enum
import time
from uuid import UUID

import pytest

from spanner_retry import TransactionUsageError, after_commit, run_with_retry, schema
from spanner_retry.__main__ import main
from spanner_retry.errors import SpannerRetryError
from spanner_retry.outbox import GiveUp, Relay, durable
from spanner_retry.outbox import _ordering as ordering
from spanner_retry.outbox._store import Store

from ..harness import UNTOUCHED, Fixed, eventually, mostly_long, set_balance
from ..wire_faults import inject
from .kit import Gate, Mail, both_dialects, edit, relaying, stored

pytestmark = pytest.mark.with_tables


def ordered(name="mail", then=lambda *_: None, **options):
    """A message's key is its first letter."""
    return Mail(name, then, order_key=lambda to, amount=None: to[0], **options)


def of(key, mail):
    return [to for to in mail.sent if to[0] == key]


def series(key, count):
    return [f"{key}{number}" for number in range(count)]


def id_of(database, to):
    [id_] = [id_ for id_, text in stored(database, "id, arguments") if f'"{to}"' in text]
    return id_


def table(database, sql):
    with database.snapshot() as snapshot:
        return list(snapshot.execute_sql(sql))


def fails_on(*names, error=None):
    def then(to):
        if to in then.names:
            raise error or GiveUp("no")

    then.names = set(names)
    return then


@both_dialects
def test_each_key_goes_in_order_and_one_at_a_time_through_rival_relays(direct):
    running, overlaps = set(), []

    def then(to):
        overlaps.append(to[0] in running)
        running.add(to[0]), time.sleep(0.002), running.remove(to[0])

    mail = ordered(then=then)
    with relaying(direct), relaying(direct):
        for n in range(0, 12, 3):
            mail.queue(direct, *[f"{key}{n + more}" for more in range(3) for key in "abc"])
        eventually(lambda: not stored(direct), 30)
    assert [of(key, mail) for key in "abc"] == [series(key, 12) for key in "abc"]
    assert not any(overlaps) and set(mail.numbers) == {1}
    assert table(direct, "SELECT id FROM spanner_retry_places") == []
    lines = "SELECT head_id, blocks FROM spanner_retry_lines WHERE emptied_at IS NOT NULL"
    assert table(direct, lines) == [[None, 0]] * 3


def test_hooks_share_keys_and_the_call_sends_nothing_more(bank):
    sent = []
    created = durable("created", order_key=lambda order, note="": order)(
        lambda order, note="": sent.append("created")
    )
    paid = durable("paid", order_key=lambda o, n: UUID(o))(lambda order, n=1: sent.append("paid"))

    async def callback(txn):
        for _ in range(3):
            after_commit(created, UUID(int=7))
            after_commit(paid, order=str(UUID(int=7)))

    bank.faults.abort("commit")
    bank.run(callback)
    methods = [rpc.method for rpc in bank.wire() if "session" not in rpc.kinds]
    assert (methods, sent) == (["BeginTransaction", "Commit"] * 2, [])
    assert Relay(bank.direct).drain() == 6 and sent == ["created", "paid"] * 3


def test_equal_keys_are_one_key(direct):
    region = enum.Enum("Region", {"EU": "7"}, type=str)
    keys = {"a": region.EU, "b": "7", "c": 7}
    mail = Mail(then=fails_on("a"), order_key=lambda to, amount=None: keys[to])
    mail.queue(direct, *keys)
    assert Relay(direct).drain() == 0


def test_commits_with_one_timestamp_do_not_interleave(direct):
    mail = ordered()
    for first in 0, 3, 6:
        mail.queue(direct, *series("a", 9)[first : first + 3])
    tie = "UPDATE spanner_retry_places SET queued_at = '2020-01-01T00:00:00Z' WHERE TRUE"
    run_with_retry(direct, lambda txn: txn.execute_update(tie))
    Relay(direct).drain()
    groups = sorted(mail.sent[first : first + 3] for first in (0, 3, 6))
    assert [to for group in groups for to in group] == series("a", 9)


@pytest.mark.parametrize("obstacle", ["failure", "death", "unknown name"])
@pytest.mark.parametrize("remedy", ["retry", "discard"])
def test_one_message_holds_back_its_key_alone_until_an_operator_acts(
    direct, outbox, obstacle, remedy
):
    error = GiveUp("no") if obstacle == "death" else ConnectionError()
    first = ordered("first", then := fails_on("a", error=error), backoff=Fixed(1000))
    mail = ordered(max_deliveries=1)
    first.queue(direct, "a")
    mail.queue(direct, "a0", "b0", "a1", "b1")
    Relay(direct, names=["mail"] if obstacle == "unknown name" else None).drain()
    mail.queue(direct, "a2")  # No relay has seen this one.
    assert mail.sent == ["b0", "b1"]

    head, status = id_of(direct, "a"), outbox("status", "--json")
    assert (status["blocked"], status["due"]) == (3, obstacle == "unknown name")
    assert obstacle == "unknown name" or status["oldest_due_seconds"] == 0
    listed = outbox("list", "--name", "mail", "--json")
    assert [(m["state"], m["blocked_by"], m["deliveries"]) for m in listed] == [
        ("blocked", head, 0)
    ] * 3
    assert outbox("list").count(head) == 4
    for to in "a1", "a2":
        with pytest.raises(SystemExit, match="retry or discard the one that blocks it"):
            outbox("retry", id_of(direct, to))

    then.names.clear()
    outbox(remedy, head)
    assert Relay(direct).drain() == 3 + (remedy == "retry")
    assert of("a", mail) == series("a", 3) and not stored(direct)


@pytest.mark.parametrize("by", ["the command", "a deletion"])
@pytest.mark.parametrize("gone", mostly_long([range(25), range(1), range(1, 26), range(30)], 4))
def test_no_message_stays_blocked_behind_messages_that_vanish(direct, outbox, by, gone):
    mail = ordered(then=(then := fails_on("a0")))
    mail.queue(direct, *series("a", 30))
    Relay(direct).drain()
    then.names.clear(), mail.sent.clear(), outbox("retry", "--dead")
    mail.queue(direct, "a30", "a31")
    ids = [id_of(direct, f"a{number}") for number in (*gone, 30)]
    if by == "the command":
        outbox("discard", *ids)
    else:
        delete = f"DELETE FROM spanner_retry_outbox WHERE id IN UNNEST({ids})"
        run_with_retry(direct, lambda txn: txn.execute_update(delete))
    Relay(direct).drain()
    assert mail.sent == [f"a{number}" for number in (*range(30), 31) if number not in gone]
    assert table(direct, "SELECT id FROM spanner_retry_places") == []


@pytest.mark.parametrize("gone", ["a0", "a2", "a0 a1 a2"])
def test_a_line_whose_rows_were_deleted_by_hand_is_started_again(direct, outbox, gone):
    (mail := ordered(then=(then := fails_on("a0")))).queue(direct, *series("a", 3))
    Relay(direct).drain()
    then.names.clear(), mail.sent.clear(), outbox("retry", "--dead")
    ids = [id_of(direct, to) for to in gone.split()]
    deletes = [f"DELETE spanner_retry_{t} WHERE id IN UNNEST({ids})" for t in ("outbox", "places")]
    run_with_retry(direct, lambda txn: txn.batch_update(deletes))
    mail.queue(direct, "a3", "a4")
    Relay(direct).drain()
    assert mail.sent == [to for to in series("a", 5) if to not in gone]


@pytest.mark.parametrize("name", ["lines", "places"])
def test_a_key_with_a_row_in_a_later_format_is_left_alone(direct, name):
    (mail := ordered()).queue(direct, "a0")
    Relay(direct).drain()
    mail.queue(direct, "a1")
    change = f"UPDATE spanner_retry_{name} SET format_version = 9 WHERE TRUE"
    run_with_retry(direct, lambda txn: txn.execute_update(change))
    mail.queue(direct, "a2", "b0")
    Relay(direct).drain()
    assert mail.sent == ["a0", "b0"] and stored(direct, "holder") == ["line"] * 2


def test_a_relay_that_may_not_read_the_lines_still_delivers_the_rest(threads_bank):
    bank, plain, mail = threads_bank, Mail("plain", inline=False), ordered()
    mail.queue(bank.direct, "a0"), plain.queue(bank.direct, "x")

    def reads_lines(rpc):
        return rpc.request.table == "spanner_retry_lines"

    inject(bank.faults, "read", lambda r: r.fail("PERMISSION_DENIED"), times=None, when=reads_lines)
    with relaying(bank.database):
        eventually(lambda: stored(bank.direct) == ["mail"])
        bank.faults.clear()
        eventually(lambda: mail.sent)
    assert (plain.sent, mail.sent) == (["x"], ["a0"])


@pytest.mark.parametrize("change", ["holder = 'relay-other'", "deliveries = 2"])
def test_a_success_finishes_nothing_that_is_no_longer_ours(direct, change):
    mail = ordered(then=(gate := Gate()))
    mail.queue(direct, "a0", "a1")
    with relaying(direct):
        eventually(lambda: mail.sent)
        edit(direct, change, "lane != 4")
        gate.open()
    assert mail.sent == ["a0"] and stored(direct, "lane") == [1, 4]


def test_a_message_whose_turn_came_in_an_unanswered_commit_does_not_wait_for_its_lease(
    threads_bank, monkeypatch
):
    transact, answered = Store.transact, iter([False, True, False])

    async def losing_answers(store, work):
        result = await transact(store, work)
        if not next(answered, True):
            raise SpannerRetryError("no answer")
        return result

    monkeypatch.setattr(Store, "transact", losing_answers)
    (mail := ordered(max_deliveries=1)).queue(threads_bank.direct, *series("a", 3))
    Relay(threads_bank.database).drain()
    assert (mail.sent, mail.numbers) == (series("a", 3), [1, 1, 1])


def test_a_busy_key_keeps_no_other_message_waiting_and_no_slow_one_holds_it_up(direct):
    slow, mail = Mail("slow", gate := Gate(), inline=False), ordered()
    slow.queue(direct, "x")
    mail.queue(direct, *series("a", 40))
    with relaying(direct, concurrency=2):
        eventually(lambda: len(mail.sent) >= 3)
        mail.queue(direct, "b0")
        eventually(lambda: len(mail.sent) == 41, 8)
        gate.open()
    assert mail.sent[-1] == "a39"


def test_a_long_line_is_admitted_in_several_transactions(direct, monkeypatch):
    monkeypatch.setattr(ordering, "_MOST_ADMITTED", 3)
    (mail := ordered()).queue(direct, *series("a", 8), *series("b", 8))
    assert Relay(direct, concurrency=1).drain() == 16
    assert [of(key, mail) for key in "ab"] == [series(key, 8) for key in "ab"]


def test_a_message_keeps_the_kind_that_it_was_queued_as(direct):
    def define(**options):
        return Mail("mail", fails_on("a0"), inline=False, **options)

    define().queue(direct, "a0", "a1")
    define(order_key=lambda to: to[0]).queue(direct, "b0", "a2", "b1", "b2")
    mail = define()
    Relay(direct).drain()
    assert sorted(of("a", mail)) == series("a", 3) and of("b", mail) == series("b", 3)


@both_dialects
def test_without_the_tables_for_order_only_ordered_hooks_are_refused(
    spanner_emulator, spanner_ddl, spanner_dialect, caplog
):
    old = [each for each in spanner_ddl if "_places" not in each and "_lines" not in each]
    database = spanner_emulator.create_database(old, dialect=spanner_dialect)
    plain, later, mail = Mail("plain", inline=False), Mail("later", delay=0), ordered()
    plain.queue(database, "x"), later.queue(database, "y")

    def callback(txn):
        txn.insert("Ledger", ["Id"], [["a"]])
        after_commit(mail.send, "a0")

    with pytest.raises(TransactionUsageError, match=f"schema --apply --database {database.name}"):
        run_with_retry(database, callback)
    assert table(database, "SELECT Id FROM Ledger") == []
    main(["outbox", "status", "--database", database.name])
    assert Relay(database).drain() == 2 and "could not be read" not in caplog.text

    plain.queue(database, "pending")
    if spanner_dialect == "googlesql":
        main(["schema", "--apply", "--database", database.name])
    else:
        database.update_ddl(schema.ddl(spanner_dialect)).result(30)
    run_with_retry(database, callback)
    assert Relay(database).drain() == 2 and (plain.sent[-1], mail.sent) == ("pending", ["a0"])


def test_a_relay_that_knows_no_order_asks_for_none_of_its_tables(threads_bank):
    (mail := Mail(inline=False)).queue(threads_bank.database, "x")
    Relay(threads_bank.database).drain()
    tables = {rpc.request.table for rpc in threads_bank.wire("read")}
    assert mail.sent and tables == {"spanner_retry_outbox", "spanner_retry_floors"}


@pytest.mark.parametrize(
    "key", [lambda to: None, lambda to: " ", lambda to: 1.5, lambda to: True, lambda: 1, dict]
)
def test_a_bad_key_commits_nothing_even_if_the_error_is_caught(threads_bank, key):
    mail = Mail(order_key=key)

    def callback(txn):
        set_balance(txn, "alice", 0)
        with pytest.raises(TransactionUsageError):
            after_commit(mail.send, "a")

    with pytest.raises(TransactionUsageError, match="order_key of the durable hook 'mail'"):
        threads_bank.run(callback)
    assert threads_bank.balances() == UNTOUCHED and not stored(threads_bank.direct)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"order_key": "customer"}, "must be a function"),
        ({"order_key": str, "delay": 0}, "cannot be combined"),
        ({"order_key": fails_on, "delay": str}, "cannot be combined"),
        ({"order_key": Relay.run_async}, "cannot be async"),
        ({"delay": "1h"}, "number of seconds or a timedelta"),
        ({"delay": float("nan")}, "finite"),
        ({"delay": 366 * 86_400}, "at most a year"),
    ],
)
def test_a_bad_delay_or_order_key_is_refused_at_once(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        durable("mail", **options)


def test_a_fake_database_runs_both_kinds_at_once_in_the_order_queued(unit):
    sent = []
    later = durable("later", delay=1000)(lambda n: sent.append(n))
    in_order = durable("in order", order_key=lambda n: n % 4)(lambda n: sent.append(n))

    def callback(txn):
        for number in range(8):
            after_commit((later, in_order)[number % 2], number)

    unit.run(callback)
    assert sent == list(range(8))


def test_a_message_of_a_busy_key_takes_two_reads_and_a_commit(threads_bank):
    (mail := ordered()).queue(threads_bank.direct, *series("a", 60))
    assert Relay(threads_bank.database).drain() == 60 and mail.sent == series("a", 60)
    assert len(threads_bank.wire("read")) < 2 * 60 + 20 and len(threads_bank.wire("commit")) < 65


def test_large_messages_are_claimed_in_several_reads(direct):
    mail = Mail(inline=False)
    for letter in "abcdef":
        mail.queue(direct, letter * 1_000_000)
    assert Relay(direct).drain() == 6
