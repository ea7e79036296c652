"""The relays that are running in this process. A commit wakes them, and an exit waits for them."""

import atexit
from typing import Protocol

from .._runtime.fork import clear_after_fork


class Run(Protocol):
    def wake(self) -> None: ...

    def stop(self) -> None: ...

    def wait_at_exit(self) -> None: ...


relays: dict[Run, str] = clear_after_fork({})  # Each with the name of its database.


def wake_relays_of(database: str) -> None:
    for run, name in relays.copy().items():
        if name == database:
            run.wake()


@atexit.register
def _stop_all() -> None:
    """One on a daemon thread would otherwise die before it had recorded its last deliveries."""
    for run in (runs := relays.copy()):
        run.stop()
    for run in runs:
        run.wait_at_exit()
