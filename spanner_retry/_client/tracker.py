"""Catching statements that a callback wrote but that never reached the server.

The client sends a query only when it is iterated, and an async statement only when it is
awaited. Committing without them would commit half of what the callback meant.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from .._rules import failures, sql
from .._rules.attempt import Attempt, cannot_write
from .._runtime.drivers import Driver
from .._runtime.interruptions import is_interruption, raise_if_interruption
from .._runtime.references import within_reach
from .cells import COMPARING
from .classes import is_result_set
from .stub import TransactionStub

# Each statement method, and the parameter that names its stream if it returns one.
_STATEMENTS = {
    "execute_sql": "sql",
    "read": "table",
    "execute_update": None,
    "batch_update": None,
    "begin": None,
}
_MUTATIONS = "insert", "update", "insert_or_update", "replace", "delete"


class Listener(Protocol):
    """Is told what the callback asks of its transaction."""

    def buffered(self, mutation: Any) -> None: ...

    def read(self, text: str, columns: Sequence[str] | None) -> None:
        """`text` is a table if there are `columns`, and otherwise a query."""

    async def sending_dml(self, text: str, params: Mapping[str, Any]) -> None: ...


class StatementTracker:
    """Shadows the methods of one of the client's transactions, until `detach`."""

    def __init__(
        self,
        txn: Any,
        attempt: Attempt,
        driver: Driver,
        stub: TransactionStub,
        on_write: Callable[[], None],
    ) -> None:
        self._txn = txn
        self._attempt = attempt
        self._driver = driver
        self._stub = stub
        self._on_write = on_write
        self._listener: Listener | None = None
        self._reads: list[tuple[str, Sequence[str] | None]] = []  # Until there is a listener.
        self._unfinished: set[object] = set()
        self._streams: list[tuple[str, bool, weakref.ref[Any]]] = []
        shadows = vars(txn)
        for name, parameter in _STATEMENTS.items():
            shadows[name] = functools.partial(self._call, name, getattr(txn, name), parameter)
        for name in "commit", "rollback":
            shadows[name] = functools.partial(self._refuse, name)
        for name in () if attempt.is_read_only else _MUTATIONS:
            shadows[name] = functools.partial(self._buffer, getattr(txn, name))

    def follow(self, listener: Listener) -> None:
        """Tell `listener` of the reads and the mutations so far, and of all that is to come."""
        if not self._attempt.is_read_only:
            self._listener = listener
            for text, columns in self._reads:
                listener.read(text, columns)
            for mutation in self._txn._mutations:
                listener.buffered(mutation)

    def detach(self) -> None:
        self._txn._read_request_count = 0  # A query that was never sent must not bar a Begin.
        self._listener = None
        mutations = () if self._attempt.is_read_only else _MUTATIONS
        for name in *_STATEMENTS, *mutations, "commit", "rollback":
            vars(self._txn).pop(name, None)

    async def check_complete(self, objects_outliving_callback: Iterable[object]) -> None:
        """Raise unless all that the callback asked for has been done."""
        attempt, stub = self._attempt, self._stub
        streams = list(stub.streams.values())
        attempt.raise_if_cannot_commit()
        if self._unfinished or [stream for stream in streams if stream.reading]:
            raise attempt.misuse(
                "A statement was never awaited, or was still running when the callback returned",
                "Await every statement",
            )
        if streams or len(self._streams) > len(stub.opened):
            self._check_streams_were_read(objects_outliving_callback)
        for stream in streams:
            if stream.statement.writes:
                try:
                    await stream.drain()
                except Exception as error:
                    if is_interruption(error) or failures.is_refusal(error):
                        raise
                    attempt.left_unresolved("dml", error)
                    attempt.raise_if_cannot_commit()

    def _check_streams_were_read(self, objects_outliving_callback: Iterable[object]) -> None:
        attempt = self._attempt
        unsent = Counter(text for text, _, _ in self._streams) - Counter(self._stub.opened)
        suspects = [stream for stream in self._streams if stream[0] in unsent]
        if [text for text, is_sql, _ in suspects if is_sql and sql.has_effect(text)]:
            raise attempt.misuse(
                "DML or a locking read was passed to execute_sql(), never iterated, and never sent",
                "Read its rows with list(...), or use execute_update()",
            )
        # Being alive proves nothing: garbage may still refer to them.
        unread = [rows for _, _, ref in suspects if (rows := ref()) and rows.metadata is None]
        returned_part_read = self._stub.streams and is_result_set(attempt.result)
        if returned_part_read or within_reach(objects_outliving_callback, unread):
            raise attempt.misuse(
                "An unread result stream outlives the callback, and would be read after the call",
                "Read it inside the callback, with list(rows)",
            )

    def _refuse(self, name: str, /, *_: object, **__: object) -> None:
        raise self._stub.ended_by_hand(name)

    def _buffer(self, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._on_write()
        method(*args, **kwargs)
        if self._listener is not None:
            self._listener.buffered(self._txn._mutations[-1])

    def _call(
        self,
        name: str,
        method: Callable[..., Any],
        parameter: str | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        attempt, marker = self._attempt, object()
        attempt.check_may_run_statement()
        if name == "batch_update":  # Its statements may come from a generator, and we look first.
            args = (list(args[0] if args else kwargs.pop("statements")), *args[1:])
        dml = _dml_in(name, args, kwargs)
        if dml and attempt.is_read_only:
            raise cannot_write(attempt, "sent DML")
        self._unfinished.add(marker)

        async def statement() -> Any:
            try:
                if dml:
                    self._on_write()
                if self._listener is not None:
                    for text, params in dml:
                        await self._listener.sending_dml(text, params or {})
                # Some releases refuse a statement while an earlier one has not brought the id.
                self._txn._read_request_count = 0
                if attempt.begin_explicitly and name != "begin":
                    await self._begin()
                result = await self._driver.call(method, *args, **kwargs)
                if parameter is not None:
                    text = args[0] if args else kwargs[parameter]
                    self._streams.append((text, parameter == "sql", weakref.ref(result)))
                    if not dml and kwargs.get("request_options") is not COMPARING:
                        self._note_read(text, _columns_in(name, args, kwargs))
                return result
            except BaseException as error:
                if parameter is None and is_interruption(error):
                    attempt.left_unresolved("begin" if name == "begin" else "dml", error)
                raise
            finally:
                self._unfinished.discard(marker)

        return self._driver.run_or_return_awaitable(statement())

    def _note_read(self, text: str, columns: Sequence[str] | None) -> None:
        if self._listener is None:
            self._reads.append((text, columns))
        else:
            self._listener.read(text, columns)

    async def _begin(self) -> None:
        """Not before the callback: if it only buffers mutations, Begin must carry one of them."""
        try:
            if self._attempt.transaction_id is None:
                await self._driver.call(type(self._txn).begin, self._txn)
        except ValueError as error:
            raise_if_interruption(error)
            if self._attempt.transaction_id is None:  # Otherwise, another thread got there first.
                raise


def _dml_in(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The text and the parameters of each statement of DML in a call of that method."""
    if method == "batch_update":
        return [(each, None) if isinstance(each, str) else (each[0], each[1]) for each in args[0]]
    text = args[0] if args else kwargs.get("sql", kwargs.get("dml"))
    if method == "execute_update" or (method == "execute_sql" and sql.is_dml(text)):
        return [(str(text), args[1] if len(args) > 1 else kwargs.get("params"))]
    return []


def _columns_in(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[str] | None:
    if method != "read":
        return None
    columns: Sequence[str] = args[1] if len(args) > 1 else kwargs["columns"]
    return columns
