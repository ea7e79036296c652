"""The tables, and the command that creates them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from spanner_retry import RetryPolicy, TransactionUsageError, schema
from spanner_retry.__main__ import main

from .harness import UNTOUCHED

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
def test_what_it_prints_is_a_script_that_works(spanner_emulator, spanner_dialect, capsys):
    main(["schema", "--dialect", spanner_dialect.upper()])
    database = spanner_emulator.create_database(capsys.readouterr().out, dialect=spanner_dialect)
    database.reload()
    tables = [each for each in database.ddl_statements if each.startswith("CREATE TABLE")]
    kept = [each.split()[2] for each in tables if not ("DELETION POLICY" in each or "TTL" in each)]
    assert (len(tables), kept) == (4, ["spanner_retry_outbox"])


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "spanner_retry"], [Path(sys.executable).parent / "spanner-retry"]],
)
def test_it_runs_from_the_shell(command):
    assert subprocess.check_output([*command, "schema"], text=True).startswith(schema.ddl()[0])


def test_it_looks_up_no_host(spanner_database):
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
