"""Locks on cells, with wound-wait.

From "Life of Spanner Reads & Writes": readers of a cell share its lock, and so do writers that have
not read it. A transaction that reads and writes a cell holds both kinds, which is to hold it alone.
An older transaction aborts a younger one that is in its way, and a younger one waits.

That a row exists is a cell too: `_exists`, in "Lock statistics".
"""

import asyncio
from collections import defaultdict
from typing import NamedTuple

EXISTS = "_exists"


class Cells(NamedTuple):
    """The columns that a lock is on."""

    read: frozenset = frozenset()
    written: frozenset = frozenset()

    @classmethod
    def exclusive(cls, names):
        return cls(frozenset(names), frozenset(names))

    def conflict_with(self, other):
        return sorted(self.read & other.written | self.written & other.read)

    def __or__(self, other):
        return Cells(self.read | other.read, self.written | other.written)


class Locks:
    def __init__(self):
        self._keys = defaultdict(dict)  # By table and key: each holder, with its cells.
        self._ranges = defaultdict(list)  # By table: a span, its holder, and the cells.
        self._held = defaultdict(list)
        self._waiting = defaultdict(list)  # By the transaction whose end they wait for.

    async def take(self, txn, table, span, cells):
        """Returns whether it had to wait. It has no lock if `txn` has ended meanwhile."""
        has_waited = False
        while txn.can_lock:
            rivals = []
            for holder, held in list(self._holders(table, span)):
                if holder is not txn and (columns := cells.conflict_with(held)):
                    rivals.append(holder)
                    if holder.age > txn.age and holder.can_lock:
                        holder.wound(table, span, columns[-1])
            if not (rivals := [rival for rival in rivals if rival in self._held]):
                self._grant(txn, table, span, cells)
                break
            woken, has_waited = asyncio.Future(), True
            for each in txn, rivals[0]:
                self._waiting[each].append((txn.age, woken))
            await woken
        return has_waited

    def release(self, txn):
        for table, span in self._held.pop(txn, ()):
            if not span.is_one_key:
                self._ranges[table] = [each for each in self._ranges[table] if each[1] is not txn]
            elif (holders := self._keys[table].get(span.low)) is not None:
                holders.pop(txn, None)
                if not holders:
                    del self._keys[table][span.low]
        for _, woken in sorted(self._waiting.pop(txn, ()), key=lambda waiter: waiter[0]):
            if not woken.done():
                woken.set_result(None)

    def _grant(self, txn, table, span, cells):
        self._held[txn].append((table, span))
        if span.is_one_key:
            holders = self._keys[table].setdefault(span.low, {})
            holders[txn] = cells | holders.get(txn, Cells())
        else:  # A lock on a range covers the rows that are missing from it, too.
            self._ranges[table].append((span, txn, cells))

    def _holders(self, table, span):
        keys = self._keys[table]
        for key in [span.low] if span.is_one_key else keys:
            if span.low <= key < span.high:
                yield from keys.get(key, {}).items()
        for other, holder, cells in self._ranges[table]:
            if other.low < span.high and span.low < other.high:
                yield holder, cells
