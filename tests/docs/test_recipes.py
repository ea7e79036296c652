"""The recipes of the guide, under the faults that they are for."""

import pytest
from google.api_core.exceptions import AlreadyExists

from spanner_retry import CommitOutcomeUnknown, SideEffectError, run_with_retry, schema, side_effect
from spanner_retry.outbox import Relay

from .. import wire_faults as wire
from .test_docs import CODE


@pytest.fixture
def spanner_ddl():
    return [
        "CREATE TABLE Accounts (Id STRING(64), Balance INT64) PRIMARY KEY (Id)",
        "CREATE TABLE Jobs (Name STRING(64), LastId STRING(64)) PRIMARY KEY (Name)",
        "CREATE TABLE Orders (Id INT64, Amount INT64, AuthorizationId STRING(64)) PRIMARY KEY (Id)",
        *schema.ddl(),
    ]


class Cards:
    """A provider, which answers a repeated key as it did the first time."""

    def __init__(self):
        self.authorized, self.captured, self.is_down = {}, {}, False

    @side_effect
    def authorize(self, card, amount, idempotency_key):
        if card == "expired":
            raise LookupError
        return self.authorized.setdefault(idempotency_key, f"auth-{len(self.authorized)}")

    @side_effect
    def capture(self, authorization, idempotency_key):
        self.captured[idempotency_key] = authorization
        if self.is_down:
            raise ConnectionError("It was captured, and the reply was lost.")


CARDS = Cards()


@pytest.fixture
def page(spanner_database):
    CARDS.__init__()
    names = {"__name__": "recipes", "database": spanner_database, "cards": CARDS}
    exec(compile(CODE["recipes.md"], "recipes.md", "exec"), names)
    return names


def query(database, sql):
    with database.snapshot() as snapshot:
        return list(snapshot.execute_sql(sql))


def test_a_card_is_charged_once(page, spanner_database, spanner_faults):
    spanner_faults.abort("commit", times=2)
    spanner_faults.lose_commit_reply()
    CARDS.is_down = True
    page["place_order"](1, "good", 10)
    page["place_order"](1, "good", 10)
    CARDS.is_down = False

    assert Relay(spanner_database, names=["capture-charge"]).drain(advance=60) == 1
    assert (len(CARDS.authorized), list(CARDS.captured.values())) == (1, ["auth-0"])
    assert query(spanner_database, "SELECT * FROM Orders") == [[1, 10, "auth-0"]]


def test_no_order_without_a_card_and_no_charge_without_an_order(page, spanner_database):
    with pytest.raises(LookupError):
        page["place_order"](1, "expired", 10)
    assert query(spanner_database, "SELECT * FROM Orders") == []

    with spanner_database.batch() as batch:
        batch.insert("Orders", ["Id"], [[2]])
    with pytest.raises(AlreadyExists):
        page["place_order"](2, "good", 10)
    assert Relay(spanner_database, names=["capture-charge"]).drain(advance=3600) == 0
    assert CARDS.captured == {}


def test_the_guard_gives_the_recipe_in_its_message(page, spanner_database):
    with pytest.raises(SideEffectError, match=r"authorize before the call.*capture from a hook"):
        run_with_retry(spanner_database, lambda txn: CARDS.authorize("good", 10, "key"))


@pytest.mark.parametrize("count", [3500, pytest.param(50_000, marks=pytest.mark.long)])
def test_a_batch_job_that_is_stopped_credits_each_account_once(
    page, spanner_database, spanner_faults, count
):
    for first in range(0, count, 5000):
        with spanner_database.batch() as batch:
            rows = [[f"account-{n}", 0] for n in range(first, min(first + 5000, count))]
            batch.insert("Accounts", ["Id", "Balance"], rows)
    page["credit_next_chunk"]("bonus", 5)

    wire.fail_after_effect(spanner_faults, "commit", "UNKNOWN")
    with pytest.raises(CommitOutcomeUnknown):
        page["credit_everyone"]("bonus", 5)
    assert query(spanner_database, "SELECT SUM(Balance) FROM Accounts") == [[2000 * 5]]

    spanner_faults.abort("commit")
    page["credit_everyone"]("bonus", 5)
    page["credit_everyone"]("bonus", 5)
    balances = "SELECT Balance, COUNT(*) FROM Accounts GROUP BY Balance"
    assert query(spanner_database, balances) == [[5, count]]
