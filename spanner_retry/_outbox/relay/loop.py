"""The event loop of a relay's async hooks."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable
from contextlib import suppress


class HookLoop:
    """One for the life of a relay, since an async client belongs to the loop that first used it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def wait_for(self, awaitable: Awaitable[object]) -> object:
        async def result() -> object:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(result(), self._started()).result()

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                unused, name = loop.create_future(), "spanner_retry.relay.loop"
                weakref.finalize(self, loop.call_soon_threadsafe, unused.set_result, None)
                threading.Thread(target=_run, args=[unused], name=name, daemon=True).start()
            return self._loop


def _run(until: asyncio.Future[None]) -> None:
    while not until.done():
        with suppress(SystemExit, KeyboardInterrupt):  # A hook's, which is told so by its task.
            until.get_loop().run_until_complete(until)
    until.get_loop().close()
