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
    """A feature's part in a call. A subclass overrides the steps that it needs.

    A participant is given to the `Call`, or joins an attempt through `AttemptContext.participant`.
    Every step from `commit_left_open` on must be safe to repeat, since an interruption can make
    the call start winding up again.
    """

    serves_mocks = False  # Whether `around` also applies when a mock runs the callback.
    # True if the caller turns a rollback into a response, as @idempotent does.
    handles_rollback = False

    def around(self, run: Run, driver: Driver) -> Run:
        """Wrap the callback. The first participant's wrapper is the innermost."""
        return run

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        """Prepare for the call, before any request. This may wait, or raise to end the call."""

    def attempt_starting(self) -> None:
        """Prepare for an attempt. This may raise to end the call."""

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        """Act on the callback's result. As part of the callback, this may run SQL or raise."""

    def callback_ended(self, attempt: Attempt) -> None:
        """React to the end of the callback, whether it returned or raised."""

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        """Return the feature's own rows, which the Commit is to carry."""
        return []

    async def commit_left_open(self, attempt: Attempt) -> None:
        """Try to learn the fate of a Commit that got no answer, and tell the attempt."""

    def attempt_closed(self, attempt: Attempt) -> None:
        """React to the end of the transaction, however it ended."""

    async def attempt_declined(self, attempt: Attempt) -> None:
        """React to a callback that raised or rolled back, or to a Commit that was refused.

        The call then ends, unless this step records a duplicate or a reason to retry.
        """

    async def attempts_ended(self, attempt: Attempt) -> None:
        """Release what the attempts needed. This runs even if `call_starting` did not."""

    async def call_ended(self) -> None:
        """React to the end of the call, after its hooks have run."""


class AttemptParticipant(Participant):
    """A participant in one attempt only, which is dropped when the next attempt starts.

    If it is also a `Listener`, it is told of the transaction's statements and mutations.
    """

    def hooks_starting(self, attempt: Attempt) -> None:
        """React to the commit, before the hooks run. An error here counts as a hook's."""

    async def hooks_ended(self) -> None:
        """React to the end of the hooks. This runs only after `hooks_starting`."""


class Participants:
    """The participants of one call, in the order in which they joined.

    A feature finds its own participant by class. If it has several, such as one for each
    connection, a `key` tells them apart.
    """

    def __init__(self, given: Iterable[Participant] = ()) -> None:
        self.lock = threading.RLock()  # Held while a participant is being built and added.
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
        """Add a participant unless its key is taken, and return the one that has the key."""
        key = type(participant) if key is None else key
        return cast(P, self._by_key.setdefault(key, participant))

    def replace(self, participant: Participant, key: object) -> None:
        self._by_key[key] = participant

    def for_the_next_attempt(self) -> "Participants":
        """Return a copy without the participants that belong to one attempt."""
        following, pairs = Participants(), self._by_key.items()
        following._by_key = {k: v for k, v in pairs if not isinstance(v, AttemptParticipant)}
        return following
