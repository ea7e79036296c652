import pytest

from . import alchemy


@pytest.fixture(params=["Session", "Engine", "Django"])
def orm(request, spanner_database, direct, spanner_faults):
    if request.param == "Django":
        pytest.importorskip("django")
        from .django_app import DjangoBank as kind
    else:
        kind = {"Session": alchemy.SessionBank, "Engine": alchemy.EngineBank}[request.param]
    yield (bank := kind(spanner_database, direct, spanner_faults))
    bank.assert_left_as_it_was()
