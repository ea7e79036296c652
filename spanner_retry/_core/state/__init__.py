"""What a call knows, and every decision that follows from that. There is no I/O here.

The code that does I/O reports each event to an `Attempt`: a reply, an error, the callback's end.
`outcome.py` reads that record and says how the call has ended, and `schedule.py` says whether there
is time for another try. Since the clock and the randomness are passed in, each rule can be tested
by itself, and is the same for threads and for asyncio.

`commit_state.py` has every transition of a Commit. `failures.py` says what an error from Spanner
means, and `sql.py` whether a statement writes.
"""
