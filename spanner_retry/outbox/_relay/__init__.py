"""The relay, which delivers the messages that their calls did not.

It is one loop. `state.py` is all that a running relay knows, and `deciding.py` is its next step, as
a pure function of that and the time. `run.py` takes the step, and tells the state what came of it.

Most steps are a poll or a write. A poll reads the next page of the index into the backlog
(`polling.py`). A write is one transaction, which records the deliveries that have ended, renews the
leases of those that run, and claims more from the backlog (`planning.py`). Workers run the hooks
meanwhile, and wake the loop as each one ends.
"""
