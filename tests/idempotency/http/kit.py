"""One endpoint, in each framework and style. Its request says what it is to do."""

import json

from spanner_retry import after_commit, current_attempt

DEBIT = "UPDATE Accounts SET Balance = Balance - 10 WHERE Id = 'alice'"


class Shop:
    """`send` posts to the endpoint, and `meanwhile` runs inside it."""

    def __init__(self, bank):
        self.bank, self.faults, self.balances = bank, bank.faults, bank.balances
        self.runs, self.hooks = [], []
        self.meanwhile = lambda: None

    def work(self, order):
        """What every endpoint does after its debit. Returns how it is to end."""
        self.runs.append(current_attempt().number)
        after_commit(self.hooks.append, "sent")
        if order.get("hook") == "fails":
            after_commit(lambda: 1 / 0)
        self.meanwhile()
        return order.get("end", "return"), int(order.get("status", 201))

    def post(self, order=None, key="k", user="ann", **options):
        headers = {"X-User": user} if user else {}
        if key is not None:
            headers["Idempotency-Key"] = key
        defaults = {"method": "POST", "url": "/pay", "content_type": "application/json"}
        return self.send(headers=headers, **defaults | {"body": json.dumps(order or {})} | options)

    def paid(self):
        return (100 - self.balances()["alice"]) // 10
