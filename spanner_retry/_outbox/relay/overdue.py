"""Holding the key of an ordered message while its hook, which has timed out, is still running.

A thread cannot be stopped, and the next message must not overtake it. Its worker is needed for
other keys, and the relay may end first. So a job of its own keeps the lease, and records the
failure once the thread has ended.
"""

from ..._core.seam import SEAM
from ..._runtime.interruptions import raise_if_interruption
from ..holder import Holder
from ..messages import Message, Overdue
from ..running import wake_relays_of
from ..store import FAILURES, Store
from ..telemetry import OutboxTelemetry

_PAUSE = 1.0  # After a write that failed.


async def hold_until_it_ends(
    message: Message, overdue: Overdue, holder_name: str, store: Store, telemetry: OutboxTelemetry
) -> None:
    holder = Holder(holder_name, store, telemetry)
    holder.held[message.id] = message
    while holder.held:
        longest = message.durable.lease if message.is_lost else message.renew_at - SEAM.clock()
        if await store.driver.wait(overdue.thread_ended, longest):
            message.end(SEAM.clock(), overdue.release)
        try:
            holder.limit_requests()
            await holder.write()
        except FAILURES as error:
            raise_if_interruption(error)
            telemetry.unreachable(error)
            if message.has_ended:  # Its lease runs out.
                return
            await store.driver.sleep(min(_PAUSE, message.durable.lease / 4))
    wake_relays_of(telemetry.database)
