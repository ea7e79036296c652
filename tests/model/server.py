"""One database: its tables, its clock, and what it does in the background."""

import asyncio
import itertools
from dataclasses import dataclass

from google.api_core import exceptions as api

from .locks import EXISTS, Cells, Locks
from .mutations import Write
from .storage import Span, Table, microseconds
from .transactions import ReadWrite
from .world import START

DAY = 86_400_000_000


@dataclass
class Settings:
    commit_seconds: float = 0.004
    clock_uncertainty: float = 0.0
    # A new key that holds a commit timestamp takes a lock that conflicts with itself: "Lock
    # statistics". It does not say whether the columns after the timestamp keep writers apart.
    locks_timestamp_prefixes: bool = False
    # The rest are probabilities.
    silent_aborts: float = 0.0  # An aborted transaction can go on reading.
    lost_locks: float = 0.0  # A transaction is aborted for no fault of its own.
    retry_infos: float = 0.0
    deferred_commits: float = 0.0  # The reply is a new precommit token.
    stuck_commits: float = 0.0  # It takes seconds, with its locks held.
    forgotten_commits: float = 0.0  # A resend is refused, although the Commit was applied.
    lost_sessions: float = 0.0


class Spanner:
    def __init__(self, world, tables, settings=None):
        self.world, self.settings = world, settings or Settings()
        self.process = world.start_process("spanner")
        self.locks = Locks()
        self.tables = {table.name: Table(table) for table in tables}
        # Each is told of each commit as it finishes: its timestamp, the process that sent it, and
        # its changes, as the name of a table, the old row and the new one.
        self.observers = []
        self.denied = set()  # Each is a process, "read" or a kind of mutation, and a table.
        self.last_finished = 0
        self._numbers = itertools.count(1)
        self._unfinished = {}  # Commits, each with its timestamp.

    @property
    def now(self):
        return _START + round(self.world.now * 1e6)

    def table(self, name):
        if name not in self.tables:
            raise api.NotFound(f"Table not found: {name}")
        return self.tables[name]

    def check_access(self, sender, action, table):
        """A role needs a grant for each action on each table: "Fine-grained access control"."""
        if (sender, action, table) in self.denied:
            raise api.PermissionDenied(f"Role does not have required privileges on table {table}.")

    def load(self, name, rows):
        for row in rows:
            (table := self.tables[name]).write(table.key_of(row), row, 0)

    def begin(self, predecessor=None, is_repeatable_read=False):
        """A retry keeps the priority of its predecessor: `TransactionOptions`, in the protos."""
        number = next(self._numbers)
        age = predecessor.age[0] if predecessor else number
        (txn := ReadWrite(self, number, age, is_repeatable_read)).abort_if_idle()
        if self.world.chance(self.settings.lost_locks):
            message = "Aborted due to transient fault."
            self.process.call_later(self.world.rng.expovariate(200), txn.abort, message)
        return txn

    # "TrueTime and external consistency", and section 4 of the paper that it cites.

    def strong_timestamp(self):
        """It sees each commit that has finished. Nothing says that these timestamps increase."""
        return max(self.last_finished, self.now + self._clock_error(-1))

    async def make_readable(self, rows, at):
        """Whatever commits in this table from now on will have a later timestamp."""
        rows.read_until = max(rows.read_until, at)
        for finished, timestamp in list(self._unfinished.items()):
            if timestamp <= at:
                await asyncio.shield(finished)

    async def make_durable(self, changes, sender):
        """A commit finishes once its timestamp is sure to be in the past."""
        written = [rows for table, _ in changes for rows in (table, *table.indexes.values())]
        earlier = [table.last_written(key) for table, key in changes]  # They may still be waiting.
        earlier += [rows.read_until for rows in written]
        at = max([self.now + self._clock_error(0), *earlier]) + 1
        applied = [
            (table.name, *table.write(key, row, at)) for (table, key), row in changes.items()
        ]
        self._unfinished[finished := asyncio.Future()] = at
        seconds = self.world.about(self.settings.commit_seconds)
        if self.world.chance(self.settings.stuck_commits):
            seconds = self.world.rng.uniform(0, 5)
        await asyncio.sleep(max(seconds, (at + 1 - self.now) / 1e6))
        self.last_finished = max(self.last_finished, at)
        for observer in self.observers:
            observer(at, sender, applied)
        del self._unfinished[finished]
        finished.set_result(None)
        return at

    async def delete_expired_rows(self, share=1.0):
        """At any time after they expire, and until then they can be read: "Time to live"."""
        for table in self.tables.values():
            for row in table.all() if table.expiry else ():
                if self._has_expired(table, row) and self.world.chance(share):
                    txn, span = self.begin(), Span.of(table.key_of(row))
                    await self.locks.take(
                        txn, table, span, Cells.exclusive([EXISTS, *table.columns])
                    )
                    is_expired = (row := table.get(span.low)) and self._has_expired(table, row)
                    txn.writes = [Write("delete", table, span)] if is_expired else []
                    await txn.commit(self.process)

    def _has_expired(self, table, row):
        since = row[table.expiry.column]  # A row with NULL there never expires.
        return since is not None and since + table.expiry.days * DAY < self.now

    def _clock_error(self, lowest):
        return round(self.world.rng.uniform(lowest, 1) * self.settings.clock_uncertainty * 1e6)


_START = microseconds(START)
