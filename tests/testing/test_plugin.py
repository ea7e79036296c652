import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from google.cloud import spanner

from spanner_retry import RetriesExhausted, RetryBudget, RetryPolicy, after_commit, current_attempt

from ..harness import CREDIT, DEBIT, MOVED_ONCE, SELECT, Fixed

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_plugin_is_inert_until_used(pytester, monkeypatch):
    monkeypatch.delenv("SPANNER_EMULATOR_HOST", raising=False)
    pytester.makepyfile("""
        import inspect, os, sys

        def test_nothing(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("spanner_retry")
            assert "SPANNER_EMULATOR_HOST" not in os.environ
            assert "google.cloud.spanner_v1" not in sys.modules
            assert inspect.isbuiltin(open)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.long
def test_a_users_suite_runs_on_the_plugins_fixtures(pytester, spanner_emulator):
    pytester.makepyfile("""
        import pytest
        from spanner_retry import run_with_retry

        @pytest.fixture
        def spanner_ddl():
            return "-- One; two\\nCREATE TABLE T (K INT64) PRIMARY KEY (K); CREATE INDEX I ON T(K);"

        def insert(txn):
            txn.execute_update("INSERT INTO T (K) VALUES (1)")

        def test_abandons_a_transaction(spanner_database):
            run_with_retry(spanner_database, insert)
            session = spanner_database.session()
            session.create()
            session.transaction().execute_update("INSERT INTO T (K) VALUES (2)")

        def test_the_next_one_is_fresh(spanner_database):
            run_with_retry(spanner_database, insert, timeout_secs=0)

        def test_a_fault_that_never_fires(spanner_database, spanner_faults):
            spanner_faults.abort(at="query")
            run_with_retry(spanner_database, insert)

        amounts = []  # A global is shared, and so is not put back.

        def test_unsafe_to_run_twice(spanner_database):
            amounts.append(1)
            run_with_retry(spanner_database, lambda txn: amounts.pop())

        @pytest.mark.spanner_replay(False)
        def test_opted_out(spanner_database):
            test_unsafe_to_run_twice(spanner_database)
    """)

    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["*never fired: abort at query fired 0 of 1*"])

    result = pytester.runpytest_subprocess("--spanner-replay")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["FAILED*test_unsafe_to_run_twice*"])


@pytest.mark.spanner_replay
def test_replay_runs_a_callback_twice_and_uses_none_of_its_limits(bank):
    bank.faults.abort()

    def transfer(txn):
        bank.attempts.append(current_attempt().number)
        after_commit(bank.receipts.append, "sent")
        return txn.batch_update([DEBIT, CREDIT])

    bank.run(transfer, policy=RetryPolicy(max_attempts=2, budget=RetryBudget(0, 1)))
    assert (bank.attempts, bank.receipts, bank.balances()) == ([1, 2, 3], ["sent"], MOVED_ONCE)


@pytest.mark.spanner_replay
def test_replay_covers_the_plain_client(bank):
    runs = []

    def callback(txn, session):
        runs.append(txn)
        return txn.execute_update(DEBIT)

    bank.finish(bank.database.run_in_transaction(callback, session=1))
    assert (len(runs), bank.balances()["alice"]) == (2, 90)


def test_backoff_can_be_skipped(bank, spanner_no_backoff):
    bank.faults.abort(times=3)
    bank.run(bank.transfer, policy=RetryPolicy(deadline=2000, backoff=Fixed(1000)))
    assert bank.receipts == [4]


def test_hooks_can_be_captured(bank, spanner_hooks):
    bank.faults.abort()
    bank.run(bank.transfer)
    assert ([hook.args for hook in spanner_hooks], bank.receipts) == ([(2,)], [])


def test_a_client_that_the_test_builds_itself_goes_through_the_proxy(threads_bank):
    client = spanner.Client("test-project", disable_builtin_metrics=True)
    database = client.instance("test-instance").database(threads_bank.database.database_id)
    threads_bank.faults.abort(retry_delay=0)
    database.run_in_transaction(lambda txn: txn.execute_update(DEBIT))
    assert len(threads_bank.wire("commit")) == 2


@pytest.mark.parametrize("multi_use", [False, True])
def test_an_abort_spares_snapshots(threads_bank, multi_use):
    threads_bank.faults.abort(at="query")
    with threads_bank.database.snapshot(multi_use=multi_use) as snapshot:
        for _ in range(1 + multi_use):
            assert list(snapshot.execute_sql(SELECT)) == [[100]]
    threads_bank.run(threads_bank.transfer)
    assert threads_bank.attempts == [1, 2]


@pytest.mark.parametrize(
    ("field", "ask"),
    [
        ("at", lambda faults: faults.abort(at="comit")),
        ("at", lambda faults: faults.hang(at="")),
        ("times", lambda faults: faults.abort(times=0)),
        ("retry_delay", lambda faults: faults.abort(retry_delay=-1)),
        ("code", lambda faults: faults.fail("TEAPOT")),
    ],
)
def test_a_bad_fault_is_refused(spanner_faults, field, ask):
    with pytest.raises(ValueError, match=f"{field} must"):
        ask(spanner_faults)


@pytest.mark.long
def test_a_separate_project_needs_only_the_wheel(tmp_path, spanner_emulator):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"PYTHONPATH": ""})

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", ROOT)
    venv.create(env := tmp_path / "env", symlinks=True)
    python, packages = env / "bin/python", sysconfig.get_path("purelib", vars={"base": env})
    [wheel] = (tmp_path / "dist").iterdir()
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # The dependencies are borrowed. A path listed like this does not bring the editable install.
    Path(packages, "dependencies.pth").write_text(site.getsitepackages()[0])
    for folder in "examples", "emulator":
        shutil.copytree(ROOT / folder, tmp_path / folder)

    run(
        python,
        "-c",
        f"import spanner_retry; assert spanner_retry.__file__.startswith({packages!r})",
    )
    assert Path(packages, "spanner_retry/py.typed").exists()
    run(python, "-m", "pytest", "examples/test_transfer.py")


def test_an_abort_can_carry_a_message(bank):
    bank.faults.abort("dml", message="Deadlock with higher priority transaction")
    with pytest.raises(RetriesExhausted) as caught:
        bank.run(bank.transfer, timeout_secs=0)
    assert "Deadlock with higher" in caught.value.__cause__.message
