"""A process dies right after its commit, and a relay sends the receipt that it owed."""

import os
import signal
import subprocess
import sys
import time

from bank import balances, open_bank

from spanner_retry import after_commit, run_with_retry, schema
from spanner_retry.outbox import Relay, current_delivery, durable
from spanner_retry.testing import Emulator


@durable("send-receipt", lease=1)
def send_receipt(to, amount):
    print(f"receipt: {to} got {amount} (delivery {current_delivery().number})")


def pay_and_die(txn):
    txn.execute_update("UPDATE Accounts SET Balance = Balance + 10 WHERE Id = 'bob'")
    after_commit(os.kill, os.getpid(), signal.SIGKILL)
    after_commit(send_receipt, "bob", amount=10)


def payer(database_id):
    from google.cloud import spanner

    with Emulator():  # The parent's, by SPANNER_EMULATOR_HOST.
        client = spanner.Client("test-project", disable_builtin_metrics=True)
        run_with_retry(client.instance("test-instance").database(database_id), pay_and_die)


def main():
    with open_bank(bob=0) as (_, database):
        database.update_ddl(schema.ddl()).result()
        child = subprocess.run([sys.executable, __file__, database.database_id])
        print(f"the payer died of {signal.Signals(-child.returncode).name}: {balances(database)}")
        time.sleep(1)  # Its lease runs out.
        print(f"the relay delivered {Relay(database).drain()} message")


if __name__ == "__main__":
    payer(sys.argv[1]) if sys.argv[1:] else main()
