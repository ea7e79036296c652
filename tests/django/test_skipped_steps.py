"""A memo that stays can make a rerun skip what we undid in Django's objects."""

import pytest

pytest.importorskip("django")

from ..orm.shop.kit import serving, spanner_ddl  # noqa: F401 # isort: skip
from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.core.paginator import Paginator
from django.middleware.csrf import get_token

from spanner_retry import TransactionUsageError, current_attempt
from spanner_retry.django import atomic

from ..orm.shop.models import Document, Invoice, Wallet
from .test_objects import a_request, abort  # noqa: F401

pytestmark = pytest.mark.parametrize("orm", ["Django"], indirect=True)


class Note(forms.Form):
    text = forms.CharField()


def an_invoice():
    wallet = Wallet.objects.create(owner="ann", balance=0)
    return Invoice.objects.get(pk=Invoice.objects.create(wallet=wallet, amount=5).pk)


def discount(invoice):
    invoice.amount -= 1


def link(invoice):
    invoice.wallet = Wallet(id=7)


def add_to_the_cart(request):
    request.session["cart"] = ["ink"]


class Service:
    def __init__(self, step):
        self.step, self.is_done = step, False

    @atomic
    def once(self, value):
        Wallet.objects.count()
        if not self.is_done:
            self.step(value)
            self.is_done = True

    @atomic
    def always(self, value):
        Wallet.objects.count()
        self.step(value)
        self.is_done = True


def test_a_rerun_must_do_each_step_again(orm, abort):  # noqa: F811
    for make, step in [
        (an_invoice, discount),
        (lambda: Invoice(amount=5), link),
        (lambda: User(password="old"), lambda user: user.set_unusable_password()),
        (a_request, add_to_the_cart),
        (a_request, lambda request: messages.success(request, "Paid")),
    ]:
        first, second = make(), make()
        abort(times=1)
        with pytest.raises(TransactionUsageError, match="did not make it again"):
            Service(step).once(first)
        abort()
        (service := Service(step)).always(second)
        assert service.is_done


def test_a_memo_may_save_the_rerun_a_read(orm, abort):  # noqa: F811
    an_invoice()
    for value, read in [
        (an_invoice(), lambda invoice: invoice.wallet.owner),
        (Invoice.objects.only("id").first(), lambda invoice: invoice.amount),
        (Document(scan="a.txt"), lambda document: document.scan.name),
        (Invoice.objects.all(), list),
        (Paginator(Invoice.objects.order_by("id"), 5).page(1), lambda page: page[0]),
        (a_request(), lambda request: (request.session.get("cart"), request.POST, request.COOKIES)),
        (a_request(), get_token),
        (Note({"text": "a"}), lambda form: (form.is_valid(), form["text"])),
    ]:
        abort(times=1)
        (service := Service(read)).once(value)
        assert service.is_done


def test_a_memo_may_have_the_name_of_the_relation_that_it_keeps(orm, abort):  # noqa: F811
    class Billing:
        wallet = None

        @atomic
        def owner_of(self, invoice):
            Wallet.objects.count()
            self.wallet = self.wallet or invoice.wallet
            return self.wallet.owner

    invoice = an_invoice()
    abort(times=1)
    assert Billing().owner_of(invoice) == "ann"


def test_a_reloaded_instance_may_end_up_with_the_value_that_it_had(orm, abort):  # noqa: F811
    def withdraw(wallet):
        if current_attempt().number > 1:  # This stands for a rival's deposit.
            Wallet.objects.update(balance=101)
        wallet.refresh_from_db()
        wallet.balance -= 1

    wallet = Wallet.objects.create(owner="ann", balance=100)
    abort(times=1)
    Service(withdraw).always(wallet)
    assert wallet.balance == 100


def test_a_step_before_a_reload_is_still_due(orm, abort):  # noqa: F811
    class Billing:
        is_done = False

        @atomic
        def bill(self, invoice):
            if not self.is_done:
                invoice.amount -= 1
                self.is_done = True
            invoice.save()
            invoice.refresh_from_db()

    invoice = an_invoice()
    abort(times=1)
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        Billing().bill(invoice)
    assert Invoice.objects.get().amount == 5


def test_a_rerun_that_gets_other_answers_need_not_save_again(orm, abort):  # noqa: F811
    def open_one(wallet):
        if Wallet.objects.filter(id__gt=current_attempt().number).exists():
            wallet.save()

    Wallet.objects.create(id=2, owner="bob", balance=0)
    abort(times=1)
    Service(open_one).always(wallet := Wallet(owner="ann", balance=0))
    assert wallet._state.adding and Wallet.objects.count() == 1


def test_an_aborted_attempts_changes_are_not_shown_after_an_error(orm, abort):  # noqa: F811
    def pay(given):
        if current_attempt().number > 1:
            raise LookupError
        messages.success(given[0], "Paid")
        given[1].amount = 0

    request, invoice = a_request(), Invoice(amount=5)
    abort(times=1)
    with pytest.raises(LookupError):
        Service(pay).always((request, invoice))
    assert list(messages.get_messages(request)) == [] and invoice.amount == 5
