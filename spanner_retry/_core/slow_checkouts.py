"""What the calls on one database share about session checkouts that take long.

Jobs are held weakly. A running one is kept alive by its thread or task, and one that has ended
must not keep its database alive.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

from google.api_core.exceptions import ServiceUnavailable

from .._client import Pool, Rpc, Sender
from .._rules import failures
from .._runtime.interruptions import ignoring, raise_if_interruption
from .._runtime.jobs import Job

SLOW = 0.6  # How long a checkout may take before we look for the reason.
_LONGEST_PROBE = 10.0

_by_pool: weakref.WeakKeyDictionary[Any, SlowCheckouts] = weakref.WeakKeyDictionary()


def slow_checkouts(pool: Pool) -> SlowCheckouts:
    return _by_pool.setdefault(pool.manager, SlowCheckouts())


class SlowCheckouts:
    def __init__(self) -> None:
        self._abandoned: set[weakref.ref[Job]] = set()
        self._probe: weakref.ref[Job] | None = None
        self._probed_at = self._answered_at = -math.inf
        self._probe_failure = ""

    def abandon(self, job: Job) -> None:
        self._abandoned.add(weakref.ref(job, self._abandoned.discard))

    def abandoned(self) -> list[Job]:
        running = []
        for reference in list(self._abandoned):
            if (job := reference()) is not None and job.is_running:
                running.append(job)
            else:
                self._abandoned.discard(reference)
        return running

    def check_credentials(self, sender: Sender, since: float) -> None:
        """The client hides broken credentials behind 30 s of resends, so we ask for ourselves."""
        broken = failures.broken_credentials(ServiceUnavailable(self._probe_failure), None)
        if broken is not None and self._answered_at >= since:
            raise broken
        probe, now = self._probe and self._probe(), sender.schedule.now()
        if now - self._probed_at >= SLOW and not (probe and probe.is_running):
            probe = sender.driver.background_job(lambda: self._send_probe(sender))
            self._probe, self._probed_at = weakref.ref(probe), now
            probe.start()

    async def _send_probe(self, sender: Sender) -> None:
        """Asks for a session that does not exist. All that counts is whether it can be sent."""
        rpc = Rpc(sender, "get_session", {"name": f"{sender.database.name}/sessions/probe"})
        failure = ""
        with ignoring(Exception):
            try:
                await rpc.send(sender.schedule.now() + _LONGEST_PROBE)
            except ServiceUnavailable as error:
                raise_if_interruption(error)
                failure = str(error.message)
        self._probe_failure, self._answered_at = failure, sender.schedule.now()
