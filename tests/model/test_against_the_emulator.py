"""Seeded sequences of single transactions get the same answers from the model and the emulator."""

import base64
import json
from datetime import UTC
from random import Random

import pytest
from google.api_core.exceptions import GoogleAPICallError
from google.cloud.spanner_v1 import COMMIT_TIMESTAMP, types

from spanner_retry._core.runtime.drivers import run_to_end
from spanner_retry._stored import tables
from spanner_retry._stored.tables import Column, Index, Table
from spanner_retry.outbox._rows import moment

from ..harness import done, mostly_long
from . import Network, Spanner, World
from .network import Api

INDEX = Index("by_owner", ("owner", "id"), ("balance",))
COLUMNS = (
    Column("id", "integer"),
    Column("balance", "integer"),
    Column("owner", "text", is_nullable=True),
    Column("written", "commit timestamp", is_nullable=True),
)
TABLE = Table("accounts", COLUMNS, indexes=(INDEX,))
OWNERS = None, "", "a", "ab", "b"
STATEMENTS = (
    "SELECT balance FROM accounts WHERE id = @id",
    "UPDATE accounts SET balance = balance + @amount WHERE id = @id",
    "INSERT INTO accounts (id, balance) VALUES (@id, @balance)",
)


@pytest.fixture
def spanner_ddl():
    syntax = tables.DIALECTS["googlesql"]
    return [tables._create_table(TABLE, syntax), tables._create_index(TABLE, INDEX, syntax)]


class Script:
    def __init__(self, api, database, seed):
        self._api, self._database, self._rng = api, database, Random(seed)
        self._commits, self.answers = [], []

    async def run(self, transactions):
        session = await done(self._api.create_session(request={"database": self._database}))
        self._session = session.name
        for _ in range(transactions):
            await self._transaction()
            strong = {"single_use": {"read_only": {"strong": True}}}
            await self._ask("read", self._read(), transaction=strong)
        return self.answers

    async def _transaction(self):
        rng = self._rng
        begin = {"session": self._session, "options": {"read_write": {}}}
        id_ = (await done(self._api.begin_transaction(request=begin))).id
        commit = {"transaction_id": id_, "mutations": self._mutations()}
        for number in range(rng.randrange(4)):
            method, request = rng.choice(
                [("read", self._read()), ("execute_sql", self._sql(number))]
            )
            for _ in range(rng.choice([1, 1, 2])):  # A resend must not apply DML twice.
                if not await self._ask(method, request, transaction={"id": id_}):
                    await self._ask("rollback", {"transaction_id": id_})
                    return  # Spanner may or may not let the transaction go on.
        if rng.random() < 0.15:
            await self._ask("rollback", {"transaction_id": id_})
        if await self._ask("commit", commit) and rng.random() < 0.3:
            await self._ask(
                *rng.choice([("commit", commit), ("rollback", {"transaction_id": id_})])
            )

    async def _ask(self, method, request, **more):
        kind = getattr(types, f"{method.title().replace('_', '')}Request")
        message = kind.from_json(json.dumps({**request, **more}, default=_base64))
        message.session = self._session
        try:
            reply = await done(getattr(self._api, method)(request=message))
        except GoogleAPICallError as error:
            self.answers.append((method, request_without_id(request), type(error).__name__))
            return False
        self.answers.append((method, request_without_id(request), self._summary(reply)))
        return True

    def _summary(self, reply):
        """A timestamp is given as the number of the commit that it belongs to."""
        if isinstance(reply, types.CommitResponse):
            self._commits.append(
                at := types.CommitResponse.pb(reply).commit_timestamp.ToDatetime(UTC)
            )
            assert self._commits == sorted(self._commits)
            return self._commits.index(at)
        if reply is None:
            return None
        return reply.stats.row_count_exact, [
            [self._commits.index(moment(v)) if str(v).endswith("Z") else v for v in row]
            for row in types.ResultSet.pb(reply).rows
        ]

    def _id(self):
        return str(self._rng.randrange(-2, 12))

    def _key_set(self, key):
        rng, ranges = self._rng, []
        for _ in range(rng.randrange(3)):
            ends = (key()[: rng.randint(1, 2)] for _ in range(2))
            start, end = sorted(ends, key=lambda key: [_order(part) for part in key])
            start_kind = rng.choice(["start_open", "start_closed"])
            ranges.append({start_kind: start, rng.choice(["end_open", "end_closed"]): end})
        return {"keys": [key() for _ in range(rng.randrange(3))], "ranges": ranges}

    def _read(self):
        rng = self._rng
        read = {"table": "accounts", "limit": rng.choice([0, 0, 1, 3])}
        if rng.random() < 0.5:
            key_set = self._key_set(lambda: [rng.choice(OWNERS), self._id()])
            return read | {"index": INDEX.name, "columns": ["id", "balance"], "key_set": key_set}
        key_set = {"all": True} if rng.random() < 0.3 else self._key_set(lambda: [self._id()])
        return read | {"columns": TABLE.column_names, "key_set": key_set}

    def _sql(self, number):
        params = {name: self._id() for name in ("id", "amount", "balance")}
        kinds = {name: {"code": "INT64"} for name in params}
        sql = self._rng.choice(STATEMENTS)
        return {"sql": sql, "params": params, "param_types": kinds, "seqno": number + 1}

    def _mutations(self):
        rng, mutations = self._rng, []
        # A deletion comes last, since the emulator has an error of its own for an update after one.
        kinds = ["insert", "update", "insert_or_update", "replace", "delete"]
        for kind in sorted(
            rng.choices(kinds, k=rng.randrange(3)), key=lambda kind: kind == "delete"
        ):
            row = {"balance": self._id(), "owner": rng.choice(OWNERS), "written": COMMIT_TIMESTAMP}
            row = {"id": self._id()} | {k: v for k, v in row.items() if rng.random() < 0.85}
            write = {"columns": list(row), "values": [list(row.values())]}
            if kind == "delete":
                write = {"key_set": self._key_set(lambda: [self._id()])}
            mutations.append(
                {kind: {"table": "nowhere" if rng.random() < 0.03 else "accounts", **write}}
            )
        return mutations


def _order(part):
    return (0, 0) if part is None else (1, int(part) if part[-1:].isdigit() else part)


def _base64(value):
    return base64.b64encode(value).decode()


def request_without_id(request):
    return {name: value for name, value in request.items() if name != "transaction_id"}


@pytest.mark.parametrize("seed", mostly_long(range(20), every=10))
def test_the_model_answers_as_the_emulator_does(spanner_emulator, spanner_database, seed):
    database = spanner_emulator.connect(spanner_database)
    expected = run_to_end(Script(database.spanner_api, database.name, seed).run(100))
    api = Api(Network(Spanner(world := World(seed), [TABLE])))
    answers = world.run(Script(api, database.name, seed).run(100))
    for ours, theirs in zip(answers, expected, strict=False):
        assert ours == theirs, f"{ours} differs from {theirs}"
    assert len(answers) == len(expected) > 300
