"""The adapter: all that knows the private names and the habits of google-cloud-spanner.

The client is imported on first use, so that importing this package stays cheap.
"""

from . import cells, own_rows
from .classes import (
    database_behind,
    forbid_plain_transactions,
    in_plain_transaction,
    is_patched,
    is_result_set,
    isolation,
    skip_region_lookup,
    supported_version,
)
from .observability import Observability, tracer_provider
from .pool import Pool
from .sender import Rpc, Sender, Watcher
from .tracker import Listener
from .transaction import OPTIONS, Snapshot, Transaction, refusals_to_write

__all__ = [
    "OPTIONS",
    "Listener",
    "Observability",
    "Pool",
    "Rpc",
    "Sender",
    "Snapshot",
    "Transaction",
    "Watcher",
    "cells",
    "database_behind",
    "forbid_plain_transactions",
    "in_plain_transaction",
    "is_patched",
    "is_result_set",
    "isolation",
    "own_rows",
    "refusals_to_write",
    "skip_region_lookup",
    "supported_version",
    "tracer_provider",
]
