"""A `scoped_session`, and Flask's current request."""

import asyncio
import contextlib
import io

import flask
import pytest
import sqlalchemy as sa
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import scoped_session, sessionmaker

from spanner_retry import TransactionUsageError, after_commit, run_with_retry, transactional
from spanner_retry.outbox import Relay, durable
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, UNTOUCHED
from ..orm import alchemy

db = SQLAlchemy()

pytestmark = [
    pytest.mark.parametrize("orm", ["Session"], indirect=True),
    pytest.mark.filterwarnings("ignore::sqlalchemy.exc.LegacyAPIWarning"),
]


class Account(db.Model):
    __tablename__ = "Accounts"
    id = db.Column("Id", db.String, primary_key=True)
    balance = db.Column("Balance", db.Integer)


@pytest.fixture
def app(orm, spanner_database):
    app = flask.Flask(__name__)
    app.config.update(
        SECRET_KEY="test",
        TESTING=True,
        SQLALCHEMY_DATABASE_URI=orm.engine.url,
        SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"client": spanner_database._instance._client}},
    )
    db.init_app(app)
    with app.app_context():
        yield app


@pytest.mark.parametrize("source", [db.session, db.session.session_factory])
@pytest.mark.parametrize("had_a_session", [False, True])
def test_db_session_is_the_attempts_and_then_is_as_it_was(app, orm, source, had_a_session):
    before, sessions = db.session() if had_a_session else None, []

    @transactional(source, join=True)
    def credit(session):
        Account.query.get("bob").balance += 1

    @transactional(source)
    def callback(session):
        assert db.session() is session
        sa.event.listen(session, "before_commit", lambda _: db.session.execute(sa.text(DEBIT)))
        credit()
        after_commit(lambda: sessions.append(db.session.registry.has() and db.session()))

    orm.faults.abort("commit", times=2)
    callback()
    assert (orm.balances(), sessions) == ({"alice": 90, "bob": 1}, [before or False])


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_a_plain_scoped_session_is_put_back_however_the_call_ends(orm, error):
    scoped = scoped_session(orm.database)
    before = scoped()

    def callback(session):
        orm.debit(scoped)
        raise error

    with pytest.raises(error):
        run_with_retry(scoped, callback)
    run_with_retry(scoped, lambda session: orm.debit(scoped))
    assert (scoped(), orm.balances()["alice"]) == (before, 90)


@pytest.mark.parametrize(
    "change",
    [
        lambda: db.session.add(Account(id="cy", balance=1)),
        lambda: setattr(Account.query.get("bob"), "balance", 5),
        lambda: db.session.delete(Account.query.get("bob")),
        lambda: (db.session.add(Account(id="cy", balance=1)), db.session.flush()),
        lambda: db.session.execute(sa.text(DEBIT)),
    ],
)
def test_a_scoped_session_with_unsaved_changes_is_refused(app, orm, change):
    change()
    with pytest.raises(TransactionUsageError, match="unsaved changes"):
        run_with_retry(db.session, orm.transfer)
    db.session.commit()
    assert orm.attempts == [] and orm.balances() != UNTOUCHED
    assert run_with_retry(db.session, orm.transfer) == "moved"


@pytest.mark.parametrize("changes_it", [False, True])
@pytest.mark.usefixtures("spanner_no_backoff")
def test_an_object_that_db_session_loaded_earlier_may_be_read_and_not_changed(app, orm, changes_it):
    bob = Account.query.get("bob")

    def callback(session):
        bob.balance += changes_it
        return orm.transfer(session)

    orm.faults.abort("query")  # The rerun finds the change there already.
    refusal = pytest.raises(TransactionUsageError, match="Account in another Session")
    with refusal if changes_it else contextlib.nullcontext():
        run_with_retry(db.session, callback)
    assert (orm.balances() == UNTOUCHED) == changes_it == (not orm.receipts)


