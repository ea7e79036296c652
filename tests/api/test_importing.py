import subprocess
import sys

import pytest

import spanner_retry


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_importing_loads_no_client_no_orm_and_no_relay():
    unused = {"google.cloud.spanner_v1", "spanner_retry._outbox.store", "sqlalchemy", "django"}
    assert not unused & loaded_by("from spanner_retry import *")


def test_a_patch_of_a_name_does_not_stick():
    loaded_by(
        "from unittest import mock; import spanner_retry; "
        "patch = mock.patch('spanner_retry._api.run.run_with_retry'); patch.start(); "
        "spanner_retry.transactional; patch.stop(); "
        "assert not isinstance(spanner_retry.run_with_retry, mock.Mock)"
    )


@pytest.mark.parametrize("name", ["side_effect", "after_commit", "HealthMonitor", "schema"])
def test_any_name_can_come_first(name):
    assert "spanner_retry" in loaded_by(f"import spanner_retry; spanner_retry.{name}")


def test_every_name_is_listed_and_no_other_is_made_up():
    assert {*spanner_retry.__all__, "idempotency"} <= set(dir(spanner_retry))
    assert all(getattr(spanner_retry, name) for name in dir(spanner_retry) if name[0] != "_")
    assert not hasattr(spanner_retry, "nonsense")
