import contextlib
import dataclasses
import operator
import types

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.ddl.impl import DefaultImpl
from alembic.migration import MigrationContext
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlalchemy.orm.attributes import flag_modified

from spanner_retry import (
    AfterCommitError,
    CommitOutcomeUnknown,
    SideEffectError,
    TransactionUsageError,
    after_commit,
    run_with_retry,
    schema,
    transactional,
)
from spanner_retry.idempotency import run_once

from .. import harness
from ..docs.test_docs import BLOCKS
from ..harness import MOVED_ONCE, UNTOUCHED
from ..orm import alchemy
from ..orm.alchemy import Account, Order, Tag, engine_for


@pytest.fixture
def spanner_ddl():
    return [*harness.DDL, *alchemy.DDL, *schema.ddl()]


@pytest.fixture
def orm(spanner_database, direct, spanner_faults):
    return alchemy.SessionBank(spanner_database, direct, spanner_faults)


def listen_to_everything(orm):
    events = []
    for target, names in (
        (orm.database, ["before_commit", "after_commit", "after_rollback"]),
        (orm.engine, ["commit", "checkout", "checkin"]),
    ):
        for name in names:
            sa.event.listen(target, name, lambda *_, name=name: events.append(name))
    return events


def test_each_attempt_gets_a_new_session_of_the_maker_and_true_events(orm):
    orm.database.configure(autoflush=False, info={"tenant": 1})
    events, sessions = listen_to_everything(orm), orm.seen
    orm.faults.abort("commit")

    @transactional(orm.database)
    def move(session):
        orm.seen.append(session)
        after_commit(events.append, "hook")
        session.get(Account, "alice").balance -= 10
        session.get(Account, "bob").balance += 10  # Neither is flushed.

    move()
    assert orm.balances() == MOVED_ONCE and len(set(sessions)) == 2
    assert {(each.autoflush, each.info["tenant"]) for each in sessions} == {(False, 1)}
    assert events == [
        *("checkout", "before_commit", "after_rollback", "checkin"),
        *("checkout", "before_commit", "commit", "after_commit", "checkin", "hook"),
    ]


def test_after_commit_is_silent_for_an_unknown_commit_and_for_a_duplicate(orm):
    orm.once("k", lambda session, n: None, 1)
    events = listen_to_everything(orm)
    orm.once("k", lambda session, n: None, 1)
    orm.faults.fail("UNKNOWN", "commit")
    with pytest.raises(CommitOutcomeUnknown):
        orm.run(orm.transfer)
    assert not {"commit", "after_commit"} & set(events)


def test_listeners_can_write_before_the_commit_and_fail_after_it(orm):
    sa.event.listen(orm.database, "before_commit", lambda session: session.add(Tag(id=1)))
    sa.event.listen(orm.database, "after_commit", lambda session: 1 / 0)
    with pytest.raises(AfterCommitError) as caught:
        orm.run(orm.transfer)
    assert [type(error) for error in caught.value.errors] == [ZeroDivisionError]
    assert (orm.table("SELECT Id FROM Tags"), orm.receipts) == ([[1]], [1])


def test_objects_that_leave_the_callback_can_be_read(orm):
    @dataclasses.dataclass(slots=True)
    class Reply:
        accounts: dict

    def callback(session):
        session.add(order := Order(id=1))
        alice, bob = session.get(Account, "alice"), session.get(Account, "bob")
        alice.balance, bob.balance = Account.balance - 10, Account.balance + 10
        after_commit(lambda: orm.receipts.append(bob.balance))
        return order, Reply({"from": alice})

    order, reply = orm.run(callback)
    assert (order.total, reply.accounts["from"].balance, orm.receipts) == (7, 90, [10])
    assert sa.inspect(order).detached


@pytest.mark.parametrize("at", ["dml", "commit"])
def test_a_new_object_from_outside_is_stored_whole_by_a_retry(orm, at):
    order = Order(id=1, tags=[Tag(id=2), Tag(id=3)])

    def callback(session):
        session.add(order)
        order.note = (order.note or "") + "paid"
        order.tags.append(Tag(id=4))

    orm.faults.abort(at, times=2)
    orm.run(callback)
    assert orm.table("SELECT Note FROM Orders") == [["paid"]]
    assert orm.table("SELECT TagId FROM OrderTags ORDER BY 1") == [[2], [3], [4]]


