"""A durable hook hands heavy work over to Celery. It needs a Redis server:

REDIS_URL=redis://127.0.0.1:6379/0 python examples/celery_handover.py
"""

import os
import queue

from bank import open_bank
from celery import Celery
from celery.contrib.testing.worker import start_worker

from spanner_retry import after_commit, run_with_retry, schema
from spanner_retry.outbox import Relay, current_delivery, durable

jobs = Celery("statements", broker=os.environ["REDIS_URL"])
rendered = queue.SimpleQueue()


@jobs.task(acks_late=True)
def render_statement(account, message_id):
    # A message can be handed over twice. `message_id` is the same both times.
    rendered.put(f"statement for {account}, from message {message_id}")


@durable("render-statement", inline=False)
def request_statement(account):
    render_statement.delay(account, current_delivery().id)


def close_account(txn, account):
    txn.execute_update("DELETE FROM Accounts WHERE Id = @id", {"id": account})
    after_commit(request_statement, account)


with open_bank(bob=0) as (_, database):
    database.update_ddl(schema.ddl()).result()
    run_with_retry(database, close_account, "bob")
    print(f"handed over: {Relay(database).drain()}")

with start_worker(jobs, perform_ping_check=False):  # In production, `celery worker`.
    print(rendered.get(timeout=30))
