"""What this package needs of Python itself. Nothing here knows about Spanner.

Two ideas here run through all the rest. Every rule is a coroutine that is written once, and a
*driver* supplies the way to wait, so that the same code runs with or without an event loop
(`drivers.py`). And the host program may raise into a call at any line, so an `except` clause first
asks whether it has caught such an *interruption* (`interruptions.py`).

The rest are helpers. `callables.py` and `objects.py` inspect the user's functions and objects,
`wrappers.py` stands in front of a function, and `patches.py` keeps other packages' functions
wrapped. `checks.py` validates settings, and `fork.py` resets locks and caches in a forked process.
"""
