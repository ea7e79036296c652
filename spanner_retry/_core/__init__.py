"""One call: its deadline, its session, its attempts and its hooks.

`call.py` is the loop. It takes a session, runs the callback as an attempt, commits, and asks the
attempt's record what came of that. It then sleeps and goes round again, or winds up and runs the
hooks. While the callback runs, a context variable holds its `AttemptContext`. That is how
`after_commit`, a function that joins, and a thread that the callback starts all find their attempt.

The loop knows no feature. Keys, messages, the ORMs and the queues each take part as a
`Participant`, which is told of every step and keeps its own state.
"""
