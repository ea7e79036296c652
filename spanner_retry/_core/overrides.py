"""The one place where the test kit, and our own simulation, reach into the core."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from random import Random, SystemRandom
from typing import Any

from google.api_core.exceptions import Aborted

from .options import Options
from .participant import Run


@dataclass
class Overrides:
    """The clock, the randomness and the switches that a test may replace."""

    clock: Callable[[], float] = time.monotonic
    utc_now: Callable[[], datetime] = lambda: datetime.now(UTC)
    rng: Random = field(default_factory=SystemRandom)  # Has no state for forked workers to share.
    skip_backoff: bool = False
    # Given the hooks of a committed attempt, which then do not run.
    collect_hooks: Callable[[list[partial[Any]]], None] | None = None
    # Given each call's callback, its name, its options and whether it is async.
    # Returns the callback and the options to use.
    rewrite_call: Callable[[Run, str, Options, bool], tuple[Run, Options]] | None = None

    def new_id(self) -> str:
        return f"{self.rng.getrandbits(128):032x}"


OVERRIDES = Overrides()


class PluginAbort(Aborted):
    """Raised around a callback by `--spanner-replay`. It counts as Spanner's abort, not its own."""


class Fake:
    """All that the core knows of `testing.FakeDatabase`."""

    observability_options = None

    def __init__(self, txn: Any, aborts: int) -> None:
        self.txn = txn
        self.aborts = aborts
        self._tables: dict[str, dict[str, Sequence[Any]]] = {}  # Rows of ours, by table and key.
        self._lock = threading.Lock()
        self.name = f"fake-{id(self):x}"

    @property
    def _fake_database(self) -> "Fake":
        """Lets us find it behind a proxy."""
        return self


@dataclass(frozen=True)
class Mocked:
    """A database with a mock for `run_in_transaction`, or for `snapshot` in a read-only call."""

    name: str
    run_in_transaction: Any
    observability_options = None
