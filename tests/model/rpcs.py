"""Spanner's RPCs, on the protocol buffers themselves."""

import asyncio
import itertools

from google.api_core import exceptions as api
from google.cloud.spanner_v1 import types
from google.protobuf.empty_pb2 import Empty
from google.rpc.error_details_pb2 import ResourceInfo

from . import mutations, statements
from .storage import to_wire
from .transactions import ReadWrite, Snapshot

_TYPES = {"integer": types.TypeCode.INT64, "text": types.TypeCode.STRING}
_EXCLUSIVE = types.ReadRequest.LockHint.LOCK_HINT_EXCLUSIVE
_REPEATABLE_READ = types.TransactionOptions.IsolationLevel.REPEATABLE_READ
_SESSION = "type.googleapis.com/google.spanner.v1.Session"


class Session:
    def __init__(self, is_multiplexed):
        self.is_multiplexed = is_multiplexed
        self.transactions = {}
        self.latest = None


class Rpcs:
    """Each method takes a request and the process that sent it."""

    def __init__(self, server):
        self._server, self._chance = server, server.world.chance
        self._sessions, self._numbers = {}, itertools.count(1)

    async def create_session(self, request, sender):
        name = f"{request.database}/sessions/{next(self._numbers)}"
        self._sessions[name] = Session(request.session.multiplexed)
        return types.Session.pb()(name=name, multiplexed=request.session.multiplexed)

    async def get_session(self, request, sender):
        self._session(request.name)
        return types.Session.pb()(name=request.name)

    async def delete_session(self, request, sender):
        self._lose(request.name)
        return Empty()

    async def begin_transaction(self, request, sender):
        session, reply = self._session(request.session), types.Transaction.pb()()
        txn = self._begin(session, request.options, reply)
        if request.HasField("mutation_key"):  # `BeginTransactionRequest`
            self._give_token(session, txn, reply)
        return reply

    async def read(self, request, sender):
        async def rows_of(txn):
            self._server.check_access(sender, "read", request.table)
            rows = table = self._server.table(request.table)
            if request.index and (rows := table.indexes.get(request.index)) is None:
                raise api.NotFound(f"Index not found on table {table.name}: {request.index}")
            columns = [rows.column(name) for name in request.columns]
            spans, exclusive = rows.spans(request.key_set), request.lock_hint == _EXCLUSIVE
            found = await txn.read(rows, spans, request.columns, request.limit, exclusive)
            return columns, [[row[name] for name in request.columns] for row in found], None

        return await self._result(request, rows_of)

    async def execute_sql(self, request, sender):
        async def rows_of(txn):
            if not request.sql.startswith(("UPDATE", "INSERT")):
                return await statements.run(self._server, txn, request.sql, request.params)
            if request.seqno not in txn.replies:  # It is applied once: `ExecuteSqlRequest.seqno`.
                running = statements.run(self._server, txn, request.sql, request.params)
                txn.replies[request.seqno] = asyncio.ensure_future(running)
            reply = await asyncio.shield(txn.replies[request.seqno])
            txn.had_last_statement = request.last_statement
            return reply

        return await self._result(request, rows_of)

    async def commit(self, request, sender):
        server, session = self._server, self._session(request.session)
        reply = types.CommitResponse.pb()()
        for mutation in request.mutations:
            kind = mutation.WhichOneof("operation")
            server.check_access(sender, kind, getattr(mutation, kind).table)
        if is_single_use := request.HasField("single_use_transaction"):
            txn = server.begin()  # A resend of this is applied again: `CommitRequest`.
        else:
            txn = self._transaction(session, request.transaction_id)
        if txn.committing is None:
            # The client leaves the mutations out when it is asked to commit again.
            if txn.writes is None and txn.ending is None:
                self._accept_writes(txn, request)
            if session.is_multiplexed and not is_single_use and txn.ending is None:
                self._check_token(txn, request)
                if self._chance(server.settings.deferred_commits):  # `CommitResponse`
                    self._give_token(session, txn, reply)
                    return reply
            txn.committing, txn.requests = asyncio.ensure_future(txn.commit(sender)), 1
        elif isinstance(txn.ending, int) and self._chance(server.settings.forgotten_commits):
            txn.check_is_open()  # The emulator has been seen to answer a resend this way.
        reply.commit_timestamp.FromMicroseconds(await txn.commit_timestamp())
        return reply

    async def rollback(self, request, sender):
        """It is OK even if the transaction is unknown, so it proves nothing: `Spanner.Rollback`."""
        txn = self._session(request.session).transactions.get(request.transaction_id)
        if txn is not None and isinstance(txn.ending, int):
            txn.check_is_open()
        if txn is not None and txn.can_lock:
            txn.end(api.FailedPrecondition("The transaction has been rolled back."))
        return Empty()

    def _session(self, name):
        if self._chance(self._server.settings.lost_sessions):
            self._lose(name)
        if name not in self._sessions:
            details = [ResourceInfo(resource_type=_SESSION, resource_name=name)]
            raise api.NotFound(f"Session not found: {name}", details=details)
        return self._sessions[name]

    def _lose(self, name):
        for txn in self._sessions.pop(name, Session(False)).transactions.values():
            if isinstance(txn, ReadWrite):
                txn.abort("Its session was deleted.")

    def _transaction(self, session, id_):
        if id_ not in session.transactions:
            raise api.Aborted("Transaction not found")
        return session.transactions[id_]

    def _begin(self, session, options, reply):
        """Fills in `reply`, which is a `Transaction`."""
        server = self._server
        if options.HasField("read_only"):
            txn = Snapshot(server, server.strong_timestamp())
            reply.read_timestamp.FromMicroseconds(txn.at)
            return txn
        named = options.read_write.multiplexed_session_previous_transaction_id
        predecessor = session.transactions.get(named)
        # Any other session has one transaction at a time: "Sessions".
        if (latest := session.latest) is not None and not session.is_multiplexed:
            predecessor = latest if isinstance(latest.ending, api.Aborted) else None
            if latest.can_lock:
                latest.end(api.FailedPrecondition("It was invalidated by a later transaction."))
        txn = server.begin(predecessor, options.isolation_level == _REPEATABLE_READ)
        session.latest = session.transactions[txn.id] = txn
        reply.id = txn.id
        return txn

    async def _result(self, request, rows_of):
        session, selector = self._session(request.session), request.transaction
        reply = types.ResultSet.pb()()
        if selector.id:
            txn = self._transaction(session, selector.id)
        else:
            options = getattr(selector, selector.WhichOneof("selector"))
            txn = self._begin(session, options, reply.metadata.transaction)
        if isinstance(txn, Snapshot):
            columns, rows, count = await rows_of(txn)
        else:
            columns, rows, count = await self._statement(txn, request, rows_of)
            self._give_token(session, txn, reply)
        for column in columns:
            field = reply.metadata.row_type.fields.add(name=column.name)
            field.type_.code = _TYPES.get(column.type, types.TypeCode.TIMESTAMP)
        for row in rows:
            reply.rows.add().extend(map(to_wire, columns, row))
        if count is not None:
            reply.stats.row_count_exact = count
        return reply

    async def _statement(self, txn, request, rows_of):
        txn.check_is_open()
        # `ExecuteSqlRequest.last_statement`
        if txn.had_last_statement and getattr(request, "seqno", None) not in txn.replies:
            raise api.InvalidArgument("A statement came after the last_statement.")
        txn.requests += 1
        try:
            return await rows_of(txn)
        except api.GoogleAPICallError:
            if not request.transaction.id:  # No one will ever learn its id.
                txn.abort("Its first statement failed.")
            raise
        finally:
            txn.requests, txn.idle_since = txn.requests - 1, self._server.world.now

    def _accept_writes(self, txn, request):
        try:
            # The client's documentation of `Transaction.execute_update`.
            if txn.had_last_statement and request.mutations:
                raise api.InvalidArgument("Mutations came after the last_statement.")
            txn.writes = mutations.parse(request.mutations, self._server.table)
        except api.GoogleAPICallError as error:
            txn.end(error)
            raise

    # A Commit on a multiplexed session needs the newest token: `CommitRequest.precommit_token`.

    def _give_token(self, session, txn, reply):
        if session.is_multiplexed:
            txn.tokens_given += 1
            reply.precommit_token.seq_num = txn.tokens_given
            reply.precommit_token.precommit_token = txn.id

    def _check_token(self, txn, request):
        token = request.precommit_token
        if token.precommit_token != txn.id:
            raise api.FailedPrecondition("The Commit has no precommit token of its transaction.")
        if token.seq_num < txn.tokens_given:  # The protos do not say what comes of an older one.
            txn.abort("Its precommit token was not the newest.")
