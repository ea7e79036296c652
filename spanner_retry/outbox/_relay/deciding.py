"""A relay's next step, as a pure function of its state and the time.

Each kind of step has a time at which it is due, and the one that is most overdue goes first. So
renewing, claiming and polling take turns, and none can keep another waiting.
"""

import enum
import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from .._holder import next_renewal
from .._messages import Message
from .planning import Capacity, Plan, make_plan
from .state import Kind, State

_SECONDS_AHEAD = 0.5  # Seconds of work that are claimed before a worker is free.
_MOST_CHARACTERS = 32 << 20  # The most characters of arguments that a relay holds in memory.
_LONGEST_WAIT_FOR_A_WORKER = 5.0  # Seconds after which an unstarted message is handed back.
_RECORD_WITHIN = 0.25  # Seconds that an ending may wait, to be recorded together with others.
_SUSPECT_ALONE = 5.0  # Seconds before another suspect may start. They double with each delivery.
_LOOK_AHEAD_AFTER = 1.0  # Seconds that a poll must lag before the relay also reads newer messages.
_LOOK_AHEAD_PAUSE = 0.25  # Seconds between pages ahead, while reading would slow quick hooks down.
_QUICK = 50  # Hooks count as quick if this many finish within `_SECONDS_AHEAD`.
_POLLS_PER_MEASUREMENT = 5
_SAVE_FLOOR_EVERY = 60.0
_SHORTEST_HEARTBEAT = 2.0
_LONGEST_SILENCE = 10.0  # Seconds past a heartbeat with no answer that make a relay unhealthy.
_LONGEST_SLEEP = 1.0


@dataclass(frozen=True)
class HandBack:
    messages: list[Message]


@dataclass(frozen=True)
class Write:
    """Record what has ended, renew what runs, and carry out the plan, in one transaction."""

    plan: Plan
    held: list[Message] = field(default_factory=list)  # The messages to record or to renew.

    def work(self) -> dict[str, Kind]:
        """Return the kind of work that the write does for each message, by id."""
        work = dict.fromkeys(self.plan.to_write, Kind.PLAIN)
        work |= {each.id: Kind.of(each.moves_a_line) for each in self.held}
        return work | dict.fromkeys(self.plan.to_admit, Kind.ORDERED)


class Chore(enum.Enum):
    """The steps that need no details."""

    POLL = enum.auto()  # Read the next page of the index.
    REFRESH = enum.auto()  # Read the backlog again. That also shows that the database is there.
    MEASURE = enum.auto()  # Start measuring the gauges, in the background.
    SAVE_FLOOR = enum.auto()
    FINISH = enum.auto()


@dataclass(frozen=True)
class LookAhead:
    from_the_cursor: bool  # If false, the look continues from where the last one stopped.


@dataclass(frozen=True)
class Sleep:
    until: float  # A hook's end, a commit or `stop` wakes the relay sooner.


Request = Write | LookAhead | Chore
Step = Request | HandBack | Sleep


def kind_of(step: Step) -> object:
    """Return the key under which the state records a step, whatever the step's details."""
    return step if isinstance(step, Chore) else type(step)


def next_step(state: State, now: float) -> Step:
    """Choose the step that is most overdue, or else sleep until one is due."""
    unfinished = [message for message in state.held.values() if message.ended_at is None]
    waiting = [message for message in unfinished if message.started_at is None]
    longest_wait = _LONGEST_WAIT_FOR_A_WORKER if state.stop_by is None else -math.inf
    overdue = [message for message in waiting if message.claimed_at + longest_wait <= now]
    if overdue:
        return HandBack(overdue)
    if _is_over(state, unfinished, now):
        return Chore.FINISH

    timers = [now + _LONGEST_SLEEP, *[each.claimed_at + longest_wait for each in waiting[:1]]]
    if state.stop_by is not None and now < state.stop_by:
        timers.append(state.stop_by)
    if state.outage is not None and now < state.outage.resume_at:
        return Sleep(min(*timers, state.outage.resume_at))

    candidates = _writes(state, unfinished, now)
    if state.stop_by is None:
        candidates += _poll(state), _look_ahead(state, now), _refresh(state), *_upkeep(state)
    due_at, step = min(candidates, key=lambda candidate: candidate[0])
    return step if due_at <= now else Sleep(min(*timers, due_at))


