"""The only way in which the test kit, and our own simulation, reach into the core."""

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
    rng: Random = field(default_factory=SystemRandom)  # Forked workers share no state of it.
    skip_backoff: bool = False
    # If set, this function receives the hooks of a committed attempt, and the hooks do not run.
    collect_hooks: Callable[[list[partial[Any]]], None] | None = None
    # If set, this function receives each call's callback, name and options, and whether the call
    # is async. It returns the callback and the options to use instead.
    rewrite_call: Callable[[Run, str, Options, bool], tuple[Run, Options]] | None = None

    def new_id(self) -> str:
        return f"{self.rng.getrandbits(128):032x}"


OVERRIDES = Overrides()


class PluginAbort(Aborted):
    """The abort that `--spanner-replay` raises. It counts as Spanner's, not the callback's."""


class Fake:
    """All that the core knows of `testing.FakeDatabase`."""

    observability_options = None

    def __init__(self, txn: Any, aborts: int) -> None:
        self.txn = txn
        self.aborts = aborts
        self._tables: dict[str, dict[str, Sequence[Any]]] = {}  # Our own rows, by table and key.
        self._lock = threading.Lock()
        self.name = f"fake-{id(self):x}"

    @property
    def _fake_database(self) -> "Fake":
        """The fake itself. A proxy forwards this attribute, which reveals the fake behind it."""
        return self


@dataclass(frozen=True)
class Mocked:
    """A database with a mock for `run_in_transaction`, or for `snapshot` in a read-only call."""

    name: str
    run_in_transaction: Any
    observability_options = None
