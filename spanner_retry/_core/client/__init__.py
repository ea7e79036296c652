"""The adapter: all that knows the private names and the habits of google-cloud-spanner.

A callback gets the client's own `Transaction`, so all of its methods work as ever. But that object
is built on a copy of the session whose `spanner_api` is our stub. Each request therefore passes our
code, which gives it a deadline, resends it if that is safe, and records any failure where the
callback cannot swallow it. The shared `Database` keeps its own stub. We change only its
thread-local flag for a running transaction, and the sessions that it holds.

`transaction.py` builds that object, `stub.py` receives its requests and sends the Commit, and
`statements.py` follows each statement over all of its sends. `sessions.py` gets the session in
time, `sender.py` sends a request once, and `own_rows.py` has the requests for our own tables.
`mutations.py` buffers rows quickly.
`classes.py` checks the client's private names, and `dbapi.py` runs its DB-API driver in an attempt.
The client is imported on first use, so that importing this package stays cheap.
"""

from . import own_rows
from .classes import Observability, database_behind, is_result_set, isolation, tracer_provider
from .sender import Rpc, Sender
from .statements import Listener
from .transaction import OPTIONS, BaseTransaction, Snapshot, Transaction, refusals_to_write