@pytest.mark.parametrize("how", ["query", "add"])
@pytest.mark.parametrize("is_its_factory", [False, True])
def test_a_write_through_a_scoped_session_that_was_not_passed_is_not_lost(orm, how, is_its_factory):
    scoped = scoped_session(orm.database)

    def callback(session):
        orm.note()
        if how == "query":
            scoped.get(alchemy.Account, "bob").balance += 1
        else:
            scoped.add(alchemy.Account(id="cy", balance=1))

    with pytest.raises(TransactionUsageError, match="pass that scoped_session"):
        run_with_retry(orm.database if is_its_factory else sessionmaker(orm.engine), callback)
    scoped.remove()
    assert (orm.receipts, orm.balances()) == ([], UNTOUCHED)


@pytest.mark.parametrize("given", ["the engine", "the database", "db.session"])
@pytest.mark.parametrize("in_a_new_context", [False, True])
def test_a_write_through_model_query_is_stored_or_refused(
    app, orm, spanner_database, given, in_a_new_context
):
    def callback(_):
        orm.note()
        with app.app_context() if in_a_new_context else contextlib.nullcontext():
            Account.query.filter_by(id="bob").one().balance += 1

    source = {"the engine": db.engine, "the database": spanner_database}.get(given, db.session)
    is_stored = given == "db.session" and not in_a_new_context
    with contextlib.nullcontext() if is_stored else pytest.raises(TransactionUsageError):
        run_with_retry(source, callback)
    db.session.remove()
    assert (orm.balances()["bob"], orm.receipts) == ((1, [1]) if is_stored else (0, []))


@pytest.mark.parametrize("is_parsed", [False, True])
@pytest.mark.parametrize("size", [10, 600_000])
def test_the_current_requests_uploads_and_session_are_put_back(
    app, orm, spanner_database, is_parsed, size
):
    def callback(txn):
        flask.session["cart"].append(flask.request.form["item"])
        flask.flash("Saved")
        flask.after_this_request(lambda response: response.headers.add("Seen", "1") or response)
        txn.update("Accounts", ["Id", "Balance"], [["bob", len(flask.request.files["f"].read())]])
        return {"cart": flask.session["cart"], "flashed": flask.get_flashed_messages()}

    @app.post("/")
    def view():
        assert not is_parsed or flask.request.files
        return run_with_retry(spanner_database, callback)

    with (client := app.test_client()).session_transaction() as session:
        session["cart"] = ["ink"]
    orm.faults.abort("commit", times=2)
    response = client.post("/", data={"item": "pen", "f": (io.BytesIO(bytes(size)), "f")})
    assert response.json == {"cart": ["ink", "pen"], "flashed": ["Saved"]}
    assert (response.headers.getlist("Seen"), orm.balances()["bob"]) == (["1"], size)
    with client.session_transaction() as session:
        assert dict(session) == {"cart": ["ink", "pen"]}


class Socket:
    """A server's input, which cannot seek."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read


@pytest.mark.parametrize("read", [lambda r: r.json.pop("n"), lambda r: int(r.stream.read()[5:-1])])
def test_the_current_requests_body_is_read_again(app, orm, read):
    with app.test_request_context(json={"n": 7}) as context:
        context.request.environ["wsgi.input"] = Socket(b'{"n": 7}')
        assert run_with_retry(FakeDatabase(aborts=2), lambda txn: read(flask.request)) == 7


def test_the_flask_sqlalchemy_extension_is_refused_as_a_database(orm):
    with pytest.raises(TransactionUsageError, match=r"Pass db\.session"):
        run_with_retry(db, orm.transfer)


@pytest.mark.with_tables
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_flasks", [False, True])
def test_each_delivery_has_a_clean_session(app, orm, is_flasks, is_async):
    scoped = db.session if is_flasks else scoped_session(sessionmaker(orm.engine))

    def start(name):
        assert not is_flasks or flask.current_app.name == app.name
        scoped.add(alchemy.Account(id=name, balance=1))

    def finish(name):
        if name == "fails":
            raise ConnectionError
        scoped.commit()

    def hook(name):
        start(name), finish(name)

    async def async_hook(name):
        start(name)
        await asyncio.sleep(0.2)  # The other adds its row meanwhile.
        finish(name)

    marked = durable("open", inline=False)(async_hook if is_async else hook)
    for name in "fails", "works":
        run_with_retry(scoped, lambda session, name: after_commit(marked, name), name)
    assert Relay(scoped, concurrency=1 + is_async).drain() == 1
    assert orm.balances() == UNTOUCHED | {"works": 1}
