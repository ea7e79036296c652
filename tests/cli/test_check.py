import json
import re

import pytest
from google.cloud import spanner_v1
from google.cloud.spanner_v1 import CommitResponse

from spanner_retry import schema
from spanner_retry.__main__ import main
from spanner_retry._cli import check as findings

from ..wire_faults import inject

pytestmark = pytest.mark.with_tables
BOTH = pytest.mark.parametrize("spanner_dialect", ["googlesql", "postgresql"])
COMMITS, KEYS, OUTBOX = (f"spanner_retry_{name}" for name in ("commits", "keys", "outbox"))
INDEX = "spanner_retry_outbox_by_time"


@pytest.fixture
def check(bank, monkeypatch, capsys):
    """Gives the failures by name, and leaves all that was printed in `check.output`."""
    monkeypatch.setenv("SPANNER_EMULATOR_HOST", bank.faults.host)

    def run(*flags, as_json=True):
        exit_ = None
        try:
            main(["check", "--database", bank.database.name, *flags, *["--json"] * as_json])
        except SystemExit as raised:
            exit_ = raised.code
        run.output = capsys.readouterr().out
        if not as_json:
            return exit_
        report = json.loads(run.output)
        failures = {
            c["name"]: f"{c['detail']}. {c['fix']}" for c in report["checks"] if not c["ok"]
        }
        assert report["ok"] == (not failures) == (exit_ is None)
        return failures

    return run


@pytest.fixture
def driver():
    return "threads"


def change(bank, *statements):
    bank.direct.update_ddl(statements).result(60)


@BOTH
def test_check_only_reads_by_default(bank, check):
    assert check(as_json=False) is None
    assert [line[:6] for line in check.output.splitlines()] == ["ok    "] * 24
    assert not bank.wire("commit") and not bank.wire("begin")


@BOTH
def test_the_exercises_pass_and_write_only_rows_that_expire(bank, check, sessions):
    assert check("--exercise") == {}
    assert re.search(r"plain [\d.]+ ms, settled [\d.]+ ms, keyed [\d.]+ ms", check.output)
    written = {each.insert.table for rpc in bank.wire("commit") for each in rpc.request.mutations}
    assert written == {COMMITS, KEYS}
    begins = [rpc.begins.read_write for rpc in bank.wire() if rpc.begins]
    named = any(each.multiplexed_session_previous_transaction_id for each in begins)
    assert named == (sessions == "multiplexed")


@BOTH
def test_what_is_missing_is_reported_as_the_features_that_need_it(bank, check):
    change(
        bank, f"DROP TABLE {KEYS}", f"DROP INDEX {INDEX}", f"ALTER TABLE {COMMITS} DROP COLUMN kind"
    )
    failures = check()
    assert list(failures) == [f"table {COMMITS}", f"table {KEYS}", f"index {INDEX}"]
    assert "settled commits" in failures[f"table {COMMITS}"]
    assert "idempotency keys cannot work" in failures[f"table {KEYS}"]
    assert "durable hooks cannot work" in failures[f"index {INDEX}"]
    assert all(f"schema --apply --database {bank.database.name}" in f for f in failures.values())
    assert check(as_json=False) == "spanner-retry: 3 of 20 checks failed."
    assert "schema --apply" in check("--exercise")["concurrent duplicates"]


@BOTH
def test_a_policy_that_is_missing_or_deletes_too_much(bank, check, spanner_dialect):
    drop, add = (
        "DROP ROW DELETION POLICY",
        "ADD ROW DELETION POLICY (OLDER_THAN({}, INTERVAL {} DAY))",
    )
    if spanner_dialect == "postgresql":
        drop, add = "DROP TTL", "ADD TTL INTERVAL '{1} days' ON {0}"
    floors = "spanner_retry_floors"
    change(bank, *[f"ALTER TABLE {table} {drop}" for table in (COMMITS, KEYS, floors)])
    policies = {COMMITS: ("written_at", 6), OUTBOX: ("created_at", 90), floors: ("empty_until", 99)}
    change(bank, *[f"ALTER TABLE {table} {add.format(*each)}" for table, each in policies.items()])
    failures = {name.split()[-1]: text for name, text in check().items()}
    assert list(failures) == [COMMITS, KEYS, OUTBOX]
    assert "it has none" in failures[KEYS]
    assert "Drop that policy" in failures[COMMITS] and "Drop that policy" in failures[OUTBOX]


