"""The rules of the model that the emulator cannot vouch for."""

import asyncio

import pytest
from google.api_core import exceptions as api
from google.cloud.spanner_v1 import ExecuteSqlRequest

from spanner_retry import schema
from spanner_retry._core.state import failures
from spanner_retry._core.state.failures import abort_of

from ..simulation.bank import TABLES
from . import Network, Settings, Spanner, World
from .network import Api

STRONG = {"single_use": {"read_only": {"strong": True}}}


class Client:
    def __init__(self, server):
        self.server, self.api = server, Api(Network(server))
        self._tokens = {}

    async def begin(self, after=b"", **options):
        options["read_write"] = {"multiplexed_session_previous_transaction_id": after}
        return (await self.api.begin_transaction(session=self.session, options=options)).id

    async def read(self, txn, key=1, **more):
        selector = STRONG if txn is None else {"id": txn}
        where = {"table": "accounts", "columns": ["balance"], "key_set": {"keys": [[str(key)]]}}
        reply = await self.api.read(session=self.session, transaction=selector, **where, **more)
        self._tokens[txn] = reply.precommit_token
        return int(reply.rows[0][0]) if txn else reply.metadata.transaction.read_timestamp

    async def write(self, txn, balance, keys=(1,)):
        rows = [[str(key), str(balance)] for key in keys]
        write = {"table": "accounts", "columns": ["id", "balance"], "values": rows}
        mutations, token = [{"insert_or_update": write}], self._tokens.get(txn)
        request = {"transaction_id": txn, "mutations": mutations, "precommit_token": token}
        return (await self.api.commit(session=self.session, **request)).commit_timestamp

    async def two_readers(self, **options):
        pair = await self.begin(**options), await self.begin(**options)
        assert [await self.read(txn) for txn in pair] == [100, 100]
        return pair


def on_the_model(**settings):
    def decorate(story):
        def test():
            server = Spanner(world := World(0), (*TABLES, *schema.TABLES), Settings(**settings))
            server.load("accounts", [{"id": 1, "balance": 100}])

            async def main():
                client, session = Client(server), {"multiplexed": True}
                client.session = (await client.api.create_session(session=session)).name
                await story(client)

            world.run(main())

        return test

    return decorate


async def waits(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(1)
    assert not task.done()
    return task


@on_the_model(retry_infos=1)
async def test_a_younger_transaction_waits_and_an_older_one_wounds(client):
    older, younger = await client.two_readers()
    blocked = await waits(client.write(younger, 1))
    await client.write(older, 2)
    with pytest.raises(api.Aborted) as raised:
        await blocked
    assert abort_of(raised.value) == ("conflict", "accounts", "balance")
    assert failures.server_delay(raised.value) is not None


@on_the_model()
async def test_locks_are_on_cells_and_blind_writes_share_theirs(client):
    async def commit(txn, **values):
        write = {"table": "ledger", "columns": ["id", *values], "values": [["a", *values.values()]]}
        begun = await client.api.read(session=client.session, transaction={"id": txn}, **where([]))
        request = {"mutations": [{"update": write}], "precommit_token": begun.precommit_token}
        await client.api.commit(session=client.session, transaction_id=txn, **request)

    def where(columns):
        return {"table": "ledger", "columns": ["id", *columns], "key_set": {"keys": [["a"]]}}

    client.server.load("ledger", [{"id": "a", "request": "", "source": 0, "target": 0, "sum": 0}])
    reader, *writers = [await client.begin() for _ in range(5)]
    await client.api.read(session=client.session, transaction={"id": reader}, **where(["sum"]))
    began = client.server.world.now
    await asyncio.gather(
        commit(writers[0], source="1"),
        commit(writers[1], target="2"),
        commit(writers[2], target="2"),
    )
    assert client.server.world.now - began < 0.015
    [row] = client.server.tables["ledger"].all()
    assert (row["source"], row["target"]) == (1, 2)
    await waits(commit(writers[3], sum="3"))


@on_the_model()
async def test_a_retry_keeps_its_priority(client):
    first, rival = await client.begin(), await client.begin()
    retry = await client.begin(after=first)
    await client.read(rival), await client.read(retry)
    await client.write(retry, 1)
    with pytest.raises(api.Aborted):
        await client.read(rival)


@on_the_model()
async def test_an_exclusive_read_makes_others_wait_until_it_has_been_idle_too_long(client):
    older, younger = await client.begin(), await client.begin()
    await client.read(older, lock_hint="LOCK_HINT_EXCLUSIVE")
    assert await (await waits(client.read(younger))) == 100
    assert 10 < client.server.world.now < 12


@on_the_model(silent_aborts=1)
async def test_locks_can_be_lost_without_notice(client):
    older, younger = await client.two_readers()
    await client.write(older, 7)
    assert await client.read(younger) == 7
    with pytest.raises(api.Aborted):
        await client.write(younger, 1)


@on_the_model()
async def test_under_repeatable_read_the_first_to_commit_wins(client):
    older, younger = await client.two_readers(isolation_level="REPEATABLE_READ")
    await client.write(younger, 7)
    assert await client.read(older) == 100
    with pytest.raises(api.Aborted):
        await client.write(older, 1)


@on_the_model(clock_uncertainty=0.03)
async def test_strong_reads_see_each_commit_but_can_go_back_in_time(client):
    times = []
    for _ in range(20):
        await client.read(txn := await client.begin())
        committed = await client.write(txn, 1)
        reads = [await client.read(None) for _ in range(3)]
        assert max(times, default=committed) <= committed <= min(reads)
        times += reads
    assert times != sorted(times)


@on_the_model()
async def test_what_a_commit_is_refused_for(client):
    with pytest.raises(api.FailedPrecondition, match="precommit token"):
        await client.write(await client.begin(), 1)
    await client.read(txn := await client.begin())
    with pytest.raises(api.InvalidArgument, match="too many mutations"):
        await client.write(txn, 1, range(40_001))
    sql = "UPDATE accounts SET balance = balance + @amount WHERE id = @id"
    selector = {"id": (txn := await client.begin())}
    request = ExecuteSqlRequest(session=client.session, transaction=selector, sql=sql)
    request.last_statement, request.params = True, {"id": "1", "amount": "1"}
    await client.api.execute_sql(request)
    with pytest.raises(api.InvalidArgument, match="last_statement"):
        await client.write(txn, 1)


@on_the_model()
async def test_a_row_is_deleted_only_after_it_expires(client):
    server, floors = client.server, "spanner_retry_floors"
    server.load(floors, [{"id": "a", "format_version": 1, "empty_until": server.now}])
    for days, rows_left in (29, 1), (2, 0):
        await asyncio.sleep(days * 86_400)
        assert len(server.tables[floors].all()) == 1
        await server.delete_expired_rows()
        assert len(server.tables[floors].all()) == rows_left
