"""Holding a Spanner session for one call, within its deadline.

The client's checkout takes no timeout. Whatever may block runs in the background, and a session
that arrives after its caller left goes back to the pool.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from google.api_core import exceptions as api

from ..runtime.drivers import Driver, Job
from ..runtime.interruptions import ignoring, raise_if_interruption
from ..state import failures
from .classes import classes, require_names
from .own_rows import Outside
from .sender import Rpc, Sender

# With this many checkouts abandoned, a call waits for one to end, so that threads cannot pile up.
_MOST_ABANDONED = 8
_LONGEST_CHECKIN = 0.1  # Seconds that a call waits for its session to go back to the pool.


class SessionLease:
    """One call's hold on a session, from its first attempt to its end."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self._pool = Pool(sender.database, sender.driver)
        self._held: list[Any] = []
        self._lost_one = False
        self._released = False
        self._checkout: Job | None = None
        self._checkin: Job | None = None

    async def session(self, *, settling_until: float | None = None) -> Any:
        """Return the session, and take one from the pool first if need be.

        With `settling_until`, the wait may last until that time, and spends no retry budget.
        """
        if not self._held and not self._lost_one:
            self._pool.take_at_once(self._held)
        if not self._held:
            until = self.sender.schedule.deadline if settling_until is None else settling_until
            await self._check_out(until, free=settling_until is not None)
        return self._held[0]

    def discard(self) -> None:
        """Give up a session that the server no longer knows."""
        self._lost_one = True
        if self._held:
            self._pool.discard(self._held)

    async def release(self) -> None:
        """Return the session to its pool. Safe to repeat, since winding up can start again."""
        self._released = True
        if self._checkout is None and self._lost_one and self._pool.has_vacancy:
            # Replace the lost session, or other users of the pool would find it one short.
            self._checkout = self.sender.driver.background_job(self._fetch)
            self._checkout.start()
        if self._checkout is not None and self._checkout.is_running:
            slow_checkouts(self._pool).abandon(self._checkout)
        self._pool.put_at_once(self._held)
        if self._held:
            self._checkin = self._checkin or self.sender.driver.background_job(self._put)
            time_left = self.sender.schedule.limit - self.sender.schedule.now()
            await self._checkin.finish(min(_LONGEST_CHECKIN, time_left))

    async def _check_out(self, until: float, *, free: bool) -> None:
        """Wait for the client's checkout, and start another after each transient failure."""
        sender, checkouts = self.sender, slow_checkouts(self._pool)
        for sends in itertools.count(1):
            while len(abandoned := checkouts.abandoned()) >= _MOST_ABANDONED:
                await self._wait(abandoned[0].join, until)
            try:
                if self._checkout is None or not self._checkout.is_running:
                    self._checkout = self.sender.driver.background_job(self._fetch)
                await self._wait(self._checkout.wait, until)
                self._checkout = None
                return
            except api.GoogleAPIError as error:
                raise_if_interruption(error)
                # A RetryError means that the client resent for 30 s by itself, and gave up.
                cause = error.cause if isinstance(error, api.RetryError) else error
                if broken := failures.broken_credentials(cause, None):
                    raise broken from cause
                if not (failures.is_transient(cause) or failures.is_cut_short(cause)):
                    raise
            sender.availability.saw_outage(cause)
            if not await sender.pause_to_resend(cause, "checkout", sends, until, free=free):
                raise self.sender.schedule.exhausted("deadline")

    async def _wait(self, wait_for_job: Callable[[float], Awaitable[bool]], until: float) -> None:
        """Wait for a checkout's job until `until`, and check the credentials if it is slow."""
        schedule, since = self.sender.schedule, self.sender.schedule.now()
        while not await wait_for_job(min(SLOW, until - schedule.now())):
            if schedule.now() >= until:
                silence = api.DeadlineExceeded("No Spanner session arrived")
                self.sender.availability.saw_silence(silence, since)
                raise schedule.exhausted("deadline")
            slow_checkouts(self._pool).check_credentials(self.sender, since)

    async def _fetch(self) -> None:
        """Take a session, and put it straight back if the call has ended meanwhile."""
        await self._pool.take(self._held)
        if self._released:
            await self._put()

    async def _put(self) -> None:
        await self._pool.put(self._held)


# What the calls on one database share about session checkouts that take long.
#
# Jobs are held weakly. A running one is kept alive by its thread or task, and one that has ended
# must not keep its database alive.


SLOW = 0.6  # Seconds that a checkout may take before we look for the reason.
_LONGEST_PROBE = 10.0

_by_pool: weakref.WeakKeyDictionary[Any, SlowCheckouts] = weakref.WeakKeyDictionary()


