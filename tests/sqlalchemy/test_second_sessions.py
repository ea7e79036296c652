"""SQLAlchemy's sessions and engines that are not the call's own."""

import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from spanner_retry import (
    RetryPolicy,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    run_with_retry,
    side_effect,
)
from spanner_retry.testing import FakeDatabase

from ..harness import MOVED_ONCE, UNTOUCHED
from ..orm.alchemy import Account, Tag

with_an_engine = pytest.mark.parametrize("orm", ["Engine"], indirect=True)


@with_an_engine
@pytest.mark.parametrize("ends_with", ["nothing", "close", "flush", "commit"])
def test_a_session_on_the_calls_connection_is_whole_or_refused(orm, ends_with):
    def callback(connection):
        session = Session(connection)
        with contextlib.nullcontext() if ends_with == "nothing" else session:
            session.get(Account, "alice").balance -= 10
            session.get(Account, "bob").balance += 10
            if ends_with in ("flush", "commit"):
                getattr(session, ends_with)()

    is_whole = ends_with in ("flush", "commit")
    refusal = pytest.raises(TransactionUsageError, match="Pass the sessionmaker")
    with contextlib.nullcontext() if is_whole else refusal:
        orm.run(callback)
    assert orm.balances() == (MOVED_ONCE if is_whole else UNTOUCHED)


@with_an_engine
@pytest.mark.parametrize("name", ["exec", "query", "add"])
def test_a_connection_used_as_a_session_names_the_fix(orm, name):
    with pytest.raises(AttributeError, match=r"pass sessionmaker\(engine\)"):
        orm.run(lambda session: getattr(session, name))


@pytest.mark.parametrize(
    "write",
    [
        lambda session: session.add(Tag(id=1)),
        lambda session: session.execute(sa.insert(Tag), [{"id": 1}, {"id": 2}]),
        lambda session: session.connection().exec_driver_sql("insert into Tags values (1)"),
    ],
)
def test_a_write_through_a_second_engine_is_stopped(write):
    engine = sa.create_engine("sqlite://")
    Tag.__table__.create(engine)

    def use(fn):
        with Session(engine) as session, session.begin():
            return fn(session)

    def count(txn):
        return use(lambda session: session.query(Tag).count())

    with pytest.raises(SideEffectError, match=r"second SQLAlchemy engine \(sqlite\)"):
        run_with_retry(FakeDatabase(aborts=2), lambda txn: use(write))
    assert run_with_retry(FakeDatabase(aborts=2), count) == 0
    run_with_retry(FakeDatabase(aborts=2), lambda txn: after_commit(use, write))
    assert count(None) > 0


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_effect_that_was_only_warned_of_is_not_repeated(orm, is_aborted):
    charge = side_effect(lambda: orm.receipts.append("charge"))
    if is_aborted:
        orm.faults.abort()
    with pytest.raises(SideEffectError) if is_aborted else contextlib.nullcontext():
        orm.run(lambda h: (charge(), orm.debit(h)), policy=RetryPolicy(side_effects="warn"))
    assert (orm.receipts, orm.balances()["alice"]) == (["charge"], 100 if is_aborted else 90)
