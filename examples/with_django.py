"""Four threads move money through Django. It needs the `django` extra."""

from concurrent.futures import ThreadPoolExecutor

import django
from bank import balances, open_bank
from django.conf import settings
from django.db import models, transaction

from spanner_retry.django import atomic

SPANNER = {"ENGINE": "django_spanner", "INSTANCE": "test-instance"}
settings.configure(DATABASES={"default": SPANNER})
django.setup()
receipts = []


class Account(models.Model):
    id = models.CharField(primary_key=True, max_length=64)
    balance = models.IntegerField()

    class Meta:
        app_label, db_table = "bank", "Accounts"


@atomic
def pay_bob(amount):
    alice, bob = Account.objects.get(id="alice"), Account.objects.get(id="bob")
    alice.balance -= amount
    bob.balance += amount
    alice.save()
    bob.save()
    transaction.on_commit(lambda: receipts.append(amount))


with open_bank(alice=100, bob=0) as (_, database), ThreadPoolExecutor(4) as pool:
    SPANNER["NAME"] = database.database_id
    list(pool.map(pay_bob, [5] * 12))
    print(f"{balances(database)}, {len(receipts)} receipts")
