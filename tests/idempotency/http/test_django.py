import sys
import unittest

import pytest

from ...docs.test_docs import ENDPOINTS

pytest.importorskip("django")

from ...orm import django_app  # isort: skip
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils.decorators import method_decorator
from rest_framework import decorators, response, views

from spanner_retry import TransactionUsageError
from spanner_retry.django import idempotent

pytestmark = pytest.mark.with_tables
once = idempotent(scope=lambda request: 7)


@pytest.fixture(autouse=True)
def _database(threads_bank):
    django_app.point_at(threads_bank.database)


def post(body="{}"):
    return RequestFactory().post("/", body, "application/json", headers={"Idempotency-Key": "k"})


def test_a_get_needs_no_key():
    assert once(lambda request: HttpResponse("form"))(RequestFactory().get("/")).content == b"form"


def test_idempotent_is_refused_where_a_replay_would_skip_drfs_checks():
    @method_decorator(once, name="dispatch")
    class Pay(views.APIView):
        pass

    with pytest.raises(TransactionUsageError, match="below @api_view"):
        once(decorators.api_view(["POST"])(lambda request: None))
    with pytest.raises(TransactionUsageError, match="Put it on the handler"):
        Pay.as_view()(post())


def test_a_body_that_a_permission_has_parsed_is_still_compared():
    class Pay(views.APIView):
        def check_permissions(self, request):
            assert request.data

        @once
        def post(self, request):
            return response.Response(request.data)

    bodies = '{"a": 1}', '{ "a":1 }', '{"a": 2}'
    assert [Pay.as_view()(post(body)).status_code for body in bodies] == [200, 200, 422]


def test_the_manuals_view_passes_its_test(monkeypatch):
    monkeypatch.setitem(sys.modules, "myapp.models", django_app)
    exec("\n".join(ENDPOINTS["Django"]), page := {"__name__": "page"})
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(page["PayTest"])
    result = tests.run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (1, [], [])
