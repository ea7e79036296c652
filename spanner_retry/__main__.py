"""The `spanner-retry` command."""

import argparse
import sys
from collections.abc import Sequence

from ._cli import check, schema
from ._cli.common import Databases, Refusal, run_command
from .outbox import _commands as outbox
from .outbox._relay import command as relay
from .testing import _install as emulator


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with a one-line message if the command fails."""
    parser = argparse.ArgumentParser(prog="spanner-retry")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in schema, check, relay, outbox:
        command.add_to(commands, Databases())
    emulator.add_to(commands)
    try:
        run_command(parser.parse_args(arguments))
    except Refusal as refusal:
        sys.exit(f"spanner-retry: {refusal}")


if __name__ == "__main__":
    main()
