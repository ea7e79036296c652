"""Stopping side effects inside a callback.

A callback may run several times, and so would an email or a charge in it. `targets.py` lists the
functions through which such effects leave the process, and wraps them before the first guarded
callback. A wrapper costs almost nothing outside a callback. Inside one, `watch.py` stops the call
or warns of it, unless `stack.py` finds that it was made by code whose I/O is harmless, such as the
Spanner client or a log handler.

Audit hooks would need no wrappers, but they slow the whole process for good, and miss a request on
a connection that is already open.
"""

from .stack import Stack, boundary, is_started_by_the_client
from .targets import OTHER_TRANSACTION, add, install
from .watch import LetThrough, Unwatched, Watch, allow_side_effects, check, side_effect, watched
