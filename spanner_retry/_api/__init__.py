"""The entry points, which put a call together.

`run.py` and `decorator.py` separate our options from the user's arguments, have `databases.py` find
the database, and choose the features that the call needs. Each feature is a participant, which they
hand to a `Call`. They then run that call on the caller's thread or task, and return or raise its
outcome. No rule lives here.
"""
