"""A durable function leaves Django alone until the program itself imports Django."""

import subprocess
import sys

import pytest

from ..harness import ROOT

DEFINE = """
from spanner_retry.outbox import durable

@durable("receipt")
def receipt(): ...
"""

SET_UP_DJANGO = """
from django.conf import settings
from django.db import connection, transaction

sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": sqlite})
"""

CONNECT = "connection.ensure_connection()\n"

PASS_IT_TO_ON_COMMIT = """
from spanner_retry import TransactionUsageError

try:
    with transaction.atomic():
        transaction.on_commit(receipt)
except TransactionUsageError as error:
    print(error)
"""


def output_of(*parts):
    return subprocess.check_output([sys.executable, "-c", "".join(parts)], cwd=ROOT, text=True)


def test_defining_a_durable_function_does_not_import_django():
    show = "import sys; print([name for name in sys.modules if 'django' in name])"
    assert output_of(DEFINE, show) == "[]\n"


def test_django_is_not_patched_in_a_program_with_no_durable_function():
    pytest.importorskip("django")
    show = "print(hasattr(connection.on_commit, '__wrapped__'))"
    assert output_of("import spanner_retry.outbox", SET_UP_DJANGO, CONNECT, show) == "False\n"


@pytest.mark.parametrize(
    "parts",
    [(DEFINE, SET_UP_DJANGO), (SET_UP_DJANGO, DEFINE), (SET_UP_DJANGO, CONNECT, DEFINE)],
    ids=["hook first", "Django first", "connection first"],
)
def test_djangos_own_atomic_refuses_a_durable_hook_in_any_order_of_imports(parts):
    pytest.importorskip("django")
    assert "under Django's own atomic" in output_of(*parts, PASS_IT_TO_ON_COMMIT)