def test_a_client_that_is_too_old_fails_the_check(check, monkeypatch):
    monkeypatch.setattr(spanner_v1, "__version__", "3.63.0")
    assert "3.63.0" in check()["client"]


def test_a_database_that_does_not_answer_fails_the_check(bank, check, monkeypatch):
    monkeypatch.setattr(findings, "_SECONDS", 0.5)
    bank.faults.outage("query")
    assert list(check("--exercise")) == ["connection"]


def test_a_role_that_may_not_read_and_a_message_that_stays_text(bank, check):
    bank.faults.fail("PERMISSION_DENIED", "read", message="no \x1b[2J")
    assert check(as_json=False) and "\x1b" not in check.output
    assert re.search(f"FAIL  reading {COMMITS}: no .* Grant", check.output)


def pretend(rpc):
    yield CommitResponse.serialize(CommitResponse(commit_timestamp={"seconds": 1}))


def writes(rpc, table):
    return any(each.insert.table == table for each in rpc.request.mutations)


def is_resend(rpc):
    return rpc.metadata["x-goog-spanner-request-id"].endswith(".2")


def refuse(rpc):
    rpc.fail("INVALID_ARGUMENT", "No")


def names_one(rpc):
    return rpc.begins and rpc.begins.read_write.multiplexed_session_previous_transaction_id


BAD_SERVERS = {
    "a resent Commit": ("commit", pretend, is_resend),
    "a fence": ("commit", pretend, lambda rpc: "single_use_transaction" in rpc.request),
    "concurrent duplicates": ("commit", pretend, lambda rpc: writes(rpc, KEYS)),
    "a retry": ("read", refuse, names_one),
}


@pytest.mark.parametrize("sessions", ["multiplexed"], indirect=True)
@pytest.mark.parametrize("name", BAD_SERVERS)
def test_each_exercise_fails_on_a_server_that_breaks_its_rule(bank, check, sessions, name):
    at, action, when = BAD_SERVERS[name]

    def without_its_locks(rpc):
        rpc.roll_back()
        return action(rpc)

    inject(bank.faults, at, without_its_locks, when=when, times=None)
    assert "report this" in check("--exercise")[name]


def test_the_times_fail_if_a_call_does(bank, check):
    bank.faults.fail("PERMISSION_DENIED", "commit", times=None)
    assert "Grant" in check("--exercise")["times"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "INDEX IF NOT EXISTS spanner_retry_outbox",
            "NULL_FILTERED INDEX spanner_retry_outbox",
            "filtered",
        ),
        ("queued_at, ordinal)", "queued_at DESC, ordinal)", "sorts queued_at in descending"),
        ("(lane, shard,", "(shard, lane,", "its key is (shard, lane,"),
        ("INDEX IF NOT EXISTS spanner_retry_lines", "UNIQUE INDEX spanner_retry_lines", "unique"),
        ("result STRING(MAX)", "result STRING(100)", "result has the type STRING(100)"),
        ("wait_ms INT64", "wait_ms FLOAT64", "wait_ms has the type FLOAT64"),
        ("holder STRING(64)", "holder STRING(64) NOT NULL", "holder is NOT NULL"),
        ("  kind STRING", "  mine INT64 NOT NULL, kind STRING", "mine is NOT NULL"),
        ("PRIMARY KEY (key_hash)", "PRIMARY KEY (key_hash, format_version)", "its key is"),
    ],
)
def test_a_definition_that_differs_fails(spanner_emulator, capsys, old, new, said):
    database = spanner_emulator.create_database([each.replace(old, new) for each in schema.ddl()])
    with pytest.raises(SystemExit, match="checks failed"):
        main(["check", "--database", database.name])
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("dialect", ["googlesql", "postgresql"])
def test_a_change_stream_for_all_tables_is_named(spanner_emulator, capsys, dialect):
    ddl = [*schema.ddl(dialect), "CREATE CHANGE STREAM everything FOR ALL"]
    database = spanner_emulator.create_database(ddl, dialect=dialect)
    with pytest.raises(SystemExit, match="1 of"):
        main(["check", "--database", database.name])
    assert "ALTER CHANGE STREAM everything SET FOR" in capsys.readouterr().out


def test_a_role_that_sees_no_change_stream_is_told_that_the_check_cannot_tell(check):
    check("--database-role", "teller", as_json=False)
    assert re.search("change streams: cannot tell.* without --database-role", check.output)
    check(as_json=False)
    assert "change streams: none is FOR ALL" in check.output
