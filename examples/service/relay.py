"""The relay, which sends the receipts that a worker could not."""

import os
import signal

from prometheus_client import start_http_server

from spanner_retry.outbox import Relay

from . import environment, payments  # noqa: F401  Importing it registers its durable hook.


def main():
    environment.set_up_telemetry("payments-relay")
    start_http_server(int(os.environ["METRICS_PORT"]), "127.0.0.1")
    with environment.open_database() as database:
        relay = Relay(database)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: relay.stop())
        relay.run()


if __name__ == "__main__":
    main()
