"""What a program loads of the package, by what it uses."""

import os
import re
import subprocess
import sys

import pytest

from ..harness import ROOT

FEATURES = "idempotency", "outbox", "schema", "_stored", "_orm", "_sqlalchemy", "django", "fastapi"
FEATURES += "testing", "_cli", "_web"


def loaded_by(code, **variables):
    command = [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"]
    return set(subprocess.check_output(command, text=True, env=os.environ | variables).split())


def features_among(modules):
    return {name for name in FEATURES if f"spanner_retry.{name}" in modules}


def test_importing_loads_no_client_no_orm_and_no_feature():
    loaded = loaded_by("from spanner_retry import *")
    assert not {"google.cloud.spanner_v1", "sqlalchemy", "django"} & loaded
    assert features_among(loaded) == set()


def test_a_plain_call_with_a_hook_loads_no_feature(spanner_emulator, direct):
    project, instance, name = direct.name.split("/")[1::2]
    code = f"""
from google.cloud import spanner
from spanner_retry import after_commit, transactional
from spanner_retry._core.client.classes import skip_region_lookup
skip_region_lookup()
database = spanner.Client({project!r}).instance({instance!r}).database({name!r})

@transactional(database, join=True)
def look(txn):
    after_commit(print, "committed")
    return list(txn.execute_sql("SELECT 1"))

assert look() == [[1]]
"""
    loaded = loaded_by(code, SPANNER_EMULATOR_HOST=spanner_emulator.host)
    assert "committed" in loaded and features_among(loaded) == set()


def test_a_plain_call_beside_django_loads_only_the_guard_for_django():
    pytest.importorskip("django")
    loaded = loaded_by("""
import django.conf
from spanner_retry import run_with_retry
from spanner_retry.testing import FakeDatabase
run_with_retry(FakeDatabase(), lambda txn: None)
""")
    ours = {name.rpartition(".")[2] for name in loaded if name.startswith("spanner_retry.django.")}
    assert ours == {"_guard", "_cache", "_mail"}
    assert features_among(loaded) == {"django", "testing"}
    assert "django.core.handlers.base" not in loaded


def test_only_the_notes_of_a_framework_whose_object_is_met_are_loaded():
    loaded = loaded_by("""
import flask, sqlalchemy, starlette.responses
from spanner_retry import run_with_retry
from spanner_retry.testing import FakeDatabase
run_with_retry(FakeDatabase(), lambda txn, response: None, starlette.responses.Response())
""")
    assert "spanner_retry._web.starlette" in loaded
    assert not {"spanner_retry._web.flask", "spanner_retry._sqlalchemy.notes"} & loaded


@pytest.mark.parametrize("name", ["idempotency.run_once", "schema.ddl"])
def test_a_feature_is_an_attribute_of_the_package(name):
    loaded = loaded_by(f"import spanner_retry; spanner_retry.{name}")
    assert name.partition(".")[0] in features_among(loaded)


def test_the_core_names_no_table_of_a_feature():
    files = list((ROOT / "spanner_retry" / "_core").rglob("*.py"))
    named = re.compile(r"\bspanner_retry_[a-z]|key_hash")
    assert files and not [file.name for file in files if named.search(file.read_text())]
