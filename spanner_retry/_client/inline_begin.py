"""The options with which a first statement begins its transaction.

The client builds them anew each time, at a twentieth of a short transaction's cost, unless the
transaction has an id. So we lend it a placeholder id, and put the options in that id's place before
the request is sent.
"""

import functools
from typing import Any

PLACEHOLDER = b"spanner_retry: not begun"


class InlineBegin:
    """Serves an attempt that has no predecessor, whose id would be a part of the options."""

    def __init__(self, txn: Any) -> None:
        self._txn = txn

    def lend_id(self) -> None:
        if self._txn._transaction_id is None:
            self._txn._transaction_id = PLACEHOLDER

    def take_back(self, transaction_id: bytes | None) -> None:
        """Give the client the real id, or none."""
        if self._txn._transaction_id == PLACEHOLDER:
            self._txn._transaction_id = transaction_id

    def put_options_in(self, selector: Any) -> None:
        txn = self._txn
        defaults = txn._session._database.default_transaction_options
        if (default := defaults.default_read_write_transaction_options) is not None:
            selector.begin.CopyFrom(type(default).pb(default))
        own = txn.isolation_level, txn.read_lock_mode, txn.exclude_txn_from_change_streams
        selector.begin.MergeFrom(_options(*own))


@functools.lru_cache(maxsize=64, typed=True)
def _options(isolation_level: Any, read_lock_mode: Any, exclude: Any) -> Any:
    from google.cloud.spanner_v1 import TransactionOptions

    options = TransactionOptions(
        read_write=TransactionOptions.ReadWrite(read_lock_mode=read_lock_mode),
        isolation_level=isolation_level,
        exclude_txn_from_change_streams=exclude,
    )
    return TransactionOptions.pb(options)
