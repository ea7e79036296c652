"""The leases of one call or one relay: renewing them, and recording how their deliveries ended.

A row is changed only in a transaction that finds our name still on it. A delivered message with no
order key is the exception, and is deleted unread: whoever holds it now, it needs no more delivery.
An ordered one may be running again elsewhere, and the next must not start until that has ended.
"""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from .._core.overrides import OVERRIDES
from .._core.runtime.fork import clear_after_fork
from .._core.runtime.interruptions import ignoring
from . import _rows as rows
from ._messages import Message, Overdue
from ._store import LONGEST_REQUEST, Edit, Store
from ._telemetry import OutboxTelemetry

T = TypeVar("T")
# Further work for a write's transaction. It is given the ids of the ordered messages that finished.
MoreWork = Callable[[Edit, list[str]], Awaitable[T]]

_SHORTEST_REQUEST = 1.0
_MOST_DELETIONS_IN_A_TRANSACTION = 25  # A larger deletion is a separate commit, to keep both short.


def next_renewal(held: Iterable[Message]) -> float:
    """Return the earliest time at which a held message's lease is due for renewal."""
    return min([message.renew_at for message in held if not message.is_lost], default=math.inf)


class Holder:
    """Keeps the leases on the messages in `held`.

    One thread or task at a time may use it. Others may only end those messages.
    """

    def __init__(self, name: str, store: Store, telemetry: OutboxTelemetry) -> None:
        self.name = name
        self.held: dict[str, Message] = {}
        self._store = store
        self._telemetry = telemetry

    def limit_requests(self, until: float = math.inf) -> None:
        """Set the request timeout, to end by `until` and leave time for a retry within a lease."""
        shortest = min([m.durable.lease for m in self.held.values()], default=math.inf)
        time_left = min(shortest / 4, until - OVERRIDES.clock())
        self._store.request_timeout = min(LONGEST_REQUEST, max(_SHORTEST_REQUEST, time_left))

    async def write(
        self,
        more_work: MoreWork[T] | None = None,
        *,
        needs_a_transaction: bool = False,
        only: list[Message] | None = None,
        read_ahead: Sequence[str] = (),
    ) -> T | None:
        """Record the messages that have ended, and renew all other leases if one is due.

        `more_work` runs in the same transaction, if there is one. Unless the caller
        `needs_a_transaction`, a mere deletion does without. After a failure, it is safe to call
        this again.
        """
        began = OVERRIDES.clock()
        messages = list(self.held.values()) if only is None else only
        ended = {each for each in messages if each.has_ended}
        to_record = [each for each in messages if each in ended]
        delivered = [each.id for each in to_record if each.is_delivered and not each.is_ordered]
        changing = {each.id: each for each in to_record if each.id not in delivered}
        if began >= next_renewal(messages):
            to_renew = [each for each in messages if each not in ended and not each.is_lost]
            changing |= {each.id: each for each in to_renew}

        async def work(edit: Edit) -> tuple[set[str], T | None]:
            await edit.read_ahead(read_ahead)
            ours = {
                changing[id_]: entry.last_error
                for id_, entry in (await edit.read(changing, rows.WITH_ERROR)).items()
                if entry.holder == self.name and entry.deliveries == changing[id_].number
            }
            finished = [each.id for each in ours if each in ended and each.is_delivered]
            edit.delete([*delivered, *finished])
            result = None if more_work is None else await more_work(edit, finished)
            left = [each for each in ours if each.id not in finished]
            edit.update([self._change(each, each in ended, ours[each]) for each in left])
            return {message.id for message in ours}, result

        kept, result = set[str](), None
        must_read = changing or needs_a_transaction
        if len(delivered) > (_MOST_DELETIONS_IN_A_TRANSACTION if must_read else 0):
            await self._store.delete(delivered)
            delivered = []
        if must_read:
            kept, result = await self._store.transact(work)
        for message in ended:
            del self.held[message.id]
        for message in changing.values():
            if message.id in kept:
                message.leased_at = began
            elif message not in ended:
                message.is_lost = True
                self._telemetry.lease_lost(message)
        return result

    async def try_to_write(self) -> bool:
        """Call `write`, log any failure, and return whether the write succeeded."""
        with ignoring(Exception, then=self._telemetry.unreachable):
            self.limit_requests()
            await self.write()
            return True
        return False

    def _change(self, message: Message, has_ended: bool, last_error: str | None) -> rows.Row:
        """Build the update that records a failed delivery, or else renews the lease."""
        if has_ended and message.release is not None:
            wait, deliveries, error = message.release
            return rows.changed(message.id, wait, deliveries, None, error or last_error)
        lease = message.durable.lease
        return rows.changed(message.id, lease, message.number, self.name, last_error)


# Holding the key of an ordered message while its hook, which has timed out, is still running.
#
# A thread cannot be stopped, and the next message must not overtake it. Its worker is needed for
# other keys, and the relay may end first. So a job of its own keeps the lease, and records the
# failure once the thread has ended.


_PAUSE = 1.0  # Seconds to wait after a write has failed.


async def hold_until_it_ends(
    message: Message, overdue: Overdue, holder_name: str, store: Store, telemetry: OutboxTelemetry
) -> None:
    """Renew a message's lease until its hook's thread has ended, and then record the failure."""
    holder = Holder(holder_name, store, telemetry)
    holder.held[message.id] = message
    while holder.held:
        longest = message.durable.lease if message.is_lost else message.renew_at - OVERRIDES.clock()
        if await store.driver.wait(overdue.thread_ended, longest):
            message.end(OVERRIDES.clock(), overdue.release)
        if not await holder.try_to_write():
            if message.has_ended:  # The failure goes unrecorded, and the lease runs out.
                return
            await store.driver.sleep(min(_PAUSE, message.durable.lease / 4))
    wake_relays_of(telemetry.database)


# How to wake each relay that is running in this process, with the name of its database.
relay_wakers: dict[Callable[[], None], str] = clear_after_fork({})


def wake_relays_of(database: str) -> None:
    """Make each relay of a database in this process poll soon."""
    for wake, name in relay_wakers.copy().items():
        if name == database:
            wake()
