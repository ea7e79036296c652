"""What the tests of durable hooks share."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanner_retry import after_commit, run_with_retry
from spanner_retry.outbox import Relay, current_delivery, durable

both_dialects = pytest.mark.parametrize("spanner_dialect", ["googlesql", "postgresql"])


class Mail:
    """A durable function, `send`, that records its deliveries and then does `then(*args)`."""

    def __init__(self, name="mail", then=lambda *_: None, **options):
        self.sent, self.deliveries = [], []

        def send(to, amount=None):
            self.deliveries.append(current_delivery())
            self.sent.append(to if amount is None else (to, amount))
            return then(to)

        self.send = durable(name, **options)(send)

    @property
    def numbers(self):
        return [delivery.number for delivery in self.deliveries]

    def queue(self, database, *recipients):
        run_with_retry(database, lambda txn: [after_commit(self.send, to) for to in recipients])


class Gate:
    """Holds each hook that reaches it until it is opened."""

    def __init__(self, error=None):
        self._opened, self._error = threading.Event(), error
        self.open = self._opened.set

    def __call__(self, *_):
        assert self._opened.wait(30)
        if self._error:
            raise self._error


def refuse(to):
    raise ConnectionError(f"secret about {to}")


def stored(database, columns="name"):
    with database.snapshot() as snapshot:
        found = snapshot.execute_sql(f"SELECT {columns} FROM spanner_retry_outbox")
        return sorted(row if "," in columns else row[0] for row in found)


def edit(database, assignments, where="true"):
    sql = f"UPDATE spanner_retry_outbox SET {assignments} WHERE {where}"
    run_with_retry(database, lambda txn: txn.execute_update(sql))


@contextlib.contextmanager
def relaying(database, poll_interval=0.05, **options):
    relay = Relay(database, poll_interval=poll_interval, **options)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(relay.run)
        try:
            yield relay
        finally:
            relay.stop()
            running.result(30)
