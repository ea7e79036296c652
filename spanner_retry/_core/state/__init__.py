"""What a call knows, and every decision that follows from that. There is no I/O here.

The edges report each event to an `Attempt`: a reply, an error, the end of the callback.
`outcome.py` reads that record and says how the call has ended, and `schedule.py` says whether there
is time for another try. Since the clock and the randomness are passed in, each rule can be tested
by itself, and is the same for threads and for asyncio.
"""
