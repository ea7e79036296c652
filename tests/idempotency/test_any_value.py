"""Whatever is accepted comes back equal, with the same types, in another process."""

import dataclasses
import enum
import json
import os
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic

from spanner_retry._stored.annotations import Expected, Hint
from spanner_retry._stored.decoding import Decoder
from spanner_retry._stored.encoding import Encoder, Unfit

from ..harness import ROOT

SEEDS = range(600)
Side = enum.Enum("Side", {"DEBIT": (1, 2), "CREDIT": "credit"})
Level = enum.IntEnum("Level", "LOW HIGH")
LEAVES = {
    int: [0, -(2**70)],
    bool: [True],
    float: [0.1, float("inf"), float("nan"), 3],
    str: ["", "$class", "é\udc80"],
    bytes: [b"\xff"],
    Decimal: [Decimal("1.50")],
    UUID: [UUID(int=7)],
    date: [date(2026, 1, 1)],
    timedelta: [timedelta(-1, 2, 3)],
    datetime: [datetime(2026, 7, 1, tzinfo=zone) for zone in (None, UTC, ZoneInfo("Asia/Tokyo"))],
    Side: list(Side),
    Level: list(Level),
    type(None): [None],
}


def case(random, depth=3, must_hash=False):
    """An annotation, and a function that makes a value for it."""
    shapes = ["leaf", "any", "union", "tuple", "frozenset", "dataclass", "model", "named"]
    shape = random.choice(shapes if must_hash else [*shapes, "list", "set", "dict"])
    if shape == "leaf" or not depth:
        kind = random.choice(list(LEAVES))
        return kind, lambda: random.choice(LEAVES[kind])
    a, make_a = case(random, depth - 1, must_hash or shape in ("set", "frozenset", "dict"))
    b, make_b = case(random, depth - 1, must_hash)
    if shape == "any":
        return Any, make_a
    if shape == "union":
        return a | b if a is not b else a, lambda: random.choice([make_a, make_b])()
    if shape == "tuple":
        return tuple[a, b], lambda: (make_a(), make_b())
    if shape == "dict":
        return dict[a, b], lambda: {make_a(): make_b() for _ in range(3)}
    if shape in ("list", "set", "frozenset"):
        kind = {"list": list, "set": set, "frozenset": frozenset}[shape]
        return kind[a], lambda: kind([make_a() for _ in range(3)])
    name = random.choice(["Email", "Sms"])  # So that some in a union have one name.
    if shape == "model":
        kind = pydantic.create_model(name, __config__={"frozen": True}, a=(a, ...), b=(b, ...))
        return kind, lambda: kind.model_construct(a=make_a(), b=make_b())
    fields = [("a", a), ("b", b)]
    if shape == "named":
        kind = NamedTuple(name, fields)
    else:
        kind = dataclasses.make_dataclass(name, fields, frozen=True, slots=random.random() < 0.5)
    return kind, lambda: kind(make_a(), make_b())


def seeded(seed):
    annotation, make = case(Random(seed))
    return Expected(lambda: [Hint(annotation, {}, {})]), make()


def exactly(value):
    """Its types, all the way down."""
    if isinstance(value, dict):
        parts = [(exactly(key), exactly(each)) for key, each in value.items()]
    elif isinstance(value, set | frozenset):
        parts = frozenset(map(exactly, value))
    elif isinstance(value, list | tuple):
        parts = map(exactly, value)
    elif hasattr(value, "a"):
        parts = exactly(value.a), exactly(value.b)
    else:
        return type(value), repr(value)
    return type(value), parts if isinstance(parts, frozenset) else tuple(parts)


def check(rows):
    for seed, text in rows:
        expected, value = seeded(seed)
        got = Decoder().decode(json.loads(text), expected)
        assert (got, exactly(got)) == (value, exactly(value)), seed
    print(len(rows))


def test_whatever_is_accepted_comes_back_in_another_process():
    rows = []
    for seed in SEEDS:
        (expected, value), encoder = seeded(seed), Encoder("result")
        try:
            rows.append((seed, encoder.text_of(encoder.encode(value, expected))))
        except Unfit as unfit:  # A NaN, or a class under `Any`.
            assert "float that" in unfit.problem or "no annotation" in unfit.problem, seed
    script = f"import json, sys, {__name__} as test; test.check(json.load(sys.stdin))"
    checked = subprocess.check_output(
        [sys.executable, "-c", script],
        input=json.dumps(rows),
        text=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert int(checked) == len(rows) > len(SEEDS) * 0.7
