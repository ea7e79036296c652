"""The outbox's requests to one database. Each ends in time, or raises one of `FAILURES`."""

import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any, TypeVar, cast

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from .._client import Sender, by_key, single_use
from .._engine import options
from .._engine.arguments import Callback
from .._engine.call import Call
from .._engine.deadlines import schedule_for
from .._engine.errands import persist
from .._engine.sessions import SessionLease
from .._rules import tables
from .._runtime.drivers import Driver
from .._runtime.interruptions import raise_if_interruption
from .._telemetry import SilentTelemetry
from ..errors import SpannerRetryError
from ..policy import RetryPolicy
from . import rows
from .rows import Entry, Lane

T = TypeVar("T")

FAILURES = GoogleAPIError, GoogleAuthError, SpannerRetryError
LONGEST_REQUEST = 5.0
_TAG = "spanner_retry.outbox"
_FLOOR = "outbox"


class _OwnCall(Call):
    _telemetry_class = SilentTelemetry


class Store:
    def __init__(self, database: Any, driver: Driver) -> None:
        self.patience = LONGEST_REQUEST  # The seconds that a request may take, with its resends.
        self._database = database
        self._driver = driver

    async def read(self, columns: Sequence[str], ids: Iterable[str]) -> list[Any]:
        return (await self._read(tables.OUTBOX, columns, list(ids)))[0]

    async def read_index(self, ranges: Sequence[single_use.KeyRange], limit: int) -> list[Entry]:
        where = {"index": tables.OUTBOX_INDEX, "ranges": ranges, "limit": limit}
        found, _ = await self._read(tables.OUTBOX, Entry._fields, [], **where)
        return list(map(Entry.of, found))

    async def floor_and_time(self) -> tuple[datetime, datetime]:
        """A time up to which the polled lanes hold no message, and the server's time."""
        found, now = await self._read(tables.FLOORS, tables.FLOOR_COLUMNS, [_FLOOR])
        floors = [
            rows.moment(at) for _, format_, at in found if int(format_) == tables.FORMAT_VERSION
        ]
        return max([rows.EPOCH, *floors]), rows.moment(now)

    async def save_floor(self, floor: datetime) -> None:
        """A floor stays true for good, so relays may overwrite each other's."""
        row = _FLOOR, tables.FORMAT_VERSION, rows.on_the_wire(floor)
        await self._send(
            single_use.insert, tables.FLOORS, tables.FLOOR_COLUMNS, row, or_update=True
        )

    async def count_dead(self) -> int:
        sql = f"SELECT COUNT(*) FROM {tables.OUTBOX} WHERE lane = {Lane.DEAD.value}"
        [[count]] = await self._send(single_use.query_strongly, sql)
        return int(count)

    async def delete(self, ids: Sequence[str]) -> None:
        await self._send(single_use.delete, tables.OUTBOX, ids)

    async def transact(self, work: Callable[["Edit"], Coroutine[Any, Any, T]]) -> T:
        def callback(txn: Any) -> Any:
            return self._driver.expose(work(Edit(txn, self._driver)))

        bound = Callback(callback, _TAG, (), (), {})
        call = _OwnCall(self._driver, self._database, bound, self._options())
        await call.run()
        if call.outcome.error is not None:
            raise call.outcome.error
        return cast(T, call.outcome.result)

    async def _read(self, *args: Any, **where: Any) -> tuple[list[Any], datetime]:
        return await self._send(single_use.read_strongly, *args, **where)

    async def _send(self, request: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        schedule = schedule_for(self._options())
        sender = Sender(self._database, self._driver, schedule, lambda *_: nullcontext())
        lease = SessionLease(sender)

        def step(session: str) -> Awaitable[T]:
            return request(sender, session, *args, schedule.deadline, **kwargs)

        try:
            return await persist(step, sender, lease, lambda: schedule.deadline, "outbox")
        except GoogleAPIError as error:
            raise_if_interruption(error)
            raise tables.missing_table(error, self._database.name) or error  # noqa: B904
        finally:
            try:
                await lease.release()
            finally:
                await lease.release()  # In case an interruption cut the first short.

    def _options(self) -> options.Options:
        # The isolation level is named, since a database may default to a weaker one.
        given = {"transaction_tag": _TAG, "isolation_level": "SERIALIZABLE"}
        policy = RetryPolicy(deadline=self.patience, grace=self.patience / 4, side_effects="off")
        return options.parse({**given, "policy": policy})


@dataclasses.dataclass
class Edit:
    """A read-write transaction on the outbox."""

    txn: Any
    driver: Driver

    async def read(self, ids: Iterable[str], *more: str) -> dict[str, tuple[Entry, list[Any]]]:
        """By id, each row that exists, with the values of its `more` columns."""
        count, columns = len(Entry._fields), (*Entry._fields, *more)
        found = await by_key.read(self.driver, self.txn, tables.OUTBOX, columns, ids)
        return {(entry := Entry.of(row)).id: (entry, row[count:]) for row in found}

    def update(self, changes: Sequence[rows.Change] | Sequence[rows.Filing]) -> None:
        if changes:
            self.txn.update(tables.OUTBOX, changes[0]._fields, changes)

    def delete(self, ids: Sequence[str]) -> None:
        by_key.delete(self.txn, tables.OUTBOX, ids)
