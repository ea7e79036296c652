"""A Django site with one view, served with and without our middleware."""

from functools import partial

import django
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import path

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.common.CommonMiddleware",
]
urlpatterns = [path("", lambda request: HttpResponse("ok"))]


def get(handler):
    response = handler.get_response(RequestFactory().get("/"))
    assert response.content == b"ok"


def requests_to(database):
    """Return a request under plain `ATOMIC_REQUESTS`, and one under `AtomicRequestsMiddleware`."""
    _, project, _, instance, _, name = database.name.split("/")
    spanner = {"ENGINE": "django_spanner", "PROJECT": project, "INSTANCE": instance, "NAME": name}
    settings.configure(
        ALLOWED_HOSTS=["testserver"],
        DATABASES={"default": spanner | {"ATOMIC_REQUESTS": True}},
        INSTALLED_APPS=["django_spanner"],
        MIDDLEWARE=MIDDLEWARE,
        ROOT_URLCONF=__name__,
    )
    django.setup()
    plain = WSGIHandler()
    settings.MIDDLEWARE = [*MIDDLEWARE, "spanner_retry.django.AtomicRequestsMiddleware"]
    return partial(get, plain), partial(get, WSGIHandler())
