"""All that a running relay knows, and how each event changes that. There is no I/O here.

Times are by the host's clock, and passed in. Only `server_time` says which messages are due.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from random import Random

from ...backoff import EqualJitter
from .._messages import Durable, Message
from .._rows import EPOCH, Entry, Lane
from .._store import PAGE
from .planning import Done, Plan, is_suspect

MOST_AHEAD = 100  # The most messages that are held while they wait for a worker.
_MOST_FOUND_AHEAD = 300  # The most rows of one name that are taken from ahead of the cursor.
_SHORTEST_POLL_PAUSE = 0.02  # Seconds between polls, however many commits wake the relay.


@dataclass(frozen=True)
class Settings:
    """What the `Relay` was given, and whether this run is a drain."""

    concurrency: int
    poll_interval: float
    shutdown_timeout: float = math.inf
    names: frozenset[str] | None = None
    drains: bool = False
    advance: timedelta = timedelta(0)  # How far into the future a drain looks.


@dataclass
class Backlog:
    """The rows that have been read from the index, and not yet dealt with.

    The *cursor* reads every row, and stops while too many wait here. So that one name cannot
    hold up the rest, a second reader then *looks ahead* of it, and takes a few rows of each name.
    Nothing depends on that one: the cursor will get to whatever it passes over.
    """

    polled: dict[str, Entry] = field(default_factory=dict)
    found_ahead: dict[str, Entry] = field(default_factory=dict)
    passed_over: set[str] = field(default_factory=set)  # Names with rows that were not taken.
    to_read_again: set[str] = field(default_factory=set)  # Ids that a drain has made due itself.

    def entries(self) -> list[Entry]:
        return [*self.polled.values(), *self.found_ahead.values()]

    def count_by_name(self) -> Counter[str]:
        return Counter([entry.name for entry in self.entries()])

    def is_full(self, known: Mapping[str, Durable]) -> bool:
        """Tell whether the cursor should stop.

        Suspects go through slowly, and must not keep other messages from being polled.
        """
        abandoned = [e for e in self.polled.values() if e.deliveries and e.name in known]
        return len(self.polled) - sum(is_suspect(e, known[e.name]) for e in abandoned) >= PAGE

    def remove(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            self.polled.pop(id_, None)
            self.found_ahead.pop(id_, None)


@dataclass
class State:
    """One running relay. `deciding.py` reads this, and the loop reports each step here."""

    settings: Settings
    known: Mapping[str, Durable]  # The hooks that this relay serves.
    held: dict[str, Message]  # The messages leased to this relay. Workers start and end them.
    backlog: Backlog = field(default_factory=Backlog)
    server_time: datetime = EPOCH
    delivered: int = 0

    # For messages with an order key.
    overdue: dict[str, Message] = field(default_factory=dict)  # See `hold_until_it_ends`.
    in_doubt: set[str] = field(default_factory=set)  # See `planning.carry_out`.

    finishes: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD))
    served_at: dict[str, float] = field(default_factory=dict)  # When each name was last claimed.
    excess_threads: int = 0  # Threads of timed-out hooks beyond the limit. Each uses up a worker.

    is_caught_up: bool = False  # Whether the cursor has finished its latest scan.
    behind_since: float | None = None
    has_looked_to_the_end: bool = False
    was_woken: bool = False
    last_taken: dict[object, float] = field(default_factory=dict)  # When each kind of step began.
    poll_at: float = -math.inf
    refresh_at: float = math.inf

    reached_at: float | None = None  # When the database last answered.
    outage: Outage | None = None  # Nothing is sent while it backs off.
    failed_step: object = None  # The kind of step whose success ends the outage.
    troubles: Troubles = field(default_factory=lambda: Troubles())
    stop_by: float | None = None  # When a stopping relay gives up on its running hooks.

    def stop(self, now: float) -> None:
        if self.stop_by is None:
            self.stop_by = now + self.settings.shutdown_timeout
            self.troubles.allow_a_last_try(now)  # What has finished may yet be recorded.
            if self.outage is not None:
                self.outage.allow_a_last_try(now)

    def handed_back(self, messages: Iterable[Message]) -> None:
        if self.settings.drains and self.stop_by is None:  # Its cursor will not come by again.
            self.backlog.to_read_again.update(message.id for message in messages)

    def wrote(self, plan: Plan, done: Done, recorded: list[Message], began: float) -> None:
        """Hold the messages that a write claimed, and drop the handled rows from the backlog."""
        for message in done.claimed:
            message.claimed_at = message.leased_at = self.served_at[message.durable.name] = began
            self.held[message.id] = message
        self.delivered += sum(message.is_delivered for message in recorded)
        self.backlog.remove([*plan.to_write, *plan.to_skip, *done.admitted])
        self.in_doubt.clear()
        if self.settings.drains:
            self.backlog.to_read_again |= done.made_due
        elif done.made_due:
            self.was_woken = True
        lost_to_a_rival = plan.to_claim.keys() - {message.id for message in done.claimed}
        if lost_to_a_rival or self.backlog.to_read_again.difference(self.held):
            self.refresh_at = -math.inf

    def polled(
        self, entries: list[Entry], is_caught_up: bool, began: float, now: float, rng: Random
    ) -> None:
        """Add a page of the cursor to the backlog, and set the time of the next poll."""
        self.backlog.remove(entry.id for entry in entries)
        self.backlog.polled |= {entry.id: entry for entry in entries}
        self.is_caught_up = is_caught_up
        # Jittered, so that relays that were started together do not poll together.
        pause = self.settings.poll_interval * rng.uniform(0.8, 1)
        self.poll_at = began + pause if is_caught_up else now
        if is_caught_up and not self.backlog.is_full(self.known):
            self.behind_since = None
        elif self.behind_since is None:
            self.behind_since = now

    def looked_ahead(self, entries: list[Entry], is_caught_up: bool) -> None:
        """Add a page from ahead of the cursor to the backlog, up to a limit for each name."""
        backlog, counts = self.backlog, self.backlog.count_by_name()
        for entry in entries:
            if entry.name not in self.known or entry.id in backlog.polled or entry.id in self.held:
                continue
            if counts[entry.name] < _MOST_FOUND_AHEAD:
                counts[entry.name] += 1
                backlog.found_ahead[entry.id] = entry
            else:
                backlog.passed_over.add(entry.name)
        self.has_looked_to_the_end = is_caught_up

    def refreshed(self, ids: set[str], entries: list[Entry]) -> None:
        """Bring the backlog up to date after a write.

        `entries` are the rows with those ids, as they are now. Rivals have taken the others.
        """
        backlog, before = self.backlog, {entry.id: entry for entry in self.backlog.entries()}
        same = {e.id for e in entries if e.id in before and e.written_at == before[e.id].written_at}
        backlog.remove(ids - same)
        for entry in entries:
            is_free = entry.holder is None and entry.lane != Lane.DEAD
            if entry.id in backlog.to_read_again and is_free:
                backlog.polled[entry.id] = entry
        backlog.to_read_again -= ids
        self.refresh_at = math.inf

    def earliest_after_a_wake(self, kind: object) -> float:
        return self.last_taken.get(kind, -math.inf) + _SHORTEST_POLL_PAUSE

    def succeeded(self, kind: object, now: float) -> None:
        self.reached_at = now
        if self.failed_step is kind:
            self.outage = None

    def failed(self, kind: object, now: float, longest_pause: float, rng: Random) -> Outage:
        """Start or extend an outage: a request has failed, and no message can be to blame."""
        outage = self.outage = self.outage or Outage(now)
        outage.extend(now, rng, longest_pause)
        self.failed_step = kind
        self.troubles.merge(now)
        return outage

    def leave_for_later(self, ids: Iterable[str]) -> None:
        """Have a drain give up on some messages. Any lease on them runs out."""
        for id_ in ids:
            message = self.held.pop(id_, None)
            if message is not None and message.is_delivered:
                self.delivered += 1
            self.backlog.remove([id_])

    def forget_vanished_troubles(self) -> None:
        if self.troubles.batches:
            waiting = [entry.id for entry in self.backlog.entries()]
            self.troubles.keep_only({*waiting, *self.held})

    def lines_about_to_move(self) -> list[Message]:
        """List the delivered ordered messages whose successors the next write will claim."""
        held, troubled = list(self.held.values()), self.troubles.ids()
        return [each for each in held if each.moves_a_line and each.id not in troubled]

    def went_idle(self, now: float) -> None:
        """End an outage that has nothing left to retry, as when a rival has taken the work."""
        if self.outage is not None and now >= self.outage.resume_at:
            self.outage = None


# Finding the work that makes a relay's write fail, so that it holds up nothing else. No I/O.
#
# A relay normally does all of its work in one transaction. When that fails, the messages in it are
# split into two *batches*, and each is tried in a transaction of its own. The first split parts the
# work that needs the tables for order from the rest, since a role may lack only those. Later ones
# halve. So what cannot be done ends up alone, and backs off by itself. New work never joins a
# batch.
#
# The batches of one kind also share a *pace*, which slows down while none of them succeeds. So a
# thousand messages that all fail are no more of a storm than one.


_BACKOFF = EqualJitter(initial=0.2, max_delay=30.0)


class Kind(enum.Enum):
    PLAIN = enum.auto()  # It needs only the outbox.
    ORDERED = enum.auto()  # It moves a line.

    @staticmethod
    def of(moves_a_line: bool) -> Kind:
        return Kind.ORDERED if moves_a_line else Kind.PLAIN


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
        """Whether a relay that is stopping, and so cannot wait, should give up on the requests."""
        return self.failures >= 2


@dataclass(eq=False)
class Batch:
    kind: Kind
    ids: frozenset[str]
    outage: Outage  # It counts the failures of a message that is alone.


@dataclass
class Troubles:
    """The batches of work that has failed, and the pace of each kind."""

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
        """Forget the messages that are not among `ids`, which a rival has dealt with."""
        for batch in self.batches:
            batch.ids = frozenset([id_ for id_ in batch.ids if id_ in ids])
        self.batches = [batch for batch in self.batches if batch.ids]
        kinds = [batch.kind for batch in self.batches]
        self.paces = {kind: pace for kind, pace in self.paces.items() if kind in kinds}

    def merge(self, now: float) -> None:
        """Join the batches again: the database is out of reach, so no message was to blame."""
        by_kind: dict[Kind, set[str]] = {}
        for batch in self.batches:
            by_kind.setdefault(batch.kind, set()).update(batch.ids)
        self.batches = [Batch(kind, frozenset(ids), Outage(now)) for kind, ids in by_kind.items()]

    def allow_a_last_try(self, now: float) -> None:
        for outage in [*self.paces.values(), *[batch.outage for batch in self.batches]]:
            outage.allow_a_last_try(now)
