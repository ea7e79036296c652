"""One call: its deadline, its session, its attempts and its hooks.

`call.py` is the loop. It takes a session, runs the callback as an attempt, commits, and reads the
outcome from the attempt's record. It then sleeps and goes round again, or winds up and runs the
hooks. While the callback runs, a context variable holds its `AttemptContext`. That is how
`after_commit`, a function that joins, and a thread that the callback starts all find their attempt.

The loop knows no feature. Keys, messages, the ORMs and the queues each take part as a
`Participant`, which is told of every step and keeps its own state.

To check that a call commits at most once and says so truthfully, read these in order:

    state/commit_state.py   where a Commit stands, and when "not committed" may be said
    state/attempt.py        the record of one attempt, and which failure outranks which
    state/outcome.py        how that record becomes a result or an error
    call.py                 the loop
    client/stub.py          how a Commit is sent and resent

The other parts are:

    hooks.py                `after_commit` and `after_rollback`
    children.py             the threads and tasks that a callback starts
    context.py              which attempt the running code belongs to
    participant.py          the steps at which a feature can take part
    options.py              the options of one call
    deadlines.py            a deadline that several calls share
    overrides.py            what a test may replace
    guard/                  stopping side effects
    telemetry/              spans, metrics and logs
    runtime/                threads and asyncio, interruptions, and patching

Some words have one meaning throughout. The *callback* is the user's function. An *attempt* is one
run of the callback, with its Commit, and a *call* is all the attempts together. A *retry* or a
*rerun* is a new attempt, whereas a *resend* repeats one request within an attempt. A Commit is
*open* while it may have been applied and we do not know. An *interruption* is an exception that the
host program raises into a call, such as Ctrl-C, a cancellation or a job runner's time limit.
"""
