"""Four threads increment one row through SQLAlchemy, 5 times each."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from spanner_retry import run_with_retry

from . import report
from .counter import DDL, ROW

WORKERS, EACH, ROUNDS = 4, 5, 3


class Base(DeclarativeBase):
    pass


class Counter(Base):
    __tablename__ = "Counter"
    id: Mapped[int] = mapped_column(primary_key=True)
    value: Mapped[int]


def increment(session):
    session.get(Counter, 1).value += 1


def plainly(maker, callback):
    with maker.begin() as session:
        callback(session)


def one_round(emulator, call):
    """Returns the seconds that it took, and how many transactions failed."""
    database = emulator.create_database([DDL])
    with database.batch() as batch:
        batch.insert("Counter", ["Id", "Value"], [[1, 0]])
    maker = sessionmaker(create_engine(f"spanner+spanner:///{database.name}"))
    started = time.monotonic()
    with ThreadPoolExecutor(WORKERS) as pool:
        calls = [pool.submit(call, maker, increment) for _ in range(WORKERS * EACH)]
    seconds, failed = time.monotonic() - started, sum(c.exception() is not None for c in calls)
    with database.snapshot() as snapshot:
        assert list(snapshot.read("Counter", ["Value"], ROW)) == [[len(calls) - failed]]
    return seconds, failed


def run(emulator):
    warnings.filterwarnings("ignore", "This method is deprecated")
    lines, rates = [], []
    for name, call in ("Plain SQLAlchemy", plainly), ("With run_with_retry", run_with_retry):
        rounds = [one_round(emulator, call) for _ in range(ROUNDS)]
        rates.append(median((WORKERS * EACH - failed) / seconds for seconds, failed in rounds))
        seconds, failures = zip(*rounds, strict=True)
        failed = f"{sum(failures)} of {ROUNDS * WORKERS * EACH}"
        lines.append([name, f"{rates[-1]:.1f}", f"{median(seconds):.2f}", failed])
    header = ["", "Commits/s", "Seconds a round", "Failed"]
    report.table("One hot row through SQLAlchemy, 4 threads", header, lines)
    ratio = rates[1] / rates[0]
    report.target("10x the throughput of plain SQLAlchemy", f"{ratio:.1f}x", ratio >= 10)
    report.target("no failed transaction", failed, not any(failures))