def is_healthy(state: State, now: float) -> bool:
    """Return whether the relay has reached its database lately, and can take work."""
    if state.stop_by is not None or state.reached_at is None:
        return False
    outages = state.outage, state.troubles.paces.get(Kind.PLAIN)
    heard_at = min([state.reached_at, *[each.since for each in outages if each is not None]])
    if now - heard_at > _heartbeat(state) + _LONGEST_SILENCE:
        return False
    stuck = [message for message in list(state.held.values()) if _is_stuck(message, now)]
    return len(stuck) + state.excess_threads < state.settings.concurrency


def _is_stuck(message: Message, now: float) -> bool:
    if message.started_at is None or message.has_ended:
        return False
    return now - message.started_at > (message.durable.timeout or message.durable.lease)


def _is_over(state: State, unfinished: list[Message], now: float) -> bool:
    """Tell whether a drain has finished, or a relay that is stopping has no more to wait for."""
    if state.stop_by is None:
        backlog = state.backlog
        has_work = state.held or backlog.polled or backlog.found_ahead or backlog.to_read_again
        return state.settings.drains and state.is_caught_up and not (has_work or state.in_doubt)
    if unfinished and now < state.stop_by:
        return False
    # If it gives up on recording an ending, that lease runs out.
    if state.outage is not None and state.outage.is_hopeless:
        return True
    ended = {message.id for message in state.held.values() if message.has_ended}
    return ended <= state.troubles.hopeless_ids()


def _writes(state: State, unfinished: list[Message], now: float) -> list[tuple[float, Step]]:
    """List the possible writes, each with its due time.

    There is one for all the work that has not failed, and one for a batch of each kind that has.
    """
    troubles = state.troubles
    troubled = troubles.ids()
    if not troubled:
        return [_write(state, unfinished, now, lambda _id, _kind: True)]
    writes: list[tuple[float, Step]] = []
    for kind in Kind:  # New work of the two kinds stays apart too.
        is_new = functools.partial(_is_new, troubled, kind)
        writes.append(_write(state, unfinished, now, is_new))
        for batch in sorted(troubles.batches, key=troubles.due_at):
            if batch.kind is kind:
                due_at, write = _write(state, unfinished, now, functools.partial(_is_in, batch.ids))
                if write.work():
                    writes.append((max(due_at, troubles.due_at(batch)), write))
                    break
    return writes


def _is_new(troubled: set[str], wanted: Kind, id_: str, kind: Kind) -> bool:
    return kind is wanted and id_ not in troubled


def _is_in(ids: frozenset[str], id_: str, _kind: Kind) -> bool:
    return id_ in ids


def _write(
    state: State, unfinished: list[Message], now: float, takes: Callable[[str, Kind], bool]
) -> tuple[float, Write]:
    """Plan a write for the messages that `takes` chooses, by their id and kind of work."""

    held = [each for each in state.held.values() if takes(each.id, Kind.of(each.moves_a_line))]
    plan, ended = Plan(), [each for each in held if each.has_ended]
    frees_another = [each for each in ended if each.moves_a_line]
    if state.stop_by is None:
        entries = [e for e in state.backlog.entries() if takes(e.id, Kind.of(e.is_in_line))]
        if state.refresh_at > now and (entries or frees_another):
            capacity = _capacity(state, unfinished, now)
            running = state.held.keys() | state.overdue.keys()
            plan = make_plan(entries, state.server_time, state.known, running, capacity)
    may_linger = unfinished and (state.stop_by is None or now < state.stop_by)
    started = [each for each in unfinished if each.started_at is not None]
    if frees_another and len(started) < state.settings.concurrency:
        may_linger = False  # A worker is waiting for the next message of that key.
    endings = [each.ended_at for each in ended if each.ended_at is not None]
    record_at = min(endings, default=math.inf) + (_RECORD_WITHIN if may_linger else 0)
    renew_at = next_renewal(held)
    due_at = min(record_at, renew_at)
    if plan.needs_a_transaction or plan.to_skip or state.in_doubt:
        due_at = -math.inf
    to_write = held if renew_at <= now else ended
    return max(due_at, state.last_taken.get(Write, -math.inf)), Write(plan, to_write)


