"""The Spanner sessions of one database.

A session in use is kept in a list, `held`. Whoever pops it from there owns it, so an interruption
or a race can lose a session, which a pool survives, but never return it twice.
"""

import weakref
from datetime import datetime, timedelta
from typing import Any

from google.api_core.exceptions import GoogleAPIError

from .._runtime.drivers import Driver
from .._runtime.interruptions import ignoring
from .classes import classes, require_names

_RECENTLY = timedelta(minutes=1)

_lost_multiplexed: weakref.WeakSet[Any] = weakref.WeakSet()
# For each pool that does not refill itself, an item for each session that it is short of.
_vacancies: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


class Pool:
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
        """Empty `held`, if that can be done with no I/O."""
        if [session for session in held if session.is_multiplexed]:
            held.clear()
        elif self._idle is not None:
            _move_to_queue(held, self._idle)

    async def take(self, held: list[Any]) -> None:
        """Take a session, and append it to `held`. It may block as long as the client likes."""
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
            # Such a pool drops the session that it was checking when an RPC fails.
            dropped_one = isinstance(self._pool, self._classes.fixed_size_pool) and isinstance(
                error, GoogleAPIError
            )
            if fills_vacancy or (dropped_one and not self._multiplexed):
                vacancies.append(True)
            raise

    async def put(self, held: list[Any]) -> None:
        """Return the held session. This may block, since a full pool deletes it."""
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
        pool = self._pool
        session = self._classes.session(
            self._database, labels=pool.labels, database_role=pool.database_role
        )
        built = session.last_use_time
        await self._driver.call(session.create)
        session._last_use_time = built  # FixedSizePool chokes on what create() wrote.
        return session

    async def _replace_multiplexed(self) -> None:
        """Left to itself, the manager would start one more maintenance thread for the new one."""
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
