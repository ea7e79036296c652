import functools

from django import forms
from django.contrib import admin, messages
from django.contrib.auth import views as auth
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
from django.views import generic
from rest_framework import generics, parsers, routers, serializers, viewsets
from rest_framework.decorators import api_view, parser_classes
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response
from simple_history.admin import SimpleHistoryAdmin

from .models import Document, Invoice, Wallet


class Switch:
    """The decorator that the functions marked `@switched` are under."""

    atomic = transaction.atomic


def switched(f):
    return functools.wraps(f)(lambda *args, **kwargs: Switch.atomic(f)(*args, **kwargs))


class InvoiceInline(admin.TabularInline):
    model = Invoice


admin.site.register(
    Wallet,
    SimpleHistoryAdmin,
    inlines=[InvoiceInline],
    list_display=["owner", "balance"],
    list_editable=["balance"],
)


class InvoiceSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Invoice, ("wallet", "amount")

    def create(self, validated_data):
        wallet = validated_data.pop("wallet")
        wallet.balance -= validated_data["amount"]
        wallet.save()
        if wallet.balance < 0:
            raise ValidationError("Too little money")
        return Invoice.objects.create(wallet=wallet, **validated_data)

    def update(self, invoice, validated_data):
        invoice.wallet.balance -= validated_data["amount"] - invoice.amount
        invoice.wallet.save()
        return super().update(invoice, validated_data)


class Invoices(viewsets.ModelViewSet):
    queryset, serializer_class = Invoice.objects.order_by("amount"), InvoiceSerializer
    perform_create = switched(viewsets.ModelViewSet.perform_create)
    perform_update = switched(viewsets.ModelViewSet.perform_update)
    perform_destroy = switched(viewsets.ModelViewSet.perform_destroy)

    def get_serializer(self, *args, **kwargs):
        return super().get_serializer(
            *args, **kwargs, **{"many": True} if isinstance(kwargs.get("data"), list) else {}
        )


class DocumentSerializer(serializers.Serializer):
    f = serializers.FileField(write_only=True)

    def create(self, validated_data):
        return Document.objects.create(text=validated_data["f"].read().decode())


class Documents(generics.CreateAPIView):
    serializer_class = DocumentSerializer
    perform_create = switched(generics.CreateAPIView.perform_create)


@api_view(["PUT"])
@parser_classes([parsers.FileUploadParser])
@switched
def raw_upload(request):
    Document.objects.create(text=request.data["file"].read().decode())
    return Response(status=201)


@switched
def upload(request):
    with request.FILES.pop("f")[0] as file:
        file.name = f"copy-of-{file.name}"
        Document.objects.create(text=f"{file.name}: {file.read().decode()}")
    return HttpResponse(status=201)


@switched
def add_to_cart(request):
    request.session["cart"].append(request.POST["item"])
    request.session.modified = True
    request.user.first_name += "!"
    request.user.save()
    messages.info(request, f"You have {len(request.session['cart'])}")
    return HttpResponse(", ".join(map(str, messages.get_messages(request))))


def pay_in_a_nested_function(request):
    wallet = Wallet.objects.get(id=1)
    form = forms.modelform_factory(Invoice, fields=["amount"])(request.POST)
    assert form.is_valid()

    @switched
    def pay():
        wallet.balance -= form.cleaned_data.pop("amount")
        wallet.save()
        form.instance.wallet = wallet
        form.save()

    pay()
    return HttpResponse(wallet.balance)


class Login(auth.LoginView):
    template_name = "admin/login.html"
    form_valid = switched(auth.LoginView.form_valid)


class Logout(auth.LogoutView):
    next_page = "/"
    post = switched(auth.LogoutView.post)


class ChangePassword(auth.PasswordChangeView):
    success_url = "/"
    form_valid = switched(auth.PasswordChangeView.form_valid)


class ResetPassword(auth.PasswordResetConfirmView):
    success_url, post_reset_login = "/", True
    form_valid = switched(auth.PasswordResetConfirmView.form_valid)


class DeleteInvoice(generic.DeleteView):
    model, success_url = Invoice, "/"
    form_valid = switched(generic.DeleteView.form_valid)


router = routers.SimpleRouter()
router.register("invoices", Invoices)
urlpatterns = [
    *router.urls,
    path("admin/", admin.site.urls),
    path("login/", Login.as_view()),
    path("logout/", Logout.as_view()),
    path("password/", ChangePassword.as_view()),
    path("reset/<uidb64>/<token>/", ResetPassword.as_view()),
    path("delete/<pk>/", DeleteInvoice.as_view()),
    path("documents/", Documents.as_view()),
    path("raw/", raw_upload),
    path("upload/", upload),
    path("cart/", add_to_cart),
    path("pay/", pay_in_a_nested_function),
]
