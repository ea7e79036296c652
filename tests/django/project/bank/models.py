from django.db import models


class Account(models.Model):
    id = models.CharField(primary_key=True, max_length=64, db_column="Id")
    balance = models.IntegerField(db_column="Balance")

    class Meta:
        db_table = "Accounts"