def _capacity(state: State, unfinished: list[Message], now: float) -> Capacity:
    """Work out how many more messages the relay can claim now."""
    suspects = [message for message in unfinished if message.is_suspect]
    return Capacity(
        workers=state.settings.concurrency - state.excess_threads - len(unfinished),
        ahead=_capacity_ahead(state, unfinished, now),
        characters=_MOST_CHARACTERS - sum([len(message.arguments) for message in unfinished]),
        suspect=all(now >= _alone_until(message) for message in suspects),
        suspect_alone=not suspects,
        held=Counter([message.durable.name for message in unfinished]),
        served_at=state.served_at,
    )


def _capacity_ahead(state: State, unfinished: list[Message], now: float) -> Counter[str]:
    """Count how many more messages of each name to claim before a worker is free.

    A name may have as many messages waiting as it has lately finished, and so at least one.

    It is topped up only once half of them have started, so that claims come in batches.
    """
    finished = _lately_finished(state, now)
    if not finished:
        return Counter()
    waiting = Counter([each.durable.name for each in unfinished if each.started_at is None])
    wanted = {name: max(1, finished[name]) for name in state.known}
    return Counter({n: most - waiting[n] for n, most in wanted.items() if waiting[n] <= most // 2})


def _lately_finished(state: State, now: float) -> Counter[str]:
    return Counter([name for at, name in state.finishes.copy() if at > now - _SECONDS_AHEAD])


def _alone_until(suspect: Message) -> float:
    """Return the time until which a running suspect keeps other suspects from starting."""
    if suspect.number >= suspect.durable.max_deliveries:
        return math.inf
    return suspect.claimed_at + _SUSPECT_ALONE * 2.0 ** min(max(suspect.number - 3, 0), 20)


def _poll(state: State) -> tuple[float, Step]:
    """Say when the cursor is to read its next page."""
    if state.backlog.is_full(state.known) or (state.settings.drains and state.is_caught_up):
        return math.inf, Chore.POLL
    due_at = state.poll_at
    if state.was_woken:
        due_at = min(due_at, state.earliest_after_a_wake(Chore.POLL))
    return max(due_at, state.last_taken.get(Chore.POLL, -math.inf)), Chore.POLL


def _look_ahead(state: State, now: float) -> tuple[float, Step]:
    """Say when to read ahead of the cursor, for the names that have nothing in the backlog."""
    if state.behind_since is None:
        return math.inf, LookAhead(False)
    if not (lacking := state.known.keys() - state.backlog.count_by_name()):
        return math.inf, LookAhead(False)
    last = state.last_taken.get(LookAhead, -math.inf)
    has_missed_some = state.has_looked_to_the_end and bool(lacking & state.backlog.passed_over)
    starts_anew = has_missed_some or last < state.behind_since
    has_more = starts_anew or not state.has_looked_to_the_end
    due_at = last if has_more else last + state.settings.poll_interval
    if state.was_woken:
        due_at = min(due_at, state.earliest_after_a_wake(LookAhead))
    is_quick = _lately_finished(state, now).total() >= _QUICK
    pause = _LOOK_AHEAD_PAUSE if is_quick else 0.0
    earliest = max(state.behind_since + _LOOK_AHEAD_AFTER, last + pause)
    return max(due_at, earliest), LookAhead(starts_anew)


def _refresh(state: State) -> tuple[float, Step]:
    if state.reached_at is None:
        return math.inf, Chore.REFRESH
    due_at = min(state.refresh_at, state.reached_at + _heartbeat(state))
    return max(due_at, state.last_taken.get(Chore.REFRESH, -math.inf)), Chore.REFRESH


def _heartbeat(state: State) -> float:
    return max(_SHORTEST_HEARTBEAT, 2 * state.settings.poll_interval)


def _upkeep(state: State) -> list[tuple[float, Step]]:
    """Say when to measure the gauges and save the floor. A drain does both once, at its end."""
    if state.settings.drains or state.reached_at is None:
        return []
    measured_at = state.last_taken.get(Chore.MEASURE, -math.inf)
    return [
        (measured_at + _POLLS_PER_MEASUREMENT * state.settings.poll_interval, Chore.MEASURE),
        (state.last_taken.get(Chore.SAVE_FLOOR, -math.inf) + _SAVE_FLOOR_EVERY, Chore.SAVE_FLOOR),
    ]
