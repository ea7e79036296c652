"""The leases of one call or one relay: renewing them, and recording how their deliveries ended.

A row is changed only in a transaction that finds our name still on it. A delivered message is the
exception, and is deleted unread: whoever holds it now, it needs no further delivery.
"""

import math
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from . import rows
from .messages import Message
from .store import LONGEST_REQUEST, Edit, Store
from .telemetry import OutboxTelemetry

T = TypeVar("T")

_SHORTEST_REQUEST = 1.0


class Holder:
    """One thread or task at a time may use it. Others may only end the messages in `held`."""

    def __init__(self, kind: str, store: Store, telemetry: OutboxTelemetry) -> None:
        self.name = kind + secrets.token_hex(16)
        self.held: dict[str, Message] = {}
        self._store = store
        self._telemetry = telemetry

    @property
    def renew_at(self) -> float:
        return min([m.renew_at for m in self.held.values() if not m.is_lost], default=math.inf)

    def limit_requests(self) -> None:
        """A request that hangs must leave time for another before a lease runs out."""
        shortest = min([m.durable.lease for m in self.held.values()], default=math.inf)
        self._store.patience = min(LONGEST_REQUEST, max(_SHORTEST_REQUEST, shortest / 4))

    async def write(self, also: Callable[[Edit], Awaitable[T]] | None = None) -> T | None:
        """Record the messages that have ended, and renew the rest if any is due for it.

        `also` runs in the same transaction. After a failure, it is safe to call this again.
        """
        began = time.monotonic()
        renews = began >= self.renew_at
        ended = {message for message in self.held.values() if message.has_ended}
        delivered = [message.id for message in ended if message.is_delivered]
        changing = {
            message.id: message
            for message in self.held.values()
            if (not message.is_delivered if message in ended else renews and not message.is_lost)
        }

        async def work(edit: Edit) -> tuple[set[str], T | None]:
            found = await edit.read(changing, "last_error")
            changes = [
                self._change(changing[id_], changing[id_] in ended, last_error)
                for id_, (entry, [last_error]) in found.items()
                if entry.holder == self.name
            ]
            result = None if also is None else await also(edit)
            edit.update(changes)
            edit.delete(delivered)
            return {change.id for change in changes}, result

        kept, result = set[str](), None
        if changing or also is not None:
            kept, result = await self._store.transact(work)
        elif delivered:
            await self._store.delete(delivered)
        for message in ended:
            del self.held[message.id]
        for message in changing.values():
            if message.id in kept:
                message.leased_at = began
            elif message not in ended:
                message.is_lost = True
                self._telemetry.lease_lost(message.durable.name, message.id)
        return result

    def _change(self, message: Message, has_ended: bool, last_error: str | None) -> rows.Change:
        if has_ended and message.release is not None:
            wait, deliveries, error_type = message.release
            return rows.changed(message.id, wait, deliveries, None, error_type or last_error)
        lease = message.durable.lease
        return rows.changed(message.id, lease, message.number, self.name, last_error)
