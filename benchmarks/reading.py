"""What reading a callback's code costs at worst: in its first call, and in each later one."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy

from . import report

_TIMING = """
import statistics, time
from spanner_retry import run_with_retry
from spanner_retry.testing import FakeDatabase

def timed(*call):
    started = time.process_time()
    run_with_retry(FakeDatabase(), *call)
    return (time.process_time() - started) * 1000

timed(lambda txn: None)
print(timed(callback, argument), statistics.median(timed(callback, argument) for _ in range(50)))
"""


def _helpers():
    """Eight helpers, each of which hands four parts of its argument to the next."""
    source = "def step_8(txn, data):\n    data['n'] = 1\n"
    for number in range(8):
        calls = [f"        step_{number + 1}(txn, data['{key}{number}'])\n" for key in "abcd"]
        source += f"def step_{number}(txn, data):\n    if data:\n{''.join(calls)}"
    return f"{source}callback, argument = step_0, {{}}\n"


_VENDORED = """
import sqlalchemy as sa
from sqlalchemy.orm import Session
assert "site-packages" not in sa.__file__
table = sa.table("t", sa.column("v"))

def callback(txn, session):
    if not session:
        session.execute(sa.update(table).where(table.c.v == 1).values(v=2))
        session.flush()

argument = Session()
"""


def run():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(sqlalchemy.__file__).parent, Path(folder, "sqlalchemy"))
        for name, source in ("Eight helpers", _helpers()), ("A vendored SQLAlchemy", _VENDORED):
            (script := Path(folder, "program.py")).write_text(source + _TIMING)
            times = subprocess.check_output([sys.executable, script]).split()
            rows.append([name, *[round(float(each), 1) for each in times]])
    report.table("Reading code, CPU", ["The callback leads to", "First call, ms", "Later"], rows)
    first, later = (max(row[column] for row in rows) for column in (1, 2))
    report.target("under 200 ms once", f"{first} ms", first < 200)
    report.target("under 5 ms after that", f"{later} ms", later < 5)
