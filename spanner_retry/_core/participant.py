"""The one way in which a feature takes part in a call. The methods stand in the order of events."""

from collections.abc import Callable
from typing import Any

from .._client import Sender
from .._rules.attempt import Attempt
from .._rules.tables import Insert
from .._runtime.drivers import Driver
from .._telemetry import Telemetry

Run = Callable[[Any], Any]  # A callback with its arguments bound, which takes only the transaction.


class Participant:
    """A feature overrides the steps that it needs, and keeps its own state.

    It is either given to the `Call`, or joins during an attempt, by `AttemptContext.participant`.
    Every step from `commit_left_open` on must be safe to repeat, as it is after an interruption.
    """

    lasts_one_attempt = False  # Otherwise, it stays until the call ends.
    serves_mocks = False  # Whether `around` also applies when a mock runs the callback.
    answers_declines = False  # Whether its caller takes a rollback in its stride, and goes on.

    def around(self, run: Run, driver: Driver) -> Run:
        """Wraps the callback. The first participant's wrapper is the innermost."""
        return run

    async def call_starting(self, sender: Sender, telemetry: Telemetry) -> None:
        """Nothing has been sent. It may wait, or raise to end the call."""

    def attempt_starting(self) -> None:
        """It may raise, to end the call."""

    async def callback_returned(self, result: object, attempt: Attempt) -> None:
        """This counts as the end of the callback: it may run statements, and may raise."""

    def callback_ended(self, attempt: Attempt) -> None:
        """It has returned or raised."""

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        """Rows of the feature's own, which the Commit is to carry."""
        return []

    async def commit_left_open(self, attempt: Attempt) -> None:
        """The Commit got no definite answer. It may find one, and tell the attempt."""

    def attempt_closed(self, attempt: Attempt) -> None:
        """The transaction is over, however it ended."""

    async def attempt_declined(self, attempt: Attempt) -> None:
        """The callback or Spanner said no, which will end the call unless this finds otherwise."""

    async def attempts_ended(self, attempt: Attempt) -> None:
        """The call has ended but for its hooks. It may never have started."""

    def hooks_starting(self, attempt: Attempt) -> None:
        """Only after a commit, and if it lasts one attempt. An error counts as that of a hook."""

    async def hooks_ended(self) -> None:
        """Follows `hooks_starting`."""

    async def call_ended(self) -> None:
        """The hooks have run too."""
