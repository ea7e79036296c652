"""Runs the emulator, the web worker and the relay until Ctrl-C. PORT is 8000 by default."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

from spanner_retry import schema

from ..bank import open_bank

HOW_TO_TRY_IT = """Alice has 100. Send this twice, and she pays once:

curl -i http://127.0.0.1:{port}/payments -H 'Idempotency-Key: order-1' \\
  -H 'Content-Type: application/json' -d '{{"payer": "alice", "payee": "bob", "amount": 10}}'

Metrics are at /metrics on port {port}, and the relay's on port {relay_port}.
"""


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = int(os.getenv("PORT", "8000"))
    relay_port = int(os.getenv("METRICS_PORT", port + 1))
    with open_bank(alice=100, bob=0) as (_, database), ExitStack() as processes:
        database.update_ddl(schema.ddl()).result()
        variables = os.environ | {"DATABASE": database.name, "METRICS_PORT": str(relay_port)}

        def start(*command):
            process = subprocess.Popen([sys.executable, "-m", *command], env=variables)
            processes.enter_context(process)
            processes.callback(process.terminate)
            return process

        print(HOW_TO_TRY_IT.format(port=port, relay_port=relay_port), flush=True)
        start("examples.service.relay")
        with suppress(KeyboardInterrupt):
            return start("uvicorn", "examples.service.web:app", f"--port={port}").wait()


if __name__ == "__main__":
    sys.exit(main())
