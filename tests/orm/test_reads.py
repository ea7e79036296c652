import contextlib
import dataclasses
from datetime import timedelta

import pytest
from sqlalchemy import Column, ForeignKey, Integer, Table, event, select
from sqlalchemy.orm import DeclarativeBase, relationship

from spanner_retry import TransactionUsageError, read_with_retry, run_with_retry, transactional

from .. import wire_faults as wire
from ..harness import DDL, DEBIT, MOVED_ONCE, SELECT, UNTOUCHED
from ..wire_faults import forget_rpcs
from . import alchemy


def balance(handle, orm):
    [[value]] = orm.execute(handle, SELECT)
    return value


def test_a_query_is_one_rpc_on_a_snapshot_and_outlives_a_lost_session(orm):
    wire.lose_session(orm.faults, "query")
    assert read_with_retry(orm.database, balance, orm) == 100
    forget_rpcs(orm.faults)
    assert read_with_retry(orm.database, balance, orm) == 100
    [rpc] = orm.wire()
    assert rpc.begins.HasField("read_only")


@pytest.mark.parametrize("write", ["debit", "credit"])
def test_a_write_is_refused_in_a_read_only_call(orm, write):
    with pytest.raises(TransactionUsageError, match="read-only function sent DML"):
        read_with_retry(orm.database, getattr(orm, write))
    assert orm.balances() == UNTOUCHED


def test_a_reader_joins_a_transaction_and_sees_its_writes(orm):
    reader = transactional(orm.database, join=True, read_only=True)(balance)
    assert orm.run(lambda handle: (orm.execute(handle, DEBIT), reader(orm))[1]) == 90


@pytest.mark.parametrize("write", ["debit", "credit"])
def test_a_reader_that_has_joined_a_transaction_may_not_write(orm, write):
    reader = transactional(orm.database, join=True, read_only=True)(
        lambda h: getattr(orm, write)(h)
    )

    def carry_on(handle):
        orm.execute(handle, DEBIT)
        with contextlib.suppress(TransactionUsageError):
            reader()

    with pytest.raises(TransactionUsageError, match="read-only function sent DML"):
        orm.run(carry_on)
    assert orm.balances() == UNTOUCHED


def test_a_readers_caller_may_write_before_and_after_the_reader(orm):
    reader = transactional(orm.database, join=True, read_only=True)(balance)
    assert orm.run(lambda h: (orm.debit(h), reader(orm), orm.credit(h))[1]) == 90
    assert orm.balances() == MOVED_ONCE


@pytest.mark.parametrize("orm", ["Session"], indirect=True)
@pytest.mark.parametrize("autoflush", [True, False])
def test_a_change_that_is_not_flushed_yet_counts_for_the_function_that_made_it(orm, autoflush):
    def debit(session):
        session.get(alchemy.Account, "alice").balance -= 10

    def add(session):
        session.add(alchemy.Account(id="cy", balance=1))

    def delete(session):
        session.delete(session.get(alchemy.Account, "alice"))

    def after_a_debit(session, function, *args):
        debit(session)
        return transactional(orm.database, join=True, read_only=True)(function)(*args)

    orm.database.configure(autoflush=autoflush)
    for write in debit, add, delete:
        with pytest.raises(TransactionUsageError, match="read-only function changed a mapped"):
            run_with_retry(orm.database, after_a_debit, write)
    assert orm.balances() == UNTOUCHED
    assert run_with_retry(orm.database, after_a_debit, balance, orm) == (90 if autoflush else 100)
    assert orm.balances()["alice"] == 90


@pytest.mark.parametrize("orm", ["Session"], indirect=True)
@pytest.mark.parametrize("spanner_ddl", [[*DDL, *alchemy.DDL]])
def test_loading_a_collection_that_its_caller_has_added_to_is_no_write(orm):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __table__ = Table("Orders", Base.metadata, Column("Id", Integer, primary_key=True))

    class Tag(Base):
        __table__ = Table(
            "Tags", Base.metadata, Column("Id", ForeignKey("Orders.Id"), primary_key=True)
        )
        order = relationship(Order, backref="tags")

    @transactional(orm.database, join=True, read_only=True)
    def count(session):
        return len(session.get(Order, 1).tags)

    orm.database.configure(autoflush=False)
    orm.run(lambda session: session.add(Order(Id=1)))
    assert orm.run(lambda s: (s.add(Tag(order=s.get(Order, 1))), count())[1]) == 1


