"""Shared and exclusive locks, with wound-wait.

From "Life of Spanner Reads & Writes": an older transaction aborts a younger one that is in its way,
and a younger one waits. Spanner locks cells, and lets blind writes share a lock. We lock whole
rows, so the model has some conflicts that Spanner would not.
"""

import asyncio
from collections import defaultdict


class Locks:
    def __init__(self):
        self._keys = defaultdict(dict)  # By table and key: each holder, and if it is exclusive.
        self._ranges = defaultdict(list)  # By table: a span, its holder, and if it is exclusive.
        self._held = defaultdict(list)
        self._waiting = defaultdict(list)  # By the transaction whose end they wait for.

    async def take(self, txn, table, span, exclusive):
        """Returns without the lock if `txn` has ended meanwhile."""
        while txn.can_lock:
            rivals = [
                holder
                for holder, is_exclusive in self._holders(table, span)
                if holder is not txn and (exclusive or is_exclusive)
            ]
            for rival in rivals:
                if rival.age > txn.age and rival.can_lock:
                    rival.wound(table, span)
            if not (rivals := [rival for rival in rivals if rival in self._held]):
                self._grant(txn, table, span, exclusive)
                return
            woken = asyncio.Future()
            for each in txn, rivals[0]:
                self._waiting[each].append((txn.age, woken))
            await woken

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

    def _grant(self, txn, table, span, exclusive):
        self._held[txn].append((table, span))
        if span.is_one_key:
            holders = self._keys[table].setdefault(span.low, {})
            holders[txn] = exclusive or holders.get(txn, False)
        else:  # A lock on a range covers the rows that are missing from it, too.
            self._ranges[table].append((span, txn, exclusive))

    def _holders(self, table, span):
        keys = self._keys[table]
        for key in [span.low] if span.is_one_key else keys:
            if span.low <= key < span.high:
                yield from keys.get(key, {}).items()
        for other, holder, is_exclusive in self._ranges[table]:
            if other.low < span.high and span.low < other.high:
                yield holder, is_exclusive
