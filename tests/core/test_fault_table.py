"""The promise, one fault a row, on both drivers and both kinds of Spanner session."""

from dataclasses import dataclass, replace

import pytest
from google.api_core import exceptions as api

from spanner_retry import CommitOutcomeUnknown, RetriesExhausted, RetryPolicy

from .. import wire_faults as wire
from ..harness import MOVED_ONCE, SLACK, UNTOUCHED

RST = "Received RST_STREAM with error code 2"
INVALIDATED = "This transaction has been invalidated by a later transaction in the same session"
ROOMY = RetryPolicy(deadline=3, grace=0.5)  # No row needs it all, and an overrun would show.
TIGHT = RetryPolicy(deadline=0.7, grace=0.3)


@dataclass
class Case:
    inject: object
    attempts: int = 1
    raises: type | None = None
    applied: bool | None = None  # By default: unless it raises.
    policy: RetryPolicy | None = None
    blind: bool = False


def both(*injections):
    return lambda faults: [inject(faults) for inject in injections]


def out_of_time(inject, attempts=1, **more):
    return Case(inject, attempts, RetriesExhausted, policy=TIGHT, **more)


def unknown(inject, *, applied, policy=None):
    return Case(inject, 1, CommitOutcomeUnknown, applied, policy)


CASES = {
    **{
        f"abort at {at}": Case(lambda f, at=at: f.abort(at, times=2), attempts=3)
        for at in ("begin", "query", "read", "dml", "commit")
    },
    "abort at an explicit begin": Case(lambda f: f.abort("begin", times=2), 3, blind=True),
    "abort with RetryInfo": Case(lambda f: f.abort(retry_delay=0.01), 2),
    "abort in a batch status": Case(wire.abort_in_batch_status, 2),
    "abort mid-stream": Case(lambda f: wire.stream_row_by_row(f, wire.once_at(1, "ABORTED")), 2),
    "abort every time": Case(
        lambda f: f.abort(times=None), 3, RetriesExhausted, policy=replace(ROOMY, max_attempts=3)
    ),
    **{
        f"{code} at {at}": Case(lambda f, at=at, code=code: f.fail(code, at, times=2, message=RST))
        for at in ("query", "read", "dml", "commit")
        for code in ("UNAVAILABLE", "INTERNAL")
    },
    "INTERNAL at an explicit begin": Case(
        lambda f: f.fail("INTERNAL", "begin", message=RST), blind=True
    ),
    "UNAVAILABLE at checkout": Case(lambda f: f.fail("UNAVAILABLE", "session")),
    "RESOURCE_EXHAUSTED at dml": Case(lambda f: f.fail("RESOURCE_EXHAUSTED", "dml")),
    "RESOURCE_EXHAUSTED at commit": Case(lambda f: f.fail("RESOURCE_EXHAUSTED", "commit")),
    "RESOURCE_EXHAUSTED on a stream": Case(
        lambda f: f.fail("RESOURCE_EXHAUSTED", "read"), raises=api.ResourceExhausted
    ),
    "pushback on a stream": Case(lambda f: wire.push_back(f, "read", 0.01)),
    "endless pushback at commit": out_of_time(lambda f: wire.push_back(f, "commit", 0.01, None)),
    "a short outage": Case(lambda f: f.outage("dml", seconds=0.2)),
    "a stream breaks": Case(lambda f: wire.stream_row_by_row(f, wire.once_at(1, "UNAVAILABLE"))),
    "a DML reply is lost": Case(lambda f: wire.fail_after_effect(f, "dml", "UNAVAILABLE")),
    "a batch reply is lost": Case(
        lambda f: wire.fail_after_effect(f, "dml", "UNAVAILABLE", skip=1)
    ),
    **{
        f"connection dropped at {at}": Case(lambda f, at=at: f.drop_connection(at))
        for at in ("read", "dml", "commit")
    },
    **{
        f"session lost at {at}": Case(lambda f, at=at: wire.lose_session(f, at), attempts=2)
        for at in ("query", "dml", "commit")
    },
    **{
        f"{code} at {at}": Case(lambda f, at=at, code=code: f.fail(code, at), raises=error)
        for at in ("dml", "commit")
        for code, error in {
            "INVALID_ARGUMENT": api.InvalidArgument,
            "NOT_FOUND": api.NotFound,
            "ALREADY_EXISTS": api.AlreadyExists,
            "PERMISSION_DENIED": api.PermissionDenied,
            "FAILED_PRECONDITION": api.FailedPrecondition,
        }.items()
    },
    "permission denied at checkout": Case(
        lambda f: f.fail("PERMISSION_DENIED", "session"), 0, api.PermissionDenied
    ),
    "other INTERNAL at dml": Case(
        lambda f: f.fail("INTERNAL", "dml"), raises=api.InternalServerError
    ),
    "hang at checkout": out_of_time(lambda f: f.hang("session"), attempts=0),
    "outage at checkout": out_of_time(lambda f: f.outage("session"), attempts=0),
    **{f"hang at {at}": out_of_time(lambda f, at=at: f.hang(at)) for at in ("query", "dml")},
    **{f"outage at {at}": out_of_time(lambda f, at=at: f.outage(at)) for at in ("query", "dml")},
    "hang at an explicit begin": out_of_time(lambda f: f.hang("begin"), blind=True),
    "hang mid-stream": out_of_time(
        lambda f: wire.stream_row_by_row(f, lambda rpc, index: index == 1 and rpc.wait())
    ),
    "hang at dml and at rollback": out_of_time(
        both(lambda f: f.hang("dml"), lambda f: f.hang("rollback"))
    ),
    "the inline begin is invalidated": Case(
        lambda f: f.fail("CANCELLED", "begin", message=INVALIDATED), attempts=2
    ),
    "CANCELLED later on is no such case": Case(
        lambda f: f.fail("CANCELLED", "dml", message=INVALIDATED), raises=api.Cancelled
    ),
    "commit reply lost": Case(lambda f: f.lose_commit_reply()),
    "commit reply cut short": Case(
        lambda f: wire.fail_after_effect(f, "commit", "DEADLINE_EXCEEDED")
    ),
    "commit lost, then aborted": Case(
        both(
            lambda f: f.fail("UNAVAILABLE", "commit"),
            lambda f: f.abort("commit"),
        ),
        attempts=2,
    ),
    "commit answered within grace": Case(
        lambda f: f.hang("commit", seconds=1.2), policy=RetryPolicy(deadline=1, grace=1)
    ),
    "commit reply lost, then refused": unknown(
        both(lambda f: f.lose_commit_reply(), lambda f: f.fail("FAILED_PRECONDITION", "commit")),
        applied=True,
    ),
    "commit reply lost, then session lost": unknown(
        both(
            lambda f: f.lose_commit_reply(),
            lambda f: f.fail("NOT_FOUND", "commit", message="Session not found: s"),
        ),
        applied=True,
    ),
    "commit answers UNKNOWN": unknown(
        lambda f: wire.fail_after_effect(f, "commit", "UNKNOWN"), applied=True
    ),
    "commit answers INTERNAL": unknown(lambda f: f.fail("INTERNAL", "commit"), applied=False),
    "commit reply never comes": unknown(
        lambda f: wire.swallow_reply(f, "commit"), applied=True, policy=TIGHT
    ),
    "commit keeps asking for another": unknown(
        both(wire.ask_for_second_commit, wire.ask_for_second_commit), applied=False
    ),
    "commit never arrives": unknown(lambda f: f.hang("commit"), applied=False, policy=TIGHT),
    "outage at commit": unknown(lambda f: f.outage("commit"), applied=False, policy=TIGHT),
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_ends_as_promised(name, bank, sessions):
    case = CASES[name]
    policy = case.policy or ROOMY
    callback = bank.blind_transfer if case.blind else bank.transfer
    case.inject(bank.faults)

    if case.raises is None:
        assert bank.run(callback, policy=policy) == "moved"
        assert bank.receipts == [case.attempts]
    else:
        with pytest.raises(case.raises) as caught:
            bank.run(callback, policy=policy)
        assert caught.type is case.raises
        assert bank.receipts == []

    applied = case.raises is None if case.applied is None else case.applied
    assert bank.balances() == (MOVED_ONCE if applied else UNTOUCHED)
    assert bank.attempts == list(range(1, case.attempts + 1))
    assert bank.elapsed < policy.deadline + policy.grace + SLACK
