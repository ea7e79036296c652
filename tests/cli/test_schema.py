"""The tables, and the command that creates them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from spanner_retry import RetryPolicy, TransactionUsageError, after_commit, schema
from spanner_retry.__main__ import main
from spanner_retry.idempotency import run_once
from spanner_retry.outbox import Relay
from spanner_retry.outbox._rows import OUTBOX

from ..harness import UNTOUCHED
from ..outbox.kit import Mail, edit, stored

both_dialects = pytest.mark.parametrize("spanner_dialect", ["googlesql", "postgresql"])


@both_dialects
@pytest.mark.parametrize("feature", ["settling", "settling, blind", "a key"])
def test_a_missing_table_names_the_command(bank, sessions, feature):
    policy = RetryPolicy(settle_commits=True, retry_on=Exception)
    with pytest.raises(TransactionUsageError) as caught:
        if feature == "a key":
            bank.once("k", bank.transfer, idempotency_fingerprint=1)
        else:
            bank.run(bank.transfer if feature == "settling" else bank.blind_transfer, policy=policy)

    assert f"spanner-retry schema --apply --database {bank.database.name}" in str(caught.value)
    assert (bank.receipts, bank.balances()) == ([], UNTOUCHED)


@both_dialects
def test_the_command_applies_them_in_the_databases_dialect_twice(threads_bank, capsys):
    name = threads_bank.database.name
    for typed in name, f" //spanner.googleapis.com/{name}/\n":
        main(["schema", "--apply", "--database", typed])
    assert capsys.readouterr().out.count("The tables are in place") == 2
    assert threads_bank.once("k", lambda txn, n: n, 7) == 7


@both_dialects
def test_the_printed_schema_is_a_script_that_works(spanner_emulator, spanner_dialect, capsys):
    main(["schema", "--dialect", spanner_dialect.upper()])
    database = spanner_emulator.create_database(capsys.readouterr().out, dialect=spanner_dialect)
    database.reload()
    tables = [each for each in database.ddl_statements if each.startswith("CREATE TABLE")]
    kept = [each.split()[2] for each in tables if not ("DELETION POLICY" in each or "TTL" in each)]
    assert (len(tables), kept) == (6, ["spanner_retry_outbox", "spanner_retry_places"])


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "spanner_retry"], [Path(sys.executable).parent / "spanner-retry"]],
)
def test_the_schema_command_runs_from_the_shell(command):
    assert subprocess.check_output([*command, "schema"], text=True).startswith(schema.ddl()[0])


def test_apply_on_the_emulator_looks_up_no_host(spanner_database):
    code = """
