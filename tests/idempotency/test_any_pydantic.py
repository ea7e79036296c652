"""What must hold on any pydantic 2. CI also runs this on one below the floor of our extra."""

import dataclasses
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest

from spanner_retry import TransactionUsageError, after_commit, run_with_retry
from spanner_retry.idempotency import run_once
from spanner_retry.outbox import Relay, durable

from ..outbox.kit import stored

pytestmark = pytest.mark.with_tables
NUMBER = "4242424242424242"


class Card(pydantic.BaseModel):
    limit: Decimal = Decimal(5)
    number: str = pydantic.Field("", exclude=True)


class GoldCard(Card):
    pass


class AnnotatedCard(pydantic.BaseModel):
    number: Annotated[str, pydantic.Field(exclude=True)]


@pydantic.dataclasses.dataclass
class DataCard:
    number: str = pydantic.Field("", exclude=True)


@dataclasses.dataclass
class PlainCard:
    number: str = pydantic.Field("", exclude=True)


@dataclasses.dataclass
class PlainAnnotatedCard:
    number: "Annotated[str, pydantic.Field(exclude=True)]" = ""


class Wallet(pydantic.BaseModel):
    cards: list[Card | GoldCard | AnnotatedCard | DataCard | PlainCard | PlainAnnotatedCard]


def test_a_value_in_an_excluded_field_is_refused_as_a_result_and_as_a_hooks_argument(direct):
    def issue(txn) -> Wallet:
        return wallet

    @durable("charge", inline=False)
    def charge(wallet: Wallet):
        pass

    for kind in Card, GoldCard, AnnotatedCard, DataCard, PlainCard, PlainAnnotatedCard:
        wallet = Wallet(cards=[kind(number=NUMBER)])
        with pytest.raises(TransactionUsageError, match="excluded field 'number'"):
            run_once(direct, "k", issue, idempotency_fingerprint="same")
        with pytest.raises(TransactionUsageError, match="excluded field 'number'"):
            run_with_retry(direct, lambda txn, each: after_commit(charge, each), wallet)
    assert stored(direct) == []


def test_an_excluded_field_at_its_default_is_left_out_and_comes_back(direct):
    got = []

    @durable("charge", inline=False)
    def charge(card: Card):
        got.append(card)

    def issue(txn, card: Card) -> Card:
        after_commit(charge, card)
        return card

    assert [run_once(direct, "k", issue, Card()) for _ in range(2)] == [Card(), Card()]
    assert Relay(direct).drain() == 1
    assert got == [Card()]
