import json
import types
import uuid

from ...orm import django_app  # isort: skip
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import connection, transaction
from django.http import Http404, HttpResponse, JsonResponse, StreamingHttpResponse
from django.test import Client, override_settings
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework import decorators, exceptions, permissions, response, views

from spanner_retry import RetryPolicy
from spanner_retry.django import idempotent

from ...orm.shop.kit import OURS, atomic_requests
from .kit import DEBIT, Shop


class NotBanned(permissions.BasePermission):
    def has_permission(self, request, view):
        return request.headers.get("X-User") != "banned"


def unless_banned(view):
    def guarded(request):
        return (
            HttpResponse(status=403) if request.headers.get("X-User") == "banned" else view(request)
        )

    vars(guarded).update(vars(view))
    return guarded


class DjangoShop(Shop):
    def __init__(self, bank, style):
        super().__init__(bank)
        self.style = style

    def pay(self, request):
        connection.cursor().execute(DEBIT)
        is_ours = request.META["CONTENT_TYPE"] == "application/json"
        end, status = self.work(json.loads(request.body) if is_ours else {})
        is_drf = self.style.startswith("DRF")
        if end == "raise" and is_drf:
            error = exceptions.APIException(uuid.uuid4().hex)
            error.status_code = status
            raise error
        if end == "raise":
            raise {400: BadRequest, 403: PermissionDenied, 404: Http404}[status]
        if end == "crash":
            raise LookupError
        if end == "stream":
            return StreamingHttpResponse([b"a"])
        if end == "bytes":
            return HttpResponse(b"\xff" * json.loads(request.body)["size"])
        if end == "rollback":
            transaction.set_rollback(True)
        kind = response.Response if is_drf else JsonResponse
        reply = kind(
            {"id": uuid.uuid4().hex}, status=status, headers={"X-Receipt": uuid.uuid4().hex}
        )
        reply.set_cookie("session", "secret")
        return reply

    def start(self, stack, policy=RetryPolicy()):  # noqa: B008
        django_app.point_at(self.bank.database)
        once = idempotent(scope=lambda request: request.headers.get("X-User"), policy=policy)
        shop = self

        class Plain(View):
            @method_decorator(once)
            def post(self, request):
                return shop.pay(request)

            put = post

        class Rest(views.APIView):
            permission_classes = (NotBanned,)

            @once
            def post(self, request):
                return shop.pay(request)

            put = post

        @decorators.api_view(["POST", "PUT"])
        @decorators.permission_classes([NotBanned])
        @once
        def rest_function(request):
            return shop.pay(request)

        view = {
            "function": unless_banned(once(lambda request: shop.pay(request))),
            "class": unless_banned(Plain.as_view()),
            "DRF class": Rest.as_view(),
            "DRF function": rest_function,
        }[self.style.removesuffix(", middleware")]
        urls = types.ModuleType("urls")
        urls.urlpatterns = [path("pay", view), path("other", view)]
        stack.enter_context(override_settings(ROOT_URLCONF=urls))
        if self.style.endswith("middleware"):
            stack.enter_context(atomic_requests(OURS))

    def send(self, method, url, body, content_type, headers):
        reply = Client().generic(method, url, body, content_type, headers=headers)
        if reply.cookies:
            reply.headers["Set-Cookie"] = reply.cookies.output()
        return reply
