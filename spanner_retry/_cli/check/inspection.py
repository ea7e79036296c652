"""The checks that write nothing."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import _client, schema
from ..._client import own_rows
from ..._once.tables import COMMITS, KEYS
from ..._outbox.tables import FLOORS, LINES, OUTBOX, PLACES
from ..._storage import tables
from ..._storage.tables import Table
from .definitions import Definitions
from .findings import Failed, Finding, check, send

_DAYS = {"day": 1, "week": 7, "mon": 30, "year": 365}  # PostgreSQL has 30 days as 4 WEEKS 2 DAYS.
_INTERVAL = re.compile(rf"(\d+) ({'|'.join(_DAYS)})")
_NEEDED_BY = {
    COMMITS: "settled commits and idempotency keys",
    KEYS: "idempotency keys",
    OUTBOX: "durable hooks",
    FLOORS: "the relay of durable hooks",
    PLACES: "durable hooks with an order_key",
    LINES: "durable hooks with an order_key",
}


class Inspection:
    def __init__(self, open_database: Callable[[], Any], name: str, role: str | None) -> None:
        self.database: Any = None  # Once it has answered.
        self._open = open_database
        self._apply = f"Run: spanner-retry schema --apply --database {name}"
        if role:  # The information schema hides what a role may not use.
            self._apply = f"Grant the role access to it, if it exists. {self._apply}"

    def findings(self) -> Iterator[Finding]:
        yield (
            client := check("client", lambda: f"google-cloud-spanner {_client.supported_version()}")
        )
        if client.ok:
            yield check("connection", self._connect)
        for table in schema.TABLES if self.database is not None else ():
            yield (shape := check(f"table {table.name}", self._table, table))
            if table.name not in self._found.expiries:
                continue
            findings = [check(f"index {each.name}", self._indexes, table) for each in table.indexes]
            yield from findings
            yield check(f"row deletion policy of {table.name}", self._expiry, table)
            if shape.ok and all(each.ok for each in findings):
                yield check(f"reading {table.name}", self._read, table)
        if self.database is not None:
            yield check("change streams", self._change_streams)

    def _connect(self) -> str:
        database = self._open()
        self._syntax = tables.DIALECTS[dialect := send(database, own_rows.dialect)]
        query = functools.partial(send, database, own_rows.query_strongly)
        self._found = tables.look(query, self._syntax)
        self._definitions, self.database = Definitions(query, self._syntax), database
        return f"a {dialect} database answers"

    def _table(self, table: Table) -> str:
        in_place = self._lacks(table, tables.additions_to_table(table, self._found, self._syntax))
        if faults := " and ".join(self._definitions.faults_of_table(table)):
            fix = "Alter it to match what `spanner-retry schema` prints."
            raise Failed(f"{_NEEDED_BY[table]} cannot work, since {faults}", fix)
        return in_place

    def _indexes(self, table: Table) -> str:
        in_place = self._lacks(table, tables.additions_to_indexes(table, self._found, self._syntax))
        for index in table.indexes:
            if faults := " and ".join(self._definitions.faults_of_index(table, index)):
                fix = f"Drop the index {index.name}. {self._apply}"
                raise Failed(f"{_NEEDED_BY[table]} cannot work, since {faults}", fix)
        return in_place

    def _change_streams(self) -> str:
        streams = self._definitions.streams_for_all
        if not (streams and self._found.expiries):
            return "none is FOR ALL tables, or we have no table"
        raise Failed(
            f"being FOR ALL tables, {' and '.join(streams)} will also receive our rows, with the "
            "arguments of hooks and the stored results",
            f"Narrow each to your own tables: ALTER CHANGE STREAM {streams[0]} SET FOR table, ...",
        )

    def _lacks(self, table: Table, additions: Iterable[tables.Addition]) -> str:
        if missing := " and ".join(each.what for each in additions):
            raise Failed(f"{_NEEDED_BY[table]} cannot work without {missing}", self._apply)
        return f"in place for {_NEEDED_BY[table]}"

    def _expiry(self, table: Table) -> str:
        """One that keeps rows for longer than ours does no harm."""
        policy, ours = self._found.expiries[table.name], table.expiry
        if not policy and ours is not None:
            raise Failed("it has none, as after a restore, so it will grow for good", self._apply)
        if not policy:
            return "it has none, and needs none"
        days = sum(int(count) * _DAYS[unit] for count, unit in _INTERVAL.findall(policy.lower()))
        if (
            ours is None
            or ours.column not in re.findall(r"\w+", policy.lower())
            or days < ours.days
        ):
            problem = f"{policy} can delete rows that {_NEEDED_BY[table]} still need"
            raise Failed(
                problem, f"Drop that policy. {self._apply}" if ours else "Drop that policy."
            )
        return policy

    def _read(self, table: Table) -> str:
        send(self.database, own_rows.read_strongly, table.name, table.column_names, [""])
        for index in table.indexes:  # This also fails while Spanner is still filling it.
            ranges = [(["0"], ["0"])]
            read = functools.partial(own_rows.read_strongly, index=index.name, ranges=ranges)
            send(self.database, read, table.name, [*index.key, *index.stored], [])
        return "allowed"
