"""The `spanner-retry` command."""

import argparse
import sys
from collections.abc import Sequence

from ._cli import outbox, relay, schema
from ._cli.common import Refusal, reason_for
from ._outbox.store import FAILURES
from ._runtime.callables import printable


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="spanner-retry")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in schema, relay, outbox:
        command.add_to(commands)
    given = parser.parse_args(arguments)
    try:
        given.run(given)
    except Refusal as refusal:
        sys.exit(printable(f"spanner-retry: {refusal}"))
    except (*FAILURES, TimeoutError) as error:
        problem = f"could not {given.purpose} {given.database}: {reason_for(error)}"
        sys.exit(printable(f"spanner-retry: {problem}"))


if __name__ == "__main__":
    main()