def slow_checkouts(pool: Pool) -> SlowCheckouts:
    return _by_pool.setdefault(pool.manager, SlowCheckouts())


class SlowCheckouts:
    """Counts the checkouts that their callers have abandoned, and diagnoses a slow checkout."""

    def __init__(self) -> None:
        self._abandoned: set[weakref.ref[Job]] = set()
        self._probe: weakref.ref[Job] | None = None
        self._probed_at = self._answered_at = -math.inf
        self._probe_failure = ""

    def abandon(self, job: Job) -> None:
        self._abandoned.add(weakref.ref(job, self._abandoned.discard))

    def abandoned(self) -> list[Job]:
        """List the abandoned checkouts that are still running, and forget the others."""
        for reference in list(self._abandoned):
            if (job := reference()) is None or not job.is_running:
                self._abandoned.discard(reference)
        return [job for reference in list(self._abandoned) if (job := reference())]

    def check_credentials(self, sender: Sender, since: float) -> None:
        """Raise if the credentials are what holds up a checkout.

        The client hides their error behind 30 s of resends, so we send a probe of our own.
        """
        broken = failures.broken_credentials(api.ServiceUnavailable(self._probe_failure), None)
        if broken is not None and self._answered_at >= since:
            raise broken
        probe, now = self._probe and self._probe(), sender.schedule.now()
        if now - self._probed_at >= SLOW and not (probe and probe.is_running):
            probe = sender.driver.background_job(lambda: self._send_probe(sender))
            self._probe, self._probed_at = weakref.ref(probe), now
            probe.start()

    async def _send_probe(self, sender: Sender) -> None:
        """Ask for a session that does not exist, only to learn whether a request can be sent."""
        rpc = Rpc(sender, "get_session", {"name": f"{sender.database.name}/sessions/probe"})
        errors: list[Any] = []
        with ignoring(Exception), ignoring(api.ServiceUnavailable, then=errors.append):
            await rpc.send(sender.schedule.now() + _LONGEST_PROBE)
        self._probe_failure = str(errors[0].message) if errors else ""
        self._answered_at = sender.schedule.now()


# Sending a request of our own, outside any user's transaction, until it gets an answer.


T = TypeVar("T")
Step = Callable[[Outside], Awaitable[T]]


async def on_its_own_session(step: Step[T], sender: Sender, phase: str = "own") -> T:
    """Take a session and run `step` on it, resending until the sender's deadline."""
    lease, schedule = SessionLease(sender), sender.schedule
    try:
        return await resend_until_answered(step, lease, lambda: schedule.deadline, phase)
    except api.GoogleAPIError as error:
        raise_if_interruption(error)
        if missing := failures.missing_table(error, sender.database.name):
            raise missing from error
        raise
    finally:
        try:
            await lease.release()
        finally:
            await lease.release()  # An interruption may have cut the first release short.


async def resend_until_answered(
    step: Step[T], lease: SessionLease, limit: Callable[[], float], phase: str
) -> T:
    """Run `step` on the lease's session until it succeeds, or raise its error near `limit`.

    This is no retry of the user's work, so no budget or health monitor has a say.
    """
    sender = lease.sender
    for sends in itertools.count(1):
        session = await lease.session(settling_until=limit())
        try:
            answer = await step(Outside(sender, session.name, limit()))
        except api.GoogleAPICallError as raised:
            raise_if_interruption(raised)
            error = failures.broken_credentials(raised, sends) or raised
            if failures.is_lost_session(error):
                lease.discard()
            elif failures.is_transient(error):
                sender.availability.saw_outage(error)
            # A write that lost to another transaction is no sign of an outage.
            pauses = min(sends, 3) if isinstance(error, api.Aborted) else sends
            if failures.is_permanent(error) or not await sender.pause_to_resend(
                error, phase, pauses, limit(), free=True
            ):
                raise error from error.__cause__
        else:
            sender.availability.saw_answer()
            return answer
    raise AssertionError("count() has no end")


# The sessions of one database, as the client keeps them.
#
# A session in use is kept in a list, `held`. Whoever pops it from there owns it, so an interruption
# or a race can lose a session, which a pool survives, but never return it twice.


_RECENTLY = timedelta(minutes=1)

_lost_multiplexed: weakref.WeakSet[Any] = weakref.WeakSet()
# A pool that does not refill itself has a list here, with an item for each session that it lacks.
_vacancies: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


