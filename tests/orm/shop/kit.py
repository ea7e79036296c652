"""What the tests that use the shop share. Import its fixtures by name."""

import contextlib
import functools
import types

import pytest
from django.apps import apps
from django.db import connection, connections
from django.test import override_settings
from django.urls import path

from spanner_retry import schema

from ... import harness
from ..django_app import MIDDLEWARE

OURS = "spanner_retry.django.AtomicRequestsMiddleware"


def all_models(**options):
    return list(apps.get_models(**options))


@functools.cache
def _ddl():
    editor = connection.schema_editor(collect_sql=True, atomic=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "data_type_check_constraints", {})  # It writes bad DDL for these.
        patch.setattr(connection.features, "supports_foreign_keys", False)
        editor.deferred_sql = []
        for model in all_models():
            editor.create_model(model)
    return [statement.rstrip(";") for statement in editor.collected_sql]


@pytest.fixture
def spanner_ddl():
    return [*harness.DDL, *_ddl(), *schema.ddl()]


def serving(view, **settings):
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view)]
    return override_settings(ROOT_URLCONF=urls, **settings)


@contextlib.contextmanager
def atomic_requests(*middleware, alias="default"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(connections[alias].settings_dict, "ATOMIC_REQUESTS", True)
        with override_settings(MIDDLEWARE=[*MIDDLEWARE, *middleware]):
            yield