def test_a_retry_stores_a_detached_objects_change_and_deletion(orm):
    alice, bob = orm.run(lambda session: [session.get(Account, id) for id in UNTOUCHED])
    alice.balance = 5
    orm.faults.abort("commit")
    orm.run(lambda session: (session.add(alice), session.delete(bob)))
    assert orm.balances() == {"alice": 5}


def test_detached_objects_in_rows_are_put_back(orm):
    def add_ten(session, rows):
        for (account,) in rows:
            account.balance += 10
            session.merge(account)

    rows = orm.run(lambda session: session.execute(sa.select(Account)).all())
    orm.faults.abort("commit")
    orm.run(add_ten, rows)
    assert orm.balances() == {"alice": 110, "bob": 10}


def test_an_object_out_of_reach_that_an_aborted_attempt_changed_is_refused(orm):
    service = types.SimpleNamespace(carol=Account(id="carol", balance=0))

    def callback(session):
        service.carol.balance += 10
        session.add(service.carol)

    orm.faults.abort("commit")
    with pytest.raises(TransactionUsageError, match=r"Account .* outside .* `balance`"):
        orm.run(callback)
    assert orm.balances() == UNTOUCHED


def test_a_change_inside_a_json_array_is_put_back(orm):
    class Document(alchemy.Base):
        __table__ = Order.__table__

    orm.run(lambda session: session.add(Document(Id=1, Extra=[{"n": 0}])))
    document = orm.run(lambda session: session.get(Document, 1))

    def callback(session):
        session.add(document)
        operator.methodcaller("update", n=next(iter(array(document)))["n"] + 1)(array(document)[0])
        flag_modified(document, "Extra")

    array = operator.attrgetter("Extra._array_value")  # So our reading of its code cannot help.
    orm.faults.abort("commit", times=2)
    orm.run(callback)
    assert orm.table("SELECT TO_JSON_STRING(Extra) FROM Orders") == [['[{"n":1}]']]


def test_a_value_that_was_changed_in_place_is_put_back_too(orm):
    order = Order(id=1, extra={"lines": ["a"]})

    def callback(session):
        session.add(order)
        order.extra["lines"].append("b")

    orm.faults.abort("commit", times=2)
    orm.run(callback)
    assert orm.run(lambda session: session.get(Order, 1).extra) == {"lines": ["a", "b"]}


def test_objects_that_were_saved_in_bulk_are_stored_by_a_retry(orm):
    tags = [Tag(id=1), Tag(id=2)]
    orm.faults.abort("commit")
    orm.run(lambda session: session.bulk_save_objects(iter(tags), return_defaults=True))
    assert orm.table("SELECT Id FROM Tags ORDER BY 1") == [[1], [2]]


@pytest.mark.parametrize("outer", ["maker", "other maker", "engine", "client"])
@pytest.mark.parametrize("inner", ["maker", "other maker", "engine", "client"])
def test_layers_that_join_never_overwrite_each_other(orm, spanner_database, outer, inner):
    kept, sql = [], "UPDATE Accounts SET Balance = Balance - 10 WHERE Id = 'alice'"

    def change(session):
        kept.append(session.get(Account, "alice"))
        kept[-1].balance -= 10

    ways = {
        "maker": (orm.database, change),
        "other maker": (sessionmaker(orm.engine, autoflush=False), change),
        "engine": (orm.engine, lambda connection: connection.execute(sa.text(sql))),
        "client": (spanner_database, lambda txn: txn.execute_update(sql)),
    }
    source, debit = ways[outer]
    joined = transactional(ways[inner][0], join=True)(ways[inner][1])
    run_with_retry(source, lambda handle: (debit(handle), joined(), debit(handle), joined()))
    assert orm.balances()["alice"] == 60


