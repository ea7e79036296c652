"""Faults too exotic for the public kit. The other tests reach into the proxy only through here."""

from google.cloud.spanner_v1 import types
from google.protobuf.any_pb2 import Any
from google.rpc import code_pb2, error_details_pb2, status_pb2


def inject(faults, at, action, **options):
    """Have `action(rpc)` answer an RPC at that place. It takes `times`, and `when(rpc)`."""
    faults._inject(at, action, **options)


def rpcs_seen(faults):
    return list(faults._log)


def forget_rpcs(faults):
    faults._log.clear()


def forget_faults(faults):
    faults._faults.clear()


def is_yet_to_fire(faults):
    return any(not each.cleared and not each.fired for each in faults._faults)


def cut_connections(faults):
    faults._bridge.cut()


def status(message, retry_delay):
    advice, detail = error_details_pb2.RetryInfo(), Any()
    advice.retry_delay.FromMilliseconds(round(retry_delay * 1000))
    detail.Pack(advice)
    return status_pb2.Status(code=code_pb2.ABORTED, message=message, details=[detail])


def abort_with_details(faults, retry_delay, message="Transaction was aborted."):
    """RetryInfo in the status details, and not in its own trailer."""

    def action(rpc):
        rpc.roll_back()
        details = status(message, retry_delay).SerializeToString()
        rpc._context.set_trailing_metadata([("grpc-status-details-bin", details)])
        rpc.fail("ABORTED", message)

    inject(faults, "commit", action)


def abort_in_batch_status(faults, retry_delay=0):
    def action(rpc):
        rpc.roll_back()
        reply = types.ExecuteBatchDmlResponse(status=status("Aborted", retry_delay))
        yield types.ExecuteBatchDmlResponse.serialize(reply)

    inject(faults, "dml", action, when=lambda rpc: rpc.method == "ExecuteBatchDml")


def fail_after_effect(faults, at, code, message="Injected", skip=0):
    """The emulator carries out the request, and the client gets an error."""
    seen = []

    def action(rpc):
        list(rpc.forward())
        rpc.fail(code, message)

    inject(faults, at, action, when=lambda rpc: seen.append(rpc) or len(seen) > skip)


def swallow_reply(faults, at):
    """The emulator carries out the request, and the client hears nothing."""

    def action(rpc):
        list(rpc.forward())
        rpc.wait()
        return ()

    inject(faults, at, action)


def push_back(faults, at, retry_delay, times=1):
    inject(faults, at, lambda rpc: rpc.fail("RESOURCE_EXHAUSTED", "Busy", retry_delay), times=times)


def lose_session(faults, at):
    """The first session used at `at` is gone for good."""
    lost = []

    def is_lost(rpc):
        session = getattr(rpc.request, "session", None) or getattr(rpc.request, "name", None)
        if not lost and at in rpc.kinds:
            lost.append(session)
        return isinstance(session, str) and session in lost

    def action(rpc):
        rpc.roll_back()
        rpc.fail("NOT_FOUND", f"Session not found: {lost[0]}")

    inject(faults, "any", action, times=None, when=is_lost)


def ask_for_second_commit(faults):
    """The precommit-token protocol of multiplexed sessions: the first Commit does not commit."""

    def refuse(rpc):
        reply = types.CommitResponse(precommit_token={"precommit_token": b"t", "seq_num": 9})
        yield types.CommitResponse.serialize(reply)

    inject(faults, "commit", refuse)


def stream_row_by_row(faults, interrupt, *, tokens=True, at="query"):
    """Send one value a chunk, with the resume tokens that the emulator lacks.

    `interrupt(rpc, index)` is called before each chunk, and after the last.
    """

    def action(rpc):
        start = int(rpc.request.resume_token or 0)
        request = type(rpc.request)(rpc.request, resume_token=b"")
        parts = [types.PartialResultSet.pb().FromString(part) for part in rpc.forward(request)]
        rpc.transaction_id = rpc.transaction_id or parts[0].metadata.transaction.id
        values = [value for part in parts for value in part.values]
        for index in range(start, len(values)):
            interrupt(rpc, index)
            chunk = types.PartialResultSet.pb()(values=[values[index]])
            if index == start:
                chunk.metadata.CopyFrom(parts[0].metadata)
            if tokens:
                chunk.resume_token = str(index + 1).encode()
            yield chunk.SerializeToString()
        interrupt(rpc, len(values))

    inject(faults, at, action, times=None, when=lambda rpc: "Streaming" in rpc.method)


def once_at(position, code):
    """An `interrupt` for `stream_row_by_row`."""
    pending = [True]

    def interrupt(rpc, index):
        if index == position and pending and pending.pop():
            if code == "ABORTED":
                rpc.roll_back()
            rpc.fail(code)

    return interrupt


def add_precommit_tokens(faults):
    """Put tokens on the replies that Spanner puts them on. Returns the list of those issued."""
    issued = []
    kinds = {
        "BeginTransaction": types.Transaction,
        "ExecuteSql": types.ResultSet,
        "ExecuteBatchDml": types.ExecuteBatchDmlResponse,
        "ExecuteStreamingSql": types.PartialResultSet,
        "StreamingRead": types.PartialResultSet,
    }

    def action(rpc):
        replies = [kinds[rpc.method].pb().FromString(reply) for reply in rpc.forward()]
        if "Streaming" in rpc.method:  # So that the newest comes after the rows.
            replies[-1].resume_token = b"rows"
            replies.append(types.PartialResultSet.pb()())
        for reply in replies:
            if rpc.method != "BeginTransaction" or "mutation_key" in rpc.request:
                issued.append(len(issued) + 1)
                reply.precommit_token.seq_num = issued[-1]
                reply.precommit_token.precommit_token = b"token %d" % issued[-1]
            yield reply.SerializeToString()

    inject(faults, "any", action, times=None, when=lambda rpc: rpc.method in kinds)
    return issued