import socket, sys
from spanner_retry.__main__ import main
looked_up = []
socket.getaddrinfo = lambda host, *rest, **more: looked_up.append(host) or []
main(sys.argv[1:])
assert not looked_up
"""
    arguments = "schema", "--apply", "--database", spanner_database.name
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, env=os.environ)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--apply", "go together"),
        ("--database {name}", "go together"),
        ("--apply --database orders", "projects/P/instances/I/databases/D"),
        ("--apply --database {name}x\x1b", "could not create the tables"),
        ("--apply --database {name} --dialect postgresql", "this is a googlesql database"),
        ("--dialect mysql", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_clear_line(spanner_database, capsys, arguments, words):
    with pytest.raises(SystemExit) as caught:
        main(["schema", *arguments.format(name=spanner_database.name).split()])
    code = caught.value.code
    line = code if isinstance(code, str) else capsys.readouterr().err.splitlines()[-1]
    assert code and words in line and line.isprintable()


def test_a_bad_dialect_is_refused():
    with pytest.raises(ValueError, match="dialect"):
        schema.ddl("mysql")


def apply(database, capsys):
    main(["schema", "--apply", "--database", database.name])
    database.reload()
    return capsys.readouterr().out.splitlines()[:-1]


DROP_POLICY = {"googlesql": "DROP ROW DELETION POLICY", "postgresql": "DROP TTL"}
LONGER_POLICY = {
    "googlesql": "REPLACE ROW DELETION POLICY (OLDER_THAN(written_at, INTERVAL 90 DAY))",
    "postgresql": "ALTER TTL INTERVAL '90 days' ON written_at",
}


@both_dialects
@pytest.mark.with_tables
def test_apply_puts_back_the_policies_that_a_restore_drops(direct, spanner_dialect, capsys):
    assert apply(direct, capsys) == ["Nothing was missing."]
    whole, tables = direct.ddl_statements, ["commits", "keys", "floors"]
    drops = [f"ALTER TABLE spanner_retry_{name} {DROP_POLICY[spanner_dialect]}" for name in tables]
    direct.update_ddl(drops).result(30)
    assert apply(direct, capsys) == [
        f"Added the row deletion policy of spanner_retry_{name}." for name in tables
    ]
    assert sorted(direct.ddl_statements) == sorted(whole)


@both_dialects
@pytest.mark.with_tables
def test_apply_leaves_what_an_operator_changed_or_added(direct, spanner_dialect, capsys):
    changes = [
        f"ALTER TABLE spanner_retry_commits {LONGER_POLICY[spanner_dialect]}",
        "CREATE INDEX by_fingerprint ON spanner_retry_keys (fingerprint)",
    ]
    direct.update_ddl(changes).result(30)
    direct.reload()
    before = direct.ddl_statements
    assert (apply(direct, capsys), direct.ddl_statements) == (["Nothing was missing."], before)


DAMAGE = {
    "the table spanner_retry_floors": "DROP TABLE spanner_retry_floors",
    "the index spanner_retry_outbox_by_time": "DROP INDEX spanner_retry_outbox_by_time",
    "the column spanner_retry_outbox.last_error": (
        "ALTER TABLE spanner_retry_outbox DROP COLUMN last_error"
    ),
    "the column spanner_retry_keys.written_at": (
        "ALTER TABLE spanner_retry_keys DROP COLUMN written_at"
    ),
    "the column holder of the index spanner_retry_outbox_by_time": {
        "googlesql": "ALTER INDEX spanner_retry_outbox_by_time DROP STORED COLUMN holder",
        "postgresql": "ALTER INDEX spanner_retry_outbox_by_time DROP INCLUDE COLUMN holder",
    },
}


@both_dialects
@pytest.mark.with_tables
@pytest.mark.parametrize("missing", DAMAGE)
@pytest.mark.long
def test_apply_repairs_damage_and_keeps_the_rows(direct, spanner_dialect, capsys, missing):
    mail, damage = Mail(inline=False), DAMAGE[missing]
    mail.queue(direct, "before")
    direct.update_ddl([damage if type(damage) is str else damage[spanner_dialect]]).result(30)
    assert apply(direct, capsys) == [f"Added {missing}."]
    assert apply(direct, capsys) == ["Nothing was missing."]
    run_once(direct, "k", lambda txn, to: after_commit(mail.send, to), "after")
    assert (Relay(direct).drain(), sorted(mail.sent)) == (2, ["after", "before"])


@pytest.mark.with_tables
def test_apply_allows_commit_timestamps_again(direct, capsys):
    """In PostgreSQL, the emulator never takes them away."""
    change = "ALTER COLUMN created_at SET OPTIONS (allow_commit_timestamp = null)"
    direct.update_ddl([f"ALTER TABLE spanner_retry_outbox {change}"]).result(30)
    [line] = apply(direct, capsys)
    assert line == "Added commit timestamps to the column spanner_retry_outbox.created_at."
    Mail(inline=False).queue(direct, "bob")


def test_a_new_format_of_one_table_changes_no_other(monkeypatch, threads_bank):
    bank = threads_bank
    bank.direct.update_ddl(schema.ddl()).result(30)
    assert bank.once("k", lambda txn, n: n, 7) == 7
    monkeypatch.setitem(vars(OUTBOX), "latest_format", 7)
    (mail := Mail(inline=False)).queue(bank.direct, "plain", "newer")
    assert stored(bank.direct, "format_version") == [5, 5]
    edit(bank.direct, "format_version = 7", "arguments LIKE '%newer%'")
    assert (Relay(bank.direct).drain(), len(mail.sent)) == (2, 2)
    assert bank.once("k", lambda txn, n: 0, 7) == 7
