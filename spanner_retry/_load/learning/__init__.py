"""`learn_contention`: exclusive reads where they fit, and a queue in the process for the rest."""

from typing import Any

from ..._core.context import AttemptContext
from ..._core.participant import Participant
from ..._rules import sql
from ..._rules.attempt import Attempt
from .marking import Marking, Read
from .turns import Turn


class Learner(Participant):
    """Sees each request of one attempt before it is sent, and learns from how the attempt ends."""

    lasts_one_attempt = True

    def __init__(self, context: AttemptContext, function_name: str) -> None:
        self._turn = Turn(context, function_name)
        self._marking = Marking(context, function_name)
        self._has_written = False
        context.sender.watcher = self

    async def sending(self, method: str, request: Any) -> Read | None:
        if method == "begin_transaction":  # It takes no locks, so it need not wait.
            self._marking.beginning(request.options)
            return None
        self._marking.beginning(request.transaction.begin)
        await self._turn.wait_if_first(request)
        is_dml = hasattr(request, "sql") and sql.may_write(request.sql)
        if is_dml or method == "execute_batch_dml":
            self._has_written = True
            self._marking.writing(request)
        elif "streaming" in method:
            return self._marking.reading(request)
        return None

    def committing(self, request: Any) -> None:
        self._has_written |= bool(request.mutations)
        self._marking.writing(request)
        self._turn.committing()

    def attempt_closed(self, attempt: Attempt) -> None:
        self._marking.end(attempt)
        self._turn.end(attempt, self._has_written, marks_may_help=self._marking.may_help)
