"""Runs the emulator and the web worker until Ctrl-C. PORT is 8000 by default."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from spanner_retry import schema

from ..bank import open_bank

HOW_TO_TRY_IT = """Alice has 100. Send this twice, and she pays once:

curl -i http://127.0.0.1:{port}/payments -H 'Idempotency-Key: order-1' \\
  -H 'Content-Type: application/json' -d '{{"payer": "alice", "payee": "bob", "amount": 10}}'

Her balance is at /accounts/alice, metrics are at /metrics, and the relay's health is at /health.
"""


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = int(os.getenv("PORT", "8000"))
    with open_bank(alice=100, bob=0) as (_, database):
        database.update_ddl(schema.ddl()).result()
        print(HOW_TO_TRY_IT.format(port=port), flush=True)
        command = [sys.executable, "-m", "uvicorn", "examples.service.web:app", f"--port={port}"]
        with subprocess.Popen(command, env=os.environ | {"DATABASE": database.name}) as worker:
            with suppress(KeyboardInterrupt):
                return worker.wait()
            worker.terminate()
    return 0


if __name__ == "__main__":
    sys.exit(main())
