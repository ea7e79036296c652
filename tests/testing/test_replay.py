"""Under `--spanner-replay`, a test fails if the two attempts of a call do different work."""

from xml.etree import ElementTree

SUITE = """
import asyncio, contextlib, datetime, random, secrets, time, types, uuid

import pytest
from spanner_retry import after_commit, run_with_retry, run_with_retry_async
from spanner_retry.testing import FakeDatabase

WALLET = types.SimpleNamespace()


@pytest.fixture
def spanner_ddl():
    return "CREATE TABLE T (K STRING(MAX), V INT64) PRIMARY KEY (K)"


@pytest.fixture(autouse=True)
def _full_wallet():
    WALLET.balance, WALLET.is_new = 7000, True


def debit():
    WALLET.balance -= 111
    return WALLET.balance


def put(txn, key, value):
    txn.insert_or_update("T", ["K", "V"], [[key, value]])


def test_differs_in_a_mutation(spanner_database):
    run_with_retry(spanner_database, lambda txn: put(txn, "a", debit()))


def test_differs_in_a_parameter(spanner_database):
    sql = "INSERT INTO T (K, V) VALUES ('a', @v)"
    run_with_retry(spanner_database, lambda txn: txn.execute_update(sql, {"v": debit()}))


def test_differs_in_the_text_of_a_statement(spanner_database):
    sql = "INSERT INTO T (K, V) VALUES ('a', {})"
    run_with_retry(spanner_database, lambda txn: txn.execute_update(sql.format(debit())))


def test_differs_in_a_hook(spanner_database):
    run_with_retry(spanner_database, lambda txn: (put(txn, "a", 1), after_commit(str, debit())))


def test_differs_in_its_result(spanner_database):
    run_with_retry(spanner_database, lambda txn: put(txn, "a", 1) or {"balance": debit()})


def test_differs_under_asyncio(spanner_async_database):
    async def pay(txn):
        put(txn, "a", debit())

    asyncio.run(run_with_retry_async(spanner_async_database, pay))


def test_differs_on_a_fake():
    run_with_retry(FakeDatabase(), lambda txn: debit())


def test_differs_although_the_app_catches_every_error(spanner_database):
    with contextlib.suppress(Exception):
        run_with_retry(spanner_database, lambda txn: put(txn, "a", debit()))


PENDING = [6778, 6889]


def test_differs_through_a_global_that_unread_code_drains(spanner_database):
    class Importer:
        def run(self, txn):
            with contextlib.nullcontext(self) as importer:
                put(txn, "a", importer.take())

        def take(self):
            return PENDING.pop()

    run_with_retry(spanner_database, Importer().run)


def test_draws_from_a_librarys_object(spanner_database):
    dice = random.Random(1)
    run_with_retry(spanner_database, lambda txn: put(txn, "a", dice.randrange(1000, 9999)))


def test_skips_a_write(spanner_database):
    def save(txn):
        put(txn, "a", 1)
        if WALLET.is_new:
            put(txn, "welcome", 1)
        WALLET.is_new = False

    run_with_retry(spanner_database, save)


def test_passes_with_uuids_times_and_long_random_ids(spanner_database):
    def save(txn):
        now = datetime.datetime.now(datetime.UTC)
        put(txn, str(uuid.uuid4()), time.time_ns())
        put(txn, f"order-{uuid.uuid4().hex}", random.getrandbits(61) + 2**61)
        put(txn, secrets.token_hex(16), int(time.time() * 1000))
        put(txn, secrets.token_urlsafe(24), 1)
        put(txn, now.isoformat(), 1)
        after_commit(str, (uuid.uuid4(), now))
        return time.time()

    run_with_retry(spanner_database, save)


def test_passes_with_new_objects_and_functions(spanner_database):
    class Receipt:
        def __init__(self, amount):
            self.amount = amount

    def save(txn):
        put(txn, "a", 1)
        after_commit(lambda receipt: None, Receipt(5))
        return Receipt(5), object(), float("nan")

    run_with_retry(spanner_database, save)


def test_passes_with_an_argument_that_is_put_back(spanner_database):
    def pay(txn, wallet):
        wallet["balance"] -= 111
        put(txn, "a", wallet["balance"])

    run_with_retry(spanner_database, pay, {"balance": 7000})


def test_passes_with_a_global_that_does_not_show_in_the_work(spanner_database):
    run_with_retry(spanner_database, lambda txn: debit() and put(txn, "a", 1))


def test_passes_with_two_calls_that_differ_from_each_other(spanner_database):
    for value in 1, 2:
        run_with_retry(spanner_database, put, "a", value)


@pytest.mark.spanner_replay(False)
def test_passes_with_an_ordinary_abort_and_no_replay(spanner_database, spanner_faults):
    spanner_faults.abort()
    run_with_retry(spanner_database, lambda txn: put(txn, "a", random.randrange(10_000)))
"""
SHOWN = {  # What the report of each test that fails must show, besides "other work".
    "test_differs_": ["6889", "6778"],
    "test_draws_": ["3201", "2033"],
    "test_skips_": ["welcome"],
}


def test_replay_fails_just_the_tests_whose_rerun_does_other_work_and_shows_the_difference(
    pytester, spanner_emulator
):
    pytester.makepyfile(SUITE)
    pytester.runpytest_subprocess("--spanner-replay", "--tb=line", "--junitxml=report.xml")

    reports = {
        case.get("name"): " ".join(f"{each.get('message')} {each.text}" for each in case)
        for case in ElementTree.parse(pytester.path / "report.xml").iter("testcase")
    }
    assert len(reports) == SUITE.count("def test_")
    wrong = {name: said for name, said in reports.items() if said and "_passes_" in name}
    for start, values in SHOWN.items():
        for name, said in reports.items():
            if name.startswith(start) and not all(each in said for each in ["other work", *values]):
                wrong[name] = said or "it passed"
    assert wrong == {}
