"""What an operator can see of the outbox, and do to it."""

from collections.abc import Callable, Container, Coroutine, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal

from . import rows
from .rows import Entry, Lane
from .scan import PAGE, Scan
from .store import Edit, Store
from .tables import OUTBOX

State = Literal["due", "running", "waiting", "dead"]
Names = Container[str] | None  # `None` stands for all.
STATES: tuple[State, ...] = "due", "running", "waiting", "dead"

_LONGEST_READ = 300.0
_ROWS_WITH_ARGUMENTS = 8  # One reply may hold 10 MiB.


class CannotChange(Exception):
    """Nothing was changed. The text says why."""


class Outbox:
    def __init__(self, store: Store, floor: datetime, now: datetime) -> None:
        self._store, self._floor, self.now = store, floor, now

    @classmethod
    async def open(cls, store: Store) -> "Outbox":
        outbox = cls(store, *await store.floor_and_time())
        store.patience = _LONGEST_READ  # It has answered, so a long wait is now a long scan.
        return outbox

    def state_of(self, entry: Entry) -> State:
        if entry.lane == Lane.DEAD:
            return "dead"
        if entry.due <= self.now:
            return "due"
        return "waiting" if entry.holder is None else "running"

    async def entries(self, *, only_dead: bool = False, names: Names = None) -> list[Entry]:
        scans = [Scan(rows.EPOCH, self.now, (Lane.DEAD,))]
        if not only_dead:
            scans.append(Scan(self._floor, self.now + timedelta(seconds=2 * rows.LONGEST_WAIT)))
        found: dict[str, Entry] = {}  # A relay may move a row between two pages.
        for scan in scans:
            while not scan.is_done:
                for entry in await scan.page(self._store):
                    if names is None or entry.name in names:
                        found.setdefault(entry.id, entry)
        return list(found.values())

    async def describe(self, entries: Sequence[Entry], *, arguments: bool) -> list[dict[str, Any]]:
        details: dict[str, dict[str, Any]] = {}
        columns = ["id", "created_at", "last_error", *["arguments"] * arguments]
        for part in _parts(entries, _ROWS_WITH_ARGUMENTS if arguments else PAGE):
            found = await self._store.read(columns, [entry.id for entry in part])
            details |= {row[0]: dict(zip(columns, row, strict=True)) for row in found}
        return [self._summary(each) | details[each.id] for each in entries if each.id in details]

    async def retry(self, ids: Sequence[str]) -> None:
        async def work(edit: Edit) -> None:
            found = await _existing(edit, ids)
            for entry, _ in found.values():
                if not OUTBOX.can_read(entry.format_version):
                    raise CannotChange(f"message {entry.id} needs a newer spanner-retry")
                if self.state_of(entry) == "running":
                    raise CannotChange(f"message {entry.id} is being delivered right now")
            edit.update([_due_again(*each) for each in found.values()])

        await self._store.transact(work)

    async def retry_the_dead(self, names: Names) -> int:
        return await self._change_the_dead(names, _revive)

    async def discard_the_dead(self, names: Names) -> int:
        return await self._change_the_dead(names, _delete_if_dead)

    async def discard(self, ids: Sequence[str]) -> None:
        async def work(edit: Edit) -> None:
            edit.delete(list(await _existing(edit, ids)))

        await self._store.transact(work)

    async def _change_the_dead(
        self, names: Names, change: Callable[[Iterable[str], Edit], Coroutine[Any, Any, int]]
    ) -> int:
        ids = [entry.id for entry in await self.entries(only_dead=True, names=names)]
        parts = _parts(ids, PAGE)
        return sum([await self._store.transact(partial(change, part)) for part in parts])

    def _summary(self, entry: Entry) -> dict[str, Any]:
        due: datetime | None = None if entry.lane == Lane.DEAD else entry.due
        return {
            "id": entry.id,
            "name": entry.name,
            "state": self.state_of(entry),
            "deliveries": entry.deliveries,
            "due_at": due and rows.on_the_wire(due),
            "format_version": entry.format_version,
        }


async def _existing(edit: Edit, ids: Sequence[str]) -> dict[str, tuple[Entry, list[Any]]]:
    found = await edit.read(ids, "last_error")
    if missing := [id_ for id_ in ids if id_ not in found]:
        raise CannotChange(f"there is no message {missing[0]}; it may have been delivered")
    return found


async def _revive(ids: Iterable[str], edit: Edit) -> int:
    changes = [
        _due_again(entry, more)
        for entry, more in (await edit.read(ids, "last_error")).values()
        if entry.lane == Lane.DEAD and OUTBOX.can_read(entry.format_version)
    ]
    edit.update(changes)
    return len(changes)


async def _delete_if_dead(ids: Iterable[str], edit: Edit) -> int:
    """Someone may have retried one since it was listed."""
    dead = [entry.id for entry, _ in (await edit.read(ids)).values() if entry.lane == Lane.DEAD]
    edit.delete(dead)
    return len(dead)


def _due_again(entry: Entry, more: list[Any]) -> rows.Row:
    """A dead message gets all of its deliveries again."""
    deliveries = 0 if entry.lane == Lane.DEAD else entry.deliveries
    return rows.changed(entry.id, 0, deliveries, None, last_error=more[0])


def _parts(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
