import asyncio
import functools

import pytest

pytest.importorskip("django")

from ..orm.django_app import Account  # isort: skip
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from rest_framework import viewsets
from rest_framework.decorators import api_view

from spanner_retry import RetriesExhausted, RetryPolicy, current_attempt
from spanner_retry.django import atomic

from ..harness import MOVED_ONCE, UNTOUCHED
from ..orm.shop.kit import OURS, atomic_requests, serving

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)


class Other(MiddlewareMixin):
    def process_view(self, request, view, args, kwargs):
        request.views = [*getattr(request, "views", []), (view.__name__, current_attempt())]
        return HttpResponse("early") if "early" in request.GET else None

    def process_exception(self, request, error):
        return HttpResponse(f"{type(error).__name__} {connection.in_atomic_block}")


OTHER = f"{__name__}.Other"


@pytest.mark.parametrize("server", ["WSGI", "ASGI"])
@pytest.mark.parametrize("order", [(OURS, OTHER), (OTHER, OURS)])
def test_other_middleware_works_as_before(orm, order, server):
    def move(request):
        assert request.views == [("move", None)]
        orm.transfer(connection)
        return HttpResponse(1 / int(request.GET["n"]))

    def get(query):
        return (
            Client().get(query) if server == "WSGI" else asyncio.run(AsyncClient().get(query))
        ).content

    with serving(move), atomic_requests(*order):
        assert (get("/?early"), get("/?n=0")) == (b"early", b"ZeroDivisionError False")
        assert orm.balances() == UNTOUCHED
        orm.faults.abort("commit")
        assert (get("/?n=1"), orm.balances(), orm.receipts) == (b"1.0", MOVED_ONCE, [2])


def where(request):
    return HttpResponse(f"{connection.in_atomic_block} {current_attempt() is not None}")


def test_the_middleware_covers_what_atomic_requests_covers(orm):
    exempt = transaction.non_atomic_requests(lambda request: where(request))
    for view, middleware, expected in [
        (where, [OURS], b"True True"),
        (exempt, [OURS], b"False False"),
        (where, [], b"True False"),
    ]:
        with serving(view), atomic_requests(*middleware):
            assert Client().get("/").content == expected
    with serving(where, MIDDLEWARE=[OURS]):
        assert Client().get("/").content == b"False False"
    with serving(where), atomic_requests(OURS, alias="local"):
        assert Client().get("/").content == b"False False"


def test_the_views_of_an_exempt_package_stay_under_djangos_own_atomic(orm):
    in_a_class = type("V", (View,), {"get": staticmethod(where), "__module__": "app.views"})
    for view, packages, expected in [
        (where, ["tests"], b"True False"),
        (functools.partial(where), [__name__], b"True False"),
        (in_a_class.as_view(), ["app"], b"True False"),
        (in_a_class.as_view(), ["django", "ap"], b"True True"),
        (atomic(where), ["tests"], b"True True"),
    ]:
        with serving(view, SPANNER_RETRY_EXEMPT=packages), atomic_requests(OURS):
            assert Client().get("/").content == expected


def test_a_string_for_the_exempt_packages_is_refused_at_the_start(orm):
    with serving(where, SPANNER_RETRY_EXEMPT="allauth"), atomic_requests(OURS):  # noqa: SIM117
        with pytest.raises(ImproperlyConfigured, match="must list packages"):
            Client().handler.load_middleware()


def test_an_async_view_gets_djangos_own_error(orm):
    async def view(request): ...

    with serving(view), atomic_requests(OURS), pytest.raises(RuntimeError, match="async views"):
        Client().get("/")


once = atomic(policy=RetryPolicy(max_attempts=1))


def count(*_):
    return HttpResponse(Account.objects.count())


@pytest.mark.parametrize(
    "make",
    [
        lambda: once(count),
        lambda: functools.partial(once(count)),
        lambda: method_decorator(once, "dispatch")(type("V", (View,), {"get": count})).as_view(),
        lambda: type("V", (View,), {"get": once(count)}).as_view(),
        lambda: type("V", (viewsets.ViewSet,), {"list": once(count)}).as_view({"get": "list"}),
        lambda: api_view(["GET"])(once(count)),
    ],
)
def test_a_view_that_is_under_our_atomic_keeps_its_options(orm, make):
    orm.faults.abort("commit")
    with serving(make()), atomic_requests(OURS), pytest.raises(RetriesExhausted):
        Client().get("/")


def test_the_middleware_covers_the_undecorated_methods_of_a_view(orm):
    view = type("V", (View,), {"post": once(count), "get": staticmethod(where)}).as_view()
    with serving(view), atomic_requests(OURS):
        assert Client().get("/").content == b"True True"


def test_two_aliases_are_refused_at_the_start(orm):
    with atomic_requests(alias="local"), atomic_requests(OURS):  # noqa: SIM117
        with pytest.raises(ImproperlyConfigured, match="'default' and 'local'"):
            Client().handler.load_middleware()
