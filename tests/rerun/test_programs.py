"""Whole programs under aborts on the emulator, judged as `programs.py` says."""

import functools
import itertools
from typing import NamedTuple

import pytest
from google.cloud.spanner_v1 import KeySet

from spanner_retry import TransactionUsageError, run_with_retry
from spanner_retry.testing import FaultProxy

from ..harness import mostly_long
from ..wire_faults import forget_faults, inject
from .programs import NOTES, SAFE, SENT, UNSAFE

pytestmark = pytest.mark.usefixtures("spanner_no_backoff")

DDL = [
    "CREATE TABLE T (k INT64, v INT64) PRIMARY KEY (k)",
    "CREATE TABLE Noise (k INT64, v STRING(MAX)) PRIMARY KEY (k)",
]
OPENING_BALANCE = 100
SAFE_BUT_MAY_BE_REFUSED = {
    "pins_a_time_once",
    "enriches_once",
    "fills_an_unset_protobuf_field",
    "another_thread_appends",
}
CAUGHT_ONLY_ON_THE_SAME_ANSWERS = {"subtracts_in_a_command", "moves_a_cursor_in_self"}
WITHOUT_A_QUERY = {"pins_a_time_once", "ids_from_a_shared_iterator"}  # Aborted at their DML.


class Aborts(NamedTuple):
    at: str
    times: int
    balance: int  # What the rival leaves in row 1.


class Work(NamedTuple):
    rows: dict
    sent: list
    result: object


# In this order, `make test` gets a Commit with the same answers, one with others, and a query.
ALL_ABORTS = [
    Aborts(*each) for each in itertools.product(["commit", "query"], [1, 2], [100, 0, 60])
]


def cases(programs):
    found = []
    for program in programs:
        name, aborts = program.__name__, ALL_ABORTS
        if name in CAUGHT_ONLY_ON_THE_SAME_ANSWERS:  # An aborted query gets no answer at all.
            aborts = [a for a in aborts if a.at == "commit" and a.balance == OPENING_BALANCE]
        found += mostly_long([(program, each) for each in aborts], every=4)
    return pytest.mark.parametrize(("program", "aborts"), found, ids=label)


def label(value):
    if isinstance(value, Aborts):
        return f"{value.at}-x{value.times}-rival_leaves_{value.balance}"
    return value.__name__


class Stage:
    """One database for all the cases. `direct` bypasses the proxy."""

    def __init__(self, direct, proxied, faults):
        self.direct, self.proxied, self.faults = direct, proxied, faults
        self._right_work = {}

    def right_work(self, program, balance):
        if (program, balance) not in self._right_work:
            self._reset(balance)
            self._right_work[program, balance] = self._work_of(program, self.direct)
        return self._right_work[program, balance]

    def work_under(self, aborts, program):
        fired = []

        def abort(rpc):
            """The rival works on the proxy's thread, so it is no part of the call."""
            rpc.roll_back()
            with self.direct.batch() as batch:
                batch.update("T", ["k", "v"], [[1, aborts.balance]])
            fired.append(rpc)
            rpc.fail("ABORTED", "Transaction was aborted.")

        self._reset(OPENING_BALANCE)
        at = "dml" if aborts.at == "query" and program.__name__ in WITHOUT_A_QUERY else aborts.at
        inject(self.faults, at, abort, times=aborts.times, when=lambda rpc: rpc.can_abort)
        try:
            return self._work_of(program, self.proxied)
        finally:
            forget_faults(self.faults)
            # A rerun may be refused, or skip its query, before a second abort can reach it.
            assert fired, "the program was never aborted"

    def table(self, name):
        with self.direct.snapshot() as snapshot:
            return dict(snapshot.read(name, ["k", "v"], KeySet(all_=True)))

    def _reset(self, balance):
        SENT.clear()
        NOTES.clear()
        with self.direct.batch() as batch:
            batch.delete("T", KeySet(all_=True))
            batch.delete("Noise", KeySet(all_=True))
            batch.insert("T", ["k", "v"], [[1, balance]])

    def _work_of(self, program, database):
        result = program(functools.partial(run_with_retry, database))
        return Work(self.table("T"), list(SENT), result)


@pytest.fixture(scope="module")
def stage(spanner_emulator):
    direct = spanner_emulator.create_database(DDL)
    with FaultProxy(spanner_emulator.host) as faults:
        proxied = spanner_emulator.connect(direct, via=faults.host)
        yield Stage(direct, proxied, faults)
        proxied.spanner_api.transport.close()
    direct.drop()


def assert_right_or_refused(stage, program, aborts):
    try:
        work = stage.work_under(aborts, program)
    except TransactionUsageError:
        assert stage.table("T") == {1: aborts.balance}
        assert (stage.table("Noise"), SENT, NOTES) == ({}, [], [])
    else:
        assert work == stage.right_work(program, aborts.balance)


@cases(each for each in SAFE if each.__name__ not in SAFE_BUT_MAY_BE_REFUSED)
def test_a_safe_program_does_the_right_work_after_an_abort(stage, program, aborts):
    assert stage.work_under(aborts, program) == stage.right_work(program, aborts.balance)


@cases(each for each in SAFE if each.__name__ in SAFE_BUT_MAY_BE_REFUSED)
def test_a_safe_program_that_looks_unsafe_is_right_or_refused_after_an_abort(
    stage, program, aborts
):
    assert_right_or_refused(stage, program, aborts)


@cases(UNSAFE)
def test_an_unsafe_program_is_right_or_refused_after_an_abort(stage, program, aborts):
    assert_right_or_refused(stage, program, aborts)
