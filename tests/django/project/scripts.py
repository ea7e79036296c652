"""Steps that need a process with these settings: python -m scripts NAME"""

import io
import os
import sys

import django
import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.test import Client, override_settings

from spanner_retry import CommitOutcomeUnknown, RetryPolicy, SideEffectError
from spanner_retry.django import atomic
from spanner_retry.testing import FaultProxy


def migrate():
    django.setup()
    for alias in "default", "other", "local", "default":
        call_command("migrate", database=alias)
    call_command("makemigrations", "--check")
    call_command("makemigrations", "spanner_retry", "--check")
    call_command(
        "spanner_retry", "outbox", "status", database="other", stdout=(out := io.StringIO())
    )
    assert "(all)" in out.getvalue()


def cache():
    with FaultProxy(os.environ["SPANNER_EMULATOR_HOST"]) as faults:
        os.environ["SPANNER_EMULATOR_HOST"] = faults.host
        django.setup()
        from bank.models import Account

        def balance():
            return Account.objects.get(id="alice").balance

        @atomic(policy=RetryPolicy(allow_modules=("cacheops",)))
        def debit(fails=False):
            alice = Account.objects.get(id="alice")
            alice.balance -= 10
            alice.save()
            return balance() / (not fails)

        assert balance() == 100
        faults._log.clear()
        assert (balance(), len(faults._log)) == (100, 0)  # So the cache is at work.
        faults.abort("commit", times=2)
        assert (debit(), balance()) == (90, 90)
        with pytest.raises(ZeroDivisionError):
            debit(fails=True)
        faults.fail("UNKNOWN", "commit")
        with pytest.raises(CommitOutcomeUnknown):
            debit()
        assert (balance(), debit(), balance()) == (90, 80, 80)
        faults.lose_commit_reply()
        faults.fail("FAILED_PRECONDITION", "commit")  # So it is applied, and unknown.
        with pytest.raises(CommitOutcomeUnknown):
            debit()
        assert balance() == 70
        faults.assert_all_fired()


def log_in():
    django.setup()
    from django.contrib.auth.models import User

    connection.data_type_check_constraints = {}  # The backend writes bad DDL for these.
    connection.features.supports_foreign_keys = False
    with connection.schema_editor() as editor:
        for app in "contenttypes", "auth", "sessions", "account":
            for model in apps.get_app_config(app).get_models():
                editor.create_model(model)
    User.objects.create_user("ann", password="secret")
    client, form = Client(), {"login": "ann", "password": "secret"}
    with pytest.raises(SideEffectError, match=r"allauth.*SPANNER_RETRY_EXEMPT.*DatabaseCache"):
        client.post("/login/", form)
    with override_settings(SPANNER_RETRY_EXEMPT=["allauth"]):
        assert client.post("/login/", form).status_code == 302
        assert "_auth_user_id" in client.session
        assert client.post("/logout/").status_code == 302
        assert "_auth_user_id" not in client.session


globals()[sys.argv[1]]()
