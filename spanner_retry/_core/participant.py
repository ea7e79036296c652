"""The one way in which a feature takes part in a call. The methods stand in the order of events."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from .client import Sender
from .client.own_rows import Insert
from .runtime.drivers import Driver
from .state.attempt import Attempt
from .telemetry.report import Telemetry

Run = Callable[[Any], Any]  # A callback with its arguments bound, which takes only the transaction.


P = TypeVar("P", bound="Participant")


class Participant:
    """Listens to a call until it ends. A feature overrides the steps that it needs.

    It is either given to the `Call`, or joins during an attempt, by `AttemptContext.participant`.
    Every step from `commit_left_open` on must be safe to repeat, as it is after an interruption.
    """

    serves_mocks = False  # Whether `around` also applies when a mock runs the callback.
    answers_declines = False  # Whether its caller takes a rollback in its stride, and goes on.

    def around(self, run: Run, driver: Driver) -> Run:
        """Wraps the callback. The first participant's wrapper is the innermost."""
        return run

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        """Hear that the call has begun, and nothing is sent. It may wait, or raise to end it."""

    def attempt_starting(self) -> None:
        """Hear that an attempt is about to start. It may raise, to end the call."""

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        """Hear the result. This is part of the callback, so it may run statements or raise."""

    def callback_ended(self, attempt: Attempt) -> None:
        """Hear that the callback has returned or raised."""

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        """Rows of the feature's own, which the Commit is to carry."""
        return []

    async def commit_left_open(self, attempt: Attempt) -> None:
        """Hear that the Commit got no definite answer. It may find one, and tell the attempt."""

    def attempt_closed(self, attempt: Attempt) -> None:
        """Hear that the transaction is over, however it ended."""

    async def attempt_declined(self, attempt: Attempt) -> None:
        """Hear that the callback or Spanner said no. The call ends, unless this finds otherwise."""

    async def attempts_ended(self, attempt: Attempt) -> None:
        """Hear that the call has ended but for its hooks. It may never have started."""

    async def call_ended(self) -> None:
        """Hear that the hooks have run too."""


class AttemptParticipant(Participant):
    """Listens to the attempt that it joined, and is dropped when the next one starts.

    One that is also a `Listener` hears of each statement and mutation from the time it joins.
    """

    def hooks_starting(self, attempt: Attempt) -> None:
        """Hear that the attempt has committed. An error here counts as that of a hook."""

    async def hooks_ended(self) -> None:
        """Hear that the hooks have run, after `hooks_starting`."""


class Participants:
    """Those of one call, in the order in which they joined.

    A feature finds its own by class. If it has several, such as one for each connection, a `key`
    tells them apart.
    """

    def __init__(self, given: Iterable[Participant] = ()) -> None:
        self.lock = threading.RLock()  # Held while one is joining.
        self._by_key: dict[object, Participant] = {each: each for each in given}

    def __len__(self) -> int:
        return len(self._by_key)

    def all(self) -> list[Participant]:
        return list(self._by_key.values())

    def of_class(self, kind: type[P]) -> list[P]:
        return [each for each in self.all() if isinstance(each, kind)]

    def find(self, kind: type[P], key: object = None) -> P | None:
        found = self._by_key.get(kind if key is None else key)
        return found if isinstance(found, kind) else None

    def add(self, participant: P, key: object = None) -> P:
        """Return the one that is there now. Another thread's may have come first."""
        key = type(participant) if key is None else key
        return cast(P, self._by_key.setdefault(key, participant))

    def replace(self, participant: Participant, key: object) -> None:
        self._by_key[key] = participant

    def for_the_next_attempt(self) -> "Participants":
        following = Participants()
        for key, each in self._by_key.items():
            if not isinstance(each, AttemptParticipant):
                following._by_key[key] = each
        return following
