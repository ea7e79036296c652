"""Running a call through SQLAlchemy. Nothing here is imported until the program imports SQLAlchemy.

binding.py     gives each attempt a new `Connection` or `Session`, and watches the other sessions
mapped.py      copies one mapped object with its unsaved changes, and puts it back
notes.py       tells `_rerun` how to copy mapped objects and rows that a callback is given
guard.py       stops writes through an engine for another database
deliveries.py  gives each delivery of a durable hook a session of its own
"""
