"""A whole Django project, in processes of its own: `project/` holds its files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("django")

from spanner_retry import schema

from .. import servers
from ..harness import DDL
from ..outbox.kit import Mail

OUR_TABLES = (
    "SELECT table_name FROM information_schema.tables WHERE table_name LIKE 'spanner_retry%'"
)


@pytest.fixture
def run(spanner_emulator, direct, spanner_faults, tmp_path):
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)

    def run(*arguments, fails=False, **settings):
        variables = {
            "DJANGO_SETTINGS_MODULE": "settings",
            "SETTINGS": json.dumps({"NAME": direct.database_id, **settings}),
        }
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def tables_of(database):
    with database.snapshot() as snapshot:
        return len(list(snapshot.execute_sql(OUR_TABLES)))


@pytest.mark.long
def test_migrate_creates_the_tables_on_each_alias(run, direct, spanner_emulator):
    other = spanner_emulator.create_database([*DDL, schema.ddl()[0]])
    run("scripts", "migrate", OTHER=other.database_id)
    assert (tables_of(direct), tables_of(other)) == (6, 6)


def test_migrate_creates_the_tables_with_migrations_turned_off(run, direct):
    run("django", "migrate", "--run-syncdb", MIGRATION_MODULES={"spanner_retry": None})
    Mail(inline=False).queue(direct, "the table is whole")
    assert tables_of(direct) == 6


@pytest.mark.with_tables
@pytest.mark.long
def test_manage_py_runs_the_relay_and_outbox_commands(run, direct):
    mail = Mail(inline=False)
    mail.queue(direct, "alice", "bob")
    status = run("django", "spanner_retry", "outbox", "status", "--json", "--settings=settings")
    assert json.loads(status)["due"] == 2
    output = run("django", "spanner_retry", "relay", "--drain", "--database", "default")
    assert sorted(output.splitlines()) == ["Delivered 2 message(s).", "alice has 100", "bob has 0"]

    mail.queue(direct, "bob")
    plain = "spanner_retry", "relay", "--database", direct.name, "--import", "bank.hooks", "--drain"
    assert run(*plain) == "bob has 0\nDelivered 1 message(s).\n"
    refusal = run("django", "spanner_retry", "outbox", "list", "--database", "local", fails=True)
    assert "is SQLite, not Spanner" in refusal and "Traceback" not in refusal


@pytest.mark.parametrize("has_app", [True, False])
@pytest.mark.long
def test_a_projects_own_test_cases_pass(run, has_app):
    selection = [] if has_app else ["-k", "not flush"]
    output = run("pytest", "-q", "-p", "no:cacheprovider", "checks.py", *selection, HAS_APP=has_app)
    assert f"{16 if has_app else 14} passed" in output


@pytest.mark.long
def test_django_cachalot_follows_our_transactions(run):
    run("scripts", "cache", CACHE="cachalot")


@pytest.mark.long
def test_django_cacheops_follows_our_transactions(run):
    with servers.real_redis() as url:
        run("scripts", "cache", CACHE="cacheops", CACHEOPS_REDIS=url)


@pytest.mark.long
def test_django_allauth_logs_in_once_it_is_exempt(run):
    run("scripts", "log_in", ALLAUTH=True)
