"""A connection of the client's DB-API driver, whose statements run in one attempt.

Both ORMs sit on that driver. Import this module only once one of them is in use.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.api_core.exceptions import GoogleAPICallError
from google.cloud.spanner_dbapi.connection import Connection
from google.cloud.spanner_dbapi.cursor import Cursor
from google.cloud.spanner_dbapi.exceptions import Error

from ..state import sql
from ..state.attempt import Attempt, cannot_write
from .classes import isolation, require_names

_ENDINGS = "commit", "rollback", "close"
_DO_NOTHING = type(None)


class AttemptConnection(Connection):  # type: ignore[misc]
    """A connection whose statements run in one attempt. It never ends the transaction."""

    runs_in_an_attempt = True  # The guard lets DML through on a connection with this attribute.
    inside_transaction = False  # A pool reads this, and must find nothing to roll back.
    read_only = False  # This replaces the driver's property, so that a pool can assign to it.

    def __init__(self, model: Any, attempt: Attempt, txn: Any, fixed: frozenset[str]) -> None:
        """Copy the settings of the plain connection `model`, unless the call has `fixed` them."""
        require_names("DB-API Connection", model)
        super().__init__(model.instance, model.database, **model._connection_variables)
        for name in "timeout", "request_priority", "read_only":
            setattr(self, name, getattr(model, name, None))
        self.wrote_a_commit_timestamp = False
        self.failure: Exception | None = None  # The latest error of a statement.
        self.attempt = attempt
        self._txn = txn
        self._fixed = fixed
        self._refuses_writes = attempt.is_read_only
        self._transaction_helper: Any = _NoReplay()

    @property
    def autocommit(self) -> bool:
        return False

    @autocommit.setter
    def autocommit(self, _: bool) -> None:
        pass  # An engine may default to autocommit, but a call is always a transaction.

    def cursor(self) -> "_Cursor":
        return _Cursor(self)

    def transaction_checkout(self) -> "_DriverTransaction":
        """Give the driver the attempt's transaction.

        `_transaction` stays `None`, or the driver would resend a failed first statement.
        """
        self.apply_settings()
        return _DriverTransaction(self._txn)

    def apply_settings(self) -> None:
        """Give the transaction the connection's isolation level and tag."""
        if self.attempt.is_read_only:
            return
        txn, is_begun = self._txn, self.attempt.transaction_id is not None
        level = None if "isolation_level" in self._fixed else self.isolation_level
        if not is_begun:
            txn.isolation_level = level or txn.isolation_level
            txn.transaction_tag = txn.transaction_tag or self.transaction_tag
        elif level and level != txn.isolation_level:
            wanted = isolation(level, self.database)
            begun = isolation(txn.isolation_level, self.database)
            if wanted != begun:
                raise self.attempt.misuse(
                    f"The connection asks for {wanted}, and its transaction has begun as {begun}",
                    "Pass isolation_level to the outermost call",
                )

    def check_statement(self, text: str) -> None:
        """Refuse a statement that cannot be a part of the call, and note whether it writes."""
        attempt = self.attempt
        attempt.check_may_run_statement()
        if self.read_only and not attempt.is_read_only:
            raise attempt.misuse(
                "The connection is read-only, and a call is a read-write transaction",
                "Run it with read_with_retry, or with read_only=True on the decorator",
            )
        self.read_only = False  # Otherwise the driver would take a snapshot of its own.
        if attempt.is_read_only and self.staleness:
            raise attempt.misuse(
                "The connection has a staleness of its own, and the call has chosen its moment",
                "Pass exact_staleness or read_timestamp to the call instead",
            )
        if self._refuses_writes and sql.is_dml(text):
            raise cannot_write(attempt, "sent DML")
        match sql.first_word(text):
            case "commit" | "end" | "rollback" | "begin" as word:
                raise self.ended_by_hand(f"sent a SQL {word.upper()}")
            case "savepoint" | "release":
                raise self.no_savepoints()
            case "create" | "alter" | "drop" | "grant" | "revoke" | "rename" | "analyze":
                raise attempt.misuse(
                    "The callback sent DDL, which cannot be part of a transaction",
                    "Change the schema outside the call",
                )
        if sql.may_write(text):
            attempt.wrote()
        self.wrote_a_commit_timestamp |= "pending_commit_timestamp" in text.lower()

    @contextmanager
    def refusing_writes(self) -> Iterator[None]:
        """Refuse DML during a block, for a read-only function that has joined the attempt."""
        before = self._refuses_writes
        try:
            self._refuses_writes = True
            yield
        finally:
            self._refuses_writes = before

    def check_complete(self) -> None:
        """Fail the attempt if a batch of DML was started and never sent."""
        if self._batch_mode.name != "NONE":
            raise self.attempt.misuse("A batch of DML was started and never sent", "RUN BATCH")

    def ended_by_hand(self, how: str) -> Exception:
        """Fail the attempt for beginning or ending its own transaction, and return the error."""
        return self.attempt.misuse(
            f"The callback {how}, but the call begins and ends its transaction",
            "Return to commit, or raise to roll back",
        )

    def no_savepoints(self) -> Exception:
        """Fail the attempt for asking for a savepoint, and return the error."""
        return self.attempt.misuse(
            "The callback asked for a savepoint, and Spanner has none",
            "Check with a query first, or let the error end the transaction",
        )

    def was_rolled_back(self, cause: BaseException | None = None) -> None:
        """Record that the callback rolled back, after which it may raise but not return."""
        self.attempt.forbid_commit(
            "The transaction was rolled back, or marked for that, and the callback went on",
            "Raise an exception to roll back, and do not catch one that broke the transaction",
            cause,
        )

    def ignore_endings(self) -> None:
        """Ignore commit, rollback and close, while a pool hands out or takes the connection.

        A pool swallows any error meanwhile, even an interruption, so no Python code may run there.
        """
        self.__dict__.update(dict.fromkeys(_ENDINGS, _DO_NOTHING))

    def watch_endings(self) -> None:
        """Undo `ignore_endings`."""
        for name in _ENDINGS:
            self.__dict__.pop(name, None)

    def begin(self, isolation_level: object = None) -> None:
        raise self.ended_by_hand("began a transaction")

    def commit(self) -> None:
        raise self.ended_by_hand("called commit()")

    def rollback(self) -> None:
        self.was_rolled_back()

    def close(self) -> None:
        self.was_rolled_back()


