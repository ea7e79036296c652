"""`spanner-retry check`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from ..._core.deadlines import deadline
from ..._runtime.callables import printable
from ..common import Databases, Refusal, add_command
from .exercises import Exercises
from .findings import Finding
from .inspection import Inspection

_SECONDS_IN_ALL = 50  # For all of the checks. With the last one's grace, that is under a minute.


def add_to(commands: Any, databases: Databases) -> None:
    about = "check that a database has what this package needs, and behaves as it assumes"
    command = add_command(commands, databases, "check", about, _run, "check")
    command.add_argument(
        "--exercise",
        action="store_true",
        help="also try commits, with a few markers and keys that expire",
    )
    command.add_argument("--json", action="store_true", help="print JSON")


def _run(given: argparse.Namespace) -> None:
    findings = []
    with deadline(_SECONDS_IN_ALL):
        for finding in _findings(given):
            findings.append(finding)
            if not given.json:
                print(printable(str(finding)), flush=True)
    failed = [each for each in findings if not each.ok]
    if given.json:
        checks = [{**each._asdict(), "ok": each.ok} for each in findings]
        print(json.dumps({"database": given.database, "ok": not failed, "checks": checks}))
    if failed:
        raise Refusal(f"{len(failed)} of {len(findings)} checks failed.")


def _findings(given: argparse.Namespace) -> Iterator[Finding]:
    def open_database() -> Any:
        return given.databases.open(given.database, given.database_role)

    inspection = Inspection(open_database, given.database, given.database_role)
    yield from inspection.findings()
    if given.exercise and inspection.database is not None:
        yield from Exercises(inspection.database, open_database).findings()