class Pool:
    """Takes and returns sessions, with no I/O wherever that is possible."""

    def __init__(self, database: Any, driver: Driver) -> None:
        self._classes = classes(driver.asynchronous)
        self._database = database
        self._driver = driver
        self.manager = manager = database.sessions_manager
        require_names("DatabaseSessionsManager", manager)
        self._multiplexed: bool = manager._use_multiplexed(self._classes.read_write)
        self._pool: Any = manager._pool
        self._idle: Any = None  # The queue of the default pool, which is safe to use directly.
        if type(self._pool) is self._classes.bursty_pool:
            require_names("BurstyPool", self._pool)
            self._idle = manager._pool._sessions

    @property
    def has_vacancy(self) -> bool:
        """Whether the pool has lost a session that it will not replace by itself."""
        return bool(_vacancies.get(self.manager))

    def take_at_once(self, held: list[Any]) -> None:
        """Add a session to `held`, if one can be had with no I/O.

        The pool would first ask the server whether the session still exists. One that was
        just in use almost always does, and we recover if it does not.
        """
        if self._multiplexed:
            shared = self.manager._multiplexed_session
            if shared is not None and shared not in _lost_multiplexed:
                held.append(shared)
        elif self._idle is not None:
            _move_from_queue(self._idle, held)
            if held and _age(held[0]) >= _RECENTLY:
                self.put_at_once(held)

    def put_at_once(self, held: list[Any]) -> None:
        """Return the session in `held` to the pool, if that can be done with no I/O."""
        if [session for session in held if session.is_multiplexed]:
            held.clear()
        elif self._idle is not None:
            _move_to_queue(held, self._idle)

    async def take(self, held: list[Any]) -> None:
        """Take a session, and append it to `held`. The client may block without limit."""
        manager, call = self.manager, self._driver.call
        vacancies = _vacancies.setdefault(manager, [])
        if self._multiplexed and manager._multiplexed_session in _lost_multiplexed:
            await self._replace_multiplexed()
        fills_vacancy = False
        if vacancies and not self._multiplexed:
            with ignoring(IndexError):  # Another thread was quicker.
                fills_vacancy = vacancies.pop()
        try:
            if fills_vacancy:
                held.append(await self._create())
            else:
                held.append(await call(manager.get_session, self._classes.read_write))
        except BaseException as error:
            # A FixedSizePool drops the session that it was checking when an RPC fails.
            is_fixed = isinstance(self._pool, self._classes.fixed_size_pool)
            dropped_one = is_fixed and isinstance(error, api.GoogleAPIError)
            if fills_vacancy or (dropped_one and not self._multiplexed):
                vacancies.append(True)
            raise

    async def put(self, held: list[Any]) -> None:
        """Return the held session. This may block, since a full pool deletes the session."""
        self.put_at_once(held)
        with ignoring(Exception):
            await self._driver.call(lambda: self.manager.put_session(held.pop()))

    def discard(self, held: list[Any]) -> None:
        """Give up a session that the server no longer knows."""
        lost = held.pop()
        if lost.is_multiplexed:
            _lost_multiplexed.add(lost)
            self._multiplexed = True
        elif self._idle is None:
            _vacancies.setdefault(self.manager, []).append(True)

    async def _create(self) -> Any:
        """Create a session to fill a vacancy in the pool."""
        labels, role = self._pool.labels, self._pool.database_role
        session = self._classes.session(self._database, labels=labels, database_role=role)
        built = session.last_use_time
        await self._driver.call(session.create)
        session._last_use_time = built  # FixedSizePool raises on the time that create() wrote.
        return session

    async def _replace_multiplexed(self) -> None:
        """Build a new multiplexed session.

        Left to itself, the manager would start one more maintenance thread for the new one.
        """
        manager, call = self.manager, self._driver.call
        lock = manager._multiplexed_session_lock
        await call(lock.acquire)
        try:
            if manager._multiplexed_session in _lost_multiplexed:
                manager._multiplexed_session = await call(manager._build_multiplexed_session)
        finally:
            lock.release()


def _age(session: Any) -> timedelta:
    last_use: datetime = session.last_use_time
    return datetime.now(last_use.tzinfo) - last_use


# The methods of `queue.Queue` take its mutex in Python code, where a signal can leave it locked
# for good. Taken directly, it is always released. The queues of asyncio and gevent have none.


def _move_from_queue(idle: Any, held: list[Any]) -> None:
    if hasattr(idle, "mutex"):
        with idle.mutex:
            if idle.queue:
                held.append(idle.queue.pop())
    elif not idle.empty():
        held.append(idle.get_nowait())


def _move_to_queue(held: list[Any], idle: Any) -> None:
    if hasattr(idle, "mutex"):
        with idle.mutex:
            if held and not 0 < idle.maxsize <= len(idle.queue):
                idle.queue.append(held.pop())
    elif held and not idle.full():
        idle.put_nowait(held.pop())