def test_a_session_that_joins_from_before_commit_is_committed_with_the_rest(orm):
    audit = sessionmaker(orm.engine)
    sa.event.listen(audit, "before_commit", lambda session: session.add(Tag(id=2)))
    record = transactional(audit, join=True)(lambda session: session.add(Tag(id=1)))
    sa.event.listen(orm.database, "before_commit", lambda session: record())
    orm.run(orm.debit)
    assert orm.table("SELECT Id FROM Tags ORDER BY 1") == [[1], [2]]


def failed_flush(session):
    session.add(Account(id="bob", balance=1))
    session.flush()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda session: session.commit(), "Return to commit"),
        (lambda session: session.connection().commit(), "Return to commit"),
        (lambda session: session.get_transaction().commit(), "Return to commit"),
        (lambda session: session.begin(), "transaction of its own"),
        (lambda session: session.begin_nested(), "savepoint"),
        (lambda session: session.connection().begin_nested(), "savepoint"),
        (lambda session: session.rollback(), "rolled back"),
        (lambda session: session.connection().rollback(), "rolled back"),
        (lambda session: session.close(), "rolled back"),
        (failed_flush, "rolled back"),
        (lambda s: s.get(Tag, 1, bind_arguments={"bind": sa.create_engine("sqlite://")}), "second"),
        (lambda session: session.get(Tag, 1, execution_options={"read_only": True}), "read-only"),
    ],
)
def test_a_mistake_commits_nothing_even_if_it_is_caught(orm, mistake, words):
    events = listen_to_everything(orm)

    def callback(session):
        orm.transfer(session)
        with contextlib.suppress(Exception):
            mistake(session)
            session.execute(sa.text(harness.CREDIT))

    with pytest.raises(TransactionUsageError, match=words):
        orm.run(callback)
    assert (orm.balances(), orm.receipts, "after_commit" in events) == (UNTOUCHED, [], False)


def test_a_rollback_before_any_statement_is_no_success(orm):
    with pytest.raises(TransactionUsageError, match="rolled back"):
        orm.run(lambda session: (session.add(Tag(id=1)), session.rollback()))


def test_a_long_insert_that_fails_part_way_cannot_be_built_on(orm):
    def callback(connection):
        insert = sa.insert(Tag).returning(Tag.id).execution_options(insertmanyvalues_page_size=2)
        with pytest.raises(sa.exc.IntegrityError):
            connection.execute(insert, [{"Id": each} for each in (1, 2, 3, 1)])

    with pytest.raises(TransactionUsageError, match="executemany"):
        run_with_retry(orm.engine, callback)


def test_a_second_session_may_not_write(orm):
    def callback(session):
        with orm.database.begin() as other:
            other.add(Tag(id=1))

    with pytest.raises(SideEffectError):
        orm.run(callback)
    assert orm.table("SELECT Id FROM Tags") == []


def test_an_unsuitable_first_argument_names_the_fix(orm):
    for source, words in [
        (Session(orm.engine), "Pass the sessionmaker"),
        (scoped_session(sessionmaker()), "configure"),
        (sessionmaker(), "configure"),
        (sa.create_engine("sqlite://").connect(), "Pass its Engine"),
        (sessionmaker(sa.create_engine("sqlite://")), "for sqlite, not for Spanner"),
    ]:
        with pytest.raises(TransactionUsageError, match=words):
            transactional(source)(orm.transfer)()
    assert orm.wire() == []


def test_a_factory_may_return_a_maker_that_has_binds(orm):
    maker = sessionmaker(binds={alchemy.Base: orm.engine})
    transactional(lambda: maker)(orm.debit)()
    assert orm.balances()["alice"] == 90


@pytest.mark.parametrize(
    "make",
    [
        lambda database: engine_for(database, isolation_level="REPEATABLE READ"),
        lambda database: engine_for(database).execution_options(isolation_level="REPEATABLE READ"),
    ],
)
def test_the_engines_isolation_level_applies_unless_the_call_names_one(orm, spanner_database, make):
    maker = sessionmaker(make(spanner_database))
    run_once(maker, "k", lambda session, n: orm.debit(session), 1)
    run_with_retry(maker, orm.debit, isolation_level="SERIALIZABLE")
    assert [rpc.begins.isolation_level for rpc in orm.wire("begin")] == [2, 1]

    with pytest.raises(TransactionUsageError, match="has begun as SERIALIZABLE"):
        orm.run(lambda session: (orm.debit(session), transactional(maker, join=True)(orm.debit)()))


