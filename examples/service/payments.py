"""The service's one transaction, and the receipt that follows it."""

import uuid

from google.cloud.spanner import KeySet

from spanner_retry import after_commit
from spanner_retry.outbox import current_delivery, durable


class UnknownAccount(Exception):
    pass


class InsufficientFunds(Exception):
    pass


def pay(txn, payer, payee, amount):
    balances = dict(txn.read("Accounts", ["Id", "Balance"], KeySet([[payer], [payee]])))
    if payer not in balances or payee not in balances:
        raise UnknownAccount
    if balances[payer] < amount:
        raise InsufficientFunds
    balances[payer] -= amount
    balances[payee] += amount
    payment_id = uuid.uuid4().hex
    txn.update("Accounts", ["Id", "Balance"], list(balances.items()))
    txn.insert("Transfers", ["Id", "Amount"], [[payment_id, amount]])
    after_commit(send_receipt, payment_id, amount)
    return {"id": payment_id, "balance": balances[payer]}


@durable("send-receipt", inline=False, lease=5)
def send_receipt(payment_id, amount):
    """It can run twice, so a real one gives its mail provider the id to drop duplicates by."""
    print(f"receipt for {payment_id}: {amount} (message {current_delivery().id})", flush=True)