def has_begun(connection: Any) -> bool:
    """Return whether a plain connection is in a transaction that Spanner knows of."""
    return bool(connection._spanner_transaction_started)


def has_written(connection: Any) -> bool:
    """Return whether a plain connection's open transaction has run more than queries."""
    statements = connection._transaction_helper._statement_result_details_list
    return any(sql.may_write(each.sql) for each in statements if hasattr(each, "sql"))


def open_transaction(connection: Any) -> Any:
    """Begin a plain connection's transaction and return it, or `None` in autocommit mode."""
    txn = connection.transaction_checkout()
    if txn is not None and txn._transaction_id is None:
        txn.begin()
    return txn


def batch_failed(attempt: Attempt, cause: BaseException) -> None:
    """Record that an `executemany` failed, after which the callback may raise but not return."""
    attempt.forbid_commit(
        "An executemany() failed, which leaves its earlier statements in place, and the callback "
        "went on",
        "Let its error end the transaction",
        cause,
    )


class _Cursor(Cursor):  # type: ignore[misc]
    """A cursor that has its connection check each statement and remember each error."""

    def execute(self, sql: str, args: Any = None) -> None:
        self.connection.check_statement(sql)
        with _noting_errors(self.connection):
            super().execute(sql, args)

    def executemany(self, operation: str, seq_of_params: Any) -> None:
        self.connection.check_statement(operation)
        try:
            with _noting_errors(self.connection):
                super().executemany(operation, seq_of_params)
        except Exception as error:
            batch_failed(self.connection.attempt, error)
            raise


@contextmanager
def _noting_errors(connection: AttemptConnection) -> Iterator[None]:
    """Store a statement's error on the connection, and give the error Spanner's message."""
    try:
        yield
    except Exception as error:
        connection.failure = error
        if isinstance(error, Error) and isinstance(error.__cause__, GoogleAPICallError):
            error.args = (error.__cause__.message,)  # The driver's own message is just `[]`.
        raise


class _DriverTransaction:
    """What the driver sees of the attempt's transaction."""

    _transaction_id = b"begun"  # Without an id, the driver resends a first batch after any error.

    def __init__(self, txn: Any) -> None:
        self.execute_sql = txn.execute_sql
        self.batch_update = txn.batch_update


class _NoReplay:
    """Replaces the driver's helper that replays statements after an abort, and replays none."""

    def retry_transaction(self, *_: object, **__: object) -> None:
        raise  # The driver calls this while it handles an abort.

    def add_fetch_statement_for_retry(
        self, cursor: Any, _rows: object, error: Exception | None, _is_fetch_all: bool
    ) -> None:
        """Raise the error of a fetch.

        Older drivers report a failed fetch only here, and return the rows so far as if whole.
        """
        if error is not None:
            cursor.connection.failure = error
            raise error

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None
