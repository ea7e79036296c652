"""Which reads reach Spanner with an exclusive lock hint. The emulator ignores it."""

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import KeySet, TransactionOptions

from spanner_retry import RetryPolicy
from spanner_retry._load.learning import marking, turns
from spanner_retry._load.learning.hot_reads import HotRead

from ..harness import DEBIT, SELECT, Fixed, done, rows, set_balance

LEARNS = RetryPolicy(learn_contention=True, backoff=Fixed(0))
BY_ID = "SELECT Balance FROM Accounts WHERE Id = @id"
READS = {
    "read": lambda txn, id: txn.read("Accounts", ["Balance"], KeySet([[id]])),
    "query": lambda txn, id: txn.execute_sql(BY_ID, {"id": id}),
}
each_kind = pytest.mark.parametrize("read", READS.values(), ids=READS)


@pytest.fixture(autouse=True)
def _nothing_learned():
    marking._shared.hot.clear()
    turns._shared.hot.lines.clear()


def is_marked(rpc):
    request = rpc.request
    return bool(getattr(request, "lock_hint", 0)) or "=exclusive" in getattr(request, "sql", "")


def marks(bank, callback, aborts=3, message="", **options):
    """For each read of a call that follows so many aborts, whether it was marked."""
    if aborts:
        bank.faults.abort("commit", times=aborts, message=message)
        bank.run(callback, policy=LEARNS, **options)
    bank.faults._log.clear()
    bank.run(callback, policy=LEARNS, **options)
    return [is_marked(rpc) for rpc in bank.wire("query")]


def withdrawing(read, first=None):
    async def withdraw(txn):
        if first is not None:
            await rows(read(txn, first))
        [[balance]] = await rows(read(txn, "alice"))
        set_balance(txn, "alice", balance - 1)

    return withdraw


@each_kind
def test_only_the_read_that_is_written_back_is_marked_and_nothing_else_changes(bank, read):
    callback = withdrawing(read, first="bob")
    assert marks(bank, callback, aborts=1) == [False, False]
    assert marks(bank, callback) == [False, True]
    assert bank.balances() == {"alice": 96, "bob": 0}
    bank.faults._log.clear()
    bank.run(callback)
    assert not any(map(is_marked, bank.wire()))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("wounded due to conflict on keys in range [[a], [a]), column B in table Accounts.", True),
        ("Deadlock with higher priority transaction", True),
        ("wounded due to conflict on keys in range [[a], [a]), column B in table Ledger.", False),
        ("Aborted due to transient fault", False),
    ],
)
def test_the_abort_must_be_over_that_table(threads_bank, message, expected):
    assert marks(threads_bank, withdrawing(READS["read"]), message=message) == [expected]


def test_dml_and_a_call_that_only_reads_are_left_alone(threads_bank):
    async def look(txn):
        await rows(txn.execute_sql(SELECT))

    async def debit(txn):
        await look(txn)
        await done(txn.execute_update(DEBIT))

    assert (marks(threads_bank, look), marks(threads_bank, debit)) == ([False], [True])
    assert [rpc.request.sql for rpc in threads_bank.wire("dml")] == [DEBIT]


@pytest.mark.parametrize(
    "options",
    [
        {"isolation_level": TransactionOptions.IsolationLevel.REPEATABLE_READ},
        {"read_lock_mode": TransactionOptions.ReadWrite.ReadLockMode.OPTIMISTIC},
    ],
)
@pytest.mark.parametrize("begins", [False, True])
def test_a_transaction_that_takes_no_read_locks_is_left_alone(threads_bank, options, begins):
    async def callback(txn):
        if begins:
            txn.begin()
        await withdrawing(READS["query"])(txn)

    assert marks(threads_bank, callback) == [True]
    assert marks(threads_bank, callback, **options) == [False]


@each_kind
@pytest.mark.parametrize("first", [None, "bob"])
@pytest.mark.parametrize("code", ["INVALID_ARGUMENT", "UNIMPLEMENTED"])
def test_a_refused_mark_is_never_seen_and_never_sent_again(bank, read, first, code):
    callback, before = withdrawing(read, first), [False] * bool(first)
    marks(bank, callback)
    bank.faults._inject("query", lambda rpc: rpc.fail(code), times=None, when=is_marked)
    assert marks(bank, callback, aborts=0) == [*before, True, False]
    assert marks(bank, callback) == [*before, False]
    assert bank.balances()["alice"] == 95


def test_a_statements_own_error_still_reaches_the_caller(bank):
    marks(bank, callback := withdrawing(READS["query"]))
    bank.faults.fail("PERMISSION_DENIED", "query", times=2)
    with pytest.raises(api.PermissionDenied):
        bank.run(callback, policy=LEARNS)
    assert not is_marked(bank.wire("query")[-1])
    for _ in range(6):  # Until the calls nearly always write again.
        bank.run(callback, policy=LEARNS)
    assert marks(bank, callback) == [True]


def test_a_marked_query_is_resent_as_it_was(bank):
    marks(bank, callback := withdrawing(READS["query"], "bob"))
    bank.faults._inject("query", lambda rpc: rpc.fail("UNAVAILABLE"), when=is_marked)
    assert marks(bank, callback, aborts=0) == [False, True, True]
    assert len({rpc.request.sql for rpc in bank.wire("query")[1:]}) == 1


@pytest.mark.parametrize("spanner_dialect", ["postgresql"])
@pytest.mark.parametrize(("value", "params"), [("$1", {"p1": "alice"}), ("'alice'", None)])
def test_postgresql_gets_its_own_hint(bank, value, params):
    def read(txn, _):
        return txn.execute_sql(f"SELECT balance FROM accounts WHERE id = {value}", params)

    assert marks(bank, withdrawing(read)) == [True]
    assert bank.wire("query")[0].request.sql.startswith("/*@ lock_scanned_ranges=exclusive */ ")
    assert bank.balances()["alice"] == 98


def contended():
    hot = HotRead()
    for _ in range(3):
        hot.saw_abort(was_written=True, was_marked=False)
    assert hot.should_be_marked
    return hot


@pytest.mark.parametrize("waited", [False, True])
def test_marks_last_only_while_reads_still_wait(waited):
    hot = contended()
    for _ in range(101):
        hot.saw_no_abort(was_written=True, waited=waited)
    assert hot.should_be_marked is waited


def test_reads_that_are_merely_slow_keep_no_mark_for_good():
    hot = contended()
    hot.saw_answer(3)
    assert [hot.is_a_wait(hot.saw_answer(each), 1) for each in (3, 8, 10)] == [False, False, True]
    assert not hot.is_a_wait(hot.saw_answer(10), 20)
    for _ in range(1101):
        hot.saw_no_abort(was_written=True, waited=True)
    assert not hot.should_be_marked


def test_marks_that_do_not_help_are_dropped_and_tried_again_much_later():
    hot, marked = contended(), []
    for _ in range(1000):
        marked.append(hot.should_be_marked)
        hot.saw_abort(was_written=True, was_marked=marked[-1])
    assert marked[:12] == [True] * 12 and sum(marked) == 24


def test_marks_stop_when_calls_stop_writing():
    hot = contended()
    for was_written in [True] * 100 + [False] * 6:
        hot.saw_no_abort(was_written=was_written, waited=True)
    assert not hot.should_be_marked


def test_memory_is_bounded_and_what_is_in_use_is_kept():
    kept = marking._shared.use("kept")
    for place in range(5000):
        marking._shared.use(place), marking._shared.use("kept")
    assert len(marking._shared.hot) == 1024 and marking._shared.hot["kept"] is kept