def test_the_engines_role_and_tags_apply_but_not_autocommit(orm, spanner_database):
    engine = engine_for(spanner_database, {"database_role": "clerk"}, isolation_level="AUTOCOMMIT")
    tagged = engine.execution_options(transaction_tag="pay", request_tag="debit")
    run_with_retry(tagged, lambda connection: alchemy.EngineBank.debit(orm, connection))

    assert [rpc.request.session.creator_role for rpc in orm.wire("session")] == ["clerk"]
    options = orm.wire("dml")[0].request.request_options
    assert (options.transaction_tag, options.request_tag) == ("pay", "debit")
    assert (len(orm.wire("commit")), engine.pool.checkedin()) == (1, 0)


@pytest.mark.parametrize("is_detached", [False, True])
def test_an_object_that_is_changed_before_it_is_added_is_put_back(orm, is_detached):
    order = Order(id=1, note="new", extra={"lines": []}, tags=[Tag(id=1), Tag(id=2)])
    if is_detached:
        orm.run(lambda session: session.add(order))
    order.log = []

    def pay(session, order):
        if order.note != "paid":
            order.note = "paid"
            order.extra["lines"] += ["pen"]
            order.log.append(order.tags.pop().id)
            order.tags.append(Tag(id=3))
            session.add(order)

    orm.faults.abort("commit", times=2)
    orm.run(pay, order)
    found = orm.run(lambda session: session.get(Order, 1))
    assert (found.note, found.extra, order.log) == ("paid", {"lines": ["pen"]}, [2])
    assert orm.table("SELECT TagId FROM OrderTags ORDER BY 1") == [[1], [3]]


def test_an_empty_or_unloaded_collection_is_put_back(orm):
    order = Order(id=1)
    order.more_tags.add(Tag(id=1))
    assert order.tags == []

    def callback(session):
        order.tags.append(Tag(id=2))
        order.more_tags.add(Tag(id=3))
        session.add(order)

    orm.faults.abort("commit", times=2)
    orm.run(callback)
    assert orm.table("SELECT TagId FROM OrderTags ORDER BY 1") == [[1], [2], [3]]


class Orders:
    """A service with a memo, which stays as an aborted attempt left it."""

    def __init__(self, step, *, once):
        self.step, self.once, self.is_done = step, once, False

    def save(self, session, order):
        session.add(order)
        if not (self.once and self.is_done):
            self.step(order)
        self.is_done = True


def mark_as_paid(order):
    order.note = "paid"


@pytest.mark.parametrize(
    "step",
    [
        mark_as_paid,
        lambda order: order.tags.append(Tag(id=2)),
        lambda order: order.extra["lines"].append("pen"),
    ],
    ids=["a column", "a collection", "inside JSON"],
)
def test_a_rerun_must_do_again_what_was_undone_in_a_mapped_object(orm, step):
    def an_order():
        return Order(id=1, extra={"lines": []}, tags=[Tag(id=1)])

    orm.faults.abort("commit")
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        orm.run(Orders(step, once=True).save, an_order())
    assert orm.table("SELECT Id FROM Orders") == []
    orm.faults.abort("commit", times=2)
    orm.run(Orders(step, once=False).save, order := an_order())
    assert (order.note == "paid") + len(order.tags) + len(order.extra["lines"]) == 2


def debit(account):
    account.balance -= 10


@pytest.mark.parametrize("columns", [{"id": "c", "balance": 100}, {"balance": 100, "id": "c"}])
def test_a_skipped_step_is_seen_whatever_the_order_of_the_columns(orm, columns):
    orm.faults.abort("commit")
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        orm.run(Orders(debit, once=True).save, Account(**columns))
    assert orm.balances() == UNTOUCHED


def test_what_a_failed_flush_expires_is_not_due_again(orm):
    def pay(order):
        order.note = "paid"
        if order.total > 100:
            order.total = 100

    orm.run(lambda session, new: session.add(new), order := Order(id=1, tags=[Tag(id=1)]))
    orm.faults.abort("dml")
    orm.run(Orders(pay, once=False).save, order)
    assert orm.table("SELECT Note, Total FROM Orders") == [["paid", 7]]


