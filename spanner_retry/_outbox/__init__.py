"""Durable hooks: storing a message with its commit, and delivering it at least once.

`after_commit` of a `@durable` function adds a row to the attempt's Commit (`queueing.py`). Whoever
then runs the hook first *leases* the row, by writing its own name and a time there, and renews that
while the hook runs (`holder.py`). It deletes the row once the hook has succeeded (`delivery.py`).
If it dies, the lease runs out and another takes over, so a message can be delivered twice but never
lost.

The call itself is the first holder, unless the hook opts out (`inline.py`). Any other message is
left to a relay, which finds it by polling an index (`relay/`). `ordering.py` holds a message back
until those before it with the same key have finished.
"""
