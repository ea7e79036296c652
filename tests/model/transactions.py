"""One transaction in the server, from its first read to its Commit."""

import asyncio

from google.api_core import exceptions as api
from google.rpc.error_details_pb2 import RetryInfo

from . import mutations
from .locks import EXISTS, Cells
from .storage import LATEST, Span

IDLE_SECONDS = 10  # After that it may be aborted: `TransactionOptions`, in the protos.


class Snapshot:
    """Takes no locks, and is never aborted: `TransactionOptions.ReadOnly`."""

    def __init__(self, server, at):
        self.server, self.at = server, at

    async def read(self, rows, spans, columns, limit=0, exclusive=False):
        await self.server.make_readable(rows, self.at)
        return list(rows.read(spans, self.at, limit).values())


class ReadWrite:
    def __init__(self, server, number, age, is_repeatable_read):
        self.server, self.id = server, b"%d" % number
        self.age = age, number  # The lowest wins a conflict.
        self.ending = None  # The error that it has ended with, or its commit timestamp.
        self.is_prepared = False  # It has all of its locks, and can no longer be wounded.
        self.tokens_given = 0
        self.had_last_statement = False
        self.replies = {}  # To DML, by `seqno`.
        self.writes = None  # Of the first Commit that found it open.
        self.committing = None  # The task of that Commit.
        self.requests = 0  # Under way.
        self.idle_since = server.world.now
        self._is_repeatable_read = is_repeatable_read
        self._snapshot = None
        self._to_validate = []
        self._dml = []
        self._changes = {}  # By its DML, as it sees them.
        self._is_unaware = False

    @property
    def can_lock(self):
        return self.ending is None and not self.is_prepared

    def end(self, ending):
        if self.ending is None:
            self.ending = ending
            self.server.locks.release(self)

    def abort(self, message):
        if self.can_lock:
            details, server = [], self.server
            if server.world.chance(server.settings.retry_infos):  # `Spanner.Commit`, in the protos.
                details = [RetryInfo(retry_delay={"nanos": server.world.rng.randrange(20_000_000)})]
            # "Unless the transaction commits, Spanner makes no guarantees about how long the
            # transaction's locks were held for": `TransactionOptions`.
            self._is_unaware = server.world.chance(server.settings.silent_aborts)
            self.end(api.Aborted(f"Transaction was aborted. {message}", details=details))

    def wound(self, rows, span, column=EXISTS):
        column = "PRIMARY KEY" if column == EXISTS else column
        key = mutations.shown(span)
        self.abort(
            "It was wounded by a higher priority transaction due to conflict on keys in range "
            f"[{key}, {key}), column {column} in table {rows.name}."
        )

    def abort_if_idle(self):
        if self.ending is None:
            wait = self.idle_since + IDLE_SECONDS - self.server.world.now
            if wait > 0 or self.requests:
                self.server.process.call_later(max(wait, 1), self.abort_if_idle)
            else:
                self.abort("It was idle for over 10 seconds.")

    def check_is_open(self):
        if isinstance(self.ending, int) or self.committing is not None:
            raise api.FailedPrecondition("The transaction is committing, or has committed.")
        if self.ending is not None and not self._is_unaware:
            self._raise_ending()

    async def read(self, rows, spans, columns, limit=0, exclusive=False):
        self.check_is_open()
        names = rows.cells_among(columns)
        cells = Cells(
            names | {EXISTS}, (names or frozenset([EXISTS])) if exclusive else frozenset()
        )
        at = await self._see(rows, spans, cells)
        found = rows.read(spans, at, 0 if self._changes else limit)
        for (table, key), row in self._changes.items():  # It sees its DML, but no mutation.
            if table is rows or rows in table.indexes.values():
                if (old := table.get(key, at)) is not None:
                    found.pop(rows.key_of(old), None)
                if row is not None and any(s.low <= rows.key_of(row) < s.high for s in spans):
                    found[rows.key_of(row)] = row
        return [found[key] for key in sorted(found)][: limit or None]

    async def write(self, kind, table, values):
        """For DML, which reads first. It is buffered, and locked for writing at the Commit."""
        span = Span.of(table.key_of(values))
        at = await self._see(table, [span], Cells(read=frozenset([EXISTS])))
        self._dml.append(write := mutations.Write(kind, table, span, values))
        mutations.apply(write, self._changes, at)

    async def commit(self, sender):
        server, writes = self.server, [*self._dml, *(self.writes or ())]
        wanted = [(write.table, write.span, write.cells) for write in writes]
        for table, span, cells in wanted + self._to_validate:
            if self._is_repeatable_read:
                cells = Cells.exclusive(cells.written) | cells
            await server.locks.take(self, table, span, cells)
            # "Repeatable read isolation": the first to commit a row wins.
            seen = self._snapshot.at if self._snapshot else LATEST
            if any(table.last_written(key) > seen for key in table.keys_in(span)):
                self.wound(table, span)
        while self.can_lock:  # During a wait, another may write other cells of these rows.
            changes = {}
            try:
                for write in writes:
                    mutations.apply(write, changes, LATEST)
            except api.GoogleAPICallError as error:
                self.end(error)
            if self.can_lock and not await self._lock_index_entries(changes) and self.can_lock:
                self.is_prepared = True
                self.end(await server.make_durable(changes, sender))

    async def _lock_index_entries(self, changes):
        """Returns whether it had to wait."""
        whole_prefix, has_waited = self.server.settings.locks_timestamp_prefixes, False
        for (table, key), row in changes.items():
            for index in table.indexes.values():
                old = table.get(key)
                if old and row and all(old[name] == row[name] for name in index.columns):
                    continue
                for each in filter(None, (old, row)):
                    span, cells = index.entry_of(each, whole_prefix), Cells.exclusive([EXISTS])
                    has_waited |= await self.server.locks.take(self, index, span, cells)
        return has_waited

    async def commit_timestamp(self):
        await asyncio.shield(self.committing)
        if not isinstance(self.ending, int):
            self._raise_ending()
        return self.ending

    async def _see(self, rows, spans, cells):
        """The time at which to read them, once they may be read."""
        server = self.server
        if self._is_repeatable_read:  # It reads one snapshot, with no locks.
            self._snapshot = self._snapshot or Snapshot(server, server.strong_timestamp())
            self._to_validate += [(rows, span, cells) for span in spans if cells.written]
            await server.make_readable(rows, self._snapshot.at)
            return self._snapshot.at
        for span in spans:
            await server.locks.take(self, rows, span, cells)
        self.check_is_open()
        return server.last_finished if self.ending else LATEST

    def _raise_ending(self):
        """A new one each time, since the client adds to it."""
        raise type(self.ending)(self.ending.message, details=self.ending.details)