@pytest.mark.parametrize("last", ["id", "balance"])
def test_what_a_refresh_only_loads_again_is_not_due_again(orm, last):
    class Teller:
        def withdraw(self, session, account):
            self.last = account
            session.add(account)
            session.refresh(account)
            session.execute(sa.text("UPDATE Accounts SET Balance = 10 WHERE Id = 'bob'"))
            account.balance -= 10

    account = orm.run(lambda session: session.get(Account, "alice"))
    vars(account)[last] = vars(account).pop(last)  # A refresh may load them in another order.
    orm.faults.abort("dml")
    orm.run(Teller().withdraw, account)
    assert orm.balances() == MOVED_ONCE


def test_a_collection_that_is_expired_after_its_change_counts_as_changed(orm):
    def tag(order):
        order.tags.append(Tag(id=2))
        sa.inspect(order).session.flush()
        sa.inspect(order).session.expire_all()

    orm.faults.abort("commit", times=2)
    orm.run(Orders(tag, once=False).save, Order(id=1, tags=[Tag(id=1)]))
    assert orm.table("SELECT TagId FROM OrderTags ORDER BY 1") == [[1], [2]]


def test_an_object_with_a_collection_of_its_own_class_is_put_back(orm):
    class Bag:
        def __init__(self):
            self.items = []

        def append(self, item):
            self.items.append(item)

        def remove(self, item):
            self.items.remove(item)

        def __iter__(self):
            return iter(self.items)

    class Basket(alchemy.Base):
        __table__ = Order.__table__
        bag = sa.orm.relationship(
            Tag, secondary="OrderTags", collection_class=Bag, overlaps="tags,more_tags"
        )

    def discount(session, basket):
        basket.Total -= 10
        session.add(basket)

    (basket := Basket(Id=1, Total=100)).bag.append(Tag(id=1))
    orm.faults.abort("commit")
    orm.run(discount, basket)
    assert orm.table("SELECT Total FROM Orders") == [[90]]


def test_a_collection_that_the_caller_holds_goes_back_too(orm):
    def add_one(session, order, tags):
        order.tags.append(Tag(id=len(tags) + 1))
        session.add(order)

    order = Order(id=1, tags=[Tag(id=1)])
    orm.faults.abort("commit")
    orm.run(add_one, order, order.tags)
    assert orm.table("SELECT TagId FROM OrderTags ORDER BY 1") == [[1], [2]]


def test_a_memo_may_save_the_rerun_a_lazy_load(orm):
    orm.run(lambda session: session.add(Order(id=1, note="new", tags=[Tag(id=1)])))
    order = orm.run(lambda session: session.get(Order, 1))
    orm.faults.abort("commit")
    orm.run((orders := Orders(lambda order: len(order.tags), once=True)).save, order)
    assert orders.is_done


def test_an_object_of_another_live_session_is_left_alone(orm):
    with orm.database() as other:
        other.add(carol := Account(id="carol", balance=0))

        def callback(session):
            carol.balance += 1
            orm.debit(session)

        orm.faults.abort("commit")
        orm.run(callback)
        assert (carol.balance, list(other.new)) == (2, [carol])


@pytest.mark.long
def test_the_manuals_filter_keeps_alembic_from_dropping_our_tables(orm):
    [recipe] = [block for block in BLOCKS["sqlalchemy.md"] if "include_name" in block]
    exec(recipe, page := {})

    class Spanner(DefaultImpl):  # As the driver's own instructions for Alembic have it.
        __dialect__ = "spanner+spanner"

    def to_drop(**options):
        with orm.engine.connect() as connection:
            context = MigrationContext.configure(connection, opts=options)
            changes = compare_metadata(context, sa.MetaData())
        return {change[1].name for change in changes if change[0] == "remove_table"}

    ours = to_drop() - to_drop(include_name=page["include_name"])
    names = "commits", "keys", "outbox", "floors", "places", "lines"
    assert ours == {f"spanner_retry_{name}" for name in names}
