"""The user's program: transfers, with every feature that changes how they commit."""

import asyncio
import contextvars
from dataclasses import dataclass, field

from google.cloud.spanner_v1 import KeySet, param_types

from spanner_retry import after_commit, current_attempt, run_with_retry_async, transactional
from spanner_retry._stored.tables import Column, Table
from spanner_retry.backoff import FullJitter
from spanner_retry.outbox import GiveUp, RetryLater, durable


def table(name, **columns):
    described = [Column(key, kind, is_nullable=key == "request") for key, kind in columns.items()]
    return Table(name, tuple(described))


TABLES = (
    table("accounts", id="integer", balance="integer"),
    table("payments", id="text"),
    table("ledger", id="text", request="text", source="integer", target="integer", sum="integer"),
)
HOOKS = {  # By name, the options of `durable`.
    "inline": {"lease": 6},
    "relayed": {"inline": False, "lease": 3},
    "short-lived": {"lease": 1.5, "max_deliveries": 2, "timeout": 2},
    "delayed": {"lease": 3, "delay": lambda entry, number, key: DELAYS[key % len(DELAYS)]},
    "ordered": {"lease": 3, "order_key": lambda entry, number, key: key},
    "fragile": {"lease": 1.5, "max_deliveries": 2, "order_key": lambda entry, number, key: key},
}
DELAYS = 0, 0.3, 7
SHORT_RETENTION = 2
_ADD = "UPDATE accounts SET balance = balance + @amount WHERE id = @id"
_LOG = (
    "INSERT INTO ledger (id, request, source, target, sum) "
    "VALUES (@id, @request, @source, @target, @sum)"
)
_TYPES = {int: param_types.INT64, str: param_types.STRING, type(None): param_types.STRING}

current_call = contextvars.ContextVar("current_call")


class InsufficientFunds(Exception):
    pass


class AlreadyPaid(Exception):
    """Only a duplicate that its key has failed to stop can see this."""


@dataclass
class Call:
    """One call, and what its caller saw."""

    id: str
    order: dict
    joins: bool  # Whether its transfer joins another function, which has a ledger row of its own.
    ending: str = "killed"
    result: str | None = None  # The id of the call that made the transfer.
    error: BaseException | None = None
    declined_at: float | None = None
    commit_id: str | None = None
    hooks_run: list = field(default_factory=list)


class Bank:
    def __init__(self, world, history):
        self._world, self._history = world, history
        self.hook_failure_rate = 0.0
        self._hooks = {name: self._hook(name, options) for name, options in HOOKS.items()}

    def teller(self, database, **options):
        """A function that makes a `Call`, for one process."""

        def keyed(retention):
            key = {
                "idempotency_key": lambda order: order["key"],
                "idempotency_retention": retention,
            }
            return transactional(database, join=True, **key, **options)

        async def transfer(txn, order):
            return await self._transfer(txn, order)

        plain = transactional(database, join=True, **options)(transfer)
        by_retention = {each: keyed(each)(transfer) for each in (None, SHORT_RETENTION)}

        async def outer(txn, pay, order):
            await self._log(txn, order, "outer", request=None, source=0, target=0, sum=0)
            return await pay(order)

        async def make(call):
            order = call.order
            current_call.set(call)
            pay = by_retention[order["retention"]] if order["key"] else plain
            if call.joins:
                return await run_with_retry_async(database, outer, pay, order, **options)
            return await pay(order)

        return make

    async def _transfer(self, txn, order):
        call, source, target, amount = current_call.get(), *order["accounts"], order["amount"]
        balances = await _read(txn, "accounts", "balance", source, target)
        await asyncio.sleep(self._world.about(order["thinking"]))
        is_paid = order["has_own_row"] and await _read(txn, "payments", "id", order["key"])
        if is_paid or balances[source] < amount:
            call.declined_at = self._world.now
            raise AlreadyPaid if is_paid else InsufficientFunds
        if order["has_own_row"]:
            txn.insert("payments", ["id"], [[order["key"]]])
        row = {"request": order["key"], "source": source, "target": target, "sum": amount}
        entry = await self._log(txn, order, "transfer", **row)
        if order["style"] == "mutations":
            rows = [[source, balances[source] - amount], [target, balances[target] + amount]]
            txn.update("accounts", ["id", "balance"], rows)
        else:
            await _dml(txn, _ADD, id=source, amount=-amount)
            is_last = order["style"] == "last_statement"
            await _dml(txn, _ADD, is_last, id=target, amount=amount)
        after_commit(call.hooks_run.append, entry)
        for number, name in enumerate(order["hooks"]):
            after_commit(self._hooks[name], entry, number, order["order key"])
        return call.id

    async def _log(self, txn, order, part, **row):
        """Each attempt has a row of its own, so that nothing hides a second commit."""
        row = {"id": f"{current_call.get().id}/{part}/{current_attempt().number}", **row}
        if order["style"] == "mutations":
            txn.insert("ledger", list(row), [list(row.values())])
        else:
            await _dml(txn, _LOG, **row)
        return row["id"]

    def _hook(self, name, options):
        world, history = self._world, self._history

        @durable(name, backoff=FullJitter(0.5, max_delay=8), **options)
        async def hook(entry, number, key):
            history.delivery_started(name, entry, number, key)
            is_slow = world.chance(self.hook_failure_rate / 2)
            await asyncio.sleep(world.rng.uniform(0, 6) if is_slow else world.about(0.01))
            if world.chance(self.hook_failure_rate):
                errors = [ConnectionError(), RetryLater(world.rng.uniform(0, 9)), GiveUp("never")]
                raise world.rng.choices(errors, [6, 3, 1])[0]
            history.delivery_succeeded(entry, number)

        return hook


async def _read(txn, table, column, *keys):
    rows = await txn.read(table, ["id", column], KeySet([[key] for key in keys]))
    return {key: value async for key, value in rows}


async def _dml(txn, sql, is_last=False, **params):
    types = {name: _TYPES[type(value)] for name, value in params.items()}
    await txn.execute_update(sql, params, types, last_statement=is_last)
