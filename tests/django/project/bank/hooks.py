import os

from spanner_retry.outbox import durable

from .models import Account


@durable("mail")
def send(to):
    os.write(1, f"{to} has {Account.objects.get(id=to).balance}\n".encode())
