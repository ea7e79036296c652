"""Finding the work that makes a relay's write fail, so that it holds up nothing else. No I/O.

A relay normally does all of its work in one transaction. When that fails, the messages in it are
split into two *batches*, and each is tried in a transaction of its own. The first split parts the
work that needs the tables for order from the rest, since a role may lack only those. Later ones
halve. So what cannot be done ends up alone, and backs off by itself. New work never joins a batch.

The batches of one kind also share a *pace*, which slows down while none of them succeeds. So a
thousand messages that all fail are no more of a storm than one.
"""

import enum
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from random import Random

from ...backoff import EqualJitter

_BACKOFF = EqualJitter(initial=0.2, max_delay=30.0)


class Kind(enum.Enum):
    PLAIN = enum.auto()  # It needs only the outbox.
    ORDERED = enum.auto()  # It moves a line.


@dataclass
class Outage:
    """Requests that have failed since one of their kind last succeeded."""

    since: float
    failures: int = 0
    resume_at: float = -math.inf

    def extend(self, now: float, rng: Random, longest_pause: float = math.inf) -> None:
        """Count one more failure, and back off."""
        self.failures += 1
        pause = _BACKOFF.delay(attempt=self.failures, attempt_duration=0, previous_delay=0, rng=rng)
        self.resume_at = now + min(pause, longest_pause)

    def allow_a_last_try(self, now: float) -> None:
        self.failures, self.resume_at = 1, now

    @property
    def is_hopeless(self) -> bool:
        """For a relay that is stopping, and so cannot wait for it to end."""
        return self.failures >= 2


@dataclass(eq=False)
class Batch:
    kind: Kind
    ids: frozenset[str]
    outage: Outage  # It counts the failures of a message that is alone.


@dataclass
class Troubles:
    batches: list[Batch] = field(default_factory=list)  # The one that was tried last comes last.
    paces: dict[Kind, Outage] = field(default_factory=dict)

    def ids(self) -> set[str]:
        return {id_ for batch in self.batches for id_ in batch.ids}

    def due_at(self, batch: Batch) -> float:
        pace = self.paces.get(batch.kind)
        return max(batch.outage.resume_at, -math.inf if pace is None else pace.resume_at)

    def hopeless_ids(self) -> set[str]:
        kinds = [kind for kind, pace in self.paces.items() if pace.is_hopeless]
        return {id_ for batch in self.batches if batch.kind in kinds for id_ in batch.ids}

    def failed(
        self, work: Mapping[str, Kind], now: float, longest_pause: float, rng: Random
    ) -> None:
        """Split the work of a transaction that failed. `work` is by the id of each message."""
        before = [batch for batch in self.batches if not batch.ids.isdisjoint(work)]
        self.batches = [batch for batch in self.batches if batch not in before]
        kinds = [kind for kind in Kind if kind in work.values()]
        for kind in kinds:
            ids = [id_ for id_ in work if work[id_] is kind]
            if len(kinds) > 1:  # Which of them failed is not known yet.
                self.batches.append(Batch(kind, frozenset(ids), Outage(now)))
                continue
            self.paces.setdefault(kind, Outage(now)).extend(now, rng, longest_pause)
            if len(ids) == 1:
                outage = before[0].outage if before else Outage(now)
                outage.extend(now, rng)
                self.batches.append(Batch(kind, frozenset(ids), outage))
            else:
                halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
                self.batches += [Batch(kind, frozenset(half), Outage(now)) for half in halves]

    def succeeded(self, work: Mapping[str, Kind]) -> None:
        self.batches = [batch for batch in self.batches if batch.ids.isdisjoint(work)]
        for kind in set(work.values()):
            self.paces.pop(kind, None)

    def keep_only(self, ids: Container[str]) -> None:
        """Forget the other messages, which a rival has dealt with."""
        for batch in self.batches:
            batch.ids = frozenset([id_ for id_ in batch.ids if id_ in ids])
        self.batches = [batch for batch in self.batches if batch.ids]
        kinds = [batch.kind for batch in self.batches]
        self.paces = {kind: pace for kind, pace in self.paces.items() if kind in kinds}

    def merge(self, now: float) -> None:
        """The database is out of reach, so no message was to blame."""
        by_kind: dict[Kind, set[str]] = {}
        for batch in self.batches:
            by_kind.setdefault(batch.kind, set()).update(batch.ids)
        self.batches = [Batch(kind, frozenset(ids), Outage(now)) for kind, ids in by_kind.items()]

    def allow_a_last_try(self, now: float) -> None:
        for outage in [*self.paces.values(), *[batch.outage for batch in self.batches]]:
            outage.allow_a_last_try(now)
