"""The service's models, its one transaction and its one read, and the receipt of a payment."""

import uuid

from fastapi import HTTPException
from google.cloud.spanner import KeySet
from google.cloud.spanner_v1.snapshot import Snapshot
from google.cloud.spanner_v1.transaction import Transaction
from pydantic import BaseModel, Field

from spanner_retry import after_commit
from spanner_retry.outbox import current_delivery, durable


class Payment(BaseModel):
    payer: str = Field(max_length=64)
    payee: str = Field(max_length=64)
    amount: int = Field(gt=0)


class Receipt(BaseModel):
    id: str
    balance: int


class Account(BaseModel):
    id: str
    balance: int


def look_up(snapshot: Snapshot, account: str) -> Account:
    for (balance,) in list(snapshot.read("Accounts", ["Balance"], KeySet([[account]]))):
        return Account(id=account, balance=balance)
    raise HTTPException(404, "There is no such account.")


def pay(txn: Transaction, payment: Payment) -> Receipt:
    payer, payee, amount = payment.payer, payment.payee, payment.amount
    balances = dict(txn.read("Accounts", ["Id", "Balance"], KeySet([[payer], [payee]])))
    if payer not in balances or payee not in balances:
        raise HTTPException(404, "There is no such account.")
    if balances[payer] < amount:
        raise HTTPException(402, "The payer's balance is too low.")
    balances[payer] -= amount
    balances[payee] += amount
    receipt = Receipt(id=uuid.uuid4().hex, balance=balances[payer])
    txn.update("Accounts", ["Id", "Balance"], list(balances.items()))
    txn.insert("Transfers", ["Id", "Amount"], [[receipt.id, amount]])
    after_commit(send_receipt, receipt, payment)
    return receipt


@durable("send-receipt", inline=False, lease=5)
def send_receipt(receipt: Receipt, payment: Payment) -> None:
    """It can run twice, so a real one gives its mail provider the id to drop duplicates by."""
    delivery = current_delivery()
    print(f"receipt for {receipt.id}: {payment.amount} (message {delivery.id})", flush=True)