@pytest.mark.parametrize("orm", ["Session"], indirect=True)
@pytest.mark.parametrize("when", ["no_autoflush", "before_flush"])
def test_a_reader_flushes_its_callers_changes_only_when_a_query_would(orm, when):
    reader, seen = transactional(orm.database, join=True, read_only=True)(balance), []

    def debit(session):
        session.get(alchemy.Account, "alice").balance -= 10
        if when == "before_flush":
            event.listen(session, when, lambda *_: seen.append(reader(orm)))
        else:
            with session.no_autoflush:
                seen.append(reader(orm))

    orm.run(debit)
    assert seen == [100] and orm.balances()["alice"] == 90


@pytest.mark.parametrize("orm", ["Session", "Django"], indirect=True)
def test_objects_can_be_used_after_a_read_only_call(orm):
    if hasattr(orm.database, "kw"):
        orm.database.kw["bind"].update_execution_options(read_only=True)
        alice = read_with_retry(orm.database, lambda session: session.get(alchemy.Account, "alice"))
    else:
        from spanner_retry.django import atomic

        from .django_app import Account

        alice = atomic(read_only=True)(lambda: Account.objects.get(id="alice"))()
    assert alice.balance == 100 and len(orm.wire("query")) == 1 and not orm.wire("commit")


@pytest.mark.parametrize("orm", ["Django"], indirect=True)
def test_an_unread_queryset_may_not_be_returned(orm):
    from .django_app import Account

    with pytest.raises(TransactionUsageError, match="unread QuerySet"):
        read_with_retry(orm.database, lambda _: Account.objects.all())
    with pytest.raises(TransactionUsageError, match="unread RawQuerySet"):
        read_with_retry(orm.database, lambda _: Account.objects.raw("SELECT * FROM Accounts"))
    assert len(read_with_retry(orm.database, lambda _: list(Account.objects.all()))) == 2


@pytest.mark.parametrize("orm", ["Session"], indirect=True)
@pytest.mark.parametrize("method", ["query", "execute", "scalars"])
def test_an_unread_result_of_sqlalchemy_may_not_be_returned(orm, method):
    def rows(session):
        return getattr(session, method)(asked)

    asked = alchemy.Account if method == "query" else select(alchemy.Account)
    with pytest.raises(TransactionUsageError, match=r"unread .*list\(rows\)"):
        read_with_retry(orm.database, rows)
    assert len(read_with_retry(orm.database, lambda session: list(rows(session)))) == 2


@pytest.mark.parametrize("orm", ["Engine"], indirect=True)
def test_a_staleness_of_the_engines_is_not_silently_dropped(orm):
    stale = {"exact_staleness": timedelta(seconds=5)}
    with pytest.raises(TransactionUsageError, match="Pass exact_staleness"):
        read_with_retry(orm.database.execution_options(staleness=stale), balance, orm)


@dataclasses.dataclass
class Page:
    items: object


class View:
    def __init__(self, items):
        self.items = items


@pytest.mark.parametrize("orm", ["Django", "Session"], indirect=True)
@pytest.mark.parametrize(
    "wrap", [lambda q: {"tags": q}, lambda q: [*range(2000), (1, [q])], Page, View]
)
def test_an_unread_query_may_not_be_returned_inside_another_object(orm, wrap):
    def query(handle):
        if hasattr(handle, "query"):
            return handle.query(alchemy.Account)
        from .django_app import Account

        return Account.objects.all()

    with pytest.raises(TransactionUsageError, match="An unread Query"):
        read_with_retry(orm.database, lambda handle: wrap(query(handle)))
    assert read_with_retry(orm.database, lambda handle: wrap(list(query(handle))))
