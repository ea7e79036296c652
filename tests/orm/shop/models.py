from django.db import models
from simple_history.models import HistoricalRecords


class Wallet(models.Model):
    owner = models.CharField(max_length=20)
    balance = models.IntegerField()
    history = HistoricalRecords()

    def __str__(self):
        return self.owner


class Invoice(models.Model):
    wallet = models.ForeignKey(Wallet, models.CASCADE)
    amount = models.IntegerField()

    def __str__(self):
        return f"{self.amount}"


class Document(models.Model):
    text = models.TextField(blank=True)
    scan = models.FileField(blank=True)

    def __str__(self):
        return "document"
